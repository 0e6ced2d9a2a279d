"""Reads a batch's moments from stock BatchNormalization layers, and holds back their update."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_accum._support import keras_internals
from keras_accum._support.hooks import intercept
from keras_accum.statistics import moments


class Call(NamedTuple):
    """One call of a layer in training mode."""

    layer: keras.layers.BatchNormalization
    moments: tf.Tensor


def batch_norms(model: keras.Layer) -> list[keras.layers.BatchNormalization]:
    layers = keras_internals.all_layers(model)
    return [layer for layer in layers if isinstance(layer, keras.layers.BatchNormalization)]


def check_poolable(layers: Iterable[keras.layers.BatchNormalization]) -> None:
    for layer in layers:
        if layer.trainable and getattr(layer, "renorm", False):
            raise ValueError(
                f"Layer '{layer.name}' has `renorm=True`, whose statistics cannot be pooled. "
                "Compile with `micro_batch_size` and a step that can be traced, use "
                "`renorm=False`, or freeze the layer."
            )


@contextlib.contextmanager
def capture(
    layers: Iterable[keras.layers.BatchNormalization],
    *,
    given: Sequence[tf.Tensor] = (),
    precise: bool = False,
    on_call: Callable[[Sequence[Call]], None] = lambda _: None,
    out_of_reach: Callable[[str], None] | None = None,
) -> Iterator[list[Call]]:
    """Lists the layers' calls in training mode. Their moving statistics stay as they are.

    Args:
        layers: The layers to watch. They may be built during the call.
        given: For the first calls, moments to normalise by in place of the batch's own.
        precise: Whether to measure again in float64, and not take the layer's own result.
        on_call: Gets the list whenever it has grown.
        out_of_reach: Is told of a layer that cannot be pooled, which then updates itself as it
            would alone. Without it, that is an error.
    """
    layers = [layer for layer in layers if layer.trainable]
    check_poolable(layers)
    calls: list[Call] = []
    measured: set[int] = set()
    graph = tf.compat.v1.get_default_graph()

    def refuse(message: str) -> None:
        if out_of_reach is None:
            raise ValueError(message)
        out_of_reach(message)

    def hold(layer: Any, original: Callable[..., Any], value: Any) -> Any:
        if tf.compat.v1.get_default_graph() is not graph:
            refuse(
                f"Layer '{layer.name}' runs inside a `cond`, a loop or a `tf.function` of the "
                "model's own, from where its moments cannot be pooled. Move it out, freeze it, "
                "or compile with `micro_batch_size`."
            )
        elif id(layer) not in measured:
            refuse(
                f"Layer '{layer.name}' changes its moving statistics without going through "
                "BatchNormalization's own `call`, so they cannot be pooled. Call "
                "`super().call(...)` in it, or compile with `micro_batch_size`."
            )
        else:
            return value
        return original(value)

    def hold_updates(layer: Any) -> None:
        for variable in (layer.moving_mean, layer.moving_variance):
            stack.enter_context(intercept(variable, "assign", functools.partial(hold, layer)))

    def measure(layer: Any, original: Callable[..., Any], inputs: Any, mask: Any) -> Any:
        if id(layer) in unbuilt:
            unbuilt.remove(id(layer))
            hold_updates(layer)
        mean, variance = original(inputs, mask)
        if tf.compat.v1.get_default_graph() is not graph:
            return mean, variance
        measured.add(id(layer))
        if precise:
            calls.append(Call(layer, moments.of(inputs, *_positions(layer, inputs, mask))))
        else:
            calls.append(Call(layer, moments.pack(count(layer, inputs, mask), mean, variance)))
        on_call(calls)
        if len(calls) <= len(given):
            return tuple(tf.cast(given[len(calls) - 1][i], inputs.dtype) for i in (1, 2))
        return mean, variance

    unbuilt = {id(layer) for layer in layers if layer.moving_mean is None}
    with contextlib.ExitStack() as stack:
        for layer in layers:
            hook = functools.partial(measure, layer)
            stack.enter_context(keras_internals.intercept_moments(layer, hook))
            if id(layer) not in unbuilt:
                hold_updates(layer)
        yield calls


def _positions(layer: Any, inputs: tf.Tensor, mask: Any) -> tuple[list[int], tf.Tensor | None]:
    """The axes that the layer takes its moments over, and which entries count."""
    rank = len(inputs.shape)
    axes = [axis for axis in range(rank) if axis != layer.axis % rank]
    return axes, None if mask is None else tf.cast(mask, "bool")[..., None]


def count(layer: Any, inputs: tf.Tensor, mask: Any) -> tf.Tensor:
    """The entries behind the layer's moments: one number, or one for each channel."""
    axes, valid = _positions(layer, inputs, mask)
    shape = tf.shape(inputs, out_type=tf.int64)
    if valid is None:
        return tf.reduce_prod(tf.gather(shape, axes))
    return tf.math.count_nonzero(tf.broadcast_to(valid, shape), axes)
