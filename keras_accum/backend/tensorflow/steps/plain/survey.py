"""A dry run of one micro-batch, which builds the model and learns how the step must go."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from keras_accum._support.settings import Settings
from keras_accum.backend.tensorflow.graph import op_table
from keras_accum.backend.tensorflow.runtime import batching
from keras_accum.backend.tensorflow.runtime.capture import capture
from keras_accum.backend.tensorflow.steps.plain.micro_batches import MicroBatches
from keras_accum.backend.tensorflow.steps.weighing import weighting
from keras_accum.backend.tensorflow.steps.weighing.stock_step import StockStep
from keras_accum.backend.tensorflow.steps.weighing.terms import Loss
from keras_accum.models import model_state
from keras_accum.statistics.norm_layers import batch_norms


@dataclasses.dataclass
class Survey:
    """What the dry run has found."""

    # Whether the loss's terms need a weight each.
    needs_totals: bool = False
    # The BatchNormalization layer of each call in training mode.
    norms: list[keras.Layer] = dataclasses.field(default_factory=list)
    # What a forward pass assigns to. Running one again takes a snapshot of these.
    written: list[keras.Variable] = dataclasses.field(default_factory=list)


def survey(step: StockStep, settings: Settings, batches: MicroBatches, training: bool) -> Survey:
    model, found = step.model, Survey()
    replays = training and (settings.whole_batch_loss or settings.exact)

    def look(data: Any) -> None:
        x, _, _ = keras.utils.unpack_x_y_sample_weight(data)
        with model_state.frozen(model_state.all_variables(model)) as written:
            with capture(batch_norms(model)) as calls:
                y_pred, _ = step.forward(x, training=training)
            found.written = list(written)
            if replays:
                _check_repeatable()
            if not settings.whole_batch_loss:
                loss = Loss(model, data, y_pred, batching.count_rows(data), training)
                found.needs_totals = weighting.needs_totals(loss)
                if training:
                    step.warn_of_coupling(loss, only_of_keras=True)  # The probe tests others.
                step.log.reserve()
        step.window.moments.reserve(calls)
        found.norms = [call.layer for call in calls]

    known = len(model_state.all_variables(model))
    batches.dry_run(look)
    if tf.executing_eagerly() and len(model_state.all_variables(model)) != known:
        batches.dry_run(look)  # Variables that the first run made were not watched.
    return found


def _check_repeatable() -> None:
    if tf.executing_eagerly():
        return
    for operation in tf.compat.v1.get_default_graph().get_operations():
        if op_table.draws(operation) and operation.outputs[0].consumers():
            raise ValueError(
                f"The model draws random numbers with `tf.random` (in '{operation.name}'). This "
                "mode runs each micro-batch more than once and needs the same numbers each time. "
                "Use `keras.random` with a `SeedGenerator`."
            )
