"""Ops that take a pair as a whole matrix: a softmax along either axis, diagonals and bands.

On a pair they are written out as reductions and comparisons, which can be cut along either axis.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace

import tensorflow as tf

from keras_accum._support.aliases import Function
from keras_accum.backend.tensorflow.classify import pairs
from keras_accum.backend.tensorflow.classify.call import Call, Rule
from keras_accum.backend.tensorflow.classify.endings import run_whole
from keras_accum.backend.tensorflow.classify.values import Pair, Value
from keras_accum.backend.tensorflow.graph.totals import wide
from keras_accum.plan import sizes


def _shifted(logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns the logits less their maximum, the powers of those, and the sum of the powers."""
    logits = tf.cast(logits, wide(logits.dtype))
    shifted = logits - tf.reduce_max(logits, -1, keepdims=True)
    powers = tf.exp(shifted)
    return shifted, powers, tf.reduce_sum(powers, -1, keepdims=True)


def _softmax(logits: tf.Tensor) -> tf.Tensor:
    _, powers, total = _shifted(logits)
    return tf.cast(powers / total, logits.dtype)


def _log_softmax(logits: tf.Tensor) -> tf.Tensor:
    shifted, _, total = _shifted(logits)
    return tf.cast(shifted - tf.math.log(total), logits.dtype)


def _cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
    """Returns the loss and its gradient, as TensorFlow's op does."""
    loss = -tf.reduce_sum(labels * _log_softmax(logits), -1)
    return [loss, _softmax(logits) - labels]


def _sparse_cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
    classes = tf.shape(logits, labels.dtype)[1]
    is_valid = tf.reduce_all((labels >= 0) & (labels < classes))
    tf.raw_ops.Assert(condition=is_valid, data=["A label lies outside the range of classes."])
    is_label = tf.equal(labels[:, None], tf.range(classes)[None])
    shifted, _, total = _shifted(logits)
    loss = tf.math.log(total[:, 0]) - tf.reduce_sum(_only(is_label, shifted), -1)
    return [tf.cast(loss, logits.dtype), _softmax(logits) - tf.cast(is_label, logits.dtype)]


def _only(mask: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.where(mask, values, tf.zeros((), values.dtype))


def _indices(matrix: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    shape = tf.shape(matrix)
    return tf.range(shape[-2])[:, None], tf.range(shape[-1])[None]


def _band(matrix: tf.Tensor, lower: tf.Tensor, upper: tf.Tensor) -> tf.Tensor:
    below = tf.cast(tf.subtract(*_indices(matrix)), lower.dtype)
    return _only(((lower < 0) | (below <= lower)) & ((upper < 0) | (-below <= upper)), matrix)


def _diagonal_of(matrix: tf.Tensor) -> tf.Tensor:
    total = tf.reduce_any if matrix.dtype.is_bool else tf.reduce_sum
    return total(_only(tf.equal(*_indices(matrix)), matrix), -1)


def _with_diagonal(matrix: tf.Tensor, diagonal: tf.Tensor) -> tf.Tensor:
    numbers = tf.range(tf.shape(diagonal)[-1])
    return tf.where(tf.equal(numbers[:, None], numbers[None]), diagonal[..., None], matrix)


def _on_pair(function: Function) -> Callable[[Call], list[Value] | None]:
    def rule(call: Call) -> list[Value] | None:
        is_pair = pairs.may_cut(call) and any(map(Pair.of, call.inputs))
        return pairs.rewritten(call, function, call.inputs) if is_pair else None

    return rule


def _is_main(call: Call, matrix: Value, offset: int) -> bool:
    """Whether the op is about the main diagonal of a square pair. Input `offset` may say which."""
    is_square = matrix.rank >= 2 and call.counting.are_equal(*matrix.dims[-2:])
    is_main = all(value.is_zeros for value in call.inputs[offset : offset + 1])
    return is_square and is_main and pairs.may_cut(call) and bool(Pair.of(matrix))


def _take_diagonal(call: Call) -> list[Value] | None:
    matrix = call.inputs[0]
    is_main = _is_main(call, matrix, 1) and (call.type != "DiagPart" or matrix.rank == 2)
    return pairs.rewritten(call, _diagonal_of, [matrix]) if is_main else None


def _set_diagonal(call: Call) -> list[Value] | None:
    is_main = _is_main(call, call.inputs[0], 2)
    return pairs.rewritten(call, _with_diagonal, call.inputs[:2]) if is_main else None


def _make_diagonal(call: Call) -> list[Value] | None:
    """Makes a pair of `eye`, or of the gradient of a diagonal."""
    diagonal, *rest = call.inputs
    if call.type == "Diag" and diagonal.rank != 1:
        return None
    length = call.counting.as_rows(diagonal.dims[-1]) or diagonal.dims[-1]
    if not pairs.is_large(call, [*diagonal.dims[:-1], length, length]):
        return None
    if not diagonal.has_rows and sizes.segments_of(length):
        diagonal = call.views.share_out(replace(diagonal, shape=(*diagonal.dims[:-1], length)))
    if not rest:
        return pairs.rewritten(call, lambda d: _with_diagonal(tf.zeros((), d.dtype), d), [diagonal])
    given = [*call.sizes(2), *call.sizes(3)]
    is_square = all(dim == -1 or call.counting.are_equal(dim, length) for dim in given)
    if not (is_square and rest[0].is_zeros):
        return None
    return pairs.rewritten(call, _with_diagonal, [rest[3], diagonal])


_REWRITES = {
    _on_pair(_softmax): "Softmax",
    _on_pair(_log_softmax): "LogSoftmax",
    _on_pair(_cross_entropy): "SoftmaxCrossEntropyWithLogits",
    _on_pair(_sparse_cross_entropy): "SparseSoftmaxCrossEntropyWithLogits",
    _on_pair(_band): "MatrixBandPart",
    _take_diagonal: "DiagPart MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3",
    _set_diagonal: "MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3",
    _make_diagonal: "Diag MatrixDiag MatrixDiagV2 MatrixDiagV3",
}


def ahead_of(rules: Mapping[str, Rule]) -> dict[str, Rule]:
    """Returns rules that take pairs, and leave all other tensors to the given ones."""

    def either(
        rewrite: Callable[[Call], list[Value] | None], usual: Rule, call: Call
    ) -> list[Value]:
        return rewrite(call) or usual(call)

    return {
        kind: functools.partial(either, rewrite, rules.get(kind, run_whole))
        for rewrite, kinds in _REWRITES.items()
        for kind in kinds.split()
    }
