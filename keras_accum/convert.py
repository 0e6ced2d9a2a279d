"""The same model with the mixin, or without it."""

import functools
from typing import Any

import keras

from keras_accum._support import checks, keras_internals
from keras_accum.backend.tensorflow.runtime import distribute
from keras_accum.mixin import AccumulationMixin
from keras_accum.optimizer import AccumulatingOptimizer, accumulator_of

_CONFIG_KEY = "with_accumulation"
_register = keras.saving.register_keras_serializable("keras_accum", "WithAccumulation")


def with_accumulation(model: keras.Model) -> Any:
    """Returns the model with `AccumulationMixin` in front of its class.

    The result shares its layers and variables with `model`, which stays as it is. A model that
    has the mixin already is returned itself.
    """
    _check_model(model)
    if isinstance(model, AccumulationMixin):
        return model
    return keras_internals.copy_as(model, class_with_mixin(model.__class__))


def without_accumulation(model: keras.Model) -> keras.Model:
    """Returns a plain model that shares the layers and variables, and saves without keras_accum.

    If `model` is compiled, so is the result, with the inner optimizer. An unfinished window stays
    with `model`.
    """
    _check_model(model)
    plain = plain_copy(model)
    if isinstance(getattr(model, "optimizer", None), AccumulatingOptimizer):
        keras_internals.set_optimizer(plain, _plain_optimizer(model.optimizer))
    return plain


def _check_model(model: Any) -> None:
    checks.keras_3(type(model))
    if not isinstance(model, keras.Model):
        raise TypeError(f"Expected an instance of `keras.Model`. Received: {model!r}.")


def plain_copy(model: keras.Model) -> keras.Model:
    plain = keras_internals.copy_as(model, _without_mixin(model.__class__))
    for name in ("_accumulation_settings", "_accumulation_step"):
        vars(plain).pop(name, None)
    return plain


def _plain_optimizer(optimizer: AccumulatingOptimizer) -> keras.Optimizer:
    accumulator = accumulator_of(optimizer)
    scale = accumulator.loss_scale
    if not (scale.enabled and scale.growth_steps):
        return accumulator.inner
    with distribute.scope(accumulator.strategy):
        plain = keras.optimizers.LossScaleOptimizer(
            accumulator.inner, float(scale.value()), scale.growth_steps
        )
        if accumulator.built:
            plain.build(list(accumulator.targets))
    return plain


@_register
class _Saved:
    """What the classes from `with_accumulation` share. They all save under this one's name."""

    def get_config(self) -> dict[str, Any]:
        plain = plain_copy(self)
        cls = type(plain)
        is_public = getattr(keras, cls.__name__, None) is cls
        origin = {
            "format_version": checks.FORMAT_VERSION,
            "module": "keras" if is_public else cls.__module__,
            "class_name": cls.__name__,
            "registered_name": None if is_public else keras.saving.get_registered_name(cls),
        }
        return {**plain.get_config(), _CONFIG_KEY: origin}

    @classmethod
    def from_config(cls: Any, config: dict[str, Any], custom_objects: Any = None) -> Any:
        config = dict(config)
        if _CONFIG_KEY not in config:
            return with_accumulation(_without_mixin(cls).from_config(config))
        origin = dict(config.pop(_CONFIG_KEY))
        checks.readable_format(origin.pop("format_version", None))
        plain = keras.saving.deserialize_keras_object({**origin, "config": config}, custom_objects)
        return with_accumulation(plain)

    def __reduce__(self) -> Any:
        # Pickle cannot find a class that was made at run time.
        return keras_internals.unpickle_model, super().__reduce__()[1]


@functools.cache
def class_with_mixin(base: type) -> type:
    if isinstance(base, _SkipsMixin):  # It would skip the mixin again.
        return base.__bases__[0]
    # Weights files name a nested model after its class.
    cls = _register(
        type(base.__name__, (_Saved, AccumulationMixin, base), {"__module__": __name__})
    )
    _register(_Saved)  # The name must go on leading to the class that can load them all.
    return cls


class _SkipsMixin(type):
    def mro(cls) -> list[type]:
        return [base for base in super().mro() if base not in AccumulationMixin.__mro__[:-1]]


@functools.cache
def _without_mixin(cls: type) -> Any:
    if not issubclass(cls, AccumulationMixin):
        return cls
    others = [base for base in cls.__bases__ if base not in (_Saved, AccumulationMixin)]
    defines_nothing = all(
        name.startswith("__") and not callable(v) for name, v in vars(cls).items()
    )
    if defines_nothing and len(others) == 1:
        return _without_mixin(others[0])
    # The user's methods call `super()`, which needs their class to stay among the bases.
    plain = _SkipsMixin(cls.__name__, (cls,), {"__module__": cls.__module__})
    package, _, name = keras.saving.get_registered_name(cls).rpartition(">")
    if package:
        register = keras.saving.register_keras_serializable(package, name)
        register(plain)
        register(cls)
    return plain
