"""`row_wise`, by which users tell the plan what no graph can show."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import keras

from keras_accum._support import scoped
from keras_accum._support.aliases import Context

T = TypeVar("T")

_FLAG = "_is_row_wise"


def row_wise(layer_or_function: T) -> T:
    """Vouches that a layer or a function treats each row by itself, and returns it.

    With `micro_batch_size` it then runs on each micro-batch, even if it uses an op that would
    otherwise run on the whole batch. Everywhere else it is unchanged. Each of its results must
    have one entry for each row, and it may neither call `add_loss` nor assign what it computes
    from its rows.

    Args:
        layer_or_function: A layer, a class of layers, or a function of tensors. For a function,
            use what is returned.
    """
    target: Any = layer_or_function
    if isinstance(target, keras.Layer) or (
        isinstance(target, type) and issubclass(target, keras.Layer)
    ):
        setattr(target, _FLAG, True)
        return layer_or_function
    if not callable(target) or isinstance(target, type):
        raise TypeError(f"`row_wise` takes a layer or a function. Received: {target!r}.")

    @functools.wraps(target, updated=())
    def marked(*args: Any, **kwargs: Any) -> Any:
        if (handler := scoped.current(handling_functions)) is None:
            return target(*args, **kwargs)
        return handler(getattr(target, "__name__", type(target).__name__), target, *args, **kwargs)

    return marked  # type: ignore[return-value]


def is_vouched(layer: keras.Layer) -> bool:
    """Whether the layer, or its class, is marked `row_wise`."""
    return getattr(layer, _FLAG, False)


def handling_functions(handler: Callable[..., Any]) -> Context:
    """Within the block, a marked function calls `handler(name, function, *args)` in its place."""
    return scoped.holding(handling_functions, handler)
