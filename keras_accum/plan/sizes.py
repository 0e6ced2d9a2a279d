"""Sizes as polynomials over what only a run can tell, such as the number of rows.

Two sizes that are equal here are equal for every batch. That is what lets a rule prove that a
reshape keeps rows apart.
"""

import collections
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from keras_accum.plan.nodes import Port

Lazy: TypeAlias = Callable[[], Port]
_numbers = itertools.count()


@dataclasses.dataclass(eq=False, repr=False)
class Symbol:
    """A number that is known at run time.

    Attributes:
        whole: Gives it between the loops. In a block, nothing does.
        inside: Gives it within a loop, if that is cheaper or differs between replicas.
        grows: Whether it depends on the number of rows.
        is_size: Whether it counts something. Other numbers may be negative, or overflow.
        least: Its smallest value, if it is a size.
        typical: A guess, for estimates of memory.
        counter_of: For the counter of a loop over rows, those rows.
        formula: For one that follows from other sizes, makes it anew from those, each changed by
            the function that it is given.
        is_dry_run: Whether it belongs to the body of a `while`, and means nothing outside it.
        uncut_of: For the length of a pair's axis that stays whole, the symbol that it equals. It
            does not count as growing, so that rules take it for a length like any other.
    """

    whole: Lazy | None
    inside: Lazy | None = None
    grows: bool = False
    is_size: bool = True
    least: int = 0
    typical: float = 32.0
    counter_of: "Dim | None" = None
    formula: "Callable[[Callable[[Dim], Dim]], Dim] | None" = None
    is_dry_run: bool = False
    uncut_of: "Symbol | None" = None
    number: int = dataclasses.field(default_factory=_numbers.__next__)


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class RowGroup(Symbol):
    """Entries that micro-batches share out in order: the batch's rows, or those a mask lets by.

    As a symbol it is their number in the whole batch.

    Attributes:
        count: Gives the micro-batch's number.
        offset: Gives the number in all micro-batches before it.
        is_even: Whether the shares follow from the total alone, in proportion to the batch's.
        selected_from: For entries that a mask lets by, the number of those that it looked at.
    """

    count: Lazy
    offset: Lazy
    is_even: bool = False
    selected_from: "Dim | None" = None

    @functools.cached_property
    def local(self) -> Symbol:
        """The size that a block sees in its place: the micro-batch's own number."""
        return Symbol(None, self.count, least=self.least, typical=self.typical)


Monomial: TypeAlias = tuple[Symbol, ...]


class Segment(NamedTuple):
    """A stretch of an axis whose entries lie as if reshaped from `(outer, group, inner)`.

    The rows of a batch are one segment with `outer` and `inner` of 1. Two views of the batch that
    are concatenated have an `outer` of 2, and flattened tokens have their length for `inner`.
    """

    outer: "Dim"
    group: RowGroup
    inner: "Dim"

    def size(self) -> "Dim":
        return self.outer * Size.of(self.group) * self.inner


class Size:
    """A polynomial that is no constant. Arithmetic gives an `int` where it can.

    One that grows with the rows also has the `segments` that an axis of that length is made of.
    """

    def __init__(self, terms: Mapping[Monomial, int], segments: tuple[Segment, ...] | None) -> None:
        self.terms = terms
        self.symbols = {symbol for monomial in terms for symbol in monomial}
        self._segments = segments
        self._hash = hash(frozenset(terms.items()))

    @staticmethod
    def of(symbol: Symbol) -> "Size":
        return Size({(symbol,): 1}, None)

    @functools.cached_property
    def segments(self) -> tuple[Segment, ...] | None:
        groups = [symbol for symbol in self.symbols if isinstance(symbol, RowGroup)]
        if self._segments or len(groups) != 1:
            return self._segments
        inner = _quotient(self, Size.of(groups[0]))
        if inner is None or grows(inner) or min(terms_of(inner).values()) < 0:
            return None
        return (Segment(1, groups[0], inner),)

    def __add__(self, other: "Dim") -> "Dim":
        terms = collections.Counter(self.terms)
        terms.update(terms_of(other))
        if other == 0:
            return self
        theirs = segments_of(other)
        return _make(terms, _merged(self.segments + theirs) if self.segments and theirs else None)

    def __mul__(self, other: "Dim") -> "Dim":
        if isinstance(other, Size) and other.segments and not self.segments:
            return other * self
        terms: dict[Monomial, int] = collections.defaultdict(int)
        for (a, x), (b, y) in itertools.product(self.terms.items(), terms_of(other).items()):
            terms[tuple(sorted(a + b, key=operator.attrgetter("number")))] += x * y
        segments = None
        if self._segments and not grows(other) and not (isinstance(other, int) and other < 0):
            segments = tuple(
                segment._replace(inner=segment.inner * other) for segment in self._segments
            )
        return _make(terms, segments)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Dim":
        return self * -1

    def __sub__(self, other: "Dim") -> "Dim":
        return self + -other

    def __rsub__(self, other: "Dim") -> "Dim":
        return -self + other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        def name(symbol: Symbol) -> str:
            return f"{'rows' if isinstance(symbol, RowGroup) else 's'}{symbol.number}"

        return "+".join("*".join([str(k), *map(name, m)]) for m, k in self.terms.items())


Dim: TypeAlias = int | Size


def _make(terms: Mapping[Monomial, int], segments: tuple[Segment, ...] | None = None) -> Dim:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return Size(terms, segments) if terms.keys() - {()} else terms.get((), 0)


