"""Checks a finished plan, by going through it as a run would.

It shares no logic with the passes that make a plan, so that a bug in them stops here.
"""

import collections
import itertools
from collections.abc import Collection, Hashable, Sequence

from keras_accum.plan.actions import Merge
from keras_accum.plan.nodes import Kind, Loop, Node, Port


class BrokenPlan(Exception):
    """Its argument says which invariant does not hold."""


def check(
    traced: Sequence[Node],
    loops: Sequence[Loop],
    rest: Sequence[Node],
    results: Sequence[Port],
    pinned: Collection[Port] = (),
) -> None:
    """Raises `BrokenPlan` unless the plan does what the step does.

    Args:
        traced: All nodes that were made for the step, in its own order.
        loops: The plan's loops.
        rest: What runs after the last of them.
        results: What the step returns.
        pinned: Tensors that must have the same bits in every loop.
    """
    run = _Run(pinned)
    for loop in loops:
        run.between(loop.before)
        run.loop(loop)
    run.between(rest)
    for port in results:
        run.read_between(port, None)
    _check_repeats(traced, run.times)
    _check_order(traced, run.times)


def _demand(holds: bool, node: Node | None, invariant: str) -> None:
    if not holds:
        name = getattr(node and node.origin, "name", None)
        raise BrokenPlan(f"{invariant}, at `{name}`" if name else invariant)


class _Run:
    """Goes through a plan as a run would, and objects to what could not work.

    Attributes:
        times: When each node has run. All nodes of one loop have the same time.
    """

    def __init__(self, pinned: Collection[Port]) -> None:
        self.times: dict[Node, list[int]] = collections.defaultdict(list)
        self._clock = itertools.count()
        self._pinned = pinned
        self._kept: set[Port] = set()
        # The nodes that have run once, and the meets whose loops have ended.
        self._ready: set[Node] = set()

    def read_between(self, port: Port, reader: Node | None) -> None:
        _demand(
            port.node.kind is not Kind.ROW, reader, "a micro-batch's tensor leaves without a meet"
        )
        _demand(port.node in self._ready, reader, "a tensor is read before it is ready")

    def between(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            _demand(node.kind is Kind.ONCE, node, "a node for micro-batches runs outside a loop")
            for port in node.ports():
                self.read_between(port, node)
            self._run(node, next(self._clock))
            self._ready.add(node)

    def loop(self, loop: Loop) -> None:
        now, in_loop, reads = next(self._clock), set[Node](), set(loop.reads)
        _demand(reads <= self._kept, None, "a loop reads a tensor that is not kept")
        for node in loop.nodes:
            _demand(node.kind is not Kind.ONCE, node, "a node that runs once lies within a loop")
            for port in node.ports():
                if port.node.kind is not Kind.ROW:
                    self.read_between(port, node)
                elif port not in reads:
                    _demand(port.node in in_loop, node, "a tensor is read before it is ready")
                    is_first = self.times[port.node] == [now]
                    _demand(
                        is_first or port not in self._pinned,
                        node,
                        "a tensor that must keep its bits is computed again",
                    )
            self._run(node, now)
            in_loop.add(node)
        for port in loop.keeps:
            _demand(
                port.node in in_loop, port.node, "a loop keeps a tensor that it does not compute"
            )
        self._kept = self._kept - set(loop.frees) | set(loop.keeps)
        self._ready.update(loop.meets)
        totals = {meet.total for meet in loop.meets}
        buffers = [total.buffer for total in totals if total.buffer is not None]
        _demand(len(set(buffers)) == len(buffers), None, "a buffer holds two totals at once")

    def _run(self, node: Node, now: int) -> None:
        for earlier in node.after:
            has_run = self.times[earlier] if earlier.kind is Kind.ROW else earlier in self._ready
            _demand(bool(has_run), node, "a node runs before one that it must follow")
        # A merge takes its inputs from within the branches of its own `cond`.
        taken = {(branch.choice, branch.number) for branch in node.guard}
        for port in () if isinstance(node.action, Merge) else node.inputs:
            needed = {(branch.choice, branch.number) for branch in port.node.guard}
            _demand(needed <= taken, node, "a tensor is read outside the branch that makes it")
        self.times[node].append(now)


def _check_repeats(traced: Sequence[Node], times: dict[Node, list[int]]) -> None:
    for node in traced:
        _demand(
            bool(times[node]) or not (node.is_effect or node.is_check), node, "an effect is lost"
        )
    for node, runs in times.items():
        may_repeat = node.kind is Kind.ROW and node.is_repeatable and not node.is_effect
        _demand(len(runs) <= 1 or may_repeat, node, "what must happen once happens again")


def _check_order(traced: Sequence[Node], times: dict[Node, list[int]]) -> None:
    """Checks that each read of a resource sees the same writes as in the traced step."""
    written: dict[Hashable, int] = collections.defaultdict(lambda: -1)
    used: dict[Hashable, int] = collections.defaultdict(lambda: -1)
    for node in traced:
        if runs := times[node]:
            earlier = [*(written[key] for key in node.reads), *(used[key] for key in node.writes)]
            _demand(max(earlier, default=-1) < runs[0], node, "effects are out of order")
            used.update({key: max(used[key], runs[-1]) for key in (*node.reads, *node.writes)})
            written.update(dict.fromkeys(node.writes, runs[-1]))
