"""Runs each batch on a plan, on another if that fails, or on the plain loop."""

import collections
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_accum._support import keras_internals, messages
from keras_accum._support.aliases import Run
from keras_accum._support.settings import Settings
from keras_accum.backend.tensorflow.emit.emitter import emit
from keras_accum.backend.tensorflow.runtime import batching, distribute, tf_internals
from keras_accum.backend.tensorflow.runtime.snapshot import Snapshot
from keras_accum.backend.tensorflow.schedule.program import Program
from keras_accum.backend.tensorflow.steps import runner
from keras_accum.backend.tensorflow.steps.plain.loop import PlainLoop
from keras_accum.backend.tensorflow.steps.split import shares
from keras_accum.backend.tensorflow.steps.split.auto import AutoSize
from keras_accum.backend.tensorflow.steps.split.plans import Plan, Plans
from keras_accum.backend.tensorflow.steps.split.probe import Probe
from keras_accum.backend.tensorflow.steps.weighing.logs import LossLog
from keras_accum.models.step import Step, has_own_step, is_keras, running
from keras_accum.plan import assumptions
from keras_accum.plan.errors import NoPlan, Refused, ViewsFirst


class Split(Step):
    """The mode of `micro_batch_size`."""

    def __init__(self, model: keras.Model, settings: Settings) -> None:
        super().__init__(model, settings)
        is_auto = settings.micro_batch_size == "auto"
        if is_auto and distribute.has_workers(model.distribute_strategy):
            raise ValueError(
                '`micro_batch_size="auto"` is not safe on several workers: one that runs out of '
                "memory would leave the others waiting. Find the size on one, and pass the number."
            )
        self.auto = AutoSize() if is_auto else None
        self._plain: PlainLoop | None = None
        self._by_hand: dict[Hashable, tuple[Any, Batches]] = {}
        # For each phase, the numbers of its plans.
        self.numbers: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
        self.probe = Probe(self)

    @property
    def size(self) -> Any:
        """The rows of a micro-batch. None stands for a replica's whole share."""
        return self.auto.limit if self.auto else self.settings.micro_batch_size

    @property
    def micro_batch_size(self) -> int | None:
        return self.size or (self.auto.chosen if self.auto else None)

    def after_loops(self) -> Any:
        return self.auto.after_loops() if self.auto else tf.no_op()

    def logs(self) -> list[LossLog]:
        return [self._plain.log] if self._plain else []

    def function(self, phase: str) -> Run:
        batches = Batches(self, phase, getattr(self.model, f"{phase}_step"))
        if phase == "predict":
            return lambda data: runner.joined([batches.run(batch) for batch in data])
        at_start = lambda *_: self._apply_open_window(phase)  # noqa: E731
        return runner.on_iterator(batches.run, self.model.steps_per_execution, at_start=at_start)

    def run(self, phase: str, method: Run, data: Any) -> Any:
        """Runs a step that the user has called by hand."""
        data = batching.as_tensors(data)
        distribute.once(self._apply_open_window, phase)
        if not tf.executing_eagerly():
            return Batches(self, phase, method, is_by_hand=True).on_replica(data)
        # Eager code expects what it has changed since the last call to count. An own step is
        # traced for each call, and Keras's whenever a layer's settings have changed.
        key = phase, getattr(method, "__func__", method)
        is_own = has_own_step(self.model, phase)
        state, batches = self._by_hand.get(key, (None, None))
        if batches is None or not (is_own or state == _settings_of_layers(self.model)):
            batches = Batches(self, phase, method, is_by_hand=True)
        result = batches.on_replica(data) if distribute.active() else batches.run(data)
        self._by_hand[key] = _settings_of_layers(self.model), batches
        return result

    def _apply_open_window(self, phase: str) -> None:
        """Applies a window that was loaded from another mode, since the plan needs its buffers."""
        if phase != "train" or not (accumulator := self.accumulator):
            return
        if not tf.executing_eagerly():
            if accumulator.built:  # A failed call that was made by hand has left its sums.
                tf.cond(
                    accumulator.window.pending > 0, self.optimizer.flush, accumulator.window.clear
                )
        elif int(self.optimizer.pending_steps):
            self.optimizer.flush()

    def abandon(self, phase: str) -> None:
        """Drops what a failed step had added."""
        with distribute.scope(self.model.distribute_strategy):
            if phase == "train" and self.accumulator:
                self.accumulator.reset()
            for log in self.logs():
                log.reset()

    def plainly(self, method: Run, data: Any) -> Any:
        """Runs a step that has no plan, on each replica."""
        if self._plain is None:
            size = functools.partial(getattr, self, "size")
            self._plain = PlainLoop(
                self.model, self.settings, self.messages, size, self.after_loops
            )
        plain = self._plain

        def inherited(phase: str, run: Run, data: Any) -> Any:
            with running(self.model):
                if phase == "predict":
                    return plain.predict(run, data)
                if phase == "test":
                    return plain.test(data) if is_keras(run, phase) else plain.test_with(run, data)
                logs = plain.train(data)
            self.probe.note(data)
            self.tell_of_pooling(layer.name for layer in plain.norms)
            return logs

        with running(self.model, inherited), self.warning_of_marks():
            return method(data)


