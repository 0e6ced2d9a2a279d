"""Across steps: each window is held, and runs on a plan when it is full."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import keras
import numpy as np

from keras_accum._support.aliases import Data, Run, Tensor, Variable
from keras_accum._support.causes import SPLIT, Cause
from keras_accum._support.dtypes import COUNT
from keras_accum._support.settings import Settings
from keras_accum.backend.jax import devices, internals
from keras_accum.backend.jax.planning import tracing
from keras_accum.backend.jax.steps import joining
from keras_accum.backend.jax.steps import state as states
from keras_accum.backend.jax.steps.split import Planning, most_rows
from keras_accum.models import holding
from keras_accum.models.holding import CannotHold
from keras_accum.models.step import OpenLog, running, wrappers
from keras_accum.plan.errors import Refused
from keras_accum.statistics.norm_layers import batch_norms
from keras_accum.window.accumulator import accumulator_of

_REASON = "on JAX only a held window is known to be exact"


class AcrossSteps(Planning):
    """Python decides what happens to each batch, so `fit` runs this mode on the variables."""

    held: "Holder"

    def __init__(self, model: keras.Model, settings: Settings) -> None:
        super().__init__(model, settings)
        self.held = Holder(self)

    def logs(self) -> Sequence[OpenLog]:
        return [self.held]

    def function(self, phase: str) -> Run | None:
        if phase != "train":
            return None
        self.held.start_anew()
        each = internals.for_each_batch(self.model, lambda _, data: (self.held.feed(data), None))
        return lambda iterator: each(None, iterator)[0]

    def for_keras(self, phase: str, function: Run) -> Run:
        if phase != "train":
            return super().for_keras(phase, function)
        groups = states.variables_of(self.model)

        def on_variables(state: Any, iterator: Any) -> Any:
            states.write(groups, state)
            try:
                return function(iterator), states.read(groups)
            finally:
                internals.mark_as_synced(self.model)

        return on_variables

    def run(self, phase: str, method: Run, *args: Any, **kwargs: Any) -> Any:
        """Streams a batch: it adds the gradient to the window, weighted by what the batch holds."""
        with running(self.model), contextlib.ExitStack() as stack:
            if phase == "train":
                stack.enter_context(self.warning_of_marks())
                self._tell_of_streaming()
            if phase == "train" and self.accumulator:
                receive = functools.partial(self._receive, self.count(args[1]))
                stack.enter_context(self.accumulator.redirected(receive))
            return method(*args)

    def doubt(self) -> Cause | None:
        problem = (
            "The window is streamed, which on JAX is exact only if the loss is a mean over the "
            "rows, or over what `count_samples` counts, and the step changes no other state."
        )
        hold = "let the mixin hold it, as `accumulate(model, accumulation_steps=...)` does"
        return None if self.is_held else Cause(problem, (hold, SPLIT))

    def count(self, data: Data) -> Tensor:
        samples = self.model.count_samples(data)
        if np.shape(samples):
            raise ValueError(
                "`count_samples` must return one number for the whole batch. Received: a tensor "
                f"of shape {np.shape(samples)}. Sum it."
            )
        return samples

    def _receive(
        self, samples: Any, gradients: Sequence[Tensor], variables: Sequence[Variable], weight: Any
    ) -> None:
        own, budget = self.accumulator, self.settings.samples_per_update
        assert own
        is_sum = own.options.reduction == "sum"
        weight = weight if weight is not None or is_sum else keras.ops.cast(samples, "float32")
        added = own.add(gradients, variables, own.unscaling(gradients, weight))
        own.window.add_weight(own.window.once_per_window() if is_sum else weight)
        if budget:
            own.window.rows.assign_add(keras.ops.cast(samples, COUNT))
        own.end_step(added, (lambda: own.window.rows >= budget) if budget else None)

    def _tell_of_streaming(self) -> None:
        self.messages.notice(
            "Batches are streamed, each weighted by its rows or by `count_samples`. The result is "
            "the large batch's if the loss is a mean over those and the step changes no other "
            "state, and otherwise it differs. `keras_accum.verify` tells which.",
            "streamed",
        )
        if names := [layer.name for layer in batch_norms(self.model) if layer.trainable]:
            self.tell_of_pooling(names)
            problem = (
                f"In a streamed window on JAX, BatchNormalization ('{names[0]}') moves its "
                "statistics with each batch, so they differ from the large batch's."
            )
            self.messages.warn(Cause(problem, ("let `fit` hold the window", "freeze the layers")))


class Holder(holding.Holder):
    """Holds the batches that `fit` or `train_on_batch` feeds."""

    step: AcrossSteps
    ON_DEVICE = "all of them while the window runs"

    def start_anew(self) -> None:
        """Forgets all that was compiled, and keeps the batches."""
        self._windows: dict[int | None, Run] = {}
        self._streaming: Run | None = None
        self.reason = why_held(self.model, self.settings)

    def feed(self, data: Data) -> Any:
        self.attach()
        if self.reason and self.latest is None:
            self._look_at(data)
        return self.take(data) if self.wants() else self._stream(data)

    def _look_at(self, data: Data) -> None:
        """Finds out whether the step can be traced, and what its logs look like."""
        try:
            with tracing(self.model):
                state = states.read(states.variables_of(self.model))
                logs, _ = jax.eval_shape(self._as_written(), state, data)
        except Refused:
            if self.settings.hold_batches is True:
                raise
            self.reason = None
        else:
            self.latest = jax.tree.map(lambda own: np.zeros(own.shape, own.dtype), logs)

    def _on_host(self, data: Data) -> Data:
        return devices.to_host(data)

    def _samples(self, batch: Data) -> int:
        return int(self.step.count(devices.to_devices(batch)))

    def _bytes(self, batch: Data) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(batch))

    def _stream(self, batch: Data) -> Any:
        if self._streaming is None:
            is_eager = self.model.run_eagerly or not self.model.jit_compile
            self._streaming = states.compiled(self.model, self.model.train_step, is_eager)
        self.step.is_held = False
        is_on_host = isinstance(jax.tree.leaves(batch)[0], np.ndarray)
        return self._streaming(devices.to_devices(batch) if is_on_host else batch)

    def _as_written(self) -> Run:
        accumulators = list(map(accumulator_of, wrappers(self.model)))
        return states.as_one_window(self.model, self.model.train_step, accumulators)

    def _run(self, batches: Sequence[Data], undo: contextlib.ExitStack) -> Any:
        window, step, size = joining.joined(self.model, batches), self._as_written(), None
        if not isinstance(window, joining.Unstacked):
            size = -(-max(map(most_rows, batches)) * jax.process_count() // devices.replicas())
            step = functools.partial(self.step.planned, step, size)
        elif self.settings.exact and batch_norms(self.model):
            raise CannotHold('its batches cannot be stacked, as `batch_norm="exact"` needs on JAX')
        else:
            step = joining.batch_by_batch(self.model, step, self.step.tell_of_pooling)
        if size not in self._windows:
            self._windows[size] = states.compiled(self.model, step)
        try:
            logs = self._windows[size](devices.to_devices(window))
        except Refused as error:
            raise CannotHold(f"it has no plan: {str(error).rstrip('.')}") from error
        self.step.is_held = True
        return logs


def why_held(model: keras.Model, settings: Settings, data: Data = None) -> str | None:
    """Returns None for a step that is streamed, because it was written for micro-batches."""
    if settings.hold_batches is True:
        return holding.ON_REQUEST
    sums = any(optimizer.reduction == "sum" for optimizer in wrappers(model))
    return None if sums or settings.hold_batches is False else _REASON
