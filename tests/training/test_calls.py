"""Any sequence of calls gives what a few lines of arithmetic give."""

import contextlib
import random

import keras
import numpy as np
import pytest
from reference import BACKEND, Batches, assert_close, regression

from keras_accum import accumulate

RATE, ROWS = 0.1, 4


class Arithmetic:
    """Linear regression by SGD, on windows of batches."""

    def __init__(self):
        self.kernel, self.window, self.steps = np.zeros((4, 2)), [], 3

    def train(self, batch):
        if not self.window:  # An open window keeps the length that it began with.
            self.length = self.steps
        self.window.append(batch)
        if len(self.window) >= self.length:
            self.flush()

    def flush(self):
        if self.window:
            x, y = map(np.concatenate, zip(*self.window, strict=True))
            self.kernel, self.window = self.kernel - RATE * x.T @ (x @ self.kernel - y) / len(x), []


class Calls:
    """Each method makes one call on the model and on the arithmetic."""

    def __init__(self, seed, is_held, folder):
        self.random, self.folder, self.expected = random.Random(seed), folder, Arithmetic()
        dense = keras.layers.Dense(2, use_bias=False, kernel_initializer="zeros")
        self.model, self.is_held, self.is_split = (
            keras.Sequential([keras.Input((4,)), dense]),
            is_held,
            False,
        )
        self.model.compile(keras.optimizers.SGD(RATE), "mse")
        accumulate(self.model, accumulation_steps=3, hold_batches=is_held)

    def batches(self, count):
        x, y = regression(60)
        return [(x[i : i + ROWS], y[i : i + ROWS]) for i in self.random.sample(range(50), count)]

    def train(self):
        for batch in self.batches(self.random.randint(1, 2)):
            self.model.train_on_batch(*batch)
            self.expected.train(batch)

    def fit(self, stop=None):
        def interrupt(batch, logs=None):
            if batch == stop:
                raise KeyboardInterrupt

        batches, callback = self.batches(4), keras.callbacks.Callback()
        callback.on_train_batch_begin = interrupt
        with pytest.raises(KeyboardInterrupt) if stop else contextlib.nullcontext():
            self.model.fit(Batches(batches), callbacks=[callback], shuffle=False, verbose=0)
        for batch in batches[:stop]:
            self.expected.train(batch)
        if not stop:
            self.expected.flush()

    def interrupt(self):
        self.fit(stop=self.random.randint(1, 3))

    def flush(self):
        self.model.optimizer.flush()
        self.expected.flush()

    def reset(self):
        self.model.optimizer.reset()
        self.expected.window = []

    def save_and_load(self):
        self.model.save(self.folder / "model.keras")
        self.model = keras.saving.load_model(self.folder / "model.keras")
        if self.is_held:
            to_feed_again, self.expected.window = self.expected.window, []
            for batch in to_feed_again:
                self.model.train_on_batch(*batch)
                self.expected.train(batch)

    def set_steps(self):
        if not self.is_split:
            self.expected.steps = self.model.optimizer.steps = self.random.randint(1, 4)

    def resize(self):
        self.expected.steps, self.is_split = self.random.randint(1, 4), False
        accumulate(self.model, accumulation_steps=self.expected.steps, hold_batches=self.is_held)

    def split(self):
        if BACKEND != "torch":
            accumulate(self.model, micro_batch_size=3)
            self.expected.flush()
            self.expected.steps, self.is_split = 1, True

    def add_an_option(self):
        accumulate(self.model, batch_norm="pooled")


CALLS = (
    "train train train fit interrupt flush reset save_and_load set_steps resize split add_an_option"
)


@pytest.mark.filterwarnings("ignore:The window still holds")
@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(i, marks=pytest.mark.slow) for i in range(1, 12))]
)
@pytest.mark.each_value
def test_a_random_sequence_of_calls(seed, is_held, tmp_path):
    calls, made = Calls(seed, is_held, tmp_path), []
    for name in calls.random.sample(CALLS.split(), len(CALLS.split())):
        getattr(calls, name)()
        made.append(name)
        assert int(calls.model.optimizer.pending_steps) == len(calls.expected.window), made
        assert_close(calls.model.get_weights(), [calls.expected.kernel], 1e-4)
