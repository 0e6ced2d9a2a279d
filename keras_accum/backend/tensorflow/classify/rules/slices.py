"""Ops that take a stretch of an axis, or put stretches together.

Along the rows they stay row ops where they cut and join at the edges of segments, as for two views
of a batch: a micro-batch is then slice i of each segment.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import tensorflow as tf

from keras_accum._support.iteration import spans
from keras_accum.backend.tensorflow.classify.axes import (
    Names,
    Pointers,
    by_axes,
    moved,
    same_pointer,
)
from keras_accum.backend.tensorflow.classify.call import Call, Rule
from keras_accum.backend.tensorflow.classify.counting import IN_LOOP, WHOLE
from keras_accum.backend.tensorflow.classify.endings import row_op, run_whole
from keras_accum.backend.tensorflow.classify.notation import table
from keras_accum.backend.tensorflow.classify.rules import ragged, single_rows
from keras_accum.backend.tensorflow.classify.values import Pointer, Value
from keras_accum.plan import sizes
from keras_accum.plan.errors import Unproven
from keras_accum.plan.nodes import Port
from keras_accum.plan.sizes import Dim


def _but(rank: int, axis: int, name: str | None = None) -> Names:
    return [name if i == axis else i for i in range(rank)]


def _column(value: Value, axis: int, taken: Sequence[int], new_axis: int | None) -> Pointer | None:
    """Returns what is left of a pointer's column among the entries `taken` along an axis."""
    assert value.pointer and value.pointer.axis == axis
    if value.pointer.column not in taken:
        return None
    column = list(taken).index(value.pointer.column)
    return value.pointer._replace(axis=new_axis if len(taken) > 1 else None, column=column)


# Joining


def concat(call: Call) -> list[Value]:
    values = call.inputs[:-1]
    rank = values[0].rank
    (axis,) = call.axes(len(values), rank)
    if splits := ragged.close_splits(call):
        return [splits]
    dims = [value.dims[axis] for value in values]
    if all(value.axis != axis for value in values):
        names = _but(rank, axis)
        pointers = _pointer_among(call, values, axis, dims) or moved(
            call, range(len(values)), names, names
        )
        inputs, output = [names] * len(values), _but(rank, axis, "c")
        return by_axes(call, inputs, [output], lengths={"c": sum(dims)}, pointers=pointers)
    return _concat_rows(call, [v for v, dim in zip(values, dims, strict=True) if dim != 0], axis)


def _concat_rows(call: Call, values: Sequence[Value], axis: int) -> list[Value]:
    """Joins rows to rows, which gives an axis with the segments of all."""
    shape = _with(values[0], axis, sum(value.dims[axis] for value in values))
    if any(value.axis != axis for value in values):
        return run_whole(call, [shape])
    pointer = values[0].pointer
    if pointer and not all(same_pointer(pointer, value.pointer) for value in values):
        pointer = None
    ports = [call.views.part_for(value, pointer) for value in call.inputs]
    (result,) = row_op(call, ports, [shape], [axis])
    return [result.with_pointer(pointer)]


def _pointer_among(
    call: Call, values: Sequence[Value], axis: int, dims: Sequence[Dim]
) -> Pointers | None:
    """Makes a column of row numbers that are put beside other indices."""
    if sizes.symbols_of(dims) or all(value.pointer for value in values):
        return None
    for i, value in enumerate(values):
        if value.pointer and (
            value.pointer.axis == axis or (value.pointer.axis is None and dims[i] == 1)
        ):
            column = cast(int, sum(dims[:i]) + value.pointer.column)
            return [i], [value.pointer._replace(axis=axis, column=column)]
    return None


def pack(call: Call) -> list[Value]:
    values, names = call.inputs, list(range(call.inputs[0].rank))
    axis = call.attribute("axis") % (len(names) + 1)
    output = [*names[:axis], "p", *names[axis:]]
    pointers = moved(call, range(len(values)), names, output)
    if not pointers and not any(
        value.pointer and value.pointer.axis is not None for value in values
    ):
        pointers = _pointer_among(call, values, axis, [1] * len(values))
    inputs = [names] * len(values)
    return by_axes(call, inputs, [output], lengths={"p": len(values)}, pointers=pointers)


