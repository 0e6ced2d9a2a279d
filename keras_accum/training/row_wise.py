"""Asks whether Keras's own step is row-wise, so that streaming it is exact.

It is if the forward pass, each loss before its reduction and each metric treat every row by
itself, and all losses are divided by the same count. Then the large batch's gradient is the
weighted mean of the batches' gradients. In any doubt the answer is no, which only means holding.
"""

import contextlib
from collections.abc import Sequence

import keras
from keras import ops

from keras_accum._support import batches, hooks, keras_internals
from keras_accum._support.aliases import Context, Data, Hook, Tensor
from keras_accum._support.settings import Settings
from keras_accum.backend import backend
from keras_accum.backend.protocol import Untraceable
from keras_accum.layers import marks, model_state
from keras_accum.statistics import norm_layers
from keras_accum.training import losses, methods


class _NotRowWise(Exception):
    """Ends a trace that has met something which needs all rows."""


class RowWise:
    """The question for one phase of one model. It is answered once for each kind of batch.

    Args:
        with_loss: Whether it is about the whole step, and not only about the forward pass.
        can_pool: Whether the moments of BatchNormalization can be kept from batch to batch.
    """

    def __init__(
        self,
        model: keras.Model,
        settings: Settings,
        phase: str,
        with_loss: bool = True,
        can_pool: bool = True,
    ) -> None:
        self._model, self._is_training = model, phase == "train"
        self._pools = settings.pools and can_pool
        self._with_loss, self._reason = with_loss, self._reason_without_trace(settings, with_loss)
        self._must_be_dense = self._is_training and methods.needs_occurrences(model, settings)
        self._proof = backend.row_wise_proof(model, self._row_values)

    @property
    def needs_shapes(self) -> bool:
        return self._proof.needs_shapes

    def why_not(self, data: Data) -> str | None:
        """Returns None if the step is row-wise for batches like this one, and else the reason."""
        if self._reason is None and (obstacle := self._proof.obstacle(data)):
            if isinstance(obstacle, Untraceable):
                reason = f"the code at {obstacle.place} needs a batch's values or number of rows"
            else:
                reason = f"{obstacle} {obstacle.reason}"
            self._reason = self._reason or reason
        if self._reason is None and self._must_be_dense:
            self._must_be_dense, piece = False, backend.pieces(self._model, data)[0]
            if backend.has_sparse_gradient(self._model, self._row_values, piece):
                self._reason = "the optimizer treats each occurrence of an embedding's id by itself"
        return self._reason

    def _reason_without_trace(self, settings: Settings, with_loss: bool) -> str | None:
        for name in ("compute_loss", "compute_metrics") if with_loss else ():
            if methods.overrides(self._model, name):
                return f"the model has its own `{name}`"
        if with_loss and settings.whole_batch_loss:
            return "`whole_batch_loss=True` asks for that"
        return None

    def _refuse(self, reason: str) -> None:
        self._reason = self._reason or reason
        raise _NotRowWise

    def _row_values(self, data: Data) -> list[Tensor]:
        """Returns all that the step reduces over rows, as it is just before that."""
        model, (x, y, weights) = self._model, keras.utils.unpack_x_y_sample_weight(data)
        with self._watching_layers():
            y_pred = keras_internals.call_model(model, x, self._is_training)
            with keras_internals.intercept_regularizers(model, lambda _: []):
                if model.losses:
                    self._refuse("a layer adds a loss of its own")
            if not self._with_loss:
                return batches.tensors_in(y_pred)
            return [*self._of_losses(x, y, y_pred, weights), *self._of_metrics(y, y_pred)]

    def _watching_layers(self) -> Context:
        export, base = backend.exporter(), keras.layers.BatchNormalization
        is_shared = backend.runtime(self._model).replicas_in_all > 1

        def normalise(
            layer: keras.Layer,
            call: Hook,
            inputs: Tensor,
            training: bool | None = None,
            mask: Tensor = None,
        ) -> Tensor:
            if training and layer.trainable:
                is_poolable = norm_layers.is_poolable(layer) and export(inputs) is not None
                if not (self._pools and is_poolable) or (is_shared and layer.synchronized):
                    self._refuse(f"the layer '{layer.name}' normalises by the whole batch")
            return call(inputs, training=False, mask=mask)

        def on_mark(name: str) -> None:
            self._refuse(f"'{name}' is marked `whole_batch`")

        return hooks.together(
            marks.on_whole_batch(self._model, on_mark),
            hooks.intercept_each(norm_layers.batch_norms(self._model), "call", normalise, base),
        )

    def _of_losses(self, x: Data, y: Data, y_pred: Data, weights: Data) -> list[Tensor]:
        calls: list[losses.LossCall] = []
        with contextlib.ExitStack() as stack:

            def note(call: losses.LossCall) -> Tensor:
                calls.append(call)
                trackers = keras_internals.loss_trackers(self._model)
                stack.enter_context(model_state.frozen(v for t in trackers for v in t.variables))
                return ops.zeros((), call.result.dtype)

            stack.enter_context(losses.watching(self._model, note))
            keras_internals.compute_loss(self._model, x, y, y_pred, weights, self._is_training)
        self._check_losses(calls, has_one_input=len(batches.tensors_in(x)) == 1)
        return [tensor for call in calls for tensor in (call.values, *call.masks)]

    def _check_losses(self, calls: Sequence[losses.LossCall], has_one_input: bool) -> None:
        for call in calls:
            is_keras = hooks.own_class(call.loss).__call__ is keras.Loss.__call__
            has_values = call.values is not None and len(call.values.shape)
            if not (is_keras and has_values and call.loss.reduction not in ("none", None)):
                self._refuse(f"the loss '{call.loss.name}' combines the rows of a batch")
        are_sums = not any(call.is_mean for call in calls)
        # With several inputs, each loss may have the rows of another one.
        has_one_count = has_one_input and all(call.is_mean_over_rows for call in calls)
        if len(calls) != 1 and not (calls and (are_sums or has_one_count)):
            self._refuse("its losses may be divided by different counts")

    def _of_metrics(self, y: Data, y_pred: Data) -> list[Tensor]:
        """Returns what Keras's own metrics add up over the rows, and refuses any other metric."""
        with_rows: list[Tensor] = []

        def visit(metric: keras.Metric, y: Tensor, y_pred: Tensor) -> None:
            owner = hooks.own_class(metric).update_state.__module__
            if not owner.startswith("keras."):
                self._refuse(f"the metric '{metric.name}' may combine the rows of a batch")
            values = keras_internals.metric_values(metric, y, y_pred)
            if not all(ops.is_tensor(tensor) and len(tensor.shape) for tensor in values):
                self._refuse(f"the metric '{metric.name}' combines the rows of a batch")
            with_rows.extend(values)

        keras_internals.visit_compiled_metrics(self._model, y, y_pred, visit)
        return with_rows
