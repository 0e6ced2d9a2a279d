"""From `compile`'s arguments to an optimizer and a step."""

import functools
from typing import Any

import keras

from keras_accum._support import keras_internals
from keras_accum._support.settings import Settings
from keras_accum.backend.tensorflow.runtime import distribute
from keras_accum.backend.tensorflow.runtime.capture import batch_norms, check_poolable
from keras_accum.backend.tensorflow.steps.across.step import AcrossSteps
from keras_accum.backend.tensorflow.steps.split.step import Split
from keras_accum.models.step import Step, has_own_step, wrappers
from keras_accum.optimizer import AccumulatingOptimizer, accumulator_of, saved_state_of


def wrap(model: keras.Model, optimizer: Any, settings: Settings) -> Any:
    """The optimizer that `settings` call for. A step of the user's own may need none."""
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
    """Checks the model and hands its wrappers what they need. None if nothing accumulates."""
    optimizer: Any = getattr(model, "optimizer", None)
    strategy = model.distribute_strategy
    is_wrapped, is_own = isinstance(optimizer, AccumulatingOptimizer), has_own_step(model)
    if not (is_wrapped or settings.size_option or (is_own and wrappers(model, nested=False))):
        return None
    distribute.check_supported(strategy)
    if not settings.split:
        check_poolable(batch_norms(model))
    if settings.micro_batch_size == "auto" and distribute.has_workers(strategy):
        raise ValueError(
            '`micro_batch_size="auto"` is not safe on several workers: one that runs out of '
            "memory would leave the others waiting. Find the size on one, and pass the number."
        )
    held = wrappers(model, nested=is_own) if is_own else [optimizer]
    for accumulator in map(accumulator_of, held):
        distribute.check_same(keras_internals.strategy_of_model(model), accumulator.strategy)
    step = (Split if settings.split else AcrossSteps)(model, settings)

    for accumulator in map(accumulator_of, held):
        accumulator.window.moments.layers = functools.partial(batch_norms, model)
    if is_wrapped:
        accumulator = accumulator_of(optimizer)
        policies = {layer.dtype_policy.name for layer in keras_internals.all_layers(model)}
        accumulator.loss_scale.follow_model(auto_scale_loss and "mixed_float16" in policies)
        accumulator.sized_by = None if settings.accumulation_steps else settings.size_option
        saved_state_of(optimizer).variables = None if is_own else lambda: model.trainable_variables
    return step
