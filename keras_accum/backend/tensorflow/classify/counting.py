"""Sizes at run time: the symbols behind them, and the nodes that work them out."""

import enum
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_accum._support.aliases import Function
from keras_accum.backend.tensorflow.classify.builder import Builder
from keras_accum.backend.tensorflow.classify.values import entries_array
from keras_accum.backend.tensorflow.graph.totals import Joined, Reduced
from keras_accum.plan import sizes
from keras_accum.plan.errors import Refused, Unproven
from keras_accum.plan.nodes import Kind, Port
from keras_accum.plan.sizes import Dim, Lazy, Monomial, RowGroup, Segment, Size, Symbol


class View(enum.Enum):
    """The three ways to read a size or a tensor that depends on the rows."""

    WHOLE = "between the loops, as the large batch has it"
    IN_LOOP = "within a loop, with the numbers that the large batch has"
    AS_BATCH = "within a loop, as if the micro-batch were the batch"


WHOLE, IN_LOOP, AS_BATCH = View
# For each segment of an axis: its repeats, the micro-batch's start and length, and its own length.
Spans = Sequence[Sequence[tf.Tensor]]


class Counting:
    """Makes symbols for the sizes that only a run can tell, and the nodes that compute them."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._members: dict[Dim, frozenset[Dim]] = {}
        # What the body of a `while` assumes of sizes, which is checked ahead of the `while`.
        self.postponed: list[Callable[[], object]] = []
        self._symbols: list[Symbol] = []
        self._layouts: dict[Dim, Dim] = {}
        # The number of each group's rows, if the plan is for those alone.
        self._fixed: dict[Any, int] = {}
        # Whether replicas' shares of the inputs may be padded to different lengths.
        self.has_uneven_shares = False
        self.batch = self.of_inputs(0)

    # Symbols

    def lazily(self, make: Lazy) -> Lazy:
        return functools.partial(self.builder.cached, make, make)

    def symbol(self, whole: Lazy | None, inside: Lazy | None = None, **facts: Any) -> Size:
        whole, inside = (make and self.lazily(make) for make in (whole, inside))
        self._symbols.append(Symbol(whole, inside, is_dry_run=self.builder.is_dry_run, **facts))
        return Size.of(self._symbols[-1])

    def _group(self, whole: Lazy, **facts: Any) -> RowGroup:
        self._symbols.append(group := RowGroup(whole, **facts))
        return group

    def of_inputs(self, group: int) -> RowGroup:
        """Makes the symbol for a group of the inputs' rows. Group 0 is in every micro-batch."""
        builder, target = self.builder, self.builder.target
        symbol = self._group(
            lambda: builder.given(Kind.ONCE, "total", group),
            grows=True,
            least=int(not group),
            typical=dict(enumerate(target.other_rows, 1)).get(group, target.rows) / target.rows,
            count=lambda: builder.given(Kind.ROW, "count", group),
            offset=lambda: builder.given(Kind.ROW, "offset", group),
            is_even=not (group and target.is_in_pieces),
        )
        if target.has_fixed_rows:
            self._fixed[symbol] = [target.rows, *target.other_rows][group]
        return symbol

    def close(self) -> None:
        """Cuts the symbols off from the plan, once it has all its nodes.

        Sizes lie in NumPy's arrays, where Python finds no cycles, so no trace would be freed.
        """
        for symbol in self._symbols:
            for each in (symbol, symbol.local) if isinstance(symbol, RowGroup) else (symbol,):
                vars(each).update(
                    {key: None for key, value in vars(each).items() if callable(value)}
                )

    def measured(self, inside: Lazy) -> Size:
        """Makes a size that only a loop can see. Outside it is the largest that any saw."""
        inside = self.lazily(inside)
        return self.symbol(
            lambda: self.builder.meet(Reduced("Max", tf.int32, ()), inside()), inside
        )

    def derived(
        self, name: Hashable, function: Function, dims: Sequence[Dim], dtype: tf.DType, **facts: Any
    ) -> Size:
        """Makes a symbol for `function(*dims)`, where that is no polynomial."""
        symbols = sizes.symbols_of(dims)

        def lazy(view: View) -> Lazy:
            return lambda: self.builder.compute(function, *(self.of(d, view, dtype) for d in dims))

        def make() -> Size:
            return self.symbol(
                lazy(WHOLE) if all(symbol.whole for symbol in symbols) else None,
                lazy(IN_LOOP) if any(symbol.inside for symbol in symbols) else None,
                **{
                    "grows": any(symbol.grows for symbol in symbols),
                    "typical": max(1, *(sizes.estimate(dim) for dim in dims)),
                    "formula": lambda change: self.derived(
                        name, function, list(map(change, dims)), dtype, **facts
                    ),
                    **facts,
                },
            )

        return self.builder.cached((name, *dims, dtype), make)

    def broadcast(self, first: Dim, second: Dim) -> Dim:
        """Returns the length that two axes broadcast to."""
        if 1 in (first, second):
            return second if first == 1 else first
        if sizes.same_layout(first, second) or self.stretches_to(second, first):
            return first
        if self.stretches_to(first, second):
            return second
        if isinstance(first, int):
            return second if sizes.segments_of(second) else first
        if isinstance(second, int):
            return first if sizes.segments_of(first) else second
        return self._either_but_one(first, second)

    def _either_but_one(self, first: Dim, second: Dim) -> Dim:
        """Returns a size for whichever of the two a run finds not to be 1."""
        ours, theirs = (self._members.get(dim, frozenset([dim])) for dim in (first, second))
        if ours <= theirs or theirs <= ours:
            return first if theirs <= ours else second
        result = self.derived(
            "broadcast", lambda a, b: tf.where(tf.equal(a, 1), b, a), [first, second], tf.int32
        )
        self._members[result] = ours | theirs
        return result

    def uneven_group(
        self, count: Lazy, typical: float = 1.0, selected_from: Dim | None = None
    ) -> RowGroup:
        """Makes a group of rows whose number in each micro-batch the data decides."""
        count = self.lazily(count)
        return self._group(
            self.lazily(lambda: self._sum(count())),
            grows=True,
            typical=typical,
            is_dry_run=self.builder.is_dry_run,
            count=count,
            offset=self.lazily(lambda: self.earlier_sum(count())),
            selected_from=selected_from,
        )

    def even_group(self, total: Dim) -> RowGroup:
        """Makes a group of rows for a whole tensor, which is to be shared out evenly again."""
        builder, batch = self.builder, self.batch

        def before(total: tf.Tensor, rows: tf.Tensor, *first: tf.Tensor) -> tf.Tensor:
            share = tf.cast(total, "int64") * tf.cast(sum(first), "int64") // tf.cast(rows, "int64")
            return tf.cast(share, "int32")

        def edge(*first: Lazy) -> Port:
            totals = self.of(total, WHOLE), self.of(Size.of(batch), WHOLE)
            return builder.row(before, *totals, *(make() for make in first), is_verbatim=False)

        def make() -> RowGroup:
            offset = self.lazily(lambda: edge(batch.offset))
            count = lambda: builder.row(tf.subtract, edge(batch.offset, batch.count), offset())  # noqa: E731
            return self._group(
                lambda: self.of(total, WHOLE),
                grows=True,
                typical=sizes.estimate(total),
                is_dry_run=builder.is_dry_run,
                count=self.lazily(count),
                offset=offset,
                is_even=True,
            )

        return builder.cached(("even", total), make)

    def varies(self, *dims: Dim) -> bool:
        """Whether micro-batches may disagree about it, as they are padded differently."""
        return self.builder.target.is_in_pieces and any(s.inside for s in sizes.symbols_of(dims))

    def uncut(self, dim: Dim) -> Dim:
        """Returns the same number, as the length of an axis that every micro-batch has whole."""

        def make(symbol: Symbol) -> Size:
            typical = sizes.estimate(Size.of(symbol), self.builder.target.rows)
            facts = {"least": symbol.least, "is_size": symbol.is_size, "uncut_of": symbol}
            return self.symbol(symbol.whole, symbol.inside, typical=typical, **facts)

        def change(symbol: Symbol) -> Dim:
            if not symbol.grows:
                return Size.of(symbol)
            return self.builder.unguarded(("uncut", symbol), lambda: make(symbol))

        if not sizes.grows(dim):
            return dim
        if self.varies(dim):
            raise Unproven
        self._layouts[result := sizes.substituted(self.at_fixed_rows(dim), change)] = dim
        return result

    def growing(self, dim: Dim) -> Dim:
        """Undoes `uncut`. Any layout would be right, and the one that it had is a good guess."""
        return self._layouts.get(dim, sizes.as_growing(dim)) if sizes.is_uncut(dim) else dim

    def as_rows(self, dim: Dim | None) -> Dim | None:
        """At fixed rows, returns a constant as a multiple of a group's rows, if it is one."""
        if not isinstance(dim, int) or dim < 1 or self.builder.is_dry_run:
            return None
        groups = [(dim // rows, group) for group, rows in self._fixed.items() if not dim % rows]
        plain = (sizes.laid_out([Segment(copies, group, 1)]) for copies, group in groups)
        return self._layouts.get(dim) or next(plain, None)

    def note_layout(self, rows: Dim) -> None:
        """Remembers the latest layout of an axis, as a guess for constants of that length."""
        if isinstance(length := self.at_fixed_rows(rows), int):
            self._layouts[length] = rows

    def at_fixed_rows(self, dim: Dim) -> Dim:
        """Puts the numbers of rows into a size, if the plan is for those alone."""
        if not self._fixed or self.builder.is_dry_run:
            return dim
        return sizes.substituted(dim, lambda symbol: self._fixed.get(symbol) or Size.of(symbol))

    # What a run checks

    def assume(
        self,
        claim: str,
        holds: Function,
        dims: Sequence[Dim],
        view: View = IN_LOOP,
        guarding: Port | None = None,
    ) -> Any:
        """Has each run check `holds(*dims)`, as `Builder.assume` does for tensors."""
        if self.builder.is_dry_run and not any(s.is_dry_run for s in sizes.symbols_of(dims)):
            self.postponed.append(functools.partial(self.assume, claim, holds, dims, view))
            return guarding
        ports = [self.of(dim, view) for dim in dims]
        make = functools.partial(self.builder.assume, claim, holds, *ports, guarding=guarding)
        return self.builder.cached((claim, guarding, *ports), make)

    def note_stretch(self, length: Dim, target: Dim) -> None:
        """Remembers that a check has made sure that `length` is `target` or 1."""
        self.builder.cached(("stretches", length, target), lambda: True)

    def stretches_to(self, length: Dim, target: Dim) -> bool:
        if length == target or self.builder.known(("stretches", length, target)):
            return True
        first, second = (self.at_fixed_rows(sizes.as_growing(dim)) for dim in (length, target))
        return first == second

    def note_equal(self, first: Dim, second: Dim) -> None:
        self.note_stretch(first, second)
        self.note_stretch(second, first)

    def are_equal(self, first: Dim, second: Dim) -> bool:
        return self.stretches_to(first, second) and self.stretches_to(second, first)

    # Nodes

    def of(
        self, dims: object, view: View, dtype: tf.DType = tf.int32, local_at: Collection[int] = ()
    ) -> Port:
        """Returns the node for a size, or an array of them.

        The entries at the places `local_at` count the micro-batch's rows, whatever the view.
        """
        array = dims if isinstance(dims, np.ndarray) else entries_array(dims)
        if not sizes.symbols_of(array.flat):
            return self.builder.constant(array, dtype)
        views = [AS_BATCH if i in local_at else view for i in range(array.size)]
        key = array.shape, *array.flat, *views, dtype
        return self.builder.cached(key, lambda: self._evaluate(array, views, dtype))

    def _evaluate(self, array: np.ndarray, views: Sequence[View], dtype: tf.DType) -> Port:
        ports: dict[Port, int] = {}
        formulas = [
            [
                (factor, [ports.setdefault(p, len(ports)) for p in self._factors(monomial, view)])
                for monomial, factor in sizes.terms_of(dim).items()
            ]
            for dim, view in zip(array.flat, views, strict=True)
        ]

        evaluate = functools.partial(_polynomials, formulas, array.shape, dtype)
        counts_all = any(
            symbol.grows and not (view == AS_BATCH and isinstance(symbol, RowGroup))
            for dim, view in zip(array.flat, views, strict=True)
            for symbol in sizes.symbols_of([dim])
        )
        return self.builder.compute(evaluate, *ports, is_verbatim=not counts_all)

    def _factors(self, monomial: Monomial, view: View) -> list[Port]:
        groups = [symbol for symbol in monomial if isinstance(symbol, RowGroup)]
        size = Size({monomial: 1}, None) if monomial else 1
        if view != AS_BATCH and len(groups) == 1 and self.varies(size):
            return [self.builder.cached(("sum", size), lambda: self._sum(self.of(size, AS_BATCH)))]
        return [self._port(symbol, view) for symbol in monomial]

    def _port(self, symbol: Symbol, view: View) -> Port:
        if view == AS_BATCH and isinstance(symbol, RowGroup):
            return symbol.count()
        if view != WHOLE and symbol.inside:
            return symbol.inside()
        if symbol.whole is None:
            raise Refused("A size that was taken within a block is used outside it.")
        return symbol.whole()

    def _sum(self, count: Port) -> Port:
        return self.builder.meet(Reduced("Sum", tf.int32, ()), count)

    def earlier_sum(self, count: Port, dtype: tf.DType = tf.int32) -> Port:
        """Returns the sum of a number over all earlier micro-batches."""
        builder = self.builder
        counts = builder.meet(Joined(dtype, [None]), builder.row(lambda n: n[None], count))
        sums = builder.once(functools.partial(tf.cumsum, exclusive=True), counts)
        return builder.row(tf.gather, sums, builder.given(Kind.ROW, "ordinal"))

    def span(self, segment: Segment) -> tuple[Port, Port, Port]:
        """Returns the micro-batch's start and length in one repeat of a segment, and the total."""
        size = Size.of(segment.group) * segment.inner
        length = self.of(size, AS_BATCH)

        def start() -> Port:
            if self.varies(segment.inner):
                return self.earlier_sum(length)
            return self.builder.row(
                tf.multiply, segment.group.offset(), self.of(segment.inner, IN_LOOP)
            )

        offset = (
            segment.group.offset() if segment.inner == 1 else self.builder.cached((size, 0), start)
        )
        return offset, length, self.of(size, IN_LOOP)

    def per_segment(self, dim: Dim, combine: Function, *extras: Port) -> Port:
        """Makes a row op that gets the axis's `Spans`, and then the `extras`."""
        segments = sizes.segments_of(dim) or ()
        ports = [port for p in segments for port in (self.of(p.outer, IN_LOOP), *self.span(p))]

        def action(*tensors: tf.Tensor) -> tf.Tensor:
            spans = [tensors[i : i + 4] for i in range(0, len(ports), 4)]
            return combine(spans, *tensors[len(ports) :])

        return self.builder.row(action, *ports, *extras, is_verbatim=False)

    def positions(self, dim: Dim) -> Port:
        """Returns where the micro-batch's entries lie in the whole axis."""

        def positions(spans: Spans) -> tf.Tensor:
            pieces, base = [], 0
            for outer, start, length, whole in spans:
                starts = base + start + whole * tf.range(outer)
                pieces.append(tf.reshape(starts[:, None] + tf.range(length), [-1]))
                base += outer * whole
            return tf.concat(pieces, 0)

        key = "positions", sizes.segments_of(dim)
        return self.builder.cached(key, lambda: self.per_segment(dim, positions))


def _polynomials(
    formulas: Sequence[Sequence[tuple[int, list[int]]]],
    shape: tuple[int, ...],
    dtype: tf.DType,
    *tensors: tf.Tensor,
) -> tf.Tensor:
    """Computes an array of sums. Each term is a factor, and the numbers of the tensors in it."""
    numbers = [tf.cast(tensor, dtype) for tensor in tensors]

    def term(factor: int, at: list[int]) -> tf.Tensor:
        factors = [numbers[i] for i in at] + [factor] * (factor != 1 or not at)
        return functools.reduce(tf.multiply, factors)

    entries = [functools.reduce(tf.add, itertools.starmap(term, terms)) for terms in formulas]
    if not shape:
        return entries[0]
    vector = tf.stack([tf.cast(entry, dtype) if dtype == tf.bool else entry for entry in entries])
    return vector if len(shape) == 1 else tf.reshape(vector, shape)


def is_contiguous(dim: Dim) -> bool:
    """Whether each micro-batch's entries of the axis lie side by side."""
    segments = sizes.segments_of(dim) or ()
    return len(segments) == 1 and segments[0].outer == 1
