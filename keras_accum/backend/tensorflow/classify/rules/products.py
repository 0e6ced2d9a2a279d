"""Matrix products and linear algebra. A product over the rows, as for a gradient, is a meet."""

import tensorflow as tf

from keras_accum.backend.tensorflow.classify.axes import by_axes, right_aligned
from keras_accum.backend.tensorflow.classify.call import Call
from keras_accum.backend.tensorflow.classify.notation import table
from keras_accum.backend.tensorflow.classify.values import Value
from keras_accum.backend.tensorflow.graph.traced_ops import Substitute


def matmul(call: Call) -> list[Value]:
    flags = ("transpose_a", "transpose_b") if "Batch" not in call.type else ("adj_x", "adj_y")
    inputs = [
        [*right_aligned(value.rank - 2), *(pair[::-1] if call.attribute(flag) else pair)]
        for value, pair, flag in zip(call.inputs, ("IK", "KJ"), flags, strict=True)
    ]
    output = [*max(inputs, key=len)[:-2], "I", "J"]
    return by_axes(call, inputs, [output], way="Sum", is_heavy=True)


def einsum(call: Call) -> list[Value]:
    before, after = call.attribute("equation").decode().split("->")

    def names(text: str, rank: int) -> list[int]:
        head, dots, tail = text.partition("...")
        middle = right_aligned(rank - len(head + tail)) if dots else []
        return [*map(ord, head), *middle, *map(ord, tail)]

    pairs = zip(before.split(","), call.inputs, strict=True)
    inputs = [names(text, value.rank) for text, value in pairs]
    loop = max(sum(name < 0 for name in axes) for axes in inputs)
    output = names(after, len(after.replace("...", "")) + loop)
    return by_axes(call, inputs, [output], way="Sum", is_heavy=True)


def diagonal_part(call: Call) -> list[Value]:
    loop = right_aligned(call.inputs[0].rank - 2)
    rows, columns = call.inputs[0].dims[-2:]
    is_main = rows == columns and (len(call.inputs) == 1 or call.inputs[1].is_zeros)
    output = [*loop, "d"] if is_main else [*loop, *[None] * (call.rank() - len(loop))]
    return by_axes(call, [[*loop, None, None]], [output], lengths={"d": rows})


def diagonal(call: Call) -> list[Value]:
    """Cuts the axes ahead of the matrix. Several diagonals come with one more axis."""
    loop = right_aligned(call.rank() - 2)
    inputs = [[*loop, *[None] * (value.rank - len(loop))] for value in call.inputs]
    if "Set" in call.type:
        return by_axes(call, [[*loop, "m", "n"], inputs[1]], [[*loop, "m", "n"]])
    # The op cannot be built on an unknown length, and a plan's graph infers less than the trace.
    copy, shape = call.copy, call.op.inputs[0].shape
    shape = [None if i == call.inputs[0].axis else dim for i, dim in enumerate(shape)]
    call.copy = Substitute(lambda entries, *rest: copy(tf.ensure_shape(entries, shape), *rest))
    return by_axes(call, inputs[:1], [[*loop, None, None]])


def svd(call: Call) -> list[Value]:
    """Ignores the results that were not asked for, which are empty and unused."""
    loop = right_aligned(call.inputs[0].rank - 2)
    if call.attribute("compute_uv", call.attribute("compute_v")):
        outputs = [[*loop, None], *[[*loop, None, None]] * (len(call.op.outputs) - 1)]
        return by_axes(call, [[*loop, None, None]], outputs)
    with call.only_result(0):
        values = by_axes(call, [[*loop, None, None]], [[*loop, None]])
    return values * len(call.op.outputs)


RULES = table(
    {
        matmul: "MatMul SparseMatMul BatchMatMul BatchMatMulV2 BatchMatMulV3",
        einsum: "Einsum",
        diagonal_part: "MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3",
        diagonal: """MatrixDiag MatrixDiagV2 MatrixDiagV3 MatrixSetDiag MatrixSetDiagV2
            MatrixSetDiagV3""",
        svd: "Svd SelfAdjointEigV2 Eig",
        "...mn -> ...mn": """Cholesky CholeskyGrad MatrixInverse MatrixLogarithm MatrixSquareRoot
            MatrixExponential""",
        "...mn - -> ...mn": "MatrixBandPart",
        "...__ -> ...": "MatrixDeterminant LogMatrixDeterminant",
        "...__ -> ...__": "Qr",
        "...mn -> ...mn ...m": "Lu",
        "...__ ...mk -> ...mk": """MatrixSolve MatrixTriangularSolve BandedTriangularSolve
            TridiagonalSolve""",
        "..._n ..._k - -> ...nk": "MatrixSolveLs",
        "...__ ...__ ...__ ...mn -> ...mn": "TridiagonalMatMul",
        "...c -> ...c": "Cross FFT IFFT",
        "...bc -> ...bc": "FFT2D IFFT2D",
        "...abc -> ...abc": "FFT3D IFFT3D",
        "..._ - -> ..._": "RFFT IRFFT",
        "...__ - -> ...__": "RFFT2D IRFFT2D",
        "...___ - -> ...___": "RFFT3D IRFFT3D",
    }
)
