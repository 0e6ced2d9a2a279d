"""Takes batches from an iterator, and runs a step on each replica."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_accum._support.aliases import Run
from keras_accum.backend.tensorflow.runtime import collectives, distribute, feeding, tf_internals

# A decorator that keeps AutoGraph from rewriting a function of ours within the user's own.
unconverted = tf.autograph.experimental.do_not_convert


def on_batch(
    model: keras.Model,
    step: Run,
    *,
    is_eager: bool,
    jit_compile: bool = False,
    joins: bool = False,
    needs_shapes: bool = False,
    then: Callable[[Any], None] = lambda _: None,
) -> Run:
    """Runs `step` on each replica. Returns logs that are the same for all, or `joins` outputs.

    A step that `needs_shapes` is traced for each of them.
    """
    strategy = model.distribute_strategy

    @unconverted
    def run(data: Any) -> Any:
        logs = strategy.run(step, args=(feeding.without_optionals(data),))
        if strategy.num_replicas_in_sync > 1:
            with distribute.scope(strategy):
                logs = joined(distribute.local(logs)) if joins else _shared(model, logs)
        then(logs)
        return logs

    return (
        run
        if is_eager
        else tf.function(run, reduce_retracing=not needs_shapes, jit_compile=jit_compile)
    )


def _shared(model: keras.Model, logs: Any) -> Any:
    results = model.get_metrics_result()
    if isinstance(logs, dict) and logs.keys() == results.keys():
        return results
    return tf.nest.map_structure(collectives.mean, logs)


def joined(outputs: Sequence[Any]) -> Any:
    """Joins several batches' outputs as if they were those of one."""

    def concat(*parts: Any) -> Any:
        is_sparse = isinstance(parts[0], tf.SparseTensor)
        return tf.sparse.concat(0, parts) if is_sparse else tf.concat(parts, 0)

    return outputs[0] if len(outputs) == 1 else tf.nest.map_structure(concat, *outputs)


def on_iterator(
    run: Run,
    steps: int,
    in_graph: Callable[[], bool] = lambda: False,
    at_start: Callable[[Any, Any], None] = lambda *_: None,
) -> Run:
    """Runs up to `steps` batches and returns the last logs, or raises `StopIteration`.

    `at_start` is shown each new iterator with its first batch.
    """
    started: weakref.WeakSet[Any] = weakref.WeakSet()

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
        data = next(iterator)
        if iterator not in started:
            at_start(iterator, data)
            started.add(iterator)
        logs = run(data)
        if steps == 1:
            return logs
        # A distributed iterator with uneven batches cannot be read inside a graph's loop.
        if in_graph() and isinstance(iterator, tf.data.Iterator):
            return run_more(iterator, logs)
        for data in itertools.islice(iterator, steps - 1):
            logs = run(data)
        return logs

    return function


def function_for_replicas(model: keras.Model, phase: str) -> Run | None:
    """Returns a function to replace Keras's own, which fails on several workers, or else None."""
    if model.distribute_strategy.num_replicas_in_sync == 1 or phase == "predict":
        return None
    run = on_batch(model, getattr(model, f"{phase}_step"), is_eager=model.run_eagerly)
    return on_iterator(run, model.steps_per_execution)


def python_function(method: Any) -> Callable[..., Any] | None:
    """Returns the Python code that a `tf.function` would trace, or None for any other method."""
    python = getattr(method, "python_function", None)
    return python and tf_internals.with_autograph(python)
