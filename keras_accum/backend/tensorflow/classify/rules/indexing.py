"""Ops that look entries up by index, or put them there.

On an axis with rows they are row ops if their indices are pointers, which stay within their own
micro-batch: `range(rows)`, the result of `where`, and what is made from those.
"""

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import tensorflow as tf

from keras_accum._support.aliases import Function
from keras_accum.backend.tensorflow.classify.axes import Names, by_axes, moved
from keras_accum.backend.tensorflow.classify.call import Call
from keras_accum.backend.tensorflow.classify.counting import AS_BATCH, IN_LOOP, is_contiguous
from keras_accum.backend.tensorflow.classify.endings import meet_op, row_op, run_whole
from keras_accum.backend.tensorflow.classify.notation import table
from keras_accum.backend.tensorflow.classify.rules import ragged, single_rows
from keras_accum.backend.tensorflow.classify.sums import combined
from keras_accum.backend.tensorflow.classify.values import Pointer, Value
from keras_accum.plan import sizes
from keras_accum.plan.errors import Unproven
from keras_accum.plan.nodes import Port
from keras_accum.plan.sizes import Dim, Size


def local_indices(call: Call, indices: Value, rows: Dim, column: int | None = None) -> Port:
    """Returns the micro-batch's indices into an axis with these rows.

    If each index has several numbers along the last axis, `column` says which one is meant.
    """
    pointer = indices.pointer
    if not pointer or indices.axis is None or not sizes.same_layout(pointer.target, rows):
        raise Unproven
    if column is None or indices.dims[-1] == 1:
        is_meant = pointer.axis is None
    else:
        is_meant = (pointer.axis, pointer.column) == (indices.rank - 1, column)
    port = call.views.part_as_batch(indices)
    if not is_meant:
        width = indices.dims[-1]
        if pointer.axis is not None or not pointer.is_certain or not isinstance(width, int):
            raise Unproven
        # Each column is a row's number, as on a pair's diagonal, but only one axis is cut.
        is_cut = [i == column for i in range(width)]
        port = call.builder.row(functools.partial(tf.where, is_cut), port, call.views.part(indices))
    if pointer.target != rows:
        if sizes.quotient(pointer.target, rows) or sizes.quotient(rows, pointer.target):
            raise Unproven
        claim = "indices were made for a tensor with as many entries in each row"
        port = call.counting.assume(claim, tf.equal, [pointer.target, rows], AS_BATCH, port)
    return port if pointer.is_certain else _within_micro_batch(call, indices, port)


