"""Pairs: tensors with two axes of rows, such as the scores of all rows against all.

A pair is cut along one of those axes and whole along the other, whose length is an *uncut* size.
To most rules that is a length like any other. `axes.py` makes pairs, and can compute one again
along its other axis. `rules/matrices.py` has the ops that need more than that.
"""

import dataclasses
import math
from collections.abc import Sequence

import tensorflow as tf

from keras_accum._support.aliases import Data, Function
from keras_accum.backend.tensorflow.classify.call import Call
from keras_accum.backend.tensorflow.classify.values import PartialShape, Value
from keras_accum.backend.tensorflow.graph import places
from keras_accum.plan import sizes
from keras_accum.plan.report import LARGE

# Integers and booleans mostly end up as masks of floats.
LEAST_WIDTH = 4


def may_cut(call: Call) -> bool:
    """Whether pairs can be cut here. In a block or a `while`, ops run as they were traced."""
    return not (call.is_local or call.builder.is_dry_run or call.scope.is_in_block)


def is_large(call: Call, dims: PartialShape) -> bool:
    """Whether a result of this shape is a pair that is worth the loops that cutting it takes."""
    builder, dtype = call.builder, call.outputs[0].dtype
    lengths = [sizes.as_growing(dim) for dim in dims if dim is not None]
    if (axes := sum(map(sizes.grows, lengths))) < 2 or not may_cut(call):
        return False
    if builder.target.cuts_all_pairs:
        return True
    width = dtype.size if dtype.is_floating else max(dtype.size, LEAST_WIDTH)
    size = width * math.prod(max(sizes.estimate(dim, builder.target.rows), 1) for dim in lengths)
    if size < LARGE:
        limit = builder.target.rows * (LARGE / size) ** (1 / axes)
        builder.most_rows = min(builder.most_rows, limit)
    return size >= LARGE


def rewritten(call: Call, function: Function, inputs: Sequence[Value]) -> list[Value]:
    """Ends a rule by classifying simpler ops, which compute the same from these inputs."""

    def named(*tensors: tf.Tensor) -> Data:
        # The new ops keep the layer and the line of the one that they stand for.
        with tf.name_scope(f"{call.op.name}/"):
            return places.calling_from(places.place_of(call.op))(lambda: function(*tensors))

    specs = [tf.TensorSpec(value.static_shape(), value.dtype) for value in inputs]
    traced = tf.function(named, autograph=False).get_concrete_function(*specs)
    return call.visit(traced.graph, inputs, dataclasses.replace(call.scope, is_rewritten=True))
