"""Runs each large batch on a plan, and on another if that one fails."""

import collections
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from keras_accum._support import messages
from keras_accum._support.aliases import Data, Logs
from keras_accum._support.settings import Settings
from keras_accum.backend import protocol
from keras_accum.backend.protocol import Planned, Untraceable
from keras_accum.backend.tensorflow.emit import pieces as held_pieces
from keras_accum.backend.tensorflow.runtime import batching, distribute, tf_internals
from keras_accum.backend.tensorflow.runtime.batching import Input
from keras_accum.backend.tensorflow.runtime.keras_on_tf import handle_ids
from keras_accum.backend.tensorflow.runtime.snapshot import Snapshot
from keras_accum.backend.tensorflow.schedule import findings
from keras_accum.backend.tensorflow.schedule.program import Program
from keras_accum.backend.tensorflow.steps import auto, shares
from keras_accum.backend.tensorflow.steps.functions import Functions
from keras_accum.backend.tensorflow.steps.plans import Plan, Plans
from keras_accum.backend.tensorflow.steps.shares import Batch, BatchShape, Reader
from keras_accum.backend.tensorflow.steps.traces import Tracer
from keras_accum.backend.tensorflow.trace.signature import Signature, tensors_of
from keras_accum.layers import model_state
from keras_accum.plan import assumptions
from keras_accum.plan.errors import Refused
from keras_accum.plan.fitting import Estimator, Sizes
from keras_accum.plan.report import PlanReport

# Returns the tensors that a plan takes, given its signature and the rows of a micro-batch.
_Inputs = Callable[[Signature, int], Sequence[Input]]


