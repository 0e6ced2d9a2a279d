"""The backend for JAX. `protocol.Backend` says what each of its members does."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.experimental import multihost_utils
from jax.extend.core import get_opaque_trace_state

from keras_accum._support.aliases import Context, Data, Run, Step
from keras_accum._support.messages import Messages
from keras_accum._support.settings import Settings
from keras_accum.backend.jax import devices, internals
from keras_accum.backend.jax.scopes import is_stateless
from keras_accum.backend.jax.steps import sketches
from keras_accum.backend.jax.steps import state as states
from keras_accum.backend.jax.steps.planner import PlannedStep
from keras_accum.backend.jax.steps.proof import RowWiseProof
from keras_accum.backend.jax.window import Accumulator, Runtime
from keras_accum.backend.protocol import Backend, Planner

T = TypeVar("T")


class JaxBackend(Backend):
    step_arguments = ("state", "data")
    can_trace, accumulator_type = True, Accumulator
    python_callback = "`jax.pure_callback`"

    as_step = staticmethod(states.as_step)
    by_hand = staticmethod(states.by_hand)
    for_keras = staticmethod(states.for_keras)
    is_in_users_function = staticmethod(is_stateless)
    sketch = staticmethod(sketches.sketch)
    row_wise_proof = staticmethod(RowWiseProof)
    planned_step = PlannedStep

    def runtime(self, owner: keras.Model | keras.Optimizer) -> Runtime:
        return Runtime()

    def planner(self, model: keras.Model, settings: Settings, messages: Messages) -> Planner:
        return Planner(model, settings, messages, lambda: devices.free_memory())

    def data_replicas(self, model: keras.Model) -> int:
        return devices.replicas()

    def is_fit_failing(self) -> bool:
        return internals.is_fit_failing()

    def known_value(self, tensor: jax.Array) -> np.ndarray | None:
        return None if isinstance(tensor, jax.core.Tracer) else np.asarray(tensor)

    def as_tensors(self, data: Data) -> Data:
        def convert(leaf: jax.Array) -> jax.Array:
            # JAX has no strings. A keras-hub task takes a list of them, and gives numbers.
            is_text = not isinstance(leaf, jax.Array) and np.asarray(leaf).dtype.kind in "OSU"
            return np.asarray(leaf).tolist() if is_text else devices.as_array(leaf)

        return jax.tree.map(convert, data)

    def to_host(self, model: keras.Model, data: Data) -> Sequence[Data]:
        return [devices.to_host(data)]

    def sum_over_workers(self, model: keras.Model, numbers: Sequence[int]) -> int:
        if jax.process_count() == 1:
            return sum(numbers)
        return int(multihost_utils.process_allgather(np.array(numbers)).sum())

    def exporter(self) -> Callable[[jax.Array], jax.Array | None]:
        trace = get_opaque_trace_state()

        def export(tensor: jax.Array) -> jax.Array | None:
            # Keras's step differentiates within this trace. Without its tangent a value is ours.
            value = jax.lax.stop_gradient(tensor)
            is_foreign = isinstance(value, jax.core.Tracer) and not internals.is_of_trace(
                value, trace
            )
            return None if is_foreign else value

        return export

    def python_function(self, method: Run) -> Run | None:
        return method.__wrapped__ if isinstance(method, jax.stages.Wrapped) else None

    def compiled(
        self,
        model: keras.Model,
        phase: str,
        step: Step,
        more_state: Callable[[], Sequence[keras.Variable]] = list,
        needs_shapes: bool = False,
        is_eager: bool = False,
    ) -> Step:
        if is_stateless():
            return step
        return states.Compiled(model, phase, step, more_state, is_eager or not model.jit_compile)

    def next_batches(self, model: keras.Model, iterator: Iterator[Data]) -> Sequence[Data]:
        is_single = model.steps_per_execution == 1
        return [next(iterator)] if is_single else internals.next_batches(model, iterator)

    def while_reading(
        self, model: keras.Model, run: Callable[[], T], read: Callable[[], None]
    ) -> T:
        result = run()  # It returns before the device is done.
        read()
        return result

    def for_comparing(self, copy: keras.Model) -> Context:
        return jax.default_matmul_precision("highest")

    def running_total(self, shape: Sequence[int]) -> "_RunningTotal":
        return _RunningTotal(shape)


class _RunningTotal:
    """A total in a JAX reference, which needs no callback and so no CPU beside the device."""

    def __init__(self, shape: Sequence[int]) -> None:
        with jax.core.eval_context():
            self._total = jax.new_ref(jnp.zeros(shape, float))

    def add(self, tensor: jax.Array) -> None:
        self._total[...] += jnp.asarray(tensor, self._total.dtype)

    def numpy(self) -> np.ndarray:
        return np.asarray(self._total[...])
