"""Runs an op on each micro-batch just as it was traced, as it must within a block."""

from collections.abc import Sequence

import tensorflow as tf

from keras_accum.backend.tensorflow.classify.call import Call, Shapes
from keras_accum.backend.tensorflow.classify.state import traits
from keras_accum.backend.tensorflow.classify.values import Value
from keras_accum.backend.tensorflow.classify.views import refined
from keras_accum.backend.tensorflow.graph import op_table, places
from keras_accum.backend.tensorflow.graph.traced_ops import Copy, bodies
from keras_accum.plan import errors, sizes
from keras_accum.plan.nodes import Node, Port


def inputs_in_block(call: Call) -> list[Port]:
    """Returns the op's inputs. A count of rows is the micro-batch's only where it gives a shape."""
    views = call.views
    return [
        views.part(views.counted_in_block(v) if v.counts_rows and _gives_shape(call.op, i) else v)
        for i, v in enumerate(call.inputs)
    ]


def run_in_block(call: Call, shapes: Shapes) -> list[Value]:
    ports, variables = inputs_in_block(call), call.state.variables
    is_closed = not any(v.counts_rows or (v.has_rows and not v.is_local) for v in call.inputs)
    for handle in () if call.builder.is_dry_run else call.state.writes(call.op, call.inputs):
        is_seed = handle in variables and variables[handle].dtype.is_integer
        if not is_seed or call.builder.target.replicas > 1:
            raise places.escaped(call.op)
    node, values = run_in_loop(call, ports, is_verbatim=is_closed), []
    for i, (tensor, shape) in enumerate(zip(call.outputs, shapes, strict=True)):
        dims = refined(shape and [dim and sizes.localized(dim) for dim in shape], tensor, None)
        value = Value(tensor.dtype, dims, inside=Port(node, i), is_local=True, source=call)
        values.append(call.views.with_symbols(value))
    call.estimate_costs(node, values, "MatMul" in call.type or "Conv" in call.type)
    return values


def run_in_loop(call: Call, ports: Sequence[Port], is_verbatim: bool = True) -> Node:
    """Makes a row op of the op as it is, and keeps its uses of resources in order."""
    state, does = call.state, traits(call.op)
    writes, reads, ports = state.writes(call.op, call.inputs), [], list(ports)
    for i, value in enumerate(call.inputs):
        if value.dtype == tf.resource and value not in writes:
            if value in state.variables:
                ports[i] = state.snapshot(value)
            else:
                reads.append(value)
    node = call.builder.row(
        Copy(call.op, call.scope.must_compile, "apart") if does.draws else call.copy,
        *ports,
        outputs=len(call.outputs),
        is_effect=does.has_effects or bool(writes),
        is_repeatable=not (any(does) or writes),
        is_verbatim=is_verbatim,
    ).node
    if reads or writes:
        state.order(node, reads, writes)
    return node


def _gives_shape(op: tf.Operation, index: int) -> bool:
    """Whether the op takes this input for a shape, and does not compute with it."""
    if op.type in op_table.PYTHON:
        return True
    if op.type not in op_table.CALLING:
        arguments = op.op_def.input_arg
        return (
            len(arguments) == len(op.inputs) and arguments[index].name in op_table.SHAPE_ARGUMENTS
        )
    position = index - (op.type in op_table.BRANCHING)
    graphs = list(bodies(op)) if position >= 0 else []
    uses = {use for graph in graphs for use in _uses(graph.inputs[position])}
    # A loop over rows counts up to their number.
    if op.type.endswith("While") and graphs[1].inputs[position].consumers():
        uses = _uses(graphs[0].inputs[position]) | {True}
    if len(uses) > 1:
        raise errors.Refused(
            f"A `{op.type}` at {places.place_of(op)} lies within a call that is marked `row_wise`, "
            "and uses a count of rows from outside both for a shape and as a number. Take the "
            "shape from an argument, with `tf.shape(x)[0]`."
        )
    return True in uses


def _uses(tensor: tf.Tensor) -> set[bool]:
    """Returns, for the ops that a count reaches, whether it gives a shape there."""
    uses = set()
    for op in tensor.consumers():
        for index in (i for i, other in enumerate(op.inputs) if other is tensor):
            is_carried = op.type in op_table.SHAPE_ARITHMETIC and op.outputs[0].dtype.is_integer
            is_shape = _gives_shape(op, index)
            uses |= _uses(op.outputs[0]) if is_carried and not is_shape else {is_shape}
    return uses
