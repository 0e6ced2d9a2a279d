"""`explain`: the plan of a model's step."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import rich.console
import rich.table
from rich import filesize

from keras_accum._support import batches, checks, keras_internals
from keras_accum._support.aliases import Config, Data
from keras_accum._support.settings import Settings, checked_names
from keras_accum.backend import backend
from keras_accum.backend.protocol import Untraceable
from keras_accum.classes import copy_with_mixin
from keras_accum.plan.report import Finding, PlanReport
from keras_accum.training import compiling, counting, feeding, methods
from keras_accum.training.paths import Path
from keras_accum.training.training import Training
from keras_accum.window.accumulator import is_wrapper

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
        peak: An estimate of the step's tensors at their peak on one device, in bytes. A model
            without a size is estimated at one row at a time. It is None without a plan.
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
            [f for f in findings if f.size >= _SMALL * memory.peak]
            for findings in (self.whole, memory.largest)
        )
        table = rich.table.Table("", "why", "op", "layer", "where", box=None, pad_edge=False)
        rows = [
            *((f"loop {i}", *reason) for i, reason in enumerate(self._report.loops, 1)),
            *(("whole", filesize.decimal(finding.size), finding) for finding in whole),
            *(("at the peak", filesize.decimal(finding.size), finding) for finding in largest),
            *(("trusted", finding.reason, finding) for finding in self.trusted),
        ]
        for title, why, finding in rows:
            place = (finding.op, finding.layer, f"{finding.file}:{finding.line}") if finding else ()
            table.add_row(title, why, *place)
        console = rich.console.Console(width=1000, color_system=None, markup=False)
        with console.capture() as captured:
            console.print(table)
            cut = memory.within_row
            within = f" and {cut[0]} of a row's {cut[1]} positions at a time" if cut else ""
            console.print(
                f"In micro-batches of {memory.micro_batch_size}{within}, the tensors take about "
                f"{filesize.decimal(memory.peak)} at their peak, and unsplit "
                f"{filesize.decimal(memory.unsplit_peak)}."
            )
            if self.held:
                console.print(f"Each window is held and runs on this plan, because {self.held}.")
        return "\n".join(line.rstrip() for line in captured.get().splitlines())


def explain(
    model: keras.Model, x: Data, y: Data = None, sample_weight: Data = None, **options: Any
) -> Explanation:
    """Returns the plan that `fit` would run `train_step` on, for batches like this one.

    It builds what is unbuilt, trains nothing, and leaves the model's options as they are.

    Args:
        model: A compiled model. It needs neither the mixin nor a size.
        x: One batch of inputs, or a `tf.data.Dataset` of batches.
        y: The targets.
        sample_weight: As for `fit`.
        **options: Those of `accumulate`, to see what they would give.
    """
    checks.require_trace("`explain`")
    checks.is_model(model)
    if not model.compiled:
        raise ValueError("`explain` needs a compiled model. Call `compile` first.")
    model, settings = _copy_with(model, checked_names("explain", options))
    (data,) = feeding.first_batches(model, (x, y, sample_weight))
    feeding.build(model, data)
    held = None
    if not settings.split:
        data, settings, held = _as_one_batch(model, settings, data)
    runner = Training(model, settings, is_silent=True).runner("train", model.train_step)
    if isinstance(report := runner.large_batch.explain(data), Untraceable):
        return Explanation(1, no_plan=f"it cannot be traced at {report.place}", held=held)
    findings, memory = (tuple(report.whole), tuple(report.trusted)), report.memory
    peaks = memory.peak, memory.unsplit_peak
    return Explanation(len(report.loops), *findings, None, *peaks, report, held)


def _copy_with(model: keras.Model, options: Config) -> tuple[keras.Model, Settings]:
    """Returns a copy that shares the model's state, and has the optimizer that the options need."""
    copy = keras_internals.copy_as(with_mixin := copy_with_mixin(model), type(with_mixin))
    settings = compiling.settings_of(copy).overridden(options)
    if not methods.wrappers(copy) and not settings.size_option:
        settings = dataclasses.replace(settings, micro_batch_size=1)
    optimizer = getattr(copy, "optimizer", None)
    if options and optimizer is not None and not is_wrapper(optimizer):
        with backend.scope(copy):
            keras_internals.set_optimizer(copy, compiling.wrap(copy, optimizer, settings))
    return copy, settings


def _as_one_batch(
    model: keras.Model, settings: Settings, data: Data
) -> tuple[Data, Settings, str | None]:
    """Returns a batch and split settings that take as much as a window, and why that is held.

    A streamed batch is one micro-batch. A held window is so many of them.
    """
    paths = Training(model, settings, is_silent=True).runner("train", model.train_step).paths
    choice, count = paths.choose(data), 1
    if choice.path is Path.HELD:
        length = settings.accumulation_steps or max(counting.lengths(settings, paths.applied))  # type: ignore[type-var]
        count = counting.Filling.of(model, settings, length).after([data]).expected_batches
    rows = -(-batches.most_rows(data) // backend.data_replicas(model))
    across = {"accumulation_steps": None, "samples_per_update": None, "hold_batches": "auto"}
    changes: Any = {**across, "partial_window": "flush", "micro_batch_size": rows}
    window = batches.stacked([data] * count, backend.concatenate)
    held = choice.reason if choice.path is Path.HELD else None
    return window, dataclasses.replace(settings, **changes), held
