"""Split mode: each batch is a window, and its step runs on a plan."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import keras

from keras_accum._support import keras_internals
from keras_accum._support.aliases import Data, Run
from keras_accum._support.settings import Settings
from keras_accum.backend.jax import devices, internals
from keras_accum.backend.jax.planning import Plan
from keras_accum.backend.jax.steps import state as states
from keras_accum.models.step import OpenLog, Step, running, wrappers
from keras_accum.plan.report import PlanReport
from keras_accum.window.accumulator import accumulator_of

# The share of a device's memory that a step may take. Keras holds the next batch beside it.
_USABLE = 0.9


class Planning(Step):
    """What both modes share: they run a window on a plan, and tell the user about it."""

    def __init__(self, model: keras.Model, settings: Settings) -> None:
        if settings.sparse:
            raise ValueError(
                '`embedding_gradient="sparse"` has no meaning on JAX, where stock Keras sums an '
                "id's gradients too. Leave it out."
            )
        super().__init__(model, settings)

    def planned(self, step: Run, size: int, state: Any, data: Data) -> Any:
        plan = _plan(self.model, step, (state, data), size, self.settings)
        for key, text in plan.report.notices():
            self.messages.notice(text, key)
        self.tell_of_pooling(plan.report.pooled)
        return plan(state, data)

    def logs(self) -> Sequence[OpenLog]:
        return ()

    def for_keras(self, phase: str, function: Run) -> Run:
        return states.losing_nothing(self.model, phase, function)


class Split(Planning):
    """Keras compiles the step as it does any other, and the plan is made while it traces."""

    def __init__(self, model: keras.Model, settings: Settings) -> None:
        super().__init__(model, settings)
        size = settings.micro_batch_size
        self._size = size if isinstance(size, int) else None
        self._has_trained = False
        # For steps that Keras does not compile, so that each shape of batch is planned once.
        self._jitted: dict[str, Run] = {}
        if settings.whole_batch_loss:
            self.messages.notice(
                "`whole_batch_loss` has no meaning on JAX, where every step has a plan and its "
                "loss sees all rows anyway. The result is exact."
            )

    @property
    def micro_batch_size(self) -> int | None:
        return self._size

    def function(self, phase: str) -> None:
        self._jitted.pop(phase, None)

    def for_keras(self, phase: str, function: Run) -> Run:
        guarded = super().for_keras(phase, function)
        if phase != "train" or self.accumulator is None:
            return guarded
        groups, latest = states.variables_of(self.model), [None]

        def flushing(state: Any, iterator: Any) -> Any:
            """Applies a window that was loaded or left open, when Keras brings a new state."""
            if state[2] is not latest[0]:
                states.write(groups, state)
                if int(self.optimizer.pending_steps):
                    self.optimizer.flush()
                    state = states.read(groups)
            logs, state = guarded(state, iterator)
            latest[0] = state[2]
            return logs, state

        return flushing

    def run(self, phase: str, method: Run, *args: Any, **kwargs: Any) -> Any:
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args))
        run = functools.partial(self._run, phase, method)
        if is_traced or isinstance(method, functools.partial):
            return run(*args)
        if phase not in self._jitted:
            self._jitted[phase] = jax.jit(run)
        return self._jitted[phase](*args)

    def _run(self, phase: str, method: Run, state: Any, data: Data) -> Any:
        def as_written(*args: Any) -> Any:
            with running(self.model):
                return method(*args)

        own = [self.accumulator] if self.accumulator else []
        step = states.as_one_window(self.model, method, own) if phase == "train" else as_written
        size = self.settings.micro_batch_size
        size = size if isinstance(size, int) else self._fitting(phase, step, state, data)
        if phase == "train" and not self._has_trained and size == self.settings.micro_batch_size:
            self._has_trained = True
            if (rows := most_rows(data)) <= size * devices.replicas():
                self.messages.notice(
                    f"`micro_batch_size={size}` cuts nothing, because the batch has {rows} rows. "
                    "The result is exact, but no memory is saved. Give `fit` the large batch."
                )
        return self.planned(step, size, state, data)

    def _fitting(self, phase: str, step: Run, state: Any, data: Data) -> int:
        """Halves the micro-batch until the step fits the device, by the compiler's account."""
        size, free = -(-most_rows(data) // devices.replicas()), devices.free_memory()
        if free is None:
            self.messages.notice(
                'This device states no limit to its memory, so `micro_batch_size="auto"` takes the '
                "whole batch. The result is exact. Pass a number to save memory."
            )
        arguments = shapes_of(self.model, phase, state, data)
        while free is not None:
            plan = _plan(self.model, step, arguments, size, self.settings)
            if _fits(plan, arguments, free):
                break
            if size == 1:
                raise MemoryError(
                    f"Even one row at a time needs more than the {free:,} bytes that are free, so "
                    '`micro_batch_size="auto"` cannot go lower. Use smaller inputs, a smaller '
                    "model or mixed precision, and see whether `keras_accum.explain` lists "
                    "anything that runs whole."
                )
            size = (size + 1) // 2
        if phase == "train" and size > (self._size or 0):
            self._size = size
            print(f"keras_accum: using micro_batch_size={size}", flush=True)
        return size


def _plan(model: keras.Model, step: Run, arguments: Any, size: int, settings: Settings) -> Plan:
    # Only a `train_step` has the optimizer's values, as one of four groups.
    zeros = states.idle_accumulators(model) if len(arguments[0]) == 4 else ()
    return Plan(model, step, arguments, size, settings, zeros)


def most_rows(data: Data) -> int:
    return max((len(leaf) for leaf in jax.tree.leaves(data) if jax.numpy.ndim(leaf)), default=1)


def shapes_of(model: keras.Model, phase: str, state: Any, data: Data) -> tuple[Any, Data]:
    """Returns the shapes, types and shardings of a step's arguments."""

    def described(value: Any, layout: Any) -> Any:
        sharding = getattr(layout, "backend_layout", layout)
        return jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding)

    groups = zip(states.variables_of(model, phase), state, strict=True)
    own = tuple(
        [
            described(value, keras_internals.layout_of(v).get("layout"))
            for v, value in zip(*group, strict=True)
        ]
        for group in groups
    )
    return own, jax.tree.map(lambda leaf: described(leaf, devices.sharding_of(leaf.shape)), data)


