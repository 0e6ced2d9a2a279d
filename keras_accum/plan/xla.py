"""Finds what keeps a plan's loops from being compiled.

XLA pads a size that the data decides, which works only while all of a step is one function. It
compiles a branch that is not taken, for which the plan has only empty stand-ins. And a TensorList
can neither enter nor leave a compiled function.
"""

from collections.abc import Iterable, Iterator, Sequence

import tensorflow as tf

from keras_accum._graphs import reach
from keras_accum.plan import sizes
from keras_accum.plan.actions import Copy
from keras_accum.plan.builder import Note
from keras_accum.plan.call import Call
from keras_accum.plan.nodes import Kind, Port
from keras_accum.plan.schedule import Loop
from keras_accum.plan.values import Value

_SELECTING = ("Where", "Unique", "DynamicPartition", "NonMaxSuppression", "ListDiff")


def obstacles(
    loops: Sequence[Loop], calls: Iterable[Call], notes: Iterable[Note]
) -> Iterator[Note]:
    inside = [node for loop in loops for node in loop.nodes if node.kind is Kind.ROW]
    feeding = reach(inside, lambda node: (port.node for port in node.ports()))
    for call in calls:
        for value in call.results:
            port = value.whole if value.is_paid else value.inside
            if port and port.node in feeding and _depends_on_data(call, value):
                yield Note("sized by data", port.node, call.op)
    for note in notes:
        if note.kind == "whole" and note.node.guard and note.node in feeding:
            yield Note("whole in a branch", note.node, note.op)
    entering = [port for node in inside for port in node.inputs if port.node.kind is not Kind.ROW]
    for port in filter(_is_list, [*entering, *(port for loop in loops for port in loop.keeps)]):
        yield Note("list", port.node, port.node.origin)


def _depends_on_data(call: Call, value: Value) -> bool:
    if value.axis is None:
        return False
    if value.is_paid:
        return call.type.startswith(_SELECTING)
    return not all(part.space.is_even for part in sizes.parts_of(value.rows) or ())


def _is_list(port: Port) -> bool:
    action = port.node.action
    return isinstance(action, Copy) and action.op.outputs[port.output].dtype == tf.variant
