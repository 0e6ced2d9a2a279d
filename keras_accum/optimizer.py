"""`AccumulatingOptimizer`: the accumulator behind Keras's optimizer interface."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_accum._support import checks, keras_internals
from keras_accum._support.aliases import Config, Context, Store, Tensor, Variable
from keras_accum._support.dtypes import wide
from keras_accum.backend import backend
from keras_accum.window import update
from keras_accum.window.accumulator import Options
from keras_accum.window.saving import SavedState, ensure_built
from keras_accum.window.variables import as_int

# Settings that every Keras optimizer has. Here they are the inner optimizer's.
_FORWARDED = frozenset(
    {"weight_decay", "clipnorm", "clipvalue", "global_clipnorm"}
    | {"use_ema", "ema_momentum", "ema_overwrite_frequency"}
)
_FIXED = tuple(field.name for field in dataclasses.fields(Options))


# Being a `LossScaleOptimizer` keeps `compile` from putting one around it.
@keras.saving.register_keras_serializable(package="keras_accum")
class AccumulatingOptimizer(keras.optimizers.LossScaleOptimizer):
    """Updates once every `steps` calls, with the gradient of all of them.

    It is equal to this loop, on any number of replicas:

        total = 0
        for micro_batch in window:
            total += weight(micro_batch) * gradient(micro_batch)
        inner_optimizer.apply(total / sum(weight(micro_batch) for micro_batch in window))

    Under the global policy `mixed_float16` it also scales the loss.

    Args:
        inner_optimizer: An optimizer or its name. A `LossScaleOptimizer` is unwrapped and
            supplies the loss scale's settings, as does a `loss_scale_factor`.
        steps: The number of micro-batches in a window.
        reduction: `"mean"` or `"sum"`, of the window's gradients.
        skip_nonfinite: Whether to drop a window whose gradient is not finite. With loss scaling
            that always happens.
        adaptive_clip: The largest ratio of a unit's gradient norm to its weights' norm.
        track_norm: Whether to keep each update's `gradient_norm`.
        name: The optimizer's name.
    """

    def __init__(
        self,
        inner_optimizer: keras.Optimizer | str,
        steps: int,
        *,
        reduction: str = "mean",
        skip_nonfinite: bool = False,
        adaptive_clip: float | None = None,
        track_norm: bool = False,
        name: str | None = None,
    ) -> None:
        checks.require_supported_backend()
        steps = checks.positive_int("steps", steps)
        checks.one_of("reduction", reduction, "mean", "sum")
        checks.one_of("skip_nonfinite", skip_nonfinite, False, True)
        checks.one_of("track_norm", track_norm, False, True)
        adaptive_clip = _check_adaptive_clip(adaptive_clip)
        inner, scale_settings = _unwrap(inner_optimizer)
        with backend.scope(inner):
            # The rate is a function so that Keras makes no variable for it.
            keras.Optimizer.__init__(self, learning_rate=float, name=name)
        for setting in _FORWARDED:
            delattr(self, setting)
        options = Options(reduction, skip_nonfinite, adaptive_clip, track_norm)
        runtime = backend.runtime(inner)
        self._accumulator = backend.accumulator_type(runtime, inner, steps, options, scale_settings)
        self._accumulation = SavedState(self._accumulator)

    @property
    def inner_optimizer(self) -> keras.Optimizer:
        """The optimizer that makes the updates."""
        return self._accumulator.inner

    @property
    def steps(self) -> int:
        """The number of micro-batches in a window. A new value holds from the next window on."""
        return self._accumulator.next_length()

    @steps.setter
    def steps(self, value: int) -> None:
        if self._accumulator.sized_by:
            raise ValueError(
                f"`steps` has no effect on a model compiled with `{self._accumulator.sized_by}`. "
                "Compile with `accumulation_steps` to change the window as training goes."
            )
        self._accumulator.changed_steps.assign(checks.positive_int("steps", value))

    @property
    def pending_steps(self) -> Tensor:
        """The number of micro-batches in the unfinished window."""
        return self._accumulator.pending_steps()

    @property
    def has_updated(self) -> Tensor:
        """Whether the last `apply` or `flush` made an update."""
        return self._accumulator.has_updated()

    @property
    def gradient_norm(self) -> Tensor:
        """The last update's global gradient norm, unscaled and before any clipping."""
        if self._accumulator.norm is None:
            raise AttributeError  # `__getattr__` has the message.
        return self._accumulator.runtime.read(self._accumulator.norm)

    @property
    def skipped_updates(self) -> Tensor:
        """The number of windows that were dropped for a gradient that was not finite."""
        return self._accumulator.runtime.read(self._accumulator.skipped)

    @property
    def loss_scale(self) -> Tensor:
        """What `scale_loss` multiplies by now: 1 without loss scaling."""
        scale = self._accumulator.loss_scale
        return scale.value() if scale.enabled else ops.ones((), "float32")

    dynamic_scale = loss_scale  # `LossScaleOptimizer`'s name for it.

    @property
    def variables(self) -> list[keras.Variable]:
        accumulator = self._accumulator
        return [*accumulator.variables(), *accumulator.window.open_moments()]

    @property
    def built(self) -> bool:
        return "_accumulator" in vars(self) and self._accumulator.built

    @built.setter
    def built(self, _: bool) -> None:
        pass

    def build(self, var_list: Sequence[Variable]) -> None:
        backend.check_optimizer(self.inner_optimizer, var_list)
        self._accumulator.build(var_list)
        self._accumulation.deliver()

    @backend.unconverted
    def apply(
        self,
        grads: Sequence[Tensor],
        trainable_variables: Sequence[Variable] | None = None,
        weight: Tensor = None,
    ) -> None:
        """Adds one micro-batch's gradients, and updates if that fills the window.

        Args:
            grads: The gradients. Under a strategy, as for any Keras optimizer, those of a loss
                that is divided by the number of replicas. Keras's losses do that themselves.
            trainable_variables: Their variables. A built optimizer knows them.
            weight: What this replica's loss was averaged over, such as rows or tokens. The
                default is 1.
        """
        accumulator, grads = self._accumulator, list(grads)
        if not grads:
            return
        weight = _check_weight(weight)
        variables = list(
            accumulator.targets if trainable_variables is None else trainable_variables
        )
        _check_gradients(grads, variables)
        ensure_built(self, variables)
        backend.check_in_replica(accumulator.inner)
        accumulator.indices(variables)
        grads, variables = keras_internals.drop_missing(self, grads, variables)
        accumulator.receive(grads, variables, weight)

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Tensor, Variable]], weight: Tensor = None
    ) -> keras.Variable:
        """Does what `apply` does for pairs of gradient and variable, and returns `iterations`."""
        pairs = list(grads_and_vars)
        self.apply([pair[0] for pair in pairs], [pair[1] for pair in pairs], weight)
        return self.iterations

    @backend.unconverted
    def scale_loss(self, loss: Tensor) -> Tensor:
        """Scales a micro-batch's loss. `apply` then unscales its gradients."""
        return self._accumulator.loss_scale.scale_loss(loss)

    @backend.unconverted
    def flush(self) -> None:
        """Applies an unfinished window at its real size. With several workers, all must call it."""
        with self._accumulator.runtime.scope():
            self._accumulator.flush()

    @backend.unconverted
    def reset(self) -> None:
        """Drops an unfinished window."""
        self._accumulation.waiting_sums = []
        with self._accumulator.runtime.scope():
            self._accumulator.reset()

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        if self._accumulator.has_lost_state() or backend.is_fit_failing():
            return  # An interrupted `fit` makes no update, and its error must not be hidden.
        self.flush()
        # Before the first update there is no average to put into the weights.
        if self.built and as_int(self.iterations) > 0:
            self.inner_optimizer.finalize_variable_values(var_list)

    def exclude_from_weight_decay(
        self, var_list: Sequence[Variable] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Takes values for `variables`, or for the inner optimizer's alone."""
        self._accumulation.set_weights(weights)

    def stateless_apply(
        self,
        optimizer_variables: Sequence[Tensor],
        grads: Sequence[Tensor],
        trainable_variables: Sequence[Variable],
        weight: Tensor = None,
    ) -> tuple[list[Tensor], ...]:
        """Does what `apply` does without changing any variable. It is for the JAX backend.

        Returns:
            The new values of the trainable variables, and those of the optimizer's.
        """
        apply = functools.partial(self.apply, grads, weight=weight)
        return self._accumulator.stateless(apply, optimizer_variables, trainable_variables)

    def no_sync(self, model: object) -> Context:
        """Within the block, PyTorch's processes exchange gradients once for each update.

        Args:
            model: The `DistributedDataParallel`, whose own exchanges are then skipped.
        """
        return self._accumulator.no_sync(model)

    def save_own_variables(self, store: Store) -> None:
        self._accumulation.save_inner(store)

    def load_own_variables(self, store: Store) -> None:
        self._accumulation.load_inner(store)

    def get_config(self) -> Config:
        tracks = {"track_norm": True} if self.track_norm else {}
        inner = keras.optimizers.serialize(self.inner_optimizer)
        # Experiment trackers read the rate from here.
        rate = {k: v for k, v in inner["config"].items() if k == "learning_rate"}
        return {
            **tracks,
            **rate,
            "format_version": checks.FORMAT_VERSION,
            "name": self.name,
            "inner_optimizer": inner,
            "steps": self.steps,
            "reduction": self.reduction,
            "skip_nonfinite": self.skip_nonfinite,
            "adaptive_clip": self.adaptive_clip,
            "loss_scale": self._accumulator.loss_scale.get_config(),
        }

    @classmethod
    def from_config(cls, config: Config, custom_objects: Config | None = None) -> Self:
        config = dict(config)
        checks.readable_format(config.pop("format_version", None))
        scale = config.pop("loss_scale")
        saved = config.pop("inner_optimizer")
        if "learning_rate" in config:
            rate = config.pop("learning_rate")
            saved = {**saved, "config": {**saved["config"], "learning_rate": rate}}
        inner = keras.saving.deserialize_keras_object(saved, custom_objects)
        optimizer = cls(inner, **config)
        optimizer._accumulator.loss_scale.set_config(scale)
        return optimizer

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "_accumulator" not in vars(self):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        if name == "gradient_norm":
            raise AttributeError(
                "This optimizer keeps no `gradient_norm`. Make it with `track_norm=True`."
            )
        if name in _FIXED:
            return getattr(self._accumulator.options, name)
        return getattr(self.inner_optimizer, name)

    def __setattr__(self, name: str, value: object) -> None:
        if "_accumulation" not in vars(self) or name.startswith("_") or hasattr(type(self), name):
            super().__setattr__(name, value)
        elif name == "loss_scale_factor":
            # The first thing that a `LossScaleOptimizer` does to its inner optimizer.
            raise ValueError(
                "An AccumulatingOptimizer scales the loss itself, so it cannot go inside a "
                "LossScaleOptimizer or be given a `loss_scale_factor`. Swap them:\n"
                "  wrong: LossScaleOptimizer(AccumulatingOptimizer(optimizer, steps))\n"
                "  right: AccumulatingOptimizer(LossScaleOptimizer(optimizer), steps)"
            )
        elif name in _FIXED:
            raise AttributeError(f"`{name}` cannot change. Make a new AccumulatingOptimizer.")
        elif name not in vars(self) and hasattr(self.inner_optimizer, name):
            setattr(self.inner_optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        # Keras saves every optimizer that it finds here, and the inner one is saved already.
        return [name for name in super().__dir__() if name != "inner_optimizer"]


def _unwrap(optimizer: keras.Optimizer | str) -> tuple[keras.Optimizer, keras.Optimizer | None]:
    """Returns the optimizer that updates, and the `LossScaleOptimizer` that was around it."""
    checks.keras_3(type(optimizer))
    inner, scale_settings = keras.optimizers.get(optimizer), None
    if inner is None:
        raise ValueError('`inner_optimizer` must be an optimizer or a name, such as "adam".')
    if isinstance(inner, keras.optimizers.LossScaleOptimizer) and not _accumulates(inner):
        inner, scale_settings = inner.inner_optimizer, inner
    if any(map(_accumulates, [inner, *update.leaves(inner)])):
        raise ValueError(
            f"The inner optimizer '{inner.name}' accumulates gradients already. Pass a plain one, "
            "without `gradient_accumulation_steps`, and give the whole window as `steps`."
        )
    backend.check_optimizer(inner)
    return inner, scale_settings


def _accumulates(optimizer: keras.Optimizer) -> bool:
    return isinstance(optimizer, AccumulatingOptimizer) or bool(
        optimizer.gradient_accumulation_steps
    )


def _check_adaptive_clip(value: object) -> float | None:
    if value is None:
        return None
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 < float(value) < math.inf
    ):
        raise ValueError(
            "`adaptive_clip` must be a positive number or None. Received: "
            f"adaptive_clip={value!r}. 0.01 is usual."
        )
    return float(value)


def _check_weight(weight: Tensor) -> Tensor | None:
    if weight is None:
        return None
    given = weight if ops.is_tensor(weight) else np.asarray(weight, wide())
    tensor = ops.convert_to_tensor(given, wide())
    known = backend.known_value(tensor)
    if not backend.may_have_shape(tensor, ()) or (known is not None and not 0 <= known < math.inf):
        raise ValueError(
            f"`weight` must be one finite number of 0 or more. Received: weight={weight}. Pass "
            "the number of rows or tokens that the loss was averaged over."
        )
    return tensor


def _check_gradients(gradients: Sequence[Tensor], variables: Sequence[Variable]) -> None:
    """Checks the call before anything is added, so that a bad one leaves the window as it was."""
    if len(gradients) != len(variables):
        raise ValueError(
            f"Each variable needs one gradient. Received {len(gradients)} gradients for "
            f"{len(variables)} variables. Pass both lists: `apply(grads, variables)`."
        )
    for gradient, variable in zip(gradients, variables, strict=True):
        if not backend.may_have_shape(gradient, variable.shape):
            raise ValueError(
                f"Variable '{variable.name}' has shape {variable.shape}, but its gradient has "
                f"shape {gradient.shape}. Pass gradients and variables in the same order."
            )
