"""A GAN and a contrastive model, split, against the large batch and against loops by hand."""

import argparse
import functools
from typing import Any

import keras
import measure
import numpy as np
import tensorflow as tf
from keras import layers

import keras_accum

ROWS, MICRO_BATCH, NOISE = 512, 32, 32


def encoder(outputs: int) -> keras.Model:
    body = [layers.Conv2D(32, 3, stride, "same", activation="relu") for stride in (1, 2, 2)]
    head = [layers.Flatten(), layers.Dense(outputs)]
    return keras.Sequential([keras.Input((28, 28, 1)), *body, *head])


def in_parts(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tensor, [-1, MICRO_BATCH, *tensor.shape[1:]])


def summed(gradients_of: Any, weights: list[Any], *tensors: tf.Tensor) -> list[tf.Tensor]:
    """The sum of the micro-batches' gradients."""

    def add(totals: list[tf.Tensor], parts: Any) -> list[tf.Tensor]:
        return [a + b for a, b in zip(totals, gradients_of(*parts), strict=True)]

    zeros = [tf.zeros(weight.shape) for weight in weights]
    return tf.foldl(add, tuple(map(in_parts, tensors)), zeros, parallel_iterations=1)


class Gan(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        start = [keras.Input((NOISE,)), layers.Dense(7 * 7 * 32), layers.Reshape((7, 7, 32))]
        body = [layers.Conv2DTranspose(32, 3, 2, "same", activation="relu") for _ in range(2)]
        self.generator = keras.Sequential([*start, *body, layers.Conv2D(1, 3, padding="same")])
        self.critic, self.seed = encoder(1), keras.random.SeedGenerator(0)
        self.optimizers = keras.optimizers.Adam(2e-4), keras.optimizers.Adam(2e-4)
        self.built = True

    def of_critic(self, real: tf.Tensor, noise: tf.Tensor) -> list[tf.Tensor]:
        fake = self.generator(noise)
        with tf.GradientTape() as tape:
            each = tf.nn.softplus(-self.critic(real)) + tf.nn.softplus(self.critic(fake))
            loss = tf.reduce_mean(each)
        return tape.gradient(loss, self.critic.trainable_weights)

    def of_generator(self, noise: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.softplus(-self.critic(self.generator(noise))))
        return tape.gradient(loss, self.generator.trainable_weights)

    def update(self, optimizer: Any, gradients_of: Any, weights: Any, *tensors: Any) -> None:
        optimizer.apply(gradients_of(*tensors), weights)

    def train_step(self, real: tf.Tensor) -> dict[str, Any]:
        noise = keras.random.normal((tf.shape(real)[0], NOISE), seed=self.seed)
        first, second = self.optimizers
        self.update(first, self.of_critic, self.critic.trainable_weights, real, noise)
        self.update(second, self.of_generator, self.generator.trainable_weights, noise)
        return {}


class GanByHand(Gan):
    def update(self, optimizer: Any, gradients_of: Any, weights: Any, *tensors: Any) -> None:
        totals = summed(gradients_of, weights, *tensors)
        optimizer.apply([total * (MICRO_BATCH / ROWS) for total in totals], weights)


class Contrastive(keras.Model):
    """Each image must find its mirror image among the batch's."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.built = encoder(64), True

    def embed(self, images: tf.Tensor) -> tf.Tensor:
        views = self.encoder(images), self.encoder(images[:, :, ::-1])
        return tf.math.l2_normalize(tf.stack(views, 1), -1)

    def contrast(self, z: tf.Tensor) -> tf.Tensor:
        logits = tf.matmul(z[:, 0], z[:, 1], transpose_b=True) / 0.2
        matches = tf.range(tf.shape(z)[0])
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(matches, logits))

    def train_step(self, images: tf.Tensor) -> dict[str, Any]:
        with tf.GradientTape() as tape:
            loss = self.contrast(self.embed(images))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


class ContrastiveByHand(Contrastive):
    """The gradient cache of Gao et al. (2021)."""

    def train_step(self, images: tf.Tensor) -> dict[str, Any]:
        z = tf.reshape(tf.map_fn(self.embed, in_parts(images), parallel_iterations=1), [-1, 2, 64])
        with tf.GradientTape() as tape:
            tape.watch(z)
            loss = self.contrast(z)

        def push_back(images: tf.Tensor, cached: tf.Tensor) -> list[tf.Tensor]:
            with tf.GradientTape() as again:
                part = self.embed(images)
            return again.gradient(part, self.trainable_weights, cached)

        totals = summed(push_back, self.trainable_weights, images, tape.gradient(loss, z))
        self.optimizer.apply(totals, self.trainable_weights)
        return {"loss": loss}


def make(cls: type, is_split: bool) -> tuple[keras.Model, tf.data.Dataset]:
    model = keras_accum.with_accumulation(cls()) if is_split else cls()
    model.compile("adam", **({"micro_batch_size": MICRO_BATCH} if is_split else {}))
    images = np.random.default_rng(0).random((ROWS, 28, 28, 1), "float32")
    return model, tf.data.Dataset.from_tensors(images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    columns = "time, of the large batch's", "tensors, MB", "tracing s"
    measure.heading(f"Own steps, batch {ROWS}", "model", "way", *columns)
    for cls, by_hand in ((Gan, GanByHand), (Contrastive, ContrastiveByHand)):
        ways = {"large batch": (cls, False), "by hand": (by_hand, False), "split": (cls, True)}
        makers = {way: functools.partial(make, *own) for way, own in ways.items()}
        group = {way: measure.Subject(maker) for way, maker in makers.items()}
        measure.interleave(group.values(), 1, args.rounds)
        for way, subject in group.items():
            tracing, megabytes = measure.costs(makers[way])
            time = measure.ratio(subject, group["large batch"])
            measure.row([cls.__name__, way, time, f"{megabytes:.0f}", f"{tracing:.1f}"])


if __name__ == "__main__":
    main()