def _settings_of_layers(model: keras.Model) -> list[Any]:
    layers = keras_internals.all_layers(model)
    plain = bool | int | float | str
    own = [(k, v) for layer in layers for k, v in vars(layer).items() if isinstance(v, plain)]
    return [*own, *(variable.trainable for variable in model.weights)]


class Batches:
    """Runs one method on batch after batch, with as few plans as their shapes allow."""

    def __init__(self, step: Split, phase: str, method: Run, is_by_hand: bool = False) -> None:
        self.is_by_hand = is_by_hand
        self.step, self.model, self.phase, self.method = step, step.model, phase, method
        is_traced = not tf.executing_eagerly()
        # The caller's own graph draws the same numbers however often it is traced, as in Keras.
        numbers = itertools.count() if is_traced and is_by_hand else step.numbers[phase]
        is_eager = self.model.run_eagerly or (is_by_hand and not is_traced)
        is_eager = is_eager and has_own_step(self.model, phase)
        self._plans = Plans(step, phase, method, numbers, is_eager and not is_traced)
        self._plain: tuple[Any, Run] | None = None
        self._reader = shares.Reader(self.model.distribute_strategy)

    def run(self, data: Any) -> Any:
        """Runs one batch. It is called eagerly, across replicas."""
        batch, plan = self._read(data)
        if plan:
            return self._on_plans(plan, batch)
        take_snapshot = lambda: Snapshot(self.model.non_trainable_variables, self.model)  # noqa: E731
        result = self._attempt(
            functools.partial(self._plainly, data), take_snapshot, batch.layout.rows
        )
        self._tell_why(batch)
        return result

    def _read(self, data: Any, from_replicas: bool = False) -> tuple[shares.Batch, Plan | None]:
        batch = self._reader.read(data, from_replicas)
        try:
            return batch, self._plans.first(batch.layout)
        except ViewsFirst as found:
            (self._reader.swapped,) = found.args
        return self._read(data, from_replicas)

    def first_plan(self, layout: shares.Layout) -> Plan:
        """Returns the plan to try first on such a batch, or raises `NoPlan`."""
        if plan := self._plans.first(layout):
            return plan
        raise NoPlan(str(self._plans.obstacle))

    def run_plan(self, plan: Plan, batch: shares.Batch) -> Any:
        """Runs a batch that has been read already, or writes its run into the caller's graph."""
        if tf.executing_eagerly():
            return self._on_plans(plan, batch)
        return self._emit(plan.program, batch.tensors, self.step.size)

    def _attempt(self, run: Callable[[], Any], take_snapshot: Callable[[], Any], rows: int) -> Any:
        def guarded() -> Any:
            try:
                return run()
            except BaseException:
                self.step.abandon(self.phase)
                raise

        return self.step.auto.run(guarded, take_snapshot, rows) if self.step.auto else guarded()

    def _on_plans(self, plan: Plan, batch: shares.Batch) -> Any:
        """Runs the plan, and another each time that the batch breaks an assumption."""
        program, layout = plan.program, batch.layout
        snapshot = Snapshot(program.written_before_checks) if program.assumptions else None
        run = functools.partial(self._planned, plan, batch)
        try:
            result = self._attempt(run, lambda: Snapshot(program.written_early), layout.rows)
        except tf.errors.OpError as error:
            broken = assumptions.broken(error.message, program.assumptions)
            if not (snapshot and broken):
                raise
        else:
            layout.plan = weakref.ref(plan)
            return result
        snapshot.restore()
        return self._on_plans(self._plans.without(plan, broken, layout), batch)

    def _planned(self, plan: Plan, batch: shares.Batch) -> Any:
        if plan.function is None:
            plan.function = self._function(plan.program)
        if plan.program.target.in_xla and self.step.accumulator:
            self.step.accumulator.look_now_and_then()
        rows = max(self.step.size or batch.layout.rows, 1)
        return plan.function(*batch.tensors, *[tf.constant(rows)] if self.step.auto else [])

    def _function(self, program: Program) -> Any:
        """Emits one function for any number of rows, and under "auto" for any size."""

        def step(*tensors: Any) -> Any:
            return self._emit(program, tensors, tensors[-1] if self.step.auto else self.step.size)

        with distribute.scope(self.model.distribute_strategy):
            arguments = [
                *program.signature.arguments() * len(distribute.devices()),
                *[tf.TensorSpec((), "int32")] * bool(self.step.auto),
            ]
            return tf.function(step, autograph=False).get_concrete_function(*arguments)

    def _emit(self, program: Program, tensors: Sequence[Any], size: Any) -> Any:
        width = len(program.signature.arguments())
        own = [tensors[i * width :][:width] for i in range(len(distribute.devices()))]
        with messages.blaming_us(Refused):
            return program.pack(emit(program, own, size, self.step.after_loops))

    def _unsplit(self, program: Program, batch: shares.Batch) -> Any:
        self.step.messages.notice(
            f"`{self.phase}_step` is called within your own function with `jit_compile=True`, and "
            "its plan keeps results between loops, which XLA cannot. So it runs on the whole batch "
            "at once. The result is the large batch's, but no memory is saved. Pass `jit_compile` "
            "to `compile` instead.",
            ("unsplit", self.phase),
        )
        return program.function(*batch.tensors)

    def _plainly(self, data: Any) -> Any:
        step = self.step
        if self._plain is None or self._plain[0] != step.size:
            # Each of exact mode's passes would be traced by itself.
            is_eager = self.model.run_eagerly or (step.settings.exact and self.phase == "train")
            body = functools.partial(step.plainly, self.method)
            function = runner.on_batch(
                self.model,
                body,
                is_eager=is_eager or self.is_by_hand,
                joins=self.phase == "predict",
                needs_shapes=self._plans.needs_rows,
            )
            self._plain = step.size, function
        return self._plain[1](data)

    def _tell_why(self, batch: shares.Batch) -> None:
        if self.step.settings.split and self._plans.obstacle:
            self.step.probe.tell(
                self.phase, self._plans.obstacle, self.method, batch, self.step.size
            )

    def on_replica(self, data: Any) -> Any:
        """Runs one batch within the caller's own `tf.function` or `strategy.run`."""

        def across_replicas(data: Any) -> Any:
            batch, plan = self._read(data, from_replicas=True)
            if plan is None:
                return lambda: self._tell_why(batch)
            if tf_internals.in_xla() and plan.program.has_lists and len(distribute.devices()) == 1:
                return (self._unsplit(plan.program, batch),)
            return (self.run_plan(plan, batch),)

        found = distribute.once(across_replicas, data)
        if isinstance(found, tuple):
            return shares.own_rows(found[0], data) if self.phase == "predict" else found[0]
        result = self.step.plainly(self.method, data)
        distribute.once(found)
        return result
