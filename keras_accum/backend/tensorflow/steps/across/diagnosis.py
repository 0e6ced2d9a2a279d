"""Across steps the large batch may never exist, but its trace says whether streaming equals it."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_accum._support import causes, hooks, keras_internals, messages
from keras_accum._support.aliases import Run
from keras_accum._support.causes import Cause
from keras_accum.backend.tensorflow.classify.builder import Target
from keras_accum.backend.tensorflow.classify.classifier import classify
from keras_accum.backend.tensorflow.graph import markers, places
from keras_accum.backend.tensorflow.runtime import keras_on_tf
from keras_accum.backend.tensorflow.steps.across import idioms
from keras_accum.backend.tensorflow.steps.across.analysis import Analysis, Apply
from keras_accum.backend.tensorflow.steps.split.shares import Layout
from keras_accum.backend.tensorflow.steps.weighing.terms import ROWS, watching_losses
from keras_accum.backend.tensorflow.trace import blocks, tracing
from keras_accum.backend.tensorflow.trace.signature import Signature, tensors_of
from keras_accum.models import model_state
from keras_accum.models.step import Step, has_own_step, is_keras, running, wrappers
from keras_accum.plan import errors, sizes
from keras_accum.statistics.norm_layers import batch_norms, is_poolable
from keras_accum.window import update
from keras_accum.window.accumulator import Accumulator, accumulator_of
from keras_accum.window.variables import is_overwritten

# The rows to trace for, if a step needs their number. It is a prime, so its multiples stand out.
_ODD_ROWS = 251


@dataclasses.dataclass
class Diagnosis:
    """What the trace says of a step that is to run across steps.

    Attributes:
        bases: For each call of a wrapper's `apply`, what its loss was averaged over, if one thing.
        causes: Why a streamed window can differ from the large batch.
        obstacle: Why the step could not be analysed for any number of rows.
        reason: Why a held window would be exact where a streamed one is not.
        idiom: What shows that the step was written for micro-batches, if anything does.
        no_plan: Why a held window could not run.
        applied: The wrappers that the step applies.
        outputs: What the traced step returns.
        averages_lengths: Whether streaming may go wrong if batches differ in a length.
        is_by_batch: Whether the model seems to take each batch as a whole, such as a bag of items.
    """

    bases: Sequence[Any] = ()
    causes: Sequence[Cause] = ()
    obstacle: str | None = None
    reason: str | None = None
    idiom: str | None = None
    no_plan: str | None = None
    applied: Sequence[Accumulator] = ()
    outputs: Any = None
    averages_lengths: bool = False
    is_by_batch: bool = False

    @property
    def is_known(self) -> bool:
        return self.obstacle is None

    def basis(self, number: int) -> Any:
        return self.bases[number] if number < len(self.bases) else None

    def tell(self, step: Step) -> None:
        """Tells the user what is to be said if the step is streamed."""
        for cause in self.causes:
            step.messages.warn(cause)
        if self.obstacle:
            step.obstacle = self.obstacle
            advice = "`keras_accum.verify` can tell."
            step.messages.notice(f"{causes.not_analysed(self.obstacle)} {advice}", "not analysed")


def diagnose(
    step: Step, method: Run, layout: Layout, counts_samples: bool, may_hold: bool = False
) -> Diagnosis:
    """Analyses the step for batches like this one. It runs across replicas.

    Only if it `may_hold` does it take the further traces that tell whether to.
    """
    if step.model.run_eagerly and not has_own_step(step.model):
        return Diagnosis(obstacle="the model runs eagerly", no_plan="the model runs eagerly")
    try:
        with model_state.keeping_pythons_generators():
            return _Examination(step, method, layout, counts_samples).diagnosis(may_hold)
    except Exception:
        text = "keras_accum: The diagnosis failed, and training goes on without it. %s"
        messages.logger.warning(text, messages.OUR_BUG, exc_info=True)
        return Diagnosis(obstacle="the diagnosis failed", no_plan="the diagnosis failed")


class _Examination:
    """The traces behind one diagnosis. Its public attributes are of the latest."""

    def __init__(self, step: Step, method: Run, layout: Layout, counts_samples: bool) -> None:
        self._model, self._settings, self._method = step.model, step.settings, method
        self._layout, self._counts_samples = layout, counts_samples
        self._function: Any = None
        self.applies: list[Apply] = []
        self.ends_window = self.gives_one_row = False

    def diagnosis(self, may_hold: bool) -> Diagnosis:
        model, signature = self._model, self._layout.signature
        found = Diagnosis(causes=list(_stateful(model)))
        if signature.group_count > 1 and not signature.is_by_batch:
            found.obstacle = found.reason = "its inputs have different numbers of rows"
            if not may_hold:
                return found
        analysis = None
        try:
            analysis = self._analysis(signature)
        except messages.OurBug:
            raise
        except Exception as error:
            found.obstacle = found.obstacle or places.why_untraceable(error)
            if may_hold:
                analysis = self._look_further(found, error)
        if analysis and found.is_known:
            found.bases, found.causes = analysis.bases, list(analysis.causes.values())
        if analysis and may_hold:
            self._read(found, analysis)
        if model.run_eagerly or any(_stateful(model)):
            found.no_plan = "the model runs eagerly" if model.run_eagerly else "a layer is stateful"
        found.is_by_batch |= self.gives_one_row
        found.applied = list({id(a.accumulator): a.accumulator for a in self.applies}.values())
        found.outputs = self._function and self._function.structured_outputs
        return found

    def _look_further(self, found: Diagnosis, error: Exception) -> Analysis | None:
        """Goes on with a step that cannot be analysed for an unknown number of rows."""
        signature, totals = self._layout.signature, self._layout.totals
        if isinstance(error, errors.ConstantRows):
            # A constant that no micro-batch fits can only be meant for the large batch.
            rows = [self._layout.rows] if len(totals) == 1 else totals
            try:
                self._trace(signature.at(rows))
            except Exception:
                found.reason = str(error)
                return None
        elif not isinstance(error, errors.Refused) and None not in totals:
            counts = [_ODD_ROWS * (n if len(totals) > 1 else 1) for n in map(int, totals)]  # type: ignore[arg-type]
            with contextlib.suppress(Exception):
                analysis = self._analysis(signature, counts)
                if any(basis != ROWS and not isinstance(basis, int) for basis in analysis.bases):
                    found.reason = "its loss may be no mean over the rows"
                return analysis
        found.no_plan = places.why_untraceable(error)
        return None

    def _read(self, found: Diagnosis, analysis: Analysis) -> None:
        """Notes whether holding would help, and whether the step's author has counted on it."""
        if op := analysis.by_lengths(lambda n: any(not s.grows for s in sizes.symbols_of([n]))):
            where = places.place_of(places.forward_of(op))
            analysis.reasons.append(f"a mean at {where} runs over a length that batches differ in")
        found.reason = next(iter([*analysis.reasons, *self._of_options()]), found.reason)
        rows = sizes.Size.of(analysis.classified.batch)
        found.averages_lengths = bool(analysis.by_lengths(lambda count: count != rows))
        signs = idioms.of_whole_batches(analysis, self._row_counts())
        found.is_by_batch = any(signs)
        if self.ends_window:
            found.idiom = "it calls `flush` or `reset`"
        else:
            found.idiom = next(idioms.of(analysis, self.applies, self._row_counts()), None)

    def _of_options(self) -> Iterator[str]:
        norms = [layer for layer in batch_norms(self._model) if layer.trainable]
        if self._settings.exact and norms:
            yield '`batch_norm="exact"` normalises by all rows'
        for layer in itertools.filterfalse(is_poolable, norms):
            yield f"layer '{layer.name}' has `renorm=True`"
        inners = [apply.accumulator.inner for apply in self.applies if apply.has_slices]
        if self._settings.sparse and any(map(update.treats_occurrences_apart, inners)):
            yield '`embedding_gradient="sparse"` needs all occurrences of an id'

    def _row_counts(self) -> set[int]:
        """Returns the numbers that, as constants, may stand for the rows of a micro-batch."""
        layout, replicas = self._layout, self._model.distribute_strategy.num_replicas_in_sync
        return {n for n in (layout.rows, layout.rows * replicas, *layout.totals) if n}

    def _analysis(self, signature: Signature, counts: Sequence[int] = ()) -> Analysis:
        function = self._trace(signature.at(counts) if counts else signature, *counts[:1])
        target = Target()
        if counts:
            target = Target(rows=counts[0], other_rows=counts[1:], has_fixed_rows=True)
        with messages.blaming_us(errors.Refused, errors.ConstantRows):
            classified = classify(function, signature, target)
            row_counts = self._row_counts() - {1}
            return Analysis(self._model, classified, self.applies, row_counts, self._counts_samples)

    def _trace(self, signature: Signature, rows: int | None = None) -> Any:
        """Traces the step, with a marker in place of each update that a wrapper would make."""
        model, applies = self._model, list[Apply]()
        in_stock: list[bool] = []

        def inherited(phase: str, run: Run, data: Any) -> Any:
            in_stock.append(is_keras(run, phase))
            try:
                return run(data)
            finally:
                in_stock.pop()

        def receive(
            accumulator: Accumulator, gradients: Sequence[Any], variables: Any, weight: Any
        ) -> None:
            pairs = [p for p in zip(gradients, variables, strict=True) if not is_overwritten(p[1])]
            tensors = [tf.convert_to_tensor(getattr(g, "values", g)) for g, _ in pairs]
            handles = [keras_on_tf.tf_variable(variable).handle for _, variable in pairs]
            markers.mark("update", [*tensors, *handles], len(applies))
            is_summed = accumulator.options.reduction == "sum"
            has_slices = any(isinstance(g, tf.IndexedSlices) for g, _ in pairs)
            applies.append(
                Apply(weight is not None, is_summed, any(in_stock), accumulator, has_slices)
            )

        def end_window(original: Callable[[], None]) -> None:
            self.ends_window = True
            original()

        def look_at_rows(data: Any, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            results = compute(*args, **kwargs)
            if isinstance(data, tuple) and len(data) > 1:
                own = [tensor.shape[:1] for tensor in tensors_of(results)[:1]]
                has_rows = any(t.shape[:1] != [1] for t in tensors_of(data[1]))
                self.gives_one_row = own == [[1]] and (signature.is_one_row or not has_rows)
            return results

        def step(data: Any) -> Any:
            applies.clear()
            numbers = itertools.count()

            def name(_: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
                with tf.name_scope(f"accum.loss.{next(numbers)}."):
                    return original(*args, **kwargs)

            with contextlib.ExitStack() as stack:
                enter = stack.enter_context
                enter(running(model, inherited))
                by_batch = data if signature.is_by_batch else None
                enter(hooks.intercept(model, "call", functools.partial(look_at_rows, data)))
                enter(blocks.marking(model, lambda _: blocks.Normalizing.SKETCHED, rows, by_batch))
                enter(watching_losses(model, name))
                for accumulator in map(accumulator_of, wrappers(model)):
                    enter(accumulator.redirected(functools.partial(receive, accumulator)))
                    for method in ("flush", "reset"):
                        enter(hooks.intercept(accumulator, method, end_window))
                return self._method(data)

        self._function = tracing.trace(model, step, signature)
        self.applies = applies
        return self._function


def _stateful(model: keras.Model) -> Iterator[Cause]:
    for layer in keras_internals.all_layers(model):
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            yield Cause(
                f"Layer '{layer.name}' is stateful, so each micro-batch goes on from the one "
                "before it, and a window is not one large batch. Use `stateful=False` if it "
                "should be."
            )
