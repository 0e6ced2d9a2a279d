"""The rule for `Reshape`, which is a row op if no entry moves from one row into another.

`layout_after` is the arithmetic. The rest finds the axis that gets the rows, and makes the nodes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_accum.backend.tensorflow.classify import pairs
from keras_accum.backend.tensorflow.classify.call import Call
from keras_accum.backend.tensorflow.classify.counting import IN_LOOP
from keras_accum.backend.tensorflow.classify.endings import row_op, run_whole
from keras_accum.backend.tensorflow.classify.notation import table
from keras_accum.backend.tensorflow.classify.values import Pair, PartialShape, Pointer, Value
from keras_accum.backend.tensorflow.graph.traced_ops import Substitute
from keras_accum.plan import sizes
from keras_accum.plan.errors import Unproven
from keras_accum.plan.nodes import Port
from keras_accum.plan.sizes import Dim, Segment, Size


def layout_after(
    old: Sequence[Dim],
    old_axis: int,
    new: Sequence[Any],
    new_axis: int,
    divide: Callable[[Dim, Dim], Dim],
) -> Dim:
    """Returns the length and the layout of the axis that has the rows after a reshape.

    For example, `(2, rows, 6)` to `(-1, 3)` gives two stretches, each with two entries for a row.
    It raises `Unproven` if the rows would not stay apart.

    Args:
        old: The shape before, whose rows lie on `old_axis`.
        new: The shape after, with None for a length that is not known.
        divide: Returns how many entries of a width so many elements fill.
    """
    segments, written = _with_axes_ahead(old, old_axis, new, new_axis), new[new_axis]
    if sizes.grows(written) and len(segments) == 1:
        inner = sizes.quotient(written, segments[0].outer * Size.of(segments[0].group))
        if inner is None or sizes.grows(inner):
            raise Unproven
        return sizes.laid_out([segments[0]._replace(inner=inner)])
    before, after = _widths(old, old_axis, new, new_axis)
    rows = sizes.laid_out(
        segment._replace(inner=divide(segment.inner * before, after)) for segment in segments
    )
    if sizes.grows(written) and rows != written:
        raise Unproven
    return rows


def _with_axes_ahead(
    old: Sequence[Dim], old_axis: int, new: Sequence[Any], new_axis: int
) -> tuple[Segment, ...]:
    """Repeats the rows' layout for the axes that no longer lie ahead of them, or the reverse."""
    if None in new[:new_axis]:
        raise Unproven
    segments = sizes.segments_of(old[old_axis]) or ()
    before, after = sizes.product(old[:old_axis]), sizes.product(new[:new_axis])
    if (
        len(segments) == 1
        and (outer := sizes.quotient(before * segments[0].outer, after)) is not None
    ):
        return (segments[0]._replace(outer=outer),)
    if len(segments) > 1 and isinstance(repeats := sizes.quotient(before, after), int):
        return segments * repeats
    raise Unproven


def _widths(
    old: Sequence[Dim], old_axis: int, new: Sequence[Any], new_axis: int
) -> tuple[Dim, Dim]:
    """Returns the elements in one entry of the rows' axis, before and after."""
    if None in new[new_axis + 1 :]:
        raise Unproven
    return sizes.product(old[old_axis + 1 :]), sizes.product(new[new_axis + 1 :])


def reshape(call: Call) -> list[Value]:
    value, target = call.inputs[0], _target(call)
    shape = _resolved(call, value.shape, target)
    if value.axis is None:
        return [value] if tuple(shape) == value.shape else run_whole(call, [shape])
    if Pair.of(value) and pairs.may_cut(call) and (results := _with_other_ones(call, shape)):
        return results
    try:
        with call.builder.attempt():
            axis = _axis_of_rows(call, target)
            shape[axis], part = _rows(call, [*shape[:axis], target[axis], *shape[axis + 1 :]], axis)
    except Unproven:
        return run_whole(call, [shape])
    if tuple(shape) == value.shape and axis == value.axis:
        return [value]
    pointer = _pointer_after(value, shape)
    part = part or call.views.part_for(value, pointer)
    ports = part, call.counting.of(_for_micro_batch(target, shape, axis), IN_LOOP, local_at=[axis])
    action = None if call.inputs[1].dtype == tf.int32 else Substitute(tf.reshape)
    (result,) = row_op(call, ports, [shape], [axis], action)
    return [result.with_pointer(pointer if part is value.inside else None)]


