"""Makes the optimizer, the step and the functions that the options of `compile` call for."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import keras

from keras_accum import backend
from keras_accum._support import checks, keras_internals
from keras_accum._support.settings import Settings
from keras_accum.models.step import Step, has_own_step, wrappers
from keras_accum.optimizer import AccumulatingOptimizer
from keras_accum.statistics.norm_layers import batch_norms, check_poolable
from keras_accum.steps import epochs
from keras_accum.window.accumulator import accumulator_of
from keras_accum.window.saving import saved_state_of


def wrap(model: keras.Model, optimizer: Any, settings: Settings) -> Any:
    """Returns the optimizer that the settings call for. A step of the user's own may need none."""
    option, steps = settings.size_option, settings.accumulation_steps or 1
    if option is None or (optimizer is None and has_own_step(model)):
        return optimizer
    if not isinstance(optimizer, AccumulatingOptimizer):
        return AccumulatingOptimizer(optimizer, steps)
    if optimizer.steps != steps:
        raise ValueError(
            f"The window has two sizes. Received: {option}={getattr(settings, option)!r} and an "
            f"AccumulatingOptimizer with steps={optimizer.steps}. Leave `{option}` out, or give "
            f"the optimizer `steps={steps}`."
        )
    return optimizer


def make_step(model: keras.Model, settings: Settings, auto_scale_loss: bool = True) -> Step | None:
    """Returns the step, if anything accumulates, and hands the wrappers what they need."""
    optimizer: Any = getattr(model, "optimizer", None)
    is_wrapped, is_own = isinstance(optimizer, AccumulatingOptimizer), has_own_step(model)
    if not (is_wrapped or settings.size_option or (is_own and wrappers(model, nested=False))):
        return None
    held = wrappers(model, nested=is_own) if is_own else [optimizer]
    backend.check_model(model, [wrapper.inner_optimizer for wrapper in held])
    if not settings.split:
        check_poolable(batch_norms(model))
    step = (backend.Split if settings.split else backend.AcrossSteps)(model, settings)

    for accumulator in map(accumulator_of, held):
        accumulator.window.moments.layers = functools.partial(batch_norms, model)
    if is_wrapped:
        accumulator = accumulator_of(optimizer)
        policies = {layer.dtype_policy.name for layer in keras_internals.all_layers(model)}
        accumulator.loss_scale.follow_model(auto_scale_loss and "mixed_float16" in policies)
        accumulator.sized_by = None if settings.accumulation_steps else settings.size_option
        saved_state_of(optimizer).variables = None if is_own else lambda: model.trainable_variables
    return step


def compile_with(model: Any, compile_: Any, settings: Settings, args: Any, kwargs: Any) -> None:
    """Calls a `compile` that knows nothing of the settings, and then acts on them."""
    with backend.scope(model), _all_or_nothing(model):
        # An optimizer object is wrapped before Keras can put a loss scale around it. A name or a
        # default is the model's own to resolve.
        first = next(iter(inspect.signature(compile_).parameters), None)
        if args and first in ("optimizer", "args") and _is_optimizer(args[0]):
            args = (wrap(model, args[0], settings), *args[1:])
        elif _is_optimizer(kwargs.get("optimizer")):
            kwargs = {**kwargs, "optimizer": wrap(model, kwargs["optimizer"], settings)}
        compile_(*args, **kwargs)
        start_accumulating(model, settings, kwargs.get("auto_scale_loss", True))


def _is_optimizer(value: Any) -> bool:
    checks.keras_3(type(value))
    return isinstance(value, keras.Optimizer)


def start_accumulating(model: Any, settings: Settings, auto_scale_loss: bool = True) -> None:
    """Does the mixin's part of `compile`, on a model that Keras has compiled."""
    optimizer = wrap(model, getattr(model, "optimizer", None), settings)
    model._accumulation_settings, model._accumulation_step = settings, None
    if isinstance(optimizer, AccumulatingOptimizer) and model.compiled:
        keras_internals.set_optimizer(model, optimizer)
    model._accumulation_step = make_step(model, settings, auto_scale_loss)


def step_function(model: Any, phase: str, inherited: Any, force: bool) -> Any:
    """Does the work of `make_train_function` and its siblings. `inherited` is Keras's own."""
    name, step = f"{phase}_function", model._current_step()
    if getattr(model, name) is None or force:
        function = (step and step.function(phase)) or backend.function_for_replicas(model, phase)
        if function is None:
            inherited(force)
        else:
            is_counted = step and phase == "train"
            setattr(model, name, epochs.train_function(step, function) if is_counted else function)
    return getattr(model, name)


def settings_of(model: keras.Model) -> Settings:
    return model._accumulation_settings


@contextlib.contextmanager
def _all_or_nothing(model: keras.Model) -> Iterator[None]:
    """Undoes a `compile` that is refused, which would leave a model that does not accumulate."""
    before = dict(vars(model))
    try:
        yield
    except Exception:
        vars(model).clear()
        vars(model).update(before)
        if "optimizer" in before:  # Checkpoints follow assignments, not `vars`.
            model.optimizer = None
            model.optimizer = before["optimizer"]
        raise
