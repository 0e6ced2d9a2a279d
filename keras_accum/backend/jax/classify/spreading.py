"""Follows the rows through a graph, and picks a cut for each op that they reach.

Every cut comes from a rule, so a poor pick costs memory or time and never changes the result.
"""

from collections.abc import Callable, Iterable, Sequence

from keras_accum.backend.jax.classify.table import cuts_of
from keras_accum.backend.jax.graph.forms import Along, Cut, Cutting
from keras_accum.backend.jax.graph.ops import BARRIER, Graph, Op, Value

# Gives the cuts of an op that holds graphs of its own.
Nested = Callable[[Op], Iterable[Cut]]


def spread(graph: Graph, cutting: Cutting, nested: Nested) -> None:
    """Goes down and up until nothing changes. Going up finds rows in ranges and in noise."""
    tried: dict[Op, list[Along | None]] = {}
    has_changed = True
    while has_changed:
        has_changed = False
        for op, side in (
            *((op, op.ins) for op in graph.ops),
            *((op, op.outs) for op in reversed(graph.ops)),
        ):
            if op.cut or not any(value.rows for value in side):
                continue
            if tried.get(op) != (known := [value.rows for value in op.values]):
                tried[op] = known
                has_changed |= _choose(op, cutting, nested)


def spread_anew(graph: Graph, cutting: Cutting, nested: Nested) -> None:
    """Also starts from rows that the data does not lead to: noise, and what has run whole."""
    spread(graph, cutting, nested)
    for op in graph.ops:
        starts = [] if op.cut else _likely_rows(op, cutting)
        for value, axis in starts:
            value.rows = Along(axis, (value.shape[axis],))
        if starts:
            spread(graph, cutting, nested)


def _likely_rows(op: Op, cutting: Cutting) -> list[tuple[Value, int]]:
    """Guesses at the axes on which the results of an op without a cut have rows."""
    axes = [value.rows.axis for value in op.ins if value.rows]
    if op.name == "random_bits":
        axes = axes or [0]
    unknown = [value for value in op.outs if not value.rows]
    return [(value, axis) for value in unknown for axis in axes if _has_rows(value, axis, cutting)]


def _has_rows(value: Value, axis: int, cutting: Cutting) -> bool:
    return axis < len(value.shape) and value.size > 0 and value.shape[axis] % cutting.rows == 0


def _choose(op: Op, cutting: Cutting, nested: Nested) -> bool:
    """Takes the cut that agrees with the most entries whose rows are known, pairs above all."""
    values = op.values
    known = {i: value.rows for i, value in enumerate(values) if value.rows}
    cuts = [cut for i, rows in known.items() for cut in cuts_of(op, i, rows, cutting)]

    def agreeing(cut: Cut) -> list[Value]:
        return [values[i] for i, rows in known.items() if cut.forms[i] == rows]

    op.cut = max(cuts or nested(op), key=lambda cut: _weight(agreeing(cut)), default=None)
    if op.cut is None:
        return False
    for value, form in zip(values, op.cut.forms, strict=True):
        if isinstance(form, Along):
            value.rows = value.rows or form
    _mark_pairs(op, cutting, takes_all=len(agreeing(op.cut)) < len(known))
    return True


def _weight(values: Sequence[Value]) -> tuple[int, int]:
    return sum(value.is_pair for value in values), sum(value.size for value in values)


def _mark_pairs(op: Op, cutting: Cutting, takes_all: bool) -> None:
    """Marks the results that seem to be pairs, if the op has one or `takes_all` rows of a value."""
    if takes_all or any(value.is_pair for value in op.values):
        for value in op.outs:
            long = [axis for axis in range(len(value.shape)) if _has_rows(value, axis, cutting)]
            is_as_large = all(value.size >= each.size for each in op.ins if each.is_pair)
            value.is_pair = bool(value.rows) and len(long) > 1 and is_as_large


def join_barriers(graph: Graph) -> None:
    """Makes a `remat`'s inputs with rows wait for one another, or XLA would recompute too early."""
    first: dict[tuple[int, ...], Op] = {}
    for op in list(graph.ops):
        if op.name == BARRIER and op.cut:
            joint = first.setdefault(tuple(map(id, op.sources)), op)
            if joint is not op and joint.cut:
                forms = (*joint.cut.forms[: len(joint.ins)], op.cut.forms[0])
                joint.ins, joint.outs = joint.ins + op.ins, joint.outs + op.outs
                joint.cut, op.outs[0].op = Cut(forms * 2), joint
                graph.ops.remove(op)
