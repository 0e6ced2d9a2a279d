"""Tells the inputs of an op that give a shape from those that it computes with.

Within a block, a count of rows is the micro-batch's in the first case, and else the batch's.
"""

import tensorflow as tf

from keras_accum.backend.tensorflow.graph import op_table, places
from keras_accum.backend.tensorflow.graph.traced_ops import bodies
from keras_accum.plan import errors


def gives_shape(op: tf.Operation, index: int) -> bool:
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
            is_shape = gives_shape(op, index)
            uses |= _uses(op.outputs[0]) if is_carried and not is_shape else {is_shape}
    return uses
