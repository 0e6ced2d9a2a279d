"""The large batch, Keras's built-in accumulation and keras_accum, on scikit-learn's digits.

Each trains the same BatchNormalization network in mixed precision, with 128 rows an update.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits

import keras_accum

BATCH, MICRO_BATCH, EPOCHS, TRAINING_ROWS = 128, 8, 4, 1280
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


def main() -> None:
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    two_replicas = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    keras.config.set_dtype_policy("mixed_float16")
    x, y = load_digits(return_X_y=True)
    (x, test_x), (y, test_y) = (np.split(a, [TRAINING_ROWS]) for a in (x / 16, y))
    models = {}

    def train(name: str, model: keras.Model, batch_size: int) -> None:
        print(f"\n{name}")
        model.fit(x, y, batch_size, EPOCHS, shuffle=False)
        models[name] = model

    model = network()
    model.compile(sgd(), LOSS)
    train("large batch", model, BATCH)

    # On one device, because the built-in option fails on two.
    model = network()
    model.compile(sgd(gradient_accumulation_steps=BATCH // MICRO_BATCH), LOSS)
    train("Keras's built-in option", model, MICRO_BATCH)

    for batch_norm in ("pooled", "exact"):
        with two_replicas.scope():
            model = keras_accum.with_accumulation(network())
            model.compile(sgd(), LOSS, micro_batch_size=MICRO_BATCH, batch_norm=batch_norm)
        train(f"keras_accum, {batch_norm}", model, BATCH)

    def distance(model: keras.Model, kind: str) -> float:
        ours, large, start = (
            np.concatenate([weight.numpy().ravel() for weight in getattr(each, kind)])
            for each in (model, models["large batch"], network())
        )
        return np.linalg.norm(ours - large) / np.linalg.norm(large - start)

    print(f"\n{'':<24}{'replicas':>9}{'weights off':>13}{'statistics off':>16}{'accuracy':>10}")
    for name, model in models.items():
        accuracy = np.mean(np.argmax(model(test_x), axis=-1) == test_y)
        print(
            f"{name:<24}{model.distribute_strategy.num_replicas_in_sync:>9}"
            f"{distance(model, 'trainable_weights'):>13.2%}"
            f"{distance(model, 'non_trainable_weights'):>16.2%}{accuracy:>10.1%}"
        )
    print('"Off" is the distance from the large batch\'s result, over the distance that it moved.')


if __name__ == "__main__":
    main()
