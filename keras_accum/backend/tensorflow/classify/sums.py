"""Combines the micro-batches' parts of a result, and follows sums through linear ops."""

import dataclasses
from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from keras_accum.backend.tensorflow.classify.call import Call, Shapes
from keras_accum.backend.tensorflow.classify.values import (
    Fact,
    Pair,
    PartialShape,
    Value,
    Wholeness,
)
from keras_accum.backend.tensorflow.classify.views import refined
from keras_accum.backend.tensorflow.graph import op_table
from keras_accum.backend.tensorflow.graph.totals import Reduced, Rounding, wide
from keras_accum.plan import sizes
from keras_accum.plan.errors import Unproven
from keras_accum.plan.nodes import Port
from keras_accum.plan.report import Reason


@dataclasses.dataclass(frozen=True)
class SumOverRows(Fact):
    """The value is linear in a sum over the rows, provided that these nodes are verbatim."""

    parts: Sequence[Port]


@dataclasses.dataclass(frozen=True)
class Unsummed(Fact):
    """The value is a sum of parts whose shapes differ, as they may in a held window.

    The gradient of the positions that a batch has used is one. Linear ops go on with each part,
    until the result has a shape that all batches share.
    """

    part: Port


def combined(
    call: Call,
    parts: Sequence[Port],
    shape: PartialShape | None,
    way: str = "Sum",
    like: tf.Tensor | tf.Variable | None = None,
) -> Value:
    """Combines the micro-batches' `parts` into the op's first result, or into a tensor `like`."""
    tensor = call.outputs[0] if like is None else like
    dtype, builder = tensor.dtype, call.builder
    value = Value(dtype, refined(shape, tensor, None), source=call)
    static = value.static_shape()
    if static is None or not (dtype.is_numeric or dtype.is_bool):
        raise Unproven
    way = "Any" if way == "Sum" and dtype.is_bool else way  # A scatter can add booleans.
    whole = builder.meet(Reduced(way, wide(dtype), static), *parts)
    if wide(dtype) != dtype:  # To round, and to overflow, as the large batch does.
        whole = builder.once(Rounding(dtype), whole, is_view=True)
    value = replace(value, whole=whole)
    value = _as_sum_of(call, value, parts) if way == "Sum" else value
    if any(map(sizes.grows, value.dims)) or sizes.axes_of_rows(value.dims) > 1:
        builder.note(Reason.WHOLE, whole, [value])
    is_of_pairs = call.makes_pairs or any(map(Pair.of, call.inputs))
    value = call.shared_out(call.views.with_symbols(value), is_of_pairs)
    # A pair's sum is small, and what follows from it may not be.
    return replace(value, wholeness=Wholeness.CHEAP) if is_of_pairs and value.ran_whole else value


def _as_sum_of(call: Call, value: Value, parts: Sequence[Port]) -> Value:
    is_uneven = call.builder.target.is_held and call.counting.varies(*value.dims)
    must_wait = is_uneven and len(parts) == 1 and value.dtype.is_floating
    return value.with_facts(SumOverRows(parts), Unsummed(parts[0]) if must_wait else None)


def on_each_part(call: Call, shapes: Shapes) -> list[Value] | None:
    """Runs a linear op on each part of a sum that cannot be added up yet, if it takes one."""
    unsummed = list(map(Unsummed.of, call.inputs))
    if len(shapes) != 1 or any(v.has_rows for v in call.inputs) or not _is_linear(call, Unsummed):
        return None
    pairs = zip(unsummed, call.inputs, strict=True)
    part = call.builder.row(call.copy, *(u.part if u else call.views.part(v) for u, v in pairs))
    dims = refined(shapes[0], call.outputs[0], None)
    of_part = call.views.with_symbols(Value(call.outputs[0].dtype, dims, inside=part))
    return [combined(call, [part], of_part.shape)] if dims is not None else None


def still_a_sum(call: Call) -> SumOverRows | None:
    """Follows a sum over rows through a linear op in the body of a `while`."""
    if call.builder.is_dry_run and _is_linear(call, SumOverRows):
        return SumOverRows([port for value in call.inputs for port in parts_of_sum(call, value)])
    return None


def _is_linear(call: Call, fact: type[Fact]) -> bool:
    """Whether the op has inputs with this fact, and is linear in them."""
    floats = [value for value in call.inputs if value.dtype.is_floating or value.dtype.is_complex]
    varying = [bool(fact.of(value)) for value in floats]
    return any(varying) and op_table.is_linear(call.type, varying, [v.is_zeros for v in floats])


def parts_of_sum(call: Call, value: Value) -> Sequence[Port]:
    """Returns the nodes that must be verbatim for a sum over rows to take this value in."""
    summed = SumOverRows.of(value)
    return summed.parts if summed else [call.views.part(value)]
