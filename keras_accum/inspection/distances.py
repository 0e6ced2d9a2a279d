"""How far one trial's outcome is from another's."""

import math
from collections.abc import Collection, Hashable, Iterable

import keras
import numpy as np

from keras_accum._support.aliases import Data
from keras_accum.inspection.trials import Outcome

# How much storing a number may round it, relative to its size.
_SPACINGS = {"float16": 2.0**-7, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}


def _vector(values: Iterable[Data]) -> np.ndarray:
    return np.concatenate([[], *(np.ravel(value).astype("float64") for value in values)])


def _relative(difference: float | np.floating, size: float | np.floating) -> float:
    if difference <= 0:
        return 0.0
    return float(difference / size) if size and np.isfinite(difference) else math.inf


def of_gradients(ours: Outcome, reference: Outcome) -> float:
    """Returns the largest relative error of any optimizer. A missing gradient counts as zeros."""
    errors = [0.0]
    for (count, first), (updates, second) in zip(ours.gradients, reference.gradients, strict=True):
        difference = _vector(first.get(key, 0) - second.get(key, 0) for key in first | second)
        size = np.linalg.norm(_vector(second.values()))
        errors.append(_relative(np.linalg.norm(difference), size) if count == updates else math.inf)
    return max(errors)


def of_changes(ours: Outcome, reference: Outcome, keys: Collection[Hashable]) -> float:
    """Returns the error relative to how far these variables moved, less their rounding."""
    differences, moves, floors = [], [], []
    for key in keys:
        before = (reference.changes.get(key) or ours.changes[key])[0]
        other, after = (each.changes.get(key, (before, before))[1] for each in (ours, reference))
        if after.dtype.kind not in "OSU":  # A variable may hold strings.
            differences.append(_vector([other]) - _vector([after]))
            moves.append(_vector([after]) - _vector([before]))
            spacing = _SPACINGS.get(after.dtype.name, 0)
            floors.append(_vector([after]) * spacing * (differences[-1] != 0))
    difference, size, floor = (np.linalg.norm(_vector(v)) for v in (differences, moves, floors))
    return _relative(difference - 2 * floor, size)


def of_logs(ours: Outcome, reference: Outcome) -> float:
    if not isinstance(reference.logs, dict):
        return 0.0
    errors = [0.0]
    for name, value in reference.logs.items():
        first, second = (_vector(keras.tree.flatten(logged)) for logged in (ours.logs[name], value))
        if not np.array_equal(first, second, equal_nan=True):
            # A value near zero is a difference of larger ones, and rounds as those do.
            size = max(float(np.linalg.norm(second)), 0.1)
            errors.append(_relative(np.linalg.norm(first - second), size))
    return max(errors)
