"""Finds what keeps a plan's loops from being compiled.

XLA pads a size that the data decides, which works only while all of a step is one function. It
compiles a branch that is not taken, for which the plan has only empty stand-ins. And a TensorList
can neither enter nor leave a compiled function.
"""

from collections.abc import Iterable, Iterator, Sequence

import tensorflow as tf

from keras_accum._support.iteration import reach
from keras_accum.backend.tensorflow.classify.builder import Note
from keras_accum.backend.tensorflow.classify.values import TracedOp, Value
from keras_accum.backend.tensorflow.graph import op_table
from keras_accum.backend.tensorflow.graph.traced_ops import Check, Copy, Substitute
from keras_accum.plan import sizes
from keras_accum.plan.actions import Merge
from keras_accum.plan.nodes import Kind, Loop, Node, Port
from keras_accum.plan.report import Reason


def cutting(loop: Loop) -> list[Node]:
    """Returns the row ops that only cut the micro-batch out. They run first, and uncompiled."""
    uncompiled, compiled = [], set[Node]()
    for node in (node for node in loop.nodes if node.kind is Kind.ROW):
        is_traced = isinstance(node.action, Copy | Substitute | Merge) or node.guard or node.work
        if is_traced or not compiled.isdisjoint(node.parents()):
            compiled.add(node)
        else:
            uncompiled.append(node)
    return uncompiled


def obstacles(
    loops: Sequence[Loop], calls: Iterable[TracedOp], notes: Iterable[Note]
) -> Iterator[Note]:
    inside = [node for loop in loops for node in loop.nodes if node.kind is Kind.ROW]
    feeding = reach(inside, lambda node: (port.node for port in node.ports()))
    yield from (note for note in _sized_by_data(calls) if note.node in feeding)
    for note in notes:
        if note.kind == Reason.WHOLE and note.node.guard and note.node in feeding:
            yield Note(Reason.WHOLE_IN_BRANCH, note.node, note.op)
    for port in filter(_is_list, _crossing(loops, inside)):
        yield Note(Reason.LIST, port.node, port.node.origin)


def _sized_by_data(calls: Iterable[TracedOp]) -> Iterator[Note]:
    for call in calls:
        for value in call.results:
            port = value.whole if value.ran_whole else value.inside
            if port and _depends_on_data(call, value):
                yield Note(Reason.SIZED_BY_DATA, port.node, call.op)


def _crossing(loops: Sequence[Loop], inside: Sequence[Node]) -> list[Port]:
    """Returns the tensors that would enter a compiled function, or leave one."""
    entering = [port for node in inside for port in node.inputs if port.node.kind is not Kind.ROW]
    return [*entering, *(port for loop in loops for port in (*loop.keeps, *_across_checks(loop)))]


def _across_checks(loop: Loop) -> Iterator[Port]:
    """Yields the tensors that pass from one compiled function to the next, across a check."""
    ahead, earlier, latest = set(cutting(loop)), set[Node](), list[Node]()
    for node in loop.nodes:
        if isinstance(node.action, Check) and node.action.guards_shapes and node not in ahead:
            earlier.update(latest)
            latest.clear()
        yield from (port for port in node.inputs if port.node in earlier)
        latest.append(node)


def _depends_on_data(call: TracedOp, value: Value) -> bool:
    if value.axis is None:
        return False
    if value.ran_whole:
        return call.type in op_table.SELECTING
    return not all(segment.group.is_even for segment in sizes.segments_of(value.rows) or ())


def _is_list(port: Port) -> bool:
    action = port.node.action
    return isinstance(action, Copy) and action.op.outputs[port.output].dtype == tf.variant
