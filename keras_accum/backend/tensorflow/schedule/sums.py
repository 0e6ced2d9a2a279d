"""Passes that save memory and ops on totals."""

import collections
from collections.abc import Hashable, Mapping, Sequence

import tensorflow as tf

from keras_accum._support.iteration import spans
from keras_accum.backend.tensorflow.graph.totals import Pooled, Reduced
from keras_accum.backend.tensorflow.graph.traced_ops import type_of
from keras_accum.plan.actions import Total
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
            leaders: dict[Hashable, Node] = {}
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

    for loop in loops:
        free = collections.defaultdict(list)
        for key, variable in idle.items():
            free[_size_and_type(variable)].append(key)
        scattered = {meet.total for meet in loop.meets if len(meet.inputs) == 2}
        for meet in filter(is_sum, loop.meets):
            if (total := meet.total).buffer is not None:
                continue
            fitting = free[_size_and_type(total)]
            total.buffer = _best(meet, {key: idle[key] for key in fitting}, total in scattered)
            if total.buffer is not None:
                fitting.remove(total.buffer)


def _size_and_type(tensor: tf.Variable | Total) -> Hashable:
    return tensor.dtype, *(dim for dim in tensor.shape if dim != 1)


def _best(meet: Node, fitting: Mapping[int, tf.Variable], is_scattered: bool) -> int | None:
    """Chooses among buffers of the right size. Rows can be scattered only into the same shape."""
    keys = [key for key, v in fitting.items() if not is_scattered or v.shape == meet.total.shape]
    device = meet.origin.device if meet.origin is not None else ""
    # A backward pass reaches the weights from last to first.
    nearby = (key for key in reversed(keys) if _is_on(fitting[key], device))
    return next(nearby, keys[-1] if keys else None)


def _is_on(variable: tf.Variable, device: str) -> bool:
    place = tf.DeviceSpec.from_string(variable.device)
    return place.make_merged_spec(tf.DeviceSpec.from_string(device)) == place


def merge_moments(loops: Sequence[Loop], rest: list[Node]) -> None:
    """Merges all of each loop's moments at once, which takes far fewer ops."""
    for loop, following in zip(loops, [*(loop.before for loop in loops[1:]), rest], strict=False):
        following[:0] = _side_by_side(loop)


def _side_by_side(loop: Loop) -> list[Node]:
    """Gives the loop one meet for all its moments. Returns the nodes that part them again."""
    pooled = [meet for meet in loop.meets if isinstance(meet.action, Pooled) and not meet.guard]
    if len(pooled) < 2:
        return []
    widths = [meet.total.shape[1] for meet in pooled]
    merged = Node(Kind.MEET, Pooled((3, sum(widths))), [p for meet in pooled for p in meet.inputs])
    for meet, (start, stop) in zip(pooled, spans(widths), strict=True):
        meet.kind, meet.inputs = Kind.ONCE, [Port(merged)]
        meet.action = lambda moments, start=start, stop=stop: moments[:, start:stop]
    loop.nodes = [*(node for node in loop.nodes if node.kind is not Kind.ONCE), merged]
    return pooled
