"""Writes a plan into the function that runs it, and estimates what a run takes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_accum._support import messages
from keras_accum._support.aliases import Logs
from keras_accum.backend.tensorflow.emit.emitter import emit
from keras_accum.backend.tensorflow.graph.traced_ops import ConcreteFunction, bytes_of
from keras_accum.backend.tensorflow.runtime import distribute
from keras_accum.backend.tensorflow.runtime.batching import Input, RowCount
from keras_accum.backend.tensorflow.schedule import findings, peaks
from keras_accum.backend.tensorflow.schedule.program import Program
from keras_accum.backend.tensorflow.steps import within_rows
from keras_accum.backend.tensorflow.steps.auto import Retry
from keras_accum.backend.tensorflow.steps.plans import Plan
from keras_accum.backend.tensorflow.steps.shares import BatchShape
from keras_accum.plan.errors import Refused
from keras_accum.plan.fitting import Estimate, Sizes
from keras_accum.plan.report import PlanReport

# TensorFlow runs ops side by side, so a real peak can lie this much above their estimate. What the
# smallest micro-batch takes too is mostly kept between loops, and better known.
_MARGIN, _MARGIN_OF_LEAST = 0.35, 0.15
# A CPU's products pack copies of their weights, up to about the size of its caches.
_PACKED_COPIES, _MOST_PACKED = 3, 2**22


class Functions:
    """Runs the plans of one model. It is called across replicas.

    Args:
        has_budget: Whether sizes are chosen as the model runs. They are then arguments of the
            function, so that one graph serves all of them.
        retry: Is told when a run's loops have ended.
    """

    def __init__(self, model: keras.Model, has_budget: bool, retry: Retry | None) -> None:
        self._model, self._has_budget, self._retry = model, has_budget, retry

    def run(self, plan: Plan, sizes: Sizes, tensors: Sequence[Input]) -> Logs:
        """Runs the plan, or writes it into the caller's graph."""
        size = sizes.part or sizes.rows
        if not tf.executing_eagerly():
            return self._emit(plan.program, tensors, size or None, _bodies(plan.program, sizes))
        return self._written(plan, sizes)[0](*tensors, *[tf.constant(size)] * self._has_budget)

    def report(self, plan: Plan, shape: BatchShape, sizes: Sizes) -> PlanReport:
        """Reports on the plan. Where a row is cut, that takes the plans of its loops' bodies."""
        if not (sizes.length and sizes.part):
            return findings.report(self._model, plan.program, shape.total, sizes.rows)
        with distribute.scope(self._model.distribute_strategy), tf.init_scope():
            at_peaks = self._written(plan, sizes)[1].at_peaks(sizes.part)
        report = findings.report(self._model, plan.program, shape.total, 1, at_peaks)
        memory = dataclasses.replace(report.memory, within_row=(sizes.part, sizes.length))
        return dataclasses.replace(report, memory=memory)

    def estimate(self, plan: Plan, shape: BatchShape, sizes: Sizes) -> Estimate:
        program, memory = plan.program, self.report(plan, shape, sizes).memory
        # A batch that is not cut may be run as it is written.
        is_uncut = sizes.rows * program.target.replicas >= (shape.total or 1) and not sizes.length
        peak = max(memory.peak, memory.unsplit_peak * is_uncut)
        resident, workspace, _ = peaks.planned(program, shape.total or 1, 1)
        least = self.report(plan, shape, sizes._replace(rows=1, part=sizes.part and 1)).memory.peak
        certain = resident if sizes.length else resident + workspace
        weights = [bytes_of(capture) for capture in program.captures if capture.dtype.is_floating]
        packed = min(_PACKED_COPIES * max(weights, default=0), _MOST_PACKED)
        margin = _MARGIN * max(peak - least, 0) + _MARGIN_OF_LEAST * (min(peak, least) - certain)
        return Estimate(
            peak + packed + margin,
            resident,
            memory.largest,
            within_rows.lengths_to_cut(program) if sizes.rows == 1 and not sizes.length else (),
            any(loop.keeps for loop in program.loops),
        )

    def _written(self, plan: Plan, sizes: Sizes) -> tuple[ConcreteFunction, Any]:
        """Returns a function for any number of rows, and the bodies that it has been given."""
        key = (sizes.length, sizes.keep_every) if sizes.length else None
        if key not in plan.functions:
            program, bodies = plan.program, _bodies(plan.program, sizes)

            def step(*tensors: tf.Tensor) -> Logs:
                size = tensors[-1] if self._has_budget else sizes.rows
                return self._emit(program, tensors, size, bodies)

            arguments = [
                *program.signature.arguments() * len(distribute.devices()),
                *[tf.TensorSpec((), "int32")] * self._has_budget,
            ]
            function = tf.function(step, autograph=False).get_concrete_function(*arguments)
            plan.functions[key] = function, bodies
        return plan.functions[key]

    def _emit(
        self,
        program: Program,
        tensors: Sequence[Input],
        size: RowCount | None,
        bodies: within_rows.Bodies | None,
    ) -> Logs:
        """Writes the program. With `bodies`, `size` counts the positions within one row."""
        width = len(program.signature.arguments())
        shares = [tensors[i * width :][:width] for i in range(len(distribute.devices()))]
        if bodies:
            bodies.part, size = size, 1
        after_loops = self._retry.after_loops if self._retry else tf.no_op
        with messages.blaming_us(Refused):
            return program.pack(emit(program, shares, size, after_loops, bodies))


def _bodies(program: Program, sizes: Sizes) -> within_rows.Bodies | None:
    return within_rows.Bodies(program, sizes.length, sizes.keep_every) if sizes.length else None
