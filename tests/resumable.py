"""A run that is saved after micro-batch 2 of its second window, and goes on elsewhere.

As a script: `resumable.py FOLDER KIND...` finishes each saved run in a fresh process.
"""

import pathlib
import sys

import keras
import numpy as np
import tensorflow as tf
from reference import beside, dataset, mlp, parts, regression, values, with_statistics

import keras_accum

SIZES, SAVED_AFTER = (5, 2, 4, 3, 3, 6, 2, 4, 2, 3, 5, 2), 6
FORMS = ("model.keras", "model.weights.h5", "checkpoint")


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras_accum.AccumulationMixin, keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.hidden, self.norm, self.head = parts()

    def build(self, shape):
        self.call(keras.ops.zeros((1, shape[-1])))

    def call(self, x):
        return beside(x, self.hidden, self.norm, self.head)


def subclassed():
    model = Subclassed()
    model(np.zeros((1, 4)))
    return model


def sequential():
    return keras_accum.with_accumulation(keras.Sequential([keras.Input((4,)), with_statistics()]))


def normalized():
    body = [keras.layers.Dense(3, use_bias=False), keras.layers.BatchNormalization(momentum=0.5)]
    model = keras.Sequential([keras.Input((4,)), *body, keras.layers.Dense(2, "tanh")])
    return keras_accum.with_accumulation(model)


# A split step never leaves a window open.
SPLIT = {"split": {"micro_batch_size": 3}, "exact": {"micro_batch_size": 2, "batch_norm": "exact"}}
KINDS = {
    "wrapper": mlp,
    "functional": lambda: keras_accum.with_accumulation(with_statistics()),
    "sequential": sequential,
    "subclassed": subclassed,
    **dict.fromkeys(SPLIT, normalized),
}


def make(kind, inner=keras.optimizers.Nadam):
    model = KINDS[kind]()
    # The scale doubles with each update, so a lost one shows.
    optimizer = keras.optimizers.LossScaleOptimizer(inner(0.05), 16.0, 1)
    if kind == "wrapper":
        model.compile(keras_accum.AccumulatingOptimizer(optimizer, 4), "mse")
    else:
        model.compile(optimizer, "mse", **SPLIT.get(kind, {"accumulation_steps": 4}))
    return model


def batches():
    return dataset(regression(sum(SIZES)), SIZES)


def state(model):
    return values([*model.weights, *model.optimizer.variables])


def run_and_save(model, folder):
    """Returns the unbroken run's last state."""

    def save(batch, logs):
        if batch + 1 == SAVED_AFTER:
            model.save(folder / FORMS[0])
            model.save_weights(folder / FORMS[1])
            tf.train.Checkpoint(model=model).write(folder / FORMS[2])

    folder.mkdir(exist_ok=True)
    callback = keras.callbacks.Callback()
    callback.on_train_batch_end = save
    callback.async_safe = False
    model.fit(batches(), callbacks=[callback], shuffle=False, verbose=0)
    return state(model)


def load(kind, path):
    if path.suffix == ".keras":
        return keras.saving.load_model(path)
    model = make(kind)
    if path.suffix == ".h5":
        model.load_weights(path)
    else:
        tf.train.Checkpoint(model=model).read(str(path))
    return model


def go_on(model):
    model.fit(batches().skip(SAVED_AFTER), shuffle=False, verbose=0)
    return state(model)


if __name__ == "__main__":
    root = pathlib.Path(sys.argv[1])
    for kind in sys.argv[2:]:
        for form in FORMS:
            np.savez(root / kind / f"{form}.npz", *go_on(load(kind, root / kind / form)))
