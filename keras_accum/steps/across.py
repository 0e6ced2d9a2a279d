"""Across steps: `fit` feeds micro-batches, and the window spans several of them."""

from typing import Any

import keras
import tensorflow as tf

from keras_accum import _distribute
from keras_accum.settings import Settings
from keras_accum.steps import tensors, weighting
from keras_accum.steps.split import Split
from keras_accum.steps.step import Step
from keras_accum.steps.terms import Loss


class AcrossSteps(Step):
    def __init__(self, model: keras.Model, settings: Settings) -> None:
        super().__init__(model, settings)
        # Replicas' shares of a batch need weighing just as micro-batches do.
        self._evaluator = Split(model, Settings())

    def test(self, data: Any) -> dict[str, Any]:
        return self._evaluator.test(data)

    def train(self, data: Any) -> dict[str, Any]:
        data = tensors.convert(data)
        added: set[int] = set()
        self.added = added
        y_pred, _ = self.learn(data, self._weigh, self.forward)
        self.check_gradients()
        samples = self.settings.samples_per_update
        if samples is None:
            self.accumulator.end_step(added, on_close=self.log.close)
        else:
            rows = _distribute.total(tf.cast(tensors.count_rows(data), "int64"))
            self.accumulator.end_step(
                added, lambda: self.window.rows.assign_add(rows) >= samples, self.log.close
            )
        return self.measure(data, y_pred)

    def _weigh(self, loss: Loss) -> weighting.Share:
        summed = self.optimizer.reduction == "sum"
        self.warn_of_coupling(loss)
        if len(loss.bases()) > 1 and not summed:
            self.warn_once(
                "The loss has terms that are averaged over different things, such as outputs with "
                "different masks, or a sum beside a mean. Across steps a micro-batch has one "
                "weight, that of the first term, so the update may not be the large batch's. "
                "Compile with `micro_batch_size`, which is exact."
            )
        replicas = _distribute.replicas()
        if summed:
            parts = tf.constant(replicas, "float64")
        elif self.settings.samples_per_update:
            rows = tf.maximum(loss.rows, 1.0) * replicas
            parts = tf.math.ceil(self.settings.samples_per_update / rows) * replicas
        else:
            parts = tf.cast(self.accumulator.steps(), "float64") * replicas
        return weighting.by_main_term(loss, self.window.once_per_window(), parts, summed)
