"""Signs that a step was written for micro-batches, so that a large batch would change its meaning.

They are guesses. One that is wrong makes a window be streamed, and the user is warned of that.
"""

from collections.abc import Collection, Iterator, Sequence

from keras_accum._support.graphs import reach
from keras_accum.backend.tensorflow.classify.rules import random
from keras_accum.backend.tensorflow.classify.values import TracedOp, Value
from keras_accum.backend.tensorflow.graph import op_table, places
from keras_accum.backend.tensorflow.steps.across import scaling
from keras_accum.backend.tensorflow.steps.across.analysis import Analysis, Apply
from keras_accum.plan.report import Reason

# For each family of ops that take indices, which of its inputs those are.
_INDICES = {"Gather": 1, "Segment": 1, "TensorScatter": 1, "ScatterNd": 0, "SparseTensorDense": 0}
_INDICES |= {"CropAndResize": 2}
# Ops that take the one row out of a batch that has no more.
_UNPACKING = ("Squeeze", "StridedSlice", "Unpack", "Reshape")


def of(analysis: Analysis, applies: Sequence[Apply], row_counts: Collection[int]) -> Iterator[str]:
    """Yields each sign in words. `row_counts` are the numbers that may stand for a batch's rows."""
    if any(apply.is_weighed for apply in applies):
        yield "it passes `weight` to its optimizer"
    if any(apply.is_summed for apply in applies):
        yield 'its optimizer has `reduction="sum"`'
    if not all(apply.accumulator.is_for_option for apply in applies):
        if "unwrapped" in analysis.causes:
            yield "it has wrapped optimizers beside plain ones"
        if "twice" in analysis.causes:
            yield "it applies an optimizer that you have wrapped several times"
    if "fixed" in analysis.causes:
        yield "it divides its loss by a constant number of rows"
    for call in analysis.classified.calls:
        if not places.is_gradient(call.op) and _holds_rows(call, set(row_counts) - {1}):
            yield f"it holds its number of rows as a constant, in {analysis.where(call.op)}"
    yield from of_whole_batches(analysis, row_counts)


def of_whole_batches(analysis: Analysis, row_counts: Collection[int]) -> Iterator[str]:
    """Yields the signs that each batch is a whole of its own, such as a graph or a bag of items."""
    step = analysis.classified
    whole = {note.op for note in step.notes if note.kind == Reason.WHOLE}
    for call in (call for call in step.calls if not places.is_gradient(call.op)):
        may_mix = call.op in whole or (step.signature.group_count > 1 and "Segment" in call.type)
        if may_mix and _takes_indices_from_batch(call):
            yield f"an input numbers the rows of its own batch, for {analysis.where(call.op)}"
        if call.op in whole and 1 in row_counts and _takes_single_row(call):
            yield f"{analysis.where(call.op)} takes the batch for a single row"


def _holds_rows(call: TracedOp, row_counts: Collection[int]) -> bool:
    if call.type in random.RULES and call.inputs:
        shape = call.inputs[0].constant
        return shape is not None and shape.size > 1 and shape.flat[0] in row_counts
    if call.type not in op_table.QUOTIENTS or call.results[0].shape != ():
        return False
    total = call.inputs[0].before("Cast", "Neg").made_by("Sum")
    return bool(total and total.inputs[0].has_rows) and scaling.number(call.inputs[1]) in row_counts


def _takes_indices_from_batch(call: TracedOp) -> bool:
    def integers(value: Value) -> list[Value]:
        inputs = value.source.inputs if value.source else ()
        return [own for own in inputs if own.dtype.is_integer and own.entries is None]

    at = next((at for family, at in _INDICES.items() if family in call.type), None)
    if at is None or call.inputs[at].is_local or not call.inputs[at].has_rows:
        return False
    return any(v.source is None and v.has_rows for v in reach([call.inputs[at]], integers))


def _takes_single_row(call: TracedOp) -> bool:
    has_lost_rows = not any(value.grows for value in call.results)
    return call.type in _UNPACKING and call.inputs[0].has_rows and has_lost_rows
