"""The arithmetic of moments. It knows nothing of layers.

Moments are one tensor of the widest type and the shape `(3, channels)`: count, mean and biased
variance.
"""

from collections.abc import Sequence

from keras import ops

from keras_accum._support.aliases import Tensor
from keras_accum._support.dtypes import wide


def pack(count: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    mean, variance = (ops.reshape(ops.cast(v, wide()), (-1,)) for v in (mean, variance))
    count = ops.broadcast_to(ops.cast(count, wide()), ops.shape(mean))
    return ops.stack([count, mean, variance])


def pool(parts: Tensor) -> Tensor:
    """Returns the moments of a whole, given those of its parts along the first axis.

    Deviations are taken from the pooled mean, so a large mean costs no precision. An empty part
    counts for nothing, even if its mean is NaN.
    """
    counts, means, variances = ops.unstack(ops.where(parts[:, :1] > 0, parts, 0), axis=1)
    count = ops.sum(counts, axis=0)
    shares = ops.divide_no_nan(counts, count)
    mean = ops.sum(shares * means, axis=0)
    variance = ops.sum(shares * (variances + ops.square(means - mean)), axis=0)
    return ops.stack([count, mean, variance])


def merge(*parts: Tensor) -> Tensor:
    return pool(ops.stack(parts))


def of(values: Tensor, axes: Sequence[int], mask: Tensor = None) -> Tensor:
    """Returns the moments of `values` over `axes`, computed in the widest type throughout."""
    values = ops.cast(values, wide())
    valid = ops.broadcast_to(True if mask is None else mask, ops.shape(values))
    count = ops.sum(ops.cast(valid, wide()), axes, keepdims=True)
    mean = ops.divide_no_nan(ops.sum(ops.where(valid, values, 0), axes, keepdims=True), count)
    squares = ops.sum(ops.where(valid, ops.square(values - mean), 0), axes, keepdims=True)
    return pack(ops.reshape(count, (-1,)), mean, ops.divide_no_nan(squares, count))
