"""Split: `fit` feeds the large batch, and one step cuts it up and updates."""

import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_accum import _distribute, _internals, _state, _tensors
from keras_accum.optimizer import AccumulatingOptimizer, accumulator_of
from keras_accum.optimizer.window import read
from keras_accum.plan import findings
from keras_accum.plan.emit import emit
from keras_accum.plan.inputs import Signature
from keras_accum.plan.program import Program
from keras_accum.settings import Settings
from keras_accum.steps import planned, runner, shares
from keras_accum.steps.auto import AutoSize
from keras_accum.steps.plain.loop import PlainLoop
from keras_accum.steps.step import Run, Step, is_keras, running
from keras_accum.steps.weighted.logs import LossLog


class Split(Step):
    def __init__(self, model: keras.Model, settings: Settings) -> None:
        super().__init__(model, settings)
        self.auto = AutoSize() if settings.micro_batch_size == "auto" else None
        self._plain: PlainLoop | None = None
        self._by_hand: dict[Hashable, tuple[Any, _Batches]] = {}

    @property
    def size(self) -> Any:
        """The rows of a micro-batch. None stands for a replica's whole share."""
        return self.auto.limit if self.auto else self.settings.micro_batch_size

    def after_loops(self) -> Any:
        return self.auto.after_loops() if self.auto else tf.no_op()

    def logs(self) -> list[LossLog]:
        return [self._plain.log] if self._plain else []

    def function(self, phase: str) -> Run:
        batches = _Batches(self, phase, getattr(self.model, f"{phase}_step"))
        if phase == "predict":
            return lambda data: runner.joined([batches.run(batch) for batch in data])
        run = runner.on_iterator(batches.run, self.model.steps_per_execution)
        started: weakref.WeakSet[Any] = weakref.WeakSet()

        def from_iterator(iterator: Any) -> Any:
            if iterator not in started:
                started.add(iterator)
                self._apply_open_window(phase)
            return run(iterator)

        return from_iterator

    def run(self, phase: str, method: Run, data: Any) -> Any:
        """For a step that is called by hand."""
        data = _tensors.convert(data)
        _distribute.once(self._apply_open_window, phase)
        if not tf.executing_eagerly():
            return _Batches(self, phase, method).on_replica(data)
        # Eager code expects what it has changed since the last call to count.
        key = phase, getattr(method, "__func__", method)
        state, batches = self._by_hand.get(key, (None, None))
        if batches is None or state != _settings_of_layers(self.model):
            batches = _Batches(self, phase, method, is_by_hand=True)
        result = batches.on_replica(data) if _distribute.active() else batches.run(data)
        self._by_hand[key] = _settings_of_layers(self.model), batches
        return result

    def _apply_open_window(self, phase: str) -> None:
        """One that was loaded from another mode. The plan's sums need its room."""
        if phase != "train" or not isinstance(self.optimizer, AccumulatingOptimizer):
            return
        accumulator = accumulator_of(self.optimizer)
        if not tf.executing_eagerly():
            if accumulator.built:  # A failed call that was made by hand has left its sums.
                tf.cond(
                    accumulator.window.pending > 0, self.optimizer.flush, accumulator.window.clear
                )
        elif read(accumulator.window.pending):
            self.optimizer.flush()

    def abandon(self, phase: str) -> None:
        """Drops what a failed step had added."""
        with _distribute.scope(self.model.distribute_strategy):
            if phase == "train" and isinstance(self.optimizer, AccumulatingOptimizer):
                accumulator_of(self.optimizer).reset()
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
            self.tell_of_pooling(plain.norms)
            return logs

        with running(self.model, inherited):
            return method(data)


def _settings_of_layers(model: keras.Model) -> list[Any]:
    layers = _internals.all_layers(model)
    plain = bool | int | float | str
    own = [(k, v) for layer in layers for k, v in vars(layer).items() if isinstance(v, plain)]
    return [*own, *(variable.trainable for variable in model.weights)]


