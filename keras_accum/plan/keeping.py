"""Decides what a later loop computes again, and what it reads from tensors that were kept.

First everything is kept that is dear to compute again. Then, to save memory, either nothing is, if
that costs little time; or the loops are cut into segments, and only each segment's input is kept
until one more loop restores the rest.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from keras_accum._support.iteration import reach
from keras_accum.plan.nodes import Kind, Loop, Node, Port
from keras_accum.plan.schedule import row_parents

# Keeping nothing may cost this many times the work of computing everything once.
_MOST_WORK = 3.0
# A tensor so much smaller than the largest is not worth dropping.
_SMALL = 1 / 32
# An op is dear if it does this many times the work of writing its result.
_DEAR = 4


def loops_for(
    nodes: Sequence[Node],
    meets: Sequence[Sequence[Node]],
    pinned: Collection[Port],
    keep_every: int | str,
) -> list[Loop]:
    """Returns the loops that compute these meets, with what each one reads and keeps.

    The `pinned` tensors must have the same bits in every loop, so they are never computed again.
    """
    planner = _Planner(nodes, meets, pinned)
    if edges := _beside_pairs(planner.home, meets):
        planner = _Planner(nodes, planner.with_early(edges), pinned)
    kept = planner.dear_ports()
    if keep_every == 1:
        return planner.loops(kept)
    limit = _SMALL * _largest(size for node in nodes for size in node.sizes)
    small = {p for p in kept if planner.must_keep(p) or _size(p) <= limit or p.node in edges}
    if keep_every == "auto" and planner.is_affordable(small):
        return planner.loops(small)
    return planner.in_segments(kept, small, keep_every)


def _size(port: Port) -> float:
    """Returns the bytes for one row. A tensor without an estimate is never kept by choice."""
    return port.node.sizes[port.output] if port.node.sizes else math.inf


def _row_ports(node: Node) -> list[Port]:
    return [port for port in node.ports() if port.node.kind is Kind.ROW]


def _beside_pairs(rows: Collection[Node], meets: Sequence[Sequence[Node]]) -> set[Node]:
    """Returns the row ops that lead into a pair or out of one, and are worth keeping.

    A pair cannot be kept, but with these at hand one loop does all the work on it. Each is no
    larger than a tensor that the plan joins anyway.
    """
    joins = [meet for meet in itertools.chain(*meets) if meet.total.is_join]
    limit = _largest(_size(port) for meet in joins for port in _row_ports(meet))
    pairs = {node for node in rows if math.inf in node.sizes}
    beside = {parent for pair in pairs for parent in row_parents(pair)}
    beside.update(node for node in rows if pairs.intersection(row_parents(node)))
    return {node for node in beside if 0 < sum(node.sizes) <= limit}


def _largest(sizes: Iterable[float]) -> float:
    return max(filter(math.isfinite, sizes), default=0)


class _Boundary(NamedTuple):
    """A place in the chain of row ops where a segment may start.

    Attributes:
        live: The tensors that later ops need of earlier ones, and `size` their bytes.
        waiting_before: The bytes of all that earlier ops would have to keep without segments.
    """

    position: int
    live: frozenset[Port]
    size: float
    waiting_before: float


class _Planner:
    """Works out the loops that follow from keeping a given set of tensors.

    `goals` has, for each loop, its meets and the row ops that it computes for later loops alone.
    """

    def __init__(
        self, nodes: Sequence[Node], goals: Sequence[Sequence[Node]], pinned: Collection[Port]
    ) -> None:
        self.meets = [[node for node in of_loop if node.kind is Kind.MEET] for of_loop in goals]
        self.pinned = pinned
        self.order = {node: i for i, node in enumerate(nodes)}
        # The first loop that needs each row op, and the ops by that loop.
        self.home: dict[Node, int] = {}
        self.new = [self._claim(i, of_loop) for i, of_loop in enumerate(goals)]
        # Row ops that follow from the inputs and sizes at no cost.
        self.free: set[Node] = set()
        for node in nodes:
            is_free = not node.work and node.is_repeatable
            if is_free and all(port.node in self.free for port in _row_ports(node)):
                self.free.add(node)

    def _claim(self, loop: int, goals: Sequence[Node]) -> list[Node]:
        """Returns the row ops that this loop is the first to need, and makes it their home."""
        frontier, new = [*goals, *(p for meet in self.meets[loop] for p in meet.parents())], []
        while frontier:
            if (node := frontier.pop()).kind is Kind.ROW and node not in self.home:
                self.home[node] = loop
                new.append(node)
                frontier += node.parents()
        return sorted(new, key=self.order.__getitem__)

    def with_early(self, wanted: Collection[Node]) -> list[list[Node]]:
        """Returns goals that move each of these ops to the loop that has what it is made from."""
        goals = [list(meets) for meets in self.meets]
        ready = {meet: i + 1 for i, meets in enumerate(self.meets) for meet in meets}
        for node in self.order:
            ready.setdefault(node, max((ready[parent] for parent in node.parents()), default=0))
        for node in filter(wanted.__contains__, self.order):
            loop = max(self._last_source(node), ready[node])
            if loop < self.home[node]:
                goals[loop].append(node)
        return goals

    def _last_source(self, node: Node) -> int:
        """Returns the last earlier loop whose work the op needs, or its own if there is none."""
        home = self.home[node]
        needed = reach([node], lambda n: row_parents(n) if self.home[n] == home else ())
        return max((self.home[n] for n in needed - self.free if self.home[n] < home), default=home)

    def must_keep(self, port: Port) -> bool:
        return port in self.pinned or not port.node.is_repeatable

    def cone(
        self, ports: Iterable[Port], kept: Collection[Port], loop: int
    ) -> tuple[set[Node], set[Port]]:
        """Returns the row ops that give these ports in a loop, and the kept ones they read."""
        nodes, reads, frontier = set(), set(), list(ports)
        while frontier:
            port = frontier.pop()
            if self.home[port.node] < loop and (port in kept or self.must_keep(port)):
                reads.add(port)
            elif port.node not in nodes:
                nodes.add(port.node)
                frontier += _row_ports(port.node)
        return nodes, reads

    def wanted(self, loop: int) -> list[Port]:
        """Returns what the loop's meets take, and those of its ops that run for the first time."""
        return [port for node in (*self.new[loop], *self.meets[loop]) for port in _row_ports(node)]

    def dear_ports(self) -> set[Port]:
        kept: set[Port] = set()
        for loop in range(len(self.meets)):
            older = {port for port in self.wanted(loop) if self.home[port.node] < loop}
            pending = sorted(older, key=lambda port: -self.order[port.node])
            while pending:
                port = pending.pop()
                if port in kept or port.node in self.free:
                    continue
                if self.must_keep(port) or _size(port) == 0:
                    kept.add(port)
                elif _size(port) == math.inf:
                    pending += _row_ports(port.node)[::-1]
                elif not self._is_cheap(port, kept):
                    kept.add(port)
        return kept

    def _is_cheap(self, port: Port, kept: Collection[Port]) -> bool:
        """Whether a few light ops give it, from what is kept anyway."""
        seen, frontier = set(), [port]
        while frontier:
            node = (next_port := frontier.pop()).node
            if next_port in kept or node in self.free or node in seen:
                continue
            is_dear = node.work > _DEAR * max(node.sizes, default=math.inf)
            is_far = self.home[node] != self.home[port.node] and bool(node.work)
            if is_dear or is_far or self.must_keep(next_port):
                return False
            seen.add(node)
            frontier += _row_ports(node)
        return True

    def is_affordable(self, kept: Collection[Port]) -> bool:
        allowed = _MOST_WORK * sum(node.work for node in self.home)
        for loop in range(len(self.meets)):
            nodes, _ = self.cone(self.wanted(loop), kept, loop)
            if (allowed := allowed - sum(node.work for node in nodes)) < 0:
                return False
        return True

    def loops(
        self, kept: Collection[Port], refills: Mapping[int, Loop] | None = None
    ) -> list[Loop]:
        loops = []
        for i, meets in enumerate(self.meets):
            if refills and i in refills:
                loops.append(refills[i])
            nodes, reads = self.cone(self.wanted(i), kept, i)
            # What is computed here anyway need not be read, unless its bits matter.
            reads = {port for port in reads if port.node not in nodes or self.must_keep(port)}
            loop = self._loop({*nodes, *self.new[i], *meets}, reads)
            loop.keeps = [port for node in self.new[i] for port in node.results()]
            loops.append(loop)
        return _with_frees(loops)

    def _loop(self, nodes: Iterable[Node], reads: Iterable[Port]) -> Loop:
        return Loop(sorted(nodes, key=self.order.__getitem__), self._sorted(reads))

    def _sorted(self, ports: Iterable[Port]) -> list[Port]:
        return sorted(ports, key=lambda port: (self.order[port.node], port.output))

    def _uses(self, kept: Collection[Port]) -> dict[Port, list[int]]:
        uses: dict[Port, list[int]] = {}
        for loop in range(len(self.meets)):
            for port in self.cone(self.wanted(loop), kept, loop)[1]:
                uses.setdefault(port, []).append(loop)
        return uses

    def in_segments(self, kept: set[Port], small: set[Port], keep_every: int | str) -> list[Loop]:
        """Keeps only the input of each segment, and adds a loop that restores the rest of it."""
        peak, waiting = self._fullest(kept, small)
        needed, _ = self.cone(waiting, small, peak + 1)
        chain = sorted(needed, key=lambda node: (self.home[node], self.order[node]))
        edges = _choose(self._boundaries(chain, waiting, small), keep_every)
        inputs = {port for edge in edges[:-1] for port in edge.live}
        uses, position = self._uses(kept | inputs), {node: i for i, node in enumerate(chain)}
        due: dict[int, set[Port]] = {}
        for start, stop in itertools.pairwise(edge.position for edge in edges):
            ports = {p for p in waiting - inputs if start <= position.get(p.node, -1) < stop}
            if late := [loop for port in ports for loop in uses.get(port, ()) if loop > peak]:
                due.setdefault(min(late), set()).update(ports)
        refills = {}
        for loop, ports in due.items():
            refills[loop] = self._loop(*self.cone(ports, inputs | small, loop))
            refills[loop].keeps = self._sorted(ports)
        return self.loops(kept | inputs, refills)

    def _fullest(self, kept: set[Port], small: set[Port]) -> tuple[int, set[Port]]:
        """Returns the loop after which the most bytes wait, and the large tensors that do."""
        large = kept - small
        last_uses = {port: loops[-1] for port, loops in self._uses(kept).items() if port in large}

        def waiting(loop: int) -> list[Port]:
            return [port for port, last in last_uses.items() if self.home[port.node] <= loop < last]

        peak = max(range(len(self.meets)), key=lambda loop: sum(map(_size, waiting(loop))))
        return peak, set(waiting(peak))

    def _boundaries(
        self, chain: Sequence[Node], waiting: set[Port], small: set[Port]
    ) -> list[_Boundary]:
        """Finds, for each loop, the place among its ops where the fewest bytes are alive."""
        last_use = {port: i for i, node in enumerate(chain) for port in _row_ports(node)}
        best: dict[int, _Boundary] = {}
        live: set[Port] = set()
        before = 0.0
        for i, node in enumerate(chain):
            size = sum(map(_size, live))
            if self.home[node] not in best or size < best[self.home[node]].size:
                best[self.home[node]] = _Boundary(i, frozenset(live), size, before)
            results = set(node.results())
            before += sum(map(_size, results & waiting))
            live |= set() if node in self.free else results - small
            live = {port for port in live if last_use.get(port, -1) > i}
        end = _Boundary(len(chain), frozenset(), 0.0, before)
        return [*(boundary for boundary in best.values() if boundary.size < math.inf), end]


