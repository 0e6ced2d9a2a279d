"""Where in the user's code a traced op was made, and the errors that point there."""

import functools
import itertools
import os
import re
import types
from collections.abc import Callable, Collection

import keras
import tensorflow as tf

from keras_accum._support.aliases import Data
from keras_accum.plan.errors import ConstantRows, Refused
from keras_accum.plan.report import Place

_GRADIENT_SCOPE = re.compile(r"(gradient_tape|gradients)(_\d+)?/")
_LIBRARIES = tuple(os.path.dirname(library.__file__) + os.sep for library in (keras, tf))


def place_of(op: tf.Operation) -> Place:
    return Place.innermost(op.traceback.get_user_frames() if op.traceback else (), _LIBRARIES)


def place_of_error(error: BaseException) -> Place:
    return error.place if isinstance(error, ConstantRows) else Place.of_error(error, _LIBRARIES)


def is_gradient(op: tf.Operation) -> bool:
    """Whether its name says so. That serves for messages, and proves nothing."""
    return bool(_GRADIENT_SCOPE.match(op.name))


def forward_of(op: tf.Operation) -> tf.Operation:
    """Returns the op that a gradient's op is for, going by its inputs or else by its name.

    It serves messages only.
    """
    if not op.inputs or not is_gradient(op):
        return op
    inputs, scope = list(map(id, op.inputs)), op.name.partition("/")[2].rpartition("/")[0]
    alike = (r for r in op.inputs[0].consumers() if list(map(id, r.inputs)) == inputs)
    named = (r for r in op.graph.get_operations() if r.name == scope)
    return next((r for r in itertools.chain(alike, named) if not is_gradient(r)), op)


def layer_of(op: tf.Operation, names: Collection[str]) -> str | None:
    """Returns the innermost of these layers that made the op, going by its name scopes."""
    for scope in reversed(op.name.split("/")[:-1]):
        # TensorFlow appends a number to a scope that is entered again, and `Layer` enters twice.
        for name in (scope.rpartition("_")[0], scope):
            if name in names:
                return name
    return None


@functools.cache
def calling_from(place: Place) -> Callable[[Callable[[], Data]], Data]:
    """Calls a function from a frame that claims this place.

    TensorFlow notes the stack of each op for its errors, so a copied op still leads to its line.
    """
    code = (lambda function: function()).__code__
    moved = code.replace(co_filename=place.file, co_firstlineno=place.line, co_name=place.function)
    return types.FunctionType(moved, {})


def escaped(op: tf.Operation | None) -> Refused:
    where = f" It reaches a `{op.type}` at {place_of(op)}." if op is not None else ""
    return Refused(
        "A call that is trusted to treat each row by itself lets out a value that is not one of "
        f"its results.{where} It may not assign what it computes from its rows, call `add_loss`, "
        "or use a differentiated tensor that is not among its arguments. Move that part out of "
        "`row_wise`, or pass the tensor in."
    )
