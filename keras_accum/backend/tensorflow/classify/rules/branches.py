"""Function calls, `cond` and `switch_case`. Their ops join the plan like any others."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from keras_accum.backend.tensorflow.classify.builder import Fork
from keras_accum.backend.tensorflow.classify.call import Call, Scope
from keras_accum.backend.tensorflow.classify.endings import run_whole
from keras_accum.backend.tensorflow.classify.notation import table
from keras_accum.backend.tensorflow.classify.rules import containers, shapes
from keras_accum.backend.tensorflow.classify.rules.containers import (
    Content,
    ContentByBranch,
    Items,
    content_of,
)
from keras_accum.backend.tensorflow.classify.state import traits
from keras_accum.backend.tensorflow.classify.sums import SumOverRows
from keras_accum.backend.tensorflow.classify.values import Value
from keras_accum.backend.tensorflow.classify.views import refined
from keras_accum.backend.tensorflow.graph.traced_ops import bodies
from keras_accum.plan import sizes
from keras_accum.plan.actions import Merge
from keras_accum.plan.errors import Unproven
from keras_accum.plan.nodes import Kind, Port
from keras_accum.plan.report import Reason


def inline(call: Call) -> list[Value]:
    (body,) = bodies(call.op)
    must_compile = call.scope.must_compile or call.attribute("_XlaMustCompile", False)
    return call.visit(body, call.inputs, replace(call.scope, must_compile=must_compile))


def branch(call: Call) -> list[Value]:
    builder, views, (selector, *inputs) = call.builder, call.views, call.inputs
    is_cond = call.type.endswith("If")
    graphs = list(bodies(call.op))[:: -1 if is_cond else 1]

    def visit(number: int, scope: Scope = call.scope) -> list[Value]:
        return call.visit(graphs[number], [_argument(v, selector, number) for v in inputs], scope)

    if selector.constant is not None:
        number = int(not selector.constant) if is_cond else int(selector.constant)
        return visit(number if 0 <= number < len(graphs) else -1)
    if not _needs_opening(call):
        return run_whole(call)
    whole = views.part(selector) if selector.is_local else views.whole(selector)
    inside = whole if selector.axis is not None else views.part(selector)
    ways = None if is_cond else len(graphs)
    forks = [(*builder.forks, Fork(whole, inside, i, ways)) for i in range(len(graphs))]
    results, scope = [], replace(call.scope, selectors=(*call.selectors, selector))
    for number, within in enumerate(forks):
        with builder.within(within):
            results.append(visit(number, scope))
    call.options = list(zip(*results, strict=True))
    return list(map(_Merging(call, forks).merged, call.options, call.op.outputs))


def _argument(value: Value, selector: Value, number: int) -> Value:
    """Returns the value as the branch of this number sees it."""
    if (shared := ContentByBranch.of(value)) and shared.selector is selector:
        value = shared.values[number]
    # XLA passes a branch's intermediates on as they are, and not in an Optional.
    return (value.dtype != tf.variant and content_of(value)) or value


def _needs_opening(call: Call) -> bool:
    if call.is_local and not call.builder.is_dry_run:
        return False
    is_special = call.builder.target.replicas > 1 and traits(call.op).calls_python
    return is_special or any(
        value.has_rows
        or value.counts_rows
        or Content.of(value)
        or ContentByBranch.of(value)
        or (call.builder.is_dry_run and SumOverRows.of(value))
        for value in call.inputs
    )


@dataclasses.dataclass
class _Merging:
    """Makes each result of a `cond` from what it is in each branch."""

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
        """Merges an Optional that several branches fill with something for their gradients."""
        call, contents = self.call, list(filter(None, map(content_of, options)))
        if not any(value.is_local for value in (call.inputs[0], *contents)):
            value = self._either(options, tensor)
            by_branch = [self._intermediate(options, i) for i in range(len(options))]
            return value.with_facts(ContentByBranch(call.inputs[0], by_branch))
        if any(value.axis is not None or value.counts_rows for value in contents):
            raise Unproven
        # In a loop over rows, it is just one more tensor of the present row.
        ports = [port for value in contents for port in containers.content_ports(call, value)]
        return Value(tensor.dtype, (), inside=call.builder.row(None, *ports), is_local=True)

    def _either(self, options: Sequence[Value], tensor: tf.Tensor) -> Value:
        try:
            with self.call.builder.attempt():
                return self._in_loop(options, tensor)
        except Unproven:
            whole = self._join(Kind.ONCE, self.call.views.whole, options)
            value = Value(tensor.dtype, self._shape(options, tensor, None), whole=whole)
            if any(option.has_rows for option in options):
                self.call.builder.note(Reason.WHOLE, whole, options)
            grows = any(sizes.grows(dim) for option in options for dim in option.shape or ())
            return self.call.views.share_out(self.call.views.with_symbols(value, grows))

    def _join(self, kind: Kind, view: Callable[[Value], Port], options: Sequence[Value]) -> Port:
        ports = []
        for option, forks in zip(options, self.forks, strict=True):
            with self.call.builder.within(forks):
                ports.append(view(option))
        fork = self.forks[0][-1]
        selector = fork.whole if kind is Kind.ONCE else fork.inside
        sizes = (max(option.bytes() for option in options),)
        return self.call.builder.add(kind, Merge(fork.ways), [selector, *ports], sizes=sizes)

    def _intermediate(self, options: Sequence[Value], number: int) -> Value:
        """Hands on what one branch computed for its gradient, which runs in that branch."""
        value, builder = options[number], self.call.builder
        outer = builder.forks

        def whole() -> Port:
            with builder.within(outer):
                return self._join(Kind.ONCE, self.call.views.whole, options)

        content = content_of(value) if value.made_by("OptionalFromValue") else value
        return Value(value.dtype, value.shape, rebuild=whole).with_facts(
            Content(content) if content else None
        )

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
            if cut or any(map(Items.of, options)):
                raise Unproven
            inside = self._join(Kind.ROW, views.part, options)
            value = Value(
                tensor.dtype, self._shape(options, tensor, None), inside=inside, is_local=True
            )
        elif cut:
            first = min(cut, key=lambda option: option.whole is not None)
            axis, rows = first.axis or 0, first.rows
            shape = self._shape(options, tensor, axis)
            if shape is None or self._shape(cut, tensor, axis)[axis] != rows:
                raise Unproven
            # At fixed rows, a branch's zeros have their length as a plain number.
            if not all(call.counting.are_equal(option.dims[axis], rows) for option in options):
                raise Unproven
            inside = self._join(Kind.ROW, lambda o: views.as_rows(o, axis, rows), options)
            value = Value(tensor.dtype, (*shape[:axis], rows, *shape[axis + 1 :]), axis, inside)
        elif any(map(Items.of, options)):
            inside = self._join(Kind.ROW, views.part_as_batch, options)
            whole = functools.partial(self._join, Kind.ONCE, views.whole, options)
            items = containers.either_items(list(map(Items.of, options)))
            value = Value(tensor.dtype, (), inside=inside, rebuild=whole).with_facts(items)
        else:
            return self._without_rows(options, tensor)
        return views.with_symbols(value)

    def _without_rows(self, options: Sequence[Value], tensor: tf.Tensor) -> Value:
        views = self.call.views
        if any(o.has_rows or any(map(sizes.grows, o.shape or ())) for o in options):
            raise Unproven
        whole = self._join(Kind.ONCE, views.whole, options)
        value = Value(tensor.dtype, self._shape(options, tensor, None), whole=whole)
        if any(map(views.is_made_in_loop, [self.call.inputs[0], *options])):
            value = replace(value, inside=self._join(Kind.ROW, views.part, options))
        parts = [port for fact in filter(None, map(SumOverRows.of, options)) for port in fact.parts]
        if parts and all(SumOverRows.of(option) or option.is_zeros for option in options):
            value = value.with_facts(SumOverRows([*parts, self.forks[0][-1].inside]))
        return views.with_symbols(value)


def optional(call: Call) -> list[Value]:
    (content,) = call.inputs if len(call.inputs) == 1 else (None,)
    if content is None:
        raise Unproven
    whole = lambda: call.builder.once(call.copy, call.views.whole(content))  # noqa: E731
    return [Value(tf.variant, (), rebuild=whole, source=call).with_facts(Content(content))]


def from_optional(call: Call) -> list[Value]:
    content = content_of(call.inputs[0])
    if content is None:
        raise Unproven
    return [
        shapes.filled(call, content, tf.zeros) if call.inputs[0].made_by("ZerosLike") else content
    ]


RULES = table(
    {
        inline: "PartitionedCall StatefulPartitionedCall",
        branch: "If StatelessIf Case StatelessCase",
        optional: "OptionalFromValue",
        from_optional: "OptionalGetValue",
    }
)
