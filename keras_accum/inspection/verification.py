"""`verify`: does accumulation give this model the large batch's update?"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import keras

from keras_accum._support import checks, keras_internals
from keras_accum._support.settings import Settings
from keras_accum.backend.tensorflow.inspection import windows
from keras_accum.backend.tensorflow.runtime import batching, distribute, feeding
from keras_accum.backend.tensorflow.runtime.capture import batch_norms
from keras_accum.inspection import causes, distances
from keras_accum.inspection.trials import Outcome, Trials
from keras_accum.mixin import AccumulationMixin, settings_of
from keras_accum.models import comparing, model_state
from keras_accum.models.step import has_own_step, wrappers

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
    parts = feeding.batches(model, x, y, sample_weight, most=steps)
    size = model.micro_batch_size if settings and settings.split else None
    if size and not isinstance(x, list) and batching.count_rows(parts[0]) > size:
        parts = parts[:1]  # These are the large batches that `fit` gets.
    _build(model, parts[0])
    with comparing.conditions(model):
        return _Examination(model, settings).report(parts, steps)


def _build(model: keras.Model, data: Any) -> None:
    """As `fit` would, so that no trial makes a variable that the model keeps."""
    with (
        distribute.scope(model.distribute_strategy),
        model_state.frozen(model_state.all_variables(model)),
    ):
        if has_own_step(model):
            return
        if distribute.active():
            keras_internals.build_for(model, data)
        else:
            model_state.build_quietly(model, keras.utils.unpack_x_y_sample_weight(data)[0])


class _Examination:
    def __init__(self, model: keras.Model, settings: Settings | None) -> None:
        self.model, self.settings, self.trials = model, settings, Trials(model)
        self.tolerance = comparing.tolerance(model)

    def report(self, parts: Sequence[Any], steps: int) -> Report:
        settings, is_split = self.settings, bool(self.settings and self.settings.split)
        try:
            whole = windows.join(self.model, parts) if len(parts) > 1 else parts[0]
        except windows.CannotJoin as reason:
            cause = f"{causes.UNKNOWN} the micro-batches make no large batch: {reason}."
            return Report(math.nan, math.nan, self.tolerance, (cause,), math.nan)
        parts = windows.cut(whole, steps) if len(parts) == 1 else parts
        if settings and is_split:
            half = (int(batching.count_rows(whole)) + 1) // 2
            size = min(self.model.micro_batch_size or half, half)
            settings, parts = dataclasses.replace(settings, micro_batch_size=size), [whole]
        elif settings:
            settings = Settings(accumulation_steps=len(parts), batch_norm=settings.batch_norm)
        reference = self.trials.unsplit(whole)
        ours = self.trials.accumulated(parts, settings)
        if report := self.compare(ours, reference):
            return report
        found = causes.of(self, parts, ours)
        if not self.compare(self.trials.unsplit(whole, seed=1), reference):
            found = [causes.NOISE, *(cause for cause in found if cause != causes.NONE_FOUND)]
        return dataclasses.replace(report, causes=tuple(found))

    def compare(self, ours: Outcome, reference: Outcome) -> Report:
        model, keys = self.model, reference.changes.keys()
        statistics = _keys(v for k in batch_norms(model) for v in k.non_trainable_weights) & keys
        weights = _keys(model.trainable_weights) & keys
        layers = keras_internals.all_layers(model)
        # Seeds move with each micro-batch, and metrics show in the logs.
        metrics = [
            variable for layer in layers for variable in keras_internals.metric_variables(layer)
        ]
        seeds = [*keras_internals.seed_states(model), *keras_internals.global_seeds()]
        ignored = _keys([*seeds, *metrics]) | reference.metrics
        others = [[key] for key in keys - statistics - weights - ignored]
        errors = [distances.of_changes(ours, reference, group) for group in (weights, *others)]
        # Across steps, a step of the user's own logs whatever it does for each micro-batch.
        if ours.step and (ours.step.settings.split or not has_own_step(model)):
            errors.append(distances.of_logs(ours, reference))
        gradient = distances.of_gradients(ours, reference)
        moved = distances.of_changes(ours, reference, statistics)
        return Report(gradient, moved, self.tolerance, (), max(errors))


def _keys(variables: Any) -> set[int]:
    return {id(keras_internals.tf_variable(variable).handle) for variable in variables}
