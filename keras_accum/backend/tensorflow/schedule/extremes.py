"""Keeps a comparison with a maximum right, though a later loop may round a tensor differently.

The gradient of a maximum goes to the entries that equal it. If those were computed anew and came
out a bit lower, none would.
"""

import itertools
from collections.abc import Iterator

import tensorflow as tf

from keras_accum.backend.tensorflow.graph import op_table
from keras_accum.backend.tensorflow.graph.totals import Joined
from keras_accum.backend.tensorflow.graph.traced_ops import Substitute, op_of, type_of
from keras_accum.plan.nodes import Kind, Node, Port, ancestry


def pin(nodes: list[Node]) -> set[Port]:
    """Returns the tensors that must keep their bits. It may add nodes, to keep smaller ones."""
    pinned: set[Port] = set()
    for node in list(nodes):
        is_comparison = node.kind is Kind.ROW and type_of(node) in op_table.COMPARISONS
        if not (is_comparison and op_of(node).inputs[0].dtype.is_floating):
            continue
        for ours, theirs in itertools.permutations(node.inputs):
            for meet in _picking(theirs):
                part = meet.inputs[0]
                is_extreme = type_of(part.node) in ("Max", "Min") and not node.guard
                if is_extreme and part.node.inputs[0] == ours and ours in node.inputs:
                    nodes.insert(nodes.index(node), restored := _with_kept_extremes(part.node))
                    node.inputs[node.inputs.index(ours)] = Port(restored)
                    pinned.add(part)
                else:
                    picked = set(_exact_sources(part))
                    pinned.update([port for port in _exact_sources(ours) if port in picked][:1])
    return pinned


def _with_kept_extremes(part: Node) -> Node:
    """Makes a node that gives a micro-batch's maxima the very values that the first loop saw."""
    reduce = tf.reduce_max if type_of(part) == "Max" else tf.reduce_min

    def restore(tensor: tf.Tensor, axes: tf.Tensor, kept: tf.Tensor) -> tf.Tensor:
        anew = reduce(tensor, axes, keepdims=True)
        return tf.where(tf.equal(tensor, anew), tf.reshape(kept, tf.shape(anew)), tensor)

    source = part.inputs[0]
    size = source.node.sizes[source.output : source.output + 1]
    inputs = [*part.inputs, Port(part)]
    return Node(
        Kind.ROW, Substitute(restore), inputs, origin=part.origin, sizes=size, work=part.work
    )


def _exact_sources(port: Port) -> Iterator[Port]:
    while port.node.kind is Kind.ROW:
        yield port
        is_exact = type_of(port.node) in op_table.WITHOUT_ROUNDING or port.node.is_view
        if not is_exact:
            return
        port = port.node.inputs[0]


def _picking(port: Port) -> list[Node]:
    """Returns the meets that pick entries, from which this follows without passing through rows."""
    sources = ancestry(
        [port.node], lambda n: n.kind is Kind.ONCE or (n.kind is Kind.ROW and not n.work)
    )
    return [
        node
        for node in sources
        if isinstance(node.action, Joined) or getattr(node.action, "way", None) in ("Max", "Min")
    ]
