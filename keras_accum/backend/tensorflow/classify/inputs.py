"""Makes the values of the step's inputs, and the nodes that take a micro-batch from each."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from keras_accum.backend.tensorflow.classify.rules import ragged
from keras_accum.backend.tensorflow.classify.values import Pointer, Value, entries_array
from keras_accum.backend.tensorflow.classify.views import Views
from keras_accum.backend.tensorflow.trace.signature import Signature
from keras_accum.plan.nodes import Kind, Port
from keras_accum.plan.sizes import Dim, Size


def values(views: Views, signature: Signature) -> list[Value]:
    """Returns one value for each plain tensor that the batch consists of."""
    reader, found = _Reader(views), []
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
    def __init__(self, views: Views) -> None:
        self.builder, self.views = views.builder, views
        self.counting = views.counting
        self.rows: Dim = Size.of(self.counting.batch)
        self.span = self.builder.given(Kind.ROW, "start"), self.builder.given(Kind.ROW, "count")
        self._numbers = itertools.count()

    def next(self) -> Port:
        return self.builder.given(Kind.ONCE, "input", next(self._numbers))

    def shared(self, spec: tf.TensorSpec) -> Value:
        return self.views.complete(Value(spec.dtype, tuple(spec.shape), whole=self.next()))

    def length(self, measure: Any, share: Port) -> Dim:
        """Makes a size for a length of the share. Replicas may differ in it."""
        if self.builder.target.replicas == 1:
            return self.counting.symbol(lambda: self.builder.once(measure, share))
        self.counting.has_uneven_shares = True
        return self.counting.measured(lambda: self.builder.row(measure, share))

    def part(self, share: Port, dtype: tf.DType, rows: Dim, rest: Any, *span: Port) -> Value:
        shape = [
            self.length(lambda tensor, i=i: tf.shape(tensor)[i], share) if dim is None else dim
            for i, dim in enumerate(rest, 1)
        ]
        inside = self.builder.row(_window, share, *span)
        return Value(dtype, (rows, *shape), 0, inside, self._as_whole(share))

    def _as_whole(self, share: Port) -> Port | None:
        return share if self.builder.target.replicas == 1 else None

    def _entries(self, edges: Port) -> tuple[Dim, tuple[Port, Port]]:
        """Returns the entries from the first of these numbers to the last, and their span."""

        def span(edges: tf.Tensor) -> list[tf.Tensor]:
            return [tf.cast(number, "int32") for number in (edges[0], edges[-1] - edges[0])]

        node = self.builder.row(span, edges, outputs=2).node
        count = Port(node, 1)
        return Size.of(self.counting.ragged(lambda: count, 8)), (Port(node, 0), count)

    def ragged(self, spec: tf.RaggedTensorSpec) -> list[Value]:
        flat, rows, span, splits = self.next(), self.rows, self.span, []
        for _ in range(spec.ragged_rank):
            share = self.next()
            edges = self.builder.row(lambda t, start, n: _window(t, start, n + 1), share, *span)
            entries, span = self._entries(edges)
            local = self.builder.row(lambda edges: edges - edges[0], edges)
            own = ragged.splits(self.views, local, spec.row_splits_dtype, rows, entries)
            splits.append(replace(own, whole=self._as_whole(share)))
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

        numbers = self.builder.once(lambda indices: indices[:, 0], indices)
        entries, span = self._entries(self.builder.row(edges, numbers, *self.span))
        own = self.part(indices, tf.int64, entries, [rank], *span)
        inside = self.builder.row(from_start, self.views.local(own), self.span[0])
        own = replace(own, inside=inside, pointer=Pointer(self.rows, 1 if rank > 1 else None))
        shape = [
            self.length(lambda shape, i=i: tf.cast(shape[i], "int32"), dense_shape)
            if dim is None
            else dim
            for i, dim in enumerate(spec.shape[1:], 1)
        ]
        size = self.views.of_entries(entries_array([self.rows, *shape]), tf.int64)
        return [own, self.part(flat, spec.dtype, entries, (), *span), size]
