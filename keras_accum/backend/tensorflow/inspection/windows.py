"""Makes both forms of a window from the data that `verify` gets: its parts and the large batch."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_accum._support import keras_internals
from keras_accum.backend.tensorflow.runtime import batching
from keras_accum.backend.tensorflow.trace.signature import Signature, tensors_of
from keras_accum.models import model_state
from keras_accum.models.outcomes import CannotJoin
from keras_accum.models.step import has_own_step


class Unstacked(NamedTuple):
    """A large batch whose inputs cannot be stacked, so that the model runs on each part's.

    Attributes:
        batch: The first part's inputs, and the targets and weights of all.
        inputs: Those of each part.
    """

    batch: Any
    inputs: Sequence[Any]

    def call(self, original: Callable[..., Any], _: Any, **kwargs: Any) -> Any:
        """Stands in for the model's `call`."""
        outputs = [original(x, **kwargs) for x in self.inputs]
        return tf.nest.map_structure(lambda *own: tf.concat(own, 0), *outputs)


def cut_batch(batch: Any, parts: int) -> list[Any]:
    if not has_plain_rows(batch):
        raise ValueError(
            "`verify` cannot cut this batch up, because its tensors have different numbers of "
            f"rows. Received first dimensions of {batching.lengths(batch)}. Pass a list or a "
            "`tf.data.Dataset` of ready-made micro-batches."
        )
    rows = int(batching.count_rows(batch))
    if rows < 2:
        raise ValueError("`verify` needs one batch of arrays with at least 2 rows, to cut it up.")
    size = math.ceil(rows / parts)
    return [batching.slice_rows(batch, i, min(i + size, rows)) for i in range(0, rows, size)]


def has_plain_rows(batch: Any) -> bool:
    return Signature.of([batch]).group_count == 1


def join_batches(model: keras.Model, parts: Sequence[Any], may_stay_apart: bool = False) -> Any:
    """Returns the large batch. Shorter rows are padded as the data pads its own.

    If they `may_stay_apart`, inputs that only the model sees are not padded.
    """
    if may_stay_apart and (unstacked := _unstacked(model, parts)):
        return unstacked
    is_single = all(set(batching.lengths(part)) == {1} for part in parts)

    def concat(*leaves: Any) -> Any:
        if not isinstance(leaves[0], batching.TENSORS):
            return leaves[0]
        is_dense = isinstance(leaves[0], tf.Tensor)
        if is_dense and not is_single and all(leaf.shape[:1] in ([], [1]) for leaf in leaves):
            if all(np.array_equal(leaf, leaves[0]) for leaf in leaves):
                return leaves[0]
            if not leaves[0].shape.rank or all(map(has_plain_rows, parts)):
                raise CannotJoin("an input that all rows share differs between them")
        if isinstance(leaves[0], tf.SparseTensor):
            return tf.sparse.concat(0, list(leaves), expand_nonconcat_dims=True)
        return tf.concat(_padded(leaves) if is_dense else leaves, 0)

    if all(map(has_plain_rows, parts)):
        return tf.nest.map_structure(concat, *parts)
    for shifted in _renumbered(parts):
        whole = tf.nest.map_structure(concat, *shifted)
        if _predicts_alike(model, whole, parts):
            return whole
    raise CannotJoin(
        "their tensors have different numbers of rows, and no way of renumbering their indices "
        "gives the same outputs"
    )


def _unstacked(model: keras.Model, parts: Sequence[Any]) -> Unstacked | None:
    def is_stackable(structures: Sequence[Any]) -> bool:
        dense = ([t for t in tensors_of(own) if isinstance(t, tf.Tensor)] for own in structures)
        return len({tuple(tuple(t.shape[1:]) for t in own) for own in dense}) == 1

    if has_own_step(model) or not all(isinstance(part, tuple) and part[1:] for part in parts):
        return None
    inputs, rest = [part[0] for part in parts], [part[1:] for part in parts]
    is_bag = all(set(batching.lengths(own)) == {1} for own in rest)
    is_bag = is_bag and any(set(batching.lengths(own)) != {1} for own in inputs)
    if not (is_stackable(rest) and (is_bag or not is_stackable(inputs))):
        return None
    return Unstacked((inputs[0], *join_batches(model, rest)), inputs)


def _padded(leaves: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    shape = np.max([leaf.shape for leaf in leaves], axis=0) if leaves[0].shape.rank else ()
    if all(tuple(leaf.shape[1:]) == tuple(shape[1:]) for leaf in leaves):
        return list(leaves)
    # Labels that are to be ignored are negative, and all else pads with zeros.
    is_signed = leaves[0].dtype.is_integer
    filler = (
        min(0, *(np.min(leaf) for leaf in leaves)) if is_signed else tf.zeros((), leaves[0].dtype)
    )
    margins = (
        [[0, 0], *([0, a - b] for a, b in zip(shape[1:], leaf.shape[1:], strict=True))]
        for leaf in leaves
    )
    return [
        tf.pad(leaf, own, constant_values=filler) for leaf, own in zip(leaves, margins, strict=True)
    ]


def _renumbered(parts: Sequence[Any]) -> Iterator[list[Any]]:
    """Yields each way in which the integer inputs of graphs might count other inputs' rows."""
    flat = [tf.nest.flatten(part) for part in parts]
    inputs = len(tf.nest.flatten(keras.utils.unpack_x_y_sample_weight(parts[0])[0]))
    counts = set(zip(*(batching.lengths(part) for part in parts), strict=True))

    def choices(column: Sequence[Any]) -> list[Any]:
        if not (isinstance(column[0], tf.Tensor) and column[0].dtype.is_integer):
            return [None]
        highest = [np.max(leaf, initial=-1) for leaf in column]
        return [*(own for own in sorted(counts) if np.all(np.less(highest, own))), None]

    columns = list(zip(*flat, strict=True))
    options = [choices(column) if i < inputs else [None] for i, column in enumerate(columns)]
    for chosen in itertools.islice(itertools.product(*options), 64):
        yield [
            tf.nest.pack_sequence_as(
                part,
                [
                    leaf if own is None else leaf + sum(own[:k])
                    for leaf, own in zip(leaves, chosen, strict=True)
                ],
            )
            for k, (part, leaves) in enumerate(zip(parts, flat, strict=True))
        ]


def _predicts_alike(model: keras.Model, whole: Any, parts: Sequence[Any]) -> bool:
    def outputs(data: Any) -> list[Any]:
        x = keras.utils.unpack_x_y_sample_weight(data)[0]
        return tf.nest.flatten(keras_internals.call_model(model, x, training=False))

    try:
        with model_state.frozen(model_state.all_variables(model)):
            apart = [tf.concat(own, 0) for own in zip(*map(outputs, parts), strict=True)]
            pairs = list(zip(outputs(whole), apart, strict=True))
    except (tf.errors.OpError, ValueError, NotImplementedError):
        return False
    return all(a.shape == b.shape and np.allclose(a, b, rtol=1e-2, atol=1e-4) for a, b in pairs)
