"""Takes a batch apart into the replicas' shares."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_accum._support.aliases import Data
from keras_accum.backend.protocol import Untraceable
from keras_accum.backend.tensorflow.runtime import batching, collectives, distribute
from keras_accum.backend.tensorflow.runtime.batching import Input
from keras_accum.backend.tensorflow.trace.signature import Signature, swap, tensors_of, with_shape

# How many shapes of batches are remembered.
_MOST_SHAPES = 256


@dataclasses.dataclass(eq=False)
class BatchShape:
    """What all batches of one shape have in common.

    Attributes:
        rows: The most that any piece has. In a trace, 0 if that is unknown.
        totals: The rows of all pieces in each group, where they are known.
        longest: The shape of each tensor without its rows, in the piece where it is largest.
        plan: A weak reference to the plan that the last such batch ran on.
        untraceable: Why it had none.
    """

    signature: Signature
    rows: int
    totals: Sequence[int | None]
    longest: tuple[tuple[int, ...], ...] = ()
    plan: Callable[[], Any] | None = None
    untraceable: Untraceable | None = None

    @classmethod
    def of(
        cls, pieces: Sequence[Data], known_rows: Collection[int] = (), **fields: Any
    ) -> "BatchShape":
        """Makes one as `Signature.of` does. The `fields` are the signature's."""
        if fields.get("is_by_batch"):  # What has a single row is that batch's own.
            known_rows = range(len(tensors_of(pieces[0])))
        signature = dataclasses.replace(Signature.of(pieces, known_rows), **fields)
        counts = [signature.counts(tensors_of(piece), lambda t: t.shape[0]) for piece in pieces]
        totals = [None if None in column else sum(column) for column in zip(*counts, strict=True)]
        shapes = [[tuple(n or 0 for n in list(t.shape)[1:]) for t in tensors_of(p)] for p in pieces]
        longest = [
            tuple(map(max, zip(*column, strict=True))) for column in zip(*shapes, strict=True)
        ]
        return cls(signature, max(rows[0] or 0 for rows in counts), totals, tuple(longest))

    def padded(self) -> "BatchShape":
        """Returns the shape for pieces that are all as long as the longest."""
        specs = [
            with_shape(spec, [spec.shape[0], *(n or None for n in rest)]) if rest else spec
            for spec, rest in zip(self.signature.specs, self.longest, strict=True)
        ]
        signature = dataclasses.replace(self.signature, specs=tuple(specs))
        return BatchShape(signature, self.rows, self.totals, self.longest)

    def covers(self, other: "BatchShape") -> bool:
        """Whether it is at least as large as the other in every way."""
        ours, theirs = (tf.nest.flatten([x.rows, x.totals, x.longest]) for x in (self, other))
        pairs = zip(ours, theirs, strict=False)
        return len(ours) == len(theirs) and all((a or 0) >= (b or 0) for a, b in pairs)

    @property
    def total(self) -> int | None:
        return self.totals[0]


class Batch(NamedTuple):
    """A batch as the flat list of tensors that a plan takes."""

    shape: BatchShape
    # Those of each replica in this process, one after the other.
    tensors: list[Input]


