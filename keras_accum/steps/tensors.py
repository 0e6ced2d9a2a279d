"""Rows of nested, ragged, sparse and masked tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_accum import _internals

_TENSORS = (tf.Tensor, tf.RaggedTensor, tf.SparseTensor)


def convert(data: Any) -> Any:
    """Eager steps get NumPy arrays."""
    return tf.nest.map_structure(lambda v: tf.constant(v) if isinstance(v, np.ndarray) else v, data)


def count_rows(data: Any) -> int | tf.Tensor:
    """The rows of the first input: a Python number if that is known."""
    first = next(value for value in tf.nest.flatten(data) if _has_rows(value))
    if first.shape[0] is not None:
        return first.shape[0]
    return (
        tf.cast(first.nrows(), "int32")
        if isinstance(first, tf.RaggedTensor)
        else tf.shape(first)[0]
    )


def check_rows(data: Any) -> None:
    """Cutting a tensor that does not belong to the rows would train on nonsense."""
    message = (
        "`micro_batch_size` cuts all inputs, targets and weights along their first axis, so they "
        "need the same number of rows. Move what all rows share into the model, or compile with "
        "`accumulation_steps`."
    )
    first, *others = (count_rows(value) for value in tf.nest.flatten(data) if _has_rows(value))
    for rows in others:
        if isinstance(rows, int) and isinstance(first, int):
            if rows != first:
                raise ValueError(f"{message} Received: {first} rows and {rows} rows.")
        else:
            tf.debugging.assert_equal(rows, first, message)


def slice_rows(data: Any, start: Any, stop: Any, size: int | None = None) -> Any:
    """Rows `start` to `stop`, which must exist. `size` is their number, if it never changes."""

    def cut(value: Any) -> Any:
        if not _has_rows(value):
            return value
        if isinstance(value, tf.SparseTensor):
            begin = tf.one_hot(0, value.shape.rank, tf.cast(start, "int64"), dtype="int64")
            extent = tf.concat([[tf.cast(stop - start, "int64")], value.dense_shape[1:]], 0)
            part = tf.sparse.slice(value, begin, extent)
            part.set_shape([size, *value.shape[1:]])
            return part
        if isinstance(value, tf.RaggedTensor):
            return value[start:stop]
        return tf.ensure_shape(value[start:stop], [size, *value.shape[1:]])

    return tf.nest.map_structure(cut, data)


def _has_rows(value: Any) -> bool:
    return isinstance(value, _TENSORS) and value.shape.rank != 0


class _Masked(NamedTuple):
    value: Any
    mask: Any


class _Ragged(NamedTuple):
    values: Any
    row_lengths: Any


def pack(structure: Any) -> Any:
    """Makes masks and ragged parts plain leaves, each of which concatenates along axis 0."""

    def pack_one(value: Any) -> Any:
        mask = _internals.get_mask(value) if isinstance(value, _TENSORS) else None
        if isinstance(value, tf.RaggedTensor):
            value = _Ragged(value.flat_values, value.nested_row_lengths())
        return value if mask is None else _Masked(value, mask)

    return tf.nest.map_structure(pack_one, structure)


def unpack(structure: Any) -> Any:
    def unpack_one(value: Any) -> Any:
        if isinstance(value, _Masked):
            tensor = tf.identity(unpack_one(value.value))
            _internals.set_mask(tensor, value.mask)
            return tensor
        if isinstance(value, _Ragged):
            return tf.RaggedTensor.from_nested_row_lengths(*value, validate=False)
        if isinstance(value, dict):
            return type(value)({key: unpack_one(item) for key, item in value.items()})
        if isinstance(value, list | tuple):
            items = map(unpack_one, value)
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        return value

    return unpack_one(structure)


def map_tensors(function: Callable[..., Any], structure: Any) -> Any:
    return tf.nest.map_structure(
        lambda v: function(v) if isinstance(v, tf.Tensor) else v, structure
    )


def floats(structure: Any) -> list[tf.Tensor]:
    """The leaves that a gradient can reach."""
    leaves = tf.nest.flatten(structure)
    return [leaf for leaf in leaves if isinstance(leaf, tf.Tensor) and leaf.dtype.is_floating]
