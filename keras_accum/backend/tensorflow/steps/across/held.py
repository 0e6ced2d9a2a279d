"""Held windows on TensorFlow: decides whether to hold, and runs the batches on a plan."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_accum._support.aliases import Data, Run
from keras_accum.backend.tensorflow.emit import pieces
from keras_accum.backend.tensorflow.runtime import distribute
from keras_accum.backend.tensorflow.runtime.keras_on_tf import handle_ids
from keras_accum.backend.tensorflow.runtime.snapshot import Snapshot
from keras_accum.backend.tensorflow.schedule.program import Program
from keras_accum.backend.tensorflow.steps.across.diagnosis import Diagnosis, diagnose
from keras_accum.backend.tensorflow.steps.across.samples import SampleCounter
from keras_accum.backend.tensorflow.steps.split.shares import Batch, Layout, Reader, is_alike
from keras_accum.backend.tensorflow.steps.split.step import Batches, Split
from keras_accum.backend.tensorflow.trace.signature import Signature, plain_tensors, tensors_of
from keras_accum.models import holding, model_state
from keras_accum.models.holding import CannotHold
from keras_accum.models.step import Step, wrappers
from keras_accum.plan import errors
from keras_accum.window.accumulator import accumulator_of

# A held batch is the share of each replica in this process.
Shares = Sequence[Any]


class _Planned(Split):
    """Split mode for a held window, whose batches are its micro-batches."""

    def __init__(self, step: Step) -> None:
        super().__init__(step.model, step.settings)
        self.messages, self.tell_of_pooling = step.messages, step.tell_of_pooling  # type: ignore[method-assign]

    def abandon(self, phase: str) -> None:
        with distribute.scope(self.model.distribute_strategy):
            for optimizer in wrappers(self.model):
                accumulator_of(optimizer).reset()


class Holder(holding.Holder):
    """Holds the batches that `fit` or `train_on_batch` feeds.

    Attributes:
        diagnosis: That of `train_step`, once a batch has been looked at.
        stream: Streams one batch, as the iterator gives it.
    """

    def __init__(self, step: Step, counter: SampleCounter) -> None:
        super().__init__(step)
        self._counter, self._strategy = counter, step.model.distribute_strategy
        self._reader = Reader(self._strategy)
        self._hosts = [distribute.host_of(device) for device in self._devices()]
        self.stream: Run = lambda _: None
        self.start_anew()

    def _devices(self) -> list[str]:
        with distribute.scope(self._strategy):
            return distribute.devices()

    def start_anew(self) -> None:
        """Forgets all that was traced, and keeps the batches."""
        self.diagnosis: Diagnosis | None = None
        self._signature: Signature | None = None
        self._specs: list[Any] = []
        self._batches: Batches | None = None
        self._at_risk: dict[int, list[tf.Variable]] = {}

    # Deciding

    def look_at(self, data: Data, spec: Any = None) -> None:
        """Decides whether to hold, given an iterator's first batch and the spec of all of them."""
        if self.diagnosis is None:
            shares = self._reader.shares(data)
            layout = self._reader.layout(shares)
            found = self._diagnose(layout)
            if found.is_by_batch:
                apart = self._reader.layout(shares, is_by_batch=True)
                other = self._diagnose(apart)
                if not (other.no_plan or other.idiom):
                    layout, found = apart, other
            self._layout, self._signature = layout, layout.signature
            self._decide(found)
        if self.diagnosis and self.diagnosis.averages_lengths and not self.reason:
            self._look_at_lengths(data, spec)

    def _look_at_lengths(self, data: Data, spec: Any) -> None:
        """Decides anew if batches turn out to differ in a length that a mean may run over."""
        earlier = signature = self._signature
        assert signature is not None and self.diagnosis is not None
        if spec is not None and spec not in self._specs:
            self._specs.append(spec)
            with contextlib.suppress(errors.Refused):  # The spec may lack a rank.
                signature = _widened(signature, self._signature_of(spec))
        elif spec is None and not distribute.has_workers(self._strategy):
            signature = _widened(signature, Signature.of(self._reader.shares(data)))
        if signature != earlier and not (self.diagnosis.idiom or self.diagnosis.no_plan):
            streamed, self._signature = self.diagnosis, signature
            layout = dataclasses.replace(self._layout, signature=signature)
            self._decide(self._diagnose(layout), streamed)

    def _signature_of(self, spec: Any) -> Signature:
        found = []

        def look(data: Any) -> None:
            found.append(Signature.of(self._reader.shares(data)))

        tf.function(look, autograph=False).get_concrete_function(spec)
        return found[0]

    def _diagnose(self, layout: Layout) -> Diagnosis:
        with distribute.scope(self._strategy):
            return diagnose(self.step, self.model.train_step, layout, self._counter.is_users, True)

    def _decide(self, found: Diagnosis, for_streaming: Diagnosis | None = None) -> None:
        step, is_forced = self.step, self.settings.hold_batches is True
        if found.no_plan and is_forced:
            raise ValueError(
                f"`hold_batches=True` needs a plan, and `train_step` can have none, because "
                f"{found.no_plan}. Mend that, or leave the option out."
            )
        self.diagnosis, self.applied = for_streaming or found, found.applied
        self.reason = holding.ON_REQUEST if is_forced else found.reason
        if found.reason and not is_forced and (why := found.no_plan or found.idiom):
            self.reason = None
            step.messages.notice(
                f"Windows are streamed and not held, because {why}. The result may differ from the "
                f"large batch's: {found.reason}.",
                "not held",
            )
        if self.reason and self.latest is None:
            self.latest = tf.nest.map_structure(_zeros_like, found.outputs)

    # Holding

    def _on_host(self, data: Data) -> Shares:
        def copy(tensor: Any) -> Any:
            return tf.raw_ops.DeepCopy(x=tensor) if isinstance(tensor, tf.Tensor) else tensor

        shares = []
        for share, host in zip(self._reader.shares(data), self._hosts, strict=True):
            with tf.device(host):
                shares.append(tf.nest.map_structure(copy, share, expand_composites=True))
        return shares

    def _samples(self, batch: Shares) -> int:
        counts = [int(self._counter.budgeted(share)) for share in batch]
        if not distribute.has_workers(self._strategy):
            return sum(counts)
        return int(np.sum(self._reader.gather(tf.constant(counts, "int64")[:, None])))

    def _bytes(self, batch: Shares) -> int:
        return sum(
            int(tf.reduce_sum(tf.strings.length(t))) if t.dtype == tf.string else t.numpy().nbytes
            for t in plain_tensors(tensors_of(batch))
        )

    def _stream(self, batch: Shares) -> Any:
        if distribute.is_default(self._strategy):
            return self.stream(batch[0])
        share_of: Callable[[Any], Any] = lambda c: batch[c.replica_id_in_sync_group % len(batch)]  # noqa: E731
        return self.stream(self._strategy.experimental_distribute_values_from_function(share_of))

    def _with_hint(self, error: BaseException, hint: str) -> BaseException:
        if not isinstance(error, tf.errors.OpError) or type(error) is tf.errors.OpError:
            return super()._with_hint(error, hint)
        return type(error)(error.node_def, error.op, f"{error.message}\n{hint}")

    # Running

    def _run(self, batches: Sequence[Shares], undo: contextlib.ExitStack) -> Any:
        plan, batch = self._planned(batches)
        undo.callback(Snapshot(self._to_put_back(plan.program)).restore)
        return self.run_plan(plan, batch)

    def _planned(self, batches: Sequence[Shares]) -> tuple[Any, Batch]:
        """Returns the plan for a window, and the window as a plan takes it."""
        if self._batches is None:
            self._batches = Batches(_Planned(self.step), "train", self.model.train_step)
        # Each replica gets a stretch of the window, so that the rows keep the large batch's order.
        own = [share for shares in batches for share in shares]
        by_replica = [own[i : i + len(batches)] for i in range(0, len(own), len(batches))]
        _check_alike(own)
        is_by_batch = self._layout.signature.is_by_batch
        layout = self._reader.layout(own, is_held=True, is_by_batch=is_by_batch)
        _check_shared(layout.signature, own)
        try:
            plan = self._batches.first_plan(layout)
        except (errors.NoPlan, errors.Refused) as error:
            raise CannotHold(f"its batches have no plan: {str(error).rstrip('.')}") from error
        signature, tensors = plan.program.signature, []
        for shares, host in zip(by_replica, self._hosts, strict=True):
            tensors += pieces.as_lists(signature, list(map(tensors_of, shares)), host)
        return plan, Batch(layout, tensors)

    def as_one_step(self, batches: Sequence[Data]) -> Callable[[], Any] | None:
        """Returns a function that runs these batches as a held window, if they would be held."""
        for data in batches:
            self.look_at(data)
        if not self.reason:
            return None
        try:
            return functools.partial(self.run_plan, *self._planned([*map(self._on_host, batches)]))
        except CannotHold as error:
            self._warn_of_streaming(error)
            return None

    def run_plan(self, plan: Any, batch: Batch) -> Any:
        assert self._batches is not None
        self.step.is_held = True
        with distribute.scope(self._strategy):
            return self._batches.run_plan(plan, batch)

    def _to_put_back(self, program: Program) -> list[tf.Variable]:
        """Returns what the plan may have changed if it fails before any update."""
        if id(program) not in self._at_risk:
            self._at_risk[id(program)] = _written_before_updates(self.model, program)
        return self._at_risk[id(program)]


