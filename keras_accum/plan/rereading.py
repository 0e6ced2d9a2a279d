"""Reads a variable again where it is updated, in place of holding on to an earlier read.

XLA updates a variable in place only if nothing else holds its buffer, as an earlier read would.
"""

import collections
import dataclasses
from collections.abc import Container, Hashable, Sequence

from keras_accum.plan.nodes import Kind, Loop, Node, Port


def reread(traced: list[Node], loops: Sequence[Loop], rest: list[Node]) -> list[Node]:
    """Returns the new reads. Each joins the `traced` nodes beside the one that it repeats."""
    # The earlier reads that still show their variable's value.
    current: dict[Hashable, Node] = {}
    twins: dict[Node, list[Node]] = collections.defaultdict(list)
    for group, inside in [*((loop.before, loop.nodes) for loop in loops), (rest, [])]:
        stale = {current.get(key) for node in group for key in node.writes}
        fresh = _redirect(group, stale)
        _follow(current, [*group, *inside])
        _insert(group, list(fresh.values()))
        for old, new in fresh.items():
            twins[old].append(new)
    traced[:] = [each for node in traced for each in (node, *twins.get(node, ()))]
    return [read for reads in twins.values() for read in reads]


def _redirect(group: Sequence[Node], stale: Container[Node | None]) -> dict[Node, Node]:
    """Has the nodes take a new read in place of each stale one. Returns those, by the old ones."""
    fresh: dict[Node, Node] = {}
    for node in group:
        for i, port in enumerate(node.inputs):
            if port.node in stale:
                if port.node not in fresh:
                    fresh[port.node] = dataclasses.replace(port.node, after=[])
                node.inputs[i] = Port(fresh[port.node])
    return fresh


def _follow(current: dict[Hashable, Node], nodes: Sequence[Node]) -> None:
    """Notes the reads among the nodes, and forgets those whose variable is written."""
    for node in nodes:
        if node.kind is Kind.ONCE and node.is_read and not node.guard:
            current[node.reads[0]] = node
        for key in node.writes:
            current.pop(key, None)


def _insert(group: list[Node], reads: Sequence[Node]) -> None:
    """Puts the reads after the checks, which are not compiled, unless a node needs one earlier."""
    new = set(reads)
    at = next((i for i, node in enumerate(group) if node.writes or new & {*node.parents()}), 0)
    group[at:at] = reads
