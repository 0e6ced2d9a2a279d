"""The types and shapes of a batch, and which of its tensors have rows."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_accum.backend.tensorflow.runtime.batching import TENSORS, rows_of
from keras_accum.plan.errors import Refused

_SPECS = (tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec)

DIFFERENT_ROWS = (
    "`micro_batch_size` cuts all inputs, targets and weights along their first axis, so they need "
    "the same number of rows. Give what all rows share a first dimension of 1, bring a batch of "
    "graphs as ragged tensors, or compile with `accumulation_steps`."
)


@dataclasses.dataclass(frozen=True)
class Signature:
    """What a plan needs to know of a batch.

    Attributes:
        specs: One for each tensor. If it has rows, their number is unknown.
        has_rows: The same. What all rows share has a first dimension of 1, or none.
        structure: How the batch is nested, with `...` for each tensor.
    """

    specs: tuple[Any, ...]
    has_rows: tuple[bool, ...]
    structure: Any
    is_one_row: bool = dataclasses.field(default=False, compare=False)

    @classmethod
    def of(cls, shares: Sequence[Any]) -> "Signature":
        """Makes one from the replicas' shares of a batch, given as tensors or as their specs."""
        columns = list(zip(*(map(_spec, tensors_of(share)) for share in shares), strict=True))
        lengths = [[spec.shape[0] if spec.shape.rank else 1 for spec in c] for c in columns]
        has_rows = [any(length != 1 for length in own) for own in lengths]
        if is_one_row := not any(has_rows):  # A single row, for which it makes no difference.
            has_rows = [bool(column[0].shape.rank) for column in columns]
        for own in zip(
            *(own for own, cut in zip(lengths, has_rows, strict=True) if cut), strict=True
        ):
            if len(known := sorted(set(own) - {None})) > 1:
                raise Refused(f"{DIFFERENT_ROWS} Received: {known[0]} rows and {known[-1]} rows.")
        specs = [_common(column, cut) for column, cut in zip(columns, has_rows, strict=True)]
        structure = tf.nest.map_structure(lambda leaf: ... if _is_tensor(leaf) else leaf, shares[0])
        return cls(tuple(specs), tuple(has_rows), structure, is_one_row)

    def widened(self, other: "Signature") -> "Signature":
        """Returns one that serves both if they differ in lengths alone, and else the other."""
        if (self.structure, self.has_rows) != (other.structure, other.has_rows):
            return other
        pairs = list(zip(self.specs, other.specs, strict=True))
        if any(
            (type(a), a.dtype, a.shape.rank) != (type(b), b.dtype, b.shape.rank) for a, b in pairs
        ):
            return other
        specs = [_common(pair, cut) for pair, cut in zip(pairs, self.has_rows, strict=True)]
        return dataclasses.replace(self, specs=tuple(specs))

    def serves(self, other: "Signature") -> bool:
        """Whether a plan for this signature can run batches of the other.

        A batch of a single row fits whichever of its tensors are taken to be shared.
        """
        if other.is_one_row and len(self.specs) == len(other.specs):
            specs = [
                with_shape(spec, [1, *spec.shape[1:]]) if theirs and not ours else spec
                for spec, ours, theirs in zip(
                    other.specs, self.has_rows, other.has_rows, strict=True
                )
            ]
            other = dataclasses.replace(other, specs=tuple(specs), has_rows=self.has_rows)
        return self.widened(other) == self

    def pack(self, leaves: Sequence[Any]) -> Any:
        remaining = iter(leaves)
        return tf.nest.map_structure(lambda v: next(remaining) if v is ... else v, self.structure)


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, TENSORS + _SPECS)


def tensors_of(data: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(data) if _is_tensor(leaf)]


def _spec(leaf: Any) -> Any:
    spec = leaf if isinstance(leaf, _SPECS) else tf.type_spec_from_value(leaf)
    if spec.shape.rank is None:
        raise Refused(
            "An input has no known rank, so its rows cannot be found. Give it a shape with "
            "`tf.ensure_shape` in the input pipeline."
        )
    return spec


def _common(specs: Sequence[Any], has_rows: bool) -> Any:
    shapes = [spec.shape.as_list() for spec in specs]
    shape = [dims[0] if len(set(dims)) == 1 else None for dims in zip(*shapes, strict=True)]
    return with_shape(specs[0], [None, *shape[1:]] if has_rows else shape)


def with_shape(spec: Any, shape: Sequence[int | None]) -> Any:
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)


def components(signature: Signature, share: Sequence[Any]) -> tuple[list[tf.Tensor], Any]:
    """Returns the plain tensors that a share consists of, and its number of rows."""
    counts = [rows_of(t) for t, cut in zip(share, signature.has_rows, strict=True) if cut] or [1]
    rows = counts[0]
    if any(not isinstance(count, int) for count in counts) and len(counts) > 1:
        is_same = tf.reduce_all(tf.equal(tf.stack(counts[1:]), rows))
        with tf.control_dependencies([tf.raw_ops.Assert(condition=is_same, data=[DIFFERENT_ROWS])]):
            rows = tf.identity(rows)
    ordered = [tf.sparse.reorder(t) if isinstance(t, tf.SparseTensor) else t for t in share]
    return tf.nest.flatten(ordered, expand_composites=True), rows
