"""The same model with the mixin, or without it."""

from typing import Any

import keras

from keras_accum._support import checks, keras_internals
from keras_accum.mixin import copy_with_mixin, plain_copy
from keras_accum.optimizer import AccumulatingOptimizer
from keras_accum.window.accumulator import accumulator_of


def with_accumulation(model: keras.Model) -> Any:
    """Returns the model with `AccumulationMixin` in front of its class.

    The result shares its layers and variables with `model`, which stays as it is. A model that
    has the mixin already is returned itself.
    """
    _check_model(model)
    return copy_with_mixin(model)


def without_accumulation(model: keras.Model) -> keras.Model:
    """Returns a plain model that shares the layers and variables, and saves without keras_accum.

    If `model` is compiled, so is the result, with the inner optimizer. An unfinished window stays
    with `model`.
    """
    _check_model(model)
    plain = plain_copy(model)
    if isinstance(getattr(model, "optimizer", None), AccumulatingOptimizer):
        keras_internals.set_optimizer(plain, _plain_optimizer(model.optimizer))
    return plain


def _check_model(model: Any) -> None:
    checks.keras_3(type(model))
    if not isinstance(model, keras.Model):
        raise TypeError(f"Expected an instance of `keras.Model`. Received: {model!r}.")


def _plain_optimizer(optimizer: AccumulatingOptimizer) -> keras.Optimizer:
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
