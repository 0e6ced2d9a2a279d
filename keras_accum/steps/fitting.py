"""A step's part in `fit`, `evaluate` and `predict`, outside the traced graph."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_accum import _distribute
from keras_accum._intercept import intercept
from keras_accum.steps import auto, runner, tensors
from keras_accum.steps.runner import Run
from keras_accum.steps.split import Split
from keras_accum.steps.step import Step


def train_function(model: keras.Model, step: Step | None) -> Run:
    if step is None:
        return _function(model, None, model.train_step)

    def train_step(data: Any) -> Any:
        step.has_run = False
        logs = model.train_step(data)
        if not step.has_run:
            _report_bypass(step)
        return logs

    function = _function(model, step, train_step, _update_apart(step))
    calls = itertools.count(1)
    started: weakref.WeakSet[Any] = weakref.WeakSet()

    def train(iterator: Any) -> Any:
        if isinstance(step, Split) and iterator not in started:
            started.add(iterator)
            step.optimizer.flush()  # A window that was loaded from another mode.
        try:
            logs = function(iterator)
        except BaseException:
            if isinstance(step, Split):
                with _distribute.scope(model.distribute_strategy):
                    step.abandon()
            raise
        if model.jit_compile and next(calls) % 100 == 0:
            step.accumulator.warn_if_stuck()
        return logs

    return train


def test_function(model: keras.Model, step: Step | None) -> Run:
    return _function(model, step, model.test_step)


def predict_function(step: Split, make: Callable[[], Run]) -> Run:
    def without_outer_xla() -> Run:
        with intercept(step.model, "jit_compile", lambda _: False):
            return make()

    if not step.is_auto:
        return without_outer_xla()
    return auto.with_retries(
        step, without_outer_xla, lambda data: max(map(tensors.count_rows, data))
    )


def _function(model: keras.Model, step: Step | None, body: Run, then: Any = None) -> Run:
    def make() -> Run:
        # A split step compiles the inside of its loops.
        return runner.on_batch(model, body, model.jit_compile and not isinstance(step, Split))

    if not (isinstance(step, Split) and step.is_auto):
        return runner.on_iterator(make(), model.steps_per_execution, not model.run_eagerly)
    retrying = auto.with_retries(step, make)

    def run(data: Any) -> Any:
        logs = retrying(data)
        if then:
            then()
        return logs

    return runner.on_iterator(run, model.steps_per_execution, in_graph=False)


def _update_apart(step: Step) -> Callable[[], None] | None:
    if not (isinstance(step, Split) and step.is_auto):
        return None

    def update(_: Any) -> None:
        with _distribute.scope(step.model.distribute_strategy):
            step.update()

    function = update if step.model.run_eagerly else tf.function(update, autograph=False)
    return lambda: function(tuple(sorted(step.added)))


def _report_bypass(step: Step) -> None:
    problem = f"`{type(step.model).__name__}.train_step` does not call `super().train_step(data)`"
    if step.accumulator.sized_by:
        raise ValueError(
            f"{problem}, so `{step.accumulator.sized_by}` would do nothing. Move the custom part "
            "into `compute_loss`, or use `accumulation_steps`."
        )
    step.warn_once(
        f"{problem}. Gradients accumulate if it uses `self.optimizer`, but micro-batches are not "
        "weighted and BatchNormalization statistics are not pooled. For those, move the custom "
        "part into `compute_loss`."
    )


class _EndOfEpoch(keras.callbacks.Callback):
    """Applies the epoch's last window before validation and before other callbacks."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self._step = step
        self._losses: dict[str, float] | None = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._losses = None

    def on_test_begin(self, logs: Any = None) -> None:
        self._finish()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # Keras read the epoch's logs while its last window was still open.
        logs.update({name: value for name, value in self._finish().items() if name in logs})

    def _finish(self) -> dict[str, float]:
        step = self._step
        if self._losses is None:
            self._losses = {}
            was_open = int(step.optimizer.pending_steps) > 0
            if step.settings.partial_window == "flush":
                step.optimizer.flush()
            if was_open and step.has_run:
                with _distribute.scope(self.model.distribute_strategy):
                    step.log.close()
                    self._losses = {name: float(v) for name, v in step.log.results().items()}
        return self._losses


@contextlib.contextmanager
def with_end_of_epoch(step: Step, callbacks: Any) -> Iterator[Any]:
    """`callbacks`, with ours in front."""
    ours = _EndOfEpoch(step)
    if not isinstance(callbacks, keras.callbacks.CallbackList):
        yield [ours, *(keras.tree.flatten(callbacks) if callbacks else [])]
        return
    ours.set_model(step.model)
    callbacks.callbacks.insert(0, ours)
    try:
        yield callbacks
    finally:
        callbacks.callbacks.remove(ours)