def _within_micro_batch(call: Call, indices: Value, port: Port) -> Port:
    assert indices.pointer
    target, column = indices.pointer.target, indices.pointer.column
    pick = (lambda t: t) if indices.pointer.axis is None else (lambda t: t[..., column])

    def in_range(numbers: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        return tf.reduce_all(
            (pick(numbers) >= 0) & (pick(numbers) < tf.cast(length, numbers.dtype))
        )

    def agree(
        numbers: tf.Tensor, length: tf.Tensor, true: tf.Tensor, positions: tf.Tensor
    ) -> tf.Tensor:
        """Whether each index is in range, and leads into the stretch that it was made for."""
        at = tf.clip_by_value(pick(numbers), 0, tf.cast(length, numbers.dtype))
        in_batch = tf.gather(tf.pad(positions, [[0, 1]]), at)
        return in_range(numbers, length) & tf.reduce_all(
            tf.cast(in_batch, numbers.dtype) == pick(true)
        )

    ports = [port, call.counting.of(target, AS_BATCH)]
    if not is_contiguous(target):
        ports += [call.views.part(indices), call.counting.positions(target)]
    return call.builder.assume(
        "an index that is computed from a row's number leads to that row",
        in_range if is_contiguous(target) else agree,
        *ports,
        guarding=port,
        guards_shapes=False,
    )


def _beside(call: Call, value: Value, indices: Value) -> Port:
    """Returns the micro-batch's part of a tensor that has one entry for each index."""
    assert indices.axis is not None
    if not value.has_rows and value.rank == 0:
        return call.views.part(value)
    return call.views.as_rows(value, indices.axis, indices.rows)


def _target(call: Call, dims: Sequence[Dim], depth: int) -> int | None:
    """Returns the axis with rows among the first axes of a result's shape."""
    return next((i for i, dim in enumerate(dims[:depth]) if sizes.segments_of(dim)), None)


# Looking up


def gather(call: Call) -> list[Value]:
    params, indices = call.inputs[:2]
    (axis,) = call.axes(2, params.rank) if call.type == "GatherV2" else (0,)
    batch = call.attribute("batch_dims", 0)
    batch += indices.rank * (batch < 0)
    # The op fails on indices that are out of range, so its gradient may rely on them.
    call.builder.cached(("indices into", indices), lambda: params.dims[axis])
    before = [None if i == axis else i for i in range(params.rank)]
    of_indices = [*range(batch), *range(-indices.rank + batch, 0)]
    after = [*before[:axis], *of_indices[batch:], *before[axis + 1 :]]
    shape = [*params.dims[:axis], *indices.dims[batch:], *params.dims[axis + 1 :]]
    if params.axis == axis and not batch:
        index: Any = indices.entries.ravel() if indices.entries is not None else []
        if len(index) == 1 and single_rows.is_one_row(
            call, "index", index[0], None, 1, params.rows
        ):
            return single_rows.one_row(call, shape, [params.inside])
        if indices.pointer and indices.axis is not None:
            pointers = moved(call, [0], before, after)
            pointer = pointers and pointers[1][0]
            ports = [
                call.views.part_for(params, pointer),
                local_indices(call, indices, params.rows),
            ]
            ports += map(call.views.part, call.inputs[2:])
            (result,) = row_op(call, ports, [shape], [axis + indices.axis])
            return [result.with_pointer(pointer)]
    is_table = not params.has_rows
    pointers = moved(call, [0], before, after)
    return by_axes(call, [before, of_indices], [after], pointers=pointers, is_heavy=is_table)


def gather_nd(call: Call) -> list[Value]:
    params, indices = call.inputs
    depth = indices.dims[-1]
    if not isinstance(depth, int):
        raise Unproven
    of_indices, rest = list(range(1 - indices.rank, 0)), list(range(depth, params.rank))
    if params.axis is not None and params.axis < depth and indices.pointer:
        ports = call.views.part(params), local_indices(call, indices, params.rows, params.axis)
        return row_op(
            call, ports, [[*indices.dims[:-1], *params.dims[depth:]]], [indices.axis or 0]
        )
    return by_axes(call, [[*[None] * depth, *rest], [*of_indices, None]], [[*of_indices, *rest]])


def crop_and_resize(call: Call) -> list[Value]:
    """Cuts the boxes with their images, which they name by their rows."""
    views = call.views
    if call.type == "CropAndResize":
        image, boxes, indices, size = call.inputs
        ports = [
            views.part(image),
            _beside(call, boxes, _rows(indices)),
            local_indices(call, indices, image.rows),
            views.part(size),
        ]
        shape = [indices.rows, None, None, image.dims[3]]
    elif call.type == "CropAndResizeGradImage":
        gradient, boxes, indices, size = call.inputs
        shape = [*call.sizes(3)]
        ports = [
            *(_beside(call, v, _rows(indices)) for v in (gradient, boxes)),
            local_indices(call, indices, call.sizes(3)[0]),
            views.part_as_batch(size),
        ]
    else:
        gradient, image, boxes, indices = call.inputs
        ports = [
            _beside(call, gradient, _rows(indices)),
            views.part(image),
            _beside(call, boxes, indices),
            local_indices(call, indices, image.rows),
        ]
        shape = [indices.rows, 4]
    if call.type != "CropAndResizeGradImage" and image.axis != 0:
        raise Unproven
    return row_op(call, ports, [shape], [0])


def _rows(value: Value) -> Value:
    if value.axis is None:
        raise Unproven
    return value


# Putting


def segment(call: Call) -> list[Value]:
    data, ids, _ = call.inputs
    (length,) = call.sizes(2)
    way = call.type.removeprefix("UnsortedSegment")
    shape = [length, *data.dims[ids.rank :]]
    ids = ragged.unpadded(call, ids)
    if ids.pointer and sizes.segments_of(length):
        ports = (
            _beside(call, data, _rows(ids)),
            local_indices(call, ids, length),
            call.views.part_as_batch(call.inputs[2]),
        )
        return row_op(call, ports, [shape], [0])
    names = list(range(data.rank))
    meet = (
        functools.partial(_scatter_sum, call, ids.rank)
        if way == "Sum" and isinstance(length, int)
        else None
    )
    inputs, output = [names, names[: ids.rank]], ["s", *names[ids.rank :]]
    return by_axes(call, inputs, [output], lengths={"s": length}, way=way, meet=meet)


def _scatter_sum(call: Call, depth: int, ports: list[Port], shape: Any) -> list[Value]:
    """Adds rows to the total as they come, so that no micro-batch makes a table of its own."""
    if sizes.symbols_of(shape):
        return meet_op(call, ports, shape)
    return [combined(call, flat_rows(call, ports[0], ports[1], shape), shape)]


def flat_rows(call: Call, data: Port, ids: Port, shape: Sequence[int]) -> list[Port]:
    """Returns rows and their numbers as a sum takes them. Negative numbers are skipped."""

    def flatten(data: tf.Tensor, ids: tf.Tensor) -> list[tf.Tensor]:
        ids = tf.reshape(ids, [-1])
        is_used = tf.reshape(ids >= 0, [-1, *[1] * (len(shape) - 1)])
        data = tf.reshape(data, [-1, *shape[1:]])
        return [tf.where(is_used, data, tf.zeros((), data.dtype)), tf.maximum(ids, 0)]

    node = call.builder.row(flatten, data, ids, outputs=2, sizes=(float("inf"),) * 2).node
    return [Port(node, 0), Port(node, 1)]


def scatter_nd(call: Call) -> list[Value]:
    is_new = call.type == "ScatterNd"
    indices, updates = call.inputs[:2] if is_new else call.inputs[1:]
    dims = call.sizes(2) if is_new else list(call.inputs[0].dims)
    depth = indices.dims[-1]
    if not isinstance(depth, int) or indices.rank < 2:
        raise Unproven
    if indices.pointer and (axis := _target(call, dims, depth)) is not None:
        ports = [local_indices(call, indices, dims[axis], axis), _beside(call, updates, indices)]
        if is_new:
            ports.append(call.counting.of(dims, IN_LOOP, call.inputs[2].dtype, [axis]))
        else:
            ports.insert(0, call.views.as_rows(call.inputs[0], axis, dims[axis]))
        return row_op(call, ports, [dims], [axis])
    of_indices, rest = list(range(1 - indices.rank, 0)), list(range(depth, len(dims)))
    target = [*(f"t{i}" for i in range(depth)), *rest]
    if not is_new:
        return by_axes(call, [target, [*of_indices, None], [*of_indices, *rest]], [target])
    inputs: list[Names] = [[*of_indices, None], [*of_indices, *rest], target]
    return by_axes(call, inputs, [target], shape_inputs=[2], way="Sum")


# Selecting


def where(call: Call) -> list[Value]:
    """Makes a new group of rows. The data decides how many there are, but they stay in order."""
    mask, builder = call.inputs[0], call.builder
    if mask.axis != 0 or call.follows_whole:
        return run_whole(call, [[None, mask.rank]])
    positions = builder.row(call.copy, call.views.part(mask))
    rows = ragged.repeated(call) or _selection(call, mask, tf.math.count_nonzero)
    (result,) = row_op(
        call, [positions], [[rows, mask.rank]], [0], tf.identity, can_run_whole=False
    )
    return [result.with_pointer(Pointer(mask.rows, 1 if mask.rank > 1 else None))]


def _selection(call: Call, mask: Value, count: Function, key: Hashable = None) -> Dim:
    """Returns the rows that are left if each segment of the mask keeps `count(its entries)`."""
    rows, width, tensor = mask.rows, sizes.product(mask.dims[1:]), call.views.part(mask)
    segments = sizes.segments_of(rows) or ()
    pieces: list[Dim] = []
    for segment in segments:
        if not isinstance(segment.outer, int):
            raise Unproven
        pieces += [segment._replace(outer=1).size()] * segment.outer
    edges = list(itertools.accumulate(pieces, initial=0))

    def group(i: int) -> Size:
        def in_piece(tensor: tf.Tensor, edges: tf.Tensor) -> tf.Tensor:
            piece = tensor if is_contiguous(rows) else tensor[edges[i] : edges[i + 1]]
            return tf.cast(count(piece), "int32")

        def lazy() -> Port:
            return call.builder.row(in_piece, tensor, call.counting.of(edges, AS_BATCH), sizes=(0,))

        return Size.of(
            call.counting.uneven_group(lazy, sizes.estimate(pieces[i]), pieces[i] * width)
        )

    return call.builder.cached((tensor, key), lambda: sum(group(i) for i in range(len(pieces))))


def dynamic_partition(call: Call) -> list[Value]:
    data, partitions = call.inputs
    if partitions.axis != 0 or call.follows_whole:
        raise Unproven
    port, rest = call.views.part(partitions), data.dims[partitions.rank :]
    shapes = [
        [
            _selection(call, partitions, lambda p, i=i: tf.math.count_nonzero(p == i), i),
            *rest,
        ]
        for i in range(len(call.op.outputs))
    ]
    pointer = (
        data.pointer if data.pointer and data.pointer.axis is None and data.axis == 0 else None
    )
    part = call.views.part_as_batch(data) if pointer else _beside(call, data, partitions)
    if pointer and not sizes.same_layout(data.rows, partitions.rows):
        raise Unproven
    results = row_op(call, [part, port], shapes, [0] * len(shapes))
    return [result.with_pointer(pointer) for result in results]


def dynamic_stitch(call: Call) -> list[Value]:
    """Puts together what a `DynamicPartition` of the row numbers took apart."""
    indices, data = call.inputs[: len(call.inputs) // 2], call.inputs[len(call.inputs) // 2 :]
    sources = [value.before("Cast", "Reshape").made_by("DynamicPartition") for value in indices]
    source = sources[0]
    if not source or set(sources) != {source} or len(set(indices)) != len(source.results):
        raise Unproven
    numbers = source.inputs[0].before("Cast", "Reshape")
    if not numbers.made_by("Range") or not numbers.pointer or numbers.pointer.stride != 1:
        raise Unproven
    rows = numbers.rows
    ports = [local_indices(call, value, rows) for value in indices]
    ports += [_beside(call, *pair) for pair in zip(data, indices, strict=True)]
    return row_op(call, ports, [[rows, *data[0].dims[indices[0].rank :]]], [0])


RULES = table(
    {
        gather: "Gather GatherV2",
        gather_nd: "GatherNd",
        crop_and_resize: "CropAndResize CropAndResizeGradImage CropAndResizeGradBoxes",
        segment: "UnsortedSegmentSum UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd",
        scatter_nd: """ScatterNd TensorScatterAdd TensorScatterSub TensorScatterMax
            TensorScatterMin TensorScatterUpdate""",
        where: "Where",
        dynamic_partition: "DynamicPartition",
        dynamic_stitch: "DynamicStitch ParallelDynamicStitch",
    }
)
