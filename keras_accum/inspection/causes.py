"""Why a window differed from the large batch, as the plan and the diagnosis see it."""

from collections.abc import Callable, Iterator

from keras_accum import backend
from keras_accum._support import causes
from keras_accum._support.aliases import Data
from keras_accum._support.causes import Cause
from keras_accum.models.outcomes import Outcome
from keras_accum.models.step import Step, wrappers
from keras_accum.plan.errors import NoPlan
from keras_accum.plan.report import PlanReport, Reason

UNKNOWN = "It cannot be told whether accumulation is exact, because"
NOISE = (
    f"{UNKNOWN} the step draws random numbers outside Keras's own noise layers, and other numbers "
    "give another result. Switch that noise off while you verify."
)
NONE_FOUND = "No cause was found."
_NEEDS_MIXIN = Cause(
    "The wrapper alone gives all micro-batches the same weight, whatever their sizes, masks and "
    "reduction, and does not pool moving statistics. It needs the mixin: use "
    "`keras_accum.with_accumulation(model)`."
)


def of(ours: Outcome, with_mixin: Callable[[], tuple[Step, bool]], data: Data) -> list[str]:
    """Returns the causes of a trial's difference from the large batch, each with its fix.

    Args:
        ours: The trial that accumulated.
        with_mixin: For a trial of the wrapper alone, runs the same window with the mixin. It
            returns the mixin's step, and whether the outcome changed.
        data: The first batch that the trial was given.
    """
    try:
        step, needs_mixin = (ours.step, False) if ours.step else with_mixin()
    except ValueError as refusal:
        return [f"The wrapper alone does not pool moving statistics. {refusal}"]
    report, can_split = _plan(step, data)
    found = [causes.pooled(step.pooled)] if step.pooled else []
    found += [_NEEDS_MIXIN] if needs_mixin else []
    is_planned = step.settings.split or (step.is_held and report)
    found += _of_split(step, report) if is_planned else _of_across(step)
    if not found and (doubt := step.doubt()):
        found.append(doubt)
    return [cause.text(can_split) for cause in found]


def _plan(step: Step, data: Data) -> tuple[PlanReport | None, bool]:
    """Returns the report on the step's plan if it has one, and whether split mode can take it."""
    try:
        return backend.report_on_plan(step.model, step.settings.as_split(), data), True
    except NoPlan:
        return None, True
    except ValueError:
        return None, False


def _of_across(step: Step) -> Iterator[Cause]:
    if any(optimizer.reduction == "sum" for optimizer in wrappers(step.model)):
        yield Cause(
            'The optimizer has `reduction="sum"`. Unless the loss is a sum too, use `"mean"`.'
        )
    yield from step.messages.warned


def _of_split(step: Step, report: PlanReport | None) -> Iterator[Cause]:
    if report is None and (not step.pooled or step.messages.warned):
        fix = " If the loss couples rows, `whole_batch_loss=True` does too."
        yield Cause(
            f"{causes.no_plan('train', step.obstacle)} So all but Keras's own losses are taken for "
            "means over rows. Making it traceable mends that."
            + ("" if step.settings.whole_batch_loss else fix)
        )
    for found in report.trusted if report else ():
        if found.kind in (Reason.VOUCHED, Reason.UNSEEN):
            yield Cause(
                f"{found} is trusted to treat each row by itself ({found.reason}). If it does not, "
                "mark it `whole_batch`, and not `row_wise`."
            )
