"""Counts, slices and joins the rows of nested, ragged and sparse tensors."""

from collections.abc import Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_accum._support.aliases import Data

# A number of rows, which the trace may or may not know.
RowCount: TypeAlias = int | tf.Tensor
Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices
# One tensor of a batch.
Input: TypeAlias = tf.Tensor | tf.RaggedTensor | tf.SparseTensor


def as_tensors(data: Data) -> Data:
    """Converts NumPy's and SciPy's arrays, which a step gets when it is called by hand.

    Keras's data adapters carry each None through tf.data as an empty Optional.
    """

    def one(value: Data) -> Input:
        if isinstance(value, tf.experimental.Optional):
            return None
        if hasattr(value, "tocoo"):
            matrix = value.tocoo()
            return tf.SparseTensor(
                np.stack([matrix.row, matrix.col], 1).astype("int64"), matrix.data, matrix.shape
            )
        return tf.constant(value) if isinstance(value, np.ndarray | np.generic) else value

    return tf.nest.map_structure(one, data)


def rows_of(tensor: Input) -> RowCount:
    """Returns the tensor's number of rows, as a Python number if that is known."""
    if tensor.shape[0] is not None:
        return tensor.shape[0]
    is_ragged = isinstance(tensor, tf.RaggedTensor)
    return tf.cast(tensor.nrows(), "int32") if is_ragged else tf.shape(tensor)[0]


def lengths(data: Data) -> list[int | None]:
    """Returns the first dimension of each tensor that has one."""
    return [tensor.shape[0] for tensor in _with_rows(data)]


def _with_rows(data: Data) -> list[Input]:
    return list(filter(_has_rows, tf.nest.flatten(data)))


def count_rows(data: Data) -> RowCount:
    """Returns the rows of a batch, going by its first input that is not shared by all rows."""
    x, y, _ = keras.utils.unpack_x_y_sample_weight(data)
    first, *others = _with_rows(x) or _with_rows(data)[:1]
    rows = rows_of(first)
    if isinstance(rows, int) and (rows != 1 or lengths(y)[:1] == [1]):
        return rows
    target = next(map(rows_of, _with_rows(y)), None)
    for other in map(rows_of, others):
        if isinstance(rows, int) and isinstance(other, int):
            rows = other if rows == 1 else rows
        else:
            is_shared = tf.equal(rows, 1) & (True if target is None else tf.not_equal(target, 1))
            rows = tf.where(is_shared, other, rows)
    return rows


def slice_rows(data: Data, start: RowCount, stop: RowCount) -> Data:
    """Returns rows `start` to `stop`, which must exist."""
    is_single = set(lengths(data)) == {1}

    def cut(value: Data) -> Input:
        if not _has_rows(value) or (value.shape[0] == 1 and not is_single):
            return value
        if isinstance(value, tf.SparseTensor):
            begin = tf.one_hot(0, value.shape.rank, tf.cast(start, "int64"), dtype="int64")
            extent = tf.concat([[tf.cast(stop - start, "int64")], value.dense_shape[1:]], 0)
            part = tf.sparse.slice(value, begin, extent)
            part.set_shape([None, *value.shape[1:]])
            return part
        return value[start:stop]

    return tf.nest.map_structure(cut, data)


def _has_rows(value: Data) -> bool:
    return isinstance(value, Input) and value.shape.rank != 0


def concatenate(parts: Sequence[Data]) -> Input:
    if isinstance(parts[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(parts), expand_nonconcat_dims=True)
    return tf.concat(list(parts), 0)


def may_have_shape(tensor: Gradient | None, shape: Sequence[int]) -> bool:
    """Whether nothing that is known of the tensor rules this shape out."""
    known = None if isinstance(tensor, tf.IndexedSlices) else getattr(tensor, "shape", None)
    return tf.TensorShape(known).is_compatible_with(shape)


def known_value(tensor: tf.Tensor) -> np.ndarray | None:
    """Returns the tensor's value, or None if only a run can tell it."""
    return tf.get_static_value(tensor)
