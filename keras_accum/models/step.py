"""What the mixin asks of a mode, and how it knows that a step is running already."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_accum._support import keras_internals, messages
from keras_accum._support.settings import POOLED, Settings
from keras_accum.backend.tensorflow.steps.weighing.logs import LossLog
from keras_accum.optimizer import AccumulatingOptimizer

# A step's method, or what stands for it: from a batch to its logs or outputs.
Run = Callable[[Any], Any]
# Runs in place of the method that follows the mixin's: `inherited(phase, that_method, data)`.
Inherited = Callable[[str, Run, Any], Any]

_running = threading.local()


@contextlib.contextmanager
def running(
    model: keras.Model, inherited: Inherited = lambda _, run, data: run(data)
) -> Iterator[None]:
    """Within it, the model's own methods run as they are written, down to the mixin's."""
    models, key = vars(_running), str(id(model))
    outer = models.get(key)
    models[key] = inherited
    try:
        yield
    finally:
        del models[key]
        if outer:
            models[key] = outer


def inherited_of(model: keras.Model) -> Inherited | None:
    return vars(_running).get(str(id(model)))


def is_keras(method: Any, phase: str) -> bool:
    return getattr(method, "__func__", method) is getattr(keras.Model, f"{phase}_step")


def has_own_step(model: keras.Model, phase: str = "train") -> bool:
    name = f"{phase}_step"
    methods = [vars(owner)[name] for owner in (model, *type(model).__mro__) if name in vars(owner)]
    written = [getattr(method, "as_written", method) for method in methods]
    return not is_keras(next(method for method in written if method is not None), phase)


def wrappers(model: keras.Model, nested: bool = True) -> list[AccumulatingOptimizer]:
    """All that the model holds: a GAN has two."""
    holders = keras_internals.all_layers(model) if nested else [model]
    found = [o for holder in holders for o in keras_internals.held(holder, AccumulatingOptimizer)]
    return list({id(optimizer): optimizer for optimizer in found}.values())


class Step:
    """One compiled model's accumulation. A `phase` is "train", "test" or "predict"."""

    def __init__(self, model: keras.Model, settings: Settings) -> None:
        self.model, self.settings = model, settings
        self.optimizer = getattr(model, "optimizer", None)
        self.messages = messages.Messages()
        # The BatchNormalization layers that have normalised by a micro-batch.
        self.pooled: list[Any] = []
        # The callback of the `fit` that is running.
        self.epochs: Any = None

    def run(self, phase: str, method: Run, data: Any) -> Any:
        """In place of `method(data)`, on each replica."""
        raise NotImplementedError

    def function(self, phase: str) -> Run | None:
        """What Keras is to call, or None to leave that to Keras."""
        raise NotImplementedError

    def logs(self) -> list[LossLog]:
        """Those that hold part of the loss of an open window."""
        raise NotImplementedError

    def tell_of_pooling(self, layers: list[Any]) -> None:
        self.pooled = layers or self.pooled
        if layers and self.settings.batch_norm is POOLED:
            advice = 'Pass `batch_norm="pooled"` to keep it so, without this notice.'
            self.messages.notice(f"{messages.pooled(layers)} {advice}", "pooled")
