"""Takes one of a model's steps through the phases.

One plan for any number of rows is tried first. A step that needs their number in Python, or holds
it as a constant, is planned for the batch at hand.
"""

import dataclasses
import functools
import math
from collections.abc import Container

import tensorflow as tf

from keras_accum._support import messages
from keras_accum.backend import protocol
from keras_accum.backend.protocol import Untraceable
from keras_accum.backend.tensorflow.classify import classifier, fixed_rows
from keras_accum.backend.tensorflow.classify.builder import Target
from keras_accum.backend.tensorflow.graph import places
from keras_accum.backend.tensorflow.graph.traced_ops import ConcreteFunction, nested_ops
from keras_accum.backend.tensorflow.runtime import distribute
from keras_accum.backend.tensorflow.schedule import peaks, scheduler
from keras_accum.backend.tensorflow.schedule.program import Program
from keras_accum.backend.tensorflow.steps.shares import BatchShape
from keras_accum.backend.tensorflow.steps.traces import Tracer
from keras_accum.backend.tensorflow.trace import tracing, views_first
from keras_accum.backend.tensorflow.trace.signature import DIFFERENT_ROWS, Signature
from keras_accum.plan import errors, sizes
from keras_accum.plan.assumptions import Assumption
from keras_accum.plan.report import LARGE, Reason

# A guess at the rows of a batch, within a `tf.function` that leaves them open.
_MANY_ROWS = 4096
# A plan for one number of rows is preferred only if its peak is under this share of the other's.
_WORTH_FIXING = 0.75


class Traced:
    """One trace of a step, of which several plans can be made.

    Args:
        signature: The batches to trace for, which include those of the shape.
        may_fix_rows: Whether to plan for a single number of rows where that only saves memory.

    Attributes:
        function: The traced step, or why there is none.
    """

    def __init__(
        self, tracer: Tracer, signature: Signature, shape: BatchShape, may_fix_rows: bool = True
    ) -> None:
        self._tracer, self._model, self.signature = tracer, tracer.model, signature
        self._totals, self._may_fix_rows = shape.totals, may_fix_rows
        self._replicas = self._model.distribute_strategy.num_replicas_in_sync
        self.function: ConcreteFunction = self._trace(signature)
        self._needs_rows = isinstance(self.function, Untraceable)
        if self._needs_rows:
            self.function = self._at_fixed_rows or self.function

    def views_first(self) -> frozenset[int]:
        """Returns the inputs whose rows lie on their second axis. Planning then starts anew."""
        signature = self.signature
        if self._replicas > 1 or signature.swapped or signature.is_held:
            return frozenset()
        return views_first.taken_apart(self.function, signature, self._totals)

    def planned(
        self,
        refused: Container[Assumption] = (),
        seed_offset: int = 0,
        keep_every: int | str | None = None,
    ) -> Program | Untraceable:
        self._keep_every = keep_every or self._tracer.settings.keeps[0]
        if self.signature.group_count > 1 and isinstance(self._at_fixed_rows, Untraceable):
            if self.signature.is_held:
                return self._at_fixed_rows
            received = " and ".join(f"{rows} rows" for rows in sorted(self._totals))  # type: ignore[type-var]
            message = f"{DIFFERENT_ROWS} Received: {received}."
            raise errors.Refused(message) from self._at_fixed_rows.error
        target = self._target(refused, seed_offset)
        fixed = dataclasses.replace(target, has_fixed_rows=True)
        if not self._needs_rows:
            try:
                program = self._program(target)
                if not self._goes_through_rows_in_python(program):
                    return self._or_fixed(program, fixed)
            except errors.ConstantRows as error:
                if isinstance(self._at_fixed_rows, Untraceable | None):
                    return Untraceable(error, error.place)
            self.function, self._needs_rows = self._at_fixed_rows, True
        return self._program(fixed)

    def _trace(
        self, signature: Signature, rows: int | None = None
    ) -> ConcreteFunction | Untraceable:
        return protocol.traced(lambda: self._tracer.trace(signature, rows), places.place_of_error)

    @functools.cached_property
    def _at_fixed_rows(self) -> ConcreteFunction | Untraceable | None:
        """The step as it is traced for this very batch, or None if its rows are not known."""
        if None in self._totals or not self._totals[0]:
            return None
        return self._trace(self.signature.at(self._totals), self._totals[0])

    def _target(self, refused: Container[Assumption], seed_offset: int) -> Target:
        rows = self._totals[0] or _MANY_ROWS
        return Target(
            self._replicas,
            tracing.uses_xla(self._model),
            distribute.has_workers(self._model.distribute_strategy),
            refused,
            seed_offset,
            rows,
            [total or rows for total in self._totals[1:]],
            is_held=self.signature.is_held,
        )

    def _program(self, target: Target) -> Program:
        with messages.blaming_us(errors.Refused, errors.ConstantRows):
            classified = classifier.classify(self.function, self.signature, target)
            if _has_large_pair(classified):  # It may follow from a small one that was left whole.
                target = dataclasses.replace(target, cuts_all_pairs=True)
                classified = classifier.classify(self.function, self.signature, target)
            idle = list(self._tracer.idle.values())
            return scheduler.make_program(classified, self._keep_every, idle)

    def _goes_through_rows_in_python(self, program: Program) -> bool:
        """Whether the step picks single rows, and may pick others once it knows their number.

        Code such as Keras's `elastic_transform` takes an unknown number of rows to be 1.
        """
        picks = (note for note in program.notes if note.kind == Reason.WHOLE)
        if not any(_picks_a_row(note.op) and note.values[0].axis == 0 for note in picks):
            return False
        if isinstance(self._at_fixed_rows, Untraceable | None):
            return False
        general, fixed = (
            sum(map(_picks_a_row, nested_ops(f.graph.get_operations())))
            for f in (self.function, self._at_fixed_rows)
        )
        return self._totals[0] == 1 or fixed > general

    def _or_fixed(self, program: Program, fixed: Target) -> Program:
        """Returns a plan for this number of rows alone in its place, if that saves much more."""
        whole = {note.op for note in program.notes if note.kind == Reason.WHOLE}
        # Every constant is a multiple of one row, and one row has nothing to cut.
        is_known = None not in self._totals and self._may_fix_rows and fixed.rows > 1
        if not (is_known and fixed_rows.may_help(program.calls, whole, fixed.rows)):
            return program
        other = self._program(fixed)
        ours, theirs = (
            sum(tensor.size for tensor in peaks.planned(each, fixed.rows, 1).tensors)
            for each in (other, program)
        )
        return other if ours < _WORTH_FIXING * theirs else program


def _picks_a_row(op: tf.Operation | None) -> bool:
    """Whether it takes one entry of the first axis, from a tensor that is no list of sizes."""
    is_slice = op is not None and op.type == "StridedSlice" and op.inputs[0].shape.rank != 1
    return bool(op and is_slice and op.get_attr("shrink_axis_mask") & 1)


def _has_large_pair(step: classifier.Classified) -> bool:
    """Whether a step in which some pairs were too small to cut runs a large one whole."""
    values = [v for note in step.notes if note.kind == Reason.WHOLE for v in note.values]
    pairs = [value for value in values if sizes.axes_of_rows(value.shape or ()) > 1]
    return step.most_rows < math.inf and any(v.bytes(step.target.rows) >= LARGE for v in pairs)
