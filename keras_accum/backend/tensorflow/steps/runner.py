"""Runs a step as it is written, on each replica."""

import concurrent.futures
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import keras
import tensorflow as tf

from keras_accum._support.aliases import Data, Function, Logs, Run, Step
from keras_accum.backend.tensorflow.runtime import batching, collectives, distribute, tf_internals
from keras_accum.backend.tensorflow.runtime.snapshot import Snapshot
from keras_accum.backend.tensorflow.steps.shares import Reader
from keras_accum.backend.tensorflow.trace import tracing
from keras_accum.backend.tensorflow.window import write_order

T = TypeVar("T")
# A decorator that keeps AutoGraph from rewriting a function of ours within the user's own.
unconverted = tf.autograph.experimental.do_not_convert


class OnReplicas:
    """Runs a step, and returns logs that all replicas share, or their outputs joined.

    If it fails, it has changed nothing. A step that `needs_shapes` is traced for each of them.
    """

    def __init__(
        self, model: keras.Model, phase: str, step: Step, needs_shapes: bool, is_eager: bool
    ) -> None:
        self._model, self._phase, self._step = model, phase, step
        self._strategy, self._is_eager = model.distribute_strategy, is_eager or model.run_eagerly
        self._reader = Reader(self._strategy)
        options = {"reduce_retracing": not needs_shapes, "jit_compile": tracing.uses_xla(model)}
        self._traced = tf.function(unconverted(lambda data: self._run(data)), **options)

    def __call__(self, data: Data) -> Logs:
        if self._strategy.num_replicas_in_sync > 1 and not distribute.is_shared_out(data):
            pieces = self._reader.shares(data)  # `train_on_batch` does not share its batch out.
            data = self._strategy.experimental_distribute_values_from_function(
                lambda context: pieces[context.replica_id_in_sync_group % len(pieces)]
            )
        data = batching.as_tensors(data)
        if not self._is_eager:
            return self._traced(data)
        with distribute.scope(self._strategy):
            snapshot = Snapshot(self._model.non_trainable_variables, self._model)
            with snapshot.restored_on_error():
                return self._run(data)

    def _run(self, data: Data) -> Logs:
        def step(share: Data) -> Logs:
            return self._step(batching.as_tensors(share))

        is_alone = distribute.is_default(self._strategy)
        logs = step(data) if is_alone else self._strategy.run(step, args=(data,))
        if self._strategy.num_replicas_in_sync > 1:
            with distribute.scope(self._strategy):
                is_output = self._phase == "predict"
                logs = joined(distribute.local(logs)) if is_output else _shared(self._model, logs)
        if self._phase == "train":
            write_order.delay_writes(logs)
        return logs

    @functools.cached_property
    def on_more(self) -> Run:
        """Runs up to so many batches from an iterator in one graph, and returns the last logs."""

        @tf.function(reduce_retracing=True, autograph=False)
        def run(iterator: tf.data.Iterator, count: int, logs: Logs) -> Logs:
            def body(done: tf.Tensor, logs: Logs) -> tuple[tf.Tensor, Logs]:
                batch = iterator.get_next_as_optional()
                return tf.cond(
                    batch.has_value(),
                    lambda: (done + 1, self(batch.get_value())),
                    lambda: (count, logs),
                )

            return tf.while_loop(lambda i, _: i < count, body, (0, logs), parallel_iterations=1)[1]

        return run


def in_one_call(
    step: OnReplicas, iterator: Iterator[Data], count: int, logs: Logs, any_shapes: bool
) -> Logs | None:
    # A distributed iterator with uneven batches cannot be read inside a graph's loop.
    if not isinstance(iterator, tf.data.Iterator):
        return None
    shapes = [
        spec.shape for spec in tf.nest.flatten(iterator.element_spec) if hasattr(spec, "shape")
    ]
    are_alike = all(shape.rank == 0 or shape[1:].is_fully_defined() for shape in shapes)
    return step.on_more(iterator, count, logs) if any_shapes or are_alike else None


def _shared(model: keras.Model, logs: Logs) -> Logs:
    results = model.get_metrics_result()
    if isinstance(logs, dict) and logs.keys() == results.keys():
        return results
    return tf.nest.map_structure(collectives.mean, logs)


def joined(outputs: Sequence[Data]) -> Data:
    """Joins several batches' outputs as if they were those of one."""
    if len(outputs) == 1:
        return outputs[0]
    return tf.nest.map_structure(lambda *parts: batching.concatenate(parts), *outputs)


def while_reading(model: keras.Model, run: Callable[[], T], read: Callable[[], None]) -> T:
    """Calls `run`, and `read` in another thread, since a graph's run lets go of Python's lock."""
    # Workers agree on each batch by an exchange, which must not pass those of the step.
    if distribute.has_workers(model.distribute_strategy):
        return run()
    with concurrent.futures.ThreadPoolExecutor(1) as reader:
        reader.submit(read)
        return run()


def function_for_replicas(model: keras.Model, phase: str) -> Run | None:
    """Returns a function to replace Keras's own, which fails on several workers, or else None."""
    if model.distribute_strategy.num_replicas_in_sync == 1 or phase == "predict":
        return None
    step = OnReplicas(model, phase, getattr(model, f"{phase}_step"), False, False)

    def function(iterator: Iterator[Data]) -> Logs:
        logs = step(next(iterator))
        for data in itertools.islice(iterator, model.steps_per_execution - 1):
            logs = step(data)
        return logs

    return function


def python_function(method: Function) -> Function | None:
    """Returns the Python code that a `tf.function` would trace, or None for any other method."""
    python = getattr(method, "python_function", None)
    return python and tf_internals.with_autograph(python)
