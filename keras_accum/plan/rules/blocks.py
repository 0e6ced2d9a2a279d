"""The markers that `plan/blocks.py` leaves around a block, and those of others.

Between its edges a block's tensors are local: every op runs on the micro-batch as it was traced.
"""

import tensorflow as tf

from keras_accum.plan import markers, places, sizes
from keras_accum.plan.call import Call
from keras_accum.plan.counting import LOCAL
from keras_accum.plan.nodes import Port
from keras_accum.plan.totals import Pooled
from keras_accum.plan.values import Value


def marker(call: Call) -> list[Value] | None:
    """None unless the op is one."""
    if (found := markers.marker_of(call.op)) is None:
        return None
    kind, number = found
    if call.type in markers.EDGES:
        lead = None if call.builder.is_trial else call.classifier.leads.get(number)
        return [_edge(call, kind, number, lead)] if lead else None
    if call.builder.is_trial or places.is_gradient(call.op):
        return call.inputs
    if kind == "moments":
        return _moments(call) if call.is_local else call.inputs
    if kind in ("pooled", "stock", "vouched"):
        lead = next((value for value in call.inputs if value.axis is not None), None)
        is_open = lead is not None and (kind == "pooled" or lead.axis == 0)
        call.classifier.leads[number] = lead if is_open else None
        call.classifier.blocks[number] = kind
    elif kind == "update":
        for value in call.inputs:
            call.classifier.state.forget(value)
    return call.inputs


def _edge(call: Call, kind: str, number: int, lead: Value) -> Value:
    is_transposed = call.type == "StridedSliceGrad"
    value = call.inputs[4 if is_transposed else 0]
    if value.is_local and is_transposed:
        return _leave_backward(call, lead)
    if value.is_local:
        return _leave(call, number, lead)
    if kind == "out" and not is_transposed:
        return value
    if value.axis == lead.axis and _belongs(value.rows, lead):
        shape = [*value.dims[: value.axis], lead.rows, *value.dims[(value.axis or 0) + 1 :]]
        value = Value(value.dtype, tuple(shape), value.axis, call.views.aligned(value, lead))
    return call.views.entered(value)


def _belongs(rows: sizes.Dim, lead: Value) -> bool:
    """Whether these are the block's rows, though perhaps shared out in another way."""
    spaces = [part.space for dim in (rows, lead.rows) for part in sizes.parts_of(dim) or ()]
    return rows == lead.rows or (len(set(spaces)) > 1 and all(s.is_even for s in spaces))


def _leave(call: Call, number: int, lead: Value) -> Value:
    value, axis = call.inputs[0], lead.axis or 0
    assert value.inside
    port = value.inside
    if value.dims[axis] != sizes.localized(lead.rows):
        port = call.builder.checked(
            f"A call at {places.place_of(call.op)} is marked `row_wise`, so each of its results "
            "must have one entry for each row.",
            lambda tensor, rows: tf.equal(tf.shape(tensor)[axis], rows),
            port,
            call.counting.of(lead.rows, LOCAL),
        )
    is_known = [all(symbol.whole for symbol in sizes.symbols_of([dim])) for dim in value.dims]
    shape = [dim if known else None for dim, known in zip(value.dims, is_known, strict=True)]
    shape[axis] = lead.rows
    result = call.views.complete(Value(value.dtype, tuple(shape), axis, port))  # type: ignore[arg-type]
    call.builder.note(call.classifier.blocks[number], port)
    return result


def _leave_backward(call: Call, lead: Value) -> Value:
    """A gradient has the shape of what it is for. Without rows, that is a weight."""
    port, shape = call.views.local(call.inputs[4]), call.sizes(0)
    axes = [i for i, dim in enumerate(shape) if sizes.parts_of(dim)]
    if len(axes) != 1:
        return call.total([port], shape)
    if axes[0] == lead.axis and _belongs(shape[axes[0]], lead):
        shape[axes[0]] = lead.rows
    return Value(call.inputs[4].dtype, tuple(shape), axes[0], port)


def _moments(call: Call) -> list[Value]:
    width = call.inputs[1].dims[0]
    assert isinstance(width, int)
    pooled = call.builder.meet(Pooled((3, width)), *map(call.views.local, call.inputs))

    def row(i: int, like: Value) -> Port:
        return call.builder.once(lambda moments: tf.cast(moments[i], like.dtype), pooled)

    return [Value(like.dtype, (width,), whole=row(i, like)) for i, like in enumerate(call.inputs)]
