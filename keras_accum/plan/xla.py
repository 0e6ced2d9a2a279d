"""Finds what keeps a plan from being compiled.

XLA pads a size that the data decides, which works only while all of a step is one function. It also
compiles a branch that is not taken, for which the plan has only empty stand-ins.
"""

from collections.abc import Collection, Iterable, Iterator

from keras_accum._graphs import reach
from keras_accum.plan import sizes
from keras_accum.plan.builder import Note
from keras_accum.plan.call import Call
from keras_accum.plan.nodes import Kind, Node
from keras_accum.plan.values import Value

_SELECTING = ("Where", "Unique", "DynamicPartition", "NonMaxSuppression", "ListDiff")


def obstacles(
    nodes: Collection[Node], calls: Iterable[Call], notes: Iterable[Note]
) -> Iterator[Note]:
    in_loops = (node for node in nodes if node.kind is Kind.ROW)
    feeding = reach(in_loops, lambda node: (port.node for port in node.ports()))
    for call in calls:
        for value in call.results:
            port = value.whole if value.is_paid else value.inside
            if port and port.node in feeding and _depends_on_data(call, value):
                yield Note("sized by data", port.node, call.op)
    for note in notes:
        if note.kind == "whole" and note.node.guard and note.node in feeding:
            yield Note("whole in a branch", note.node, note.op)


def _depends_on_data(call: Call, value: Value) -> bool:
    if value.axis is None:
        return False
    if value.is_paid:
        return call.type.startswith(_SELECTING)
    return not all(part.space.is_even for part in sizes.parts_of(value.rows) or ())
