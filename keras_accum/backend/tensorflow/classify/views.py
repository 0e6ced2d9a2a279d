"""The ways to get at a value: whole between the loops, or a micro-batch's part within one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import tensorflow as tf

from keras_accum.backend.tensorflow.classify.builder import Builder
from keras_accum.backend.tensorflow.classify.counting import (
    AS_BATCH,
    IN_LOOP,
    WHOLE,
    Counting,
    is_contiguous,
)
from keras_accum.backend.tensorflow.classify.values import (
    Pair,
    Pointer,
    Shape,
    TracedOp,
    Value,
    Wholeness,
    entries_array,
)
from keras_accum.backend.tensorflow.graph import op_table, places
from keras_accum.backend.tensorflow.graph.totals import Joined, Reduced
from keras_accum.plan import errors, sizes
from keras_accum.plan.actions import Given
from keras_accum.plan.errors import Unproven
from keras_accum.plan.nodes import Kind, Port, ancestry
from keras_accum.plan.report import Reason
from keras_accum.plan.sizes import Dim, Lazy, RowGroup, Size

MOST_ENTRIES = 64
_SAME_ROWS = "two tensors have the same number of rows"


class Views:
    """Gives the nodes that hold a value in each view, and makes them where they are missing."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.counting = Counting(builder)

    def whole(self, value: Value) -> Port:
        """Returns all of the tensor between the loops. It joins the parts if it has to."""
        if value.whole:
            return value.whole
        if value.entries is not None:
            return self.counting.of(value.entries, WHOLE, value.dtype)
        if value.is_local:
            raise places.escaped(self.builder.origin)
        port = self.builder.cached(("whole", value), value.rebuild or (lambda: self._join(value)))
        if value.axis is not None and not (self.builder.forks or self.builder.is_dry_run):
            self.builder.put(vars(value), "whole", port)
        return port

    def part_as_batch(self, value: Value) -> Port:
        """Returns the tensor in a loop, as the step would compute it from the micro-batch alone."""
        if value.entries is not None:
            return self.counting.of(value.entries, AS_BATCH, value.dtype)
        return value.inside or self._cropped(value)

    def part(self, value: Value) -> Port:
        """Returns the tensor in a loop, with the numbers that the large batch has.

        It differs from `part_as_batch` only for counts of rows and for pointers.
        """
        if value.entries is not None:
            return self.counting.of(value.entries, IN_LOOP, value.dtype)
        if value.absolute:
            return value.absolute
        if value.pointer and value.inside:
            return self.builder.cached(("part", value), lambda: self.from_batch_start(value))
        return self.part_as_batch(value)

    def part_for(self, value: Value, pointer: Pointer | None) -> Port:
        """Returns the part for an op whose result is this pointer, or plain numbers for None."""
        return self.part_as_batch(value) if pointer else self.part(value)

    def entries(self, value: Value) -> np.ndarray:
        """Returns a few integers without rows as sizes."""
        if value.entries is not None:
            return value.entries
        shape: Any = value.dims
        is_few = not sizes.symbols_of(shape) and np.prod(shape) <= MOST_ENTRIES
        if not (is_few and value.dtype.is_integer) or (value.has_rows and not value.is_local):
            raise Unproven

        floor = value.made_by("Maximum")
        is_size = floor is not None and any(operand.is_zeros for operand in floor.inputs)

        def entry(index: tuple[int, ...]) -> Size:
            def lazy(port: Port | None) -> Lazy | None:
                pick = (lambda tensor: tensor[index]) if index else tf.identity
                return port and (lambda: self.builder.compute(pick, port))

            return self.counting.symbol(lazy(value.whole), lazy(value.inside), is_size=is_size)

        def make() -> np.ndarray:
            return entries_array([entry(index) for index in np.ndindex(*shape)], shape)

        return self.builder.cached(("entries", value), make)

    def of_entries(
        self, entries: np.ndarray, dtype: tf.DType, source: TracedOp | None = None
    ) -> Value:
        is_local = not all(symbol.whole for symbol in sizes.symbols_of(entries.flat))
        key = dtype, entries.shape, *((dim, sizes.segments_of(dim)) for dim in entries.flat)
        value = Value(dtype, entries.shape, entries=entries, is_local=is_local, source=source)
        return self.builder.cached(key, lambda: value)

    def is_made_in_loop(self, value: Value) -> bool:
        """Whether a loop computes this tensor without rows by itself."""
        if value.entries is None:
            return value.inside is not None
        return any(symbol.inside for symbol in sizes.symbols_of(value.entries.flat))

    def with_symbols(self, value: Value, grows: bool = False) -> Value:
        """Gives the value a symbol for each `None` in its shape."""
        inside, whole, counting = value.inside, value.whole, self.counting

        def dim(axis: int) -> Size:
            def lazy(port: Port | None) -> Lazy | None:
                length = lambda tensor: tf.shape(tensor)[axis]  # noqa: E731
                return port and (lambda: self.builder.compute(length, port, sizes=(0,)))

            if whole or value.is_local:
                return counting.symbol(lazy(whole), lazy(inside), grows=grows)
            in_loop = lazy(inside)
            assert in_loop
            return counting.measured(in_loop)

        if value.shape is None or None not in value.shape:
            return value
        return replace(
            value, shape=tuple(dim(i) if d is None else d for i, d in enumerate(value.shape))
        )

    def same_in_all_parts(self, port: Port, dtype: tf.DType, shape: Any) -> Value:
        """Makes a value of a row op's result that is the same for all micro-batches."""
        value = self.with_symbols(Value(dtype, shape, inside=port))
        if shape is None or not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
            raise Unproven
        total = Reduced("Any" if dtype.is_bool else "Max", dtype, value.static_shape() or ())
        return replace(value, whole=self.builder.meet(total, port))

    def has_certain_rows(self, value: Value) -> bool:
        """Whether its rows come from the batch. At fixed rows, those of others are a guess."""
        if not self.builder.target.has_fixed_rows:
            return True
        sources = (
            ancestry([value.inside.node], lambda n: n.kind is Kind.ROW) if value.inside else ()
        )
        return any(isinstance(n.action, Given) and n.action.name == "input" for n in sources)

    def counted_as_rows(self, value: Value) -> Value:
        """Takes the length of a pair's whole axis for a count of rows like any other."""
        if value.entries is None or not value.has_uncut_rows:
            return value
        entries = list(map(self.counting.growing, value.entries.flat))
        return self.of_entries(entries_array(entries, value.entries.shape), value.dtype)

    def counted_in_block(self, value: Value) -> Value:
        """Takes a count of rows for the micro-batch's. Any other value stays as it is."""
        if value.entries is None or not value.counts_rows:
            return value
        entries = entries_array(list(map(sizes.localized, value.entries.flat)), value.entries.shape)
        return self.of_entries(entries, value.dtype)

    # From whole to part

    def as_rows(self, value: Value, axis: int, rows: Dim, may_broadcast: bool = False) -> Port:
        """Returns the micro-batch's part, where the axis is laid out like these rows."""
        dim = value.dims[axis]
        if value.axis == axis and sizes.same_layout(dim, rows):
            return self.part(value)
        if not value.has_rows and dim == 1 and may_broadcast:
            return self.part(value)
        if (pair := Pair.of(value)) and pair.recut and self.counting.are_equal(dim, rows):
            key, make = ("recut", value, axis, sizes.segments_of(rows)), pair.recut
            return self.part(self.builder.cached(key, lambda: make(axis, rows)))
        if value.whole or not value.has_rows:
            return self.cut(value, axis, rows, may_broadcast)
        if value.axis != axis or (may_broadcast and self._may_be_single(dim, rows)):
            raise Unproven
        return self.realigned(value, rows)

    def _may_be_single(self, *dims: Dim) -> bool:
        """Whether one of these is a selection, which may be meant to be a single row."""
        groups = [symbol for symbol in sizes.symbols_of(dims) if isinstance(symbol, RowGroup)]
        return any(group.selected_from for group in groups) and not self.counting.are_equal(*dims)

    def aligned(self, value: Value, like: Value) -> Port:
        """Returns the part that belongs to that of `like`, by way of the whole if need be."""
        assert like.axis is not None
        if value.shape is None:
            value = replace(value, shape=like.shape)
        try:
            with self.builder.attempt():
                return self.as_rows(value, like.axis, like.rows)
        except Unproven:
            self.builder.note(Reason.WHOLE, self.whole(value), [value])
            # Only a gradient or a block's argument comes here, and it has no other length.
            self.counting.note_equal(value.dims[like.axis], like.rows)
            return self.cut(value, like.axis, like.rows)

    def realigned(self, value: Value, rows: Dim, widths: tuple[Dim, Dim] = (1, 1)) -> Port:
        """Returns the part of a value whose rows are another group, if both are shared out alike.

        The two axes must hold the same number of elements, given that their entries have these
        `widths`. Each run checks that.
        """
        ours, theirs = _Elements.of(value.rows, widths[0]), _Elements.of(rows, widths[1])
        sides, batch = ((ours, theirs), (theirs, ours)), self.counting.batch
        if is_even := ours.group.is_even and theirs.group.is_even:
            # Shares agree if the numbers of entries are equal, or one is a multiple of the batch's.
            agree = ours.unit == theirs.unit or any(
                a.group is batch and sizes.quotient(a.unit, b.unit) is not None for a, b in sides
            )
        else:
            # A mask that leaves as many elements as it found has dropped none in any micro-batch.
            agree = any(a.before_selection == b.number for a, b in sides)
        if not agree:
            raise Unproven
        counts, view = [ours.number, theirs.number], WHOLE if is_even else AS_BATCH
        port = self.counting.assume(_SAME_ROWS, tf.equal, counts, view, self.part(value))
        if widths[0] == widths[1]:
            self.counting.note_equal(value.rows, rows)
        return port

    def cut(self, value: Value, axis: int, rows: Dim, may_broadcast: bool = False) -> Port:
        """Takes the micro-batch's part out of the whole."""
        dim, builder, counting = value.dims[axis], self.builder, self.counting
        is_certain = counting.are_equal(dim, rows)
        if isinstance(dim, int) and not is_certain:
            self.reject_constant(rows)
        may_broadcast = may_broadcast and not is_certain

        def holds(length: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
            return tf.equal(length, wanted) | (may_broadcast & tf.equal(length, 1))

        def window(whole: tf.Tensor, start: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
            at = [int(i == axis) for i in range(value.rank)]
            return tf.slice(whole, start * at, (length + 1) * at - 1)

        def pick(whole: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
            last = tf.shape(whole)[axis] - 1
            return tf.gather(whole, tf.minimum(positions, last), axis=axis)

        def make() -> Port:
            whole = self._cropped(value, axis) if value.has_rows else self.part(value)
            if not is_certain:
                claim = f"{_SAME_ROWS}, or one has a single row" if may_broadcast else _SAME_ROWS
                whole = counting.assume(claim, holds, [dim, rows], WHOLE, whole)
                (counting.note_stretch if may_broadcast else counting.note_equal)(dim, rows)
            fields: Any = {"is_verbatim": False, "sizes": (value.bytes(),)}
            if is_contiguous(rows) and not may_broadcast:
                span = counting.span(sizes.first_segment(rows))
                return builder.row(window, whole, *span[:2], **fields)
            return builder.row(pick, whole, counting.positions(rows), **fields)

        return builder.cached(("cut", value, axis, sizes.segments_of(rows), may_broadcast), make)

    def share_out(self, value: Value) -> Value:
        """Lets later ops run on micro-batches again, if just one axis grows with the batch."""
        shape = tuple(map(self.counting.growing, value.shape or ()))
        value = replace(value, shape=value.shape and shape)
        if (axis := _axis_to_share(shape)) is None:
            return value
        rows = shape[axis]
        if not sizes.segments_of(rows):
            rows = Size.of(self.counting.even_group(rows))
        # What else grows is a size like any other to the ops that follow.
        dims: Any = [None if sizes.grows(dim) else dim for dim in shape]
        dims[axis] = rows
        shared = self.with_symbols(replace(value, shape=tuple(dims), inside=None))
        shared = replace(shared, axis=axis, wholeness=Wholeness.RAN_WHOLE)
        shared = replace(shared, inside=self.cut(shared, axis, rows))
        for before, now in zip(shape, shared.dims, strict=True):
            if before != now:
                self.counting.note_equal(before, now)
        return shared

    def check_static(self, tensor: tf.Tensor, axis: int, rows: Dim) -> None:
        """Stops the rule if the trace has a constant for these rows that is not their number."""
        length = (static := static_shape(tensor)) and static[axis]
        if isinstance(length, int) and not self.counting.are_equal(length, rows):
            self.reject_constant(rows)

    def reject_constant(self, rows: Dim) -> None:
        """Stops the rule, because the number of these rows has turned out to be a constant."""
        # A branch may be meant for just that number.
        is_known = self.builder.forks or self.builder.target.has_fixed_rows
        if is_known or self.counting.batch not in sizes.symbols_of([rows]):
            raise Unproven
        op = self.builder.origin
        assert op is not None
        raise errors.ConstantRows(places.place_of(op))

    def _cropped(self, value: Value, axis: int | None = None) -> Port:
        """Crops a whole tensor, which is padded to the longest share, to this replica's lengths."""
        whole, shape = self.whole(value), value.shape or ()
        lengths = [
            dim if i != axis and self.counting.varies(dim) and not sizes.grows(dim) else -1
            for i, dim in enumerate(shape)
        ]
        if not sizes.symbols_of(lengths):
            return whole

        def crop(whole: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
            return tf.slice(whole, [0] * len(shape), lengths)

        return self.builder.row(crop, whole, self.counting.of(lengths, IN_LOOP))

    # From part to whole

    def from_batch_start(self, value: Value) -> Port:
        assert value.pointer and value.inside
        target, axis, column, *_ = value.pointer
        chosen: bool | np.ndarray = True
        if axis is not None:
            shape = [-1 if i == axis else 1 for i in range(value.rank)]
            chosen = (np.arange(cast(int, value.dims[axis])) == column).reshape(shape)

        def shift(numbers: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
            return numbers + tf.cast(start, numbers.dtype) * tf.cast(chosen, numbers.dtype)

        def look_up(numbers: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
            in_batch = tf.gather(positions, numbers * tf.cast(chosen, numbers.dtype))
            return tf.where(chosen, tf.cast(in_batch, numbers.dtype), numbers)

        if is_contiguous(target):
            start = self.counting.span(sizes.first_segment(target))[0]
            return self.builder.row(shift, value.inside, start, is_verbatim=False)
        return self.builder.row(look_up, value.inside, self.counting.positions(target))

    def _join(self, value: Value) -> Port:
        builder, axis, part = self.builder, value.axis, self.part(value)
        assert axis is not None
        order = [axis, *(i for i in range(value.rank) if i != axis)]
        if axis:
            part = builder.row(lambda tensor: tf.transpose(tensor, order), part, is_view=True)
        shape = value.static_shape() or []
        whole = builder.meet(Joined(value.dtype, [shape[i] for i in order]), part)
        if not is_contiguous(value.rows):
            stretches = builder.meet(Joined(tf.int32, [None]), self._stretches(value.rows))
            whole = builder.once(_in_order, whole, stretches)
        if axis:
            whole = builder.once(lambda tensor: tf.transpose(tensor, np.argsort(order)), whole)
        return whole

    def _stretches(self, rows: Dim) -> Port:
        """Numbers the micro-batch's entries by the repeat of the segment that each lies in."""
        table = [[p.outer, Size.of(p.group) * p.inner] for p in sizes.segments_of(rows) or ()]

        def number(table: tf.Tensor) -> tf.Tensor:
            lengths = tf.repeat(table[:, 1], table[:, 0])
            return tf.repeat(tf.range(tf.size(lengths)), lengths)

        return self.builder.row(number, self.counting.of(table, AS_BATCH))


class _Elements(NamedTuple):
    """The elements on an axis with rows: their `number`, and the `unit` for one of the `group`."""

    group: RowGroup
    number: Dim
    unit: Dim

    @classmethod
    def of(cls, rows: Dim, width: Dim) -> "_Elements":
        group = sizes.first_segment(rows).group
        if (
            not is_contiguous(rows)
            or (unit := sizes.quotient(rows * width, Size.of(group))) is None
        ):
            raise Unproven
        return cls(group, rows * width, unit)

    @property
    def before_selection(self) -> Dim | None:
        """If a mask has let the entries by, the elements of all that it looked at."""
        return None if self.group.selected_from is None else self.group.selected_from * self.unit


def _axis_to_share(shape: Shape) -> int | None:
    """Returns the one axis that has a layout, or else the only or the very first that grows."""
    growing = sizes.growing_axes(shape)
    known = [axis for axis in growing if sizes.segments_of(shape[axis])]
    if known:
        return known[0] if len(known) == 1 else None
    return growing[0] if len(growing) == 1 or 0 in growing else None


def _in_order(joined: tf.Tensor, stretches: tf.Tensor) -> tf.Tensor:
    return tf.gather(joined, tf.argsort(stretches, stable=True))


def static_shape(tensor: tf.Tensor) -> list[int | None] | None:
    if tensor.shape.rank is None:
        return None
    is_of_branch = tf.is_symbolic_tensor(tensor) and tensor.op.type in op_table.BRANCHING
    return [dim or None if is_of_branch else dim for dim in tensor.shape]


def refined(shape: Sequence[Any] | None, tensor: tf.Tensor, axis: int | None) -> Shape | None:
    """Merges the shape that a rule found with TensorFlow's. None is left where neither knows."""
    static = static_shape(tensor)
    if shape is None or static is None:
        return None if shape is None and static is None else tuple(shape or static or ())  # type: ignore[arg-type]
    pairs = enumerate(zip(shape, static, strict=True))
    return tuple(ours if theirs is None or i == axis else theirs for i, (ours, theirs) in pairs)
