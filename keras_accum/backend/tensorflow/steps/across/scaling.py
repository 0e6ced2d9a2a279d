"""How each tensor of a step would change if its batch were cut up and its results combined.

Across steps, a window is a weighted mean of its micro-batches' gradients. That is the large
batch's gradient if all its sums over rows are divided by one and the same count, which is then the
weight. So each tensor is described as a sum of terms, or by the op that made that impossible.
"""

import collections
import enum
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_accum.backend.tensorflow.classify.call import SumOverRows
from keras_accum.backend.tensorflow.classify.classifier import Classified
from keras_accum.backend.tensorflow.classify.values import Pair, TracedOp, Value
from keras_accum.backend.tensorflow.graph import markers, op_table, places
from keras_accum.plan import sizes
from keras_accum.plan.report import Reason

# Counts, each with its power. A count is a size that grows, or the `Value` of a sum over rows.
Factor = frozenset[tuple[Hashable, int]]
ONE: Factor = frozenset()
# A constant that equals the number of rows at hand.
FIXED_ROWS = "fixed rows"


class Summand(NamedTuple):
    """A factor times a constant, a row's own value, or the `total` of those."""

    total: Value | None
    factor: Factor = ONE


class Flaw(enum.Enum):
    """Why a tensor of the large batch cannot be put together from those of its micro-batches."""

    MIXES_ROWS = enum.auto()
    NONLINEAR = enum.auto()
    PADDED = enum.auto()
    UPDATED = enum.auto()


class Fault(NamedTuple):
    """The first op that has a flaw, on the way to a tensor."""

    kind: Flaw
    op: tf.Operation


Form = frozenset[Summand] | Fault
PLAIN: Form = frozenset([Summand(None)])
_HINGE = "convert_binary_labels_to_hinge"


def times(first: Factor, second: Iterable[tuple[Hashable, int]], sign: int = 1) -> Factor:
    powers = collections.Counter(dict(first))
    powers.update({count: sign * power for count, power in second})
    return frozenset((count, power) for count, power in powers.items() if power)


