"""A step's part in `fit`, outside the traced graph: the window at each epoch's start and end."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_accum import backend
from keras_accum._support import keras_internals
from keras_accum._support.aliases import Run
from keras_accum.models.step import Step, wrappers
from keras_accum.optimizer import AccumulatingOptimizer
from keras_accum.window.saving import Position, saved_state_of


class Epochs(keras.callbacks.Callback):
    """Applies each epoch's last window, before validation and before other callbacks."""

    # Whether an epoch's end applies its window, or leaves it to the next.
    _flushes = True

    def _optimizers(self) -> Sequence[AccumulatingOptimizer]:
        raise NotImplementedError

    def on_train_begin(self, logs: Any = None) -> None:
        self._is_first = True

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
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
        if then and then.epoch < now.epoch and self._flushes:
            optimizer.flush()  # Its epoch is over.
        elif then and (then.is_live or then.steps == now.steps > 0 or self._is_restored()):
            warnings.warn(
                f"The window still holds {int(optimizer.pending_steps)} micro-batches of an epoch "
                "that did not end, and they join this epoch's first. If the data starts from its "
                "beginning again, they count twice: call `optimizer.reset()` before training goes "
                "on. A backup avoids this if it is made at an epoch's end.",
                stacklevel=2,
            )

    def _is_restored(self) -> bool:
        return keras_internals.was_restored(self.model)

    def on_test_begin(self, logs: Any = None) -> None:
        self.finish()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.finish()

    def finish(self) -> None:
        for optimizer in self._optimizers():
            saved_state_of(optimizer).position = None
            if self._flushes and int(optimizer.pending_steps):
                optimizer.flush()


class _EpochsOfStep(Epochs):
    """The callback that the mixin adds to `fit`. It also corrects the epoch's logs."""

    def __init__(self, step: Step, others: Sequence[keras.callbacks.Callback]) -> None:
        super().__init__()
        self._others = others
        self._step, self._flushes = step, step.settings.partial_window == "flush"
        self._losses: dict[str, Any] | None = None
        self._steps_left: int | None = None

    def _optimizers(self) -> Sequence[AccumulatingOptimizer]:
        return self._wrappers

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self._wrappers = wrappers(self._step.model)
        for callback in self._others:
            keras_internals.number_checkpoints_onwards(callback)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_begin(epoch, logs)
        self._losses, self._steps_left = None, self._steps()

    def after_steps(self, steps: int) -> None:
        """Ends the epoch after its last batch, so that a checkpoint then has the last update."""
        if self._steps_left is not None:
            self._steps_left -= steps
            if self._steps_left <= 0:
                self.finish()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.finish()
        # Keras may have read the epoch's logs while its last window was still open.
        logs.update({name: value for name, value in (self._losses or {}).items() if name in logs})

    def finish(self) -> None:
        if self._losses is not None:
            return
        self._losses = {}
        held = self._step.held
        was_open = held.batches or any(int(own.pending_steps) for own in self._wrappers)
        super().finish()
        if self._flushes:
            held.flush()  # A step of the user's own may have no wrapper that would.
        with backend.scope(self.model):
            for log in self._step.logs() if was_open else ():
                if log.is_used:
                    log.close()
                    self._losses = keras.tree.map_structure(_as_logged, log.results())

    def on_train_end(self, logs: Any = None) -> None:
        self._step.held.flush()


def _as_logged(value: Any) -> Any:
    return value if np.ndim(value) else float(value)


def train_function(step: Step, function: Run) -> Run:
    """Counts the epoch's steps. A callback that did would make Keras wait for each one's logs."""

    def counting(iterator: Any) -> Any:
        logs = function(iterator)
        if step.epochs:
            step.epochs.after_steps(step.model.steps_per_execution)
        return logs

    return counting


@contextlib.contextmanager
def with_epochs(step: Step, callbacks: Any) -> Iterator[Any]:
    """Yields the user's callbacks with ours in front."""
    is_list = isinstance(callbacks, keras.callbacks.CallbackList)
    others = list(callbacks.callbacks) if is_list else keras.tree.flatten(callbacks or [])
    outer, step.epochs = step.epochs, _EpochsOfStep(step, others)
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, step, "epochs", outer)
        if is_list:
            step.epochs.set_model(step.model)
            callbacks.callbacks.insert(0, step.epochs)
            stack.callback(callbacks.callbacks.remove, step.epochs)
            yield callbacks
        else:
            yield [step.epochs, *others]
