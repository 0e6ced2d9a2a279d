"""Makes a checked program of a graph whose inputs have their rows."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from keras_accum.backend.jax.classify import control, extremes, spreading, sums
from keras_accum.backend.jax.classify.lowering import Lowered, Meet
from keras_accum.backend.jax.emit import Program
from keras_accum.backend.jax.graph.forms import Combined, Cutting
from keras_accum.backend.jax.graph.ops import Graph, Op
from keras_accum.plan import check, keeping, schedule
from keras_accum.plan.nodes import Kind, Port


class Scheduled(NamedTuple):
    """A graph's program, and those of the bodies of each `cond` or loop that runs once."""

    graph: Graph
    program: Program
    nested: dict[Op, list["Scheduled"]]

    def all(self) -> Iterator["Scheduled"]:
        yield self
        for bodies in self.nested.values():
            for body in bodies:
                yield from body.all()


def make_program(graph: Graph, cutting: Cutting, keep_every: int | str = "auto") -> Scheduled:
    spreading.spread_anew(graph, cutting, functools.partial(control.cuts_within, cutting))
    spreading.join_barriers(graph)
    sums.pass_to_smaller(graph)

    # Where rows meet within a body, as in a loop of updates, that body gets loops of its own.
    nested, runs = {}, {}
    for op in graph.ops:
        if not op.cut and any(value.rows for value in op.values):
            op.bodies = control.open_up(op)[0]
        if not op.cut and op.bodies:
            nested[op] = [make_program(body, cutting, keep_every) for body in op.bodies]
            runs[op] = functools.partial(control.rebuilt, op, [body.program for body in nested[op]])

    lowered = Lowered(graph, cutting, [None] * len(graph.ins), [None] * len(graph.outs), runs)
    nodes, pinned = lowered.nodes, _compared(graph, lowered)
    loops = keeping.loops_for(nodes, schedule.meets_by_loop(nodes), pinned, keep_every)
    rest = schedule.place_between(nodes, loops)
    check.check(lowered.traced, loops, rest, lowered.results, pinned)
    return Scheduled(graph, Program(lowered, cutting, loops, rest), nested)


def _compared(graph: Graph, lowered: Lowered) -> set[Port]:
    """Returns what is compared with its own maximum or minimum, and must not be rounded anew."""
    pinned = set()
    for node in lowered.nodes:
        if isinstance(node.action, Meet) and node.action.form in (Combined.MAX, Combined.MIN):
            for port in node.inputs[0].node.inputs:
                value, form = lowered.meaning[port]
                readers = {
                    op.name for op in graph.readers[value] if op and not extremes.compared_with(op)
                }
                if form and port.node.kind is Kind.ROW and readers & _COMPARISONS:
                    pinned.add(port)
    return pinned


_COMPARISONS = frozenset({"eq", "ne", "ge", "gt", "le", "lt"})
