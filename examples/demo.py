"""The large batch, Keras's built-in accumulation and keras_accum, on scikit-learn's digits.

Each trains the same BatchNormalization network in mixed precision, with 128 rows an update. Before
that, a model with its own `train_step` is split, and a loss that couples rows is trained across
steps.
"""

import os
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from sklearn.datasets import load_digits

import keras_accum

BATCH, MICRO_BATCH, TRAINING_ROWS = 128, 8, 1280
FIT = {"epochs": 4, "shuffle": False, "verbose": 0}
LOSS = "sparse_categorical_crossentropy"


def network() -> keras.Model:
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((64,))
    for _ in range(2):
        x = layers.Dense(64, use_bias=False)(x)
        x = layers.Activation("tanh")(layers.BatchNormalization(momentum=0.8)(x))
    return keras.Model(inputs, layers.Dense(10, "softmax", dtype="float32")(x))


def sgd(**options: int) -> keras.Optimizer:
    return keras.optimizers.SGD(0.05, momentum=0.9, **options)


class SharpnessAware(keras.Model):
    """Steps along the gradient of the worst weights nearby (Foret et al., 2021)."""

    def __init__(self) -> None:
        super().__init__()
        keras.utils.set_random_seed(0)
        body = [layers.Dense(64, "tanh"), layers.Dropout(0.2), layers.Dense(10, "softmax")]
        self.body = keras.Sequential([keras.Input((64,)), *body])

    def call(self, x: Any, training: bool = False) -> Any:
        return self.body(x, training=training)

    def train_step(self, data: Any) -> dict[str, Any]:
        (x, y), weights = data, self.trainable_weights

        def loss_and_gradients() -> tuple[Any, list[Any]]:
            with tf.GradientTape() as tape:
                loss = ops.mean(ops.sparse_categorical_crossentropy(y, self(x, training=True)))
            return loss, tape.gradient(loss, weights)

        loss, uphill = loss_and_gradients()
        shifts = [0.05 * gradient / tf.linalg.global_norm(uphill) for gradient in uphill]
        for weight, shift in zip(weights, shifts, strict=True):
            weight.assign_add(shift)
        _, gradients = loss_and_gradients()
        for weight, shift in zip(weights, shifts, strict=True):
            weight.assign_sub(shift)
        self.optimizer.apply(gradients, weights)
        return {"loss": loss}


def distance(kind: str, model: keras.Model, large: keras.Model, start: keras.Model) -> float:
    ours, theirs, before = (
        np.concatenate([weight.numpy().ravel() for weight in getattr(each, kind)])
        for each in (model, large, start)
    )
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs - before)


def own_step(x: np.ndarray, y: np.ndarray) -> float:
    large = SharpnessAware()
    large.compile(sgd())
    large.fit(x, y, BATCH, **FIT)

    model = SharpnessAware()
    model.compile(sgd())
    keras_accum.accumulate(model, micro_batch_size=MICRO_BATCH)
    model.fit(x, y, BATCH, **FIT)
    return distance("trainable_weights", model, large, SharpnessAware())


def same_digit_nearby(labels: Any, scores: Any) -> Any:
    """A contrastive loss: each image should resemble the batch's others of the same digit."""
    is_same = ops.cast(ops.reshape(labels, (-1, 1)) == ops.reshape(labels, (1, -1)), "float32")
    similarities = ops.softmax(ops.matmul(scores, ops.transpose(scores)))
    return -ops.log(ops.sum(similarities * is_same, axis=1))


def across_steps(x: np.ndarray, y: np.ndarray) -> dict[str, float]:
    def encoder() -> keras.Model:
        keras.utils.set_random_seed(0)
        return keras.Sequential([keras.Input((64,)), layers.Dense(16, "tanh")])

    steps, large, built_in, ours = BATCH // MICRO_BATCH, encoder(), encoder(), encoder()
    large.compile(sgd(), same_digit_nearby)
    built_in.compile(sgd(gradient_accumulation_steps=steps), same_digit_nearby)
    ours.compile(sgd(), same_digit_nearby)
    keras_accum.accumulate(ours, accumulation_steps=steps)
    models = {"large batch": large, "built-in option": built_in, "`accumulation_steps`": ours}
    for model in models.values():
        model.fit(x, y, BATCH if model is large else MICRO_BATCH, **FIT)
    del models["large batch"]
    return {name: distance("weights", model, large, encoder()) for name, model in models.items()}


def main() -> None:
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    two_replicas = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    x, y = load_digits(return_X_y=True)
    (x, test_x), (y, test_y) = (np.split(a, [TRAINING_ROWS]) for a in (x / 16, y))
    print("Training eight small models, which takes about half a minute.", flush=True)
    own_distance, across, models = own_step(x, y), across_steps(x, y), {}
    keras.config.set_dtype_policy("mixed_float16")

    def train(name: str, model: keras.Model, batch_size: int) -> None:
        model.fit(x, y, batch_size, **FIT)
        models[name] = model

    model = network()
    model.compile(sgd(), LOSS)
    train("large batch", model, BATCH)

    # On one device, because the built-in option fails on two.
    model = network()
    model.compile(sgd(gradient_accumulation_steps=BATCH // MICRO_BATCH), LOSS)
    train("Keras's built-in option", model, MICRO_BATCH)

    with two_replicas.scope():
        model = network()
        model.compile(sgd(), LOSS)
        keras_accum.accumulate(model, micro_batch_size=MICRO_BATCH)
    train("keras_accum", model, BATCH)

    print(f"\n{'':<24}{'replicas':>9}{'weights off':>13}{'statistics off':>16}{'accuracy':>10}")
    for name, model in models.items():
        accuracy = np.mean(np.argmax(model(test_x), axis=-1) == test_y)
        weights, statistics = (
            distance(kind, model, models["large batch"], network())
            for kind in ("trainable_weights", "non_trainable_weights")
        )
        print(
            f"{name:<24}{model.distribute_strategy.num_replicas_in_sync:>9}"
            f"{weights:>13.2%}{statistics:>16.2%}{accuracy:>10.1%}"
        )
    print(f"The own `train_step`, split, in float32: weights off {own_distance:.4%}")
    for name, off in across.items():
        print(f"A contrastive loss across steps, {name}: weights off {off:.4%}")
    print('"Off" is the distance from the large batch\'s result, over the distance that it moved.')


if __name__ == "__main__":
    main()
