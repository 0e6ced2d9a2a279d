"""How much a batch holds, and when a window of them is full."""

from collections.abc import Sequence
from typing import NamedTuple

import keras

from keras_accum._support import batches
from keras_accum._support.aliases import Data, Tensor
from keras_accum._support.settings import Settings
from keras_accum.backend import backend
from keras_accum.window.accumulator import Accumulator


def samples(model: keras.Model, piece: Data) -> int | Tensor:
    """Returns what the model's `count_samples` counts, once that has been checked."""
    count = model.count_samples(piece)
    if isinstance(count, int):
        return count
    count = keras.ops.convert_to_tensor(count)
    dtype = keras.backend.standardize_dtype(count.dtype)
    if len(count.shape) or not ("int" in dtype or "float" in dtype):
        raise ValueError(
            "`count_samples` must return one number, such as `ops.sum(mask)`. Received a "
            f"tensor of shape {tuple(count.shape)} and type {dtype}."
        )
    return count


def check_countable(model: keras.Model, piece: Data) -> None:
    """Refuses a batch whose inputs leave its number of rows open, unless the user counts it."""
    if sum("count_samples" in vars(owner) for owner in (model, *type(model).__mro__)) > 1:
        return
    x, y, _ = keras.utils.unpack_x_y_sample_weight(piece)
    inputs, targets = batches.row_counts(x), batches.row_counts(y)
    if not inputs or None in inputs + targets:
        return
    rows = batches.count_rows(piece)
    if rows and not (rows in targets if targets else set(inputs) <= {1, rows}):
        raise ValueError(
            "The inputs of a batch disagree about its number of rows, so it is not clear how much "
            f"it counts in the window. Received first dimensions of {inputs + targets}. "
            "Override `count_samples` in the model's class:\n"
            "  def count_samples(self, data):\n"
            "      return keras.ops.shape(data[1])[0]  # One for each target."
        )


def lengths(settings: Settings, accumulators: Sequence[Accumulator]) -> set[int | None]:
    """Returns the batches in these wrappers' next windows. None is for `samples_per_update`."""
    of_wrappers = {None if each.sized_by else each.next_length() for each in accumulators}
    return of_wrappers or {settings.accumulation_steps}


class Filling(NamedTuple):
    """How full a window is, counted in Python.

    Attributes:
        needed: The number of batches at which it is full, or of samples.
        by_samples: The model whose `count_samples` counts, unless batches are counted.
        amounts: What each batch so far has counted.
    """

    needed: int
    by_samples: keras.Model | None = None
    amounts: tuple[int, ...] = ()

    @classmethod
    def of(cls, model: keras.Model, settings: Settings, length: int | None) -> "Filling":
        """Returns an empty window of `length` batches, or of the settings' number of samples."""
        needed = settings.samples_per_update
        return cls(needed, model) if needed else cls(length or 1)

    def after(self, pieces: Sequence[Data]) -> "Filling":
        """Returns the count with one more batch."""
        amount, model = 1, self.by_samples
        if model is not None:
            counts = [round(float(samples(model, piece))) for piece in pieces]
            amount = backend.sum_over_workers(model, counts)
        return self._replace(amounts=(*self.amounts, amount))

    @property
    def is_full(self) -> bool:
        return sum(self.amounts) >= self.needed

    @property
    def expected_batches(self) -> int:
        """How many batches like those so far fill a window."""
        return -(-self.needed * len(self.amounts) // max(sum(self.amounts), 1))
