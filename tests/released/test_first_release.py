"""Programs that were written against the first release, and must go on working."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from reference import (
    FLOAT32,
    assert_close,
    assert_matches,
    check,
    cut,
    error,
    mlp,
    regression,
    sgd,
    train_ours,
    train_reference,
)

from keras_accum import AccumulationMixin, row_wise, with_accumulation

EVEN = ((8,), (8,))


def around(layer, *more):
    def make():
        body = [layers.Dense(5, "tanh"), layer(), *(each() for each in more), layers.Dense(2)]
        return keras.Sequential([keras.Input((4,)), *body])

    return make


def norm():
    return layers.BatchNormalization(momentum=0.5)


def spread_in_numpy(y_true, y_pred):
    return ops.mean(ops.square(y_true - y_pred)) / float(np.std(y_pred.numpy()))


@pytest.mark.untraceable
@pytest.mark.parametrize("batch_norm", ["pooled", "exact"])
def test_an_eager_loss_that_needs_the_whole_batch(batch_norm):
    make = around(norm, norm) if batch_norm == "exact" else mlp
    options = {"whole_batch_loss": True, "batch_norm": batch_norm}
    check(make, regression(), options, loss=spread_in_numpy, run_eagerly=True)


class NeedsItsRows(layers.Layer):
    def call(self, x):
        return ops.reshape(ops.tanh(ops.reshape(x, (-1,))), (int(x.shape[0]), -1))

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.parametrize("mode", ["split", "across", {"batch_norm": "exact"}], ids=str)
def test_a_layer_that_needs_its_rows_as_a_number(mode):
    make = around(NeedsItsRows, norm, norm) if isinstance(mode, dict) else around(NeedsItsRows)
    data, windows = regression(16), ((4, 4), (4, 4))
    reference = train_reference(make, data, windows, loss="mse")
    keras.utils.set_random_seed(0)
    model = with_accumulation(make())
    options = {"micro_batch_size": 4, **(mode if isinstance(mode, dict) else {})}
    model.compile(sgd(), "mse", **({"accumulation_steps": 2} if mode == "across" else options))
    size = 4 if mode == "across" else 8
    model.fit(*data, batch_size=size, shuffle=False, verbose=0)
    assert_matches(model, reference)
    assert_close([model.predict(data[0], size, verbose=0)], [reference(data[0])], 1e-4)


class MadeForFourRows(NeedsItsRows):
    def call(self, x):
        return ops.reshape(x, (4, -1)) * ops.ones((4, 5))


def test_a_layer_that_holds_the_micro_batch_size_needs_the_stream():
    reference = train_reference(around(layers.Identity), regression(16), EVEN, loss="mse")
    keras.utils.set_random_seed(0)
    model = with_accumulation(around(MadeForFourRows)())
    model.compile(sgd(), "mse", accumulation_steps=2, hold_batches=False)
    model.fit(*regression(16), batch_size=4, shuffle=False, verbose=0)
    assert_matches(model, reference)


def test_a_marked_numpy_function_sees_only_micro_batches():
    seen = []

    def in_numpy(x):
        seen.append(len(x))
        return np.sign(x)

    @row_wise
    def call(x):
        return x * tf.ensure_shape(tf.numpy_function(in_numpy, [x], x.dtype), x.shape)

    make = around(lambda: layers.Lambda(call, lambda shape: shape))
    reference = train_reference(make, regression(), loss="mse")
    seen.clear()
    model = train_ours(make, regression(), "split", loss="mse")
    assert_matches(model, reference)
    assert seen == [4, 4, 2, 4, 4, 3]
    model.evaluate(*regression(), verbose=0)
    model.predict(regression()[0], verbose=0)
    assert max(seen) == 4


@pytest.mark.parametrize("eager", [False, pytest.param(True, marks=pytest.mark.untraceable)])
@pytest.mark.parametrize("mode", ["split", "across"])
def test_a_train_step_that_calls_the_mixins(mode, eager):
    class Doubling(AccumulationMixin, keras.Sequential):
        def train_step(self, data):
            x = data[0].numpy() if eager else data[0]
            return {**super().train_step((2 * x, data[1])), "extra": tf.constant(1.0)}

    x, y = regression()
    reference = train_reference(mlp, (2 * x, y), loss="mse")
    model = train_ours(lambda: Doubling(mlp().layers), (x, y), mode, loss="mse", run_eagerly=eager)
    assert_close(model.get_weights(), reference.get_weights())
    assert model.history.history["extra"] == [1]


@pytest.mark.parametrize("traced", [False, True])
def test_train_step_called_by_hand(traced):
    reference = train_reference(mlp, regression(16), EVEN, loss="mse")
    keras.utils.set_random_seed(0)
    model = with_accumulation(mlp())
    model.compile(sgd(), "mse", micro_batch_size=4)
    step = tf.function(model.train_step) if traced else model.train_step
    for batch in cut(regression(16), (8, 8)):
        logs = step(batch)
    assert_matches(model, reference, logs=False)
    assert_close([logs["loss"]], reference.history.history["loss"])


@pytest.mark.untraceable
def test_an_own_test_step_that_cannot_be_traced_runs_whole():
    class Own(keras.Sequential):
        def test_step(self, data):
            return {"rows": tf.constant(float(len(data[0].numpy())))}

    model = with_accumulation(Own(mlp().layers))
    model.compile("sgd", "mse", micro_batch_size=4, run_eagerly=True)
    assert model.test_on_batch(*regression(8), return_dict=True) == {"rows": 8}


def ghost_step(model, batch, sizes):
    """Pooled, by hand: each micro-batch's gradient in stock Keras, weighted by its rows."""
    totals, inputs = [0.0] * len(model.trainable_weights), []
    moving = [weight.numpy() for weight in model.non_trainable_weights]
    for x, y in cut(batch, sizes):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(keras.losses.mean_squared_error(y, model(x, training=True)))
        gradients = tape.gradient(loss, model.trainable_weights)
        totals = [t + g / sum(sizes) for t, g in zip(totals, gradients, strict=True)]
        inputs.append(model.layers[0](x))
    inputs = np.concatenate(inputs)
    pooled = inputs.mean(0), inputs.var(0)
    for weight, old, new in zip(model.non_trainable_weights, moving, pooled, strict=True):
        weight.assign((old + new) / 2)
    model.optimizer.apply(totals, model.trainable_weights)


@pytest.mark.parametrize(
    ("mode", "replicas", "options"),
    [
        ("across", 1, {}),
        ("split", 1, {}),
        ("split", 1, {"run_eagerly": True}),
        ("split", 1, {"jit_compile": True}),
        ("split", 2, {}),
    ],
    ids=str,
)
def test_pooled_is_as_it_was(mode, replicas, options, mirrored):
    sizes = (4, 3) * 2 if replicas == 2 else (4, 4, 4, 2)
    data, make = regression(28), around(norm)
    reference = make()
    start = reference.get_weights()
    reference.compile(sgd())
    for batch in cut(data, (14, 14)):
        ghost_step(reference, batch, sizes)
    strategy = mirrored if replicas == 2 else None
    model = train_ours(
        make,
        data,
        mode,
        (sizes,) * 2,
        strategy=strategy,
        loss="mse",
        batch_norm="pooled",
        **options,
    )
    assert error(model.get_weights(), reference.get_weights(), start) <= FLOAT32
