"""The moments of an open window, and their way into the moving statistics."""

import collections
import json
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from keras_accum import _distribute
from keras_accum.statistics import moments
from keras_accum.statistics.capture import Call, batch_norms


class PendingMoments(tf.train.experimental.PythonState):
    """Each replica's pooled moments, for all BatchNormalization layers of a model at once.

    The layers' channels lie side by side, so that one merge serves them all. Row n holds each
    layer's n-th call of a step.
    """

    def __init__(self, strategy: _distribute.Strategy) -> None:
        self.strategy = strategy
        self.model: keras.Model | None = None
        self.rows: list[tf.Variable] = []

    def reserve(self, calls: Sequence[Call]) -> None:
        """Makes the rows that `calls` need."""
        needed = max(collections.Counter(id(call.layer) for call in calls).values(), default=0)
        if len(self.rows) < needed:
            _distribute.once(lambda: self._grow(needed, sum(self._widths())))

    def add(self, calls: Sequence[Call]) -> None:
        self.reserve(calls)
        by_layer = collections.defaultdict(list)
        for call in calls:
            by_layer[id(call.layer)].append(call.moments)
        for n, row in enumerate(self.rows[: max(map(len, by_layer.values()), default=0)]):
            parts = [
                by_layer[id(layer)][n]
                if n < len(by_layer[id(layer)])
                else tf.zeros((3, width), "float64")
                for layer, width in zip(self._layers(), self._widths(), strict=True)
            ]
            row.assign(moments.merge(row.read_value(), tf.concat(parts, axis=1)))

    def commit(self) -> None:
        """Gives each layer one momentum step per call, the same on every replica."""
        for row in self.rows:
            parts = tf.split(self._pooled(row), self._widths(), axis=1)
            for layer, part in zip(self._layers(), parts, strict=True):
                if not layer.trainable:
                    continue
                count, *batch = tf.unstack(part)
                for moving, new in zip(
                    (layer.moving_mean, layer.moving_variance), batch, strict=True
                ):
                    old = tf.cast(moving, "float64")
                    moved = old * layer.momentum + new * (1.0 - layer.momentum)
                    moving.assign(tf.cast(tf.where(count > 0, moved, old), moving.dtype))

    def clear(self) -> None:
        for row in self.rows:
            row.assign(tf.zeros(row.shape, row.dtype))

    def forget(self) -> None:
        """Like `clear`, and also lets go of rows that were loaded for no model."""
        self.clear()
        if self.model is None:
            self.rows = []

    def to_array(self) -> np.ndarray:
        """All replicas' moments as one, so that any number of replicas can load them."""
        if not self.rows:
            return np.zeros((0, 3, 0))

        def pooled() -> tf.Tensor:
            stacked = _distribute.each(lambda: tf.stack([self._pooled(row) for row in self.rows]))
            return _distribute.local(stacked)[0]

        with _distribute.scope(self.strategy):
            if _distribute.active():
                pooled = tf.function(pooled, autograph=False).get_concrete_function()
            array = pooled().numpy()
        return array if array[:, 0].any() else np.zeros((0, 3, 0))

    def from_array(self, array: np.ndarray) -> None:
        with _distribute.scope(self.strategy):
            self.forget()
            self._grow(len(array), array.shape[-1])
            for row, saved in zip(self.rows, array, strict=False):
                row.assign(saved / [[self.strategy.num_replicas_in_sync], [1], [1]])

    def serialize(self) -> str:
        return json.dumps(self.to_array().tolist())

    def deserialize(self, string_value: str) -> None:
        self.from_array(np.array(json.loads(string_value)))

    def _grow(self, rows: int, width: int) -> None:
        with _distribute.creating(self.strategy):
            self.rows += [
                tf.Variable(
                    tf.zeros((3, width), "float64"),
                    trainable=False,
                    synchronization=tf.VariableSynchronization.ON_READ,
                    aggregation=tf.VariableAggregation.MEAN,
                )
                for _ in range(len(self.rows), rows)
            ]

    @staticmethod
    def _pooled(row: tf.Variable) -> tf.Tensor:
        return moments.pool(_distribute.gather(row.read_value()[None]))

    def _layers(self) -> list[keras.layers.BatchNormalization]:
        if self.model is None:
            raise ValueError(
                "The loaded window holds BatchNormalization moments, which only a model with the "
                "mixin can apply. Use `keras_accum.with_accumulation(model)`, or drop the window "
                "with `optimizer.reset()`."
            )
        return [layer for layer in batch_norms(self.model) if layer.moving_mean is not None]

    def _widths(self) -> list[int]:
        widths = [layer.moving_mean.shape[0] for layer in self._layers()]
        if self.rows and self.rows[0].shape[1] != sum(widths):
            raise ValueError(
                f"The window holds moments for {self.rows[0].shape[1]} BatchNormalization "
                f"channels, but the model has {sum(widths)}. Compile it with a new optimizer."
            )
        return widths
