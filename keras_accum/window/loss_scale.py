"""The loss scale, which moves once per window."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_accum._support.graphs import reach

# Halving or doubling for ever would end at 0 or infinity, from where there is no way back.
_LIMITS = (2.0**-24, 2.0**100)
# For each graph, the names of the ops by which its losses were scaled, with their owners' ids.
_factors: weakref.WeakKeyDictionary[tf.Graph, set[tuple[int, str]]] = weakref.WeakKeyDictionary()


class LossScale(tf.Module):
    """A dynamic scale, a fixed one, or none.

    Args:
        settings: A `LossScaleOptimizer` to take settings from, which turns scaling on.
        fixed: A scale that never moves.
    """

    def __init__(self, settings: Any = None, fixed: float | None = None) -> None:
        super().__init__(name="loss_scale")
        self.initial_scale = float(fixed or getattr(settings, "initial_scale", 2.0**15))
        self.growth_steps = None if fixed else getattr(settings, "dynamic_growth_steps", 2000)
        self.enabled = self.settled = settings is not None or fixed is not None
        self.scale = keras.Variable(
            self.initial_scale, dtype="float32", trainable=False, autocast=False, name="loss_scale"
        )
        self.finite_streak = keras.Variable(0, dtype="int64", trainable=False, name="finite_streak")
        # Calls of `scale_loss` whose gradients have not come in yet, on this replica.
        self.outstanding = tf.Variable(
            0.0,
            trainable=False,
            synchronization=tf.VariableSynchronization.ON_READ,
            aggregation=tf.VariableAggregation.SUM,
        )
        self.follow_global_policy()

    def follow_global_policy(self) -> None:
        if not self.settled and keras.config.dtype_policy().name == "mixed_float16":
            self.enabled = True

    def follow_model(self, needed: bool) -> None:
        """The mixin knows better than the global policy, but not better than the user."""
        if not self.settled:
            self.enabled, self.settled = needed, True

    def value(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.scale if self.growth_steps else self.initial_scale)

    def scale_loss(self, loss: Any) -> Any:
        self.follow_global_policy()
        if not self.enabled:
            return loss
        self.outstanding.assign_add(1.0)
        factor = self.value()
        if not tf.executing_eagerly():
            _factors.setdefault(factor.graph, set()).add((id(self), factor.op.name))
        return keras.ops.multiply(loss, factor)

    def claim(self, gradients: Sequence[Any]) -> tf.Tensor:
        """What to multiply incoming gradients by: 1, unless their loss was scaled."""
        outstanding = self.outstanding.read_value()
        self.outstanding.assign(tf.maximum(outstanding - 1.0, 0.0))
        if self._shows_scaling(gradients):
            return 1.0 / self.value()
        return tf.where(outstanding > 0, 1.0 / self.value(), 1.0)

    def _shows_scaling(self, gradients: Sequence[Any]) -> bool:
        """A graph shows it, also where one loss's gradients are applied in several calls."""
        tensors = [getattr(gradient, "values", gradient) for gradient in gradients]
        ops = reach([t.op for t in tensors if tf.is_symbolic_tensor(t)], _sources)
        return any((id(self), op.name) in _factors.get(op.graph, ()) for op in ops)

    def update(self, finite: tf.Tensor) -> None:
        if not (self.enabled and self.growth_steps):
            return
        streak = tf.where(finite, self.finite_streak + 1, 0)
        grow = streak >= self.growth_steps
        change = tf.where(finite, tf.where(grow, 2.0, 1.0), 0.5)
        self.scale.assign(tf.clip_by_value(self.value() * change, *_LIMITS))
        self.finite_streak.assign(tf.where(grow, tf.zeros_like(streak), streak))

    def get_config(self) -> dict[str, Any]:
        return {
            "enabled": self.enabled,
            "initial_scale": self.initial_scale,
            "growth_steps": self.growth_steps,
        }

    def set_config(self, config: dict[str, Any]) -> None:
        """Saved settings hold under whatever policy they are loaded."""
        self.enabled, self.settled = config["enabled"], True
        self.initial_scale, self.growth_steps = config["initial_scale"], config["growth_steps"]
        self.scale.assign(self.initial_scale)


def _sources(op: tf.Operation) -> Iterator[tf.Operation]:
    """The ops whose results it takes, also from the graph around a branch."""
    yield from (tensor.op for tensor in op.inputs)
    for outer, inner in op.graph.captures if op.type == "Placeholder" else ():
        if inner is op.outputs[0] and tf.is_symbolic_tensor(outer):
            yield outer.op
