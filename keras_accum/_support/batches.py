"""The rows of a batch whose shapes are known, on any backend.

A *piece* is what one replica gets of one batch. On one device it is the batch itself.
"""

from collections.abc import Callable, Sequence

import keras

from keras_accum._support.aliases import Data, Tensor


def tensors_in(data: Data) -> list[Tensor]:
    return [leaf for leaf in keras.tree.flatten(data) if hasattr(leaf, "shape")]


def map_tensors(function: Callable[..., Tensor], *data: Data) -> Data:
    """Like `keras.tree.map_structure`, and leaves what is no tensor as it is."""
    return keras.tree.map_structure(
        lambda *leaves: function(*leaves) if hasattr(leaves[0], "shape") else leaves[0], *data
    )


def row_counts(data: Data) -> list[int]:
    """Returns the length of each tensor's first axis, if it has one."""
    return [tensor.shape[0] for tensor in tensors_in(data) if len(tensor.shape)]


def most_rows(data: Data) -> int:
    return max(row_counts(data), default=1)


def count_rows(data: Data) -> int:
    """Returns the rows of a batch, going by its first input that is not shared by all rows."""
    x, y, _ = keras.utils.unpack_x_y_sample_weight(data)
    first, *others = row_counts(x) or row_counts(data)
    return first if row_counts(y)[:1] == [1] else next((n for n in (first, *others) if n != 1), 1)


def shared_inputs(pieces: Sequence[Data]) -> list[bool]:
    """Returns for each tensor whether all rows share it: it is a scalar, or has a single row."""
    has_more = any(count != 1 for piece in pieces for count in row_counts(piece))
    return [
        not len(column[0].shape) or (has_more and all(t.shape[0] == 1 for t in column))
        for column in zip(*map(tensors_in, pieces), strict=True)
    ]


def differ_in_length(pieces: Sequence[Data]) -> bool:
    """Whether the pieces differ in an axis other than their rows, and so cannot be stacked."""
    return len({tuple(tuple(t.shape[1:]) for t in tensors_in(piece)) for piece in pieces}) > 1


def stacked(pieces: Sequence[Data], concatenate: Callable[[Sequence[Tensor]], Tensor]) -> Data:
    """Returns the large batch. What all rows share is taken from the first piece."""
    is_shared = iter(shared_inputs(pieces))
    return map_tensors(lambda *parts: parts[0] if next(is_shared) else concatenate(parts), *pieces)


def preprocess(model: keras.Model, data: Data) -> Data:
    """Runs the preprocessing that a keras-hub task does in `fit`, and not in its call."""
    if not hasattr(model, "preprocess_samples"):
        return data
    # A list is one input here, such as a batch of strings.
    return model.preprocess_samples(*data if isinstance(data, tuple) else (data,))
