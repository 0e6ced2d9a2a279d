"""How much a batch holds, and when a window of them is full."""

from collections.abc import Sequence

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
    """Returns the batches in these wrappers' next windows. None stands for a budget of samples."""
    of_wrappers = {None if each.sized_by else each.next_length() for each in accumulators}
    return of_wrappers or {settings.accumulation_steps}


class Filling:
    """Counts the batches of one window in Python.

    Args:
        length: The number of batches at which it is full, unless the `settings` have a budget.
    """

    def __init__(self, model: keras.Model, settings: Settings, length: int | None) -> None:
        self._model, self._budget = model, settings.samples_per_update
        self._needed = self._budget or length or 1
        self._amounts: tuple[int, ...] = ()

    def after(self, pieces: Sequence[Data]) -> "Filling":
        """Returns the count with one more batch."""
        amount = 1
        if self._budget:
            counts = [round(float(samples(self._model, piece))) for piece in pieces]
            amount = backend.sum_over_workers(self._model, counts)
        filling = object.__new__(Filling)
        vars(filling).update(vars(self), _amounts=(*self._amounts, amount))
        return filling

    @property
    def is_full(self) -> bool:
        return sum(self._amounts) >= self._needed

    @property
    def expected_batches(self) -> int:
        """How many batches like those so far fill a window."""
        return -(-self._needed * len(self._amounts) // max(sum(self._amounts), 1))
