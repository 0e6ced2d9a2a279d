"""Which strategy a model or an optimizer has, and the errors for those that cannot work."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from keras_accum._support.aliases import Context, Variable
from keras_accum.backend.tensorflow.runtime import distribute, keras_on_tf, tf_internals


def of(owner: keras.Model | keras.Optimizer) -> distribute.Strategy:
    if isinstance(owner, keras.Optimizer):
        return keras_on_tf.strategy_of_optimizer(owner)
    return owner.distribute_strategy


def scope(owner: keras.Model | keras.Optimizer) -> Context:
    return distribute.scope(of(owner))


def check_optimizer(optimizer: keras.Optimizer, variables: Sequence[Variable] = ()) -> None:
    """Refuses a strategy that is not supported, or is not that of the variables or the scope."""
    strategy = keras_on_tf.strategy_of_optimizer(optimizer)
    _check_supported(strategy)
    if distribute.active() and not variables:
        _check_same(distribute.current(), strategy)
    if distribute.is_hidden() and distribute.is_default(strategy):
        return
    for made_under in map(keras_on_tf.strategy_of_variable, variables):
        # A strategy with one device leaves no mark on its variables.
        if made_under is not None or tf_internals.replicas_of(strategy) > 1:
            _check_same(made_under, strategy)


def check_model(model: keras.Model, optimizers: Sequence[keras.Optimizer] = ()) -> None:
    """Refuses a model whose strategy is not supported, or is not that of these optimizers."""
    _check_supported(model.distribute_strategy)
    for strategy in map(keras_on_tf.strategy_of_optimizer, optimizers):
        _check_same(keras_on_tf.strategy_of_model(model), strategy)


def _check_supported(strategy: distribute.Strategy) -> None:
    supported = (
        tf.distribute.MirroredStrategy,
        tf.distribute.MultiWorkerMirroredStrategy,
        tf.distribute.OneDeviceStrategy,
    )
    if not distribute.is_default(strategy) and not isinstance(strategy, supported):
        raise ValueError(
            "keras_accum needs replicas that keep their own variables and update in step. "
            f"Received: {type(strategy).__name__}. Use MirroredStrategy, "
            "MultiWorkerMirroredStrategy or OneDeviceStrategy."
        )


def _check_same(model: distribute.Strategy | None, optimizer: distribute.Strategy) -> None:
    if model is not optimizer and not (
        distribute.is_default(model) and distribute.is_default(optimizer)
    ):
        names = [
            "no strategy" if distribute.is_default(s) else type(s).__name__
            for s in (model, optimizer)
        ]
        raise ValueError(
            "The model and the optimizer must be made in the same strategy scope. Received: a "
            f"model made under {names[0]} and an optimizer made under {names[1]}. Make both "
            "inside one `with strategy.scope():` block."
        )


def check_in_replica(optimizer: keras.Optimizer) -> None:
    """Refuses an `apply` that is not called by one of the optimizer's replicas."""
    strategy = keras_on_tf.strategy_of_optimizer(optimizer)
    if distribute.is_hidden():
        return
    if not distribute.is_default(strategy) and (
        not distribute.active() or tf.distribute.in_cross_replica_context()
    ):
        raise RuntimeError(
            f"This optimizer was made under {type(strategy).__name__}, so each replica must "
            "give it its own gradients. Call `apply` inside `strategy.run(...)`."
        )
