"""Ops that take a tensor's shape, move or repeat its axes, or make a tensor from a shape."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import tensorflow as tf

from keras_accum._support.aliases import Function
from keras_accum.backend.tensorflow.classify import pairs
from keras_accum.backend.tensorflow.classify.axes import Names, by_axes, moved, right_aligned
from keras_accum.backend.tensorflow.classify.call import Call, Rule
from keras_accum.backend.tensorflow.classify.counting import AS_BATCH, IN_LOOP, WHOLE, View
from keras_accum.backend.tensorflow.classify.endings import row_op, run_whole
from keras_accum.backend.tensorflow.classify.notation import table
from keras_accum.backend.tensorflow.classify.rules import lists, ragged
from keras_accum.backend.tensorflow.classify.values import (
    Pair,
    Pointer,
    TracedOp,
    Value,
    Wholeness,
    entries_array,
)
from keras_accum.backend.tensorflow.classify.views import Views
from keras_accum.backend.tensorflow.graph.traced_ops import Substitute
from keras_accum.plan import sizes
from keras_accum.plan.errors import Unproven
from keras_accum.plan.nodes import Port
from keras_accum.plan.sizes import Dim

# Taking shapes


def _of_shape(function: Function) -> Rule:
    def rule(call: Call) -> list[Value]:
        return [
            call.views.of_entries(entries_array(function(value.dims)), tensor.dtype, call)
            for value, tensor in zip(call.inputs, call.op.outputs, strict=True)
        ]

    return rule


def _aligned(views: Views, call: TracedOp) -> list[tuple[Dim, Dim]]:
    """Pairs the lengths in the two shapes that the op takes, as broadcasting does."""
    first, second = (list(views.entries(value).flat)[::-1] for value in call.inputs)
    return list(itertools.zip_longest(first, second, fillvalue=1))[::-1]


def broadcast_args(call: Call) -> list[Value]:
    shape = [call.counting.broadcast(*pair) for pair in _aligned(call.views, call)]
    return [call.views.of_entries(entries_array(shape), call.op.outputs[0].dtype)]


def was_broadcast(views: Views, call: TracedOp, side: int) -> list[tuple[Dim, bool | None]]:
    """Returns each length of one input of a `BroadcastGradientArgs`, and if it is stretched."""

    def answer(ours: Dim, theirs: Dim) -> bool | None:
        if ours == 1 or ours == theirs or theirs == 1 or isinstance(ours, int):
            return ours == 1 and theirs != 1
        fits = sizes.same_layout(ours, theirs) or views.counting.stretches_to(theirs, ours)
        return False if fits else None

    return [(pair[side], answer(pair[side], pair[1 - side])) for pair in _aligned(views, call)]


def broadcast_gradient_args(call: Call) -> list[Value]:
    views, results = call.views, []
    # One of the tensors may be whole, so that its shape fits only the other's true one.
    view = views.part if pairs.may_cut(call) else views.part_as_batch
    inside = call.builder.row(call.copy, *map(view, call.inputs), outputs=2, sizes=(0, 0))
    whole = (
        None
        if call.is_local
        else call.builder.once(call.copy, *map(views.whole, call.inputs), outputs=2)
    )
    for side, tensor in enumerate(call.op.outputs):
        answers = [answer for _, answer in was_broadcast(views, call, side)]
        if None not in answers:
            results.append(
                views.of_entries(
                    entries_array([i for i, yes in enumerate(answers) if yes]), tensor.dtype
                )
            )
            continue
        ports = Port(inside.node, side), whole and Port(whole.node, side)
        results.append(Value(tensor.dtype, None, None, *ports, is_local=call.is_local, source=call))
    return results


def concat_offset(call: Call) -> list[Value]:
    shapes = [call.sizes(i) for i in range(1, len(call.inputs))]
    (axis,) = call.axes(0, len(shapes[0]))
    starts = itertools.accumulate((shape[axis] for shape in shapes[:-1]), initial=0)
    offsets = [[start * (i == axis) for i in range(len(shapes[0]))] for start in starts]
    return [call.views.of_entries(entries_array(o), call.op.outputs[0].dtype) for o in offsets]


# Changing them


def _moving(
    call: Call, before: Names, after: Names, lengths: Mapping[str, Dim] | None = None
) -> list[Value]:
    return by_axes(
        call, [before], [after], pointers=moved(call, [0], before, after), lengths=lengths
    )


def expand_dims(call: Call) -> list[Value]:
    names: Names = list(range(call.inputs[0].rank))
    (axis,) = call.axes(1, len(names) + 1)
    return _moving(call, names, [*names[:axis], "n", *names[axis:]], lengths={"n": 1})


def squeeze(call: Call) -> list[Value]:
    rank = call.inputs[0].rank
    axes = [axis % rank for axis in call.attribute("squeeze_dims")]
    if not axes:
        if not (axes := _axes_of_one(call)):
            return call.inputs
        call.copy = Substitute(lambda tensor: tf.squeeze(tensor, axes))
    names = [None if i in axes else i for i in range(rank)]
    return _moving(call, names, [name for name in names if name is not None])


def _axes_of_one(call: Call) -> list[int]:
    """Returns the axes that have length 1 in the large batch. A micro-batch may have more."""
    dims = call.inputs[0].dims
    for dim in (dim for dim in dims if not isinstance(dim, int)):
        if not sizes.segments_of(dim):
            raise Unproven
        if not sizes.is_at_least(dim, 2):
            claim = "`squeeze` without axes gets more than one row"
            call.counting.assume(claim, lambda rows: tf.not_equal(rows, 1), [dim], WHOLE)
    return [i for i, dim in enumerate(dims) if dim == 1]


def transpose(call: Call) -> list[Value]:
    # `tape.jacobian` chooses its order at run time, to save the work if an axis has length 1.
    choice = call.inputs[1].made_by("Select", "SelectV2")
    if choice and call.inputs[1].constant is None and choice.inputs[0].entries is not None:
        claim = "a transposition has the usual order of its axes"
        for condition in choice.inputs[0].entries.flat:
            call.counting.assume(claim, lambda is_met: tf.equal(is_met, 0), [condition], WHOLE)
        call.inputs = [call.inputs[0], choice.inputs[2]]
    order = call.axes(1, call.inputs[0].rank)
    if order == sorted(order) and call.type == "Transpose":
        return call.inputs[:1]
    return _moving(call, sorted(order), order)


def bitcast(call: Call) -> list[Value]:
    ranks = call.inputs[0].rank, call.rank()
    names = [[*range(min(ranks)), None][:rank] for rank in ranks]
    return by_axes(call, names[:1], names[1:])


def tile(call: Call) -> list[Value]:
    value, multiples = call.inputs[0], call.sizes(1)
    shape = [dim * times for dim, times in zip(value.dims, multiples, strict=True)]
    if set(multiples) <= {1}:
        return [value]
    if _broadcasts_to_pair(call, multiples, shape):
        target = call.views.of_entries(entries_array(shape), tf.int32)
        return pairs.rewritten(call, tf.broadcast_to, [value, target])
    growing = sizes.growing_axes(multiples)
    if value.axis is not None and not growing:
        axis = value.axis
        shape[axis] = _repeated(value.rows, multiples[axis])
    elif not value.has_rows and len(growing) == 1 and sizes.segments_of(shape[growing[0]]):
        axis = growing[0]
    else:
        return run_whole(call, [shape])
    pointer = value.pointer
    if pointer and pointer.axis is not None and multiples[pointer.axis] != 1:
        pointer = None
    part = call.views.part_for(value, pointer)
    times = call.counting.of(multiples, IN_LOOP, call.inputs[1].dtype, local_at=growing)
    (result,) = row_op(call, [part, times], [shape], [axis])
    return [result.with_pointer(pointer)]


def _broadcasts_to_pair(call: Call, multiples: Sequence[Dim], shape: Sequence[Dim]) -> bool:
    is_broadcast = all(1 in pair for pair in zip(call.inputs[0].dims, multiples, strict=True))
    has_uncut = pairs.may_cut(call) and any(map(sizes.is_uncut, shape))
    return is_broadcast and (call.makes_pairs or has_uncut or pairs.is_large(call, shape))


def _repeated(rows: Dim, times: Dim) -> Dim:
    segments = sizes.segments_of(rows) or ()
    if times == 0 or (len(segments) > 1 and not isinstance(times, int)):
        raise Unproven
    if len(segments) > 1:
        return sizes.laid_out(segments * times)  # type: ignore[operator]
    return sizes.laid_out([segments[0]._replace(outer=segments[0].outer * times)])


def space_to_batch(call: Call) -> list[Value]:
    """Follows the shifted copies of the batch that a dilated convolution stacks and takes apart."""
    value, copies = call.inputs[0], int(call.constant(1).prod())
    if value.axis != 0:
        raise Unproven
    if call.type == "SpaceToBatchND":
        rows = _repeated(value.rows, copies)
    else:
        first, *others = sizes.segments_of(value.rows) or ()
        outer = sizes.quotient(first.outer, copies)
        one = sizes.quotient(value.rows, copies)
        if outer is not None and not others:
            rows = sizes.laid_out([first._replace(outer=outer)])
        elif one is None or (stretch := sizes.between(value.rows, 0, one)) is None:
            raise Unproven
        else:
            rows = stretch
        if sizes.segments_of(_repeated(rows, copies)) != sizes.segments_of(value.rows):
            raise Unproven
    if any(other.has_rows for other in call.inputs[1:]):
        raise Unproven
    shape = [rows, *[None] * (value.rank - 1)]
    return row_op(call, [call.views.part(each) for each in call.inputs], [shape], [0])


# Making tensors


def broadcast_to(call: Call) -> list[Value]:
    value, target = call.inputs[0], call.sizes(1)
    if tuple(target) == value.shape:
        return [value]
    before, after = right_aligned(value.rank), right_aligned(len(target))
    pointers = moved(call, [0], before, after)
    lengths = dict(zip(after, target, strict=True))
    return by_axes(
        call, [before, after], [after], shape_inputs=[1], lengths=lengths, pointers=pointers
    )


def from_shape(call: Call) -> list[Value]:
    names = range(len(call.sizes(0)))
    return by_axes(call, [names], [names], shape_inputs=[0])


def like(call: Call) -> list[Value]:
    if call.inputs[0].dtype == tf.variant:
        return lists.zeros_like(call)
    return [filled(call, call.inputs[0], tf.zeros if call.type == "ZerosLike" else tf.ones)]


def filled(call: Call, like: Value, fill: Callable[..., tf.Tensor]) -> Value:
    """Makes a tensor from the shape of `like` alone, so that no later loop needs `like` for it."""
    if ragged.RowSplits.of(like) and like.axis is None:
        raise Unproven

    if Pair.of(like) and pairs.may_cut(call):
        shape = call.views.of_entries(entries_array(like.dims), tf.int32)
        return pairs.rewritten(call, lambda dims: tf.fill(dims, fill((), like.dtype)), [shape])[0]

    def make(view: View) -> Port:
        shape = call.counting.of(list(like.dims), view)
        action = functools.partial(fill, dtype=like.dtype)
        return call.builder.compute(action, shape, sizes=(like.bytes(),))

    value = Value(like.dtype, like.dims, like.axis, is_local=like.is_local, source=call)
    if like.has_rows or any(symbol.inside for symbol in sizes.symbols_of(like.dims)):
        value = replace(value, inside=make(AS_BATCH if like.has_rows else IN_LOOP))
    if like.is_local:
        return value
    wholeness = Wholeness.NEEDS_LOOP if like.axis is None else Wholeness.CHEAP
    return replace(value, whole=make(WHOLE), wholeness=wholeness)


def range_(call: Call) -> list[Value]:
    if call.op.outputs[0].dtype not in (tf.int32, tf.int64):
        raise Unproven
    if pairs.may_cut(call):
        call.inputs = [call.inputs[0], call.views.counted_as_rows(call.inputs[1]), call.inputs[2]]
    (start,), (limit,), (step,) = (call.sizes(i) for i in range(3))
    if start != 0 and step == 1 and sizes.segments_of(limit - start):
        dtype, counting = call.op.outputs[0].dtype, call.counting
        ports = counting.positions(limit - start), counting.of(start, IN_LOOP, dtype)
        return row_op(call, ports, [[limit - start]], [0], lambda at, by: tf.cast(at, dtype) + by)
    is_count = start == 0 and not sizes.grows(step) and sizes.least(limit) is not None
    length = sizes.quotient(limit, step) if is_count else None
    if length is None or not sizes.segments_of(length) or not sizes.segments_of(limit):
        return run_whole(call, [[length]])
    (result,) = row_op(
        call, [call.views.part_as_batch(value) for value in call.inputs], [[length]], [0]
    )
    return [result.with_pointer(Pointer(length * step, stride=step))]


def one_hot(call: Call) -> list[Value]:
    names: Names = list(range(call.inputs[0].rank))
    axis = call.attribute("axis") % (len(names) + 1)
    lengths = {"d": call.sizes(1)[0]}
    return by_axes(call, [names], [[*names[:axis], "d", *names[axis:]]], lengths=lengths)


RULES = table(
    {
        _of_shape(list): "Shape ShapeN",
        _of_shape(sizes.product): "Size",
        _of_shape(len): "Rank",
        broadcast_args: "BroadcastArgs",
        broadcast_gradient_args: "BroadcastGradientArgs",
        concat_offset: "ConcatOffset",
        expand_dims: "ExpandDims",
        squeeze: "Squeeze",
        transpose: "Transpose ConjugateTranspose",
        bitcast: "Bitcast",
        tile: "Tile",
        space_to_batch: "SpaceToBatchND BatchToSpaceND",
        broadcast_to: "BroadcastTo",
        from_shape: "Fill Empty",
        like: "ZerosLike OnesLike",
        range_: "Range",
        one_hot: "OneHot",
    }
)
