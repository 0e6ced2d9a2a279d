"""The rules for markers, above all for the edges that `trace/blocks.py` puts around a block.

Between its edges a block's tensors are local: every op runs on the micro-batch as it was traced.
Slices of rows go in, and values of the large batch. Rows come out, and gradients of weights and
pooled moments. A gradient crosses an edge as its tensor did, but the other way.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from keras_accum.backend.tensorflow.classify.builder import Builder
from keras_accum.backend.tensorflow.classify.call import Call, Scope
from keras_accum.backend.tensorflow.classify.counting import AS_BATCH
from keras_accum.backend.tensorflow.classify.rules.ragged import RowSplits
from keras_accum.backend.tensorflow.classify.sums import combined
from keras_accum.backend.tensorflow.classify.values import Value
from keras_accum.backend.tensorflow.graph import markers, places
from keras_accum.backend.tensorflow.graph.totals import Pooled
from keras_accum.plan import sizes
from keras_accum.plan.errors import Refused
from keras_accum.plan.nodes import Port
from keras_accum.plan.report import Reason

_WITHOUT_ROWS = {
    Reason.VOUCHED: "A call at {} is marked `row_wise`, so each of its results must have one entry "
    "for each row.",
    Reason.BY_BATCH: "The model runs on each batch of a held window apart (at {}), so each of its "
    "results must have as many rows as the targets. Or pass `hold_batches=False`.",
}


@dataclasses.dataclass
class Block:
    """A block that runs on micro-batches.

    Attributes:
        kind: Why it is trusted.
        first: The first argument with rows. The results have the same rows.
        others: Further tensors whose rows a result may have, if its shape shows that.
        outside: For each edge that a tensor has crossed, that tensor as it is outside the block.
    """

    kind: Reason
    first: Value
    others: Sequence[Value] = ()
    outside: dict[int, Value] = dataclasses.field(default_factory=dict)


class _Blocks(dict[int, Block]):
    """The blocks that have rows, by their number."""


def within(builder: Builder, outer: Scope, opening: tf.Operation | None) -> Scope:
    """Returns the scope of an op that was traced after this opening marker, if there is one."""
    mark = None if opening is None else markers.marker_of(opening)
    has_rows = mark and mark.number in builder.state_of(_Blocks)
    return replace(outer, is_in_block=True) if has_rows else outer


def marker(call: Call) -> list[Value] | None:
    """Returns the op's results if it is a marker, and else None."""
    if (mark := markers.marker_of(call.op)) is None:
        return None
    if call.type in markers.EDGES:
        block = None if call.builder.is_dry_run else call.builder.state_of(_Blocks).get(mark.number)
        return [_edge(call, mark, block)] if block else None
    if call.builder.is_dry_run or call.builder.target.is_within_row:
        return call.inputs
    if mark.kind == "moments":
        return _moments(call) if call.is_local else call.inputs
    if mark.kind in markers.BLOCKS:
        _open(call, Reason(mark.kind), mark.number)
    return call.inputs


def _open(call: Call, kind: Reason, number: int) -> None:
    first = next((value for value in call.inputs if value.axis is not None), None)
    if first is not None and _may_open(call, kind, first):
        others = [value for value in call.inputs if value.axis == 0 and kind == Reason.BY_BATCH]
        call.builder.put(call.builder.state_of(_Blocks), number, Block(kind, first, others))


def _may_open(call: Call, kind: str, first: Value) -> bool:
    """Whether the block's rows can be trusted. If not, its ops go by their own rules."""
    if kind != Reason.VOUCHED:
        return kind == Reason.POOLED or first.axis == 0
    # At fixed rows, an argument may be as long as the rows by chance.
    alike = [v for v in call.inputs if v.shape and call.counting.are_equal(v.dims[0], first.rows)]
    return first.axis == 0 and all(map(call.views.has_certain_rows, alike))


def _edge(call: Call, marker: markers.Marker, block: Block) -> Value:
    is_transposed = call.type == "StridedSliceGrad"
    value = call.inputs[4 if is_transposed else 0]
    is_entering = (marker.kind == "out") == is_transposed
    if value.is_local == is_entering:
        return value
    if marker.kind == "indices" and value.pointer and value.axis == 0:
        # They must fit the sparse tensor's shape, which within the block is the micro-batch's.
        numbers = replace(value, inside=call.views.part_as_batch(value), pointer=None, whole=None)
        return _enter(call, numbers, numbers)
    if marker.edge in block.outside:
        like = block.outside[marker.edge]
        return _enter(call, value, like) if is_entering else _leave_as(call, block, value, like)
    # A count stays one: each op that takes it says which count it means.
    if is_transposed or (is_entering and value.entries is not None):
        return value
    like = _argument(call, marker, block, value) if is_entering else _result(call, block, value)
    call.builder.put(block.outside, marker.edge, like)
    return _enter(call, value, like) if is_entering else like


