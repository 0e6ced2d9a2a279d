"""Makes a plan's nodes of ops that have their cuts, and joins or slices where two forms differ."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import jax

from keras_accum._support.aliases import Function
from keras_accum.backend.jax.classify import extremes
from keras_accum.backend.jax.classify.table import cuts_of
from keras_accum.backend.jax.graph.forms import Along, Combined, Cut, Cutting, Form, MicroBatch
from keras_accum.backend.jax.graph.ops import Graph, Op, Value
from keras_accum.plan import schedule
from keras_accum.plan.actions import Action, Given, Total
from keras_accum.plan.nodes import Kind, Node, Port

# From so many bytes on, what is derived from weights is made within a loop and not kept beside it.
_LARGE_WEIGHT = 2**16
_MOVING = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose", "iota", "name"})
# What the ops within a `cond` or a loop are taken to cost, for each entry of its results.
_BODY_TERMS = 100


@dataclasses.dataclass(eq=False)
class Meet(Total):
    """Makes a value whole from its parts, which have this form."""

    value: Value
    form: Along | Combined


@dataclasses.dataclass(frozen=True)
class Take:
    """Takes a micro-batch's part of a whole value."""

    form: Form

    def __call__(self, part: MicroBatch, whole: jax.Array) -> list[jax.Array]:
        return [part.take(whole, self.form)]


class Lowered:
    """A graph's nodes. A node's action is called with a `MicroBatch`, or None, and then its inputs.

    Args:
        graph: Its ops have their cuts.
        cutting: How the batch is cut.
        given: The form in which each input comes. In a step they all come whole.
        wanted: The form for each result.
        runs: What to call in place of some of the ops that run once.

    Attributes:
        traced: All nodes in order, and `nodes` those that the results and effects need.
        meaning: The value that each port holds, and its form.
    """

    def __init__(
        self,
        graph: Graph,
        cutting: Cutting,
        given: Sequence[Form],
        wanted: Sequence[Form],
        runs: Mapping[Op, Function] | None = None,
    ) -> None:
        self._cutting, self._runs = cutting, runs or {}
        self.traced: list[Node] = []
        self.meaning: dict[Port, tuple[Value, Form]] = {}
        self._ports: dict[tuple[Value, Form], Port] = {}
        self._local: dict[Value, Port] = {}
        self._given = dict(zip(graph.ins, given, strict=True))
        # What owes nothing to the rows, such as a range, can be had whole without a loop.
        self._of_rows = {value for value in graph.ins if value.rows or self._given[value]}
        for key, (value, form) in enumerate(self._given.items()):
            self._add(Kind.ROW if form else Kind.ONCE, Given("input", key), [], [value], [form])

        self._effects: list[Node] = []
        for op in graph.ops:
            self._lower(op)
        self.results = [self._port(*pair) for pair in zip(graph.outs, wanted, strict=True)]
        self.nodes = schedule.needed(self.traced, [*self._effects, *(p.node for p in self.results)])

    def _lower(self, op: Op) -> None:
        if _begins_rows(op) or self._of_rows.intersection(op.ins):
            self._of_rows.update(op.outs)
        if not op.cut or op.outs[0] not in self._of_rows:
            node = self._once(op)
            if op.has_effects:
                node.after, node.is_effect = self._effects[-1:], True
                self._effects.append(node)
        if op.cut:
            self._on_each(op, op.cut)

    def _add(
        self,
        kind: Kind,
        action: Action,
        inputs: list[Port],
        values: Sequence[Value],
        forms: Sequence[Form],
        op: Op | None = None,
    ) -> Node:
        rows, pairs = self._cutting.rows, list(zip(values, forms, strict=True))
        sizes = tuple(v.bytes / rows if isinstance(f, Along) else math.inf for v, f in pairs)
        node = Node(kind, action, inputs, len(values), origin=op, sizes=sizes)
        node.work = _work(op) / rows if op and kind is Kind.ROW else 0.0
        self.traced.append(node)
        for i, pair in enumerate(pairs):
            self.meaning[Port(node, i)] = pair
            if pair[1] or kind is not Kind.ROW:
                self._ports.setdefault(pair, Port(node, i))
        return node

    def _once(self, op: Op) -> Node:
        run, inputs = self._runs.get(op, op.bind), [self._port(value, None) for value in op.ins]
        forms = [None] * len(op.outs)
        return self._add(Kind.ONCE, lambda _, *args: run(*args), inputs, op.outs, forms, op)

    def _on_each(self, op: Op, cut: Cut) -> Node:
        pairs = zip(op.ins, cut.forms, strict=False)
        inputs = [self._port(v, form) if form else self._within_loop(v) for v, form in pairs]
        if cut is op.cut and (compared := extremes.compared_with(op)):
            inputs[compared[0]] = self._with_noted_extremes(compared[1], inputs[compared[0]])
        run = cut.run or (lambda _, *args: op.bind(*args))
        node = self._add(Kind.ROW, run, inputs, op.outs, cut.forms[len(op.ins) :], op)
        # A result without rows, as a loop's counter is, needs no meet where a body can give it.
        for i, value in enumerate(op.outs):
            if cut.forms[len(op.ins) + i] is None:
                self._local[value] = Port(node, i)
        return node

    def _with_noted_extremes(self, reduction: Op, port: Port) -> Port:
        table, (value, form) = extremes.Table(reduction, self._cutting), self.meaning[port]
        part, overall = self._ports[reduction.outs[0], table.way], reduction.outs[0]
        noted = self._add(Kind.ROW, table.note, [part], [table.value], [table.way])
        self._add(Kind.MEET, Meet(table.value, table.way), [Port(noted)], [table.value], [None])
        inputs = [port, self._ports[table.value, None], self._port(overall, None)]
        copy = dataclasses.replace(value)
        return Port(self._add(Kind.ROW, table.restore, inputs, [copy], [form], reduction))

    def _within_loop(self, value: Value) -> Port:
        """Returns a whole value for a row op. A merged or cast kernel is made anew each time."""
        op = value.op
        if op and value not in self._local and value not in self._of_rows:
            is_light = len(op.outs) == 1 and op.may_be_cut and not op.bodies
            if is_light and value.bytes >= _LARGE_WEIGHT:
                self._on_each(op, Cut((None,) * len(op.values)))
        return self._local.get(value) or self._port(value, None)

    def _port(self, value: Value, form: Form) -> Port:
        if (value, form) in self._ports:
            return self._ports[value, form]
        made_as = self._given.get(value) or value.form
        if isinstance(form, Along) and value.op and (cut := self._other_cut(value, form)):
            self._on_each(value.op, cut)
        elif form:
            self._add(Kind.ROW, Take(form), [self._within_loop(value)], [value], [form])
        elif made_as:
            meet = Meet(value, made_as)
            self._add(Kind.MEET, meet, [self._ports[value, made_as]], [value], [None], value.op)
        elif value.op:
            # The parts all have the same value, which a loop hands on like any other.
            meet = Meet(value, Combined.MAX)
            self._add(Kind.MEET, meet, [self._local[value]], [value], [None], value.op)
        else:
            constant = functools.partial(lambda array, _: [array], value.constant)
            self._add(Kind.ONCE, constant, [], [value], [None])
        return self._ports[value, form]

    def _other_cut(self, value: Value, form: Along) -> Cut | None:
        """Returns a cut that gives the value in a second form, if that beats making it whole."""
        op = value.op
        assert op
        if value.is_pair or value not in self._of_rows or op.name in ("broadcast_in_dim", "pad"):
            position = op.values.index(value, len(op.ins))
            return next(iter(cuts_of(op, position, form, self._cutting)), None)
        return None


