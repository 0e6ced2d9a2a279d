"""Held windows: batches wait in host memory, and run together when their window is full."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
from rich import filesize

from keras_accum._support import batches
from keras_accum._support.aliases import Data, Logs
from keras_accum._support.messages import Messages
from keras_accum.backend import backend
from keras_accum.backend.protocol import Planned
from keras_accum.layers import model_state
from keras_accum.training.counting import Filling
from keras_accum.window.accumulator import accumulators_of
from keras_accum.window.held import Held
from keras_accum.window.variables import as_int


class HostBatch(NamedTuple):
    """A batch in host memory, as one piece for each replica in this process."""

    pieces: Sequence[Data]


class _HeldWindow(NamedTuple):
    batches: tuple[HostBatch, ...]
    filling: Filling
    # Finding them takes a walk through the whole model, so that is done once for each window.
    optimizers: Sequence[keras.Optimizer]


class Holder(Held):
    """Holds the batches of one phase. In training, all of the model's wrappers share them.

    Attributes:
        plan: Returns the run of a window's pieces.
        latest: The logs of the last window that ran, until an epoch starts.
    """

    def __init__(self, model: keras.Model, messages: Messages, phase: str) -> None:
        self._model, self._messages, self._phase = model, messages, phase
        self._window: _HeldWindow | None = None
        self.plan: Callable[[Sequence[Data]], Planned]
        self.latest: Logs | None = None

    @property
    def batches(self) -> Sequence[HostBatch]:
        return self._window.batches if self._window else ()

    def drop(self) -> None:
        self._window = None

    def flush(self) -> bool:
        if window := self._window:
            self._close(window, lambda run, _: run())
        return bool(window)

    def take_over(self, earlier: Held) -> None:
        """Takes the batches that the model has held under its last settings."""
        if isinstance(earlier, Holder) and earlier._model is self._model and earlier._window:
            self._window, self.plan, earlier._window = earlier._window, earlier.plan, None
        earlier.flush()

    def begin(self, batch: HostBatch, filling: Filling, reason: str | None) -> None:
        """Opens a window, of which this will be the first batch."""
        self._window = _HeldWindow((), filling, self._optimizers())
        if self._phase != "train":
            return
        for accumulator in accumulators_of(self._window.optimizers):
            with accumulator.runtime.scope():
                accumulator.updated.assign(0)
        if reason and not self._messages.has_told("held"):
            count = filling.after(batch.pieces).expected_batches
            size = count * sum(map(backend.bytes_of, batches.tensors_in(batch.pieces)))
            self._messages.info(
                f"Each window is held and runs when it is full, because {reason}. The host keeps "
                f"{count} batches, which at the size of the first is {filesize.decimal(size)}.",
                "held",
            )

    def take(self, batch: HostBatch, while_reading: Callable[..., Logs]) -> Logs | None:
        """Holds one more batch, runs the window if that fills it, and returns the latest logs.

        `while_reading(run, count)` is to call `run`, and to read so many batches meanwhile.
        """
        assert self._window
        filling = self._window.filling.after(batch.pieces)
        window = self._window._replace(batches=(*self.batches, batch), filling=filling)
        if window.filling.is_full:
            self._close(window, while_reading)
        else:
            self._window = window
        return self.latest

    def _close(self, window: _HeldWindow, while_reading: Callable[..., Logs]) -> None:
        """Runs the window, which is what is held, with or without one more batch."""
        earlier, counts, snapshot = self._window, _update_counts(window.optimizers), None
        try:
            self.drop()
            planned = self.plan(_pieces_of(window.batches))
            snapshot = backend.snapshot(planned.at_risk)
            self.latest = while_reading(planned.run, len(window.batches))
        except BaseException as error:
            if _update_counts(self._optimizers()) != counts:
                raise
            if snapshot:
                snapshot.restore()
            self._window = earlier if earlier and earlier.batches else None
            if self.batches and self._phase == "train":
                backend.add_to_message(
                    error,
                    f"No update was made, and the window still holds {len(self.batches)} batches. "
                    "If one of those is the cause, drop them with `optimizer.reset()`.",
                )
            raise

    def _optimizers(self) -> list[keras.Optimizer]:
        is_training = self._phase == "train"
        return model_state.objects_of_type(self._model, keras.Optimizer) if is_training else []


def _update_counts(optimizers: Sequence[keras.Optimizer]) -> list[int] | None:
    """Returns the optimizers' counts of updates, or None if a failed step has lost them."""
    accumulators = accumulators_of(optimizers)
    if any(accumulator.has_lost_state() for accumulator in accumulators):
        return None
    counters = [*(each.iterations for each in optimizers), *(each.skipped for each in accumulators)]
    return list(map(as_int, counters))


def _pieces_of(held: Sequence[HostBatch]) -> list[Data]:
    """Returns all pieces in one form, since `train_on_batch` adds a None that `fit` does not."""
    pieces = [piece for batch in held for piece in batch.pieces]
    if len({len(piece) if isinstance(piece, tuple) else 1 for piece in pieces}) == 1:
        return pieces
    unpacked = map(keras.utils.unpack_x_y_sample_weight, pieces)
    return [keras.utils.pack_x_y_sample_weight(*parts) for parts in unpacked]
