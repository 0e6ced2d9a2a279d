"""Rules for the fused kernels that Keras picks by itself on a GPU or a TPU."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from keras_accum.backend.jax import devices
from keras_accum.backend.jax.classify.table import Link, linked
from keras_accum.backend.jax.graph.forms import Combined, Form, MicroBatch
from keras_accum.backend.jax.graph.ops import Op

# Where cuDNN's attention has its bias, among its inputs and among its gradients.
_BIAS = 3


@linked("dot_product_attention_fwd_wrapper dot_product_attention_bwd_wrapper")
def fused_attention(op: Op) -> Iterator[Link]:
    """Cuts cuDNN's attention, unless it has dropout. A shared bias gets a summed gradient."""
    rows, bias_gradient = op.ins[0].shape[:1], op.outs[_BIAS:]
    axes: list[int | Combined | None] = [
        0 if value.shape[:1] == rows else None for value in op.values
    ]
    if bias_gradient and axes[-1] is None:
        axes[-1] = Combined.SUM
    is_plain = not (op.params["dropout_rate"] or op.params.get("score_mod"))
    has_plain_inputs = all(value.shape[:1] in (rows, (0,), (1,)) for value in op.ins)
    if is_plain and has_plain_inputs and None not in axes[len(op.ins) :]:
        yield Link(axes, lambda _, part, *args: _by_heads(op, part, args))


def _by_heads(op: Op, part: MicroBatch, args: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Shares the heads out over the mesh's other axes, as the kernel cannot do within a loop."""
    others = {name: n for name, n in devices.mesh_shape().items() if name != part.mesh_axis}
    if not (part.mesh_axis and others):
        return op.bind(*args)
    # The bias and the softmax's statistics have their heads second in either layout.
    usual = 1 if op.params["layout"] else 2
    biases = [op.ins[_BIAS], *op.outs[_BIAS:]]
    heads = {v: usual if len(v.shape) == 4 and v not in biases else 1 for v in op.values}
    heads = {value: axis for value, axis in heads.items() if len(value.shape) > 2}
    if any(value.shape[axis] % math.prod(others.values()) for value, axis in heads.items()):
        heads = {}
    specs = [jax.P(*[None] * heads[v], tuple(others)) if v in heads else jax.P() for v in op.values]
    count = len(op.ins)
    return devices.on_each(
        lambda *shares: [*op.bind(*shares)], others, specs[:count], specs[count:]
    )(*args)


@linked("rnn_fwd")
def fused_lstm(op: Op) -> Iterator[Link]:
    """Cuts cuDNN's LSTM, whose states have their rows second. `Graph` drops its workspace."""
    if len(op.outs) == 3 and not op.params["dropout"]:
        yield Link([0, 1, 1, None, 0, 0, 1, 1])


@linked("rnn_bwd")
def fused_lstm_gradient(op: Op) -> Iterator[Link]:
    if len(op.ins) == 9:
        yield Link([0, 1, 1, 0, 1, 1, None, 0, 0, 0, 1, 1, Combined.SUM])


@linked("pallas_call")
def pallas_kernel(op: Op) -> Iterator[Link]:
    """Cuts the axes that `vmap` has added to a kernel's grid, as for a TPU's attention."""
    grid = op.params["grid_mapping"]
    for dimension in () if grid.num_dynamic_grid_bounds else grid.vmapped_dims:
        axes = [_axes_moved_by(block, dimension) for block in grid.block_mappings]
        has_all_results = all(axes[grid.num_inputs :])
        if has_all_results and all(moved is not None and len(moved) < 2 for moved in axes):
            cut = [None] * grid.num_index_operands + [moved[0] if moved else None for moved in axes]

            def run(
                forms: Sequence[Form], part: MicroBatch, *args: jax.Array, at: int = dimension
            ) -> Sequence[jax.Array]:
                return op.bind(*args, **_resized_kernel(op, at, forms, part))

            yield Link(cut, run)


def _axes_moved_by(block: Any, dimension: int) -> list[int] | None:
    """Returns the axes along which a grid's index picks one entry, or None if it does more."""
    index_map = block.index_map_jaxpr.jaxpr
    index = index_map.invars[dimension]
    if any(atom is index for equation in index_map.eqns for atom in equation.invars):
        return None
    axes = [axis for axis, atom in enumerate(index_map.outvars) if atom is index]
    return axes if all(not hasattr(block.block_shape[a], "block_size") for a in axes) else None


def _resized_kernel(
    op: Op, dimension: int, forms: Sequence[Form], part: MicroBatch
) -> dict[str, object]:
    def resized(aval: jax.core.ShapedArray, form: Form) -> jax.core.ShapedArray:
        return aval.update(shape=part.shape(aval.shape, form))

    grid = op.params["grid_mapping"]
    blocks = tuple(
        dataclasses.replace(block, array_aval=resized(block.array_aval, form))
        for block, form in zip(grid.block_mappings, forms[grid.num_index_operands :], strict=True)
    )
    lengths = tuple(part.length(n) if i == dimension else n for i, n in enumerate(grid.grid))
    return {
        "grid_mapping": dataclasses.replace(grid, grid=lengths, block_mappings=blocks),
        "out_avals": tuple(map(resized, op.params["out_avals"], forms[len(op.ins) :])),
    }
