"""Across steps, what is proved row-wise is streamed, and the rest is held or refused."""

import keras
import models
import numpy as np
import pytest
from keras import layers, ops
from reference import (
    BACKEND,
    FLOAT32,
    across,
    assert_same,
    assert_same_model,
    check,
    cut,
    error,
    feed,
    fitted,
    has_held,
    mlp,
    regression,
    sgd,
    state_of,
    tf,
)

from keras_accum import accumulate, row_wise, verify


def rows_of(x):
    return ops.cast(ops.shape(x)[0], "float32")


def through(function):
    return lambda: models.net(4, 2, layers.Lambda(function, lambda shape: shape))


def balanced(weights):
    """Divided by their columns' sums, and then by their rows'."""
    weights = weights / ops.sum(weights, 0)
    return weights / ops.sum(weights, 1, keepdims=True)


def in_numpy(function, x):
    if BACKEND == "tensorflow":
        return tf.ensure_shape(tf.numpy_function(function, [x], x.dtype), x.shape)
    if BACKEND == "torch":
        pytest.skip("PyTorch has no trace to call Python from.")
    import jax

    described = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(lambda given: function(np.asarray(given)), described, x)


def sign(x):
    return in_numpy(np.sign, x)


@ops.custom_gradient
def with_clipped_gradient(h):
    def gradient(*args, upstream=None):
        return ops.clip(args[0] if upstream is None else upstream, -0.01, 0.01)

    return h * 1.0, gradient


ROW_WISE = {
    "gradients of the framework's own": (through(lambda h: ops.silu(h) + ops.relu(h)), "mse"),
    "plain": (mlp, "mse"),
    "penalised": (lambda: mlp(kernel_regularizer="l2"), keras.losses.Huber(reduction="sum")),
    "a sort within each row": (through(lambda h: ops.sort(h, 1)), "mse"),
    "marked": (through(lambda h: h * row_wise(sign)(ops.stop_gradient(h))), "mse"),
    "frozen statistics": (
        lambda: models.net(4, 2, layers.BatchNormalization(trainable=False)),
        "mse",
    ),
}
NOT_ROW_WISE = {
    "balanced targets": (mlp, lambda y, p: ops.sum(balanced(ops.exp(y)) * p, 1)),
    "balanced outputs": (mlp, lambda _, p: ops.sum(balanced(ops.exp(ops.stop_gradient(p))) * p, 1)),
    "positions": (
        mlp,
        lambda y, p: (
            ops.sum((y - p) ** 2, 1) * ops.cast(ops.arange(ops.shape(y)[0]), "float32") / 9
        ),
    ),
    "sorted": (mlp, lambda y, p: (y - ops.take(p, ops.argsort(y[:, 0]), 0)) ** 2),
    "a gradient of its own": (through(with_clipped_gradient), "mse"),
    "the first row": (through(lambda h: h + h[0]), "mse"),
    "the number of rows": (through(lambda h: h / ops.sqrt(rows_of(h))), "mse"),
    "unmarked": (mlp, lambda y, p: (in_numpy(lambda a: a / a.max(), y) - p) ** 2),
    "a loss for each column": (mlp, keras.losses.Dice(axis=0)),
}


@pytest.mark.parametrize("name", [*ROW_WISE, *NOT_ROW_WISE])
@pytest.mark.each_value
def test_only_what_is_row_wise_is_streamed(name, caplog):
    """The first batch has one row, at which much else looks row-wise too."""
    make, loss = (ROW_WISE | NOT_ROW_WISE)[name]
    model = check(make, regression(), "across", windows=((1, 5, 4), (3, 6, 2)), loss=loss)
    assert has_held(model) == (name in NOT_ROW_WISE) and not caplog.text


def test_two_groups_of_inputs_that_are_equally_large_in_the_first_batch_only():
    class Groups(models.Stock):
        def call(self, inputs):
            self.add_loss(ops.mean(self.net(inputs[1]) ** 2))
            return self.net(inputs[0])

    (x, y), other = regression(9), 2 * regression(12)[0]
    parts = [((x[:4], other[:4]), y[:4]), ((x[4:], other[4:]), y[4:])]
    trained = []
    for batches, options in ((parts, {"accumulation_steps": 2}), ([((x, other), y)], {})):
        keras.utils.set_random_seed(0)
        model = Groups()
        model(parts[0][0])
        start = model.get_weights()
        model.compile(sgd(), "mse")
        feed(accumulate(model, **options), batches)
        trained.append(model.get_weights())
    assert error(*trained, start) <= FLOAT32


