"""Rules for `cond`, `scan` and `while`, which can be cut if no rows meet within them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import jax
from jax import lax

from keras_accum._support.aliases import Data
from keras_accum.backend.jax.classify import spreading, sums
from keras_accum.backend.jax.classify.lowering import Lowered, run_nodes
from keras_accum.backend.jax.classify.table import rule, whole_on_error
from keras_accum.backend.jax.graph.forms import Along, Combined, Cut, Cutting, Form, MicroBatch
from keras_accum.backend.jax.graph.ops import Graph, Op, Value
from keras_accum.backend.jax.graph.parameters import scan_counts
from keras_accum.plan.nodes import Kind, Port


@dataclasses.dataclass
class _Tie:
    """Values that must have one form: some of the op's, by position, and some within its bodies.

    If it `is_stacked`, the op's own have one more axis in front, along which a scan goes.
    """

    outer: Sequence[int]
    ins: Sequence[Value]
    outs: Sequence[Value] = ()
    is_stacked: bool = False
    form: Form = None

    def outer_form(self) -> Form:
        form = self.form
        return form._replace(axis=form.axis + self.is_stacked) if isinstance(form, Along) else form


def open_up(op: Op) -> tuple[list[Graph], list[_Tie]]:
    """Returns the op's bodies, if it has any, with the rows that its own values bring into them."""
    with whole_on_error(op):
        if op.is_understood and op.name in _OPENERS:
            bodies, ties = _OPENERS[op.name](op)
            for tie in ties:
                for rows in filter(None, (op.values[i].rows for i in tie.outer)):
                    if rows.axis >= tie.is_stacked:
                        tie.form = tie.form or rows._replace(axis=rows.axis - tie.is_stacked)
            _share(ties)
            return bodies, ties
    return [], []


def _of_cond(op: Op) -> tuple[list[Graph], list[_Tie]]:
    bodies, count = [Graph(branch, op.sources) for branch in op.params["branches"]], len(op.ins)
    ties = [_Tie([i + 1], [body.ins[i] for body in bodies]) for i in range(count - 1)]
    ties += [_Tie([count + i], [], [body.outs[i] for body in bodies]) for i in range(len(op.outs))]
    return bodies, ties


def _of_scan(op: Op) -> tuple[list[Graph], list[_Tie]]:
    body, (first, carried) = Graph(op.params["jaxpr"], op.sources), scan_counts(op.params)
    ties = [_Tie([i], [value], is_stacked=i >= first) for i, value in enumerate(body.ins)]
    for i, value in enumerate(body.outs):
        if i < carried:
            ties[first + i] = _Tie([first + i, len(op.ins) + i], [body.ins[first + i]], [value])
        else:
            ties.append(_Tie([len(op.ins) + i], [], [value], is_stacked=True))
    return [body], ties


def _of_while(op: Op) -> tuple[list[Graph], list[_Tie]]:
    params = op.params
    if params["cond_jaxpr"].out_avals[0].shape:  # Under `vmap`, each entry has a test of its own.
        return [], []
    test, body = (Graph(params[name], op.sources) for name in ("cond_jaxpr", "body_jaxpr"))
    fixed = [*test.ins[: params["cond_nconsts"]], *body.ins[: params["body_nconsts"]]]
    ties = [_Tie([i], [value]) for i, value in enumerate(fixed)]
    for i in range(-len(op.outs), 0):
        ties.append(_Tie([len(op.ins) + i, i], [test.ins[i], body.ins[i]], [body.outs[i]]))
    return [test, body], ties


_OPENERS = {"cond": _of_cond, "scan": _of_scan, "while": _of_while}


def _share(ties: Sequence[_Tie]) -> bool:
    """Gives tied values the rows that one of them has. Returns whether any were new."""
    has_changed = False
    for tie in ties:
        values = [*tie.ins, *tie.outs]
        tie.form = tie.form or next((value.rows for value in values if value.rows), None)
        for value in values:
            if isinstance(tie.form, Along) and not value.rows:
                value.rows, has_changed = tie.form, True
    return has_changed


