"""Across steps: `fit` feeds micro-batches, and the window spans several of them."""

import contextlib
import functools
from typing import Any

import keras
import tensorflow as tf

from keras_accum._support.aliases import Run
from keras_accum._support.settings import Settings
from keras_accum.backend.tensorflow.runtime import batching, distribute
from keras_accum.backend.tensorflow.runtime.snapshot import Snapshot
from keras_accum.backend.tensorflow.steps import runner
from keras_accum.backend.tensorflow.steps.across import own_step
from keras_accum.backend.tensorflow.steps.across.analysis import SAMPLES, mixed_terms
from keras_accum.backend.tensorflow.steps.across.diagnosis import Diagnosis, diagnose
from keras_accum.backend.tensorflow.steps.across.held import Holder
from keras_accum.backend.tensorflow.steps.across.samples import SampleCounter
from keras_accum.backend.tensorflow.steps.split.shares import Layout
from keras_accum.backend.tensorflow.steps.split.step import Split
from keras_accum.backend.tensorflow.steps.weighing import weighting
from keras_accum.backend.tensorflow.steps.weighing.stock_step import StockStep
from keras_accum.backend.tensorflow.steps.weighing.terms import ROWS, SUM, Loss
from keras_accum.backend.tensorflow.window import write_order
from keras_accum.backend.tensorflow.window.runtime import Runtime
from keras_accum.models.step import OpenLog, Step, has_own_step, is_keras, running
from keras_accum.statistics.norm_layers import batch_norms, check_poolable
from keras_accum.window.pending_moments import PendingMoments


