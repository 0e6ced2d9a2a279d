"""Ops that change nothing, and tell the plan something by their names.

A block's edges are slices that take everything. TensorFlow names an op's gradient after it, so the
backward pass has edges too, and the gradient of a slice says what shape it is for.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from keras_accum.plan.report import Reason

EDGES = ("StridedSlice", "StridedSliceGrad")
BLOCKS = (Reason.POOLED, Reason.STOCK, Reason.VOUCHED, Reason.BY_BATCH)
_NAME = re.compile(r"keras_accum\.(\w+)\.(\d+)\.(\d+)\.")


class Marker(NamedTuple):
    """What a marker's name says: its kind, the number of its block, and which edge it is."""

    kind: str
    number: int
    # Tells the edges of one block apart.
    edge: int = 0


def mark(kind: str, tensors: Sequence[tf.Tensor], number: int = 0) -> list[tf.Tensor]:
    return tf.identity_n(list(tensors), name=f"keras_accum.{kind}.{number}.0.")


def edge(kind: str, tensor: tf.Tensor, block: int, number: int) -> tf.Tensor:
    with tf.name_scope(f"keras_accum.{kind}.{block}.{number}."):
        return tf.strided_slice(tensor, [0], [0], [1], ellipsis_mask=1)


def marker_of(op: tf.Operation) -> Marker | None:
    # A gradient may make slices of its own within an edge's name scope.
    is_edge = op.type in EDGES and op.get_attr("ellipsis_mask") == 1
    matches = _NAME.findall(op.name) if is_edge or op.type == "IdentityN" else None
    return Marker(matches[-1][0], *map(int, matches[-1][1:])) if matches else None


def is_marker(op: tf.Operation) -> bool:
    """Whether it counts even if nothing uses its results."""
    return op.type == "IdentityN" and marker_of(op) is not None


def openings(graph: tf.Graph) -> dict[tf.Operation, tf.Operation]:
    """Returns the opening marker of each op that was traced within a block."""
    by_op, opening = {}, None
    for op in graph.get_operations():
        marker = marker_of(op) if op.type == "IdentityN" else None
        if marker and marker.kind in (*BLOCKS, "end"):
            opening = None if marker.kind == "end" else op
        elif opening is not None:
            by_op[op] = opening
    return by_op
