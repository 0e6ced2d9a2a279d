"""A loss that sees all outputs at once: the gradient cache of Gao et al. (2021)."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_accum.backend.tensorflow.runtime import batching, collectives, distribute
from keras_accum.backend.tensorflow.runtime.capture import capture
from keras_accum.backend.tensorflow.runtime.snapshot import Snapshot
from keras_accum.backend.tensorflow.steps.plain.micro_batches import (
    MicroBatches,
    Pieces,
    Slices,
    map_pieces,
)
from keras_accum.backend.tensorflow.steps.plain.survey import Survey
from keras_accum.backend.tensorflow.steps.weighing import weighting
from keras_accum.backend.tensorflow.steps.weighing.stock_step import Forward, StockStep
from keras_accum.backend.tensorflow.steps.weighing.terms import Added, Loss, restore_added_losses
from keras_accum.statistics.norm_layers import batch_norms


class _Outputs(NamedTuple):
    """The results of a forward pass over all micro-batches of a replica."""

    joined: Any  # The packed `y_pred`.
    lengths: list[tf.Tensor]  # For each of its float leaves, the rows from each micro-batch.
    added: list[Added]  # Over the whole batch.


def train(
    step: StockStep, batches: MicroBatches, found: Survey, forward: Forward, inputs: Any
) -> tuple[Any, list[Pieces | None]]:
    """Returns the logs, and the gradients with respect to `inputs`."""
    before = distribute.once(lambda: Snapshot(found.written))
    outputs = _run_forward(step, batches, forward, inputs)
    distribute.once(before.restore)
    of_outputs, of_added = _differentiate_loss(step, batches, outputs)
    gradients = _push_back(step, batches, forward, inputs, outputs, of_outputs, of_added)
    return step.measure(batches.data, batching.unpack(outputs.joined)), gradients


def test(step: StockStep, batches: MicroBatches, forward: Forward) -> Any:
    outputs = _run_forward(step, batches, forward, None)
    y_pred = batching.map_tensors(collectives.gather, outputs.joined)
    step.log.add(_whole_loss(step, batches, y_pred, outputs.added, training=False))
    return step.measure(batches.data, batching.unpack(outputs.joined))


def _run_forward(step: StockStep, batches: MicroBatches, forward: Forward, inputs: Any) -> _Outputs:
    added: list[Added] = []

    def body(data: Any, _: tf.Tensor, inputs: Any) -> Any:
        x, _, _ = keras.utils.unpack_x_y_sample_weight(data)
        with capture(batch_norms(step.model)):
            y_pred, added[:] = forward(x, inputs)
        y_pred = batching.pack(y_pred)
        lengths = [tf.shape(leaf)[:1] for leaf in batching.floats(y_pred)]
        return (
            y_pred,
            lengths,
            [
                weighting.portion(item, batching.count_rows((x,)), batches.total_rows)
                for item in added
            ],
        )

    pieces, lengths, portions = batches.map(body, inputs)
    totals = [collectives.total(tf.reduce_sum(portion.stack())) for portion in portions]
    whole = [item._replace(value=total) for item, total in zip(added, totals, strict=True)]
    joined = map_pieces(lambda own: own.concat(batches.count), pieces)
    return _Outputs(joined, map_pieces(Pieces.concat, lengths), whole)


def _whole_loss(
    step: StockStep, batches: MicroBatches, y_pred: Any, added: list[Added], training: bool
) -> Loss:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batches.data)
    if type(step.model).compute_loss is keras.Model.compute_loss:
        x = None  # It is not used, and may be large.
    packed = batching.pack((x, y, sample_weight))
    data = batching.map_tensors(lambda v: collectives.gather(v) if v.shape.rank else v, packed)
    restore_added_losses(step.model, added)
    return Loss(step.model, batching.unpack(data), batching.unpack(y_pred), batches.rows, training)


def _differentiate_loss(
    step: StockStep, batches: MicroBatches, outputs: _Outputs
) -> tuple[list[Any], list[Any]]:
    """Returns the gradients with respect to this replica's outputs, and to the added losses.

    Every replica computes the same loss, so each adds a share of the gradient of the variables that
    the loss uses directly.
    """
    y_pred = batching.map_tensors(lambda v: tf.identity(collectives.gather(v)), outputs.joined)
    watched = batching.floats(y_pred)
    with step.taped(1, [*watched, *(item.value for item in outputs.added)]) as backward:
        loss = _whole_loss(step, batches, y_pred, outputs.added, training=True)
        backward.start([loss.total], [step.seed(loss.total)])
        if distribute.replicas() > 1:
            backward.factor = tf.constant(1 / distribute.replicas(), "float64")
    step.window.add_weight(step.window.once_per_window())
    step.log.add(loss)
    gradients = backward.input_gradients
    own = zip(gradients, batching.floats(outputs.joined), strict=False)
    return [_own_rows(gradient, rows) for gradient, rows in own], gradients[len(watched) :]


def _own_rows(gradient: tf.Tensor | None, own: tf.Tensor) -> tf.Tensor | None:
    if gradient is None or distribute.replicas() == 1:
        return gradient
    lengths = collectives.gather(tf.shape(own)[:1])
    start = tf.reduce_sum(lengths[: distribute.replica_id()])
    return gradient[start : start + tf.shape(own)[0]]


def _push_back(
    step: StockStep,
    batches: MicroBatches,
    forward: Forward,
    inputs: Any,
    outputs: _Outputs,
    of_outputs: list[Any],
    of_added: list[Any],
) -> list[Pieces | None]:
    """Runs each micro-batch again, and sends its share of the gradient back through it."""
    shares = [
        None if gradient is None else Slices(gradient, lengths)
        for gradient, lengths in zip(of_outputs, outputs.lengths, strict=True)
    ]

    def body(data: Any, _: tf.Tensor, inputs: Any, shares: list[Any]) -> Any:
        x, _, _ = keras.utils.unpack_x_y_sample_weight(data)
        with step.taped(batching.count_rows((x,)), batching.floats(inputs)) as backward:
            y_pred, added = forward(x, inputs)
            targets = batching.floats(batching.pack(y_pred))
            targets += [
                weighting.portion(item, batching.count_rows((x,)), batches.total_rows)
                for item in added
            ]
            backward.start(targets, [*shares, *of_added])
        return backward.input_gradients

    return batches.map(body, inputs, shares)
