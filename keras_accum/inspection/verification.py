"""`verify`: does accumulation give this model the large batch's update?"""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import keras

from keras_accum._support import batches, checks, keras_internals
from keras_accum._support.aliases import Data, Variable
from keras_accum._support.settings import Settings
from keras_accum.backend import backend
from keras_accum.inspection import distances, windows
from keras_accum.inspection.trials import Outcome, Trials, noise_layers
from keras_accum.mixin import AccumulationMixin
from keras_accum.plan.errors import Refused
from keras_accum.plan.report import Reason
from keras_accum.statistics.norm_layers import batch_norms
from keras_accum.training import feeding
from keras_accum.training.compiling import settings_of
from keras_accum.training.methods import has_own_step, wrappers
from keras_accum.training.paths import Path

# The micro-batches in a window whose length is not fixed.
_PARTS = 4
# By the coarsest type that the model computes in.
_TOLERANCES = {"bfloat16": 4e-2, "float16": 5e-3, "float32": 1e-4}
_UNKNOWN = "It cannot be told whether accumulation is exact, because"


@dataclasses.dataclass(frozen=True)
class Report:
    """What `verify` found. It is true if accumulation is exact, and prints as a table.

    Attributes:
        gradient_error: The accumulated gradient's distance from the unsplit one, relative to it.
        statistics_error: The same for the step that the moving statistics take.
        tolerance: The error that rounding can explain.
        causes: Why it is not exact, or cannot be told to be, each with its fix.
        state_error: The largest such error in all else that the step changes, and in its logs.
        notes: How the comparison differs from real training.
    """

    gradient_error: float
    statistics_error: float
    tolerance: float
    causes: tuple[str, ...] = ()
    state_error: float = 0.0
    notes: tuple[str, ...] = ()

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
        if any(cause.startswith(_UNKNOWN) for cause in self.causes):
            lines[-1] = "Accumulation is not exact on this batch, or it cannot be told."
        return "\n".join([*lines, *(f"- {cause}" for cause in (*self.causes, *self.notes))])


def verify(model: keras.Model, x: Data, y: Data = None, sample_weight: Data = None) -> Report:
    """Runs the model's `train_step` on one window, accumulated and unsplit, and compares.

    It runs on one device, with Keras's noise layers off, and leaves all state as it was.

    Args:
        model: A model that is compiled to accumulate, with the mixin or the wrapper.
        x: The inputs of a batch that fits in memory unsplit, with at least two rows. Or
            ready-made micro-batches, as a `tf.data.Dataset` or a list of `(x, y)` tuples.
        y: The targets.
        sample_weight: As for `fit`.
    """
    checks.require_trace("`verify`")
    checks.keras_3(type(model))
    settings, steps = _window_of(model)
    parts = feeding.first_batches(model, (x, y, sample_weight), most=steps)
    size = model.micro_batch_size if settings and settings.split else None
    if size and not isinstance(x, list) and batches.count_rows(parts[0]) > size:
        parts = parts[:1]  # These are the large batches that `fit` gets.
    feeding.build(model, parts[0])
    return _Examination(model, settings).report(parts, steps)


def _window_of(model: keras.Model) -> tuple[Settings | None, int]:
    """Returns the mixin's settings, if the model has it, and the micro-batches to try."""
    settings = settings_of(model) if isinstance(model, AccumulationMixin) else None
    optimizers = wrappers(model) if isinstance(model, keras.Model) and model.compiled else []
    lengths = {optimizer.steps for optimizer in optimizers}
    if not lengths and not (settings and settings.size_option):
        raise ValueError(
            "`verify` needs a model that is compiled to accumulate. Call `keras_accum.accumulate` "
            "with `accumulation_steps` or `micro_batch_size`, or use an `AccumulatingOptimizer`."
        )
    if settings is None:
        return None, max(lengths)
    is_fixed = not (settings.split or settings.samples_per_update)
    steps = max(lengths, default=settings.accumulation_steps or 1) if is_fixed else _PARTS
    if len(lengths) > 1:
        settings = Settings(accumulation_steps=steps, hold_batches=False)
    return settings, steps


