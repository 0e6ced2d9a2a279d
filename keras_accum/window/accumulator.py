"""The owner of the window. The optimizer and the mixin's steps both work through it."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_accum._support import keras_internals
from keras_accum.backend.tensorflow.runtime import distribute, tf_internals
from keras_accum.models import model_state
from keras_accum.window import update
from keras_accum.window.loss_scale import LossScale
from keras_accum.window.sums import Window, counter, is_overwritten, read

# A dynamic scale may need 15 halvings to come down from its start.
MANY_SKIPS = 20
# Under XLA, looking at the skips makes Python wait for the device.
_CALLS_PER_LOOK = 5
# The name of the op that has run when all of a micro-batch's gradients are there.
READY = "gradients_ready"
# A guess at the rows of a micro-batch, or at another length that a trace does not know.
_USUAL_LENGTH = 32


class Accumulator(tf.Module):
    """Adds gradients to the window, counts its steps, and closes it with one update."""

    # Checkpoints of the first release have none of these, so they must not be tracked.
    updated: tf.Variable
    norm: tf.Variable | None
    targets: tuple[Any, ...]

    def __init__(
        self,
        inner: keras.Optimizer,
        steps: int,
        scale_settings: keras.Optimizer | None,
        *,
        reduction: str = "mean",
        skip_nonfinite: bool = False,
        adaptive_clip: float | None = None,
        track_norm: bool = False,
    ) -> None:
        super().__init__(name="accumulator")
        self.strategy = keras_internals.strategy_of_optimizer(inner)
        self.inner = inner
        self.configured_steps = steps
        self.reduction = reduction
        self.skip_nonfinite = skip_nonfinite
        self.adaptive_clip = adaptive_clip
        # The `compile` option that sizes the window in place of `steps`, if any.
        self.sized_by: str | None = None
        self.built = False

        def create() -> None:
            self.window = Window(self.strategy)
            self.loss_scale = LossScale(scale_settings, inner.loss_scale_factor)
            # 0 until `steps` is set. Loading a file must not undo a new constructor argument.
            self.changed_steps = counter("changed_steps")
            self.skipped = counter("skipped_updates")
            self.skip_streak = counter("skip_streak")
            norm = tf.Variable(0.0, trainable=False) if track_norm else None
            updated = tf.Variable(0, dtype="int64", trainable=False)
            self.__dict__.update(updated=updated, norm=norm, targets=())

        distribute.create(self.strategy, create)
        self._index: Callable[[Any], int | None] = lambda _: None
        self._traced_flush: Any = None
        self._calls = itertools.count(1)
        self._averages_await_weights = self._warned = self._was_traced = False

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return

        def build_inner_at_once() -> bool:
            # A model that is built during this very trace has no values yet.
            ready = all(keras_internals.tf_variable(v).is_initialized() for v in variables)
            if ready:
                self._build_inner(variables)
            return ready

        if not (ready := distribute.create(self.strategy, build_inner_at_once)):
            self._build_inner(variables)
        targets = keras_internals.optimized_variables(self.inner) or list(variables)
        keys = {keras_internals.variable_key(self.inner, v): i for i, v in enumerate(targets)}
        self._index = lambda variable: keys.get(keras_internals.variable_key(self.inner, variable))
        self.__dict__.update(targets=tuple(targets))
        distribute.create(self.strategy, lambda: self.window.build(targets))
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
            for variable, slot in keras_internals.averages(leaf):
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

    def has_updated(self) -> tf.Tensor:
        return tf.equal(self.window.pending, 0) & (self.updated > 0)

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

    # Adding

    def receive(self, gradients: Sequence[Any], variables: Sequence[Any], weight: Any) -> None:
        """What `apply` comes to. The mixin's steps stand in for it."""
        with self.when_ready(gradients):
            added = self.add(gradients, variables, self.unscaling(gradients, weight))
            if self.reduction == "sum":
                self.window.add_weight(self.window.once_per_window())
            else:
                self.window.add_weight((1.0 if weight is None else weight) / distribute.replicas())
            self.end_step(added)

    @staticmethod
    def when_ready(gradients: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
        """If any of the gradients fails, nothing within this runs."""
        if tf.executing_eagerly():
            distribute.once(lambda: None)  # Nor if another replica fails.
            return contextlib.nullcontext()
        tensors = [getattr(g, "values", g) for g in gradients if g is not None]
        tensors = list(map(tf.convert_to_tensor, tensors))
        products = list(map(_growing_product, tensors))
        needed = [op.inputs if op else [t] for t, op in zip(tensors, products, strict=True)]
        with tf.control_dependencies(list(itertools.chain(*needed))):
            ready = tf.no_op(READY)
        for op in filter(None, products):
            tf_internals.run_after(op, ready)
        return tf.control_dependencies([ready])

    def unscaling(self, gradients: Sequence[Any], factor: Any) -> Any:
        """`factor`, and what undoes the loss scale if these gradients have it. None is 1."""
        if not self.loss_scale.enabled:
            return factor
        unscale = tf.cast(self.loss_scale.claim(gradients), "float64")
        return unscale if factor is None else unscale * factor

    def add(self, gradients: Sequence[Any], variables: Sequence[Any], factor: Any) -> set[int]:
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
        marks = np.isin(np.arange(len(self.targets)), list(added)).astype("int64")
        keras_internals.tf_variable(self.window.seen).assign_add(marks, read_value=False)
        keras_internals.tf_variable(self.window.pending).assign_add(1, read_value=False)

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

        def across_replicas(started: Any) -> None:
            self._ensure_averages()
            # Control dependencies stay behind in the replicas' threads.
            with tf.control_dependencies(distribute.local(started) if distribute.active() else []):
                self.count_step(added)
                tf.cond((is_full or reached_steps)(), close, lambda: None)

        distribute.once(across_replicas, tf.constant(0) if distribute.active() else None)

    # Updating

    def close(self, certain: Collection[int]) -> None:
        """Updates and clears the window. Runs across replicas.

        Args:
            certain: The variables that are known to have had a gradient. Other traces of the
                step may have added more.
        """
        window = self.window
        with self._all_or_nothing():
            doubtful = set(range(len(self.targets))) - set(certain)
            gates = {index: window.seen[index] > 0 for index in sorted(doubtful)}
            gradients = distribute.each(lambda: window.mean(self.targets))
            self._update(gradients, self.targets, gates, window.moments.commit)
            distribute.each(window.clear, gradients)

    def update_now(self, gradients: Sequence[Any], variables: Sequence[Any], weight: Any) -> None:
        """In place of `receive`, for the gradients of a whole window on one device."""
        factor = self.unscaling(gradients, weight if self.reduction == "sum" else None)
        scaled = [
            g if factor is None or is_overwritten(v) else g * tf.cast(factor, g.dtype)
            for g, v in zip(gradients, variables, strict=True)
        ]
        self._ensure_averages()
        self._update(scaled, variables, {}, lambda: None)

    def _ensure_averages(self) -> None:
        if self._averages_await_weights and any(
            map(keras_internals.averages, update.leaves(self.inner))
        ):
            is_first = tf.equal(self.inner.iterations, 0) & tf.equal(self.window.pending, 0)
            tf.cond(is_first, self._start_averages, lambda: None)

    def _update(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        gates: Mapping[int, tf.Tensor],
        then: Callable[[], None],
    ) -> None:
        # Replicas hold the same sum, so one of them speaks for all, on every worker.
        shared = distribute.local(gradients)[0]

        def clip(gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            assert self.adaptive_clip
            return [
                g if is_overwritten(v) else update.clip_adaptively(g, v, self.adaptive_clip)
                for g, v in zip(gradients, variables, strict=True)
            ]

        def apply() -> None:
            if self.norm is not None:
                true = [g for g, v in zip(shared, variables, strict=True) if not is_overwritten(v)]
                self.norm.assign(tf.linalg.global_norm([tf.cast(g, "float32") for g in true]))
            clipped = distribute.each(clip, gradients) if self.adaptive_clip else gradients
            update.run_inner(self.inner, clipped, variables, gates)
            distribute.each(then)

        if self.guarded():
            finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(g)) for g in shared])
            tf.cond(finite, apply, lambda: None)
            self._count_skip(finite)
            self.loss_scale.update(finite)
        else:
            finite = tf.constant(True)
            apply()
        self.updated.assign(tf.cast(finite, "int64"))

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Python can be interrupted between any two eager ops, but not within a graph."""
        if not tf.executing_eagerly():
            self._was_traced = True
            yield
            return
        window = self.window
        own = [*self.counters(), *window.state(), *window.moments.rows, self.updated]
        changing = [*self.targets, *self.inner.variables, *window.moments.statistics(), *own]
        with model_state.undone_on_error(changing):
            yield

    def guarded(self) -> bool:
        return self.skip_nonfinite or self.loss_scale.enabled

    def _count_skip(self, finite: tf.Tensor) -> None:
        skip = tf.cast(~finite, "int64")
        self.skipped.assign_add(skip)
        streak = self.skip_streak.assign((self.skip_streak + 1) * skip)

        def warn() -> None:
            tf.numpy_function(self.warn_if_stuck, [streak], [])

        def look() -> tf.Tensor:
            self.look_now_and_then()
            return nothing

        if tf.executing_eagerly():
            self.warn_if_stuck()
        elif tf_internals.in_xla():
            # XLA cannot call Python, but Python is asked for this input before each call.
            with tf.init_scope():
                nothing = tf.constant(0.0)
            tf_internals.before_each_call(look, nothing)
        else:
            tf.cond(streak >= MANY_SKIPS, warn, lambda: None)

    def look_now_and_then(self) -> None:
        """For each call of a step under XLA, which cannot warn by itself."""
        if self.guarded() and tf.executing_eagerly() and next(self._calls) % _CALLS_PER_LOOK == 0:
            self.warn_if_stuck()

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
        def nothing() -> None:
            self.updated.assign(0)

        if not tf.executing_eagerly():
            if self.built:
                pending = self.window.pending
                distribute.once(lambda: tf.cond(pending > 0, lambda: self.close(()), nothing))
            return
        if read(self.window.pending) == 0:
            distribute.once(nothing)
        elif self.built:
            distribute.once(self._close_now)
        else:
            raise ValueError(
                "The loaded window cannot be applied before the optimizer knows its "
                "variables. Call `optimizer.build(model.trainable_variables)` first."
            )
        self.warn_if_stuck()

    def _close_now(self) -> None:
        certain = tuple(np.flatnonzero(self.window.seen.numpy()).tolist())
        if not (self._was_traced or distribute.active()):
            self.close(certain)
            return
        # The key holds what a trace cannot follow.
        if self._traced_flush is None:
            self._traced_flush = tf.function(lambda key: self.close(key[0]), autograph=False)
        moments = self.window.moments
        self._traced_flush((certain, len(moments.rows), id(moments.layers), self.guarded()))

    def reset(self) -> None:
        def across_replicas() -> None:
            self.window.clear()
            self.window.moments.forget()
            self.loss_scale.outstanding.assign(0.0)
            self.updated.assign(0)

        distribute.once(across_replicas)


def _growing_product(gradient: tf.Tensor, uses: int = 0) -> tf.Operation | None:
    """The last op of a weight's gradient, if it is better held back and its inputs kept instead.

    No data can make it fail, and then the large gradients need not all be there at once.
    """
    is_here = getattr(gradient, "graph", None) is tf.compat.v1.get_default_graph()
    if not is_here or len(gradient.consumers()) != uses:
        return None
    op = gradient.op
    if op.type == "Cast":
        return _growing_product(op.inputs[0], 1)
    if op.type not in ("MatMul", "Einsum") or any(t.shape.rank is None for t in op.inputs):
        return None
    own, *inputs = (
        math.prod(_USUAL_LENGTH if dim is None else dim for dim in tensor.shape)
        for tensor in (gradient, *op.inputs)
    )
    return op if sum(inputs) < own else None
