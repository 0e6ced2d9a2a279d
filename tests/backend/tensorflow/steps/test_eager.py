"""An own step that runs eagerly is traced for each batch."""

import gc
import weakref

import keras
import models
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from reference import assert_close, assert_same_model, cut, fitted, regression, sgd, state_of

from keras_accum import with_accumulation
from keras_accum.backend.tensorflow.schedule import scheduler

SIZES = (5, 5, 5, 6)


class Changing(models.Own):
    """Its Python counts the batches, changes a number, and draws from NumPy."""

    def __init__(self):
        super().__init__()
        self.batches, self.random = 0, np.random.default_rng(0)

    @staticmethod
    def arguments():
        return {"optimizer": sgd(), "run_eagerly": True}

    def objective(self, x, y):
        self.batches += 1
        factor = 1.0 + self.batches // 3
        shift = tf.cond(tf.reduce_max(x) > 0, lambda: factor * x, lambda: x)
        return super().objective(shift + self.noise(), y)

    def noise(self):
        return self.random.normal(size=4).astype("float32")


class Steady(Changing):
    def noise(self):
        return 0.0


@pytest.fixture
def programs(monkeypatch):
    """Weak references to the traces of all plans that are made."""
    made, make = [], scheduler.make_program

    def noting(step, *args):
        made.append(weakref.ref(step.function.graph))
        return make(step, *args)

    monkeypatch.setattr(scheduler, "make_program", noting)
    return made


@pytest.mark.slow_on_two
def test_its_python_runs_once_for_each_batch(strategy, caplog):
    model = fitted(Changing, sizes=SIZES, strategy=strategy, micro_batch_size=2)
    assert_same_model(model, fitted(Changing, sizes=SIZES))
    assert model.batches == len(SIZES) and caplog.text.count("which is slow") == 1


def test_a_plan_is_used_again_while_the_trace_stays_the_same(programs):
    model = fitted(Steady, sizes=SIZES, micro_batch_size=2)
    assert_same_model(model, fitted(Steady, sizes=SIZES))
    assert len(programs) == 2  # A branch holds a number that changes once.


def test_a_step_that_is_called_by_hand_is_eager_too():
    trained = []
    for options in ({"micro_batch_size": 2}, {}):
        keras.utils.set_random_seed(0)
        model = with_accumulation(Changing())
        model.compile(sgd(), **options)
        for batch in cut(regression(), SIZES[:2]):
            model.train_step(tuple(map(tf.constant, batch)))
        trained.append(state_of(model))
    assert_close(*trained)


def test_a_first_batch_that_builds_the_layers_counts_once():
    class Unbuilt(Steady):
        def __init__(self):
            super().__init__()
            self.first = layers.Dense(4)

        def objective(self, x, y):
            return super().objective(self.first(x), y)

    model = with_accumulation(Unbuilt())
    model.compile(**model.arguments(), micro_batch_size=2)
    model.train_on_batch(*regression())
    assert model.batches == 1


@pytest.mark.slow
def test_old_traces_are_freed(programs):
    model = fitted(Changing, sizes=(1,) * 14, micro_batch_size=2)
    gc.collect()
    assert len(programs) == model.batches == 14
    assert sum(graph() is not None for graph in programs) <= 9


@pytest.mark.parametrize("cls", [Changing, Steady])
def test_tf_random_does_not_repeat_itself(cls):
    class Drawing(cls):
        def train_step(self, data):
            shapes = tf.shape(data[1]), tf.shape(data[1]), [2]
            draws = [tf.reshape(tf.random.uniform(shape), [-1])[:2] for shape in shapes]
            return {**super().train_step(data), "draws": tf.concat(draws, 0)}

    model = with_accumulation(Drawing())
    model.compile(**cls.arguments(), micro_batch_size=2)
    draws = [model.train_on_batch(*regression(), return_dict=True)["draws"] for _ in range(4)]
    assert len(np.unique(draws)) == 4 * 6
