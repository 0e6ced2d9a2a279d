"""Runs each large batch on a plan, which is made and compiled once for each shape."""

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import keras
import numpy as np

from keras_accum._support import batches, keras_internals
from keras_accum._support.aliases import Data, Function, Logs, Run, Variable
from keras_accum.backend import protocol
from keras_accum.backend.jax import devices, findings
from keras_accum.backend.jax.planning import Plan
from keras_accum.backend.jax.scopes import is_stateless
from keras_accum.backend.jax.steps import sketches
from keras_accum.backend.jax.steps import state as states
from keras_accum.backend.jax.steps.by_batch import ByBatch
from keras_accum.backend.protocol import Planned, Untraceable
from keras_accum.plan import outline
from keras_accum.plan.errors import Refused
from keras_accum.plan.fitting import Estimate, Sizes
from keras_accum.plan.report import PlanReport

# How many shapes of batches keep their compiled plans.
_MOST_SHAPES = 32


class _Compiled:
    """A plan, and what is remembered for running it. `arguments` are the shapes that it takes."""

    def __init__(
        self, plan: Plan, variables: Sequence[keras.Variable], arguments: Data, phase: str
    ) -> None:
        self.plan, self._arguments = plan, arguments
        self.function = plan if is_stateless() else states.jitted(variables, plan, phase)

    @functools.cached_property
    def constants(self) -> list[outline.HardCodedNumber]:
        inputs = len(jax.tree.leaves(self._arguments[1]))
        return list(outline.constants(sketches.outline_of(self.plan.scheduled.graph, inputs)))

    @functools.cached_property
    def estimate(self) -> Estimate:
        """The figures are the compiler's own."""
        plan = self.plan
        try:
            peak, resident = _account(self.function, self._arguments)
        except jax.errors.JaxRuntimeError as error:
            # A TPU's compiler refuses such a program. The status's name is all that tells why.
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            peak, resident = math.inf, 0
        has_kept = any(loop.keeps for loop in plan.scheduled.program.loops)
        return Estimate(peak, resident, plan.largest(), plan.lengths_to_cut(), has_kept)


@dataclasses.dataclass(eq=False)
class PlannedStep(protocol.PlannedStep):
    def __post_init__(self) -> None:
        self._model = self.planner.model
        self._variables = [
            *states.flat(states.variables_of(self._model, self.phase)),
            *self.more_state,
        ]
        self._plans = collections.OrderedDict[Hashable, _Compiled | Untraceable]()

    def for_batch(self, data: Data) -> Planned | Untraceable:
        return self._planned(data, self.planner.stated_size)

    def for_window(self, pieces: Sequence[Data], by_batch: bool) -> Planned | Untraceable:
        if by_batch and self.planner.settings.memory_limit:
            raise Refused(
                "The model must run on each batch of this window by itself, and `memory_limit` "
                "cannot cut those further. Give all batches one length and inputs that stack, or "
                "leave the limit out."
            )
        if by_batch:
            return Planned(functools.partial(self._by_batch.run, pieces))
        most = max(map(batches.most_rows, pieces)) * jax.process_count()
        window = devices.to_devices(batches.stacked(pieces, np.concatenate))
        return self._planned(window, -(-most // devices.replicas()))

    def explain(self, data: Data) -> PlanReport | Untraceable:
        if isinstance(chosen := self._chosen(data, self.planner.stated_size), Untraceable):
            return chosen
        sizes, report, estimate = chosen.plan.sizes, chosen.plan.report, chosen.estimate
        unsplit, _ = _account(states.pure(self._variables, self.step), self._arguments(data))
        memory = dataclasses.replace(
            report.memory,
            peak=int(estimate.needed),
            unsplit_peak=unsplit,
            micro_batch_size=sizes.rows,
            largest=estimate.largest,
            within_row=(sizes.part, sizes.length) if sizes.part and sizes.length else None,
        )
        return dataclasses.replace(report, memory=memory)

    @functools.cached_property
    def _by_batch(self) -> ByBatch:
        return ByBatch(self._model, self.phase, self.step, next(iter(self.accumulators), None))

    def _planned(self, data: Data, size: int | None) -> Planned | Untraceable:
        leaves, structure = jax.tree.flatten(data)
        key = structure, size, *((leaf.shape, leaf.dtype) for leaf in leaves)
        chosen = self._plans.pop(key, None)
        if chosen is None or self.is_eager or is_stateless():
            chosen = self._chosen(data, size)
        if not is_stateless():
            self._plans[key] = chosen
        if len(self._plans) > _MOST_SHAPES:
            self._plans.popitem(last=False)
        if isinstance(chosen, Untraceable):
            return chosen
        sizes, rows = chosen.plan.sizes, min(size or math.inf, _rows_per_device(data))

        def run() -> Logs:
            self.planner.announce(sizes, int(rows), self.phase)
            return states.run_on(self._variables, chosen.function, data)

        is_uncut = sizes.rows >= rows and not sizes.length
        return Planned(run, chosen.plan.report, (), lambda: chosen.constants, is_uncut)

    def _chosen(self, data: Data, size: int | None) -> _Compiled | Untraceable:
        """Returns the plan for micro-batches of up to this size, or less if memory is short."""
        budget, rows = self.planner.budget, _rows_per_device(data)
        compiled: Function = functools.cache(functools.partial(self._compiled, data))
        if budget is None:
            return compiled(Sizes(size or rows, self.planner.settings.keep_every))
        most = Sizes(min(size or rows, rows), self.planner.settings.keeps[0])
        if isinstance(compiled(most), Untraceable):
            return compiled(most)
        return compiled(budget.choose(most.rows, lambda sizes: compiled(sizes).estimate))

    def _compiled(self, data: Data, sizes: Sizes) -> _Compiled | Untraceable:
        step, arguments = states.pure(self._variables, self.step), self._arguments(data)
        plan = protocol.traced(
            lambda: Plan(self._model, step, arguments, sizes, self.planner.settings, self._idle()),
            findings.place_of_error,
        )
        if isinstance(plan, Untraceable):
            return plan
        return _Compiled(plan, self._variables, arguments, self.phase)

    def _arguments(self, data: Data) -> tuple[Data, Data]:
        """Returns the shapes, types and shardings of the step's arguments."""

        def described(value: Variable, layout: object) -> jax.ShapeDtypeStruct:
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
        sums = {id(total) for each in self.accumulators for total in each.window.sums}
        return [i for i, variable in enumerate(self._variables) if id(variable) in sums]


def _rows_per_device(data: Data) -> int:
    return max(-(-batches.most_rows(data) // devices.replicas()), 1)


def _account(step: Run, arguments: Data) -> tuple[Any, int]:
    """Returns the bytes that a step takes on one device, and how many of them its arguments do."""
    jitted = step if isinstance(step, jax.stages.Wrapped) else jax.jit(step, donate_argnums=0)
    use: Any = jitted.lower(*arguments).compile().memory_analysis()
    results = use.output_size_in_bytes - use.alias_size_in_bytes
    return use.argument_size_in_bytes + use.temp_size_in_bytes + results, use.argument_size_in_bytes
