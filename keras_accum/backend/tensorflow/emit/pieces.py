"""Where a replica's micro-batches come from: slices of its share, or the batches that it held."""

from collections.abc import Sequence
from typing import Protocol

import tensorflow as tf

from keras_accum.backend.tensorflow.runtime import distribute
from keras_accum.backend.tensorflow.runtime.batching import Input, RowCount
from keras_accum.backend.tensorflow.trace.signature import Signature, plain_tensors


class MicroBatches(Protocol):
    """One replica's micro-batches. `i` is the number of one, and `group` that of a group of rows.

    Attributes:
        rows: The replica's number of rows in each group.
        rounds: Its number of micro-batches.
        tensors: The plain tensors that a plan has between its loops.
    """

    rows: Sequence[RowCount]
    rounds: RowCount
    tensors: Sequence[tf.Tensor]

    def before(self, i: tf.Tensor, group: int) -> tf.Tensor:
        """Returns the rows in the replica's earlier micro-batches."""

    def given(self, name: str, key: int, i: tf.Tensor) -> tf.Tensor:
        """Returns the tensor for a `Given` with the name "start", "count" or "input"."""


def of(
    signature: Signature, arguments: Sequence[Input], size: RowCount | None, device: str
) -> MicroBatches:
    """Returns a replica's micro-batches. `size` is their rows, or None for its whole share."""
    if signature.is_held:
        return _Held(signature, arguments, distribute.host_of(device))
    return _Slices(signature, arguments, size)


def as_lists(
    signature: Signature, batches: Sequence[Sequence[Input]], host: str
) -> list[tf.Tensor]:
    """Returns what a plan takes for one replica's held batches, given the tensors of each."""

    def as_list(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        handle = tf.raw_ops.EmptyTensorList(
            element_shape=-1, max_num_elements=-1, element_dtype=tensors[0].dtype
        )
        for tensor in tensors:
            handle = tf.raw_ops.TensorListPushBack(input_handle=handle, tensor=tensor)
        return handle

    # A replica's share may have no rows, and is then no micro-batch.
    counts = [signature.counts(tensors, lambda t: t.shape[0]) for tensors in batches]
    order = sorted(range(len(batches)), key=lambda i: not any(counts[i]))
    with tf.device(host):
        columns = zip(*(plain_tensors(batches[i]) for i in order), strict=True)
        table = tf.constant([rows for rows in counts if any(rows)], "int32")
        return [*map(as_list, columns), tf.reshape(table, [-1, signature.group_count])]


class _Slices:
    """Cuts each group of a share into the same number of parts."""

    def __init__(self, signature: Signature, share: Sequence[Input], size: RowCount | None) -> None:
        self.rows: Sequence[RowCount] = signature.checked_counts(share)
        rows = self.rows[0]
        self._size = tf.maximum(rows, 1) if size is None else size
        self.rounds = -(-rows // self._size)
        # Or a loop on this device would have the whole batch sent over in each round.
        self.tensors: Sequence[tf.Tensor] = list(map(tf.identity, plain_tensors(share)))

    def before(self, i: tf.Tensor, group: int) -> tf.Tensor:
        if not group:
            return i * self._size
        done = tf.minimum(i * self._size, self.rows[0])
        done, in_group, most = (tf.cast(n, "int64") for n in (done, self.rows[group], self.rows[0]))
        return tf.cast(in_group * done // most, "int32")

    def given(self, name: str, key: int, i: tf.Tensor) -> tf.Tensor:
        rows, size, start = self.rows[0], self._size, self.before(i, key)
        if name == "start":
            return start
        if key:
            return self.before(i + 1, key) - start
        if isinstance(rows, int) and isinstance(size, int) and not rows % size:
            return tf.constant(size)
        return tf.minimum(size, rows - start)


class _Held:
    """Takes one batch at a time from lists in host memory."""

    def __init__(self, signature: Signature, arguments: Sequence[Input], host: str) -> None:
        *self._lists, self._counts = arguments
        self._specs, self._host = signature.components(), host
        self._starts = tf.cumsum(self._counts, exclusive=True)
        self.rows: Sequence[RowCount] = tf.unstack(tf.reduce_sum(self._counts, 0))
        self.rounds = tf.shape(self._counts)[0]
        # What all rows share is the same in each batch. A plan reads no other of these.
        self.tensors: Sequence[tf.Tensor] = [self._item(key, 0) for key in range(len(self._lists))]

    def _item(self, key: int, i: RowCount) -> tf.Tensor:
        spec = self._specs[key]
        with tf.device(self._host):
            item = tf.raw_ops.TensorListGetItem(
                input_handle=self._lists[key], index=i, element_shape=-1, element_dtype=spec.dtype
            )
        item.set_shape(spec.shape)
        return tf.identity(item)

    def before(self, i: tf.Tensor, group: int) -> tf.Tensor:
        return self._starts[i, group]

    def given(self, name: str, key: int, i: tf.Tensor) -> tf.Tensor:
        if name == "input":
            return self._item(key, i)
        return tf.constant(0) if name == "start" else self._counts[i, key]
