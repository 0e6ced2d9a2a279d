"""Logs each window's loss as the large batch's would be logged."""

import keras
import tensorflow as tf

from keras_accum._support import keras_internals
from keras_accum.backend.tensorflow.runtime import distribute, keras_on_tf
from keras_accum.backend.tensorflow.steps.weighing.terms import SUM, Loss
from keras_accum.backend.tensorflow.steps.weighing.weighting import Contribution


class LossLog:
    """Feeds Keras's loss trackers, which average over rows.

    Each micro-batch's own loss goes in at once, so that logs move with every step. When the
    window closes, the difference from the window's true loss follows.
    """

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        # For each tracker: numerator, denominator, rows, and what the tracker was told.
        self._open: tf.Variable | None = None

    @property
    def is_used(self) -> bool:
        return self._open is not None

    def reserve(self) -> None:
        if self._open is None:
            distribute.once(self._create)

    def _create(self) -> None:
        self._open = distribute.create(
            self.model.distribute_strategy,
            lambda: tf.Variable(
                tf.zeros((len(keras_internals.loss_trackers(self.model)), 4), "float64"),
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.SUM,
            ),
        )

    def add(self, loss: Loss, share: Contribution | None = None) -> None:
        """Logs a micro-batch, or without a `share` a whole window."""
        rows = loss.rows
        entries = [(loss.total if loss.per_row is None else loss.per_row, rows)]
        for term in loss.outputs:
            per_row = bool(term.value.shape.rank)
            count = rows if per_row else None if term.basis == SUM else term.count
            entries.append((tf.reduce_mean(term.value), count))
        table: list[list[tf.Tensor]] = []
        trackers = keras_internals.loss_trackers(self.model)
        for tracker, (value, count) in zip(trackers, entries, strict=False):
            value = tf.cast(value, "float64")
            told = tf.math.multiply_no_nan(value, rows)
            _add(tracker.total, told)
            _add(tracker.count, rows)
            if share and not table and loss.per_row is None:
                numerator, count = tf.cast(share.objective, "float64"), share.weight
            elif count is None:
                numerator, count = value, tf.zeros_like(rows)
            else:
                numerator = value * count
            table.append([tf.math.multiply_no_nan(numerator, tf.sign(rows)), count, rows, told])
        if share:
            self.reserve()
            assert self._open is not None
            padding = [[0, len(trackers) - len(table)], [0, 0]]
            self._open.assign_add(tf.pad(table, padding), read_value=False)

    def close(self) -> None:
        """Corrects the trackers to the window's true loss. It runs across replicas."""
        if self._open is None:
            return
        numerator, denominator, rows, told = tf.unstack(self._open.read_value(), axis=1)
        true = numerator / tf.where(denominator > 0, denominator, 1.0)
        # An infinite loss is in the tracker already, and must not turn into NaN.
        corrections = tf.where(tf.math.is_finite(told), true * rows - told, 0.0)
        for i, tracker in enumerate(keras_internals.loss_trackers(self.model)):
            tracker.total.assign_add(tf.cast(corrections[i], tracker.total.dtype))
        self.reset()

    def reset(self) -> None:
        if self._open is not None:
            self._open.assign(tf.zeros(self._open.shape, "float64"))

    def results(self) -> dict[str, tf.Tensor]:
        return {t.name: t.result() for t in keras_internals.loss_trackers(self.model)}


def _add(variable: keras.Variable, value: tf.Tensor) -> None:
    keras_on_tf.tf_variable(variable).assign_add(tf.cast(value, variable.dtype), read_value=False)
