"""Runs a model's real step on one window, accumulated or unsplit, for `verify` to compare."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_accum._support.settings import Settings
from keras_accum.models.outcomes import Outcome
from keras_accum.models.step import Step

# How far a stand-in for an update moves the weights, relative to their size.
SMALL_STEP = 0.01


class Trials(abc.ABC):
    """Runs a model's step in several ways. Use it within `backend.for_comparing`.

    `accumulate` gives a copy of the model the mixin with the given settings, and returns its step.
    """

    def __init__(
        self, model: keras.Model, accumulate: Callable[[keras.Model, Settings], Step]
    ) -> None:
        self._model, self._accumulate = model, accumulate
        # What the loss scales are divided by, so that the unsplit step does not overflow.
        self._relief = 1.0

    def unsplit(self, batch: Any, seed: int = 0) -> Outcome:
        """Runs the whole batch as Keras would."""
        while (outcome := self._run([batch], None, seed)).has_overflowed:
            if not self._is_scaled() or self._relief > 2**30:
                raise ValueError(
                    "The unsplit gradient is not finite on this batch, so there is nothing to "
                    "compare. Look for NaN in the data or the loss."
                )
            self._relief *= 4
        return outcome

    def accumulated(self, batches: Sequence[Any], settings: Settings | None) -> Outcome:
        """Runs the batches with the mixin and these settings, or with None as the wrapper alone."""
        return self._run(batches, settings, 0)

    @abc.abstractmethod
    def _is_scaled(self) -> bool:
        """Whether the step scales a loss, so that a lower scale may avoid an overflow."""

    @abc.abstractmethod
    def _run(self, batches: Sequence[Any], settings: Settings | None, seed: int) -> Outcome:
        """Runs the step on each batch, and puts everything back."""
