"""Every private name of Keras and TensorFlow that the library needs, and hooks on objects.

`tests/test_internals.py` holds each to its contract.
"""

from keras_accum._internals.hooks import *  # noqa: F403
from keras_accum._internals.of_keras import *  # noqa: F403
from keras_accum._internals.of_tensorflow import *  # noqa: F403
