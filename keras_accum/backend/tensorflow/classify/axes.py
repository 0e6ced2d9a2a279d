"""The rule behind most rules: name the axes of an op's inputs and results, as for `einsum`.

Axes with one name run side by side. Rows may lie on an axis named by a number or a capital, and
the op is a row op if that name is in its results. If not, it is a meet. Rows on an axis named by a
small letter, or None, mix. Where two names have rows, one is cut and the other read whole: see
`pairs.py`.
"""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import tensorflow as tf

from keras_accum._support.aliases import Function
from keras_accum.backend.tensorflow.classify import pairs
from keras_accum.backend.tensorflow.classify.call import Call, Shapes
from keras_accum.backend.tensorflow.classify.counting import IN_LOOP, WHOLE
from keras_accum.backend.tensorflow.classify.endings import meet_op, row_op, run_whole
from keras_accum.backend.tensorflow.classify.values import Pair, Pointer, Value
from keras_accum.plan import sizes
from keras_accum.plan.errors import Unproven
from keras_accum.plan.nodes import Port
from keras_accum.plan.sizes import Dim

Names = Sequence[Hashable]
# The inputs of an op that hold pointers, and what each result makes of them.
Pointers = tuple[Collection[int], Sequence[Pointer | None]]


def by_axes(
    call: Call,
    inputs: Sequence[Names | None],
    outputs: Sequence[Names | None],
    *,
    shape_inputs: Collection[int] = (),
    lengths: Mapping[Any, Dim | None] | None = None,
    way: str | None = None,
    meet: Callable[[list[Port], Any], list[Value]] | None = None,
    pointers: Pointers | None = None,
    is_heavy: bool = False,
    action: Function | None = None,
) -> list[Value]:
    """Ends a rule by the names of the op's axes, as the top of this module describes.

    Args:
        call: The op.
        inputs: The names of each input's axes. None, or no entry, allows it no rows.
        outputs: The same for its results.
        shape_inputs: The inputs that give a shape. Their names are for its entries.
        lengths: Those of the results' axes that no input has.
        way: How results combine if it is a meet, or `meet(ports, shape)` to end the rule.
        pointers: Inputs that hold pointers, and what the results make of them.
        is_heavy: Whether it is a product or the like.
        action: What a row op runs in place of a copy of the op.
    """
    names = [*inputs, *[None] * (len(call.inputs) - len(inputs))]
    op = _Named(call, names, outputs, shape_inputs, lengths or {}, way, meet, is_heavy, action)
    if op.has_pairs():
        for name, rows in op.candidates():
            with contextlib.suppress(Unproven), call.builder.attempt():
                return op.cut_pairs(name, rows)
    else:
        with contextlib.suppress(Unproven), call.builder.attempt():
            return op.cut(*op.only_rows(), pointers)
    return run_whole(call, op.shapes())


class _Rows(NamedTuple):
    """An input with rows, the name of their axis, and their layout."""

    value: Value
    name: Hashable
    rows: Dim


def _without_guesses(with_rows: list[_Rows]) -> list[_Rows]:
    """Leaves out the constants that a plan for fixed rows may have mistaken for rows."""
    needed = {name for value, name, _ in with_rows if value.has_rows and not value.whole}
    return [each for each in with_rows if each.name in needed or each.value.ran_whole or not needed]


