"""A GAN on Fashion-MNIST: the updates of 128 images, from 32 at a time.

The critic is updated twice for each update of the generator. The class is plain Keras, and only
`main` knows of accumulation.
"""

import argparse
from typing import Any

import fashion_mnist
import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import keras_accum

NOISE = 32
CRITIC_STEPS = 2


def generator() -> keras.Model:
    start = [keras.Input((NOISE,)), layers.Dense(7 * 7 * 32, "relu"), layers.Reshape((7, 7, 32))]
    body = layers.Conv2DTranspose(16, 4, 2, "same", activation="relu")
    end = layers.Conv2DTranspose(1, 4, 2, "same", activation="sigmoid")
    return keras.Sequential([*start, body, end])


def critic() -> keras.Model:
    body = [layers.Conv2D(n, 4, 2, "same", activation="leaky_relu") for n in (16, 32)]
    head = [layers.Flatten(), layers.Dropout(0.2), layers.Dense(1)]
    return keras.Sequential([keras.Input((28, 28, 1)), *body, *head])


class Gan(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.generator, self.critic = generator(), critic()
        self.seed = keras.random.SeedGenerator(0)
        self.built = True

    def compile(self, for_critic: keras.Optimizer, for_generator: keras.Optimizer) -> None:
        super().compile(optimizer=for_critic)
        self.for_generator = for_generator

    def draw(self, rows: Any) -> Any:
        return self.generator(keras.random.normal((rows, NOISE), seed=self.seed))

    def train_critic(self, real: Any) -> Any:
        rows = ops.shape(real)[0]
        images = ops.concatenate([real, self.draw(rows)])
        labels = ops.concatenate([ops.ones((rows, 1)), ops.zeros((rows, 1))])
        with tf.GradientTape() as tape:
            logits = self.critic(images, training=True)
            loss = ops.mean(ops.binary_crossentropy(labels, logits, from_logits=True))
        weights = self.critic.trainable_weights
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    def train_generator(self, rows: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = ops.mean(ops.softplus(-self.critic(self.draw(rows), training=True)))
        weights = self.generator.trainable_weights
        self.for_generator.apply(tape.gradient(loss, weights), weights)
        return loss

    def train_step(self, real: Any) -> dict[str, Any]:
        for _ in range(CRITIC_STEPS):
            critic_loss = self.train_critic(real)
        generator_loss = self.train_generator(ops.shape(real)[0])
        return {"critic_loss": critic_loss, "generator_loss": generator_loss}


def optimizers() -> list[keras.Optimizer]:
    """The critic's and the generator's."""
    return [keras.optimizers.Adam(rate, beta_1=0.5) for rate in (2.5e-4, 2e-3)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fashion_mnist.add_arguments(parser, rows=60_000, epochs=3)
    parser.add_argument("--picture", default="gan.png")
    args = parser.parse_args()
    images, _ = fashion_mnist.arrays(args, "train")

    keras.utils.set_random_seed(0)
    model = keras_accum.with_accumulation(Gan())
    model.compile(*optimizers(), micro_batch_size=32)
    print(keras_accum.explain(model, images[:128]))
    model.fit(images, batch_size=128, epochs=args.epochs)

    drawn = model.draw(256).numpy()
    keras.utils.save_img(args.picture, np.vstack(list(map(np.hstack, np.split(drawn[:64], 4)))))
    likeness = np.corrcoef(drawn.mean(0).ravel(), images.mean(0).ravel())[0, 1]
    print(f"Wrote {args.picture}. Correlation of the mean image with the real one: {likeness:.2f}")


if __name__ == "__main__":
    main()
