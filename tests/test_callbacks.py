"""Keras's callbacks and ours."""

import keras
import numpy as np
import pytest
from keras import callbacks, optimizers
from reference import (
    assert_close,
    assert_matches,
    dataset,
    mlp,
    regression,
    tf,
    train_ours,
    train_reference,
)

from keras_accum import AccumulatingOptimizer, with_accumulation
from keras_accum.callbacks import AccumulationScheduler, FlushWindow

# The last window of each epoch is unfinished.
WINDOWS = ((4, 4, 4), (4, 4))


def adam(scaled, **kwargs):
    inner = optimizers.Adam(0.1, **kwargs)
    return optimizers.LossScaleOptimizer(inner) if scaled else inner


def train_both(mode, scaled, make_callbacks, **optimizer_args):
    x, y = regression(20)
    fit = {"epochs": 4, "validation_data": (x, -y)}
    reference = train_reference(
        mlp,
        (x, y),
        WINDOWS,
        lambda: adam(False, **optimizer_args),
        {**fit, "callbacks": make_callbacks("reference")},
        loss="mse",
    )
    fit["callbacks"] = [FlushWindow()] * (mode == "wrapper") + make_callbacks("ours")
    model = train_ours(
        mlp, (x, y), mode, WINDOWS, lambda: adam(scaled, **optimizer_args), fit=fit, loss="mse"
    )
    assert_matches(model, reference)
    return model


every_way = pytest.mark.parametrize(
    ("mode", "scaled"), [("wrapper", False), ("wrapper", True), ("across", False), ("across", True)]
)


@every_way
def test_rate_callbacks(mode, scaled):
    def make(_):
        plateau = callbacks.ReduceLROnPlateau(patience=1, factor=0.5, min_delta=10)
        return [callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9), plateau]

    model = train_both(mode, scaled, make)
    assert float(model.optimizer.inner_optimizer.learning_rate) == pytest.approx(0.1 * 0.9**4 / 8)


@every_way
def test_swap_ema_weights_and_checkpoints(mode, scaled, tmp_path):
    def make(name):
        checkpoint = callbacks.ModelCheckpoint(tmp_path / f"{name}-{{epoch}}.keras")
        return [callbacks.SwapEMAWeights(swap_on_epoch=True), checkpoint]

    train_both(mode, scaled, make, use_ema=True, ema_momentum=0.5)
    ours, reference = (
        keras.saving.load_model(tmp_path / f"{name}-2.keras", compile=False).get_weights()
        for name in ("ours", "reference")
    )
    assert_close(ours, reference, 1e-4)


@every_way
def test_early_stopping(mode, scaled):
    model = train_both(
        mode, scaled, lambda _: [callbacks.EarlyStopping(min_delta=10, restore_best_weights=True)]
    )
    assert model.history.epoch == [0, 1]


@pytest.mark.parametrize("mixin", [False, True])
def test_restored_best_weights_get_no_late_update(mixin):
    model, ends = with_accumulation(mlp()) if mixin else mlp(), []
    options = {"partial_window": "carry"} if mixin else {}
    model.compile(AccumulatingOptimizer("sgd", 4), "mse", **options)
    note = callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(model.get_weights()))
    stop = callbacks.EarlyStopping("loss", min_delta=10, restore_best_weights=True)
    model.fit(*regression(20), batch_size=4, epochs=4, callbacks=[note, stop], verbose=0)
    assert_close(model.get_weights(), ends[0])
    assert int(model.optimizer.pending_steps) == 0


def test_swapping_before_any_update_keeps_the_weights():
    model, data = mlp(), regression(12)
    model.compile(AccumulatingOptimizer(adam(False, use_ema=True), 8), "mse")
    before = model.evaluate(*data, verbose=0)
    swap = [callbacks.SwapEMAWeights()]
    history = model.fit(*data, batch_size=4, validation_data=data, callbacks=swap, verbose=0)
    assert history.history["val_loss"] == pytest.approx([before])


@every_way
def test_tensorboard(mode, scaled, tmp_path):
    pytest.importorskip("tensorboard")
    train_both(mode, scaled, lambda name: [callbacks.TensorBoard(tmp_path / name, update_freq=1)])

    def logged(name):
        files = [str(path) for path in (tmp_path / name / "train").glob("events.*")]
        events = map(
            tf.compat.v1.Event.FromString, tf.data.TFRecordDataset(files).as_numpy_iterator()
        )
        entries = [value for event in events for value in event.summary.value]
        tags = ("epoch_loss", "epoch_learning_rate")
        return [tf.make_ndarray(value.tensor) for value in entries if value.tag in tags]

    assert len(logged("ours")) == 8
    assert_close(logged("ours"), logged("reference"), 1e-4)


@every_way
def test_terminate_on_nan(mode, scaled):
    x, y = regression(20)
    y[5] = np.nan
    fit = {"epochs": 3, "callbacks": [callbacks.TerminateOnNaN()]}
    model = train_ours(mlp, (x, y), mode, WINDOWS, lambda: adam(scaled), fit=fit, loss="mse")
    assert model.history.epoch == [0] and np.isnan(model.history.history["loss"][0])


@pytest.mark.parametrize("schedule", [{0: 1, 1: 2, 3: 4}, lambda epoch: (1, 2, 2, 4)[epoch]])
def test_the_scheduler_grows_the_window_and_survives_a_resume(schedule, tmp_path):
    data = regression(16)
    plain, model = mlp(), with_accumulation(mlp())
    model.set_weights(plain.get_weights())
    plain.compile("adam", "mse")
    for rows in (4, 8, 8, 16):
        plain.fit(*data, batch_size=rows, shuffle=False, verbose=0)

    def fit(model, **kwargs):
        scheduler = AccumulationScheduler(schedule)
        model.fit(dataset(data, [4] * 4), callbacks=[scheduler], shuffle=False, verbose=0, **kwargs)

    model.compile("adam", "mse", accumulation_steps=8)
    fit(model, epochs=2)
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert model.optimizer.steps == 2
    fit(model, initial_epoch=2, epochs=4)
    assert_close(model.get_weights(), plain.get_weights())


@pytest.mark.parametrize("schedule", [{}, {-1: 2}, {0: 0}, {0.5: 2}, [1, 2], 4])
def test_bad_schedules(schedule):
    with pytest.raises(ValueError, match="Received"):
        AccumulationScheduler(schedule)


def test_callbacks_say_when_they_cannot_act():
    model = with_accumulation(mlp())
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="needs a model that accumulates"):
        model.fit(*regression(), callbacks=[FlushWindow()], verbose=0)
    model.compile("sgd", "mse", micro_batch_size=2)
    with pytest.raises(ValueError, match="no effect"):
        model.fit(*regression(), callbacks=[AccumulationScheduler({0: 2})], verbose=0)
