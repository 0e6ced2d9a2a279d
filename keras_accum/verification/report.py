"""`verify`: does accumulation give this model the large batch's update?"""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_accum import _data, _distribute
from keras_accum.convert import plain_copy
from keras_accum.optimizer import AccumulatingOptimizer
from keras_accum.settings import Settings
from keras_accum.steps import tensors
from keras_accum.verification.trials import Trials, distances, in_inference

# By the coarsest type that the model computes in.
_TOLERANCES = {"bfloat16": 4e-2, "float16": 5e-3, "float32": 1e-4}


@dataclasses.dataclass(frozen=True)
class Report:
    """What `verify` found. It is true if accumulation is exact, and prints as a table.

    Attributes:
        gradient_error: The accumulated gradient's distance from the unsplit one, relative to it.
        statistics_error: The same for the step that the moving statistics take.
        tolerance: The error that rounding can explain.
        causes: Why it is not exact, each with its fix.
    """

    gradient_error: float
    statistics_error: float
    tolerance: float
    causes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.gradient_error <= self.tolerance and self.statistics_error <= self.tolerance

    def __str__(self) -> str:
        lines = [f"{'':<19}{'error':>9}{'allowed':>9}"]
        for name, error in (
            ("gradient", self.gradient_error),
            ("moving statistics", self.statistics_error),
        ):
            verdict = "ok" if error <= self.tolerance else "differs"
            lines.append(f"{name:<19}{error:>9.1e}{self.tolerance:>9.0e}  {verdict}")
        lines.append(f"Accumulation is {'exact' if self else 'not exact'} on this batch.")
        return "\n".join([*lines, *(f"- {cause}" for cause in self.causes)])


def verify(model: keras.Model, x: Any, y: Any = None, sample_weight: Any = None) -> Report:
    """Compares the compiled model's accumulated update with the unsplit one, on one batch.

    It runs eagerly on one device, with dropout off, and leaves all state as it was.

    Args:
        model: A model that is compiled to accumulate, with the mixin or the wrapper.
        x: The inputs of a batch that fits in memory unsplit. It needs at least two rows.
        y: The targets.
        sample_weight: As for `fit`.
    """
    if not isinstance(getattr(model, "optimizer", None), AccumulatingOptimizer):
        raise ValueError(
            "`verify` needs a model that is compiled to accumulate. Compile it with an "
            "`AccumulatingOptimizer`, or with the mixin's `accumulation_steps` or "
            "`micro_batch_size`."
        )
    if type(plain_copy(model)).train_step is not keras.Model.train_step:
        raise ValueError(
            f"`{type(model).__name__}` has its own `train_step`, so `verify` cannot know its "
            "unsplit update. Move the custom part into `compute_loss`."
        )
    data = tensors.convert(
        _data.preprocess(model, keras.utils.pack_x_y_sample_weight(x, y, sample_weight))
    )
    if (
        not any(hasattr(leaf, "shape") for leaf in tf.nest.flatten(data))
        or tensors.count_rows(data) < 2
    ):
        raise ValueError("`verify` needs one batch of arrays with at least 2 rows, to cut it up.")
    return _distribute.outside_scope(lambda: _examine(model, data))


def _examine(model: keras.Model, data: Any) -> Report:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The report says it better.
        trials = Trials(model, data)
        with in_inference(trials.random_layers()):
            reference = trials.unsplit()
            rounding = next((t for dtype, t in _TOLERANCES.items() if dtype in trials.dtypes), 1e-8)
            tolerance = max(rounding, 3 * trials.noise(reference))
            report = Report(*distances(trials.accumulated(trials.own), reference), tolerance)
            causes = [] if report else list(_causes(trials, tolerance))
    if tolerance > rounding:
        causes.append(
            "The model draws random numbers outside training mode too, so only errors above "
            "that noise can show."
        )
    return dataclasses.replace(report, causes=tuple(causes))


def _causes(trials: Trials, tolerance: float) -> Iterator[str]:
    """Tries one remedy after another. Each that changes the result has found a cause."""
    way, norms = trials.own, trials.training_batch_norms()
    if norms and not way.settings.exact:
        yield (
            f"BatchNormalization in training mode ({_names(norms)}) normalises each micro-batch "
            'by its own moments. Compile with `micro_batch_size` and `batch_norm="exact"`, or '
            "freeze the layers."
        )
    needs_mixin = (
        "The wrapper alone gives all micro-batches the same weight, whatever their sizes, masks "
        "and reduction, and does not pool moving statistics. It needs the mixin: use "
        "`keras_accum.with_accumulation(model)`."
    )
    if norms and not way.mixin:
        yield needs_mixin
    split = Settings(micro_batch_size=trials.size)
    remedies: list[tuple[bool, dict[str, Any], str | None]] = [
        (not way.mixin, {"mixin": True}, None if norms else needs_mixin),
        (
            way.reduction == "sum",
            {"reduction": "mean"},
            'The loss is a mean, but the optimizer has `reduction="sum"`. Use `"mean"`.',
        ),
        (
            not way.settings.split,
            {"settings": split},
            "The loss has terms that are averaged over different things, such as outputs with "
            "different masks. Compile with `micro_batch_size`.",
        ),
        (
            not way.settings.whole_batch_loss,
            {"settings": dataclasses.replace(split, whole_batch_loss=True)},
            "The loss couples rows, or averages in a way that cannot be seen from outside. "
            "Compile with `micro_batch_size` and `whole_batch_loss=True`.",
        ),
    ]
    with in_inference(norms):
        last = trials.accumulated(way)
        for applies, change, cause in remedies:
            if applies:
                way = way._replace(**change)
                before, last = last, trials.accumulated(way)
                if cause and distances(before, last)[0] > tolerance:
                    yield cause
        if distances(last, trials.unsplit())[0] <= tolerance:
            return
        if mixers := trials.row_mixers(tolerance):
            yield (
                f"A layer mixes rows ({_names(mixers)}): its output for one depends on the others. "
                "No option mends that. Make it work row by row, or move the part into "
                "`compute_loss` and compile with `whole_batch_loss=True`."
            )
        else:
            yield (
                "A layer adds a loss that is not a mean over rows, or changes its state on each "
                "call. Give `add_loss` a mean, or one value for each row if they should be summed."
            )


def _names(layers: Sequence[keras.Layer]) -> str:
    shown = ", ".join(f"'{layer.name}'" for layer in layers[:3])
    return shown if len(layers) <= 3 else f"{shown} and {len(layers) - 3} more"
