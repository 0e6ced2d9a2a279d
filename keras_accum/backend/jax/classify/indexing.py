"""Rules for ops that read or write at indices that are tensors."""

import functools
import graphlib
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax import lax

from keras_accum._support.aliases import Function
from keras_accum._support.iteration import reach
from keras_accum.backend.jax.classify.axes import alike
from keras_accum.backend.jax.classify.table import Link, axes_of, linked, resizing
from keras_accum.backend.jax.graph.forms import Combined, MicroBatch
from keras_accum.backend.jax.graph.ops import Op, Value

# An index that takes more ops than this is not worth computing while planning.
_MOST_FOLDED = 64


@linked("dynamic_slice")
def dynamic_slice(op: Op) -> list[Link]:
    """Links the axes that the slice takes in full, since it can only start at 0 on those."""
    return [link for link in alike(op, run=resizing(op, "slice_sizes")) if link.axes[0] is not None]


linked("dynamic_update_slice")(lambda op: [link for link in alike(op) if link.axes[1] is not None])


@linked("gather")
def gather(op: Op) -> Iterator[Link]:
    for table, index, block, run in _indexed(op, op.outs[0]):
        yield Link([table, index, block], resizing(op, "slice_sizes", 0) if index is None else run)


@linked("scatter scatter-add scatter-sub scatter-mul scatter-max scatter-min")
def scatter(op: Op) -> Iterator[Link]:
    for table, index, block, run in _indexed(op, op.ins[2]):
        if table is not None:
            yield Link([table, index, block, table], run)
        elif op.name in ("scatter-add", "scatter-sub"):
            yield Link([Combined.SUM, index, block, Combined.SUM])
        elif op.name in ("scatter-max", "scatter-min"):
            yield Link([None, index, block, Combined[op.name[-3:].upper()]])


def _indexed(op: Op, block: Value) -> Iterator[tuple[int | None, int | None, int, Function | None]]:
    """Yields the axes that go together in the table, the indices and the block of slices."""
    table, indices = op.ins[:2]
    windows, dropped, addressed, table_batch, index_batch = op.params["dimension_numbers"]
    paired = dict(zip(index_batch, table_batch, strict=True))
    for index, axis in enumerate(axes_of(block, windows)):
        # As in `x[arange(rows), ids]`, where each row reads only from its own.
        for column, of_table in enumerate(addressed):
            is_alike = of_table in dropped and table.shape[of_table] == indices.shape[index] > 1
            if is_alike and index not in paired and _counts_along(indices, column, index):
                yield of_table, index, axis, functools.partial(_renumbered, op, column, index)
        yield paired.get(index), index, axis, None
    for of_table, axis in zip(axes_of(table, [*dropped, *table_batch]), windows, strict=True):
        if table.shape[of_table] == block.shape[axis]:
            yield of_table, None, axis, None


def _renumbered(
    op: Op,
    column: int,
    axis: int,
    _: object,
    __: MicroBatch,
    table: jax.Array,
    indices: jax.Array,
    *rest: jax.Array,
) -> Sequence[jax.Array]:
    """Runs the op with a column of its indices counting the micro-batch's rows."""
    numbers = lax.broadcasted_iota(indices.dtype, indices.shape[:-1], axis)
    return op.bind(table, indices.at[..., column].set(numbers), *rest)


def _counts_along(indices: Value, column: int, axis: int) -> bool:
    """Whether a column of the indices is known to hold each entry's position along an axis."""
    op = indices.op
    if op and op.name == "concatenate" and op.params["dimension"] == len(indices.shape) - 1:
        for piece in op.ins:
            if column < piece.shape[-1]:
                return _counts_along(piece, column, axis)
            column -= piece.shape[-1]
    known = _folded(indices)
    return known is not None and np.array_equal(
        known[..., column], np.indices(indices.shape[:-1])[axis]
    )


def _folded(value: Value) -> np.ndarray | None:
    """Computes a value that depends on no input."""

    def sources(value: Value) -> Sequence[Value]:
        return value.op.ins if value.op else ()

    needed = reach([value], sources)
    is_known = all(
        not each.op.has_effects
        if each.op
        else not isinstance(each.constant, jax.core.Tracer | None)
        for each in needed
    )
    if not is_known or len(needed) > _MOST_FOLDED:
        return None
    known = {each: each.constant for each in needed if not each.op}
    with jax.ensure_compile_time_eval():
        for each in graphlib.TopologicalSorter({v: sources(v) for v in needed}).static_order():
            if each.op and each not in known:
                results = each.op.bind(*map(known.get, each.op.ins))
                known.update(zip(each.op.outs, results, strict=True))
    return np.asarray(known[value])
