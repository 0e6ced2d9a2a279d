"""The names that `keras_accum.backend` gives on JAX, beside the defaults."""

import functools
from typing import Any

import jax
import keras
import numpy as np

from keras_accum._support.aliases import Data, Tensor
from keras_accum.backend.jax import devices
from keras_accum.backend.jax.inspection.measuring import measure_moments
from keras_accum.backend.jax.inspection.trials import (
    Snapshot,
    Trials,
    cut_batch,
    for_comparing,
    join_batches,
)
from keras_accum.backend.jax.internals import build as build_for_trials
from keras_accum.backend.jax.steps.across import AcrossSteps, why_held
from keras_accum.backend.jax.steps.split import Split, report_on_plan
from keras_accum.backend.jax.steps.split import most_rows as count_rows
from keras_accum.backend.jax.window import Accumulator
from keras_accum.models import feeding

STEP_ARGUMENTS = ("state", "data")
variable_id = id


def known_value(tensor: Tensor) -> Any:
    return None if isinstance(tensor, jax.core.Tracer) else np.asarray(tensor)


def python_function(method: Any) -> Any:
    """Returns the function within `jax.jit`, or None for any other."""
    return method.__wrapped__ if isinstance(method, jax.stages.Wrapped) else None


def as_tensors(data: Data) -> Data:
    return jax.tree.map(devices.as_array, data)


def batches(model: keras.Model, x: Any, y: Any, weights: Any, most: int = 1) -> list[Data]:
    def convert(leaf: Any) -> Any:
        array = np.asarray(leaf)
        # JAX has no strings. A keras-hub task takes a list of them, and gives numbers.
        return array.tolist() if array.dtype.kind in "OSU" else devices.as_array(array)

    return feeding.batches(model, (x, y, weights), most, functools.partial(jax.tree.map, convert))


__all__ = [
    "STEP_ARGUMENTS",
    "Accumulator",
    "AcrossSteps",
    "Snapshot",
    "Split",
    "Trials",
    "as_tensors",
    "batches",
    "build_for_trials",
    "count_rows",
    "cut_batch",
    "for_comparing",
    "join_batches",
    "known_value",
    "measure_moments",
    "python_function",
    "report_on_plan",
    "variable_id",
    "why_held",
]
