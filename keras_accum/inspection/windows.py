"""Makes both forms of a window from the data that `verify` gets: its parts and the large batch.

It shares no code with the paths that `verify` judges.
"""

import math
from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from keras_accum._support import batches
from keras_accum._support.aliases import Data, Tensor
from keras_accum.backend import backend


class CannotJoin(Exception):
    """Its argument says why there is no large batch to compare with."""


def cut(batch: Data, parts: int) -> list[Data]:
    counts = set(batches.row_counts(batch)) - {1}
    if len(counts) != 1:
        raise ValueError(
            "`verify` needs one batch of arrays with at least 2 rows, and as many in each, to cut "
            f"it up. Received first dimensions of {batches.row_counts(batch)}. Or pass a list or a "
            "`tf.data.Dataset` of ready-made micro-batches."
        )
    size = math.ceil((rows := counts.pop()) / parts)
    return [backend.slice_rows(batch, i, min(i + size, rows)) for i in range(0, rows, size)]


def join(parts: Sequence[Data]) -> Data:
    """Returns the large batch. Shorter rows are padded as the data pads its own."""
    is_single = set(batches.row_counts(parts)) == {1}

    def concatenate(*tensors: Tensor) -> Tensor:
        if all(not len(t.shape) or (t.shape[0] == 1 and not is_single) for t in tensors):
            if all(np.array_equal(tensor, tensors[0]) for tensor in tensors):
                return tensors[0]
            raise CannotJoin("an input with a single row differs between them")
        return backend.concatenate(_padded(tensors))

    try:
        return batches.map_tensors(concatenate, *parts)
    except (TypeError, ValueError) as error:
        raise CannotJoin("they differ in their structure or their types") from error


def _padded(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    shapes = [tuple(tensor.shape[1:]) for tensor in tensors]
    if len(set(shapes)) == 1 or hasattr(tensors[0], "dense_shape"):
        return tensors
    # Labels that are to be ignored are negative, and all else pads with zeros.
    is_signed = keras.backend.standardize_dtype(tensors[0].dtype).startswith("int")
    filler = min(0, *(int(ops.min(tensor)) for tensor in tensors)) if is_signed else None
    missing = np.max(shapes, axis=0) - np.array(shapes)
    return [
        ops.pad(tensor, [(0, 0), *((0, n) for n in lengths.tolist())], constant_values=filler)
        for tensor, lengths in zip(tensors, missing, strict=True)
    ]
