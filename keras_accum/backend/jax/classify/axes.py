"""Rules for ops that pass some axes through untouched, or reduce over one."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from keras_accum._support.aliases import Function
from keras_accum.backend.jax.classify.table import Link, axes_of, linked, resizing, rule
from keras_accum.backend.jax.graph.forms import Along, Combined, Cut, Form, MicroBatch
from keras_accum.backend.jax.graph.ops import Op


@linked(
    """abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic
    lt lt_to max min mul mulhi name ne neg nextafter not one_minus_square optimization_barrier or
    philox2x32 philox4x32 polygamma polynomial population_count pow random_clone random_fold_in
    random_gamma_grad random_seed random_wrap real reduce_precision regularized_incomplete_beta rem
    round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi
    sqrt square stage stop_gradient sub tan tanh tanpi threefry2x32 threefry4x32 xla_metadata_value
    xor zeta"""
)
def alike(op: Op, but: Sequence[int] = (), run: Function | None = None) -> Iterator[Link]:
    """Links each axis to itself. A scalar, or a length of 1 that is broadcast, stays whole."""
    for axis in axes_of(op.outs[0], but):
        length = (op.outs[0].shape[axis],)
        yield Link([axis if v.shape[axis : axis + 1] == length else None for v in op.values], run)


linked("cumsum cumprod cummax cummin cumlogsumexp split top_k")(
    lambda op: alike(op, [op.params["axis"]])
)
linked("concatenate sort")(lambda op: alike(op, [op.params["dimension"]]))
linked("approx_top_k")(
    lambda op: alike(op, [op.params["reduction_dimension"] % len(op.ins[0].shape)])
)
linked("rev")(lambda op: alike(op, op.params["dimensions"]))
linked("tile")(lambda op: alike(op, [a for a, n in enumerate(op.params["reps"]) if n != 1]))
linked("pad")(
    lambda op: alike(op, [a for a, p in enumerate(op.params["padding_config"]) if any(p)])
)
linked("device_put")(lambda op: alike(op, run=lambda _, __, x: [x]) if len(op.ins) == 1 else ())


def leading(op: Op, count: int) -> list[Link]:
    """Links the first `count` axes of all values, which are those of a batch."""
    return [Link([axis] * len(op.values)) for axis in range(count)]


linked("bitcast_convert_type random_unwrap")(
    lambda op: leading(op, min(len(value.shape) for value in op.values))
)
linked("random_bits random_gamma random_poisson random_split")(
    lambda op: leading(op, len(op.ins[0].shape))
)
linked("fft")(lambda op: leading(op, len(op.ins[0].shape) - len(op.params["fft_lengths"])))
linked("lu_pivots_to_permutation tridiagonal_solve")(
    lambda op: leading(op, len(op.ins[0].shape) - 1)
)
linked(
    """cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd
    triangular_solve tridiagonal"""
)(lambda op: leading(op, len(op.ins[0].shape) - 2))


@linked("triangular_solve")
def right_hand_sides(op: Op) -> list[Link]:
    axis = len(op.ins[1].shape) - (1 if op.params["left_side"] else 2)
    return [Link([None, axis, axis])]


@linked("sharding_constraint")
def constraint(op: Op) -> Iterator[Link]:
    """Within a device's own loop, only the mesh's other axes are left to shard over."""

    def run(forms: Sequence[Along], part: MicroBatch, x: jax.Array) -> Sequence[jax.Array]:
        spec = getattr(op.params["sharding"], "spec", ())
        names = [entry if isinstance(entry, tuple) else (entry,) for entry in spec]
        left = [
            tuple(n for n in entry if isinstance(n, str) and n != part.mesh_axis) for entry in names
        ]
        kept = [None if axis == forms[0].axis else entry or None for axis, entry in enumerate(left)]
        if not any(kept):
            return [x]
        mesh = jax.sharding.get_abstract_mesh() if part.mesh_axis else op.params["sharding"].mesh
        return [lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P(*kept)))]

    return alike(op, run=run)


@linked("transpose")
def transpose(op: Op) -> list[Link]:
    return [Link([old, new]) for new, old in enumerate(op.params["permutation"])]


@linked("stack")
def stack(op: Op) -> list[Link]:
    kept = axes_of(op.outs[0], [op.params["axis"]])
    return [Link([*[old] * len(op.ins), new]) for old, new in enumerate(kept)]


@linked("broadcast_in_dim")
def broadcast(op: Op) -> list[Link]:
    pairs = enumerate(op.params["broadcast_dimensions"])
    source = {new: old for old, new in pairs if op.ins[0].shape[old] > 1}
    return [Link([source.get(new), new], resizing(op, "shape")) for new in axes_of(op.outs[0])]


@linked("tile")
def tile_of_one(op: Op) -> list[Link]:
    ones = [axis for axis, length in enumerate(op.ins[0].shape) if length == 1]
    return [Link([None, axis], resizing(op, "reps")) for axis in ones]


@linked("empty empty2")
def empty(op: Op) -> list[Link]:
    aval = op.outs[0].aval

    def run(forms: Sequence[Form], part: MicroBatch) -> list[jax.Array]:
        return [jnp.zeros(part.shape(aval.shape, forms[0]), aval.dtype)]

    return [Link([axis], run) for axis in axes_of(op.outs[0])]


@linked("squeeze unstack argmax argmin reduce reduce_xor")
@linked("reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or")
def reduction(op: Op) -> Iterator[Link]:
    gone = op.params.get("axes", op.params.get("dimensions"))
    gone = [op.params["axis"]] if gone is None else gone
    for new, old in enumerate(axes_of(op.ins[0], gone)):
        yield Link([*(old if value.shape else None for value in op.ins), *[new] * len(op.outs)])
    ways = {"sum": Combined.SUM, "prod": Combined.PRODUCT, "max": Combined.MAX, "min": Combined.MIN}
    if op.ins[0].aval.dtype == bool:
        ways |= {"or": Combined.MAX, "and": Combined.MIN}
    if op.name.startswith("reduce_") and (way := ways.get(op.name.removeprefix("reduce_"))):
        yield from (Link([axis, way]) for axis in gone)


@linked("dot_general")
def product(op: Op) -> list[Link]:
    (left, right), (left_batch, right_batch) = op.params["dimension_numbers"]
    kept = [
        *zip(left_batch, right_batch, strict=True),
        *((axis, None) for axis in axes_of(op.ins[0], [*left, *left_batch])),
        *((None, axis) for axis in axes_of(op.ins[1], [*right, *right_batch])),
    ]
    summed = [Link([*pair, Combined.SUM]) for pair in zip(left, right, strict=True)]
    return [Link([*pair, new]) for new, pair in enumerate(kept)] + summed


@linked("conv_general_dilated")
def convolution(op: Op) -> Iterator[Link]:
    image, kernel, result = op.params["dimension_numbers"]

    def with_channels_last(
        _: object, __: MicroBatch, x: jax.Array, weights: jax.Array
    ) -> list[jax.Array]:
        """Runs it in the layout of XLA's fast CPU kernels, which XLA would not pick in a loop."""
        x = lax.transpose(x, (image[0], *image[2:], image[1]))
        weights = lax.transpose(weights, (*kernel[2:], kernel[1], kernel[0]))
        last = x.ndim - 1
        layout = (0, last, *range(1, last))
        numbers = lax.ConvDimensionNumbers(layout, (last, last - 1, *range(last - 1)), layout)
        (y,) = op.bind(x, weights, dimension_numbers=numbers)
        return [lax.transpose(y, np.argsort((result[0], *result[2:], result[1])))]

    run = with_channels_last if jax.default_backend() == "cpu" else None
    if op.params["batch_group_count"] == 1:
        yield Link([image[0], None, result[0]], run)
    if op.params["feature_group_count"] == 1:
        yield Link([image[1], kernel[1], Combined.SUM], run)
    if op.params["batch_group_count"] == op.params["feature_group_count"] == 1:
        yield Link([None, kernel[0], result[1]], run)


@linked("reduce_window reduce_window_sum reduce_window_max reduce_window_min")
@linked("select_and_scatter select_and_scatter_add select_and_gather_add")
def pooling(op: Op) -> Iterator[Link]:
    names = "window_dimensions", "window_strides", "base_dilation", "window_dilation"
    wide = [a for name in names for a, n in enumerate(op.params.get(name, ())) if n != 1]
    return alike(op, wide + [a for a, margins in enumerate(op.params["padding"]) if any(margins)])


linked("pooled_moments")(lambda _: [Link([0, Combined.POOLED])])


@rule("micro_batch_sum")
def micro_batch_sum(op: Op, _: int, form: Along) -> Iterator[Cut]:
    if form == Along(0, op.params["segments"]):
        yield Cut((form, form), lambda _, x: [jnp.broadcast_to(x.sum(0), x.shape)])
