"""The three ways in which a rule can end: as a row op, as a meet, or by running its op whole.

Running whole costs memory, but needs no proof.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from keras_accum.backend.tensorflow.classify.as_traced import run_in_block
from keras_accum.backend.tensorflow.classify.call import Call, Shapes
from keras_accum.backend.tensorflow.classify.state import WORLD, Traits, traits
from keras_accum.backend.tensorflow.classify.sums import combined, on_each_part, still_a_sum
from keras_accum.backend.tensorflow.classify.values import Pair, PartialShape, Value, Wholeness
from keras_accum.backend.tensorflow.classify.views import refined
from keras_accum.backend.tensorflow.graph import places
from keras_accum.backend.tensorflow.graph.traced_ops import Copy
from keras_accum.plan import sizes
from keras_accum.plan.actions import Action
from keras_accum.plan.errors import Refused, Unproven
from keras_accum.plan.nodes import Node, Port
from keras_accum.plan.report import Reason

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
        values.append(value.with_facts(Pair() if _is_pair(call, value) else None))
    node = call.builder.row(action or call.copy, *ports, outputs=len(values)).node
    values = [
        call.views.with_symbols(replace(v, inside=Port(node, i))) for i, v in enumerate(values)
    ]
    call.estimate_costs(node, values, is_heavy)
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
    call.estimate_costs(part.node, (), is_heavy)
    return [combined(call, [part], shape, way)]


def run_whole(call: Call, shapes: Shapes | None = None) -> list[Value]:
    """Ends a rule by running the op on whole tensors, or in a block on what the block sees."""
    shapes = shapes or [None] * len(call.outputs)
    if call.is_local:
        return run_in_block(call, shapes)
    does = traits(call.op)
    if does.draws and call.scope.is_repeated:
        raise Unproven  # Each copy of the op would draw the same numbers.
    if results := on_each_part(call, shapes):
        return results
    node, again, values = _run_once(call, does), _also_in_loop(call, does), []
    may_grow = any(map(_depends_on_row_count, call.inputs))
    for i, (tensor, shape) in enumerate(zip(call.outputs, shapes, strict=True)):
        dims, inside = refined(shape, tensor, None), Port(again, i) if again else None
        value = Value(tensor.dtype, dims, inside=inside, whole=Port(node, i), source=call)
        values.append(call.views.with_symbols(value.with_facts(still_a_sum(call)), may_grow))
    has_rows = any(value.has_rows for value in call.inputs)
    lengths = [sizes.as_growing(dim) for value in values for dim in value.shape or ()]
    if has_rows or any(map(sizes.grows, lengths)):
        call.builder.note(Reason.WHOLE, Port(node), [*call.inputs, *values])
    return [call.shared_out(value, has_rows) for value in values]


def _depends_on_row_count(value: Value) -> bool:
    return value.counts_rows or value.has_uncut_rows or any(map(sizes.grows, value.shape or ()))


def _run_once(call: Call, does: Traits) -> Node:
    """Makes the op's node, and keeps its uses of resources in order."""
    writes, action = call.state.writes(call.op, call.inputs), call.copy
    if any(does):
        is_single = does.has_effects and not set(writes) & call.state.variables.keys()
        action = Copy(call.op, call.scope.must_compile, "alike" if does.draws else None, is_single)
    ports = list(map(call.views.whole, call.inputs))
    if (
        call.type.startswith("MatrixDiagV")
        and (known := call.op.inputs[0].shape).is_fully_defined()
    ):
        # TensorFlow refuses a matrix of known size whose diagonal has an unknown one.
        ports[0] = call.builder.once(lambda diagonal: tf.ensure_shape(diagonal, known), ports[0])
    node = call.builder.once(
        action,
        *ports,
        outputs=len(call.outputs),
        is_effect=does.has_effects or bool(writes),
        is_repeatable=not any(does),
    ).node
    handles = [value for value in call.inputs if value.dtype == tf.resource]
    if handles or node.is_effect:
        reads = [handle for handle in handles if handle not in writes]
        call.state.order(node, reads, [*writes, *[WORLD] * does.has_effects])
    return node


def _also_in_loop(call: Call, does: Traits) -> Node | None:
    """Makes the same op in the loop too, if it follows from sizes that a loop has by itself."""
    if any(does) or any(v.has_rows or v.dtype == tf.resource for v in call.inputs):
        return None
    outside = [value for value in call.inputs if not call.views.is_made_in_loop(value)]
    # XLA cannot take a TensorList from outside.
    makes_list = any(tensor.dtype == tf.variant for tensor in call.outputs)
    if len(outside) == len(call.inputs) and not makes_list:
        return None
    if any(call.counting.varies(*value.shape or ()) for value in outside):
        return None
    costs = (np.inf if makes_list else 0.0,) * len(call.outputs)
    ports = map(call.views.part, call.inputs)
    return call.builder.row(call.copy, *ports, outputs=len(costs), sizes=costs).node


def recompute_if_needed_whole(call: Call, value: Value, ports: Sequence[Port] = ()) -> Value:
    """Marks a result that a loop has, but whose parts would not join to the whole.

    Whoever needs it whole gets the op run again. `ports` hold the handles to use for that.
    """
    assert value.inside
    node, output = value.inside

    def again() -> Port:
        if not node.is_repeatable:
            raise Refused(
                f"A `{call.type}` at {places.place_of(call.op)} has effects or draws random "
                "numbers, and its gradient mixes rows. Draw the numbers before the loop."
            )
        inputs = [
            ports[i] if ports and v.dtype == tf.resource else call.views.whole(v)
            for i, v in enumerate(call.inputs)
        ]
        port = call.builder.once(call.copy, *inputs, outputs=node.outputs)
        port.node.origin = call.op
        call.builder.note(Reason.WHOLE, port, call.inputs)
        return port

    return replace(value, rebuild=lambda: Port(call.builder.cached(call, again).node, output))
