"""Estimates the tensors of a step at their peak, with its plan and without."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_accum.backend.tensorflow.classify.values import Pair, Value
from keras_accum.backend.tensorflow.graph import op_table
from keras_accum.backend.tensorflow.graph.totals import Joined, Reduced, Rounding
from keras_accum.backend.tensorflow.graph.traced_ops import bytes_of, op_of, type_of
from keras_accum.backend.tensorflow.schedule import kernels
from keras_accum.backend.tensorflow.schedule.program import Program
from keras_accum.plan import memory, sizes
from keras_accum.plan.actions import Given
from keras_accum.plan.memory import Allocation, Moment
from keras_accum.plan.nodes import Kind, Node, Port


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
    rows, moments = math.ceil(rows / program.target.replicas), []
    for call in (call for call in program.calls if not call.is_rewritten):
        reads = [] if call.type in op_table.READING_SHAPES else list(map(_port, call.inputs))
        makes: dict[Hashable, Any] = {
            _port(value): reads[0]
            if call.type in op_table.VIEWS
            else Allocation(_bytes(value, rows), call.op)
            for value in call.results
            if value.source and (value.source is call or value.source.is_rewritten) and _port(value)
        }
        pairs = [_port(value) for value in call.inputs if Pair.of(value)]
        moments.append(Moment(reads, makes, pairs if call.type in op_table.IN_PLACE else ()))
    used = program.captures[: len(program.function.captured_inputs)]
    return Peak(
        _fixed(program, used, rows), kernels.workspace(program, False), memory.at_peak(moments)
    )


def planned(
    program: Program, rows: int, size: int, bodies: Sequence[Sequence[Allocation]] = ()
) -> Peak:
    """Returns the peak on one replica, for a batch of so many rows in micro-batches of `size`.

    If each loop's body has a plan of its own, `bodies` has the tensors at the peak of each.
    Those plans take kernels that set nothing aside.
    """
    share = math.ceil(rows / program.target.replicas)
    size, moments = min(size, share), []
    values = program.values
    of_ops = {(call.op, i): v for call in program.calls for i, v in enumerate(call.results)}
    # On a GPU, what loops keep for later ones waits in host memory.
    rounds = 0 if tf.config.list_logical_devices("GPU") else math.ceil(share / size)

    def allocation(port: Port) -> Allocation:
        node = port.node
        if isinstance(node.action, Reduced) and None not in node.action.shape:
            total = math.prod(node.action.shape) * node.action.dtype.size
            return Allocation(total * (node.action.buffer is None), node.origin)
        if isinstance(node.action, Joined):
            return Allocation(allocation(node.inputs[0]).size * rows / size, node.origin)
        if node.is_read or isinstance(node.action, Given):
            return Allocation(0)
        if port in values:
            count = size if node.kind is Kind.ROW else rows
            return Allocation(_bytes(values[port], count), node.origin)
        like = of_ops.get((op_of(node), port.output))
        if node.kind is Kind.ROW and like and Pair.of(like):
            return Allocation(_bytes(like, size), node.origin)  # It is cut along its other axis.
        known = math.inf if op_of(node) is None else bytes_of(op_of(node).outputs[port.output])
        return Allocation(known if known < math.inf else 0, node.origin)

    def run(node: Node, loop: int | None) -> Moment:
        def key(port: Port) -> Hashable:
            return (port, loop) if port.node.kind is Kind.ROW else port

        is_view = isinstance(node.action, Rounding) or type_of(node) in op_table.VIEWS
        ports = [Port(node, i) for i in range(node.outputs)]
        makes = {key(p): key(node.inputs[0]) if is_view else allocation(p) for p in ports}
        return Moment(list(map(key, node.ports())), makes)

    # A tensor may be kept again by a loop that restores it, so its key names the loop that has.
    kept: dict[Port, Hashable] = {}
    for i, loop in enumerate(program.loops):
        # A loop frees each part of a kept tensor as it goes, and so makes room for what it keeps.
        moments += [run(node, None) for node in loop.before]
        moments.append(Moment([kept[port] for port in loop.frees], {}))
        taken = [kept[port] for port in loop.reads if port not in loop.frees]
        kept |= {port: ("kept", port, i) for port in loop.keeps}
        made: dict[Hashable, Any] = {Port(m): allocation(Port(m)) for m in loop.meets if m.outputs}
        for port in loop.keeps:
            made[kept[port]] = Allocation(allocation(port).size * rounds, port.node.origin)
        moments.append(Moment((), made))
        if bodies:
            moments.append(Moment((), {("body", i, k): t for k, t in enumerate(bodies[i])}))
        else:
            moments += [run(node, i) for node in loop.nodes]
        # All that it takes from outside stays alive until its last round.
        taken += [port for node in loop.nodes for port in node.ports()]
        moments.append(Moment([*taken, *made], {}))
    moments += [run(node, None) for node in program.rest]
    fixed = _fixed(program, program.captures, share)
    return Peak(fixed, 0 if bodies else kernels.workspace(program, True), memory.at_peak(moments))


def _port(value: Value) -> Port | None:
    """Returns a key for the value's memory, which stays the same when more is known of it."""
    return value.inside or value.whole


def _bytes(value: Value, rows: int) -> float:
    """Within a block the rows are a size that does not grow, and count as one in an estimate."""
    has_own_rows = value.is_local and sizes.symbols_of(value.shape or ())
    return value.bytes() * rows if has_own_rows else value.bytes(rows)


def _fixed(program: Program, captures: Sequence[Any], rows: int) -> float:
    signature = program.signature
    tensors = [(capture, 1) for capture in captures]
    tensors += [
        (spec, rows if cut else 1)
        for spec, cut in zip(signature.specs, signature.has_rows, strict=True)
    ]
    return sum(
        math.prod(dim or 1 for dim in own.shape) * own.dtype.size * count
        for own, count in tensors
        if own.dtype.is_numeric and own.shape.rank is not None
    )
