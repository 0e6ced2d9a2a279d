"""A step, planned: what `emit` writes out, and what `explain` tells of."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_accum.backend.tensorflow.classify.builder import Note
from keras_accum.backend.tensorflow.classify.inputs import Signature
from keras_accum.backend.tensorflow.graph.actions import Given
from keras_accum.backend.tensorflow.graph.totals import Joined
from keras_accum.plan.assumptions import Assumption, Check
from keras_accum.plan.nodes import Kind, Node, Port
from keras_accum.plan.schedule import Loop


@dataclasses.dataclass
class Program:
    """Attributes:
    signature: The batches that it serves.
    function: The traced step, whose ops the nodes copy.
    captures: The variables and tensors from outside that it uses.
    written: The numbers of those that it changes.
    nodes: All that it needs.
    rest: What runs after the last loop.
    results: One for each tensor that the step returns.
    in_xla: Whether the step was traced for XLA.
    obstacle: What makes it run without XLA all the same.
    assumptions: What each run checks.
    salt: What is added to the seeds of `tf.random`.
    """

    signature: Signature
    function: Any
    captures: Sequence[Any]
    written: set[int]
    nodes: Sequence[Node]
    loops: Sequence[Loop]
    rest: Sequence[Node]
    results: Sequence[Port]
    notes: Sequence[Note]
    in_xla: bool
    obstacle: Note | None
    assumptions: Sequence[Assumption]
    salt: int

    @property
    def is_compiled(self) -> bool:
        return self.in_xla and self.obstacle is None

    @property
    def has_lists(self) -> bool:
        """Whether a loop keeps or joins its micro-batches' results, in lists that XLA lacks."""
        totals = [meet.action for loop in self.loops for meet in loop.meets]
        return any(loop.keeps for loop in self.loops) or any(isinstance(t, Joined) for t in totals)

    @functools.cached_property
    def givens(self) -> list[Node]:
        return [n for n in self.nodes if n.kind is Kind.ONCE and isinstance(n.action, Given)]

    @functools.cached_property
    def _readers(self) -> collections.Counter[Port]:
        return collections.Counter([*self.results, *(p for n in self.nodes for p in n.ports())])

    def wanted_after(self, nodes: Sequence[Node]) -> set[Port]:
        """The results of these nodes that others read, or that other replicas take over."""
        own = collections.Counter(port for node in nodes for port in node.ports())
        return {
            port
            for node in nodes
            for port in (Port(node, i) for i in range(node.outputs))
            if self._readers[port] > own[port] or getattr(node.action, "is_single", False)
        }

    @functools.cached_property
    def written_early(self) -> list[tf.Variable]:
        """The variables that may change before all loops have ended and all checks have passed."""
        in_loops = sum(len(loop.before) + len(loop.nodes) for loop in self.loops)
        return self._written(self._in_order[: max(in_loops, self._checked)])

    @functools.cached_property
    def written_before_checks(self) -> list[tf.Variable]:
        """The variables that may have changed when a check fails."""
        return self._written(self._in_order[: self._checked])

    @functools.cached_property
    def _in_order(self) -> list[Node]:
        return [*(node for loop in self.loops for node in (*loop.before, *loop.nodes)), *self.rest]

    @property
    def _checked(self) -> int:
        """How many nodes may have run when a check fails."""
        nodes = self._in_order
        last = max((i for i, node in enumerate(nodes) if isinstance(node.action, Check)), default=0)
        # A check in a loop may fail after earlier rounds have run to their end.
        return last + len([*itertools.takewhile(lambda n: n.kind is not Kind.ONCE, nodes[last:])])

    def _written(self, nodes: Sequence[Node]) -> list[tf.Variable]:
        givens = {port.node.action for node in nodes if node.is_effect for port in node.inputs}
        keys = [key for key in sorted(self.written) if Given("capture", key) in givens]
        return [self.captures[key] for key in keys if isinstance(self.captures[key], tf.Variable)]

    def pack(self, tensors: Sequence[tf.Tensor]) -> Any:
        """The results, nested as the step returns them."""
        structure, remaining = self.function.structured_outputs, iter(tensors)
        leaves = tf.nest.flatten(structure, expand_composites=True)
        filled = [leaf if leaf is None else next(remaining) for leaf in leaves]
        for tensor, leaf in zip(filled, leaves, strict=True):
            if tensor is not None and leaf is not None:
                tensor.set_shape(leaf.shape)
        return tf.nest.pack_sequence_as(structure, filled, expand_composites=True)
