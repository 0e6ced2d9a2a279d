"""`recalibrate_statistics`."""

import keras
import numpy as np
import pytest
from keras import layers
from reference import (
    Batches,
    assert_close,
    assert_same,
    cut,
    dataset,
    mlp,
    rng,
    scope,
    tf,
    tokens,
    values,
)

from keras_accum import recalibrate_statistics

ROWS = 23


def far_from_zero():
    return rng().normal(1000, 0.1, (ROWS, 3)).astype("float32")


def statistics(layer):
    return values(layer.non_trainable_weights[:2])


def assert_fitted(layer, inputs):
    inputs = keras.ops.convert_to_numpy(inputs).astype("float64").reshape(-1, inputs.shape[-1])
    for ours, expected in zip(statistics(layer), (inputs.mean(0), inputs.var(0)), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-6, atol=1e-7)


def normalizer():
    return keras.Sequential([keras.Input((3,)), layers.BatchNormalization(), layers.Dense(1)])


@pytest.mark.parametrize("batch_size", [1, 5, 64])
def test_any_batch_size_gives_numpys_result(batch_size, strategy):
    with scope(strategy):
        model = normalizer()
    recalibrate_statistics(model, far_from_zero(), batch_size=batch_size, verbose=0)
    assert_fitted(model.layers[0], far_from_zero())


SIZES = (9, 1, 13)
SOURCES = {
    "arrays": lambda data: data,
    "tf.data": lambda data: dataset(data, SIZES),
    "PyDataset": lambda data: Batches(cut(data, SIZES)),
    "generator": lambda data: (batch for batch in cut(data, SIZES)),
}


@pytest.mark.parametrize("labels", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_each_layer_is_fitted_to_what_it_really_gets(source, labels):
    x = rng().normal(5, 3, (ROWS, 3)).astype("float32")
    body = [
        layers.Rescaling(0.5),
        layers.Normalization(mean=1.0, variance=4.0),
        layers.Normalization(),
        layers.Dense(3, "relu"),
        layers.Normalization(),
        layers.Dense(2, "tanh"),
        layers.Dropout(0.5),
        layers.BatchNormalization(),
    ]
    model = keras.Sequential([keras.Input((3,)), *body])
    model.predict(x, verbose=0)
    recalibrate_statistics(model, SOURCES[source]((x, x) if labels else x), verbose=0)
    inputs = x
    for i, layer in enumerate(body):
        if i in (2, 4, 7):
            assert_fitted(layer, inputs)
        inputs = layer(inputs)
    assert_close([model.predict(x, verbose=0)], [inputs], 1e-4)
    assert_close([body[1](x)], [(x - 1) / 2])


def test_nothing_else_changes(capsys):
    body = [layers.Dropout(0.5), layers.BatchNormalization(trainable=False), normalizer()]
    model = keras.Sequential([keras.Input((3,)), *body])
    model.compile("adam", "mse")
    x = far_from_zero()
    model.train_on_batch(x, x[:, :1])
    fitted = list(map(id, body[2].layers[0].non_trainable_weights))
    everything = [*model.variables, *model.metrics_variables, *model.optimizer.variables]
    others = [variable for variable in everything if id(variable) not in fitted]
    before = values(others)
    recalibrate_statistics(model, x, batch_size=8)
    assert_same(values(others), before)
    assert_fitted(body[2].layers[0], body[1](x))
    assert "3/3" in capsys.readouterr().out


def test_masked_positions_do_not_count():
    ids, _ = tokens()
    model = keras.Sequential([layers.Embedding(9, 4, mask_zero=True), layers.BatchNormalization()])
    recalibrate_statistics(model, ids, batch_size=4, verbose=0)
    assert_fitted(model.layers[1], keras.ops.convert_to_numpy(model.layers[0](ids))[ids > 0])


def test_several_inputs():
    a, b = keras.Input((3,)), keras.Input((3,))
    model, x = keras.Model([a, b], layers.BatchNormalization()(a - b)), far_from_zero()
    for data in ([x, x[::-1]], (x, x[::-1]), ([x, x[::-1]], x)):
        model.layers[-1].moving_variance.assign(np.ones(3))
        recalibrate_statistics(model, data, verbose=0)
        assert_fitted(model.layers[-1], x - x[::-1])


@pytest.mark.tensorflow
def test_endless_data_needs_steps():
    model, x = normalizer(), far_from_zero()
    endless = dataset(x, SIZES).repeat()
    with pytest.raises(ValueError, match="Pass `steps`"):
        recalibrate_statistics(model, endless, verbose=0)
    recalibrate_statistics(model, endless, steps=2, verbose=0)
    assert_fitted(model.layers[0], x[:10])


class Interrupted(keras.utils.Progbar):
    rounds = 0

    def update(self, current, values=None, finalize=None):
        type(self).rounds += current == 1
        if self.rounds == 2:
            raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("spoil", "kind", "message"),
    [
        (lambda x: x[:0], ValueError, "no rows"),
        (lambda x: dataset(x, SIZES).take(0), ValueError, "no rows"),
        (lambda x: (batch for batch in ()), ValueError, "no rows|empty"),
        (lambda x: np.concatenate([x, x[:1] * np.nan]), ValueError, "not all finite"),
        (lambda x: dataset(x, SIZES), KeyboardInterrupt, None),
    ],
)
def test_a_failure_changes_nothing(spoil, kind, message, monkeypatch):
    if kind is KeyboardInterrupt:  # In the second pass, after the first has set its layer.
        monkeypatch.setattr(keras.utils, "Progbar", Interrupted)
    model = keras.Sequential([keras.Input((3,)), layers.Normalization(), normalizer()])
    x = far_from_zero()
    before = [*values(model.variables), model.predict(x, verbose=0)]
    with pytest.raises(kind, match=message):
        recalibrate_statistics(model, spoil(x), verbose=0)
    assert_same([*values(model.variables), model.predict(x, verbose=0)], before)


def test_a_model_without_statistics():
    with pytest.raises(ValueError, match="no statistics"):
        recalibrate_statistics(mlp(), tf.ones((2, 4)), verbose=0)
