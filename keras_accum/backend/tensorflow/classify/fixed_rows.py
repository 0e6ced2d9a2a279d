"""Finds the rows among the constants of a step that is planned for one number of rows.

At 64 rows, a 128 in a shape is twice the rows, whatever its author meant. So it may be written that
way, and the usual rules then prove what they can. Which constants are rewritten is a guess, and
decides only what runs in micro-batches.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

import tensorflow as tf

from keras_accum.backend.tensorflow.classify import pairs
from keras_accum.backend.tensorflow.classify.call import Call
from keras_accum.backend.tensorflow.classify.rules import random, slices
from keras_accum.backend.tensorflow.classify.values import TracedOp, entries_array
from keras_accum.backend.tensorflow.classify.views import static_shape
from keras_accum.plan import sizes
from keras_accum.plan.report import LARGE
from keras_accum.plan.sizes import Dim

# A shorter range more likely counts the axes of a tensor.
_MOST_AXES = 8


def rewrite_inputs(call: Call) -> None:
    """Writes the op's constants as multiples of the rows, where they seem to count those."""
    if call.builder.target.has_fixed_rows and pairs.may_cut(call) and call.type in _REWRITES:
        call.makes_pairs = call.type in _MAKING_PAIRS and _is_pair(call)
        _REWRITES[call.type](call)


def may_help(calls: Iterable[TracedOp], whole: Collection[tf.Operation], rows: int) -> bool:
    """Whether a plan for any number of rows leaves an op uncut that has this number in it."""
    for call in calls:
        is_drawn = call.type in random.RULES
        if is_drawn or (call.op in whole and call.type in _REWRITES):
            given = call.inputs[:1] if is_drawn else call.inputs
            known = [value.entries for value in given if value.entries is not None]
            entries = itertools.chain(
                *(array.flat[:1] if is_drawn else array.flat for array in known)
            )
            if any(isinstance(n, int) and n > 1 and not n % rows for n in entries):
                return True
    return False


def _is_pair(call: Call) -> bool:
    shape: list[Any] = static_shape(call.outputs[0]) or [None]
    if None in shape and call.type in _SHAPE_INPUTS:
        shape = list(map(call.counting.at_fixed_rows, call.sizes(_SHAPE_INPUTS[call.type])))
    known = [dim for dim in shape if isinstance(dim, int)]
    lengths = [dim for dim in known if call.counting.as_rows(dim)]
    is_square = len(lengths) > (1 if call.type == "OneHot" else len(set(lengths)))
    return is_square and math.prod(known) * pairs.LEAST_WIDTH >= LARGE


def _put(call: Call, index: int, changes: dict[int, Dim | None]) -> None:
    """Replaces some entries of an input by other ways to write them."""
    value = call.inputs[index]
    if value.entries is not None and any(changes.values()):
        entries = [changes.get(i) or entry for i, entry in enumerate(value.entries.flat)]
        new = call.views.of_entries(entries_array(entries, value.entries.shape), value.dtype)
        call.inputs = [*call.inputs[:index], new, *call.inputs[index + 1 :]]


def _count(call: Call, index: int, *places: int | None) -> None:
    """Takes these entries of an input for counts of rows, from the start or from the end."""
    entries = call.inputs[index].entries
    for at in (at for at in places if at is not None and entries is not None):
        entry = entries.flat[at]  # type: ignore[union-attr]
        if isinstance(entry, int) and (rows := call.counting.as_rows(abs(entry))):
            _put(call, index, {at: rows if entry > 0 else -rows})


def _from_shape(index: int) -> Callable[[Call], None]:
    def rewrite(call: Call) -> None:
        entries = call.inputs[index].entries
        if entries is not None and not any(value.has_rows for value in call.inputs):
            _put(call, index, dict(enumerate(call.guess_rows(list(entries.flat)))))

    return rewrite


def _tile(call: Call) -> None:
    value, multiples = call.inputs[0], call.inputs[1].entries
    if multiples is not None and value.shape is not None and not value.has_rows:
        shape = call.guess_rows([dim * n for dim, n in zip(value.dims, multiples, strict=True)])
        _put(call, 1, {i: sizes.quotient(shape[i], dim) for i, dim in enumerate(value.dims)})


