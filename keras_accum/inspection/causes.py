"""Why a window differed from the large batch, as the plan and the diagnosis see it."""

from collections.abc import Iterator, Sequence
from typing import Any

from keras_accum._support import messages
from keras_accum._support.settings import Settings
from keras_accum.backend.tensorflow.classify.inputs import Signature
from keras_accum.backend.tensorflow.runtime import batching
from keras_accum.backend.tensorflow.schedule.findings import Findings
from keras_accum.backend.tensorflow.steps.split import planning
from keras_accum.inspection.trials import Outcome
from keras_accum.models.step import Step, wrappers

UNKNOWN = "It cannot be told whether accumulation is exact, because"
NOISE = (
    f"{UNKNOWN} the step draws random numbers outside Keras's own noise layers, and other numbers "
    "give another result. Switch that noise off while you verify."
)
NONE_FOUND = "No cause was found."
_NEEDS_MIXIN = (
    "The wrapper alone gives all micro-batches the same weight, whatever their sizes, masks and "
    "reduction, and does not pool moving statistics. It needs the mixin: use "
    "`keras_accum.with_accumulation(model)`."
)


def of(examination: Any, parts: Sequence[Any], ours: Outcome) -> list[str]:
    return list(_causes(examination, parts, ours)) or [NONE_FOUND]


def _causes(examination: Any, parts: Sequence[Any], ours: Outcome) -> Iterator[str]:
    step, needs_mixin = ours.step, False
    if step is None:
        try:
            mixed = examination.trials.accumulated(parts, Settings(accumulation_steps=len(parts)))
        except ValueError as refusal:
            yield f"The wrapper alone does not pool moving statistics. {refusal}"
            return
        step, needs_mixin = mixed.step, not examination.compare(ours, mixed)
    assert step is not None
    findings, obstacle = _split(step, parts[0])
    if step.pooled:
        yield messages.pooled(step.pooled, can_split=obstacle is None)
    if needs_mixin:
        yield _NEEDS_MIXIN
    if step.settings.split:
        yield from _of_split(step, findings)
        return
    if any(optimizer.reduction == "sum" for optimizer in wrappers(step.model)):
        yield 'The optimizer has `reduction="sum"`. Unless the loss is a sum too, use `"mean"`.'
    for cause in step.messages.warned:
        yield cause if obstacle is None else messages.without_split(cause)
    unknown = step.messages.said.get("not analysed")
    if unknown and not (step.messages.warned or step.pooled or needs_mixin):
        yield unknown.removesuffix(" `keras_accum.verify` can tell.")


def _split(step: Step, data: Any) -> tuple[Findings | None, str | None]:
    """What split mode makes of the step, or why it would refuse it."""
    model, rows = step.model, int(batching.count_rows(data))
    settings = step.settings if step.settings.split else Settings(micro_batch_size="auto")
    try:
        program = planning.trace(
            model, settings, "train", model.train_step, Signature.of([data]), rows
        ).planned()
    except planning.NoPlan:
        return None, None
    except ValueError as refusal:
        return None, str(refusal)
    return Findings(model, program, rows), None


def _of_split(step: Step, findings: Findings | None) -> Iterator[str]:
    if findings is None:
        reason = step.messages.said.get(("no plan", "train"), "").partition(" It runs as")[0]
        fix = (
            ""
            if step.settings.whole_batch_loss
            else " If the loss couples rows, `whole_batch_loss=True` does too."
        )
        if not step.pooled or step.messages.warned:
            yield (
                f"{reason} So all but Keras's own losses are taken for means over rows. Making it "
                f"traceable mends that.{fix}"
            )
        return
    for found in findings.trusted:
        if found.kind in ("vouched", "trusted"):
            yield (
                f"{found} is trusted to treat each row by itself ({found.reason}). If it does not, "
                "write it with TensorFlow's own ops and without `row_wise`."
            )
