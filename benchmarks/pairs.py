"""Losses of all rows against all, split, against the large batch and a gradient cache by hand."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import keras
import measure
import numpy as np
import tensorflow as tf
from keras import layers

import keras_accum

ROWS, MICRO_BATCH, FEATURES, WIDTH = 4096, 64, 128, 64


def in_batch_negatives(z: tf.Tensor, times: tf.Tensor) -> tf.Tensor:
    logits = tf.matmul(z[:, 0], z[:, 1], transpose_b=True)
    matches = tf.range(tf.shape(z)[0])
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(matches, logits))


def siglip(z: tf.Tensor, times: tf.Tensor) -> tf.Tensor:
    signs = 2 * tf.eye(tf.shape(z)[0]) - 1
    logits = tf.matmul(z[:, 0], z[:, 1], transpose_b=True) - 5
    return -tf.reduce_mean(tf.reduce_sum(tf.math.log_sigmoid(signs * logits), 1))


def nested_widths(z: tf.Tensor, times: tf.Tensor) -> tf.Tensor:
    return sum(in_batch_negatives(z[..., :width], times) for width in (16, 32, WIDTH))


def cox(z: tf.Tensor, times: tf.Tensor) -> tf.Tensor:
    risks, at_risk = tf.reduce_mean(z, (1, 2)), tf.cast(times[None] >= times[:, None], "float32")
    return -tf.reduce_mean(risks - tf.math.log(tf.reduce_sum(tf.exp(risks)[None] * at_risk, 1)))


class Towers(keras.Model):
    def __init__(self, objective: Callable[..., tf.Tensor]) -> None:
        super().__init__()
        body = [layers.Dense(256, "relu"), layers.Dense(256, "relu"), layers.Dense(WIDTH)]
        self.tower = keras.Sequential([keras.Input((2, FEATURES)), *body])
        self.objective, self.built = objective, True

    def train_step(self, data: Any) -> dict[str, Any]:
        with tf.GradientTape() as tape:
            loss = self.objective(self.tower(data[0]), data[1])
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


class TowersByHand(Towers):
    """The gradient cache of Gao et al. (2021), which has the whole matrix."""

    def train_step(self, data: Any) -> dict[str, Any]:
        weights, parts = self.trainable_weights, tf.reshape(data[0], [-1, MICRO_BATCH, 2, FEATURES])
        z = tf.map_fn(self.tower, parts, parallel_iterations=1)
        with tf.GradientTape() as tape:
            tape.watch(z)
            loss = self.objective(tf.reshape(z, [-1, 2, WIDTH]), data[1])

        def add(totals: list[tf.Tensor], own: Any) -> list[tf.Tensor]:
            with tf.GradientTape() as again:
                part = self.tower(own[0])
            return list(map(tf.add, totals, again.gradient(part, weights, own[1])))

        zeros = [tf.zeros(weight.shape) for weight in weights]
        totals = tf.foldl(add, (parts, tape.gradient(loss, z)), zeros, parallel_iterations=1)
        self.optimizer.apply(totals, weights)
        return {"loss": loss}


def make(objective: Any, way: str, rows: int = ROWS) -> tuple[keras.Model, tf.data.Dataset]:
    model = (TowersByHand if way == "by hand" else Towers)(objective)
    model.compile("adam")
    if way == "split":
        keras_accum.accumulate(model, micro_batch_size=MICRO_BATCH)
    random = np.random.default_rng(0)
    batch = random.random((rows, 2, FEATURES), "float32"), random.random(rows, "float32")
    return model, tf.data.Dataset.from_tensors(batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    ways = "large batch", "by hand", "split"
    columns = [f"{way}, MB" for way in (*ways, "split at twice the rows")]
    measure.heading(f"Pairs, batch {ROWS}", "loss", *columns, "time, of by hand")
    for objective in (in_batch_negatives, siglip, nested_widths, cox):
        makers = [functools.partial(make, objective, way) for way in ways]
        by_hand, split = subjects = list(map(measure.Subject, makers[1:]))
        measure.interleave(subjects, 1, args.rounds)
        makers.append(functools.partial(make, objective, "split", 2 * ROWS))
        megabytes = [f"{measure.costs(maker)[1]:.1f}" for maker in makers]
        measure.row([objective.__name__, *megabytes, measure.ratio(split, by_hand)])


if __name__ == "__main__":
    main()
