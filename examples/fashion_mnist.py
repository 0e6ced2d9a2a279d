"""Trains on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), on every GPU that it finds."""

import argparse
import pathlib

import keras
import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from keras import layers

import keras_accum


def add_arguments(parser: argparse.ArgumentParser, rows: int, epochs: int) -> None:
    parser.add_argument(
        "--files", type=folder, help="a folder with the four .gz files, in place of a download"
    )
    parser.add_argument("--rows", type=int, default=rows, help="the most images to use")
    parser.add_argument("--epochs", type=int, default=epochs)


def folder(text: str) -> pathlib.Path:
    if not pathlib.Path(text, "train-images-idx3-ubyte.gz").is_file():
        raise argparse.ArgumentTypeError(f"{text} holds no train-images-idx3-ubyte.gz")
    return pathlib.Path(text).resolve()


def load(args: argparse.Namespace, split: str) -> tf.data.Dataset:
    """Images from 0 to 1, with their labels."""
    builder = tfds.builder("fashion_mnist", try_gcs=False)
    if args.files:
        builder.URL = f"{args.files}/"
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    rows = builder.as_dataset(split, as_supervised=True).take(args.rows)
    return rows.map(lambda image, label: (tf.cast(image, "float32") / 255, label))


def arrays(args: argparse.Namespace, split: str) -> tuple[np.ndarray, np.ndarray]:
    return next(load(args, split).batch(args.rows).as_numpy_iterator())


def network() -> keras.Model:
    x = inputs = keras.Input((28, 28, 1))
    for channels in (16, 32, 64):
        x = layers.Conv2D(channels, 3, strides=2, padding="same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))
    return keras.Model(inputs, layers.Dense(10, "softmax", dtype="float32")(layers.Flatten()(x)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, rows=60_000, epochs=3)
    args = parser.parse_args()

    keras.utils.set_random_seed(0)
    if tf.config.list_physical_devices("GPU"):
        keras.config.set_dtype_policy("mixed_float16")
    strategy = tf.distribute.MirroredStrategy()
    with strategy.scope():
        model = network()
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        keras_accum.accumulate(model, samples_per_update=256)

    batch_size = 32 * strategy.num_replicas_in_sync
    train = load(args, "train").shuffle(10_000).batch(batch_size).prefetch(2)
    test = load(args, "test").batch(batch_size)
    model.fit(train, validation_data=test, epochs=args.epochs, shuffle=False)
    accuracy = model.history.history["val_accuracy"][-1]
    print(f"Test accuracy {accuracy:.3f} after {model.optimizer.iterations.numpy()} updates")


if __name__ == "__main__":
    main()
