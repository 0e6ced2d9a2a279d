"""`row_wise`, code that no graph shows, `explain`, and what goes to the logger."""

import keras
import models
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from reference import (
    assert_close,
    assert_same,
    assert_same_model,
    batch_norm_first,
    fitted,
    regression,
    state_of,
)

from keras_accum import explain, row_wise, with_accumulation


def without_a_rule(x):
    """Each row's running maximum, by way of an op that the table does not know."""
    flat = tf.reshape(x, [-1])
    return x + tf.reshape(tf.math.segment_max(flat, tf.range(tf.size(flat)) // 2), [-1, 3])[:, :1]


@keras.saving.register_keras_serializable("tests")
class Unknown(layers.Layer):
    def build(self, shape):
        self.gain, self.inner = self.add_weight(shape[1:], "ones"), layers.Dense(6)
        self.inner.build(shape)

    def call(self, x):
        return without_a_rule(self.inner(x) * self.gain)

    def compute_output_shape(self, shape):
        return shape


def marked_function():
    return layers.Lambda(row_wise(without_a_rule), lambda shape: shape)


def in_python():
    @row_wise
    def call(x):
        return tf.ensure_shape(tf.py_function(lambda own: tf.sin(own), [x], x.dtype), x.shape)

    return layers.Lambda(call, lambda shape: shape)


@pytest.mark.parametrize("layer", [lambda: row_wise(Unknown()), marked_function, in_python])
@pytest.mark.slow_on_two
def test_a_block_runs_in_micro_batches(layer, strategy):
    """Its model needs several loops."""
    model = fitted(models.BarlowTwins, layer, strategy=strategy, micro_batch_size=3)
    assert_same_model(model, fitted(models.BarlowTwins, layer))
    found = explain(model, *regression())
    assert not found.whole and len(found.trusted) >= 1


def test_row_wise_returns_what_it_is_given():
    layer = Unknown()
    assert row_wise(layer) is layer
    x = tf.ones((2, 6))
    assert_same([row_wise(without_a_rule)(x)], [without_a_rule(x)])
    with pytest.raises(TypeError, match="a layer or a function"):
        row_wise(3)


def test_the_mark_is_saved(tmp_path):
    model = with_accumulation(models.net(4, 2, row_wise(Unknown())))
    model.compile("sgd", "mse", micro_batch_size=4)
    model.save(tmp_path / "marked.keras")
    assert not explain(keras.saving.load_model(tmp_path / "marked.keras"), *regression()).whole


class Summing(layers.Layer):
    def call(self, x):
        return ops.sum(x, axis=0)


class AddsALoss(layers.Layer):
    def call(self, x):
        self.add_loss(ops.mean(x))
        return x


@pytest.mark.parametrize(
    ("layer", "message"),
    [(Summing, "one entry for each row"), (AddsALoss, "add_loss"), (models.RunningMean, "assign")],
)
def test_what_a_block_may_not_do(layer, message):
    class Net(models.Stock):
        def call(self, x, training=False):
            return self.net(x) + ops.sum(self.block(x, training=training))

    model = Net()
    model.block = row_wise(layer())
    model = with_accumulation(model)
    model(regression()[0])
    model.compile("sgd", "mse", micro_batch_size=4)
    before = state_of(model)
    with pytest.raises(ValueError, match=message):
        model.train_on_batch(*regression())
    assert_same(state_of(model), before)


@pytest.mark.parametrize(("mark", "rows"), [(row_wise, [4, 4, 2]), (lambda call: call, [10])])
def test_python_code_runs_once_on_each_row_however_many_loops_need_it(mark, rows):
    seen = []

    def noisy(x):
        seen.append(len(x))
        return x + np.random.rand(*x.shape).astype("float32")

    @mark
    def in_numpy(x):
        return tf.ensure_shape(tf.numpy_function(noisy, [x], "float32"), (None, 4))

    class Twice(models.Own):
        def predict_step(self, data):
            x = in_numpy(data)
            return x, x + ops.mean(x)

    model = with_accumulation(Twice())
    model.compile(micro_batch_size=4)
    first, second = model.predict(regression(10)[0], verbose=0)
    assert_close([second], [first + first.mean()])
    assert seen == rows


def test_explain_tells_of_each_loop_and_what_runs_whole():
    model = models.HardestHalf()
    model.compile(**model.arguments())
    before = state_of(model)
    found = explain(model, *regression(1000))
    assert_same(state_of(model), before)
    choice = found.whole[0]
    assert (choice.op, choice.file, choice.size) == ("TopKV2", models.__file__, 8000)
    assert f"{models.__file__}:{choice.line}" in str(found) and "8.0 kB" in str(found)
    assert str(found).count("loop ") >= found.loops > 1


def test_something_large_that_runs_whole_is_told_once(caplog):
    model = with_accumulation(models.net(4, 2, Unknown(name="unknown")))
    model.compile("sgd", "mse", micro_batch_size=1000)
    model.fit(*regression(1100), batch_size=1100, verbose=0)
    assert not caplog.text
    model.fit(*regression(100_000), batch_size=50_000, epochs=2, verbose=0)
    (record,) = (record for record in caplog.records if record.name != "tensorflow")
    assert record.name == "keras_accum"
    for words in ("'unknown'", "test_blocks.py, line", " MB", "row_wise"):
        assert words in record.getMessage()


def test_a_step_that_runs_without_xla_is_told_once(caplog):
    model = fitted(models.LabelledOnly, micro_batch_size=3, jit_compile=True)
    assert_same_model(model, fitted(models.LabelledOnly))
    (record,) = (record for record in caplog.records if record.name != "tensorflow")
    for words in ("models.py, line", "without XLA", "multiply by a mask"):
        assert words in record.getMessage()


@pytest.mark.parametrize("size", [{"micro_batch_size": 4}, {"accumulation_steps": 2}], ids=str)
@pytest.mark.parametrize("options", [{}, {"batch_norm": "pooled"}], ids=str)
def test_batch_normalization_brings_no_notice(size, options, caplog):
    model = with_accumulation(batch_norm_first())
    model.compile("sgd", "mse", **size, **options)
    model.fit(*regression(), batch_size=8, epochs=2, verbose=0)
    assert int(model.optimizer.iterations) and "keras_accum: " not in caplog.text


def test_a_stock_step_without_a_plan_says_why(caplog):
    model = with_accumulation(models.net(4, 2))
    model.compile("sgd", lambda y, h: h[:, 0] * y.numpy().max(), micro_batch_size=2)
    assert "cannot be traced" in explain(model, *regression()).no_plan
    assert not caplog.text
