"""Function calls, `cond` and `switch_case`. Their ops join the plan like any others."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_accum.backend.tensorflow.classify.axes import table
from keras_accum.backend.tensorflow.classify.builder import Fork
from keras_accum.backend.tensorflow.classify.call import Call
from keras_accum.backend.tensorflow.classify.rules import loops
from keras_accum.backend.tensorflow.classify.state import traits
from keras_accum.backend.tensorflow.classify.values import Unproven, Value
from keras_accum.backend.tensorflow.classify.views import refined
from keras_accum.backend.tensorflow.graph.actions import Merge, bodies
from keras_accum.plan import sizes
from keras_accum.plan.nodes import Kind, Port


def inline(call: Call) -> list[Value]:
    classifier, (body,) = call.classifier, bodies(call.op)
    outer = classifier.in_xla
    classifier.in_xla = outer or call.attribute("_XlaMustCompile", False)
    try:
        return classifier.visit(body, call.inputs)
    finally:
        classifier.in_xla = outer


def branch(call: Call) -> list[Value]:
    builder, views, (selector, *inputs) = call.builder, call.views, call.inputs
    is_cond = call.type.endswith("If")
    graphs = list(bodies(call.op))[:: -1 if is_cond else 1]

    def visit(number: int) -> list[Value]:
        own = [v.contents[selector][number] if selector in v.contents else v for v in inputs]
        # XLA passes a branch's intermediates on as they are, and not in an Optional.
        arguments = [v.content if v.content and v.dtype != tf.variant else v for v in own]
        return call.classifier.visit(graphs[number], arguments)

    if selector.constant is not None:
        number = int(not selector.constant) if is_cond else int(selector.constant)
        return visit(number if 0 <= number < len(graphs) else -1)
    if not _needs_opening(call):
        return call.uncut()
    whole = views.true(selector) if selector.is_local else views.whole(selector)
    inside = whole if selector.axis is not None else views.true(selector)
    ways = None if is_cond else len(graphs)
    forks = [(*builder.forks, Fork(whole, inside, i, ways)) for i in range(len(graphs))]
    results = []
    for number, within in enumerate(forks):
        builder.put(vars(call.classifier), "selectors", (*call.selectors, selector))
        with builder.within(within):
            results.append(visit(number))
    call.classifier.selectors = call.selectors
    merging = _Merging(call, forks)
    pairs = zip(zip(*results, strict=True), call.op.outputs, strict=True)
    call.options = list(zip(*results, strict=True))
    return [merging.merged(options, tensor) for options, tensor in pairs]


def _needs_opening(call: Call) -> bool:
    if call.is_local and not call.builder.is_trial:
        return False
    is_special = call.builder.replicas > 1 and traits(call.op).calls_python
    return is_special or any(
        value.has_rows
        or value.counts_rows
        or value.content
        or value.contents
        or (call.builder.is_trial and value.terms)
        for value in call.inputs
    )


@dataclasses.dataclass
class _Merging:
    call: Call
    forks: Sequence[tuple[Fork, ...]]

    def merged(self, options: Sequence[Value], tensor: tf.Tensor) -> Value:
        if all(option is options[0] for option in options):
            return options[0]
        filled = [i for i, o in enumerate(options) if not o.made_by("OptionalNone", "FakeParam")]
        if len(filled) == 1:
            return self._intermediate(options, filled[0])
        if filled and all(options[i].made_by("OptionalFromValue") for i in filled):
            return self._intermediates(options, tensor)
        return self._either(options, tensor)

    def _intermediates(self, options: Sequence[Value], tensor: tf.Tensor) -> Value:
        """TensorFlow lets the branches share their Optionals."""
        call, held = self.call, [option.content for option in options if option.content]
        if not any(value.is_local for value in (call.inputs[0], *held)):
            value = self._either(options, tensor)
            own = [self._intermediate(options, i) for i in range(len(options))]
            value.contents = {call.inputs[0]: own}
            return value
        if any(value.axis is not None or value.counts_rows for value in held):
            raise Unproven
        # In a loop over rows, it is just one more tensor of the present row.
        ports = [port for value in held for port in loops.held_ports(call, value)]
        return Value(tensor.dtype, (), inside=call.builder.row(None, *ports), is_local=True)

    def _either(self, options: Sequence[Value], tensor: tf.Tensor) -> Value:
        try:
            with self.call.builder.attempt():
                return self._in_loop(options, tensor)
        except Unproven:
            value = Value(tensor.dtype, self._shape(options, tensor, None))
            value.whole = self._join(Kind.ONCE, self.call.views.whole, options)
            if any(option.has_rows for option in options):
                self.call.builder.note("whole", value.whole, options)
            grows = any(sizes.grows(dim) for option in options for dim in option.shape or ())
            return self.call.views.share_out(self.call.views.complete(value, grows))

    def _join(self, kind: Kind, view: Callable[[Value], Port], options: Sequence[Value]) -> Port:
        ports = []
        for option, forks in zip(options, self.forks, strict=True):
            with self.call.builder.within(forks):
                ports.append(view(option))
        fork = self.forks[0][-1]
        selector = fork.whole if kind is Kind.ONCE else fork.inside
        sizes = (max(option.bytes() for option in options),)
        return self.call.builder.add(
            kind, Merge(fork.ways), [selector, *ports], sizes=sizes, is_merge=True
        )

    def _intermediate(self, options: Sequence[Value], number: int) -> Value:
        """What one branch computed for its gradient, which will run in that same branch."""
        value, builder = options[number], self.call.builder
        outer = builder.forks

        def whole() -> Port:
            with builder.within(outer):
                return self._join(Kind.ONCE, self.call.views.whole, options)

        content = (
            value.content
            if value.dtype == tf.variant and value.made_by("OptionalFromValue")
            else value
        )
        return Value(value.dtype, value.shape, content=content, rebuild=whole)

    def _shape(self, options: Sequence[Value], tensor: tf.Tensor, axis: int | None) -> Any:
        shapes = [option.shape for option in options]
        if None in shapes or len(set(map(len, shapes))) > 1:  # type: ignore[arg-type]
            return refined(None, tensor, None)
        # A size that arose within a branch cannot be asked for outside it.
        outer = sizes.symbols_of(
            dim
            for value in self.call.inputs
            for dim in [
                *(value.shape or ()),
                *(() if value.entries is None else value.entries.flat),
            ]
        ) | {self.call.counting.batch}
        return refined(
            [
                dims[0] if len(set(dims)) == 1 and sizes.symbols_of(dims) <= outer else None
                for dims in zip(*shapes, strict=True)
            ],
            tensor,
            axis,
        )

    def _in_loop(self, options: Sequence[Value], tensor: tf.Tensor) -> Value:
        call, views = self.call, self.call.views
        cut = [option for option in options if option.axis is not None]
        if call.inputs[0].is_local or any(option.is_local for option in options):
            if cut or any(option.items for option in options):
                raise Unproven
            value = Value(tensor.dtype, self._shape(options, tensor, None), is_local=True)
            value.inside = self._join(Kind.ROW, views.true, options)
        elif cut:
            lead = min(cut, key=lambda option: option.whole is not None)
            axis, rows = lead.axis or 0, lead.rows
            shape = self._shape(options, tensor, axis)
            if shape is None or shape[axis] != rows:
                raise Unproven
            value = Value(tensor.dtype, (*shape[:axis], rows, *shape[axis + 1 :]), axis)
            value.inside = self._join(Kind.ROW, lambda o: views.as_rows(o, axis, rows), options)
        elif any(option.items for option in options):
            value = Value(tensor.dtype, (), inside=self._join(Kind.ROW, views.local, options))
            value.items = loops.either_items([option.items for option in options])
            value.rebuild = lambda: self._join(Kind.ONCE, views.whole, options)
        else:
            return self._without_rows(options, tensor)
        return views.complete(value)

    def _without_rows(self, options: Sequence[Value], tensor: tf.Tensor) -> Value:
        views = self.call.views
        if any(o.has_rows or any(map(sizes.grows, o.shape or ())) for o in options):
            raise Unproven
        value = Value(tensor.dtype, self._shape(options, tensor, None))
        value.whole = self._join(Kind.ONCE, views.whole, options)
        if any(map(views.has_twin, [self.call.inputs[0], *options])):
            value.inside = self._join(Kind.ROW, views.true, options)
        if all(option.terms or option.is_zeros for option in options):
            terms = [port for option in options for port in option.terms or ()]
            value.terms = [*terms, self.forks[0][-1].inside] if terms else None
        return views.complete(value)


def optional(call: Call) -> list[Value]:
    (content,) = call.inputs if len(call.inputs) == 1 else (None,)
    if content is None:
        raise Unproven
    whole = lambda: call.builder.once(call.copy, call.views.whole(content))  # noqa: E731
    return [Value(tf.variant, (), content=content, rebuild=whole, source=call)]


def from_optional(call: Call) -> list[Value]:
    content = call.inputs[0].content
    if content is None:
        raise Unproven
    return [call.filled(content, tf.zeros) if call.inputs[0].made_by("ZerosLike") else content]


RULES = table(
    {
        inline: "PartitionedCall StatefulPartitionedCall",
        branch: "If StatelessIf Case StatelessCase",
        optional: "OptionalFromValue",
        from_optional: "OptionalGetValue",
    }
)
