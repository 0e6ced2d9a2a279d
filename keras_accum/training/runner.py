"""Leads the batches of one phase to their path."""

import functools
import math
import weakref
from collections.abc import Callable, Iterator

import numpy as np

from keras_accum._support import batches
from keras_accum._support.aliases import Data, Logs, Run, Step
from keras_accum.backend import backend
from keras_accum.backend.protocol import Sketch
from keras_accum.plan.errors import Refused
from keras_accum.training import counting, methods
from keras_accum.training.holding import HostBatch
from keras_accum.training.large_batch import LargeBatch
from keras_accum.training.limited_stream import LimitedStream
from keras_accum.training.paths import Choice, Path, Paths
from keras_accum.training.phase import Phase
from keras_accum.training.reading import Backlog
from keras_accum.training.stream import Stream
from keras_accum.window.accumulator import Accumulator
from keras_accum.window.variables import as_int


class Runner:
    """Runs one method, such as `train_step`, on batch after batch.

    Args:
        is_by_hand: Whether the user calls the method, and not Keras.

    Attributes:
        choice: The path that was last chosen.
    """

    def __init__(self, phase: Phase, method: Run, is_by_hand: bool = False) -> None:
        self._phase, self._settings = phase, phase.settings
        self._model = model = phase.model
        self._step = methods.as_written(model, phase.name, method)
        # A step that returns the model's state has no room in that for state of ours.
        self._can_add_state = not (is_by_hand and "state" in backend.step_arguments)
        self._is_inline = is_by_hand and (backend.is_in_users_function() or not self._can_add_state)
        self._is_eager = (model.run_eagerly or is_by_hand) and not self._is_inline
        self.paths = Paths(phase, self._step, self._can_add_state)
        self._accumulator = methods.main_accumulator(model) if phase.name == "train" else None
        self._streams: dict[tuple[str | None, bool], Step] = {}
        self.choice = Choice(Path.SPLIT)
        self._stream_in_use: Step | None = None
        self._backlogs = weakref.WeakKeyDictionary[Iterator[Data], Backlog]()

    def feed(self, data: Data, read_ahead: Callable[[int], None] | None = None) -> Logs:
        """Runs one batch, and returns the logs."""
        choice = self._choose(data)
        if choice.path is Path.SPLIT:
            return self.large_batch.plan_batch(data).run()
        if choice.path is Path.HELD:
            return self._hold(data, choice.reason, read_ahead)
        return self._stream(data, choice)

    def run_iterator(self, iterator: Iterator[Data]) -> Logs:
        """Runs `steps_per_execution` batches, or raises `StopIteration` if there is none."""
        if (backlog := self._backlogs.get(iterator)) is None:
            backlog = self._backlogs[iterator] = Backlog(self._model)
            self.begin()
        count, epoch = self._model.steps_per_execution, self._phase.epoch
        read_ahead = functools.partial(backlog.read_ahead, iterator) if epoch else None
        logs = self.feed(backlog.next(iterator), read_ahead)
        for done in range(1, count):
            if done == 1 and (rest := self._rest_in_one_call(iterator, count - 1, logs)):
                logs = rest
                break
            try:
                data = backlog.next(iterator)
            except StopIteration:
                break
            logs = self.feed(data, read_ahead)
        if epoch:
            logs = epoch.count(count, logs)
        if self._accumulator:
            self._accumulator.poll_skipped_updates()
        return logs

    def begin(self) -> None:
        """Deals with a window that was left open by a file, or under other settings."""
        if self._phase.name != "train":
            return
        if self._settings.split and self._accumulator:
            self._accumulator.empty_for_plan()
        for window in (each.window for each in self._all_accumulators):
            if window.held is not self._phase.holder and not self._settings.split:
                self._phase.holder.take_over(window.held)
                window.held = self._phase.holder

    @functools.cached_property
    def _all_accumulators(self) -> list[Accumulator]:
        return methods.accumulators(self._model)

    @functools.cached_property
    def large_batch(self) -> LargeBatch:
        return LargeBatch(self._phase, self._step, self._is_eager)

    def _choose(self, data: Data) -> Choice:
        """Like `Paths.choose`, but a window that is open goes on as it has begun."""
        if self._phase.holder.batches or isinstance(data, HostBatch):
            return Choice(Path.HELD)
        if self._is_eager and self.choice == Choice(Path.STREAMED) and not self._has_streamed():
            self.paths.forget_proofs()  # The step's Python may do something else by now.
        choice = self.paths.choose(data)
        if self._settings.samples_per_update:
            counting.check_countable(self._model, backend.pieces(self._model, data)[0])
        if choice.path is Path.HELD and (other := self._instead_of_holding(choice.reason)):
            return other
        is_unproved = choice.path is Path.STREAMED and choice.reason and self._phase.name == "train"
        if is_unproved and (option := self._settings.needing_all_rows):
            raise Refused(
                f"`{option}` needs the whole batch, but the window is streamed, because "
                f"{choice.reason}. Leave the option out, or pass `hold_batches=True`."
            )
        self.choice = choice
        return choice

    def _instead_of_holding(self, reason: str | None) -> Choice | None:
        """Returns None if the batch can wait. If not, it returns another path or refuses."""
        if self._phase.name != "train":
            # Outside `evaluate`, each batch is a window by itself.
            return Choice(Path.SPLIT) if self._is_inline else None
        if self._is_inline:
            raise Refused(
                "`train_step` is called from your own function, where no batch can wait. But its "
                f"window must be held, because {reason}. Use `fit` or `train_on_batch`, pass the "
                "large batch with `micro_batch_size`, or pass `hold_batches=False`, which averages "
                "the batches' own gradients."
            )
        if not self._has_streamed():
            return None
        if self.choice == Choice(Path.STREAMED):
            raise Refused(
                "The window's earlier batches were streamed, but this one cannot be, because "
                f"{reason}. It was not used. Pass `hold_batches=True`."
            )
        return Choice(Path.STREAMED, "a file has left the window open")

    def _has_streamed(self) -> bool:
        """Whether the open window has gradients in it."""
        return any(as_int(accumulator.window.pending) for accumulator in self.paths.applied)

    # Holding

    def _hold(
        self, data: Data, reason: str | None, read_ahead: Callable[[int], None] | None
    ) -> Logs:
        holder, epoch = self._phase.holder, self._phase.epoch
        batch = (
            data if isinstance(data, HostBatch) else HostBatch(backend.to_host(self._model, data))
        )
        holder.plan = self.large_batch.plan_window
        if not holder.batches:
            holder.begin(batch, self._new_filling(), reason)

        def while_reading(run: Callable[[], Logs], count: int) -> Logs:
            if not (epoch and read_ahead):
                return run()
            left = math.inf if epoch.batches_left is None else epoch.batches_left
            count = int(min(count, left - self._model.steps_per_execution))
            return backend.while_reading(self._model, run, functools.partial(read_ahead, count))

        logs = holder.take(batch, while_reading)
        return self._before_any_update(batch.pieces[0]) if logs is None else logs

    def _new_filling(self) -> counting.Filling:
        if self._phase.name != "train" and not self._phase.epoch:
            return counting.Filling(1)
        length, *others = counting.lengths(self._settings, self.paths.applied)
        if others:
            raise Refused(
                "`hold_batches=True` needs one window for all optimizers, but theirs differ in "
                "length. Give them the same `steps`, or leave them unwrapped."
            )
        return counting.Filling.of(self._model, self._settings, length)

    def _before_any_update(self, piece: Data) -> Logs:
        """Returns the logs when nothing has run yet: none in `fit`, and NaN for a caller."""
        if self._phase.epoch:
            return {}
        sketch = self.paths.sketch(piece)
        logs = sketch.results if isinstance(sketch, Sketch) else {"loss": np.zeros(())}
        return batches.map_tensors(lambda t: np.full([n or 0 for n in t.shape], np.nan), logs)

    # Streaming

    def _stream(self, data: Data, choice: Choice) -> Logs:
        key = (
            self._former_weighing(data, choice),
            not choice.reason and self.paths.row_wise.needs_shapes,
        )
        if key not in self._streams:
            self._streams[key] = self._new_stream(*key)
        self._stream_in_use = self._streams[key] if key[0] is None else None
        logs = self._streams[key](data)
        if self._phase.name == "test" and self._phase.log.is_used and not self._is_inline:
            self._count_test_batch(data)
        return logs

    def _count_test_batch(self, data: Data) -> None:
        """Counts the batch and closes a full window, since a test step has no optimizer."""
        phase, pieces = self._phase, backend.pieces(self._model, data)
        filling = (phase.filling or self._new_filling()).after(pieces)
        phase.filling = None if filling.is_full else filling
        if filling.is_full:
            with backend.scope(self._model):
                phase.log.close()

    def _new_stream(self, weighing: str | None, needs_shapes: bool) -> Step:
        model, name = self._model, self._phase.name
        log = (
            self._phase.log
            if self._can_add_state and (name == "train" or not self._is_inline)
            else None
        )
        stream = Stream(model, self._settings, name, self._step, log, self._can_add_state, weighing)
        if self._is_inline:
            return stream
        compiled = backend.compiled(
            model, name, stream, stream.more_state, needs_shapes, self._is_eager
        )
        if self._settings.memory_limit is None:
            return compiled
        return LimitedStream(stream, compiled, self._phase.messages, self._is_eager)

    def _former_weighing(self, data: Data, choice: Choice) -> str | None:
        """Returns how a window was weighed that an earlier release has begun, if that differs."""
        window = self._accumulator.window if self._accumulator and not self._is_inline else None
        if window and window.is_weighed_by_samples:
            window.is_weighed_by_samples = self._has_streamed()
            return "samples" if window.is_weighed_by_samples else None
        if window and choice != self.choice:
            # That release saw by itself that a loss was a sum. A whole window of those weighs 1.
            has_several = as_int(window.pending) > 1 or batches.most_rows(data) > 1
            return "sum" if has_several and float(window.weight.numpy()) == 1 else None
        return None

    def _rest_in_one_call(self, iterator: Iterator[Data], count: int, logs: Logs) -> Logs | None:
        """Keeps Python out of the loop, if nothing is left to decide or to count for each batch."""
        stream, choice = self._stream_in_use, self.choice
        is_counted = self._settings.samples_per_update or self._phase.name != "train"
        needs_python = self._model.run_eagerly or self._settings.memory_limit
        if not stream or choice.path is not Path.STREAMED or needs_python:
            return None
        if (is_counted and self._phase.log.is_used) or self._backlogs[iterator]:
            return None
        return backend.in_one_call(stream, iterator, count, logs, any_shapes=bool(choice.reason))
