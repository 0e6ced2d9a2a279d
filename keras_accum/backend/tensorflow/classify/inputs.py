"""The step's inputs: which of them have rows, and how a micro-batch is taken from each."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_accum.backend.tensorflow.classify.classifier import Classifier
from keras_accum.backend.tensorflow.classify.rules import ragged
from keras_accum.backend.tensorflow.classify.values import Pointer, Value, entries_array
from keras_accum.backend.tensorflow.graph.places import Refused
from keras_accum.backend.tensorflow.runtime.batching import TENSORS, rows_of
from keras_accum.plan.nodes import Kind, Port
from keras_accum.plan.sizes import Dim, Size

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
        """From the replicas' shares of one batch, as tensors or as their specs."""
        columns = list(zip(*(map(_spec, tensors(share)) for share in shares), strict=True))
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
        """One that serves both, if they differ in lengths alone. If not, the other."""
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
        """A single row fits whichever of its tensors are taken to be shared."""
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


def tensors(data: Any) -> list[Any]:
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
    """The plain tensors that a share's consist of, and its number of rows."""
    counts = [rows_of(t) for t, cut in zip(share, signature.has_rows, strict=True) if cut] or [1]
    rows = counts[0]
    if any(not isinstance(count, int) for count in counts) and len(counts) > 1:
        is_same = tf.reduce_all(tf.equal(tf.stack(counts[1:]), rows))
        with tf.control_dependencies([tf.raw_ops.Assert(condition=is_same, data=[DIFFERENT_ROWS])]):
            rows = tf.identity(rows)
    ordered = [tf.sparse.reorder(t) if isinstance(t, tf.SparseTensor) else t for t in share]
    return tf.nest.flatten(ordered, expand_composites=True), rows


def values(classifier: Classifier, signature: Signature) -> list[Value]:
    """One for each component."""
    reader, found = _Reader(classifier), []
    for spec, has_rows in zip(signature.specs, signature.has_rows, strict=True):
        if not has_rows:
            parts = tf.nest.flatten(spec, expand_composites=True)
            found += [reader.shared(part) for part in parts]
        elif isinstance(spec, tf.RaggedTensorSpec):
            found += reader.ragged(spec)
        elif isinstance(spec, tf.SparseTensorSpec):
            found += reader.sparse(spec)
        else:
            share = reader.next()
            found.append(reader.part(share, spec.dtype, reader.rows, spec.shape[1:], *reader.span))
    return found


def _window(tensor: tf.Tensor, start: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    rest = tensor.shape.rank - 1
    begin, size = ([edge, *[fill] * rest] for edge, fill in ((start, 0), (count, -1)))
    return tf.slice(tensor, tf.stack(begin), tf.stack(size))


class _Reader:
    def __init__(self, classifier: Classifier) -> None:
        self.builder, self.views = classifier.builder, classifier.views
        self.counting = classifier.views.counting
        self.rows: Dim = Size.of(self.counting.batch)
        self.span = self.builder.given(Kind.ROW, "start"), self.builder.given(Kind.ROW, "count")
        self._numbers: Iterator[int] = iter(range(2**31))

    def next(self) -> Port:
        return self.builder.given(Kind.ONCE, "input", next(self._numbers))

    def shared(self, spec: tf.TensorSpec) -> Value:
        return self.views.complete(Value(spec.dtype, tuple(spec.shape), whole=self.next()))

    def length(self, measure: Any, share: Port) -> Dim:
        """A size of the share. Replicas may differ in it."""
        if self.builder.replicas == 1:
            return self.counting.symbol(lambda: self.builder.once(measure, share))
        return self.counting.measured(lambda: self.builder.row(measure, share))

    def part(self, share: Port, dtype: tf.DType, rows: Dim, rest: Any, *span: Port) -> Value:
        shape = [
            self.length(lambda tensor, i=i: tf.shape(tensor)[i], share) if dim is None else dim
            for i, dim in enumerate(rest, 1)
        ]
        value = Value(dtype, (rows, *shape), 0, self.builder.row(_window, share, *span))
        value.whole = share if self.builder.replicas == 1 else None
        return value

    def _entries(self, edges: Port) -> tuple[Dim, tuple[Port, Port]]:
        """The entries from the first of these numbers to the last."""

        def span(edges: tf.Tensor) -> list[tf.Tensor]:
            return [tf.cast(number, "int32") for number in (edges[0], edges[-1] - edges[0])]

        node = self.builder.row(span, edges, outputs=2).node
        count = Port(node, 1)
        return Size.of(self.counting.ragged(lambda: count, 8)), (Port(node, 0), count)

    def ragged(self, spec: tf.RaggedTensorSpec) -> list[Value]:
        flat, rows, span, fences = self.next(), self.rows, self.span, []
        for _ in range(spec.ragged_rank):
            share = self.next()
            edges = self.builder.row(lambda t, start, n: _window(t, start, n + 1), share, *span)
            entries, span = self._entries(edges)
            local = self.builder.row(lambda edges: edges - edges[0], edges)
            fences.append(ragged.splits(self.views, local, spec.row_splits_dtype, rows, entries))
            fences[-1].whole = share if self.builder.replicas == 1 else None
            rows = entries
        rest = spec.shape[1 + spec.ragged_rank :]
        return [self.part(flat, spec.dtype, rows, rest, *span), *fences]

    def sparse(self, spec: tf.SparseTensorSpec) -> list[Value]:
        indices, flat, dense_shape = self.next(), self.next(), self.next()
        rank = spec.shape.rank

        def edges(numbers: tf.Tensor, start: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
            return tf.searchsorted(numbers, tf.cast(tf.stack([start, start + count]), "int64"))

        def from_start(indices: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
            return indices - tf.cast(start, "int64") * np.eye(1, rank, dtype="int64")

        numbers = self.builder.once(lambda indices: indices[:, 0], indices)
        entries, span = self._entries(self.builder.row(edges, numbers, *self.span))
        own = self.part(indices, tf.int64, entries, [rank], *span)
        own.inside = self.builder.row(from_start, own.inside, self.span[0])  # type: ignore[arg-type]
        own.pointer = Pointer(self.rows, 1 if rank > 1 else None)
        shape = [
            self.length(lambda shape, i=i: tf.cast(shape[i], "int32"), dense_shape)
            if dim is None
            else dim
            for i, dim in enumerate(spec.shape[1:], 1)
        ]
        size = self.views.of_entries(entries_array([self.rows, *shape]), tf.int64)
        return [own, self.part(flat, spec.dtype, entries, (), *span), size]
