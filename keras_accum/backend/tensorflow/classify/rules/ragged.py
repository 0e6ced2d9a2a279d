"""The rules for ragged tensors: their row splits, and the lengths that those come from.

A loop has the splits of its micro-batch, counted from its own first entry.
"""

import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import replace

import tensorflow as tf

from keras_accum.backend.tensorflow.classify.call import Call
from keras_accum.backend.tensorflow.classify.counting import IN_LOOP, is_contiguous
from keras_accum.backend.tensorflow.classify.endings import row_op
from keras_accum.backend.tensorflow.classify.notation import table
from keras_accum.backend.tensorflow.classify.values import Fact, Pointer, Value, entries_array
from keras_accum.backend.tensorflow.classify.views import Views
from keras_accum.backend.tensorflow.graph.totals import Reduced
from keras_accum.plan import sizes
from keras_accum.plan.errors import Unproven
from keras_accum.plan.nodes import Port
from keras_accum.plan.sizes import Dim, Size

_VIEWS = ("ExpandDims", "Reshape")


@dataclasses.dataclass(frozen=True)
class RowSplits(Fact):
    """The value is the row splits of a ragged tensor, which has so many rows and entries.

    Attributes:
        side: "both" for all splits, "starts" without the last, or "ends" without the first.
    """

    rows: Dim
    entries: Dim
    side: str = "both"


def splits(views: Views, port: Port, dtype: tf.DType, rows: Dim, entries: Dim) -> Value:
    def whole() -> Port:
        lengths = views.builder.row(lambda splits: splits[1:] - splits[:-1], port)
        joined = views.whole(Value(dtype, (rows,), 0, lengths))
        return views.builder.once(lambda lengths: tf.pad(tf.cumsum(lengths), [[1, 0]]), joined)

    return Value(dtype, (rows + 1,), inside=port, rebuild=whole).with_facts(
        RowSplits(rows, entries)
    )


def _side(call: Call, port: Port, known: RowSplits, side: str) -> Value:
    value = Value(call.op.outputs[0].dtype, (known.rows,), 0, port, source=call)
    # An end lies past its row, and so does the start of an empty row.
    pointer = Pointer(known.entries, is_certain=False)
    return value.with_pointer(pointer).with_facts(replace(known, side=side))


def slice_splits(
    call: Call, known: RowSplits, kind: str, begin: Dim | None, end: Dim | None, stride: Dim
) -> list[Value]:
    value = call.inputs[0]
    if kind == "index" and begin in (0, -1) and not call.op.outputs[0].shape.rank:
        number = entries_array(known.entries if begin else 0)
        return [call.views.of_entries(number, value.dtype, call)]
    sides: dict[Hashable, str] = {(1, None): "ends", (None, -1): "starts", (0, -1): "starts"}
    if kind != "range" or stride != 1 or (begin, end) not in sides or call.type == "Slice":
        raise Unproven
    port = call.builder.row(call.copy, *map(call.views.part_as_batch, call.inputs))
    return [_side(call, port, known, sides[begin, end])]


def _plain(value: Value) -> Value:
    """Returns the value before any ops that change neither its entries nor their number."""
    while call := value.made_by("Cast", "BroadcastTo", *_VIEWS):
        source = call.inputs[0]
        if call.type == "Cast":
            is_wider = (source.dtype, value.dtype) == (tf.int32, tf.int64)
            fits = value.dtype in (tf.int32, tf.int64) and _between_splits(_plain(source))
            if not (is_wider or fits):
                break
        elif call.type == "BroadcastTo" and sizes.product(source.dims) != sizes.product(value.dims):
            break
        value = source
    return value


def _between_splits(lengths: Value) -> Dim | None:
    """Returns the number of a ragged tensor's entries, if these are the lengths of its rows."""
    difference = lengths.made_by("Sub")
    ends, starts = map(RowSplits.of, difference.inputs) if difference else (None, None)
    is_own = ends and (ends.side, starts) == ("ends", replace(ends, side="starts"))
    return ends.entries if ends and is_own else None


