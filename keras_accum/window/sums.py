"""The state of the open window: its one counter, and what has been added up so far."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_accum._support import keras_internals
from keras_accum.backend.tensorflow.runtime import buffers, distribute, tf_internals
from keras_accum.window.pending_moments import PendingMoments


def counter(name: str) -> keras.Variable:
    """An integer that is the same on all replicas."""
    return keras.Variable(0, dtype="int64", trainable=False, name=name)


def read(count: Any) -> int:
    """Keras's `int(variable)` fails under a strategy."""
    return int(count.numpy())


def _replica_sum(name: str, shape: Sequence[int], dtype: str) -> keras.Variable:
    """Each replica adds to its own copy. It saves as their total, and loads in equal shares."""
    return keras.Variable(
        "zeros",
        shape,
        dtype,
        trainable=False,
        autocast=False,
        aggregation="sum",
        synchronization="on_read",
        name=name,
    )


def is_overwritten(variable: Any) -> bool:
    """Whether the "gradient" is the variable's next value, as for float8 scales."""
    return getattr(variable, "overwrite_with_gradient", False)


class Window(tf.Module):
    """Weighted sums of gradients. Its mean is `sums / weight`, both over all replicas."""

    def __init__(self, strategy: distribute.Strategy) -> None:
        super().__init__(name="window")
        self.pending = counter("pending_steps")
        self.length = counter("window_length")
        self.rows = counter("window_rows")
        self.weight = _replica_sum("window_weight", (), "float64")
        self.moments = PendingMoments(strategy)
        self.sums: list[keras.Variable] = []
        self.seen: keras.Variable = None
        # The sums that have had a sparse gradient. They may be huge.
        self._tables: set[int] = set()

    def build(self, variables: Sequence[Any]) -> None:
        for variable in variables:
            name = getattr(variable, "path", variable.name).replace("/", "_") + "_accumulator"
            dtype = "float64" if variable.dtype == "float64" else "float32"
            with distribute.beside(keras_internals.tf_variable(variable)):
                if is_overwritten(variable):
                    total = keras.Variable(
                        "zeros", variable.shape, dtype, trainable=False, name=name
                    )
                else:
                    total = _replica_sum(name, variable.shape, dtype)
            self.sums.append(total)
        # How many micro-batches had a gradient for each variable. None is not the same as zero.
        self.seen = keras.Variable("zeros", [len(variables)], "int64", trainable=False, name="seen")

    def state(self) -> list[keras.Variable]:
        own = [self.pending, self.length, self.rows, self.weight]
        return own if self.seen is None else [*own, self.seen, *self.sums]

    def open_moments(self) -> list[keras.Variable]:
        """The moments as one more variable, for as long as the window holds any."""
        is_open = self.moments.rows and tf.executing_eagerly() and read(self.pending)
        return [self.moments.as_variable()] if is_open else []

    def add(self, index: int, gradient: Any, factor: tf.Tensor | None) -> None:
        """Adds `gradient * factor` in place. A factor of 0 also silences NaN."""
        total = keras_internals.tf_variable(self.sums[index])
        sparse = isinstance(gradient, tf.IndexedSlices)
        if sparse:
            self._tables.add(index)
        values = tf.cast(gradient.values if sparse else gradient, total.dtype)
        with distribute.beside(total):
            if factor is not None:
                values = tf.math.multiply_no_nan(values, tf.cast(factor, total.dtype))
            buffers.add(total, values, gradient.indices if sparse else None)

    def keep_maximum(self, index: int, value: tf.Tensor) -> None:
        # Maxima cannot be saved in shares, so replicas agree on these few numbers at once.
        total = self.sums[index]
        values = distribute.gather(tf.cast(value, total.dtype)[None])
        total.assign(tf.maximum(total, tf.reduce_max(values, axis=0)))

    def add_weight(self, weight: Any) -> None:
        total = keras_internals.tf_variable(self.weight)
        total.assign_add(tf.cast(weight, "float64"), read_value=False)

    def once_per_window(self) -> tf.Tensor:
        """A number that sums to 1 over the window's steps and replicas."""
        return tf.cast(tf.equal(self.pending, 0), "float64") / distribute.replicas()

    def mean(self, variables: Sequence[Any]) -> list[tf.Tensor]:
        """The window's gradient over all replicas, in the variables' types."""
        weight = distribute.total(keras_internals.tf_variable(self.weight).read_value())
        inverse = tf.math.reciprocal_no_nan(weight)
        sums = map(keras_internals.tf_variable, self.sums)
        values = [buffers.read(total, i in self._tables) for i, total in enumerate(sums)]
        for dtype in (tf.float32, tf.float64):
            group = [
                i
                for i, v in enumerate(variables)
                if values[i].dtype == dtype and not is_overwritten(v)
            ]
            if group:
                factor = tf.cast(inverse, dtype)
                summed = distribute.exchange([values[i] for i in group])
                for i, total in zip(group, summed, strict=True):
                    with distribute.beside(keras_internals.tf_variable(self.sums[i])):
                        values[i] = total * factor
        return [tf.cast(value, v.dtype) for value, v in zip(values, variables, strict=True)]

    def clear(self, means: Sequence[tf.Tensor] = ()) -> None:
        """Once a replica's `means` have been taken, its tables can be cleared where they are."""
        in_place = {id(self.sums[i]): means[i] for i in self._tables if means}
        for variable in self.state():
            total = keras_internals.tf_variable(variable)
            with distribute.beside(total):
                if id(variable) in in_place and not tf_internals.in_xla():
                    with tf.control_dependencies([in_place[id(variable)]]):
                        buffers.clear(total, tf.range(variable.shape[0]))
                else:
                    variable.assign(tf.zeros(variable.shape, variable.dtype))
        self.moments.clear()
