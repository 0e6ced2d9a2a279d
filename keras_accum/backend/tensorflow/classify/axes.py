"""The rule behind most rules: name the axes of an op's inputs and results, as for `einsum`.

Axes with one name run side by side. Rows may lie on an axis named by a number or a capital, and
the op is a row op if that name is in its results. If not, it is a meet. Rows on an axis named by a
small letter, or None, mix.
"""

import contextlib
import re
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_accum.backend.tensorflow.classify.call import Call, Rule
from keras_accum.backend.tensorflow.classify.counting import TRUE, WHOLE
from keras_accum.backend.tensorflow.classify.values import Pointer, Value
from keras_accum.plan import sizes
from keras_accum.plan.errors import Unproven
from keras_accum.plan.nodes import Port
from keras_accum.plan.sizes import Dim

Names = Sequence[Hashable]


def by_axes(
    call: Call,
    inputs: Sequence[Names | None],
    outputs: Sequence[Names | None],
    *,
    shape_inputs: Collection[int] = (),
    lengths: Mapping[Any, Dim | None] | None = None,
    way: str | None = None,
    meet: Callable[[list[Port], Any], list[Value]] | None = None,
    pointers: tuple[Collection[int], Sequence[Pointer | None]] | None = None,
    is_heavy: bool = False,
    action: Callable[..., Any] | None = None,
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
    dims = [
        () if own is None else call.sizes(i) if i in shape_inputs else call.inputs[i].dims
        for i, own in enumerate(names)
    ]
    known: dict[Hashable, Any] = {}
    for own, shape in zip(names, dims, strict=True):
        if len(own or ()) != len(shape):
            raise Unproven
        for name, dim in zip(own or (), shape, strict=True):
            known[name] = call.counting.broadcast(known[name], dim) if name in known else dim
    known.update({None: None, **(lengths or {})})

    def shapes(given: Mapping[Hashable, Any]) -> list[Any]:
        return [None if own is None else [given.get(name) for name in own] for own in outputs]

    with contextlib.suppress(Unproven), call.builder.attempt():
        name, known_rows = _rows(call, names, dims, shape_inputs)
        # These hold only if all inputs can be cut alike. If not, the rows may be broadcast.
        cut = shapes({**known, name: known_rows})
        kept, results = pointers or ((), ())
        if not all(_is_aligned(call.inputs[i], names[i], name, known_rows) for i in kept):
            kept, results = (), ()
        ports = [
            call.views.local(value)
            if i in kept
            else _port(call, i, own, name, known_rows, shape_inputs)
            for i, (value, own) in enumerate(zip(call.inputs, names, strict=True))
        ]
        if all(own and list(own).count(name) == 1 for own in outputs):
            axes = [list(own or ()).index(name) for own in outputs]
            values = call.rows(ports, cut, axes, action, is_heavy=is_heavy)
            return [*map(Value.pointing, values, results), *values[len(results) :]]
        if len(outputs) == 1 and name not in (outputs[0] or ()) and not call.follows_whole:
            if meet:
                return meet(ports, cut[0])
            if way:
                return call.meet(ports, cut[0], way, is_heavy=is_heavy)
        raise Unproven
    return call.uncut(shapes(known))


def _rows(
    call: Call, names: Sequence[Names | None], dims: Sequence[Any], shape_inputs: Collection[int]
) -> tuple[Hashable, Dim]:
    """Returns the one name that has rows, and how they are laid out."""
    found: list[tuple[int, Hashable, Dim]] = []
    for i, (value, own) in enumerate(zip(call.inputs, names, strict=True)):
        if value.has_rows:
            if own is None or value.axis is None or i in shape_inputs:
                raise Unproven
            # What only a loop has decides the layout. The rest can be cut to fit.
            found.append((value.whole is not None, own[value.axis], value.rows))
        elif i in shape_inputs:
            pairs = zip(own or (), dims[i], strict=True)
            found += [(2, name, dim) for name, dim in pairs if sizes.parts_of(dim)]
    if len({name for _, name, _ in found}) != 1:
        raise Unproven
    _, name, rows = min(found, key=lambda entry: entry[0])
    # Either may turn out to have length 1, and outside a loop nothing would check that.
    if call.follows_whole and any(dim != rows for _, _, dim in found):
        raise Unproven
    if not (isinstance(name, int) or (isinstance(name, str) and name.isupper())):
        raise Unproven
    return name, rows


def _is_aligned(value: Value, own: Names | None, name: Hashable, rows: Dim) -> bool:
    return value.axis is not None and sizes.same_layout(value.rows, rows)


def _port(
    call: Call, index: int, own: Names | None, name: Hashable, rows: Dim, shapes: Collection[int]
) -> Port:
    value, own = call.inputs[index], list(own or ())
    if name not in own:
        return call.views.true(value)
    if own.count(name) > 1:
        raise Unproven
    axis = own.index(name)
    if index not in shapes:
        return call.views.as_rows(value, axis, rows, may_broadcast=True)
    entries = call.sizes(index)
    if isinstance(entries[axis], int):
        call.views.reject_constant(rows)
    length, entries[axis] = entries[axis], rows
    port = call.counting.of(entries, TRUE, value.dtype, local_at=[axis])
    if call.counting.are_equal(length, rows) or sizes.same_layout(length, rows):
        return port
    return call.counting.assume(
        "a shape has its tensor's rows", tf.equal, [length, rows], WHOLE, port
    )


def moved(call: Call, indices: Collection[int], before: Names, after: Names) -> Any:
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
    return first == second and sizes.parts_of(first.target) == sizes.parts_of(second.target)


def right_aligned(rank: int) -> list[int]:
    """Returns names for axes that count from the last one, as broadcasting does."""
    return list(range(-rank, 0))


def signature(text: str, **options: Any) -> Rule:
    """Makes a rule from a line such as `"...mk ...kn -> ...mn"`.

    `...` stands for axes that broadcast, `_` for one without a name, and `*` for any number of
    those. `-` is an input without rows, `#` marks one that gives a shape, and `+` is a result that
    is summed over the rows. The last entry of a side serves for any further ones.
    """
    before, after = (side.split() for side in text.split("->"))
    way = "Sum" if after == ["+"] else None

    def names(entry: str, rank: Callable[[], int]) -> list[Any] | None:
        if entry in "-+":
            return None
        parts = re.findall(r"\.\.\.|[^#]", entry)
        rest = rank() - len(parts) + 1 if {"...", "*"} & set(parts) else 0
        expanded: dict[str, list[Any]] = {
            "...": right_aligned(rest),
            "*": [None] * rest,
            "_": [None],
        }
        return [name for part in parts for name in expanded.get(part, [part])]

    def rule(call: Call) -> list[Value]:
        entries = [before[min(i, len(before) - 1)] for i in range(len(call.inputs))]
        shaped = [i for i, entry in enumerate(entries) if entry.startswith("#")]
        inputs = [
            names(entry, lambda i=i: len(call.sizes(i)) if i in shaped else call.inputs[i].rank)  # type: ignore[misc]
            for i, entry in enumerate(entries)
        ]
        loop = max((sum(isinstance(n, int) for n in own or ()) for own in inputs), default=0)
        outputs = []
        for i in range(len(call.op.outputs)):
            entry = after[min(i, len(after) - 1)]
            rank = loop + len(entry) - 3 if "..." in entry else call.op.outputs[i].shape.rank
            like = next(len(own) for own in inputs if own is not None)
            outputs.append(names(entry, lambda r=rank, like=like: like if r is None else r))  # type: ignore[misc]
        return by_axes(call, inputs, outputs, shape_inputs=shaped, way=way, **options)

    return rule


def table(rules: Mapping[Any, str], **options: Any) -> dict[str, Rule]:
    """Turns a mapping from rules to the names of their ops into one from each name to its rule.

    A rule may be given as the text of a `signature`.
    """
    return {
        kind: signature(rule, **options) if isinstance(rule, str) else rule
        for rule, kinds in rules.items()
        for kind in kinds.split()
    }
