"""Does the work of Keras's own `train_step` on one micro-batch, and adds it to the window."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_accum._support import keras_internals
from keras_accum._support.causes import Cause, NeedsSplit
from keras_accum._support.messages import Messages
from keras_accum.backend.tensorflow.runtime import batching, distribute
from keras_accum.backend.tensorflow.runtime.capture import capture
from keras_accum.backend.tensorflow.steps.weighing.logs import LossLog
from keras_accum.backend.tensorflow.steps.weighing.terms import (
    SUM,
    Added,
    Loss,
    added_losses,
    keeping_added_losses,
    restore_added_losses,
)
from keras_accum.backend.tensorflow.steps.weighing.weighting import Contribution
from keras_accum.statistics.norm_layers import batch_norms
from keras_accum.window.accumulator import accumulator_of
from keras_accum.window.saving import ensure_built
from keras_accum.window.variables import is_overwritten

# Takes `x` and a pass's other inputs. Returns `y_pred` and the losses that layers added.
Forward = Callable[[Any, Any], tuple[Any, list[Added]]]


@dataclasses.dataclass
class Backward:
    """Where a backward pass starts. Whoever runs the forward pass fills it in."""

    targets: list[tf.Tensor] = dataclasses.field(default_factory=list)
    gradients: list[tf.Tensor] = dataclasses.field(default_factory=list)
    # What to multiply the variables' gradients by, besides undoing the loss scale.
    factor: tf.Tensor | None = None
    # What else may fail, and so comes ahead of any change to the window.
    before_adding: Callable[[], None] = lambda: None
    # Set afterwards: the gradients with respect to the watched inputs.
    input_gradients: list[tf.Tensor | None] = dataclasses.field(default_factory=list)

    def start(self, targets: Sequence[tf.Tensor], gradients: Sequence[tf.Tensor | None]) -> None:
        for target, gradient in zip(targets, gradients, strict=True):
            if gradient is not None:
                self.targets.append(target)
                self.gradients.append(tf.cast(gradient, target.dtype))


class StockStep:
    """The forward pass, the loss, the backward pass and the metrics of one micro-batch."""

    def __init__(self, model: keras.Model, messages: Messages) -> None:
        self.model, self.messages, self.optimizer = model, messages, model.optimizer
        self.accumulator = accumulator_of(model.optimizer)
        self.window = self.accumulator.window
        self.log = LossLog(model)
        # The variables that have had a gradient in the step that is being traced. Replicas take
        # turns and each starts it anew, so it is to be read where it is used.
        self.added: set[int] = set()
        # The BatchNormalization layers that the last pass ran in training mode.
        self.norms: list[keras.Layer] = []

    def forward(self, x: Any, _: Any = None, training: bool = True) -> tuple[Any, list[Added]]:
        with keeping_added_losses(self.model):
            return keras_internals.call_model(self.model, x, training), added_losses(self.model)

    def build(self) -> None:
        """Builds the optimizer, once the model has its variables."""
        variables = self.model.trainable_variables
        if not variables:
            self.messages.warn(Cause("The model does not have any trainable weights."))
        ensure_built(self.optimizer, variables)

    @contextlib.contextmanager
    def taped(self, rows: Any, inputs: Sequence[tf.Tensor] = ()) -> Iterator[Backward]:
        """Records the block, then adds its gradients and moments to the window."""
        backward = Backward()
        with capture(batch_norms(self.model)) as calls:
            with tf.GradientTape() as tape:
                tape.watch(list(inputs))
                yield backward
            # A rematerialised layer runs again below, and must count once.
            forward_calls = list(calls)
            self.build()
            variables = self.model.trainable_weights
            sources = [*variables, *inputs]
            gradients = [None] * len(sources)
            if sources and backward.targets:
                gradients = tape.gradient(backward.targets, sources, backward.gradients)
        backward.input_gradients = [
            None if g is None else tf.convert_to_tensor(g) for g in gradients[len(variables) :]
        ]
        factor = self._factor(rows, backward.factor)
        backward.before_adding()
        with self.accumulator.when_ready(gradients):
            self.added.update(self.accumulator.add(gradients[: len(variables)], variables, factor))
            self.window.moments.add(forward_calls)
        self.norms = list(dict.fromkeys(call.layer for call in forward_calls))

    def seed(self, loss: tf.Tensor, divisor: Any = None) -> tf.Tensor:
        """Returns the gradient to start from at `loss`. `taped` undoes the loss scale in it."""
        scale = self.accumulator.loss_scale
        seed = tf.cast(scale.value() if scale.enabled else 1.0, loss.dtype)
        return seed if divisor is None else seed / tf.cast(divisor, loss.dtype)

    def _factor(self, rows: Any, factor: tf.Tensor | None) -> tf.Tensor | None:
        if self.accumulator.loss_scale.enabled:
            unscale = 1.0 / tf.cast(self.accumulator.loss_scale.value(), "float64")
            factor = unscale if factor is None else factor * unscale
        if distribute.replicas() > 1:
            # A replica without rows may have NaN for a gradient.
            present = tf.cast(tf.sign(rows), "float64")
            factor = present if factor is None else factor * present
        return factor

    def learn(
        self, data: Any, weigh: Callable[[Loss], Contribution], forward: Forward, inputs: Any = None
    ) -> tuple[Any, list[tf.Tensor | None]]:
        """Adds one micro-batch. Returns the metrics' logs, and the gradients for `inputs`."""
        x, _, _ = keras.utils.unpack_x_y_sample_weight(data)
        rows, logs = batching.count_rows(data), []
        with self.taped(rows, batching.floats(inputs)) as backward:
            y_pred, added = forward(x, inputs)
            restore_added_losses(self.model, added)
            loss = Loss(self.model, data, y_pred, rows, training=True)
            share = weigh(loss)
            # In 32 bits the weight rides on the loss, and costs nothing per gradient. In fewer,
            # gradients must be as large as the large batch's, to round and overflow like them.
            backward.factor = share.expected_weight if self._is_low_precision() else None
            backward.start([share.objective], [self.seed(share.objective, backward.factor)])
            backward.before_adding = lambda: logs.append(self.measure(data, y_pred))
        self.window.add_weight(share.weight)
        self.log.add(loss, share)
        return logs[0], backward.input_gradients

    def _is_low_precision(self) -> bool:
        layers = keras_internals.all_layers(self.model)
        return (
            self.accumulator.loss_scale.enabled
            or any(layer.compute_dtype in ("float16", "bfloat16") for layer in layers)
            or any(map(is_overwritten, self.model.trainable_variables))
        )

    def measure(self, data: Any, y_pred: Any) -> dict[str, Any]:
        """Updates the metrics. An empty micro-batch could turn one into NaN."""
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)

        def update() -> dict[str, Any]:
            return self.model.compute_metrics(x, y, y_pred, sample_weight=sample_weight)

        if distribute.replicas() == 1 or not self._metrics_are_stock():
            return update()
        tf.cond(tf.greater(batching.count_rows(data), 0), lambda: (update(), None)[1], lambda: None)
        return self.model.get_metrics_result()

    def _metrics_are_stock(self) -> bool:
        """Whether the metrics may be skipped. A custom `compute_metrics` may meet replicas."""
        is_stock = type(self.model).compute_metrics is keras.Model.compute_metrics
        return is_stock and all(getattr(metric, "built", True) for metric in self.model.metrics)

    def with_losses(self, logs: Any) -> Any:
        """Returns the metrics' logs, with the losses as they are after the window has had them."""
        if not logs or type(self.model).compute_metrics is keras.Model.compute_metrics:
            return self.model.get_metrics_result()
        return {**logs, **{k: v for k, v in self.log.results().items() if k in logs}}

    def check_gradients(self) -> None:
        """Gives Keras's own warning, or error, about variables that the loss does not reach."""
        variables = self.model.trainable_weights
        if variables:
            marks = [i if i in self.added else None for i in self.accumulator.indices(variables)]
            keras_internals.drop_missing(self.optimizer, marks, variables)

    def warn_of_coupling(self, loss: Loss, only_of_keras: bool = False) -> None:
        for term in loss.terms:
            if term.loss is None or not term.may_couple_rows:
                continue
            code = getattr(term.loss, "fn", type(term.loss).call)
            if not only_of_keras or getattr(code, "__module__", "").startswith("keras."):
                problem = (
                    f"The loss '{term.loss.name}' sees all rows at once. keras_accum takes it for "
                    f"a {'sum' if term.basis == SUM else 'mean'} over rows; if it couples them, "
                    "as Dice and contrastive losses do, the update is not the large batch's."
                )
                split = NeedsSplit(
                    "compile with `micro_batch_size`, and with `whole_batch_loss=True` if the step "
                    "cannot be traced"
                )
                self.messages.warn(Cause(problem, (split, "return one value for each row")))
