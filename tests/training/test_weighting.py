"""Each micro-batch counts by what its loss was averaged over, across steps and split."""

import keras
import numpy as np
import pytest
from keras import layers, losses, ops
from reference import (
    MODES,
    ROWS,
    check,
    mlp,
    regression,
    rng,
    tagger,
    tokens,
)

import keras_accum

pytestmark = pytest.mark.parametrize("mode", MODES)
L2 = keras.regularizers.L2(0.05)


def crossentropy(**kwargs):
    return losses.SparseCategoricalCrossentropy(from_logits=True, **kwargs)


def row_weights(*shape):
    return rng(1).uniform(0.1, 2, (ROWS, *shape)).astype("float32")


def test_uneven_sizes_with_regularizer_and_metrics(mode, strategy):
    check(
        lambda: mlp(kernel_regularizer=L2),
        regression(),
        mode,
        strategy,
        loss="mse",
        metrics=lambda: ["mae", keras.metrics.RootMeanSquaredError()],
        fit={"epochs": 2, "validation_data": regression(7), "validation_batch_size": 5},
    )


@pytest.mark.slow_on_two
def test_keras_masks(mode, strategy):
    ids, labels = tokens()
    data = ids, np.abs(labels)
    fit = {"validation_data": data, "validation_batch_size": 9}
    check(lambda: tagger(kernel_regularizer=L2), data, mode, strategy, loss=crossentropy(), fit=fit)


@pytest.mark.slow_on_two
def test_ignore_class(mode, strategy):
    check(
        lambda: tagger(mask_zero=False),
        tokens(),
        mode,
        strategy,
        loss=crossentropy(ignore_class=-1),
    )


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "mean_with_sample_weight", "sum"])
@pytest.mark.slow_on_two
def test_reductions_with_masks_and_weights(mode, strategy, reduction):
    ids, labels = tokens()
    check(
        lambda: tagger(kernel_regularizer=L2),
        (ids, np.abs(labels), row_weights(6)),
        mode,
        strategy,
        loss=crossentropy(reduction=reduction),
    )


@pytest.mark.parametrize(
    "reduction",
    ["mean", "mean_with_sample_weight", pytest.param(None, marks=pytest.mark.tensorflow)],
)
def test_reductions_with_row_weights(mode, reduction):
    loss = losses.MeanSquaredError(reduction=reduction)
    check(mlp, (*regression(), row_weights()), mode, loss=loss)


def test_class_weight(mode):
    x, y = regression()
    loss = crossentropy(reduction="mean_with_sample_weight")
    data = x, (y[:, 0] > 0).astype("int32")
    check(mlp, data, mode, loss=loss, fit={"class_weight": {0: 0.2, 1: 3.0}})


def two_heads(mask_zero=True):
    ids = keras.Input((6,), dtype="int32")
    hidden = layers.Embedding(9, 4, mask_zero=mask_zero)(ids)
    return keras.Model(ids, [layers.Dense(9, name=name)(hidden) for name in ("a", "b")])


@pytest.mark.slow_on_two
def test_several_outputs_that_share_a_mask(mode, strategy):
    ids, labels = tokens()
    data = ids, (np.abs(labels), ids)
    windows = ((5, 1, 4), (3, 6, 1))  # Equal totals: Keras's per-output logs ignore batch sizes.
    loss = [crossentropy(), crossentropy()]
    check(two_heads, data, mode, strategy, windows=windows, loss=loss, loss_weights=[1.0, 0.3])


@pytest.mark.parametrize("second", [{}, {"reduction": "sum"}], ids=["other mask", "sum"])
@pytest.mark.slow_on_two
def test_outputs_that_need_a_weight_each(mode, strategy, second):
    ids, labels = tokens()
    arguments = (lambda: two_heads(mask_zero=False), (ids, (labels, ids)), mode, strategy)
    loss = [crossentropy(ignore_class=-1), crossentropy(**second)]
    windows = ((5, 1, 4), (3, 6, 1))
    check(*arguments, windows=windows, loss=loss)


class Penalty(layers.Layer):
    def call(self, inputs):
        self.add_loss(ops.mean(ops.square(inputs)))
        return inputs


@pytest.mark.slow_on_two
def test_add_loss(mode, strategy):
    def make():
        return keras.Sequential([keras.Input((4,)), layers.Dense(3), Penalty(), layers.Dense(2)])

    check(make, regression(), mode, strategy, loss="mse")


def test_activity_regularizer(mode):
    check(lambda: mlp(activity_regularizer=L2), regression(), mode, loss="mse")


class OwnLoss(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(2, kernel_regularizer=L2)
        self.size = keras.metrics.Mean(name="size")

    def call(self, x):
        return self.dense(x)

    def compute_loss(self, x, y, y_pred, sample_weight=None):
        return ops.mean(ops.abs(y - y_pred)) + 2 * sum(self.losses)

    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        self.size.update_state(ops.abs(y_pred))
        return super().compute_metrics(x, y, y_pred, sample_weight)


@pytest.mark.slow_on_two
def test_own_compute_loss_and_compute_metrics(mode, strategy):
    check(OwnLoss, regression(), mode, strategy)


class HoldsItsLoss(keras.Model):
    def __init__(self):
        super().__init__()
        self.body, self.criterion = tagger(mask_zero=False), crossentropy(ignore_class=-1)

    def call(self, x):
        return self.body(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return 0.5 * self.criterion(y, y_pred)


def test_a_loss_that_the_model_holds(mode):
    check(HoldsItsLoss, tokens(), mode)


def test_a_micro_batch_of_padding_counts_for_nothing(mode, strategy):
    ids, labels = tokens()
    labels[:5] = -1
    check(
        lambda: tagger(mask_zero=False),
        (ids, labels),
        mode,
        strategy,
        loss=crossentropy(ignore_class=-1),
    )


def test_a_window_of_padding_leaves_only_the_regularizer(mode):
    ids, labels = tokens()
    labels[:10] = -1
    loss = crossentropy(ignore_class=-1)
    check(lambda: tagger(mask_zero=False, kernel_regularizer=L2), (ids, labels), mode, loss=loss)


def test_two_and_fourteen_tokens_give_the_mean_over_sixteen(mode):
    model = keras_accum.with_accumulation(
        keras.Sequential([keras.Input((14, 1)), layers.Masking(), layers.Dense(1, use_bias=False)])
    )
    model.set_weights([np.zeros((1, 1))])
    x = np.ones((2, 14, 1), "float32")
    x[0, 2:] = 0
    y = np.array([8.0, 0.0], "float32")[:, None, None] * x
    options = {"accumulation_steps": 2} if mode == "across" else {"micro_batch_size": 1}
    model.compile(keras.optimizers.SGD(0.5), loss="mse", **options)
    history = model.fit(x, y, batch_size=1 if mode == "across" else 2, verbose=0)
    assert model.get_weights()[0].item() == pytest.approx(2 * 8 / 16)
    assert history.history["loss"] == pytest.approx([2 * 64 / 16])


def test_a_loss_that_couples_rows(mode):
    x, y = regression()
    data = x, (y > 0).astype("float32")
    check(mlp, data, mode, loss="dice")


def test_sample_weights_that_cancel_in_one_batch(mode):
    weights = row_weights()
    weights[6:10] = 1, -1, 2, -2
    loss = losses.MeanSquaredError(reduction="mean_with_sample_weight")
    check(mlp, (*regression(), weights), mode, loss=loss)


def test_hinge_labels_that_are_binary_in_one_batch_only(mode):
    x, y = regression()
    y[:5] = y[:5] > 0
    check(mlp, (x, y), mode, loss="squared_hinge")
