"""The window's owner on TensorFlow. As a `tf.Module` it is part of the optimizer's checkpoints."""

from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf

from keras_accum._support.aliases import Context, Function
from keras_accum.backend.tensorflow.runtime import distribute, tf_internals
from keras_accum.backend.tensorflow.runtime.batching import Gradient
from keras_accum.backend.tensorflow.window import write_order
from keras_accum.backend.tensorflow.window.loss_scale import LossScale
from keras_accum.backend.tensorflow.window.sums import Window
from keras_accum.window import accumulator


class Accumulator(accumulator.Accumulator, tf.Module):
    """Adds what only TensorFlow needs: an order of writes, and warnings from within a graph."""

    window_type, loss_scale_type = Window, LossScale

    def __init__(self, *arguments: Any) -> None:
        tf.Module.__init__(self, name="accumulator")
        super().__init__(*arguments)
        self._traced_close: Function | None = None
        self._was_traced = False

    def when_ready(self, gradients: Sequence[Gradient]) -> Context:
        return write_order.after_gradients(gradients)

    def close(self, certain: Collection[int]) -> None:
        self._was_traced |= not tf.executing_eagerly()
        super().close(certain)

    def _close_now(self, certain: tuple[int, ...]) -> None:
        if not (self._was_traced or distribute.active()):
            self.close(certain)
            return
        # The key holds all that a trace cannot follow, so a change in it makes a new trace.
        if self._traced_close is None:
            self._traced_close = tf.function(lambda key: self.close(key[0]), autograph=False)
        moments = self.window.moments
        self._traced_close((certain, len(moments.rows), id(moments.layers), self.guarded()))

    def _watch_streak(self, streak: tf.Tensor) -> None:
        def warn() -> None:
            tf.numpy_function(self.warn_if_stuck, [streak], [])

        def look() -> tf.Tensor:
            self.poll_skipped_updates()
            return nothing

        if tf.executing_eagerly():
            self.warn_if_stuck()
        elif tf_internals.in_xla():
            # XLA cannot call Python, but Python is asked for this input before each call.
            with tf.init_scope():
                nothing = tf.constant(0.0)
            tf_internals.before_each_call(look, nothing)
        else:
            tf.cond(streak >= accumulator.MANY_SKIPS, warn, lambda: None)
