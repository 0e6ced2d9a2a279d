"""Held windows: batches wait in host memory, and run together when their window is full."""

import abc
import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
from rich import filesize

from keras_accum._support.aliases import Data
from keras_accum._support.causes import Cause
from keras_accum.models import model_state
from keras_accum.models.step import Step, wrappers
from keras_accum.window.accumulator import Accumulator, accumulator_of
from keras_accum.window.held import Held
from keras_accum.window.variables import as_int

ON_REQUEST = "`hold_batches=True` asks for that"
_HINT = (
    "No update was made, and the window still holds {} earlier batches. If one of those is the "
    "cause, drop them with `optimizer.reset()`."
)


class CannotHold(ValueError):
    """A window's batches cannot run together. Its argument says why."""


class _Open(NamedTuple):
    """A window's batches, how much they hold, and the number of them at which it is full.

    `has_nones` says whether they are `(x, y, None)`, as `train_on_batch` feeds them and `fit` not.
    """

    batches: tuple[Any, ...] = ()
    samples: int = 0
    length: int = 0
    has_nones: bool = False


class Holder(Held, abc.ABC):
    """Holds the batches of one model. All of its wrappers share this one window.

    It is also the `OpenLog` of those batches, since they reach the logs only when they run.

    Attributes:
        reason: Why the batches are held, or None if they are streamed.
        applied: The wrappers that the step applies.
        latest: The logs of the last window that ran, or zeros in their place.
    """

    # How many of the batches the device holds, in the words of the notice.
    ON_DEVICE = "one at a time"

    def __init__(self, step: Step) -> None:
        self.step, self.model, self.settings = step, step.model, step.settings
        self.reason: str | None = None
        self.applied: Sequence[Accumulator] = ()
        self.latest: Any = None
        self._open = _Open()
        self._accumulators: Sequence[Accumulator] = ()
        self._counters: Sequence[keras.Variable] = ()
        self._has_run_last = False

    # What a backend gives

    @abc.abstractmethod
    def _on_host(self, data: Data) -> Any:
        """Returns a batch in host memory that shares nothing with the data."""

    @abc.abstractmethod
    def _samples(self, batch: Any) -> int:
        """Returns what `count_samples` counts in a held batch, over all replicas."""

    @abc.abstractmethod
    def _bytes(self, batch: Any) -> int:
        """Returns the memory that a held batch takes in this process."""

    @abc.abstractmethod
    def _run(self, batches: Sequence[Any], undo: contextlib.ExitStack) -> Any:
        """Runs held batches as one, and returns the logs. It may raise `CannotHold`.

        `undo` is closed if the run fails before any update, to put back what else it has written.
        """

    @abc.abstractmethod
    def _stream(self, batch: Any) -> Any:
        """Adds a held batch's gradient to the window, and returns the logs."""

    # The window's side

    @property
    def batches(self) -> Sequence[Any]:
        return self._open.batches

    def drop(self) -> None:
        self._open = _Open()

    def flush(self) -> bool:
        if not self.batches or self._has_sums():
            self.release()
            return False
        self._close(self._open)
        return self._has_run_last

    def release(self) -> None:
        while self.batches:
            first, *rest = self.batches
            self._open, self._has_run_last = _Open(tuple(rest)), False
            self.latest = self._stream(first)

    # The step's side

    def attach(self) -> None:
        """Takes the model's wrappers over, and any batches that an earlier `compile` has held."""
        if self._counters and all(own.window.held is self for own in self._accumulators):
            return
        self._accumulators = list(map(accumulator_of, wrappers(self.model)))
        optimizers = model_state.held(self.model, keras.Optimizer)
        self._counters = [o.iterations for o in optimizers]
        self._counters += [accumulator.skipped for accumulator in self._accumulators]
        for window in (accumulator.window for accumulator in self._accumulators):
            earlier = window.held
            if earlier is not self and earlier.batches:
                if isinstance(earlier, Holder) and earlier.model is self.model:
                    self._open = earlier._open
                    earlier.drop()
                earlier.release()
            window.held = self

    def wants(self) -> bool:
        """Whether the next batch is to be held. If not, those that wait are streamed now."""
        if self.reason and self._has_sums():
            self.step.messages.notice(
                "The open window has gradients in it already, so it is streamed to its end, and "
                f"may differ from the large batch: {self.reason}. Later windows are held.",
                "has sums",
            )
        elif self.reason and (self.batches or self._has_one_length()):
            return True
        self.release()
        self._has_run_last = False
        return False

    def take(self, data: Data) -> Any:
        """Holds one more batch, runs the window if that fills it, and returns the latest logs."""
        earlier = self._open
        has_nones = isinstance(data, tuple) and len(data) == 3 and data[2] is None
        if earlier.batches and has_nones != earlier.has_nones:
            has_nones, data = earlier.has_nones, keras.utils.unpack_x_y_sample_weight(data)
            data = data if has_nones else keras.utils.pack_x_y_sample_weight(*data)
        batch, budget = self._on_host(data), self.settings.samples_per_update
        samples = earlier.samples + (self._samples(batch) if budget else 0)
        length = earlier.length or self._lengths().pop()
        now = _Open((*earlier.batches, batch), samples, length, has_nones)
        if not earlier.batches:
            self._tell(batch, -(-budget // max(samples, 1)) if budget else now.length)
            for accumulator in self._accumulators:
                with accumulator.runtime.scope():
                    accumulator.updated.assign(0)
        if samples >= budget if budget else len(now.batches) >= now.length:
            self._close(now)
        else:
            self._open = now
        return self.latest

    def _close(self, window: _Open) -> None:
        """Runs the window, which is what is held, with or without one more batch."""
        earlier, before, undo = self._open, self._progress(), contextlib.ExitStack()
        try:
            self.drop()
            self.latest, self._has_run_last = self._run(window.batches, undo), True
        except BaseException as error:
            if self._progress() != before:
                raise
            undo.close()
            self._open = earlier
            if not isinstance(error, CannotHold) or self.settings.hold_batches is True:
                raise self._with_hint(
                    error, _HINT.format(len(earlier.batches))
                ) from error.__cause__
            self._warn_of_streaming(error)
            self._open = window
            self.release()

    def _warn_of_streaming(self, error: CannotHold) -> None:
        problem = f"A window is streamed, because {error}. So it may differ from the large batch"
        self.step.messages.warn(Cause(f"{problem}: {self.reason}."))

    def _with_hint(self, error: BaseException, hint: str) -> BaseException:
        """Returns the error with the hint in its message."""
        if isinstance(error, Exception) and [type(arg) for arg in error.args] == [str]:
            error.args = (f"{error.args[0]} {hint}",)
        else:
            error.add_note(hint)
        return error

    def _progress(self) -> list[int]:
        return list(map(as_int, self._counters))

    def _has_sums(self) -> bool:
        return any(as_int(accumulator.window.pending) for accumulator in self._accumulators)

    def _lengths(self) -> set[int]:
        """Returns the lengths of the wrappers' next windows. That of a budget counts as 0."""
        sizing = self.applied or list(filter(None, [self.step.accumulator]))
        lengths = {0 if own.sized_by else int(own.steps()) for own in sizing}
        return lengths or {self.settings.accumulation_steps or 0}

    def _has_one_length(self) -> bool:
        is_one = len(lengths := self._lengths()) == 1
        is_one = is_one and (0 in lengths) == bool(self.settings.samples_per_update)
        if not is_one and self.settings.hold_batches is True:
            raise ValueError(
                "`hold_batches=True` needs one window for all optimizers, but theirs differ in "
                "length. Give them the same `steps`, or leave them unwrapped."
            )
        return is_one

    def _tell(self, batch: Any, count: int) -> None:
        if self.step.messages.has_noticed("held"):
            return  # Measuring a batch may copy it.
        self.step.messages.notice(
            f"Each window is held and runs when it is full, because {self.reason}. The result is "
            f"the large batch's. The host keeps {count} batches, which at the size of the first "
            f"is {filesize.decimal(count * self._bytes(batch))}, and the device {self.ON_DEVICE}.",
            "held",
        )

    # As an `OpenLog`

    @property
    def is_used(self) -> bool:
        return self._has_run_last

    def close(self) -> None:
        """A held window's logs need no correction."""

    def reset(self) -> None:
        """Held batches have not been logged, so there is nothing to forget."""

    def results(self) -> dict[str, Any]:
        return self.latest if isinstance(self.latest, dict) else {}
