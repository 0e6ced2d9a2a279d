"""Turns steps that assign variables into pure functions of their values, and back."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import keras

from keras_accum._support.aliases import Data, Logs, Run, Step
from keras_accum.backend.jax import devices, internals
from keras_accum.backend.jax.scopes import InnerScope, is_stateless

T = TypeVar("T")
# The values of the groups of variables, as Keras's steps take and return them.
State = Sequence[Sequence[jax.Array]]
Groups = Sequence[Sequence[keras.Variable]]


def variables_of(model: keras.Model, phase: str = "train") -> Groups:
    """Returns the variables whose values Keras's step for this phase takes."""
    groups = [model.trainable_variables, model.non_trainable_variables]
    if phase == "train":
        groups.append(model.optimizer.variables if getattr(model, "optimizer", None) else [])
    return groups if phase == "predict" else [*groups, model.metrics_variables]


def flat(groups: Sequence[Sequence[T]]) -> list[T]:
    return list(itertools.chain.from_iterable(groups))


def read(groups: Groups) -> tuple[list[jax.Array], ...]:
    return tuple([variable.value for variable in group] for group in groups)


def as_step(model: keras.Model, phase: str, method: Run) -> Step:
    def step(data: Data) -> Logs:
        groups = variables_of(model, phase)
        before = read(groups)
        logs, after = method(before, data)
        after = (before[0], after) if phase == "predict" else after
        for variable, old, new in zip(*map(flat, (groups, before, after)), strict=True):
            if new is not old:
                variable.assign(new)
        return logs

    return step


def by_hand(model: keras.Model, phase: str, step: Step) -> Run:
    def method(state: State, data: Data) -> tuple[Logs, Data]:
        groups = variables_of(model, phase)
        with InnerScope(zip(flat(groups), flat(state), strict=True)):
            logs = step(jax.tree.map(devices.as_array, data))
            after = read(groups)
        return logs, after[1] if phase == "predict" else after

    return method if model.run_eagerly else jax.jit(method)


def pure(variables: Sequence[keras.Variable], step: Step) -> Run:
    """Returns a function of the variables' values and a batch. It returns logs and new values."""

    def function(values: Sequence[jax.Array], data: Data) -> tuple[Logs, list[jax.Array]]:
        with InnerScope(zip(variables, values, strict=True)) as scope:
            logs = step(data)
        return logs, list(map(scope.get_current_value, variables))

    return function


def jitted(variables: Sequence[keras.Variable], function: Run, phase: str) -> Run:
    """Compiles a `pure` function, which then reuses the memory of the values that it is given."""
    shardings = [v.sharding for v in internals.values_of(variables)] if devices.mesh() else None

    def step(values: Sequence[jax.Array], data: Data) -> tuple[Logs, Data]:
        return function(values, data)

    step.__name__ = f"{phase}_step"  # For profiles, and for JAX's logs and cache.
    return jax.jit(step, donate_argnums=0, out_shardings=(None, shardings))


def run_on(variables: Sequence[keras.Variable], function: Run, data: Data) -> Logs:
    """Calls a `pure` function with the variables' values, and gives them the new ones."""
    if not is_stateless():
        logs, values = function(internals.values_of(variables), data)
        internals.put(variables, values)
        return logs
    logs, values = function([variable.value for variable in variables], data)
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
    return logs


class Compiled:
    """Runs a step on the model's variables. If it fails while it is traced, it changes nothing."""

    def __init__(
        self,
        model: keras.Model,
        phase: str,
        step: Step,
        more_state: Callable[[], Sequence[keras.Variable]] = list,
        is_eager: bool = False,
    ) -> None:
        self._of_model, self._step = flat(variables_of(model, phase)), step
        self._more_state, self._is_eager, self._phase = more_state, is_eager, phase
        self._start_anew()

    def _start_anew(self) -> None:
        self._more = list(self._more_state())
        self._variables = [*self._of_model, *self._more]
        self._function = pure(self._variables, self._checked_step)
        if not self._is_eager:
            self._function = jitted(self._variables, self._function, self._phase)

    def _checked_step(self, data: Data) -> Logs:
        logs = self._step(data)
        if len(self._more_state()) != len(self._more):
            raise _HasMoreState
        return logs

    def __call__(self, data: Data) -> Logs:
        try:
            return run_on(self._variables, self._function, data)
        except _HasMoreState:
            self._start_anew()
        return self(data)


class _HasMoreState(Exception):
    """Ends a trace that has made a variable, which must be among the function's arguments."""


def for_keras(model: keras.Model, phase: str, function: Run) -> Run:
    """Keeps the values in the variables, where Python can see them between the steps.

    Keras takes them out whenever it starts to pass a state, so they are put back at once.
    """

    def on_variables(state: State, iterator: Iterator[Data]) -> tuple[Logs, Data]:
        if any(state):
            internals.put(flat(variables_of(model, phase)), flat(state))
        if phase != "predict":
            return function(iterator), ((),) * len(state)
        outputs = list(map(function, internals.next_batches(model, iterator)))
        return jax.tree.map(lambda *parts: jax.numpy.concatenate(parts), *outputs), ((), ())

    return on_variables
