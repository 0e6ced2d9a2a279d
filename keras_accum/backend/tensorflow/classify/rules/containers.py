"""What TensorLists and Optionals hold. The rules for lists, branches and loops share this."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from keras_accum.backend.tensorflow.classify.call import Call
from keras_accum.backend.tensorflow.classify.rules.ragged import RowSplits
from keras_accum.backend.tensorflow.classify.values import Fact, Value
from keras_accum.plan import sizes
from keras_accum.plan.errors import Unproven
from keras_accum.plan.nodes import Port
from keras_accum.plan.sizes import Dim


@dataclasses.dataclass(frozen=True)
class Items(Fact):
    """The value is a TensorList.

    Attributes:
        length: The number of its items, if that is known.
        item: What is known of each of them.
        along_rows: Whether it has one item for each row.
        indices_into: If a gather has taken each item for its indices, the length of that axis.
    """

    length: Dim | None = None
    item: Value | None = None
    along_rows: bool = False
    indices_into: Dim | None = None

    def bytes(self, rows: int) -> float:
        count = 32 if self.length is None else sizes.estimate(self.length, rows)
        return count * (self.item.bytes(rows) if self.item else 1024)


@dataclasses.dataclass(frozen=True)
class Content(Fact):
    """The value is an Optional that one branch fills with this."""

    value: Value


@dataclasses.dataclass(frozen=True)
class ContentByBranch(Fact):
    """The value is an Optional that several branches fill. These are its values in each."""

    selector: Value
    values: Sequence[Value]


def content_of(value: Value) -> Value | None:
    content = Content.of(value)
    return content.value if content else None


def is_new_list(value: Value) -> bool:
    """Whether it is a TensorList that holds nothing yet, and would take items of any rows."""
    call = value.made_by("TensorListReserve", "EmptyTensorList")
    return (
        call is not None and call.inputs[0].entries is not None and not call.inputs[0].counts_rows
    )


def outside(call: Call, dims: Sequence[Any]) -> list[Any]:
    """Replaces by None the sizes from a body's dry run that mean nothing where the call is."""
    if call.builder.is_dry_run:
        return list(dims)
    return [None if any(s.is_dry_run for s in sizes.symbols_of([dim])) else dim for dim in dims]


def either(first: Value | None, second: Value | None) -> Value | None:
    """Returns what is known of a tensor that may be either of two."""
    if first is None or second is None:
        return first or second
    if form(first) != form(second):
        raise Unproven
    return second


def either_items(options: Sequence[Items | None]) -> Items:
    """Returns what is known of a list that may be any of these."""
    known = [items for items in options if items]
    item = functools.reduce(either, (items.item for items in known), None)
    if len({items.along_rows for items in known}) > 1:
        raise Unproven
    is_fixed = len({items.length for items in known}) == 1
    return Items(known[0].length if is_fixed else None, item, known[0].along_rows)


def form(value: Value | None) -> object:
    """Returns all that must agree between the items of a list, beside their sizes."""
    if value is None:
        return None
    segments = value.axis is not None and [
        segment[:2] for segment in sizes.segments_of(value.rows) or ()
    ]
    items = Items.of(value)
    counts = (
        value.entries is not None
        and value.counts_rows
        and tuple(map(sizes.grows, value.entries.flat))
    )
    inner = items and (items.along_rows, form(items.item)), form(content_of(value))
    return value.axis, segments, value.is_local, value.pointer, RowSplits.of(value), counts, inner


def content_ports(call: Call, value: Value) -> list[Port]:
    """Returns the nodes that must be verbatim for a container to get the right tensor."""
    if content := content_of(value):
        return content_ports(call, content)
    symbols = None if value.entries is None else sizes.symbols_of(value.entries.flat)
    if symbols is not None and all(s.counter_of or not s.is_dry_run for s in symbols):
        return []  # They come out as the same sizes, and are looked at where they are used.
    return [call.views.part_as_batch(value)]


def stand_in(call: Call, value: Value, port: Port) -> Value:
    """Returns a value like this one, which comes from `port`."""
    if value.entries is not None or value.dtype == tf.resource:
        return value
    shape = value.shape and tuple(outside(call, value.shape))
    if value.axis is not None and shape and shape[value.axis] is None:
        raise Unproven
    splits, items, content = RowSplits.of(value), Items.of(value), content_of(value)
    new = Value(
        value.dtype, shape, value.axis, port, is_local=value.is_local, pointer=value.pointer
    )
    if content:
        new = replace(new, inside=None).with_facts(Content(stand_in(call, content, port)))
    if items or content or (splits and value.axis is None):
        new = replace(new, rebuild=lambda: call.builder.once(None, is_verbatim=False))
    elif not value.has_rows:
        new = replace(new, whole=port, inside=None)
    return call.views.with_symbols(new.with_facts(splits, items))
