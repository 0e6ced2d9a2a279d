"""`explain`: the plan of a model's step."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import rich.console
import rich.table
from rich import filesize

from keras_accum._support import checks
from keras_accum.backend.protocol import Untraceable
from keras_accum.mixin import copy_with_mixin
from keras_accum.plan.report import Finding, PlanReport
from keras_accum.training import feeding
from keras_accum.training.compiling import settings_of
from keras_accum.training.paths import Path
from keras_accum.training.training import Training

# A tensor of less than this share of the peak is not worth a line in the table.
_SMALL = 0.01


@dataclasses.dataclass(frozen=True)
class Explanation:
    """A step's plan. It prints as a table.

    Attributes:
        loops: How often the step goes through its micro-batches.
        whole: What runs on all rows at once, each with `op`, `layer`, `file`, `line` and `size`.
        trusted: The same for what runs on each micro-batch without a proof that it may.
        no_plan: Why the step has no plan, and so runs on the whole batch, if it does.
        peak: An estimate of the step's tensors at their peak on one device, in bytes. It is for
            the model's `micro_batch_size`, or else for one row at a time. It is None without a
            plan.
        unsplit_peak: The same for the whole batch at once.
        held: Across steps, why each window is held and then runs on this plan. It is None if
            windows are streamed, and in split mode.
    """

    loops: int
    whole: Sequence[Finding] = ()
    trusted: Sequence[Finding] = ()
    no_plan: str | None = None
    peak: int | None = None
    unsplit_peak: int | None = None
    _report: PlanReport | None = dataclasses.field(default=None, repr=False)
    held: str | None = None

    def __str__(self) -> str:
        if self._report is None:
            return f"The step has no plan, because {self.no_plan}. It runs on the whole batch."
        memory = self._report.memory
        whole, largest = (
            [f for f in own if f.size >= _SMALL * memory.peak]
            for own in (self.whole, memory.largest)
        )
        table = rich.table.Table("", "why", "op", "layer", "where", box=None, pad_edge=False)
        rows = [
            *((f"loop {i}", *reason) for i, reason in enumerate(self._report.loops, 1)),
            *(("whole", filesize.decimal(found.size), found) for found in whole),
            *(("at the peak", filesize.decimal(found.size), found) for found in largest),
            *(("trusted", found.reason, found) for found in self.trusted),
        ]
        for title, why, found in rows:
            place = (found.op, found.layer, f"{found.file}:{found.line}") if found else ()
            table.add_row(title, why, *place)
        console = rich.console.Console(width=1000, color_system=None, markup=False)
        with console.capture() as captured:
            console.print(table)
            console.print(
                f"In micro-batches of {memory.micro_batch_size}, the tensors take about "
                f"{filesize.decimal(memory.peak)} at their peak, and unsplit "
                f"{filesize.decimal(memory.unsplit_peak)}."
            )
            if self.held:
                console.print(f"Each window is held and runs on this plan, because {self.held}.")
        return "\n".join(line.rstrip() for line in captured.get().splitlines())


def explain(model: keras.Model, x: Any, y: Any = None, sample_weight: Any = None) -> Explanation:
    """Returns the plan that `micro_batch_size` or a held window makes of `train_step`.

    It builds what is unbuilt, and trains nothing.

    Args:
        model: A compiled model. It needs neither the mixin nor the option.
        x: One batch of inputs, or a `tf.data.Dataset` of batches. Sizes are for this many rows.
        y: The targets.
        sample_weight: As for `fit`.
    """
    checks.require_trace("`explain`")
    checks.is_model(model)
    model = copy_with_mixin(model)
    if not model.compiled:
        raise ValueError("`explain` needs a compiled model. Call `compile` first.")
    (data,), settings = feeding.first_batches(model, (x, y, sample_weight)), settings_of(model)
    feeding.build(model, data)
    if settings.micro_batch_size == "auto":
        settings = dataclasses.replace(settings, micro_batch_size=model.micro_batch_size or 1)
    runner = Training(model, settings, is_silent=True).runner("train", model.train_step)
    choice = runner.paths.choose(data) if model._current_training() else None
    held = choice.reason if choice and choice.path is Path.HELD else None
    if isinstance(report := runner.large_batch.explain(data), Untraceable):
        return Explanation(1, no_plan=f"it cannot be traced at {report.place}", held=held)
    found, memory = (tuple(report.whole), tuple(report.trusted)), report.memory
    peaks = memory.peak, memory.unsplit_peak
    return Explanation(len(report.loops), *found, None, *peaks, report, held)
