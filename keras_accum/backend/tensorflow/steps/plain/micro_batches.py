"""Cuts a batch up and runs a function on each part, in a loop that is traced once."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_accum.backend.tensorflow.runtime import batching, collectives, distribute
from keras_accum.backend.tensorflow.trace.signature import Signature, tensors_of
from keras_accum.plan.errors import Refused

_HOST = "/device:CPU:0"


class Pieces:
    """One tensor for each micro-batch, kept in host memory."""

    def __init__(self, array: tf.TensorArray, like: Any) -> None:
        self._array, self.dtype, self._shape = array, like.dtype, like.shape

    def read(self, index: Any) -> tf.Tensor:
        with tf.device(_HOST):
            return self._array.read(index)

    def stack(self) -> tf.Tensor:
        with tf.device(_HOST):
            return self._array.stack()

    def concat(self, count: Any = None) -> tf.Tensor:
        """Joins the pieces. If their `count` is a Python number, the rows may be one too."""
        if self._shape.rank == 0:
            raise ValueError(
                "An output of the model is a scalar, so its micro-batches cannot be joined. "
                "Return one value for each row."
            )
        is_known = isinstance(count, int) and self._shape[0] is not None
        rows = count * self._shape[0] if is_known and not tf.executing_eagerly() else None
        with tf.device(_HOST):
            return tf.ensure_shape(self._array.concat(), [rows, *self._shape[1:]])


class Slices:
    """A tensor that is read like `Pieces`, `lengths[i]` rows at a time."""

    def __init__(self, whole: tf.Tensor, lengths: tf.Tensor) -> None:
        self._whole, self._lengths, self._stops = whole, lengths, tf.cumsum(lengths)

    def read(self, index: Any) -> tf.Tensor:
        return self._whole[self._stops[index] - self._lengths[index] : self._stops[index]]


def map_pieces(function: Callable[[Any], Any], structure: Any) -> Any:
    return tf.nest.map_structure(
        lambda leaf: function(leaf) if isinstance(leaf, Pieces | Slices) else leaf, structure
    )


class MicroBatches:
    """One replica's batch, in parts of at most `size` rows.

    All replicas run as many parts as the fullest one, so that they can meet inside the loop.
    """

    def __init__(self, data: Any, size: int | None, jit_compile: bool) -> None:
        self.data = batching.as_tensors(data)
        if size is not None:
            signature = Signature.of([self.data])
            if len(counts := signature.checked_counts(tensors_of(self.data))) > 1:
                raise Refused(
                    "A step without a plan needs the same number of rows in all its inputs, "
                    f"targets and weights. Received: {counts[-1]} rows and {counts[0]} rows. Make "
                    "the step traceable, or compile with `accumulation_steps`."
                )
        self._jit_compile = jit_compile
        # Ready when the latest loop has run to its end.
        self.last_loop: list[tf.Tensor] = []
        self.rows = self.total_rows = most = batching.count_rows(self.data)
        if distribute.replicas() > 1:
            by_replica = collectives.gather(tf.reshape(self.rows, [1]))
            self.total_rows, most = tf.reduce_sum(by_replica), tf.reduce_max(by_replica)
        self._size = most if size is None else size
        if isinstance(most, int):
            self._size = max(min(self._size, most), 1)
            self.count = max(-(-most // self._size), 1)
        else:
            self.count = tf.maximum(-(-most // tf.maximum(self._size, 1)), 1)
        is_even = isinstance(most, int) and most == self.count * self._size
        self._static_size = self._size if is_even else None

    def take(self, index: Any) -> Any:
        start = index * self._size
        stop = start + self._size
        if self._static_size is None:
            start, stop = tf.minimum(start, self.rows), tf.minimum(stop, self.rows)
        return batching.slice_rows(self.data, start, stop, self._static_size)

    def map(self, body: Callable[..., Any], *extras: Any) -> Any:
        """Calls `body(data, once, *extras)` on each part, and returns its results as `Pieces`.

        `Pieces` among the extras arrive as the part's own tensor. `once` sums to 1 over all parts
        and replicas.
        """

        def call(data: Any, once: tf.Tensor, *extras: Any) -> Any:
            # A tape can only watch tensors of its own graph.
            return body(data, once, *batching.map_tensors(tf.identity, extras))

        def run(index: Any) -> Any:
            once = tf.cast(tf.equal(index, 0), "float64") / distribute.replicas()
            args = (self.take(index), once, *map_pieces(lambda p: p.read(index), extras))
            return _compiled(lambda: call(*args)) if self._jit_compile else call(*args)

        job = _Job(run)
        # Loops that ran side by side would hold all their tensors at once.
        with tf.control_dependencies(self.last_loop):
            count = tf.identity(self.count)
        self.last_loop = [distribute.once(_loop, job, count)]
        return job.result

    def last(self, results: Any) -> Any:
        """Returns those of `map`'s results that belong to the last part."""
        return map_pieces(lambda pieces: pieces.read(self.count - 1), results)

    def dry_run(self, body: Callable[[Any], None]) -> None:
        """Shows `body` the first part. In a graph it is traced and never runs."""

        def across_replicas(jobs: Any) -> None:
            def iteration() -> None:
                distribute.each(lambda job: job.run(0), jobs)

            if tf.executing_eagerly():
                iteration()
            else:
                tf.function(iteration, autograph=False).get_concrete_function()

        distribute.once(across_replicas, _Job(lambda index: body(self.take(index))))


