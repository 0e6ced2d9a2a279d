"""Callbacks for `fit`."""

import numbers
from collections.abc import Callable, Mapping

import keras

from keras_accum._support import checks
from keras_accum._support.aliases import Logs
from keras_accum.optimizer import AccumulatingOptimizer
from keras_accum.training.epochs import Epochs
from keras_accum.training.methods import wrappers

__all__ = ["AccumulationScheduler", "FlushWindow"]


def _optimizers(callback: keras.callbacks.Callback, nested: bool) -> list[AccumulatingOptimizer]:
    if not (optimizers := wrappers(callback.model, nested)):
        raise ValueError(
            f"`{type(callback).__name__}` needs a model that accumulates. Compile it with an "
            "`AccumulatingOptimizer`, or with the mixin's `accumulation_steps`."
        )
    return optimizers


class FlushWindow(Epochs):
    """Applies each epoch's unfinished window, before validation.

    It is for an `AccumulatingOptimizer` on a plain model; the mixin does this by itself. Put it
    first in `callbacks`, so that checkpoints see the update.
    """

    def _optimizers(self) -> list[AccumulatingOptimizer]:
        return _optimizers(self, nested=True)

    def on_train_begin(self, logs: Logs = None) -> None:
        super().on_train_begin(logs)
        self._optimizers()


class AccumulationScheduler(keras.callbacks.Callback):
    """Sets the number of micro-batches in a window at the start of each epoch.

    Args:
        schedule: A function from the epoch, counted from 0, to the steps. Or a mapping such as
            `{0: 2, 10: 8}`, where each value holds until the next key.
    """

    def __init__(self, schedule: Mapping[int, int] | Callable[[int], int]) -> None:
        super().__init__()
        if isinstance(schedule, Mapping) and schedule:
            for epoch, steps in schedule.items():
                if isinstance(epoch, bool) or not isinstance(epoch, numbers.Integral) or epoch < 0:
                    raise ValueError(
                        f"The keys of `schedule` must be epochs, from 0. Received: {epoch!r}."
                    )
                checks.positive_int("steps", steps)
        elif not callable(schedule):
            raise ValueError(
                "`schedule` must be a function of the epoch, or a mapping such as {0: 2, 10: 8}. "
                f"Received: schedule={schedule!r}."
            )
        self.schedule = schedule

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        optimizers = _optimizers(self, nested=False)
        if callable(self.schedule):
            steps = self.schedule(epoch)
        else:
            # The last key so far, not this epoch's alone: a resumed run starts anywhere.
            started = [start for start in self.schedule if start <= epoch]
            if not started:
                return
            steps = self.schedule[max(started)]
        for optimizer in optimizers:
            optimizer.steps = steps
