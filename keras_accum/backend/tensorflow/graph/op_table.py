"""What TensorFlow's ops are like, by their type. What each does with rows is in its rule."""

from collections.abc import Sequence

import tensorflow as tf


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Functions and effects

# They call one of several functions. Under XLA, an intermediate that the first of those lacks is
# declared with a length of 0 in place of each unknown one.
BRANCHING = _ops("If StatelessIf StatefulIf Case StatelessCase StatefulCase")
# They call functions that are part of the graph.
CALLING = BRANCHING | _ops(
    "While StatelessWhile StatefulWhile PartitionedCall StatefulPartitionedCall For"
)
# They call Python, whose code no graph shows.
PYTHON = _ops("PyFunc PyFuncStateless EagerPyFunc")
# They are there to fail on bad data.
CHECKS = _ops("Assert CheckNumerics")
# No data can make them fail.
INFALLIBLE = _ops("Const Placeholder ReadVariableOp")
# They may fail on a tensor without entries.
NEEDING_ENTRIES = _ops(
    """CTCLoss CTCLossV2 ScatterNd TensorScatterAdd TensorScatterSub TensorScatterMax
    TensorScatterMin TensorScatterUpdate"""
)
LOOKUPS = _ops("LookupTableFindV2 LookupTableSizeV2 LookupTableExportV2")
# TensorFlow may call them stateful, but they change nothing by themselves.
WITHOUT_EFFECT = CALLING | CHECKS | LOOKUPS | _ops("Identity Empty")

# Linearity

# They are linear in all of their float inputs together.
LINEAR = _ops(
    """Add AddN AddV2 Sub BiasAdd ConcatV2 Pack Select SelectV2 DynamicStitch TensorScatterAdd
    TensorScatterSub TensorScatterUpdate Identity Cast Neg Reshape ExpandDims Squeeze Transpose
    Unpack Split SplitV Slice StridedSlice StridedSliceGrad Pad MirrorPad Tile BroadcastTo Fill
    ReverseV2 GatherV2 GatherNd ScatterNd Sum Mean BiasAddGrad UnsortedSegmentSum Cumsum DiagPart
    MatrixDiagPartV3 MatrixDiagV3 MatrixBandPart AvgPool SpaceToBatchND BatchToSpaceND CheckNumerics
    EnsureShape"""
)
# They are linear in each float input while the others stay as they are.
PRODUCTS = _ops("Mul MulNoNan MatMul BatchMatMulV2 BatchMatMulV3 Einsum")
# They are linear in their first input.
QUOTIENTS = _ops("RealDiv DivNoNan Div Xdivy")
# They are linear in the gradient that they take, which is their first float input or their second.
GRADIENT_FIRST = _ops(
    """ReluGrad Relu6Grad LeakyReluGrad EluGrad SeluGrad SoftplusGrad SoftsignGrad MirrorPadGrad
    ResizeBilinearGrad ResizeBicubicGrad ResizeNearestNeighborGrad AvgPoolGrad AvgPool3DGrad"""
)
GRADIENT_SECOND = _ops("TanhGrad SigmoidGrad SqrtGrad RsqrtGrad ReciprocalGrad InvGrad")

# Numbers

COMPARISONS = _ops("Equal NotEqual Greater GreaterEqual Less LessEqual")
# Each entry of their result has the digits of an entry of their input.
WITHOUT_ROUNDING = _ops("Reshape ExpandDims Squeeze Transpose Neg Abs Cast Max Min")

# Shapes

# They give their input's memory another shape, and do no work.
VIEWS = _ops("Reshape ExpandDims Squeeze Bitcast")
# They look only at their input's shape, and so do not keep it in memory.
READING_SHAPES = _ops("Shape ShapeN Size Rank ZerosLike OnesLike")
# On a CPU, each takes a workspace of a fixed size, however few rows it has.
WITH_WORKSPACE = _ops(
    "Conv2DBackpropInput Conv2DBackpropFilter Conv3DBackpropInputV2 Conv3DBackpropFilterV2"
)
# They write their result over an input that nothing else needs.
IN_PLACE = _ops("Mul SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
# The data decides how many entries their result has.
SELECTING = _ops(
    """Where Unique UniqueV2 UniqueWithCounts UniqueWithCountsV2 DynamicPartition ListDiff
    NonMaxSuppression NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4
    NonMaxSuppressionV5 NonMaxSuppressionWithOverlaps"""
)
# A count that passes through them is still that count, or a shape that holds it.
SHAPE_ARITHMETIC = _ops(
    """Identity Cast Pack ConcatV2 StridedSlice Reshape ExpandDims Squeeze AddV2 Sub Mul FloorDiv
    Maximum Minimum"""
)
# What ops call those of their inputs that give a shape, or a stretch of an axis.
SHAPE_ARGUMENTS = _ops(
    """shape dims size sizes size_splits multiples begin end limit num_segments num_elements depth
    element_shape output_shape input_sizes orig_input_shape dense_shape a_shape paddings s0 s1
    image_size num_rows num_cols leading_dims repeats"""
)


def is_linear(kind: str, varying: Sequence[bool], is_zeros: Sequence[bool]) -> bool:
    """Whether an op of this type is linear in those of its float inputs that vary."""
    if kind in LINEAR:
        return all(a or b for a, b in zip(varying, is_zeros, strict=True))
    if kind in QUOTIENTS | GRADIENT_FIRST | GRADIENT_SECOND:
        return sum(varying) == 1 and varying[kind in GRADIENT_SECOND]
    return kind in PRODUCTS and sum(varying) == 1


def draws(op: tf.Operation) -> bool:
    """Whether the op draws numbers from a generator of its own, as those of `tf.random` do."""
    attributes = op.node_def.attr if op.op_def.is_stateful else {}
    # cuDNN's recurrent ops take seeds, but draw only for their dropout.
    return "seed2" in attributes and (
        not op.type.startswith("Cudnn") or attributes["dropout"].f > 0
    )
