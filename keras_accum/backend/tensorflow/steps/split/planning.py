"""Takes one of a model's steps through the phases, and says why if it can have no plan.

One plan for any number of rows is tried first. A step that needs their number in Python, or holds
it as a constant, is planned for the batch at hand.
"""

import dataclasses
import functools
import math
from collections.abc import Container
from typing import Any

import keras
import tensorflow as tf

from keras_accum._support import messages
from keras_accum._support.aliases import Data
from keras_accum._support.settings import Settings
from keras_accum.backend.tensorflow.classify import classifier, fixed_rows
from keras_accum.backend.tensorflow.classify.builder import Target
from keras_accum.backend.tensorflow.graph import places
from keras_accum.backend.tensorflow.runtime import distribute
from keras_accum.backend.tensorflow.schedule import findings, peaks, scheduler
from keras_accum.backend.tensorflow.schedule.program import Program
from keras_accum.backend.tensorflow.steps.split.shares import Layout, Reader
from keras_accum.backend.tensorflow.steps.split.traces import Tracer
from keras_accum.backend.tensorflow.trace import tracing, views_first
from keras_accum.backend.tensorflow.trace.signature import DIFFERENT_ROWS, Signature
from keras_accum.plan import errors, sizes
from keras_accum.plan.assumptions import Assumption
from keras_accum.plan.errors import NoPlan, TwoReadings
from keras_accum.plan.report import LARGE, PlanReport, Reason

# A guess at the rows of a batch, within a `tf.function` that leaves them open.
_MANY_ROWS = 4096
# A plan for one number of rows is preferred only if its peak is under this share of the other's.
_WORTH_FIXING = 0.75


