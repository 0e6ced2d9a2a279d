"""Which way a batch goes. Each way gives the large batch's result, or what the user asked for."""

import collections
import contextlib
import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple

import keras

from keras_accum._support import hooks, keras_internals
from keras_accum._support.aliases import Data, Step, Tensor
from keras_accum.backend import backend
from keras_accum.backend.protocol import Sketch, Untraceable
from keras_accum.layers import model_state
from keras_accum.training import counting, methods
from keras_accum.training.phase import Phase
from keras_accum.training.row_wise import RowWise
from keras_accum.window.accumulator import Accumulator, accumulator_of, is_wrapper


class Path(enum.Enum):
    SPLIT = "The batch is a whole window, and runs on a plan."
    STREAMED = "The batch adds its gradient to the window."
    HELD = "The batch waits in host memory, and its window runs on a plan when it is full."


class Choice(NamedTuple):
    """A path and the reason for it. A window that is streamed without a reason has a proof."""

    path: Path
    reason: str | None = None


class Paths:
    """Chooses the path for each batch of one phase. `step` is that phase's, as it is written.

    Attributes:
        row_wise: The question that decides for Keras's own step.
        applied: The wrappers whose window the step fills.
    """

    def __init__(self, phase: Phase, step: Step, can_pool: bool = True) -> None:
        self._model = model = phase.model
        self._settings, self._phase, self._step = phase.settings, phase.name, step
        self._can_pool, self._is_own = can_pool, methods.has_own_step(model, phase.name)
        self._sketch: Sketch | Untraceable | None = None
        self._reason_in_step: str | None = None
        self.applied: Sequence[Accumulator] = list(filter(None, [methods.main_accumulator(model)]))

    def choose(self, data: Data) -> Choice:
        settings = self._settings
        if settings.split or self._phase == "predict":
            return Choice(Path.SPLIT)
        if settings.hold_batches is False:
            return Choice(Path.STREAMED, "`hold_batches=False` asks for that")
        if settings.hold_batches is True:
            return Choice(Path.HELD, "`hold_batches=True` asks for that")
        if reason := self._reason_to_stream(data):
            return Choice(Path.STREAMED, reason)
        if self._is_own:
            return Choice(Path.HELD, f"the model has its own `{self._phase}_step`")
        if settings.memory_limit and backend.runtime(self._model).replicas_in_all > 1:
            return Choice(Path.HELD, "only a plan can keep to `memory_limit` on several replicas")
        if reason := self.row_wise.why_not(data):
            return Choice(Path.HELD, reason)
        return Choice(Path.STREAMED)

    @functools.cached_property
    def row_wise(self) -> RowWise:
        return RowWise(self._model, self._settings, self._phase, can_pool=self._can_pool)

    def forget_proofs(self) -> None:
        vars(self).pop("row_wise", None)

    def sketch(self, data: Data) -> Sketch | Untraceable:
        """Traces the step once for such a batch, and notes what it does with its optimizers."""
        if self._sketch is None:
            uses = _Uses()
            with uses.noting(self._model), model_state.keeping_pythons_generators():
                piece = backend.pieces(self._model, data)[0]
                self._sketch = backend.sketch(self._model, self._step, piece)
            self._reason_in_step = uses.reason_to_stream()
            self.applied = list(uses.applies) or self.applied
        return self._sketch

    def _reason_to_stream(self, data: Data) -> str | None:
        """Returns what shows that the step was written to be streamed, if anything does."""
        if self._is_own and self._phase == "train":
            self.sketch(data)
            if len(self.applied) > 1 and len(counting.lengths(self._settings, self.applied)) > 1:
                return "its optimizers have windows of different lengths"
        return self._reason_in_step or self._reason_in_model

    @functools.cached_property
    def _reason_in_model(self) -> str | None:
        for layer in keras_internals.all_layers(self._model):
            if isinstance(layer, keras.layers.RNN) and layer.stateful:
                return f"the layer '{layer.name}' is stateful"
        if any(accumulator.options.reduction == "sum" for accumulator in self.applied):
            return 'its optimizer has `reduction="sum"`'
        return None


class _Uses:
    """What one trace of a step does with the model's optimizers, none of which it changes."""

    def __init__(self) -> None:
        self.applies = collections.Counter[Accumulator]()
        self._reasons: list[str] = []
        self._applies_plain = False

    def noting(self, model: keras.Model) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for optimizer in model_state.objects_of_type(model, keras.Optimizer):
            if not is_wrapper(optimizer):
                stack.enter_context(hooks.replacing(optimizer, "apply", self._apply_plain))
                continue
            accumulator = accumulator_of(optimizer)
            stack.enter_context(accumulator.redirected(functools.partial(self._apply, accumulator)))
            for name in ("flush", "reset"):
                note = functools.partial(self._reasons.append, f"it calls `{name}`")
                stack.enter_context(hooks.replacing(accumulator, name, note))
        return stack

    def _apply(self, accumulator: Accumulator, _: object, __: object, weight: Tensor) -> None:
        self.applies[accumulator] += 1
        self._reasons += ["it passes `weight` to its optimizer"] * (weight is not None)

    def _apply_plain(self, *_: object, **__: object) -> None:
        self._applies_plain = True

    def reason_to_stream(self) -> str | None:
        # A wrapper of the user's own counts calls of `apply`, and a plain optimizer counts to one.
        counts = [n for accumulator, n in self.applies.items() if not accumulator.is_for_option]
        if counts and (self._applies_plain or max(counts) > 1):
            return "its optimizers have windows of different lengths"
        return next(iter(self._reasons), None)
