"""`while`, and so `map_fn`, `scan` and recurrent layers.

A `while` is never rewritten. Its body is classified as a trial, and if that shows that the traced
ops would do the right thing on a micro-batch as they are, the `while` is a row op. It either counts
through the rows, with each round touching its own row alone, or it carries tensors that have rows.
Either kind may also add up sums over rows, as the gradient of a weight does.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_accum.backend.tensorflow.classify.axes import table
from keras_accum.backend.tensorflow.classify.call import Call
from keras_accum.backend.tensorflow.classify.counting import is_contiguous
from keras_accum.backend.tensorflow.classify.values import Items, Unproven, Value, entries_array
from keras_accum.backend.tensorflow.classify.views import refined
from keras_accum.backend.tensorflow.graph.actions import bodies
from keras_accum.backend.tensorflow.graph.places import Refused
from keras_accum.plan import sizes
from keras_accum.plan.nodes import Kind, Node, Port, ancestry
from keras_accum.plan.sizes import Dim, Size

_MOST_TRIALS = 5


# For the rules of ops in the body


def cursor_rows(dim: Any) -> Dim | None:
    """The rows that this number counts through, if it is a loop's counter."""
    symbols = sizes.symbols_of([dim])
    return next((s.cursor_of for s in symbols if dim == Size.of(s) and s.cursor_of), None)


def is_one_row(call: Call, kind: str, begin: Any, end: Any, stride: Any, rows: Dim) -> bool:
    """Whether an index, or a range, takes just the row of this round."""
    own = cursor_rows(begin)
    is_one = kind == "index" or (stride == 1 and end == begin + 1 if own else False)
    if not own or not is_one or sizes.parts_of(own) != sizes.parts_of(rows):
        return False
    call.classifier.cursors.add(begin)
    return True


def one_row(call: Call, shape: Any, ports: Sequence[Any]) -> list[Value]:
    """What the op takes out of this round's row. Any op may work on it."""
    tensor = call.op.outputs[0]
    value = Value(tensor.dtype, refined(shape, tensor, None), is_local=True, source=call)
    value.inside = call.builder.row(call.copy, *ports)
    return [call.views.complete(value)]


def in_one_row(call: Call, shape: Any, axis: int, ports: Sequence[Port]) -> list[Value]:
    port, dtype = call.builder.row(call.copy, *ports), call.op.outputs[0].dtype
    return [Value(dtype, tuple(shape), axis, port, is_one_row=True, source=call)]


def outside(call: Call, dims: Sequence[Any]) -> list[Any]:
    """Sizes from a body's trial, with None for those that mean nothing where the call is."""
    if call.builder.is_trial:
        return list(dims)
    return [None if any(s.is_trial for s in sizes.symbols_of([dim])) else dim for dim in dims]


def either(first: Value | None, second: Value | None) -> Value | None:
    """What is known of a tensor that may be either. Zeros without rows give way."""
    if first is None or second is None:
        return first or second
    if _form(first) != _form(second):
        raise Unproven
    return second


def either_items(options: Sequence[Items | None]) -> Items:
    known = [items for items in options if items]
    item = None
    for items in known:
        item = either(item, items.item)
    if len({items.along_rows for items in known}) > 1:
        raise Unproven
    is_fixed = len({items.length for items in known}) == 1
    return Items(known[0].length if is_fixed else None, item, known[0].along_rows)


def _form(value: Value | None) -> Any:
    """All that must stay the same from round to round, beside sizes."""
    if value is None:
        return None
    parts = value.axis is not None and [part[:2] for part in sizes.parts_of(value.rows) or ()]
    items = value.items and (value.items.along_rows, _form(value.items.item))
    counts = value.counts_rows and tuple(map(sizes.grows, value.entries.flat))  # type: ignore[union-attr]
    inner = _form(value.content)
    return value.axis, parts, value.is_local, value.pointer, value.fence, items, counts, inner


