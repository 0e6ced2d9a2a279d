"""How much a micro-batch holds, and whether its inputs leave that open."""

import fractions
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_accum._support.settings import Settings
from keras_accum.backend.tensorflow.runtime import batching, collectives, feeding
from keras_accum.window.sums import Window


class SampleCounter:
    """Counts what a batch holds, by the model's `count_samples`.

    Attributes:
        is_watching: Whether `check` must see each batch, because a trace cannot see its shapes.
    """

    def __init__(self, model: keras.Model, settings: Settings) -> None:
        self._model, self._budget = model, settings.samples_per_update
        self.is_watching = False
        self._proportions: Any = None

    @property
    def is_users(self) -> bool:
        """Whether the model has a `count_samples` beside the mixin's."""
        owners = self._model, *type(self._model).__mro__
        return sum("count_samples" in vars(owner) for owner in owners) > 1

    def samples(self, data: Any) -> tf.Tensor:
        count = tf.convert_to_tensor(self._model.count_samples(data))
        if count.shape.rank or not (count.dtype.is_integer or count.dtype.is_floating):
            raise ValueError(
                "`count_samples` must return one number, such as `ops.sum(mask)`. Received a "
                f"tensor of shape {count.shape} and type {count.dtype.name}."
            )
        return count

    def weight(self, data: Any) -> tf.Tensor:
        """Returns the weight of a loss that the user's own code has averaged."""
        self._rely_on(data)
        return self.samples(data)

    def filling(self, window: Window, data: Any) -> Callable[[], tf.Tensor] | None:
        """Returns a function that counts this batch and says whether the budget is reached."""
        if self._budget is None:
            return None
        total = collectives.total(self.budgeted(data))
        return lambda: window.rows.assign_add(total) >= self._budget

    def budgeted(self, data: Any) -> tf.Tensor:
        """Returns what one replica's share takes of the budget."""
        count = self.weight(data)
        return tf.cast(tf.round(count) if count.dtype.is_floating else count, "int64")

    def _rely_on(self, data: Any) -> None:
        if not self.is_users:
            x, _, _ = keras.utils.unpack_x_y_sample_weight(data)
            self.is_watching |= len(batching.lengths(x)) > 1 or _rivals(data) is not None
            self.check([data])

    def check(self, shares: Sequence[Any]) -> None:
        """Refuses inputs that leave the count open. For a weight, counts in proportion will do."""
        for data in map(feeding.without_optionals, shares):
            if (rivals := _rivals(batching.as_tensors(data))) is None:
                continue
            proportions = [fractions.Fraction(other, rivals[0]) for other in rivals[1:]]
            if self._budget or proportions != (self._proportions or proportions):
                raise ValueError(
                    "The inputs of a batch disagree about its number of rows, so it is not clear "
                    f"how much it counts in the window. Received first dimensions of {rivals}. "
                    "Override `count_samples` in the model's class:\n"
                    "  def count_samples(self, data):\n"
                    "      return keras.ops.shape(data[1])[0]  # One for each target."
                )
            self._proportions = proportions


def _rivals(data: Any) -> list[int] | None:
    """Returns the rows that would be counted and the other candidates, or None without a doubt."""
    x, y, _ = keras.utils.unpack_x_y_sample_weight(data)
    inputs, targets = batching.lengths(x), batching.lengths(y)
    if not inputs or None in inputs + targets or not (rows := int(batching.count_rows(data))):
        return None
    is_clear = rows in targets if targets else set(inputs) <= {1, rows}
    return None if is_clear else [rows, *(targets or [n for n in inputs if n != 1])]  # type: ignore[list-item]
