"""Writes one loop over a replica's micro-batches."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import tensorflow as tf

from keras_accum._support.aliases import Data, Function
from keras_accum.backend.tensorflow.emit import regions
from keras_accum.backend.tensorflow.emit.regions import Instruction
from keras_accum.backend.tensorflow.emit.replica import Replica
from keras_accum.backend.tensorflow.graph.totals import Joined, Reduced
from keras_accum.backend.tensorflow.graph.traced_ops import Check
from keras_accum.backend.tensorflow.runtime import buffers, distribute
from keras_accum.backend.tensorflow.schedule import xla
from keras_accum.plan.actions import Constant, Given, Total
from keras_accum.plan.nodes import Kind, Loop, Node, Port

_ROUND = "round"
Edit = Callable[[Instruction], Instruction]
# Gets a loop, its body and one row's slices, and returns the body's results. The body is a function
# of such slices and of an `Edit` for each of its instructions.
RunBody = Callable[[Loop, Function, Mapping[Port, tf.Tensor]], Sequence[tf.Tensor]]


def write(loop: Loop, replica: Replica, run_body: RunBody | None) -> dict[Total, tf.Tensor | None]:
    """Returns the replica's part of each total."""
    with replica.placed():
        with tf.control_dependencies(replica.waits_for):
            count = tf.identity(replica.pieces.rounds)
            writer = _Writer(loop, replica, run_body)
        writer.run(count)
        return {total: writer.finish(total) for total in writer.totals}