class AcrossSteps(Step):
    """The mode of `accumulation_steps` and `samples_per_update`."""

    def __init__(self, model: keras.Model, settings: Settings) -> None:
        super().__init__(model, settings)
        self.stock = StockStep(model, self.messages) if self.accumulator else None
        self.counter = SampleCounter(model, settings)
        self._diagnoses: dict[Any, Diagnosis] = {}
        self.held: Holder = Holder(self, self.counter)
        # Whether a call of the step comes from our own function, and not from the user's hand.
        self._is_streaming = False
        # Replicas' shares of a batch need combining just as micro-batches do.
        is_shared = model.distribute_strategy.num_replicas_in_sync > 1
        self._evaluator = Split(model, Settings(batch_norm="pooled")) if is_shared else None

    @functools.cached_property
    def _windowless(self) -> PendingMoments:
        """Takes the moments of a step that applies no wrapper."""
        moments = PendingMoments(Runtime(self.model.distribute_strategy))
        moments.layers = functools.partial(batch_norms, self.model)
        return moments

    def logs(self) -> list[OpenLog]:
        own_step = [self.stock.log] if self.stock else []
        return [*own_step, *(self._evaluator.logs() if self._evaluator else []), self.held]

    def function(self, phase: str) -> Run | None:
        model = self.model
        if phase != "train":
            return self._evaluator.function(phase) if self._evaluator and phase == "test" else None
        self._diagnoses.clear()
        traced = runner.on_batch(
            model,
            functools.partial(self.run, phase, model.train_step),
            is_eager=model.run_eagerly,
            jit_compile=model.jit_compile,
            then=write_order.hold_writes,
        )

        def stream(data: Any) -> Any:
            if self.counter.is_watching and tf.executing_eagerly():
                self.counter.check(model.distribute_strategy.experimental_local_results(data))
            self._is_streaming = True
            try:
                return traced(data)
            finally:
                self._is_streaming = False

        holder = self.held
        holder.start_anew()
        holder.stream = stream

        def in_graph() -> bool:
            return not (model.run_eagerly or self.counter.is_watching or holder.reason)

        def run(data: Any) -> Any:
            is_held = (holder.reason or holder.batches) and holder.wants()
            return holder.take(data) if is_held else stream(data)

        def at_start(iterator: Any, data: Any) -> None:
            if self.settings.hold_batches is not False:
                holder.look_at(data, getattr(iterator, "element_spec", None))
            holder.attach()

        return runner.on_iterator(run, model.steps_per_execution, in_graph, at_start)

    def run(self, phase: str, method: Run, data: Any) -> Any:
        model = self.model
        if phase == "test" and self._evaluator:
            return self._evaluator.run(phase, method, data)
        if phase != "train":
            with running(model):
                return method(data)
        if self.settings.hold_batches is True and not self._is_streaming:
            raise ValueError(
                "`hold_batches=True` needs `fit` or `train_on_batch`, and `train_step` was called "
                "by hand. Leave the option out, or pass the large batch with `micro_batch_size`."
            )
        if not tf.executing_eagerly():
            return self._train(method, data)
        snapshot = distribute.once(lambda: Snapshot(model.non_trainable_variables, model))
        with snapshot.restored_on_error():
            return self._train(method, data)

    def _train(self, method: Run, data: Any) -> Any:
        key, tensors = getattr(method, "__func__", method), batching.as_tensors(data)

        def look(shares: Any) -> None:
            found = self.held.diagnosis if self._is_streaming else None
            if found is None:
                layout = Layout.of(distribute.local(shares))
                found = diagnose(self, method, layout, self.counter.is_users)
            check_poolable(batch_norms(self.model))
            found.tell(self)
            self._diagnoses[key] = found

        if key not in self._diagnoses:
            distribute.once(look, tensors)
        diagnosis = self._diagnoses[key]

        def inherited(phase: str, run: Run, data: Any) -> Any:
            is_stock = phase == "train" and is_keras(run, phase) and self.stock
            return self._stock(diagnosis, batching.as_tensors(data)) if is_stock else run(data)

        # An analysis has told of such calls already, as ops that mix rows.
        marked = contextlib.nullcontext() if diagnosis.is_known else self.warning_of_marks()
        with running(self.model, inherited), marked:
            if has_own_step(self.model):
                return own_step.train(self, self.counter, diagnosis, self._windowless, method, data)
            return method(data)

    def _stock(self, diagnosis: Diagnosis, data: Any) -> dict[str, Any]:
        stock = self.stock
        assert stock is not None
        stock.added = set()
        is_full = self.counter.filling(stock.window, data)
        logs, _ = stock.learn(data, functools.partial(self._weigh, diagnosis, data), stock.forward)
        stock.check_gradients()
        self.tell_of_pooling(layer.name for layer in stock.norms)
        stock.accumulator.end_step(stock.added, is_full, stock.log.close)
        return stock.with_losses(logs)

    def _weigh(self, diagnosis: Diagnosis, data: Any, loss: Loss) -> weighting.Contribution:
        stock = self.stock
        assert stock is not None
        is_summed = stock.optimizer.reduction == "sum"
        if not diagnosis.is_known:
            stock.warn_of_coupling(loss)
            if len(loss.bases()) > 1 and not is_summed:
                self.messages.warn(mixed_terms())
        self._rebase(loss, diagnosis.basis(0), data)
        replicas = distribute.replicas()
        if is_summed:
            parts = tf.constant(replicas, "float64")
        elif self.settings.samples_per_update:
            samples = tf.maximum(tf.cast(self.counter.samples(data), "float64"), 1.0) * replicas
            parts = tf.math.ceil(self.settings.samples_per_update / samples) * replicas
        else:
            parts = tf.cast(stock.accumulator.steps(), "float64") * replicas
        return weighting.by_main_term(loss, stock.window.once_per_window(), parts, is_summed)

    def _rebase(self, loss: Loss, basis: Any, data: Any) -> None:
        """Corrects what the loss was averaged over, where the graph or the user knows better."""
        main = loss.main
        is_own = main.loss is None or main.may_couple_rows or (loss.is_custom and main.basis == SUM)
        if isinstance(basis, int) and basis < len(loss.of_keras):
            loss.rebase(loss.of_keras[basis].basis, loss.of_keras[basis].count)
        elif basis == SUM and loss.bases() != {SUM}:
            loss.rebase(SUM, loss.rows)
        elif basis == ROWS and (is_own or main.basis == SUM or not main.is_per_element):
            loss.rebase(ROWS, loss.rows)
        elif basis == SAMPLES or (basis is None and is_own and main.basis != SUM):
            loss.rebase(SAMPLES, self.counter.weight(data))


def why_held(model: keras.Model, settings: Settings, data: Any) -> str | None:
    """Returns why windows of such batches would be held, if they would. It tells nobody."""
    step = AcrossSteps(model, settings)
    step.messages.is_silent = True
    step.held.look_at(data)
    return step.held.reason
