"""Rules for ops that join, repeat, slice or reshape the very axis that is cut."""

import itertools
import math
from collections.abc import Iterator, Sequence

import jax

from keras_accum.backend.jax.classify.table import rule
from keras_accum.backend.jax.graph.forms import Along, Cut, MicroBatch
from keras_accum.backend.jax.graph.ops import Op, Value

# Each segment has an entry in a table, which must stay small beside the tensor.
_MOST_SEGMENTS = 2**16


@rule("reshape")
def reshape(op: Op, position: int, form: Along) -> Iterator[Cut]:
    """Finds the forms on the other side that divide the flattened entries at the same places."""
    # It may transpose its input first.
    order = list(op.params["dimensions"] or range(len(op.ins[0].shape)))
    shapes = [op.ins[0].shape[axis] for axis in order], op.outs[0].shape
    known, other = shapes[position], shapes[1 - position]
    at = form.axis if position else order.index(form.axis)
    before, behind = math.prod(known[:at]), math.prod(known[at + 1 :])
    for axis in range(len(other)) if op.outs[0].size else ():
        repeats, stride = math.prod(other[:axis]), math.prod(other[axis + 1 :])
        common = math.gcd(before, repeats)
        if before // common * len(form.segments) > _MOST_SEGMENTS:
            continue
        spans, repeats = [n * behind for n in form.segments] * (before // common), repeats // common
        once = spans[: len(spans) // repeats]
        if once * repeats == spans and not any(span % stride for span in once):
            other_form = Along(
                order[axis] if position else axis, tuple(span // stride for span in once)
            )
            forms = (other_form, form) if position else (form, other_form)

            def run(part: MicroBatch, x: jax.Array, new: Along = forms[1]) -> Sequence[jax.Array]:
                return op.bind(x, new_sizes=part.shape(op.outs[0].shape, new))

            yield Cut(forms, run)


def _divided(form: Along, lengths: Sequence[int]) -> list[Along] | None:
    """Returns the forms of consecutive stretches of the axis, if each is made of whole segments."""
    edges = {end: i for i, end in enumerate(itertools.accumulate(form.segments, initial=0))}
    ends = list(itertools.accumulate(lengths, initial=0))
    if not all(end in edges for end in ends):
        return None
    return [
        Along(form.axis, form.segments[edges[a] : edges[b]]) for a, b in itertools.pairwise(ends)
    ]


def _like(form: Along, length: int) -> Along:
    """Guesses at the form of a neighbouring stretch, which is often made of like segments."""
    count, left = divmod(length, sum(form.segments))
    return Along(form.axis, (length,) if left else form.segments * count)


def _joined(forms: Sequence[Along]) -> Along:
    return Along(forms[0].axis, sum((form.segments for form in forms), ()))


def _stretches(values: Sequence[Value], position: int | None, form: Along) -> list[Along] | None:
    """Returns the forms of values that lie end to end, given that of one, or else that of all."""
    if position is None:
        return _divided(form, [value.shape[form.axis] for value in values])
    forms = [
        v.rows if v.rows and v.rows.axis == form.axis else _like(form, v.shape[form.axis])
        for v in values
    ]
    return [*forms[:position], form, *forms[position + 1 :]]


@rule("concatenate")
def concatenate(op: Op, position: int, form: Along) -> Iterator[Cut]:
    if form.axis == op.params["dimension"] and (
        forms := _stretches(op.ins, position if position < len(op.ins) else None, form)
    ):
        yield Cut((*forms, _joined(forms)))


@rule("split")
def split(op: Op, position: int, form: Along) -> Iterator[Cut]:
    def run(part: MicroBatch, x: jax.Array) -> Sequence[jax.Array]:
        return op.bind(x, sizes=tuple(part.length(size) for size in op.params["sizes"]))

    if form.axis == op.params["axis"] and (
        forms := _stretches(op.outs, position - 1 if position else None, form)
    ):
        yield Cut((_joined(forms), *forms), run)


@rule("tile")
def tile(op: Op, position: int, form: Along) -> Iterator[Cut]:
    count, length = op.params["reps"][form.axis], op.ins[0].shape[form.axis]
    forms = _divided(form, [length] * count) if position else [form] * count
    if count > 1 and forms and len(set(forms)) == 1:
        yield Cut((forms[0], _joined(forms)))


def _within(form: Along, is_outer: bool, lengths: Sequence[int]) -> tuple[Along, Along] | None:
    """Returns the forms of the middle one of three stretches, and of all three together."""
    forms = _divided(form, lengths) if is_outer else [_like(form, length) for length in lengths]
    return (forms[1], _joined(forms)) if forms and lengths[1] else None


@rule("slice")
def slice_(op: Op, position: int, form: Along) -> Iterator[Cut]:
    axis, starts, limits = form.axis, op.params["start_indices"], op.params["limit_indices"]
    lengths = starts[axis], limits[axis] - starts[axis], op.ins[0].shape[axis] - limits[axis]

    def run(part: MicroBatch, x: jax.Array) -> Sequence[jax.Array]:
        return op.bind(
            x, start_indices=part.shape(starts, form), limit_indices=part.shape(limits, form)
        )

    if lengths[1] == op.outs[0].shape[axis] and (forms := _within(form, not position, lengths)):
        yield Cut(forms[::-1], run)


@rule("pad")
def pad(op: Op, position: int, form: Along) -> Iterator[Cut]:
    config = list(op.params["padding_config"])
    low, high, between = config[form.axis]

    def run(part: MicroBatch, *args: jax.Array) -> Sequence[jax.Array]:
        config[form.axis] = part.length(low), part.length(high), 0
        return op.bind(*args, padding_config=tuple(config))

    if between or low * high < 0 or not low + high:
        return
    # Margins below zero cut off, as the gradient of a padding does.
    is_growing = bool(low + high > 0)
    lengths = abs(low), (op.ins if is_growing else op.outs)[0].shape[form.axis], abs(high)
    if forms := _within(form, bool(position) == is_growing, lengths):
        yield Cut((forms[not is_growing], None, forms[is_growing]), run)
