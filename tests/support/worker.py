"""One of two workers. `worker.py FOLDER PART` saves what each of its runs ends with."""

import pickle
import sys

import keras
import models
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from reference import (
    cut,
    dataset,
    fitted,
    has_held,
    mlp,
    regression,
    sgd,
    state_of,
    take,
    train_ours,
    values,
    with_statistics,
)

import keras_accum

EVEN = ((4, 4), (4, 4))


def normalized():
    body = [keras.layers.Dense(3, "tanh"), keras.layers.BatchNormalization(momentum=0.5)]
    return keras.Sequential([keras.Input((4,)), *body, keras.layers.Dense(2, "sigmoid")])


def wide():
    body = [layers.RepeatVector(256), layers.Dense(256, "tanh"), layers.GlobalAveragePooling1D()]
    return keras.Sequential([keras.Input((4,)), *body, layers.Dense(2)])


def scaled():
    return keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.1, global_clipnorm=0.1))


def runs():
    """For each run: the model, the data, the mode, and arguments that the reference shares."""
    x, y = data = regression()
    common = {"loss": "mse", "metrics": lambda: ["mae"]}
    common["fit"] = {"validation_data": dataset(data, (9, 12)), "epochs": 2}
    across = {**common, "windows": ((5, 1, 4), (5, 6))}
    return {
        "streamed": (mlp, data, "across", across),
        "held": (with_statistics, data, "across", across),
        "split": (normalized, (x, (y > 0).astype("float32")), "split", {"loss": "dice"}),
        "pooled": (with_statistics, data, "streamed", across),
        "limit": (wide, data, {"micro_batch_size": "auto", "memory_limit": "1.5MB"}, common),
    }


# What runs on every commit.
FIRST = ("streamed", "held", "split")


OWN_STEPS = {
    "gan": (models.Gan, (1, 20), {"micro_batch_size": 3}),
    "contrastive": (models.SimClr, (10, 11), {"micro_batch_size": 3}),
    "texts": (models.Texts, (10, 11), {"micro_batch_size": 3}),
    "own step across": (models.Own, (5, 1, 4, 5, 6), {"accumulation_steps": 3}),
}


def one_draw(strategy):
    """No seed is set, and both workers must still end alike."""

    class Noisy(models.Own):
        def objective(self, x, y):
            return super().objective(x + tf.random.normal([4]), y)

    with strategy.scope():
        model = keras_accum.with_accumulation(Noisy())
        model.compile(sgd(), micro_batch_size=3)
    tf.random.set_seed(None)
    model.fit(dataset(regression(), (10, 11)), verbose=0, shuffle=False)
    return state_of(model)


def custom_loop(strategy):
    with strategy.scope():
        keras.utils.set_random_seed(0)
        model, optimizer = mlp(), keras_accum.AccumulatingOptimizer(scaled(), 2)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(keras.losses.MeanSquaredError()(y, model(x)))
        optimizer.apply(tape.gradient(loss, model.weights), model.weights, tf.shape(x)[0])

    run = tf.function(lambda batch: strategy.run(step, batch))
    for batch in cut(regression(), (7, 3, 11)):
        half = len(batch[0]) // 2
        own = take(batch, 0, half) if strategy.cluster_resolver.task_id else take(batch, half, None)
        run(own)
    optimizer.flush()
    return model.get_weights()


def overflow(strategy):
    x, y = regression(16)
    y[3] = np.inf  # In the second worker's share.
    model = train_ours(mlp, (x, y), "across", EVEN, scaled, strategy, loss="mse")
    return (
        model.get_weights(),
        int(model.optimizer.skipped_updates),
        float(model.optimizer.loss_scale),
    )


def resume(strategy, path):
    def make():
        with strategy.scope():
            keras.utils.set_random_seed(0)
            model = keras_accum.with_accumulation(with_statistics())
            model.compile(sgd(), "mse", accumulation_steps=2, batch_norm="pooled")
        return model

    first, second, batches = make(), make(), dataset(regression(), (8, 13))
    save = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: batch == 1 and first.save_weights(path)
    )
    first.fit(batches, callbacks=[save], shuffle=False, verbose=0)
    second.load_weights(path)
    second.fit(batches.skip(1), shuffle=False, verbose=0)
    return second.get_weights()


def recalibrated(strategy):
    with strategy.scope():
        model = with_statistics()
    keras_accum.recalibrate_statistics(model, regression()[0], batch_size=5, verbose=0)
    return values(model.non_trainable_weights)


def compared(strategy, names):
    results = {}
    for name in names:
        make, data, mode, arguments = runs()[name]
        model = train_ours(make, data, mode, strategy=strategy, **arguments)
        logs = model.evaluate(*data, batch_size=32, verbose=0, return_dict=True)
        results[name] = values(model.weights), model.history.history, logs
        assert has_held(model) == (name == "held")
        assert name != "limit" or model.micro_batch_size < 5
    return results


def others(strategy, path):
    results = compared(strategy, [name for name in runs() if name not in FIRST])
    for name, (cls, sizes, options) in OWN_STEPS.items():
        results[name] = state_of(fitted(cls, sizes=sizes, strategy=strategy, **options))
    results["one draw"] = one_draw(strategy)
    results["custom loop"] = custom_loop(strategy)
    results["overflow"] = overflow(strategy)
    results["resume"] = resume(strategy, path)
    results["recalibrated"] = recalibrated(strategy)
    with strategy.scope(), pytest.raises(ValueError, match="not safe on several workers"):
        keras_accum.with_accumulation(mlp()).compile("sgd", "mse", micro_batch_size="auto")
    return results


def main(folder, part):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    stem = f"{folder}/{strategy.cluster_resolver.task_id}"
    is_first = part == "first"
    results = compared(strategy, FIRST) if is_first else others(strategy, f"{stem}.weights.h5")
    with open(f"{stem}.pickle", "wb") as file:
        pickle.dump(results, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
