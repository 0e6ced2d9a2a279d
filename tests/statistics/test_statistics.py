"""Pooled moving statistics."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from reference import (
    MODES,
    OLDEST_KERAS,
    ROWS,
    assert_close,
    assert_replicas_agree,
    assert_same,
    batch_norm_first,
    check,
    regression,
    rng,
    train_ours,
    train_reference,
    values,
)

from keras_accum import with_accumulation
from keras_accum.statistics import moments

Norm = layers.BatchNormalization


def statistics(model):
    return [weight for weight in model.weights if weight.name.startswith("moving")]


def check_statistics(make, x, mode, strategy=None, **kwargs):
    """The layers here see the inputs themselves, so pooling must give the large batch's values."""
    data = x, np.zeros((len(x), 1), "float32")

    def loss(_, y_pred):
        return ops.mean(ops.reshape(y_pred, (-1, int(np.prod(y_pred.shape[1:])))), axis=1)

    frozen = {"optimizer": lambda: keras.optimizers.SGD(0.0), "loss": loss}
    reference = train_reference(make, data, **frozen)
    model = train_ours(make, data, mode, strategy=strategy, batch_norm="pooled", **frozen, **kwargs)
    assert_close(values(statistics(model)), values(statistics(reference)))
    assert_replicas_agree(model.weights)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    return model


def normal(*shape):
    return rng().normal(2.0, 3.0, (ROWS, *shape)).astype("float32")


class Logged(Norm):
    def call(self, inputs, training=None, mask=None):
        return super().call(ops.log1p(ops.abs(inputs)), training=training, mask=mask)


def many_kinds():
    x = keras.Input((3, 5, 4))
    shared, nested = Norm(momentum=0.6), keras.Sequential([keras.Sequential([Norm(momentum=0.5)])])
    branches = [
        Norm(momentum=0.0)(x),
        Norm(momentum=1.0)(x),
        Norm(axis=1, momentum=0.5)(x),
        Norm(trainable=False)(x),
        Logged(momentum=0.5)(x),
        nested(x),
        shared(2 * shared(x) * 0 + x * 3 + 1),
    ]
    return keras.Model(x, layers.Add()(branches))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow_on_two
def test_many_kinds_of_layer(mode, strategy):
    check_statistics(many_kinds, normal(3, 5, 4), mode, strategy)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow_on_two
def test_masked_positions_do_not_count(mode, strategy):
    x = normal(6, 2)  # With one channel and a mask, stock Keras fails on JAX.
    x[np.arange(6) >= rng(1).integers(1, 6, (ROWS, 1))] = 0

    def make():
        tail = [Norm(momentum=0.5), layers.GlobalAveragePooling1D()]
        return keras.Sequential([keras.Input((6, 2)), layers.Masking(), *tail])

    check_statistics(make, x, mode, strategy)


@pytest.mark.parametrize("mode", MODES)
def test_synchronized(mode, mirrored):
    check_statistics(
        lambda: batch_norm_first(momentum=0.5, synchronized=True), normal(4), mode, mirrored
    )


class Lazy(keras.Model):
    def build(self, shape):
        self.norm = Norm(momentum=0.5)
        self.norm.build(shape)

    def call(self, x):
        return self.norm(x)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("how", [{}, {"run_eagerly": True}, {"jit_compile": True}], ids=str)
def test_a_lazily_built_model(mode, how):
    check_statistics(Lazy, normal(4), mode, **how)


class Rematerialized(Lazy):
    def call(self, x, training=None):
        return keras.remat(lambda x: self.norm(x, training=training))(x)


@pytest.mark.tensorflow
def test_rematerialisation_takes_as_many_momentum_steps_as_in_keras():
    check_statistics(Rematerialized, normal(4), "streamed")


def test_two_clusters_pool_to_the_variance_between_them():
    model = with_accumulation(keras.Sequential([keras.Input((1,)), Norm(momentum=0.0)]))
    model.compile("sgd", "mse", accumulation_steps=2, batch_norm="pooled")
    before = model.get_weights()
    model.train_on_batch(np.array([[-6.0], [-4.0]]), np.zeros((2, 1)))
    assert_same(model.get_weights(), before)
    model.train_on_batch(np.array([[4.0], [6.0]]), np.zeros((2, 1)))
    assert_close(values(statistics(model)), [[0], [26]])


@pytest.mark.tensorflow
def test_merging_keeps_its_precision_at_a_large_mean():
    x = rng().normal(1e8, 0.1, (100, 2))
    parts = [moments.of(part, [0]) for part in np.split(x, [1, 1, 30, 31])]
    assert_close(moments.merge(*parts), [[100, 100], x.mean(0), x.var(0)], 1e-6)


@pytest.mark.skipif(not hasattr(Norm(), "renorm"), reason="needs a newer Keras")
def test_renorm_is_refused_in_a_streamed_window():
    model = with_accumulation(batch_norm_first(renorm=True))
    with pytest.raises(ValueError, match="renorm=True"):
        model.compile("sgd", accumulation_steps=2, hold_batches=False)


class OwnUpdate(Norm):
    def call(self, inputs, training=None):
        self.moving_mean.assign(ops.mean(inputs, axis=0))
        return inputs * self.gamma + self.beta


class InCond(layers.Layer):
    def __init__(self):
        super().__init__()
        self.norm = Norm()

    def build(self, shape):
        self.norm.build(shape)

    def call(self, x):
        return ops.cond(ops.sum(self.norm.gamma) > 0, lambda: self.norm(x), lambda: x)


@pytest.mark.tensorflow
@pytest.mark.parametrize(("layer", "cause"), [(OwnUpdate, "super"), (InCond, "within a `cond`")])
def test_statistics_out_of_reach_are_refused_and_layers_left_as_they_were(layer, cause):
    model = with_accumulation(keras.Sequential([keras.Input((4,)), layer(), layers.Dense(2)]))
    model.compile("sgd", "mse", accumulation_steps=2, hold_batches=False)
    with pytest.raises(ValueError, match=cause):
        model.train_on_batch(*regression())
    assert type(model.layers[0]) is layer
    assert {type(weight) for weight in model.weights} == {keras.Variable}


@pytest.mark.skipif(OLDEST_KERAS, reason="There the added loss is a sum beside a mean.")
def test_a_synchronised_layer_does_not_mix_up_the_replicas_added_losses(mirrored):
    """With one step to a window it sees the whole batch, so the result is the large batch's."""

    def make():
        body = [layers.Dense(3, activity_regularizer="l2"), layers.Dense(2)]
        norm = layers.BatchNormalization(synchronized=True)
        return keras.Sequential([keras.Input((4,)), body[0], norm, body[1]])

    check(make, regression(), "across", mirrored, windows=((10,), (10,)), loss="mse")
