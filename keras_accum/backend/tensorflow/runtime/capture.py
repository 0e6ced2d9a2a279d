"""Reads a batch's moments from stock BatchNormalization layers, and holds back their update."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_accum._support.causes import Cause, NeedsSplit
from keras_accum.statistics import moments, norm_layers
from keras_accum.statistics.norm_layers import LayerCall, check_poolable


@contextlib.contextmanager
def capture(
    layers: Iterable[keras.layers.BatchNormalization],
    *,
    given: Sequence[tf.Tensor] = (),
    precise: bool = False,
    on_call: Callable[[Sequence[LayerCall]], None] = lambda _: None,
    out_of_reach: Callable[[Cause], None] | None = None,
) -> Iterator[list[LayerCall]]:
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
    calls: list[LayerCall] = []
    measured: set[int] = set()
    graph = tf.compat.v1.get_default_graph()

    def on_update(layer: Any, assign: Callable[..., Any], value: Any) -> Any:
        is_nested = tf.compat.v1.get_default_graph() is not graph
        if id(layer) in measured and not is_nested:
            return value
        cause = _why_out_of_reach(layer, is_nested)
        if out_of_reach is None:
            raise ValueError(cause.text())
        out_of_reach(cause)
        return assign(value)

    def on_moments(layer: Any, inputs: Any, mask: Any, mean: Any, variance: Any) -> Any:
        if tf.compat.v1.get_default_graph() is not graph:
            return mean, variance
        measured.add(id(layer))
        if precise:
            found = moments.of(inputs, *norm_layers.positions(layer, inputs, mask))
        else:
            found = moments.pack(count(layer, inputs, mask), mean, variance)
        calls.append(LayerCall(layer, found))
        on_call(calls)
        if len(calls) <= len(given):
            return tuple(tf.cast(given[len(calls) - 1][i], inputs.dtype) for i in (1, 2))
        return mean, variance

    with contextlib.ExitStack() as stack:
        for layer in layers:
            own = functools.partial(on_moments, layer), functools.partial(on_update, layer)
            stack.enter_context(norm_layers.watching(layer, *own))
        yield calls


def _why_out_of_reach(layer: keras.Layer, is_nested: bool) -> Cause:
    split = NeedsSplit("compile with `micro_batch_size`")
    if is_nested:
        return Cause(
            f"Layer '{layer.name}' runs inside a `cond`, a loop or a `tf.function` of the model's "
            "own, from where its moments cannot be pooled.",
            ("move it out", "freeze it", split),
        )
    return Cause(
        f"Layer '{layer.name}' changes its moving statistics without going through "
        "BatchNormalization's own `call`, so they cannot be pooled.",
        ("call `super().call(...)` in it", split),
    )


def count(layer: Any, inputs: tf.Tensor, mask: Any) -> tf.Tensor:
    """Returns how many entries the layer's moments are taken over, in all or for each channel."""
    axes, valid = norm_layers.positions(layer, inputs, mask)
    shape = tf.shape(inputs, out_type=tf.int64)
    if valid is None:
        return tf.reduce_prod(tf.gather(shape, axes))
    return tf.math.count_nonzero(tf.broadcast_to(valid, shape), axes)
