"""Works out ops on sizes while planning, so that rules can see what a shape argument holds."""

import functools
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import tensorflow as tf

from keras_accum._support.aliases import Function
from keras_accum.backend.tensorflow.classify.call import Call
from keras_accum.backend.tensorflow.classify.values import Value, entries_array
from keras_accum.backend.tensorflow.classify.views import MOST_ENTRIES
from keras_accum.backend.tensorflow.runtime import tf_internals
from keras_accum.plan import sizes
from keras_accum.plan.errors import Unproven
from keras_accum.plan.sizes import Dim

_INTEGERS = (tf.int32, tf.int64)
# Ops that only move entries about, and the inputs that those come from.
_MOVES: dict[str, slice] = {
    **dict.fromkeys(("BroadcastTo", "ExpandDims", "Reshape", "Squeeze", "Transpose"), slice(0, 1)),
    **dict.fromkeys(("GatherV2", "Slice", "SplitV", "StridedSlice", "Unpack"), slice(0, 1)),
    **dict.fromkeys(("Pad", "ReverseV2", "Roll", "Tile"), slice(0, 1)),
    **dict.fromkeys(("Fill", "Split", "ScatterNd"), slice(1, 2)),
    "ConcatV2": slice(0, -1),
    "Pack": slice(None),
    "PadV2": slice(0, 3, 2),
    "TensorScatterUpdate": slice(0, 3, 2),
    "TensorStridedSliceUpdate": slice(0, 5, 4),
}
_REDUCTIONS = {"Prod": "Mul", "Sum": "AddV2", "Max": "Maximum", "Min": "Minimum"}
_REDUCTIONS |= {"All": "LogicalAnd", "Any": "LogicalOr"}


def fold(call: Call) -> list[Value] | None:
    """Returns the op's results as sizes, or None if they cannot be worked out while planning."""
    outputs = call.op.outputs
    if call.type not in _FOLDED or any(
        (t.shape.num_elements() or 0) > MOST_ENTRIES for t in outputs
    ):
        return None
    if call.type == "Select" and 0 < call.inputs[0].rank < call.inputs[1].rank:
        return None  # Its condition is for the first axis, and not broadcast.
    try:
        results = _results(call, _as_sizes(call))
    except (Unproven, tf.errors.OpError):  # The latter in a branch that is never taken.
        return None
    if any(array.size > MOST_ENTRIES for array in results):
        return None
    pairs = zip(results, outputs, strict=True)
    return [call.views.of_entries(array, tensor.dtype, call) for array, tensor in pairs]


def _as_sizes(call: Call) -> list[np.ndarray]:
    """Returns the entries of each input. Only what may become a shape is given new symbols."""
    # A random crop takes its offsets modulo what is left over, which for the rows is 1.
    is_offset = call.type == "FloorMod" and call.inputs[1].entries is not None
    may_be_shape = call.type in ("Pack", "ConcatV2") or is_offset
    is_known = all(value.entries is not None for value in call.inputs)
    if not (is_known or (may_be_shape and call.op.outputs[0].dtype in _INTEGERS)):
        raise Unproven
    return list(map(call.views.entries, call.inputs))


