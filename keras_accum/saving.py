"""The optimizer's state in `.keras` and `.weights.h5` files.

The inner optimizer's variables lie where Keras puts a plain optimizer's, so files move between
plain models and ours. Everything else lies in a group of its own, by name.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_accum import _checks, _distribute, _internals
from keras_accum.accumulator import Accumulator
from keras_accum.window import read

Arrays = Sequence[np.ndarray]

# Every optimizer has at most these before it is built: `iterations` and the learning rate.
_UNBUILT = 2
# A `LossScaleOptimizer` saves those two, its counter and its scale, then its inner optimizer's.
_LOSS_SCALE_PREFIX = 4


class SavedState(_internals.Saveable):
    """Writes and reads an accumulator. What is read before the build waits for it."""

    def __init__(self, accumulator: Accumulator) -> None:
        self.accumulator = accumulator
        self.waiting_inner: Arrays = []
        self.waiting_sums: Arrays = []
        self.loaded_at_once = 0

    def save_inner(self, store: Any) -> None:
        arrays = [variable.numpy() for variable in self.accumulator.inner.variables]
        for i, array in enumerate([*arrays, *self.waiting_inner[len(arrays) :]]):
            store[str(i)] = array

    def load_inner(self, store: Any) -> None:
        arrays = [np.array(store[str(i)]) for i in range(len(store.keys()))]
        accumulator = self.accumulator
        model = accumulator.window.moments.model
        if model is not None and len(arrays) > _UNBUILT:
            accumulator.build(model.trainable_variables)
        if _is_loss_scale_state(arrays):
            accumulator.loss_scale.finite_streak.assign(arrays[2])
            accumulator.loss_scale.scale.assign(arrays[3])
            arrays = arrays[_LOSS_SCALE_PREFIX:]
        variables = accumulator.inner.variables
        self.waiting_inner, self.loaded_at_once = [], len(variables)
        if len(arrays) <= _UNBUILT and not (arrays and arrays[0]):
            # Saved before any update, so there are no slots to restore.
            if len(arrays) != len(variables):
                return
        elif not accumulator.inner.built:
            self.waiting_inner, arrays = arrays, arrays[: len(variables)]
        _assign(variables, arrays, "the inner optimizer")

    def save_own_variables(self, store: Any) -> None:
        accumulator, window = self.accumulator, self.accumulator.window
        store["format_version"] = np.array(_checks.FORMAT_VERSION)
        for variable in self._named():
            store[variable.name] = variable.numpy()
        if read(window.pending):
            sums = [v.numpy() for v in self._sums()] if accumulator.built else self.waiting_sums
            for i, array in enumerate(sums):
                store[f"sum_{i}"] = array
            store["moments"] = window.moments.to_array()

    def load_own_variables(self, store: Mapping[str, Any]) -> None:
        accumulator = self.accumulator
        names = list(store.keys())
        if names:
            _checks.readable_format(int(np.array(store["format_version"])))
        count = sum(name.startswith("sum_") for name in names)
        sums = [np.array(store[f"sum_{i}"]) for i in range(count)]
        model = accumulator.window.moments.model
        if sums and model is not None:
            accumulator.build(model.trainable_variables)
        if sums and accumulator.built:
            _check(self._sums(), sums, "the unfinished window")
        with _distribute.scope(accumulator.strategy):
            accumulator.reset()
            if names:
                named = self._named()
                _assign(named, [np.array(store[v.name]) for v in named], "the window")
            self.waiting_sums = sums
            if sums:
                accumulator.window.moments.from_array(np.array(store["moments"]))
            if accumulator.built:
                self.deliver()

    def set_weights(self, variables: Sequence[keras.Variable], arrays: Arrays) -> None:
        inner = self.accumulator.inner.variables
        _assign(inner if len(arrays) == len(inner) else variables, arrays, "the optimizer")

    def is_waiting(self) -> bool:
        return bool(self.waiting_inner or self.waiting_sums)

    def deliver(self) -> None:
        """Assigns what waited for the build."""
        with _distribute.creating(self.accumulator.strategy):
            if self.waiting_inner:
                variables = self.accumulator.inner.variables
                _check(variables, self.waiting_inner, "the inner optimizer")
                # The first ones were loaded at once, and a callback may have set the rate since.
                first = self.loaded_at_once
                _assign(variables[first:], self.waiting_inner[first:], "the inner optimizer")
            if self.waiting_sums:
                _assign(self._sums(), self.waiting_sums, "the unfinished window")
        self.waiting_inner, self.waiting_sums = [], []

    def _named(self) -> list[keras.Variable]:
        window = self.accumulator.window
        scalars = [window.pending, window.length, window.rows, window.weight]
        return [*scalars, *self.accumulator.counters()]

    def _sums(self) -> list[keras.Variable]:
        return [self.accumulator.window.seen, *self.accumulator.window.sums]


def _is_loss_scale_state(arrays: Arrays) -> bool:
    """Only a `LossScaleOptimizer` starts with these scalars and a learning rate of 0."""
    head = arrays[: _LOSS_SCALE_PREFIX + 1]
    kinds = "".join(array.dtype.kind for array in head if array.shape == ())
    return kinds == "ififi" and not head[1]


def _check(variables: Sequence[keras.Variable], arrays: Arrays, owner: str) -> None:
    ours, theirs = ([tuple(v.shape) for v in values] for values in (variables, arrays))
    if ours != theirs:
        difference = "other shapes" if len(ours) == len(theirs) else len(ours)
        raise ValueError(
            f"The saved state of {owner} does not fit: the file has {len(theirs)} variables and "
            f"this optimizer has {difference}. "
            "To resume, use the same optimizer and the same trainable layers. To take the model's "
            "weights alone, call `load_weights` before `compile`, or `load_model(compile=False)`."
        )


def _assign(variables: Sequence[keras.Variable], arrays: Arrays, owner: str) -> None:
    _check(variables, arrays, owner)
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array)
