"""Across steps the large batch never exists, but its trace says whether a window equals it."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_accum._support import causes, keras_internals, messages
from keras_accum._support.aliases import Data, Run
from keras_accum._support.causes import SPLIT, Cause
from keras_accum.backend.tensorflow.classify.builder import Target
from keras_accum.backend.tensorflow.classify.classifier import Classified, classify
from keras_accum.backend.tensorflow.classify.state import written_by
from keras_accum.backend.tensorflow.classify.values import TracedOp, Value
from keras_accum.backend.tensorflow.graph import markers, places
from keras_accum.backend.tensorflow.graph.traced_ops import nested_ops
from keras_accum.backend.tensorflow.runtime import batching, distribute, keras_on_tf, tf_internals
from keras_accum.backend.tensorflow.schedule.findings import finding
from keras_accum.backend.tensorflow.steps.across import scaling
from keras_accum.backend.tensorflow.steps.across.scaling import FIXED_ROWS, ONE, Factor, Fault, Flaw
from keras_accum.backend.tensorflow.steps.weighing.terms import ROWS, SUM, watching_losses
from keras_accum.backend.tensorflow.trace import blocks, tracing
from keras_accum.backend.tensorflow.trace.signature import Signature
from keras_accum.models import model_state
from keras_accum.models.step import Step, has_own_step, is_keras, running, wrappers
from keras_accum.plan import errors
from keras_accum.statistics.norm_layers import batch_norms
from keras_accum.window.accumulator import Accumulator, accumulator_of
from keras_accum.window.variables import is_overwritten

# A basis beside `ROWS`, `SUM` and the number of a Keras loss: what `count_samples` counts.
SAMPLES = "samples"

_PROBLEMS = {
    Flaw.MIXES_ROWS: "An op mixes rows{layer}: {op}. Its result for one depends on the others, and "
    "across steps it sees only a micro-batch.",
    Flaw.NONLINEAR: "The step couples rows: {op} is not linear in a sum or a mean over them, such "
    "as a loss or a gradient. Across steps it acts on each micro-batch's own, so the update is not "
    "the large batch's.",
    Flaw.PADDED: "A mean ({op}) includes the padding up to the batch's longest row, and a "
    "micro-batch may have less of that. Mask the padding, or pad to a fixed length.",
    Flaw.UPDATED: "A gradient depends on weights that the step has just updated (at {place}). "
    "Across steps they move only once per window, so the update is not the large batch's.",
}
_LOSS_SCOPE = re.compile(r"accum\.loss\.(\d+)\.")


@dataclasses.dataclass
class Diagnosis:
    """What the trace says of a step that is to run across steps.

    Attributes:
        bases: For each call of a wrapper's `apply`, what its loss was averaged over, if one thing.
        causes: Why a window can differ from the large batch.
        obstacle: Why the step could not be analysed.
    """

    bases: list[Any] = dataclasses.field(default_factory=list)
    causes: list[Cause] = dataclasses.field(default_factory=list)
    obstacle: str | None = None

    @property
    def is_known(self) -> bool:
        return self.obstacle is None

    def basis(self, number: int) -> Any:
        return self.bases[number] if number < len(self.bases) else None


def diagnose(step: Step, method: Run, shares: Sequence[Data], counts_samples: bool) -> Diagnosis:
    """Analyses the step, and tells the user what it finds. It runs across replicas."""
    if step.model.run_eagerly and not has_own_step(step.model):
        found = Diagnosis(obstacle="the model runs eagerly")
    else:
        try:
            with model_state.keeping_pythons_generators():
                found = analyse(step.model, method, shares, counts_samples)
        except Exception:
            text = "keras_accum: The diagnosis failed, and training goes on without it. %s"
            messages.logger.warning(text, messages.OUR_BUG, exc_info=True)
            found = Diagnosis(obstacle="the diagnosis failed")
    for cause in found.causes:
        step.messages.warn(cause)
    if found.obstacle:
        step.obstacle = found.obstacle
        advice = "`keras_accum.verify` can tell."
        step.messages.notice(f"{causes.not_analysed(found.obstacle)} {advice}", "not analysed")
    return found


def mixed_terms(details: str = "") -> Cause:
    return Cause(
        "The loss has terms that are averaged over different things, such as outputs with "
        "different masks, or a sum beside a mean. Across steps a micro-batch has one weight, that "
        f"of the first term, so the update may not be the large batch's.{details}",
        (SPLIT,),
    )


@dataclasses.dataclass
class _Apply:
    """One call of a wrapper's `apply` in the traced step."""

    is_weighed: bool
    is_summed: bool
    is_stock: bool
    optimizer_id: int


