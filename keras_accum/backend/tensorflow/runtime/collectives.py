"""Sums and gathers tensors over replicas, also over those of other workers."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from keras_accum.backend.tensorflow.runtime import distribute

# Called by each replica


def exchange(gradients: list[tf.Tensor]) -> list[tf.Tensor]:
    """Sums gradients over replicas. Nothing else moves data of the model's size."""
    if distribute.replicas() == 1:
        return gradients
    return tf.distribute.get_replica_context().all_reduce("SUM", gradients)


def total(value: tf.Tensor) -> tf.Tensor:
    """Sums a small tensor over replicas."""
    return value if distribute.replicas() == 1 else tf.reduce_sum(gather(value[None]), axis=0)


def gather(value: tf.Tensor) -> tf.Tensor:
    """Concatenates a tensor's rows from all replicas, in their order."""
    if distribute.replicas() == 1:
        return value
    join = (
        _between_workers
        if distribute.has_workers(distribute.current())
        else functools.partial(tf.concat, axis=0)
    )
    # A copy, because Python objects that are the same on all replicas count as one.
    gathered = distribute.once(lambda parts: join(distribute.local(parts)), tf.identity(value))
    return tf.ensure_shape(gathered, [None, *value.shape[1:]])


def mean(value: tf.distribute.DistributedValues) -> tf.Tensor:
    """Averages a value over the replicas. It is called across them."""
    return distribute.current().reduce("MEAN", value, axis=None)


# Called across replicas, with a list entry for each replica in this process


def _per_replica(values: Sequence[tf.Tensor]) -> tf.distribute.DistributedValues:
    remaining = iter(values)
    return distribute.current().experimental_distribute_values_from_function(
        lambda _: next(remaining)
    )


def packed(
    sums: Sequence[Sequence[tf.Tensor]], tables: Sequence[Sequence[tf.Tensor]]
) -> tuple[list[list[tf.Tensor]], list[list[tf.Tensor]]]:
    """Exchanges many tensors at once, whose shapes all replicas agree on.

    The `sums` come back summed. The `tables` come back with each replica's along a new first axis.
    """
    sent = [[*tensors, *_table(i, tables[i])] for i, tensors in enumerate(sums)]
    received, unpacked = _summed(sent), []
    for device, tensors, entries in zip(distribute.devices(), received, tables, strict=True):
        with tf.device(device):
            widths = [t.shape.num_elements() * _pieces(t.dtype) for t in entries]
            columns = tf.split(tensors.pop(), widths, axis=1) if entries else []
            unpacked.append(list(map(_from_floats, columns, entries)))
    return received, unpacked


