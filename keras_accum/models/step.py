"""What the mixin asks of a mode, and how it knows that a step is running already."""

import abc
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import keras

from keras_accum._support import causes, keras_internals, scoped
from keras_accum._support.aliases import Context, Run, Tensor, Variable
from keras_accum._support.causes import Cause
from keras_accum._support.messages import Messages
from keras_accum._support.settings import POOLED, SUMMED, Settings
from keras_accum.models import marks, model_state
from keras_accum.window import update
from keras_accum.window.accumulator import accumulator_of, is_wrapper
from keras_accum.window.held import Held
from keras_accum.window.variables import is_sparse

# What runs in place of the method that follows the mixin's. It gets the phase, that method and
# its arguments.
Inherited = Callable[..., Any]


def running(model: keras.Model, inherited: Inherited = lambda _, run, *args: run(*args)) -> Context:
    """Within the block, the model's step methods run as they are written, down to the mixin's."""
    return scoped.holding((running, id(model)), inherited)


def inherited_of(model: keras.Model) -> Inherited | None:
    """Returns None unless this thread is within `running` for the model."""
    return scoped.current((running, id(model)))


def is_keras(method: Any, phase: str) -> bool:
    """Whether the method is Keras's own step for this phase."""
    return getattr(method, "__func__", method) is getattr(keras.Model, f"{phase}_step")


def has_own_step(model: keras.Model, phase: str = "train") -> bool:
    """Whether anyone but Keras and the mixin has written a step for this phase."""
    name = f"{phase}_step"
    methods = [vars(owner)[name] for owner in (model, *type(model).__mro__) if name in vars(owner)]
    written = [getattr(method, "as_written", method) for method in methods]
    return not is_keras(next(method for method in written if method is not None), phase)


def wrappers(model: keras.Model, nested: bool = True) -> list[keras.Optimizer]:
    """Returns each `AccumulatingOptimizer` that the model holds. A GAN has two."""
    return list(filter(is_wrapper, model_state.held(model, keras.Optimizer, nested)))


class OpenLog(Protocol):
    """The part of the logged loss that belongs to a window that is still open."""

    @property
    def is_used(self) -> bool:
        """Whether any step has logged to it."""

    def close(self) -> None:
        """Corrects the logs to those of the large batch, now that the window is complete."""

    def reset(self) -> None:
        """Forgets the open window."""

    def results(self) -> dict[str, Tensor]:
        """Returns the logged losses by their names."""


class Step(abc.ABC):
    """How one compiled model accumulates. A `phase` is "train", "test" or "predict".

    Attributes:
        accumulator: That of the model's optimizer, if this is a wrapper.
        pooled: The names of the BatchNormalization layers that have normalised by a micro-batch.
        obstacle: Why `train_step` could not be planned or analysed, if it could not.
        epochs: Our callback in the `fit` that is running.
        held: The batches that wait for their window to be full.
        is_held: Whether the last window was held, and so ran on a plan.
    """

    def __init__(self, model: keras.Model, settings: Settings) -> None:
        self.model, self.settings, self.messages = model, settings, Messages()
        self.optimizer: keras.Optimizer = getattr(model, "optimizer", None)
        self.accumulator = accumulator_of(self.optimizer) if is_wrapper(self.optimizer) else None
        self.pooled: list[str] = []
        self.obstacle: str | None = None
        self.epochs: keras.callbacks.Callback | None = None
        self.held, self.is_held = Held(), False

    @property
    def micro_batch_size(self) -> int | None:
        """The rows that the step cuts a batch into, once that is known."""
        return None

    @abc.abstractmethod
    def run(self, phase: str, method: Run, *args: Any, **kwargs: Any) -> Any:
        """Runs on each replica in place of the method. It gets `backend.STEP_ARGUMENTS`."""

    @abc.abstractmethod
    def function(self, phase: str) -> Run | None:
        """Returns what Keras is to call with its iterator, or None to let Keras make that."""

    def for_keras(self, phase: str, function: Run) -> Any:
        """Returns our function or Keras's own, in the form in which this backend calls it."""
        return function

    @abc.abstractmethod
    def logs(self) -> Sequence[OpenLog]:
        """Returns the logs that may hold part of an open window's loss."""

    def doubt(self) -> Cause | None:
        """Returns what may explain a difference from the large batch that nothing warned of."""
        return Cause(causes.not_analysed(self.obstacle)) if self.obstacle else None

    @contextlib.contextmanager
    def warning_of_marks(self) -> Iterator[None]:
        """Warns of each `whole_batch` call, for a block in which it sees only a micro-batch."""

        def warn(name: str) -> None:
            problem = (
                f"'{name}' is marked `whole_batch`, but it sees only a micro-batch, so the result "
                "is not the large batch's. It needs a step that has a plan, and `micro_batch_size` "
                "or a held window."
            )
            self.messages.warn(Cause(problem))

        def handle(mark: str, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if mark == marks.WHOLE_BATCH:
                warn(name)
            return function(*args, **kwargs)

        for layer in keras_internals.all_layers(self.model):
            if marks.mark_of(layer) == marks.WHOLE_BATCH:
                warn(layer.name)
        with marks.handling_functions(handle):
            yield

    def tell_of_summing(self, gradients: Sequence[Tensor], variables: Sequence[Variable]) -> None:
        """Gives a notice if summing a sparse gradient makes a difference that nobody has chosen."""
        pairs = zip(gradients, variables, strict=True)
        tables = [variable for gradient, variable in pairs if is_sparse(gradient)]
        inner = self.accumulator and self.accumulator.inner
        if not (tables and inner and update.treats_occurrences_apart(inner)):
            return
        problem = (
            f"The gradient of '{getattr(tables[0], 'path', tables[0].name)}' is summed over the "
            f"occurrences of each id before {type(inner).__name__} sees it. Stock Keras squares or "
            "clips each occurrence by itself, so the result differs where an id repeats in a batch."
        )
        if self.settings.sparse:
            self.messages.warn(Cause(f'{problem} `embedding_gradient="sparse"` needs a plan.'))
        elif self.settings.embedding_gradient is SUMMED:
            advice = (
                '`embedding_gradient="sparse"` does as Keras does. Pass '
                '`embedding_gradient="summed"` to keep it so, without this notice.'
            )
            self.messages.notice(f"{problem} {advice}", "summed")

    def tell_of_pooling(self, layers: Iterable[str]) -> None:
        """Gives a notice of these layers, unless the user has asked for pooling."""
        if names := list(dict.fromkeys(layers)):
            self.pooled = names
            if self.settings.exact and not self.settings.split:
                problem = causes.pooled(names).problem
                self.messages.warn(Cause(f'{problem} `batch_norm="exact"` needs a held window.'))
            elif self.settings.batch_norm is POOLED:
                advice = 'Pass `batch_norm="pooled"` to keep it so, without this notice.'
                self.messages.notice(f"{causes.pooled(names).text()} {advice}", "pooled")
