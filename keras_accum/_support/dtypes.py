"""The types of our own numbers. JAX has none of 64 bits, unless the user switches them on."""

import keras

_IS_JAX = keras.backend.backend() == "jax"
COUNT = "int32" if _IS_JAX else "int64"


def wide() -> str:
    """Returns the type for weights of micro-batches and for moments."""
    return "float32" if _IS_JAX and keras.config.floatx() != "float64" else "float64"
