"""Reads a variable again where it is updated, in place of holding on to an earlier read.

XLA updates a variable in place only if nothing else holds its buffer, as an earlier read would.
"""

import dataclasses
from collections.abc import Hashable, Sequence

from keras_accum.plan.nodes import Kind, Loop, Node, Port


def reread(traced: list[Node], loops: Sequence[Loop], rest: list[Node]) -> list[Node]:
    """Returns the new reads. Each joins the `traced` nodes beside the one that it repeats."""
    # The earlier reads that still show their variable's value.
    current: dict[Hashable, Node] = {}
    twins: dict[Node, list[Node]] = {}
    for group, inside in [*((loop.before, loop.nodes) for loop in loops), (rest, [])]:
        written = {key for node in group for key in node.writes}
        stale = {read for key, read in current.items() if key in written}
        fresh: dict[Node, Node] = {}
        for node in group:
            for i, port in enumerate(node.inputs):
                if port.node in stale:
                    if port.node not in fresh:
                        fresh[port.node] = dataclasses.replace(port.node, after=[])
                        twins.setdefault(port.node, []).append(fresh[port.node])
                    node.inputs[i] = Port(fresh[port.node])
        for node in (*group, *inside):
            if node.kind is Kind.ONCE and node.is_read and not node.guard:
                current[node.reads[0]] = node
            for key in node.writes:
                current.pop(key, None)
        # After the checks, which are not compiled, unless a node ahead of them needs the read.
        new = set(fresh.values())
        first = (i for i, node in enumerate(group) if node.writes or new & {*node.parents()})
        at = next(first, 0)
        group[at:at] = fresh.values()
    traced[:] = [each for node in traced for each in (node, *twins.get(node, ()))]
    return [read for reads in twins.values() for read in reads]
