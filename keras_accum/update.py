"""One call of the inner optimizer, on a gradient that all replicas share."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from keras_accum import _distribute, _internals
from keras_accum._intercept import intercept
from keras_accum.window import is_overwritten


def leaves(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """The optimizers that do the work: a `MultiOptimizer` has several."""
    return list(getattr(optimizer, "optimizers", [optimizer]))


def clip_adaptively(gradient: Any, weights: Any, limit: float) -> Any:
    """Caps each unit's gradient norm at `limit` times its weights' norm (Brock et al., 2021).

    A unit is an index of the last axis; a vector is one unit.
    """
    dtype = "float64" if gradient.dtype == "float64" else "float32"
    axes = list(range(len(gradient.shape) - 1)) or None

    def norm(values: Any) -> Any:
        return ops.sqrt(ops.sum(ops.square(ops.cast(values, dtype)), axes, keepdims=bool(axes)))

    # The floor lets weights that start at zero move.
    allowed = limit * ops.maximum(norm(weights), 1e-3)
    return gradient * ops.cast(allowed / ops.maximum(norm(gradient), allowed), gradient.dtype)


def run_inner(
    optimizer: keras.Optimizer,
    gradients: Sequence[Any],
    variables: Sequence[Any],
    gates: Mapping[int, tf.Tensor],
) -> None:
    """Runs across replicas.

    Args:
        optimizer: The inner optimizer.
        gradients: One for each variable, unscaled and summed over replicas.
        variables: All that the optimizer was built for.
        gates: For variables that may have had no gradient in the window, by index, whether they
            had one. If not, they and their slots stay as they are, as for a `None` gradient.
    """
    held = {
        _internals.variable_key(optimizer, variables[i]): (gate, tf.identity(variables[i]))
        for i, gate in gates.items()
    }

    def update_step(
        leaf: keras.Optimizer, original: Callable[..., Any], gradient: Any, variable: Any, rate: Any
    ) -> None:
        def step() -> None:
            if _is_stock_adam(leaf, original) and variable.dtype in ("float32", "float64"):
                _fused_adam(leaf, gradient, variable, rate)
            else:
                original(gradient, variable, rate)

        def undo_decay() -> None:
            variable.assign(before)

        gate, before = held.get(_internals.variable_key(optimizer, variable), (None, None))
        step() if gate is None else tf.cond(gate, step, undo_decay)

    def apply(gradients: Sequence[Any]) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_distribute.already_summed())
            for leaf in leaves(optimizer):
                stack.enter_context(_internals.averages_overwrite_locally(leaf))
            optimizer.apply(list(gradients), list(variables))

    with contextlib.ExitStack() as stack:
        stack.enter_context(_unscaled(optimizer))
        for leaf in leaves(optimizer):
            stack.enter_context(
                intercept(leaf, "update_step", functools.partial(update_step, leaf))
            )
        _distribute.each(apply, gradients)

    for i, (gate, before) in zip(gates, held.values(), strict=True):
        if variables[i].constraint is not None or is_overwritten(variables[i]):
            variables[i].assign(tf.where(gate, variables[i], before))


def _is_stock_adam(optimizer: keras.Optimizer, update_step: Any) -> bool:
    """AdamW counts too: its decay comes before the step."""
    return update_step.func is keras.optimizers.Adam.update_step and not optimizer.amsgrad


def _fused_adam(adam: keras.Optimizer, gradient: Any, variable: Any, rate: Any) -> None:
    """Keras's formula in one kernel, which passes over the variable once and needs no XLA."""
    numbers = (adam.iterations + 1, rate, adam.beta_1, adam.beta_2, adam.epsilon)
    step, rate, beta_1, beta_2, epsilon = (
        tf.cast(tf.convert_to_tensor(number, dtype_hint=variable.dtype), variable.dtype)
        for number in numbers
    )
    momentum, velocity = _internals.adam_slots(adam, variable)
    tf.raw_ops.ResourceApplyAdam(
        var=_internals.tf_variable(variable).handle,
        m=momentum.handle,
        v=velocity.handle,
        beta1_power=beta_1**step,
        beta2_power=beta_2**step,
        lr=tf.reshape(rate, ()),
        beta1=beta_1,
        beta2=beta_2,
        epsilon=epsilon,
        grad=tf.cast(gradient, variable.dtype),
    )


@contextlib.contextmanager
def _unscaled(optimizer: keras.Optimizer) -> Iterator[None]:
    """The window has undone a `loss_scale_factor` already."""
    factor, optimizer.loss_scale_factor = optimizer.loss_scale_factor, None
    try:
        yield
    finally:
        optimizer.loss_scale_factor = factor
