"""Reads a batch's moments from stock BatchNormalization layers, and holds back their update."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_accum import _internals
from keras_accum._intercept import intercept
from keras_accum.statistics import moments


class Call(NamedTuple):
    """One call of a layer in training mode."""

    layer: keras.layers.BatchNormalization
    moments: tf.Tensor


def batch_norms(model: keras.Layer) -> list[keras.layers.BatchNormalization]:
    layers = _internals.all_layers(model)
    return [layer for layer in layers if isinstance(layer, keras.layers.BatchNormalization)]


def check_poolable(layers: Iterable[keras.layers.BatchNormalization]) -> None:
    for layer in layers:
        if layer.trainable and getattr(layer, "renorm", False):
            raise ValueError(
                f"Layer '{layer.name}' has `renorm=True`, whose statistics keras_accum cannot "
                'pool. Use `renorm=False` (with `batch_norm="exact"` if micro-batches are small), '
                "or freeze the layer."
            )


@contextlib.contextmanager
def capture(
    layers: Iterable[keras.layers.BatchNormalization],
    *,
    given: tf.Tensor | None = None,
    precise: bool = False,
) -> Iterator[list[Call]]:
    """Lists the layers' calls in training mode. Their moving statistics stay as they are.

    Args:
        layers: The layers to watch. They may be built during the call.
        given: Moments to normalise by, in place of the batch's own.
        precise: Whether to measure again in float64, and not take the layer's own result.
    """
    layers = [layer for layer in layers if layer.trainable]
    check_poolable(layers)
    calls: list[Call] = []
    measured: set[int] = set()
    graph = tf.compat.v1.get_default_graph()

    def hold(layer: Any, _: Callable[..., Any], value: Any) -> Any:
        if id(layer) not in measured:
            raise ValueError(
                f"Layer '{layer.name}' changes its moving statistics without going through "
                "BatchNormalization's own `call`, so they cannot be pooled. Call "
                "`super().call(...)` in it, or derive it from `keras.layers.Layer`."
            )
        return value

    def hold_updates(layer: Any) -> None:
        for variable in (layer.moving_mean, layer.moving_variance):
            stack.enter_context(intercept(variable, "assign", functools.partial(hold, layer)))

    def measure(layer: Any, original: Callable[..., Any], inputs: Any, mask: Any) -> Any:
        if tf.compat.v1.get_default_graph() is not graph:
            raise ValueError(
                f"Layer '{layer.name}' runs inside a `cond`, a loop or a `tf.function` of the "
                "model's own, from where its moments cannot be pooled. Move it out, freeze it, "
                "or compile with `run_eagerly=True`."
            )
        if id(layer) in unbuilt:
            unbuilt.remove(id(layer))
            hold_updates(layer)
        measured.add(id(layer))
        if given is not None:
            return tf.cast(given[1], inputs.dtype), tf.cast(given[2], inputs.dtype)
        mean, variance = original(inputs, mask)
        rank = len(inputs.shape)
        axes = [axis for axis in range(rank) if axis != layer.axis % rank]
        valid = None if mask is None else tf.cast(mask, "bool")[..., None]
        if precise:
            calls.append(Call(layer, moments.of(inputs, axes, valid)))
        else:
            calls.append(Call(layer, moments.pack(_count(inputs, axes, valid), mean, variance)))
        return mean, variance

    unbuilt = {id(layer) for layer in layers if layer.moving_mean is None}
    with contextlib.ExitStack() as stack:
        for layer in layers:
            hook = functools.partial(measure, layer)
            stack.enter_context(_internals.intercept_moments(layer, hook))
            if id(layer) not in unbuilt:
                hold_updates(layer)
        yield calls


def _count(inputs: tf.Tensor, axes: list[int], valid: tf.Tensor | None) -> tf.Tensor:
    shape = tf.shape(inputs, out_type=tf.int64)
    if valid is None:
        return tf.reduce_prod(tf.gather(shape, axes))
    return tf.math.count_nonzero(tf.broadcast_to(valid, shape), axes)
