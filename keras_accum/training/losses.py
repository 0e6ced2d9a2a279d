"""Watches the Keras losses that a step calls, and what each of them divides its sum by."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import keras
from keras import ops

from keras_accum._support import keras_internals
from keras_accum._support.aliases import Hook, Tensor
from keras_accum._support.dtypes import wide
from keras_accum._support.hooks import intercept


class LossCall(NamedTuple):
    """One call of a Keras loss.

    Attributes:
        values: What it had before it reduced that, or None if it does not go by Keras's `call`.
        masks: The Keras masks that leave some of those out.
        result: What it returned. A mean with sample weights is not yet divided by their sum.
    """

    loss: keras.Loss
    values: Tensor | None
    masks: list[Tensor]
    sample_weight: Tensor | None
    result: Tensor

    @property
    def is_mean(self) -> bool:
        """Whether it is a mean over several values, of which there is a count."""
        return averages(self.loss) and self.values is not None and len(self.values.shape) > 0

    @property
    def is_weighted_mean(self) -> bool:
        return self.is_mean and _divides_by_weights(self.loss, self.sample_weight)

    @property
    def is_mean_over_rows(self) -> bool:
        """Whether the count is the number of rows, in every batch."""
        is_plain = self.is_mean and not (self.masks or self.is_weighted_mean)
        return is_plain and len(self.values.shape) == 1  # type: ignore[union-attr]

    def weights(self) -> Tensor:
        """Returns the numbers whose sum a weighted mean divides by."""
        masked = keras_internals.masked_weights(self.loss, self.sample_weight, self._mask())
        return ops.cast(masked, wide())

    def divisor(self) -> Tensor:
        if self.is_weighted_mean:
            return ops.sum(self.weights())
        if self.masks:
            return ops.sum(ops.cast(self._mask(), wide()))
        return ops.cast(ops.size(self.values), wide())

    def _mask(self) -> Tensor | None:
        masks = [ops.cast(mask, "bool") for mask in self.masks]
        return functools.reduce(ops.logical_and, masks) if masks else None


def averages(loss: keras.Loss) -> bool:
    """Whether its reduction divides by a count."""
    return loss.reduction not in ("sum", "none", None)


def _divides_by_weights(loss: keras.Loss, sample_weight: Tensor | None) -> bool:
    return loss.reduction == "mean_with_sample_weight" and sample_weight is not None


@contextlib.contextmanager
def watching(model: keras.Model, finish: Callable[[LossCall], Tensor]) -> Iterator[None]:
    """Within the block, each loss that the model holds returns what `finish` makes of its call."""
    watched: set[int] = set()
    is_within = False

    def call(loss: keras.Loss, original: Hook, *args: object, **kwargs: object) -> Tensor:
        nonlocal is_within
        if is_within:  # A loss within a loss is part of the outer one.
            return original(*args, **kwargs)
        is_within = True
        try:
            return finish(_called(loss, original, *args, **kwargs))
        finally:
            is_within = False

    def watch(loss: object) -> None:
        if isinstance(loss, keras.Loss) and id(loss) not in watched:
            watched.add(id(loss))
            stack.enter_context(intercept(loss, "__call__", functools.partial(call, loss)))

    with contextlib.ExitStack() as stack:
        stack.enter_context(keras_internals.visiting_compiled_losses(model, watch))
        for loss in keras_internals.attributes_of_type(model, keras.Loss):
            watch(loss)
        yield


def _called(loss: keras.Loss, original: Hook, *args: object, **kwargs: object) -> LossCall:
    given = dict(zip(("y_true", "y_pred", "sample_weight"), args, strict=False)) | kwargs
    sample_weight, reduction, results = given.get("sample_weight"), loss.reduction, []

    def call(unreduced: Hook, *args: object, **kwargs: object) -> Tensor:
        results.append(values := unreduced(*args, **kwargs))
        # The weights of one batch may cancel, and Keras's quotient would then lose their sum.
        if _divides_by_weights(loss, sample_weight) and len(getattr(values, "shape", ())):
            loss.reduction = "sum"
        return values

    try:
        with intercept(loss, "call", call):
            result = original(*args, **kwargs)
    finally:
        loss.reduction = reduction
    if tuple(result.shape) == (0,):  # Keras leaves an empty batch unreduced.
        result = ops.sum(result)
    masks = [keras_internals.get_mask(tensor) for tensor in (given.get("y_pred"), *results[-1:])]
    values = results[-1] if results and ops.is_tensor(results[-1]) else None
    return LossCall(loss, values, [m for m in masks if m is not None], sample_weight, result)
