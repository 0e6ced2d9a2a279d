"""Reads users' data as a model's `fit` would, for the tools that run outside `fit`."""

import itertools
import types
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_accum.backend.tensorflow.runtime import batching, keras_on_tf


def preprocess(model: keras.Model, data: Any) -> Any:
    """Runs the preprocessing that a keras-hub task does in `fit`, and not in its call."""
    if not hasattr(model, "preprocess_samples"):
        return data
    return model.preprocess_samples(*keras.utils.unpack_x_y_sample_weight(data))


def without_optionals(data: Any) -> Any:
    """Restores the Nones that Keras's data adapters carry through tf.data as empty Optionals."""
    return tf.nest.map_structure(
        lambda value: None if isinstance(value, tf.experimental.Optional) else value, data
    )


def batches(model: keras.Model, x: Any, y: Any, sample_weight: Any, most: int = 1) -> list[Any]:
    """Returns arrays as one batch, or up to `most` batches of a data set or a list."""
    is_stream = isinstance(x, tf.data.Dataset | keras.utils.PyDataset | Iterator)
    is_list = isinstance(x, list) and y is None and bool(x) and all(isinstance(b, tuple) for b in x)
    if (is_stream and y is not None) or (sample_weight is not None and (is_stream or is_list)):
        raise ValueError("Ready-made batches hold their own targets and weights. Pass `x` alone.")
    if isinstance(x, keras.utils.PyDataset):
        x = (x[i] for i in range(x.num_batches or most))
    found = itertools.islice(x, most) if is_stream else x if is_list else None
    if found is None:
        found = [keras.utils.pack_x_y_sample_weight(*map(_arrays, (x, y, sample_weight)))]
    tensors = (batching.as_tensors(without_optionals(batch)) for batch in found)
    result = [batching.as_tensors(preprocess(model, batch)) for batch in tensors]
    if not result or not all(map(batching.lengths, result)):
        raise ValueError(
            "The data has no rows. Pass one batch of arrays, or a data set of batches."
        )
    return result


def _arrays(value: Any) -> Any:
    """Converts lists of scalars, pandas's tables and floats as `fit` does."""
    if isinstance(value, list) and value and np.isscalar(value[0]):
        value = np.array(value)

    def one(leaf: Any) -> Any:
        leaf = leaf.to_numpy() if hasattr(leaf, "to_numpy") else leaf
        is_float = isinstance(leaf, np.ndarray) and leaf.dtype == "float64"
        return leaf.astype(keras.config.floatx()) if is_float else leaf

    return tf.nest.map_structure(one, value)


def as_dataset(model: keras.Model, data: Any, batch_size: int | None) -> tuple[Any, int | None]:
    """Returns the batches in order, and their number if it is known."""
    if isinstance(data, types.GeneratorType):
        # Raises `StopIteration` if it is empty. Keras wants tuples from it.
        items = itertools.chain([next(data)], data)
        data = (item if isinstance(item, tuple) else (item,) for item in items)
    elif isinstance(data, tuple):
        # `(x, y)`, unless the model takes just that many inputs.
        inputs = len(getattr(model, "inputs", None) or ())
        data = data if 1 < len(data) == len(tf.nest.flatten(data)) == inputs else data[0]
    dataset, batches = keras_on_tf.as_dataset(data, batch_size)
    if hasattr(model, "preprocess_samples"):
        dataset = dataset.map(lambda *batch: preprocess(model, batch))
    return dataset, batches
