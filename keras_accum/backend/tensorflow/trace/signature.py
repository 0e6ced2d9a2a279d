"""The types and shapes of a batch, and which of its tensors have rows."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

import tensorflow as tf

from keras_accum._support.aliases import Data
from keras_accum.backend.tensorflow.graph.traced_ops import checked
from keras_accum.backend.tensorflow.runtime.batching import Input, RowCount, rows_of
from keras_accum.plan.errors import Refused

_Spec: TypeAlias = tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec

DIFFERENT_ROWS = (
    "The inputs, targets and weights of a batch have numbers of rows that do not fit together. "
    "Give those that belong together the same number, and what all rows share a first dimension "
    "of 1."
)
_NOTHING_TO_GO_WITH = (
    "A replica has rows of one input, but none of the input that has the most. Give each replica "
    "at least one row of that, or drop the short last batch."
)


@dataclasses.dataclass(frozen=True)
class Signature:
    """What a plan needs to know of a batch.

    Attributes:
        specs: One for each tensor. If it has rows, their number is unknown.
        groups: For each tensor, a number that all with equally many rows have. Group 0 has the
            most. What all rows share has None, and a first dimension of 1 or none.
        structure: How the batch is nested, with `...` for each tensor.
        swapped: The tensors whose rows the step has on their second axis. Here they come first.
        is_held: Whether the batch is a held window, and so comes as lists of micro-batches.
        is_by_batch: Whether the model takes each of those as a whole, such as a bag or a graph.
    """

    specs: tuple[tf.TypeSpec, ...]
    groups: tuple[int | None, ...]
    structure: Data
    swapped: frozenset[int] = frozenset()
    is_held: bool = False
    is_by_batch: bool = False
    is_one_row: bool = dataclasses.field(default=False, compare=False)

    @classmethod
    def of(cls, pieces: Sequence[Data], known_rows: Collection[int] = ()) -> "Signature":
        """Makes one from the pieces of a batch, given as tensors or as their specs.

        The tensors at the places `known_rows` have rows even if each piece has a single one.
        """
        columns = list(zip(*(map(_spec, tensors_of(piece)) for piece in pieces), strict=True))
        lengths = [tuple(spec.shape[0] if spec.shape.rank else 1 for spec in c) for c in columns]
        has_rows = [set(rows) != {1} for rows in lengths]
        is_one_row = not any(has_rows)  # A single row, for which it makes no difference.
        for i in range(len(columns)) if is_one_row else known_rows:
            has_rows[i] = bool(columns[i][0].shape.rank)
        groups = _groups(lengths, has_rows)
        specs = [_common(column, cut) for column, cut in zip(columns, has_rows, strict=True)]
        structure = tf.nest.map_structure(lambda leaf: ... if _is_tensor(leaf) else leaf, pieces[0])
        return cls(tuple(specs), tuple(groups), structure, is_one_row=is_one_row)

    @property
    def has_rows(self) -> tuple[bool, ...]:
        return tuple(group is not None for group in self.groups)

    @property
    def has_open_lengths(self) -> bool:
        """Whether a dense tensor has an axis beside its rows whose length only a run can tell."""
        return any(
            isinstance(s, tf.TensorSpec) and None in s.shape[1:] for s in self.specs if s.shape.rank
        )

    @property
    def group_count(self) -> int:
        return 1 + max(filter(None, self.groups), default=0)

    def counts(
        self, tensors: Sequence[Input], count: Callable[[Input], RowCount]
    ) -> list[RowCount]:
        """Returns the number of rows in each group, going by its first tensor."""
        first_of = dict(reversed(list(zip(self.groups, tensors, strict=True))))
        return [count(first_of[g]) if g in first_of else 1 for g in range(self.group_count)]

    def checked_counts(self, share: Sequence[Input]) -> list[RowCount]:
        """Returns a share's rows in each group, once a run has made sure that they can be cut."""
        rows, *others = wanted = self.counts(share, rows_of)
        pairs = [
            (rows_of(t), wanted[g])
            for t, g in zip(share, self.groups, strict=True)
            if g is not None
        ]
        if len(pairs) > 1 and not all(isinstance(count, int) for count, _ in pairs):
            are_equal = tf.equal(*map(tf.stack, zip(*pairs, strict=True)))
            rows = checked(rows, tf.reduce_all(are_equal), DIFFERENT_ROWS)
        if others:
            can_be_cut = tf.equal(tf.stack(others), 0) | (rows > 0)
            rows = checked(rows, tf.reduce_all(can_be_cut), _NOTHING_TO_GO_WITH)
        return [rows, *others]

    def at(self, counts: Sequence[int | None]) -> "Signature":
        """Returns the signature of a batch with so many rows in each group."""
        specs = [
            spec if group is None else with_shape(spec, [counts[group], *spec.shape[1:]])
            for spec, group in zip(self.specs, self.groups, strict=True)
        ]
        return dataclasses.replace(self, specs=tuple(specs))

    def arguments(self) -> list[tf.TypeSpec]:
        """Returns the specs of what a plan takes for one replica.

        For a held window those are a list for each plain tensor, and each micro-batch's counts.
        """
        if not self.is_held:
            return list(self.specs)
        lists = [tf.TensorSpec((), tf.variant) for _ in self.components()]
        return [*lists, tf.TensorSpec([None, self.group_count], tf.int32)]

    def components(self) -> list[tf.TensorSpec]:
        """Returns the specs of the plain tensors that the batch consists of."""
        return tf.nest.flatten(self.specs, expand_composites=True)

    def widened(self, other: "Signature") -> "Signature":
        """Returns one that serves both if they differ in lengths alone, and else the other."""
        if dataclasses.replace(self, specs=other.specs) != other:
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
        if other.is_one_row and len(self.specs) == len(other.specs) and not self.is_held:
            specs = [
                with_shape(spec, [1, *spec.shape[1:]]) if theirs and not ours else spec
                for spec, ours, theirs in zip(
                    other.specs, self.has_rows, other.has_rows, strict=True
                )
            ]
            other = dataclasses.replace(other, specs=tuple(specs), groups=self.groups)
        return self.widened(other) == self

    def pack(self, leaves: Sequence[Input]) -> Data:
        """Returns the batch as the step gets it."""
        remaining = (swap(leaf) if i in self.swapped else leaf for i, leaf in enumerate(leaves))
        return tf.nest.map_structure(lambda v: next(remaining) if v is ... else v, self.structure)


