"""Finds inputs such as `(2, rows, features)`, whose first axis holds views and not rows."""

from collections.abc import Iterator, Sequence

import tensorflow as tf

from keras_accum.backend.tensorflow.graph.traced_ops import ConcreteFunction
from keras_accum.backend.tensorflow.trace.signature import Signature

# An input of more than this many is taken to have rows, however the step reads it.
_MOST_VIEWS = 16


def taken_apart(
    function: ConcreteFunction, signature: Signature, counts: Sequence[int | None]
) -> frozenset[int]:
    """Returns the inputs that the traced step only takes apart along their first axis.

    Either axis may be cut, so this is a guess among right plans. `counts` are the groups' rows.
    """
    count = len(signature.components())
    inputs = tf.nest.pack_sequence_as(signature.specs, function.inputs[:count], True)
    with_views = set()
    for i, (tensor, group) in enumerate(zip(inputs, signature.groups, strict=True)):
        views = None if group is None else counts[group]
        if views and isinstance(tensor, tf.Tensor) and tensor.shape.rank > 1:
            is_longer = 1 < views <= _MOST_VIEWS and (tensor.shape[1] or 0) > views
            if is_longer and set(_indices(tensor, views)) == set(range(views)):
                with_views.add(i)
    return frozenset(with_views)


def _indices(tensor: tf.Tensor, length: int) -> Iterator[int | None]:
    """Yields the entries of the first axis that ops take out, and None for any other use."""
    for op in tensor.consumers():
        if op.type in ("Cast", "Identity"):
            yield from _indices(op.outputs[0], length)
        elif op.type == "Unpack" and not op.get_attr("axis"):
            yield from range(length)
        elif op.type == "StridedSlice" and op.get_attr("shrink_axis_mask") & 1:
            begin = tf.get_static_value(op.inputs[1])
            yield None if begin is None else int(begin[0]) % length
        elif op.type != "Shape":
            yield None
