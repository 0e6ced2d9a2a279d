"""The owner of the window. The optimizer and the mixin's steps both work through it."""

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import keras
import numpy as np
from keras import ops

from keras_accum._support import hooks, keras_internals
from keras_accum._support.aliases import Context, Tensor, Variable
from keras_accum._support.dtypes import COUNT, wide
from keras_accum.window import update
from keras_accum.window.loss_scale import LossScale
from keras_accum.window.runtime import Runtime
from keras_accum.window.sums import Window
from keras_accum.window.variables import as_int, counter, is_overwritten, is_sparse

# A dynamic scale may need 15 halvings to come down from its start.
MANY_SKIPS = 20
# Under XLA, looking at the skips makes Python wait for the device.
_CALLS_PER_LOOK = 5


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `AccumulatingOptimizer` that never change."""

    reduction: str = "mean"
    skip_nonfinite: bool = False
    adaptive_clip: float | None = None
    track_norm: bool = False


class Accumulator:
    """Adds gradients to the window, counts its steps, and closes it with one update.

    Checkpoints know the attributes that hold variables by their names.

    Attributes:
        inner: The optimizer that makes the updates.
        targets: The variables that it was built for.
        sized_by: The option of `compile` that sizes the window in place of `steps`, if any.
        is_for_option: Whether an option of `compile` has made the wrapper, and not the user.
        needs_occurrences: Whether it changes the update to add up a sparse gradient's slices.
        changed_steps: The window's length, once the user has assigned one. Until then it is 0, so
            that loading a file does not undo a new argument to the constructor.
        skipped: The number of windows that were dropped, and `skip_streak` of those in a row.
        updated: Whether the last window ended in an update.
        norm: The norm of the last update's gradient, if that is tracked.
    """

    # The classes of its parts, which a backend may replace.
    window_type: type[Window] = Window
    loss_scale_type: type[LossScale] = LossScale

    targets: tuple[Variable, ...]
    updated: keras.Variable
    norm: keras.Variable | None

    def __init__(
        self,
        runtime: Runtime,
        inner: keras.Optimizer,
        steps: int,
        options: Options,
        scale_settings: keras.Optimizer | None,
    ) -> None:
        """`scale_settings` is a `LossScaleOptimizer` to take the loss scale's settings from."""
        self.runtime, self.options = runtime, options
        self.inner, self.configured_steps = inner, steps
        self.sized_by: str | None = None
        self.built = self.is_for_option = False
        self.needs_occurrences = update.treats_occurrences_apart(inner)

        def create() -> None:
            self.window = self.window_type(runtime)
            self.loss_scale = self.loss_scale_type(runtime, scale_settings, inner.loss_scale_factor)
            self.changed_steps = counter("changed_steps")
            self.skipped = counter("skipped_updates")
            self.skip_streak = counter("skip_streak")
            norm = None
            if options.track_norm:
                norm = keras.Variable(0.0, dtype="float32", trainable=False, name="gradient_norm")
            # The first release's checkpoints have none of these, so they must not be tracked.
            vars(self).update(updated=counter("updated"), norm=norm, targets=())

        self.runtime.create(create)
        self._index: Callable[[Variable], int | None] = lambda _: None
        self._calls = itertools.count(1)
        self._averages_await_weights = self._warned = False

    def build(self, variables: Sequence[Variable]) -> None:
        if self.built:
            return

        def build_inner_at_once() -> bool:
            # A model that is built during this very trace has no values yet.
            ready = self.runtime.has_values(variables)
            if ready:
                self._build_inner(variables)
            return ready

        if not (ready := self.runtime.create(build_inner_at_once)):
            self._build_inner(variables)
        targets = keras_internals.optimized_variables(self.inner) or list(variables)
        keys = {keras_internals.variable_key(self.inner, v): i for i, v in enumerate(targets)}
        self._index = lambda variable: keys.get(keras_internals.variable_key(self.inner, variable))
        vars(self).update(targets=tuple(targets))
        self.runtime.create(lambda: self.window.build(targets))
        self._averages_await_weights = not ready
        self.built = True

    def _build_inner(self, variables: Sequence[Variable]) -> None:
        if not self.inner.built:
            with keras.name_scope(self.inner.name):
                self.inner.build(list(variables))
            self.inner.built = True
        if not self.runtime.is_tracing() and as_int(self.inner.iterations) == 0:
            self._start_averages()

    def _start_averages(self) -> None:
        """Sets the moving averages to the weights, or `SwapEMAWeights` would swap zeros in."""
        for leaf in update.leaves(self.inner):
            for variable, slot in keras_internals.averages(leaf):
                slot.assign(ops.copy(variable))

    def counters(self) -> list[keras.Variable]:
        """Returns the state that outlasts a window."""
        scale = self.loss_scale
        return [
            self.changed_steps,
            self.skipped,
            self.skip_streak,
            scale.scale,
            scale.finite_streak,
        ]

    def variables(self) -> list[keras.Variable]:
        """Returns the wrapper's variables, in the order that saved files depend on."""
        return [*self.inner.variables, *self.counters(), *self.window.state()]

    def has_lost_state(self) -> bool:
        """Whether a step that failed has taken the variables' values with it, as it can on JAX."""
        return False

    def steps(self) -> Tensor:
        """Returns the length of the open window, or of the next one if none is open."""
        changed, length = self.changed_steps.value, self.window.length.value
        return ops.where(length > 0, length, ops.where(changed > 0, changed, self.configured_steps))

    def next_length(self) -> int:
        """Returns the length that a window gets if it opens now."""
        return as_int(self.changed_steps) or self.configured_steps

    def pending_steps(self) -> Tensor:
        """Returns the number of micro-batches in the open window. No graph sees the held ones."""
        pending, held = self.runtime.read(self.window.pending), len(self.window.held.batches)
        return pending + held if held and not self.runtime.is_tracing() else pending

    def has_updated(self) -> Tensor:
        return ops.equal(self.window.pending, 0) & (self.updated > 0)

    def indices(self, variables: Sequence[Variable]) -> list[int]:
        indices = [self._index(variable) for variable in variables]
        if None in indices:
            unknown = variables[indices.index(None)]
            name = getattr(unknown, "path", unknown.name)
            raise ValueError(
                f"The optimizer was built without variable '{name}'. "
                "After unfreezing layers, compile with a new optimizer. In a custom loop, call "
                "`optimizer.build(variables)` with all variables first."
            )
        return [index for index in indices if index is not None]

    # Adding

    def receive(
        self, gradients: Sequence[Tensor], variables: Sequence[Variable], weight: Tensor
    ) -> None:
        """Adds one micro-batch's gradients and counts the step. The wrapper's `apply` calls it."""
        with self.when_ready(gradients):
            added = self.add(gradients, variables, self.unscaling(gradients, weight))
            if self.options.reduction == "sum":
                self.window.add_weight(self.window.once_per_window())
            else:
                self.window.add_weight((1.0 if weight is None else weight) / self.runtime.replicas)
            self.end_step(added)

    def stateless(
        self, apply: Callable[[], None], state: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> tuple[list[Tensor], ...]:
        """Calls `apply` on these values of our variables and the weights, and returns new ones."""
        raise NotImplementedError("Only the JAX backend has `stateless_apply`. Use `apply`.")

    def no_sync(self, model: object) -> Context:
        raise NotImplementedError(
            "`no_sync` is for PyTorch's DistributedDataParallel. Leave it out on this backend."
        )

    def redirected(
        self, receive: Callable[[Sequence[Tensor], Sequence[Variable], Tensor], None]
    ) -> Context:
        """Within the block, what is applied goes to this function in place of `receive`."""
        return hooks.replacing(self, "receive", receive)

    def when_ready(self, gradients: Sequence[Tensor]) -> Context:
        """Makes the block's ops wait for the gradients, so that none runs if one of those fails."""
        return contextlib.nullcontext()

    def unscaling(self, gradients: Sequence[Tensor], factor: Tensor) -> Tensor:
        """Returns `factor`, divided by the loss scale if the gradients have it. None means 1."""
        if not self.loss_scale.enabled:
            return factor
        unscale = ops.cast(self.loss_scale.unscaling(gradients), wide())
        return unscale if factor is None else unscale * factor

    def add(
        self, gradients: Sequence[Tensor], variables: Sequence[Variable], factor: Tensor
    ) -> set[int]:
        """Adds one replica's gradients times `factor`. Returns the indices that had one."""
        added = set()
        for index, gradient in zip(self.indices(variables), gradients, strict=True):
            if gradient is None:
                continue
            if is_overwritten(self.targets[index]):
                self.window.keep_maximum(index, gradient)
            else:
                self.window.add(index, gradient, factor)
            added.add(index)
        return added

    def count_step(self, added: Collection[int]) -> None:
        """Counts one step, and the variables that had a gradient. It runs across replicas."""
        marks = np.isin(np.arange(len(self.targets)), list(added)).astype(COUNT)
        self.runtime.increase(self.window.seen, marks)
        self.runtime.increase(self.window.pending, 1)

    def end_step(
        self,
        added: Collection[int],
        is_full: Callable[[], Tensor] | None = None,
        on_close: Callable[[], None] | None = None,
    ) -> None:
        """Counts a step, and updates if that fills the window. Each replica calls it."""

        def reached_steps() -> Tensor:
            length = self.window.length.assign(self.steps())
            return self.window.pending >= length

        def close() -> None:
            self.close(added)
            if on_close:
                on_close()

        def across_replicas() -> None:
            self._ensure_averages()
            self.count_step(added)
            self.runtime.when((is_full or reached_steps)(), close)

        self.runtime.once_in_order(across_replicas)

    def commit_moments_if_closed(self) -> None:
        """After a step within which the moments were `waiting`, does what its update left out."""
        moments, runtime = self.window.moments, self.runtime

        def finish() -> None:
            runtime.when(ops.equal(self.skip_streak, 0), lambda: runtime.each(moments.commit))
            runtime.each(moments.clear)

        runtime.once_in_order(lambda: runtime.when(ops.equal(self.window.pending, 0), finish))

    # Updating

    def close(self, certain: Collection[int]) -> None:
        """Updates and clears the window. It runs across replicas.

        Args:
            certain: The variables that are known to have had a gradient. Other traces of the
                step may have added more.
        """
        window = self.window
        with self._all_or_nothing():
            doubtful = set(range(len(self.targets))) - set(certain)
            had_gradient = {index: window.seen[index] > 0 for index in sorted(doubtful)}
            gradients = self.runtime.each(lambda: window.mean(self.targets))
            self._update(gradients, self.targets, had_gradient, window.moments.commit)
            self.runtime.each(window.clear, gradients)

    def update_now(
        self, gradients: Sequence[Tensor], variables: Sequence[Variable], weight: Tensor
    ) -> None:
        """Updates with the gradients of a whole window, which need not be added up first."""
        factor = self.unscaling(gradients, weight if self.options.reduction == "sum" else None)
        scaled = [
            g if factor is None or is_overwritten(v) else ops.multiply(g, ops.cast(factor, g.dtype))
            for g, v in zip(gradients, variables, strict=True)
        ]
        self._ensure_averages()
        self._update(scaled, variables, {}, lambda: None)

    def _ensure_averages(self) -> None:
        if self._averages_await_weights and any(
            map(keras_internals.averages, update.leaves(self.inner))
        ):
            is_first = ops.equal(self.inner.iterations, 0) & ops.equal(self.window.pending, 0)
            self.runtime.when(is_first, self._start_averages)

    def _update(
        self,
        gradients: Sequence[Tensor],
        variables: Sequence[Variable],
        had_gradient: Mapping[int, Tensor],
        then: Callable[[], None],
    ) -> None:
        # Replicas hold the same sum, so one of them speaks for all, on every worker.
        shared = self.runtime.first(gradients)

        def clip(gradients: Sequence[Tensor]) -> list[Tensor]:
            assert self.options.adaptive_clip
            return [
                g
                if is_overwritten(v)
                else update.clip_adaptively(self.runtime.dense(g), v, self.options.adaptive_clip)
                for g, v in zip(gradients, variables, strict=True)
            ]

        def apply() -> None:
            if self.norm is not None:
                true = [g for g, v in zip(shared, variables, strict=True) if not is_overwritten(v)]
                squares = [
                    ops.sum(ops.square(ops.cast(self.runtime.dense(g), "float32"))) for g in true
                ]
                self.norm.assign(ops.sqrt(ops.sum(ops.stack(squares))) if squares else 0.0)
            clipped = (
                self.runtime.each(clip, gradients) if self.options.adaptive_clip else gradients
            )
            update.run_inner(self.runtime, self.inner, clipped, variables, had_gradient)
            self.runtime.each(then)

        if self.guarded():
            finite = ops.all(
                ops.stack([ops.all(ops.isfinite(_entries(g))) for g in shared] or [True])
            )
            self.runtime.when(finite, apply)
            self._count_skip(finite)
            self.loss_scale.update(finite)
        else:
            finite = ops.convert_to_tensor(True)
            apply()
        self.updated.assign(ops.cast(finite, COUNT))

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Undoes an eager update that is interrupted. A graph cannot be interrupted halfway."""
        if self.runtime.is_tracing():
            yield
            return
        window = self.window
        of_window = [*self.counters(), *window.state(), *window.moments.rows, self.updated]
        changing = [*self.targets, *self.inner.variables, *window.moments.statistics(), *of_window]
        with self.runtime.restored_on_error(changing):
            yield

    def guarded(self) -> bool:
        """Whether a window whose gradient is not finite is dropped."""
        return self.options.skip_nonfinite or self.loss_scale.enabled

    def _count_skip(self, finite: Tensor) -> None:
        skip = ops.cast(~finite, COUNT)
        self.skipped.assign_add(skip)
        streak = self.skip_streak.assign((self.skip_streak + 1) * skip)
        self._watch_streak(streak)

    def _watch_streak(self, streak: Tensor) -> None:
        """Sees to it that `warn_if_stuck` is called once the streak is long, also from a graph."""
        self.warn_if_stuck(streak)

    def poll_skipped_updates(self) -> None:
        """Looks at the skipped windows on every few calls, for compiled code that cannot warn."""
        if (
            self.guarded()
            and not self.runtime.is_tracing()
            and next(self._calls) % _CALLS_PER_LOOK == 0
        ):
            self.warn_if_stuck()

    def warn_if_stuck(self, streak: Tensor = None) -> None:
        streak = as_int(self.skip_streak) if streak is None else int(streak)
        if streak >= MANY_SKIPS and not self._warned:
            self._warned = True
            warnings.warn(
                f"The last {streak} windows were skipped because their gradients were not finite, "
                "so the model is not learning. Look for NaN in the data or the loss, and for "
                "activations that overflow float16.",
                stacklevel=2,
            )

    def flush(self) -> None:
        def nothing() -> None:
            self.updated.assign(0)

        if self.runtime.is_tracing():
            if self.built:
                pending = self.window.pending
                self.runtime.once(
                    lambda: self.runtime.when(pending > 0, lambda: self.close(()), nothing)
                )
            return
        if self.runtime.once(self.window.held.flush):
            pass
        elif as_int(self.window.pending) == 0:
            self.runtime.once(nothing)
        elif self.built:
            certain = tuple(np.flatnonzero(self.window.seen.numpy()).tolist())
            self.runtime.once(lambda: self._close_now(certain))
        else:
            raise ValueError(
                "The loaded window cannot be applied before the optimizer knows its "
                "variables. Call `optimizer.build(model.trainable_variables)` first."
            )
        self.warn_if_stuck()

    def empty_for_plan(self) -> None:
        """Applies a window that was left open, since a plan adds up its totals in the buffers."""
        if not self.runtime.is_tracing():
            if int(self.pending_steps()):
                with self.runtime.scope():
                    self.flush()
        elif self.built:  # A failed call that was made by hand has left its sums.
            when = functools.partial(
                self.runtime.when, action=self.flush, otherwise=self.window.clear
            )
            self.runtime.once(lambda: when(self.window.pending > 0))

    def _close_now(self, certain: tuple[int, ...]) -> None:
        """Runs `close` from outside any step."""
        self.close(certain)

    def reset(self) -> None:
        def across_replicas() -> None:
            self.window.clear()
            self.window.moments.forget()
            self.loss_scale.outstanding.assign(0.0)
            self.updated.assign(0)

        if not self.runtime.is_tracing():
            self.window.held.drop()
            self.window.is_weighed_by_samples = False
        self.runtime.once(across_replicas)


def _entries(gradient: Tensor) -> Tensor:
    """Returns the numbers that a gradient holds, which for a sparse one are those of its slices."""
    return gradient.values if is_sparse(gradient) else gradient


def is_wrapper(optimizer: keras.Optimizer) -> bool:
    """Whether it is an `AccumulatingOptimizer`, whose class lies above this layer."""
    return isinstance(getattr(optimizer, "_accumulator", None), Accumulator)


def accumulator_of(optimizer: keras.Optimizer) -> Accumulator:
    return optimizer._accumulator


def accumulators_of(optimizers: Iterable[keras.Optimizer]) -> list[Accumulator]:
    """Returns those of the wrappers among these optimizers."""
    return [accumulator_of(optimizer) for optimizer in optimizers if is_wrapper(optimizer)]
