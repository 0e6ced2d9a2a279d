"""`recalibrate_statistics`, which takes a model's statistics from a whole data set."""

import contextlib
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_accum import backend
from keras_accum._support import checks, keras_internals
from keras_accum.models import feeding
from keras_accum.statistics import norm_layers


def recalibrate_statistics(
    model: keras.Model,
    data: Any,
    *,
    batch_size: int | None = None,
    steps: int | None = None,
    verbose: str | int = "auto",
) -> None:
    """Sets a model's normalisation statistics to those of `data`, under its current weights.

    First each `Normalization` layer without a fixed mean is fitted to the inputs that it gets.
    Then each unfrozen `BatchNormalization` gets the pooled moments for moving statistics. All
    other layers run as in `predict`. If anything goes wrong, nothing changes.

    Args:
        model: Any Keras model. It needs no mixin and no `compile`.
        data: Arrays, a `tf.data.Dataset`, a `PyDataset` or a generator, with or without labels.
        batch_size: For arrays. The default is 32.
        steps: How many batches to read. Data that never ends needs it.
        verbose: 0 hides the progress bar.
    """
    checks.can_trace("`recalibrate_statistics`")
    checks.keras_3(type(model))
    checks.one_of("verbose", verbose, "auto", 0, 1, 2, False, True)
    batch_size = None if batch_size is None else checks.positive_int("batch_size", batch_size)
    steps = None if steps is None else checks.positive_int("steps", steps)
    backend.check_model(model)
    norm_layers.check_poolable(norm_layers.batch_norms(model))

    def use(layers: Sequence[keras.Layer], found: Sequence[np.ndarray]) -> None:
        if not all(counts.any() for counts, _, _ in found):
            raise ValueError(feeding.NO_ROWS)
        variables = [variable for layer in layers for variable in norm_layers.statistics(layer)]
        undo.callback(_refresh, model, layers)
        undo.callback(backend.Snapshot(variables).restore)
        for layer, pooled in zip(layers, found, strict=True):
            _assign(layer, pooled)
        _refresh(model, layers)

    with backend.scope(model), contextlib.ExitStack() as undo:
        level = 1 if verbose == "auto" else int(verbose)
        backend.measure_moments(model, data, batch_size, steps, level, use)
        undo.pop_all()


def _assign(layer: keras.Layer, pooled: np.ndarray) -> None:
    for variable, values in zip(norm_layers.statistics(layer), pooled[1:], strict=True):
        values = ops.cast(values.reshape(variable.shape), variable.dtype)
        if not ops.all(ops.isfinite(values)):
            raise ValueError(
                f"The inputs of layer '{layer.name}' are not all finite, or their variance "
                f"overflows {variable.dtype}. Remove NaN and infinity from the data. "
                "Nothing changed."
            )
        variable.assign(values)


def _refresh(model: keras.Model, layers: Sequence[keras.Layer]) -> None:
    """Makes each `Normalization` use its new statistics, which traces hold as constants."""
    fitted = [layer for layer in layers if isinstance(layer, keras.layers.Normalization)]
    for layer in fitted:
        layer.finalize_state()
    for holder in keras_internals.all_layers(model) if fitted else ():
        if isinstance(holder, keras.Model):
            keras_internals.forget_traces(holder)