def _compiled(function: Callable[[], Any]) -> Any:
    """Runs a loop's body with XLA. The loop stays outside, as its last part may be shorter."""
    job = _Job(lambda _: function())
    return job.fill(tf.function(lambda: job.run(None), jit_compile=True, autograph=False)() or [])


class _Job:
    """One replica's side of a loop. Only tensors cross a trace; other leaves are kept here."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self.result: Any = None

    def run(self, index: Any) -> list[tf.Tensor]:
        self._returned = self._function(index)
        self.outputs = [v for v in tf.nest.flatten(self._returned) if isinstance(v, tf.Tensor)]
        return self.outputs

    def fill(self, values: list[Any]) -> Any:
        remaining = iter(values)
        return batching.map_tensors(lambda _: next(remaining), self._returned)


def _loop(jobs: Any, counts: Any) -> tf.Tensor:
    """Runs the jobs across replicas, and returns a tensor that is ready when they are done."""
    count = done = distribute.local(counts)[0]
    local_jobs = distribute.local(jobs)

    def iteration(index: Any) -> list[tf.Tensor]:
        distribute.each(lambda job: job.run(index), jobs)
        return [output for job in local_jobs for output in job.outputs]

    def new_arrays(outputs: list[tf.Tensor], known_shapes: bool) -> list[tf.TensorArray]:
        with tf.device(_HOST):
            return [
                tf.TensorArray(
                    output.dtype,
                    count,
                    clear_after_read=False,
                    infer_shape=False,
                    element_shape=output.shape if known_shapes else None,
                )
                for output in outputs
            ]

    def write(arrays: list[Any], index: Any, outputs: list[tf.Tensor]) -> list[tf.TensorArray]:
        with tf.device(_HOST):
            return [a.write(index, output) for a, output in zip(arrays, outputs, strict=True)]

    if tf.executing_eagerly():
        outputs = iteration(0)
        arrays = write(new_arrays(outputs, False), 0, outputs)
        for index in range(1, int(count)):
            arrays = write(arrays, index, iteration(index))
    else:
        # Traced ahead of the loop, to learn the results' types and to let variables be made.
        function = tf.function(iteration, autograph=False)
        traced = function.get_concrete_function(tf.TensorSpec((), "int32"))
        outputs = traced.structured_outputs
        with distribute.leaving_lists():
            done, arrays = tf.while_loop(
                lambda index, _: index < count,
                lambda index, arrays: (index + 1, write(arrays, index, traced(index) or [])),
                (0, new_arrays(outputs, True)),
                parallel_iterations=1,
            )
    pieces = (Pieces(array, output) for array, output in zip(arrays, outputs, strict=True))
    for job in local_jobs:
        job.result = job.fill([next(pieces) for _ in job.outputs])
    return done
