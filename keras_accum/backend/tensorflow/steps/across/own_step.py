"""A user's own `train_step` across steps: it runs as written, and what it applies is weighed."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_accum._support.aliases import Data, Run
from keras_accum.backend.tensorflow.runtime import batching, distribute
from keras_accum.backend.tensorflow.runtime.capture import capture
from keras_accum.backend.tensorflow.steps.across.diagnosis import Diagnosis
from keras_accum.backend.tensorflow.steps.across.samples import SampleCounter
from keras_accum.backend.tensorflow.steps.weighing import weighting
from keras_accum.backend.tensorflow.steps.weighing.terms import (
    ROWS,
    SUM,
    Measure,
    Term,
    keeping_added_losses,
    watching_losses,
)
from keras_accum.models.step import Step, wrappers
from keras_accum.statistics.norm_layers import LayerCall, batch_norms
from keras_accum.window.accumulator import Accumulator, accumulator_of
from keras_accum.window.pending_moments import PendingMoments


def train(
    step: Step,
    counter: SampleCounter,
    diagnosis: Diagnosis,
    windowless: PendingMoments,
    method: Run,
    data: Data,
) -> Any:
    """Runs `method(data)` on one replica. `windowless` takes its moments if it uses no wrapper."""
    model, own = step.model, _OwnStep(counter, diagnosis, batching.as_tensors(data))
    with contextlib.ExitStack() as stack:
        stack.enter_context(keeping_added_losses(model))
        stack.enter_context(distribute.as_one_replica())
        stack.enter_context(watching_losses(model, own.measure))
        own.calls = stack.enter_context(
            capture(batch_norms(model), out_of_reach=step.messages.warn)
        )
        for accumulator in map(accumulator_of, wrappers(model)):
            stack.enter_context(accumulator.redirected(functools.partial(own.receive, accumulator)))
        logs = method(data)
    step.tell_of_pooling(call.layer.name for call in own.calls)
    own.finish(windowless)
    return logs


class _OwnStep:
    """One replica's run of the step.

    The first optimizer that it uses pools the moments. Its update commits those of the calls so
    far, and `finish` those of the later ones.
    """

    def __init__(self, counter: SampleCounter, diagnosis: Diagnosis, data: Any) -> None:
        self.counter, self.diagnosis, self.data = counter, diagnosis, data
        self.graph = tf.compat.v1.get_default_graph()
        self.calls: list[LayerCall] = []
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
        gradients: Sequence[Any],
        variables: Sequence[Any],
        weight: Any,
    ) -> None:
        window, is_given, rows = (
            accumulator.window,
            weight is not None,
            batching.count_rows(self.data),
        )
        count = weight if is_given else self._count()
        self._applies, self._terms_used = self._applies + 1, len(self._terms)
        factor, share = weighting.of_applied(accumulator, count, rows, is_given)
        is_budgeted = accumulator.sized_by is not None
        is_full = self.counter.filling(window, self.data) if is_budgeted else None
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

    def _count(self) -> Any:
        """Returns what the loss behind the next `apply` was averaged over, or None for a sum."""
        basis = self.diagnosis.basis(self._applies)
        recent = self._terms[self._terms_used :] or self._terms
        if isinstance(basis, int) and basis < len(self._terms) and self._terms[basis].basis:
            return self._terms[basis].count
        term = recent[0] if recent and recent[0].basis and not recent[0].may_couple_rows else None
        if basis == SUM:
            return None
        if basis == ROWS:
            return term.count if term and term.is_per_element else batching.count_rows(self.data)
        if basis is None and term and term.basis != SUM:
            return term.count
        return self.counter.weight(self.data)

    def finish(self, windowless: PendingMoments) -> None:
        """Sees to the moments of the layers that ran after the first `apply`."""
        late = self.calls[self._calls_used :]
        host = self._host
        if not late:
            return
        if host is None:  # No window waits for anything.
            windowless.add(late)
            windowless.commit()
            windowless.clear()
            return
        moments, first = host.window.moments, self._rows_used
        moments.add(late, first)

        def settle() -> None:
            commit = lambda: distribute.each(moments.commit, first) and None  # noqa: E731
            tf.cond(host.has_updated(), commit, lambda: None)
            distribute.each(moments.clear, first)

        distribute.once(lambda: tf.cond(tf.equal(host.window.pending, 0), settle, lambda: None))
