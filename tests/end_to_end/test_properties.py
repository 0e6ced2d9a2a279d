"""Any way of cutting a batch, with any save point, gives the reference."""

import functools
import pathlib
import tempfile

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import (
    FLOAT32,
    assert_close,
    cut,
    error,
    regression,
    rng,
    sgd,
    train_reference,
    with_statistics,
)

from keras_accum import explain, with_accumulation
from keras_accum.statistics import moments

ROWS = 12
seeded = functools.partial(settings, derandomize=True, deadline=None, database=None)
cuts = st.sets(st.integers(1, ROWS - 1), max_size=5).map(lambda at: np.diff([0, *sorted(at), ROWS]))
LOSS = {"loss": keras.losses.MeanSquaredError(reduction="mean_with_sample_weight")}


def data():
    return *regression(ROWS), rng().integers(0, 3, ROWS).astype("float32")


@functools.cache
def reference():
    return train_reference(with_statistics, data(), ((ROWS,),), fit={"epochs": 2}, **LOSS)


def ours(run_eagerly=False, **options):
    model = with_accumulation(with_statistics())
    model.set_weights(reference().start)
    model.compile(sgd(), run_eagerly=run_eagerly, **LOSS, **options)
    return model


def assert_is_reference(model):
    assert error(model.get_weights(), reference().get_weights(), reference().start) <= FLOAT32


@seeded(max_examples=4)
@given(cuts, cuts, st.integers(0, 11), st.sampled_from(["model.keras", "model.weights.h5"]))
def test_any_cut_with_any_save_point(first, second, save_point, name):
    options = {"samples_per_update": ROWS, "batch_norm": "pooled"}
    model, batches = ours(**options), [*cut(data(), first), *cut(data(), second)]
    for i, batch in enumerate(batches):
        if i == save_point % len(batches):
            with tempfile.TemporaryDirectory() as folder:
                path = pathlib.Path(folder, name)
                if path.suffix == ".keras":
                    model.save(path)
                    model = keras.saving.load_model(path)
                else:
                    model.save_weights(path)
                    model = ours(**options)
                    model.load_weights(path)
        model.train_on_batch(*batch)
    assert_is_reference(model)


@seeded(max_examples=8)
@given(st.integers(1, ROWS + 2), st.sampled_from(["pooled", "exact"]))
def test_any_micro_batch_size(size, batch_norm):
    model = ours(micro_batch_size=size, batch_norm=batch_norm)
    for _ in range(2):
        model.train_on_batch(*data())
    assert_is_reference(model)
    plan = explain(model, *data())
    assert plan.no_plan is None and plan.peak > 0 and not plan.whole


@seeded(max_examples=3)
@given(st.integers(1, ROWS + 2), st.booleans(), st.sampled_from(["pooled", "exact"]))
@pytest.mark.tensorflow
def test_any_micro_batch_size_when_run_eagerly(size, whole_batch_loss, batch_norm):
    options = {"whole_batch_loss": whole_batch_loss, "batch_norm": batch_norm}
    model = ours(run_eagerly=True, micro_batch_size=size, **options)
    for _ in range(2):
        model.train_on_batch(*data())
    assert_is_reference(model)


@seeded(max_examples=40)
@given(cuts, st.floats(-1e4, 1e4), st.floats(1e-2, 1e2))
@pytest.mark.tensorflow
def test_any_cut_pools_to_the_same_moments(sizes, mean, spread):
    x = rng().normal(mean, spread, (ROWS, 3))
    pooled = functools.reduce(moments.merge, [moments.of(part, [0]) for part in cut(x, sizes)])
    assert_close(pooled, [[ROWS] * 3, x.mean(0), x.var(0)], 1e-8)
