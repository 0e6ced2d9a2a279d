"""Streaming a step of the user's own, and counting what a batch holds."""

import functools

import keras
import models
import numpy as np
import pytest
import tensorflow as tf
from keras import ops
from models import Graphs, graphs
from reference import (
    FLOAT32,
    MIXED,
    across,
    assert_close,
    assert_same_model,
    cut,
    dataset,
    fitted,
    mlp,
    regression,
    scope,
    sgd,
    tokens,
    with_statistics,
)

from keras_accum import AccumulatingOptimizer, with_accumulation


def check(cls, tolerance=FLOAT32, reference=None, **options):
    """A step of the user's own logs what it sees of each micro-batch."""
    model = across(cls, **{"hold_batches": False} | options)
    assert_same_model(model, fitted(reference or cls), tolerance, logs=False)
    return model


@pytest.mark.parametrize("cls", [models.Own, models.Distiller])
@pytest.mark.slow_on_two
def test_an_own_step_is_weighed_by_its_rows(cls, strategy):
    check(cls, strategy=strategy)


def test_samples_per_update(strategy):
    check(models.Own, strategy=strategy, samples_per_update=10)


def test_under_xla():
    check(models.Own, jit_compile=True)


class Summed(models.Own):
    def objective(self, x, y):
        return 0.1 * ops.sum(ops.square(y - self(x)))


def summing():
    return {"optimizer": AccumulatingOptimizer(sgd(), 3, reduction="sum")}


def test_an_own_sum_is_summed(strategy):
    check(Summed, strategy=strategy, arguments=summing, hold_batches="auto")


def test_a_step_that_sums_its_batches_means_may_divide_by_the_replicas(mirrored):
    class Averaged(models.Own):
        def objective(self, x, y):
            return tf.nn.compute_average_loss(ops.mean(ops.square(y - self(x)), -1)) / 3

    model = across(Averaged, sizes=(2,) * 6, strategy=mirrored, arguments=summing)
    assert_same_model(model, fitted(models.Own, sizes=(6, 6)), logs=False)


def test_such_a_step_divides_its_regularizers_too(mirrored):
    def regularized():
        return keras.layers.Dense(2, kernel_regularizer=keras.regularizers.L2(0.3))

    class Whole(models.Own):
        def objective(self, x, y):
            return super().objective(x, y) + ops.sum(self.losses)

    class Averaged(models.Own):
        def objective(self, x, y):
            mean = tf.nn.compute_average_loss(ops.mean(ops.square(y - self(x)), -1))
            return (mean + tf.nn.scale_regularization_loss(ops.sum(self.losses))) / 3

    model = across(Averaged, regularized, sizes=(2,) * 6, strategy=mirrored, arguments=summing)
    assert_same_model(model, fitted(Whole, regularized, sizes=(6, 6)), logs=False)


class WithStatistics(models.Own):
    def __init__(self):
        super().__init__()
        self.norm = with_statistics()

    def objective(self, x, y):
        return super().objective(x, y) + models.mse(y, self.norm(x, training=True))


def test_an_own_step_pools_its_statistics(strategy):
    check(WithStatistics, strategy=strategy)


@pytest.mark.slow_on_two
def test_an_own_step_scales_its_loss(strategy):
    class Wide(models.Own):
        def call(self, x, training=False):
            return ops.cast(self.net(x), "float32")

    keras.config.set_dtype_policy("mixed_float16")
    assert float(check(Wide, MIXED, strategy=strategy).optimizer.loss_scale) == 2**15


class Tagger(models.MaskedMean):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
        self.update(tape.gradient(loss, self.weights), data)
        return {"loss": loss}

    def update(self, gradients, data):
        self.optimizer.apply([tf.convert_to_tensor(g) for g in gradients], self.weights)


def count_tokens(_, data):
    return ops.sum(ops.cast(data[1] >= 0, "int32"))


def test_a_weight_that_the_step_passes_wins(strategy):
    class Weighing(Tagger):
        def update(self, gradients, data):
            self.optimizer.apply(gradients, self.weights, weight=count_tokens(self, data))

        def count_samples(self, data):
            return 1

    check(Weighing, reference=Tagger, strategy=strategy, hold_batches="auto")


@pytest.mark.parametrize("base", [Tagger, models.MaskedMean, models.LossOnTheSpot])
@pytest.mark.slow_on_two
def test_count_samples_makes_a_mean_over_tokens_exact(base, strategy):
    check(type("Counting", (base,), {"count_samples": count_tokens}), strategy=strategy)


@pytest.mark.slow_on_two
def test_a_budget_of_tokens(strategy):
    cls = type("Counting", (models.MaskedMean,), {"count_samples": count_tokens})
    counts = [int((labels >= 0).sum()) for _, labels in cut(tokens(), (3,) * 7)]
    windows, held, rows = [], 0, 0
    for count in counts:
        held, rows = held + count, rows + 3
        if held >= 20:
            windows, held, rows = [*windows, rows], 0, 0
    model = across(cls, sizes=(3,) * 7, strategy=strategy, samples_per_update=20)
    assert_same_model(model, fitted(cls, sizes=[*windows, *[rows] * bool(rows)]))


class CountedGraphs(Graphs):
    def count_samples(self, data):
        return ops.shape(data[1])[0]


