"""The runs whose files the third release saved, in the middle of their second window.

They lie in `tests/saved/third_release/BACKEND/KIND`. `third_release.py FOLDER` wrote them, with
that release's own code.
"""

import pathlib
import pickle
import sys
import warnings

import keras
import numpy as np
from keras import layers, ops
from reference import BACKEND, dataset, regression, tf, tokens, values

import keras_accum

SIZES, SAVED_AFTER, STEPS = (5, 2, 4, 3, 3, 6, 2, 4, 2, 3, 5, 2), 6, 4
ROWS = sum(SIZES)


@keras.saving.register_keras_serializable("tests")
class CountsTokens(keras.Sequential):
    def count_samples(self, data):
        return ops.sum(ops.cast(data[0] > 0, "int32"))


def dense(*more, dtype=None, **kwargs):
    body = [layers.Dense(5, "tanh", dtype=dtype, **kwargs), *more, layers.Dense(2)]
    return keras.Sequential([keras.Input((4,)), *body])


def tagger(cls=keras.Sequential, mask_zero=True):
    body = [layers.Embedding(9, 4, mask_zero=mask_zero), layers.Dense(9, "softmax")]
    return cls([keras.Input((6,), dtype="int32"), *body])


def normalized_tagger():
    model = tagger(mask_zero=False)
    model.add(layers.BatchNormalization(momentum=0.5))
    model.add(layers.Softmax())
    return model


def normalized():
    return dense(layers.BatchNormalization(momentum=0.5))


def text():
    ids, labels = tokens(ROWS)
    return ids, np.maximum(labels, 0)


def numbers():
    return regression(ROWS)


WORDS, SUMMED = "sparse_categorical_crossentropy", keras.losses.MeanSquaredError(reduction="sum")
# For each kind: the model, its loss and its data.
KINDS = {
    "tokens": (lambda: tagger(CountsTokens), WORDS, text),
    "summed": (dense, SUMMED, numbers),
    "penalised": (lambda: dense(kernel_regularizer="l2"), SUMMED, numbers),
    "float16": (lambda: dense(dtype="mixed_float16"), "mse", numbers),
    "pooled": (normalized, "mse", numbers),
    "embedding": (lambda: tagger(mask_zero=False), WORDS, text),
    "held": (dense, "dice", numbers),
    "split": (normalized_tagger, WORDS, text),
}


def options_of(kind, backend):
    """What the run passed to `accumulate`. On JAX that release streamed only on request."""
    if kind == "split":
        return {"micro_batch_size": 2}
    streams = backend == "jax" and kind in ("tokens", "float16", "embedding")
    return {"accumulation_steps": STEPS, **({"hold_batches": False} if streams else {})}


def trained_batches(kind, backend):
    """How many batches a file has learned from. Those that were held are not in it."""
    is_held = kind == "held" or (backend == "jax" and kind in ("pooled", "penalised"))
    return STEPS if is_held else SAVED_AFTER


def make(kind, backend=BACKEND, **more):
    make_model, loss, _ = KINDS[kind]
    model, optimizer = make_model(), keras.optimizers.Adam(0.02, epsilon=1e-3)
    if kind == "float16":  # The scale doubles with each update, so a lost one shows.
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, 16.0, 1)
    if (kind, backend) == ("summed", "jax"):
        optimizer = keras_accum.AccumulatingOptimizer(optimizer, STEPS, reduction="sum")
    model.compile(optimizer, loss)
    return keras_accum.accumulate(model, **options_of(kind, backend), **more)


def batches(kind):
    return dataset(KINDS[kind][2](), SIZES)


def state(model):
    return values([*model.weights, *model.optimizer.inner_optimizer.variables])


def run_and_save(kind, folder):
    class Saving(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch + 1 == SAVED_AFTER:
                self.model.save(folder / "model.keras")
                self.model.save_weights(folder / "model.weights.h5")
                (folder / "model.pickle").write_bytes(pickle.dumps(self.model))
                if BACKEND == "tensorflow":
                    tf.train.Checkpoint(model=self.model).write(folder / "checkpoint")

    folder.mkdir(parents=True)
    keras.utils.set_random_seed(0)
    model = make(kind)
    model.fit(batches(kind), callbacks=[Saving()], shuffle=False, verbose=0)
    np.savez(folder / "finished.npz", *state(model))


if __name__ == "__main__":
    warnings.simplefilter("always")
    for name in KINDS:
        run_and_save(name, pathlib.Path(sys.argv[1], BACKEND, name))
