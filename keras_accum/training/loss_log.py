"""Logs a streamed window's loss as the large batch's would be logged."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
from keras import ops

from keras_accum._support import keras_internals
from keras_accum._support.aliases import Tensor
from keras_accum._support.dtypes import wide
from keras_accum.window.runtime import Runtime
from keras_accum.window.variables import per_replica


class Entry(NamedTuple):
    """What one batch adds to one of Keras's loss trackers, and to that loss of the window.

    The window's loss is the sum of the `numerator`s over that of the `denominator`s, unless all of
    those are 0. Then it is a sum.
    """

    numerator: Tensor
    denominator: Tensor
    tracked_total: Tensor
    tracked_count: Tensor


class LossLog:
    """Corrects Keras's loss trackers, which average over rows, whenever a window closes.

    Until then they have each batch's own loss, so that the logs move with every step.
    """

    def __init__(self, model: keras.Model, runtime: Runtime) -> None:
        self._model, self._runtime = model, runtime
        # The sums of the open window's entries, with a row for each tracker.
        self._sums: keras.Variable | None = None

    @property
    def variables(self) -> list[keras.Variable]:
        return [] if self._sums is None else [self._sums]

    @property
    def is_used(self) -> bool:
        return self._sums is not None

    def add(self, entries: Sequence[Entry]) -> None:
        """Takes one entry for each tracker. Each replica calls it."""

        def create() -> None:
            if self._sums is None:
                self._sums = per_replica("open_losses", (len(entries), len(Entry._fields)), wide())

        self._runtime.once(lambda: self._runtime.create(create))
        table = [ops.stack([ops.cast(number, wide()) for number in entry]) for entry in entries]
        self._runtime.increase(self._sums, ops.stack(table))

    def close(self) -> None:
        """Corrects the trackers, now that the window is complete. It runs across replicas."""
        if not self.is_used:
            return
        window = Entry(*ops.unstack(self._runtime.read(self._sums), axis=1))
        loss = window.numerator / ops.where(window.denominator != 0, window.denominator, 1.0)
        rows = window.tracked_count[0]
        # An infinite loss is in the tracker already, and must not turn into NaN.
        totals = ops.where(ops.isfinite(loss), loss * rows - window.tracked_total, 0.0)
        for i, tracker in enumerate(keras_internals.loss_trackers(self._model)):
            tracker.total.assign_add(ops.cast(totals[i], tracker.total.dtype))
            tracker.count.assign_add(ops.cast(rows - window.tracked_count[i], tracker.count.dtype))
        self.reset()

    def reset(self) -> None:
        if self._sums is not None:
            self._sums.assign(ops.zeros(self._sums.shape, wide()))

    def results(self) -> dict[str, Tensor]:
        trackers = keras_internals.loss_trackers(self._model) if self.is_used else ()
        return {tracker.name: tracker.result() for tracker in trackers}
