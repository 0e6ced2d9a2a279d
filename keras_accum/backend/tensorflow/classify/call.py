"""One op of the traced step, as its rule sees it, and the ways in which a rule can end."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from keras_accum.backend.tensorflow.classify.shape_arguments import gives_shape
from keras_accum.backend.tensorflow.classify.state import WORLD, State, traits
from keras_accum.backend.tensorflow.classify.values import Fact, Pair, TracedOp, Value, Wholeness
from keras_accum.backend.tensorflow.classify.views import refined
from keras_accum.backend.tensorflow.graph import op_table, places
from keras_accum.backend.tensorflow.graph.totals import Reduced, Rounding, wide
from keras_accum.backend.tensorflow.graph.traced_ops import Copy, Own
from keras_accum.plan import errors, sizes
from keras_accum.plan.actions import Action
from keras_accum.plan.errors import Unproven
from keras_accum.plan.nodes import Kind, Node, Port
from keras_accum.plan.report import Reason
from keras_accum.plan.sizes import Dim

# A shape for each result. An entry, or all of it, is None where the rule does not know.
Shapes = Sequence[Sequence[Dim | None] | None]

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


@dataclasses.dataclass(frozen=True)
class SumOverRows(Fact):
    """The value is linear in a sum over the rows, provided that these nodes are verbatim."""

    parts: Sequence[Port]


@dataclasses.dataclass(frozen=True)
class Unsummed(Fact):
    """The value is a sum of parts whose shapes differ, as they may in a held window.

    The gradient of the positions that a batch has used is one. Linear ops go on with each part,
    until the result has a shape that all batches share.
    """

    part: Port


# Classifies the ops of a function, given its arguments, and returns its results.
Visit = Callable[[tf.Graph, Sequence[Value], Scope], list[Value]]
# Says what becomes of one op. It returns the op's results, or raises `Unproven`.
Rule = Callable[["Call"], list[Value]]


class Call(TracedOp):
    """All that a rule gets: its op, the means to make nodes, and the ways in which it can end.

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
        self.copy: Callable[..., Any] = Copy(op, scope.must_compile)

    def anew(self, inputs: list[Value]) -> "Call":
        """Returns a call of the same op that no rule has touched."""
        return Call(self.op, inputs, self.scope, self.state, self._visit)

    def visit(
        self, graph: tf.Graph, arguments: Sequence[Value], scope: Scope | None = None
    ) -> list[Value]:
        """Classifies a function that the op calls, and returns the values of its results."""
        return self._visit(graph, arguments, scope or self.scope)

    @functools.cached_property
    def signature(self) -> tuple[Any, ...]:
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
    def only(self, output: int) -> Iterator[None]:
        """Within the block, the call acts as if the op had just this one result."""
        copy, outputs = self.copy, self.outputs
        self.copy, self.outputs = Own(lambda *inputs: copy(*inputs)[output]), [outputs[output]]
        try:
            yield
        finally:
            self.copy, self.outputs = copy, outputs

    # How a rule can end.

    def rows(
        self,
        ports: Sequence[Port],
        shapes: Shapes,
        axes: Sequence[int],
        action: Action = None,
        is_heavy: bool = False,
        can_run_whole: bool = True,
        **fields: Any,
    ) -> list[Value]:
        """Ends the rule with a row op on `ports`, whose results have their rows on `axes`."""
        if self.is_local:
            raise Unproven
        values = []
        for tensor, shape, axis in zip(self.outputs, shapes, axes, strict=True):
            dims = refined(shape, tensor, axis)
            assert dims is not None
            if any(sizes.grows(dim) for i, dim in enumerate(dims) if i != axis):
                raise Unproven
            self.views.check_static(tensor, axis, dims[axis])
            self.counting.note_layout(dims[axis])
            value = Value(tensor.dtype, dims, axis, source=self)
            values.append(value.knowing(Pair() if self._is_pair(value) else None))
        node = self.builder.row(action or self.copy, *ports, outputs=len(values), **fields).node
        values = [
            self.views.complete(replace(v, inside=Port(node, i))) for i, v in enumerate(values)
        ]
        self.weigh(node, values, is_heavy)
        is_light = not is_heavy and not any(map(Pair.of, [*self.inputs, *values]))
        return self._also_whole(values) if can_run_whole and is_light else values

    def _is_pair(self, value: Value) -> bool:
        others = [dim for i, dim in enumerate(value.dims) if i != value.axis]
        if any(map(sizes.is_uncut, value.dims)):
            return True
        # At fixed rows the other axis is a plain number, which a width may equal by chance.
        is_likely = self.makes_pairs or any(map(Pair.of, self.inputs))
        return is_likely and any(map(self.counting.as_rows, others))

    def _also_whole(self, values: list[Value]) -> list[Value]:
        """Lets ops that run whole have these results without a loop, where that is cheap."""
        if self.follows_whole:
            if sum(v.bytes() for v in values) > 8 * max(v.bytes() for v in self.inputs):
                return values
        elif any(v.has_rows and v.wholeness is Wholeness.NEEDS_LOOP for v in self.inputs):
            return values
        ports = [self.views.whole(value) for value in self.inputs]
        node = self.builder.once(self.copy, *ports, outputs=len(values)).node
        wholeness = Wholeness.RAN_WHOLE if self.follows_whole else Wholeness.CHEAP
        return [replace(v, whole=Port(node, i), wholeness=wholeness) for i, v in enumerate(values)]

    def weigh(self, node: Node, values: Sequence[Value], is_heavy: bool = False) -> None:
        # What has no known rank may be of any size, as cuDNN's reserve space is. Nor may a pair be
        # kept, or memory would grow with the square of the rows.
        node.sizes = tuple(np.inf if v.shape is None or Pair.of(v) else v.bytes() for v in values)
        touched = [value.bytes() for value in (*values, *(v for v in self.inputs if v.has_rows))]
        node.work = (
            0
            if self.type in op_table.VIEWS
            else max(touched, default=0) * (_HEAVY if is_heavy else 1)
        )

    def meet(
        self,
        ports: Sequence[Port],
        shape: Sequence[Dim | None] | None,
        way: str = "Sum",
        action: Action = None,
        is_heavy: bool = False,
    ) -> list[Value]:
        """Ends the rule with a meet, where the op's results for the micro-batches combine."""
        if self.is_local or self.follows_whole:
            return self.uncut([shape])
        part = self.builder.row(action or self.copy, *ports)
        self.weigh(part.node, (), is_heavy)
        return [self.total([part], shape, way)]

    def total(
        self, parts: Sequence[Port], shape: Any, way: str = "Sum", output: int = 0, like: Any = None
    ) -> Value:
        """Combines the micro-batches' `parts` into one of the op's results, or a tensor `like`."""
        tensor = self.outputs[output] if like is None else like
        dtype = tensor.dtype
        value = Value(dtype, refined(shape, tensor, None), source=self)
        static = value.static_shape()
        if static is None or not (dtype.is_numeric or dtype.is_bool):
            raise Unproven
        way = "Any" if way == "Sum" and dtype.is_bool else way  # A scatter can add booleans.
        whole = self.builder.meet(Reduced(way, wide(dtype), static), *parts)
        if wide(dtype) != dtype:  # To round, and to overflow, as the large batch does.
            whole = self.builder.once(Rounding(dtype), whole, is_view=True)
        value = replace(value, whole=whole).knowing(SumOverRows(parts) if way == "Sum" else None)
        is_uneven = self.builder.target.is_held and self.counting.varies(*value.dims)
        if is_uneven and way == "Sum" and len(parts) == 1 and dtype.is_floating:
            value = value.knowing(Unsummed(parts[0]))
        if any(map(sizes.grows, value.dims)) or sizes.axes_of_rows(value.dims) > 1:
            self.builder.note(Reason.WHOLE, whole, [value])
        is_of_pairs = self.makes_pairs or any(map(Pair.of, self.inputs))
        value = self.shared_out(self.views.complete(value), is_of_pairs)
        # A pair's sum is small, and what follows from it may not be.
        is_small = is_of_pairs and value.ran_whole
        return replace(value, wholeness=Wholeness.CHEAP) if is_small else value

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

    def uncut(self, shapes: Shapes | None = None) -> list[Value]:
        """Ends the rule by running the op on whole tensors, which is always right.

        In a block, the op runs on what the block sees.
        """
        shapes = shapes or [None] * len(self.outputs)
        if self.is_local:
            return self._in_block(shapes)
        views, inputs = self.views, self.inputs
        kinds, writes = traits(self.op), self.state.writes(self.op, inputs)
        if kinds.draws and self.scope.is_repeated:
            raise Unproven  # Each copy of the op would draw the same numbers.
        if results := self._on_parts(shapes):
            return results
        has_effects = kinds.has_effects or bool(writes)
        action = self.copy
        if any(kinds):
            is_single = kinds.has_effects and not set(writes) & self.state.variables.keys()
            draws = "alike" if kinds.draws else None
            action = Copy(self.op, self.scope.must_compile, draws, is_single)
        ports = [views.whole(value) for value in inputs]
        if self.type.startswith("MatrixDiagV") and self.op.inputs[0].shape.is_fully_defined():
            # TensorFlow refuses a matrix of known size whose diagonal has an unknown one.
            known = self.op.inputs[0].shape
            ports[0] = self.builder.once(lambda own: tf.ensure_shape(own, known), ports[0])
        node = self.builder.once(
            action, *ports, outputs=len(shapes), is_effect=has_effects, is_repeatable=not any(kinds)
        ).node
        handles = [value for value in inputs if value.dtype == tf.resource]
        if handles or has_effects:
            reads = [handle for handle in handles if handle not in writes]
            self.state.order(node, reads, [*writes, *[WORLD] * kinds.has_effects])

        has_rows = any(value.has_rows for value in inputs)
        again = None if has_rows or handles or any(kinds) else self._also_in_loop()
        grows = any(v.counts_rows or any(map(sizes.grows, v.shape or ())) for v in inputs)
        grows = grows or any(value.has_uncut_rows for value in inputs)
        values = []
        for i, (tensor, shape) in enumerate(zip(self.outputs, shapes, strict=True)):
            value = Value(
                tensor.dtype,
                refined(shape, tensor, None),
                None,
                again and Port(again.node, i),
                Port(node, i),
                source=self,
            )
            values.append(views.complete(value.knowing(self._as_sum()), grows))
        lengths = [sizes.as_growing(dim) for value in values for dim in value.shape or ()]
        if has_rows or any(map(sizes.grows, lengths)):
            self.builder.note(Reason.WHOLE, Port(node), [*inputs, *values])
        return [self.shared_out(value, has_rows) for value in values]

    def _on_parts(self, shapes: Shapes) -> list[Value] | None:
        """Runs a linear op on each part of a sum that cannot be added up yet."""
        found = [Unsummed.of(value) for value in self.inputs]
        if not any(found) or len(shapes) != 1 or any(value.has_rows for value in self.inputs):
            return None
        floats = [value for value in self.inputs if value.dtype.is_floating]
        varying = [bool(Unsummed.of(value)) for value in floats]
        if not op_table.is_linear(
            self.type, varying, [value.is_zeros for value in floats]
        ) and not (
            self.type.endswith("Grad") and varying[0] and places.is_tensorflows_gradient(self.op)
        ):
            return None
        pairs = zip(found, self.inputs, strict=True)
        part = self.builder.row(self.copy, *(f.part if f else self.views.true(v) for f, v in pairs))
        dims = refined(shapes[0], self.outputs[0], None)
        own = self.views.complete(Value(self.outputs[0].dtype, dims, inside=part))
        return [self.total([part], own.shape)] if dims is not None else None

    def _also_in_loop(self) -> Port | None:
        """Makes the same op in the loop too, if it follows from sizes that a loop has by itself."""
        in_loop = [self.views.is_made_in_loop(value) for value in self.inputs]
        # XLA cannot take a TensorList from outside.
        if not any(in_loop) and all(tensor.dtype != tf.variant for tensor in self.outputs):
            return None
        others = [value for value, again in zip(self.inputs, in_loop, strict=True) if not again]
        if any(self.counting.varies(*value.shape or ()) for value in others):
            return None
        ports = map(self.views.true, self.inputs)
        is_free = not any(tensor.dtype == tf.variant for tensor in self.outputs)
        sizes = (0.0 if is_free else np.inf,) * len(self.outputs)
        return self.builder.row(self.copy, *ports, outputs=len(sizes), sizes=sizes)

    def _as_sum(self) -> SumOverRows | None:
        """Follows a sum over rows through a linear op in the body of a `while`."""
        floats = [v for v in self.inputs if v.dtype.is_floating or v.dtype.is_complex]
        summed = [self.builder.is_dry_run and bool(SumOverRows.of(value)) for value in floats]
        if any(summed) and op_table.is_linear(self.type, summed, [v.is_zeros for v in floats]):
            return SumOverRows([port for value in self.inputs for port in self.parts_of_sum(value)])
        return None

    def parts_of_sum(self, value: Value) -> Sequence[Port]:
        """Returns the nodes that must be verbatim for a sum over rows to take this value in."""
        found = SumOverRows.of(value)
        return found.parts if found else [self.views.true(value)]

    def in_block(self) -> list[Port]:
        """Returns the inputs as a block has them.

        A count of rows is the micro-batch's only where it gives a shape.
        """
        return [
            self.views.true(
                self.views.counted_in_block(value)
                if value.counts_rows and gives_shape(self.op, i)
                else value
            )
            for i, value in enumerate(self.inputs)
        ]

    def _in_block(self, shapes: Shapes) -> list[Value]:
        ports = self.in_block()
        is_closed = not any(v.counts_rows or (v.has_rows and not v.is_local) for v in self.inputs)
        variables = self.state.variables
        for handle in self.state.writes(self.op, self.inputs):
            is_seed = handle in variables and variables[handle].dtype.is_integer
            if not self.builder.is_dry_run and (not is_seed or self.builder.target.replicas > 1):
                raise places.escaped(self.op)
        node = self.in_loop(ports, is_verbatim=is_closed).node
        values = []
        for i, (tensor, shape) in enumerate(zip(self.outputs, shapes, strict=True)):
            shape = shape and [dim if dim is None else sizes.localized(dim) for dim in shape]
            dims = refined(shape, tensor, None)
            value = Value(tensor.dtype, dims, inside=Port(node, i), is_local=True, source=self)
            values.append(self.views.complete(value))
        self.weigh(node, values, "MatMul" in self.type or "Conv" in self.type)
        return values

    def in_loop(self, ports: Sequence[Port], **fields: Any) -> Port:
        """Runs the op on each micro-batch, and keeps its uses of resources in order."""
        state, kinds = self.state, traits(self.op)
        writes, reads, ports = state.writes(self.op, self.inputs), [], list(ports)
        for i, value in enumerate(self.inputs):
            if value.dtype == tf.resource and value not in writes:
                if value in state.variables:
                    ports[i] = state.snapshot(value)
                else:
                    reads.append(value)
        port = self.builder.add(
            Kind.ROW,
            Copy(self.op, self.scope.must_compile, "apart") if kinds.draws else self.copy,
            ports,
            outputs=len(self.outputs),
            is_effect=kinds.has_effects or bool(writes),
            is_repeatable=not (any(kinds) or writes),
            **fields,
        )
        if reads or writes:
            state.order(port.node, reads, writes)
        return port

    def bound(self, value: Value, ports: Sequence[Port] = ()) -> Value:
        """Marks a result that a loop has, but whose parts would not join to the whole.

        Whoever needs it whole gets the op run again. `ports` hold the handles to use for that.
        """
        assert value.inside
        node, output = value.inside

        def run_whole() -> Port:
            if not node.is_repeatable:
                raise errors.Refused(
                    f"A `{self.type}` at {places.place_of(self.op)} has effects or draws random "
                    "numbers, and its gradient mixes rows. Draw the numbers before the loop."
                )
            inputs = [
                ports[i] if ports and v.dtype == tf.resource else self.views.whole(v)
                for i, v in enumerate(self.inputs)
            ]
            port = self.builder.once(self.copy, *inputs, outputs=node.outputs)
            port.node.origin = self.op
            self.builder.note(Reason.WHOLE, port, self.inputs)
            return port

        return replace(
            value, rebuild=lambda: Port(self.builder.cached(self, run_whole).node, output)
        )