@dataclasses.dataclass
class _Named:
    """An op whose axes have names. The attributes are the arguments of `by_axes`."""

    call: Call
    names: Sequence[Names | None]
    outputs: Sequence[Names | None]
    shape_inputs: Collection[int]
    lengths: Mapping[Any, Dim | None]
    way: str | None
    meet: Callable[[list[Port], Any], list[Value]] | None
    is_heavy: bool
    action: Function | None

    def __post_init__(self) -> None:
        call = self.call
        self.dims = [
            ()
            if names is None
            else call.sizes(i)
            if i in self.shape_inputs
            else call.inputs[i].dims
            for i, names in enumerate(self.names)
        ]
        self.known: dict[Hashable, Any] = {}
        for names, shape in zip(self.names, self.dims, strict=True):
            if len(names or ()) != len(shape):
                raise Unproven
            for name, dim in zip(names or (), shape, strict=True):
                self.known[name] = call.counting.broadcast(self.known.get(name, dim), dim)
        self.known.update({None: None, **self.lengths})

    def shapes(self, lengths: Mapping[Hashable, Dim | None] | None = None) -> Shapes:
        given = lengths or self.known
        return [None if names is None else list(map(given.get, names)) for names in self.outputs]

    def _with_rows(self) -> Iterator[_Rows]:
        """Yields each input that has rows or counts them."""
        for i, (value, names) in enumerate(zip(self.call.inputs, self.names, strict=True)):
            if value.has_rows:
                if names is None or value.axis is None or i in self.shape_inputs:
                    yield _Rows(value, None, 0)
                else:
                    yield _Rows(value, names[value.axis], value.rows)
            elif i in self.shape_inputs:
                entries = zip(names or (), self.dims[i], strict=True)
                yield from (
                    _Rows(value, name, dim) for name, dim in entries if sizes.segments_of(dim)
                )

    def only_rows(self) -> tuple[Hashable, Dim]:
        """Returns the one name that has rows, and how they are laid out."""
        with_rows = list(self._with_rows())
        if self.call.builder.target.has_fixed_rows:
            with_rows = _without_guesses(with_rows)
        if len({each.name for each in with_rows}) != 1:
            raise Unproven
        # What only a loop has decides the layout. The rest can be cut to fit.
        first = min(with_rows, key=lambda each: (not each.value.has_rows, bool(each.value.whole)))
        # Either may turn out to have length 1, and outside a loop nothing would check that.
        if self.call.follows_whole and any(each.rows != first.rows for each in with_rows):
            raise Unproven
        return first.name, first.rows

    def cut(self, name: Hashable, rows: Dim, pointers: Pointers | None = None) -> list[Value]:
        """Ends the rule by cutting the axes of this name. All other axes are read whole."""
        call = self.call
        if not (isinstance(name, int) or (isinstance(name, str) and name.isupper())):
            raise Unproven
        shapes = self._shapes_if_cut(name, rows)
        kept, results = pointers or ((), ())
        if not all(_is_aligned(call.inputs[i], rows) for i in kept):
            kept, results = (), ()
        ports = [
            call.views.part_as_batch(value) if i in kept else self._port(i, name, rows)
            for i, value in enumerate(call.inputs)
        ]
        outputs = [list(names or ()) for names in self.outputs]
        if any(names.count(name) != 1 for names in outputs):
            return self._as_meet(name, ports, shapes)
        axes = [names.index(name) for names in outputs]
        values = row_op(call, ports, shapes, axes, self.action, is_heavy=self.is_heavy)
        return [*map(Value.with_pointer, values, results), *values[len(results) :]]

    def _shapes_if_cut(self, name: Hashable, rows: Dim) -> Shapes:
        """Returns the results' shapes, given that all inputs are cut alike and none broadcast."""
        lengths = self.known
        if self.call.makes_pairs:
            lengths = {
                n: d and self.call.counting.uncut(d) for n, d in lengths.items() if n != name
            }
        return self.shapes({**lengths, name: rows})

    def _as_meet(self, name: Hashable, ports: list[Port], shapes: Shapes) -> list[Value]:
        if len(shapes) == 1 and name not in (self.outputs[0] or ()) and not self.call.follows_whole:
            if self.meet:
                return self.meet(ports, shapes[0])
            if self.way:
                return meet_op(self.call, ports, shapes[0], self.way, is_heavy=self.is_heavy)
        raise Unproven

    def _port(self, index: int, name: Hashable, rows: Dim) -> Port:
        call = self.call
        value, names = call.inputs[index], list(self.names[index] or ())
        if names.count(name) > 1:
            raise Unproven
        if name not in names or (value.has_rows and value.dims[names.index(name)] == 1):
            return _for_all_rows(call, value)
        axis = names.index(name)
        if index not in self.shape_inputs:
            return call.views.as_rows(value, axis, rows, may_broadcast=True)
        entries = call.sizes(index)
        length, entries[axis] = entries[axis], rows
        port = call.counting.of(entries, IN_LOOP, value.dtype, local_at=[axis])
        if call.counting.are_equal(length, rows) or sizes.same_layout(length, rows):
            return port
        if isinstance(length, int):
            call.views.reject_constant(rows)
        return call.counting.assume(
            "a shape has its tensor's rows", tf.equal, [length, rows], WHOLE, port
        )

    # Pairs

    def has_pairs(self) -> bool:
        """Whether the op takes a pair that is cut, or makes one that is worth cutting."""
        call = self.call
        if not pairs.may_cut(call):
            return False
        is_uncut = any(map(sizes.is_uncut, self.known.values()))
        if call.makes_pairs or is_uncut or any(map(Pair.of, call.inputs)):
            return True
        named = {name for _, name, _ in self._with_rows()}

        def length(name: Hashable) -> Dim | None:
            """Returns the name's length. At fixed rows, a constant may stand for the rows."""
            dim = self.known.get(name)
            return (name in named and call.counting.as_rows(dim)) or dim

        return any(
            names and pairs.is_large(call, list(map(length, names))) for names in self.outputs
        )

    def candidates(self) -> list[tuple[Hashable, Dim]]:
        """Returns the names that could be cut, each with a layout, the most promising first.

        The pair that is dearest to compute again stays as it is. Among other inputs the largest is
        cut, since the rest must be joined.
        """

        def rank(entry: _Rows) -> tuple[float, bool, float]:
            value, pair = entry.value, Pair.of(entry.value)
            return pair.work if pair else -1, not value.whole, value.has_rows * value.bytes()

        of_inputs = [
            (name, rows) for _, name, rows in sorted(self._with_rows(), key=rank, reverse=True)
        ]
        counting = self.call.counting
        others = [(n, counting.as_rows(d) or counting.growing(d)) for n, d in self.known.items()]
        return [(name, rows) for name, rows in (*of_inputs, *others) if sizes.segments_of(rows)]

    def cut_pairs(self, name: Hashable, rows: Dim) -> list[Value]:
        """Like `cut`. Results that are pairs remember how to be cut along their other axis."""
        op = dataclasses.replace(self, call=copy.copy(self.call))
        op.call.makes_pairs = True
        values = op.cut(name, rows)
        taken = [Pair.of(value) for value in self.call.inputs]
        work = sum(pair.work for pair in taken if pair)

        def recut(index: int, axis: int, rows: Dim) -> Value:
            with op.call.builder.made_for(op.call.op):
                return op.cut_pairs((op.outputs[index] or ())[axis], rows)[index]

        return [
            replace(value, source=self.call).with_facts(
                Pair(work + value.inside.node.work, functools.partial(recut, i))
                if Pair.of(value) and value.inside
                else None
            )
            for i, value in enumerate(values)
        ]