class Scaling:
    """Follows sums over rows through a classified step.

    `row_counts` are the numbers that, as constants, may stand for the rows of a batch.
    """

    def __init__(self, classified: Classified, row_counts: Collection[int] = ()) -> None:
        self._row_counts, self._target = row_counts, classified.target
        self._rows = frozenset([Summand(None, frozenset([(classified.batch, 1)]))])
        self._whole = {note.op for note in classified.notes if note.kind == Reason.WHOLE}
        self._forms: dict[Value, Form] = {}
        # For each value, the comparisons of a total with zero that it depends on.
        self._guards: dict[Value, frozenset[tuple[tf.Operation, Value]]] = {}
        for call in classified.calls:
            self._visit(call)

    def of(self, value: Value) -> Form:
        if value.entries is not None and value.entries.size == 1 and value.counts_rows:
            return frozenset([Summand(None, _size_factor(value.entries.item()))])
        count = number(value) if self._target.has_fixed_rows else None
        if count and not count % self._target.rows:
            return self._rows
        return self._forms.get(value, PLAIN)

    def of_result(self, value: Value, selectors: Sequence[Value] = ()) -> Form:
        """Like `of`, for what the step applies or logs within the branches of these selectors.

        A test such as `count > 0` is harmless only where the result is divided by that count,
        because a micro-batch that fails it then has no weight.
        """
        form = self.of(value)
        if isinstance(form, Fault):
            return form
        for fault in map(self.of, selectors):
            if isinstance(fault, Fault) and fault.op.type not in op_table.FINITE_TESTS:
                return fault
        divisors = {count for term in form for count, power in term.factor if power < 0}
        guards = [guard for own in (value, *selectors) for guard in self._guards.get(own, ())]
        unmatched = [op for op, count in guards if not self._is_among(count, divisors)]
        return Fault(Flaw.NONLINEAR, min(unmatched, key=lambda op: op.name)) if unmatched else form

    def _is_among(self, count: Value, divisors: set[Hashable]) -> bool:
        form = self.of(count)
        if isinstance(form, Fault) or len(form) > 1:
            return False
        ((total, factor),) = form
        if total is None:  # Sizes that are never zero need no guard.
            return all(own in divisors or getattr(own, "least", 0) for own, _ in factor)
        is_selection = any(getattr(own, "selected_from", None) for own in divisors)
        return total in divisors or (is_selection and _counts_a_mask(total))

    def _visit(self, call: TracedOp) -> None:
        marker = markers.marker_of(call.op)
        if marker and marker.kind == "update":
            handles = [value for value in call.inputs if value.dtype == tf.resource]
            self._forms.update(dict.fromkeys(handles, Fault(Flaw.UPDATED, call.op)))
        elif call.type == "AssignVariableOp":
            self._forms[call.inputs[0]] = self.of(call.inputs[1])
        for i, result in enumerate(call.results):
            if result not in self._forms and result.entries is None and result.dtype != tf.resource:
                sources = [call.inputs[0], *call.options[i]] if call.options else call.inputs
                guards = (self._guards.get(v, ()) for v in sources if not _is_shape(call, v))
                self._guards[result] = frozenset().union(*guards)
                if call.options:
                    self._forms[result] = self._merged(call, call.options[i])
                else:
                    self._forms[result] = self._form(call, result)

    def _merged(self, call: TracedOp, options: Sequence[Value]) -> Form:
        forms = [self.of(option) for option in options if not option.is_zeros]
        selector = self.of(call.inputs[0])
        if selector != PLAIN:
            return selector if isinstance(selector, Fault) else Fault(Flaw.NONLINEAR, call.op)
        faults = [form for form in forms if isinstance(form, Fault)]
        return faults[0] if faults else frozenset().union(*forms) or PLAIN  # type: ignore[arg-type]

    def _form(self, call: TracedOp, result: Value) -> Form:
        is_trivial = call.type == "Equal" and call.inputs[0] is call.inputs[1]
        # Keras's hinge losses look whether the labels are all 0 and 1, as they are in every batch.
        is_trivial |= call.type == "All" and places.is_within(call.op, _HINGE)
        if is_trivial or call.type in ("ZerosLike", "OnesLike"):
            return PLAIN
        inputs = [value for value in call.inputs if not _is_shape(call, value)]
        forms = [self.of(value) for value in inputs]
        if faults := [form for form in forms if isinstance(form, Fault)]:
            return faults[0]
        # A rule hands a pointer on as it is where the op would only change negative numbers.
        if same := [value for value in inputs if result.pointer and value.inside is result.inside]:
            return self.of(same[0])
        if call.type == "ReadVariableOp":
            return forms[0]
        if call.type == "Mean" and _longest(call.inputs[0]) - _longest(result):
            return Fault(Flaw.PADDED, call.op)
        if Pair.of(result) or (call.op in self._whole and any(v.grows for v in call.inputs)):
            return Fault(Flaw.MIXES_ROWS, call.op)
        is_meet = any(value.has_rows for value in inputs) and not result.has_rows
        is_mean = is_meet and call.type == "Mean"
        if is_meet and not (SumOverRows.of(result) or is_mean):
            # What a `while` carries without rows is no meet.
            return PLAIN if result.inside else Fault(Flaw.NONLINEAR, call.op)
        form = self._combined(call, result, inputs, forms)  # type: ignore[arg-type]
        if isinstance(form, Fault) or not is_meet:
            return form
        share = _size_factor(call.inputs[0].rows) if is_mean else ONE
        return frozenset(Summand(result, times(term.factor, share, -1)) for term in form)

    def _combined(
        self, call: TracedOp, result: Value, inputs: list[Value], forms: list[frozenset[Summand]]
    ) -> Form:
        kind = call.type
        if (
            kind in op_table.QUOTIENTS
            and result.shape == ()
            and number(call.inputs[1]) in self._row_counts
        ):
            forms[1] = frozenset([Summand(None, frozenset([(FIXED_ROWS, 1)]))])
        pairs = list(zip(inputs, forms, strict=True))
        varying = [(value, form) for value, form in pairs if not _is_plain(form)]
        if not varying:
            return PLAIN
        if _only_guards(call, varying[0][0]):
            if kind not in op_table.ZERO_TESTS:
                return varying[0][1]
            self._guards[result] |= {(call.op, varying[0][0])}
            return PLAIN
        is_rows = result.has_rows or any(value.has_rows for value in inputs)
        fault = Fault(Flaw.NONLINEAR, call.op)
        data = [(v, form) for v, form in pairs if v.dtype == result.dtype or kind == "Cast"]
        if kind in op_table.PRODUCTS | op_table.QUOTIENTS and len(forms) == 2:
            return (
                _product(forms[0], forms[1], -1 if kind in op_table.QUOTIENTS else 1, is_rows)
                or fault
            )
        if kind in op_table.LINEAR and all(pair in data for pair in varying):
            terms = frozenset().union(*(form for value, form in data if not value.is_zeros))
            if is_rows and any(term.total for term in terms):
                # Spreading a total over the rows, as a gradient does, makes it their factor.
                return (len(data) == 1 and _product(PLAIN, terms, 1, True)) or Fault(
                    Flaw.MIXES_ROWS, call.op
                )
            return terms
        is_linear = (
            kind in op_table.PASSING_ON
            or markers.marker_of(call.op)
            or places.is_tensorflows_gradient(call.op)
        )
        is_own = all(term.total is None for _, form in varying for term in form)
        # Rounding a gradient to float8 is as linear as it can be.
        if is_own and (is_linear or places.is_made_by(call.op, keras.quantizers.Quantizer)):
            return frozenset().union(*(form for _, form in varying))
        return fault


