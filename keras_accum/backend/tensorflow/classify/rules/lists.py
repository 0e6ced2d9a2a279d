"""TensorLists, which `map_fn`, `TensorArray` and the gradient of a `while` are made of.

A list has rows if it holds an item for each row, or if its items have rows.
"""

from dataclasses import replace
from typing import Any

import tensorflow as tf

from keras_accum.backend.tensorflow.classify.call import Call
from keras_accum.backend.tensorflow.classify.counting import IN_LOOP
from keras_accum.backend.tensorflow.classify.endings import recompute_if_needed_whole, row_op
from keras_accum.backend.tensorflow.classify.notation import table
from keras_accum.backend.tensorflow.classify.rules import containers, entrywise, single_rows
from keras_accum.backend.tensorflow.classify.rules.containers import Content, Items
from keras_accum.backend.tensorflow.classify.rules.single_rows import OneRow
from keras_accum.backend.tensorflow.classify.values import Value, entries_array
from keras_accum.plan import sizes
from keras_accum.plan.errors import Unproven
from keras_accum.plan.nodes import Port


def _run(call: Call, *given: tuple[int, Port]) -> Port:
    """Runs the op on the micro-batch's lists. Its shape arguments count the micro-batch's rows."""
    ports = [call.views.part_as_batch(value) for value in call.inputs]
    for index, port in given:
        ports[index] = port
    outputs = len(call.op.outputs)
    return call.builder.row(call.copy, *ports, outputs=outputs, sizes=(float("inf"),) * outputs)


def _list(call: Call, items: Items, port: Port | None = None) -> Value:
    dtype = call.op.outputs[0].dtype
    shape = () if dtype == tf.variant else None
    return recompute_if_needed_whole(
        call, Value(dtype, shape, inside=port or _run(call), source=call).with_facts(items)
    )


def _items(call: Call) -> Items:
    """Returns what the first input holds, provided that the op has anything to do with rows."""
    is_in_block = call.is_local and not call.builder.is_dry_run
    if is_in_block or not call.depends_on_rows or call.has_constant_rows:
        raise Unproven
    first = call.inputs[0]
    # What a list holds that was filled whole is not known. A `while` looks at its own first.
    if first.dtype == tf.variant and not (
        Items.of(first) or containers.is_new_list(first) or call.builder.is_dry_run
    ):
        raise Unproven
    return Items.of(first) or Items()


def _is_row_counter(call: Call, index: int, items: Items) -> bool:
    entries = call.inputs[index].entries
    if entries is None or not (rows := single_rows.counted_rows(entries.item())):
        return False
    return single_rows.is_one_row(call, "index", entries.item(), None, 1, items.length or rows)


def _zeros_with_rows(call: Call, shape: Value) -> Value | None:
    """Returns the item that an empty list stands for, going by its `element_shape`."""
    if items := Items.of(shape):
        return items.item
    if not shape.counts_rows:
        return None
    dims: Any = [None if dim == -1 else dim for dim in shape.entries.flat]  # type: ignore[union-attr]
    axes = sizes.growing_axes(dims)
    if len(axes) != 1 or not sizes.segments_of(dims[axes[0]]):
        raise Unproven
    port = call.views.part_as_batch(shape)
    return call.views.with_symbols(
        Value(call.attribute("element_dtype"), tuple(dims), axes[0], port)
    )


def _check_element_shape(shape: Value, items: Items) -> None:
    """Refuses a shape that counts other rows than the items' own, which a loop would get wrong."""
    entries = () if shape.entries is None else shape.entries.flat
    growing = sizes.growing_axes(entries)
    if growing and (items.along_rows or (items.item and growing != [items.item.axis])):
        raise Unproven


def reserve(call: Call) -> list[Value]:
    _items(call)
    length = call.sizes(1)[0] if call.type == "TensorListReserve" else None
    along_rows = bool(sizes.segments_of(length))
    if sizes.grows(length) and not along_rows:
        raise Unproven
    item = None if along_rows else _zeros_with_rows(call, call.inputs[0])
    _check_element_shape(call.inputs[0], Items(length, item, along_rows))
    return [_list(call, Items(length, item, along_rows))]


def from_tensor(call: Call) -> list[Value]:
    _items(call)
    tensor = call.inputs[0]
    if tensor.axis is None:
        raise Unproven
    is_numbers = tensor.made_by("Range") and tensor.pointer and tensor.pointer.stride == 1
    axis, pointer = tensor.axis - 1 if tensor.axis else None, tensor.pointer if is_numbers else None
    port = _run(call, (0, call.views.part_for(tensor, pointer)))
    item = Value(tensor.dtype, tensor.dims[1:], axis, port, is_local=axis is None, pointer=pointer)
    items = Items(tensor.dims[0], item, tensor.axis == 0)
    _check_element_shape(call.inputs[1], items)
    return [_list(call, items, port)]


def stack(call: Call) -> list[Value]:
    items = _items(call)
    _check_element_shape(call.inputs[1], items)
    if items.along_rows:
        return _stack_rows(call, items)
    item = items.item or _zeros_with_rows(call, call.inputs[1])
    if item is None or item.pointer or item.counts_rows or item.is_local:
        raise Unproven
    shape = containers.outside(call, [items.length, *item.dims])
    if item.axis is None:
        return [call.views.same_in_all_parts(_run(call), item.dtype, tuple(shape))]
    if shape[item.axis + 1] is None:
        raise Unproven
    ports = list(map(call.views.part_as_batch, call.inputs))
    return row_op(call, ports, [shape], [item.axis + 1], can_run_whole=False)


