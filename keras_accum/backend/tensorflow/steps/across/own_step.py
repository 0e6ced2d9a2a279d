"""A user's own `train_step` across steps: it runs as written, and what it applies is weighed."""

import contextlib
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from keras_accum._support import hooks
from keras_accum.backend.tensorflow.runtime import batching, distribute
from keras_accum.backend.tensorflow.runtime.capture import Call, batch_norms, capture
from keras_accum.backend.tensorflow.steps.across.diagnosis import SAMPLES, Diagnosis
from keras_accum.backend.tensorflow.steps.weighing.terms import (
    ROWS,
    SUM,
    Measure,
    Term,
    keeping_added_losses,
    watching_losses,
)
from keras_accum.models.step import Run, wrappers
from keras_accum.optimizer import accumulator_of
from keras_accum.window.accumulator import Accumulator

if TYPE_CHECKING:
    from keras_accum.backend.tensorflow.steps.across.step import AcrossSteps


def train(step: "AcrossSteps", diagnosis: Diagnosis, method: Run, data: Any) -> Any:
    model, own = step.model, _OwnStep(step, diagnosis, batching.convert(data))
    with contextlib.ExitStack() as stack:
        stack.enter_context(keeping_added_losses(model))
        stack.enter_context(distribute.as_one_replica())
        stack.enter_context(watching_losses(model, own.measure))
        own.calls = stack.enter_context(
            capture(batch_norms(model), out_of_reach=step.messages.warn)
        )
        for accumulator in map(accumulator_of, wrappers(model)):
            receive = functools.partial(own.receive, accumulator)
            stack.enter_context(hooks.intercept(accumulator, "receive", receive))
        logs = method(data)
    own.finish()
    return logs


class _OwnStep:
    """One replica's run of the step.

    The first optimizer that it uses pools the moments. Its update commits those of the calls so
    far, and `finish` those of the later ones.
    """

    def __init__(self, step: "AcrossSteps", diagnosis: Diagnosis, data: Any) -> None:
        self.step, self.diagnosis, self.data = step, diagnosis, data
        self.graph = tf.compat.v1.get_default_graph()
        self.calls: list[Call] = []
        self._terms: list[Term] = []
        self._applies = self._terms_used = self._calls_used = self._rows_used = 0
        self._host: Accumulator | None = None

    def measure(self, *args: Any, **kwargs: Any) -> tf.Tensor:
        def note(term: Term) -> None:
            # A count from within the step's own `cond` or loop is of no use outside it.
            is_here = tf.compat.v1.get_default_graph() is self.graph
            self._terms.append(term if is_here else Term(term.value, None, term.count))

        return Measure(batching.count_rows(self.data), note)(*args, **kwargs)

    def receive(
        self,
        accumulator: Accumulator,
        _: Any,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        weight: Any,
    ) -> None:
        step, window = self.step, accumulator.window
        basis, count = (SAMPLES, weight) if weight is not None else self._averaged_over()
        self._applies, self._terms_used = self._applies + 1, len(self._terms)
        factor, share = self._weighed(accumulator, basis, count, is_given=weight is not None)
        is_budgeted = accumulator.sized_by is not None
        is_full = step.counter.filling(window, self.data) if is_budgeted else None
        is_host = self._host is None and tf.compat.v1.get_default_graph() is self.graph
        with accumulator.when_ready(gradients), contextlib.ExitStack() as stack:
            added = accumulator.add(gradients, variables, accumulator.unscaling(gradients, factor))
            window.add_weight(share)
            if is_host:
                self._host, self._calls_used = accumulator, len(self.calls)
                self._rows_used = window.moments.reserve(self.calls)
                window.moments.add(self.calls)
            if accumulator is self._host:
                stack.enter_context(window.moments.committing(self._rows_used))
            accumulator.end_step(added, is_full)

    def _averaged_over(self) -> tuple[Any, Any]:
        basis, recent = (
            self.diagnosis.basis(self._applies),
            self._terms[self._terms_used :] or self._terms,
        )
        if isinstance(basis, int) and basis < len(self._terms) and self._terms[basis].basis:
            return SAMPLES, self._terms[basis].count
        term = recent[0] if recent and recent[0].basis and not recent[0].may_couple_rows else None
        if basis == SUM:
            return SUM, None
        if basis == ROWS:
            return ROWS, term.count if term and term.is_per_element else batching.count_rows(
                self.data
            )
        if basis is None and term and term.basis != SUM:
            return SAMPLES, term.count
        return SAMPLES, self.step.counter.weight(self.data)

    def _weighed(
        self, accumulator: Accumulator, basis: Any, count: Any, is_given: bool
    ) -> tuple[Any, Any]:
        """What to multiply the gradients by, and what to add to the window's weight."""
        # A replica without rows may have NaN for a gradient.
        present = tf.cast(tf.sign(batching.count_rows(self.data)), "float64")
        once = accumulator.window.once_per_window()
        if basis == SUM:
            return present, once
        count = tf.cast(count, "float64")
        if accumulator.reduction == "sum":
            return (count if is_given else present) / distribute.replicas(), once
        return count * present, count * present

    def finish(self) -> None:
        self.step.tell_of_pooling(list(dict.fromkeys(call.layer for call in self.calls)))
        late = self.calls[self._calls_used :]
        host = self._host
        if not late:
            return
        if host is None:  # No window waits for anything.
            moments = self.step.unpooled
            moments.add(late)
            moments.commit()
            moments.clear()
            return
        moments, first = host.window.moments, self._rows_used
        moments.add(late, first)

        def settle() -> None:
            commit = lambda: distribute.each(moments.commit, first) and None  # noqa: E731
            tf.cond(host.has_updated(), commit, lambda: None)
            distribute.each(moments.clear, first)

        distribute.once(lambda: tf.cond(tf.equal(host.window.pending, 0), settle, lambda: None))
