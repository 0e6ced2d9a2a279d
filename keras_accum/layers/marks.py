"""`row_wise` and `whole_batch`, by which users tell the plan what no graph can show."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import keras

from keras_accum._support import hooks, keras_internals, scoped
from keras_accum._support.aliases import Context, Data, Function

T = TypeVar("T")
ROW_WISE, WHOLE_BATCH = MARKS = ("row_wise", "whole_batch")
_ATTRIBUTE = "_accumulation_mark"


def row_wise(layer_or_function: T) -> T:
    """Vouches that a layer or a function treats each row by itself, and returns it.

    It then runs on each micro-batch, even if it calls Python or uses an op that would otherwise
    run on the whole batch. Each of its results must have one entry for each row, and it may
    neither call `add_loss` nor assign what it computes from its rows.

    Args:
        layer_or_function: A layer, a class of layers, or a function of tensors. For a function,
            use what is returned.
    """
    return _marked(layer_or_function, ROW_WISE)


def whole_batch(layer_or_function: T) -> T:
    """Says that a layer or a function must see all rows of the batch, and returns it.

    Nothing within the call is then trusted to treat each row by itself, and BatchNormalization
    within it is exact even under `batch_norm="pooled"`. Across steps, its windows are held.

    Args:
        layer_or_function: A layer, a class of layers, or a function of tensors. For a function,
            use what is returned.
    """
    return _marked(layer_or_function, WHOLE_BATCH)


def _marked(target: object, mark: str) -> Any:
    if issubclass(target if isinstance(target, type) else type(target), keras.Layer):
        setattr(target, _ATTRIBUTE, mark)
        return target
    if not callable(target) or isinstance(target, type):
        raise TypeError(f"`{mark}` takes a layer or a function. Received: {target!r}.")

    @functools.wraps(target, updated=())
    def marked(*args: object, **kwargs: object) -> Any:
        if (handler := scoped.current(handling_functions)) is None:
            return target(*args, **kwargs)
        name = getattr(target, "__name__", type(target).__name__)
        return handler(mark, name, target, *args, **kwargs)

    return marked


def mark_of(layer: keras.Layer) -> str | None:
    """Returns the mark that the layer has, or else that of its class."""
    return getattr(layer, _ATTRIBUTE, None)


def handling_functions(handler: Function) -> Context:
    """Within the block, a marked function calls `handler(mark, name, function, *args)` instead."""
    return scoped.setting(handling_functions, handler)


def handling_all(model: keras.Layer, handler: Function) -> Context:
    """Like `handling_functions`, and the same goes for the calls of the model's marked layers."""

    def call(layer: keras.Layer, /, *args: object, **kwargs: object) -> Data:
        return handler(mark_of(layer), layer.name, *args, **kwargs)

    marked = filter(mark_of, keras_internals.all_layers(model))
    return hooks.together(handling_functions(handler), hooks.intercept_each(marked, "call", call))


def on_whole_batch(model: keras.Model, callback: Callable[[str], None]) -> Context:
    """Calls back with the name of each layer that is marked `whole_batch`.

    Within the block it does so for each call of such a function too.
    """
    for layer in keras_internals.all_layers(model):
        if mark_of(layer) == WHOLE_BATCH:
            callback(layer.name)
    outer = scoped.current(handling_functions)

    def handle(mark: str, name: str, function: Function, /, *args: object, **kwargs: object) -> Any:
        if mark == WHOLE_BATCH:
            callback(name)
        return outer(mark, name, function, *args, **kwargs) if outer else function(*args, **kwargs)

    return handling_functions(handle)


def of_layers(model: keras.Model) -> dict[str, list[int]]:
    """Returns the numbers of the model's layers that have each mark, for saving."""
    numbers: dict[str, list[int]] = {}
    for number, layer in enumerate(keras_internals.all_layers(model)):
        if mark := mark_of(layer):
            numbers.setdefault(mark, []).append(number)
    return numbers


def restore(model: keras.Model, saved: Mapping[str, Sequence[int]]) -> None:
    """Marks a loaded model's layers as `of_layers` found them."""
    for number, layer in enumerate(keras_internals.all_layers(model)):
        for mark in (mark for mark, numbers in saved.items() if number in numbers):
            _marked(layer, mark)
