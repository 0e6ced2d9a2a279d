"""One call of the inner optimizer, on a gradient that all replicas share."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import keras
from keras import ops

from keras_accum._support import hooks, keras_internals
from keras_accum._support.aliases import Context, Function, Tensor, Variable
from keras_accum.window.runtime import Runtime
from keras_accum.window.variables import is_overwritten


def leaves(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Returns the optimizers that do the work. A `MultiOptimizer` has several."""
    return list(getattr(optimizer, "optimizers", [optimizer]))


def treats_occurrences_apart(optimizer: keras.Optimizer) -> bool:
    """Whether its update can change if the slices of a sparse gradient are summed first."""
    linear = keras.optimizers.SGD.update_step, keras.optimizers.Lion.update_step
    return any(
        type(leaf).update_step not in linear
        or leaf.clipnorm
        or leaf.clipvalue
        or leaf.global_clipnorm
        for leaf in leaves(optimizer)
    )


def clip_adaptively(gradient: Tensor, weights: Tensor, limit: float) -> Tensor:
    """Caps each unit's gradient norm at `limit` times its weights' norm (Brock et al., 2021).

    A unit is an index of the last axis; a vector is one unit.
    """
    dtype = "float64" if gradient.dtype == "float64" else "float32"
    axes = list(range(len(gradient.shape) - 1)) or None

    def norm(values: Tensor) -> Tensor:
        return ops.sqrt(ops.sum(ops.square(ops.cast(values, dtype)), axes, keepdims=bool(axes)))

    # The floor lets weights that start at zero move.
    allowed = limit * ops.maximum(norm(weights), 1e-3)
    return gradient * ops.cast(allowed / ops.maximum(norm(gradient), allowed), gradient.dtype)


def run_inner(
    runtime: Runtime,
    optimizer: keras.Optimizer,
    gradients: Sequence[Tensor],
    variables: Sequence[Variable],
    had_gradient: Mapping[int, Tensor],
) -> None:
    """Calls the inner optimizer once. It runs across replicas.

    Args:
        runtime: That of the optimizer.
        optimizer: The inner optimizer.
        gradients: One for each variable, unscaled and summed over replicas.
        variables: All that the optimizer was built for.
        had_gradient: For each variable that may have had no gradient in the window, by index,
            whether it had one. If not, it and its slots stay as they are, as for `None`.
    """
    doubtful = {
        keras_internals.variable_key(optimizer, variables[i]): (had_one, runtime.read(variables[i]))
        for i, had_one in had_gradient.items()
    }

    def update_step(
        leaf: keras.Optimizer,
        original: Function,
        gradient: Tensor,
        variable: Variable,
        rate: Tensor,
    ) -> None:
        def step() -> None:
            if not runtime.fused_update(leaf, original.func, gradient, variable, rate):  # type: ignore[attr-defined]
                original(gradient, variable, rate)

        def undo_decay() -> None:
            variable.assign(before)

        had_one, before = doubtful.get(
            keras_internals.variable_key(optimizer, variable), (None, None)
        )
        step() if had_one is None else runtime.when(had_one, step, undo_decay)

    def hooked() -> Context:
        averages = map(keras_internals.averages_overwrite_locally, leaves(optimizer))
        steps = hooks.intercept_each(leaves(optimizer), "update_step", update_step)
        return hooks.together(steps, *averages)

    def apply(gradients: Sequence[Tensor]) -> None:
        with hooked(), runtime.already_summed():
            runtime.apply(optimizer, gradients, variables)

    # Hooks belong to a thread, and the strategy decides which one runs `update_step`.
    with _unscaled(optimizer), hooked():
        runtime.each(apply, gradients)

    for i, (had_one, before) in zip(had_gradient, doubtful.values(), strict=True):
        if variables[i].constraint is not None or is_overwritten(variables[i]):
            variables[i].assign(ops.where(had_one, ops.convert_to_tensor(variables[i]), before))


@contextlib.contextmanager
def _unscaled(optimizer: keras.Optimizer) -> Iterator[None]:
    """Takes the optimizer's `loss_scale_factor` off, because the window has undone it already."""
    factor, optimizer.loss_scale_factor = optimizer.loss_scale_factor, None
    try:
        yield
    finally:
        optimizer.loss_scale_factor = factor
