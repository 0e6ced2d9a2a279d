"""The types of our own numbers.

JAX has none of 64 bits unless the user switches them on, and PyTorch has no float64 on a Mac.
"""

import keras

COUNT = "int32" if keras.backend.backend() == "jax" else "int64"


def wide() -> str:
    """Returns the type for weights of micro-batches and for moments."""
    has_float64 = keras.backend.backend() == "tensorflow" or keras.config.floatx() == "float64"
    return "float64" if has_float64 else "float32"
