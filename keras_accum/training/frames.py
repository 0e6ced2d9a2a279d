"""Gives the frames under a `TimeDistributed` layer an axis that a plan can cut.

Keras calls the inner layer once for each frame, so its trace has no such axis, and suits only one
number of frames. Where that layer is proved row-wise, one call on all frames gives the same.
"""

import functools
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_accum._support import hooks, keras_internals
from keras_accum._support.aliases import Data, Hook, Logs, Step, Tensor
from keras_accum._support.settings import Settings
from keras_accum.backend import backend
from keras_accum.training.row_wise import RowWise


class FoldingFrames:
    """A step in which the frames are folded into the rows, once `prove` has allowed that."""

    def __init__(self, model: keras.Model, phase: str, step: Step) -> None:
        self._model, self._phase, self._step = model, phase, step
        # The shape of a frame that each layer is proved for, or None if the proof has failed.
        self._frames: dict[keras.Layer, tuple[int, ...] | None] = {}

    @functools.cached_property
    def _layers(self) -> list[keras.Layer]:
        layers = keras_internals.all_layers(self._model)
        return [layer for layer in layers if hooks.own_class(layer) is keras.layers.TimeDistributed]

    def prove(self) -> None:
        for layer in self._layers:
            if layer.built and layer not in self._frames:
                frame = tuple((layer.get_build_config() or {}).get("input_shape", ())[2:])
                self._frames[layer] = frame if self._is_row_wise(layer, frame) else None

    def _is_row_wise(self, layer: keras.Layer, frame: tuple[int, ...]) -> bool:
        if not frame or None in frame:
            return False
        with backend.scope(self._model):
            inner = _Inner(layer.layer)
        rows = backend.as_tensors((np.zeros((2, *frame), layer.compute_dtype),))
        return not RowWise(inner, Settings(), self._phase, with_loss=False).why_not(rows)

    def __call__(self, data: Data) -> Logs:
        with hooks.intercept_each(self._frames, "call", self._folded):
            return self._step(data)

    def _folded(self, layer: keras.Layer, call: Hook, inputs: Tensor, **options: Any) -> Tensor:
        frame = self._frames[layer]
        shape, dtype = tuple(inputs.shape), keras.backend.standardize_dtype(inputs.dtype)
        is_masked = options.get("mask") is not None and keras_internals.takes_mask(layer.layer)
        if is_masked or shape[2:] != frame or dtype != layer.compute_dtype:
            return call(inputs, **options)
        frames = ops.reshape(inputs, (-1, *frame))
        results = keras_internals.call_directly(layer.layer, frames, options.get("training"))
        return ops.reshape(results, (*ops.shape(inputs)[:2], *ops.shape(results)[1:]))


class _Inner(keras.Model):
    """Calls a layer on one frame, as `TimeDistributed` does."""

    def __init__(self, layer: keras.Layer) -> None:
        super().__init__(name="frame", autocast=False)
        self.layer, self.built = layer, True

    def call(self, frames: Tensor, training: bool | None = None) -> Tensor:
        return keras_internals.call_directly(self.layer, frames, training)