def _with_frees(loops: Sequence[Loop]) -> list[Loop]:
    """Has each loop keep only what a later one reads, and free what it is the last to read."""
    awaited: set[Port] = set()
    for loop in reversed(loops):
        loop.keeps = [port for port in loop.keeps if port in awaited]
        awaited -= set(loop.keeps)
        loop.frees = [port for port in loop.reads if port not in awaited]
        awaited.update(loop.reads)
    return [loop for loop in loops if loop.keeps or loop.meets]


def _choose(boundaries: Sequence[_Boundary], keep_every: int | str) -> Sequence[_Boundary]:
    """Chooses where the segments start. The last one is still at hand when it is needed."""
    if isinstance(keep_every, int):
        return boundaries[:-1:keep_every]

    def within(allowed: float) -> list[int] | None:
        """Returns starts at which each segment fits beside the inputs so far, if there are any."""
        # For each boundary, the fewest bytes of inputs up to it, and the boundaries that take them.
        routes: dict[int, tuple[float, list[int]]] = {0: (0.0, [0])}
        for j, end in enumerate(boundaries[1:], 1):
            fitting = [
                (stored, route)
                for i, (stored, route) in routes.items()
                if stored + end.waiting_before - boundaries[i].waiting_before <= allowed
            ]
            if fitting:
                stored, route = min(fitting, key=lambda option: option[0])
                routes[j] = stored + end.size, [*route, j]
        return routes.get(len(boundaries) - 1, (0, None))[1]

    low, high = 0.0, boundaries[-1].waiting_before
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (low, middle) if within(middle) else (middle, high)
    return [boundaries[i] for i in (within(high) or [0, 0])[:-1]]
