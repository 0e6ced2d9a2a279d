"""Makes the optimizer, the `Training` and the functions that the options of `compile` call for."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence

import keras

from keras_accum._support import checks, keras_internals
from keras_accum._support.aliases import Config, Function, Run
from keras_accum._support.settings import Settings
from keras_accum.backend import backend
from keras_accum.optimizer import AccumulatingOptimizer
from keras_accum.statistics.norm_layers import batch_norms, check_poolable
from keras_accum.training.methods import has_own_step, main_accumulator, wrappers
from keras_accum.training.training import Training
from keras_accum.window.accumulator import Accumulator, Options, accumulator_of
from keras_accum.window.saving import saved_state_of
from keras_accum.window.variables import as_int


def wrap(model: keras.Model, optimizer: keras.Optimizer, settings: Settings) -> keras.Optimizer:
    """Returns the optimizer that the settings call for. A step of the user's own may need none."""
    option, steps = settings.size_option, settings.accumulation_steps or 1
    if option is None or (optimizer is None and has_own_step(model)):
        return optimizer
    if not isinstance(optimizer, AccumulatingOptimizer):
        wrapper = AccumulatingOptimizer(optimizer, steps)
        accumulator_of(wrapper).is_for_option = True
        return wrapper
    if optimizer.steps != steps:
        raise ValueError(
            f"The window has two sizes. Received: {option}={getattr(settings, option)!r} and an "
            f"AccumulatingOptimizer with steps={optimizer.steps}. Leave `{option}` out, or give "
            f"the optimizer `steps={steps}`."
        )
    return optimizer


def unwrapped(optimizer: AccumulatingOptimizer) -> keras.Optimizer:
    """Returns the inner optimizer, within a `LossScaleOptimizer` if the scale is dynamic."""
    accumulator = accumulator_of(optimizer)
    scale = accumulator.loss_scale
    if not (scale.enabled and scale.growth_steps):
        return accumulator.inner
    with accumulator.runtime.scope():
        plain = keras.optimizers.LossScaleOptimizer(
            accumulator.inner, float(scale.value()), scale.growth_steps
        )
        if accumulator.built:
            plain.build(list(accumulator.targets))
    return plain


def check_model(
    model: keras.Model, settings: Settings, optimizers: Sequence[keras.Optimizer] = ()
) -> None:
    """Refuses a model that cannot accumulate in this way, or not with these wrappers."""
    backend.check_model(model, [wrapper.inner_optimizer for wrapper in optimizers])
    if settings.hold_batches is False:
        check_poolable(batch_norms(model))


def _make_training(
    model: keras.Model, settings: Settings, auto_scale_loss: bool
) -> Training | None:
    """Returns None if nothing accumulates. It hands the wrappers what they need."""
    optimizer: keras.Optimizer = getattr(model, "optimizer", None)
    is_wrapped, is_own = isinstance(optimizer, AccumulatingOptimizer), has_own_step(model)
    if not (is_wrapped or settings.size_option or (is_own and wrappers(model, nested=False))):
        settings.check_without_window()
        return None
    optimizers = wrappers(model, nested=is_own) if is_own else [optimizer]
    check_model(model, settings, optimizers)
    training = Training(model, settings)

    for accumulator in map(accumulator_of, optimizers):
        accumulator.window.moments.layers = functools.partial(batch_norms, model)
    if is_wrapped:
        accumulator = accumulator_of(optimizer)
        policies = {layer.dtype_policy.name for layer in keras_internals.all_layers(model)}
        accumulator.loss_scale.follow_model(auto_scale_loss and "mixed_float16" in policies)
        accumulator.sized_by = None if settings.accumulation_steps else settings.size_option
        saved_state_of(optimizer).variables = None if is_own else lambda: model.trainable_variables
    return training


def compile_with(
    model: keras.Model,
    compile_: Function,
    settings: Settings,
    args: Sequence[object],
    kwargs: Config,
) -> None:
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


def _is_optimizer(value: object) -> bool:
    checks.keras_3(type(value))
    return isinstance(value, keras.Optimizer)


def start_accumulating(
    model: keras.Model, settings: Settings, auto_scale_loss: bool = True
) -> None:
    """Does the mixin's part of `compile`, on a model that Keras has compiled."""
    optimizer = wrap(model, getattr(model, "optimizer", None), settings)
    model._accumulation_settings, model._accumulation_training = settings, None
    if isinstance(optimizer, AccumulatingOptimizer) and model.compiled:
        keras_internals.set_optimizer(model, optimizer)
    model._accumulation_training = _make_training(model, settings, auto_scale_loss)


def change_settings(model: keras.Model, settings: Settings) -> None:
    """Makes a compiled model go on with other settings, and keeps its optimizer's state."""
    optimizer: keras.Optimizer = getattr(model, "optimizer", None)
    earlier = model._accumulation_training
    accumulator = main_accumulator(model) if earlier and earlier.optimizer is optimizer else None
    is_resized = settings.size != model._accumulation_settings.size
    with backend.scope(model), _all_or_nothing(model), contextlib.ExitStack() as undo:
        if accumulator and settings.size_option:
            steps = accumulator.configured_steps, as_int(accumulator.changed_steps)
            undo.callback(_set_steps, accumulator, *steps)
            _set_steps(accumulator, settings.accumulation_steps or 1)
            if is_resized and not settings.accumulation_steps:
                optimizer.flush()  # Its window is counted in another way than the next.
        elif accumulator and _was_made_for_options(model, accumulator):
            optimizer.flush()
            keras_internals.set_optimizer(model, unwrapped(optimizer))
        start_accumulating(model, settings)
        if model._accumulation_training and (new := main_accumulator(model)):
            new.loss_scale.take_over(optimizer)
        undo.pop_all()
    keras_internals.forget_traces(model)


def _set_steps(accumulator: Accumulator, configured: int, changed: int = 0) -> None:
    accumulator.configured_steps = configured
    accumulator.changed_steps.assign(changed)


def _was_made_for_options(model: keras.Model, accumulator: Accumulator) -> bool:
    """Whether a wrapper has no purpose left, once the options that sized its window are gone."""
    sized = model._accumulation_settings.size_option or model._accumulate_options.size_option
    return bool(sized) and accumulator.options == Options()


@contextlib.contextmanager
def without_accumulate_options(model: keras.Model) -> Iterator[None]:
    """Within the block, `compile` does not see the options that `accumulate` has set."""
    options, model._accumulate_options = model._accumulate_options, Settings()
    try:
        yield
    finally:
        model._accumulate_options = options


def step_function(model: keras.Model, phase: str, inherited: Function, force: bool) -> Run:
    """Does the work of `make_train_function` and its siblings. `inherited` is Keras's own."""
    name, training = f"{phase}_function", model._current_training()
    if getattr(model, name) is None or force:
        function = training and training.function(phase)
        if function := function or backend.function_for_replicas(model, phase):
            setattr(model, name, function)
        else:
            inherited(force)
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
