"""From `compile`'s arguments to an optimizer and a step."""

from typing import Any

import keras

from keras_accum import _distribute, _internals
from keras_accum.exact.schedule import Exact
from keras_accum.optimizer import AccumulatingOptimizer, accumulator_of
from keras_accum.settings import Settings
from keras_accum.statistics.capture import batch_norms, check_poolable
from keras_accum.steps.across import AcrossSteps
from keras_accum.steps.split import Split
from keras_accum.steps.step import Step


def wrap(optimizer: Any, settings: Settings) -> Any:
    """The optimizer that `settings` call for."""
    option, steps = settings.size_option, settings.accumulation_steps or 1
    if option is None:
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


def make_step(model: keras.Model, settings: Settings, auto_scale_loss: bool = True) -> Step:
    """Checks the model, and ties its `AccumulatingOptimizer` to it."""
    accumulator, strategy = accumulator_of(model.optimizer), _internals.strategy_of_model(model)
    _distribute.check_same(strategy, accumulator.strategy)
    check_poolable(batch_norms(model))
    if settings.micro_batch_size == "auto" and _distribute.has_workers(accumulator.strategy):
        raise ValueError(
            '`micro_batch_size="auto"` is not safe on several workers: one that runs out of '
            "memory would leave the others waiting. Find the size on one, and pass the number."
        )
    kind = Exact if settings.exact else Split if settings.split else AcrossSteps
    step = kind(model, settings)

    policies = {layer.dtype_policy.name for layer in _internals.all_layers(model)}
    accumulator.loss_scale.follow_model(auto_scale_loss and "mixed_float16" in policies)
    accumulator.sized_by = None if settings.accumulation_steps else settings.size_option
    accumulator.window.moments.model = model
    return step
