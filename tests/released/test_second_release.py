"""Programs that use what the second release added, and must go on working."""

import keras
import models
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from reference import (
    assert_close,
    assert_same_model,
    cut,
    fitted,
    mlp,
    regression,
    sgd,
    state_of,
    take,
)

import keras_accum


def test_what_explain_returns():
    model = models.SimClr()
    model.compile(sgd())
    found = keras_accum.explain(model, *regression(64))
    assert (found.loops, found.no_plan, list(found.trusted)) == (3, None, [])
    product = found.whole[0]
    assert (product.op, product.layer, product.file) == ("MatMul", None, models.__file__)
    assert product.size == 64 * 64 * 4 and f"{product.file}:{product.line}" in str(found)
    model = mlp()
    model.compile("sgd", lambda y, y_pred: y_pred * y.numpy().std())
    assert "cannot be traced" in keras_accum.explain(model, *regression()).no_plan


def test_row_wise_on_a_function_a_layer_and_a_class():
    @keras_accum.row_wise
    class Diagonal(layers.Layer):
        def call(self, x):
            return tf.reduce_sum(tf.map_fn(tf.linalg.tensor_diag, x), 1)

    @keras_accum.row_wise
    def pick(x):
        rows = tf.shape(x)[0]
        return x * tf.gather_nd(x, tf.stack([tf.range(rows), tf.zeros(rows, "int32")], 1))[:, None]

    parts = (
        Diagonal,
        lambda: layers.Lambda(pick, lambda shape: shape),
        lambda: keras_accum.row_wise(layers.Dense(6)),
    )
    model = fitted(models.Own, *parts, micro_batch_size=3)
    assert_same_model(model, fitted(models.Own, *parts))
    found = keras_accum.explain(model, *regression())
    assert len(found.trusted) == 3 and not found.whole


def test_a_count_that_gives_a_shape_within_a_marked_call():
    @keras_accum.row_wise
    def first_column(x, rows):
        at = tf.stack([tf.range(rows), tf.zeros([rows], "int32")], 1)
        return tf.reshape(tf.gather_nd(x, at), [rows, 1])

    class Counts(models.Own):
        def objective(self, x, y):
            return models.mse(y, self(x) * first_column(self(x), tf.shape(x)[0]))

    assert_same_model(fitted(Counts, micro_batch_size=3), fitted(Counts))


def test_count_samples_weighs_and_fills_the_window():
    class Tokens(models.MaskedMean):
        def count_samples(self, data):
            return ops.sum(ops.cast(data[1] >= 0, "int32"))

    data = take(Tokens.data(), 0, 10)
    budget = int((data[1] >= 0).sum())
    model = fitted(Tokens, sizes=(5, 1, 4), data=data, samples_per_update=budget)
    assert_same_model(model, fitted(Tokens, sizes=(10,), data=data), logs=False)


@pytest.mark.parametrize(
    ("options", "sizes"),
    [({"accumulation_steps": 2}, (7, 3, 5, 6)), ({"micro_batch_size": 3}, (10, 11))],
    ids=str,
)
def test_a_teacher_that_moves_with_each_update(options, sizes):
    class Teacher(models.Own):
        def __init__(self):
            super().__init__()
            self.average = tf.Variable(tf.zeros(2), trainable=False)

        def train_step(self, data):
            logs = super().train_step(data)
            moved = (self.average + self.net.weights[-1]) / 2
            is_due = getattr(self.optimizer, "has_updated", True)
            self.average.assign(tf.where(is_due, moved, self.average))
            return logs

    assert_same_model(fitted(Teacher, sizes=sizes, **options), fitted(Teacher), logs=False)


@pytest.mark.parametrize("options", [{"micro_batch_size": 3}, {"accumulation_steps": 2}], ids=str)
def test_the_gradient_norm(options):
    data, model = regression(8), keras_accum.with_accumulation(models.Own())
    expected = tf.linalg.global_norm(
        tf.function(lambda: tf.gradients(model.objective(*data), model.trainable_weights))()
    )
    steps = options.get("accumulation_steps", 1)
    model.compile(keras_accum.AccumulatingOptimizer("sgd", steps, track_norm=True), **options)
    for batch in cut(data, (8,) if steps == 1 else (5, 3)):
        model.train_on_batch(*batch)
    assert_close([model.optimizer.gradient_norm], [expected])


def test_a_gan_whose_author_wrapped_its_optimizers():
    """It was written for micro-batches: each optimizer updates once its own window is full."""

    def arguments():
        wrapped = (keras_accum.AccumulatingOptimizer(sgd(), steps) for steps in (2, 4))
        return dict(zip(("critic_optimizer", "generator_optimizer"), wrapped, strict=True))

    model = keras_accum.with_accumulation(models.Gan())
    model.compile(**arguments())
    model.fit(models.Gan.data()[:16], batch_size=4, verbose=0)
    assert int(model.critic_optimizer.iterations.numpy()) == 2
    assert int(model.generator_optimizer.iterations.numpy()) == 1


@pytest.mark.parametrize("cls", [models.Gan, models.BarlowTwins])
def test_an_own_step_within_the_users_own_function(cls):
    keras.utils.set_random_seed(0)
    model = keras_accum.with_accumulation(cls())
    model.compile(**cls.arguments(), micro_batch_size=3)
    step = tf.function(model.train_step)
    for batch in cut(cls.data(), (10, 11)):
        step(tf.nest.map_structure(tf.constant, batch))
    assert_close(state_of(model), state_of(fitted(cls)), 1e-4)
    assert np.isfinite(state_of(model)[0]).all()