def _groups(lengths: Sequence[tuple[int, ...]], has_rows: Sequence[bool]) -> list[int | None]:
    """Returns each tensor's group, given its first length in each piece, which may be None."""
    pairs = list(zip(lengths, has_rows, strict=True))
    counted = {rows for rows, cut in pairs if cut and None not in rows}
    order = sorted(counted, key=lambda rows: (sum(rows), rows), reverse=True)
    # A length that only a run can tell is taken for group 0's, and the run checks that.
    numbers = {rows: i for i, rows in enumerate(order)}
    return [numbers.get(rows, 0) if cut else None for rows, cut in pairs]


def _is_tensor(leaf: Data) -> bool:
    return isinstance(leaf, Input | _Spec)


def tensors_of(data: Data) -> list[Input]:
    return [leaf for leaf in tf.nest.flatten(data) if _is_tensor(leaf)]


def _spec(leaf: Data) -> tf.TypeSpec:
    spec = leaf if isinstance(leaf, _Spec) else tf.type_spec_from_value(leaf)
    if spec.shape.rank is None:
        raise Refused(
            "An input has no known rank, so its rows cannot be found. Give it a shape with "
            "`tf.ensure_shape` in the input pipeline."
        )
    return spec


def _common(specs: Sequence[tf.TypeSpec], has_rows: bool) -> tf.TypeSpec:
    shapes = [spec.shape.as_list() for spec in specs]
    shape = [dims[0] if len(set(dims)) == 1 else None for dims in zip(*shapes, strict=True)]
    return with_shape(specs[0], [None, *shape[1:]] if has_rows else shape)


def with_shape(spec: tf.TypeSpec, shape: Sequence[int | None]) -> tf.TypeSpec:
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)


def swap(tensor: tf.Tensor) -> tf.Tensor:
    return tf.transpose(tensor, [1, 0, *range(2, tensor.shape.rank)])


def plain_tensors(tensors: Sequence[Input]) -> list[tf.Tensor]:
    ordered = [tf.sparse.reorder(t) if isinstance(t, tf.SparseTensor) else t for t in tensors]
    return tf.nest.flatten(ordered, expand_composites=True)
