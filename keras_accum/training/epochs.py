"""The window's part in `fit` and `evaluate`: what happens as each pass over the data ends."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import keras
import numpy as np

from keras_accum._support import keras_internals
from keras_accum._support.aliases import Logs, Tensor
from keras_accum.backend import backend
from keras_accum.optimizer import AccumulatingOptimizer
from keras_accum.training import methods
from keras_accum.training.phase import Phase
from keras_accum.training.training import Training
from keras_accum.window.accumulator import accumulator_of
from keras_accum.window.saving import Position, saved_state_of
from keras_accum.window.variables import as_int

# What `fit` takes as its `callbacks`.
Callbacks: TypeAlias = Sequence[keras.callbacks.Callback] | keras.callbacks.CallbackList | None


class Epochs(keras.callbacks.Callback):
    """Applies each epoch's last window, before validation and before other callbacks."""

    # Whether an epoch's end applies its window, or leaves it to the next.
    _flushes = True

    def _optimizers(self) -> Sequence[AccumulatingOptimizer]:
        raise NotImplementedError

    def on_train_begin(self, logs: Logs = None) -> None:
        self._is_first = True

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        now = Position(epoch, self._steps() or -1)
        for optimizer in self._optimizers():
            saved = saved_state_of(optimizer)
            # Here, and not as training begins, because `BackupAndRestore` loads then.
            if self._is_first and int(optimizer.pending_steps):
                self._resume(optimizer, saved.position, now)
            saved.position = now._replace(is_live=True)
        self._is_first = False

    def _steps(self) -> int | None:
        return (self.params or {}).get("steps")

    def _resume(
        self, optimizer: AccumulatingOptimizer, then: Position | None, now: Position
    ) -> None:
        """Deals with a window that was open before this `fit` began."""
        is_restored = keras_internals.was_restored(self.model)
        if then and then.epoch < now.epoch and self._flushes:
            optimizer.flush()  # Its epoch is over.
        elif then and (then.is_live or then.steps == now.steps > 0 or is_restored):
            warnings.warn(
                f"The window still holds {int(optimizer.pending_steps)} micro-batches of an epoch "
                "that did not end, and they join this epoch's first. If the data starts from its "
                "beginning again, they count twice: call `optimizer.reset()` before training goes "
                "on. A backup avoids this if it is made at an epoch's end.",
                stacklevel=2,
            )

    def on_test_begin(self, logs: Logs = None) -> None:
        self.finish()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.finish()

    def finish(self) -> None:
        for optimizer in self._optimizers():
            saved_state_of(optimizer).position = None
            if self._flushes and int(optimizer.pending_steps):
                optimizer.flush()


class Fitting(Epochs):
    """The callback that the mixin adds to `fit`. It also corrects the epoch's logs."""

    def __init__(self, training: Training, others: Sequence[keras.callbacks.Callback]) -> None:
        super().__init__()
        self._others, self._phase = others, training.phases["train"]
        self._flushes = training.settings.partial_window == "flush"
        self.batches_left: int | None = None
        # What the epoch's last window has changed in the logs, once it has ended.
        self._last_logs: Logs | None = {}

    def _optimizers(self) -> Sequence[AccumulatingOptimizer]:
        return self._wrappers

    def on_train_begin(self, logs: Logs = None) -> None:
        super().on_train_begin(logs)
        self._wrappers = methods.wrappers(self.model)
        self._announce(is_starting=True)
        for callback in self._others:
            keras_internals.number_checkpoints_onwards(callback)

    def _announce(self, is_starting: bool) -> None:
        for optimizer in self._wrappers:
            accumulator_of(optimizer).window.held.is_fit_starting = is_starting

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._announce(is_starting=False)
        super().on_epoch_begin(epoch, logs)
        self._last_logs, self.batches_left = None, self._steps()

    def count(self, batches: int, logs: Logs) -> Logs:
        """Ends the epoch after its last batch, so that a checkpoint then has the last update.

        A callback that counted would make Keras wait for each step's logs.
        """
        if self.batches_left is not None:
            self.batches_left -= batches
            if self.batches_left <= 0:
                self.finish()
        return {**logs, **self._last_logs} if self._last_logs else logs

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.finish()
        # Keras may have read the epoch's logs while its last window was still open.
        logs.update(self._last_logs)

    def finish(self) -> None:
        if self._last_logs is not None:
            return
        self._last_logs = {}
        windows = [accumulator_of(optimizer).window for optimizer in self._wrappers]
        was_streaming = any(as_int(window.pending) for window in windows)
        was_holding = self._flushes and self._phase.holder.flush()
        super().finish()
        self._last_logs = _closing_logs(self.model, self._phase, was_streaming, was_holding)

    def on_train_end(self, logs: Logs = None) -> None:
        self._phase.holder.flush()  # A step of the user's own may have no wrapper that has.


class Evaluating(keras.callbacks.Callback):
    """The callback that the mixin adds to `evaluate`, which runs the last window.

    Attributes:
        last_logs: What that window has changed in the logs.
    """

    def __init__(self, training: Training, steps: int | None) -> None:
        super().__init__()
        self._phase, self.batches_left = training.phases["test"], steps
        self.last_logs: Logs = {}

    def on_test_begin(self, logs: Logs = None) -> None:
        self._phase.holder.drop()
        self._phase.filling = None

    def count(self, batches: int, logs: Logs) -> Logs:
        if self.batches_left is not None:
            self.batches_left -= batches
        return logs

    def on_test_end(self, logs: Logs = None) -> None:
        was_holding = self._phase.holder.flush()
        self.last_logs = _closing_logs(self.model, self._phase, not was_holding, was_holding)
        logs.update(self.last_logs)


def _closing_logs(model: keras.Model, phase: Phase, was_streaming: bool, was_holding: bool) -> Logs:
    """Returns the logs that have changed with the end of a window that was not full."""
    with backend.scope(model):
        if was_streaming:
            phase.log.close()
        logs = phase.holder.latest if was_holding else phase.log.results() if was_streaming else {}
    return keras.tree.map_structure(_as_logged, logs) if isinstance(logs, dict) else {}


def _as_logged(value: Tensor) -> float | np.ndarray:
    array = keras.ops.convert_to_numpy(value)
    return array if np.ndim(array) else float(array)


@contextlib.contextmanager
def within(phase: Phase, epoch: Fitting | Evaluating | None) -> Iterator[None]:
    """Within the block, the phase's batches belong to this pass, or to none."""
    outer, phase.epoch = phase.epoch, epoch
    try:
        yield
    finally:
        phase.epoch = outer


def listed(callbacks: Callbacks) -> list[keras.callbacks.Callback]:
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return list(callbacks.callbacks)
    return keras.tree.flatten(callbacks or [])


@contextlib.contextmanager
def in_front(
    model: keras.Model, ours: keras.callbacks.Callback, callbacks: Callbacks
) -> Iterator[Callbacks]:
    """Yields the user's callbacks with ours before them."""
    if not isinstance(callbacks, keras.callbacks.CallbackList):
        yield [ours, *listed(callbacks)]
        return
    ours.set_model(model)
    callbacks.callbacks.insert(0, ours)
    try:
        yield callbacks
    finally:
        callbacks.callbacks.remove(ours)