class _Writer:
    """Writes one loop, and carries its totals and its kept tensors from round to round."""

    def __init__(self, loop: Loop, replica: Replica, run_body: RunBody | None) -> None:
        self.loop, self.replica, self._run_body = loop, replica, run_body
        self._meets: dict[Total, list[Node]] = {}
        for meet in loop.meets:
            self._meets.setdefault(meet.total, []).append(meet)
        self.totals = list(self._meets)
        # What passes from round to round, and the keys of each total's part of that.
        self.carried: dict[Hashable, tf.Tensor] = {}
        self.keys: dict[Total, list[Hashable]] = {}
        for total in self.totals:
            state = self._start(total)
            self.keys[total] = [(total, i) for i in range(len(state))]
            self.carried.update(zip(self.keys[total], state, strict=True))

    def run(self, count: tf.Tensor) -> None:
        loop, replica, carried = self.loop, self.replica, self.carried
        with replica.on_host():
            lists = {("kept", port): _Kept(count) for port in loop.keeps}
        lists |= {("kept", port): replica.known["kept", port] for port in loop.frees}
        keys = list(carried)

        def body(
            i: tf.Tensor, state: Sequence[tf.Tensor], handles: Sequence[tf.Tensor]
        ) -> tuple[Data, ...]:
            known = replica.known.new_child({_ROUND: i, **dict(zip(keys, state, strict=True))})
            latest = dict(zip(lists, handles, strict=True))
            with replica.on_host():
                for port in loop.reads:
                    kept = replica.known["kept", port]
                    known[port] = kept.read(latest.get(("kept", port), kept.handle), i)
                    if port in loop.frees:
                        latest["kept", port] = kept.free(latest["kept", port], i, known[port])
            if self._run_body:
                self._write_cut_row(self._run_body, known)
            else:
                regions.write(self._instructions(), known, {*keys, *loop.keeps})
            with replica.on_host():
                for port in loop.keeps:
                    latest["kept", port] = lists["kept", port].write(
                        latest["kept", port], i, known[port]
                    )
            return i + 1, [known[key] for key in keys], list(latest.values())

        any_shape = tf.TensorShape(None)
        shapes = [shape for total in self.totals for shape in self._shapes(total)]
        with distribute.leaving_lists() if lists else contextlib.nullcontext():
            done, state, handles = tf.while_loop(
                lambda i, *_: i < count,
                body,
                (0, list(carried.values()), [kept.handle for kept in lists.values()]),
                (tf.TensorShape([]), shapes, [any_shape] * len(lists)),
                parallel_iterations=1,
            )
        replica.waits_for = [done]
        carried.update(zip(keys, state, strict=True))
        for (key, kept), handle in zip(lists.items(), handles, strict=True):
            kept.handle, replica.known[key] = handle, kept

    # The body

    def _instructions(self) -> list[Instruction]:
        """Returns the body. Under XLA, cutting comes first and combining last, outside it."""
        in_xla, outside = self.replica.program.is_compiled, xla.cutting(self.loop)
        early, late, ahead = list(self._cutting(outside)), list[Instruction](), set(outside)
        for node in self.loop.nodes:
            if node.kind is Kind.MEET:
                for instruction in self._adding(node):
                    (late if in_xla and not instruction.in_xla else early).append(instruction)
            elif node in ahead:
                continue
            elif in_xla and isinstance(node.action, Check) and not node.action.guards_shapes:
                early.append(Instruction(tf.identity, node.inputs, [Port(node)], node.guard, True))
                late.append(Instruction(node.action, node.inputs, (), node.guard))
            else:
                early += map(self._preferring_kept, self.replica.instructions([node], in_xla))
        return early + late

    def _cutting(self, nodes: Sequence[Node]) -> Iterator[Instruction]:
        for node in self.loop.nodes:
            if isinstance(node.action, Given):
                given = functools.partial(self._given, node.action)
                yield Instruction(given, [_ROUND], [Port(node)])
        yield from self.replica.instructions(nodes)

    def _write_cut_row(self, run_body: RunBody, known: regions.Tensors) -> None:
        """Writes the body for a micro-batch of one row, whose ops `run_body` plans once more."""
        loop, outside = self.loop, xla.cutting(self.loop)
        regions.write(list(self._cutting(outside)), known, ())
        constants = _known_at_one_row(outside)
        inside, taken, results = _body_after(loop, set(outside) - set(constants))

        def body(given: Mapping[Port, tf.Tensor], edit: Edit) -> list[tf.Tensor]:
            counts = {Port(n): tf.constant(1) for n in constants if isinstance(n.action, Given)}
            inner = known.new_child()
            inner.update([*given.items(), *counts.items()])
            instructions = map(edit, self.replica.instructions(inside))
            regions.write(list(map(self._preferring_kept, instructions)), inner, results)
            return [inner[port] for port in results]

        slices = {port: known[port] for port in taken}
        known.update(zip(results, run_body(loop, body, slices), strict=True))
        adding = [each._replace(in_xla=False) for meet in loop.meets for each in self._adding(meet)]
        regions.write(adding, known, self.carried)

    def _preferring_kept(self, instruction: Instruction) -> Instruction:
        """Stops an op that runs again for one result from replacing another that was kept."""
        return instruction._replace(
            writes=[None if key in self.loop.reads else key for key in instruction.writes]
        )

    def _given(self, given: Given, i: tf.Tensor) -> tf.Tensor:
        replica = self.replica
        if given.name == "ordinal":
            return replica.first_loop + i
        if given.name != "offset":
            return replica.pieces.given(given.name, given.key, i)
        before = replica.pieces.before(i, given.key)
        return before if replica.first_rows is None else replica.first_rows[given.key] + before

    # Totals

    def _buffer(self, total: Total) -> tf.Variable:
        return None if total.buffer is None else self.replica.variables[total.buffer]

    def _scatters(self, total: Total) -> list[bool]:
        return [len(meet.inputs) == 2 for meet in self._meets[total]]

    def _start(self, total: Total) -> list[tf.Tensor]:
        if total.buffer is None:
            return total.start()
        if clear := self.replica.clearing.pop(total.buffer, None):  # An earlier loop has used it.
            clear()
        # The rows that were touched are the only ones to clear.
        return _ROW_NUMBERS.start() if all(self._scatters(total)) else []

    def _shapes(self, total: Total) -> list[tf.TensorShape]:
        """Returns the shapes that the total's state has in every round."""
        if isinstance(total, Reduced) and total.buffer is None:
            return [tf.TensorShape(total.shape), tf.TensorShape(())][: len(self.keys[total])]
        return [self.carried[key].shape for key in self.keys[total]]

    def _adding(self, meet: Node) -> Iterator[Instruction]:
        """Yields what adds a part to its total. Adding to a variable can happen within XLA."""
        if not meet.inputs:
            return
        total, keys = meet.total, self.keys[meet.total]
        variable, in_xla = self._buffer(total), self.replica.program.is_compiled

        def carry(*tensors: tf.Tensor) -> list[tf.Tensor]:
            state, parts = list(tensors[: len(keys)]), tensors[len(keys) :]
            if variable is None:
                return total.add(state, *parts)
            return _ROW_NUMBERS.add(state, tf.cast(parts[0], "int64"))

        def store(part: tf.Tensor, rows: tf.Tensor | None = None) -> None:
            part = tf.cast(part, total.dtype)
            if rows is None and tuple(total.shape) != variable.shape:
                part = tf.reshape(part, variable.shape)
            buffers.add(variable, part, rows)

        if variable is not None:
            yield Instruction(store, meet.inputs, (), meet.guard, in_xla)
        if keys:
            yield Instruction(
                carry, [*keys, *meet.inputs[variable is not None :]], keys, meet.guard
            )

    def finish(self, total: Total) -> tf.Tensor | None:
        state, variable = [self.carried[key] for key in self.keys[total]], self._buffer(total)
        if total.buffer is None:
            return total.finish(state)
        numbers = _ROW_NUMBERS.finish(state) if state else None
        self.replica.clearing[total.buffer] = functools.partial(buffers.clear, variable, numbers)
        value = buffers.read(variable, any(self._scatters(total)))
        return value if tuple(total.shape) == variable.shape else tf.reshape(value, total.shape)


