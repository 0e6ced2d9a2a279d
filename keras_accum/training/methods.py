"""A model's step methods and optimizers: whose they are, and whether one is running already."""

from collections.abc import Callable

import keras

from keras_accum._support import scoped
from keras_accum._support.aliases import Context, Data, Logs, Run, Step
from keras_accum._support.settings import Settings
from keras_accum.backend import backend
from keras_accum.layers import model_state
from keras_accum.window.accumulator import Accumulator, accumulator_of, accumulators_of, is_wrapper


def running(model: keras.Model) -> Context:
    """Within the block, the model's step methods run as they are written."""
    return scoped.setting((running, id(model)), True)


def is_running(model: keras.Model) -> bool:
    return bool(scoped.current((running, id(model))))


def as_written(model: keras.Model, phase: str, method: Run) -> Step:
    """Returns a step that runs the method as plain Keras would."""
    step = backend.as_step(model, phase, method)

    def run(data: Data) -> Logs:
        with running(model):
            return step(data)

    return run


def has_own_step(model: keras.Model, phase: str = "train") -> bool:
    """Whether anyone but Keras and the mixin has written a step for this phase."""
    name = f"{phase}_step"
    methods = [vars(owner)[name] for owner in (model, *type(model).__mro__) if name in vars(owner)]
    written: list[Callable[..., Logs] | None] = [getattr(m, "as_written", m) for m in methods]
    first = next(method for method in written if method is not None)
    return getattr(first, "__func__", first) is not getattr(keras.Model, name)


def overrides(model: keras.Model, name: str) -> bool:
    """Whether the model has another method of this name than Keras's own."""
    return name in vars(model) or getattr(type(model), name) is not getattr(keras.Model, name)


def wrappers(model: keras.Model, nested: bool = True) -> list[keras.Optimizer]:
    """Returns each `AccumulatingOptimizer` that the model holds. A GAN has two."""
    return list(filter(is_wrapper, model_state.objects_of_type(model, keras.Optimizer, nested)))


def accumulators(model: keras.Model) -> list[Accumulator]:
    return accumulators_of(wrappers(model))


def main_accumulator(model: keras.Model) -> Accumulator | None:
    """Returns that of `model.optimizer`, if this is a wrapper."""
    optimizer = getattr(model, "optimizer", None)
    return accumulator_of(optimizer) if is_wrapper(optimizer) else None


def needs_occurrences(model: keras.Model, settings: Settings) -> bool:
    """Whether it would change the update to add up the slices of an embedding's gradient."""
    accumulator = None if settings.sums_embeddings else main_accumulator(model)
    return bool(accumulator and accumulator.needs_occurrences)
