"""Keras's own step as one loop, in which each micro-batch is weighed."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_accum._support.messages import Messages
from keras_accum._support.settings import Settings
from keras_accum.backend.tensorflow.runtime import batching, collectives, distribute
from keras_accum.backend.tensorflow.runtime.capture import capture
from keras_accum.backend.tensorflow.steps.plain import passes, whole_batch
from keras_accum.backend.tensorflow.steps.plain.micro_batches import (
    MicroBatches,
    Pieces,
    map_pieces,
)
from keras_accum.backend.tensorflow.steps.plain.survey import Survey, survey
from keras_accum.backend.tensorflow.steps.weighing import weighting
from keras_accum.backend.tensorflow.steps.weighing.stock_step import Forward, StockStep
from keras_accum.backend.tensorflow.steps.weighing.terms import Loss, restore_added_losses
from keras_accum.models import model_state
from keras_accum.statistics.norm_layers import batch_norms

Weigh = Callable[[Loss, tf.Tensor], weighting.Contribution]


class PlainLoop(StockStep):
    """Runs Keras's own steps on each micro-batch of a batch in turn.

    `size` gives the rows of a micro-batch, and `after_loops` runs ahead of the update.
    """

    def __init__(
        self,
        model: keras.Model,
        settings: Settings,
        messages: Messages,
        size: Callable[[], int | None],
        after_loops: Callable[[], Any],
    ) -> None:
        super().__init__(model, messages)
        self.settings, self._size, self._after_loops = settings, size, after_loops

    def cut(self, data: Any) -> MicroBatches:
        return MicroBatches(
            data, self._size(), self.model.jit_compile and not tf.executing_eagerly()
        )

    def train(self, data: Any) -> dict[str, Any]:
        self.added = set()
        batches = self.cut(data)
        found = survey(self, self.settings, batches, training=True)
        self.build()
        if self.settings.exact and found.norms:
            logs = passes.train(self, batches, found, self.fit_outputs)
        else:
            logs, _ = self.fit_outputs(batches, found, self.forward)
        self.norms = list(dict.fromkeys(found.norms))
        self.check_gradients()

        def finish(loops: list[tf.Tensor]) -> None:
            # If a loop fails, not even a counter may move.
            with tf.control_dependencies(loops):
                passed = self._after_loops()
            with tf.control_dependencies([] if passed is None else [passed]):
                self.log.close()
                self.accumulator.count_step(self.added)
                self.accumulator.close(self.added)

        distribute.once(finish, batches.last_loop)
        return self.with_losses(logs)

    def fit_outputs(
        self, batches: MicroBatches, found: Survey, forward: Forward, inputs: Any = None
    ) -> tuple[Any, list[Pieces | None]]:
        """Runs `forward`, the loss and the way back. Returns logs, and gradients for `inputs`."""
        if self.settings.whole_batch_loss:
            return whole_batch.train(self, batches, found, forward, inputs)
        weigh = self._weighting(batches, found, forward, inputs, training=True)

        def body(data: Any, once: tf.Tensor, inputs: Any) -> Any:
            logs, gradients = self.learn(data, lambda loss: weigh(loss, once), forward, inputs)
            return self._extra(logs), gradients

        logs, gradients = batches.map(body, inputs)
        return batches.last(logs), gradients

    def test(self, data: Any) -> dict[str, Any]:
        batches = self.cut(data)
        found = survey(self, self.settings, batches, training=False)
        forward = functools.partial(self.forward, training=False)
        if self.settings.whole_batch_loss:
            return self.with_losses(whole_batch.test(self, batches, forward))
        weigh = self._weighting(batches, found, forward, None, training=False)

        def body(data: Any, once: tf.Tensor) -> Any:
            y_pred, loss = self._loss(data, forward, None, training=False)
            self.log.add(loss, weigh(loss, once))
            return self._extra(self.measure(data, y_pred))

        logs = batches.last(batches.map(body))
        distribute.once(self.log.close)
        return self.with_losses(logs)

    def test_with(self, test_step: Callable[[Any], Any], data: Any) -> Any:
        """Runs a class's own `test_step` on each part."""
        batches = self.cut(data)
        return batches.last(batches.map(lambda data, _: test_step(data)))

    def predict(self, predict_step: Callable[[Any], Any], data: Any) -> Any:
        outputs = self.cut(data).map(lambda data, _: batching.pack(predict_step(data)))
        return batching.unpack(map_pieces(Pieces.concat, outputs))

    def _loss(self, data: Any, forward: Forward, inputs: Any, training: bool) -> tuple[Any, Loss]:
        x, _, _ = keras.utils.unpack_x_y_sample_weight(data)
        y_pred, added = forward(x, inputs)
        restore_added_losses(self.model, added)
        return y_pred, Loss(self.model, data, y_pred, batching.count_rows(data), training)

    def _weighting(
        self, batches: MicroBatches, found: Survey, forward: Forward, inputs: Any, training: bool
    ) -> Weigh:
        # Gradients that go on to other stages must come out at their final size.
        if not found.needs_totals and inputs is None:
            return lambda loss, once: weighting.by_rows(loss, once, batches.total_rows)

        def count(data: Any, _: tf.Tensor, inputs: Any) -> tf.Tensor:
            with (
                model_state.frozen(model_state.all_variables(self.model)),
                capture(batch_norms(self.model)),
            ):
                return weighting.counts(self._loss(data, forward, inputs, training)[1])

        totals = collectives.total(tf.reduce_sum(batches.map(count, inputs).stack(), axis=0))
        return lambda loss, once: weighting.by_totals(loss, once, totals)

    def _extra(self, logs: Any) -> Any:
        """Returns the logs of a custom `compute_metrics`, which no metric can tell later."""
        return {} if type(self.model).compute_metrics is keras.Model.compute_metrics else logs
