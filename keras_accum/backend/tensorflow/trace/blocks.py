"""Blocks: calls that run on each micro-batch by itself, without a proof that they may.

While a step is traced, such a call gets edges around it. `rules/blocks.py` reads them.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf
from keras import layers

from keras_accum._support import hooks, keras_internals
from keras_accum.backend.tensorflow.graph import markers
from keras_accum.backend.tensorflow.graph.places import Refused
from keras_accum.backend.tensorflow.runtime import capture
from keras_accum.models import model_state

T = TypeVar("T")
_FLAG = "_is_row_wise"
_STOCK_MODULES = ("keras.", "tensorflow.", "builtins")
_RECURRENT_MODULE = layers.RNN.__module__.rpartition(".")[0]
# What a subclass of one of Keras's layers may define without changing what the layer computes.
_HARMLESS_METHODS = frozenset({"__init__", "build", "get_config", "from_config"})


class _Tracing(threading.local):
    model: keras.Layer | None = None
    # The kind of the block that is open, if any.
    block: str | None = None
    # The kinds of the blocks so far. Each is known by its place here.
    kinds: list[str]


_tracing = _Tracing()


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
        if _tracing.model is None or tf.executing_eagerly():
            return target(*args, **kwargs)
        name = getattr(target, "__name__", type(target).__name__)
        return _block("vouched", _tracing.model, name, target, *args, **kwargs)

    return marked  # type: ignore[return-value]


def is_vouched(layer: keras.Layer) -> bool:
    return getattr(layer, _FLAG, False)


def is_block(layer: keras.Layer) -> bool:
    """Whether `marking` may give it edges."""
    is_norm = isinstance(layer, layers.BatchNormalization)
    return is_norm or is_vouched(layer) or _is_stock_block(layer)


@contextlib.contextmanager
def marking(model: keras.Layer, is_pooled: Callable[[keras.Layer], bool]) -> Iterator[list[str]]:
    """While it lasts, the model's blocks get their edges. Yields a list of their kinds."""
    with contextlib.ExitStack() as stack:
        for layer in keras_internals.all_layers(model):
            if isinstance(layer, layers.BatchNormalization) and layer.trainable:
                hook = functools.partial(_batch_norm, layer, is_pooled(layer))
                stack.enter_context(hooks.intercept(layer, "call", hook, layers.BatchNormalization))
            kind = "vouched" if is_vouched(layer) else "stock" if _is_stock_block(layer) else None
            if kind:
                hook = functools.partial(_block, kind, layer, layer.name)
                stack.enter_context(hooks.intercept(layer, "call", hook))
        stack.callback(vars(_tracing).update, {**vars(_tracing), "model": _tracing.model})
        _tracing.model, _tracing.kinds = model, []
        yield _tracing.kinds


def _is_stock(layer: keras.Layer) -> bool:
    """Whether all code that runs within a layer is Keras's own, and known to keep rows apart."""
    for each in keras_internals.all_layers(layer):
        classes = hooks.own_class(each).__mro__
        others = [cls for cls in classes if not cls.__module__.startswith(_STOCK_MODULES)]
        methods = {name for cls in others for name, value in vars(cls).items() if callable(value)}
        # An activation may be any function or layer, and a method may be set on the object.
        given = [
            value
            for name, value in vars(each).items()
            if callable(value) and ("activation" in name or name in ("call", "inner_loop"))
        ]
        is_recurrent = any(cls.__module__.startswith(_RECURRENT_MODULE) for cls in classes)
        if methods - _HARMLESS_METHODS or not is_recurrent or not all(map(_is_activation, given)):
            return False
    return True


def _is_activation(function: Any) -> bool:
    """Keras's own work entry by entry, or along the last axis."""
    return any(function is own for own in vars(keras.activations).values())


def _is_stock_block(layer: keras.Layer) -> bool:
    """Keras's own layers that are row-wise inside ops without a rule."""
    if isinstance(layer, layers.TextVectorization):
        config = layer.get_config()
        has_width = config["output_mode"] != "int" or config["output_sequence_length"]
        is_own = any(
            callable(config[name]) or isinstance(config[name], dict)
            for name in ("split", "standardize")
        )
        return bool(has_width) and not (is_own or config["sparse"] or config["ragged"])
    if isinstance(layer, layers.HashedCrossing):
        return not layer.sparse
    return isinstance(layer, layers.RNN) and not layer.stateful and _is_stock(layer)