class Reader:
    """Flattens batches, and remembers what it has found out about each shape."""

    def __init__(self, strategy: distribute.Strategy | None) -> None:
        self._strategy = strategy
        self._is_alone = distribute.is_default(strategy)
        self._known: dict[Hashable, BatchShape] = {}
        self._latest: Signature | None = None
        # The tensors that the step takes apart along their first axis, so that it has no rows.
        self.swapped: frozenset[int] = frozenset()

    def read(self, data: Data, from_replicas: bool = False) -> Batch:
        """Flattens one batch.

        Data that comes `from_replicas` is their shares, even if all of them have passed the same.
        """
        shares = self.shares(data, from_replicas)
        if self.swapped:
            shares = list(map(self._with_rows_first, shares))
        return Batch(
            self.shape_of(shares), [tensor for share in shares for tensor in tensors_of(share)]
        )

    def shares(self, data: Data, from_replicas: bool = False) -> Sequence[Data]:
        """Returns what each replica in this process gets of the batch, as tensors."""
        pieces = [data] if self._is_alone else self._shares(data, from_replicas)
        if all(isinstance(leaf, Input) for leaf in tf.nest.flatten(pieces)):
            return pieces
        return [batching.as_tensors(share) for share in pieces]

    def shape_of(self, pieces: Sequence[Data], **fields: bool) -> BatchShape:
        """Returns the shape of a batch, given its pieces in this process and as `BatchShape.of`."""
        everyone = self._with_other_workers(pieces)
        tensors = [(type(t), t.dtype, t.shape) for share in everyone for t in tensors_of(share)]
        key: tuple[object, ...] = *tensors, *fields.items()
        known = self._known.get(key) if tf.executing_eagerly() else None
        if known is None or not _is_alike(known.signature.structure, pieces[0]):
            # In a short last batch, a small group may have a single row in each piece.
            latest, with_rows = self._latest, []
            if latest and latest.group_count > 1 and _is_alike(latest.structure, pieces[0]):
                with_rows = [i for i, has_rows in enumerate(latest.has_rows) if has_rows]
            known = BatchShape.of(everyone, with_rows, swapped=self.swapped, **fields)
            self._latest = known.signature
            if len(self._known) >= _MOST_SHAPES:
                self._known.clear()
            if tf.executing_eagerly():
                self._known[key] = known
        return known

    def _with_rows_first(self, share: Data) -> Data:
        numbers = itertools.count()

        def one(leaf: Data) -> Data:
            is_swapped = isinstance(leaf, Input) and next(numbers) in self.swapped
            return swap(leaf) if is_swapped else leaf

        return tf.nest.map_structure(one, share)

    def _shares(self, data: Data, from_replicas: bool) -> Sequence[Data]:
        with distribute.scope(self._strategy):
            shares, count = distribute.local(data), len(distribute.devices())
        if len(shares) == count and (from_replicas or distribute.is_shared_out(data)):
            return shares
        # `train_on_batch` does not share its batch out.
        data = batching.as_tensors(data)
        rows = batching.count_rows((tuple(tensors_of(data)),))
        edges = [-(-rows * i // count) for i in range(count + 1)]
        return [batching.slice_rows(data, *edges[i : i + 2]) for i in range(count)]

    def _with_other_workers(self, shares: Sequence[Data]) -> Sequence[Data]:
        """Returns the shapes of all workers' shares, so that all of them make the same plan."""
        if not distribute.has_workers(self._strategy):
            return shares
        dims = [-1 if dim is None else dim for tensor in tensors_of(shares) for dim in tensor.shape]
        with tf.init_scope():
            table = self.gather(tf.reshape(tf.constant(dims, "int64"), [len(shares), -1])).numpy()

        def specs(row: np.ndarray) -> Data:
            remaining = (None if dim < 0 else dim for dim in row.tolist())

            def one(leaf: Data) -> Data:
                if not isinstance(leaf, Input):
                    return leaf
                return with_shape(
                    tf.type_spec_from_value(leaf), [next(remaining) for _ in leaf.shape]
                )

            return tf.nest.map_structure(one, shares[0])

        return [specs(row) for row in table]

    @functools.cached_property
    def gather(self) -> Callable[[tf.Tensor], tf.Tensor]:
        """Joins all workers' tables of integers. Each has equally many rows for each replica."""

        @tf.function(autograph=False, input_signature=[tf.TensorSpec([None, None], "int64")])
        def gather(table: tf.Tensor) -> tf.Tensor:
            with distribute.scope(self._strategy):
                return collectives.gather_all(tf.split(table, len(distribute.devices())))[0]

        return gather


def _is_alike(structure: Data, data: Data) -> bool:
    """Whether the data is nested as a signature's `structure` is, with the same other values."""
    try:
        tf.nest.assert_same_structure(structure, data)
    except (TypeError, ValueError):
        return False
    return all(
        isinstance(new, Input) if old is ... else old is new or old == new
        for old, new in zip(tf.nest.flatten(structure), tf.nest.flatten(data), strict=True)
    )


def own_rows(outputs: Data, data: Data) -> Data:
    """Returns this replica's part of outputs that cover the rows of all replicas."""
    if distribute.replicas() == 1:
        return outputs
    rows = batching.count_rows(data)
    start = tf.reduce_sum(collectives.gather(tf.reshape(rows, [1]))[: distribute.replica_id()])
    return batching.slice_rows(outputs, start, start + rows)
