"""Puts each meet into a loop, and places all that runs once between the loops."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from keras_accum._support.iteration import reach
from keras_accum.plan.nodes import Kind, Loop, Node


def needed(nodes: Sequence[Node], roots: Iterable[Node]) -> list[Node]:
    """Returns the nodes that the roots need.

    A node that only has to come after another does not need it, unless it is a meet.
    """
    live = set(roots)
    for node in reversed(nodes):
        if node in live:
            live.update(port.node for port in node.ports())
            live.update(node.after if node.kind is Kind.MEET else ())
    for node in live:
        node.after = [earlier for earlier in node.after if earlier in live]
    return [node for node in nodes if node in live]


def row_parents(node: Node) -> list[Node]:
    return [parent for parent in node.parents() if parent.kind is Kind.ROW]


def first_loops(nodes: Sequence[Node]) -> dict[Node, int]:
    """Returns, for each node, the first loop in which it can run or ahead of which it can."""
    first: dict[Node, int] = {}
    for node in nodes:
        first[node] = _ready(node, first)
    return first


def _ready(node: Node, first: Mapping[Node, int]) -> int:
    return max((first[p] + (p.kind is Kind.MEET) for p in node.parents()), default=0)


def meets_by_loop(nodes: Sequence[Node]) -> list[list[Node]]:
    """Groups the meets into the fewest loops.

    A meet that has a choice joins the loop that computes its inputs anyway.
    """
    first = first_loops(nodes)
    meets = [node for node in nodes if node.kind is Kind.MEET]
    count = max((first[meet] + 1 for meet in meets), default=0)
    last = {node: count - (node.kind is Kind.MEET) for node in nodes}
    for node in reversed(nodes):
        for parent in node.parents():
            last[parent] = min(last[parent], last[node] - (parent.kind is Kind.MEET))

    home: dict[Node, int] = {}
    for meet in sorted(
        (meet for meet in meets if first[meet] == last[meet]), key=first.__getitem__
    ):
        _claim(meet, first[meet], home)
    loops: list[list[Node]] = [[] for _ in range(count)]
    for node in nodes:
        first[node] = _ready(node, first)
        if node.kind is Kind.MEET:
            first[node] = min(max(first[node], _latest_input(node, home)), last[node])
            _claim(node, first[node], home)
            loops[first[node]].append(node)
    return [loop for loop in loops if loop]


def _claim(meet: Node, loop: int, home: dict[Node, int]) -> None:
    """Notes that what the meet needs is computed in this loop, unless an earlier one has it."""
    frontier = row_parents(meet)
    while frontier:
        if home.get(node := frontier.pop(), loop + 1) > loop:
            home[node] = loop
            frontier += row_parents(node)


def _latest_input(meet: Node, home: dict[Node, int]) -> int:
    needed = reach(row_parents(meet), lambda node: () if node in home else row_parents(node))
    return max((home[node] for node in needed if node in home), default=0)


def place_between(
    nodes: Sequence[Node], loops: Sequence[Loop], early: Collection[Node] = ()
) -> list[Node]:
    """Gives each loop what must run ahead of it, and returns what can wait until after the last.

    So a step that fails in a loop has changed as little as it can. Checks that are `early` run as
    soon as they can instead, ahead of the writes that they guard.
    """
    position: dict[Node, int] = {}
    for i, loop in reversed(list(enumerate(loops))):
        position.update(dict.fromkeys(loop.nodes, i))
    for node in nodes:
        if node.kind is Kind.ONCE:
            parents = node.parents()
            position[node] = max((position[p] + (p.kind is Kind.MEET) for p in parents), default=0)
    latest = {
        n: position[n] if n.kind is not Kind.ONCE or n in early else len(loops) for n in position
    }
    for node in reversed(nodes):
        for parent in node.parents() if node in latest else ():
            latest[parent] = min(latest[parent], latest[node])
    rest: list[Node] = []
    for node in nodes:
        if node.kind is Kind.ONCE:
            (loops[latest[node]].before if latest[node] < len(loops) else rest).append(node)
    return rest
