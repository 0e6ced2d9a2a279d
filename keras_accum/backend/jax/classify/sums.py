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
    own = [i for i, value in enumerate(op.ins) if value in sums]
    if op.cut or not (own and op.may_be_cut):
        return None
    if not all(jnp.issubdtype(value.aval.dtype, jnp.floating) for value in op.values):
        return None
    if op.name in _LINEAR:
        return Cut((Combined.SUM,) * len(op.values))
    if len(own) == 1 and own[0] in _LINEAR_IN_ONE.get(op.name, ()):
        return Cut((*(Combined.SUM if i in own else None for i in range(2)), Combined.SUM))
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
    sums: set[Value] = set()
    cuts: dict[Op | None, Cut] = {}
    of_rows = {value for value in graph.ins if value.rows}
    for op in graph.ops:
        # Any other operand must not make the loop wait, or count in the first part alone.
        others = [value for value in op.ins if value not in sums]
        is_free = not (others if op.name in _LINEAR else of_rows.intersection(others))
        if is_free and (cut := _linear_cut(op, sums)):
            cuts[op] = cut
        if op in cuts or any(v.form is Combined.SUM and v.size >= _SMALL for v in op.outs):
            sums.update(v for v in op.outs if op in cuts or v.form is Combined.SUM)
        if of_rows.intersection(op.ins):
            of_rows.update(op.outs)

    # The fewest entries that a loop must carry for each sum.
    carried: dict[Value, float] = {}
    for value in (value for op in reversed(graph.ops) for value in op.outs if value in sums):
        later = [
            carried[op.outs[0]] / sum(each in sums for each in op.ins)
            if op and op in cuts
            else value.size
            for op in graph.readers[value]
        ]
        carried[value] = min(value.size, sum(later))
    for op in graph.ops:
        own = [value for value in op.ins if value in sums]
        if op in cuts and all(v.form is Combined.SUM and carried[v] < v.size for v in own):
            op.cut = cuts[op]
