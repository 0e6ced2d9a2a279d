"""How the micro-batches' results of a meet combine. A total is carried through its loop."""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from keras_accum._support.aliases import Function
from keras_accum.backend.tensorflow.graph.traced_ops import checked
from keras_accum.backend.tensorflow.runtime import tf_internals
from keras_accum.plan.actions import Carried, StaticShape, Total
from keras_accum.statistics import moments

_WAYS: dict[str, tuple[Function, Function, Callable[[tf.DType], float]]] = {
    "Sum": (tf.add, tf.reduce_sum, lambda _: 0),
    "Prod": (tf.multiply, tf.reduce_prod, lambda _: 1),
    "Max": (tf.maximum, tf.reduce_max, lambda t: -float("inf") if t.is_floating else t.min),
    "Min": (tf.minimum, tf.reduce_min, lambda t: float("inf") if t.is_floating else t.max),
    "Any": (tf.logical_or, tf.reduce_any, lambda _: False),
    "All": (tf.logical_and, tf.reduce_all, lambda _: True),
}


def wide(dtype: tf.DType) -> tf.DType:
    """Returns the type that sums of this type are kept in."""
    return tf.float32 if dtype in (tf.float16, tf.bfloat16) else dtype


def _agree(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(tf.equal(first, second))


@dataclasses.dataclass(eq=False)
class Reduced(Total):
    """Parts combine entry by entry, in one of `_WAYS`. Several meets may share one sum.

    A sum also takes its part as rows and their numbers, which it scatters.

    Attributes:
        buffer: The number of the capture whose variable holds the sum, if one is reused.
    """

    way: str
    dtype: tf.DType
    shape: StaticShape
    buffer: int | None = None

    def neutral(self) -> tf.Tensor:
        return tf.constant(_WAYS[self.way][2](self.dtype), self.dtype)

    def start(self) -> Carried:
        # Where a length is unknown, the first part decides it.
        total = tf.fill([1 if dim is None else dim for dim in self.shape], self.neutral())
        return [total, tf.constant(True)] if self.shape_error else [total]

    def add(self, state: Carried, *parts: tf.Tensor) -> Carried:
        part = tf.cast(parts[0], self.dtype)
        if self.shape_error:
            total, is_first = state
            part = checked(
                part, is_first | _agree(tf.shape(total), tf.shape(part)), self.shape_error
            )
            return [
                tf.ensure_shape(_WAYS[self.way][0](total, part), self.shape),
                tf.constant(False),
            ]
        if len(parts) == 2:
            total, rows = state[0], parts[1][:, None]
            if tf_internals.in_xla() or not self.dtype.is_floating:
                return [tf.tensor_scatter_nd_add(total, rows, part)]
            # Outside XLA, that op would copy the total in each round.
            return [tf.raw_ops.ScatterNdNonAliasingAdd(input=total, indices=rows, updates=part)]
        if self.way == "Sum" and self.dtype.is_floating and None not in self.shape:
            # oneDNN takes an `Add` after a product for its bias, and then fails on a single row.
            return [tf.add_n([state[0], tf.ensure_shape(part, self.shape)])]
        total = _WAYS[self.way][0](state[0], part)
        total.set_shape(self.shape)
        return [total]

    def finish(self, state: Carried) -> tf.Tensor:
        return state[0]

    def merge(self, results: tf.Tensor) -> tf.Tensor:
        return _WAYS[self.way][1](results, axis=0)


@dataclasses.dataclass(eq=False)
class Pooled(Total):
    """Moments, from each micro-batch's counts, means and variances. Layers can lie side by side."""

    shape: StaticShape

    def start(self) -> Carried:
        return [tf.zeros(self.shape, "float64")]

    def add(self, state: Carried, *parts: tf.Tensor) -> Carried:
        rows = [tf.cast(tf.concat(parts[i::3], 0), "float64") for i in range(3)]
        return [moments.merge(state[0], tf.stack(rows))]

    def finish(self, state: Carried) -> tf.Tensor:
        return tf.ensure_shape(state[0], self.shape)

    def merge(self, results: tf.Tensor) -> tf.Tensor:
        return moments.pool(results)


@dataclasses.dataclass(eq=False)
class Joined(Total):
    """Parts lie end to end along their first axis."""

    dtype: tf.DType
    shape: StaticShape
    is_join = True

    def start(self) -> Carried:
        pieces = tf.raw_ops.EmptyTensorList(
            element_shape=[-1], max_num_elements=-1, element_dtype=self.dtype
        )
        return [pieces, tf.constant([0, *(dim or 0 for dim in self.shape[1:])])]

    def add(self, state: Carried, *parts: tf.Tensor) -> Carried:
        pieces, shape = state
        # Flat, so that a replica without any micro-batch can join its none.
        flat = tf.reshape(parts[0], [-1])
        # A part without rows may not know its other lengths.
        lengths = tf.ensure_shape(tf.shape(parts[0]), shape.shape)
        if self.shape_error:
            fits = _agree(lengths[1:], shape[1:]) | tf.equal(lengths[0] * shape[0], 0)
            flat = checked(flat, fits, self.shape_error)
            # Only a part that has rows decides the other lengths.
            lengths = tf.where((lengths[0] > 0) | (shape[0] == 0), lengths, 0)
            shape = tf.where(shape[0] > 0, shape, 0)
        rows = lengths + shape * ([1] + [0] * (len(self.shape) - 1))
        return [
            tf.raw_ops.TensorListPushBack(input_handle=pieces, tensor=flat),
            tf.maximum(rows, shape),
        ]

    def finish(self, state: Carried) -> tf.Tensor:
        flat, _ = tf.raw_ops.TensorListConcatV2(
            input_handle=state[0],
            element_shape=[-1],
            leading_dims=tf.zeros(0, "int64"),
            element_dtype=self.dtype,
        )
        return tf.ensure_shape(tf.reshape(flat, state[1]), [None, *self.shape[1:]])


@dataclasses.dataclass(frozen=True)
class Rounding:
    """The action that rounds a total to the type that its parts had."""

    dtype: tf.DType

    def __call__(self, total: tf.Tensor) -> tf.Tensor:
        return tf.cast(total, self.dtype)
