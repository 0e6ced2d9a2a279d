"""Estimates the tensors of a step at their peak, with its plan and without."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import tensorflow as tf

from keras_accum.backend.tensorflow.classify.values import Pair, Value
from keras_accum.backend.tensorflow.graph import op_table
from keras_accum.backend.tensorflow.graph.totals import Joined, Reduced, Rounding
from keras_accum.backend.tensorflow.graph.traced_ops import bytes_of, op_of, type_of
from keras_accum.backend.tensorflow.schedule import kernels
from keras_accum.backend.tensorflow.schedule.program import Program
from keras_accum.plan import memory, sizes
from keras_accum.plan.actions import Given
from keras_accum.plan.memory import Allocation, Event
from keras_accum.plan.nodes import Kind, Loop, Node, Port


class Peak(NamedTuple):
    """The bytes of the variables and the batch, those that kernels set aside, and all else."""

    fixed: float
    workspace: float
    tensors: Sequence[Allocation]

    @property
    def size(self) -> int:
        return int(self.fixed + self.workspace + sum(tensor.size for tensor in self.tensors))


def unsplit(program: Program, rows: int) -> Peak:
    """Returns the peak of the traced step as it is, on one replica's share of so many rows."""
    rows, events = math.ceil(rows / program.target.replicas), []
    for call in (call for call in program.calls if not call.is_rewritten):
        reads = [] if call.type in op_table.READING_SHAPES else list(map(_port, call.inputs))
        makes: dict[Hashable, Allocation | Hashable] = {
            _port(value): reads[0]
            if call.type in op_table.VIEWS
            else Allocation(_bytes(value, rows), call.op)
            for value in call.results
            if value.source and (value.source is call or value.source.is_rewritten) and _port(value)
        }
        pairs = [_port(value) for value in call.inputs if Pair.of(value)]
        events.append(Event(reads, makes, pairs if call.type in op_table.IN_PLACE else ()))
    used = program.captures[: len(program.function.captured_inputs)]
    return Peak(
        _fixed(program, used, rows), kernels.workspace(program, False), memory.at_peak(events)
    )


def planned(
    program: Program, rows: int, size: int, bodies: Sequence[Sequence[Allocation]] = ()
) -> Peak:
    """Returns the peak on one replica, for a batch of so many rows in micro-batches of `size`.

    If each loop's body has a plan of its own, `bodies` has the tensors at the peak of each.
    Those plans take kernels that set nothing aside.
    """
    share = math.ceil(rows / program.target.replicas)
    timeline = _Timeline(program, rows, min(size, share), share)
    for number, loop in enumerate(program.loops):
        timeline.run(loop.before)
        timeline.run_loop(number, loop, bodies[number] if bodies else None)
    timeline.run(program.rest)
    workspace = 0 if bodies else kernels.workspace(program, True)
    return Peak(
        _fixed(program, program.captures, share), workspace, memory.at_peak(timeline.events)
    )


class _Timeline:
    """Notes what a plan reads and makes, in order. A replica has a `share` of the batch's rows."""

    def __init__(self, program: Program, rows: int, size: int, share: int) -> None:
        self.events: list[Event] = []
        self._values, self._rows, self._size = program.values, rows, size
        self._traced = {
            (c.op, i): value for c in program.calls for i, value in enumerate(c.results)
        }
        # On a GPU, what loops keep for later ones waits in host memory.
        self._rounds = 0 if tf.config.list_logical_devices("GPU") else math.ceil(share / size)
        # A tensor may be kept again by a loop that restores it, so its key names the loop that has.
        self._kept: dict[Port, Hashable] = {}

    def run(self, nodes: Sequence[Node], loop: int | None = None) -> None:
        def key(port: Port) -> Hashable:
            return (port, loop) if port.node.kind is Kind.ROW else port

        for node in nodes:
            is_view = isinstance(node.action, Rounding) or type_of(node) in op_table.VIEWS
            ports = node.results()
            makes = {key(p): key(node.inputs[0]) if is_view else self._allocation(p) for p in ports}
            self.events.append(Event(list(map(key, node.ports())), makes))

    def run_loop(self, number: int, loop: Loop, body: Sequence[Allocation] | None) -> None:
        """Notes one loop. `body` has the tensors at the peak of the body's own plan, if any."""
        kept, events = self._kept, self.events
        # A loop frees each part of a kept tensor as it goes, and so makes room for what it keeps.
        events.append(Event([kept[port] for port in loop.frees], {}))
        taken = [kept[port] for port in loop.reads if port not in loop.frees]
        meets = [Port(meet) for meet in loop.meets if meet.outputs]
        made: dict[Hashable, Allocation] = {port: self._allocation(port) for port in meets}
        for port in loop.keeps:
            kept[port] = "kept", port, number
            size = self._allocation(port).size * self._rounds
            made[kept[port]] = Allocation(size, port.node.origin)
        events.append(Event((), made))
        if body is None:
            self.run(loop.nodes, number)
        else:
            events.append(Event((), {("body", number, i): t for i, t in enumerate(body)}))
        # All that it takes from outside stays alive until its last round.
        taken += [port for node in loop.nodes for port in node.ports()]
        events.append(Event([*taken, *made], {}))

    def _allocation(self, port: Port) -> Allocation:
        is_free = port.node.is_read or isinstance(port.node.action, Given)
        return Allocation(0) if is_free else Allocation(self._bytes_at(port), port.node.origin)

    def _bytes_at(self, port: Port) -> float:
        node, action = port.node, port.node.action
        if isinstance(action, Reduced) and None not in action.shape:
            return math.prod(action.shape) * action.dtype.size * (action.buffer is None)
        if isinstance(action, Joined):
            return self._allocation(node.inputs[0]).size * self._rows / self._size
        if port in self._values:
            return _bytes(self._values[port], self._size if node.kind is Kind.ROW else self._rows)
        like = self._traced.get((op_of(node), port.output))
        if node.kind is Kind.ROW and like and Pair.of(like):
            return _bytes(like, self._size)  # It is cut along its other axis.
        known = math.inf if op_of(node) is None else bytes_of(op_of(node).outputs[port.output])
        return known if known < math.inf else 0


def _port(value: Value) -> Port | None:
    """Returns a key for the value's memory, which stays the same when more is known of it."""
    return value.inside or value.whole


def _bytes(value: Value, rows: int) -> float:
    """Within a block the rows are a size that does not grow, and count as one in an estimate."""
    has_own_rows = value.is_local and sizes.symbols_of(value.shape or ())
    return value.bytes() * rows if has_own_rows else value.bytes(rows)


def _fixed(program: Program, captures: Sequence[tf.Variable | tf.Tensor], rows: int) -> float:
    signature = program.signature
    tensors = [(capture, 1) for capture in captures]
    tensors += [
        (spec, rows if cut else 1)
        for spec, cut in zip(signature.specs, signature.has_rows, strict=True)
    ]
    return sum(
        math.prod(dim or 1 for dim in tensor.shape) * tensor.dtype.size * count
        for tensor, count in tensors
        if tensor.dtype.is_numeric and tensor.shape.rank is not None
    )
