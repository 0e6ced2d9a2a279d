"""One replica's side of a plan that is being written: its tensors, and what it runs once."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from keras_accum._support.aliases import Context
from keras_accum.backend.tensorflow.emit import pieces, regions
from keras_accum.backend.tensorflow.emit.regions import Instruction, Tensors
from keras_accum.backend.tensorflow.graph.traced_ops import Check, Copy, Uncompiled, bytes_of
from keras_accum.backend.tensorflow.runtime import collectives, distribute, tf_internals
from keras_accum.backend.tensorflow.runtime.batching import Input, RowCount
from keras_accum.backend.tensorflow.schedule import kernels
from keras_accum.backend.tensorflow.schedule.program import Program
from keras_accum.backend.tensorflow.schedule.sinking import SMALL
from keras_accum.plan.actions import Given, Merge
from keras_accum.plan.nodes import Branch, Kind, Node, Port

# cuDNN's ops read their seeds as 32-bit integers.
_SEEDS = 2**31 - 1
# Ops are seeded with numbers in a row, so the seeds of two replicas must lie far apart.
_REPLICA_DISTANCE = 1_327_217_885


class Replica:
    """Writes one replica's side of a program.

    Attributes:
        known: The tensors of the nodes that have run once, of the meets, and the kept lists.
        waits_for: What the next loop and the next write wait for.
        givens: The tensors for `Given`s, by name and key. `exchange.begin` adds to them.
    """

    def __init__(
        self,
        program: Program,
        device: str,
        share: Sequence[Input],
        size: RowCount | None,
        seed: Callable[[], int],
        earlier: Sequence["Replica"],
    ) -> None:
        self.program, self.device, self._seed = program, device, seed
        self.index, self._first = len(earlier), earlier[0] if earlier else self
        self.known = Tensors()
        self.waits_for: list[tf.Tensor] = []
        # What puts things back in order when the step is done.
        self.clean_up: list[Callable[[], None]] = []
        # For each variable that has held a sum, by its number, what sets it to zero again.
        self.clearing: dict[int, Callable[[], None]] = {}
        with self.placed():
            self.pieces = pieces.of(program.signature, share, size, device)
        self.givens: dict[Given, tf.Tensor] = {
            Given("input", i): tensor for i, tensor in enumerate(self.pieces.tensors)
        }
        # The variables that hold totals, by their number among the captures.
        self.variables: dict[int, tf.Variable] = {}
        self._draws = itertools.count()
        # The rows in each group, and the micro-batches, of all earlier replicas.
        self.first_rows: tf.Tensor | None = None
        self.first_loop: int | tf.Tensor = 0

    def placed(self) -> Context:
        return tf.device(self.device) if self.device else contextlib.nullcontext()

    def on_host(self) -> Context:
        return tf.device(distribute.host_of(self.device))

    # From nodes to instructions

    def instructions(self, nodes: Sequence[Node], in_xla: bool = False) -> Iterator[Instruction]:
        for node in nodes:
            action, ports = node.action, node.results()
            if isinstance(action, Merge):
                for number, source in enumerate(node.inputs[1:]):
                    guard = (*node.guard, Branch(node.inputs[0], number, action.ways))
                    yield Instruction(tf.identity, [source], ports, guard, in_xla)
            elif callable(action):
                is_compiled = in_xla or getattr(action, "in_xla", False)
                is_compiled = is_compiled and not isinstance(action, Check)
                flags = is_compiled, node.is_effect or _is_large(node), node.is_check
                run = (
                    functools.partial(self._copy, node, action)
                    if isinstance(action, Copy)
                    else action
                )
                yield Instruction(run, node.inputs, ports, node.guard, *flags)

    def give(self, givens: Mapping[Node, Given]) -> None:
        for node, given in givens.items():
            is_seed = given.name == "seed"
            self.known[Port(node)] = (
                tf.constant(self._seed(), "int64") if is_seed else self.givens[given]
            )

    def _copy(self, node: Node, copy: Copy, *tensors: tf.Tensor) -> Sequence[tf.Tensor]:
        replicas = distribute.replicas()
        if copy.is_single and self is not self._first:
            return [self._first.known[port] for port in node.results()]
        edit: Callable[[tf.compat.v1.NodeDef], None] | None = None
        if kernels.takes_eigens(copy.op, self.program) and not (
            copy.in_xla or tf_internals.in_xla()
        ):
            edit = kernels.ask_for_eigens
        elif copy.draws and (replicas > 1 or self.program.target.seed_offset):
            offset = distribute.replica_number(self.index) if copy.draws == "apart" else 0
            edit = functools.partial(
                _reseed,
                self._seed(),
                offset * _REPLICA_DISTANCE + self.program.target.seed_offset,
                self._draws,
            )
        by_hand = copy.op.device if replicas == 1 else ""
        with tf.device(by_hand) if by_hand else contextlib.nullcontext():
            results = copy(*tensors, edit=edit)
        return [collectives.from_first(result) for result in results] if copy.is_single else results

    # Between the loops

    def between(self, nodes: Sequence[Node]) -> None:
        checked = max(
            (i + 1 for i, n in enumerate(nodes) if isinstance(n.action, Check)), default=0
        )
        is_compiled = self.program.is_compiled and _can_compile(nodes[checked:])
        with self.placed():
            instructions = list(self.instructions(nodes[:checked]))
            instructions += self.instructions(nodes[checked:], is_compiled)
            regions.write(
                instructions, self.known, self.program.wanted_after(nodes), self.waits_for
            )

    def finish(self) -> None:
        graph = tf.compat.v1.get_default_graph()
        before = len(graph.get_operations())
        self.between(self.program.rest)
        effects = [op for op in graph.get_operations()[before:] if op.op_def.is_stateful]
        with self.placed():
            with tf.control_dependencies([*self.waits_for, *effects]):
                done = tf.no_op()
            with tf.control_dependencies([done]):
                for action in (*self.clean_up, *self.clearing.values()):
                    action()


def _is_large(node: Node) -> bool:
    """Whether the node must wait its turn, or its result would be alive through the loops."""
    results = node.action.op.outputs if isinstance(node.action, Copy) and node.inputs else ()
    return node.kind is Kind.ONCE and any(SMALL <= bytes_of(t) < math.inf for t in results)


def _can_compile(nodes: Sequence[Node]) -> bool:
    """Whether XLA can take these nodes. No list or scratch variable can enter or leave it."""
    ops = [node.action.op for node in nodes if isinstance(node.action, Copy)]
    has_lists = any(t.dtype == tf.variant for op in ops for t in (*op.inputs, *op.outputs))
    is_plain = not any(isinstance(node.action, Uncompiled) for node in nodes)
    return is_plain and not has_lists and any(node.is_effect for node in nodes)


def _reseed(
    shared: int, offset: int, numbers: Iterator[int], definition: tf.compat.v1.NodeDef
) -> None:
    """Gives an op of `tf.random` seeds that all replicas share, but for `offset`."""
    if "seed2" in definition.attr:
        seed, second = definition.attr["seed"], definition.attr["seed2"]
        if not (seed.i or second.i) or distribute.has_workers(distribute.current()):
            seed.i, second.i = shared % _SEEDS + 1, next(numbers)
        second.i = (second.i + offset) % _SEEDS if offset else second.i
