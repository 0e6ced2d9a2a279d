"""The moments of an open window, and their way into the moving statistics."""

import collections
import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_accum._support import keras_internals
from keras_accum.backend.tensorflow.runtime import distribute
from keras_accum.backend.tensorflow.runtime.capture import Call
from keras_accum.statistics import moments

NAME = "window_moments"


class PendingMoments(tf.train.experimental.PythonState):
    """Each replica's pooled moments, for all BatchNormalization layers of a model at once.

    The layers' channels lie side by side, so that one merge serves them all. Row n holds each
    layer's n-th call of a step.
    """

    def __init__(self, strategy: distribute.Strategy) -> None:
        self.strategy = strategy
        # A model with the mixin hands its layers down.
        self.layers: Callable[[], Sequence[keras.layers.BatchNormalization]] | None = None
        self._due: int | None = None
        self.rows: list[tf.Variable] = []

    def reserve(self, calls: Sequence[Call], first: int = 0) -> int:
        """Makes the rows that `calls` need from `first` on, and returns where those end."""
        end = first + max(collections.Counter(id(call.layer) for call in calls).values(), default=0)
        if len(self.rows) < end:
            distribute.once(lambda: self._grow(end, sum(self._widths())))
        return end

    def add(self, calls: Sequence[Call], first: int = 0) -> None:
        end = self.reserve(calls, first)
        by_layer = collections.defaultdict(list)
        for call in calls:
            by_layer[id(call.layer)].append(call.moments)
        for n, row in enumerate(self.rows[first:end]):
            parts = [
                by_layer[id(layer)][n]
                if n < len(by_layer[id(layer)])
                else tf.zeros((3, width), "float64")
                for layer, width in zip(self._layers(), self._widths(), strict=True)
            ]
            row.assign(moments.merge(row.read_value(), tf.concat(parts, axis=1)))

    @contextlib.contextmanager
    def committing(self, rows: int) -> Iterator[None]:
        """Within it, an update takes only so many rows. The step goes on, and sees to the rest."""
        self._due = rows
        try:
            yield
        finally:
            self._due = None

    def commit(self, first: int = 0) -> None:
        """Gives each layer one momentum step per call, the same on every replica."""
        for row in self.rows[first : self._due]:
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
                    new = tf.cast(tf.where(count > 0, moved, old), moving.dtype)
                    # Past the hook that holds back the layer's own update.
                    keras_internals.tf_variable(moving).assign(new)

    def statistics(self) -> list[keras.Variable]:
        """What `commit` changes."""
        layers = self._layers() if self.rows else ()
        return [v for layer in layers for v in (layer.moving_mean, layer.moving_variance)]

    def clear(self, first: int = 0) -> None:
        for row in self.rows[first : self._due]:
            row.assign(tf.zeros(row.shape, row.dtype))

    def forget(self) -> None:
        """Like `clear`, and also lets go of rows that were loaded for no model."""
        self.clear()
        if self.layers is None:
            self.rows = []

    def to_array(self) -> np.ndarray:
        """All replicas' moments as one, so that any number of replicas can load them."""
        if not self.rows:
            return np.zeros((0, 3, 0))

        def pooled() -> tf.Tensor:
            stacked = distribute.each(lambda: tf.stack([self._pooled(row) for row in self.rows]))
            return distribute.local(stacked)[0]

        def read() -> np.ndarray:
            with distribute.scope(self.strategy):
                if distribute.active():
                    return tf.function(pooled, autograph=False).get_concrete_function()().numpy()
                return pooled().numpy()

        # A SavedModel asks from within a graph.
        array = read() if tf.executing_eagerly() else distribute.afresh(read)
        return array if array[:, 0].any() else np.zeros((0, 3, 0))

    def from_array(self, array: Any) -> None:
        array = np.zeros((0, 3, 0)) if array is None else np.asarray(array)
        with distribute.scope(self.strategy):
            self.forget()
            self._grow(len(array), array.shape[-1])
            for row, saved in zip(self.rows, array, strict=False):
                row.assign(saved / [[self.strategy.num_replicas_in_sync], [1], [1]])

    def as_variable(self) -> keras.Variable:
        return _View(self)

    def serialize(self) -> str:
        return json.dumps(self.to_array().tolist())

    def deserialize(self, string_value: str) -> None:
        self.from_array(np.array(json.loads(string_value)))

    def _grow(self, rows: int, width: int) -> None:
        def create() -> None:
            self.rows += [
                tf.Variable(
                    tf.zeros((3, width), "float64"),
                    trainable=False,
                    synchronization=tf.VariableSynchronization.ON_READ,
                    aggregation=tf.VariableAggregation.MEAN,
                )
                for _ in range(len(self.rows), rows)
            ]

        distribute.create(self.strategy, create)

    @staticmethod
    def _pooled(row: tf.Variable) -> tf.Tensor:
        return moments.pool(distribute.gather(row.read_value()[None]))

    def _layers(self) -> list[keras.layers.BatchNormalization]:
        if self.layers is None:
            raise ValueError(
                "The loaded window holds BatchNormalization moments, which only a model with the "
                "mixin can apply. Use `keras_accum.with_accumulation(model)`, or drop the window "
                "with `optimizer.reset()`."
            )
        return [layer for layer in self.layers() if layer.moving_mean is not None]

    def _widths(self) -> list[int]:
        widths = [layer.moving_mean.shape[0] for layer in self._layers()]
        if self.rows and self.rows[0].shape[1] != sum(widths):
            raise ValueError(
                f"The window holds moments for {self.rows[0].shape[1]} BatchNormalization "
                f"channels, but the model has {sum(widths)}. Compile it with a new optimizer."
            )
        return widths


class _View(keras.Variable):
    """Reads and sets the moments, for those of Keras's tools that go through variables."""

    def __init__(self, moments: PendingMoments) -> None:
        self._moments = moments
        shape = len(moments.rows), *moments.rows[0].shape
        with tf.init_scope():
            super().__init__("zeros", shape, "float64", trainable=False, autocast=False, name=NAME)

    @property
    def value(self) -> tf.Tensor:
        array = self._moments.to_array()
        return tf.constant(array if len(array) else np.zeros(self.shape))

    def assign(self, value: Any) -> Any:
        self._moments.from_array(np.asarray(value))
        return value
