"""The conditions under which a step on a whole batch can be compared with one on its parts."""

import contextlib
import warnings
from collections.abc import Iterator

import keras
import tensorflow as tf

from keras_accum.backend.tensorflow.runtime import distribute
from keras_accum.models import comparing


@contextlib.contextmanager
def for_comparing(model: keras.Model) -> Iterator[None]:
    """Runs the model on one device, at full precision, without Keras's noise and its warnings."""
    # With TensorFloat-32, two right results differ by about 1e-3 on a recent GPU.
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        with warnings.catch_warnings(), comparing.noise_off(model):
            warnings.simplefilter("ignore")
            with distribute.as_one_device(model.distribute_strategy):
                yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)