def _written_before_updates(model: keras.Model, program: Program) -> list[tf.Variable]:
    written = [program.captures[key] for key in sorted(program.written)]
    written = [variable for variable in written if isinstance(variable, tf.Variable)]
    by_updates = handle_ids(
        v for o in model_state.held(model, keras.Optimizer) for v in o.variables
    )
    if by_updates & handle_ids(written):
        by_updates |= handle_ids(model.trainable_weights) - handle_ids(program.written_early)
    return [variable for variable in written if not handle_ids([variable]) & by_updates]


def _widened(signature: Signature, other: Signature) -> Signature:
    """Opens the lengths in which the two differ. Which tensors have rows stays as it is."""
    if len(other.specs) != len(signature.specs):
        return signature
    wider = signature.widened(dataclasses.replace(signature, specs=other.specs))
    return wider if wider.serves(signature) else signature


def _zeros_like(tensor: Any) -> Any:
    if not isinstance(tensor, tf.Tensor):
        return tensor
    return tf.zeros([dim or 0 for dim in tensor.shape] if tensor.shape.rank else (), tensor.dtype)


def _check_alike(shares: Sequence[Any]) -> None:
    structure = Signature.of(shares[:1]).structure
    kinds = {tuple((type(t), t.dtype, t.shape.rank) for t in tensors_of(own)) for own in shares}
    if len(kinds) > 1 or not all(is_alike(structure, share) for share in shares):
        raise CannotHold("its batches differ in their structure, their types or their ranks")


def _check_shared(signature: Signature, shares: Sequence[Any]) -> None:
    if all(signature.has_rows):
        return
    columns = zip(*map(tensors_of, shares), strict=True)
    for (first, *others), has_rows in zip(columns, signature.has_rows, strict=True):
        for other in () if has_rows else others:
            if not all(map(np.array_equal, plain_tensors([first]), plain_tensors([other]))):
                raise CannotHold(
                    "an input that is a scalar or has a single row differs between its batches, "
                    "while other inputs have more rows. Give all inputs one entry for each row, "
                    "and a bag of items the shape (1, items, features)"
                )
