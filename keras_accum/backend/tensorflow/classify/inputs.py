"""Makes the values of the step's inputs, and the nodes that take a micro-batch from each."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from keras_accum._support.aliases import Function
from keras_accum.backend.tensorflow.classify.rules import ragged
from keras_accum.backend.tensorflow.classify.values import Pointer, Value, entries_array
from keras_accum.backend.tensorflow.classify.views import Views
from keras_accum.backend.tensorflow.trace.signature import Signature
from keras_accum.plan.nodes import Kind, Port
from keras_accum.plan.sizes import Dim, Size


def values(views: Views, signature: Signature) -> list[Value]:
    """Returns one value for each plain tensor that the batch consists of."""
    numbers, inputs = itertools.count(), list[Value]()
    groups = [_InputGroup(views, number, numbers) for number in range(signature.group_count)]
    for spec, number in zip(signature.specs, signature.groups, strict=True):
        group = groups[number or 0]
        if number is None:
            inputs += map(group.shared, tf.nest.flatten(spec, expand_composites=True))
        elif isinstance(spec, tf.RaggedTensorSpec):
            inputs += group.ragged(spec)
        elif isinstance(spec, tf.SparseTensorSpec):
            inputs += group.sparse(spec)
        else:
            share = group.next()
            inputs.append(group.part(share, spec.dtype, group.rows, spec.shape[1:], *group.span))
    return inputs


def _window(tensor: tf.Tensor, start: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    rest = tensor.shape.rank - 1
    begin, size = ([edge, *[fill] * rest] for edge, fill in ((start, 0), (count, -1)))
    return tf.slice(tensor, tf.stack(begin), tf.stack(size))


class _InputGroup:
    """Reads the inputs that have one group of rows. `numbers` counts all plain tensors."""

    def __init__(self, views: Views, group: int, numbers: Iterator[int]) -> None:
        self.builder, self.views, self.counting = views.builder, views, views.counting
        self.rows: Dim = Size.of(self.counting.of_inputs(group) if group else self.counting.batch)
        self.span = [self.builder.given(Kind.ROW, name, group) for name in ("start", "count")]
        self._numbers = numbers

    def next(self) -> Port:
        kind = Kind.ROW if self.builder.target.is_held else Kind.ONCE
        return self.builder.given(kind, "input", next(self._numbers))

    def shared(self, spec: tf.TensorSpec) -> Value:
        port = self.builder.given(Kind.ONCE, "input", next(self._numbers))
        return self.views.with_symbols(Value(spec.dtype, tuple(spec.shape), whole=port))

    def length(self, measure: Function, share: Port) -> Dim:
        """Makes a size for a length of the share. Replicas and held batches may differ in it."""
        if not self.builder.target.is_in_pieces:
            return self.counting.symbol(lambda: self.builder.once(measure, share))
        self.counting.has_uneven_shares = True
        return self.counting.measured(lambda: self.builder.row(measure, share))

    def part(
        self, share: Port, dtype: tf.DType, rows: Dim, rest: Sequence[int | None], *span: Port
    ) -> Value:
        shape = [
            self.length(lambda tensor, i=i: tf.shape(tensor)[i], share) if dim is None else dim
            for i, dim in enumerate(rest, 1)
        ]
        inside = self.builder.row(_window, share, *span)
        return Value(dtype, (rows, *shape), 0, inside, self._as_whole(share))

    def _as_whole(self, share: Port) -> Port | None:
        return None if self.builder.target.is_in_pieces else share

    def _entries(self, edges: Port) -> tuple[Dim, tuple[Port, Port]]:
        """Returns the entries from the first of these numbers to the last, and their span."""

        def span(edges: tf.Tensor) -> list[tf.Tensor]:
            return [tf.cast(number, "int32") for number in (edges[0], edges[-1] - edges[0])]

        node = self.builder.row(span, edges, outputs=2).node
        count = Port(node, 1)
        return Size.of(self.counting.uneven_group(lambda: count, 8)), (Port(node, 0), count)

    def ragged(self, spec: tf.RaggedTensorSpec) -> list[Value]:
        flat, rows, splits = self.next(), self.rows, []
        span: Sequence[Port] = self.span
        for _ in range(spec.ragged_rank):
            share = self.next()
            edges = self.builder.row(lambda t, start, n: _window(t, start, n + 1), share, *span)
            entries, span = self._entries(edges)
            local = self.builder.row(lambda edges: edges - edges[0], edges)
            level = ragged.splits(self.views, local, spec.row_splits_dtype, rows, entries)
            splits.append(replace(level, whole=self._as_whole(share)))
            rows = entries
        rest = spec.shape[1 + spec.ragged_rank :]
        return [self.part(flat, spec.dtype, rows, rest, *span), *splits]

    def sparse(self, spec: tf.SparseTensorSpec) -> list[Value]:
        indices, flat, dense_shape = self.next(), self.next(), self.next()
        rank = spec.shape.rank

        def edges(numbers: tf.Tensor, start: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
            return tf.searchsorted(numbers, tf.cast(tf.stack([start, start + count]), "int64"))

        def from_start(indices: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
            return indices - tf.cast(start, "int64") * np.eye(1, rank, dtype="int64")

        numbers = self.builder.compute(lambda indices: indices[:, 0], indices)
        entries, span = self._entries(self.builder.row(edges, numbers, *self.span))
        coordinates = self.part(indices, tf.int64, entries, [rank], *span)
        inside = self.builder.row(from_start, self.views.part_as_batch(coordinates), self.span[0])
        coordinates = replace(
            coordinates, inside=inside, pointer=Pointer(self.rows, 1 if rank > 1 else None)
        )
        shape = [
            self.length(lambda shape, i=i: tf.cast(shape[i], "int32"), dense_shape)
            if dim is None
            else dim
            for i, dim in enumerate(spec.shape[1:], 1)
        ]
        size = self.views.of_entries(entries_array([self.rows, *shape]), tf.int64)
        return [coordinates, self.part(flat, spec.dtype, entries, (), *span), size]
