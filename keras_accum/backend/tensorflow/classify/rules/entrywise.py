"""Ops that work entry by entry, with broadcasting."""

from dataclasses import replace

import numpy as np
import tensorflow as tf

from keras_accum.backend.tensorflow.classify.axes import (
    Pointers,
    by_axes,
    moved,
    right_aligned,
    same_pointer,
)
from keras_accum.backend.tensorflow.classify.call import Call
from keras_accum.backend.tensorflow.classify.counting import is_contiguous
from keras_accum.backend.tensorflow.classify.endings import recompute_if_needed_whole
from keras_accum.backend.tensorflow.classify.notation import table
from keras_accum.backend.tensorflow.classify.rules.ragged import RowSplits
from keras_accum.backend.tensorflow.classify.values import Pointer, TracedOp, Value
from keras_accum.backend.tensorflow.classify.views import MOST_ENTRIES, refined
from keras_accum.backend.tensorflow.graph.traced_ops import Substitute
from keras_accum.plan import sizes
from keras_accum.plan.actions import Constant
from keras_accum.plan.errors import Unproven
from keras_accum.plan.sizes import Dim


def entrywise(call: Call, pointers: Pointers | None = None) -> list[Value]:
    names = [right_aligned(value.rank) for value in call.inputs]
    return by_axes(call, names, [max(names, key=len)] * len(call.op.outputs), pointers=pointers)


def constant(call: Call) -> list[Value]:
    tensor = call.op.outputs[0]
    is_few = tensor.shape.num_elements() <= MOST_ENTRIES
    if is_few and tensor.dtype in (tf.int32, tf.int64, tf.bool):
        entries = np.asarray(tf.get_static_value(tensor)).astype("int64").astype(object)
        return [call.views.of_entries(entries, tensor.dtype, call)]
    port = call.builder.once(Constant(lambda: call.copy()[0]) if is_few else call.copy)
    return [Value(tensor.dtype, tuple(tensor.shape), whole=port, source=call)]


def identity(call: Call) -> list[Value]:
    """Returns the inputs themselves, with any sizes that the user has declared since."""
    results = []
    for value, tensor in zip(call.inputs, call.op.outputs, strict=True):
        shape = refined(value.shape, tensor, value.axis)
        if value.axis is not None:
            call.views.check_static(tensor, value.axis, value.rows)
        if shape != value.shape and value.dtype not in (tf.variant, tf.resource):
            value = call.views.with_symbols(replace(value, shape=shape))
        results.append(value)
    return results


def ensure_shape(call: Call) -> list[Value]:
    value, wanted = call.inputs[0], call.op.outputs[0].shape
    if value.shape is not None:
        known = [call.counting.at_fixed_rows(dim) for dim in value.shape]
        if tf.TensorShape([d if isinstance(d, int) else None for d in known]).is_subtype_of(wanted):
            return [value]
    if value.axis is not None and wanted.rank and wanted[value.axis] is not None:
        shape = [None if i == value.axis else dim for i, dim in enumerate(wanted)]
        call.views.check_static(call.op.outputs[0], value.axis, value.rows)
        return [
            replace(value, inside=call.builder.row(_shaped(shape), call.views.part_as_batch(value)))
        ]
    return same_entries(call)


def _shaped(shape: list[int | None]) -> Substitute:
    return Substitute(lambda tensor: tf.ensure_shape(tensor, shape))


def same_entries(call: Call) -> list[Value]:
    names = right_aligned(call.inputs[0].rank)
    return entrywise(call, pointers=moved(call, [0], names, names))


def cast(call: Call) -> list[Value]:
    value = call.inputs[0]
    if call.op.outputs[0].dtype not in (tf.int32, tf.int64):
        return entrywise(call)
    splits = RowSplits.of(value)
    if splits and value.axis is None:  # Row splits count entries, so they fit either type.
        port = call.builder.row(call.copy, call.views.part_as_batch(value))
        result = Value(call.op.outputs[0].dtype, value.shape, inside=port, source=call)
        return [recompute_if_needed_whole(call, result.with_facts(splits))]
    (result,) = same_entries(call)
    return [result.with_facts(splits if result.pointer else None)]


