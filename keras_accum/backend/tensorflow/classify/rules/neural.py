"""Convolutions, pooling, images and losses: ops with a batch on their first axis."""

import tensorflow as tf

from keras_accum.backend.tensorflow.classify.axes import by_axes
from keras_accum.backend.tensorflow.classify.call import Call
from keras_accum.backend.tensorflow.classify.notation import signature, table
from keras_accum.backend.tensorflow.classify.values import Value
from keras_accum.plan import sizes
from keras_accum.plan.errors import Unproven


def convolution(call: Call) -> list[Value]:
    """Gives the op at least one row, since oneDNN returns an empty input in the input's shape."""
    value, copy = call.inputs[0], call.copy

    def padded(images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        # oneDNN would fuse a `Pad` into the convolution, and ignore the added row.
        shape = tf.shape(images)
        blank = tf.zeros(tf.concat([[tf.maximum(1 - shape[0], 0)], shape[1:]], 0), images.dtype)
        return tf.nest.flatten(copy(tf.concat([images, blank], 0), kernel))[0][: shape[0]]

    may_be_empty = value.axis == 0 and not sizes.is_at_least(sizes.localized(value.rows), 1)
    return signature("B* - -> B*", is_heavy=True, action=padded if may_be_empty else None)(call)


def pool(call: Call) -> list[Value]:
    """Makes sure that the op does not pool over rows, as XLA's kernels can."""
    if {call.attribute(name, [1])[0] for name in ("ksize", "strides")} != {1}:
        raise Unproven
    return _POOLS[call.type](call)


def frozen_batch_norm(call: Call) -> list[Value]:
    """Cuts the fused op where it normalises by the statistics that it is given."""
    if call.attribute("is_training") or any(t.consumers() for t in call.op.outputs[1:3]):
        raise Unproven
    names = [0, *"abcd"[: call.inputs[0].rank - 1]]
    with call.only_result(0):
        (result,) = by_axes(call, [names], [names])
    # The gradient takes the statistics from the further results.
    return [result, *call.inputs[3:5] * 2, call.inputs[3]][: len(call.op.outputs)]


def frozen_batch_norm_grad(call: Call) -> list[Value]:
    if call.attribute("is_training"):
        raise Unproven
    names = [0, *"abcd"[: call.inputs[0].rank - 1]]
    return _rows_and_sums(call, [names, names], names)


def fake_quant_grad(call: Call) -> list[Value]:
    names = list(range(call.inputs[0].rank))
    return _rows_and_sums(call, [names, names], names)


def _rows_and_sums(call: Call, inputs: list[list], names: list) -> list[Value]:
    """Cuts a gradient op whose first result is for its input, and whose others are for weights."""
    results = []
    for i in range(len(call.op.outputs)):
        with call.only_result(i):
            results += by_axes(call, inputs, [None if i else names], way="Sum")
    return results


_POOLS = table(
    {
        "B* -> B*": """AvgPool AvgPool3D MaxPool MaxPool3D MaxPoolGrad MaxPool3DGrad
            MaxPoolGradGrad MaxPool3DGradGrad""",
        "B* - -> B*": "MaxPoolV2",
        "B* B* B* - -> B*": "MaxPoolGradV2 MaxPoolGradGradV2",
        "#B* B* -> B*": "AvgPoolGrad AvgPool3DGrad",
    }
)


def pool_with_argmax(call: Call) -> list[Value]:
    if call.attribute("include_batch_in_index"):
        raise Unproven
    names = [0, None, None, None]
    return by_axes(call, [names] * len(call.inputs), [names] * len(call.op.outputs))


RULES = {
    **table(
        {
            convolution: "Conv Conv2D Conv3D DepthwiseConv2dNative Dilation2D",
            "#B* - B* -> B*": """Conv2DBackpropInput Conv3DBackpropInputV2
                DepthwiseConv2dNativeBackpropInput""",
            "B* - B* -> B*": "Dilation2DBackpropInput",
            "B* - B* -> +": """Conv2DBackpropFilter Conv3DBackpropFilterV2
                DepthwiseConv2dNativeBackpropFilter Dilation2DBackpropFilter""",
        },
        is_heavy=True,
    ),
    **dict.fromkeys(_POOLS, pool),
    **table(
        {
            pool_with_argmax: "MaxPoolWithArgmax MaxPoolGradWithArgmax MaxPoolGradGradWithArgmax",
            frozen_batch_norm: "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3",
            frozen_batch_norm_grad: "FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3",
            fake_quant_grad: """FakeQuantWithMinMaxVarsGradient
                FakeQuantWithMinMaxVarsPerChannelGradient""",
            "...c -> ...c": "Softmax LogSoftmax HSVToRGB RGBToHSV",
            "...c - -> ...c": "AdjustHue AdjustSaturation FakeQuantWithMinMaxVarsPerChannel",
            "...hwc - -> ...hwc": "AdjustContrastv2",
            "Bc Bc -> B Bc": "SoftmaxCrossEntropyWithLogits",
            "Bc B -> B Bc": "SparseSoftmaxCrossEntropyWithLogits",
            "B* -> B*": """DepthToSpace SpaceToDepth ExtractImagePatches ExtractVolumePatches LRN
                LRNGrad ResizeBilinearGrad ResizeBicubicGrad""",
            "B* - -> B*": """ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor
                ResizeNearestNeighborGrad ScaleAndTranslate""",
            "B* B* - -> B*": """ScaleAndTranslateGrad ImageProjectiveTransformV2
                ImageProjectiveTransformV3 DrawBoundingBoxesV2 CombinedNonMaxSuppression""",
            "B* - B* -> B*": "ExtractGlimpse ExtractGlimpseV2",
        }
    ),
}
