"""Tests once whether the plain loop is exact for a model, and tells the user what it finds.

The loop takes all but Keras's own losses for a mean over rows. So the rows of one micro-batch are
run whole and in two parts, and the gradients compared.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_accum._support import causes, keras_internals
from keras_accum._support.aliases import Run
from keras_accum._support.causes import Cause
from keras_accum.backend.tensorflow.runtime import batching, conditions
from keras_accum.backend.tensorflow.runtime.snapshot import Snapshot
from keras_accum.backend.tensorflow.steps.split.shares import Batch
from keras_accum.backend.tensorflow.steps.weighing import weighting
from keras_accum.backend.tensorflow.steps.weighing.terms import (
    Added,
    Loss,
    added_losses,
    restore_added_losses,
)
from keras_accum.models import comparing, model_state
from keras_accum.models.step import Step, has_own_step, running
from keras_accum.plan.errors import NoPlan, TwoReadings
from keras_accum.statistics.norm_layers import batch_norms

# Two parts may agree by chance, as when their masks let equally many entries through.
_TRIES = 3
# A difference is sure if it is this many times what rounding can explain.
_MARGIN = 10


class _Unknown(Exception):
    """Its argument says why the test cannot tell."""


class _Reached(Exception):
    """Stops a step of the user's own. Its argument is what that passes to the mixin's."""


class Probe:
    """Tells the user that a step has no plan, and whether that makes a difference."""

    def __init__(self, step: Step) -> None:
        self._step, self._model, self._settings = step, step.model, step.settings
        self._messages = step.messages
        self._data: Any = None
        self._is_done = False

    def note(self, data: Any) -> None:
        """Takes what the plain loop has trained on, which spares an eager step another call."""
        if tf.executing_eagerly() and self._data is None and not self._is_done:
            self._data = batching.as_tensors(data)

    def tell(self, phase: str, obstacle: NoPlan, method: Run, batch: Batch, size: Any) -> None:
        """Gives the notice or the warning, once. It is called across replicas after each step."""
        if phase == "train" and self._is_done:
            return
        opening = causes.no_plan(phase, obstacle)
        finding = "The result differs from the large batch's if such code couples rows."
        if phase == "train":
            self._step.obstacle = str(obstacle)
            layout, has_two_readings = batch.layout, isinstance(obstacle, TwoReadings)
            size = min(size or layout.rows, layout.rows or size or 0)
            try:
                differs = self._differs(method, batch, size, has_two_readings)
                finding = "A test on the first batch found no difference from the large batch."
            except _Unknown as reason:
                differs = has_two_readings and layout.total != size
                finding = f"{finding} Whether it does is not known, because {reason}."
            # The two readings are the same until a batch has several micro-batches.
            self._is_done, self._data = (
                differs or not has_two_readings or layout.total != size,
                None,
            )
            if differs:
                self._warn(opening, size, has_two_readings)
                return
        self._messages.notice(
            f"{opening} It runs as one loop, which runs each layer on each micro-batch and takes "
            f"all but Keras's own losses for means over rows. {finding}",
            ("no plan", phase),
        )

    def _warn(self, opening: str, size: int, has_two_readings: bool) -> None:
        if has_two_readings:
            text = (
                f"{opening} That number, {size}, is also `micro_batch_size`, so it is taken for "
                "the rows of a micro-batch. But the reshape is valid on the whole batch too, and "
                "the two readings give different results. To have the large batch's, choose "
                "another `micro_batch_size`. If the number means the rows, write "
                "`keras.ops.shape(x)[0]`."
            )
        else:
            fix = "" if self._settings.whole_batch_loss else _WHOLE_BATCH_LOSS
            text = (
                f"{opening} It runs as one loop over micro-batches, but a test shows that the "
                "model or its loss couples rows, so the update is not the large batch's. To give "
                "it a plan, take the number of rows from `keras.ops.shape(x)[0]`, and compile "
                f"without `run_eagerly`.{fix}"
            )
        if has_two_readings or not self._messages.warned:
            self._messages.warn(Cause(text))

    def _differs(self, method: Run, batch: Batch, size: int, has_two_readings: bool) -> bool:
        if not tf.executing_eagerly():
            raise _Unknown("it cannot be tested within your own `tf.function`")
        try:
            with self._without_a_trace() as has_drawn:
                data = self._data if self._data is not None else self._inputs(method, batch)
                rows = int(batching.count_rows(data))
                # A step that holds the size of a micro-batch cannot take a part of one.
                width = min(rows, 2 * size if has_two_readings else size)
                edge = size if has_two_readings else (width + 1) // 3
                if not 0 < edge < width:
                    raise _Unknown("there are too few rows for a test")
                starts = range(0, rows - width + 1, width)[:_TRIES]
                samples = [batching.slice_rows(data, start, start + width) for start in starts]
                return any(self._differs_on(sample, edge, width, has_drawn) for sample in samples)
        except _Unknown:
            raise
        except Exception as error:
            raise _Unknown(f"a test raised {type(error).__name__}") from error

    def _differs_on(self, data: Any, edge: int, rows: int, has_drawn: Any) -> bool:
        whole, tolerance = self._outcome([data], data), comparing.tolerance(self._model)
        parts = [batching.slice_rows(data, *edges) for edges in ((0, edge), (edge, rows))]
        if _distance(self._outcome(parts, data), whole) <= _MARGIN * tolerance:
            return False
        if has_drawn() or _distance(self._outcome([data], data), whole) > tolerance:
            raise _Unknown("the model draws random numbers")
        return True

    @contextlib.contextmanager
    def _without_a_trace(self) -> Iterator[Any]:
        """Changes no state. Yields a function that tells whether a seed would have moved."""
        model = self._model
        with contextlib.ExitStack() as stack:
            stack.callback(Snapshot(model_state.held(model, tf.Variable)).restore)
            stack.callback(restore_added_losses, model, added_losses(model))
            stack.enter_context(model_state.keeping_pythons_generators())
            stack.enter_context(conditions.for_comparing(model))
            # These couple rows in a way that the user has chosen.
            for layer in batch_norms(model):
                stack.enter_context(model_state.in_mode(layer, training=False))
            written = stack.enter_context(model_state.frozen(model_state.all_variables(model)))
            seeds = set(map(id, model_state.seeds(model)))
            yield lambda: not seeds.isdisjoint(map(id, written))

    def _inputs(self, method: Run, batch: Batch) -> Any:
        """Returns what the mixin's step gets of the first replica's share."""
        data = batch.layout.signature.pack(batch.tensors)

        def stop(phase: str, run: Run, data: Any) -> None:
            raise _Reached(data)

        if not has_own_step(self._model):
            return data
        try:
            with running(self._model, stop):
                method(data)
        except _Reached as reached:
            return batching.as_tensors(reached.args[0])
        raise _Unknown("the step did not call the mixin's")

    def _outcome(self, parts: Sequence[Any], whole: Any) -> list[list[np.ndarray]]:
        """Returns the gradient and the loss that the plain loop would make of these parts."""
        with tf.GradientTape() as tape:
            passes = list(map(self._forward, parts))
            if self._settings.whole_batch_loss:
                parts, passes = [whole], [_joined(passes, parts)]
            losses = []
            for data, (outputs, added) in zip(parts, passes, strict=True):
                restore_added_losses(self._model, added)
                losses.append(Loss(self._model, data, outputs, batching.count_rows(data), True))
            totals = tf.add_n(list(map(weighting.counts, losses)))
            once = tf.constant(1 / len(losses), "float64")
            total = tf.add_n([weighting.by_totals(loss, once, totals).objective for loss in losses])
        gradients = tape.gradient(total, self._model.trainable_weights)
        dense = [tf.convert_to_tensor(g).numpy() for g in gradients if g is not None]
        return [dense, [total.numpy()]]

    def _forward(self, data: Any) -> Any:
        x, _, _ = keras.utils.unpack_x_y_sample_weight(data)
        return keras_internals.call_model(self._model, x, True), added_losses(self._model)


_WHOLE_BATCH_LOSS = " If only the loss couples rows, `whole_batch_loss=True` is exact too."


def _joined(passes: Sequence[Any], parts: Sequence[Any]) -> Any:
    """Joins the outputs and the added losses of several parts, as if they were of one batch."""
    outputs, added = zip(*passes, strict=True)
    concat = lambda *leaves: tf.concat(leaves, 0)  # noqa: E731
    joined = batching.unpack(tf.nest.map_structure(concat, *map(batching.pack, outputs)))
    rows = [batching.count_rows(part) for part in parts]

    def combined(*items: Added) -> Added:
        terms = [weighting.portion(*pair, sum(rows)) for pair in zip(items, rows, strict=True)]
        return items[0]._replace(value=tf.add_n(terms))

    return joined, list(map(combined, *added))


def _distance(ours: Sequence[Any], reference: Sequence[Any]) -> float:
    """Returns the larger relative error, of the gradient or of the loss."""

    def norm(arrays: Any) -> float:
        return float(np.linalg.norm([np.linalg.norm(np.float64(array)) for array in arrays]))

    # A value near zero is a difference of larger ones, and rounds as those do.
    errors = [
        norm(map(np.subtract, own, theirs)) / max(norm(theirs), floor)
        for own, theirs, floor in zip(ours, reference, (1e-3, 0.1), strict=True)
    ]
    if not np.isfinite(errors).all():
        raise _Unknown("a test gave numbers that are not finite")
    return max(errors)
