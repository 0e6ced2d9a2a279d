"""Two primitives of our own, in which pooled BatchNormalization is written.

Each has a meaning on the whole batch, so the plan is exact for them as it is for any other op.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from keras_accum._support.aliases import Function
from keras_accum.backend.jax.graph.forms import Along, Cutting
from keras_accum.statistics import moments


def _define(name: str, function: Callable[..., jax.Array], shape: Function) -> Primitive:
    """Makes a primitive of a function that treats all entries of its last axis alike."""
    primitive = Primitive(name)
    primitive.def_impl(function)
    primitive.def_abstract_eval(lambda x, **_: jax.core.ShapedArray(shape(x.shape), x.dtype))
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))

    def batched(
        args: Sequence[jax.Array], axes: Sequence[int], **params: object
    ) -> tuple[jax.Array, int]:
        result = primitive.bind(jnp.moveaxis(args[0], axes[0], -1), **params)
        return result, result.ndim - 1

    batching.primitive_batchers[primitive] = batched
    return primitive


def _sum_by_micro_batch(x: jax.Array, *, segments: tuple[int, ...], cutting: Cutting) -> jax.Array:
    parts, numbers = cutting.parts(), np.zeros(len(x), "int32")
    for number, part in enumerate(parts):
        numbers[part.positions(Along(0, segments))] = number
    return jax.ops.segment_sum(x, numbers, len(parts))[numbers]


# Gives each row the sum of all rows of its micro-batch. That is its own transpose.
micro_batch_sum = _define("micro_batch_sum", _sum_by_micro_batch, lambda shape: shape)
ad.deflinear2(micro_batch_sum, lambda x, _, **params: [micro_batch_sum.bind(x, **params)])

# Gives the moments of all rows, from those of each.
pooled_moments = _define("pooled_moments", moments.pool, lambda s: s[1:])