class _Batches:
    """Runs one method on batch after batch, with as few plans as their shapes allow."""

    def __init__(self, step: Split, phase: str, method: Run, is_by_hand: bool = False) -> None:
        self.is_by_hand = is_by_hand
        self.step, self.model, self.phase, self.method = step, step.model, phase, method
        self.programs: list[Program] = []
        # Why there is no plan, if there is none.
        self.reason: str | None = None
        self._functions: dict[int, Any] = {}
        self._plain: tuple[Any, Run] | None = None
        self._reader = shares.Reader(self.model.distribute_strategy, self._program_for)

    def _program_for(self, signature: Signature, rows: int | None) -> Program | None:
        if self.reason:
            return None
        for program in self.programs:
            if program.signature.serves(signature):
                break
        else:
            for earlier in self.programs:
                signature = earlier.signature.widened(signature)
            try:
                program = planned.make(
                    self.model, self.step.settings, self.phase, self.method, signature, rows
                )
            except planned.NoPlan as reason:
                self.reason = str(reason)
                return None
            self.programs.append(program)
        found = findings.Findings(self.model, program, rows)
        self.step.tell_of_pooling(found.pooled if self.phase == "train" else [])
        for key, text in found.notices():
            self.step.messages.notice(text, key)
        return program

    def run(self, data: Any, from_replicas: bool = False) -> Any:
        """Eagerly, across replicas."""
        program, tensors, rows = self._reader.read(data, from_replicas)
        if program is None:
            attempt = functools.partial(self._plainly, data)
            back_up: Any = lambda: _state.Rollback(self.model, self.model.non_trainable_variables)  # noqa: E731
        else:
            attempt = functools.partial(self._planned, program, tensors, rows)
            back_up = lambda: _state.Backup(program.written_early())  # noqa: E731

        def guarded() -> Any:
            try:
                return attempt()
            except BaseException:
                self.step.abandon(self.phase)
                raise

        return self.step.auto.run(guarded, back_up, rows) if self.step.auto else guarded()

    def _planned(self, program: Program, tensors: Sequence[Any], rows: int) -> Any:
        if id(program) not in self._functions:
            self._functions[id(program)] = self._function(program)
        if program.in_xla and isinstance(self.step.optimizer, AccumulatingOptimizer):
            accumulator_of(self.step.optimizer).look_now_and_then()
        size = [tf.constant(max(self.step.size or rows, 1))] if self.step.auto else []
        return self._functions[id(program)](*tensors, *size)

    def _function(self, program: Program) -> Any:
        """One for any number of rows, and under "auto" for any size of micro-batch."""
        specs, strategy = program.signature.specs, self.model.distribute_strategy

        def step(*tensors: Any) -> Any:
            own = [
                tensors[i * len(specs) :][: len(specs)] for i in range(len(_distribute.devices()))
            ]
            size = tensors[-1] if self.step.auto else self.step.size
            return program.pack(emit(program, own, size, self.step.after_loops))

        with _distribute.scope(strategy):
            arguments = [
                *specs * len(_distribute.devices()),
                *[tf.TensorSpec((), "int32")] * bool(self.step.auto),
            ]
            return tf.function(step, autograph=False).get_concrete_function(*arguments)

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
            )
            self._plain = step.size, function
        result = self._plain[1](data)
        self._tell_why()
        return result

    def _tell_why(self) -> None:
        if self.step.settings.split:
            self.step.messages.notice(
                f"`{self.phase}_step` has no plan, because {self.reason}. It runs as one loop, "
                "which takes all but Keras's own losses for means over rows and runs each layer "
                "on each micro-batch. `keras_accum.verify` tells whether that is exact.",
                ("no plan", self.phase),
            )

    def on_replica(self, data: Any) -> Any:
        """Within the caller's own `tf.function` or `strategy.run`."""

        def across_replicas(data: Any) -> Any:
            program, tensors, _ = self._reader.read(data, from_replicas=True)
            if program is None:
                return None
            if tf.executing_eagerly():
                return (self.run(data, from_replicas=True),)
            width = len(program.signature.specs)
            own = [tensors[i * width :][:width] for i in range(len(_distribute.devices()))]
            return (program.pack(emit(program, own, self.step.size, self.step.after_loops)),)

        if found := _distribute.once(across_replicas, data):
            return shares.own_rows(found[0], data) if self.phase == "predict" else found[0]
        result = self.step.plainly(self.method, data)
        self._tell_why()
        return result