def bias_add(call: Call) -> list[Value]:
    names = list(range(call.inputs[0].rank))
    channels = names[1 if call.attribute("data_format") == b"NCHW" else -1]
    return by_axes(call, [names, [channels]], [names])


def select(call: Call) -> list[Value]:
    condition, if_true, if_false = call.inputs
    if _wraps_indices(*call.inputs):
        return _never_negative(call, if_false)
    if _guards_single_row(*call.inputs):
        return [if_true]
    if call.type == "Select" and condition.rank == 1:
        names = list(range(if_true.rank))
        return by_axes(call, [names[:1], names, names], [names])
    return entrywise(call)


def _wraps_indices(condition: Value, wrapped: Value, indices: Value) -> bool:
    """Whether it is `where(indices < 0, ..., indices)` on a pointer, as in `keras.ops.take`."""
    test = condition.made_by("Less")
    is_negative = test is not None and test.inputs[0] is indices and test.inputs[1].is_zeros
    return is_negative and condition.shape == wrapped.shape == indices.shape and _is_plain(indices)


def _guards_single_row(condition: Value, numbers: Value, other: Value) -> bool:
    """Whether it is `where(rows > 1, range(rows), 0)`, as in `vectorized_map`."""
    test, counter = condition.made_by("Greater"), numbers.before("Reshape").made_by("Range")
    if not (test and counter and numbers.pointer and other.is_zeros and not condition.rank):
        return False
    is_one = test.inputs[1].constant is not None and test.inputs[1].constant == 1
    return (
        bool(is_one) and other.shape in ((), numbers.shape) and test.inputs[0] is counter.inputs[1]
    )


def _is_plain(value: Value) -> bool:
    return value.pointer is not None and value.pointer.axis is None


def _never_negative(call: Call, value: Value) -> list[Value]:
    """Hands a pointer on through an op that changes only negative numbers, as no index is one."""
    assert value.pointer
    if value.pointer.is_certain and not value.absolute:
        return [value]
    return [replace(value, absolute=call.views.aligned(entrywise(call)[0], value))]


def equal(call: Call) -> list[Value]:
    first, second = call.inputs
    if first is not second or first.dtype != tf.bool or first.rank:
        # Shapes that do not broadcast may be an answer here, and no error.
        may_differ = not call.attribute("incompatible_shape_error", True)
        differ = first.shape != second.shape and first.rank and second.rank
        if may_differ and differ and call.op.outputs[0].shape.rank is None:
            raise Unproven
        return entrywise(call)
    # So `tf.recompute_grad` makes its second pass wait for the gradient's first entry.
    gradient = first.before("Cast", "Max", "StridedSlice")
    if gradient.axis is None:
        return entrywise(call)
    inside = call.builder.row(_true_after, call.views.part_as_batch(gradient), sizes=(0,))
    return [Value(tf.bool, (), inside=inside, whole=call.builder.constant(True, tf.bool))]


def _true_after(tensor: tf.Tensor) -> tf.Tensor:
    """Returns True in a way that depends on the data, so that XLA keeps a second pass apart."""
    entry = tf.cast(tf.reduce_max(tf.reshape(tensor, [-1])[:1]), "bool")
    return tf.equal(entry, entry)


def multiply(call: Call) -> list[Value]:
    """Also knows that row numbers times a row's length point into the flattened tensor."""
    for i, (value, factor) in enumerate((call.inputs, call.inputs[::-1])):
        if value.pointer and (column := _unit_column(value, factor)) is not None:
            return _on_pointer(call, i, value.pointer._replace(axis=value.rank - 1, column=column))
        is_scalar = factor.entries is not None and factor.entries.size == 1
        if value.pointer and value.pointer.axis is None and is_scalar:
            (scale,) = call.views.entries(factor).flat
            is_length = scale != 0 and sizes.is_at_least(scale, 0)
            if is_length and not sizes.grows(scale):
                scaled = {
                    k: getattr(value.pointer, k) * scale for k in ("target", "stride", "added")
                }
                return _on_pointer(call, i, value.pointer._replace(**scaled))
    return entrywise(call)


