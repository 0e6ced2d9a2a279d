"""Sparse tensors, whose indices have the row's number for their first column."""

from keras_accum.backend.tensorflow.classify.call import Call
from keras_accum.backend.tensorflow.classify.counting import IN_LOOP, is_contiguous
from keras_accum.backend.tensorflow.classify.endings import meet_op, row_op
from keras_accum.backend.tensorflow.classify.notation import table
from keras_accum.backend.tensorflow.classify.rules.indexing import local_indices
from keras_accum.backend.tensorflow.classify.values import Value
from keras_accum.plan import sizes
from keras_accum.plan.errors import Unproven
from keras_accum.plan.nodes import Port
from keras_accum.plan.sizes import Dim


def _parts(call: Call, indices: int, values: int, shape: int) -> tuple[list[Port], list[Dim]]:
    """Returns the op's inputs for a micro-batch, and the sparse tensor's shape.

    The arguments say which inputs are the indices, the values and the shape.
    """
    dims, coordinates = call.sizes(shape), call.inputs[indices]
    if not is_contiguous(dims[0]) or any(map(sizes.grows, dims[1:])) or coordinates.axis != 0:
        raise Unproven
    ports = [call.views.part(value) for value in call.inputs]
    ports[indices] = local_indices(call, coordinates, dims[0], 0 if coordinates.rank > 1 else None)
    if call.inputs[values].rank:
        ports[values] = call.views.as_rows(call.inputs[values], 0, coordinates.rows)
    ports[shape] = call.counting.of(dims, IN_LOOP, call.inputs[shape].dtype, [0])
    return ports, dims


def to_dense(call: Call) -> list[Value]:
    if call.inputs[3].has_rows:
        raise Unproven
    ports, dims = _parts(call, 0, 2, 1)
    return row_op(call, ports, [dims], [0])


def matmul(call: Call) -> list[Value]:
    ports, dims = _parts(call, 0, 1, 2)
    dense, is_flipped = call.inputs[3], int(call.attribute("adjoint_b"))
    columns = dense.dims[1 - is_flipped]
    if call.attribute("adjoint_a"):
        ports[3] = call.views.as_rows(dense, is_flipped, dims[0])
        return meet_op(call, ports, [dims[1], columns], is_heavy=True)
    if dense.has_rows:
        raise Unproven
    return row_op(call, ports, [[dims[0], columns]], [0], is_heavy=True)


def reorder(call: Call) -> list[Value]:
    ports, _ = _parts(call, 0, 1, 2)
    indices, values = row_op(call, ports, [call.inputs[0].dims, call.inputs[0].dims[:1]], [0, 0])
    return [indices.with_pointer(call.inputs[0].pointer), values]


def dense_entrywise(call: Call) -> list[Value]:
    ports, dims = _parts(call, 0, 1, 2)
    dense = call.inputs[3]
    if dense.rank == len(dims):
        ports[3] = call.views.as_rows(dense, 0, dims[0], may_broadcast=True)
    elif dense.has_rows:
        raise Unproven
    shape = dims if call.type == "SparseTensorDenseAdd" else call.inputs[1].dims
    return row_op(call, ports, [shape], [0])


def ctc_loss(call: Call) -> list[Value]:
    """Cuts the loss, whose labels are sparse and whose logits have time first."""
    logits, indices, labels, lengths = call.inputs
    if logits.axis != 1:
        raise Unproven
    views, rows = call.views, logits.rows
    labels_ports = local_indices(call, indices, rows, 0), views.as_rows(labels, 0, indices.rows)
    ports = [views.part(logits), *labels_ports, views.as_rows(lengths, 0, rows)]
    return row_op(call, ports, [[rows], logits.dims], [0, 1])


RULES = table(
    {
        to_dense: "SparseToDense",
        matmul: "SparseTensorDenseMatMul",
        reorder: "SparseReorder",
        dense_entrywise: """SparseTensorDenseAdd SparseDenseCwiseAdd SparseDenseCwiseMul
            SparseDenseCwiseDiv""",
        ctc_loss: "CTCLoss CTCLossV2",
    }
)
