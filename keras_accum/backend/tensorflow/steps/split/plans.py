"""The plans of one step, which are made as its batches call for them."""

import collections
import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any

import tensorflow as tf

from keras_accum._support.aliases import Run
from keras_accum.backend.tensorflow.runtime import distribute, tf_internals
from keras_accum.backend.tensorflow.schedule import findings
from keras_accum.backend.tensorflow.schedule.program import Program
from keras_accum.backend.tensorflow.steps.split import planning
from keras_accum.backend.tensorflow.steps.split.shares import Layout
from keras_accum.backend.tensorflow.steps.split.traces import Tracer
from keras_accum.backend.tensorflow.trace.fingerprint import fingerprint
from keras_accum.backend.tensorflow.trace.signature import Signature
from keras_accum.models.step import Step
from keras_accum.plan import errors
from keras_accum.plan.assumptions import Assumption, Everything

# How many different traces keep their plans, of a step that is traced for each batch.
_MOST_TRACES = 8
# After plans for this many single numbers of rows, a step that can takes the plain loop.
_MOST_COUNTS = 4
# Ops are seeded with numbers in a row, so the seeds of two plans must lie far apart.
_SEED_DISTANCE = 1_000_003


@dataclasses.dataclass(eq=False)
class Plan:
    """A program, and what is remembered for running it.

    Attributes:
        refused: What it does not assume.
        function: What runs it, once that has been written.
        relaxed: The plans that do without one more assumption.
    """

    traced: planning.Traced
    program: Program
    refused: frozenset[Assumption] = frozenset()
    function: Any = None
    relaxed: dict[Assumption, "Plan"] = dataclasses.field(default_factory=dict)