def held_ports(call: Call, value: Value) -> list[Port]:
    """What must be verbatim for a list or the next round to get the right tensor."""
    if value.content:
        return held_ports(call, value.content)
    symbols = None if value.entries is None else sizes.symbols_of(value.entries.flat)
    if symbols is not None and all(s.cursor_of or not s.is_trial for s in symbols):
        return []  # They come out as the same sizes, and are looked at where they are used.
    return [call.views.local(value)]


def stand_in(call: Call, value: Value, port: Port) -> Value:
    """A tensor like this one, which comes from `port`."""
    if value.entries is not None or value.dtype == tf.resource:
        return value
    shape = value.shape and tuple(outside(call, value.shape))
    if value.axis is not None and shape and shape[value.axis] is None:
        raise Unproven
    facts = {name: getattr(value, name) for name in ("is_local", "pointer", "fence", "items")}
    new = Value(value.dtype, shape, value.axis, port, **facts)
    if value.content:
        new.content, new.inside = stand_in(call, value.content, port), None
    if value.items or value.content or (value.fence and value.axis is None):
        new.rebuild = lambda: call.builder.once(None, is_verbatim=False)
    elif not value.has_rows:
        new.whole, new.inside = port, None
    return call.views.complete(new)


# The rule


def loop(call: Call) -> list[Value]:
    body, condition = bodies(call.op)
    kept = [
        _source(result) is argument
        for argument, result in zip(body.inputs, body.outputs, strict=True)
    ]
    is_in_block = call.is_local
    try:
        if is_in_block or not any(v.has_rows or v.counts_rows for v in call.inputs):
            raise Unproven
        with call.builder.attempt():
            results = _Proof(call, body, condition, kept).results()
    except (Unproven, Refused):  # A trial takes a row for a block, which it may well leave.
        results = call.uncut()
    return [
        old if is_kept else new
        for old, new, is_kept in zip(call.inputs, results, kept, strict=True)
    ]


def _source(tensor: tf.Tensor) -> tf.Tensor:
    return _source(tensor.op.inputs[0]) if tensor.op.type == "Identity" else tensor


