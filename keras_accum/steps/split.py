"""Split: `fit` feeds the large batch, and one step cuts it up and updates."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_accum import _distribute
from keras_accum.settings import Settings
from keras_accum.statistics.capture import batch_norms, capture
from keras_accum.steps import state, tensors, weighting, whole_batch
from keras_accum.steps.micro_batches import MicroBatches, Pieces, map_pieces
from keras_accum.steps.step import Forward, Step
from keras_accum.steps.survey import Survey, survey
from keras_accum.steps.terms import Loss, restore_added_losses

Weigh = Callable[[Loss, tf.Tensor], weighting.Share]


class Split(Step):
    def __init__(self, model: keras.Model, settings: Settings) -> None:
        super().__init__(model, settings)
        size = settings.micro_batch_size
        # None stands for the whole batch.
        self.size = size if isinstance(size, int) else None
        self.is_auto = size == "auto"
        self.chosen_size: int | None = None
        # What the forward passes that were traced so far assign to.
        self.written: dict[int, keras.Variable] = {}

    def cut(self, data: Any) -> MicroBatches:
        return MicroBatches(data, self.size, self.model.jit_compile)

    def train(self, data: Any) -> dict[str, Any]:
        self.added = set()
        batches = self.cut(data)
        logs = self.accumulate(batches)
        self.check_gradients()

        def finish(loops: list[tf.Tensor]) -> None:
            # If a loop fails, not even a counter may move.
            with tf.control_dependencies(loops):
                self.log.close()
                # "auto" may try the step again, so the weights wait until it has succeeded.
                if not self.is_auto:
                    self.update()

        _distribute.once(finish, batches.last_loop)
        return self._final(logs)

    def update(self) -> None:
        """Runs across replicas."""
        added = set(self.added)

        def update() -> None:
            self.accumulator.count_step(added)
            self.accumulator.close(added)

        if self.model.jit_compile and not _distribute.active():
            update = tf.function(update, jit_compile=True, autograph=False)
        update()

    def abandon(self) -> None:
        """Drops what a failed step had added. Runs across replicas."""
        self.accumulator.reset()
        self.log.reset()

    def survey(self, batches: MicroBatches, training: bool) -> Survey:
        found = survey(self, batches, training)
        self.written.update({id(variable): variable for variable in found.written})
        return found

    def accumulate(self, batches: MicroBatches) -> Any:
        """Adds the whole batch to the window. Returns the metrics' logs."""
        found = self.survey(batches, training=True)
        self.build()
        return self.fit_outputs(batches, found, self.forward)[0]

    def fit_outputs(
        self, batches: MicroBatches, found: Survey, forward: Forward, inputs: Any = None
    ) -> tuple[Any, list[Pieces | None]]:
        """Runs `forward`, the loss and the way back. Returns logs, and gradients for `inputs`."""
        if self.settings.whole_batch_loss:
            return whole_batch.train(self, batches, found, forward, inputs)
        weigh = self._weighting(batches, found, forward, inputs, training=True)

        def body(data: Any, once: tf.Tensor, inputs: Any) -> Any:
            y_pred, gradients = self.learn(data, lambda loss: weigh(loss, once), forward, inputs)
            return self._extra(self.measure(data, y_pred)), gradients

        logs, gradients = batches.map(body, inputs)
        return batches.last(logs), gradients

    def test(self, data: Any) -> dict[str, Any]:
        batches = self.cut(data)
        found = self.survey(batches, training=False)
        forward = functools.partial(self.forward, training=False)
        if self.settings.whole_batch_loss:
            return self._final(whole_batch.test(self, batches, forward))
        weigh = self._weighting(batches, found, forward, None, training=False)

        def body(data: Any, once: tf.Tensor) -> Any:
            y_pred, loss = self._loss(data, forward, None, training=False)
            self.log.add(loss, weigh(loss, once))
            return self._extra(self.measure(data, y_pred))

        logs = batches.last(batches.map(body))
        _distribute.once(self.log.close)
        return self._final(logs)

    def test_with(self, test_step: Callable[[Any], Any], data: Any) -> Any:
        """Runs a class's own `test_step` on each part."""
        batches = self.cut(data)
        return batches.last(batches.map(lambda data, _: test_step(data)))

    def predict(self, predict_step: Callable[[Any], Any], data: Any) -> Any:
        outputs = self.cut(data).map(lambda data, _: tensors.pack(predict_step(data)))
        return tensors.unpack(map_pieces(Pieces.concat, outputs))

    def _loss(self, data: Any, forward: Forward, inputs: Any, training: bool) -> tuple[Any, Loss]:
        x, _, _ = keras.utils.unpack_x_y_sample_weight(data)
        y_pred, added = forward(x, inputs)
        restore_added_losses(self.model, added)
        return y_pred, Loss(self.model, data, y_pred, tensors.count_rows(x), training)

    def _weighting(
        self, batches: MicroBatches, found: Survey, forward: Forward, inputs: Any, training: bool
    ) -> Weigh:
        # Gradients that go on to other stages must come out at their final size.
        if not found.needs_totals and inputs is None:
            rows = tf.cast(batches.total_rows, "float64")
            return lambda loss, once: weighting.by_main_term(
                loss, once, rows / tf.maximum(loss.rows, 1.0)
            )

        def count(data: Any, _: tf.Tensor, inputs: Any) -> tf.Tensor:
            with state.frozen(state.all_variables(self.model)), capture(batch_norms(self.model)):
                return weighting.counts(self._loss(data, forward, inputs, training)[1])

        totals = _distribute.total(tf.reduce_sum(batches.map(count, inputs).stack(), axis=0))
        return lambda loss, once: weighting.by_totals(loss, once, totals)

    def _extra(self, logs: Any) -> Any:
        """Only a custom `compute_metrics` logs anything that the metrics cannot tell later."""
        return {} if type(self.model).compute_metrics is keras.Model.compute_metrics else logs

    def _final(self, logs: dict[str, Any]) -> dict[str, Any]:
        if not logs:
            return self.model.get_metrics_result()
        return {**logs, **{k: v for k, v in self.log.results().items() if k in logs}}
