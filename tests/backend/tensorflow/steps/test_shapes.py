"""Batches and steps of other shapes. Each must be exact, and take under half of stock's memory."""

import keras
import models
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from reference import FLOAT32, error, rng, scope, sgd, state_of

import keras_accum


def normal(*shape):
    return rng(sum(shape)).normal(size=shape).astype("float32")


class Wide(models.Own):
    def __init__(self):
        super().__init__(layers.Dense(256, "tanh"), layers.Dense(6))


class SemiSupervised(Wide):
    @staticmethod
    def batch(rows):
        return (normal(rows // 4, 4), normal(rows, 4)), normal(rows // 4, 2)

    def objective(self, x, y):
        labelled, unlabelled = x
        both = self(tf.concat([labelled, unlabelled], 0))
        count = tf.shape(labelled)[0]
        guesses = both[count:]
        is_sure = ops.cast(ops.abs(guesses) > 0.1, "float32")
        unsupervised = ops.sum(is_sure * ops.square(guesses - self(unlabelled / 2)))
        return models.mse(both[:count], y) + unsupervised / (ops.sum(is_sure) + 1)


class FixedSemiSupervised(SemiSupervised):
    def objective(self, x, y):
        both, count = self(tf.concat(x, 0)), x[0].shape[0]
        return models.mse(both[:count], y) + ops.sum(ops.square(both[count:])) / x[1].shape[0]


class Views(Wide):
    @staticmethod
    def batch(rows):
        return normal(2, rows, 4), normal(rows, 2)

    def objective(self, x, y):
        return models.mse(self(x[0]), y) + models.mse(self(x[0]), self(x[1]))


class Unstacking(Views):
    def objective(self, x, y):
        first, second = tf.unstack(x)
        return models.mse(self(first) * self(second), y)


class Repeating(Wide):
    @staticmethod
    def batch(rows):
        return normal(rows, 4), normal(rows, 2)


class InRange(Repeating):
    @tf.function
    def train_step(self, data):
        loss = 0.0
        for _ in tf.range(3):
            loss, gradients = self.gradients(data)
            self.optimizer.apply(gradients, self.trainable_weights)
        return self.logs(loss)


class ClipsEachRow(Repeating):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            losses = ops.mean(ops.square(self(data[0]) - data[1]), 1)
        each = tape.jacobian(losses, self.trainable_weights)
        squares = [tf.reduce_sum(tf.square(g), list(range(1, len(g.shape)))) for g in each]
        factors = (
            1 / tf.maximum(tf.sqrt(tf.add_n(squares)), 1.0) / ops.cast(tf.size(losses), "float32")
        )
        self.optimizer.apply([tf.tensordot(factors, g, 1) for g in each], self.trainable_weights)
        return self.logs(ops.mean(losses))


def trained(cls, sizes, strategy=None, **options):
    with scope(strategy):
        keras.utils.set_random_seed(0)
        model = cls()
        model.compile(keras.optimizers.SGD(0.01))
        model.optimizer.build(model.trainable_weights)
        start = state_of(model)
        if options:
            keras_accum.accumulate(model, **options)
    for rows in sizes:
        batch = tf.nest.map_structure(tf.constant, cls.batch(rows))
        model.fit(tf.data.Dataset.from_tensors(batch), verbose=0, shuffle=False)
        if not options:  # Stock Keras would trace a second shape with an unknown number of rows.
            model.make_train_function(force=True)
    return model, start


@pytest.mark.each_value
@pytest.mark.parametrize(
    "cls", [SemiSupervised, FixedSemiSupervised, Views, Unstacking, InRange, ClipsEachRow]
)
def test_it_is_exact_and_saves_memory(cls):
    (model, start), (reference, _) = (
        trained(cls, (96, 21), micro_batch_size=8),
        trained(cls, (96, 21)),
    )
    assert error(state_of(model), state_of(reference), start) <= FLOAT32
    found = keras_accum.explain(model, *cls.batch(96))
    assert found.peak < found.unsplit_peak / 2, found


@pytest.mark.parametrize("cls", [SemiSupervised, FixedSemiSupervised, InRange])
def test_on_replicas(cls, mirrored):
    """In the last batch each replica has one labelled row."""
    model, start = trained(cls, (21, 8), mirrored, micro_batch_size=3)
    assert error(state_of(model), state_of(trained(cls, (21, 8))[0]), start) <= FLOAT32


def test_single_rows_that_differ_between_replicas_are_not_taken_for_shared(mirrored):
    with pytest.raises(tf.errors.InvalidArgumentError, match="at least two of its rows"):
        trained(SemiSupervised, (8,), mirrored, micro_batch_size=3)


def test_each_round_of_a_loop_draws_its_own_numbers():
    class Drawing(Repeating):
        def train_step(self, data):
            def once(i, rows, single):
                self.net.weights[-1].assign_add(ops.mean(self(data[0]), 0))
                drawn = ops.mean(tf.random.normal(tf.shape(data[0]))), tf.random.uniform(())
                return i + 1, *(
                    tf.where(i == 0, new, old - new)
                    for new, old in zip(drawn, (rows, single), strict=True)
                )

            _, *differences = tf.while_loop(lambda i, *_: i < 2, once, (0, 0.0, 0.0))
            return dict(zip("ab", differences, strict=True))

    model, _ = trained(Drawing, (9,), micro_batch_size=4)
    assert np.all(list(model.history.history.values()))
    assert not keras_accum.explain(model, *Drawing.batch(9)).whole


def test_rows_that_do_not_fit_together_are_refused():
    model = keras_accum.accumulate(models.Own(), micro_batch_size=2)
    model.compile(sgd())
    with pytest.raises(ValueError, match=r"do not fit together.*5 rows and 6 rows"):
        model.train_on_batch(normal(6, 4), normal(5, 2))


@pytest.mark.parametrize(("rows", "notices"), [((4, 3), 1), ((9, 3), 0)])
def test_a_first_batch_that_is_not_cut_gets_a_notice(rows, notices, caplog):
    model = keras_accum.accumulate(models.Own(), micro_batch_size=4)
    model.compile(sgd())
    for count in rows:
        model.train_on_batch(normal(count, 4), normal(count, 2))
    assert caplog.text.count("saves no memory") == notices
