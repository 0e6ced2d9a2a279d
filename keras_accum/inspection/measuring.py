"""Measures the moments of a model's normalisation layers over a data set, one batch at a time."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_accum._support import batches, keras_internals
from keras_accum._support.aliases import Data, Hook, Tensor
from keras_accum._support.dtypes import wide
from keras_accum._support.iteration import reach
from keras_accum.backend import backend
from keras_accum.backend.protocol import Sketch
from keras_accum.layers import model_state
from keras_accum.plan.outline import Term
from keras_accum.statistics import moments, norm_layers


class _Observation(NamedTuple):
    """One call of a layer. Only a `Normalization` has its `outputs` noted."""

    layer: keras.Layer
    moments: Tensor
    outputs: Tensor | None = None


def may_need_several_rounds(model: keras.Model) -> bool:
    kinds = keras.layers.Normalization, keras.layers.BatchNormalization
    layers = [layer for layer in keras_internals.all_layers(model) if isinstance(layer, kinds)]
    has_fitted = any(isinstance(layer, kinds[0]) for layer in layers)
    return not model.built or (has_fitted and len(layers) > 1)


def rounds(model: keras.Model, piece: Data) -> list[list[keras.Layer]]:
    """Returns the layers that each pass over the data fits. A layer follows those that feed it."""
    x = keras.utils.unpack_x_y_sample_weight(piece)[0]
    model_state.build_quietly(model, x)
    layers: list[keras.Layer] = []

    def look(data: Data) -> list[Tensor]:
        calls = _observe(model, data)
        layers[:] = [call.layer for call in calls]
        return [t for call in calls if call.outputs is not None for t in call[1:]]

    sketch = backend.sketch(model, look, piece) if backend.can_trace else None
    if not isinstance(sketch, Sketch):
        backend.compiled(model, "predict", look, is_eager=True)(piece)
    levels = _levels(layers, sketch.outline().results if isinstance(sketch, Sketch) else ())
    if not levels:
        raise ValueError(
            "The model has no statistics to recalibrate: it calls no unfrozen BatchNormalization, "
            "and no Normalization without a fixed mean. Unfreeze the layers that you mean."
        )
    return [[k for k in levels if levels[k] == level] for level in sorted(set(levels.values()))]


def _levels(layers: Sequence[keras.Layer], results: Sequence[Term]) -> dict[keras.Layer, int]:
    """Returns a number for each layer that is higher than those of the layers that it waits for.

    If there is a trace, `results` has the moments and the outputs of each `Normalization`'s call.
    """
    fitted = [layer for layer in layers if isinstance(layer, keras.layers.Normalization)]
    levels: dict[keras.Layer, int] = {}
    for i, layer in enumerate(fitted):
        earlier = fitted[:i]  # Without a trace, any earlier call may feed this one.
        if results:
            feeding = reach([results[2 * i]], lambda term: term.inputs)
            earlier = [fitted[k] for k in range(i) if results[2 * k + 1].source in feeding]
        levels[layer] = max([levels.get(layer, 0), *(levels[other] + 1 for other in earlier)])
    return levels | {layer: len(layers) for layer in layers if layer not in levels}


def moments_over(
    model: keras.Model, layers: Sequence[keras.Layer], data: Iterable[Data]
) -> list[np.ndarray]:
    """Returns each layer's moments over the data. A shared layer pools all of its calls."""
    runtime = backend.runtime(model)

    def measure(batch: Data) -> list[Tensor]:
        calls = _observe(model, batch)
        parts = [ops.stack([c.moments for c in calls if c.layer is layer]) for layer in layers]
        return list(map(runtime.gather, parts))

    compiled, pooled = backend.compiled(model, "predict", measure), [np.zeros((3, 1))] * len(layers)
    for batch in data:
        parts = batches.map_tensors(ops.convert_to_numpy, compiled(batch))
        pooled = [functools.reduce(_merged, *pair) for pair in zip(parts, pooled, strict=True)]
    return pooled


def _observe(model: keras.Model, data: Data) -> list[_Observation]:
    """Calls the model with BatchNormalization in training mode. Nothing is assigned."""
    calls = []

    def fitted(layer: keras.Layer, original: Hook, inputs: Tensor) -> Tensor:
        measured = _moments(inputs, keras_internals.normalized_axes(layer))
        calls.append(_Observation(layer, measured, original(inputs)))
        return calls[-1].outputs

    def normalising(layer: keras.Layer, inputs: Tensor, mask: Tensor, *_: Tensor) -> None:
        calls.append(
            _Observation(layer, _moments(inputs, *norm_layers.positions(layer, inputs, mask)))
        )

    x, layers = keras.utils.unpack_x_y_sample_weight(data)[0], norm_layers.batch_norms(model)
    with model_state.observing(model, fitted), norm_layers.watching(layers, normalising):
        keras_internals.call_model(model, x, training=False)
    return calls


def _moments(inputs: Tensor, axes: Sequence[int], mask: Tensor = None) -> Tensor:
    """Returns the moments of the deviations from a rough mean, and below them that mean.

    In float32, the rounding of a large mean would pass for variance.
    """
    inputs = ops.cast(inputs, wide())
    rough = moments.of(inputs, axes, mask)[1:2]
    shape = [1 if axis in axes else length for axis, length in enumerate(inputs.shape)]
    return ops.concatenate([moments.of(inputs - ops.reshape(rough, shape), axes, mask), rough])


def _merged(total: np.ndarray, part: np.ndarray) -> np.ndarray:
    """Does what `moments.merge` does in float64, since float32 would drift over a data set."""
    count, offset, variance, rough = part.astype("float64")
    share, gap = count / np.maximum(total[0] + count, 1), rough + offset - total[1]
    spread = (1 - share) * (total[2] + share * gap**2) + share * variance
    return np.stack([total[0] + count, total[1] + share * gap, spread])
