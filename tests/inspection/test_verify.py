"""`verify`, on models that are exact and on models that are wrong in each known way."""

import keras
import models
import numpy as np
import pytest
from keras import layers, ops
from models import Graphs, graphs
from reference import (
    assert_same,
    batch_norm_first,
    cut,
    dataset,
    mlp,
    regression,
    scope,
    state_of,
    tagger,
    tf,
    tokens,
    values,
    with_statistics,
)

from keras_accum import AccumulatingOptimizer, AccumulationMixin, verify, with_accumulation

HELD, SPLIT = {"accumulation_steps": 4}, {"micro_batch_size": 4}
ACROSS = {**HELD, "hold_batches": False}
CROSSENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)


def compiled(model, loss="mse", **options):
    model = with_accumulation(model)
    model.compile("adam", loss, metrics=options.pop("metrics", None), **options)
    return model


def assert_blames(report, *causes):
    assert not report and "not exact" in str(report)
    assert len(report.causes) == len(causes), report
    for found, words in zip(report.causes, causes, strict=True):
        assert words in found and found in str(report)


def with_dropout():
    body = [layers.Dropout(0.5), layers.Reshape((2, 2)), layers.GRU(3, dropout=0.5)]
    return keras.Sequential([keras.Input((4,)), *body, layers.GaussianNoise(1), layers.Dense(2)])


@pytest.mark.parametrize("options", [ACROSS, SPLIT, {"samples_per_update": 8}], ids=str)
def test_dropout_is_no_false_alarm(options):
    report = verify(compiled(with_dropout(), **options), *regression())
    assert report and not report.causes and report.tolerance == 1e-4
    assert "Accumulation is exact" in str(report) and "Noise was switched off" in str(report)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_rounding_is_no_false_alarm(policy):
    keras.config.set_dtype_policy(policy)
    assert verify(compiled(mlp(), **ACROSS), *regression())


def test_all_state_stays_as_it_was(strategy):
    with scope(strategy):
        model = keras.Sequential([keras.Input((4,)), layers.Dropout(0.5), with_statistics()])
        model = compiled(model, metrics=["mae"], **ACROSS)
    model.train_on_batch(*regression(8))
    variables = [*model.variables, *model.metrics_variables, *model.optimizer.variables]
    before = values(variables)
    assert verify(model, *regression())
    assert_same(values(variables), before)
    model.fit(*regression(8), verbose=0)
    assert int(model.optimizer.iterations.numpy()) == 1


def test_batch_normalization():
    report = verify(compiled(batch_norm_first(name="norm"), **ACROSS), *regression())
    assert_blames(report, "is streamed")
    assert report.gradient_error > 0.01 and report.statistics_error < 1e-4
    assert verify(compiled(batch_norm_first(), **HELD), *regression())
    assert verify(compiled(batch_norm_first(trainable=False), **ACROSS), *regression())


def test_a_loss_that_couples_rows():
    x, y = regression()
    model, y = keras.Sequential([mlp(), layers.Activation("sigmoid")]), (y > 0).astype("float32")
    assert_blames(verify(compiled(model, "dice", **ACROSS), x, y), "is streamed")
    assert verify(compiled(model, "dice", **SPLIT), x, y)


def test_outputs_with_different_masks():
    ids, labels = tokens()
    inputs = keras.Input((6,), dtype="int32")
    model = keras.Model(inputs, [tagger(False)(inputs) for _ in range(2)])
    data, loss = (ids, [labels, labels[::-1]]), [CROSSENTROPY] * 2
    for _ in range(3):  # Eager masks are freed, and their addresses used again.
        assert_blames(verify(compiled(model, loss, **ACROSS), *data), "is streamed")
    assert verify(compiled(model, loss, **SPLIT), *data)


