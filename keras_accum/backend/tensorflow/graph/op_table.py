"""The ops that are linear, and in which of their inputs."""

from collections.abc import Sequence

# Linear in all their float inputs together.
SUMS = frozenset(
    [
        "Add",
        "AddN",
        "AddV2",
        "Sub",
        "BiasAdd",
        "ConcatV2",
        "Pack",
        "Select",
        "SelectV2",
        "DynamicStitch",
        "TensorScatterAdd",
        "TensorScatterSub",
        "TensorScatterUpdate",
        "Identity",
        "Cast",
        "Neg",
        "Reshape",
        "ExpandDims",
        "Squeeze",
        "Transpose",
        "Unpack",
        "Split",
        "SplitV",
        "Slice",
        "StridedSlice",
        "StridedSliceGrad",
        "Pad",
        "MirrorPad",
        "Tile",
        "BroadcastTo",
        "Fill",
        "ReverseV2",
        "GatherV2",
        "GatherNd",
        "ScatterNd",
        "Sum",
        "Mean",
        "BiasAddGrad",
        "UnsortedSegmentSum",
        "Cumsum",
        "DiagPart",
        "MatrixDiagPartV3",
        "MatrixDiagV3",
        "MatrixBandPart",
        "AvgPool",
        "SpaceToBatchND",
        "BatchToSpaceND",
        "CheckNumerics",
        "EnsureShape",
    ]
)
# Linear in each float input, while the others stay as they are.
PRODUCTS = frozenset(["Mul", "MulNoNan", "MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"])
# Linear in their first input.
QUOTIENTS = frozenset({"RealDiv", "DivNoNan", "Div", "Xdivy"})
# They hand on what they are given, within lists or through a `while` that a gradient made.
CARRIERS = frozenset(
    [
        "OptionalFromValue",
        "OptionalGetValue",
        "TensorListFromTensor",
        "TensorListGetItem",
        "TensorListSetItem",
        "TensorListStack",
        "IdentityN",
        "EagerPyFunc",
    ]
)


def is_linear(kind: str, varying: Sequence[bool], is_zeros: Sequence[bool]) -> bool:
    """Whether the op is linear in those of its float inputs that vary."""
    if kind in SUMS:
        return all(a or b for a, b in zip(varying, is_zeros, strict=True))
    if kind in QUOTIENTS:
        return list(varying) == [True, False]
    return kind in PRODUCTS and sum(varying) == 1