def _for_all_rows(call: Call, value: Value) -> Port:
    """Returns what each micro-batch needs all of. If it has rows, they are joined first."""
    if not value.has_rows:
        return call.views.part(value)
    if value.axis is None or Pair.of(value) or call.counting.varies(*value.dims):
        raise Unproven
    return call.views.whole(value)


def _is_aligned(value: Value, rows: Dim) -> bool:
    return value.axis is not None and sizes.same_layout(value.rows, rows)


def moved(call: Call, indices: Collection[int], before: Names, after: Names) -> Pointers | None:
    """Returns `pointers` for `by_axes`, where the op only moves these inputs' entries."""
    pointers = [call.inputs[i].pointer for i in indices]
    first = pointers[0]
    if first is None or any(not same_pointer(first, other) for other in pointers):
        return None
    if first.axis is not None:
        name = before[first.axis]
        if name is None or name not in after:
            return None
        first = first._replace(axis=list(after).index(name))
    return indices, [first] * len(call.op.outputs)


def same_pointer(first: Pointer, second: Pointer | None) -> bool:
    return first == second and sizes.segments_of(first.target) == sizes.segments_of(second.target)


def right_aligned(rank: int) -> list[int]:
    """Returns names for axes that count from the last one, as broadcasting does."""
    return list(range(-rank, 0))
