"""One op of the traced step, as its rule sees it, and the ways in which a rule can end."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from keras_accum.backend.tensorflow.classify.counting import LOCAL, TRUE, WHOLE
from keras_accum.backend.tensorflow.classify.shape_arguments import gives_shape
from keras_accum.backend.tensorflow.classify.state import WORLD, traits
from keras_accum.backend.tensorflow.classify.values import Unproven, Value
from keras_accum.backend.tensorflow.classify.views import refined, static_shape
from keras_accum.backend.tensorflow.graph import op_table, places
from keras_accum.backend.tensorflow.graph.actions import Copy, Own
from keras_accum.backend.tensorflow.graph.totals import Reduced, wide
from keras_accum.plan import sizes
from keras_accum.plan.nodes import Kind, Port
from keras_accum.plan.sizes import Dim

if TYPE_CHECKING:
    from keras_accum.backend.tensorflow.classify.classifier import Classifier

# A shape for each result. An entry, or all of it, is None where the rule does not know.
Shapes = Sequence[Sequence[Dim | None] | None]

# What a product or a convolution costs, in passes over its result.
_HEAVY = 8
_FREE = frozenset({"Reshape", "ExpandDims", "Squeeze", "Bitcast"})


class Call:
    def __init__(self, classifier: "Classifier", op: tf.Operation, inputs: list[Value]) -> None:
        self.classifier, self.op, self.type, self.inputs = classifier, op, op.type, inputs
        self.builder, self.views = classifier.builder, classifier.views
        self.counting = classifier.views.counting
        self.outputs = op.outputs
        copy = Copy(op, classifier.in_xla)
        # The action that runs the op. A rule may put another in its place.
        self.copy: Any = copy
        self.attributes = copy.attributes
        self.selectors = classifier.selectors
        self.results: list[Value] = []
        # For a `cond` that was opened, each result's value in each branch.
        self.options: Sequence[Sequence[Value]] = ()

    @functools.cached_property
    def signature(self) -> tuple[Any, ...]:
        """The same for all ops that do the same."""
        pairs = sorted(self.attributes.items())
        return self.type, *((name, value.SerializeToString()) for name, value in pairs)

    # What a rule can ask. Each raises `Unproven` if the answer is not known.

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.op.get_attr(name) if name in self.attributes else default

    def constant(self, index: int) -> np.ndarray:
        if (array := self.inputs[index].constant) is None:
            raise Unproven
        return array

    def axes(self, index: int, rank: int) -> list[int]:
        """The axes that an input names."""
        return [int(axis) % max(rank, 1) for axis in self.constant(index).flat]

    def sizes(self, index: int) -> list[Dim]:
        return list(self.views.entries(self.inputs[index]).flat)

    def rank(self, output: int = 0) -> int:
        if (rank := self.outputs[output].shape.rank) is None:
            raise Unproven
        return rank

    @property
    def is_local(self) -> bool:
        return any(value.is_local for value in self.inputs)

    @functools.cached_property
    def is_paid(self) -> bool:
        """Whether ops that ran whole have made it as cheap to run this one whole too."""
        cut = [value for value in self.inputs if value.has_rows]
        return all(value.whole for value in cut) and any(
            value.is_paid or (not value.has_rows and any(map(sizes.grows, value.shape or ())))
            for value in self.inputs
        )

    @contextlib.contextmanager
    def only(self, output: int) -> Iterator[None]:
        """As if the op had just this result."""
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
        action: Any = None,
        is_heavy: bool = False,
        can_run_whole: bool = True,
        **fields: Any,
    ) -> list[Value]:
        """As a row op on `ports`, whose results have their rows on `axes`."""
        if self.is_local:
            raise Unproven
        values = []
        for tensor, shape, axis in zip(self.outputs, shapes, axes, strict=True):
            dims = refined(shape, tensor, axis)
            assert dims is not None
            if any(sizes.grows(dim) for i, dim in enumerate(dims) if i != axis):
                raise Unproven
            if (static := static_shape(tensor)) and static[axis] is not None:
                self.views.reject_constant(dims[axis])
            values.append(Value(tensor.dtype, dims, axis, source=self))
        node = self.builder.row(action or self.copy, *ports, outputs=len(values), **fields).node
        for i, value in enumerate(values):
            value.inside = Port(node, i)
            self.views.complete(value)
        self.weigh(node, values, is_heavy)
        if can_run_whole and not is_heavy:
            self._hold(values)
        return values

    def _hold(self, values: list[Value]) -> None:
        """Lets ops that run whole have the results without a loop, where that is cheap."""
        cut = [value for value in self.inputs if value.has_rows]
        if self.is_paid:
            if sum(v.bytes() for v in values) > 8 * max(v.bytes() for v in self.inputs):
                return
        elif not all(value.is_held for value in cut):
            return
        ports = [self.views.whole(value) for value in self.inputs]
        node = self.builder.once(self.copy, *ports, outputs=len(values)).node
        for i, value in enumerate(values):
            value.whole, value.is_held, value.is_paid = Port(node, i), True, self.is_paid

    def filled(self, like: Value, fill: Any) -> Value:
        """Only the shape of `like` matters, so a later loop need not compute it again."""
        if like.fence and like.axis is None:
            raise Unproven

        def make(view: str) -> Port:
            shape = self.counting.of(list(like.dims), view)
            action = functools.partial(fill, dtype=like.dtype)
            return self.builder.compute(action, shape, sizes=(like.bytes(),))

        value = Value(like.dtype, like.dims, like.axis, is_local=like.is_local, source=self)
        if like.has_rows or any(symbol.inside for symbol in sizes.symbols_of(like.dims)):
            value.inside = make(LOCAL if like.has_rows else TRUE)
        if not like.is_local:
            value.whole, value.is_held = make(WHOLE), like.axis is not None
        return value

    def weigh(self, node: Any, values: Sequence[Value], is_heavy: bool = False) -> None:
        # What has no known rank may be of any size, as cuDNN's reserve space is.
        node.sizes = tuple(np.inf if value.shape is None else value.bytes() for value in values)
        touched = [value.bytes() for value in (*values, *(v for v in self.inputs if v.has_rows))]
        node.work = (
            0 if self.type in _FREE else max(touched, default=0) * (_HEAVY if is_heavy else 1)
        )

    def meet(
        self,
        ports: Sequence[Port],
        shape: Sequence[Dim | None] | None,
        way: str = "Sum",
        action: Any = None,
        is_heavy: bool = False,
    ) -> list[Value]:
        """As a meet: the op's results for the micro-batches combine in that way."""
        if self.is_local or self.is_paid:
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
        if static is None:
            raise Unproven
        value.whole = self.builder.meet(Reduced(way, wide(dtype), static), *parts)
        if wide(dtype) != dtype:  # To round, and to overflow, as the large batch does.
            rounded = functools.partial(tf.cast, dtype=dtype)
            value.whole = self.builder.once(rounded, value.whole, is_view=True)
        value.terms = list(parts) if way == "Sum" else None
        if any(map(sizes.grows, value.dims)):
            self.builder.note("whole", value.whole, [value])
        return self.views.share_out(self.views.complete(value))

    def uncut(self, shapes: Shapes | None = None) -> list[Value]:
        """On whole tensors, or in a block on what the block sees. This is always right."""
        shapes = shapes or [None] * len(self.outputs)
        if self.is_local:
            return self._in_block(shapes)
        views, inputs = self.views, self.inputs
        kinds, writes = traits(self.op), self.classifier.state.writes(self.op, inputs)
        has_effects = kinds.has_effects or bool(writes)
        action = self.copy
        if any(kinds):
            is_single = (
                kinds.has_effects and not set(writes) & self.classifier.state.variables.keys()
            )
            draws = "alike" if kinds.draws else None
            action = dataclasses.replace(action, draws=draws, is_single=is_single)
        ports = [views.whole(value) for value in inputs]
        node = self.builder.once(
            action, *ports, outputs=len(shapes), is_effect=has_effects, is_repeatable=not any(kinds)
        ).node
        handles = [value for value in inputs if value.dtype == tf.resource]
        if handles or has_effects:
            reads = [handle for handle in handles if handle not in writes]
            self.classifier.state.order(node, reads, [*writes, *[WORLD] * kinds.has_effects])

        has_rows = any(value.has_rows for value in inputs)
        twin = None if has_rows or handles or any(kinds) else self._twin()
        grows = any(v.counts_rows or any(map(sizes.grows, v.shape or ())) for v in inputs)
        values = []
        for i, (tensor, shape) in enumerate(zip(self.outputs, shapes, strict=True)):
            value = Value(tensor.dtype, refined(shape, tensor, None), whole=Port(node, i))
            value.source, value.inside = self, twin and Port(twin.node, i)
            value.terms = self._terms() if self.builder.is_trial else None
            values.append(views.complete(value, grows))
        if has_rows or any(sizes.grows(dim) for value in values for dim in value.shape or ()):
            self.builder.note("whole", Port(node), [*inputs, *values])
        return [views.share_out(value) for value in values]

    def _twin(self) -> Port | None:
        """The same op in the loop, if it follows from sizes that are cheaper or differ there."""
        twins = [self.views.has_twin(value) for value in self.inputs]
        # XLA cannot take a TensorList from outside.
        if not any(twins) and all(tensor.dtype != tf.variant for tensor in self.outputs):
            return None
        others = [value for value, twin in zip(self.inputs, twins, strict=True) if not twin]
        if any(self.counting.varies(*value.shape or ()) for value in others):
            return None
        ports = map(self.views.true, self.inputs)
        is_free = not any(tensor.dtype == tf.variant for tensor in self.outputs)
        sizes = (0.0 if is_free else np.inf,) * len(self.outputs)
        return self.builder.row(self.copy, *ports, outputs=len(sizes), sizes=sizes)

    def _terms(self) -> list[Port] | None:
        floats = [v for v in self.inputs if v.dtype.is_floating or v.dtype.is_complex]
        summed = [value.terms is not None for value in floats]
        if not any(summed) or not op_table.is_linear(
            self.type, summed, [v.is_zeros for v in floats]
        ):
            return None
        return [port for value in self.inputs for port in value.terms or [self.views.true(value)]]

    def in_block(self) -> list[Port]:
        """The inputs within a block. A count is the micro-batch's only where it gives a shape."""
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
        variables = self.classifier.state.variables
        for handle in self.classifier.state.writes(self.op, self.inputs):
            is_seed = handle in variables and variables[handle].dtype.is_integer
            if not self.builder.is_trial and (not is_seed or self.builder.replicas > 1):
                raise places.escaped(self.op)
        node = self.in_loop(ports, is_verbatim=is_closed).node
        values = []
        for i, (tensor, shape) in enumerate(zip(self.outputs, shapes, strict=True)):
            shape = shape and [dim if dim is None else sizes.localized(dim) for dim in shape]
            value = Value(tensor.dtype, refined(shape, tensor, None), inside=Port(node, i))
            value.is_local, value.source = True, self
            values.append(self.views.complete(value))
        self.weigh(node, values, "MatMul" in self.type or "Conv" in self.type)
        return values

    def in_loop(self, ports: Sequence[Port], **fields: Any) -> Port:
        """The op on each micro-batch, with its resources and effects put in order."""
        state, kinds = self.classifier.state, traits(self.op)
        writes, reads, ports = state.writes(self.op, self.inputs), [], list(ports)
        for i, value in enumerate(self.inputs):
            if value.dtype == tf.resource and value not in writes:
                if value in state.variables:
                    ports[i] = state.snapshot(value)
                else:
                    reads.append(value)
        port = self.builder.add(
            Kind.ROW,
            dataclasses.replace(self.copy, draws="apart") if kinds.draws else self.copy,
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
                raise places.Refused(
                    f"A `{self.type}` at {places.place_of(self.op)} has effects or draws random "
                    "numbers, and its gradient mixes rows. Draw the numbers before the loop."
                )
            inputs = [
                ports[i] if ports and v.dtype == tf.resource else self.views.whole(v)
                for i, v in enumerate(self.inputs)
            ]
            port = self.builder.once(self.copy, *inputs, outputs=node.outputs)
            port.node.origin = self.op
            self.builder.note("whole", port, self.inputs)
            return port

        value.rebuild = lambda: Port(self.builder.cached(self, run_whole).node, output)
        return value
