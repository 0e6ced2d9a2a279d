"""Ops that change nothing, and tell the plan something by their names.

A block's edges are slices that take everything. TensorFlow names an op's gradient after it, so the
backward pass has edges too, and the gradient of a slice says what shape it is for.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

EDGES = ("StridedSlice", "StridedSliceGrad")
_NAME = re.compile(r"accum\.(\w+)\.(\d+)\.")


class Marker(NamedTuple):
    kind: str
    number: int


def mark(kind: str, tensors: Sequence[tf.Tensor], number: int = 0) -> list[tf.Tensor]:
    return tf.identity_n(list(tensors), name=f"accum.{kind}.{number}.")


def edge(kind: str, tensor: tf.Tensor, number: int) -> tf.Tensor:
    with tf.name_scope(f"accum.{kind}.{number}."):
        return tf.strided_slice(tensor, [0], [0], [1], ellipsis_mask=1)


def marker_of(op: tf.Operation) -> Marker | None:
    found = _NAME.findall(op.name) if op.type in ("IdentityN", *EDGES) else None
    return Marker(found[-1][0], int(found[-1][1])) if found else None


def is_marker(op: tf.Operation) -> bool:
    """Whether it counts even if nothing uses its results."""
    return op.type == "IdentityN" and marker_of(op) is not None
