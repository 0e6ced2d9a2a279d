"""Keeps a comparison with a maximum right, though a later loop may round a tensor differently.

The gradient of a maximum goes to the entries that equal it. If those were computed anew and came
out a bit lower, none would. So the first loop notes each micro-batch's maximum in a table.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from keras_accum.backend.jax.graph.forms import Combined, Cutting, MicroBatch
from keras_accum.backend.jax.graph.ops import Op, Value

_WAYS = {"reduce_max": Combined.MAX, "reduce_min": Combined.MIN}
_MOVING = ("reshape", "broadcast_in_dim", "stop_gradient")


def compared_with(op: Op) -> tuple[int, Op] | None:
    """Finds an input that the op tests for equality with its own extreme over the rows."""
    if op.name != "eq" or not jnp.issubdtype(op.ins[0].aval.dtype, jnp.floating):
        return None
    for position, value in enumerate(op.ins):
        source = op.ins[1 - position].op
        while source and source.name in _MOVING:
            source = source.ins[0].op
        is_extreme = source and source.cut and source.outs[0].form is _WAYS.get(source.name, False)
        if source and source.cut and op.cut and is_extreme and source.ins[0] is value:
            return (position, source) if source.cut.forms[0] == op.cut.forms[position] else None
    return None


class Table:
    """The extremes that one reduction finds in each micro-batch."""

    def __init__(self, reduction: Op, cutting: Cutting) -> None:
        self._reduction, self._cutting, self.way = reduction, cutting, _WAYS[reduction.name]
        aval = reduction.outs[0].aval
        self.value = Value(aval.update(shape=(len(cutting.parts()), *aval.shape)), reduction)

    def note(self, part: MicroBatch, extreme: jax.Array) -> list[jax.Array]:
        neutral = -np.inf if self.way is Combined.MAX else np.inf
        table = jnp.full(self.value.shape, neutral, extreme.dtype)
        return [lax.dynamic_update_index_in_dim(table, extreme, self._number(part), 0)]

    def restore(
        self, part: MicroBatch, tensor: jax.Array, table: jax.Array, overall: jax.Array
    ) -> list[jax.Array]:
        """Gives the micro-batch's extremes the very values that the first loop saw."""
        noted = lax.dynamic_index_in_dim(table, self._number(part), keepdims=False)
        noted = jnp.where(noted == self.way.value(table), overall, noted)
        anew, noted = (
            jnp.expand_dims(each, self._reduction.params["axes"])
            for each in (self._reduction.bind(tensor)[0], noted)
        )
        return [jnp.where(tensor == anew, noted, tensor)]

    def _number(self, part: MicroBatch) -> jax.Array:
        share, size = self._cutting.units // self._cutting.devices, self._cutting.size
        return part.start // share * -(-share // size) + part.start % share // size
