"""Runs each large batch on a plan, and on another if that one fails."""

import collections
import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_accum._support import messages
from keras_accum._support.aliases import Data, Logs, Step
from keras_accum._support.settings import Settings
from keras_accum.backend.protocol import Planned, Untraceable
from keras_accum.backend.tensorflow.emit import pieces as held_pieces
from keras_accum.backend.tensorflow.emit.emitter import emit
from keras_accum.backend.tensorflow.runtime import distribute, tf_internals
from keras_accum.backend.tensorflow.runtime.keras_on_tf import handle_ids
from keras_accum.backend.tensorflow.runtime.snapshot import Snapshot
from keras_accum.backend.tensorflow.schedule import findings
from keras_accum.backend.tensorflow.schedule.program import Program
from keras_accum.backend.tensorflow.steps import shares
from keras_accum.backend.tensorflow.steps.auto import AutoSize
from keras_accum.backend.tensorflow.steps.plans import Plan, Plans
from keras_accum.backend.tensorflow.steps.shares import Batch, Layout, Reader
from keras_accum.backend.tensorflow.steps.traces import Tracer
from keras_accum.backend.tensorflow.trace.signature import tensors_of
from keras_accum.layers import model_state
from keras_accum.plan import assumptions
from keras_accum.plan.errors import Refused
from keras_accum.plan.report import PlanReport
from keras_accum.window.accumulator import Accumulator


class Planner:
    """What the plans of one compiled model share."""

    def __init__(self, model: keras.Model, settings: Settings, told: messages.Messages) -> None:
        self.model, self.settings, self.messages = model, settings, told
        is_auto = settings.micro_batch_size == "auto"
        if is_auto and distribute.has_workers(model.distribute_strategy):
            raise ValueError(
                '`micro_batch_size="auto"` is not safe on several workers: one that runs out of '
                "memory would leave the others waiting. Find the size on one, and pass the number."
            )
        self.auto = AutoSize() if is_auto else None
        # For each phase, the numbers of its plans.
        self.numbers: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)

    @property
    def size(self) -> Any:
        """The rows of a micro-batch. None stands for a replica's whole share."""
        return self.auto.limit if self.auto else self.settings.micro_batch_size

    @property
    def micro_batch_size(self) -> int | None:
        return self.size or (self.auto.chosen if self.auto else None)

    def plans_for(
        self, phase: str, step: Step, accumulators: Sequence[Accumulator], is_eager: bool
    ) -> "PlannedStep":
        return PlannedStep(self, phase, step, accumulators, is_eager)