class Plans:
    """Makes and remembers the plans of one step.

    Args:
        numbers: Gives each plan a number of its own, which sets its random numbers apart.
        is_eager: Whether the step's Python must run for each batch.

    Attributes:
        obstacle: Why the step has no plan, if it has none.
        needs_rows: Whether that was decided for a single number of rows.
    """

    def __init__(
        self, step: Step, phase: str, method: Run, numbers: Iterator[int], is_eager: bool
    ) -> None:
        self._step, self._phase, self._method = step, phase, method
        self._numbers, self._is_eager = numbers, is_eager
        self._plans: collections.OrderedDict[Hashable, Plan] = collections.OrderedDict()
        self.obstacle: errors.NoPlan | None = None
        self.needs_rows = self._has_looked = False

    def first(self, layout: Layout) -> Plan | None:
        """Returns the plan to try first on a batch, or None if the step has none."""
        last = layout.plan and layout.plan()
        if last and not self._is_eager:
            return last
        # The plain loop that took one number of rows may not be able to take another.
        if self.obstacle and (layout.is_plain or not self.needs_rows):
            return None
        try:
            with distribute.scope(self._step.model.distribute_strategy):
                plan = self._of_new_trace(layout) if self._is_eager else self._serving(layout)
        except errors.NoPlan as obstacle:
            self.obstacle = type(obstacle)(str(obstacle))  # Its traceback holds a graph.
            self.needs_rows = isinstance(obstacle, errors.PlainAtTheseRows)
            layout.is_plain = True
            return None
        if last and last.traced is plan.traced:
            return last
        self._tell_of(plan, layout)
        return plan

    def without(self, plan: Plan, assumption: Assumption, layout: Layout) -> Plan:
        """Returns the next plan to try, after a batch has broken an assumption."""
        if assumption not in plan.relaxed:
            with distribute.scope(self._step.model.distribute_strategy):
                refused = plan.refused | {assumption}
                program = plan.traced.planned(refused, self._seed_offset(), is_first=False)
            plan.relaxed[assumption] = Plan(plan.traced, program, refused)
        # An op's gradient assumes what the op does, and is not worth a notice of its own.
        if all(earlier.claim != assumption.claim for earlier in plan.refused):
            self._step.messages.notice(
                f"A batch broke the plan's assumption that {assumption.claim} (`{assumption.op}` "
                f"at {assumption.place}). The step runs again on a plan without it. The result is "
                "exact, but batches of this shape may take more memory.",
                assumption,
            )
        self._tell_of(plan.relaxed[assumption], layout)
        return plan.relaxed[assumption]

    def _serving(self, layout: Layout) -> Plan:
        signature = layout.signature
        for plan in self._plans.values():
            if plan.program.signature.serves(signature) and plan.program.suits(*layout.totals):
                return plan
        for earlier in self._plans.values():
            signature = earlier.program.signature.widened(signature)
        plan = self._plans[len(self._plans)] = self._made(self._trace(signature, layout), layout)
        return plan

    def _of_new_trace(self, layout: Layout) -> Plan:
        traced = self._trace(layout.signature, layout)
        # Workers must write their exchanges at the same time, even if only one's trace is new.
        has_workers = distribute.has_workers(self._step.model.distribute_strategy)
        key: Hashable = traced
        if not has_workers:
            key = fingerprint(traced.function), layout.signature.groups
            if key in self._plans and not self._plans[key].program.suits(*layout.totals):
                key = key, *layout.totals
        if key not in self._plans:
            self._plans[key] = self._made(traced, layout)
        self._plans.move_to_end(key)
        if len(self._plans) > _MOST_TRACES:
            self._plans.popitem(last=False)
        self._step.messages.notice(
            f"`{self._phase}_step` runs eagerly, so it is traced for each batch, and planned again "
            "whenever its trace has changed. The result is exact, but this is slow. For speed, use "
            "`fit` without `run_eagerly`, or call the step within a `tf.function`.",
            "traced for each batch",
        )
        return self._plans[key]

    def _trace(self, signature: Signature, layout: Layout) -> planning.Traced:
        step = self._step
        tracer = Tracer(step.model, step.settings, self._phase, self._method, self._is_eager)
        fixed = sum(plan.program.target.has_fixed_rows for plan in self._plans.values())
        return planning.Traced(tracer, signature, layout, is_tired=fixed >= _MOST_COUNTS)

    def _made(self, traced: planning.Traced, layout: Layout) -> Plan:
        # In the caller's own graph a failed check is an error, which a single row need not risk.
        # If that graph is compiled, no check can be made at all.
        is_final = not tf.executing_eagerly() and (tf_internals.in_xla() or layout.total == 1)
        return Plan(traced, traced.planned(Everything() if is_final else (), self._seed_offset()))

    def _seed_offset(self) -> int:
        return next(self._numbers) * _SEED_DISTANCE

    def _tell_of(self, plan: Plan, layout: Layout) -> None:
        size = layout.rows if layout.signature.is_held else self._step.micro_batch_size
        size = size or layout.total
        found = findings.report(self._step.model, plan.program, layout.total, size)
        self._step.tell_of_pooling(found.pooled if self._phase == "train" else [])
        for key, text in found.notices():
            self._step.messages.notice(text, key)
        is_sized = isinstance(self._step.settings.micro_batch_size, int)
        if (
            is_sized
            and self._phase == "train"
            and not (layout.signature.is_held or self._has_looked)
        ):
            self._tell_if_uncut(plan, layout)
            self._has_looked = True

    def _tell_if_uncut(self, plan: Plan, layout: Layout) -> None:
        """Looks at the first batch alone, since a short last one need not be cut."""
        size = self._step.settings.micro_batch_size
        if not any(node.work for loop in plan.program.loops for node in loop.nodes):
            why = "no op of the step can run on a part of its inputs' first axis"
            fix = "Make the rows the first axis of each input, or use `accumulation_steps`."
        elif 0 < layout.rows <= size:  # type: ignore[operator]
            why = f"the first axis of the batch has only {layout.rows} rows for each replica"
            fix = "Give `fit` the large batch, with its rows on the first axis of each input."
        else:
            return
        self._step.messages.notice(
            f"`micro_batch_size={size}` cuts nothing, because {why}. The result is exact, but no "
            f"memory is saved. {fix}",
            "saves little",
        )
