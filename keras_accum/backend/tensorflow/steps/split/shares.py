"""Takes a batch apart into the replicas' shares."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_accum.backend.tensorflow.runtime import batching, collectives, distribute, feeding
from keras_accum.backend.tensorflow.trace.signature import Signature, tensors_of, with_shape

# How many shapes of batches are remembered.
_MOST_SHAPES = 256


@dataclasses.dataclass(eq=False)
class Layout:
    """What all batches of one shape have in common.

    Attributes:
        rows: The most that any replica has. In a trace, 0 if that is unknown.
        total: The rows of all replicas, if they are known.
        plan: A weak reference to the plan that the last such batch ran on.
    """

    signature: Signature
    rows: int
    total: int | None
    plan: Callable[[], Any] | None = None


class Batch(NamedTuple):
    """A batch as the flat list of tensors that a plan takes."""

    layout: Layout
    # Those of each replica in this process, one after the other.
    tensors: list[Any]


class Reader:
    """Flattens batches, and remembers what it has found out about each shape."""

    def __init__(self, strategy: distribute.Strategy) -> None:
        self._strategy = strategy
        self._is_alone = distribute.is_default(strategy)
        self._known: dict[tuple[Any, ...], Layout] = {}

    def read(self, data: Any, from_replicas: bool = False) -> Batch:
        """Flattens one batch.

        Data that comes `from_replicas` is their shares, even if all of them have passed the same.
        """
        own = [data] if self._is_alone else self._shares(data, from_replicas)
        leaves = [leaf for share in own for leaf in tf.nest.flatten(share)]
        if not all(isinstance(leaf, batching.TENSORS) for leaf in leaves):
            own = [batching.as_tensors(feeding.without_optionals(share)) for share in own]
            leaves = [leaf for share in own for leaf in tf.nest.flatten(share)]
        tensors = [leaf for leaf in leaves if isinstance(leaf, batching.TENSORS)]
        everyone = self._with_other_workers(own, tensors)
        key = (*((type(t), t.dtype, t.shape) for share in everyone for t in tensors_of(share)),)
        known = self._known.get(key) if tf.executing_eagerly() else None
        is_all_tensors = len(leaves) == len(tensors)
        if known is None or not _is_alike(known.signature.structure, own[0], is_all_tensors):
            signature = Signature.of(everyone)
            counts = [_count(signature, share) for share in everyone]
            total = None if None in counts else sum(counts)
            known = Layout(signature, max(count or 0 for count in counts), total)
            if len(self._known) >= _MOST_SHAPES:
                self._known.clear()
            if tf.executing_eagerly():
                self._known[key] = known
        return Batch(known, tensors)

    def _shares(self, data: Any, from_replicas: bool) -> Sequence[Any]:
        with distribute.scope(self._strategy):
            own, count = distribute.local(data), len(distribute.devices())
        if len(own) == count and (from_replicas or distribute.is_shared_out(data)):
            return own
        # `train_on_batch` does not share its batch out.
        data = batching.as_tensors(feeding.without_optionals(data))
        rows = batching.count_rows((tuple(tensors_of(data)),))
        edges = [-(-rows * i // count) for i in range(count + 1)]
        return [batching.slice_rows(data, *edges[i : i + 2]) for i in range(count)]

    def _with_other_workers(self, own: Sequence[Any], tensors: Sequence[Any]) -> Sequence[Any]:
        """Returns the shapes of all workers' shares, so that all of them make the same plan."""
        if not distribute.has_workers(self._strategy):
            return own
        dims = [-1 if dim is None else dim for tensor in tensors for dim in tensor.shape]
        with tf.init_scope():
            table = self._gather(tf.reshape(tf.constant(dims, "int64"), [len(own), -1])).numpy()

        def specs(row: np.ndarray) -> Any:
            remaining = (None if dim < 0 else dim for dim in row.tolist())

            def one(leaf: Any) -> Any:
                if not isinstance(leaf, batching.TENSORS):
                    return leaf
                return with_shape(
                    tf.type_spec_from_value(leaf), [next(remaining) for _ in leaf.shape]
                )

            return tf.nest.map_structure(one, own[0])

        return [specs(row) for row in table]

    @functools.cached_property
    def _gather(self) -> Any:
        @tf.function(autograph=False, input_signature=[tf.TensorSpec([None, None], "int64")])
        def gather(table: tf.Tensor) -> tf.Tensor:
            with distribute.scope(self._strategy):
                rows = [table[i : i + 1] for i in range(len(distribute.devices()))]
                return collectives.gather_all(rows)[0]

        return gather


def _count(signature: Signature, share: Any) -> Any:
    pairs = zip(tensors_of(share), signature.has_rows, strict=True)
    return next((tensor.shape[0] for tensor, has_rows in pairs if has_rows), 1)


def _is_alike(structure: Any, data: Any, is_all_tensors: bool) -> bool:
    try:
        tf.nest.assert_same_structure(structure, data)
    except (TypeError, ValueError):
        return False
    pairs = (
        ()
        if is_all_tensors
        else zip(tf.nest.flatten(structure), tf.nest.flatten(data), strict=True)
    )
    return all(
        isinstance(new, batching.TENSORS) if old is ... else old is new or old == new
        for old, new in pairs
    )


def own_rows(outputs: Any, data: Any) -> Any:
    """Returns this replica's part of outputs that cover the rows of all replicas."""
    if distribute.replicas() == 1:
        return outputs
    rows = batching.count_rows(data)
    start = tf.reduce_sum(collectives.gather(tf.reshape(rows, [1]))[: distribute.replica_id()])
    return batching.slice_rows(outputs, start, start + rows)
