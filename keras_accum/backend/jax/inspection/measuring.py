"""Measures the moments of a model's normalisation layers over a data set, one batch at a time."""

import collections
import contextlib
import functools
import itertools
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import keras
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from keras_accum._support import keras_internals
from keras_accum._support.aliases import Data, Hook, Tensor
from keras_accum.backend.jax import devices
from keras_accum.backend.jax.graph.ops import Graph, Value
from keras_accum.models import feeding, model_state
from keras_accum.statistics import moments, norm_layers


def measure_moments(
    model: keras.Model,
    data: Any,
    batch_size: int | None,
    steps: int | None,
    verbose: int,
    use: Callable[[Sequence[keras.Layer], Sequence[np.ndarray]], None],
) -> None:
    """Goes through the data once for each group of layers that can be measured together.

    After each pass it calls `use` with those layers and their moments. The next pass sees what
    that has assigned.
    """
    adapter = feeding.adapter(model, data, batch_size)
    length = min((n for n in (steps, adapter.num_batches) if n is not None), default=None)
    is_endless = hasattr(data, "cardinality") and data.cardinality() == -1
    if length is None and (is_endless or isinstance(data, keras.utils.PyDataset)):
        raise ValueError(feeding.ENDLESS)

    def read() -> Iterator[Any]:
        for batch in itertools.islice(adapter.get_numpy_iterator(), length):
            own = keras.utils.unpack_x_y_sample_weight(feeding.preprocess(model, batch))[0]
            yield devices.to_host(own)

    inputs = read()
    if (first := next(inputs, None)) is None:
        raise ValueError(feeding.NO_ROWS)
    model_state.build_quietly(model, jax.tree.map(lambda leaf: leaf[:1], first))
    rounds, inputs = _rounds(model, first), itertools.chain([first], inputs)
    with contextlib.ExitStack() as stack:
        if len(rounds) > 1 and isinstance(data, Iterator):
            # A generator runs once. The rounds read it from disk, so memory stays constant.
            file = stack.enter_context(tempfile.TemporaryFile())
            count = len([file.write(pickle.dumps(x)) for x in inputs])

            def read() -> Iterator[Any]:
                file.seek(0)
                return (pickle.load(file) for _ in range(count))

            inputs = read()
        for layers in rounds:
            use(layers, _stream(model, layers, feeding.with_progress(inputs, length, verbose)))
            inputs = read()


def _moments(inputs: Tensor, axes: Sequence[int], mask: Tensor = None) -> Tensor:
    """Returns the moments of the deviations from a rough mean, and below them that mean.

    JAX computes in float32, where the rounding of a large mean would pass for variance.
    """
    rough = moments.of(inputs, axes, mask)[1:2]
    shape = [1 if axis in axes else length for axis, length in enumerate(inputs.shape)]
    return jax.numpy.concatenate([moments.of(inputs - rough.reshape(shape), axes, mask), rough])


def _observe(model: keras.Model, values: Sequence[Tensor], x: Data) -> list[norm_layers.LayerCall]:
    """Calls the model. In the trace, the result of each fitted `Normalization` has a name."""
    calls = []

    def fitted(layer: keras.Layer, original: Hook, inputs: Tensor) -> Tensor:
        found = _moments(inputs, keras_internals.normalized_axes(layer))
        calls.append(norm_layers.LayerCall(layer, found))
        return checkpoint_name(original(inputs), "keras_accum")

    def normalising(layer: keras.Layer, inputs: Tensor, mask: Tensor, *own: Tensor) -> Any:
        found = _moments(inputs, *norm_layers.positions(layer, inputs, mask))
        calls.append(norm_layers.LayerCall(layer, found))
        return own

    with contextlib.ExitStack() as stack:
        stack.enter_context(keras.StatelessScope(list(zip(model.variables, values, strict=True))))
        stack.enter_context(model_state.observing(model, fitted))
        for layer in norm_layers.batch_norms(model):
            stack.enter_context(norm_layers.watching(layer, functools.partial(normalising, layer)))
        keras_internals.call_model(model, x, training=False)
    return calls


def _rounds(model: keras.Model, x: Data) -> list[list[keras.Layer]]:
    """Returns the layers that each pass over the data fits. A layer follows those that feed it."""
    calls: list[norm_layers.LayerCall] = []

    def look(*args: Any) -> list[Tensor]:
        calls.extend(_observe(model, *args))
        return [call.moments for call in calls]

    graph = Graph(jax.make_jaxpr(look)([variable.value for variable in model.variables], x))
    if not calls:
        raise ValueError(feeding.NO_STATISTICS)
    depths: dict[Value, int] = collections.defaultdict(int)
    for op in graph.ops:
        is_fitted = op.name == "name" and op.params["name"] == "keras_accum"
        depth = max(map(depths.__getitem__, op.ins), default=0) + is_fitted
        depths.update(dict.fromkeys(op.outs, depth))
    levels: dict[keras.Layer, int] = {}
    for call, result in zip(calls, graph.outs, strict=True):
        is_fitted = isinstance(call.layer, keras.layers.Normalization)
        levels[call.layer] = max(
            levels.get(call.layer, 0), depths[result] if is_fitted else len(calls)
        )
    return [[k for k in levels if levels[k] == level] for level in sorted(set(levels.values()))]


def _stream(
    model: keras.Model, layers: Sequence[keras.Layer], inputs: Iterator[Any]
) -> list[np.ndarray]:
    """Returns each layer's moments over the data. A shared layer pools all of its calls."""

    @jax.jit
    def measure(values: Sequence[Tensor], x: Data) -> list[list[Tensor]]:
        calls = _observe(model, values, x)
        return [[call.moments for call in calls if call.layer is layer] for layer in layers]

    pooled = [np.zeros((3, 1))] * len(layers)
    for x in inputs:
        parts = measure([variable.value for variable in model.variables], devices.to_devices(x))
        pooled = [functools.reduce(_merged, *own) for own in zip(parts, pooled, strict=True)]
    return pooled


def _merged(total: np.ndarray, part: Tensor) -> np.ndarray:
    """Does what `moments.merge` does in float64, since float32 would drift over a data set."""
    count, offset, variance, rough = np.asarray(part, "float64")
    share, gap = count / np.maximum(total[0] + count, 1), rough + offset - total[1]
    spread = (1 - share) * (total[2] + share * gap**2) + share * variance
    return np.stack([total[0] + count, total[1] + share * gap, spread])
