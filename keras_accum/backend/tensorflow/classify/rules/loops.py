"""The rule for `while`, and so for `map_fn`, `scan` and recurrent layers.

The body of a `while` is classified in a dry run, and if that shows that the traced
ops would do the right thing on a micro-batch as they are, the `while` is a row op. It either counts
through the rows, with each round touching its own row alone, or it carries tensors that have rows.
Either kind may also add up sums over rows, as the gradient of a weight does.

A loop that updates weights is neither. It is written out if it has a few rounds, of a known number.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from keras_accum.backend.tensorflow.classify.as_traced import run_in_loop
from keras_accum.backend.tensorflow.classify.call import Call
from keras_accum.backend.tensorflow.classify.counting import is_contiguous
from keras_accum.backend.tensorflow.classify.endings import recompute_if_needed_whole, run_whole
from keras_accum.backend.tensorflow.classify.notation import table
from keras_accum.backend.tensorflow.classify.rules import containers
from keras_accum.backend.tensorflow.classify.rules.containers import Content, Items
from keras_accum.backend.tensorflow.classify.rules.single_rows import OneRow, UsedCounters
from keras_accum.backend.tensorflow.classify.sums import SumOverRows, combined, parts_of_sum
from keras_accum.backend.tensorflow.classify.values import Value, entries_array
from keras_accum.backend.tensorflow.classify.views import refined
from keras_accum.backend.tensorflow.graph.traced_ops import bodies
from keras_accum.plan import sizes
from keras_accum.plan.errors import Refused, Unproven
from keras_accum.plan.nodes import Kind, Node, Port, ancestry
from keras_accum.plan.sizes import Dim

_MOST_DRY_RUNS = 5
# The time that planning takes grows with each round that is written out.
_MOST_ROUNDS = 32


def loop(call: Call) -> list[Value]:
    body, condition = bodies(call.op)
    unchanged = [
        _source(result) is argument
        for argument, result in zip(body.inputs, body.outputs, strict=True)
    ]
    ways = [
        lambda: _Proof(call, body, condition, unchanged).results(),
        lambda: _unrolled(call, body, condition),
    ]
    is_free = not call.is_local and (call.builder.target.has_fixed_rows or call.depends_on_rows)
    results = None
    for way in ways if is_free else ():
        # A dry run takes a row for a block, which it may well leave.
        with contextlib.suppress(Unproven, Refused), call.builder.attempt():
            results = results or way()
    return [
        old if is_unchanged else new
        for old, new, is_unchanged in zip(
            call.inputs, results or run_whole(call), unchanged, strict=True
        )
    ]


def _unrolled(call: Call, body: tf.Graph, condition: tf.Graph) -> list[Value]:
    """Writes out a loop of a few updates, so that each of them gets its own loops over the rows."""
    written = [call.state.variables.get(v) for v in call.state.writes(call.op, call.inputs)]
    if call.builder.is_dry_run or not any(v is not None and v.dtype.is_floating for v in written):
        raise Unproven
    values, scope = call.inputs, replace(call.scope, is_repeated=True)
    for _ in range(_MOST_ROUNDS + 1):
        (test,) = call.visit(condition, values, scope)
        if test.constant is None:
            break
        if not test.constant:
            return values
        values = call.visit(body, values, scope)
    raise Unproven


def _source(tensor: tf.Tensor) -> tf.Tensor:
    return _source(tensor.op.inputs[0]) if tensor.op.type == "Identity" else tensor


class _Proof:
    """Tries to show that one `while` may run on each micro-batch as it is."""

    def __init__(
        self, call: Call, body: tf.Graph, condition: tf.Graph, unchanged: list[bool]
    ) -> None:
        self.call, self.body, self.condition, self.unchanged = call, body, condition, unchanged
        self.builder, self.views = call.builder, call.views
        self.counters = [i for i in range(len(unchanged)) if self._is_counter(i)]
        self.rows: Dim | None = None
        # The carried tensors that are sums over rows.
        self.sums: set[int] = set()

    def _is_counter(self, index: int) -> bool:
        step = _source(self.body.outputs[index]).op
        if not self.call.inputs[index].is_zeros or step.type not in ("Add", "AddV2"):
            return False
        counter, increment = map(_source, step.inputs)
        known = {
            id(t): v.constant
            for t, v, unchanged in zip(
                self.body.inputs, self.call.inputs, self.unchanged, strict=True
            )
            if unchanged
        }
        amount = known.get(id(increment), tf.get_static_value(increment))
        is_scalar = self.call.inputs[index].shape == () and counter.dtype.is_integer
        return counter is self.body.inputs[index] and is_scalar and bool(amount == 1)

    def results(self) -> list[Value]:
        call = self.call
        if call.has_constant_rows or not call.depends_on_rows:
            raise Unproven
        carried = self._dry_run()
        # Writes must come in the order of the rows.
        is_in_order = self.rows and is_contiguous(self.rows) and self.builder.target.replicas == 1
        if call.state.writes(call.op, call.inputs) and not is_in_order:
            raise Unproven
        ports = [
            (self.views.part_as_batch if unchanged or i in self.counters else self._port_of)(value)
            for i, (value, unchanged) in enumerate(zip(call.inputs, self.unchanged, strict=True))
        ]
        node = run_in_loop(call, ports)
        results = [self._result(i, value, node) for i, value in enumerate(carried)]
        call.estimate_costs(node, results, is_heavy=True)
        node.sizes = tuple(
            float("inf") if Items.of(value) else size
            for value, size in zip(results, node.sizes, strict=True)
        )
        return results

    def _dry_run(self) -> list[Value]:
        """Classifies the body, and returns what holds of the carried tensors in every round."""
        counting, used = self.call.counting, self.builder.state_of(UsedCounters)
        postponed, outer_counters = counting.postponed, set(used)
        try:
            with self.builder.dry_run(), self.call.state.dry_run():
                counting.postponed = []
                self.rows = self._counted_rows()
                carried = self._settled()
        finally:
            used.clear()
            used.update(outer_counters)
            assumptions, counting.postponed = counting.postponed, postponed
        if not (self.rows or self.sums or any(map(_holds_rows, carried))):
            raise Unproven
        for assume in assumptions:
            assume()
        return carried

    def _port_of(self, value: Value) -> Port:
        return self.views.part_as_batch(value) if Items.of(value) else self.views.part(value)

    def _counted_rows(self) -> Dim | None:
        """Returns the rows that the loop counts through, if it makes one round for each."""
        arguments = self._arguments(self.call.inputs, None)
        (test,) = self.call.visit(self.condition, arguments)
        tests, bounds = [test], []
        while tests:
            test = tests.pop().before("Squeeze", "Reshape")
            if both := test.made_by("LogicalAnd"):
                tests += both.inputs
                continue
            less = test.made_by("Less")
            if not less or not any(less.inputs[0] is arguments[i] for i in self.counters):
                return None
            entries = less.inputs[1].entries
            bounds.append(None if entries is None else entries.item())
        return bounds[0] if len(set(bounds)) == 1 and sizes.segments_of(bounds[0]) else None

    def _arguments(self, carried: Sequence[Value], row: Dim | None) -> list[Value]:
        arguments = []
        for i, value in enumerate(carried):
            if self.unchanged[i] and not value.has_rows:
                arguments.append(value)
            elif row and i in self.counters:
                arguments.append(self.views.of_entries(entries_array(row), value.dtype))
            else:
                plain = value if self.unchanged[i] else replace(value, entries=None, pointer=None)
                arguments.append(containers.stand_in(self.call, plain, self.builder.row(None)))
        return arguments

    def _settled(self) -> list[Value]:
        """Returns what holds of the carried tensors in every round."""
        row = self.rows and self.call.counting.symbol(
            None, lambda: self.builder.row(None, is_verbatim=False), counter_of=self.rows
        )
        carried = list(self.call.inputs)
        for _ in range(_MOST_DRY_RUNS):
            self.builder.state_of(UsedCounters).clear()
            self.builder.roots = []
            arguments = self._arguments(carried, row)
            results = self.call.visit(self.body, arguments)
            self.sums = {i for i in range(len(carried)) if self._terms(i, arguments, results)}
            widened = [
                self._widened(i, carried[i], arguments[i], results[i]) for i in range(len(carried))
            ]
            is_settled = all(_is_same(*pair) for pair in zip(carried, widened, strict=True))
            carried = widened
            if is_settled:
                self._verify(arguments, results)
                return carried
        raise Unproven

    def _terms(self, index: int, arguments: list[Value], results: list[Value]) -> list[Value]:
        """Returns what each round adds to this tensor, if it is a sum over rows."""
        total, first = arguments[index], self.call.inputs[index]
        if self.unchanged[index] or index in self.counters or first.has_rows or not first.is_zeros:
            return []
        terms = _added(results[index], total) or []
        if self.rows:
            return terms if all(t.is_local or not t.has_rows for t in terms) else []
        return (
            terms
            if any(map(SumOverRows.of, terms))
            and all(SumOverRows.of(t) or t.is_zeros for t in terms)
            else []
        )

    def _widened(self, index: int, value: Value, argument: Value, result: Value) -> Value:
        if self.unchanged[index] or index in self.sums or (self.rows and index in self.counters):
            return value
        if value.dtype == tf.variant:
            return _widened_list(value, result)
        return _widened_tensor(value, argument, result)

    def _verify(self, arguments: list[Value], results: list[Value]) -> None:
        """Raises unless all nodes that a round needs would do the same on a micro-batch."""
        starts = [port.node for port in self._round_ports(arguments, results)]
        in_body = set(self.builder.nodes)
        needed = ancestry([*starts, *_effects(self.builder.roots)], in_body.__contains__)
        totals = {port.node for i in self.sums if (port := arguments[i].whole)}
        is_shared = not self.rows and any(map(_is_shared_draw, needed & in_body))
        if needed & totals or is_shared or len(self.builder.state_of(UsedCounters)) > 1:
            raise Unproven
        # The result of an earlier meet is handed to the `while` like any other input.
        if not all(n.is_verbatim or (n.kind is Kind.MEET and n not in in_body) for n in needed):
            raise Unproven

    def _round_ports(self, arguments: list[Value], results: list[Value]) -> Iterator[Port]:
        """Yields what a round hands on to the next one, and what decides whether there is one."""
        for i, (argument, result) in enumerate(zip(arguments, results, strict=True)):
            if self.unchanged[i] or (self.rows and i in self.counters):
                continue
            if i in self.sums:
                for term in self._terms(i, arguments, results):
                    yield from parts_of_sum(self.call, term)
            elif self.rows and not _is_own_row(result, argument):
                raise Unproven
            else:
                yield self._port_of(result)
        if not self.rows:
            (test,) = self.call.visit(self.condition, arguments)
            yield self.views.whole(test) if test.has_rows else self.views.part(test)

    def _result(self, index: int, value: Value, node: Node) -> Value:
        call, port = self.call, Port(node, index)
        if self.unchanged[index]:
            return value
        if self.rows and index in self.counters:
            return self.views.of_entries(entries_array(self.rows), value.dtype)
        if index in self.sums:
            return combined(call, [port], value.shape, like=call.outputs[index])
        if value.dtype == tf.variant:
            filled = Value(value.dtype, (), inside=port, source=call).with_facts(Items.of(value))
            return recompute_if_needed_whole(call, filled, node.inputs)
        shape = refined(
            value.shape and containers.outside(call, value.shape),
            call.op.outputs[index],
            value.axis,
        )
        if value.axis is None:
            return self.views.same_in_all_parts(port, value.dtype, shape)
        return self.views.with_symbols(Value(value.dtype, shape, value.axis, port, source=call))


def _widened_tensor(value: Value, argument: Value, result: Value) -> Value:
    """Returns what holds of a carried tensor both before a round and after it."""
    if result.axis != value.axis or result.has_rows != value.has_rows or result.pointer:
        raise Unproven
    if value.axis is not None and not sizes.same_layout(value.rows, result.rows):
        raise Unproven
    if value.shape is None or result.shape is None or result.rank != value.rank:
        if value.has_rows:
            raise Unproven
        return replace(value, shape=None)
    lengths = enumerate(zip(value.dims, argument.dims, result.dims, strict=True))
    shape: Any = [dim if old == new or i == value.axis else None for i, (dim, old, new) in lengths]
    return replace(value, shape=tuple(shape))


def _widened_list(value: Value, result: Value) -> Value:
    """Returns what holds of a carried TensorList both before a round and after it."""
    before, after = Items.of(value), Items.of(result)
    if not after:
        return value
    if not (before or containers.is_new_list(value) or not value.source):
        raise Unproven
    return result.with_facts(replace(after, item=after.item or (before or Items()).item))


def _holds_rows(value: Value) -> bool:
    if value.dtype != tf.variant:
        return value.has_rows
    items = Items.of(value) or Items()
    return (
        items.along_rows or bool(items.item and _holds_rows(items.item)) or bool(Content.of(value))
    )


def _effects(roots: Sequence[Node]) -> Iterator[Node]:
    """Yields the nodes that run for their effects. A meet without results only waits for some."""
    for root in roots:
        if not root.is_check:
            yield from [root] if root.outputs or root.is_effect else root.after


def _is_shared_draw(node: Node) -> bool:
    """Whether it is an effect, or a draw without rows, that each micro-batch would repeat."""
    return node.kind is Kind.ONCE and (node.is_effect or not node.is_repeatable)


def _is_same(first: Value, second: Value) -> bool:
    if first.dtype == tf.variant:
        return containers.form(first) == containers.form(second)
    return first.shape == second.shape


def _added(value: Value, total: Value) -> list[Value] | None:
    """If the value is `total` plus some terms, returns those terms."""
    if value is total:
        return []
    operands = call.inputs if (call := value.made_by("Add", "AddV2", "AddN")) else []
    for i, operand in enumerate(operands):
        if (terms := _added(operand, total)) is not None:
            return [*terms, *operands[:i], *operands[i + 1 :]]
    return None


def _is_own_row(result: Value, argument: Value) -> bool:
    """Whether a round of a loop over rows leaves the other rows of this tensor as they were."""
    if result is argument:
        return True
    if call := result.made_by("TensorListPushBack", "TensorListPopBack"):
        return call.inputs[0] is argument
    if call := result.made_by("TensorListSetItem"):
        return (Items.of(result) or Items()).along_rows and _is_own_row(call.inputs[0], argument)
    call = result.made_by("Add", "AddV2", "AddN")
    others = [value for value in call.inputs if not OneRow.of(value)] if call else []
    return len(others) == 1 and result.has_rows and _is_own_row(others[0], argument)


RULES = table({loop: "While StatelessWhile"})