def _block(
    kind: str,
    owner: keras.Layer,
    name: str,
    function: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)` between edges. `owner` holds the weights that it may use."""
    tensors = [t for t in _parts((args, kwargs)) if t.shape.rank and None in t.shape]
    if _tracing.block or not tensors or tf.executing_eagerly():
        return function(*args, **kwargs)
    number, edges = len(_tracing.kinds), itertools.count()
    _tracing.kinds.append(kind)

    def edge(side: str) -> Callable[[tf.Tensor], tf.Tensor]:
        return lambda tensor: markers.edge(side, tensor, number, next(edges))

    markers.mark(kind, tensors, number)
    args, kwargs = _through(edge("in"), (args, kwargs))
    losses = [len(keras_internals.own_losses(layer)) for layer in keras_internals.all_layers(owner)]
    with contextlib.ExitStack() as stack:
        for variable in owner.weights:
            if variable.trainable:
                _enter_weight(stack, variable, edge("weight"))
        stack.callback(setattr, _tracing, "block", None)
        _tracing.block = kind
        results = function(*args, **kwargs)
    now = [len(keras_internals.own_losses(layer)) for layer in keras_internals.all_layers(owner)]
    if kind != "pooled" and any(t.shape[0] is None for t in tensors):
        _check_results(name, results, adds_loss=any(map(int.__gt__, now, losses)))
    results = _through(edge("out"), results)
    markers.mark("end", tensors[:1], number)
    return results


def _parts(structure: Any) -> list[tf.Tensor]:
    leaves = tf.nest.flatten(structure, expand_composites=True)
    return [leaf for leaf in leaves if isinstance(leaf, tf.Tensor)]


def _through(edge: Callable[[tf.Tensor], tf.Tensor], structure: Any) -> Any:
    """Keras's masks go through the edge with their tensors."""

    def one(leaf: Any) -> Any:
        if isinstance(leaf, tf.RaggedTensor | tf.SparseTensor):
            return tf.nest.map_structure(edge, leaf, expand_composites=True)
        if not isinstance(leaf, tf.Tensor):
            return leaf
        result, mask = edge(leaf), keras_internals.get_mask(leaf)
        if mask is not None:
            keras_internals.set_mask(result, edge(mask))
        return result

    return tf.nest.map_structure(one, structure)


def _enter_weight(stack: contextlib.ExitStack, variable: keras.Variable, enter: Any) -> None:
    """Its gradient must leave by an edge too, where it is summed over the micro-batches."""
    entered = enter(tf.convert_to_tensor(keras_internals.tf_variable(variable)))

    def assign(original: Callable[[Any], Any], value: Any) -> Any:
        nonlocal entered
        result = original(value)
        entered = enter(tf.convert_to_tensor(keras_internals.tf_variable(variable)))
        return result

    read = lambda _: tf.cast(entered, variable.dtype)  # noqa: E731
    stack.enter_context(hooks.intercept(variable, "value", read))
    stack.enter_context(hooks.intercept(variable, "assign", assign))


def _check_results(name: str, results: Any, adds_loss: bool) -> None:
    if adds_loss:
        raise Refused(
            f"'{name}' is marked `row_wise`, but it calls `add_loss`, which would see one "
            "micro-batch. Return the term for each row, and add its mean outside the marked call."
        )
    for result in tf.nest.flatten(results):
        is_dense = isinstance(result, tf.Tensor)
        if tf.is_tensor(result) and not (
            is_dense and result.shape.rank and result.shape[0] is None
        ):
            raise Refused(
                f"'{name}' is marked `row_wise`, so all its results must be dense tensors with one "
                f"entry for each row. Received a {type(result).__name__} of shape {result.shape}. "
                "Return one value per row, and reduce outside the marked call."
            )


def _batch_norm(
    layer: layers.BatchNormalization,
    is_pooled: bool,
    call: Callable[..., Any],
    inputs: Any,
    training: bool | None = None,
    mask: Any = None,
) -> Any:
    """Each micro-batch is normalised by its own moments; the statistics take the pooled ones."""
    if training and _tracing.block and not is_pooled:
        raise Refused(
            f"Layer '{layer.name}' is to normalise by the whole batch, but it lies within a call "
            "that is marked `row_wise`. Mark only the parts before and after it."
        )
    if not (training and is_pooled and layer.trainable) or tf.executing_eagerly():
        return call(inputs, training=training, mask=mask)
    found: list[Sequence[tf.Tensor]] = []

    def moments(original: Callable[..., Any], inputs: Any, mask: Any) -> Any:
        mean, variance = original(inputs, mask)
        found.append((capture.count(layer, inputs, mask), mean, variance))
        return mean, variance

    statistics = layer.moving_mean, layer.moving_variance
    with keras_internals.intercept_moments(layer, moments), model_state.frozen(statistics):
        outputs = _block("pooled", layer, layer.name, call, inputs, training=training, mask=mask)
    width = layer.moving_mean.shape
    flat = [tf.broadcast_to(found[0][0], width), *(tf.reshape(t, width) for t in found[0][1:])]
    _, *pooled = markers.mark("moments", [tf.stop_gradient(tensor) for tensor in flat])
    for moving, new in zip(statistics, pooled, strict=True):
        moving.assign(tf.cast(moving, new.dtype) * layer.momentum + new * (1.0 - layer.momentum))
    return outputs
