"""Lets the parts of a sum go through linear ops before they are added up."""

from collections.abc import Collection

import jax.numpy as jnp

from keras_accum.backend.jax.graph.forms import Combined, Cut
from keras_accum.backend.jax.graph.ops import Graph, Op, Value

# Linear in all of their inputs together.
_LINEAR = frozenset(
    """add add_any broadcast_in_dim concatenate convert_element_type copy neg pad reduce_sum reshape
    rev slice squeeze stack sub transpose""".split()  # noqa: SIM905
)
# Linear in any one of these inputs, while the others are whole.
_LINEAR_IN_ONE = {"mul": (0, 1), "dot_general": (0, 1), "div": (0,)}
# A total with fewer entries costs too little to be worth moving.
_SMALL = 256


def _linear_cut(op: Op, sums: Collection[Value]) -> Cut | None:
    summed = [i for i, value in enumerate(op.ins) if value in sums]
    if op.cut or not (summed and op.may_be_cut):
        return None
    if not all(jnp.issubdtype(value.aval.dtype, jnp.floating) for value in op.values):
        return None
    if op.name in _LINEAR:
        return Cut((Combined.SUM,) * len(op.values))
    if len(summed) == 1 and summed[0] in _LINEAR_IN_ONE.get(op.name, ()):
        return Cut((*(Combined.SUM if i in summed else None for i in range(2)), Combined.SUM))
    return None


def pass_all(graph: Graph, given: Collection[Value]) -> set[Value]:
    """Cuts each linear op on a sum, in a body that cannot wait for one. Returns all the sums."""
    sums = set(given)
    for op in graph.ops:
        op.cut = op.cut or _linear_cut(op, sums)
        sums.update(value for value in op.outs if value.form is Combined.SUM)
    return sums


def pass_to_smaller(graph: Graph) -> None:
    """Cuts linear ops on sums wherever a loop then carries less.

    So a shared weight has one total, and LoRA's totals have the size of its factors.
    """
    sums, cuts = _linear_paths(graph)
    carried = _least_carried(graph, sums, cuts)
    for op, cut in cuts.items():
        if all(v.form is Combined.SUM and carried[v] < v.size for v in sums.intersection(op.ins)):
            op.cut = cut


def _linear_paths(graph: Graph) -> tuple[set[Value], dict[Op, Cut]]:
    """Returns the large sums and all that is linear in them, with the cuts that would pass it."""
    sums, cuts = set[Value](), dict[Op, Cut]()
    of_rows = {value for value in graph.ins if value.rows}
    for op in graph.ops:
        # Any other operand must not make the loop wait, or count in the first part alone.
        others = set(op.ins) - sums
        is_free = not (others if op.name in _LINEAR else others & of_rows)
        if is_free and (cut := _linear_cut(op, sums)):
            cuts[op] = cut
            sums.update(op.outs)
        elif any(value.form is Combined.SUM and value.size >= _SMALL for value in op.outs):
            sums.update(value for value in op.outs if value.form is Combined.SUM)
        if of_rows.intersection(op.ins):
            of_rows.update(op.outs)
    return sums, cuts


def _least_carried(graph: Graph, sums: set[Value], passing: Collection[Op]) -> dict[Value, float]:
    """Returns the fewest entries that a loop must carry for each sum."""
    carried: dict[Value, float] = {}
    for value in (value for op in reversed(graph.ops) for value in op.outs if value in sums):
        later = [
            carried[op.outs[0]] / sum(each in sums for each in op.ins)
            if op and op in passing
            else value.size
            for op in graph.readers[value]
        ]
        carried[value] = min(value.size, sum(later))
    return carried
