"""`verify`: does accumulation give this model the large batch's update?"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import keras

from keras_accum import backend
from keras_accum._support import checks
from keras_accum._support.settings import Settings
from keras_accum.inspection import causes, distances
from keras_accum.mixin import AccumulationMixin, copy_with_mixin
from keras_accum.models import comparing, model_state
from keras_accum.models.outcomes import CannotJoin, Outcome
from keras_accum.models.step import Step, has_own_step, wrappers
from keras_accum.statistics.norm_layers import batch_norms
from keras_accum.steps.compiling import settings_of, start_accumulating

# The micro-batches in a window whose length is not fixed.
_PARTS = 4


@dataclasses.dataclass(frozen=True)
class Report:
    """What `verify` found. It is true if accumulation is exact, and prints as a table.

    Attributes:
        gradient_error: The accumulated gradient's distance from the unsplit one, relative to it.
        statistics_error: The same for the step that the moving statistics take.
        tolerance: The error that rounding can explain.
        causes: Why it is not exact, or cannot be told to be, each with its fix.
        state_error: The largest such error in all else that the step changes, and in its logs.
    """

    gradient_error: float
    statistics_error: float
    tolerance: float
    causes: tuple[str, ...] = ()
    state_error: float = 0.0

    def _errors(self) -> dict[str, float]:
        errors = self.gradient_error, self.statistics_error, self.state_error
        return dict(zip(("gradient", "moving statistics", "other state"), errors, strict=True))

    def __bool__(self) -> bool:
        return all(error <= self.tolerance for error in self._errors().values())

    def __str__(self) -> str:
        lines = [f"{'':<19}{'error':>9}{'allowed':>9}"]
        for name, error in self._errors().items():
            verdict = (
                "ok" if error <= self.tolerance else "unknown" if math.isnan(error) else "differs"
            )
            lines.append(f"{name:<19}{error:>9.1e}{self.tolerance:>9.0e}  {verdict}")
        lines.append(f"Accumulation is {'exact' if self else 'not exact'} on this batch.")
        if any(cause.startswith(causes.UNKNOWN) for cause in self.causes):
            lines[-1] = "Accumulation is not exact on this batch, or it cannot be told."
        return "\n".join([*lines, *(f"- {cause}" for cause in self.causes)])


def verify(model: keras.Model, x: Any, y: Any = None, sample_weight: Any = None) -> Report:
    """Runs the model's `train_step` on one window, accumulated and unsplit, and compares.

    It runs on one device, with Keras's noise layers off, and leaves all state as it was.

    Args:
        model: A model that is compiled to accumulate, with the mixin or the wrapper.
        x: The inputs of a batch that fits in memory unsplit, with at least two rows. Or
            ready-made micro-batches, as a `tf.data.Dataset` or a list of `(x, y)` tuples.
        y: The targets.
        sample_weight: As for `fit`.
    """
    checks.can_trace("`verify`")
    checks.keras_3(type(model))
    settings = settings_of(model) if isinstance(model, AccumulationMixin) else None
    held = wrappers(model) if isinstance(model, keras.Model) and model.compiled else []
    if not held and not (settings and settings.split):
        raise ValueError(
            "`verify` needs a model that is compiled to accumulate. Compile it with an "
            "`AccumulatingOptimizer`, or with the mixin's `accumulation_steps` or "
            "`micro_batch_size`."
        )
    is_fixed = not (settings and (settings.split or settings.samples_per_update))
    steps = max(optimizer.steps for optimizer in held) if is_fixed else _PARTS
    parts = backend.batches(model, x, y, sample_weight, most=steps)
    size = model.micro_batch_size if settings and settings.split else None
    if size and not isinstance(x, list) and backend.count_rows(parts[0]) > size:
        parts = parts[:1]  # These are the large batches that `fit` gets.
    backend.build_for_trials(model, parts[0])
    with backend.for_comparing(model):
        return _Examination(model, settings).report(parts, steps)


class _Examination:
    """Runs the trials of one call of `verify`, and compares them."""

    def __init__(self, model: keras.Model, settings: Settings | None) -> None:
        self.model, self.settings, self.trials = model, settings, backend.Trials(model, _accumulate)
        self.tolerance = comparing.tolerance(model)

    def report(self, parts: Sequence[Any], steps: int) -> Report:
        settings, is_split = self.settings, bool(self.settings and self.settings.split)
        try:
            whole = parts[0]
            if len(parts) > 1:
                whole = backend.join_batches(self.model, parts, may_stay_apart=not is_split)
        except CannotJoin as reason:
            cause = f"{causes.UNKNOWN} the micro-batches make no large batch: {reason}."
            return Report(math.nan, math.nan, self.tolerance, (cause,), math.nan)
        parts = backend.cut_batch(whole, steps) if len(parts) == 1 else parts
        if settings and is_split:
            half = (int(backend.count_rows(whole)) + 1) // 2
            size = min(self.model.micro_batch_size or half, half)
            settings, parts = dataclasses.replace(settings, micro_batch_size=size), [whole]
        elif settings:
            sized = {"accumulation_steps": len(parts), "samples_per_update": None}
            settings = dataclasses.replace(settings, **sized)  # type: ignore[arg-type]
            if len({optimizer.steps for optimizer in wrappers(self.model)}) > 1:
                settings = Settings(accumulation_steps=len(parts), hold_batches=False)
        reference = self.trials.unsplit(whole)
        ours = self.trials.accumulated(parts, settings)
        if report := self.compare(ours, reference):
            return report

        def with_mixin() -> tuple[Step, bool]:
            streamed = Settings(accumulation_steps=len(parts), hold_batches=False)
            mixed = self.trials.accumulated(parts, streamed)
            assert mixed.step
            return mixed.step, not self.compare(ours, mixed)

        is_noisy = not self.compare(self.trials.unsplit(whole, seed=1), reference)
        found = [causes.NOISE] * is_noisy + causes.of(ours, with_mixin, parts[0])
        return dataclasses.replace(report, causes=tuple(found or [causes.NONE_FOUND]))

    def compare(self, ours: Outcome, reference: Outcome) -> Report:
        model, keys = self.model, reference.changes.keys()
        statistics = _keys(v for k in batch_norms(model) for v in k.non_trainable_weights) & keys
        weights = _keys(model.trainable_weights) & keys
        # Seeds move with each micro-batch, and metrics show in the logs.
        ignored = _keys([*model_state.seeds(model), *model_state.metric_variables(model)])
        ignored |= reference.metrics
        others = [[key] for key in keys - statistics - weights - ignored]
        errors = [distances.of_changes(ours, reference, group) for group in (weights, *others)]
        # Streamed, a step of the user's own logs whatever it does for each micro-batch.
        if ours.step and (ours.step.settings.split or ours.step.is_held or not has_own_step(model)):
            errors.append(distances.of_logs(ours, reference))
        gradient = distances.of_gradients(ours, reference)
        moved = distances.of_changes(ours, reference, statistics)
        return Report(gradient, moved, self.tolerance, (), max(errors))


def _keys(variables: Any) -> set[int]:
    return {backend.variable_id(variable) for variable in variables}


def _accumulate(model: keras.Model, settings: Settings) -> Step:
    start_accumulating(model := copy_with_mixin(model), settings)
    return model._current_step()
