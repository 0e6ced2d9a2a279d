"""The window on TensorFlow: sparse gradients, sums that are never copied, and checkpoints."""

import json
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from keras_accum.backend.tensorflow.runtime import buffers, distribute, keras_on_tf, tf_internals
from keras_accum.backend.tensorflow.runtime.batching import Gradient
from keras_accum.backend.tensorflow.window.runtime import Runtime
from keras_accum.window import pending_moments, sums
from keras_accum.window.held import Held


class Window(sums.Window, tf.Module):
    def __init__(self, runtime: Runtime) -> None:
        tf.Module.__init__(self, name="window")
        super().__init__(runtime, _CheckpointedMoments(runtime, lambda: self.held))
        # The ids of the sums that have had a sparse gradient. They may be huge.
        self._tables: set[int] = set()

    def add(self, index: int, gradient: Gradient, factor: tf.Tensor | None) -> None:
        total = keras_on_tf.tf_variable(self.sums[index])
        is_sparse = isinstance(gradient, tf.IndexedSlices)
        if is_sparse:
            self._tables.add(id(self.sums[index]))
        values = tf.cast(gradient.values if is_sparse else gradient, total.dtype)
        with distribute.on_device_of(total):
            if factor is not None:
                values = tf.math.multiply_no_nan(values, tf.cast(factor, total.dtype))
            buffers.add(total, values, gradient.indices if is_sparse else None)

    def _read_sum(self, index: int) -> tf.Tensor:
        total = self.sums[index]
        return buffers.read(keras_on_tf.tf_variable(total), id(total) in self._tables)

    def _set_to_zero(self, variable: keras.Variable, mean: tf.Tensor | None) -> None:
        if mean is None or id(variable) not in self._tables or tf_internals.in_xla():
            super()._set_to_zero(variable, mean)
            return
        # Once its mean has been taken, a table can be cleared in place.
        with tf.control_dependencies([mean]):
            buffers.clear(keras_on_tf.tf_variable(variable), tf.range(variable.shape[0]))


class _CheckpointedMoments(pending_moments.PendingMoments, tf.train.experimental.PythonState):
    """Moments that a checkpoint holds as text, because their shape is not known in advance."""

    def __init__(self, runtime: Runtime, held: Callable[[], Held]) -> None:
        super().__init__(runtime)
        # These two methods are also the only sign that a checkpoint is being written or read.
        self._held = held

    def serialize(self) -> str:
        return json.dumps({"moments": self.to_array().tolist(), "held": len(self._held().batches)})

    def deserialize(self, string_value: str) -> None:
        saved = json.loads(string_value)
        saved = saved if isinstance(saved, dict) else {"moments": saved, "held": 0}  # Format 1.
        self._held().on_load(saved["held"])
        self.from_array(np.array(saved["moments"]))