@dataclasses.dataclass(eq=False)
class PlannedStep(protocol.PlannedStep):
    """Runs one step on batch after batch, with as few plans as their shapes allow."""

    planner: "Planner"

    def __post_init__(self) -> None:
        model, settings = self.planner.model, self.planner.settings
        self._model, self._strategy = model, model.distribute_strategy
        tracer = functools.partial(
            Tracer, model, settings, self.step, self.accumulators, self.is_eager
        )
        # The caller's own graph draws the same numbers however often it is traced, as in Keras.
        numbers = self.planner.numbers[self.phase] if tf.executing_eagerly() else None
        self._plans = Plans(model, tracer, numbers, self.is_eager)
        self._reader = Reader(self._strategy)
        self._at_risk = weakref.WeakKeyDictionary[Plan, list[tf.Variable]]()
        # The sizes that the budget has chosen, by its number of failures and the batch's shape.
        self._choices: dict[int, list[tuple[BatchShape, Sizes]]] = collections.defaultdict(list)

    def for_batch(self, data: Data) -> Planned | Untraceable:
        is_on_replica = distribute.is_on_replica()

        def across_replicas(given: Data) -> Callable[[], tuple[Batch, Plan | Untraceable]]:
            with_plan = self._read(given, is_on_replica)
            return lambda: with_plan  # What replicas get back must not look like a nest of tensors.

        batch, plan = distribute.once(across_replicas, data)()
        if isinstance(plan, Untraceable):
            return plan

        shape = batch.shape
        sizes = self._sizes(plan, shape)

        def run() -> Logs:
            logs = distribute.once(lambda: self._run(plan, shape, lambda *_: batch.tensors))
            is_part = self.phase == "predict" and is_on_replica
            return shares.own_rows(logs, data) if is_part else logs

        is_uncut = sizes.rows >= shape.rows and not sizes.length
        return Planned(run, self._report(plan, shape, sizes), (), lambda: plan.constants, is_uncut)

    def for_window(self, pieces: Sequence[Data], by_batch: bool) -> Planned | Untraceable:
        shape = self._reader.shape_of(pieces, is_held=True, is_by_batch=by_batch)
        if isinstance(plan := self._plans.first(shape), Untraceable):
            return plan
        assert isinstance(plan, Plan)

        def as_lists(signature: Signature, size: int) -> list[tf.Tensor]:
            """Gives each replica a stretch of the window, so that the rows keep their order."""
            hosts, tensors = list(map(distribute.host_of, distribute.devices())), []
            count = len(pieces) // len(hosts)
            for i, host in enumerate(hosts):
                stretch = list(map(tensors_of, pieces[i * count :][:count]))
                if size < shape.rows:
                    stretch = [
                        part for batch in stretch for part in _cut(signature, batch, size, host)
                    ]
                tensors += held_pieces.as_lists(signature, stretch, host)
            return tensors

        if plan not in self._at_risk:
            self._at_risk[plan] = _written_before_updates(self._model, plan.program)
        return Planned(
            functools.partial(self._run, plan, shape, as_lists),
            self._report(plan, shape, self._sizes(plan, shape)),
            self._at_risk[plan],
            lambda: plan.constants,
            needs_stacking=bool(plan.program.shape_errors),
        )

    def explain(self, data: Data) -> PlanReport | Untraceable:
        self._reader = Reader(None)
        batch, plan = self._read(data)
        if isinstance(plan, Untraceable):
            return plan
        replicas = plan.program.target.replicas
        shape = dataclasses.replace(batch.shape, rows=-(-batch.shape.rows // replicas))
        sizes = self._sizes(plan, shape)
        return self.planner.functions.report(self._variant(plan, shape, sizes), shape, sizes)

    def _read(self, data: Data, from_replicas: bool = False) -> tuple[Batch, Plan | Untraceable]:
        batch = self._reader.read(data, from_replicas)
        plan = self._plans.first(batch.shape)
        if not isinstance(plan, frozenset):
            return batch, plan
        self._reader.swapped = plan
        return self._read(data, from_replicas)

    def _report(self, plan: Plan, shape: BatchShape, sizes: Sizes) -> PlanReport:
        """Returns the plan's report, which is made anew only for a much larger batch."""
        if (magnitude := (shape.total or 1).bit_length()) > max(plan.reports, default=0):
            report = findings.report(self._model, plan.program, shape.total, sizes.rows)
            plan.reports[magnitude] = report
        return plan.reports[max(plan.reports)]

    # Choosing

    def _sizes(self, plan: Plan, shape: BatchShape) -> Sizes:
        """Returns the sizes that were asked for, or those that fit. 0 rows are a whole share."""
        planner = self.planner
        stated, budget = planner.stated_size, planner.budget
        if budget is None or shape.total is None:
            return Sizes(stated or shape.rows, planner.settings.keeps[0])
        for earlier, sizes in self._choices[budget.failures]:
            if earlier.covers(shape) and (earlier.longest == shape.longest or not sizes.length):
                return sizes
        rows = min(stated or shape.rows, shape.rows)
        sizes = budget.choose(rows, self._estimator(plan, shape), _fewest_rows(shape))
        if sizes.length and shape.signature.has_open_lengths:
            raise Refused(
                "One row does not fit into memory, and rows cannot be cut while the batches of a "
                "window or of the replicas differ in length. Pad all batches to one length."
            )
        self._choices[budget.failures].append((shape, sizes))
        return sizes

    def _estimator(self, plan: Plan, shape: BatchShape) -> Estimator:
        padded = shape.padded()
        known = self._knowing_lengths(plan, padded)
        return lambda sizes: self.planner.functions.estimate(
            self._plans.keeping(known, sizes.keep_every), padded, sizes
        )

    def _knowing_lengths(self, plan: Plan, shape: BatchShape) -> Plan:
        precise = plan.program.signature.has_open_lengths and self._plans.for_lengths(shape)
        return precise if isinstance(precise, Plan) else plan

    def _variant(self, plan: Plan, shape: BatchShape, sizes: Sizes) -> Plan:
        plan = self._knowing_lengths(plan, shape) if sizes.length else plan
        return self._plans.keeping(plan, sizes.keep_every)

    # Running

    def _run(self, plan: Plan, shape: BatchShape, inputs: _Inputs) -> Logs:
        """Runs the plan across replicas, and a smaller one each time that memory runs out."""
        planner, retry = self.planner, self.planner.retry
        sizes = self._sizes(plan, shape)
        variant = self._variant(plan, shape, sizes)
        with distribute.scope(self._strategy):
            tensors = inputs(variant.program.signature, sizes.rows)
            if not tf.executing_eagerly():
                return self._in_callers_graph(variant, sizes, tensors)
            snapshot = Snapshot(variant.program.written_early) if retry else None
            try:
                logs = self._on_plans(variant, shape, sizes, tensors)
            except tf.errors.OpError as error:
                if not (retry and snapshot and planner.budget and retry.may_help(error)):
                    raise
                snapshot.restore()
                failed = sizes._replace(rows=min(sizes.rows, shape.rows))
                planner.budget.lower(failed, self._estimator(plan, shape), _fewest_rows(shape))
                try:
                    self._sizes(plan, shape)
                except Refused:
                    raise auto.even_one_row(error) from error
            else:
                rows = min(planner.stated_size or shape.rows, shape.rows)
                planner.announce(sizes, rows, self.phase)
                return logs
        return self._run(plan, shape, inputs)

    def _on_plans(
        self, plan: Plan, shape: BatchShape, sizes: Sizes, tensors: Sequence[Input]
    ) -> Logs:
        """Runs the plan, and another each time that the batch breaks an assumption."""
        program, planner = plan.program, self.planner
        snapshot = Snapshot(program.written_before_checks) if program.assumptions else None
        if planner.retry:
            planner.retry.begin()
        try:
            logs = planner.functions.run(plan, sizes._replace(rows=sizes.rows or 1), tensors)
        except BaseException as error:
            for accumulator in self.accumulators:  # The loops have left their totals there.
                accumulator.reset()
            message = getattr(error, "message", "").replace("\\'", "'")
            for shape_error in filter(message.__contains__, program.shape_errors):
                raise Refused(shape_error) from error
            broken = assumptions.broken(message, program.assumptions)
            if not (snapshot and broken):
                raise
        else:
            shape.plan = weakref.ref(plan)
            return logs
        snapshot.restore()
        planner.messages.info(
            f"The plan took for granted that {broken.claim} (at {broken.place}), which this batch "
            "has shown to be wrong. Such batches run on another plan, and may take more memory.",
            broken.claim,
        )
        return self._on_plans(self._plans.without(plan, broken), shape, sizes, tensors)

    def _in_callers_graph(self, plan: Plan, sizes: Sizes, tensors: Sequence[Input]) -> Logs:
        if not (
            tf_internals.in_xla() and plan.program.has_lists and len(distribute.devices()) == 1
        ):
            return self.planner.functions.run(plan, sizes, tensors)
        self.planner.messages.notice(
            f"No memory is saved, because `{self.phase}_step` is called within your own function "
            "with `jit_compile=True`, and XLA cannot keep results between loops. Pass "
            "`jit_compile` to `compile` instead.",
            "unsplit",
        )
        return plan.program.function(*tensors)


class Planner(protocol.Planner):
    def __init__(self, model: keras.Model, settings: Settings, told: messages.Messages) -> None:
        super().__init__(model, settings, told, lambda: auto.free_memory(model.distribute_strategy))
        has_workers = distribute.has_workers(model.distribute_strategy)
        if settings.has_budget and has_workers and not settings.memory_limit:
            raise ValueError(
                '`micro_batch_size="auto"` alone is not safe on several workers, which may differ '
                "in the memory that they have left. Add `memory_limit`, or pass a number."
            )
        # A worker that started anew would leave the others waiting.
        self.retry = auto.Retry() if self.budget and not has_workers else None
        self.functions = Functions(model, settings.has_budget, self.retry)
        # For each phase, the numbers of its plans.
        self.numbers: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)


def _fewest_rows(shape: BatchShape) -> int:
    """Returns the smallest micro-batch. Held batches with several groups of rows stay whole."""
    signature = shape.signature
    is_one_piece = signature.is_held and (signature.is_by_batch or signature.group_count > 1)
    return shape.rows if is_one_piece else 1


def _cut(signature: Signature, tensors: Sequence[Input], size: int, host: str) -> list[list[Input]]:
    """Cuts a held batch into parts of so many rows."""
    (rows,) = signature.counts(tensors, lambda tensor: tensor.shape[0])
    with tf.device(host):
        spans = [(start, min(start + size, rows)) for start in range(0, rows, size)]
        return [batching.slice_rows(list(tensors), *span) for span in spans] or [list(tensors)]


def _written_before_updates(model: keras.Model, program: Program) -> list[tf.Variable]:
    """Returns what the plan may have changed if it fails before any update."""
    written = [program.captures[key] for key in sorted(program.written_captures)]
    written = [variable for variable in written if isinstance(variable, tf.Variable)]
    optimizers = model_state.objects_of_type(model, keras.Optimizer)
    by_updates = handle_ids(v for optimizer in optimizers for v in optimizer.variables)
    if by_updates & handle_ids(written):
        by_updates |= handle_ids(model.trainable_weights) - handle_ids(program.written_early)
    return [variable for variable in written if not handle_ids([variable]) & by_updates]
