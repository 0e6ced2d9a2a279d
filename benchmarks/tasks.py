"""The tasks of the accuracy benchmark. On all but the first, theory says that exactness matters."""

import argparse
import dataclasses
import pathlib
import sys
import sysconfig
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from workloads import LOSS, convolve

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
import fashion_mnist

Data = tuple[np.ndarray, np.ndarray]
WITHOUT = ("large batch", "built-in", "keras_accum")
WITH_BATCH_NORM = (*WITHOUT, "pooled", "pooled, recalibrated")
LONGEST = 256


def images(args: argparse.Namespace) -> tuple[Data, Data]:
    return fashion_mnist.arrays(args, "train"), fashion_mnist.arrays(args, "test")


def accuracy(model: keras.Model, train: Data, test: Data) -> float:
    return np.mean(model.predict(test[0], 500, verbose=0).argmax(-1) == test[1])


@dataclasses.dataclass
class Task:
    title: str
    network: Callable[[], keras.Model]
    batch: int
    micro_batch: int
    ways: tuple[str, ...]
    loss: Any = LOSS
    load: Callable[[argparse.Namespace], tuple[Data, Data]] = images
    # Gives an epoch's inputs from the shuffled ones.
    augment: Callable[[np.ndarray, np.random.Generator], np.ndarray] = lambda x, _: x
    score: Callable[[keras.Model, Data, Data], float] = accuracy


def convolutions() -> keras.Model:
    x = inputs = keras.Input((28, 28, 1))
    for channels in (16, 32, 64):
        x = layers.ReLU()(convolve(x, channels, strides=2))
    return keras.Model(inputs, layers.Dense(10)(layers.Flatten()(x)))


def dense_features() -> keras.Model:
    inputs = keras.Input((28, 28, 1))
    x = layers.Flatten()(inputs)
    for _ in range(2):
        x = layers.ReLU()(layers.BatchNormalization()(layers.Dense(64, use_bias=False)(x)))
    return keras.Model(inputs, layers.Dense(10)(x))


def two_views(x: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Each is shifted, perhaps mirrored, dimmed, and has noise."""

    def view() -> np.ndarray:
        padded = np.pad(x[..., 0], ((0, 0), (3, 3), (3, 3)))
        windows = np.lib.stride_tricks.sliding_window_view(padded, (28, 28), (1, 2))
        shifted = windows[np.arange(len(x)), *random.integers(7, size=(2, len(x)))]
        mirrored = np.where(random.random((len(x), 1, 1)) < 0.5, shifted[..., ::-1], shifted)
        dimmed = mirrored * random.uniform(0.5, 1, (len(x), 1, 1))
        return (dimmed + random.normal(0, 0.1, dimmed.shape)).reshape(len(x), -1)

    return np.stack([view(), view()], 1).astype("float32")


def towers() -> keras.Model:
    """One encoder and one projection, applied to both views."""
    encoder = [layers.Dense(256, "relu"), layers.Dense(128, "relu")]
    return keras.Sequential([keras.Input((2, 784)), *encoder, layers.Dense(32)])


def info_nce(_: Any, z: Any) -> Any:
    z = ops.normalize(z)
    logits = ops.matmul(z[:, 0], ops.transpose(z[:, 1])) / 0.2
    return ops.sparse_categorical_crossentropy(ops.arange(ops.shape(z)[0]), logits, True)


def probe(model: keras.Model, train: Data, test: Data) -> float:
    """The accuracy of a linear classifier on the encoder's features."""

    def features(x: np.ndarray) -> np.ndarray:
        return model.layers[1](model.layers[0](x.reshape(len(x), -1))).numpy()

    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    return classifier.fit(features(train[0]), train[1]).score(features(test[0]), test[1])


def paragraphs(args: argparse.Namespace) -> tuple[Data, Data]:
    """Of the standard library's source, as bytes and the bytes that follow. 0 is padding."""
    files = sorted(pathlib.Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = [text.strip() for file in files for text in file.read_bytes().split(b"\n\n")]
    rows = [text[: LONGEST + 1].ljust(LONGEST + 1, b"\0") for text in texts if len(text) > 1]
    table = np.frombuffer(b"".join(rows), "uint8").reshape(len(rows), -1).clip(0, 127)
    table = np.random.default_rng(0).permutation(table).astype("int32")
    parts = table[2000 : 2000 + args.rows // 4], table[:2000]
    train, test = ((part[:, :-1] * (part[:, 1:] > 0), part[:, 1:]) for part in parts)
    return train, test


def next_byte() -> keras.Model:
    x = inputs = keras.Input((LONGEST,), dtype="int32")
    x = layers.Conv1D(64, 6, padding="causal", activation="relu")(layers.Embedding(128, 16)(x))
    return keras.Model(inputs, layers.Dense(128)(x))


def accuracy_of_tokens(model: keras.Model, train: Data, test: Data) -> float:
    return np.mean((model.predict(test[0], 100, verbose=0).argmax(-1) == test[1])[test[1] > 0])


PER_TOKEN = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
TASKS = {
    "convolutions": Task(
        "Convolutions with BatchNormalization", convolutions, 64, 2, WITH_BATCH_NORM
    ),
    "dense": Task("Dense layers with BatchNormalization", dense_features, 64, 2, WITH_BATCH_NORM),
    "contrastive": Task(
        "Contrastive, then a linear probe",
        towers,
        256,
        4,
        WITHOUT,
        info_nce,
        augment=two_views,
        score=probe,
    ),
    "tokens": Task(
        "Next byte, uneven lengths",
        next_byte,
        32,
        1,
        (*WITHOUT, "summed"),
        PER_TOKEN,
        paragraphs,
        score=accuracy_of_tokens,
    ),
}
