"""Rules for ops whose entries follow from their positions: ranges and random numbers."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from keras_accum.backend.jax.classify.table import Link, linked
from keras_accum.backend.jax.graph.forms import Along, MicroBatch
from keras_accum.backend.jax.graph.ops import Op


def _positions(part: MicroBatch, shape: Sequence[int], form: Along, axis: int) -> jax.Array:
    """Returns each entry's position along an axis of the whole tensor."""
    along_axis = part.positions(form) if axis == form.axis else lax.iota("int32", shape[axis])
    return lax.broadcast_in_dim(along_axis, part.shape(shape, form), [axis])


@linked("iota")
def iota(op: Op) -> list[Link]:
    dtype, shape, axis = (op.params[name] for name in ("dtype", "shape", "dimension"))

    def run(forms: Sequence[Along], part: MicroBatch) -> list[jax.Array]:
        return [_positions(part, shape, forms[0], axis).astype(dtype)]

    return [Link([cut_axis], run) for cut_axis in range(len(shape))]


@linked("random_bits random_split")
def draw(op: Op) -> list[Link]:
    """Has each part draw the large batch's own numbers, since Threefry hashes their positions."""
    key, result = op.ins[0].aval, op.outs[0].aval

    def run(forms: Sequence[Along], part: MicroBatch, key: jax.Array) -> list[jax.Array]:
        flat = sum(
            _positions(part, result.shape, forms[1], axis).astype("uint32")
            * np.uint32(math.prod(result.shape[axis + 1 :]))
            for axis in range(result.ndim)
        )
        high, low = threefry2x32_p.bind(*jax.random.key_data(key), jnp.zeros_like(flat), flat)
        if op.name == "random_split":
            return [jax.random.wrap_key_data(jnp.stack([high, low], -1), impl="threefry2x32")]
        if op.params["bit_width"] == 64:
            return [high.astype(result.dtype) << 32 | low.astype(result.dtype)]
        return [(high ^ low).astype(result.dtype)]

    with op.equation.ctx.manager:
        by_position = str(key.dtype) == "key<fry>" and jax.config.jax_threefry_partitionable
    is_proved = by_position and not key.shape and result.size < 2**32
    return [Link([None, axis], run) for axis in range(result.ndim) if is_proved]