def counted_by(call: Call, lengths: Value) -> Dim:
    """Returns the group of entries of which each row has so many. A negative length means none."""
    lengths = _plain(lengths)

    def total(tensor: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.reduce_sum(tf.maximum(tensor, 0)), "int32")

    def make() -> Dim:
        count = lambda: call.builder.row(total, call.views.part(lengths), sizes=(0,))  # noqa: E731
        return Size.of(call.counting.uneven_group(count, 8))

    return _between_splits(lengths) or call.builder.cached(("entries", lengths), make)


def are_lengths(value: Value) -> bool:
    """Whether it has one integer for each row."""
    is_one_each = value.axis == 0 and all(dim == 1 for dim in value.dims[1:])
    is_cut = is_one_each and is_contiguous(value.rows) and _plain(value).axis is not None
    return is_cut and value.dtype in (tf.int32, tf.int64)


def running_sum(call: Call) -> list[Value] | None:
    """Cuts a `cumsum` of one integer for each row, by going on from the earlier micro-batches."""
    numbers, builder = call.inputs[0], call.builder
    if (
        call.attribute("reverse")
        or call.follows_whole
        or numbers.rank != 1
        or not are_lengths(numbers)
    ):
        return None
    part, axis = map(call.views.part, call.inputs)
    before = call.counting.earlier_sum(builder.row(tf.reduce_sum, part), numbers.dtype)
    add = lambda part, axis, before: call.copy(part, axis)[0] + before  # noqa: E731
    return row_op(call, [part, axis, before], [numbers.dims], [0], add)


def close_splits(call: Call) -> Value | None:
    """Returns row splits for `concat([[0], ends])`, if `ends` are where the rows end."""
    first, *rest = call.inputs[:-1]
    if len(rest) != 1 or first.shape != (1,) or not first.is_zeros:
        return None
    ends, builder = rest[0], call.builder
    running = ends.made_by("Cumsum")
    if (known := RowSplits.of(ends)) and known.side == "ends":
        port, rows, entries = call.views.part_as_batch(ends), known.rows, known.entries
    elif running and not (running.attribute("exclusive") or running.attribute("reverse")):
        lengths = running.inputs[0]
        if running.follows_whole or not are_lengths(lengths):
            return None
        port = builder.row(tf.cumsum, _as_lengths(call, lengths))
        rows, entries = lengths.rows, counted_by(call, lengths)
    else:
        return None
    port = builder.row(lambda ends: tf.pad(ends, [[1, 0]]), port)
    return splits(call.views, port, first.dtype, rows, entries)


def _as_lengths(call: Call, numbers: Value) -> Port:
    """Returns the micro-batch's numbers, once a check has made sure that they can count entries."""
    builder, port = call.builder, call.views.part(numbers)
    if _between_splits(_plain(numbers)):
        return port
    claim = "a running sum of integers that starts with 0 gives the row splits of a ragged tensor"
    part = builder.row(lambda entries: tf.reduce_sum(tf.cast(entries, "float64")), port)
    total = builder.meet(Reduced("Sum", tf.float64, ()), part)
    builder.assume(claim, lambda total: total <= tf.int32.max, total)
    return builder.assume(claim, lambda entries: tf.reduce_all(entries >= 0), port, guarding=port)


def repeated(call: Call) -> Dim | None:
    """Returns the entries that `tf.repeat` selects with its mask, if this mask is that one."""
    less = call.inputs[0].before(*_VIEWS).made_by("Less")
    counter = less and less.inputs[0].made_by("Range")
    if not less or not counter or not counter.inputs[0].is_zeros or counter.inputs[2].constant != 1:
        return None
    longest, lengths = counter.inputs[1], less.inputs[1]
    while guard := longest.made_by("Maximum"):
        longest = guard.inputs[1 if guard.inputs[0].is_zeros else 0]
    maximum = longest.made_by("Max")
    if not maximum or _plain(maximum.inputs[0]) is not _plain(lengths):
        return None
    return counted_by(call, lengths) if lengths.rank > 1 and are_lengths(lengths) else None