class _Examination:
    """Runs the trials of one call of `verify`, and compares them."""

    def __init__(self, model: keras.Model, settings: Settings | None) -> None:
        self._model, self._settings, self._trials = model, settings, Trials(model)
        dtypes = {layer.compute_dtype for layer in keras_internals.all_layers(model)}
        dtypes.add(keras.config.floatx())  # The losses' type.
        self._tolerance = next((t for dtype, t in _TOLERANCES.items() if dtype in dtypes), 1e-8)

    def report(self, parts: Sequence[Data], steps: int) -> Report:
        try:
            whole = parts[0] if len(parts) == 1 else windows.join(parts)
            fed, settings = self._as_fed(whole, parts, steps)
            ours = self._trials.run(fed, settings)
            is_held = ours.runner and ours.runner.choice.path is Path.HELD
            if is_held and ours.runner.large_batch.stacking.has_met_wholes:  # type: ignore[union-attr]
                raise windows.CannotJoin("each is a whole of its own, such as a graph or a bag")
        except windows.CannotJoin as reason:
            return self._without_errors(f"{_UNKNOWN} the batches make no large one: {reason}.")
        except Refused as refusal:
            return self._without_errors(f"Training would be refused. {refusal}")
        reference = self._trials.unsplit(whole)
        report = dataclasses.replace(self._compare(ours, reference), notes=self._notes(parts))
        if report:
            return report
        causes = list(self._causes(ours))
        if not self._compare(self._trials.unsplit(whole, seed=1), reference):
            causes.append(
                f"{_UNKNOWN} the step draws random numbers outside Keras's own noise layers, and "
                "other numbers give another result. Switch that noise off while you verify."
            )
        if batches.differ_in_length(parts):
            causes.append(
                f"{_UNKNOWN} a step that reads or counts its padding gives another result on the "
                "padded batch. Verify batches of one length."
            )
        return dataclasses.replace(report, causes=tuple(causes or ["No cause was found."]))

    def _as_fed(
        self, whole: Data, parts: Sequence[Data], steps: int
    ) -> tuple[Sequence[Data], Settings | None]:
        """Returns the batches that make one window, and the settings under which they do."""
        settings = self._settings
        if settings and settings.split:
            half = (batches.most_rows(whole) + 1) // 2
            if half == batches.most_rows(whole) and not settings.memory_limit:
                windows.cut(whole, steps)  # It says why one row is not enough.
            size = min(self._model.micro_batch_size or half, half)
            return [whole], dataclasses.replace(settings, micro_batch_size=size)
        parts = windows.cut(whole, steps) if len(parts) == 1 else parts
        sized: Any = {"accumulation_steps": len(parts), "samples_per_update": None}
        return parts, settings and dataclasses.replace(settings, **sized)

    def _without_errors(self, cause: str) -> Report:
        return Report(math.nan, math.nan, self._tolerance, (cause,), math.nan)

    def _compare(self, ours: Outcome, reference: Outcome) -> Report:
        model, keys = self._model, reference.changes.keys() | ours.changes.keys()
        statistics = _keys(v for k in batch_norms(model) for v in k.non_trainable_weights) & keys
        weights = _keys(model.trainable_weights) & keys
        others = [[key] for key in reference.changes.keys() - statistics - weights]
        errors = [distances.of_changes(ours, reference, group) for group in (weights, *others)]
        # Streamed, a step of the user's own logs whatever it does for each micro-batch.
        if ours.runner and (
            ours.runner.choice.path is not Path.STREAMED or not has_own_step(model)
        ):
            errors.append(distances.of_logs(ours, reference))
        gradient = distances.of_gradients(ours, reference)
        moved = distances.of_changes(ours, reference, statistics)
        return Report(gradient, moved, self._tolerance, (), max(errors))

    def _notes(self, parts: Sequence[Data]) -> tuple[str, ...]:
        noisy = [
            k for k in noise_layers(self._model) if getattr(k, "rate", getattr(k, "dropout", 1))
        ]
        notes = [f"Noise was switched off, as in '{layer.name}'." for layer in noisy[:1]]
        if batches.differ_in_length(parts):
            notes.append("The batches differ in length, so the large batch was padded.")
        return tuple(notes)

    def _causes(self, ours: Outcome) -> Iterator[str]:
        """Yields what the user has asked for that may give another result."""
        if ours.runner is None or self._settings is None:
            yield (
                "The wrapper alone averages the batches' gradients, whatever their sizes, masks "
                "and losses, and pools no statistics. Use `keras_accum.accumulate(model)`."
            )
            return
        choice = ours.runner.choice
        if choice.path is Path.STREAMED and choice.reason:
            yield (
                f"The window is streamed, because {choice.reason}. That gives the weighted mean of "
                "the batches' own gradients. `hold_batches=True` gives the large batch's."
            )
        if self._settings.pools and any(layer.trainable for layer in batch_norms(self._model)):
            yield (
                '`batch_norm="pooled"` normalises each micro-batch by its own moments. Leave it '
                "out, or freeze the layers."
            )
        report = None if choice.path is Path.STREAMED else ours.runner.large_batch.accepted
        for finding in report.trusted if report else ():
            if finding.kind == Reason.VOUCHED:
                yield f"There is a `row_wise` mark on {finding}. If it mixes rows, take it off."


def _keys(variables: Iterable[Variable]) -> set[Hashable]:
    return set(map(backend.snapshot.key, variables))