def _known_at_one_row(nodes: Sequence[Node]) -> list[Node]:
    """Returns the nodes that follow from the count of rows alone. An inner plan must see those."""
    known: list[Node] = []
    for node in nodes:
        are_known = (p in known or isinstance(p.action, Constant) for p in node.parents())
        if node.action == Given("count") or (node.inputs and all(are_known)):
            known.append(node)
    return known


def _body_after(loop: Loop, ahead: set[Node]) -> tuple[list[Node], list[Port], list[Port]]:
    """Returns the loop's other row ops, the slices that they take, and the results that it uses."""
    inside = [node for node in loop.nodes if node.kind is Kind.ROW and node not in ahead]
    ports = (port for node in inside for port in node.ports())
    taken = [port for port in ports if port.node in ahead or port in loop.reads]
    wanted = dict.fromkeys([*loop.keeps, *(port for meet in loop.meets for port in meet.ports())])
    computed = set(inside)
    return inside, taken, [port for port in wanted if port.node in computed]


_ROW_NUMBERS = Joined(tf.int64, [None])


class _Kept:
    """One tensor for each micro-batch, in a list in host memory.

    The list holds Optionals, because it is made before the loop shows what type they have.
    """

    def __init__(self, count: tf.Tensor) -> None:
        self.handle = tf.raw_ops.TensorListReserve(
            element_shape=tf.constant([], "int32"), num_elements=count, element_dtype=tf.variant
        )

    def write(self, handle: tf.Tensor, i: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
        self._dtype, self._shape = tensor.dtype, tensor.shape
        item = tf.raw_ops.OptionalFromValue(components=[tensor])
        return tf.raw_ops.TensorListSetItem(input_handle=handle, index=i, item=item)

    def read(self, handle: tf.Tensor, i: tf.Tensor) -> tf.Tensor:
        item = tf.raw_ops.TensorListGetItem(
            input_handle=handle, index=i, element_shape=-1, element_dtype=tf.variant
        )
        return tf.raw_ops.OptionalGetValue(
            optional=item, output_types=[self._dtype], output_shapes=[self._shape]
        )[0]

    def free(self, handle: tf.Tensor, i: tf.Tensor, read: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([read]):  # Or the list would be copied for the reader.
            none = tf.raw_ops.OptionalNone()
            return tf.raw_ops.TensorListSetItem(input_handle=handle, index=i, item=none)