def _merged(segments: Iterable[Segment]) -> tuple[Segment, ...]:
    merged: list[Segment] = []
    for segment in segments:
        if merged and merged[-1][1:] == segment[1:]:
            segment = segment._replace(outer=merged.pop().outer + segment.outer)
        merged.append(segment)
    return tuple(merged)


def terms_of(dim: Dim) -> Mapping[Monomial, int]:
    return dim.terms if isinstance(dim, Size) else {(): dim}


def symbols_of(dims: Iterable[Dim | None]) -> set[Symbol]:
    return {symbol for dim in dims if isinstance(dim, Size) for symbol in dim.symbols}


def segments_of(dim: Dim | None) -> tuple[Segment, ...] | None:
    """Returns how micro-batches share an axis of this length, or None if they cannot."""
    return dim.segments if isinstance(dim, Size) else None


def first_segment(rows: Dim) -> Segment:
    """Is for a length that is known to have a layout."""
    segments = segments_of(rows)
    assert segments
    return segments[0]


def laid_out(segments: Iterable[Segment]) -> Dim:
    """Returns the length of an axis that has these segments."""
    segments = _merged(segments)
    return _make(terms_of(sum(segment.size() for segment in segments)), segments)


def grows(dim: Dim | None) -> bool:
    return any(symbol.grows for symbol in symbols_of([dim]))


def growing_axes(dims: Iterable[Dim | None]) -> list[int]:
    return [axis for axis, dim in enumerate(dims) if grows(dim)]


def product(dims: Iterable[Dim]) -> Dim:
    return functools.reduce(operator.mul, dims, 1)


def quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """Returns the quotient if it is a whole number for every batch, and else None."""
    result, segments = _quotient(dividend, divisor), segments_of(dividend)
    if result is None or not segments or grows(divisor):
        return result
    for field in ("inner", "outer"):
        shares: list[Any] = [_quotient(getattr(segment, field), divisor) for segment in segments]
        if None not in shares:
            return laid_out(p._replace(**{field: s}) for p, s in zip(segments, shares, strict=True))
    return result


def _quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    if divisor == 0:
        return None
    if dividend == 0:
        return 0
    # Any term of the divisor, times the quotient's only term, is a term of the dividend.
    below, factor = next(iter(terms_of(divisor).items()))
    candidates = {}
    for monomial, coefficient in terms_of(dividend).items():
        rest = collections.Counter(monomial)
        rest.subtract(below)
        if min(rest.values(), default=0) >= 0 and coefficient % factor == 0:
            candidates[tuple(rest.elements())] = coefficient // factor
    tries = [_make(candidates), *(_make({m: k}) for m, k in candidates.items())]
    return next((result for result in tries if result * divisor == dividend), None)


def least(dim: Dim) -> int | None:
    """Returns a lower bound, if there is one."""
    terms = terms_of(dim)
    if any(k < 0 or not all(s.is_size for s in m) for m, k in terms.items() if m):
        return None
    return sum(k * math.prod(symbol.least for symbol in m) for m, k in terms.items())


def is_at_least(dim: Dim, bound: int) -> bool:
    """Whether that holds for every batch."""
    lowest = least(dim)
    return lowest is not None and lowest >= bound


def estimate(dim: Dim, rows: int = 1) -> float:
    """Returns a guess at the size in a batch of so many rows."""
    return sum(
        factor * math.prod(s.typical * (rows if s.grows else 1) for s in monomial)
        for monomial, factor in terms_of(dim).items()
    )


def localized(dim: Dim) -> Dim:
    """Returns the size as it would be if the micro-batch were the batch."""

    def local(symbol: Symbol) -> Dim:
        if isinstance(symbol, RowGroup):
            return Size.of(symbol.local)
        return symbol.formula(localized) if symbol.grows and symbol.formula else Size.of(symbol)

    return substituted(dim, local)


def substituted(dim: Dim, change: Callable[[Symbol], Dim]) -> Dim:
    return sum(product([k, *map(change, monomial)]) for monomial, k in terms_of(dim).items())


def is_uncut(dim: Dim | None) -> bool:
    """Whether it counts rows on an axis that micro-batches do not share out."""
    return any(symbol.uncut_of for symbol in symbols_of([dim]))


def axes_of_rows(dims: Iterable[Dim]) -> int:
    """Returns the power of the rows that a tensor of this shape grows with."""
    terms = terms_of(as_growing(product(dims)))
    return max(sum(symbol.grows for symbol in monomial) for monomial in terms)


def as_growing(dim: Dim) -> Dim:
    """Returns the same number, in the symbols that grow with the batch."""
    return substituted(dim, lambda s: Size.of(s.uncut_of or s)) if is_uncut(dim) else dim


def same_layout(first: Dim, second: Dim) -> bool:
    """Whether micro-batches get the same entries of two axes, given that their lengths agree."""
    ours, theirs = segments_of(first), segments_of(second)
    if not ours or not theirs:
        return False
    return ours == theirs or (len(ours) == len(theirs) == 1 and ours[0][:2] == theirs[0][:2])


def between(dim: Dim, begin: Dim, end: Dim) -> Dim | None:
    """Returns the length of a stretch of an axis, if it begins and ends where segments do."""
    repeats = list(_repeats(segments_of(dim) or ()))
    edges = list(itertools.accumulate((repeat.size() for repeat in repeats), initial=0))
    if begin not in edges or end not in edges or edges.index(begin) >= edges.index(end):
        return None
    return laid_out(repeats[edges.index(begin) : edges.index(end)])


def _repeats(segments: Iterable[Segment]) -> Iterator[Segment]:
    for segment in segments:
        yield from (
            [segment._replace(outer=1)] * segment.outer
            if isinstance(segment.outer, int)
            else [segment]
        )
