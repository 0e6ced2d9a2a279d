"""The plans of one step, which are made as its batches call for them."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_accum.backend.protocol import Untraceable
from keras_accum.backend.tensorflow.runtime import distribute, tf_internals
from keras_accum.backend.tensorflow.schedule.program import Program
from keras_accum.backend.tensorflow.steps.planning import Traced
from keras_accum.backend.tensorflow.steps.shares import BatchShape
from keras_accum.backend.tensorflow.steps.traces import Tracer
from keras_accum.backend.tensorflow.trace import outlining
from keras_accum.backend.tensorflow.trace.fingerprint import fingerprint
from keras_accum.backend.tensorflow.trace.signature import Signature
from keras_accum.plan import outline
from keras_accum.plan.assumptions import Assumption, Everything
from keras_accum.plan.report import PlanReport

# How many different traces keep their plans, of a step that is traced for each batch.
_MOST_TRACES = 8
# The same for plans that each serve one shape.
_MOST_SHAPES = 64
# After plans for this many single numbers of rows, one for any number is preferred.
_MOST_COUNTS = 4
# Ops are seeded with numbers in a row, so the seeds of two plans must lie far apart.
_SEED_DISTANCE = 1_000_003


@dataclasses.dataclass(eq=False)
class Plan:
    """A program, and what is remembered for running it.

    Attributes:
        refused: What it does not assume.
        keep_every: What it keeps between its loops, if not what the settings ask for first.
        functions: What runs it, once that has been written, by the axis that is cut within a row.
        variants: The plans that do without one more assumption, or keep other tensors.
        reports: What there is to tell of it, by the rows of the batch.
    """

    traced: Traced
    program: Program
    refused: frozenset[Assumption] = frozenset()
    keep_every: int | str | None = None
    functions: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    variants: dict[Hashable, "Plan"] = dataclasses.field(default_factory=dict)
    reports: dict[int, PlanReport] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def constants(self) -> list[outline.HardCodedNumber]:
        function, inputs = self.program.function, len(self.program.signature.components())
        return list(outline.constants(outlining.of(function, inputs)))


class Plans:
    """Makes and remembers the plans of one step.

    Args:
        tracer: Makes a tracer of the step.
        numbers: Gives each plan a number of its own, which sets its random numbers apart.
        is_eager: Whether the step's Python must run for each batch.
    """

    def __init__(
        self,
        model: keras.Model,
        tracer: Callable[[], Tracer],
        numbers: Iterator[int] | None = None,
        is_eager: bool = False,
    ) -> None:
        self._strategy, self._tracer = model.distribute_strategy, tracer
        self._numbers, self._is_eager = numbers or itertools.count(), is_eager
        self._plans: collections.OrderedDict[Hashable, Plan] = collections.OrderedDict()
        self._first_keep = tracer().settings.keeps[0]

    def first(self, shape: BatchShape) -> Plan | Untraceable | frozenset[int]:
        """Returns the plan to try first on a batch, or the inputs whose rows come second."""
        last = shape.untraceable or (shape.plan and shape.plan())
        if last and not self._is_eager:
            return last
        with distribute.scope(self._strategy):
            plan = self._of_new_trace(shape) if self._is_eager else self._serving(shape)
        if isinstance(plan, Untraceable):
            shape.untraceable = plan
        is_known = isinstance(plan, Plan) and isinstance(last, Plan) and last.traced is plan.traced
        return last if is_known else plan  # type: ignore[return-value]

    def without(self, plan: Plan, assumption: Assumption) -> Plan:
        """Returns the next plan to try, after a batch has broken an assumption."""
        return self._variant(plan, plan.refused | {assumption}, plan.keep_every)

    def keeping(self, plan: Plan, keep_every: int | str) -> Plan:
        """Returns the plan of the same trace that keeps so much between its loops."""
        is_same = keep_every == (plan.keep_every or self._first_keep)
        if is_same or not any(loop.keeps for loop in plan.program.loops):
            return plan
        return self._variant(plan, plan.refused, keep_every)

    def _variant(
        self, plan: Plan, refused: frozenset[Assumption], keep_every: int | str | None
    ) -> Plan:
        if (key := (refused, keep_every)) not in plan.variants:
            assumed = plan.program.target.refused if refused == plan.refused else refused
            with distribute.scope(self._strategy):
                program = plan.traced.planned(assumed, self._seed_offset(), keep_every)
            if isinstance(program, Untraceable):
                raise program.error
            plan.variants[key] = Plan(plan.traced, program, refused, keep_every)
        return plan.variants[key]

    def for_lengths(self, shape: BatchShape) -> Plan | Untraceable | frozenset[int]:
        """Like `first`, but the plan knows all of the batch's lengths, and so can be estimated."""
        with distribute.scope(self._strategy):
            plan = self._of_new_trace(shape) if self._is_eager else self._serving(shape, False)
        return plan

    def _serving(
        self, shape: BatchShape, may_widen: bool = True
    ) -> Plan | Untraceable | frozenset[int]:
        signature = shape.signature
        for plan in self._plans.values():
            served = plan.program.signature
            is_precise = may_widen or not served.has_open_lengths or signature.has_open_lengths
            if is_precise and served.serves(signature) and plan.program.suits(*shape.totals):
                return plan
        for earlier in self._plans.values() if may_widen else ():
            signature = earlier.program.signature.widened(signature)
        made = self._made(self._trace(signature, shape), shape)
        if isinstance(made, Untraceable) and signature != shape.signature:
            return self._serving(shape, may_widen=False)
        if isinstance(made, Plan):
            self._plans[made] = made
        if len(self._plans) > _MOST_SHAPES:
            self._plans.popitem(last=False)
        return made

    def _of_new_trace(self, shape: BatchShape) -> Plan | Untraceable | frozenset[int]:
        traced = self._trace(shape.signature, shape)
        # Workers must write their exchanges at the same time, even if only one's trace is new.
        key: Hashable = traced
        if not (distribute.has_workers(self._strategy) or isinstance(traced.function, Untraceable)):
            key = fingerprint(traced.function), shape.signature.groups
            if key in self._plans and not self._plans[key].program.suits(*shape.totals):
                key = key, *shape.totals
        plan = self._plans.pop(key, None) or self._made(traced, shape)
        if isinstance(plan, Plan):
            self._plans[key] = plan
        if len(self._plans) > _MOST_TRACES:
            self._plans.popitem(last=False)
        return plan

    def _trace(self, signature: Signature, shape: BatchShape) -> Traced:
        fixed = sum(plan.program.target.has_fixed_rows for plan in self._plans.values())
        return Traced(self._tracer(), signature, shape, may_fix_rows=fixed < _MOST_COUNTS)

    def _made(self, traced: Traced, shape: BatchShape) -> Plan | Untraceable | frozenset[int]:
        if isinstance(traced.function, Untraceable):
            return traced.function
        if swapped := traced.views_first():
            return swapped
        # In the caller's own graph a failed check is an error, which a single row need not risk.
        # If that graph is compiled, no check can be made at all.
        is_final = not tf.executing_eagerly() and (tf_internals.in_xla() or shape.total == 1)
        program = traced.planned(Everything() if is_final else (), self._seed_offset())
        return program if isinstance(program, Untraceable) else Plan(traced, program)

    def _seed_offset(self) -> int:
        return next(self._numbers) * _SEED_DISTANCE
