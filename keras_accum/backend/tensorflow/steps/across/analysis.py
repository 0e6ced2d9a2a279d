"""Reads a classified step for all that would make a streamed window differ from the large batch."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_accum._support import keras_internals
from keras_accum._support.causes import SPLIT, Cause, NeedsSplit
from keras_accum.backend.tensorflow.classify.classifier import Classified
from keras_accum.backend.tensorflow.classify.state import written_by
from keras_accum.backend.tensorflow.classify.values import TracedOp, Value
from keras_accum.backend.tensorflow.graph import markers, op_table, places
from keras_accum.backend.tensorflow.graph.traced_ops import nested_ops
from keras_accum.backend.tensorflow.runtime import tf_internals
from keras_accum.backend.tensorflow.runtime.keras_on_tf import handle_ids
from keras_accum.backend.tensorflow.schedule.findings import finding
from keras_accum.backend.tensorflow.steps.across import scaling
from keras_accum.backend.tensorflow.steps.across.scaling import FIXED_ROWS, ONE, Factor, Fault, Flaw
from keras_accum.backend.tensorflow.steps.weighing.terms import ROWS, SUM
from keras_accum.models import model_state
from keras_accum.models.step import wrappers
from keras_accum.plan.sizes import Dim
from keras_accum.statistics.norm_layers import batch_norms
from keras_accum.window.accumulator import Accumulator, accumulator_of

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
_REASONS = {
    Flaw.MIXES_ROWS: "{op} mixes rows",
    Flaw.NONLINEAR: "{op} is not linear in a sum over the rows",
    Flaw.PADDED: "{op} includes the padding up to the longest row",
    Flaw.UPDATED: "a gradient depends on weights that were just updated at {place}",
}
_LOSS_SCOPE = re.compile(r"accum\.loss\.(\d+)\.")


def mixed_terms(details: str = "") -> Cause:
    return Cause(
        "The loss has terms that are averaged over different things, such as outputs with "
        "different masks, or a sum beside a mean. Across steps a micro-batch has one weight, that "
        f"of the first term, so the update may not be the large batch's.{details}",
        (SPLIT,),
    )


@dataclasses.dataclass
class Apply:
    """One call of a wrapper's `apply` in the traced step. A sparse gradient `has_slices`."""

    is_weighed: bool
    is_summed: bool
    is_stock: bool
    accumulator: Accumulator
    has_slices: bool


