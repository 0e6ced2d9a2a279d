"""The window's `Runtime` on TensorFlow. Its base class says what each method does."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import keras
import numpy as np
import tensorflow as tf

from keras_accum._support.aliases import Context, Data, Variable
from keras_accum.backend.tensorflow.runtime import (
    collectives,
    distribute,
    keras_on_tf,
    tf_internals,
)
from keras_accum.backend.tensorflow.runtime.batching import Gradient
from keras_accum.backend.tensorflow.runtime.snapshot import Snapshot
from keras_accum.backend.tensorflow.window import fused
from keras_accum.window import runtime

T = TypeVar("T")


class Runtime(runtime.Runtime):
    def apply(
        self,
        optimizer: keras.Optimizer,
        gradients: Sequence[Gradient],
        variables: Sequence[Variable],
    ) -> None:
        optimizer.apply_gradients(list(zip(gradients, variables, strict=True)))

    def __init__(self, strategy: distribute.Strategy) -> None:
        self.strategy = strategy

    once = staticmethod(distribute.once)
    each = staticmethod(distribute.each)
    total = staticmethod(collectives.total)
    gather = staticmethod(collectives.gather)
    exchange = staticmethod(collectives.exchange)
    already_summed = staticmethod(distribute.already_summed)
    fused_update = staticmethod(fused.update)
    dense = staticmethod(tf.convert_to_tensor)

    @property
    def replicas(self) -> int:
        return distribute.replicas()

    @property
    def replicas_in_all(self) -> int:
        return tf_internals.replicas_of(self.strategy)

    def is_tracing(self) -> bool:
        return not tf.executing_eagerly()

    def scope(self) -> Context:
        return distribute.scope(self.strategy)

    def create(self, make: Callable[[], T]) -> T:
        return distribute.create(self.strategy, make)

    def once_in_order(self, action: Callable[[], None]) -> None:
        def across_replicas(started: Data) -> None:
            # Control dependencies stay behind in the replicas' threads, so a tensor carries them.
            with tf.control_dependencies(distribute.local(started) if distribute.active() else []):
                action()

        distribute.once(across_replicas, tf.constant(0) if distribute.active() else None)

    def first(self, per_replica: Data) -> Data:
        return distribute.local(per_replica)[0]

    def evaluate(self, function: Callable[[], tf.Tensor]) -> np.ndarray:
        def on_replicas() -> tf.Tensor:
            return self.first(self.each(function))

        def run() -> np.ndarray:
            with self.scope():
                if not distribute.active():
                    return function().numpy()
                return tf.function(on_replicas, autograph=False).get_concrete_function()().numpy()

        # A SavedModel asks from within a graph.
        return distribute.in_new_thread(run) if self.is_tracing() else run()

    def has_values(self, variables: Sequence[Variable]) -> bool:
        return all(keras_on_tf.tf_variable(variable).is_initialized() for variable in variables)

    def read(self, variable: Variable) -> tf.Tensor:
        return tf.convert_to_tensor(keras_on_tf.tf_variable(variable))

    def increase(self, variable: Variable, amount: tf.Tensor) -> None:
        keras_on_tf.tf_variable(variable).assign_add(amount, read_value=False)

    def on_device_of(self, variable: Variable) -> Context:
        return distribute.on_device_of(keras_on_tf.tf_variable(variable))

    def restored_on_error(self, variables: Iterable[Variable]) -> Context:
        return Snapshot(variables).restored_on_error()

    def when(
        self,
        condition: tf.Tensor,
        action: Callable[[], None],
        otherwise: Callable[[], None] = lambda: None,
    ) -> None:
        tf.cond(condition, action, otherwise)
