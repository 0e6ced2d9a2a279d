"""Finds what still refers to a model, once a copy of it has been made."""

import functools
import gc
import types
from collections.abc import Iterable

import keras

from keras_accum._support import keras_internals
from keras_accum._support.iteration import reach


def leading_to(original: keras.Model, copy: keras.Model) -> list[str]:
    """Returns the attributes of the copy and of its layers that lead to the original."""
    names = []
    for layer in keras_internals.all_layers(copy):
        for name, value in keras_internals.users_attributes(layer).items():
            if _leads_to(value, original):
                names.append(name if layer is copy else f"{layer.name}.{name}")
    return names


def _leads_to(start: object, target: keras.Model) -> bool:
    objects = {id(start): start}

    def neighbours(key: int) -> list[int]:
        referents = list(_referents(objects[key]))
        objects.update(zip(map(id, referents), referents, strict=True))
        return list(map(id, referents))

    return id(target) in reach([id(start)], neighbours)


def _referents(value: object) -> Iterable[object]:
    """Returns what a container, a closure or a method holds. Other objects are not looked into."""
    if isinstance(value, dict | list | tuple):
        return value.values() if isinstance(value, dict) else value
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, types.FunctionType):
        # A cell that is still empty refers to nothing.
        return [*gc.get_referents(*value.__closure__ or ()), value.__defaults__]
    return [vars(value)["__wrapped__"]] if "__wrapped__" in getattr(value, "__dict__", ()) else ()


def model_with(optimizer: keras.Optimizer) -> keras.Model:
    """Returns the model that was compiled with this optimizer, which Keras does not tell it."""
    referrers = gc.get_referrers(optimizer)
    referrers += gc.get_referrers(*(referrer for referrer in referrers if type(referrer) is dict))
    models = (referrer for referrer in referrers if issubclass(type(referrer), keras.Model))
    return next(model for model in models if vars(model).get("optimizer") is optimizer)
