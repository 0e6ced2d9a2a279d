"""Chooses the fastest plan whose estimate fits into the memory that there is.

In order of their cost, the means are smaller micro-batches, keeping less between loops, and
cutting within a row. Every such plan is exact, so a poor choice costs only memory or time.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from rich import filesize

from keras_accum.plan.errors import Refused
from keras_accum.plan.report import Finding

# The share of the free memory that a step may take. Keras holds the next batch beside it.
_USABLE = 0.9
# A shorter axis is not worth cutting, unless an input has it.
_LONG = 16
# A size this close to one that is known not to fit is not worth another try.
_CLOSE = 1.2
_MOST_TRIES = 4
_MOST_LENGTHS = 2


class Sizes(NamedTuple):
    """What sets one plan of a step apart from the others.

    Attributes:
        rows: The most rows in a micro-batch.
        keep_every: As the option of `compile`.
        length: The length of the axis within a row that is cut too, if one is.
        part: How many of that axis's positions one pass takes.
    """

    rows: int
    keep_every: int | str = "auto"
    length: int | None = None
    part: int | None = None


class Estimate(NamedTuple):
    """What a plan would take on one device, in bytes.

    Attributes:
        needed: The peak, with a margin for the estimate's error.
        resident: How much of that is in memory already: the variables and the batch.
        largest: The tensors that weigh most at the peak.
        lengths: Those of the axes within a row that may be worth cutting.
        has_kept: Whether a loop keeps tensors for a later one.
    """

    needed: float
    resident: float
    largest: Sequence[Finding] = ()
    lengths: Sequence[int] = ()
    has_kept: bool = False


Estimator = Callable[[Sizes], Estimate]


def lengths_to_cut(inputs: Iterable[Sequence[int | None]], largest: Sequence[int]) -> list[int]:
    """Guesses at the axes that make a row large, from the shapes of the inputs and of one tensor.

    A language model that shifts its input by one position has one fewer.
    """
    second = [shape[1] for shape in inputs if len(shape) > 1 and shape[1]]
    likely = [n for n in (*second, *(n - 1 for n in second)) if n > 1]
    dividing = [n for n in likely if any(dim % n == 0 for dim in largest)]
    return list(dict.fromkeys([*dividing, *(dim for dim in largest[:-1] if dim >= _LONG)]))


class Budget:
    """The memory that the plans of one compiled model may take.

    Args:
        limit: The user's `memory_limit`. Without one, plans take what is free.
        keeps: The values of `keep_every` to choose from, the fastest first.
        free_memory: Returns the bytes that a device has left, or None if it cannot tell.

    Attributes:
        failures: How often memory has run out. Choices that were made before that are void.
        rows_in_use: The size of micro-batch that was chosen last, for training if for that too.
    """

    def __init__(
        self, limit: int | None, keeps: Sequence[int | str], free_memory: Callable[[], int | None]
    ) -> None:
        self._limit: float | None = limit
        self._keeps, self._free_memory, self._most_rows = keeps, free_memory, math.inf
        self.failures = 0
        self.rows_in_use: int | None = None
        self._has_trained, self._announced = False, -1

    def choose(self, rows: int, estimate: Estimator, fewest_rows: int = 1) -> Sizes:
        """Returns the sizes for micro-batches of up to so many rows, or raises `Refused`."""
        rows, estimate = int(min(max(rows, 1), self._most_rows)), functools.cache(estimate)
        room = self._limit
        if room is None:
            if (free := self._free_memory()) is None:
                return Sizes(rows, self._keeps[-1])
            room = _USABLE * free + estimate(Sizes(rows, self._keeps[0])).resident
        if estimate(Sizes(rows, self._keeps[0])).needed <= room:
            return Sizes(rows, self._keeps[0])
        smallest = []
        for sizes_for, low, high in self._ways(rows, min(fewest_rows, rows), estimate):
            smallest.append(estimate(sizes_for(low)))
            if smallest[-1].needed <= room:
                return sizes_for(_largest(lambda n: estimate(sizes_for(n)).needed, low, high, room))  # noqa: B023
        raise self._too_little(room, min(smallest, key=lambda each: each.needed))

    def _ways(
        self, rows: int, fewest: int, estimate: Estimator
    ) -> Iterator[tuple[Callable[[int], Sizes], int, int]]:
        """Yields the ways to save memory, each with the least and the most that it can take."""
        for keep in self._keeps:
            yield functools.partial(Sizes, keep_every=keep), fewest, rows
            if not estimate(Sizes(fewest, keep)).has_kept:
                break
        for length in estimate(Sizes(1, keep)).lengths[:_MOST_LENGTHS] if fewest == 1 else ():
            # Below the root, what loops keep for each part can outweigh the part itself.
            for inner, low in ((1, math.isqrt(length)), ("auto", math.isqrt(length)), ("auto", 1)):
                yield functools.partial(Sizes, 1, inner, length), low, -(-length // 2)

    def _too_little(self, room: float, least: Estimate) -> Refused:
        what = "that are free" if self._limit is None else "of `memory_limit`"
        tensors = [f"{tensor} ({filesize.decimal(tensor.size)})" for tensor in least.largest]
        listed = "; ".join(dict.fromkeys(tensors))
        because = f" The largest other tensors come from {listed}." if tensors else ""
        if math.isinf(least.needed):
            return Refused(f"Even one row does not fit into the device's memory.{because}")
        return Refused(
            f"No plan fits into the {filesize.decimal(int(room))} {what}. The least that would do "
            f'is `memory_limit="{math.ceil(least.needed / 1e4) / 100}MB"`, of which the weights, '
            f"the optimizer's state and the batch take {filesize.decimal(int(least.resident))}."
            f"{because} Use smaller inputs, a smaller model or mixed precision."
        )

    def lower(self, failed: Sizes, estimate: Estimator, fewest_rows: int = 1) -> None:
        """Is told that memory has run out with these sizes, and from now on chooses half."""
        self.failures += 1
        if failed.rows > fewest_rows:
            self._most_rows = max((failed.rows + 1) // 2, fewest_rows)
        else:
            too_large = estimate(failed)
            self._limit = (too_large.resident + too_large.needed) / 2 - 1

    def note_use(self, sizes: Sizes, rows: int, is_training: bool) -> str | None:
        """Is told of a run on a batch of so many rows. Returns what is new to the user."""
        if self._has_trained and not is_training:
            return None
        if sizes.rows < rows or is_training > self._has_trained or self._announced < self.failures:
            self.rows_in_use = sizes.rows
        self.rows_in_use = max(self.rows_in_use or 0, min(sizes.rows, rows))
        self._has_trained |= is_training
        if self._announced == self.failures:
            return None
        self._announced = self.failures
        within = f", and {sizes.part} of a row's {sizes.length} positions at a time"
        return f"using micro_batch_size={sizes.rows}{within if sizes.length else ''}"


def _largest(needed: Callable[[int], float], low: int, high: int, room: float) -> int:
    """Returns a size from `low`, which fits, up to `high`. Memory grows about in step with it."""
    total = high
    if needed(high) <= room:
        return high
    for _ in range(_MOST_TRIES):
        share = (room - needed(low)) / (needed(high) - needed(low))
        guess = low + share * (high - low) if math.isfinite(needed(high)) else (low + high) / 2
        size = _even(total, int(guess))
        if size < _CLOSE * low or size <= low:
            break
        low, high = (size, high) if needed(size) <= room else (low, size)
    return low


def _even(total: int, size: int) -> int:
    """Returns a size up to this one that cuts the total evenly, or at least into as few parts."""
    divisors = (n for n in range(size, int(size / _CLOSE), -1) if total % n == 0)
    return next(divisors, -(-total // -(-total // size)))
