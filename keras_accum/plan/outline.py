"""A rough outline of a trace, which is the same on every backend, and the guesses made from it.

None of these guesses picks a result. They find signs that a step has two readings, or that its
batches cannot be stacked.
"""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from keras_accum._support.iteration import reach
from keras_accum.plan.report import Place


class Role(enum.Enum):
    INPUT = "is a tensor of the batch"
    MOVE = "has its inputs' values, in other places or in another type"
    RESHAPE = "has its first input's values in another shape"
    ADD = "adds or subtracts"
    MULTIPLY = "multiplies"
    DIVIDE = "divides its first input by its second"
    SUM = "sums over the first axis, and perhaps over others"
    MEAN = "averages in the same way"
    SUM_IN_ROW = "sums over other axes alone"
    NOISE = "draws random numbers"
    PICK = "reads or writes along an axis, at the positions that its first input holds"
    OTHER = "does anything else, or is part of a gradient"


@dataclasses.dataclass(eq=False, repr=False)
class Term:
    """One tensor of the trace. A length that only a run can tell is None.

    Attributes:
        place: Returns the user's line that made it.
        number: Its value, if it is a constant scalar.
        length: For a pick, the length of that axis. For a sum within rows, its number of terms.
    """

    role: Role
    inputs: Sequence["Term"]
    shape: Sequence[int | None]
    place: Callable[[], Place] = lambda: Place("?", 0, "?")
    number: float | None = None
    length: int | None = None

    def __post_init__(self) -> None:
        self.is_from_batch: bool = self.role is Role.INPUT or any(
            term.is_from_batch for term in self.inputs
        )

    @property
    def source(self) -> "Term":
        """The term that has computed its values."""
        is_moved = self.role in (Role.MOVE, Role.RESHAPE) and len(self.inputs) == 1
        return self.inputs[0].source if is_moved else self


class Outline(NamedTuple):
    terms: Sequence[Term]
    results: Sequence[Term]


class Use(enum.Enum):
    """What a step does with a constant."""

    DIVIDES_SUM = enum.auto()
    DIVIDES_MEAN = enum.auto()
    DIVIDES_SCALAR = enum.auto()
    # It is the first length of random numbers, or of a reshape of the rows.
    IS_LENGTH = enum.auto()


class HardCodedNumber(NamedTuple):
    """A number in the step that may count something.

    Attributes:
        is_inverted: Whether the step multiplies by its reciprocal.
        entries_per_row: For a sum, how many entries of each row it takes in.
    """

    number: float
    use: Use
    place: Place
    is_inverted: bool = False
    entries_per_row: int = 1


def constants(outline: Outline) -> Iterator[HardCodedNumber]:
    for term in outline.terms:
        if term.role is Role.NOISE or (term.role is Role.RESHAPE and term.is_from_batch):
            given = term.inputs[0].shape if term.role is Role.RESHAPE else ()
            if len(term.shape) > 1 and term.shape[0] and term.shape[0] not in given[1:]:
                yield HardCodedNumber(term.shape[0], Use.IS_LENGTH, term.place())
        elif term.is_from_batch:
            yield from _divisors(term)


def _divisors(term: Term) -> Iterator[HardCodedNumber]:
    if term.role is Role.SUM and (quotient := _as_quotient(term.inputs[0].source)):
        yield HardCodedNumber(
            quotient[1], Use.DIVIDES_SUM, term.place(), quotient[2], _entries_per_row(term)
        )
    if not (quotient := _as_quotient(term)):
        return
    dividend, number, is_inverted = quotient
    is_quotient_of_sum = dividend.role is Role.DIVIDE and dividend.inputs[0].source.role is Role.SUM
    if dividend.role is Role.SUM:
        entries, first = _entries_per_row(dividend), dividend.inputs[0].shape[:1]
        if not (first and first[0] and first[0] * entries == number):  # Or it is a mean.
            yield HardCodedNumber(number, Use.DIVIDES_SUM, term.place(), is_inverted, entries)
    elif not term.shape:
        is_mean = dividend.role is Role.MEAN or is_quotient_of_sum
        use = Use.DIVIDES_MEAN if is_mean else Use.DIVIDES_SCALAR
        yield HardCodedNumber(number, use, term.place(), is_inverted)


def _as_quotient(term: Term) -> tuple[Term, float, bool] | None:
    """Returns a dividend and a constant divisor, and whether that is written as a factor."""
    if term.role not in (Role.DIVIDE, Role.MULTIPLY):
        return None
    first, second = (operand.source for operand in term.inputs)
    if term.role is Role.DIVIDE:
        is_mean = first.role is Role.SUM_IN_ROW and first.length == second.number
        return (first, second.number, False) if second.number and not is_mean else None
    factor, other = (first, second) if first.number else (second, first)
    return (other, 1 / factor.number, True) if factor.number else None


def _entries_per_row(total: Term) -> int:
    given, kept = total.inputs[0].shape[1:], total.shape
    return math.prod(n or 1 for n in given) // math.prod(n or 1 for n in kept) or 1


def picked_lengths(outline: Outline) -> list[int | None]:
    """Returns the length of each axis along which an input's own values pick entries."""

    def with_same_values(term: Term) -> Sequence[Term]:
        # An offset, as for indices that count from 1, leaves them the input's own.
        is_shifted = term.role is Role.ADD and any(not t.source.shape for t in term.inputs)
        return term.inputs if is_shifted or term.role in (Role.MOVE, Role.RESHAPE) else ()

    return [
        term.length
        for term in outline.terms
        if term.role is Role.PICK
        and any(t.role is Role.INPUT for t in reach(term.inputs[:1], with_same_values))
    ]
