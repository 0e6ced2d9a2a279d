"""Gives a class the mixin after it was defined, and takes the mixin off again."""

import functools
from typing import Any, cast

import keras

from keras_accum._support import checks, keras_internals
from keras_accum._support.aliases import Config
from keras_accum._support.settings import Settings
from keras_accum.mixin import AccumulationMixin
from keras_accum.optimizer import AccumulatingOptimizer
from keras_accum.training import compiling
from keras_accum.training.methods import main_accumulator

_CONFIG_KEY = "with_accumulation"

# The module that saved files name for a class that was given the mixin.
_MODULE = "keras_accum.convert"
_register = keras.saving.register_keras_serializable("keras_accum", "WithAccumulation")


@_register
class _Saved:
    """What the classes from `with_accumulation` share. They all save under this one's name."""

    def get_config(self) -> Config:
        plain = plain_copy(self)
        cls = type(plain)
        is_public = getattr(keras, cls.__name__, None) is cls
        origin = {
            "format_version": checks.FORMAT_VERSION,
            "module": "keras" if is_public else cls.__module__,
            "class_name": cls.__name__,
            "registered_name": None if is_public else keras.saving.get_registered_name(cls),
        }
        if (options := cast(AccumulationMixin, self)._accumulate_options).named():
            origin["standing"] = options.get_config()
        _unread_part(config := plain.get_config())[_CONFIG_KEY] = origin
        return config

    def save(self: keras.Model, *args: object, **kwargs: object) -> Any:
        """Saves under the plain class's name where it can, since Keras finds a class by that."""
        plain, config = plain_copy(self), self.get_compile_config() or {}
        is_compiled_by_keras = all(
            getattr(type(plain), name) is getattr(keras.Model, name)
            for name in ("compile", "compile_from_config")
        )
        can_resume = is_compiled_by_keras and self.built and main_accumulator(self)
        if type(self).__module__ != _MODULE or not (can_resume and "accumulation" in config):
            return super().save(*args, **kwargs)  # type: ignore[misc]
        carried = {name: config.pop(name) for name in ("optimizer", "accumulation")}
        carrier = {"class_name": "Resuming", "registered_name": "keras_accum>Resuming"}
        config["optimizer"] = {"module": _MODULE, **carrier, "config": carried}
        vars(plain)["get_compile_config"] = lambda: config
        return plain.save(*args, **kwargs)

    @classmethod
    def from_config(cls: Any, config: Config, custom_objects: Config | None = None) -> keras.Model:
        config = dict(config)
        origin = dict(config.pop(_CONFIG_KEY, None) or _unread_part(config).get(_CONFIG_KEY, {}))
        if not origin:
            return copy_with_mixin(_without_mixin(cast(Any, cls)).from_config(config))
        checks.readable_format(origin.pop("format_version", None))
        options = (
            Settings.from_config(saved) if (saved := origin.pop("standing", None)) else Settings()
        )
        model = keras.saving.deserialize_keras_object({**origin, "config": config}, custom_objects)
        add_mixin(model)
        model._accumulate_options = options
        return model

    def __reduce__(self) -> Any:
        # Pickle cannot find a class that was made at run time.
        return keras_internals.unpickle_model, super().__reduce__()[1]


def _unread_part(config: Config) -> Config:
    """Returns the entry of some layer or policy, where plain Keras ignores a key of ours."""
    entries = (v[0] if isinstance(v, list) and v else v for _, v in sorted(config.items()))
    return next((v for v in entries if isinstance(v, dict) and "class_name" in v), config)


@functools.cache
def class_with_mixin(base: type) -> type:
    if isinstance(base, _SkipsMixin):  # It would skip the mixin again.
        return base.__bases__[0]
    # Where our registered name is unknown, Keras imports its own classes by module and name.
    is_keras = base.__module__.startswith(("keras.", "keras_hub."))
    members: Config = {"__module__": base.__module__ if is_keras else _MODULE}
    if hasattr(base, "save_to_preset"):
        members["save_to_preset"] = _save_to_preset
    cls = _register(type(base.__name__, (_Saved, AccumulationMixin, base), members))
    _register(_Saved)  # The name must go on leading to the class that can load them all.
    return cls


def _save_to_preset(self: keras.Model, *args: object, **kwargs: object) -> Any:
    """Writes a keras-hub preset of the plain model, which then loads without keras_accum."""
    return plain_with_optimizer(self).save_to_preset(*args, **kwargs)


def add_mixin(model: keras.Model) -> None:
    """Gives this very model the mixin, unless it has it."""
    if not isinstance(model, AccumulationMixin):
        model.__class__ = class_with_mixin(model.__class__)


AccumulationMixin._add_to = staticmethod(add_mixin)


def copy_with_mixin(model: keras.Model) -> keras.Model:
    """Returns a model that has the mixin, and shares all of this one's layers and variables."""
    if isinstance(model, AccumulationMixin):
        return model
    return keras_internals.copy_as(model, class_with_mixin(model.__class__))


def plain_copy(model: keras.Model) -> keras.Model:
    """Returns a model that lacks the mixin, and shares all of this one's layers and variables."""
    plain = keras_internals.copy_as(model, _without_mixin(model.__class__))
    for name in ("_accumulation_settings", "_accumulate_options", "_accumulation_training"):
        vars(plain).pop(name, None)
    return plain


def plain_with_optimizer(model: keras.Model) -> keras.Model:
    """Like `plain_copy`, and a compiled result has the inner optimizer in place of the wrapper."""
    plain = plain_copy(model)
    if isinstance(getattr(model, "optimizer", None), AccumulatingOptimizer):
        keras_internals.set_optimizer(plain, compiling.unwrapped(model.optimizer))
    return plain


class _SkipsMixin(type):
    """The metaclass of a class that leaves the mixin out of its method resolution order."""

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
    if (defines_nothing or _Saved in cls.__bases__) and len(others) == 1:
        return _without_mixin(others[0])
    # The user's methods call `super()`, which needs their class to stay among the bases.
    plain = _SkipsMixin(cls.__name__, (cls,), {"__module__": cls.__module__})
    package, _, name = keras.saving.get_registered_name(cls).rpartition(">")
    if package:
        register = keras.saving.register_keras_serializable(package, name)
        register(plain)
        register(cls)
    return plain
