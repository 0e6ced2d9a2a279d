"""Runs each large batch on a plan, which is made and compiled once for each shape."""

import collections
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import keras
import numpy as np

from keras_accum._support import batches, keras_internals, messages
from keras_accum._support.aliases import Data, Run, Step
from keras_accum._support.settings import Settings
from keras_accum.backend.jax import devices
from keras_accum.backend.jax.planning import Plan
from keras_accum.backend.jax.scopes import is_stateless
from keras_accum.backend.jax.steps import sketches
from keras_accum.backend.jax.steps import state as states
from keras_accum.backend.jax.steps.by_batch import ByBatch
from keras_accum.backend.protocol import Planned, Untraceable
from keras_accum.plan import outline
from keras_accum.plan.errors import Refused
from keras_accum.plan.report import PlanReport
from keras_accum.window.accumulator import Accumulator

# The share of a device's memory that a step may take. Keras holds the next batch beside it.
_USABLE = 0.9
# How many shapes of batches keep their compiled plans.
_MOST_SHAPES = 32


class Planner:
    """What the plans of one compiled model share."""

    def __init__(self, model: keras.Model, settings: Settings, told: messages.Messages) -> None:
        self.model, self.settings, self.messages = model, settings, told
        size = settings.micro_batch_size
        self.micro_batch_size = size if isinstance(size, int) else None

    def plans_for(
        self, phase: str, step: Step, accumulators: Sequence[Accumulator], is_eager: bool
    ) -> "PlannedStep":
        return PlannedStep(self, phase, step, accumulators, is_eager)


class _Compiled:
    """A plan, and what is remembered for running it."""

    def __init__(self, plan: Plan, variables: Sequence[keras.Variable], inputs: int) -> None:
        self.plan, self._inputs = plan, inputs
        self.function = plan if is_stateless() else states.jitted(variables, plan)

    @functools.cached_property
    def constants(self) -> list[outline.Constant]:
        return list(outline.constants(sketches.outline_of(self.plan.scheduled.graph, self._inputs)))


class PlannedStep:
    def __init__(
        self,
        planner: Planner,
        phase: str,
        step: Step,
        accumulators: Sequence[Accumulator],
        is_eager: bool,
    ) -> None:
        self._planner, self._model, self._phase = planner, planner.model, phase
        self._step, self._accumulators, self._is_eager = step, accumulators, is_eager
        self._variables = states.flat(states.variables_of(planner.model, phase))
        self._plans: collections.OrderedDict[Hashable, _Compiled | Untraceable]
        self._plans = collections.OrderedDict()

    def for_batch(self, data: Data) -> Planned | Untraceable:
        size = self._planner.settings.micro_batch_size
        return self._planned(data, size if isinstance(size, int) else None)

    def for_window(self, pieces: Sequence[Data], by_batch: bool) -> Planned | Untraceable:
        if by_batch:
            return Planned(functools.partial(self._by_batch.run, pieces))
        most = max(map(batches.most_rows, pieces)) * jax.process_count()
        window = devices.to_devices(batches.stacked(pieces, np.concatenate))
        return self._planned(window, -(-most // devices.replicas()))

    def explain(self, data: Data) -> PlanReport | Untraceable:
        """The figures for memory are the compiler's own."""
        if isinstance(plan := self._plan(data, self._planner.micro_batch_size or 1), Untraceable):
            return plan
        unsplit, arguments = states.pure(self._variables, self._step), self._arguments(data)
        peak, unsplit_peak = (peak_of(function, arguments) for function in (plan, unsplit))
        memory = dataclasses.replace(plan.report.memory, peak=peak, unsplit_peak=unsplit_peak)
        return dataclasses.replace(plan.report, memory=memory)

    @functools.cached_property
    def _by_batch(self) -> ByBatch:
        return ByBatch(self._model, self._phase, self._step, next(iter(self._accumulators), None))

    def _planned(self, data: Data, size: int | None) -> Planned | Untraceable:
        leaves, structure = jax.tree.flatten(data)
        key = structure, size, *((leaf.shape, leaf.dtype) for leaf in leaves)
        found = self._plans.pop(key, None)
        if found is None or self._is_eager or is_stateless():
            plan = self._plan(data, size) if size else self._fitting(data)
            found = (
                plan
                if isinstance(plan, Untraceable)
                else _Compiled(plan, self._variables, len(leaves))
            )
        if not is_stateless():
            self._plans[key] = found
        if len(self._plans) > _MOST_SHAPES:
            self._plans.popitem(last=False)
        if isinstance(found, Untraceable):
            return found
        run = functools.partial(states.run_on, self._variables, found.function, data)
        return Planned(run, found.plan.report, (), lambda: found.constants)

    def _plan(self, data: Data, size: int) -> Plan | Untraceable:
        step, settings = states.pure(self._variables, self._step), self._planner.settings
        try:
            return Plan(self._model, step, self._arguments(data), size, settings, self._idle())
        except (Refused, messages.OurBug):
            raise
        except Exception as error:
            return sketches.untraceable(error)

    def _arguments(self, data: Data) -> tuple[Any, Data]:
        """Returns the shapes, types and shardings of the step's arguments."""

        def described(value: Any, layout: Any) -> jax.ShapeDtypeStruct:
            sharding = getattr(layout, "backend_layout", layout)
            return jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding)

        values = [described(v, keras_internals.layout_of(v).get("layout")) for v in self._variables]
        return values, jax.tree.map(lambda t: described(t, devices.sharding_of(t.shape)), data)

    def _idle(self) -> list[int]:
        """Returns where among the variables the empty window has its sums.

        On a mesh, each device's total differs from the others', and so cannot be part of the state.
        """
        if devices.mesh() or is_stateless():
            return []
        sums = {id(total) for each in self._accumulators for total in each.window.sums}
        return [i for i, variable in enumerate(self._variables) if id(variable) in sums]

    def _fitting(self, data: Data) -> Plan | Untraceable:
        """Halves the micro-batch until the step fits the device, by the compiler's account."""
        size, free = -(-batches.most_rows(data) // devices.replicas()), devices.free_memory()
        if free is None:
            self._planner.messages.notice(
                'This device states no limit to its memory, so `micro_batch_size="auto"` takes the '
                "whole batch. Pass a number to save memory."
            )
        while isinstance(plan := self._plan(data, size), Plan) and free is not None:
            if _fits(plan, self._arguments(data), free):
                break
            if size == 1:
                raise MemoryError(
                    f"Even one row at a time needs more than the {free:,} bytes that are free, so "
                    '`micro_batch_size="auto"` cannot go lower. Use smaller inputs, a smaller '
                    "model or mixed precision, and see whether `keras_accum.explain` lists "
                    "anything that runs whole."
                )
            size = (size + 1) // 2
        if self._phase == "train" and size > (self._planner.micro_batch_size or 0):
            self._planner.micro_batch_size = size
            print(f"keras_accum: using micro_batch_size={size}", flush=True)
        return plan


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
