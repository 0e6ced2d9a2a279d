"""Users' data, as a model's `fit` would pass it on."""

import itertools
import types
from typing import Any

import keras
import tensorflow as tf

from keras_accum import _internals


def preprocess(model: keras.Model, data: Any) -> Any:
    """A keras-hub task preprocesses in `fit`, and not in its call."""
    if not hasattr(model, "preprocess_samples"):
        return data
    return model.preprocess_samples(*keras.utils.unpack_x_y_sample_weight(data))


def without_optionals(data: Any) -> Any:
    """Keras's data adapters carry None through tf.data as an empty Optional."""
    return tf.nest.map_structure(
        lambda value: None if isinstance(value, tf.experimental.Optional) else value, data
    )


def as_dataset(model: keras.Model, data: Any, batch_size: int | None) -> tuple[Any, int | None]:
    """The batches in order, and their number if it is known."""
    if isinstance(data, types.GeneratorType):
        # Raises `StopIteration` if it is empty. Keras wants tuples from it.
        items = itertools.chain([next(data)], data)
        data = (item if isinstance(item, tuple) else (item,) for item in items)
    elif isinstance(data, tuple):
        # `(x, y)`, unless the model takes just that many inputs.
        inputs = len(getattr(model, "inputs", None) or ())
        data = data if 1 < len(data) == len(tf.nest.flatten(data)) == inputs else data[0]
    dataset, batches = _internals.as_dataset(data, batch_size)
    if hasattr(model, "preprocess_samples"):
        dataset = dataset.map(lambda *batch: preprocess(model, batch))
    return dataset, batches
