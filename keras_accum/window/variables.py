"""The kinds of variable that the window's state is made of."""

from collections.abc import Sequence

import keras

from keras_accum._support.aliases import Tensor, Variable
from keras_accum._support.dtypes import COUNT


def counter(name: str) -> keras.Variable:
    """Makes an integer that is the same on all replicas."""
    return keras.Variable(0, dtype=COUNT, trainable=False, name=name)


def per_replica(
    name: str, shape: Sequence[int], dtype: str, aggregation: str = "sum", **options: object
) -> keras.Variable:
    """Makes zeros of which each replica changes its own copy.

    Across replicas, a sum reads as the total of its copies, and is assigned in equal shares.
    """
    return keras.Variable(
        "zeros",
        shape,
        dtype,
        trainable=False,
        autocast=False,
        aggregation=aggregation,
        synchronization="on_read",
        name=name,
        **options,
    )


def as_int(count: Variable) -> int:
    """Reads a counter. Keras's own `int(variable)` fails under a strategy."""
    return int(count.numpy())


def is_overwritten(variable: Variable) -> bool:
    """Whether the variable's "gradient" is its next value, as it is for a float8 scale."""
    return getattr(variable, "overwrite_with_gradient", False)


def is_sparse(gradient: Tensor) -> bool:
    """Whether a gradient has one slice for each occurrence of an id, as TensorFlow's can."""
    return hasattr(gradient, "dense_shape")
