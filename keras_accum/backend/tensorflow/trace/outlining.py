"""Makes the outline of a traced function."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from keras_accum.backend.tensorflow.graph import op_table, places
from keras_accum.backend.tensorflow.graph.traced_ops import ConcreteFunction, bodies
from keras_accum.plan.outline import Outline, Role, Term

# For each role, the ops that have it and those of their inputs that matter.
_TABLE = {
    "Identity Cast StridedSlice Slice Squeeze ExpandDims Transpose Unpack StopGradient": (
        Role.MOVE,
        slice(1),
    ),
    "EnsureShape BroadcastTo Tile": (Role.MOVE, slice(1)),
    "Pack Maximum Minimum": (Role.MOVE, slice(None)),
    "ConcatV2": (Role.MOVE, slice(-1)),
    "Select SelectV2": (Role.MOVE, slice(1, None)),
    "Reshape": (Role.RESHAPE, slice(1)),
    "AddV2 Add Sub": (Role.ADD, slice(None)),
    "Mul": (Role.MULTIPLY, slice(None)),
    " ".join(op_table.QUOTIENTS): (Role.DIVIDE, slice(None)),
}
_ROLES = {name: entry for names, entry in _TABLE.items() for name in names.split()}


def of(function: ConcreteFunction, inputs: int) -> Outline:
    """Returns the outline of a function whose first so many `inputs` are the batch's tensors."""
    terms: list[Term] = []
    given = [Term(Role.INPUT, (), _shape(tensor)) for tensor in function.graph.inputs[:inputs]]
    return Outline(terms, _visit(function.graph, given, terms))


def _visit(graph: tf.Graph, arguments: Sequence[Term], terms: list[Term]) -> list[Term]:
    """Adds the graph's ops to `terms`, and returns its results."""
    known = dict(zip(map(id, graph.inputs), arguments, strict=False))
    unknown = Term(Role.OTHER, (), ())
    for op in graph.get_operations():
        if not op.outputs or id(op.outputs[0]) in known or places.is_gradient(op):
            continue
        inputs = [known.get(id(tensor), unknown) for tensor in op.inputs]
        for body in bodies(op):
            _visit(body, inputs[len(inputs) - len(body.inputs) :], terms)
        for tensor in op.outputs:
            known[id(tensor)] = term = _term(op, tensor, inputs)
            terms.append(term)
    return [known.get(id(tensor), unknown) for tensor in graph.outputs]


def _term(op: tf.Operation, tensor: tf.Tensor, inputs: list[Term]) -> Term:
    shape = _shape(tensor)
    make = functools.partial(Term, shape=shape, place=functools.partial(places.place_of, op))
    if op.type in _ROLES:
        role, used = _ROLES[op.type]
        return make(role, inputs[used])
    if op.type == "Const" and not shape and (tensor.dtype.is_floating or tensor.dtype.is_integer):
        return make(Role.OTHER, (), number=float(tf.get_static_value(tensor)))
    if op.type in ("Sum", "Mean") and inputs[0].shape and _takes_first_axis(op, inputs[0], shape):
        return make(Role.SUM if op.type == "Sum" else Role.MEAN, inputs[:1])
    if "Random" in op.type or "TruncatedNormal" in op.type:
        return make(Role.OTHER if "Key" in op.type else Role.NOISE, ())
    if picked := _picked(op, shape, inputs):
        return make(Role.PICK, [inputs[picked[0]], *inputs], length=picked[1])
    return make(Role.OTHER, () if op.type in op_table.READING_SHAPES else inputs)


def _takes_first_axis(reduction: tf.Operation, given: Term, shape: Sequence[int | None]) -> bool:
    axes = tf.get_static_value(reduction.inputs[1])
    return not shape or (axes is not None and 0 in axes.reshape(-1) % len(given.shape))


def _picked(
    op: tf.Operation, shape: Sequence[int | None], inputs: list[Term]
) -> tuple[int, int | None] | None:
    """Returns which input has the op's indices, and the length of the axis that they point into."""

    def length(dims: Sequence[int | None], axis: int | None = 0) -> int | None:
        return dims[int(axis or 0)] if dims else None

    if op.type in ("GatherV2", "ResourceGather") and op.get_attr("batch_dims"):
        return None  # Each row reads from its own entries.
    if op.type == "GatherV2":
        return 1, length(inputs[0].shape, tf.get_static_value(op.inputs[2]))
    if op.type in ("GatherNd", "Gather") or op.type.startswith(("SparseSegment", "TensorScatter")):
        return 1, length(inputs[0].shape)
    if "Segment" in op.type or op.type == "ScatterNd":
        return int(op.type != "ScatterNd"), length(shape)
    if op.type == "OneHot":
        return 0, length(shape, op.get_attr("axis"))
    if op.type == "SparseTensorDenseMatMul":
        return 0, length(inputs[3].shape, op.get_attr("adjoint_b"))
    return (2, length(inputs[0].shape)) if op.type == "CropAndResize" else None


def _shape(tensor: tf.Tensor) -> tuple[int | None, ...]:
    return (None,) if tensor.shape.rank is None else tuple(tensor.shape)