class Traced:
    """One trace of a step, of which several plans can be made.

    Making it raises `NoPlan`, `ViewsFirst`, or an error for a step that has no other path.

    Args:
        signature: The batches to trace for, which include those of the layout.
        is_tired: Whether enough plans have been made for single numbers of rows.

    Attributes:
        function: The traced step.
        needs_rows: Why it is traced for the layout's number of rows, if it is.
    """

    def __init__(
        self, tracer: Tracer, signature: Signature, layout: Layout, is_tired: bool = False
    ) -> None:
        self._tracer, self._model, self.signature = tracer, tracer.model, signature
        self._totals, self._is_tired = layout.totals, is_tired
        self._replicas = self._model.distribute_strategy.num_replicas_in_sync
        self.needs_rows: str | None = None
        self._fixed_error: Exception | None = None
        try:
            self.function = tracer.trace(signature)
        except (errors.Refused, NoPlan):
            raise
        except Exception as error:
            reason, has_plain_loop = places.why_untraceable(error), self._has_plain_loop(True)
            if not self._at_fixed_rows:
                # If the step fails on this very batch too, the error may be its own.
                cause = self._fixed_error or error
                is_excused = has_plain_loop or signature.is_held or self._model.run_eagerly
                if not (is_excused or _is_about_values(cause)):
                    raise cause from None
                raise self._without_plan(reason, has_plain_loop) from error
            self.function, self.needs_rows = self._at_fixed_rows, reason
        may_swap = self._replicas == 1 and not (signature.swapped or signature.is_held)
        if may_swap and (found := views_first.taken_apart(self.function, signature, self._totals)):
            raise errors.ViewsFirst(found)
        if signature.group_count > 1 and None not in self._totals and not self._at_fixed_rows:
            received = " and ".join(f"{rows} rows" for rows in sorted(self._totals))  # type: ignore[type-var]
            raise errors.Refused(f"{DIFFERENT_ROWS} Received: {received}.") from self._fixed_error

    def planned(
        self, refused: Container[Assumption] = (), seed_offset: int = 0, is_first: bool = True
    ) -> Program:
        """Makes one plan. It raises `NoPlan`, or an error for a step that has no other path.

        Once a step has run as the large batch's, it cannot go over to the plain loop. So only the
        plan that `is_first` may leave it to that.
        """
        has_plain_loop = is_first and self._has_plain_loop(bool(self.needs_rows))
        target = self._target(refused, seed_offset, has_plain_loop)
        fixed = dataclasses.replace(target, has_fixed_rows=True)
        if not self.needs_rows:
            try:
                return self._or_fixed(self._program(self.function, target), fixed)
            except errors.MaybeConstantRows as error:
                raise (TwoReadings if self._at_fixed_rows else NoPlan)(str(error)) from error
            except errors.ConstantRows as error:
                if not self._at_fixed_rows:
                    raise self._without_plan(str(error), has_plain_loop) from error
                self.function, self.needs_rows = self._at_fixed_rows, str(error)
        if has_plain_loop and self._is_tired and self._fits_micro_batches:
            raise errors.PlainAtTheseRows(f"{self.needs_rows}, and batches have come in many sizes")
        program = self._program(self.function, fixed)
        if has_plain_loop:
            whole = findings.whole(self._model, program, target.rows)
            if (large := [f for f in whole if f.size >= LARGE]) and self._fits_micro_batches:
                raise errors.PlainAtTheseRows(
                    f"{self.needs_rows}, and then {large[0]} would run on all rows"
                )
        return program

    def _has_plain_loop(self, has_failed: bool) -> bool:
        return not self.signature.is_held and self._tracer.has_plain_loop(has_failed)

    def _target(self, refused: Container[Assumption], offset: int, has_plain_loop: bool) -> Target:
        size, strategy = self._tracer.settings.micro_batch_size, self._model.distribute_strategy
        rows = self._totals[0] or _MANY_ROWS
        return Target(
            self._replicas,
            tracing.uses_xla(self._model),
            distribute.has_workers(strategy),
            refused,
            offset,
            # A step that may be written for the plain loop may hold the size of its micro-batches.
            size if has_plain_loop and isinstance(size, int) and size > 1 else None,
            rows,
            [total or rows for total in self._totals[1:]],
            is_held=self.signature.is_held,
        )

    def _program(self, function: Any, target: Target) -> Program:
        with messages.blaming_us(errors.Refused, errors.ConstantRows):
            classified = classifier.classify(function, self.signature, target)
            if _has_large_pair(classified):  # It may follow from a small one that was left whole.
                target = dataclasses.replace(target, cuts_all_pairs=True)
                classified = classifier.classify(function, self.signature, target)
            idle = list(self._tracer.idle.values())
            return scheduler.make_program(classified, self._tracer.settings.keep_every, idle)

    def _or_fixed(self, program: Program, fixed: Target) -> Program:
        """Returns a plan for this number of rows alone in its place, if that saves much more."""
        whole = {note.op for note in program.notes if note.kind == Reason.WHOLE}
        is_known = None not in self._totals and not self._is_tired
        if not (is_known and fixed_rows.may_help(program.calls, whole, fixed.rows)):
            return program
        other = self._program(self.function, fixed)
        ours, theirs = (
            sum(tensor.size for tensor in peaks.planned(own, fixed.rows, 1).tensors)
            for own in (other, program)
        )
        return other if ours < _WORTH_FIXING * theirs else program

    @functools.cached_property
    def _at_fixed_rows(self) -> Any:
        """The step as it is traced for this very batch, or None if that fails."""
        if None in self._totals or not self._totals[0]:
            return None
        try:
            return self._tracer.trace(self.signature.at(self._totals), self._totals[0])
        except Exception as error:
            self._fixed_error = error
            return None

    @functools.cached_property
    def _fits_micro_batches(self) -> bool:
        """Whether the plain loop could run the step. It knows only rows that divide evenly."""
        size, rows = self._tracer.settings.micro_batch_size, self._totals[0] or 1
        size = min(size, rows) if isinstance(size, int) else rows
        if rows % size or len(self._totals) > 1 or self._replicas > 1:
            return False
        try:
            self._tracer.trace(self.signature.at([size]))
        except Exception:
            return False
        return True

    def _without_plan(self, reason: str, has_plain_loop: bool) -> Exception:
        if has_plain_loop or self.signature.is_held:
            return NoPlan(reason)
        return ValueError(
            f"`{type(self._model).__name__}.train_step` cannot be split, because {reason}. Take "
            "the number of rows from `keras.ops.shape(x)[0]` if it changes, use `keras.ops.cond` "
            "for an `if` on tensors, and put NumPy code into `tf.numpy_function`. Or feed "
            "micro-batches, with `accumulation_steps` in place of `micro_batch_size`."
        )


def _has_large_pair(step: classifier.Classified) -> bool:
    """Whether a step in which some pairs were too small to cut runs a large one whole."""
    values = [v for note in step.notes if note.kind == Reason.WHOLE for v in note.values]
    pairs = [value for value in values if sizes.axes_of_rows(value.shape or ()) > 1]
    return step.most_rows < math.inf and any(v.bytes(step.target.rows) >= LARGE for v in pairs)


def _is_about_values(error: BaseException) -> bool:
    """Whether a trace has failed because its tensors have no values."""
    return "symbolic" in str(error).lower() or isinstance(
        error, tf.errors.OperatorNotAllowedInGraphError
    )


def report_on_plan(model: keras.Model, settings: Settings, data: Data) -> PlanReport:
    """Plans `train_step` for this batch without running it. It raises as `Traced` does."""
    reader = Reader(None)
    with distribute.scope(model.distribute_strategy):
        tracer = Tracer(model, settings, "train", model.train_step, False)
        while True:
            layout = reader.read(data).layout
            try:
                program = Traced(tracer, layout.signature, layout).planned()
            except errors.ViewsFirst as found:
                (reader.swapped,) = found.args
            else:
                size = getattr(model, "micro_batch_size", None)
                return findings.report(model, program, layout.total, size)
