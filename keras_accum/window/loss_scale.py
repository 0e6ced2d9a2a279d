"""The loss scale, which moves once per window."""

from collections.abc import Sequence

import keras
from keras import ops

from keras_accum._support.aliases import Config, Tensor
from keras_accum._support.dtypes import COUNT
from keras_accum.window.runtime import Runtime
from keras_accum.window.variables import counter, per_replica

# Halving or doubling for ever would end at 0 or infinity, from where there is no way back.
_LIMITS = (2.0**-24, 2.0**100)


class LossScale:
    """A dynamic scale, a fixed one, or none.

    Args:
        runtime: That of the optimizer.
        settings: A `LossScaleOptimizer` to take settings from, which turns scaling on.
        fixed: A scale that never moves.
    """

    def __init__(
        self, runtime: Runtime, settings: keras.Optimizer | None, fixed: float | None
    ) -> None:
        self.runtime = runtime
        self.initial_scale = float(fixed or getattr(settings, "initial_scale", 2.0**15))
        self.growth_steps = None if fixed else getattr(settings, "dynamic_growth_steps", 2000)
        self.enabled = self.settled = settings is not None or fixed is not None
        self.scale = keras.Variable(
            self.initial_scale, dtype="float32", trainable=False, autocast=False, name="loss_scale"
        )
        self.finite_streak = counter("finite_streak")
        # Calls of `scale_loss` whose gradients have not come in yet, on this replica.
        self.outstanding = per_replica("outstanding", (), "float32")
        self.follow_global_policy()

    def follow_global_policy(self) -> None:
        if not self.settled and keras.config.dtype_policy().name == "mixed_float16":
            self.enabled = True

    def follow_model(self, needed: bool) -> None:
        """Turns scaling on or off as the model needs it, unless the user has chosen already."""
        if not self.settled:
            self.enabled, self.settled = needed, True

    def take_over(self, optimizer: keras.Optimizer) -> None:
        """Goes on from the scale that the optimizer has reached, if it is Keras's own kind."""
        if type(optimizer) is keras.optimizers.LossScaleOptimizer and optimizer.built:
            self.scale.assign(optimizer.dynamic_scale)
            self.finite_streak.assign(ops.cast(optimizer.step_counter, COUNT))

    def value(self) -> Tensor:
        if self.growth_steps:
            return self.runtime.read(self.scale)
        return ops.convert_to_tensor(self.initial_scale, "float32")

    def scale_loss(self, loss: Tensor) -> Tensor:
        self.follow_global_policy()
        if not self.enabled:
            return loss
        self.runtime.increase(self.outstanding, 1.0)
        return ops.multiply(loss, self._traceable_value())

    def unscaling(self, gradients: Sequence[Tensor]) -> Tensor:
        """Returns what to multiply gradients by, which is 1 unless their loss was scaled."""
        outstanding = self.runtime.read(self.outstanding)
        self.outstanding.assign(ops.maximum(outstanding - 1.0, 0.0))
        if self._shows_scaling(gradients):
            return 1.0 / self.value()
        return ops.where(outstanding > 0, 1.0 / self.value(), 1.0)

    def _traceable_value(self) -> Tensor:
        """Returns the scale as a tensor that `_shows_scaling` can find again."""
        return self.value()

    def _shows_scaling(self, gradients: Sequence[Tensor]) -> bool:
        """Whether the trace shows that the gradients are those of a scaled loss.

        Counting the calls is not enough where one loss's gradients are applied in several parts.
        """
        return False

    def update(self, finite: Tensor) -> None:
        """Halves the scale after an overflow, and doubles it after many windows without one."""
        if not (self.enabled and self.growth_steps):
            return
        streak = ops.where(finite, self.finite_streak + 1, 0)
        grow = streak >= self.growth_steps
        scale = self.value()
        changed = ops.where(finite, ops.where(grow, scale * 2, scale), scale / 2)
        self.scale.assign(ops.clip(changed, *_LIMITS))
        self.finite_streak.assign(ops.where(grow, 0, streak))

    def get_config(self) -> Config:
        return {
            "enabled": self.enabled,
            "initial_scale": self.initial_scale,
            "growth_steps": self.growth_steps,
        }

    def set_config(self, config: Config) -> None:
        """Takes saved settings, which then hold whatever the global policy is."""
        self.enabled, self.settled = config["enabled"], True
        self.initial_scale, self.growth_steps = config["initial_scale"], config["growth_steps"]
        self.scale.assign(self.initial_scale)
