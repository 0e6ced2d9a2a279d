"""A step without a plan is tested once, and warned of only if it surely differs."""

import keras
import models
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras_accum.backend.tensorflow.steps.probe import Probe
from reference import assert_close, assert_same, regression, scope, sgd, values

from keras_accum import AccumulationMixin, with_accumulation
from keras_accum.layers import model_state

pytestmark = pytest.mark.untraceable


def mean(y, p):
    return tf.reduce_sum(tf.square(y - p)) / int(p.shape[0])


def masked_mean(y, p):
    mask = tf.cast(y > 0, "float32")
    return mean(y * mask, p * mask) * int(p.shape[0]) / (tf.reduce_sum(mask) + 1e-7)


def contrastive(y, p):
    scores = tf.matmul(p, y, transpose_b=True)
    return keras.losses.categorical_crossentropy(tf.eye(int(p.shape[0])), scores, True)


def noisy(y, p):
    return mean(y + tf.random.normal(p.shape), p)


def trained(loss, *more, strategy=None, batch=12, cls=keras.Sequential, **options):
    limit = [] if loss == "mse" else [models.AtMost(6)]
    with scope(strategy):
        keras.utils.set_random_seed(0)
        model = with_accumulation(cls([keras.Input((4,)), *models.net(4, 2, *limit, *more).layers]))
        model.compile(sgd(), loss, **{"micro_batch_size": 6, **options})
    x, y = regression(2 * batch)
    if strategy:
        model.fit(x, y, batch_size=batch, verbose=0, shuffle=False)
    for start in () if strategy else (0, batch):
        model.train_on_batch(x[start:][:batch], y[start:][:batch])
    return model


@pytest.mark.parametrize("loss", [masked_mean, contrastive])
@pytest.mark.parametrize("eager", [False, True])
def test_a_loss_that_couples_rows_is_warned_of(loss, eager):
    with pytest.warns(UserWarning, match="couples rows.*whole_batch_loss") as said:
        trained(loss, layers.Dropout(0.5), run_eagerly=eager)
    assert len(said) == 1


def test_so_it_is_on_replicas(mirrored):
    with pytest.warns(UserWarning, match="couples rows"):
        trained(masked_mean, strategy=mirrored, run_eagerly=True)


def test_the_test_gets_what_an_own_step_passes_on():
    class Reordering(AccumulationMixin, keras.Sequential):
        def train_step(self, data):
            return super().train_step((data[0], tf.abs(data[1])))

    trained(masked_mean, cls=Reordering)  # Its mask lets all through.
    with pytest.warns(UserWarning, match="couples rows"):
        trained(contrastive, cls=Reordering)


def test_a_layer_that_couples_rows_is_warned_of_whatever_the_loss_sees():
    centering = layers.Lambda(lambda x: x - tf.reduce_mean(x, 0))
    with pytest.warns(UserWarning, match="couples rows"):
        trained(mean, centering, whole_batch_loss=True)


@pytest.mark.parametrize(
    ("loss", "options"), [(mean, {}), (contrastive, {"whole_batch_loss": True})]
)
def test_a_correct_step_gets_a_notice(loss, options, caplog):
    trained(loss, layers.Dropout(0.5), layers.BatchNormalization(), **options)
    assert caplog.text.count("found no difference") == 1


@pytest.mark.parametrize(
    ("loss", "size", "reason"), [(noisy, 6, "random numbers"), (masked_mean, 1, "too few rows")]
)
def test_what_cannot_be_told_gets_a_notice(loss, size, reason, caplog):
    trained(loss, micro_batch_size=size)
    assert caplog.text.count("is not known") == 1 and reason in caplog.text


def test_the_test_changes_nothing(monkeypatch):
    def state():
        more = layers.Dropout(0.5, seed=1), layers.BatchNormalization(), models.RunningMean()
        model = trained(mean, *more)
        return [*values(model_state.all_variables(model)), np.random.random()]

    tested = state()
    monkeypatch.setattr(Probe, "tell", lambda *_: None)
    assert_same(tested, state())


def in_groups(x):
    """A minibatch standard deviation over groups of 4."""
    return x + tf.tile(tf.math.reduce_variance(tf.reshape(x, [4, -1, 6]), 0), [4, 1])


def with_reshape(function):
    return layers.Lambda(function, lambda shape: shape)


def test_a_reshape_with_two_readings_is_warned_of():
    with pytest.warns(UserWarning, match="test_probe.py.*two readings.*another `micro_batch_size`"):
        trained("mse", with_reshape(in_groups), micro_batch_size=4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.reshape(tf.tanh(tf.reshape(x, [4, -1])), [-1, 6]),
        lambda x: tf.tanh(tf.reshape(x, [4, -1]) @ tf.eye(6)),
    ],
    ids=["both agree", "only for micro-batches"],
)
def test_a_reshape_that_is_written_for_micro_batches_keeps_the_plain_loop(function):
    ours = trained("mse", with_reshape(function), micro_batch_size=4)
    reference = trained("mse", with_reshape(tf.tanh), micro_batch_size=None)
    assert_close(ours.get_weights(), reference.get_weights())
