"""The private names of Keras that only its JAX backend has. A contract test holds each of them."""

import contextlib
import inspect
import sys
import types
from collections.abc import Iterator, Sequence
from traceback import FrameSummary
from typing import Any

import jax
import keras
from keras.src.backend.common import global_state
from keras.src.backend.common.stateless_scope import get_stateless_scope

from keras_accum._support.aliases import Data

stateless_scope = get_stateless_scope


def put(variables: Sequence[keras.Variable], values: Sequence[jax.Array]) -> None:
    """Gives variables the values that `fit` has taken out of them, at no cost."""
    for variable, value in zip(variables, values, strict=True):
        variable._value = value


def is_emptied(variable: keras.Variable) -> bool:
    """Whether `fit` has taken the variable's value out, or a step has reused its memory."""
    return variable._value is None or variable._value.is_deleted()


def values_of(variables: Sequence[keras.Variable]) -> list[jax.Array]:
    """Returns their arrays, whatever scope is open."""
    return [variable._value for variable in variables]


@contextlib.contextmanager
def without_stateless_scope() -> Iterator[None]:
    scope = stateless_scope()
    global_state.set_global_attribute("stateless_scope", None)
    try:
        yield
    finally:
        global_state.set_global_attribute("stateless_scope", scope)


def next_batches(model: keras.Model, iterator: Iterator[Data]) -> list[Data]:
    """Returns the batches that Keras's own function would take from the iterator in one call."""
    batches: list[Data] = []
    eager = types.SimpleNamespace(
        run_eagerly=True, jit_compile=False, steps_per_execution=model.steps_per_execution
    )

    def note(state: None, data: Data) -> tuple[None, None]:
        batches.append(data)
        return None, state

    keras.Model._make_function(eager, note)(None, iterator)
    return batches


def is_fit_failing() -> bool:
    """Whether an error is on its way out of `fit`, whose `finally` block still runs."""
    error, fit = sys.exception(), inspect.unwrap(keras.Model.fit).__code__
    # While the block runs, the error's traceback has got as far as `fit` and no further.
    return bool(error and error.__traceback__ and error.__traceback__.tb_frame.f_code is fit)


def is_of_trace(tracer: jax.core.Tracer, state: Any) -> bool:
    """Whether a tracer belongs to the trace that `get_opaque_trace_state` has described."""
    return tracer._trace is state._trace_ref()


def frames_of(source: Any) -> list[FrameSummary]:
    """Returns the calls that led to an op, outermost first."""
    frames = source.traceback.frames[::-1] if source.traceback else []
    return [
        FrameSummary(f.file_name, f.line_num, f.function_name, lookup_line=False) for f in frames
    ]
