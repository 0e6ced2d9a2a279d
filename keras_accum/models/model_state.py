"""A model's state besides its result: holding it still, and putting it back."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_accum._support import keras_internals
from keras_accum._support.hooks import intercept
from keras_accum.backend.tensorflow.runtime import distribute


def all_variables(model: keras.Model) -> list[keras.Variable]:
    variables = [*model.variables, *model.metrics_variables, *keras_internals.global_seeds()]
    return list({id(variable): variable for variable in variables}.values())


@contextlib.contextmanager
def frozen(variables: Iterable[keras.Variable]) -> Iterator[list[keras.Variable]]:
    """Ignores assignments to the variables, and lists those that had one."""
    written: list[keras.Variable] = []

    def ignore(variable: keras.Variable, _: Callable[..., Any], value: Any) -> Any:
        if not any(variable is other for other in written):
            written.append(variable)
        return value

    with contextlib.ExitStack() as stack:
        for variable in variables:
            stack.enter_context(intercept(variable, "assign", functools.partial(ignore, variable)))
        yield written


@contextlib.contextmanager
def keeping_pythons_generators() -> Iterator[None]:
    """What is drawn from `random` and `np.random` within this is drawn again afterwards."""
    states = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def build_quietly(model: keras.Model, x: Any) -> None:
    """Builds what is unbuilt by one call, which changes nothing that exists."""
    if not all(layer.built for layer in keras_internals.all_layers(model)):
        with distribute.scope(model.distribute_strategy), frozen(all_variables(model)):
            keras_internals.call_model(model, x, training=False)


def in_mode(layer: keras.Layer, training: bool) -> contextlib.AbstractContextManager[None]:
    """The layer gets this `training`, whatever its caller passes."""

    def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(*args, **{**kwargs, "training": training})

    return intercept(layer, "call", call)


class Snapshot:
    """The variables' values now, as this replica sees them."""

    def __init__(self, variables: Iterable[Any]) -> None:
        raw = [keras_internals.tf_variable(variable) for variable in variables]
        self._saved = [(variable, variable.read_value()) for variable in raw]

    def restore(self) -> None:
        for variable, value in self._saved:
            variable.assign(value)


class Backup:
    """The values of all replicas' copies of the variables, in host memory. It is taken eagerly."""

    def __init__(self, variables: Iterable[Any]) -> None:
        self._saved = []
        for variable in map(keras_internals.tf_variable, variables):
            copies = distribute.all_copies(variable)
            # Mirrored copies are equal, so one value serves all.
            is_mirrored = len(copies) > 1 and distribute.sharing(copies[0]) == "mirrored"
            for group in [copies] if is_mirrored else ([copy] for copy in copies):
                with tf.device(group[0].device):
                    value = group[0].read_value()
                with tf.device(distribute.host_of(group[0].device)):
                    self._saved.append((group, tf.identity(value)))

    def restore(self) -> None:
        for copies, value in self._saved:
            for copy in copies:
                with tf.device(copy.device):
                    tf.raw_ops.AssignVariableOp(resource=copy.handle, value=value)


@contextlib.contextmanager
def undone_on_error(variables: Iterable[Any]) -> Iterator[None]:
    backup = Backup(variables)
    try:
        yield
    except BaseException:
        backup.restore()
        raise


class Rollback(Backup):
    """Undoes a failed step: these variables, metrics and seeds, also if the step made them."""

    def __init__(self, model: keras.Model, variables: Iterable[Any]) -> None:
        self._model = model
        seeds = [*keras_internals.seed_states(model), *keras_internals.global_seeds()]
        known = {id(v): v for v in [*variables, *model.metrics_variables, *seeds]}
        self._known = known.keys()
        super().__init__(known.values())

    def restore(self) -> None:
        super().restore()
        for metric in self._model.metrics:
            if not any(id(variable) in self._known for variable in metric.variables):
                metric.reset_state()
        for seed in keras_internals.seed_states(self._model):
            if id(seed) not in self._known:
                seed.assign(seed.numpy() * [1, 0])  # A new generator has made no draws.