def unpadded(call: Call, ids: Value) -> Value:
    """Recovers the pointer that the gradient of `to_tensor` pads with -1 and picks out again."""
    picked = ids.made_by("GatherV2")
    padded = picked and picked.inputs[0].before("Reshape").made_by("RaggedTensorToTensor")
    pointer = padded and padded.inputs[1].pointer
    if (
        not picked
        or not pointer
        or ids.whole
        or ids.axis is None
        or not is_contiguous(pointer.target)
    ):
        return ids
    start = call.counting.span(sizes.first_segment(pointer.target))[0]
    port = call.builder.row(lambda at, by: at - tf.cast(by, at.dtype), call.views.part(ids), start)
    return Value(ids.dtype, ids.shape, ids.axis, port, pointer=pointer._replace(is_certain=False))


def split_strings(call: Call) -> list[Value]:
    """Cuts the split, whose result is sparse and as wide as the batch's longest row."""
    strings, builder = call.inputs[0], call.builder
    if strings.axis != 0 or call.inputs[1].has_rows or not is_contiguous(strings.rows):
        raise Unproven
    node = builder.row(call.copy, *map(call.views.part, call.inputs), outputs=3).node
    rows = Size.of(call.counting.uneven_group(lambda: builder.row(tf.size, Port(node, 1)), 8))
    width = _largest(call, lambda: builder.row(lambda shape: shape[1], Port(node, 2)))
    indices = Value(tf.int64, (rows, 2), 0, Port(node), pointer=Pointer(strings.rows, 1))
    shape = call.views.of_entries(entries_array([strings.rows, width]), tf.int64)
    return [indices, Value(tf.string, (rows,), 0, Port(node, 1)), shape]


def _longest(lengths: tf.Tensor) -> tf.Tensor:
    return tf.reduce_max(tf.pad(lengths, [[1, 0]]))


def _largest(call: Call, in_part: Callable[[], Port]) -> Dim:
    def make() -> Port:
        total = Reduced("Max", tf.int32, ())
        return call.builder.once(tf.nn.relu, call.builder.meet(total, in_part()))

    return call.counting.symbol(make)


def to_tensor(call: Call) -> list[Value]:
    """Pads to the longest row of the batch, unless a length is given."""
    _, values, default, *partitions = call.inputs
    if values.axis != 0 or default.has_rows:
        raise Unproven
    is_numbered = call.attribute("row_partition_types")[0] == b"FIRST_DIM_SIZE"
    rows, lengths = (_by_row_numbers if is_numbered else _by_splits)(call, values, partitions)
    longest = [
        _largest(call, lambda port=port: call.builder.row(_longest, port))  # type: ignore[misc]
        for port in lengths
    ]
    natural = [rows, *longest, *values.dims[1:]]
    wanted = call.sizes(0) if call.inputs[0].rank else [-1] * len(natural)
    if wanted[0] not in (-1, rows):
        raise Unproven
    shape = [usual if dim == -1 else dim for dim, usual in zip(wanted, natural, strict=True)]
    size = call.counting.of(shape, IN_LOOP, call.inputs[0].dtype, local_at=[0])
    ports = [
        size,
        *map(call.views.part, (values, default)),
        *map(call.views.part_as_batch, partitions),
    ]
    return row_op(call, ports, [shape], [0])


def _by_splits(call: Call, values: Value, partitions: list[Value]) -> tuple[Dim, list[Port]]:
    """Returns the rows, and for each ragged axis the micro-batch's lengths."""
    levels = [level for v in partitions if (level := RowSplits.of(v)) and v.axis is None]
    inner = [*(known.rows for known in levels[1:]), values.rows]
    if len(levels) != len(partitions) or [known.entries for known in levels] != inner:
        raise Unproven
    ports = map(call.views.part_as_batch, partitions)
    return levels[0].rows, [call.builder.row(lambda s: s[1:] - s[:-1], port) for port in ports]


def _by_row_numbers(call: Call, values: Value, partitions: list[Value]) -> tuple[Dim, list[Port]]:
    (rows,), numbers = call.sizes(3), partitions[-1]
    is_own = numbers.pointer == Pointer(rows) and numbers.shape == values.dims[:1]
    if len(partitions) != 2 or not is_own or not is_contiguous(rows):
        raise Unproven
    lengths = call.builder.row(
        lambda n: tf.unique_with_counts(n).count, call.views.part_as_batch(numbers)
    )
    return rows, [lengths]


RULES = table({to_tensor: "RaggedTensorToTensor", split_strings: "StringSplit StringSplitV2"})
