"""Finds the layers of Keras that are trusted to treat each row by itself."""

import keras
from keras import layers

from keras_accum._support import hooks, keras_internals
from keras_accum._support.aliases import Function

_STOCK_MODULES = ("keras.", "tensorflow.", "builtins")

_RECURRENT_MODULE = layers.RNN.__module__.rpartition(".")[0]

# What a subclass of one of Keras's layers may define without changing what the layer computes.
_HARMLESS_METHODS = frozenset({"__init__", "build", "get_config", "from_config"})


def is_row_wise(layer: keras.Layer) -> bool:
    """Whether it is one of Keras's layers that keep rows apart within ops that have no rule."""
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
    return isinstance(layer, layers.RNN) and not layer.stateful and _runs_only_keras(layer)


def _runs_only_keras(layer: keras.Layer) -> bool:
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


def _is_activation(function: Function) -> bool:
    """Whether it is one of Keras's own, which work entry by entry or along the last axis."""
    return any(function is stock for stock in vars(keras.activations).values())
