"""Runs a step on all rows of a window at once, by the backend's plan."""

import contextlib
import functools
from collections.abc import Sequence

import keras
from keras import ops

from keras_accum._support import batches, hooks, keras_internals
from keras_accum._support.aliases import Data, Logs, Step, Tensor, Variable
from keras_accum.backend import backend
from keras_accum.backend.protocol import Planned, PlannedStep, Sketch, Untraceable
from keras_accum.layers import marks
from keras_accum.plan import outline
from keras_accum.plan.errors import Refused
from keras_accum.plan.report import PlanReport
from keras_accum.statistics.norm_layers import batch_norms
from keras_accum.training import constants, methods, stacking
from keras_accum.training.frames import FoldingFrames
from keras_accum.training.phase import Phase
from keras_accum.window.accumulator import Accumulator


class LargeBatch:
    """One step on whole windows. Within it each `apply` updates at once.

    Args:
        step: The step as it is written.
        is_eager: Whether its Python must run anew for each window.

    Attributes:
        accepted: The report on the last plan that has passed the checks here.
    """

    def __init__(self, phase: Phase, step: Step, is_eager: bool) -> None:
        model, settings, name = phase.model, phase.settings, phase.name
        self._model, self._settings, self._phase = model, settings, phase
        self._as_written, self._is_eager = step, is_eager
        # In split mode, any other wrapper keeps a window of its own.
        main = list(filter(None, [methods.main_accumulator(model)]))
        accumulators = main if settings.split else methods.accumulators(model)
        self._accumulators = accumulators if name == "train" else []
        self._folding = FoldingFrames(model, name, self._step)
        self._plans = backend.planned_step(
            phase.planner(), name, self._folding, self._accumulators, is_eager
        )
        self.accepted: PlanReport | None = None
        self._constants: dict[int, list[outline.HardCodedNumber]] = {}
        if settings.split:
            _check_layers(model)

    def plan_batch(self, data: Data) -> Planned:
        """Returns the run of a batch that is a whole window."""
        planned = self._prepared().for_batch(data)
        if isinstance(planned, Untraceable):
            return self._unplanned(planned, backend.pieces(self._model, data))
        if self.accepted is None and self._phase.name == "train" and not self._settings.has_budget:
            self._tell_if_uncut(backend.pieces(self._model, data))
        return self._accept(planned)

    def plan_window(self, pieces: Sequence[Data]) -> Planned:
        """Returns the run of held batches."""
        is_by_batch = self.stacking.is_by_batch(pieces)
        planned = self._prepared(batches.differ_in_length(pieces)).for_window(pieces, is_by_batch)
        is_stuck = isinstance(planned, Planned) and planned.needs_stacking and not is_by_batch
        if (
            is_stuck
            and batches.differ_in_length(pieces)
            and not self.stacking.why_not_apart(pieces)
        ):
            planned = self._plans.for_window(pieces, is_by_batch := True)
        if isinstance(planned, Untraceable):
            if len(pieces) > 1 and isinstance(self._sketch(pieces[0]), Sketch):
                raise _fails_when_stacked(planned, pieces, is_by_batch) from planned.error
            return self._unplanned(planned, pieces)
        if self._settings.hold_batches == "auto" and not is_by_batch:
            of_piece = functools.partial(self._constants_at_any_rows, pieces[0])
            constants.check_rows(self._model, pieces, planned.constants(), of_piece)
        return self._accept(planned)

    def explain(self, data: Data) -> PlanReport | Untraceable:
        return self._prepared().explain(data)

    def _prepared(self, lengths_differ: bool = False) -> PlannedStep:
        if self._settings.has_budget or lengths_differ:
            self._folding.prove()
        return self._plans

    @functools.cached_property
    def stacking(self) -> stacking.Stacking:
        return stacking.Stacking(self._phase, self._step)

    def _accept(self, planned: Planned) -> Planned:
        if planned.report and planned.report is not self.accepted:
            if backend.runtime(self._model).replicas_in_all > 1:
                constants.check_replicas(self._model, planned.constants())
            # A plan that has been chosen to fit leaves no memory to act on.
            of_memory = () if self._settings.has_budget else planned.report.memory_notices()
            for key, text in (*of_memory, *planned.report.time_notices()):
                self._phase.messages.notice(text, key)
            if self._is_eager:
                self._phase.messages.notice(
                    f"`{self._phase.name}_step` runs eagerly, so it is traced anew for each batch, "
                    "which is slow. For speed, use `fit` without `run_eagerly`."
                )
            self.accepted = planned.report
        return planned

    def _tell_if_uncut(self, pieces: Sequence[Data]) -> None:
        """Looks at the first batch alone, since a short last one need not be cut."""
        size, rows = self._settings.micro_batch_size, batches.row_counts(pieces)
        if isinstance(size, int) and None not in rows and 0 < max(rows, default=0) <= size:
            self._phase.messages.notice(
                f"`micro_batch_size={size}` saves no memory, because a device gets only "
                f"{max(rows)} rows of the batch. Give `fit` the large batch."
            )

    def _sketch(self, piece: Data, copies: int = 1) -> Sketch | Untraceable:
        return backend.sketch(self._model, self._step, piece, copies)

    def _constants_at_any_rows(self, piece: Data) -> list[outline.HardCodedNumber]:
        """Returns the constants that do not change with the rows. On JAX a count of rows does."""
        if (rows := batches.count_rows(piece)) not in self._constants:
            sketches = [s for s in map(self._sketch, [piece] * 2, (2, 3)) if isinstance(s, Sketch)]
            of_each = [set(outline.constants(sketch.outline())) for sketch in sketches]
            self._constants[rows] = list(set.intersection(*of_each)) if of_each else []
        return self._constants[rows]

    def _step(self, data: Data) -> Logs:
        with contextlib.ExitStack() as stack:
            for accumulator in self._accumulators:
                update = functools.partial(self._update, accumulator)
                stack.enter_context(accumulator.redirected(update))
            if self._settings.whole_batch_loss:
                loss = marks.whole_batch(lambda original, *args, **kw: original(*args, **kw))
                stack.enter_context(hooks.intercept(self._model, "compute_loss", loss))
            return self._dropping_statistics(data)

    def _update(
        self,
        accumulator: Accumulator,
        gradients: Sequence[Tensor],
        variables: Sequence[Variable],
        weight: Tensor | None,
    ) -> None:
        if self._settings.sums_embeddings:
            gradients = list(map(accumulator.runtime.dense, gradients))
        accumulator.update_now(gradients, variables, weight)

    def _dropping_statistics(self, data: Data) -> Logs:
        """Runs the step, and puts the moving statistics back if its update was dropped."""
        main = methods.main_accumulator(self._model)
        if not (main in self._accumulators and main and main.guarded()):
            return self._as_written(data)
        layers = [layer for layer in batch_norms(self._model) if layer.trainable]
        variables = [variable for layer in layers for variable in layer.non_trainable_weights]
        skipped, *before = map(main.runtime.read, [main.skipped, *variables])
        logs = self._as_written(data)
        was_dropped = main.runtime.read(main.skipped) > skipped
        for variable, old in zip(variables, before, strict=True):
            variable.assign(ops.where(was_dropped, old, main.runtime.read(variable)))
        return logs

    def _unplanned(self, why: Untraceable, pieces: Sequence[Data]) -> Planned:
        """Returns the step's run on the whole batch, as it is written."""
        cause = type(why.error).__name__
        problem = f"`{self._phase.name}_step` cannot be traced at {why.place} ({cause})"
        advice = (
            f"Use `keras.ops.cond` for an `if` on tensors, and put NumPy code into "
            f"{backend.python_callback} within a function that is marked `keras_accum.row_wise`. "
            f"Or feed small batches with `accumulation_steps`, and {stacking.STREAM_INSTEAD}."
        )
        if self._settings.memory_limit:
            raise Refused(
                f"{problem}, so no plan can keep to `memory_limit`. {advice}"
            ) from why.error
        if backend.runtime(self._model).replicas_in_all > 1 or batches.differ_in_length(pieces):
            raise Refused(
                f"{problem}, so it needs the whole batch on one device and in one length. {advice}"
            ) from why.error

        def run() -> Logs:
            whole = backend.as_tensors(batches.stacked(pieces, backend.concatenate))
            logs = backend.compiled(self._model, self._phase.name, self._step, is_eager=True)(whole)
            self._phase.messages.notice(
                f"{problem}, so it runs on the whole batch and no memory is saved. {advice}",
                "no trace",
            )
            return logs

        model = self._model
        return Planned(run, None, [*model.non_trainable_variables, *model.metrics_variables])


def _fails_when_stacked(why: Untraceable, pieces: Sequence[Data], is_by_batch: bool) -> Refused:
    if is_by_batch and not batches.differ_in_length(pieces):
        return Refused(
            f"The model runs on each batch of this window by itself, but the code at {why.place} "
            f"needs their inputs together, or knows their rows. Change that, or "
            f"{stacking.STREAM_INSTEAD}."
        )
    if not batches.differ_in_length(pieces):
        return stacking.two_readings(batches.most_rows(pieces[0]), why.place)
    return Refused(
        f"The batches of this window differ in length, and the code at {why.place} needs to know "
        f"that length or their rows. Pad all batches to one length, or {stacking.STREAM_INSTEAD}."
    )


def _check_layers(model: keras.Model) -> None:
    for layer in keras_internals.all_layers(model):
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            raise Refused(
                f"Layer '{layer.name}' is stateful: it holds a state for each row of the batch, so "
                "the batch cannot be split. Use `stateful=False` and pass `initial_state`, or "
                "feed smaller batches with `accumulation_steps`."
            )
