"""Moves each sum over micro-batches to the smallest tensors on its linear path.

A merged LoRA kernel's gradient has the kernel's size, but only its products with the two factors
are needed. Products are linear, so each micro-batch can take them, and only they are summed.
"""

import collections
import functools
import math
from collections.abc import Collection, Sequence

import tensorflow as tf

from keras_accum.backend.tensorflow.graph import op_table
from keras_accum.backend.tensorflow.graph.totals import Reduced, Rounding, wide
from keras_accum.backend.tensorflow.graph.traced_ops import (
    Substitute,
    bytes_of,
    op_of,
    type_of,
)
from keras_accum.backend.tensorflow.schedule import sinking
from keras_accum.backend.tensorflow.schedule.sums import is_sum
from keras_accum.plan import schedule
from keras_accum.plan.nodes import Kind, Node, Port

Shape = tuple[int, ...]


def narrow(
    nodes: Sequence[Node], results: Sequence[Port], buffered: Collection[Shape]
) -> list[Node]:
    """Returns the nodes with those that it adds. Totals of the `buffered` shapes have a buffer."""
    paths = _Paths(nodes, results, buffered)
    moving, result = set[Node](), []
    for node in nodes:
        if node.kind is Kind.MEET and paths.is_better_later(node):
            moving.add(node)
            total, node.kind, node.is_verbatim = node.total, Kind.ROW, False
            node.action = Substitute(functools.partial(_part, tuple(total.shape)))
        elif any(port.node in moving for port in node.inputs):
            node.kind = Kind.ROW
            if paths.is_better_later(node):
                moving.add(node)
            else:
                result += _summed_here(node, *paths.sums[node])
        result.append(node)
    return result


def _part(shape: Shape, part: tf.Tensor, rows: tf.Tensor | None = None) -> tf.Tensor:
    """Returns a micro-batch's part as a dense tensor, also if it came as rows and their numbers."""
    dense = part if rows is None else tf.math.unsorted_segment_sum(part, rows, shape[0])
    return tf.ensure_shape(dense, shape)


def _summed_here(node: Node, shape: Shape, dtype: tf.DType) -> list[Node]:
    """Returns a row op for the node and its meet. The node then only rounds their total."""
    part = Node(Kind.ROW, node.action, node.inputs, origin=node.origin)
    meet = Node(Kind.MEET, Reduced("Sum", wide(dtype), shape), [Port(part)], origin=node.origin)
    node.kind, node.inputs, node.is_view = Kind.ONCE, [Port(meet)], True
    node.action = Rounding(dtype)
    return [part, meet]


class _Paths:
    """Finds where on its linear path each large sum costs the least.

    Attributes:
        sums: The shape and type of each tensor that is linear in one large sum, by its node.
    """

    def __init__(
        self, nodes: Sequence[Node], results: Sequence[Port], buffered: Collection[Shape]
    ) -> None:
        self._buffered = buffered
        self._readers: dict[Node, list[Node]] = collections.defaultdict(list)
        self.sums: dict[Node, tuple[Shape, tf.DType]] = {}
        self._first, self._source = schedule.first_loops(nodes), dict[Node, Node]()
        for node in nodes:
            for parent in node.parents():
                self._readers[parent].append(node)
            if not node.guard and (summed := self._as_sum(node)):
                self.sums[node] = summed
        returned = {port.node for port in results}
        # For each of them, the least that its totals cost, and whether they then come later.
        self._best: dict[Node, tuple[float, bool]] = {}
        for node in reversed(self.sums):
            here, readers = self._cost(node), self._readers[node]
            is_linear = all(n in self._best and n.kind is Kind.ONCE for n in readers)
            later = sum(self._best[reader][0] for reader in readers) if is_linear else math.inf
            is_better = node not in returned and later < here and later <= here / 2
            self._best[node] = (later, True) if is_better else (here, False)

    def is_better_later(self, node: Node) -> bool:
        return self._best.get(node, (0, False))[1]

    def _as_sum(self, node: Node) -> tuple[Shape, tf.DType] | None:
        if node.kind is Kind.MEET:
            self._source[node] = node
            return _large_sum(node)
        summed = [port.node for port in node.inputs if port.node in self.sums]
        if node.kind is not Kind.ONCE or len(summed) != 1 or node.after or node.outputs != 1:
            return None
        meet = self._source[node] = self._source[summed[0]]
        if isinstance(node.action, Rounding):
            return self.sums[meet][0], node.action.dtype
        others = [port.node for port in node.inputs if port.node is not summed[0]]
        is_ready = all(self._first[n] + (n.kind is Kind.MEET) <= self._first[meet] for n in others)
        return _linear_result(node, summed[0]) if is_ready else None

    def _cost(self, node: Node) -> float:
        """Returns the bytes of a total here. A shared one, or one with a buffer, costs less."""
        (shape, dtype), readers = self.sums[node], self._readers[node]
        is_added = len(readers) == 1 and type_of(readers[0]) == "AddN"
        if is_added and sum(port.node in self.sums for port in readers[0].inputs) > 1:
            return 0.0
        return math.prod(shape) * wide(dtype).size * (0.5 if shape in self._buffered else 1)


def _large_sum(meet: Node) -> tuple[Shape, tf.DType] | None:
    total = meet.total
    is_float = is_sum(meet) and total.dtype.is_floating
    is_large = is_float and math.prod(total.shape) * total.dtype.size >= sinking.SMALL
    return (tuple(total.shape), total.dtype) if is_large else None


def _linear_result(node: Node, source: Node) -> tuple[Shape, tf.DType] | None:
    """Returns the shape and type of the node's result, if that is linear in this source."""
    if (op := op_of(node)) is None:
        return None
    pairs = zip(node.inputs, op.inputs, strict=True)
    varying = [p.node is source for p, t in pairs if not (t.dtype.is_integer or t.dtype.is_bool)]
    result = op.outputs[0]
    is_plain = result.dtype.is_floating and bytes_of(result) < math.inf
    is_linear = is_plain and op_table.is_linear(op.type, varying, [False] * len(varying))
    return (tuple(result.shape), result.dtype) if is_linear else None