class _Proof:
    def __init__(self, call: Call, body: tf.Graph, condition: tf.Graph, kept: list[bool]) -> None:
        self.call, self.body, self.condition, self.kept = call, body, condition, kept
        self.builder, self.views, self.classifier = call.builder, call.views, call.classifier
        self.counters = [i for i in range(len(kept)) if self._is_counter(i)]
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
            for t, v, kept in zip(self.body.inputs, self.call.inputs, self.kept, strict=True)
            if kept
        }
        amount = known.get(id(increment), tf.get_static_value(increment))
        is_scalar = self.call.inputs[index].shape == () and counter.dtype.is_integer
        return counter is self.body.inputs[index] and is_scalar and bool(amount == 1)

    def results(self) -> list[Value]:
        classifier, outer = self.classifier, (self.classifier.state, self.classifier.cursors)
        counting, postponed = self.call.counting, self.call.counting.postponed
        try:
            with self.builder.trial():
                classifier.state, counting.postponed = outer[0].for_trial(), []
                self.rows = self._counted_rows()
                facts = self._settled()
        finally:
            classifier.state, classifier.cursors = outer
            assumptions, counting.postponed = counting.postponed, postponed
        if not (self.rows or self.sums or any(map(_holds_rows, facts))):
            raise Unproven
        for assume in assumptions:
            assume()
        call = self.call
        writes = classifier.state.writes(call.op, call.inputs)
        # Writes must come in the order of the rows.
        is_in_order = self.rows and is_contiguous(self.rows) and self.builder.replicas == 1
        if writes and not is_in_order:
            raise Unproven
        ports = [
            (self.views.local if kept or i in self.counters else self._carried)(value)
            for i, (value, kept) in enumerate(zip(call.inputs, self.kept, strict=True))
        ]
        node = call.in_loop(ports).node
        results = [self._result(i, fact, node) for i, fact in enumerate(facts)]
        call.weigh(node, results, is_heavy=True)
        node.sizes = tuple(
            float("inf") if value.items else size
            for value, size in zip(results, node.sizes, strict=True)
        )
        return results

    def _carried(self, value: Value) -> Port:
        return self.views.local(value) if value.items else self.views.true(value)

    def _counted_rows(self) -> Dim | None:
        """If the loop makes one round for each row, those rows."""
        arguments = self._arguments(self.call.inputs, None)
        (test,) = self.classifier.visit(self.condition, arguments)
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
        return bounds[0] if len(set(bounds)) == 1 and sizes.parts_of(bounds[0]) else None

    def _arguments(self, facts: Sequence[Value], cursor: Dim | None) -> list[Value]:
        arguments = []
        for i, fact in enumerate(facts):
            if self.kept[i] and not fact.has_rows:
                arguments.append(fact)
            elif cursor and i in self.counters:
                arguments.append(self.views.of_entries(entries_array(cursor), fact.dtype))
            else:
                plain = (
                    fact if self.kept[i] else dataclasses.replace(fact, entries=None, pointer=None)
                )
                arguments.append(stand_in(self.call, plain, self.builder.row(None)))
        return arguments

    def _settled(self) -> list[Value]:
        """What holds of the carried tensors in every round."""
        cursor = self.rows and self.call.counting.symbol(
            None, lambda: self.builder.row(None, is_verbatim=False), cursor_of=self.rows
        )
        facts = list(self.call.inputs)
        for _ in range(_MOST_TRIALS):
            self.classifier.cursors, self.builder.roots = set(), []
            arguments = self._arguments(facts, cursor)
            results = self.classifier.visit(self.body, arguments)
            self.sums = {i for i in range(len(facts)) if self._terms(i, arguments, results)}
            widened = [
                self._widened(i, facts[i], arguments[i], results[i]) for i in range(len(facts))
            ]
            is_settled = all(_is_same(*pair) for pair in zip(facts, widened, strict=True))
            facts = widened
            if is_settled:
                self._verify(arguments, results)
                return facts
        raise Unproven

    def _terms(self, index: int, arguments: list[Value], results: list[Value]) -> list[Value]:
        """What each round adds to this tensor, if it is a sum over rows."""
        total, first = arguments[index], self.call.inputs[index]
        if self.kept[index] or index in self.counters or first.has_rows or not first.is_zeros:
            return []
        terms = _added(results[index], total) or []
        if self.rows:
            return terms if all(t.is_local or not t.has_rows for t in terms) else []
        return (
            terms
            if any(t.terms for t in terms) and all(t.terms or t.is_zeros for t in terms)
            else []
        )

    def _widened(self, index: int, fact: Value, argument: Value, result: Value) -> Value:
        if self.kept[index] or index in self.sums or (self.rows and index in self.counters):
            return fact
        if fact.dtype == tf.variant:
            if not result.items:
                return fact
            if not (fact.items or fact.is_new_list or not fact.source):
                raise Unproven
            items = result.items._replace(item=result.items.item or (fact.items or Items()).item)
            return dataclasses.replace(result, items=items)
        if result.axis != fact.axis or result.has_rows != fact.has_rows or result.pointer:
            raise Unproven
        if fact.axis is not None and not sizes.same_layout(fact.rows, result.rows):
            raise Unproven
        if fact.shape is None or result.shape is None or result.rank != fact.rank:
            if fact.has_rows:
                raise Unproven
            return dataclasses.replace(fact, shape=None)
        shape: Any = [
            known if before == after or i == fact.axis else None
            for i, (known, before, after) in enumerate(
                zip(fact.dims, argument.dims, result.dims, strict=True)
            )
        ]
        return dataclasses.replace(fact, shape=tuple(shape))

    def _verify(self, arguments: list[Value], results: list[Value]) -> None:
        views, ports = self.views, []
        for i, (argument, result) in enumerate(zip(arguments, results, strict=True)):
            if self.kept[i] or (self.rows and i in self.counters):
                continue
            if i in self.sums:
                terms = self._terms(i, arguments, results)
                ports += [port for term in terms for port in term.terms or [views.true(term)]]
            elif self.rows and not _is_own_row(result, argument):
                raise Unproven
            else:
                ports.append(self._carried(result))
        if not self.rows:
            (test,) = self.classifier.visit(self.condition, arguments)
            ports.append(views.whole(test) if test.has_rows else views.true(test))
        own = set(self.builder.nodes)
        effects = [root for root in self.builder.roots if not root.is_check]
        starts = [
            n
            for root in effects
            for n in (root.after if not root.outputs and not root.is_effect else [root])
        ]
        needed = ancestry([*(port.node for port in ports), *starts], own.__contains__)
        totals = {port.node for i in self.sums for port in [arguments[i].whole] if port}
        is_shared = not self.rows and any(_is_shared_draw(node) for node in needed & own)
        if needed & totals or is_shared or len(self.classifier.cursors) > 1:
            raise Unproven
        # The result of an earlier meet is handed to the `while` like any other input.
        if not all(n.is_verbatim or (n.kind is Kind.MEET and n not in own) for n in needed):
            raise Unproven

    def _result(self, index: int, fact: Value, node: Node) -> Value:
        call, port = self.call, Port(node, index)
        if self.kept[index]:
            return fact
        if self.rows and index in self.counters:
            return self.views.of_entries(entries_array(self.rows), fact.dtype)
        if index in self.sums:
            return call.total([port], fact.shape, output=index)
        if fact.dtype == tf.variant:
            value = Value(fact.dtype, (), inside=port, items=fact.items, source=call)
            return call.bound(value, node.inputs)
        shape = refined(fact.shape and outside(call, fact.shape), call.op.outputs[index], fact.axis)
        if fact.axis is None:
            return self.views.alike(port, fact.dtype, shape)
        return self.views.complete(Value(fact.dtype, shape, fact.axis, port, source=call))


