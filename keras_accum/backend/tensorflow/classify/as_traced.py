"""Runs an op on each micro-batch just as it was traced, as it must within a block."""

from collections.abc import Sequence

import tensorflow as tf

from keras_accum.backend.tensorflow.classify.call import Call, Shapes
from keras_accum.backend.tensorflow.classify.shape_arguments import gives_shape
from keras_accum.backend.tensorflow.classify.state import traits
from keras_accum.backend.tensorflow.classify.values import Value
from keras_accum.backend.tensorflow.classify.views import refined
from keras_accum.backend.tensorflow.graph import places
from keras_accum.backend.tensorflow.graph.traced_ops import Copy
from keras_accum.plan import sizes
from keras_accum.plan.nodes import Node, Port


def inputs_in_block(call: Call) -> list[Port]:
    """Returns the op's inputs. A count of rows is the micro-batch's only where it gives a shape."""
    views = call.views
    return [
        views.part(views.counted_in_block(v) if v.counts_rows and gives_shape(call.op, i) else v)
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
        values.append(call.views.complete(value))
    call.weigh(node, values, "MatMul" in call.type or "Conv" in call.type)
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