def _target(call: Call) -> list[Dim]:
    """Returns the shape that is asked for, in which at most one axis of a pair grows."""
    value, may_cut = call.inputs[0], pairs.may_cut(call)
    if may_cut and value.has_rows and not Pair.of(value):
        call.inputs = [value, call.views.counted_as_rows(call.inputs[1])]
    target = call.sizes(1)
    growing = sizes.growing_axes(target)
    if not (may_cut and Pair.of(value) and len(growing) > 1):
        return target
    cut = growing[-1 if value.axis else 0]
    return [dim if i == cut else call.counting.uncut(dim) for i, dim in enumerate(target)]


def _resolved(call: Call, shape: Sequence[Dim] | None, target: Sequence[Dim]) -> list[Any]:
    """Returns the shape that a reshape gives. A number that is no size may be the -1."""
    if -1 not in target:
        return [dim if all(s.is_size for s in sizes.symbols_of([dim])) else None for dim in target]
    rest = None
    if shape is not None:
        pair = sizes.product(shape), sizes.product(dim for dim in target if dim != -1)
        rest = sizes.quotient(*pair)
        if rest is None and not any(map(sizes.grows, pair)) and sizes.symbols_of(pair):
            rest = call.counting.derived("rest", _divided, pair, tf.int32)
    return [rest if dim == -1 else dim for dim in target]


def _axis_of_rows(call: Call, target: list[Dim]) -> int:
    """Returns the one axis whose length counts rows, or else that of the -1."""
    growing = sizes.growing_axes(target)
    if len(growing) == 1 and sizes.segments_of(target[growing[0]]):
        return growing[0]
    if not growing and -1 in target:
        return target.index(-1)
    if not sizes.symbols_of(target):
        call.views.reject_constant(call.inputs[0].rows)
    raise Unproven


def _rows(call: Call, shape: list[Any], axis: int) -> tuple[Dim, Port | None]:
    """Returns the result's rows, and the input's part if the shape counts another group of them."""
    value = call.inputs[0]
    assert value.axis is not None
    shapes = value.dims, value.axis, shape, axis
    ours, written = _with_axes_ahead(*shapes), sizes.segments_of(shape[axis]) or ()
    if len(ours) == len(written) == 1 == ours[0].outer and ours[0].group is not written[0].group:
        return shape[axis], call.views.realigned(value, shape[axis], _widths(*shapes))
    return layout_after(*shapes, functools.partial(_per_row, call)), None


def _per_row(call: Call, elements: Dim, width: Dim) -> Dim:
    """Returns how many entries of this width a row fills. If need be, each run checks that."""
    if (exact := sizes.quotient(elements, width)) is not None:
        return exact
    if not sizes.symbols_of([elements, width]):
        raise Unproven
    claim = "a reshape does not put the end of one row and the start of the next together"
    call.counting.assume(claim, lambda a, b: tf.equal(a % tf.maximum(b, 1), 0), [elements, width])
    return call.counting.derived("per row", _divided, [elements, width], tf.int32, typical=1)


def _divided(elements: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
    return elements // tf.maximum(width, 1)


def _for_micro_batch(target: Sequence[Dim], shape: PartialShape, axis: int) -> list[Dim]:
    """Returns the shape to ask for in a loop. A constant one lets TensorFlow infer more."""
    dims = [written if dim is None else dim for written, dim in zip(target, shape, strict=True)]
    if all(isinstance(dim, int) and dim > 0 for i, dim in enumerate(dims) if i != axis):
        dims[axis] = -1
    return dims


def _pointer_after(value: Value, shape: PartialShape) -> Pointer | None:
    """Returns the pointer of the result. One in a column needs that to stay on the last axis."""
    pointer = value.pointer
    if not pointer or pointer.axis is None:
        return pointer
    is_last = pointer.axis == value.rank - 1 and shape[-1] == value.dims[-1]
    return pointer._replace(axis=len(shape) - 1) if is_last else None


def _with_other_ones(call: Call, shape: Sequence[Any]) -> list[Value] | None:
    """Reshapes a pair by axes of length 1 alone, in a way that can be cut along either axis."""
    value = call.inputs[0]
    ours, theirs = ([dim for dim in dims if dim != 1] for dims in (value.dims, shape))
    if len(ours) != len(theirs) or None in theirs:
        return None
    if not all(map(call.counting.are_equal, ours, theirs)):
        return None

    def reshaped(tensor: tf.Tensor) -> tf.Tensor:
        if ones := [i for i, dim in enumerate(value.dims) if dim == 1]:
            tensor = tf.squeeze(tensor, ones)
        new = (i for i, dim in enumerate(shape) if dim == 1)
        return functools.reduce(tf.expand_dims, new, tensor)

    return pairs.rewritten(call, reshaped, [value])


RULES = table({reshape: "Reshape"})