def pad(call: Call) -> list[Value]:
    value, sign = call.inputs[0], -1 if call.type == "MirrorPadGrad" else 1
    entries = call.sizes(1)
    margins = list(zip(entries[::2], entries[1::2], strict=True))
    if value.axis is None or margins[value.axis] == (0, 0):
        names = [i if margin == (0, 0) else f"p{i}" for i, margin in enumerate(margins)]
        pairs = zip(names, value.dims, margins, strict=True)
        lengths = {name: dim + sign * sum(m) for name, dim, m in pairs if isinstance(name, str)}
        return by_axes(call, [names], [names], lengths=lengths)
    # The gradient of a slice of segments pads with the other segments.
    axis = value.axis
    if call.type != "Pad":
        raise Unproven
    before, after = (_segments_like(margin, value.rows) for margin in margins[axis])
    shape = [dim + sum(margin) for dim, margin in zip(value.dims, margins, strict=True)]
    shape[axis] = sizes.laid_out([*before, *(sizes.segments_of(value.rows) or ()), *after])
    margins_port = call.counting.of(
        np.array(margins, object), IN_LOOP, call.inputs[1].dtype, local_at=[2 * axis, 2 * axis + 1]
    )
    return row_op(call, [call.views.part(value), margins_port], [shape], [axis])


def _segments_like(length: Dim, rows: Dim) -> Sequence[sizes.Segment]:
    first = sizes.first_segment(rows)._replace(outer=1)
    repeats = sizes.quotient(length, first.size())
    if isinstance(repeats, int) and repeats >= 0:
        return [first] * repeats
    if not (segments := sizes.segments_of(length)):
        raise Unproven
    return segments


# Cutting


def unpack(call: Call) -> list[Value]:
    value = call.inputs[0]
    axis, count = call.attribute("axis") % value.rank, len(call.op.outputs)
    if axis == value.axis:
        call.views.reject_constant(value.rows)
    names = _but(value.rank, axis)
    output = [name for name in names if name is not None]
    pointers = moved(call, [0], names, output)
    if value.pointer and value.pointer.axis == axis:
        pointers = [0], [_column(value, axis, [i], None) for i in range(count)]
    return by_axes(call, [names], [output] * count, pointers=pointers)


def split(call: Call) -> list[Value]:
    at, count = int(call.type == "Split"), len(call.op.outputs)
    value = call.inputs[at]
    (axis,) = call.axes(0 if at else 2, value.rank)
    dim = value.dims[axis]
    lengths: list[Any] = [sizes.quotient(dim, count)] * count if at else call.sizes(1)
    if -1 in lengths:
        lengths[lengths.index(-1)] = dim - sum(lengths) - 1
    if value.axis != axis:
        return _split_beside_rows(call, at, axis, lengths)
    stretches = [None] if None in lengths else [sizes.between(dim, *e) for e in spans(lengths)]
    if None in stretches:
        return run_whole(call, [_with(value, axis, length) for length in lengths])
    ports = [
        call.views.part(each) if each is value else call.views.part_as_batch(each)
        for each in call.inputs
    ]
    return row_op(call, ports, [_with(value, axis, rows) for rows in stretches], [axis] * count)


def _split_beside_rows(call: Call, at: int, axis: int, lengths: Sequence[Any]) -> list[Value]:
    """Splits input number `at` along an axis that has no rows."""
    value = call.inputs[at]
    names, known = _but(value.rank, axis), {f"s{i}": length for i, length in enumerate(lengths)}
    pointers = moved(call, [at], names, names)
    if value.pointer and value.pointer.axis == axis and not sizes.symbols_of(lengths):
        pointers = [at], [_column(value, axis, range(*edge), axis) for edge in spans(lengths)]
    outputs = [_but(value.rank, axis, name) for name in known]
    return by_axes(call, [*[None] * at, names], outputs, lengths=known, pointers=pointers)


def _with(value: Value, axis: int, dim: Dim | None) -> list[Dim | None]:
    return [dim if i == axis else old for i, old in enumerate(value.dims)]


class AxisSlice(NamedTuple):
    """What a slice does to one axis. `at` is its place in the op's `begin`, `end` and `strides`."""

    kind: str  # "range", "index" or "new".
    at: int | None = None
    begin: Dim | None = None
    end: Dim | None = None
    stride: Dim = 1

    def is_all(self, dim: Dim) -> bool:
        return (
            self.kind == "range"
            and self.begin in (None, 0)
            and self.end in (None, dim)
            and self.stride == 1
        )


def axis_slices(call: Call, rank: int) -> list[AxisSlice]:
    if call.type == "Slice":
        pairs = enumerate(zip(call.sizes(1), call.sizes(2), strict=True))
        if not all(symbol.is_size for symbol in sizes.symbols_of(call.sizes(2))):
            raise Unproven  # It may turn out to be -1.
        return [
            AxisSlice("range", i, begin, None if n == -1 else begin + n) for i, (begin, n) in pairs
        ]
    entries = zip(*map(call.sizes, (1, 2, 3)), strict=True)
    cuts = [_strided(call, i, *bounds) for i, bounds in enumerate(entries)]
    at = cuts.index(None) if None in cuts else len(cuts)
    named = list(filter(None, cuts))
    named[at:at] = [AxisSlice("range")] * (rank - sum(cut.kind != "new" for cut in named))
    return named


