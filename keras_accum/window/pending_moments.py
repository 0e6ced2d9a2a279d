"""The moments of an open window, and their way into the moving statistics."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
from keras import ops

from keras_accum._support.aliases import Tensor
from keras_accum._support.dtypes import wide
from keras_accum._support.iteration import spans
from keras_accum.statistics import moments
from keras_accum.statistics.norm_layers import LayerCall, take_step
from keras_accum.window.runtime import Runtime
from keras_accum.window.variables import per_replica

NAME = "window_moments"


class PendingMoments:
    """Each replica's pooled moments, for all BatchNormalization layers of a model at once.

    The layers' channels lie side by side, so that one merge serves them all. Row n holds each
    layer's n-th call of a step.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        # A model with the mixin hands its layers down.
        self.layers: Callable[[], Sequence[keras.layers.BatchNormalization]] | None = None
        self._is_waiting = False
        self.rows: list[keras.Variable] = []

    def add(self, calls: Sequence[LayerCall]) -> None:
        end = max(collections.Counter(id(call.layer) for call in calls).values(), default=0)
        if len(self.rows) < end:
            self.runtime.once(lambda: self._grow(end, sum(self._widths())))
        by_layer = collections.defaultdict(list)
        for call in calls:
            by_layer[id(call.layer)].append(call.moments)
        for n, row in enumerate(self.rows[:end]):
            parts = [
                by_layer[id(layer)][n]
                if n < len(by_layer[id(layer)])
                else ops.zeros((3, width), wide())
                for layer, width in zip(self._layers(), self._widths(), strict=True)
            ]
            row.assign(moments.merge(self.runtime.read(row), ops.concatenate(parts, axis=1)))

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Within the block, an update neither commits the moments nor clears them."""
        self._is_waiting = True
        try:
            yield
        finally:
            self._is_waiting = False

    def commit(self) -> None:
        """Gives each layer one momentum step per call, the same on every replica."""
        for row in () if self._is_waiting else self.rows:
            pooled = self._pooled(row)
            for layer, (start, stop) in zip(self._layers(), spans(self._widths()), strict=True):
                if layer.trainable:
                    take_step(layer, *ops.unstack(pooled[:, start:stop]))

    def statistics(self) -> list[keras.Variable]:
        """Returns the variables that `commit` changes."""
        layers = self._layers() if self.rows else ()
        return [v for layer in layers for v in (layer.moving_mean, layer.moving_variance)]

    def clear(self) -> None:
        for row in () if self._is_waiting else self.rows:
            row.assign(ops.zeros(row.shape, row.dtype))

    def forget(self) -> None:
        """Like `clear`, and also lets go of rows that were loaded for no model."""
        self.clear()
        if self.layers is None:
            self.rows = []

    def to_array(self) -> np.ndarray:
        """Returns all replicas' moments as one, so that any number of replicas can load them."""
        if self.rows:
            array = self.runtime.evaluate(lambda: ops.stack(list(map(self._pooled, self.rows))))
            if array[:, 0].any():
                return array
        return np.zeros((0, 3, 0))

    def from_array(self, array: np.ndarray | None) -> None:
        array = np.zeros((0, 3, 0)) if array is None else np.asarray(array)
        with self.runtime.scope():
            self.forget()
            self._grow(len(array), array.shape[-1])
            for row, saved in zip(self.rows, array, strict=False):
                row.assign(saved / [[self.runtime.replicas], [1], [1]])

    def as_variable(self) -> keras.Variable:
        return _View(self)

    def _grow(self, rows: int, width: int) -> None:
        def create() -> None:
            while len(self.rows) < rows:
                self.rows.append(per_replica(NAME, (3, width), wide(), "mean"))

        self.runtime.create(create)

    def _pooled(self, row: keras.Variable) -> Tensor:
        return moments.pool(self.runtime.gather(self.runtime.read(row)[None]))

    def _layers(self) -> list[keras.layers.BatchNormalization]:
        if self.layers is None:
            raise ValueError(
                "The loaded window holds BatchNormalization moments, which only a model with the "
                "mixin can apply. Use `keras_accum.accumulate(model)`, or drop the window "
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

    def __init__(self, pending: PendingMoments) -> None:
        self._moments = pending
        shape = len(pending.rows), *pending.rows[0].shape
        super().__init__("zeros", shape, wide(), trainable=False, autocast=False, name=NAME)

    @property
    def value(self) -> Tensor:
        array = self._moments.to_array()
        return ops.convert_to_tensor(array if len(array) else np.zeros(self.shape), wide())

    def assign(self, value: object) -> Tensor:
        self._moments.from_array(np.asarray(value))
        return value