def _begins_rows(op: Op) -> bool:
    """Whether its results take a loop or all rows' memory, even if its inputs do not."""
    is_new = not op.cut or op.name == "random_bits"
    return any((is_new and value.rows) or isinstance(value.form, Combined) for value in op.outs)


def _work(op: Op) -> float:
    """Guesses at the bytes that an op writes, times the terms of each entry."""
    terms: float = _BODY_TERMS if op.name in ("scan", "while", "cond") else op.name not in _MOVING
    if op.name == "dot_general":
        terms = math.prod(op.ins[0].shape[axis] for axis in op.params["dimension_numbers"][0][0])
    elif op.name == "conv_general_dilated":
        terms = op.ins[1].size / op.ins[1].shape[op.params["dimension_numbers"][1][0]]
    return terms * sum(value.bytes for value in op.outs)


def run_nodes(
    nodes: Sequence[Node],
    known: dict[Port, jax.Array],
    args: Sequence[jax.Array],
    part: MicroBatch | None,
) -> None:
    """Runs nodes that are no meets, and adds their results to what is `known`."""
    for node in nodes:
        if isinstance(node.action, Given):
            known[Port(node)] = args[node.action.key]
        else:
            assert callable(node.action)
            results = node.action(part, *(known[port] for port in node.inputs))
            known.update((Port(node, i), result) for i, result in enumerate(results))
