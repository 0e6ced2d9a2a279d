"""`whole_batch`: a call that must see all rows."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from reference import check, regression, train_ours

from keras_accum import accumulate, explain, row_wise, whole_batch


def by_largest(x):
    return tf.ensure_shape(tf.numpy_function(lambda a: a / np.abs(a).max(), [x], x.dtype), x.shape)


def differentiated(x):
    return tf.ensure_shape(tf.py_function(lambda t: t / tf.norm(t), [x], x.dtype), x.shape)


def net(*middle):
    return keras.Sequential([keras.Input((4,)), *middle, layers.Dense(2)])


@keras.saving.register_keras_serializable("tests")
class Scaled(keras.Layer):
    def call(self, x):
        return by_largest(x)


MARKED = {
    "function": lambda: net(layers.Lambda(whole_batch(by_largest))),
    "layer": lambda: net(whole_batch(Scaled())),
    "gradient": lambda: net(layers.Dense(3), layers.Lambda(whole_batch(differentiated))),
    "nested function": lambda: net(layers.Lambda(whole_batch(tf.function(by_largest)))),
    "around row_wise": lambda: net(layers.Lambda(whole_batch(row_wise(by_largest)))),
    "normalisation": lambda: net(layers.Dense(3, "tanh"), whole_batch(layers.BatchNormalization())),
}


@pytest.mark.each_value
@pytest.mark.slow_on_two
@pytest.mark.parametrize("kind", MARKED)
def test_it_is_exact_and_not_trusted(kind, strategy, caplog):
    model = check(MARKED[kind], regression(), "split", strategy, loss="mse")
    assert not explain(model, *regression()).trusted and not caplog.text


@pytest.mark.parametrize("mode", ["split", "across"])
def test_unmarked_numpy_code_sees_all_rows_too(mode):
    check(lambda: net(Scaled()), regression(), mode, loss="mse")


@pytest.mark.each_value
@pytest.mark.parametrize(("kind", "mode"), [("function", "across"), ("layer", "split")])
def test_it_holds_in_an_eager_step(kind, mode):
    check(MARKED[kind], regression(), mode, loss="mse", run_eagerly=True)


def test_it_is_refused_in_a_streamed_window():
    with pytest.raises(ValueError, match="whole_batch"):
        train_ours(MARKED["function"], regression(), "streamed", loss="mse")


def test_it_is_refused_within_row_wise():
    make = lambda: net(layers.Lambda(row_wise(whole_batch(by_largest))))  # noqa: E731
    with pytest.raises(ValueError, match="one of the two marks"):
        train_ours(make, regression(), "split", loss="mse")


def test_a_layers_mark_is_saved(tmp_path):
    model = accumulate(MARKED["layer"](), micro_batch_size=2)
    model.compile("sgd", "mse")
    model.save(tmp_path / "model.keras")
    plan = explain(keras.saving.load_model(tmp_path / "model.keras"), *regression())
    assert plan.whole[0].op == "PyFunc" and not plan.trusted
