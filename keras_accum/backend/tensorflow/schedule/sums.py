"""Passes that save memory and ops on totals."""

import collections
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_accum.backend.tensorflow.graph.totals import Pooled, Reduced
from keras_accum.backend.tensorflow.graph.traced_ops import type_of
from keras_accum.plan.nodes import Kind, Loop, Node, Port


def is_sum(node: Node) -> bool:
    action = node.action
    return isinstance(action, Reduced) and action.way == "Sum" and None not in action.shape


def _behind(port: Port, uses: dict[Node, int]) -> Node | None:
    """Returns the sum that this is, apart from its type and shape, if nothing else takes it."""
    node = port.node
    while (
        uses[node] == 1
        and node.kind is Kind.ONCE
        and (node.is_view or type_of(node) in ("Reshape", "Cast"))
    ):
        node = node.inputs[0].node
    return node if uses[node] == 1 and is_sum(node) and node.total.dtype.is_floating else None


def share_totals(nodes: Sequence[Node], loops: Sequence[Loop], results: Sequence[Port]) -> None:
    """Adds both gradients of a weight that is used twice to one total."""
    uses = collections.Counter(port.node for node in nodes for port in node.ports())
    uses.update(port.node for port in results)
    loop_of = {meet: i for i, loop in enumerate(loops) for meet in loop.meets}
    for node in nodes:
        if node.kind is Kind.ONCE and type_of(node) == "AddN":
            leaders: dict[Any, Node] = {}
            for port in list(node.inputs):
                meet = _behind(port, uses)
                if meet and meet.guard == node.guard:
                    key = tuple(meet.total.shape), meet.total.dtype, loop_of[meet]
                    if (leader := leaders.setdefault(key, meet)) is not meet:
                        meet.action = leader.total
                        node.inputs.remove(port)
                        node.action = lambda *terms: tf.add_n(list(terms))


def reuse_buffers(loops: Sequence[Loop], idle: Mapping[int, tf.Variable]) -> None:
    """Adds sums up in the optimizer's idle accumulators, which saves one copy of the weights.

    `idle` has those variables by their numbers among the captures. Each serves one sum in a loop.
    """

    def kind(shape: Any, dtype: tf.DType) -> Hashable:
        return dtype, *(dim for dim in shape if dim != 1)

    for loop in loops:
        free = collections.defaultdict(list)
        for key, variable in idle.items():
            free[kind(variable.shape, variable.dtype)].append(key)
        # A backward pass reaches the weights from last to first.
        for meet in filter(is_sum, loop.meets):
            total = meet.total
            fitting = free[kind(total.shape, total.dtype)] if total.buffer is None else []
            if any(len(m.inputs) == 2 for m in loop.meets if m.total is total and fitting):
                fitting = [key for key in fitting if idle[key].shape == total.shape]
            if fitting:
                device = meet.origin.device if meet.origin is not None else ""
                nearby = [key for key in fitting if _is_on(idle[key], device)]
                total.buffer = (nearby or fitting)[-1]
                free[kind(total.shape, total.dtype)].remove(total.buffer)


def _is_on(variable: tf.Variable, device: str) -> bool:
    place = tf.DeviceSpec.from_string(variable.device)
    return place.make_merged_spec(tf.DeviceSpec.from_string(device)) == place


def side_by_side(loop: Loop) -> list[Node]:
    """Merges all of a loop's moments at once, in far fewer ops. Returns what parts them again."""
    pooled = [meet for meet in loop.meets if isinstance(meet.action, Pooled) and not meet.guard]
    if len(pooled) < 2:
        return []
    widths = [meet.total.shape[1] for meet in pooled]
    merged = Node(Kind.MEET, Pooled((3, sum(widths))), [p for meet in pooled for p in meet.inputs])
    edges = itertools.pairwise(itertools.accumulate(widths, initial=0))
    for meet, (start, stop) in zip(pooled, edges, strict=True):
        meet.kind, meet.inputs = Kind.ONCE, [Port(merged)]
        meet.action = lambda moments, start=start, stop=stop: moments[:, start:stop]
    loop.nodes = [*(node for node in loop.nodes if node.kind is not Kind.ONCE), merged]
    return pooled
