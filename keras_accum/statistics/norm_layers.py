"""Finds a model's BatchNormalization layers, and reads their moments as they run."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import keras
from keras import ops

from keras_accum._support import keras_internals
from keras_accum._support.aliases import Hook, Tensor
from keras_accum._support.hooks import intercept


class LayerCall(NamedTuple):
    """One call of a layer in training mode."""

    layer: keras.layers.BatchNormalization
    moments: Tensor


def batch_norms(model: keras.Layer) -> list[keras.layers.BatchNormalization]:
    layers = keras_internals.all_layers(model)
    return [layer for layer in layers if isinstance(layer, keras.layers.BatchNormalization)]


def is_poolable(layer: keras.layers.BatchNormalization) -> bool:
    return not (layer.trainable and getattr(layer, "renorm", False))


def check_poolable(layers: Iterable[keras.layers.BatchNormalization]) -> None:
    for layer in itertools.filterfalse(is_poolable, layers):
        raise ValueError(
            f"Layer '{layer.name}' has `renorm=True`, whose statistics cannot be pooled. It needs "
            "a step that can be traced, and `micro_batch_size` or a held window. Or use "
            "`renorm=False`, or freeze the layer."
        )


@contextlib.contextmanager
def watching(
    layer: keras.layers.BatchNormalization,
    on_moments: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]],
    on_update: Hook = lambda assign, value: value,
) -> Iterator[None]:
    """Shows a layer's moments to the caller, and holds back its own update of the statistics.

    Every mode that pools moments gets them here. The layer may be built within the block.

    Args:
        layer: The layer, whose own code still does the normalising.
        on_moments: Gets the inputs, their mask, their mean and their variance at each call in
            training mode. It returns the mean and the variance that the layer is to use.
        on_update: Is called as `on_update(assign, value)` in place of each assignment to a moving
            statistic. By default the assignment is dropped.
    """
    is_held = False

    def hold_updates() -> None:
        nonlocal is_held
        if layer.moving_mean is not None and not is_held:
            is_held = True
            for variable in statistics(layer):
                stack.enter_context(intercept(variable, "assign", on_update))

    def measure(original: Hook, inputs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        hold_updates()
        return on_moments(inputs, mask, *original(inputs, mask))

    with contextlib.ExitStack() as stack:
        stack.enter_context(keras_internals.intercept_moments(layer, measure))
        hold_updates()
        yield


def statistics(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the mean and the variance of a BatchNormalization or a Normalization layer."""
    if isinstance(layer, keras.layers.Normalization):
        return [layer.adapt_mean, layer.adapt_variance]
    return [layer.moving_mean, layer.moving_variance]


def positions(layer: keras.Layer, inputs: Tensor, mask: Tensor) -> tuple[list[int], Tensor | None]:
    """Returns the axes that the layer takes its moments over, and which entries count."""
    rank = len(inputs.shape)
    axes = [axis for axis in range(rank) if axis != layer.axis % rank]
    return axes, None if mask is None else ops.cast(mask, "bool")[..., None]


def take_step(layer: keras.Layer, count: Tensor, mean: Tensor, variance: Tensor) -> None:
    """Moves the layer's statistics towards these moments, in the channels that had any entries."""
    for moving, new in zip(statistics(layer), (mean, variance), strict=True):
        old = ops.cast(moving, new.dtype)
        moved = old * layer.momentum + new * (1.0 - layer.momentum)
        # The class's own method, since a hook on the object holds the layer's update back.
        keras.Variable.assign(moving, ops.cast(ops.where(count > 0, moved, old), moving.dtype))
