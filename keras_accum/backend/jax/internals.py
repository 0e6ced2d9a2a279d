"""The private names of Keras that only its JAX backend has. A contract test holds each of them."""

import types
from collections.abc import Sequence
from typing import Any

import keras
from keras.src.backend.common.stateless_scope import get_stateless_scope

from keras_accum._support.aliases import Data, Run, Tensor

stateless_scope = get_stateless_scope


def put(variables: Sequence[keras.Variable], values: Sequence[Tensor]) -> None:
    """Gives variables the values that `fit` has taken out of them, at no cost."""
    for variable, value in zip(variables, values, strict=True):
        variable._value = value


def is_emptied(variable: keras.Variable) -> bool:
    """Whether `fit` has taken the variable's value out, or a step has reused its memory."""
    return variable._value is None or variable._value.is_deleted()


def mark_as_synced(model: keras.Model) -> None:
    """Tells `fit` that the variables hold the state, so that it drops its own copy."""
    model._jax_state_synced = True


def for_each_batch(model: keras.Model, step: Run) -> Run:
    """Returns a function of state and iterator that calls the step `steps_per_execution` times."""
    eager = types.SimpleNamespace(
        run_eagerly=True, jit_compile=False, steps_per_execution=model.steps_per_execution
    )
    return keras.Model._make_function(eager, step)


def build(model: keras.Model, data: Data) -> None:
    """Builds the layers, losses, metrics and optimizer as `fit` does."""
    model._symbolic_build(data_batch=data)


def frames_of(source: Any) -> list[tuple[str, int, str]]:
    """Returns the file, line and function of each call that led to an op, outermost first."""
    frames = source.traceback.frames if source.traceback else []
    return [(frame.file_name, frame.line_num, frame.function_name) for frame in frames[::-1]]