def _stack_rows(call: Call, items: Items) -> list[Value]:
    """Stacks a list that has one item for each row."""
    item, static = items.item, call.op.outputs[0].shape
    if item and (item.pointer or item.counts_rows):
        raise Unproven
    if item and item.shape is not None:
        rows, *dims = containers.outside(call, [items.length, *item.dims])
    else:
        rows, *dims = containers.outside(call, [items.length, *[None] * (call.rank() - 1)])
    if rows is None:
        raise Unproven
    ports = list(map(call.views.part_as_batch, call.inputs))
    may_be_empty = not (call.builder.is_dry_run or sizes.is_at_least(rows, 1))
    if may_be_empty and not static[1:].is_fully_defined():  # No item would show its shape then.
        if None in dims:
            raise Unproven
        ports[1] = call.counting.of(dims, IN_LOOP)
    return row_op(call, ports, [[rows, *dims]], [0], can_run_whole=False)


def _taken(call: Call, items: Items, port: Port, shape: Value) -> Value:
    item = items.item or (_zeros_with_rows(call, shape) if Items.of(call.inputs[0]) else None)
    if item is None or (not call.builder.is_dry_run and item.axis is None):
        raise Unproven
    return containers.stand_in(call, item, port)


def get_item(call: Call) -> list[Value]:
    items = _items(call)
    _check_element_shape(call.inputs[2], items)
    if not items.along_rows:
        return [_taken(call, items, _run(call, (1, _index(call))), call.inputs[2])]
    if not _is_row_counter(call, 1, items):
        raise Unproven
    if items.item and items.item.pointer:  # `map_fn` over the rows' numbers.
        return [call.views.of_entries(call.views.entries(call.inputs[1]), items.item.dtype)]
    return single_rows.one_row(
        call, items.item.shape if items.item else None, [call.inputs[0].inside]
    )


def _index(call: Call) -> Port:
    if call.inputs[1].has_rows:
        raise Unproven
    return call.views.part(call.inputs[1])


def set_item(call: Call) -> list[Value]:
    items, (handle, index, item) = _items(call), call.inputs
    if not _is_row_counter(call, 1, items):
        if items.along_rows:
            raise Unproven
        port = _run(call, (1, _index(call)))
        return [_list(call, Items(items.length, containers.either(items.item, item)), port)]
    if item.has_rows and not item.is_local:
        raise Unproven
    port = call.builder.row(call.copy, call.views.part_as_batch(handle), call.views.part(item))
    rows = single_rows.counted_rows(index.entries.item())  # type: ignore[union-attr]
    result = _list(call, Items(rows, item, along_rows=True), port)
    was_zeros = handle.made_by("TensorListReserve", "ZerosLike")
    return [result.with_facts(OneRow() if was_zeros else None)]


def push(call: Call) -> list[Value]:
    """Notes what a `while` keeps for its gradient, with rows or without."""
    handle, item = call.inputs
    if not call.builder.is_dry_run or (Items.of(handle) or Items()).along_rows:
        raise Unproven
    port = call.builder.row(
        call.copy, call.views.part_as_batch(handle), *containers.content_ports(call, item)
    )
    length, earlier = call.builder.known(("indices into", item)), Items.of(handle)
    is_lasting = not any(symbol.is_dry_run for symbol in sizes.symbols_of([length]))
    holds_for_all = is_lasting and (earlier is None or earlier.indices_into == length)
    return [_list(call, Items(None, item, indices_into=length if holds_for_all else None), port)]


def pop(call: Call) -> list[Value]:
    items = _items(call)
    if not call.builder.is_dry_run or items.along_rows:
        raise Unproven
    _check_element_shape(call.inputs[1], items)
    node = _run(call).node
    item = _taken(call, items, Port(node, 1), call.inputs[1])
    call.builder.cached(("indices into", item), lambda: items.indices_into)
    return [_list(call, items, Port(node, 0)), item]


def length(call: Call) -> list[Value]:
    items = _items(call)
    if items.length is not None and None not in (dims := containers.outside(call, [items.length])):
        return [call.views.of_entries(entries_array(dims[0]), tf.int32, call)]
    if items.along_rows:
        raise Unproven
    return [call.views.same_in_all_parts(_run(call), tf.int32, ())]


def element_shape(call: Call) -> list[Value]:
    """Hands the list's items on, since only other list ops take this shape."""
    return [_list(call, _items(call))]


def zeros_like(call: Call) -> list[Value]:
    value = call.inputs[0]
    if Content.of(value):
        return [replace(value, source=call)]
    if value.is_local:
        raise Unproven
    return [_list(call, _items(call))]


def add_n(call: Call) -> list[Value]:
    if call.op.outputs[0].dtype != tf.variant:
        return entrywise.entrywise(call)
    known = list(filter(None, map(Items.of, call.inputs)))
    if not known or (call.is_local and not call.builder.is_dry_run):
        raise Unproven
    if len({items.along_rows for items in known}) > 1:
        raise Unproven
    if any(
        not Items.of(value) and not value.made_by("ZerosLike", "TensorListReserve")
        for value in call.inputs
    ):
        raise Unproven
    item = None
    for items in known:
        item = items.item if items.along_rows else containers.either(item, items.item)
    return [_list(call, replace(known[0], item=item, indices_into=None))]


RULES = table(
    {
        reserve: "TensorListReserve EmptyTensorList",
        from_tensor: "TensorListFromTensor",
        stack: "TensorListStack",
        get_item: "TensorListGetItem",
        set_item: "TensorListSetItem",
        push: "TensorListPushBack",
        pop: "TensorListPopBack",
        length: "TensorListLength",
        element_shape: "TensorListElementShape",
        add_n: "AddN",
    }
)