def _range(call: Call) -> None:
    limit = call.inputs[1].constant
    if limit is not None and limit > _MOST_AXES and call.inputs[0].is_zeros:
        _count(call, 1, 0)


def _reshape(call: Call) -> None:
    """Puts the rows on the last axis that has no more entries ahead of it than they had."""
    value, target = call.inputs[0], call.inputs[1].entries
    if value.axis is None or target is None or any(map(sizes.grows, target)):
        return
    ahead = sizes.product(value.dims[: value.axis]) * sizes.first_segment(value.rows).outer
    # A -1 may stand ahead of the rows, as it does for the single row in the body of a loop.
    size = call.counting.at_fixed_rows(sizes.product(value.dims))
    rest = sizes.quotient(size, sizes.product(dim for dim in target if dim != -1))
    known = [1 if dim == -1 and rest == 1 else dim for dim in target]
    for axis in reversed(range(len(target))):
        if -1 not in known[:axis] and sizes.quotient(ahead, math.prod(known[:axis])):
            if target[axis] != -1:
                _put(call, 1, dict(enumerate(known)))
                _count(call, 1, axis)
            return


def _slice(call: Call) -> None:
    value = call.inputs[0]
    if value.axis is not None:
        _bounds(call, value.rank, value.axis)


def _bounds(call: Call, rank: int, axis: int) -> None:
    cut = [cut for cut in slices.axis_slices(call, rank) if cut.kind != "new"][axis]
    if cut.kind == "range":
        _count(call, 1, cut.at)
        _count(call, 2, cut.at)


def _slice_gradient(call: Call) -> None:
    dims, piece = call.sizes(0), call.inputs[4]
    places = slices.sliced(call, dims)[2]
    for axis in (axis for axis, place in places.items() if place == piece.axis):
        _count(call, 0, axis)
        _bounds(call, len(dims), axis)


def _split(call: Call) -> None:
    value = call.inputs[0]
    if value.axis is not None and call.axes(2, value.rank) == [value.axis]:
        _count(call, 1, *(i for i, length in enumerate(call.sizes(1)) if length != -1))


def _pad(call: Call) -> None:
    if (axis := call.inputs[0].axis) is not None:
        _count(call, 1, 2 * axis, 2 * axis + 1)


def _concat(call: Call) -> None:
    """Gives rows to the tensors that are joined to rows, such as constant labels."""
    *values, last = call.inputs
    (axis,) = call.axes(len(values), values[0].rank)
    for i, value in enumerate(values if any(v.axis == axis for v in values) else ()):
        if not value.has_rows and (rows := call.counting.as_rows(value.dims[axis])):
            shape = *value.dims[:axis], rows, *value.dims[axis + 1 :]
            whole = call.views.whole(value)
            values[i] = call.views.share_out(replace(value, shape=shape, whole=whole, entries=None))
    call.inputs = [*values, last]


def _scatter(indices: int) -> Callable[[Call], None]:
    def rewrite(call: Call) -> None:
        if pointer := call.inputs[indices].pointer:
            lengths = enumerate(call.sizes(2))
            fitting = [i for i, dim in lengths if call.counting.are_equal(dim, pointer.target)]
            at = pointer.column if pointer.column in fitting else next(iter(fitting), None)
            _put(call, 2, {} if at is None else {at: pointer.target})

    return rewrite


_SHAPE_INPUTS = {"Fill": 0, "BroadcastTo": 1}
_MAKING_PAIRS = ("Fill", "Tile", "BroadcastTo", "OneHot", *random.RULES)
_REWRITES: dict[str, Callable[[Call], None]] = {
    **dict.fromkeys(("Fill", "Empty", *random.RULES), _from_shape(0)),
    **dict.fromkeys(("Slice", "StridedSlice", "TensorStridedSliceUpdate"), _slice),
    "BroadcastTo": _from_shape(1),
    "ConcatV2": _concat,
    "OneHot": lambda _: None,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "ScatterNd": _scatter(0),
    "SplitV": _split,
    "StridedSliceGrad": _slice_gradient,
    "Tile": _tile,
    "UnsortedSegmentSum": _scatter(1),
}
