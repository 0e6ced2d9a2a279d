"""The stream: runs a step as it is written, and adds each batch's gradient to the window.

It analyses nothing. It is equal to this loop:

    for batch in window:
        total += weight(batch) * gradient(batch)
    inner_optimizer.apply(total / sum(weight(batch) for batch in window))

A batch's weight is the `weight=` that the step passes, else the count that its Keras loss has
divided by, else what `count_samples` counts. A loss that is a sum needs none.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
from keras import ops

from keras_accum._support import keras_internals
from keras_accum._support.aliases import Data, Hook, Logs, Step, Tensor, Variable
from keras_accum._support.dtypes import COUNT, wide
from keras_accum._support.hooks import intercept
from keras_accum._support.settings import Settings
from keras_accum.backend import backend
from keras_accum.layers import marks
from keras_accum.statistics import norm_layers
from keras_accum.training import counting, losses, methods
from keras_accum.training.loss_log import Entry, LossLog
from keras_accum.window.accumulator import Accumulator
from keras_accum.window.variables import is_overwritten

# Lets regularisers act in a window that is all padding. Any real weight drowns it.
_TINY = 2.0**-60


class Weight(NamedTuple):
    """What a batch counts in its window, and what its loss was divided by. A sum has None."""

    amount: Tensor | None
    divisor: Tensor | None


_OF_A_SUM = Weight(None, None)


@dataclasses.dataclass
class Stream:
    """A step that streams. Call it on each replica.

    Attributes:
        step: The step as it is written.
        log: Corrects the logged losses of Keras's own step, if there is room for its state.
        pools: Whether there is room for BatchNormalization's moments in the same way.
        weighing: How the window that an earlier release began was weighed: "samples" or "sum".
    """

    model: keras.Model
    settings: Settings
    phase: str
    step: Step
    log: LossLog | None
    pools: bool = True
    weighing: str | None = None

    def __call__(self, data: Data) -> Logs:
        return _StreamedBatch(self, data).run()

    @functools.cached_property
    def is_stock(self) -> bool:
        return not methods.has_own_step(self.model, self.phase)

    @functools.cached_property
    def accumulators(self) -> list[Accumulator]:
        """The wrappers that the step may apply. The first one's window has the moments."""
        main = methods.main_accumulator(self.model)
        applied = [main] if main and self.is_stock else methods.accumulators(self.model)
        return sorted(applied, key=lambda each: each is not main) if self.phase == "train" else []

    @functools.cached_property
    def sees_replicas(self) -> bool:
        """Whether only the step's own code can tell if the replicas' losses add up or average.

        With `reduction="sum"` they are then added up as in stock Keras, after any division by
        their number. Everywhere else the stream weighs them, and the step sees one replica.
        """
        has_mean = any(
            map(losses.averages, keras_internals.attributes_of_type(self.model, keras.Loss))
        )
        is_sum = {each.options.reduction for each in self.accumulators} == {"sum"}
        return is_sum and not (self.is_stock or has_mean or getattr(self.model, "loss", None))

    def more_state(self) -> list[keras.Variable]:
        """Returns the variables that it assigns, beside those of the model and its optimizer."""
        moments = self.accumulators[0].window.moments.rows if self.accumulators else []
        return [*moments, *(self.log.variables if self.log else [])]


