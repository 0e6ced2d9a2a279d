"""The smallest model of each family in `keras.applications` trains as in stock Keras."""

import inspect

import keras
import numpy as np
import pytest
from reference import FLOAT32, error, rng

from keras_accum import accumulate, explain

SMALLEST = {
    "convnext": "ConvNeXtTiny",
    "densenet": "DenseNet121",
    "efficientnet": "EfficientNetB0",
    "efficientnet_v2": "EfficientNetV2B0",
    "inception_resnet_v2": "InceptionResNetV2",
    "inception_v3": "InceptionV3",
    "mobilenet": "MobileNet",
    "mobilenet_v2": "MobileNetV2",
    "mobilenet_v3": "MobileNetV3Small",
    "nasnet": "NASNetMobile",
    "resnet": "ResNet50",
    "resnet_v2": "ResNet50V2",
    "vgg16": "VGG16",
    "vgg19": "VGG19",
    "xception": "Xception",
}


def test_no_family_is_forgotten():
    makers = filter(inspect.isfunction, vars(keras.applications).values())
    assert {maker.__module__.rpartition(".")[2] for maker in makers} == set(SMALLEST)


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALLEST.values())
def test_it_is_exact_with_no_option_and_nothing_runs_whole(name):
    options = {"include_top": False, "pooling": "avg", "input_shape": (75, 75, 3)}
    model = getattr(keras.applications, name)(weights=None, **options)
    model.compile("sgd", "mse")
    x, y = rng().uniform(0, 255, (6, 75, 75, 3)).astype("float32"), np.ones((6, 1), "float32")
    start = [variable.numpy() for variable in model.variables]

    def trained(nudge=0.0):
        for variable, value in zip(model.variables, start, strict=True):
            noise = rng().normal(1, nudge, value.shape) if variable.trainable else 1
            variable.assign((value * noise).astype(value.dtype))
        before = model.get_weights()
        model.train_on_batch(x, y)
        return [new - old for new, old in zip(model.get_weights(), before, strict=True)]

    # An untrained net of this depth can move far when its weights are merely rounded otherwise.
    expected, rounded = trained(), trained(2e-7)
    zeros = [0 * step for step in expected]
    accumulate(model, micro_batch_size=2)
    assert error(trained(), expected, zeros) <= max(FLOAT32, 5 * error(rounded, expected, zeros))
    plan = explain(model, x, y)
    assert (plan.no_plan, plan.whole) == (None, ()), plan
