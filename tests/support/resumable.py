"""A run that is saved after micro-batch 2 of its second window, and goes on elsewhere.

As a script: `resumable.py FOLDER KIND...` finishes each saved run in a fresh process.
"""

import pathlib
import pickle
import sys

import keras
import numpy as np
from reference import (
    BACKEND,
    beside,
    dataset,
    mlp,
    needs_tensorflow,
    parts,
    regression,
    tf,
    values,
    with_statistics,
)

import keras_accum

SIZES, SAVED_AFTER = (5, 2, 4, 3, 3, 6, 2, 4, 2, 3, 5, 2), 6
FORMS = ("model.keras", "model.weights.h5", "checkpoint")
FORMS_OF_BACKEND = FORMS if BACKEND == "tensorflow" else FORMS[:2]
PICKLE = "model.pickle"


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras_accum.AccumulationMixin, keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.hidden, self.norm, self.head = parts()

    def build(self, shape):
        self.call(keras.ops.zeros((1, shape[-1])))

    def call(self, x):
        return beside(x, self.hidden, self.norm, self.head)


def sequential():
    return keras_accum.with_accumulation(keras.Sequential([keras.Input((4,)), with_statistics()]))


def normalized():
    body = [keras.layers.Dense(3, use_bias=False), keras.layers.BatchNormalization(momentum=0.5)]
    model = keras.Sequential([keras.Input((4,)), *body, keras.layers.Dense(2, "tanh")])
    return keras_accum.with_accumulation(model)


@keras.saving.register_keras_serializable("tests")
class Counted(Subclassed):
    def count_samples(self, data):
        return keras.ops.sum(keras.ops.cast(data[0] > 0, "int32"))


@keras.saving.register_keras_serializable("tests")
class OwnStep(Subclassed):
    """Its average of the weights moves with each update."""

    def build(self, shape):
        super().build(shape)
        self.average = self.add_weight((2,), "zeros", trainable=False)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = keras.ops.mean(keras.ops.square(self(data[0], training=True) - data[1]))
            scaled = self.optimizer.scale_loss(loss)
        self.optimizer.apply(tape.gradient(scaled, self.trainable_weights), self.trainable_weights)
        moved = (self.average + self.head.bias) / 2
        self.average.assign(keras.ops.where(self.optimizer.has_updated, moved, self.average))
        return {"own": loss}


def built(cls):
    model = cls()
    model(np.zeros((1, 4)))
    return model


def marked():
    model = normalized()
    keras_accum.row_wise(model.layers[-1])
    return model


# A split step never leaves a window open.
SPLIT = {"split": {"micro_batch_size": 3}, "exact": {"micro_batch_size": 2, "batch_norm": "exact"}}
KINDS = {
    "wrapper": mlp,
    "functional": lambda: keras_accum.with_accumulation(with_statistics()),
    "sequential": sequential,
    "subclassed": lambda: built(Subclassed),
    **dict.fromkeys(SPLIT, normalized),
}
# What the second release added, each with its options.
SECOND = {
    "norm": (mlp, {}),
    "budget": (lambda: built(Counted), {"samples_per_update": 30, "partial_window": "carry"}),
    "own_across": (lambda: built(OwnStep), {"accumulation_steps": 4}),
    "own_split": (lambda: built(OwnStep), {"micro_batch_size": 2}),
    "marked": (marked, {"micro_batch_size": 2, "batch_norm": "exact", "keep_every": 1}),
    "auto": (normalized, {"micro_batch_size": "auto", "whole_batch_loss": True}),
}


def needs_its_backend(kind):
    """Their own `train_step` is written for TensorFlow."""
    if kind.startswith("own_"):
        needs_tensorflow()


def make(kind, inner=keras.optimizers.Nadam):
    needs_its_backend(kind)
    make_model, options = SECOND.get(kind) or (KINDS[kind], SPLIT.get(kind))
    model = make_model()
    # The scale doubles with each update, so a lost one shows.
    optimizer = keras.optimizers.LossScaleOptimizer(inner(0.05), 16.0, 1)
    if kind in ("wrapper", "norm"):
        more = {"track_norm": True, "adaptive_clip": 0.5} if kind == "norm" else {}
        model.compile(keras_accum.AccumulatingOptimizer(optimizer, 4, **more), "mse")
    else:
        options = {"batch_norm": "pooled", **(options or {"accumulation_steps": 4})}
        model.compile(
            optimizer, "mse", **options, **{"hold_batches": False} if kind == "own_across" else {}
        )
    return model


def batches():
    return dataset(regression(sum(SIZES)), SIZES)


def state(model):
    # JAX has these two among the optimizer's variables, and no file has them.
    own = [v for v in model.optimizer.variables if v.name not in ("updated", "gradient_norm")]
    return values([*model.weights, *own])


def run_and_save(model, folder):
    """Returns the unbroken run's last state."""

    def save(batch, logs):
        if batch + 1 == SAVED_AFTER:
            model = callback.model  # On JAX this puts the state back into the variables.
            model.save(folder / FORMS[0])
            model.save_weights(folder / FORMS[1])
            if BACKEND == "tensorflow":
                tf.train.Checkpoint(model=model).write(folder / FORMS[2])
            (folder / PICKLE).write_bytes(pickle.dumps(model))

    folder.mkdir(exist_ok=True)
    callback = keras.callbacks.Callback()
    callback.on_train_batch_end = save
    callback.async_safe = False
    model.fit(batches(), callbacks=[callback], shuffle=False, verbose=0)
    return state(model)


def load(kind, path):
    needs_its_backend(kind)
    if path.suffix == ".keras":
        return keras.saving.load_model(path)
    if path.name == PICKLE:
        return pickle.loads(path.read_bytes())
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
        for form in FORMS_OF_BACKEND:
            np.savez(root / kind / f"{form}.npz", *go_on(load(kind, root / kind / form)))
