"""What a forward pass changes besides its result: seeds, metrics and other layer state."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from keras_accum import _distribute, _internals
from keras_accum._intercept import intercept


def all_variables(model: keras.Model) -> list[keras.Variable]:
    variables = [*model.variables, *model.metrics_variables, *_internals.global_seeds()]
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


def build_quietly(model: keras.Model, x: Any) -> None:
    """Builds what is unbuilt by one call, which changes nothing that exists."""
    if not all(layer.built for layer in _internals.all_layers(model)):
        with _distribute.scope(model.distribute_strategy), frozen(all_variables(model)):
            _internals.call_model(model, x, training=False)


def in_mode(layer: keras.Layer, training: bool) -> contextlib.AbstractContextManager[None]:
    """The layer gets this `training`, whatever its caller passes."""

    def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(*args, **{**kwargs, "training": training})

    return intercept(layer, "call", call)


class Snapshot:
    """The variables' values now."""

    def __init__(self, variables: Iterable[Any]) -> None:
        raw = [_internals.tf_variable(variable) for variable in variables]
        self._saved = [(variable, variable.read_value()) for variable in raw]

    def restore(self) -> None:
        for variable, value in self._saved:
            variable.assign(value)


class Rollback:
    """Undoes a failed step, also in variables that the step itself made. Runs across replicas."""

    def __init__(self, model: keras.Model, written: Iterable[keras.Variable] | None) -> None:
        self._model = model
        if written is None:
            written = [*model.non_trainable_variables, *_internals.global_seeds()]
        variables = [*written, *model.metrics_variables, *_internals.seed_states(model)]
        self._known = {id(variable) for variable in variables}
        copies = [_distribute.local(_internals.tf_variable(variable)) for variable in variables]
        self._snapshot = Snapshot(copy for parts in copies for copy in parts)

    def restore(self) -> None:
        self._snapshot.restore()
        for metric in self._model.metrics:
            if not any(id(variable) in self._known for variable in metric.variables):
                metric.reset_state()
        for seed in _internals.seed_states(self._model):
            if id(seed) not in self._known:
                seed.assign(seed.numpy() * [1, 0])  # A new generator has made no draws.