def _strided(call: Call, at: int, begin: Dim, end: Dim, stride: Dim) -> AxisSlice | None:
    """Reads one entry of a strided slice by the op's masks. None stands for the ellipsis."""

    def has(mask: str) -> bool:
        return bool(call.attribute(f"{mask}_mask") >> at & 1)

    if has("ellipsis"):
        return None
    if has("new_axis") or has("shrink_axis"):
        return AxisSlice("new" if has("new_axis") else "index", at, begin)
    return AxisSlice(
        "range", at, None if has("begin") else begin, None if has("end") else end, stride
    )


def _length(call: Call, cut: AxisSlice, dim: Dim) -> Dim | None:
    begin, end, stride = cut[2:]
    if cut.is_all(dim) or (begin, end, stride) == (None, None, -1):
        return dim
    if call.type == "Slice":
        return (dim if end is None else end) - (begin or 0)
    if not sizes.symbols_of([begin, end, stride, dim]):
        return len(range(dim)[begin:end:stride])  # type: ignore[arg-type,index]
    if stride != 1:
        return None

    def length(dim: tf.Tensor, *edges: tf.Tensor) -> tf.Tensor:
        first, last = (tf.clip_by_value(tf.where(e < 0, e + dim, e), 0, dim) for e in edges)
        return tf.maximum(last - first, 0)

    dims = dim, begin or 0, dim if end is None else end
    # A single row is there to be broadcast, so it must not be shared out.
    if dims[1:] in ((0, 1), (-1, dim), (dim - 1, dim)):
        if sizes.is_at_least(dim, 1):
            return 1
        return call.counting.derived("one", length, dims, tf.int32, grows=False, typical=1)
    return call.counting.derived("slice", length, dims, tf.int32, typical=sizes.estimate(dim))


def _stretch(call: Call, cut: AxisSlice, rows: Dim) -> tuple[Dim, list[Port]]:
    """Returns the rows that a cut takes, and the op's other inputs for a micro-batch."""
    edges = [cut.begin or 0, rows if cut.end is None else cut.end]
    for i, edge in enumerate(edges):
        if sizes.segments_of(-edge):
            edges[i] = rows + edge
            if not sizes.is_at_least(-edge, 1):
                claim = "a slice that counts rows from the end does not count none"
                call.counting.assume(claim, lambda count: count > 0, [-edge], WHOLE)
    if cut.kind != "range" or cut.stride != 1 or not (taken := sizes.between(rows, *edges)):
        raise Unproven
    # A micro-batch may have none of the rows that are counted, so its edges count from the start.
    bounds = [edges[0], taken] if call.type == "Slice" else [*edges, 1]
    ports = []
    for i, number in enumerate(bounds, 1):
        entries, at = call.sizes(i), [] if cut.at is None else [cut.at]
        entries = [number if k in at else entry for k, entry in enumerate(entries)]
        ports.append(call.counting.of(entries, IN_LOOP, call.inputs[i].dtype, at))
    return taken, ports


def sliced(
    call: Call, dims: Sequence[Dim]
) -> tuple[list[AxisSlice], list[Dim | None], dict[int, int]]:
    """Returns the cut of each axis, the slice's shape, and where each axis goes."""
    cuts: list[AxisSlice] = []
    shape: list[Dim | None] = []
    places: dict[int, int] = {}
    for cut in axis_slices(call, len(dims)):
        if cut.kind == "range":
            places[len(cuts)] = len(shape)
        if cut.kind != "index":
            shape.append(1 if cut.kind == "new" else _length(call, cut, dims[len(cuts)]))
        if cut.kind != "new":
            cuts.append(cut)
    return cuts, shape, places


def slice_(call: Call) -> list[Value]:
    value, axis = call.inputs[0], call.inputs[0].axis
    cuts, shape, places = sliced(call, value.dims)
    if (splits := ragged.RowSplits.of(value)) and axis is None and len(shape) <= 1:
        return ragged.slice_splits(call, splits, cuts[0].kind, *cuts[0][2:])
    if len(shape) == len(cuts) and all(map(AxisSlice.is_all, cuts, value.dims)):
        return [value]
    if axis is None:
        return run_whole(call, [shape])
    if single_rows.is_one_row(call, cuts[axis].kind, *cuts[axis][2:], value.rows):
        if axis in places:
            shape[places[axis]] = 1
        return single_rows.one_row(call, shape, [value.inside, *_bounds_at_row(call, cuts[axis])])
    try:
        with call.builder.attempt():
            stretch, bounds = _stretch(call, cuts[axis], value.rows)
    except Unproven:
        return run_whole(call, [shape])
    shape[places[axis]] = stretch
    pointer, part = value.pointer, call.views.part_as_batch(value)
    if pointer and (column := pointer.axis) is not None:
        kind, _, begin, end, stride = cuts[column]
        if sizes.symbols_of([begin, end, stride]):
            pointer, part = None, call.views.part(value)
        else:
            columns = range(value.dims[column])  # type: ignore[arg-type]
            taken = [columns[begin]] if kind == "index" else columns[begin:end:stride]  # type: ignore[index]
            pointer = _column(value, column, taken, places.get(column))
    (result,) = row_op(call, [part, *bounds], [shape], [places[axis]])
    return [result.with_pointer(pointer)]