def _results(call: Call, arrays: list[np.ndarray]) -> list[np.ndarray]:
    is_exact = all(t.dtype in (*_INTEGERS, tf.bool) for t in [*call.op.inputs, *call.op.outputs])
    if not is_exact and not _keeps_counts(call):
        raise Unproven
    if call.type == "DynamicStitch":
        return _moved(call, arrays, slice(len(arrays) // 2, None))
    if call.type in _MOVES:
        return _moved(call, arrays, _MOVES[call.type])
    if is_exact and not any(sizes.symbols_of(array.flat) for array in arrays):
        return _evaluated(call, arrays)
    if call.type in _REDUCTIONS and arrays[0].size:
        combine = np.frompyfunc(functools.partial(_entry, call, _REDUCTIONS[call.type]), 2, 1)
        axes, result = call.axes(1, arrays[0].ndim), arrays[0]
        for axis in axes:
            result = combine.reduce(result, axis, keepdims=True)
        return [result if call.attribute("keep_dims") else result.squeeze(tuple(axes))]
    if call.type in _SIMPLER:
        function = np.frompyfunc(functools.partial(_entry, call, call.type), len(arrays), 1)
        return [entries_array(function(*arrays))]
    raise Unproven


def _keeps_counts(call: Call) -> bool:
    """Whether the op casts or multiplies counts, which stay counts as floats."""
    dtypes = {tensor.dtype for tensor in [*call.op.inputs, *call.op.outputs]}
    if call.type == "Cast" and call.op.outputs[0].dtype.is_integer:
        return False
    return call.type in ("Cast", "Mul") and dtypes <= {*_INTEGERS, tf.float32, tf.float64}


def _moved(call: Call, arrays: list[np.ndarray], sources: slice) -> list[np.ndarray]:
    """Runs the op on the entries' numbers in a list."""
    if call.op.outputs[0].dtype == tf.bool:
        sources = slice(0)
    entries: list[Dim] = [0]  # What ops pad with.
    coded = list(arrays)
    for i in range(len(arrays))[sources]:
        numbers = len(entries) + np.arange(arrays[i].size)
        coded[i] = numbers.reshape(arrays[i].shape)
        entries += arrays[i].flat
    if any(sizes.symbols_of(array.flat) for array in coded):
        raise Unproven
    if call.type == "ScatterNd" and coded[0].ndim:  # It adds up what comes to one place.
        targets = [tuple(target) for target in coded[0].reshape(-1, coded[0].shape[-1])]
        if len(set(targets)) < len(targets):
            raise Unproven
    results, table = _evaluated(call, coded), entries_array(entries)
    if len(entries) == 1:
        return results
    return [entries_array(table[result.astype(int).ravel()], result.shape) for result in results]


_known: dict[Hashable, list[np.ndarray]] = {}


def _evaluated(call: Call, arrays: list[np.ndarray]) -> list[np.ndarray]:
    op = call.op
    key = call.signature, *((array.shape, *map(int, array.flat)) for array in arrays)
    if key not in _known:
        typed = [a.astype(t.dtype.as_numpy_dtype) for a, t in zip(arrays, op.inputs, strict=True)]
        results = tf_internals.run_eagerly(op, typed)
        _known[key] = [np.asarray(result).astype("int64").astype(object) for result in results]
    return _known[key]


def _entry(call: Call, kind: str, *dims: Dim) -> Dim:
    """Returns one entry of the result: a polynomial if that is sure to be right, or a symbol."""
    if not sizes.symbols_of(dims) and kind in _CONSTANTS:
        return int(_CONSTANTS[kind](*dims))
    are_sizes = all(symbol.is_size for symbol in sizes.symbols_of(dims))
    if _may_simplify(call, kind, dims, are_sizes) and (result := _SIMPLER[kind](*dims)) is not None:
        return result
    dtype, target = call.op.inputs[-1 if kind == call.type else 0].dtype, call.op.outputs[0].dtype
    is_size = are_sizes and kind not in ("Mul", "Neg", "Sub")
    is_size = is_size and all(sizes.is_at_least(dim, 0) for dim in dims)
    function = functools.partial(_at_run_time, kind, target)
    return call.counting.derived((kind, target), function, dims, dtype, is_size=is_size)


def _may_simplify(call: Call, kind: str, dims: Sequence[Dim], are_sizes: bool) -> bool:
    """Whether the op may be worked out as a polynomial. Numbers that can overflow may not."""
    if kind == "Cast" and call.op.outputs[0].dtype == tf.bool:
        return False
    # Nothing is so long that it would take such a factor to count it. A hash does, and overflows.
    if call.type == "Mul" and _may_overflow(*dims):
        return False
    is_zero = kind == "FloorMod" and dims[1] == 1
    return are_sizes or is_zero or kind.startswith(("Select", "Logical"))


def _at_run_time(kind: str, target: tf.DType, *tensors: tf.Tensor) -> tf.Tensor:
    if kind == "Cast":
        return tf.cast(tensors[0], target)
    if kind.startswith("Select"):
        return tf.where(tf.cast(tensors[0], "bool"), *tensors[1:])
    return getattr(tf.raw_ops, kind)(**dict(zip("xy", tensors, strict=False)))


def _may_overflow(first: Dim, second: Dim) -> bool:
    constants = [abs(dim) for dim in (first, second) if isinstance(dim, int)]
    factors = map(abs, sizes.terms_of(first * second).values())
    return max(constants, default=0) >= 2**24 or max(factors) >= 2**31


def _at_least(first: Dim, second: Dim) -> int | None:
    """Returns 1 if `first >= second` for every batch, 0 if for none, and else None."""
    first, second = sizes.as_growing(first), sizes.as_growing(second)
    if (bound := sizes.least(first - second)) is not None and bound >= 0:
        return 1
    return 0 if (sizes.least(second - first) or 0) > 0 else None


def _equal(first: Dim, second: Dim) -> int | None:
    if sizes.as_growing(first) == sizes.as_growing(second):
        return 1
    return 0 if 0 in (_at_least(first, second), _at_least(second, first)) else None


def _not(answer: int | None) -> int | None:
    return None if answer is None else 1 - answer


def _larger(first: Dim, second: Dim, sign: int) -> Dim | None:
    for ours, theirs in ((first, second), (second, first)):
        if _at_least(sign * ours, sign * theirs):
            return ours
    return None


def _logical(first: Dim, second: Dim, decisive: int) -> Dim | None:
    if decisive in (first, second):
        return decisive
    return second if isinstance(first, int) else first if isinstance(second, int) else None


def _selected(condition: Dim, first: Dim, second: Dim) -> Dim | None:
    if isinstance(condition, int):
        return first if condition else second
    return first if first == second else None


_CONSTANTS: dict[str, Function] = {
    "FloorDiv": lambda a, b: a // b if b else 0,
    "FloorMod": lambda a, b: a % b if b else 0,
    "LogicalNot": lambda a: not a,
    "Abs": abs,
}
# The ops that work entry by entry. Each gives its result as a size if it can, and else None.
_SIMPLER: dict[str, Callable[..., Dim | None]] = {
    "Add": lambda a, b: a + b,
    "AddV2": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Neg": lambda a: -a,
    "Abs": lambda a: a if _at_least(a, 0) else None,
    "Cast": lambda a: a,
    "FloorDiv": sizes.quotient,
    "FloorMod": lambda a, b: None if sizes.quotient(a, b) is None else 0,
    "Maximum": lambda a, b: _larger(a, b, 1),
    "Minimum": lambda a, b: _larger(a, b, -1),
    "Equal": _equal,
    "NotEqual": lambda a, b: _not(_equal(a, b)),
    "GreaterEqual": _at_least,
    "LessEqual": lambda a, b: _at_least(b, a),
    "Less": lambda a, b: _not(_at_least(a, b)),
    "Greater": lambda a, b: _not(_at_least(b, a)),
    "LogicalNot": lambda *_: None,
    "LogicalAnd": lambda a, b: _logical(a, b, 0),
    "LogicalOr": lambda a, b: _logical(a, b, 1),
    "Select": _selected,
    "SelectV2": _selected,
}


# These are folded only where all of their inputs are constants.
_ON_CONSTANTS = {"Cumprod", "Cumsum", "InvertPermutation", "ListDiff", "OneHot", "OnesLike", "Pow"}
_ON_CONSTANTS |= {"Range", "Sign", "TopKV2", "Unique", "Where", "ZerosLike"}
_FOLDED = {*_MOVES, *_REDUCTIONS, *_SIMPLER, *_ON_CONSTANTS, "DynamicStitch"}
