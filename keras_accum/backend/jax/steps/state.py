"""A model's state as Keras's steps take it: the values of its variables, in groups."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras

from keras_accum._support.aliases import Data, Run
from keras_accum.backend.jax import devices, internals
from keras_accum.models.step import running
from keras_accum.statistics import norm_layers
from keras_accum.window.accumulator import Accumulator, accumulator_of, is_wrapper

Groups = Sequence[Sequence[keras.Variable]]


def variables_of(model: keras.Model, phase: str = "train") -> Groups:
    groups = [model.trainable_variables, model.non_trainable_variables]
    if phase == "train":
        groups.append(model.optimizer.variables if model.optimizer else [])
    return groups if phase == "predict" else [*groups, model.metrics_variables]


def read(groups: Groups) -> tuple[list[Any], ...]:
    return tuple([variable.value for variable in group] for group in groups)


def write(groups: Groups, state: Any) -> None:
    for variables, values in zip(groups, state, strict=True):
        internals.put(variables, values)


def idle_accumulators(model: keras.Model) -> list[int]:
    """Returns where among the state's arrays an empty window has its sums.

    On a mesh, each device's total differs from the others', and so cannot be part of the state.
    """
    if devices.mesh() or not is_wrapper(model.optimizer):
        return []
    window = accumulator_of(model.optimizer).window
    if not internals.is_emptied(window.pending) and window.pending.numpy():
        return []
    sums = set(map(id, window.sums))
    flat = (variable for group in variables_of(model) for variable in group)
    return [i for i, variable in enumerate(flat) if id(variable) in sums]


def losing_nothing(model: keras.Model, phase: str, function: Run) -> Run:
    """Gives the variables their values back if a step fails, since Keras has emptied them."""

    def guarded(state: Any, iterator: Any) -> Any:
        try:
            return function(state, iterator)
        except BaseException:
            if not any(leaf.is_deleted() for leaf in jax.tree.leaves(state)):
                write(variables_of(model, phase), state)
                internals.mark_as_synced(model)
            raise

    return guarded


def compiled(model: keras.Model, step: Run, is_eager: bool = False) -> Run:
    """Returns a function that runs a pure `train_step` on the variables, as `fit` would."""
    groups = variables_of(model)
    shardings = jax.tree.map(lambda value: value.sharding, read(groups)) if devices.mesh() else None
    jitted = step if is_eager else jax.jit(step, donate_argnums=0, out_shardings=(None, shardings))

    def run(data: Data) -> Any:
        logs, state = jitted(read(groups), data)
        write(groups, state)
        internals.mark_as_synced(model)
        return logs

    return run


def as_one_window(model: keras.Model, method: Run, accumulators: Sequence[Accumulator]) -> Run:
    """Returns a `train_step` for a whole window, within which these wrappers update at once."""

    def step(state: Any, data: Data) -> Any:
        with running(model), contextlib.ExitStack() as stack:
            for accumulator in accumulators:
                stack.enter_context(accumulator.redirected(accumulator.update_now))
            logs, new = method(state, data)
        return logs, _without_dropped_statistics(model, state, new)

    return step


def _without_dropped_statistics(model: keras.Model, old: Any, new: Any) -> Any:
    """Puts the moving statistics back if the window was dropped for its gradient."""
    if not (is_wrapper(model.optimizer) and accumulator_of(model.optimizer).guarded()):
        return new
    skipped = [*map(id, model.optimizer.variables)].index(
        id(accumulator_of(model.optimizer).skipped)
    )
    was_dropped = new[2][skipped] > old[2][skipped]
    layers = norm_layers.batch_norms(model)
    statistics = {id(variable) for layer in layers for variable in layer.non_trainable_weights}
    values = [
        jnp.where(was_dropped, before, after) if id(variable) in statistics else after
        for variable, before, after in zip(
            model.non_trainable_variables, old[1], new[1], strict=True
        )
    ]
    return (new[0], values, *new[2:])
