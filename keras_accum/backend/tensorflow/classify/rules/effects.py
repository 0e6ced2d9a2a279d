"""Variables, lookup tables and assertions."""

import tensorflow as tf

from keras_accum.backend.tensorflow.classify.call import Call
from keras_accum.backend.tensorflow.classify.endings import row_op, run_whole
from keras_accum.backend.tensorflow.classify.notation import table
from keras_accum.backend.tensorflow.classify.rules import entrywise, indexing
from keras_accum.backend.tensorflow.classify.sums import combined
from keras_accum.backend.tensorflow.classify.values import Value, entries_array
from keras_accum.backend.tensorflow.classify.views import refined
from keras_accum.backend.tensorflow.graph import places
from keras_accum.backend.tensorflow.graph.traced_ops import Substitute
from keras_accum.plan import sizes
from keras_accum.plan.errors import Unproven

# Variables


def read(call: Call) -> list[Value]:
    tensor, handle = call.op.outputs[0], call.inputs[0]
    if handle.has_rows:
        raise Unproven
    return [call.state.read(handle, tensor.dtype, refined(None, tensor, None))]


def assign(call: Call) -> list[Value]:
    handle, value = call.inputs
    run_whole(call)
    if not value.has_rows and not sizes.symbols_of(value.shape or ()) and value.shape is not None:
        call.state.remember(handle, Value(value.dtype, value.shape, whole=call.views.whole(value)))
    return []


def variable_shape(call: Call) -> list[Value]:
    variable = call.state.variables.get(call.inputs[0])
    if variable is None or not variable.shape.is_fully_defined():
        raise Unproven
    entries = entries_array(variable.shape.as_list())
    return [call.views.of_entries(entries, call.op.outputs[0].dtype, call)]


def look_up(call: Call) -> list[Value]:
    """Gathers from the table as it is now, so that a later loop sees no update in between."""
    handle, indices = call.inputs
    variable = call.state.variables.get(handle)
    if variable is None or call.attribute("batch_dims"):
        raise Unproven
    if not (indices.has_rows or call.counting.varies(*indices.dims)):
        raise Unproven
    call.inputs = [call.state.read(handle, variable.dtype, tuple(variable.shape)), indices]
    call.type, call.copy = "Gather", Substitute(tf.gather)
    return indexing.gather(call)


def scatter_add(call: Call) -> list[Value]:
    """Sums the rows of an optimizer's sparse update first, and changes the variable once."""
    handle, indices, updates = call.inputs
    variable = call.state.variables.get(handle)
    if (
        variable is None
        or indices.axis is None
        or not updates.rank
        or call.is_local
        or call.follows_whole
    ):
        raise Unproven
    shape = tuple(variable.shape)
    data = call.views.as_rows(updates, indices.axis, indices.rows)
    parts = indexing.flat_rows(call, data, call.views.part(indices), shape)
    total = combined(call, parts, shape, like=variable)
    op = (
        tf.raw_ops.AssignAddVariableOp
        if call.type.endswith("Add")
        else tf.raw_ops.AssignSubVariableOp
    )
    action = lambda handle, value: op(resource=handle, value=value)  # noqa: E731
    call.state.write(handle, action, call.views.whole(total))
    return []


def find_in_table(call: Call) -> list[Value]:
    handle, keys, default = call.inputs
    if keys.axis is None or default.has_rows or call.is_local:
        raise Unproven
    rest = refined(None, call.op.outputs[0], None)
    shape = [*keys.dims, *(rest[keys.rank :] if rest else ())]
    ports = [call.views.part(value) for value in call.inputs]
    (result,) = row_op(call, ports, [shape], [keys.axis], can_run_whole=False)
    assert result.inside
    call.state.order(result.inside.node, reads=[handle])
    return [result]


# Checks


def assert_(call: Call) -> list[Value]:
    """Keeps the assertion, but prints only the tensors that need no joining."""
    condition, *data = call.inputs
    if call.builder.is_dry_run or (condition.constant is not None and condition.constant.all()):
        return []
    view = call.views.part_as_batch if condition.is_local else call.views.whole
    shown = [view(value) for value in data if not value.has_rows]
    message = f"Asserted at {places.place_of(call.op)}."

    def check(condition: tf.Tensor, *shown: tf.Tensor) -> tf.Operation:
        return tf.raw_ops.Assert(condition=condition, data=[*shown, message])

    call.builder.compute(check, view(condition), *shown, outputs=0, is_check=True)
    return []


def check_numerics(call: Call) -> list[Value]:
    (result,) = entrywise.entrywise(call)
    port = result.inside if result.has_rows else result.whole
    assert port
    if not call.builder.is_dry_run:
        call.builder.compute(tf.identity, port, is_check=True)
    return [result]


RULES = table(
    {
        read: "ReadVariableOp",
        assign: "AssignVariableOp",
        variable_shape: "VariableShape",
        look_up: "ResourceGather",
        scatter_add: "ResourceScatterAdd ResourceScatterSub",
        find_in_table: "LookupTableFindV2",
        assert_: "Assert",
        check_numerics: "CheckNumerics",
    }
)
