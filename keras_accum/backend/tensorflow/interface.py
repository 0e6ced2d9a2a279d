"""The backend for TensorFlow. `protocol.Backend` says what each of its members does."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from keras_accum._support import batches
from keras_accum._support.aliases import Data, DataAdapter, Run, Step, Tensor
from keras_accum.backend.protocol import Backend
from keras_accum.backend.tensorflow.runtime import batching, distribute, keras_on_tf, strategies
from keras_accum.backend.tensorflow.runtime.snapshot import Snapshot
from keras_accum.backend.tensorflow.steps import runner, sketches
from keras_accum.backend.tensorflow.steps.planner import PlannedStep, Planner
from keras_accum.backend.tensorflow.steps.proof import RowWiseProof
from keras_accum.backend.tensorflow.steps.shares import Reader
from keras_accum.backend.tensorflow.trace.signature import plain_tensors
from keras_accum.backend.tensorflow.window.accumulator import Accumulator
from keras_accum.backend.tensorflow.window.runtime import Runtime

_reader = functools.cache(Reader)


class TensorFlowBackend(Backend):
    model_base, snapshot, variable_type = keras_on_tf.ModelBase, Snapshot, tf.Variable
    accumulator_type = Accumulator
    can_trace = plans_any_lengths = True
    python_callback = "`tf.numpy_function`"

    scope = staticmethod(strategies.scope)
    check_model = staticmethod(strategies.check_model)
    check_optimizer = staticmethod(strategies.check_optimizer)
    check_in_replica = staticmethod(strategies.check_in_replica)
    as_one_replica = staticmethod(distribute.as_one_replica)

    known_value = staticmethod(batching.known_value)
    may_have_shape = staticmethod(batching.may_have_shape)
    as_tensors = staticmethod(batching.as_tensors)
    count_rows = staticmethod(batching.count_rows)
    slice_rows = staticmethod(batching.slice_rows)
    concatenate = staticmethod(batching.concatenate)

    unconverted = staticmethod(runner.unconverted)
    python_function = staticmethod(runner.python_function)
    in_one_call = staticmethod(runner.in_one_call)
    while_reading = staticmethod(runner.while_reading)
    function_for_replicas = staticmethod(runner.function_for_replicas)

    sketch = staticmethod(sketches.sketch)
    has_sparse_gradient = staticmethod(sketches.has_sparse_gradient)
    row_wise_proof = staticmethod(RowWiseProof)
    planner, planned_step = staticmethod(Planner), PlannedStep

    def runtime(self, owner: keras.Model | keras.Optimizer) -> Runtime:
        return Runtime(strategies.of(owner))

    def add_to_message(self, error: BaseException, text: str) -> None:
        if isinstance(error, tf.errors.OpError):
            type(error).__init__(error, error.node_def, error.op, f"{error.message}\n{text}")
        else:
            super().add_to_message(error, text)

    def bytes_of(self, tensor: Tensor) -> int:
        return sum(
            int(tf.reduce_sum(tf.strings.length(t))) if t.dtype == tf.string else t.numpy().nbytes
            for t in plain_tensors([tensor])
        )

    def pieces(self, model: keras.Model, data: Data) -> Sequence[Data]:
        return (
            [data]
            if distribute.is_on_replica()
            else _reader(model.distribute_strategy).shares(data)
        )

    def to_host(self, model: keras.Model, data: Data) -> Sequence[Data]:
        def copy(tensor: Tensor) -> Tensor:
            return tf.raw_ops.DeepCopy(x=tensor) if isinstance(tensor, tf.Tensor) else tensor

        with distribute.scope(model.distribute_strategy):
            hosts, copies = list(map(distribute.host_of, distribute.devices())), []
        for piece, host in zip(self.pieces(model, data), hosts, strict=True):
            with tf.device(host):
                copies.append(tf.nest.map_structure(copy, piece, expand_composites=True))
        return copies

    def sum_over_workers(self, model: keras.Model, numbers: Sequence[int]) -> int:
        if not distribute.has_workers(strategy := model.distribute_strategy):
            return sum(numbers)
        return int(np.sum(_reader(strategy).gather(tf.constant(numbers, "int64")[:, None])))

    def exporter(self) -> Callable[[Tensor], Tensor | None]:
        graph = tf.compat.v1.get_default_graph()
        return lambda t: tf.stop_gradient(t) if tf.compat.v1.get_default_graph() is graph else None

    def is_in_users_function(self) -> bool:
        return not tf.executing_eagerly() or distribute.is_on_replica()

    def compiled(
        self,
        model: keras.Model,
        phase: str,
        step: Step,
        more_state: Callable[[], Sequence[keras.Variable]] = list,
        needs_shapes: bool = False,
        is_eager: bool = False,
    ) -> Step:
        if self.is_in_users_function():
            return step
        return runner.OnReplicas(model, phase, step, needs_shapes, is_eager)

    def for_keras(self, model: keras.Model, phase: str, function: Run) -> Run:
        if phase != "predict":
            return function
        return lambda several: runner.joined(list(map(function, several)))

    @contextlib.contextmanager
    def for_comparing(self, copy: keras.Model) -> Iterator[None]:
        strategy, copy.jit_compile = copy.distribute_strategy, False
        keras_on_tf.leave_strategy(copy)
        # With TensorFloat-32, two right results differ by about 1e-3 on a recent GPU.
        was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            with distribute.as_one_device(strategy):
                yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(was_enabled)

    def running_total(self, shape: Sequence[int]) -> "_RunningTotal":
        return _RunningTotal(shape)

    def data_set(
        self, model: keras.Model, adapter: DataAdapter, steps: int | None
    ) -> Iterable[Data]:
        dataset = adapter.get_tf_dataset()
        if hasattr(model, "preprocess_samples"):
            dataset = dataset.map(lambda *batch: batches.preprocess(model, batch))
        dataset = dataset if steps is None else dataset.take(steps)
        return model.distribute_strategy.experimental_distribute_dataset(dataset)


class _RunningTotal:
    def __init__(self, shape: Sequence[int]) -> None:
        self._total = distribute.in_new_thread(
            lambda: tf.Variable(tf.zeros(shape, "float64"), False)
        )

    def add(self, tensor: Tensor) -> None:
        self._total.assign_add(tf.cast(tensor, "float64"))

    def numpy(self) -> np.ndarray:
        return self._total.numpy()
