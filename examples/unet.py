"""A U-Net with BatchNormalization and Dice loss: the update of 32 rows, from 2 rows a pass.

It finds the outline of Fashion-MNIST's clothes under heavy noise.
"""

import argparse

import fashion_mnist
import keras
import numpy as np
from keras import layers

import keras_accum


def block(x: keras.KerasTensor, channels: int) -> keras.KerasTensor:
    x = layers.Conv2D(channels, 3, padding="same", use_bias=False)(x)
    return layers.ReLU()(layers.BatchNormalization(momentum=0.8)(x))


def u_net() -> keras.Model:
    x = inputs = keras.Input((28, 28, 1))
    skips = []
    for channels in (8, 16):
        skips.append(block(x, channels))
        x = layers.MaxPooling2D()(skips[-1])
    x = block(x, 32)
    for skip in reversed(skips):
        x = block(layers.Concatenate()([layers.UpSampling2D()(x), skip]), skip.shape[-1])
    return keras.Model(inputs, layers.Conv2D(1, 1, activation="sigmoid")(x))


def noisy_with_masks(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    noise = np.random.default_rng(0).standard_normal(images.shape, "float32")
    return images + 0.5 * noise, (images > 0.05).astype("float32")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fashion_mnist.add_arguments(parser, rows=1024, epochs=2)
    args = parser.parse_args()
    (x, y), test = (noisy_with_masks(fashion_mnist.arrays(args, s)[0]) for s in ("train", "test"))

    keras.utils.set_random_seed(0)
    model = u_net()
    model.compile(keras.optimizers.Adam(0.01), "dice")
    keras_accum.accumulate(model, micro_batch_size=2)
    print(keras_accum.verify(model, x[:8], y[:8]))
    model.fit(x, y, batch_size=32, epochs=args.epochs)
    print(f"Dice score on the test images: {1 - model.evaluate(*test, verbose=0):.3f}")


if __name__ == "__main__":
    main()
