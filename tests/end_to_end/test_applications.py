"""The smallest model of each family in `keras.applications` stays in micro-batches."""

import inspect

import keras
import numpy as np
import pytest

from keras_accum import explain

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
def test_nothing_runs_whole(name):
    options = {"include_top": False, "pooling": "avg", "input_shape": (96, 96, 3)}
    model = getattr(keras.applications, name)(weights=None, **options)
    model.compile("sgd", "mse")
    plan = explain(model, np.zeros((5, 96, 96, 3)), np.zeros((5, 1)))
    assert (plan.no_plan, plan.loops, plan.whole) == (None, 1, ()), plan
