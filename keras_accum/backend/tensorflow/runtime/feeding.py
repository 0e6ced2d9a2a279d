"""Makes TensorFlow's tensors and data sets of users' data."""

from typing import Any

import keras
import tensorflow as tf

from keras_accum.backend.tensorflow.runtime import batching
from keras_accum.models import feeding


def without_optionals(data: Any) -> Any:
    """Restores the Nones that Keras's data adapters carry through tf.data as empty Optionals."""
    return tf.nest.map_structure(
        lambda value: None if isinstance(value, tf.experimental.Optional) else value, data
    )


def batches(model: keras.Model, x: Any, y: Any, sample_weight: Any, most: int = 1) -> list[Any]:
    """Returns arrays as one batch, or up to `most` batches of a data set or a list."""
    return feeding.batches(
        model, (x, y, sample_weight), most, lambda own: batching.as_tensors(without_optionals(own))
    )


def as_dataset(model: keras.Model, data: Any, batch_size: int | None) -> tuple[Any, int | None]:
    """Returns the batches in order, and their number if it is known."""
    adapter = feeding.adapter(model, data, batch_size)
    dataset = adapter.get_tf_dataset()
    if hasattr(model, "preprocess_samples"):
        dataset = dataset.map(lambda *batch: feeding.preprocess(model, batch))
    return dataset, adapter.num_batches