def rebuilt(
    op: Op, bodies: Sequence[Callable[..., Sequence[jax.Array]]], *args: jax.Array
) -> Sequence[jax.Array]:
    """Runs the op with these functions in place of its bodies."""
    params = op.params
    if op.name == "cond":
        return lax.switch(args[0], bodies, *args[1:])
    if op.name == "while":
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return lax.while_loop(
            lambda carry: bodies[0](*args[:first], *carry)[0],
            lambda carry: bodies[1](*args[first:second], *carry),
            list(args[second:]),
        )
    first, carried = scan_counts(params)

    def step(carry: Sequence[jax.Array], slices: Sequence[jax.Array]) -> tuple[Data, Data]:
        results = bodies[0](*args[:first], *carry, *slices)
        return results[:carried], results[carried:]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    start, stacked = list(args[first : first + carried]), args[first + carried :]
    return [result for group in lax.scan(step, start, stacked, **options) for result in group]


def cuts_within(cutting: Cutting, op: Op) -> Iterator[Cut]:
    """Yields the cut that runs the op on each micro-batch, if its bodies need no meet for that."""
    bodies, ties = open_up(op) if op.may_be_cut else ([], [])
    while bodies:
        for body in bodies:
            spreading.spread(body, cutting, functools.partial(cuts_within, cutting))
        if not _share(ties):
            break
    if not any(tie.form for tie in ties):
        return
    _find_sums(bodies, ties)
    lowered = _lowered(op, bodies, ties, cutting)
    if any(node.kind is Kind.MEET for each in lowered for node in each.nodes):
        return
    forms: list[Form] = [None] * len(op.values)
    for tie in ties:
        for position in tie.outer:
            forms[position] = tie.outer_form()

    def run_body(body: Lowered, part: MicroBatch, *args: jax.Array) -> list[jax.Array]:
        known: dict[Port, jax.Array] = {}
        run_nodes(body.nodes, known, args, part)
        return [known[port] for port in body.results]

    def run(part: MicroBatch, *args: jax.Array) -> Sequence[jax.Array]:
        return rebuilt(op, [functools.partial(run_body, body, part) for body in lowered], *args)

    op.bodies = bodies
    yield Cut(tuple(forms), run)


def _find_sums(bodies: Sequence[Graph], ties: Sequence[_Tie]) -> None:
    """Marks the ties that are sums over rows, such as a weight's gradient that a loop carries."""
    while True:
        given = {value for tie in ties if tie.form is Combined.SUM for value in tie.ins}
        summed = set[Value]().union(*(sums.pass_all(body, given) for body in bodies))
        new = [t for t in ties if t.form is not Combined.SUM and summed.intersection(t.outs)]
        if not new:
            return
        for tie in new:
            tie.form = Combined.SUM


def _lowered(
    op: Op, bodies: Sequence[Graph], ties: Sequence[_Tie], cutting: Cutting
) -> list[Lowered]:
    given = {value: tie.form for tie in ties for value in tie.ins}
    lowered = []
    for i, body in enumerate(bodies):
        spreading.join_barriers(body)
        is_test = op.name == "while" and i == 0
        wanted = [None] if is_test else [tie.form for tie in ties if tie.outs]
        lowered.append(Lowered(body, cutting, [given[value] for value in body.ins], wanted))
    return lowered


@rule("scan")
def over_rows(op: Op, position: int, form: Along) -> Iterator[Cut]:
    """Cuts a scan along the rows themselves, as in `lax.map`, if it only adds to its carry."""
    (first, carried), count = scan_counts(op.params), len(op.ins)
    is_stacked = first + carried <= position < count or position >= count + carried
    if not is_stacked or form.axis:
        return
    body = Graph(op.params["jaxpr"])
    pairs = list(zip(body.ins[first:], body.outs[:carried], strict=False))
    if all(old is new or _is_only_added_to(body, old, new) for old, new in pairs):
        totals = [None if old is new else Combined.SUM for old, new in pairs]
        forms = [*[None] * first, *totals, *[form] * (count - first - carried), *totals]

        def run(part: MicroBatch, *args: jax.Array) -> Sequence[jax.Array]:
            return op.bind(*args, length=part.length(op.params["length"]))

        yield Cut((*forms, *[form] * (len(op.outs) - carried)), run)


def _is_only_added_to(body: Graph, value: Value, result: Value) -> bool:
    while len(readers := body.readers[value]) == 1:
        if readers[0] is None or readers[0].name not in ("add", "add_any"):
            return readers[0] is None and value is result
        value = readers[0].outs[0]
    return False
