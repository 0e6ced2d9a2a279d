"""Traces a step as one device would run it on the whole batch, whatever its number of rows."""

from collections.abc import Callable

import keras
import tensorflow as tf

from keras_accum._support import keras_internals
from keras_accum._support.aliases import Function, Logs, Step
from keras_accum.backend.tensorflow.graph.traced_ops import ConcreteFunction
from keras_accum.backend.tensorflow.runtime import distribute, tf_internals
from keras_accum.backend.tensorflow.trace.signature import Signature

_VARIABLE_OPTIONS = (
    *("initial_value", "trainable", "name", "dtype", "shape", "constraint"),
    *("synchronization", "aggregation"),
)


def uses_xla(model: keras.Model) -> bool:
    return bool(model.compiled and model.jit_compile) or tf_internals.in_xla()


def trace(
    model: keras.Model,
    step: Step,
    signature: Signature,
    needs_another: Callable[[], bool] = lambda: True,
) -> ConcreteFunction:
    """Returns a concrete function of the batch's tensors.

    After a trace that has made or built layers, `needs_another` says whether to trace again.
    """
    strategy = model.distribute_strategy

    is_creating = False

    def create(next_creator: Function, **options: object) -> tf.Variable:
        """Makes a variable at once, which spares the second trace that `tf.function` would make."""
        nonlocal is_creating
        if is_creating:
            return next_creator(**options)
        passed = {key: value for key, value in options.items() if key in _VARIABLE_OPTIONS}
        is_creating = True
        try:
            return distribute.create(strategy, lambda: tf.Variable(**passed))
        except TypeError:  # Its first value is computed in the trace, for `tf.function` to lift.
            return next_creator(**options)
        finally:
            is_creating = False

    def traced(*tensors: tf.Tensor) -> Logs:
        with distribute.as_one_device(strategy), tf.variable_creator_scope(create):
            return step(signature.pack(tensors))

    while True:
        layers = _state_of(model)
        function = tf.function(traced, autograph=False, jit_compile=uses_xla(model) or None)
        concrete = function.get_concrete_function(*signature.specs)
        # Building a layer may run it, and one that is new has not been marked as a block.
        if _state_of(model) == layers or not needs_another():
            return concrete


def _state_of(model: keras.Model) -> list[tuple[int, bool]]:
    return [(id(layer), layer.built) for layer in keras_internals.all_layers(model)]
