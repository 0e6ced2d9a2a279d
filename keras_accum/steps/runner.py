"""The functions that `fit` and `evaluate` call: from an iterator to a step on each replica."""

import itertools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_accum import _data, _distribute

Run = Callable[[Any], Any]


def on_batch(model: keras.Model, step: Run, jit_compile: bool) -> Run:
    """Runs `step` on each replica and returns logs that are the same for all."""
    strategy = model.distribute_strategy

    @tf.autograph.experimental.do_not_convert
    def run(data: Any) -> Any:
        logs = strategy.run(step, args=(_data.without_optionals(data),))
        if strategy.num_replicas_in_sync == 1:
            return logs
        with _distribute.scope(strategy):
            results = model.get_metrics_result()
            if isinstance(logs, dict) and logs.keys() == results.keys():
                return results
            return tf.nest.map_structure(_distribute.mean, logs)

    if model.run_eagerly:
        return run
    return tf.function(run, reduce_retracing=True, jit_compile=jit_compile)


def on_iterator(run: Run, steps: int, in_graph: bool) -> Run:
    """Runs up to `steps` batches and returns the last logs, or raises `StopIteration`."""

    @tf.function(reduce_retracing=True, autograph=False)
    def run_more(iterator: Any, logs: Any) -> Any:
        def body(done: tf.Tensor, logs: Any) -> Any:
            batch = iterator.get_next_as_optional()
            return tf.cond(
                batch.has_value(), lambda: (done + 1, run(batch.get_value())), lambda: (steps, logs)
            )

        _, logs = tf.while_loop(
            lambda done, _: done < steps, body, (1, logs), parallel_iterations=1
        )
        return logs

    def function(iterator: Any) -> Any:
        # The first batch runs alone, which gives the loop its logs and builds what is unbuilt.
        logs = run(next(iterator))
        if steps == 1:
            return logs
        # A distributed iterator with uneven batches cannot be read inside a graph's loop.
        if in_graph and isinstance(iterator, tf.data.Iterator):
            return run_more(iterator, logs)
        for data in itertools.islice(iterator, steps - 1):
            logs = run(data)
        return logs

    return function
