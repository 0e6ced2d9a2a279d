"""Finds a model's BatchNormalization layers, and reads their moments as they run."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import keras
from keras import ops

from keras_accum._support import keras_internals
from keras_accum._support.aliases import Data, Hook, Tensor
from keras_accum._support.dtypes import wide
from keras_accum._support.hooks import intercept
from keras_accum.statistics import moments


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
            f"Layer '{layer.name}' has `renorm=True`, whose statistics cannot be pooled over "
            "batches. Use `renorm=False`, freeze the layer, or train with `micro_batch_size`."
        )


@contextlib.contextmanager
def watching(
    layers: Iterable[keras.layers.BatchNormalization],
    on_moments: Callable[[keras.Layer, Tensor, Tensor, Tensor, Tensor], object],
    on_update: Callable[[keras.Layer], object] = lambda _: None,
) -> Iterator[None]:
    """Shows the layers' moments to the caller, and drops their own updates of the statistics.

    Every mode that pools moments gets them here. A layer may be built within the block.

    Args:
        layers: Their own code still does the normalising.
        on_moments: Gets the layer, its inputs, their mask, their mean and their variance, at each
            call in training mode.
        on_update: Gets the layer in place of each assignment to one of its moving statistics.
    """
    frozen: set[keras.Layer] = set()

    def drop(layer: keras.Layer, _: Hook, value: Tensor) -> Tensor:
        on_update(layer)
        return value

    def freeze(layer: keras.Layer) -> None:
        if layer.moving_mean is not None and layer not in frozen:
            frozen.add(layer)
            for variable in statistics(layer):
                stack.enter_context(intercept(variable, "assign", functools.partial(drop, layer)))

    def measure(layer: keras.Layer, original: Hook, inputs: Tensor, mask: Tensor) -> Data:
        freeze(layer)
        on_moments(layer, inputs, mask, *(of_batch := original(inputs, mask)))
        return of_batch

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(
                keras_internals.intercept_moments(layer, functools.partial(measure, layer))
            )
            freeze(layer)
        yield


@contextlib.contextmanager
def capture(
    layers: Iterable[keras.layers.BatchNormalization], export: Callable[[Tensor], Tensor | None]
) -> Iterator[list[LayerCall]]:
    """Lists the layers' calls in training mode. Their moving statistics stay as they are.

    `export` makes a tensor usable around the block, or gives None where that cannot be done.
    """
    layers = [layer for layer in layers if layer.trainable]
    check_poolable(layers)
    calls: list[LayerCall] = []

    def on_moments(layer: keras.Layer, inputs: Tensor, mask: Tensor, *of_batch: Tensor) -> None:
        packed = export(moments.pack(count(layer, inputs, mask), *map(ops.stop_gradient, of_batch)))
        if packed is None:
            raise ValueError(
                f"Layer '{layer.name}' runs within a `cond`, a loop or a compiled function of the "
                "model's own, from where its moments cannot be pooled over batches. Move it out, "
                "freeze it, or pass `hold_batches=True`."
            )
        calls.append(LayerCall(layer, packed))

    def on_update(layer: keras.Layer) -> None:
        if not any(call.layer is layer for call in calls):
            raise ValueError(
                f"Layer '{layer.name}' changes its moving statistics without going through "
                "BatchNormalization's own `call`, so they cannot be pooled over batches. Call "
                "`super().call(...)` in it, or pass `hold_batches=True`."
            )

    with watching(layers, on_moments, on_update):
        yield calls


def count(layer: keras.Layer, inputs: Tensor, mask: Tensor) -> Tensor:
    """Returns how many entries of each channel the layer takes its moments over."""
    axes, valid = positions(layer, inputs, mask)
    shape = ops.shape(inputs)
    if valid is None:
        return functools.reduce(ops.multiply, (ops.cast(shape[axis], wide()) for axis in axes))
    return ops.sum(ops.cast(ops.broadcast_to(valid, shape), wide()), axes)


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