def _fits(step: Run, arguments: Any, free: int) -> bool:
    """Whether the step has room. Its arguments are on the device already."""
    try:
        return peak_of(step, arguments, with_arguments=False) <= _USABLE * free
    except jax.errors.JaxRuntimeError as error:
        # A TPU's compiler refuses such a program. The status's name is all that tells why.
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return False


def peak_of(step: Run, arguments: Any, with_arguments: bool = True) -> int:
    """Returns the bytes that a step takes on one device, as the compiler accounts for them."""
    use: Any = jax.jit(step, donate_argnums=0).lower(*arguments).compile().memory_analysis()
    results = use.output_size_in_bytes - use.alias_size_in_bytes
    return use.argument_size_in_bytes * with_arguments + use.temp_size_in_bytes + results


def report_on_plan(model: keras.Model, settings: Settings, data: Data) -> PlanReport:
    """Returns the report on `train_step`'s plan, with the compiler's own figures for memory."""
    internals.build(model, data)
    step = states.as_one_window(model, model.train_step, [*map(accumulator_of, wrappers(model))])
    arguments = shapes_of(model, "train", states.read(states.variables_of(model)), data)
    size = settings.micro_batch_size
    size = size if isinstance(size, int) else model.micro_batch_size or 1
    plan = _plan(model, step, arguments, size, settings)
    peaks = {"peak": peak_of(plan, arguments), "unsplit_peak": peak_of(step, arguments)}
    memory = dataclasses.replace(plan.report.memory, **peaks)  # type: ignore[arg-type]
    return dataclasses.replace(plan.report, memory=memory)
