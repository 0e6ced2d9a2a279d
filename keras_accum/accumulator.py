"""The owner of the window. The optimizer and the mixin's steps both work through it."""

import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_accum import _distribute, _internals, update
from keras_accum.loss_scale import LossScale
from keras_accum.window import Window, counter, is_overwritten, read

# A dynamic scale may need 15 halvings to come down from its start.
MANY_SKIPS = 20


class Accumulator(tf.Module):
    """Adds gradients to the window, counts its steps, and closes it with one update."""

    def __init__(
        self,
        inner: keras.Optimizer,
        steps: int,
        scale_settings: keras.Optimizer | None,
        skip_nonfinite: bool,
        adaptive_clip: float | None,
    ) -> None:
        super().__init__(name="accumulator")
        self.strategy = _internals.strategy_of_optimizer(inner)
        self.inner = inner
        self.configured_steps = steps
        self.skip_nonfinite = skip_nonfinite
        self.adaptive_clip = adaptive_clip
        # The `compile` option that sizes the window in place of `steps`, if any.
        self.sized_by: str | None = None
        self.targets: tuple[Any, ...] = ()
        self.built = False
        with _distribute.creating(self.strategy):
            self.window = Window(self.strategy)
            self.loss_scale = LossScale(scale_settings, inner.loss_scale_factor)
            # 0 until `steps` is set. Loading a file must not undo a new constructor argument.
            self.changed_steps = counter("changed_steps")
            self.skipped = counter("skipped_updates")
            self.skip_streak = counter("skip_streak")
        self._index: Callable[[Any], int | None] = lambda _: None
        self._traced_flush: Any = None
        self._averages_await_weights = self._warned = False

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        with _distribute.creating(self.strategy):
            # A model that is built during this very trace has no values yet.
            ready = all(_internals.tf_variable(v).is_initialized() for v in variables)
            if ready:
                self._build_inner(variables)
        if not ready:
            self._build_inner(variables)
        targets = _internals.optimized_variables(self.inner) or list(variables)
        keys = {_internals.variable_key(self.inner, v): i for i, v in enumerate(targets)}
        self._index = lambda variable: keys.get(_internals.variable_key(self.inner, variable))
        # Past the checkpoint's tracking: these belong to the model.
        object.__setattr__(self, "targets", tuple(targets))
        with _distribute.creating(self.strategy):
            self.window.build(targets)
        self._averages_await_weights = not ready
        self.built = True

    def _build_inner(self, variables: Sequence[Any]) -> None:
        if not self.inner.built:
            with keras.name_scope(self.inner.name):
                self.inner.build(list(variables))
            self.inner.built = True
        if tf.executing_eagerly() and read(self.inner.iterations) == 0:
            self._start_averages()

    def _start_averages(self) -> None:
        """EMA slots start at zero, and `SwapEMAWeights` would swap that in before an update."""
        for leaf in update.leaves(self.inner):
            for variable, slot in _internals.averages(leaf):
                slot.assign(variable)

    def counters(self) -> list[keras.Variable]:
        """The state that outlasts a window."""
        scale = self.loss_scale
        return [
            self.changed_steps,
            self.skipped,
            self.skip_streak,
            scale.scale,
            scale.finite_streak,
        ]

    def steps(self) -> tf.Tensor:
        """The open window's length, which was fixed when it opened."""
        upcoming = tf.where(self.changed_steps > 0, self.changed_steps, self.configured_steps)
        return tf.where(self.window.length > 0, self.window.length, upcoming)

    def indices(self, variables: Sequence[Any]) -> list[int]:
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

    def add(
        self, gradients: Sequence[Any], variables: Sequence[Any], factor: tf.Tensor | None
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
        """Runs across replicas, once for each step."""
        window = self.window
        if self._averages_await_weights and any(
            map(_internals.averages, update.leaves(self.inner))
        ):
            tf.cond(tf.equal(self.inner.iterations, 0), self._start_averages, lambda: None)
        marks = np.isin(np.arange(len(self.targets)), list(added)).astype("int64")
        _internals.tf_variable(window.seen).assign_add(marks, read_value=False)
        _internals.tf_variable(window.pending).assign_add(1, read_value=False)

    def end_step(
        self,
        added: Collection[int],
        is_full: Callable[[], tf.Tensor] | None = None,
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        """Counts a step, and updates if that fills the window. Each replica calls it."""

        def reached_steps() -> tf.Tensor:
            length = self.window.length.assign(self.steps())
            return self.window.pending >= length

        def close() -> None:
            self.close(added)
            on_close()

        def across_replicas() -> None:
            self.count_step(added)
            tf.cond((is_full or reached_steps)(), close, lambda: None)

        _distribute.once(across_replicas)

    def close(self, certain: Collection[int]) -> None:
        """Updates and clears the window. Runs across replicas.

        Args:
            certain: The variables that are known to have had a gradient. Other traces of the
                step may have added more.
        """
        gradients = _distribute.each(lambda: self.window.mean(self.targets))

        def apply() -> None:
            doubtful = set(range(len(self.targets))) - set(certain)
            gates = {index: self.window.seen[index] > 0 for index in sorted(doubtful)}
            clipped = _distribute.each(self._clip, gradients) if self.adaptive_clip else gradients
            update.run_inner(self.inner, clipped, self.targets, gates)
            if self.window.moments.rows:
                _distribute.each(self.window.moments.commit)

        if self.guarded():
            # Replicas hold the same sum, so one check speaks for all, on every worker.
            shared = _distribute.local(gradients)[0]
            finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(g)) for g in shared])
            tf.cond(finite, apply, lambda: None)
            self._count_skip(finite)
            self.loss_scale.update(finite)
        else:
            apply()
        _distribute.each(self.window.clear)

    def guarded(self) -> bool:
        return self.skip_nonfinite or self.loss_scale.enabled

    def _clip(self, gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        assert self.adaptive_clip
        return [
            g if is_overwritten(v) else update.clip_adaptively(g, v, self.adaptive_clip)
            for g, v in zip(gradients, self.targets, strict=True)
        ]

    def _count_skip(self, finite: tf.Tensor) -> None:
        skip = tf.cast(~finite, "int64")
        self.skipped.assign_add(skip)
        streak = self.skip_streak.assign((self.skip_streak + 1) * skip)

        def warn() -> None:
            tf.numpy_function(self.warn_if_stuck, [streak], [])

        if tf.executing_eagerly():
            self.warn_if_stuck()
        elif not _internals.in_xla():  # XLA cannot call Python. There, callers poll.
            tf.cond(streak >= MANY_SKIPS, warn, lambda: None)

    def warn_if_stuck(self, streak: Any = None) -> None:
        streak = read(self.skip_streak) if streak is None else int(streak)
        if streak >= MANY_SKIPS and not self._warned:
            self._warned = True
            warnings.warn(
                f"The last {streak} windows were skipped because their gradients were not finite, "
                "so the model is not learning. Look for NaN in the data or the loss, and for "
                "activations that overflow float16.",
                stacklevel=2,
            )

    def flush(self) -> None:
        if not tf.executing_eagerly():
            if self.built:
                pending = self.window.pending
                _distribute.once(lambda: tf.cond(pending > 0, lambda: self.close(()), lambda: None))
            return
        if read(self.window.pending) > 0:
            if not self.built:
                raise ValueError(
                    "The loaded window cannot be applied before the optimizer knows its "
                    "variables. Call `optimizer.build(model.trainable_variables)` first."
                )
            _distribute.once(self._close_now)
        self.warn_if_stuck()

    def _close_now(self) -> None:
        certain = tuple(np.flatnonzero(self.window.seen.numpy()).tolist())
        if not _distribute.active():
            self.close(certain)
            return
        # Replicas are too slow eagerly. The key holds what a trace cannot follow.
        if self._traced_flush is None:
            self._traced_flush = tf.function(lambda key: self.close(key[0]), autograph=False)
        moments = self.window.moments
        self._traced_flush((certain, len(moments.rows), id(moments.model), self.guarded()))

    def reset(self) -> None:
        def across_replicas() -> None:
            self.window.clear()
            self.window.moments.forget()
            self.loss_scale.outstanding.assign(0.0)

        _distribute.once(across_replicas)