def _table(index: int, entries: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Returns one table of zeros with the replica's entries in its row, or none without entries."""
    with tf.device(distribute.devices()[index]):
        number = distribute.replica_number(index)
        margins = [[number, distribute.replicas() - number - 1], [0, 0]]
        rows = [tf.pad(_as_floats(tensor)[None], margins) for tensor in entries]
        return [tf.concat(rows, 1)] if rows else []


def _summed(sent: Sequence[Sequence[tf.Tensor]]) -> list[list[tf.Tensor]]:
    """Sums each replica's tensors over all replicas, in one exchange for each type."""
    received = [list(tensors) for tensors in sent]
    for dtype in dict.fromkeys(tensor.dtype for tensor in sent[0]):
        at = [i for i, tensor in enumerate(sent[0]) if tensor.dtype == dtype]
        values = [_per_replica([tensors[i] for tensors in sent]) for i in at]
        totals = distribute.current().extended.batch_reduce_to("SUM", [(v, v) for v in values])
        for i, total in zip(at, totals, strict=True):
            for tensors, part in zip(received, distribute.local(total), strict=True):
                tensors[i] = part
    return received


def _pieces(dtype: tf.DType) -> int:
    return 1 if dtype.size < 2 or dtype == tf.float32 else dtype.size // 2


def _as_floats(tensor: tf.Tensor) -> tf.Tensor:
    """Encodes a tensor's bits, 16 at a time, as floats that a sum with zeros leaves exact."""
    is_cut = tensor.dtype.size >= 2 and tensor.dtype != tf.float32
    return tf.reshape(tf.cast(tf.bitcast(tensor, "int16") if is_cut else tensor, "float32"), [-1])


def _from_floats(table: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    shape, pieces = [table.shape[0], *like.shape], _pieces(like.dtype)
    if like.dtype.size < 2 or like.dtype == tf.float32:
        return tf.cast(tf.reshape(table, shape), like.dtype)
    bits = tf.cast(tf.reshape(table, shape + [pieces] * (pieces > 1)), "int16")
    return tf.bitcast(bits, like.dtype)


def gather_padded(parts: Sequence[tf.Tensor], filler: tf.Tensor) -> list[tf.Tensor]:
    """Concatenates all replicas' parts, after padding their other axes to the longest."""
    shape = parts[0].shape
    if None in shape[1:]:
        shapes = gather_all([tf.shape(part)[None] for part in parts])
        parts = [
            tf.pad(part, _margins(part, tf.reduce_max(table, 0)), constant_values=filler)
            for part, table in zip(parts, shapes, strict=True)
        ]
    return [tf.ensure_shape(whole, [None, *shape[1:]]) for whole in gather_all(parts)]


def _margins(part: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    missing = (shape - tf.shape(part)) * ([0] + [1] * (part.shape.rank - 1))
    return tf.stack([0 * missing, missing], axis=1)


def gather_all(parts: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    if distribute.has_workers(distribute.current()):
        parts = [_between_workers(parts)]
    wholes = []
    for device in distribute.devices():
        with tf.device(device):
            wholes.append(tf.concat(list(parts), 0))
    return wholes


def _between_workers(parts: Sequence[tf.Tensor]) -> tf.Tensor:
    """Concatenates the parts of all workers, by way of a type that collectives can carry."""
    dtype = parts[0].dtype
    if dtype == tf.string:
        flat = [tf.reshape(part, [-1]) for part in parts]
        lengths = _between_workers([tf.strings.length(texts) for texts in flat])
        data = _between_workers(
            [tf.io.decode_raw(tf.strings.reduce_join(texts), "uint8") for texts in flat]
        )
        text = tf.strings.reduce_join(
            tf.gather([bytes([i]) for i in range(256)], tf.cast(data, "int32"))
        )
        strings = tf.strings.substr(text, tf.cumsum(lengths, exclusive=True), lengths)
        return tf.reshape(strings, tf.concat([[-1], tf.shape(parts[0])[1:]], 0))
    if dtype.is_complex:
        pairs = _between_workers([tf.stack([tf.math.real(p), tf.math.imag(p)], -1) for p in parts])
        return tf.complex(pairs[..., 0], pairs[..., 1])
    wide = dtype if dtype == tf.float64 else "float32" if dtype.is_floating else "int64"
    sent = []
    for device, part in zip(distribute.devices(), parts, strict=True):
        with tf.device(device):
            sent.append(tf.identity(tf.cast(part, wide)))
    return tf.cast(distribute.current().gather(_per_replica(sent), axis=0), dtype)


def from_first(value: tf.Tensor) -> tf.Tensor:
    """Returns the first worker's version of a tensor."""
    if not distribute.has_workers(distribute.current()) or value.dtype in (tf.variant, tf.resource):
        return value
    first = _between_workers([tf.reshape(value, [1, -1])] * len(distribute.devices()))[0]
    return tf.ensure_shape(tf.reshape(first, tf.shape(value)), value.shape)


def agreed(number: int) -> int:
    """Returns the first worker's number. All workers must ask at the same time."""
    strategy = distribute.current()
    if not distribute.has_workers(strategy):
        return number
    with tf.init_scope(), distribute.scope(strategy):
        return int(from_first(tf.constant(number, "int64")))