def test_a_subclass_with_its_own_loss():
    class Spread(AccumulationMixin, keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return ops.var(y_pred)

    model, (x, _) = Spread(mlp().layers), regression()
    assert not verify(compiled(model, None, **ACROSS), x)
    assert verify(compiled(model, None, **SPLIT), x)


class Center(layers.Layer):
    def call(self, x):
        return x - ops.mean(x, axis=0)


def test_a_layer_that_mixes_rows():
    model = keras.Sequential([mlp(), Center(name="center"), layers.Dense(2)])
    assert_blames(verify(compiled(model, **ACROSS), *regression()), "is streamed")


def test_a_wrapper_that_needs_the_mixin():
    model = tagger(False)
    model.compile(AccumulatingOptimizer("adam", 3), CROSSENTROPY)
    assert_blames(verify(model, *tokens()), "wrapper alone")
    assert verify(with_accumulation(model), *tokens())
    model = mlp()
    model.compile(AccumulatingOptimizer("adam", 3), "mse")
    assert verify(model, *regression())


def test_several_causes_at_once():
    x, y = regression()
    model = keras.Sequential([batch_norm_first(), layers.Activation("sigmoid")])
    report = verify(
        compiled(model, "dice", **ACROSS, batch_norm="pooled"), x, (y > 0).astype("float32")
    )
    assert_blames(report, "is streamed", "pooled")


def test_what_cannot_be_verified():
    x, y = regression()
    with pytest.raises(ValueError, match="compiled to accumulate"):
        verify(mlp(), x, y)
    model = compiled(mlp(), **ACROSS)
    with pytest.raises(ValueError, match="at least 2 rows"):
        verify(model, x[:1], y[:1])
    with pytest.raises(ValueError, match="not finite"):
        verify(model, x, y * np.nan)


class AlwaysNoisy(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seed = keras.random.SeedGenerator(0)

    def call(self, x):
        return x + 3 * keras.random.normal(ops.shape(x), seed=self.seed)

    def compute_output_shape(self, shape):
        return shape


def test_noise_cannot_hide_an_error():
    body = [layers.Dense(4), layers.BatchNormalization(), AlwaysNoisy(), layers.Dense(2)]
    report = verify(
        compiled(keras.Sequential([keras.Input((4,)), *body]), **SPLIT, batch_norm="pooled"),
        *regression(16),
    )
    assert not report and report.tolerance == 1e-4 and "cannot be told" in str(report)


def own(cls, **options):
    model = with_accumulation(cls())
    model.compile(**cls.arguments(), **options)
    return model


@pytest.mark.parametrize("cls", [models.Gan, models.Dino, models.ClippedByHand])
def test_any_step(cls):
    data = cls.data() if cls is not models.Gan else (cls.data(),)
    model = own(cls, **SPLIT)
    before = state_of(model)
    assert verify(model, *data)
    assert_same(state_of(model), before)
    assert verify(own(cls, **HELD), *data)
    report = verify(own(cls, **ACROSS), *data)
    assert not report and "is streamed" in str(report)


@pytest.mark.tensorflow
def test_it_checks_the_plan_itself(monkeypatch):
    from keras_accum.backend.tensorflow.classify import rule_table

    monkeypatch.setitem(rule_table.RULES, "Cumsum", rule_table.RULES["Tanh"])
    cumulative = layers.Lambda(lambda x: tf.cumsum(x), lambda shape: shape)
    assert not verify(compiled(keras.Sequential([mlp(), cumulative]), **SPLIT), *regression())


@pytest.mark.parametrize("wrap", [list, lambda parts: dataset(tokens(), (5, 1, 4, 11))])
def test_ready_made_micro_batches(wrap):
    parts = wrap(cut(tokens(), (5, 1, 4, 11)))
    assert verify(compiled(tagger(False), CROSSENTROPY, **ACROSS), parts)
    assert_blames(verify(own(models.MaskedMean, **ACROSS), parts), "is streamed")


def test_a_batch_of_graphs_cannot_be_cut():
    with pytest.raises(ValueError, match="ready-made micro-batches"):
        verify(compiled(Graphs(), **ACROSS), *graphs()[0])


def test_tensor_float_is_off_while_it_runs():
    is_enabled, seen = tf.config.experimental.tensor_float_32_execution_enabled, []
    spy = layers.Lambda(lambda x: seen.append(is_enabled()) or x, lambda shape: shape)
    model = compiled(keras.Sequential([keras.Input((4,)), spy, layers.Dense(2)]), **SPLIT)
    assert verify(model, *regression())
    # The first call only builds the metrics.
    assert seen[1:] and not any(seen[1:]) and is_enabled()


def test_state_that_differs_beside_a_gradient_that_does_not():
    class Counting(keras.Sequential):
        def call(self, x, training=False):
            self.calls.assign_add(1.0)
            return super().call(x)

    model = Counting([keras.layers.Dense(2)])
    model.calls = model.add_weight((), "zeros", trainable=False)
    model = with_accumulation(model)
    model.compile("sgd", "mse", accumulation_steps=2, hold_batches=False)
    report = verify(model, *regression())
    assert report.gradient_error <= report.tolerance < report.state_error
