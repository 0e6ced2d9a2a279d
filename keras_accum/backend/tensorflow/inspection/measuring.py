"""Measures the moments of a model's normalisation layers over a data set, one batch at a time."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_accum._support import keras_internals
from keras_accum._support.graphs import reach
from keras_accum.backend.tensorflow.runtime import batching, collectives, distribute, feeding
from keras_accum.backend.tensorflow.runtime.capture import capture
from keras_accum.models import model_state
from keras_accum.models.feeding import ENDLESS, NO_ROWS, NO_STATISTICS, with_progress
from keras_accum.statistics import moments, norm_layers
from keras_accum.statistics.norm_layers import LayerCall, batch_norms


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
    dataset, length = _batches(model, data, batch_size, steps)
    with distribute.scope(model.distribute_strategy), contextlib.ExitStack() as stack:
        rounds = _rounds(model, _first(dataset))
        if len(rounds) > 1 and isinstance(data, Iterator):
            # A generator runs once. Later rounds read it from disk, so memory stays constant.
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            dataset = dataset.cache(os.path.join(folder, "batches"))
        dataset = model.distribute_strategy.experimental_distribute_dataset(dataset)
        for group in rounds:
            use(group, _stream(model, group, with_progress(dataset, length, verbose)))


def _batches(model: keras.Model, data: Any, batch_size: int | None, steps: int | None) -> Any:
    try:
        dataset, length = feeding.as_dataset(model, data, batch_size)
    except (IndexError, StopIteration) as error:  # Keras looks at the first batches.
        raise ValueError(NO_ROWS) from error
    if steps is not None:
        return dataset.take(steps), min(steps, length or steps)
    is_endless = isinstance(data, keras.utils.PyDataset) and length is None
    if is_endless or dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError(ENDLESS)
    return dataset, length


def _first(dataset: tf.data.Dataset) -> Any:
    for batch in dataset:
        return batch
    raise ValueError(NO_ROWS)


def _observe(model: keras.Model, data: Any, watch: Callable[..., Any]) -> list[LayerCall]:
    """Calls the model within `model_state.observing`, and returns its BatchNormalization calls."""
    x, _, _ = keras.utils.unpack_x_y_sample_weight(feeding.without_optionals(data))
    with model_state.observing(model, watch), capture(batch_norms(model), precise=True) as calls:
        keras_internals.call_model(model, x, training=False)
    return calls


def _rounds(model: keras.Model, batch: Any) -> list[list[keras.Layer]]:
    """Returns the layers that each pass over the data fits. A layer follows those that feed it."""
    x, _, _ = keras.utils.unpack_x_y_sample_weight(feeding.without_optionals(batch))
    model_state.build_quietly(model, batching.slice_rows(x, 0, 1))
    levels: dict[keras.Layer, int] = {}
    outputs: dict[Any, int] = {}  # The level of the layer behind each graph operation.
    norms: dict[keras.Layer, None] = {}

    def watch(layer: keras.Layer, original: Callable[..., Any], inputs: Any) -> Any:
        result = tf.identity(original(inputs))
        if tf.executing_eagerly():  # No graph shows what feeds what.
            levels.setdefault(layer, len(levels))
        else:
            level = 1 + max((outputs.get(op, -1) for op in _ancestors(inputs)), default=-1)
            outputs[result.op] = levels[layer] = max(level, levels.get(layer, 0))
        return result

    def look(batch: Any) -> None:
        def on_replica() -> None:
            norms.update(dict.fromkeys(call.layer for call in _observe(model, batch, watch)))

        distribute.each(on_replica)

    if model.run_eagerly:
        look(batch)
    else:
        tf.function(look, autograph=False).get_concrete_function(batch)
    rounds = [[k for k in levels if levels[k] == level] for level in sorted(set(levels.values()))]
    if not rounds and not norms:
        raise ValueError(NO_STATISTICS)
    return [*rounds, list(norms)] if norms else rounds


def _ancestors(tensor: Any) -> set[Any]:
    return reach([tf.convert_to_tensor(tensor).op], lambda op: (t.op for t in op.inputs))


def _stream(
    model: keras.Model, layers: Sequence[keras.Layer], batches: Iterator[Any]
) -> list[np.ndarray]:
    """Returns each layer's moments over the data. A shared layer pools all of its calls."""

    def on_replica(batch: Any) -> list[tf.Tensor]:
        calls = []

        def watch(layer: keras.Layer, original: Callable[..., Any], inputs: Any) -> Any:
            calls.append(
                LayerCall(layer, moments.of(inputs, keras_internals.normalized_axes(layer)))
            )
            return original(inputs)

        batch_norm_calls = _observe(model, batch, watch)
        parts = [[c.moments for c in calls + batch_norm_calls if c.layer is k] for k in layers]
        return [moments.pool(collectives.gather(tf.stack(part))) for part in parts]

    def add(batch: Any, pooled: list[tf.Tensor]) -> list[tf.Tensor]:
        parts = distribute.local(distribute.each(on_replica, batch))[0]
        return [moments.merge(*pair) for pair in zip(pooled, parts, strict=True)]

    if not model.run_eagerly:
        add = tf.function(add, reduce_retracing=True, autograph=False)
    pooled = [
        tf.zeros((3, int(np.prod(norm_layers.statistics(k)[0].shape))), "float64") for k in layers
    ]
    for batch in batches:
        pooled = add(batch, pooled)
    return [part.numpy() for part in pooled]