def with_objective(objective):
    return type("Changed", (models.Diffusion,), {"objective": objective})


def noisy(self, x, y):
    return models.mse(y, self(x + keras.random.normal((7, 4), seed=self.seed)))


TWO_READINGS = {
    "a sum over a constant": lambda self, x, y: ops.sum((y - self(x)) ** 2) / 7,
    "a reshape": lambda self, x, y: models.mse(y, ops.reshape(self(x), (7, 2))),
    "noise": noisy,
}


@pytest.mark.parametrize("name", TWO_READINGS)
@pytest.mark.each_value
def test_the_rows_of_one_batch_as_a_constant_are_refused(name):
    model = with_objective(TWO_READINGS[name])()
    model.compile(sgd())
    before = state_of(accumulate(model, accumulation_steps=3))
    with pytest.raises(ValueError, match=r"7 rows.*test_paths.py, line \d+.*hold_batches"):
        model.fit(*regression(), batch_size=7, verbose=0)
    assert_same(state_of(model), before)
    accumulate(model, hold_batches=False).optimizer.reset()
    model.fit(*regression(), batch_size=7, verbose=0)
    assert int(model.optimizer.iterations) == 1


@pytest.mark.parametrize("rows", [2, 4])
def test_a_count_that_follows_the_batch_is_no_constant(rows):
    cls = with_objective(
        lambda self, x, y: (
            ops.sum((y - self(x)) ** 2) / rows_of(x) + 0.5 * ops.mean(ops.mean(self(x), 1))
        )
    )
    assert_same_model(across(cls, sizes=[rows] * 3), fitted(cls, sizes=[3 * rows]))


def test_a_stateful_recurrent_layer_is_streamed():
    body = [keras.Input((2, 2), batch_size=4), layers.GRU(2, stateful=True)]
    model, (x, y) = keras.Sequential(body), regression(8)
    model.compile(sgd(), "mse")
    feed(accumulate(model, accumulation_steps=2), cut((x.reshape(8, 2, 2), y), (4, 4)))
    assert int(model.optimizer.iterations) == 1 and not has_held(model)


@pytest.mark.parametrize("size", [{"micro_batch_size": 2}, {"accumulation_steps": 1}], ids=str)
def test_a_stored_number_of_replicas_is_refused_and_an_average_of_two_is_not(size, mirrored):
    stored = with_objective(lambda self, x, y: models.mse(y, self(x)) / self.replicas)
    stored.replicas = 2
    with pytest.raises(ValueError, match=r"divides its loss by 2 at .*test_paths.py"):
        fitted(stored, strategy=mirrored, **size)
    cls = with_objective(lambda self, x, y: (models.mse(y, self(x)) + models.mse(-y, self(-x))) / 2)
    assert_same_model(fitted(cls, strategy=mirrored, **size), fitted(cls))


@pytest.mark.parametrize("mode", ["across", "split"])
def test_a_masked_mean_under_run_eagerly(mode):
    def arguments():
        return {"optimizer": sgd(), "run_eagerly": True}

    train = across if mode == "across" else lambda *a, **k: fitted(*a, **k, micro_batch_size=3)
    assert_same_model(train(models.MaskedMean, arguments=arguments), fitted(models.MaskedMean))


@pytest.mark.untraceable
@pytest.mark.parametrize("mode", ["across", "split"])
@pytest.mark.each_value
def test_a_step_that_needs_values_runs_on_the_whole_batch(mode, caplog):
    class Peeking(layers.Layer):
        def call(self, h, training=False):
            return h / float(np.std(np.asarray(ops.stop_gradient(h)))) if training else h

    def make():
        return models.net(4, 2, Peeking())

    model = check(make, regression(), mode, loss="mse", run_eagerly=True)
    assert len(caplog.records) == 1
    for words in ("test_paths.py", "row_wise", "hold_batches=False"):
        assert words in caplog.text
    assert verify(model, *regression())


def test_a_mean_over_as_many_outputs_as_a_batch_has_rows_has_one_reading():
    options = {"windows": ((2, 2, 2),), "loss": coupled, "metrics": lambda: ["r2_score"]}
    check(mlp, regression(6), "across", **options)


def coupled(y, h):
    return ops.sqrt(ops.mean((y - h) ** 2))