def _unit_column(numbers: Value, factor: Value) -> int | None:
    """Returns the column that a product such as `numbers[:, None] * [1, 0, 0]` puts them into."""
    vector = factor.constant
    is_plain = numbers.pointer and numbers.pointer.axis is None and numbers.dims[-1] == 1
    if not is_plain or vector is None or vector.ndim != 1 or vector.size < 2:
        return None
    return int(vector.argmax()) if vector.min() == 0 and vector.sum() == 1 else None


def _is_zero_column(value: Value, column: int) -> bool:
    """Whether this column of the last axis is zero, looking through tiling and new axes."""
    root = value
    while (call := root.made_by("Tile", "ExpandDims")) and call.inputs[0].rank:
        if call.inputs[0].dims[-1] != root.dims[-1] or root.dims[-1] == 1:
            return False
        root = call.inputs[0]
    if root.entries is not None:
        return root.rank > 0 and root.dims[-1] != 1 and not root.entries[..., column].any()
    packed = root.made_by("Pack")
    if not packed or packed.attribute("axis") % root.rank != root.rank - 1:
        return False
    return len(packed.inputs) > 1 and packed.inputs[column].is_zeros


def add(call: Call) -> list[Value]:
    """Also knows that a pointer stays one if a position within its row is added to it."""
    for i, (value, other) in enumerate((call.inputs, call.inputs[::-1])):
        # On a pair, the position within a row may itself be a row's number.
        if not value.pointer or (
            other.pointer and not other.pointer.stride == 1 != value.pointer.stride
        ):
            continue
        is_column = value.pointer.axis == value.rank - 1 >= other.rank - 1
        if is_column and _is_zero_column(other, value.pointer.column):
            return _on_pointer(call, i, value.pointer)
        if value.pointer.stride != 1:
            return _on_pointer(call, i, _shifted(call, value.pointer, other))
    return entrywise(call)


def _shifted(call: Call, pointer: Pointer, positions: Value) -> Pointer:
    """Returns what becomes of a pointer if these positions within a row are added to it."""
    if (largest := _largest(call, positions)) is not None:
        room = call.counting.at_fixed_rows(
            sizes.as_growing(pointer.stride - 1 - pointer.added - largest)
        )
        if sizes.is_at_least(room, 0):
            return pointer._replace(added=pointer.added + largest)
    return pointer._replace(is_certain=False)


def _largest(call: Call, integers: Value) -> Dim | None:
    """Returns a bound on integers, if the graph shows one and that none of them is negative."""
    if integers.entries is not None:
        *_, last = entries = [0, *integers.entries.flat]
        is_bound = all(sizes.is_at_least(n, 0) and sizes.is_at_least(last - n, 0) for n in entries)
        return last if is_bound else None
    if (length := call.builder.known(("indices into", integers))) is not None:
        return length - 1
    return _largest_result(call, integers.source, integers) if integers.source else None


def _largest_result(call: Call, source: TracedOp, integers: Value) -> Dim | None:
    kind, inputs = source.type, source.inputs
    if kind in ("Reshape", "ExpandDims", "Cast") and inputs[0].dtype in (tf.int32, tf.int64):
        return _largest(call, inputs[0])
    if kind == "TopKV2" and integers is source.results[1]:
        return inputs[0].dims[-1] - 1
    if kind == "Range" and inputs[0].is_zeros and inputs[2].constant == 1:
        return None if inputs[1].entries is None else inputs[1].entries.item() - 1
    if kind in ("Add", "AddV2", "Mul"):
        first, second = (_largest(call, operand) for operand in inputs)
        if first is not None and second is not None:
            return first * second if kind == "Mul" else first + second
    return None


def _on_pointer(call: Call, index: int, pointer: Pointer) -> list[Value]:
    (result,) = entrywise(call, pointers=([index], [pointer]))
    if result.pointer:
        result = replace(result, absolute=call.views.aligned(entrywise(call)[0], result))
    return [result]


