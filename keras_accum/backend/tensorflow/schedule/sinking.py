"""Moves ops on weights alone into the loops, where their results would otherwise fill memory.

A merged LoRA kernel, a dequantized one or a masked one is made and dropped layer by layer. Made
ahead of a loop, all of them would be alive until it ends. So an op stays outside only if its result
is small, would be alive anyway, or is dear to compute for each micro-batch.
"""

import dataclasses
import math
from collections.abc import Sequence

from keras_accum.backend.tensorflow.classify.rules import entrywise
from keras_accum.backend.tensorflow.graph import op_table
from keras_accum.backend.tensorflow.graph.traced_ops import Copy, bytes_of, op_of
from keras_accum.plan.actions import Constant, Given
from keras_accum.plan.nodes import Kind, Node, Port, ancestry

# A tensor of fewer bytes is never worth moving.
SMALL = 1024
# All that is made ahead of the loops may take this share of the weights' memory.
_ALLOWANCE = 0.01
# Each micro-batch may write this many times a result's bytes to get it.
_MOST_PASSES = 24
# Ops that take about one pass over their result.
_LIGHT = frozenset({*entrywise.RULES, *op_table.LINEAR, "Bitcast"})


def sink(nodes: Sequence[Node], weights: float) -> list[Node]:
    """Returns the nodes with those that it adds. `weights` is the bytes of the step's variables."""
    cones = _worth_moving(nodes, weights)
    moving, twins, result = set().union(*cones.values()), dict[Node, Node](), []

    def inside(port: Port) -> Port:
        return Port(twins[port.node], port.output) if port.node in twins else port

    for node in nodes:
        result.append(node)
        if node in moving:
            inputs = list(map(inside, node.inputs))
            twins[node] = dataclasses.replace(node, kind=Kind.ROW, inputs=inputs, after=[])
            result.append(twins[node])
        elif node.kind is Kind.ROW:
            node.inputs = [inside(port) if port in cones else port for port in node.inputs]
    return result


def _worth_moving(nodes: Sequence[Node], weights: float) -> dict[Port, set[Node]]:
    """Returns the results to make within the loops, each with the ops that this takes."""
    assigned = {port for node in nodes if node.is_effect for port in node.inputs}
    entering = {port for node in nodes if node.kind is Kind.ROW for port in node.inputs}
    order = {node: i for i, node in enumerate(nodes)}
    candidates = [port for port in entering - assigned if _is_light(port.node)]
    cones, spent = {}, 0.0
    for port in sorted(candidates, key=lambda port: (_size(port), order[port.node], port.output)):
        if cone := _cone(port, assigned):
            spent += _size(port)
            if spent > _ALLOWANCE * weights:
                cones[port] = cone
    return cones


def _size(port: Port) -> float:
    return bytes_of(op_of(port.node).outputs[port.output])


def _is_light(node: Node) -> bool:
    """Whether it runs once, and each micro-batch could run it at about the cost of its result."""
    if node.kind is not Kind.ONCE or not isinstance(node.action, Copy):
        return False
    op = node.action.op
    made, taken = (sum(map(bytes_of, tensors)) for tensors in (op.outputs, op.inputs))
    if not (node.inputs and node.is_repeatable and made >= SMALL and taken < math.inf):
        return False
    if op.type in op_table.COMPARISONS and op.inputs[0].dtype.is_floating:
        return False  # Computed again, an entry might no longer equal its own maximum.
    is_product = op.type in op_table.PRODUCTS - _LIGHT
    return taken <= made if is_product else op.type in _LIGHT and made < math.inf


def _cone(port: Port, assigned: set[Port]) -> set[Node]:
    """Returns the ops to move for this result, or none if that costs too much or saves nothing."""
    stops = {stop.node for stop in assigned}
    sources = ancestry([port.node], lambda node: _is_light(node) and node not in stops)
    cone = {node for node in sources if _is_light(node) and node not in stops}
    needed = {
        source: bytes_of(tensor)
        for node in cone
        for source, tensor in zip(node.inputs, op_of(node).inputs, strict=True)
        if source.node not in cone and source not in assigned and not _is_there(source.node)
    }
    work = sum(bytes_of(tensor) for node in cone for tensor in op_of(node).outputs)
    size = _size(port)
    return cone if sum(needed.values()) <= size / 2 and work <= _MOST_PASSES * size else set()


def _is_there(node: Node) -> bool:
    """Whether its result takes no memory of its own: a variable's value, or a constant."""
    if isinstance(node.action, Copy):
        return not node.inputs and node.is_repeatable
    return isinstance(node.action, Constant | Given) or node.is_read
