"""Tells when a step has run out of memory, and whether it may then run again."""

import re

import tensorflow as tf

from keras_accum._support import memory
from keras_accum.backend.tensorflow.runtime import distribute

# On a GPU, running out of memory also comes as other errors, with words like these.
_NO_MEMORY = re.compile(
    "no algorithm worked|dst tensor is not initialized|autotun|out of memory|alloc_failed"
    "|failed to allocate|resource_exhausted|failed to call dornn|with scratch allocator",
    re.IGNORECASE,
)
_VAGUE = (tf.errors.UnknownError, tf.errors.InternalError, tf.errors.NotFoundError)


def is_out_of_memory(error: tf.errors.OpError) -> bool:
    # TensorFlow puts the stack of the op in front of the cause.
    cause = "\n".join(line for line in error.message.splitlines() if not line.startswith("  File"))
    is_vague = isinstance(error, _VAGUE) and bool(_NO_MEMORY.search(cause))
    return is_vague or isinstance(error, tf.errors.ResourceExhaustedError)


def free_memory(strategy: distribute.Strategy) -> int | None:
    """Returns the bytes that one replica has left. TensorFlow does not tell that of a GPU."""
    if tf.config.list_logical_devices("GPU"):
        return None
    with distribute.scope(strategy):
        return memory.free_on_host() // len(distribute.devices())


class Retry:
    """Knows whether a run that has failed can be made again, because no update has begun."""

    def __init__(self) -> None:
        self._is_past_loops = distribute.in_new_thread(
            lambda: tf.Variable(0, dtype="int64", trainable=False)
        )

    def begin(self) -> None:
        self._is_past_loops.assign(0)

    def after_loops(self) -> tf.Operation:
        one = tf.constant(1, "int64")
        return tf.raw_ops.AssignVariableOp(resource=self._is_past_loops.handle, value=one)

    def may_help(self, error: tf.errors.OpError) -> bool:
        return is_out_of_memory(error) and not self._is_past_loops.numpy()


def even_one_row(error: tf.errors.OpError) -> tf.errors.OpError:
    return tf.errors.ResourceExhaustedError(
        error.node_def,
        error.op,
        "Even one row does not fit in memory, and it cannot be cut further. Use smaller inputs, a "
        "smaller model or mixed precision, and see whether `keras_accum.explain` lists anything "
        f"that runs whole.\n\n{error.message}",
    )
