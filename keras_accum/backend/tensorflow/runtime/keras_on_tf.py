"""The private names of Keras that exist only on its TensorFlow backend."""

import contextlib
from collections.abc import Iterable

import keras
import tensorflow as tf

from keras_accum._support.aliases import Data, Variable
from keras_accum.backend.tensorflow.runtime import distribute


def strategy_of_variable(variable: Variable) -> tf.distribute.Strategy | None:
    """Returns the strategy that a variable was made under, if any."""
    return getattr(tf_variable(variable), "_distribute_strategy", None)


def tf_variable(variable: Variable) -> tf.Variable:
    """Returns the TensorFlow variable behind a Keras one, whatever scope is open."""
    return variable._value if isinstance(variable, keras.Variable) else variable


def first_copy(variable: Variable) -> tf.Variable:
    """Returns the first replica's TensorFlow variable, which is the one that a trace captures."""
    return distribute.all_copies(tf_variable(variable))[0]


def handle_ids(variables: Iterable[Variable]) -> set[int]:
    """Returns the ids by which these variables are known among the captures of a trace."""
    return {id(first_copy(variable).handle) for variable in variables}


def strategy_of_optimizer(optimizer: keras.Optimizer) -> tf.distribute.Strategy:
    return optimizer._distribution_strategy


def slot(optimizer: keras.Optimizer, name: str, variable: Variable) -> tf.Variable:
    """Returns a variable's slot in a stock optimizer, such as its "momentums"."""
    slots = getattr(optimizer, name if hasattr(optimizer, name) else f"_{name}")
    return tf_variable(slots[optimizer._get_variable_index(variable)])


class ModelBase:
    """Builds a model from one replica's batch.

    Keras builds it from the replicas' mean batch, which fails when their shapes differ.
    """

    def _builds_in_its_step(self) -> bool:
        return False

    def _maybe_symbolic_build(
        self: keras.Model, iterator: Data = None, data_batch: Data = None
    ) -> None:
        if self._distribute_strategy is None or self._builds_in_its_step():
            return
        strategy = self._distribute_strategy
        with contextlib.nullcontext() if tf.distribute.has_strategy() else strategy.scope():
            for *_, batches in iterator or ():
                data_batch = strategy.experimental_local_results(next(batches))[0]
                break
            self._symbolic_build(data_batch=data_batch)


def strategy_of_model(model: keras.Model) -> tf.distribute.Strategy | None:
    """Returns the strategy that a model was made under, if any."""
    return model._distribute_strategy


def leave_strategy(model: keras.Model) -> None:
    """Makes a copy of a model run on one device."""
    model._distribute_strategy = None