def analyse(
    model: keras.Model, method: Run, shares: Sequence[Any], counts_samples: bool
) -> Diagnosis:
    applies: list[_Apply] = []
    in_stock: list[bool] = []

    def inherited(phase: str, run: Run, data: Any) -> Any:
        in_stock.append(is_keras(run, phase))
        try:
            return run(data)
        finally:
            in_stock.pop()

    def receive(
        accumulator: Accumulator, gradients: Sequence[Any], variables: Sequence[Any], weight: Any
    ) -> None:
        pairs = [
            pair for pair in zip(gradients, variables, strict=True) if not is_overwritten(pair[1])
        ]
        tensors = [
            tf.convert_to_tensor(getattr(gradient, "values", gradient)) for gradient, _ in pairs
        ]
        handles = [keras_on_tf.tf_variable(variable).handle for _, variable in pairs]
        markers.mark("update", [*tensors, *handles], len(applies))
        applies.append(
            _Apply(
                weight is not None,
                accumulator.options.reduction == "sum",
                any(in_stock),
                id(accumulator),
            )
        )

    def step(data: Any) -> Any:
        applies.clear()
        numbers = itertools.count()

        def name(_: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with tf.name_scope(f"accum.loss.{next(numbers)}."):
                return original(*args, **kwargs)

        with contextlib.ExitStack() as stack:
            stack.enter_context(running(model, inherited))
            stack.enter_context(blocks.marking(model, lambda _: blocks.Normalizing.SKETCHED))
            stack.enter_context(watching_losses(model, name))
            for accumulator in map(accumulator_of, wrappers(model)):
                stack.enter_context(accumulator.redirected(functools.partial(receive, accumulator)))
            return method(data)

    try:
        signature = Signature.of(shares)
    except errors.Refused:
        return Diagnosis(obstacle="its inputs have different numbers of rows")
    rows = [batching.lengths(share) for share in shares]
    row_counts = {
        n * k
        for own in rows
        for n in own
        if n and n > 1
        for k in (1, model.distribute_strategy.num_replicas_in_sync)
    }
    try:
        function = tracing.trace(model, step, signature)
        with messages.blaming_us(errors.Refused, errors.ConstantRows):
            classified = classify(function, signature, Target())
    except messages.OurBug:
        raise
    except Exception as error:
        return Diagnosis(causes=list(_stateful(model)), obstacle=places.why_untraceable(error))
    return _Analysis(model, classified, row_counts, counts_samples).diagnosis(applies)


def _stateful(model: keras.Model) -> Iterator[Cause]:
    for layer in keras_internals.all_layers(model):
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            yield Cause(
                f"Layer '{layer.name}' is stateful, so each micro-batch goes on from the one "
                "before it, and a window is not one large batch. Use `stateful=False` if it "
                "should be."
            )


class _Analysis:
    """Reads a classified step for all that would make a window differ from the large batch."""

    def __init__(
        self,
        model: keras.Model,
        classified: Classified,
        row_counts: Collection[int],
        counts_samples: bool,
    ) -> None:
        self.model, self.classified, self.counts_samples = model, classified, counts_samples
        self.scaling = scaling.Scaling(classified, row_counts)
        self.causes: dict[Hashable, Cause] = {}

    def where(self, op: tf.Operation) -> str:
        return str(finding(self.model, op))

    def diagnosis(self, applies: Sequence[_Apply]) -> Diagnosis:
        bases: list[Any] = [None] * len(applies)
        for call in self.classified.calls:
            marker = markers.marker_of(call.op)
            if marker and marker.kind == "update":
                bases[marker.number] = self._basis(call, applies[marker.number])
        if len({apply.optimizer_id for apply in applies}) < len(applies):
            self.causes["twice"] = Cause(
                "The step applies one optimizer several times, and each time counts as another "
                "micro-batch of its window.",
                (SPLIT,),
            )
        self._check_writes()
        return Diagnosis(bases, list(self.causes.values()))

    def _fault(self, fault: Fault) -> None:
        op = places.forward_of(fault.op)
        found = finding(self.model, op)
        layer = f" ('{found.layer}')" if found.layer else ""
        words = {"op": found, "layer": layer, "place": places.place_of(op)}
        self.causes.setdefault(fault.kind, Cause(_PROBLEMS[fault.kind].format(**words), (SPLIT,)))

    def _basis(self, call: TracedOp, apply: _Apply) -> Any:
        gradients = [
            value for value in call.inputs if value.dtype != tf.resource and not value.is_zeros
        ]
        sums: set[Factor] = set()
        others: set[Factor] = set()
        for value in gradients:
            form = self.scaling.of_result(value, call.selectors)
            if isinstance(form, Fault):
                return self._fault(form)
            for term in form:
                # A sparse gradient still has its rows, which the window sums.
                (sums if term.total or value.has_rows else others).add(term.factor)
        if sums == {frozenset([(FIXED_ROWS, -1)])} and not (apply.is_weighed or apply.is_summed):
            self.causes["fixed"] = Cause(
                "The loss is a sum that is divided by a constant number of rows, where the large "
                "batch would have more. It is taken for a mean. Use `keras.ops.mean`, or divide "
                "by `keras.ops.shape(x)[0]`."
            )
            return ROWS
        sums, others = (
            {frozenset(p for p in f if p[0] != FIXED_ROWS) for f in fs} for fs in (sums, others)
        )
        counts = [
            count
            for factor in sums | others
            for count, power in factor
            if power != -1 or len(factor) > 1
        ]
        totals = [count for count in counts if isinstance(count, Value)]
        if counts:
            op = min((t.op for t in totals), key=places.is_gradient, default=call.op)
            self.causes["product"] = Cause(
                f"A sum or a mean over the rows ({self.where(op)}) is multiplied or divided by "
                "another, as in a Dice loss or a product of means. That couples rows, so the "
                "update is not the large batch's.",
                (SPLIT,),
            )
        elif others - {ONE} or len(sums) > 1 or (sums == {ONE} and others and not apply.is_stock):
            if not (apply.is_summed and apply.is_stock):
                self.causes["mixed"] = mixed_terms(self._divisors(sums))
        elif sums:
            return self._single(dict(sums.pop()), apply)
        return None

    def _divisors(self, sums: set[Factor]) -> str:
        counts = [count for factor in sums for count, _ in factor if isinstance(count, Value)]
        places = sorted({self.where(count.op) for count in counts})
        return f" The counts come from {' and '.join(places)}." if places else ""

    def _single(self, factor: dict[Any, int], apply: _Apply) -> Any:
        """Returns the basis of a gradient whose sums are all divided by this count, if any."""
        if not factor:
            return SUM
        (count,) = factor
        if count is self.classified.batch:
            return ROWS
        is_total = isinstance(count, Value)
        if is_total and (found := _LOSS_SCOPE.search(count.op.name)) and not self._is_users(count):
            return int(found[1])
        if not (self.counts_samples or apply.is_weighed or apply.is_summed):
            where = f" ({self.where(count.op)})" if is_total else self._selection()
            self.causes["count"] = Cause(
                f"The loss is divided by a count of its own{where}, as a mean over tokens is, but "
                "micro-batches are weighed by their rows.",
                ("override `count_samples` to return that count", SPLIT),
            )
        return SAMPLES

    def _is_users(self, count: Value) -> bool:
        """Whether the count is not that of a Keras loss's reduction, which alone is watched."""
        base, stock = map(inspect.getfile, (keras.Loss, keras.losses.Dice))
        frames = [frame.filename for frame in count.op.traceback.get_user_frames()]
        inner = frames[len(frames) - frames[::-1].index(base) :] if base in frames else frames
        return stock in inner or places.has_users_frame(inner)

    def _selection(self) -> str:
        calls = [
            call for call in self.classified.calls if call.type in ("Where", "DynamicPartition")
        ]
        return f" ({self.where(calls[-1].op)})" if calls else ""

    def _check_writes(self) -> None:
        model, variables = self.model, self.classified.variables
        accumulators = [accumulator_of(optimizer) for optimizer in wrappers(model)]
        signals = _handles(v for a in accumulators for v in (a.updated, a.window.pending))
        statistics = _handles(
            v for layer in batch_norms(model) for v in layer.non_trainable_weights
        )
        harmless = statistics | _handles(a.loss_scale.outstanding for a in accumulators)
        harmless |= _handles([*model_state.seeds(model), *model_state.metric_variables(model)])
        compiled = _handles(keras_internals.compiled_metric_variables(model))
        gated = {value for value, variable in variables.items() if id(variable.handle) in signals}
        for call in self.classified.calls:
            is_gated = not gated.isdisjoint([*call.inputs, *call.selectors])
            if is_gated:
                gated.update(result for result in call.results if result not in call.inputs)
            if (
                is_gated
                or call.options
                or "PartitionedCall" in call.type
                or markers.is_marker(call.op)
            ):
                continue
            for handle in written_by(call.op, call.inputs, variables):
                key = id(variables[handle].handle) if handle in variables else None
                if key in compiled:
                    self._check_metric(call)
                elif key not in harmless and not call.type.startswith("Rng"):
                    self._assigned(call)

    def _check_metric(self, call: TracedOp) -> None:
        form = self.scaling.of_result(call.inputs[-1])
        is_ratio = not isinstance(form, Fault) and any(
            isinstance(c, Value) for t in form for c, _ in t.factor
        )
        if is_ratio or (
            isinstance(form, Fault) and form.kind is not Flaw.UPDATED and not self.causes
        ):
            op = (
                form.op
                if isinstance(form, Fault)
                else next(c for t in form for c, _ in t.factor if isinstance(c, Value)).op
            )
            self.causes["metric"] = Cause(
                f"A metric is a function of the whole batch ({self.where(op)}). Across steps its "
                "logs are a mean over micro-batches, and not the large batch's.",
                (SPLIT,),
            )

    def _assigned(self, call: TracedOp) -> None:
        writes = [op for op in nested_ops(call.op) if tf_internals.written_resources(op)]
        if all(
            places.is_made_by(op, keras.random.SeedGenerator, keras.metrics.Mean) for op in writes
        ):
            return
        if any(places.is_made_by(op, keras.optimizers.SGD) for op in writes):
            self.causes.setdefault(
                "unwrapped",
                Cause(
                    f"The optimizer that the step applies at {places.place_of(call.op)} is not "
                    "wrapped, so it updates with each micro-batch.",
                    ("make it an `AccumulatingOptimizer`", SPLIT),
                ),
            )
            return
        where = finding(self.model, call.op)
        self.causes.setdefault(
            (where.file, where.line),
            Cause(
                f"State is assigned on every call ({where}), and so several times per window, "
                "where the large batch would assign it once.",
                ("assign it only if `optimizer.has_updated`", SPLIT),
            ),
        )


def _handles(variables: Any) -> set[int]:
    copies = (distribute.all_copies(keras_on_tf.tf_variable(variable)) for variable in variables)
    return {id(own[0].handle) for own in copies}
