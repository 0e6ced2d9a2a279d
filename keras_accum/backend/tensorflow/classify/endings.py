"""The two ways in which a rule can cut its op: as a row op, or as a meet."""

from collections.abc import Sequence
from dataclasses import replace

from keras_accum.backend.tensorflow.classify.call import Call, Shapes
from keras_accum.backend.tensorflow.classify.sums import combined
from keras_accum.backend.tensorflow.classify.values import Pair, PartialShape, Value, Wholeness
from keras_accum.backend.tensorflow.classify.views import refined
from keras_accum.backend.tensorflow.classify.whole import run_whole
from keras_accum.plan import sizes
from keras_accum.plan.actions import Action
from keras_accum.plan.errors import Unproven
from keras_accum.plan.nodes import Port

# An op that follows whole tensors also runs whole, unless its results are this many times larger.
_MOST_GROWTH = 8


def row_op(
    call: Call,
    ports: Sequence[Port],
    shapes: Shapes,
    axes: Sequence[int],
    action: Action = None,
    is_heavy: bool = False,
    can_run_whole: bool = True,
) -> list[Value]:
    """Ends the rule with a row op on `ports`, whose results have their rows on `axes`."""
    if call.is_local:
        raise Unproven
    values = []
    for tensor, shape, axis in zip(call.outputs, shapes, axes, strict=True):
        dims = refined(shape, tensor, axis)
        assert dims is not None
        if any(sizes.grows(dim) for i, dim in enumerate(dims) if i != axis):
            raise Unproven
        call.views.check_static(tensor, axis, dims[axis])
        call.counting.note_layout(dims[axis])
        value = Value(tensor.dtype, dims, axis, source=call)
        values.append(value.knowing(Pair() if _is_pair(call, value) else None))
    node = call.builder.row(action or call.copy, *ports, outputs=len(values)).node
    values = [call.views.complete(replace(v, inside=Port(node, i))) for i, v in enumerate(values)]
    call.weigh(node, values, is_heavy)
    is_light = not is_heavy and not any(map(Pair.of, [*call.inputs, *values]))
    return _also_whole(call, values) if can_run_whole and is_light else values


def _is_pair(call: Call, value: Value) -> bool:
    others = [dim for i, dim in enumerate(value.dims) if i != value.axis]
    if any(map(sizes.is_uncut, value.dims)):
        return True
    # At fixed rows the other axis is a plain number, which a width may equal by chance.
    is_likely = call.makes_pairs or any(map(Pair.of, call.inputs))
    return is_likely and any(map(call.counting.as_rows, others))


def _also_whole(call: Call, values: list[Value]) -> list[Value]:
    """Lets ops that run whole have these results without a loop, where that is cheap."""
    if call.follows_whole:
        if sum(v.bytes() for v in values) > _MOST_GROWTH * max(v.bytes() for v in call.inputs):
            return values
    elif any(v.has_rows and v.wholeness is Wholeness.NEEDS_LOOP for v in call.inputs):
        return values
    node = call.builder.once(
        call.copy, *map(call.views.whole, call.inputs), outputs=len(values)
    ).node
    wholeness = Wholeness.RAN_WHOLE if call.follows_whole else Wholeness.CHEAP
    return [replace(v, whole=Port(node, i), wholeness=wholeness) for i, v in enumerate(values)]


def meet_op(
    call: Call,
    ports: Sequence[Port],
    shape: PartialShape | None,
    way: str = "Sum",
    is_heavy: bool = False,
) -> list[Value]:
    """Ends the rule with a meet, where the op's results for the micro-batches combine."""
    if call.is_local or call.follows_whole:
        return run_whole(call, [shape])
    part = call.builder.row(call.copy, *ports)
    call.weigh(part.node, (), is_heavy)
    return [combined(call, [part], shape, way)]
