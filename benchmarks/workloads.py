"""The models that the benchmarks train, each with random data."""

import dataclasses
import functools
from collections.abc import Callable

import keras
import numpy as np
from keras import layers

CLASSES = 10
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@dataclasses.dataclass
class Workload:
    make: Callable[[], keras.Model]
    micro_batch: int
    vocabulary: int | None = None  # For a model that takes ids.

    def batch(self, model: keras.Model, rows: int) -> tuple[np.ndarray, np.ndarray]:
        random, shape = np.random.default_rng(0), (rows, *model.input_shape[1:])
        if self.vocabulary:
            x = random.integers(self.vocabulary, size=shape, dtype="int32")
        else:
            x = random.standard_normal(shape, dtype="float32")
        return x, random.integers(CLASSES, size=rows)


def dense(depth: int, width: int) -> keras.Model:
    body = [layers.Dense(width, "relu") for _ in range(depth)]
    return keras.Sequential([keras.Input((width,)), *body, layers.Dense(CLASSES)])


def embedding(ids: int = 200_000) -> keras.Model:
    body = [layers.Embedding(ids, 64), layers.GlobalAveragePooling1D()]
    return keras.Sequential([keras.Input((32,), dtype="int32"), *body, layers.Dense(CLASSES)])


def convolve(x: keras.KerasTensor, channels: int, strides: int = 1) -> keras.KerasTensor:
    x = layers.Conv2D(channels, 3, strides, "same", use_bias=False)(x)
    return layers.BatchNormalization()(x)


def conv() -> keras.Model:
    x = inputs = keras.Input((28, 28, 1))
    for channels, strides in ((32, 1), (32, 2), (64, 1), (64, 2)):
        x = layers.ReLU()(convolve(x, channels, strides))
    return keras.Model(inputs, layers.Dense(CLASSES)(layers.GlobalAveragePooling2D()(x)))


def transformer() -> keras.Model:
    inputs = keras.Input((64,), dtype="int32")
    x = layers.Embedding(8000, 128)(inputs)
    for _ in range(2):
        normalized = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(4, 32)(normalized, normalized)
        x += layers.Dense(128)(layers.Dense(512, "gelu")(layers.LayerNormalization()(x)))
    return keras.Model(inputs, layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(x)))


def residual(blocks: int = 9) -> keras.Model:
    """One convolution of 16 channels, and two more in each block."""
    inputs = keras.Input((32, 32, 3))
    x = layers.ReLU()(convolve(inputs, 16))
    for _ in range(blocks):
        x = layers.ReLU()(x + convolve(layers.ReLU()(convolve(x, 16)), 16))
    return keras.Model(inputs, layers.Dense(CLASSES)(layers.GlobalAveragePooling2D()(x)))


def resnet_50() -> keras.Model:
    arguments = {"input_shape": (32, 32, 3), "classes": CLASSES, "classifier_activation": None}
    return keras.applications.ResNet50(weights=None, **arguments)


WORKLOADS = {
    "small": Workload(functools.partial(dense, 2, 64), 8),
    "wide": Workload(functools.partial(dense, 8, 1024), 8),
    "embedding": Workload(embedding, 16, 200_000),
    "conv": Workload(conv, 8),
    "transformer": Workload(transformer, 8, 8000),
}