def _longest(value: Value) -> set[sizes.Symbol]:
    return {symbol for symbol in sizes.symbols_of(value.shape or ()) if symbol.is_longest}


def _is_plain(form: frozenset[Summand]) -> bool:
    return all(term.total is None and not {c for c, _ in term.factor} for term in form)


def _size_factor(size: sizes.Dim) -> Factor:
    """Returns the factor for a size. What does not grow is the same in every micro-batch."""
    terms = sizes.terms_of(size)
    growing = {tuple(symbol for symbol in monomial if symbol.grows) for monomial in terms}
    if len(growing) > 1:
        return frozenset([(size, 1)])
    return frozenset(collections.Counter(growing.pop()).items())


def _is_shape(call: TracedOp, value: Value) -> bool:
    is_number = value.dtype.is_floating or call.type in op_table.PRODUCTS | op_table.QUOTIENTS | {
        "Cast",
        "AddV2",
    }
    return value.entries is not None and not is_number


def number(value: Value) -> float | None:
    """Returns the value as a Python number, if it is a constant scalar."""
    root = value.before("Cast")
    if root.constant is not None:
        return float(root.constant) if root.shape == () else None
    is_scalar = root.made_by("Const") and root.shape == () and root.dtype.is_floating
    return float(tf.get_static_value(root.op.outputs[0])) if is_scalar else None


def _only_guards(call: TracedOp, count: Value) -> bool:
    """Whether the op only keeps a division from zero, as `count + 1e-7` and `count > 0` do."""
    numbers = [number(value) for value in call.inputs if value is not count]
    if len(numbers) != 1 or numbers[0] is None or count.has_rows:
        return False
    is_count = _is_count(count)
    limit = (
        1e-3 if call.type in ("Add", "AddV2") else 1 if call.type == "Maximum" and is_count else 0
    )
    return (call.type in op_table.ZERO_TESTS or limit > 0) and 0 <= numbers[0] <= limit


def _is_count(value: Value) -> bool:
    return bool(value.counts_rows or value.before("Cast").made_by("Sum"))


def _counts_a_mask(total: Value) -> bool:
    return total.source is not None and total.source.inputs[0].before("Cast").dtype == tf.bool


def _product(first: Any, second: Any, sign: int, is_rows: bool) -> Form | None:
    """Multiplies or divides two forms. A total that scales rows, or divides, becomes a factor."""
    terms = set()
    for ours in first:
        for theirs in second:
            if sign < 0 and len(second) > 1:
                return None
            factor = times(ours.factor, theirs.factor, sign)
            totals = [(t.total, power) for t, power in ((ours, 1), (theirs, sign)) if t.total]
            total = None
            if totals and totals[0][1] > 0 and not is_rows:
                total = totals.pop(0)[0]
            for count, power in totals:
                factor = times(factor, [(count, power)])
            terms.add(Summand(total, factor))
    return frozenset(terms)