def _bounds_at_row(call: Call, cut: AxisSlice) -> list[Port]:
    """Returns the slice's bounds on the other axes, which must be verbatim."""
    indices = (1, 2) if call.type == "Slice" else (1, 2, 3)
    others = [dim for i in indices for at, dim in enumerate(call.sizes(i)) if at != cut.at]
    return [call.counting.of(others, IN_LOOP)]


def unslice(call: Call) -> list[Value]:
    """Puts the last input into its slice of a tensor, or of zeros of a given shape."""
    is_gradient, first, piece = call.type == "StridedSliceGrad", call.inputs[0], call.inputs[4]
    dims = call.sizes(0) if is_gradient else list(first.dims)
    cuts, shape, places = sliced(call, dims)
    growing = sizes.growing_axes(dims)
    if len(growing) != 1 or not sizes.segments_of(rows := dims[axis := growing[0]]):
        return run_whole(call, [dims])
    if is_gradient and single_rows.is_one_row(call, cuts[axis].kind, *cuts[axis][2:], rows):
        ports = [call.views.part(piece), *_bounds_at_row(call, cuts[axis])]
        return single_rows.in_one_row(call, dims, axis, ports)
    if axis in places:
        with contextlib.suppress(Unproven), call.builder.attempt():
            of_piece = places[axis] - len(shape) + piece.rank
            return _into_rows(call, dims, axis, cuts[axis], of_piece)
    return run_whole(call, [dims])


def _into_rows(
    call: Call, dims: list[Dim], axis: int, cut: AxisSlice, of_piece: int
) -> list[Value]:
    """Cuts `unslice`. `of_piece` is the piece's axis of rows, or negative if it is broadcast."""
    is_gradient, first, piece = call.type == "StridedSliceGrad", call.inputs[0], call.inputs[4]
    rows = dims[axis]
    fills = cut.is_all(rows) and piece.axis == of_piece
    if fills and (is_gradient or (first.whole and call.counting.are_equal(rows, piece.rows))):
        dims[axis] = rows = piece.rows
        cut = cut._replace(begin=None, end=None)
    stretch, bounds = _stretch(call, cut, rows)
    if is_gradient:
        target = call.counting.of(dims, IN_LOOP, first.dtype, [axis])
    else:
        target = call.views.as_rows(first, axis, rows)
    part = call.views.part(piece)
    if of_piece >= 0 or piece.has_rows:
        part = call.views.as_rows(piece, of_piece, stretch, may_broadcast=not is_gradient)
    return row_op(call, [target, *bounds, part], [dims], [axis])


def update_slice(call: Call) -> list[Value]:
    """Cuts a slice's gradient under XLA. On an axis that the piece fills, its start is always 0."""
    target, piece = call.inputs[:2]
    pairs = list(enumerate(zip(target.dims, piece.dims, strict=True)))
    names = [[i if a == b else f"{side}{i}" for i, (a, b) in pairs] for side in "tp"]
    return by_axes(call, names, names[:1])


# Reordering


def _along(index: int) -> Rule:
    def rule(call: Call) -> list[Value]:
        rank = call.inputs[0].rank
        names = [f"a{i}" if i in call.axes(index, rank) else i for i in range(rank)]
        return by_axes(call, [names], [names])

    return rule


def reverse_sequence(call: Call) -> list[Value]:
    rank = call.inputs[0].rank
    names = _but(rank, call.attribute("seq_dim") % rank, "s")
    return by_axes(call, [names, [call.attribute("batch_dim") % rank]], [names])


def cumulative(call: Call) -> list[Value]:
    return ragged.running_sum(call) or _along(1)(call)


RULES = table(
    {
        concat: "ConcatV2",
        pack: "Pack",
        pad: "Pad PadV2 MirrorPad MirrorPadGrad",
        unpack: "Unpack",
        split: "Split SplitV",
        slice_: "Slice StridedSlice",
        unslice: "StridedSliceGrad TensorStridedSliceUpdate",
        update_slice: "XlaDynamicUpdateSlice",
        _along(1): "ReverseV2 Cumprod CumulativeLogsumexp",
        _along(2): "Roll",
        cumulative: "Cumsum",
        reverse_sequence: "ReverseSequence",
    }
)
