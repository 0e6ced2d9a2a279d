"""Finds a model's state, and holds it still while the model runs."""

import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import TypeVar

import keras
import numpy as np

from keras_accum._support import hooks, keras_internals
from keras_accum._support.aliases import Context, Data, Function, Tensor
from keras_accum.statistics.norm_layers import batch_norms

T = TypeVar("T")


def all_variables(model: keras.Model) -> list[keras.Variable]:
    variables = [*model.variables, *model.metrics_variables, *keras_internals.global_seeds()]
    return list({id(variable): variable for variable in variables}.values())


@contextlib.contextmanager
def frozen(variables: Iterable[keras.Variable]) -> Iterator[list[keras.Variable]]:
    """Ignores assignments to the variables, and lists those that had one."""
    written: list[keras.Variable] = []

    def ignore(variable: keras.Variable, _: Function, value: object) -> Tensor:
        if not any(variable is other for other in written):
            written.append(variable)
        return value

    with hooks.intercept_each(variables, "assign", ignore):
        yield written


@contextlib.contextmanager
def keeping_pythons_generators() -> Iterator[None]:
    """Puts `random` and `np.random` back afterwards, so that they give the same numbers again."""
    states = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def build_quietly(model: keras.Model, x: Data) -> None:
    """Builds what is unbuilt by one call, which changes nothing that exists."""
    if not all(layer.built for layer in keras_internals.all_layers(model)):
        with frozen(all_variables(model)):
            keras_internals.call_model(model, x, training=False)


def in_mode(layers: Iterable[keras.Layer], training: bool) -> Context:
    """Within the block, the layers get this `training`, whatever their callers pass."""

    def call(_: keras.Layer, original: Function, *args: object, **kwargs: object) -> Data:
        return original(*args, **{**kwargs, "training": training})

    return hooks.intercept_each(layers, "call", call)


def observing(model: keras.Model, watch: Function) -> Context:
    """Within the block, unfrozen BatchNormalization is in training mode, and nothing is assigned.

    `watch(layer, original, inputs)` stands in for the call of each `Normalization` that is fitted.
    """
    layers = keras_internals.all_layers(model)
    adapted = [layer for layer in layers if isinstance(layer, keras.layers.Normalization)]
    fitted = [layer for layer in adapted if layer.input_mean is None and not layer.invert]
    return hooks.together(
        frozen(all_variables(model)),
        hooks.intercept_each(fitted, "call", watch),
        in_mode([layer for layer in batch_norms(model) if layer.trainable], training=True),
    )


def seeds(model: keras.Model) -> list[keras.Variable]:
    """Returns the states of the model's random generators, and that of Keras's global one."""
    return [*keras_internals.seed_states(model), *keras_internals.global_seeds()]


def objects_of_type(model: keras.Model, kind: type[T], nested: bool = True) -> list[T]:
    """Returns the objects of this kind that the model holds, or with `nested` any of its layers."""
    layers = keras_internals.all_layers(model) if nested else [model]
    objects = [item for layer in layers for item in keras_internals.attributes_of_type(layer, kind)]
    return list({id(item): item for item in objects}.values())


def metric_variables(model: keras.Model) -> list[keras.Variable]:
    """Returns the variables of all metrics that the model or its layers hold."""
    layers = keras_internals.all_layers(model)
    return [variable for layer in layers for variable in keras_internals.metric_variables(layer)]
