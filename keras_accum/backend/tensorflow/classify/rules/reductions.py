"""Ops that reduce axes. Over the rows they are meets."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from keras_accum.backend.tensorflow.classify.axes import Names, by_axes
from keras_accum.backend.tensorflow.classify.call import Call
from keras_accum.backend.tensorflow.classify.counting import AS_BATCH, WHOLE
from keras_accum.backend.tensorflow.classify.notation import table
from keras_accum.backend.tensorflow.classify.rules.shapes import was_broadcast
from keras_accum.backend.tensorflow.classify.values import Shape, Value
from keras_accum.backend.tensorflow.graph.totals import Pooled, Reduced, wide
from keras_accum.plan import sizes
from keras_accum.plan.errors import Unproven
from keras_accum.plan.nodes import Port

_WAYS = {"Sum", "Prod", "Max", "Min", "All", "Any"}


def reduce(call: Call) -> list[Value]:
    value = call.inputs[0]
    if call.type == "Sum" and call.inputs[1].constant is None:
        return _unbroadcast(call)
    axes = call.axes(1, value.rank)
    if not axes and call.type != "EuclideanNorm":
        return [value]
    names = range(value.rank)
    keeps = call.attribute("keep_dims")
    output = ["r" if i in axes else i for i in names if keeps or i not in axes]
    way = call.type if call.type in _WAYS else None
    meet = functools.partial(_mean, call, axes) if call.type == "Mean" else None
    return by_axes(call, [names], [output], lengths={"r": 1}, way=way, meet=meet)


def _unbroadcast(call: Call) -> list[Value]:
    """Cuts the gradient of a broadcast, where only a run can tell which axes were stretched."""
    axes = call.inputs[1]
    source = axes.made_by("BroadcastGradientArgs")
    if not source or not call.attribute("keep_dims"):
        raise Unproven
    answers = was_broadcast(call.views, source, source.results.index(axes))
    names = [f"u{i}" if answer is None else i for i, (_, answer) in enumerate(answers)]
    output = [
        name if answer is False else f"r{name}"
        for name, (_, answer) in zip(names, answers, strict=True)
    ]
    lengths = {n: dim for n, (dim, _) in zip(output, answers, strict=True) if isinstance(n, str)}
    return by_axes(call, [names], [output], lengths=lengths, way="Sum")


def _sum(tensor: tf.Tensor, axes: Sequence[int], keeps: bool) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(tensor, wide(tensor.dtype)), axes, keepdims=keeps)


def _mean(call: Call, axes: list[int], ports: list[Port], shape: Shape) -> list[Value]:
    value, builder, dtype = call.inputs[0], call.builder, call.inputs[0].dtype
    count = sizes.product(value.dims[axis] for axis in axes)
    result = Value(dtype, tuple(shape), source=call)
    if variance := _variance(call, axes, result):
        return [variance]
    summed = functools.partial(_sum, axes=axes, keeps=call.attribute("keep_dims"))
    part = builder.row(summed, ports[0], work=value.bytes())
    total = builder.meet(Reduced("Sum", wide(dtype), result.static_shape() or ()), part)

    def divide(total: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        count = tf.cast(count, total.dtype)
        return tf.truncatediv(total, count) if dtype.is_integer else tf.cast(total / count, dtype)

    whole = builder.once(divide, total, call.counting.of(count, WHOLE))
    return [call.views.share_out(replace(result, whole=whole))]


def _variance(call: Call, axes: list[int], result: Value) -> Value | None:
    """Computes `mean((x - mean(x))**2)` by merging moments, which saves a second loop."""
    squares = call.inputs[0].made_by("SquaredDifference")
    if not squares or not (mean := squares.inputs[1].made_by("Mean")):
        return None
    if mean.inputs[0] is not squares.inputs[0] or not mean.attribute("keep_dims"):
        return None
    x, builder, shape = mean.inputs[0], call.builder, result.static_shape() or []
    is_wide = x.dtype in (tf.float32, tf.float64)
    if sorted(mean.axes(1, x.rank)) != sorted(axes) or None in shape or not is_wide:
        return None

    def moments(x: tf.Tensor, count: tf.Tensor) -> list[tf.Tensor]:
        center = tf.reduce_sum(x, axes, keepdims=True) / tf.cast(count, x.dtype)
        spread = tf.reduce_mean(tf.math.squared_difference(x, center), axes)
        return [tf.fill([width], count), tf.reshape(center, [-1]), tf.reshape(spread, [-1])]

    width = sizes.product(result.dims)
    count = call.counting.of(sizes.product(x.dims[axis] for axis in axes), AS_BATCH)
    node = builder.row(moments, call.views.part(x), count, outputs=3, work=3 * x.bytes()).node
    pooled = builder.meet(Pooled((3, width)), *(Port(node, i) for i in range(3)))

    def variance(moments: tf.Tensor) -> tf.Tensor:
        """Returns the pooled variance. For no rows at all it is NaN, as their mean is."""
        return tf.reshape(tf.cast(moments[2] * (moments[0] / moments[0]), x.dtype), shape)

    return replace(result, whole=builder.once(variance, pooled))


def arg_extreme(call: Call) -> list[Value]:
    names = range(call.inputs[0].rank)
    (axis,) = call.axes(1, len(names))
    return by_axes(call, [names], [[i for i in names if i != axis]])


def top_k(call: Call) -> list[Value]:
    names = list(range(call.inputs[0].rank - 1))
    return by_axes(call, [[*names, None]], [[*names, "k"]] * 2, lengths={"k": call.sizes(1)[0]})


def bias_add_grad(call: Call) -> list[Value]:
    names = range(call.inputs[0].rank)
    channels = names[1 if call.attribute("data_format") == b"NCHW" else -1]
    return by_axes(call, [names], [[channels]], way="Sum")


def bincount(call: Call) -> list[Value]:
    values, _, weights = call.inputs
    length = call.sizes(1)[0]
    names: Names = list(range(values.rank))
    inputs = [names, None, None if weights.shape == (0,) else names]
    if call.type == "DenseBincount" and values.rank == 2:
        inputs = [axes and [0, None] for axes in inputs]
        return by_axes(call, inputs, [[0, "n"]], lengths={"n": length})
    way = "Max" if call.attribute("binary_output") else "Sum"
    return by_axes(call, inputs, [["n"]], lengths={"n": length}, way=way)


RULES = table(
    {
        reduce: "Sum Mean Prod Max Min All Any EuclideanNorm ReduceJoin",
        arg_extreme: "ArgMax ArgMin",
        top_k: "TopKV2",
        bias_add_grad: "BiasAddGrad",
        bincount: "Bincount DenseBincount",
        "... -> +": "L2Loss",
        "... - -> +": "HistogramFixedWidth",
        "..._ - -> ...": "NthElement",
        "B_ B - -> B": "InTopKV2",
        "B_ BV -> BV": "LowerBound UpperBound",
    }
)