def _holds_rows(value: Value) -> bool:
    if value.dtype != tf.variant:
        return value.has_rows
    items = value.items or Items()
    return items.along_rows or bool(items.item and _holds_rows(items.item)) or bool(value.content)


def _is_shared_draw(node: Node) -> bool:
    """Numbers without rows, or an effect, that each micro-batch would repeat on its own."""
    return node.kind is Kind.ONCE and (node.is_effect or not node.is_repeatable)


def _is_same(first: Value, second: Value) -> bool:
    if first.dtype == tf.variant:
        return _form(first) == _form(second)
    return first.shape == second.shape


def _added(value: Value, total: Value) -> list[Value] | None:
    """The terms, if the value is `total` and some terms."""
    if value is total:
        return []
    call = value.made_by("Add", "AddV2", "AddN")
    for i, operand in enumerate(call.inputs if call else ()):
        if (terms := _added(operand, total)) is not None:
            return [*terms, *call.inputs[:i], *call.inputs[i + 1 :]]
    return None


def _is_own_row(result: Value, argument: Value) -> bool:
    """In a loop over rows: whether a round leaves the other rows of this tensor as they were."""
    if result is argument or result.made_by("TensorListPushBack", "TensorListPopBack"):
        return result is argument or result.source.inputs[0] is argument
    if call := result.made_by("TensorListSetItem"):
        return bool(result.items and result.items.along_rows) and _is_own_row(
            call.inputs[0], argument
        )
    call = result.made_by("Add", "AddV2", "AddN")
    others = [value for value in call.inputs if not value.is_one_row] if call else []
    return len(others) == 1 and result.has_rows and _is_own_row(others[0], argument)


RULES = table({loop: "While StatelessWhile"})
