"""One op of the traced step, as its rule sees it.

A rule ends in one of three ways: `row_op`, `meet_op` or `run_whole`, all in `endings.py`.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from keras_accum._support.aliases import Function
from keras_accum.backend.tensorflow.classify.state import State
from keras_accum.backend.tensorflow.classify.values import Pair, PartialShape, TracedOp, Value
from keras_accum.backend.tensorflow.graph import op_table
from keras_accum.backend.tensorflow.graph.traced_ops import Copy, Substitute
from keras_accum.plan import sizes
from keras_accum.plan.errors import Unproven
from keras_accum.plan.nodes import Node
from keras_accum.plan.sizes import Dim

# A shape for each result. It is None where the rule does not even know the rank.
Shapes = Sequence[PartialShape | None]

# What a product or a convolution costs, in passes over its result.
_HEAVY = 8


@dataclasses.dataclass(frozen=True)
class Scope:
    """What an op lies within.

    Attributes:
        selectors: The conditions of the `cond`s and `switch_case`s around it.
        must_compile: Whether a function around it must be compiled with XLA.
        is_in_block: Whether it was traced within a block that has rows.
        is_repeated: Whether it lies in a `while` that is written out round by round.
        is_rewritten: Whether it is one of the simpler ops that a rule has put in another's place.
    """

    selectors: tuple[Value, ...] = ()
    must_compile: bool = False
    is_in_block: bool = False
    is_repeated: bool = False
    is_rewritten: bool = False


# Classifies the ops of a function, given its arguments, and returns its results.
Visit = Callable[[tf.Graph, Sequence[Value], Scope], list[Value]]
# Says what becomes of one op. It returns the op's results, or raises `Unproven`.
Rule = Callable[["Call"], list[Value]]


class Call(TracedOp):
    """All that a rule gets: its op, and the means to make nodes.

    Attributes:
        builder: Makes nodes.
        views: Gives the nodes that hold a value, or a micro-batch's part of it.
        counting: Gives the nodes that hold a size.
        state: Keeps the uses of variables in order.
        copy: The action that runs the op. A rule may put another in its place.
        makes_pairs: Whether its rule has found two axes of rows in its results.
    """

    def __init__(
        self, op: tf.Operation, inputs: list[Value], scope: Scope, state: State, visit: Visit
    ) -> None:
        super().__init__(op, inputs, scope.selectors)
        self.scope, self.state, self._visit = scope, state, visit
        self.builder, self.views, self.counting = state.builder, state.views, state.views.counting
        self.outputs, self.makes_pairs, self.is_rewritten = op.outputs, False, scope.is_rewritten
        self.copy: Function = Copy(op, scope.must_compile)

    def untouched(self, inputs: list[Value]) -> "Call":
        """Returns a call of the same op that no rule has touched."""
        return Call(self.op, inputs, self.scope, self.state, self._visit)

    def visit(
        self, graph: tf.Graph, arguments: Sequence[Value], scope: Scope | None = None
    ) -> list[Value]:
        """Classifies a function that the op calls, and returns the values of its results."""
        return self._visit(graph, arguments, scope or self.scope)

    @functools.cached_property
    def signature(self) -> Hashable:
        """The same for all ops that do the same."""
        pairs = sorted(self.attributes.items())
        return self.type, *((name, value.SerializeToString()) for name, value in pairs)

    # What a rule can ask. Each raises `Unproven` if the answer is not known.

    def sizes(self, index: int) -> list[Dim]:
        return list(self.views.entries(self.inputs[index]).flat)

    def rank(self, output: int = 0) -> int:
        if (rank := self.outputs[output].shape.rank) is None:
            raise Unproven
        return rank

    @contextlib.contextmanager
    def only_result(self, output: int) -> Iterator[None]:
        """Within the block, the call acts as if the op had just this one result."""
        copy, outputs = self.copy, self.outputs
        self.copy = Substitute(lambda *inputs: copy(*inputs)[output])
        self.outputs = [outputs[output]]
        try:
            yield
        finally:
            self.copy, self.outputs = copy, outputs

    def estimate_costs(self, node: Node, values: Sequence[Value], is_heavy: bool = False) -> None:
        """Gives a row op its guesses at memory and work, by which loops decide what to keep."""
        # What has no known rank may be of any size, as cuDNN's reserve space is. Nor may a pair be
        # kept, or memory would grow with the square of the rows.
        node.sizes = tuple(np.inf if v.shape is None or Pair.of(v) else v.bytes() for v in values)
        touched = [value.bytes() for value in (*values, *(v for v in self.inputs if v.has_rows))]
        node.work = (
            0
            if self.type in op_table.VIEWS
            else max(touched, default=0) * (_HEAVY if is_heavy else 1)
        )

    def shared_out(self, value: Value, may_have_rows: bool) -> Value:
        """Like `Views.share_out`. At fixed rows it first guesses which length is theirs."""
        if may_have_rows and value.shape:
            value = replace(value, shape=tuple(self.guess_rows(value.shape)))
        return self.views.share_out(value)

    def guess_rows(self, dims: Sequence[Dim]) -> list[Dim]:
        """At fixed rows, writes one constant of a shape as a multiple of the rows.

        It is the same number either way, so a wrong guess costs only time or memory.
        """
        dims, rows = list(dims), self.builder.target.rows
        axes = [i for i, dim in enumerate(dims) if self.counting.as_rows(dim)]
        axes = [i for i in axes if i == 0 or dims[i] == rows]
        if not axes or any(map(sizes.grows, dims)):
            return dims
        if all(variable.shape != dims for variable in self.state.variables.values()):
            dims[axes[0]] = self.counting.as_rows(dims[axes[0]]) or dims[axes[0]]
        return dims
