"""Leads each call of a step, and of `compile`, through the mixin, wherever its class defines it."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_accum._support.aliases import Config, Data, Function, Logs, Run
from keras_accum._support.settings import OPTIONS
from keras_accum.backend import backend
from keras_accum.training import compiling, methods
from keras_accum.training.phase import PHASES
from keras_accum.training.training import Training


def _entering(phase: str, method: Function) -> Any:
    """Wraps a step method, so that its outermost call goes to the model's `Training`.

    Calls within that one, as through `super()`, run as they are written.
    """

    def entered(self: keras.Model, *args: object, **kwargs: object) -> Logs:
        training, names = _idle_training(self), backend.step_arguments
        if training is None or len(args) + sum(name in kwargs for name in names) != len(names):
            written = _plain(method) if methods.is_running(self) else method
            return written.__get__(self)(*args, **kwargs)
        return _call_by_hand(training, phase, method, args, kwargs)

    return entered


@backend.unconverted
def _idle_training(model: keras.Model) -> Training | None:
    # A class from `without_accumulation` keeps these methods.
    has_mixin = hasattr(model, "_current_training")
    return model._current_training() if has_mixin and not methods.is_running(model) else None


@backend.unconverted
def _call_by_hand(
    training: Training, phase: str, method: Function, args: Sequence[Data], kwargs: Config
) -> Logs:
    kwargs = dict(kwargs)
    given = [*args, *map(kwargs.pop, backend.step_arguments[len(args) :])]
    bound = _plain(method).__get__(training.model)
    bound = functools.partial(bound, **kwargs) if kwargs else bound
    return training.call_by_hand(phase, bound, *given)


@backend.unconverted
@functools.cache
def _plain(method: Function) -> Run:
    """Takes `@tf.function` or `@jax.jit` off a step, because its graph must be ours to trace."""
    return backend.python_function(method) or method


def mixin_step(phase: str) -> Callable[[Function], Any]:
    """Makes the mixin's own step from a method that returns the one after it."""

    def decorate(following: Function) -> Any:
        @backend.unconverted
        def method(self: keras.Model, *args: object, **kwargs: object) -> Logs:
            run = following(self)
            return (_plain_bound(self, run) if methods.is_running(self) else run)(*args, **kwargs)

        entered = _entering(phase, method)
        entered.__name__, entered.as_written = f"{phase}_step", None
        return entered

    return decorate


def _plain_bound(model: keras.Model, bound: Function) -> Run:
    """Does the same for a method that has been looked up on the model."""
    if not backend.python_function(bound):
        return bound
    definitions: list[Any] = [vars(cls).get(bound.__name__) for cls in type(model).__mro__]
    return _plain(next(filter(backend.python_function, definitions))).__get__(model)


def wrap_own_methods(cls: type, mixin: type) -> None:
    """Wraps the step methods and the `compile` that come before the mixin's in a new class."""
    if mixin not in cls.__mro__:
        return
    for name in (*(f"{phase}_step" for phase in PHASES), "compile"):
        owner = next(base for base in cls.__mro__ if name in vars(base))
        method = vars(owner)[name]
        if owner is not mixin and not hasattr(method, "as_written"):
            if name == "compile":
                wrapper = _compiling(method)
            else:
                wrapper = _entering(name.removesuffix("_step"), method)
            functools.update_wrapper(wrapper, method, updated=())
            wrapper.as_written = method
            setattr(cls, name, wrapper)


def _compiling(method: Function) -> Any:
    """Wraps a user's `compile`, which then need neither take our options nor pass them on."""
    parameters = inspect.signature(method).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    def compile(self: keras.Model, *args: object, **kwargs: object) -> None:
        options = {
            name: kwargs[name] for name in OPTIONS if name in kwargs and name not in parameters
        }
        if not hasattr(self, "_current_training"):
            return method(self, *args, **kwargs)
        settings = self._accumulate_options.overridden(options)
        if not (options or settings.named()):
            return method(self, *args, **kwargs)
        # The mixin's own `compile` may run within this one, and must not apply them a second time.
        with compiling.without_accumulate_options(self):
            if not takes_any:
                others = {name: value for name, value in kwargs.items() if name not in options}
                return compiling.compile_with(self, method.__get__(self), settings, args, others)
            method(self, *args, **kwargs)
            if self._accumulation_settings.size_option:
                return None
            return compiling.compile_with(self, lambda: None, settings, (), {})

    return compile
