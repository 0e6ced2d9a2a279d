"""`micro_batch_size="auto"`: halves the micro-batch until it fits."""

import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_accum.backend.tensorflow.runtime import distribute
from keras_accum.backend.tensorflow.runtime.snapshot import Snapshot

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


class AutoSize:
    """Finds a size of micro-batch that fits, by trying.

    Attributes:
        limit: The most rows that are known to be worth a try.
        chosen: The most rows that a micro-batch has had.
    """

    def __init__(self) -> None:
        self.limit: int | None = None
        self.chosen: int | None = None
        self._is_past_loops = distribute.afresh(
            lambda: tf.Variable(0, dtype="int64", trainable=False)
        )

    def after_loops(self) -> Any:
        """Marks the try as one that cannot be run again, because its update may have begun."""
        one = tf.constant(1, "int64")
        return tf.raw_ops.AssignVariableOp(resource=self._is_past_loops.handle, value=one)

    def run(
        self, attempt: Callable[[], Any], take_snapshot: Callable[[], Snapshot], rows: int
    ) -> Any:
        """Calls `attempt`, and anew at half the size for as long as memory runs out."""
        while True:
            snapshot = take_snapshot()
            self._is_past_loops.assign(0)
            try:
                result = attempt()
            except tf.errors.OpError as error:
                if self._is_past_loops.numpy() or not is_out_of_memory(error):
                    raise
                snapshot.restore()
                self._halve(rows, error)
            else:
                self._report(rows)
                return result

    def _halve(self, rows: int, error: tf.errors.OpError) -> None:
        failed = min(self.limit or rows, rows)
        if failed <= 1:
            raise tf.errors.ResourceExhaustedError(
                error.node_def,
                error.op,
                'Even one row does not fit in memory, so `micro_batch_size="auto"` cannot go '
                "lower. Use smaller inputs, a smaller model or mixed precision, and see whether "
                f"`keras_accum.explain` lists anything that runs whole.\n\n{error.message}",
            ) from error
        self.limit = (failed + 1) // 2

    def _report(self, rows: int) -> None:
        chosen = self.limit or max(rows, self.chosen or 0)
        if chosen != self.chosen:
            self.chosen = chosen
            print(f"keras_accum: using micro_batch_size={chosen}", flush=True)