class PlannedStep:
    """Runs one step on batch after batch, with as few plans as their shapes allow."""

    def __init__(
        self,
        planner: Planner,
        phase: str,
        step: Step,
        accumulators: Sequence[Accumulator],
        is_eager: bool,
    ) -> None:
        self._planner, self._model, self._phase = planner, planner.model, phase
        self._accumulators, self._strategy = accumulators, planner.model.distribute_strategy
        tracer = functools.partial(
            Tracer, planner.model, planner.settings, step, accumulators, is_eager
        )
        # The caller's own graph draws the same numbers however often it is traced, as in Keras.
        numbers = planner.numbers[phase] if tf.executing_eagerly() else None
        self._plans = Plans(planner.model, tracer, numbers, is_eager)
        self._reader = Reader(self._strategy)
        self._at_risk: weakref.WeakKeyDictionary[Plan, list[tf.Variable]]
        self._at_risk = weakref.WeakKeyDictionary()

    def for_batch(self, data: Data) -> Planned | Untraceable:
        is_on_replica = distribute.is_on_replica()

        def across_replicas(given: Data) -> Any:
            found = self._read(given, is_on_replica)
            return lambda: found  # What replicas get back must not look like a nest of tensors.

        batch, plan = distribute.once(across_replicas, data)()
        if isinstance(plan, Untraceable):
            return plan

        def run() -> Logs:
            logs = distribute.once(lambda: self._run(plan, batch))
            return (
                shares.own_rows(logs, data) if self._phase == "predict" and is_on_replica else logs
            )

        report = self._report(plan, batch.layout)
        return Planned(run, report, (), lambda: plan.constants)

    def for_window(self, pieces: Sequence[Data], by_batch: bool) -> Planned | Untraceable:
        layout = self._reader.layout(pieces, is_held=True, is_by_batch=by_batch)
        if isinstance(plan := self._plans.first(layout), Untraceable):
            return plan
        assert isinstance(plan, Plan)
        with distribute.scope(self._strategy):
            hosts = list(map(distribute.host_of, distribute.devices()))
        # Each replica gets a stretch of the window, so that the rows keep the large batch's order.
        count, tensors = len(pieces) // len(hosts), []
        for i, host in enumerate(hosts):
            stretch = list(map(tensors_of, pieces[i * count :][:count]))
            tensors += held_pieces.as_lists(plan.program.signature, stretch, host)
        if plan not in self._at_risk:
            self._at_risk[plan] = _written_before_updates(self._model, plan.program)
        run = functools.partial(self._run, plan, Batch(layout, tensors))
        return Planned(run, self._report(plan, layout), self._at_risk[plan], lambda: plan.constants)

    def explain(self, data: Data) -> PlanReport | Untraceable:
        self._reader = Reader(None)
        batch, plan = self._read(data)
        if isinstance(plan, Untraceable):
            return plan
        size = self._planner.micro_batch_size
        return findings.report(self._model, plan.program, batch.layout.total, size)

    def _read(self, data: Data, from_replicas: bool = False) -> tuple[Batch, Plan | Untraceable]:
        batch = self._reader.read(data, from_replicas)
        found = self._plans.first(batch.layout)
        if not isinstance(found, frozenset):
            return batch, found
        self._reader.swapped = found
        return self._read(data, from_replicas)

    def _report(self, plan: Plan, layout: Layout) -> PlanReport:
        """Only a batch that is much larger than those before it can have more to tell."""
        if (magnitude := (layout.total or 1).bit_length()) > max(plan.reports, default=0):
            size = layout.rows if layout.signature.is_held else self._planner.micro_batch_size
            found = findings.report(self._model, plan.program, layout.total, size or layout.total)
            plan.reports[magnitude] = found
        return plan.reports[max(plan.reports)]

    # Running

    def _run(self, plan: Plan, batch: Batch) -> Logs:
        """Runs the plan across replicas, or writes it into the caller's graph."""
        with distribute.scope(self._strategy):
            if tf.executing_eagerly():
                return self._on_plans(plan, batch)
            if tf_internals.in_xla() and plan.program.has_lists and len(distribute.devices()) == 1:
                return self._unsplit(plan.program, batch)
            return self._emit(plan.program, batch.tensors, self._planner.size)

    def _on_plans(self, plan: Plan, batch: Batch) -> Logs:
        """Runs the plan, and another each time that the batch breaks an assumption."""
        program, layout, auto = plan.program, batch.layout, self._planner.auto
        snapshot = Snapshot(program.written_before_checks) if program.assumptions else None
        attempt = functools.partial(self._attempt, plan, batch)
        try:
            early = functools.partial(Snapshot, program.written_early)
            logs = auto.run(attempt, early, layout.rows) if auto else attempt()
        except tf.errors.OpError as error:
            broken = assumptions.broken(error.message, program.assumptions)
            if not (snapshot and broken):
                raise
        else:
            layout.plan = weakref.ref(plan)
            return logs
        snapshot.restore()
        self._planner.messages.info(
            f"The plan took for granted that {broken.claim} (at {broken.place}), which this batch "
            "has shown to be wrong. Such batches run on another plan, and may take more memory.",
            broken.claim,
        )
        return self._on_plans(self._plans.without(plan, broken), batch)

    def _attempt(self, plan: Plan, batch: Batch) -> Logs:
        if plan.function is None:
            plan.function = self._function(plan.program)
        rows = max(self._planner.size or batch.layout.rows, 1)
        try:
            return plan.function(*batch.tensors, *[tf.constant(rows)] if self._planner.auto else [])
        except BaseException:
            for accumulator in self._accumulators:  # The loops have left their totals there.
                accumulator.reset()
            raise

    def _function(self, program: Program) -> Any:
        """Emits one function for any number of rows, and under "auto" for any size."""
        planner = self._planner

        def step(*tensors: Any) -> Logs:
            return self._emit(program, tensors, tensors[-1] if planner.auto else planner.size)

        arguments = [
            *program.signature.arguments() * len(distribute.devices()),
            *[tf.TensorSpec((), "int32")] * bool(planner.auto),
        ]
        return tf.function(step, autograph=False).get_concrete_function(*arguments)

    def _emit(self, program: Program, tensors: Sequence[Any], size: Any) -> Logs:
        width, auto = len(program.signature.arguments()), self._planner.auto
        given = [tensors[i * width :][:width] for i in range(len(distribute.devices()))]
        with messages.blaming_us(Refused):
            return program.pack(emit(program, given, size, auto.after_loops if auto else tf.no_op))

    def _unsplit(self, program: Program, batch: Batch) -> Logs:
        self._planner.messages.notice(
            f"No memory is saved, because `{self._phase}_step` is called within your own function "
            "with `jit_compile=True`, and XLA cannot keep results between loops. Pass "
            "`jit_compile` to `compile` instead.",
            "unsplit",
        )
        return program.function(*batch.tensors)


def _written_before_updates(model: keras.Model, program: Program) -> list[tf.Variable]:
    """Returns what the plan may have changed if it fails before any update."""
    written = [program.captures[key] for key in sorted(program.written)]
    written = [variable for variable in written if isinstance(variable, tf.Variable)]
    optimizers = model_state.held(model, keras.Optimizer)
    by_updates = handle_ids(v for optimizer in optimizers for v in optimizer.variables)
    if by_updates & handle_ids(written):
        by_updates |= handle_ids(model.trainable_weights) - handle_ids(program.written_early)
    return [variable for variable in written if not handle_ids([variable]) & by_updates]
