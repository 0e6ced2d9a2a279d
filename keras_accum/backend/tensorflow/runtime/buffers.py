"""Variables that hold a sum of gradients. They may be large, so nothing here copies one."""

import tensorflow as tf

from keras_accum.backend.tensorflow.runtime import tf_internals


def add(variable: tf.Variable, value: tf.Tensor, rows: tf.Tensor | None = None) -> None:
    """Adds in place, to these `rows` if they are given."""
    if rows is None:
        tf.raw_ops.AssignAddVariableOp(resource=variable.handle, value=value)
    else:
        tf.raw_ops.ResourceScatterAdd(resource=variable.handle, indices=rows, updates=value)


def read(variable: tf.Variable, may_be_scattered: bool) -> tf.Tensor:
    if may_be_scattered and not tf_internals.in_xla():  # From then on, each read would copy it.
        tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def clear(variable: tf.Variable, rows: tf.Tensor | None = None) -> None:
    """Sets it to zero, or only the `rows` that were added to."""
    zero = tf.zeros((), variable.dtype)
    if rows is None:
        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.fill(variable.shape, zero))
    else:
        tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=rows, updates=zero)