@pytest.mark.parametrize("option", [{"samples_per_update": 9}, {"accumulation_steps": 3}], ids=str)
def test_graphs_are_counted_by_count_samples_and_never_by_their_atoms(option):
    def train(cls):
        model = with_accumulation(cls())
        model.compile("sgd", "mse", **option)
        for batch in graphs(9):
            model.train_on_batch(*batch)
        return model

    model = train(CountedGraphs)
    assert int(model.optimizer.iterations) == 3
    if "samples_per_update" in option:
        with pytest.raises(ValueError, match="Override `count_samples`"):
            train(Graphs)


def test_a_shared_input_is_not_counted():
    class Conditioned(models.Stock):
        def call(self, inputs):
            return self.net(inputs[0] * inputs[1])

    (x, y), model = regression(12), with_accumulation(Conditioned())
    model.compile("sgd", "mse", samples_per_update=12)
    for _ in range(2):
        model.train_on_batch([x[:1], x], y)
    assert int(model.optimizer.iterations) == 2


class Teacher(models.Diffusion):
    objective = models.Own.objective

    def train_step(self, data):
        logs, share = models.Own.train_step(self, data), 0.3
        if isinstance(self.optimizer, AccumulatingOptimizer):
            share *= ops.cast(self.optimizer.has_updated, "float32")
        for weight, average in zip(self.net.weights, self.average.weights, strict=True):
            average.assign(average + share * (weight - average))
        return logs


class TeacherInABranch(Teacher):
    def train_step(self, data):
        def follow():
            for weight, average in zip(self.net.weights, self.average.weights, strict=True):
                average.assign(0.7 * average + 0.3 * weight)

        logs = models.Own.train_step(self, data)
        tf.cond(self.optimizer.has_updated, follow, lambda: None)
        return logs


@pytest.mark.parametrize("cls", [Teacher, TeacherInABranch])
@pytest.mark.slow_on_two
def test_a_teacher_that_waits_for_the_update_is_exact(cls, strategy):
    check(cls, reference=Teacher, strategy=strategy)
    assert_same_model(fitted(cls, strategy=strategy, micro_batch_size=3), fitted(Teacher))


class TwoParts(models.Own):
    """Each part has its own loss and its own wrapper."""

    def __init__(self):
        super().__init__()
        self.other = models.net(4, 2)

    def compile(self, optimizer, steps=None):
        super().compile(optimizer)
        self.other_optimizer = AccumulatingOptimizer(sgd(), steps) if steps else sgd()

    def train_step(self, data):
        for part, optimizer in ((self.net, self.optimizer), (self.other, self.other_optimizer)):
            with tf.GradientTape() as tape:
                loss = models.mse(data[1], part(data[0]))
            optimizer.apply(tape.gradient(loss, part.weights), part.weights)
        return self.logs(loss)


def test_an_epochs_end_finishes_every_wrapper(strategy):
    arguments = functools.partial(lambda **more: {"optimizer": sgd(), **more}, steps=3)
    model = across(TwoParts, sizes=(5, 1, 4, 5, 6), strategy=strategy, arguments=arguments)
    assert_same_model(model, fitted(TwoParts), logs=False)


def test_has_updated():
    variable, optimizer = (
        keras.Variable([0.0]),
        AccumulatingOptimizer("sgd", 2, skip_nonfinite=True),
    )
    seen = [bool(optimizer.has_updated)]
    for gradient in (1.0, 1.0, 1.0, np.nan, 1.0):
        optimizer.apply([tf.constant([gradient])], [variable])
        seen.append(bool(optimizer.has_updated))
    for _ in range(2):
        optimizer.flush()
        seen.append(bool(optimizer.has_updated))
    assert seen == [False, False, True, False, False, False, True, False]


@pytest.mark.parametrize("option", [{}, {"micro_batch_size": 2}], ids=str)
@pytest.mark.slow_on_two
def test_the_gradient_norm_is_unscaled_and_unclipped(option, strategy):
    data = regression(8)
    with scope(strategy):
        inner = keras.optimizers.SGD(global_clipnorm=1e-3, loss_scale_factor=64.0)
        optimizer = AccumulatingOptimizer(inner, 1 if option else 2, track_norm=True)
        model = with_accumulation(mlp())
        model.compile(optimizer, "mse", **option)
    plain = mlp()
    plain.set_weights(model.get_weights())
    with tf.GradientTape() as tape:
        loss = models.mse(data[1], plain(data[0]))
    model.fit(dataset(data, (8,) if option else (5, 3)), verbose=0, shuffle=False)
    expected = tf.linalg.global_norm(tape.gradient(loss, plain.weights))
    assert_close([optimizer.gradient_norm], [expected])
    assert AccumulatingOptimizer.from_config(optimizer.get_config()).track_norm


def test_the_norm_costs_nothing_when_off():
    for track_norm in (True, False):
        variable = keras.Variable([0.0])
        optimizer = AccumulatingOptimizer("sgd", 2, track_norm=track_norm)
        step = tf.function(functools.partial(optimizer.apply, [tf.ones(1)], [variable]))
        assert ('"Sqrt"' in str(step.get_concrete_function().graph.as_graph_def())) == track_norm
    with pytest.raises(AttributeError, match="track_norm=True"):
        _ = optimizer.gradient_norm
