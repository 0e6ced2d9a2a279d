"""A planned step: what `emit` writes into a graph, and what `explain` tells of."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Sequence

import tensorflow as tf

from keras_accum._support.aliases import Logs
from keras_accum.backend.tensorflow.classify.builder import Note
from keras_accum.backend.tensorflow.classify.classifier import Classified
from keras_accum.backend.tensorflow.classify.values import Value
from keras_accum.backend.tensorflow.graph.totals import Joined
from keras_accum.backend.tensorflow.graph.traced_ops import Check
from keras_accum.plan.actions import Given
from keras_accum.plan.nodes import Kind, Loop, Node, Port


@dataclasses.dataclass
class Program(Classified):
    """A step whose nodes have their places. It has only the nodes and the notes that it needs.

    Attributes:
        rest: What runs after the last loop.
        obstacle: What makes it run without XLA, though it was traced for that.
    """

    loops: Sequence[Loop]
    rest: Sequence[Node]
    obstacle: Note | None

    @functools.cached_property
    def written_captures(self) -> set[int]:
        """The numbers of the captures that it changes."""
        written = {id(self.variables[handle]) for handle in self.written}
        return {key for key, capture in enumerate(self.captures) if id(capture) in written}

    def suits(self, *rows: int | None) -> bool:
        """Whether it is the plan for so many rows in each group. None is an unknown number."""
        if self.target.has_fixed_rows:
            return rows == (self.target.rows, *self.target.other_rows)
        return rows[0] in (None, self.target.rows) or (rows[0] or 0) < self.most_rows

    @property
    def is_compiled(self) -> bool:
        return self.target.in_xla and self.obstacle is None

    @property
    def has_lists(self) -> bool:
        """Whether a loop keeps or joins its micro-batches' results, in lists that XLA lacks."""
        totals = [meet.total for loop in self.loops for meet in loop.meets]
        return any(loop.keeps for loop in self.loops) or any(isinstance(t, Joined) for t in totals)

    @functools.cached_property
    def shape_errors(self) -> list[str]:
        """The message of each total that would fail on held batches that differ in length."""
        totals = (meet.total for loop in self.loops for meet in loop.meets)
        return [total.shape_error for total in totals if total.shape_error]

    @functools.cached_property
    def values(self) -> dict[Port, Value]:
        """What is known of the tensor at each port."""
        traced = [value for call in self.calls for value in (*call.results, *call.inputs)]
        return {port: v for v in reversed(traced) for port in (v.whole, v.inside) if port}

    @functools.cached_property
    def givens(self) -> dict[Node, Given]:
        once = [node for node in self.nodes if node.kind is Kind.ONCE]
        return {node: node.action for node in once if isinstance(node.action, Given)}

    @functools.cached_property
    def _readers(self) -> collections.Counter[Port]:
        return collections.Counter([*self.results, *(p for n in self.nodes for p in n.ports())])

    def wanted_after(self, nodes: Sequence[Node]) -> set[Port]:
        """Returns the results of these nodes that other nodes read, or other replicas take over."""
        among_them = collections.Counter(port for node in nodes for port in node.ports())
        return {
            port
            for node in nodes
            for port in node.results()
            if self._readers[port] > among_them[port] or getattr(node.action, "is_single", False)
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
        keys = [key for key in sorted(self.written_captures) if Given("capture", key) in givens]
        return [self.captures[key] for key in keys if isinstance(self.captures[key], tf.Variable)]

    def pack(self, tensors: Sequence[tf.Tensor]) -> Logs:
        """Nests the results as the step returns them."""
        structure, remaining = self.function.structured_outputs, iter(tensors)
        leaves = tf.nest.flatten(structure, expand_composites=True)
        filled = [leaf if leaf is None else next(remaining) for leaf in leaves]
        for tensor, leaf in zip(filled, leaves, strict=True):
            if tensor is not None and leaf is not None:
                tensor.set_shape(leaf.shape)
        return tf.nest.pack_sequence_as(structure, filled, expand_composites=True)