class _StreamedBatch:
    """One replica's run of the step."""

    def __init__(self, stream: Stream, data: Data) -> None:
        self._stream, self._model, self._data = stream, stream.model, data
        self._runtime, self._export = backend.runtime(stream.model), backend.exporter()
        self._rows = ops.cast(backend.count_rows(data), wide())
        # What the step would have divided a mean by, had it seen the other replicas.
        self._hidden_replicas = 1 if stream.sees_replicas else self._runtime.replicas
        # The weights that the Keras losses so far call for, and how many an `apply` has used.
        self._weights: list[Weight | None] = []
        self._used = 0
        self._are_means_over_rows = True
        self._entries: dict[keras.Metric, Entry] = {}
        self._calls: list[norm_layers.LayerCall] = []
        self._main = stream.accumulators[0] if stream.accumulators else None
        # On JAX, the step itself cannot read the window's variables.
        self._once = self._main.window.once_per_window() if self._main else 1.0

    def run(self) -> Logs:
        with contextlib.ExitStack() as stack:
            if not self._stream.sees_replicas:
                stack.enter_context(backend.as_one_replica())
            stack.enter_context(losses.watching(self._model, self._finish_loss))
            if self._stream.phase == "train":
                stack.enter_context(marks.on_whole_batch(self._model, _refuse_mark))
                stack.enter_context(intercept(self._model, "losses", self._with_regularizers))
            if self._main and self._stream.pools:
                layers = norm_layers.batch_norms(self._model)
                self._calls = stack.enter_context(norm_layers.capture(layers, self._export))
            self._hooks = stack
            return self._run_keras_step() if self._stream.is_stock else self._run_own_step()

    # The two kinds of step

    def _run_keras_step(self) -> Logs:
        """Runs Keras's step. Its `apply` waits for the metrics, so a failure changes nothing."""
        main, applied = self._main, []
        if self._stream.log:
            self._track(keras_internals.loss_trackers(self._model)[0])
        if main:
            self._share = self._share_of_window(main)
            self._hooks.enter_context(main.redirected(lambda *given: applied.append(given)))
            self._hooks.enter_context(intercept(self._model.optimizer, "scale_loss", self._scaled))
        logs = self._stream.step(self._data)
        self._hooks.close()
        log = self._log_to_correct()
        for gradients, variables, _ in applied:
            assert main
            weight = self._weight(main)
            factor = None if self._share is None else _divisor(weight) / self._share
            on_close = log.close if log else None
            self._add(main, gradients, variables, weight, factor, self._add_the_rest, on_close)
        if not applied:
            self._add_the_rest()
        if log and isinstance(logs, dict):
            logs = logs | {name: value for name, value in log.results().items() if name in logs}
        return logs

    def _log_to_correct(self) -> LossLog | None:
        """Returns the log if the window's loss is known, and is not Keras's mean over rows."""
        differs = len(self._entries) > 1 or not self._are_means_over_rows
        return self._stream.log if differs and all(self._entries.values()) else None

    def _add_the_rest(self) -> None:
        """Adds what Keras's step has for the window beside its gradients."""
        if log := self._log_to_correct():
            log.add([self._entries[t] for t in keras_internals.loss_trackers(self._model)])
        if self._main:
            self._main.window.moments.add(self._calls)

    def _run_own_step(self) -> Logs:
        """Runs the user's step. It may go on after an update, so the moments wait for its end."""
        for accumulator in self._stream.accumulators:
            receive = functools.partial(self._receive, accumulator)
            self._hooks.enter_context(accumulator.redirected(receive))
            self._hooks.enter_context(accumulator.window.moments.waiting())
        logs = self._stream.step(self._data)
        self._hooks.close()
        if self._main and self._calls:
            self._main.window.moments.add(self._calls)
            self._main.commit_moments_if_closed()
        return logs

    # Weighing

    def _finish_loss(self, call: losses.LossCall) -> Tensor:
        weight, result = self._weight_of(call), call.result
        if call.is_weighted_mean:
            result = result / ops.cast(weight.divisor, result.dtype)  # type: ignore[union-attr]
        if self._runtime.replicas > 1:  # A mean over a replica without rows may be NaN.
            result = ops.where(self._rows > 0, result, ops.zeros_like(result))
        if weight and weight is not _OF_A_SUM:
            exported = Weight(*map(self._export, weight))
            weight = None if exported.amount is None else exported
        self._weights.append(weight)
        self._are_means_over_rows &= call.is_mean_over_rows
        if self._stream.log and self._stream.is_stock and len(self._weights) == 1:
            for tracker in keras_internals.loss_trackers(self._model)[1:]:
                self._track(tracker)  # They come into being with the compiled losses.
        return result

    def _weight_of(self, call: losses.LossCall) -> Weight | None:
        if not call.is_mean:
            # A loss that the step holds by itself may be divided by a count of the step's own.
            is_attribute = any(
                call.loss is k for k in keras_internals.attributes_of_type(self._model, keras.Loss)
            )
            is_sum = not losses.averages(call.loss)
            return _OF_A_SUM if is_sum and (self._stream.is_stock or not is_attribute) else None
        count = call.divisor()
        if not (call.masks or call.is_weighted_mean):
            return Weight(count, count)
        is_empty = ops.all(call.weights() == 0) if call.is_weighted_mean else count == 0
        tiny = ops.cast(is_empty, wide()) * ops.sign(self._rows) * _TINY
        return Weight(count + tiny, ops.where(count == 0, ops.ones_like(count), count))

    def _weight(self, accumulator: Accumulator | None) -> Weight:
        """Returns the weight that goes with the first loss since the last `apply`."""
        recent = (self._weights[self._used :] or self._weights or [None])[0]
        weighing = self._stream.weighing
        if accumulator and accumulator.options.reduction == "sum":
            of_mean = Weight(None, ops.cast(1 / self._hidden_replicas, wide()))
            return _OF_A_SUM if recent is _OF_A_SUM else of_mean
        if recent is None and weighing == "sum":
            return _OF_A_SUM
        if recent is None or weighing == "samples":
            samples = ops.cast(counting.samples(self._model, self._data), wide())
            return Weight(samples, samples)
        return recent

    def _with_regularizers(self, original: Hook) -> list[Tensor]:
        """Stands in for `model.losses`, so that weight regularisers count once for each window."""
        terms = original()
        count = sum(weight.regularizer is not None for weight in self._model.trainable_weights)
        if not (count and self._weights):
            return terms
        weight = self._weight(self._main)
        if weight.amount is weight.divisor is not None:
            return terms
        amount = self._once if weight.amount is None else weight.amount
        amount = amount * (self._runtime.replicas / self._hidden_replicas)
        share = ops.divide_no_nan(amount, _divisor(weight))  # A replica may have no rows.
        return [*terms[:-count], *(term * ops.cast(share, term.dtype) for term in terms[-count:])]

    def _share_of_window(self, accumulator: Accumulator) -> Tensor | None:
        """In 16 bits, returns about what part of its window this batch is. Otherwise None.

        Gradients must be as large as the large batch's, to round and to overflow as those do.
        """
        dtypes = {layer.compute_dtype for layer in keras_internals.all_layers(self._model)}
        is_scaled = accumulator.loss_scale.enabled or any(map(is_overwritten, self._model.weights))
        if not (is_scaled or dtypes & {"float16", "bfloat16"}):
            return None
        if needed := self._stream.settings.samples_per_update:
            samples = ops.cast(counting.samples(self._model, self._data), wide())
            return ops.clip(samples / needed, 1 / needed, 1.0)
        return 1 / (ops.cast(accumulator.steps(), wide()) * self._runtime.replicas)

    def _scaled(self, scale_loss: Hook, loss: Tensor) -> Tensor:
        """Scales the loss by the batch's weight too, which saves a pass over each gradient."""
        weight = self._weight(self._main)
        if weight.amount is None and self._share is not None:
            self._share = ops.ones((), wide())
        factor = weight.divisor if self._share is None else self._share
        return scale_loss(loss if factor is None else loss * ops.cast(factor, loss.dtype))

    # Adding to the window and to the log

    def _receive(
        self,
        accumulator: Accumulator,
        gradients: Sequence[Tensor],
        variables: Sequence[Variable],
        given: Tensor | None,
    ) -> None:
        if given is None:
            weight = self._weight(accumulator)
        elif accumulator.options.reduction == "sum":
            weight = Weight(None, given / self._hidden_replicas)
        else:
            weight = Weight(given, given)
        self._used = len(self._weights)
        self._add(accumulator, gradients, variables, weight, weight.divisor)

    def _add(
        self,
        accumulator: Accumulator,
        gradients: Sequence[Tensor],
        variables: Sequence[Variable],
        weight: Weight,
        factor: Tensor | None,
        add_the_rest: Callable[[], None] = lambda: None,
        on_close: Callable[[], None] | None = None,
    ) -> None:
        window, count = accumulator.window, weight.amount
        if self._runtime.replicas > 1:  # A replica without rows may have NaN for a gradient.
            factor = ops.sign(self._rows) * (1.0 if factor is None else factor)
            count = None if count is None else ops.sign(self._rows) * count
        is_full = None
        if needed := accumulator.sized_by and self._stream.settings.samples_per_update:
            samples = ops.round(ops.cast(counting.samples(self._model, self._data), wide()))
            total = self._runtime.total(ops.cast(samples, COUNT))

            def is_full() -> Tensor:
                return window.rows.assign_add(total) >= needed

        with accumulator.when_ready(gradients):
            added = accumulator.add(gradients, variables, accumulator.unscaling(gradients, factor))
            window.add_weight(window.once_per_window() if count is None else count)
            add_the_rest()
            accumulator.end_step(added, is_full, on_close)

    def _track(self, tracker: keras.Metric) -> None:
        is_total = tracker is keras_internals.loss_trackers(self._model)[0]

        def update(original: Hook, value: Tensor, sample_weight: Data = None) -> None:
            original(value, sample_weight=sample_weight)
            weight = (self._weights or [None])[0 if is_total else -1]
            self._entries[tracker] = self._entry(value, sample_weight, weight)  # type: ignore[assignment]

        self._hooks.enter_context(intercept(tracker, "update_state", update))

    def _entry(self, value: Tensor, rows: Tensor, weight: Weight | None) -> Entry | None:
        """Returns None for a loss whose part in the window's is not known."""
        value = self._export(ops.cast(value, wide()))
        if weight is None or value is None or len(value.shape):
            return None
        rows = self._export(ops.cast(1 if rows is None else rows, wide()))
        count = 0.0 if weight.amount is None else weight.amount
        return Entry(value * _divisor(weight), count, value * rows, rows)


def _divisor(weight: Weight) -> Tensor:
    return ops.ones((), wide()) if weight.divisor is None else weight.divisor


def _refuse_mark(name: str) -> None:
    raise ValueError(
        f"'{name}' is marked `whole_batch`, but a streamed window never has the whole batch. Take "
        "the mark off, or pass `hold_batches=True`."
    )
