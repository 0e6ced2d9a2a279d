"""Exact BatchNormalization without a graph: one pass up to each layer, and one back from it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_accum.backend.tensorflow.runtime import batching, collectives, distribute
from keras_accum.backend.tensorflow.runtime.capture import capture
from keras_accum.backend.tensorflow.runtime.snapshot import Snapshot
from keras_accum.backend.tensorflow.steps.plain.micro_batches import MicroBatches, Pieces
from keras_accum.backend.tensorflow.steps.plain.survey import Survey
from keras_accum.backend.tensorflow.steps.weighing.stock_step import StockStep
from keras_accum.statistics import moments
from keras_accum.statistics.norm_layers import LayerCall, batch_norms


class _Reached(BaseException):
    """Ends a forward pass early. Keras would rewrite an `Exception` on its way out."""


def train(
    step: StockStep, batches: MicroBatches, found: Survey, fit_outputs: Callable[..., Any]
) -> Any:
    """Adds the whole batch to the window, and returns the metrics' logs."""
    norms, first = batch_norms(step.model), distribute.once(lambda: Snapshot(found.written))

    def next_moments(data: Any, given: Sequence[tf.Tensor]) -> tf.Tensor:
        """The micro-batch's own, at the first call after those that are given theirs."""

        def stop(calls: Sequence[LayerCall]) -> None:
            if len(calls) > len(given):
                raise _Reached

        # All of each pass runs if it draws random numbers, so that all passes draw the same.
        on_call = (lambda _: None) if draws else stop
        with contextlib.suppress(_Reached), capture(norms, given=given, on_call=on_call) as calls:
            step.forward(keras.utils.unpack_x_y_sample_weight(data)[0])
        return calls[len(given)].moments

    draws = any(variable.dtype.startswith(("int", "uint")) for variable in found.written)
    pooled: list[tf.Tensor] = []
    for _ in found.norms:
        parts = batches.map(lambda data, _: next_moments(data, pooled)).stack()
        pooled.append(moments.pool(collectives.gather(moments.pool(parts)[None])))
        distribute.once(first.restore)

    def forward(x: Any, given: Sequence[tf.Tensor]) -> Any:
        with capture(norms, given=given):
            return step.forward(x)

    def back(data: Any, _: tf.Tensor, given: Sequence[tf.Tensor], gradient: tf.Tensor) -> Any:
        with step.taped(batching.count_rows(data), given) as backward:
            part = next_moments(data, given)
            backward.start([part], [moments.pool_gradient(part, pooled[len(given)], gradient)])
        return backward.input_gradients

    logs, parts = fit_outputs(batches, found, forward, pooled)
    last, gradients = distribute.once(lambda: Snapshot(found.written)), _totals(parts)
    while gradients:
        distribute.once(first.restore)
        gradient = gradients.pop()
        more = _totals(
            batches.map(
                back, pooled[: len(gradients)], gradient + tf.zeros_like(pooled[len(gradients)])
            )
        )
        gradients = [ours + theirs for ours, theirs in zip(gradients, more, strict=True)]
    distribute.once(last.restore)
    step.window.moments.add(list(map(LayerCall, found.norms, pooled)))
    return logs


def _totals(gradients: Sequence[Pieces | None]) -> list[Any]:
    return [0.0 if g is None else collectives.total(tf.reduce_sum(g.stack(), 0)) for g in gradients]