class Analysis:
    """Finds what each loss was averaged over, and why streaming would not be exact.

    Attributes:
        bases: For each `apply`, what its loss was averaged over, if that is one thing.
        causes: What to warn of if the window is streamed.
        reasons: The same in short, for those causes that holding the window mends.
    """

    def __init__(
        self,
        model: keras.Model,
        classified: Classified,
        applies: Sequence[Apply],
        row_counts: Collection[int],
        counts_samples: bool,
    ) -> None:
        self.model, self.classified, self.counts_samples = model, classified, counts_samples
        self.scaling = scaling.Scaling(classified, row_counts)
        self.causes: dict[Hashable, Cause] = {}
        self.reasons: list[str] = []
        self.bases: list[Any] = [None] * len(applies)
        for call in classified.calls:
            marker = markers.marker_of(call.op)
            if marker and marker.kind == "update":
                self.bases[marker.number] = self._basis(call, applies[marker.number])
        if len({id(apply.accumulator) for apply in applies}) < len(applies):
            self._add(
                "twice",
                "the step applies one optimizer several times",
                "The step applies one optimizer several times, and each time counts as another "
                "micro-batch of its window.",
            )
        self._check_writes()

    def where(self, op: tf.Operation) -> str:
        return str(finding(self.model, op))

    def _add(self, key: Hashable, reason: str, problem: str, *fixes: str) -> None:
        if key not in self.causes:
            self.causes[key] = Cause(problem, (*fixes, SPLIT))
            self.reasons.append(reason)

    def _fault(self, fault: Fault) -> None:
        op = places.forward_of(fault.op)
        if self.classified.target.has_fixed_rows and op.type.endswith("While"):
            return  # At fixed rows it runs whole, whether or not it mixes them.
        found = finding(self.model, op)
        layer = f" ('{found.layer}')" if found.layer else ""
        words = {"op": found, "layer": layer, "place": places.place_of(op)}
        self._add(fault.kind, *(text[fault.kind].format(**words) for text in (_REASONS, _PROBLEMS)))

    def by_lengths(self, is_length: Callable[[Dim], bool]) -> tf.Operation | None:
        """Returns a mean over rows and further lengths that streaming would weigh by rows alone.

        Keras's own losses are weighed by their elements, as long as all have equally many.
        """
        divisors = self._divisions()
        are_alike = len(set(divisors.values())) == 1
        for op, count in divisors.items():
            if is_length(count) and not (are_alike and self._is_keras_reduction(op)):
                return op
        return None

    def _divisions(self) -> dict[tf.Operation, Dim]:
        """Returns the backward pass's divisions by a count that grows with the rows."""
        found: dict[tf.Operation, Dim] = {}
        for call in self.classified.calls:
            if call.type in op_table.QUOTIENTS and places.is_gradient(call.op):
                own = call.inputs[1].before("Cast")
                if own.counts_rows and own.entries is not None and own.entries.size == 1:
                    found[call.op] = own.entries.item()
        return found

    def _is_keras_reduction(self, gradient: tf.Operation) -> bool:
        scope = _LOSS_SCOPE.search(gradient.name)
        calls = [
            call
            for call in self.classified.calls
            if scope and scope[0] in call.op.name and not places.is_gradient(call.op)
        ]
        meets = [c for c in calls if any(v.has_rows for v in c.inputs) and c.results]
        meets = [call for call in meets if call.type in ("Mean", "Sum")]
        own = [call for call in meets if not call.results[0].has_rows]
        return bool(own) and not any(self._is_users(call.results[0]) for call in own)

    def _basis(self, call: TracedOp, apply: Apply) -> Any:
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
            self._add(
                "product",
                f"a sum over the rows ({self.where(op)}) is multiplied or divided by another",
                f"A sum or a mean over the rows ({self.where(op)}) is multiplied or divided by "
                "another, as in a Dice loss or a product of means. That couples rows, so the "
                "update is not the large batch's.",
            )
        elif others - {ONE} or len(sums) > 1 or (sums == {ONE} and others and not apply.is_stock):
            if not (apply.is_summed and apply.is_stock):
                reason = "the loss has terms that are averaged over different things"
                self._add("mixed", reason, mixed_terms(self._divisors(sums)).problem)
        elif sums:
            return self._single(dict(sums.pop()), apply)
        return None

    def _divisors(self, sums: set[Factor]) -> str:
        counts = [count for factor in sums for count, _ in factor if isinstance(count, Value)]
        places = sorted({self.where(count.op) for count in counts})
        return f" The counts come from {' and '.join(places)}." if places else ""

    def _single(self, factor: dict[Any, int], apply: Apply) -> Any:
        """Returns the basis of a gradient whose sums are all divided by this count, if any."""
        if not factor:
            return SUM
        (count,) = factor
        is_total, signature = isinstance(count, Value), self.classified.signature
        if signature.is_by_batch and signature.group_count > 1 and not is_total:
            divisions = list(self._divisions())
            if apply.is_stock and divisions and all(map(self._is_keras_reduction, divisions)):
                return int(_LOSS_SCOPE.findall(divisions[0].name)[0])
        elif count is self.classified.batch:
            return ROWS
        if is_total and (found := _LOSS_SCOPE.search(count.op.name)) and not self._is_users(count):
            return int(found[1])
        if not (self.counts_samples or apply.is_weighed or apply.is_summed):
            where = f" ({self.where(count.op)})" if is_total else self._selection()
            self._add(
                "count",
                f"the loss is divided by a count of its own{where}",
                f"The loss is divided by a count of its own{where}, as a mean over tokens is, but "
                "micro-batches are weighed by their rows.",
                "override `count_samples` to return that count",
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
        signals = handle_ids(v for a in accumulators for v in (a.updated, a.window.pending))
        statistics = handle_ids(
            v for layer in batch_norms(model) for v in layer.non_trainable_weights
        )
        harmless = statistics | handle_ids(a.loss_scale.outstanding for a in accumulators)
        harmless |= handle_ids([*model_state.seeds(model), *model_state.metric_variables(model)])
        compiled = handle_ids(keras_internals.compiled_metric_variables(model))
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
                (NeedsSplit("compile with `hold_batches=True`"), SPLIT),
            )

    def _assigned(self, call: TracedOp) -> None:
        writes = [op for op in nested_ops(call.op) if tf_internals.written_resources(op)]
        if all(
            places.is_made_by(op, keras.random.SeedGenerator, keras.metrics.Mean) for op in writes
        ):
            return
        if any(places.is_made_by(op, keras.optimizers.SGD) for op in writes):
            optimizer = f"optimizer that the step applies at {places.place_of(call.op)}"
            self._add(
                "unwrapped",
                f"the {optimizer} is not wrapped",
                f"The {optimizer} is not wrapped, so it updates with each micro-batch.",
                "make it an `AccumulatingOptimizer`",
            )
            return
        where = finding(self.model, call.op)
        self._add(
            (where.file, where.line),
            f"state is assigned on every call ({where})",
            f"State is assigned on every call ({where}), and so several times per window, where "
            "the large batch would assign it once.",
            "assign it only if `optimizer.has_updated`",
        )