def maximum(call: Call) -> list[Value]:
    """Also knows that the gradient of a segment op clips its indices at 0."""
    value, floor = call.inputs
    is_clip = _is_plain(value) and floor.is_zeros and floor.shape in ((), value.shape)
    return _never_negative(call, value) if is_clip else entrywise(call)


def minimum(call: Call) -> list[Value]:
    """Also knows that `bincount` clips its length from both sides, often to the same number."""
    for limit, other in (call.inputs, call.inputs[::-1]):
        floor = other.made_by("Maximum")
        if floor and limit in floor.inputs and limit.dtype.is_integer and other.shape == ():
            return [limit]
    return entrywise(call)


def floor_divide(call: Call) -> list[Value]:
    """Also knows that the gradient of a sparse product divides its indices by ones."""
    value, divisor = call.inputs[0], call.inputs[1].constant
    are_ones = divisor is not None and value.dims[-1:] == divisor.shape and (divisor == 1).all()
    return [value] if value.pointer and are_ones else entrywise(call)


def subtract(call: Call) -> list[Value]:
    first, second = (value.pointer for value in call.inputs)
    is_shifted = first and is_contiguous(first.target) and not any(v.absolute for v in call.inputs)
    if first and is_shifted and first.axis is None and same_pointer(first, second):
        return entrywise(call, pointers=([0, 1], [None]))  # The micro-batch's start cancels.
    if first and first.axis is None and first.stride != 1 and not second:
        return _on_pointer(call, 0, first._replace(is_certain=False))
    return entrywise(call)


RULES = table(
    {
        constant: "Const",
        identity: "Identity IdentityN PlaceholderWithDefault Snapshot StopGradient PreventGradient",
        ensure_shape: "EnsureShape",
        cast: "Cast",
        bias_add: "BiasAdd BiasAddV1",
        select: "Select SelectV2",
        equal: "Equal",
        multiply: "Mul",
        add: "Add AddV2",
        subtract: "Sub",
        floor_divide: "FloorDiv",
        maximum: "Maximum",
        minimum: "Minimum",
        entrywise: """
            Abs Acos Acosh Angle ApproximateEqual Asin Asinh Atan Atan2 Atanh BesselI0 BesselI0e
            BesselI1 BesselI1e BesselJ0 BesselJ1 BesselK0 BesselK0e BesselK1 BesselK1e BesselY0
            BesselY1 Betainc BitwiseAnd BitwiseOr BitwiseXor Bucketize Ceil ClipByValue Complex
            ComplexAbs Conj Cos Cosh Dawsn Digamma Div DivNoNan Elu EluGrad Erf Erfc Erfinv Exp
            Expint Expm1 FakeQuantWithMinMaxArgs FakeQuantWithMinMaxArgsGradient
            FakeQuantWithMinMaxVars Floor FloorMod FresnelCos FresnelSin Greater
            GreaterEqual Igamma IgammaGradA Igammac Imag Inv InvGrad Invert IsFinite IsInf IsNan
            LeakyRelu LeakyReluGrad LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot
            LogicalOr Mod MulNoNan Ndtri Neg NextAfter NotEqual Polygamma
            PopulationCount Pow RandomGammaGrad Real RealDiv Reciprocal ReciprocalGrad Relu Relu6
            Relu6Grad ReluGrad RightShift Rint Round Rsqrt RsqrtGrad Selu SeluGrad Sigmoid
            SigmoidGrad Sign Sin Sinh Softplus SoftplusGrad Softsign SoftsignGrad Spence Sqrt
            SqrtGrad Square SquaredDifference Tan Tanh TanhGrad TruncateDiv TruncateMod Xdivy
            Xlog1py Xlogy Zeta

            AsString DecodeBase64 EncodeBase64 RegexFullMatch RegexReplace StaticRegexFullMatch
            StaticRegexReplace StringJoin StringLength StringLower StringStrip StringToHashBucket
            StringToHashBucketFast StringToHashBucketStrong StringToNumber StringUpper Substr
            UnicodeScript UnicodeTranscode""",
    }
)