def _argument(call: Call, marker: markers.Marker, block: Block, value: Value) -> Value:
    """Returns the form in which the block gets an argument: cut, if it has the same rows."""
    first, axis = block.first, block.first.axis or 0
    if marker.kind == "weight" or value.shape is None or value.rank <= axis:
        return value
    length = value.dims[axis]
    if block.kind == Reason.BY_BATCH:
        if value.axis is None and sizes.grows(length):
            raise Refused(
                "The model runs on each batch of this window by itself, but one of its arguments "
                "is made from all of them. Pass `hold_batches=False`."
            )
        return value
    if not _has_same_rows(call, block, value, axis):
        return value
    return Value(value.dtype, (*value.dims[:axis], first.rows, *value.dims[axis + 1 :]), axis)


def _has_same_rows(call: Call, block: Block, value: Value, axis: int) -> bool:
    length, rows = value.dims[axis], block.first.rows
    if block.kind != Reason.VOUCHED:
        # Keras's layers take nothing but rows, or the parts of a ragged tensor.
        if length == 1 or RowSplits.of(value) or RowSplits.of(block.first):
            return False
        return value.dtype.is_floating or value.dtype.is_bool or length == rows
    if not isinstance(length, int) and call.counting.are_equal(length, rows):
        return True
    # Either may have run whole, and been shared out again as a group of its own.
    groups = {segment.group for dim in (length, rows) for segment in sizes.segments_of(dim) or ()}
    return value.axis == axis and len(groups) > 1 and all(group.is_even for group in groups)


def _enter(call: Call, value: Value, like: Value) -> Value:
    """Returns the value as the block sees it, with the rows of `like`."""
    views = call.views
    if like.axis is not None:
        port = views.aligned(value, like)
    else:
        port = views.whole(value) if value.axis is not None else views.part(value)
    # Any other axis that grows with the batch is whole, so it must not pass for the block's rows.
    shape: Any = like.shape and tuple(
        sizes.localized(dim) if i == like.axis else None if sizes.grows(dim) else dim
        for i, dim in enumerate(map(sizes.as_growing, like.dims))
    )
    return views.with_symbols(Value(value.dtype, shape, inside=port, is_local=True))


def _result(call: Call, block: Block, value: Value) -> Value:
    shown = (other for other in block.others if value.dims[0] == sizes.localized(other.rows))
    first = next(shown, block.first)
    axis, port = first.axis or 0, call.views.part_as_batch(value)
    if block.kind in _WITHOUT_ROWS and value.dims[axis] != sizes.localized(first.rows):
        message = _WITHOUT_ROWS[block.kind].format(places.place_of(call.op))
        rows = call.counting.of(first.rows, AS_BATCH)
        verdict = call.builder.row(lambda t, rows: tf.equal(tf.shape(t)[axis], rows), port, rows)
        port = call.builder.require(message, verdict, port, guards_shapes=False)
    is_known = [all(s.whole and not s.grows for s in sizes.symbols_of([d])) for d in value.dims]
    shape = [dim if known else None for dim, known in zip(value.dims, is_known, strict=True)]
    shape[axis] = first.rows
    result = call.views.with_symbols(Value(value.dtype, tuple(shape), axis, port))  # type: ignore[arg-type]
    call.builder.note(block.kind, port)
    return result


def _leave_as(call: Call, block: Block, value: Value, like: Value) -> Value:
    """Lets a gradient out in the form of its tensor. If that has no rows, the parts are summed."""
    port = call.views.part_as_batch(value)
    if like.axis is not None:
        return Value(value.dtype, like.shape, like.axis, port)
    if not sizes.is_at_least(sizes.localized(block.first.rows), 1):
        port = call.builder.row(_unless_empty, port, call.counting.of(block.first.rows, AS_BATCH))
    return combined(call, [port], like.shape)


def _unless_empty(part: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Zeroes the gradient of a micro-batch without rows, whose moments are NaN."""
    return tf.where(rows > 0, part, tf.zeros((), part.dtype))


def _moments(call: Call) -> list[Value]:
    width = call.inputs[1].dims[0]
    assert isinstance(width, int)
    pooled = call.builder.meet(Pooled((3, width)), *map(call.views.part_as_batch, call.inputs))

    def row(i: int, like: Value) -> Port:
        return call.builder.once(lambda moments: tf.cast(moments[i], like.dtype), pooled)

    return [Value(like.dtype, (width,), whole=row(i, like)) for i, like in enumerate(call.inputs)]
