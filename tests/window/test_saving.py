"""Saving, resuming, and moving between plain models and ours."""

import copy
import json
import pickle
import signal
import zipfile

import h5py
import keras
import numpy as np
import pytest
import resumable
from keras import ops
from reference import (
    TESTS,
    assert_close,
    assert_same,
    cut,
    mlp,
    regression,
    run_python,
    scope,
    tf,
    values,
    with_statistics,
)
from resumable import FORMS, KINDS, PICKLE, SECOND, SPLIT, go_on, load, make, run_and_save, state

from keras_accum import (
    AccumulatingOptimizer,
    AccumulationMixin,
    callbacks,
    explain,
    with_accumulation,
    without_accumulation,
)


def arrays(path):
    with np.load(path) as file:
        return list(file.values())


@pytest.mark.slow
def test_a_fresh_process_goes_on_as_the_unbroken_run(tmp_path):
    expected = {kind: run_and_save(make(kind), tmp_path / kind) for kind in KINDS}
    # As in this process, or JAX would round differently.
    run_python(resumable.__file__, tmp_path, *KINDS, JAX_DISABLE_MOST_OPTIMIZATIONS="1")
    for kind in KINDS:
        for form in resumable.FORMS_OF_BACKEND:
            assert_close(arrays(tmp_path / kind / f"{form}.npz"), expected[kind], 1e-6)


@pytest.mark.parametrize("kind", ["functional", pytest.param("wrapper", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "direction", ["two to one", pytest.param("one to two", marks=pytest.mark.slow)]
)
def test_another_number_of_replicas(direction, kind, mirrored, tmp_path, monkeypatch):
    if kind == "wrapper":  # It weighs replicas equally.
        monkeypatch.setattr(resumable, "SIZES", (4,) * 12)
    first, second = (mirrored, None) if direction == "two to one" else (None, mirrored)
    with scope(first):
        model = make(kind)
    expected = run_and_save(model, tmp_path)
    for form in FORMS:
        with scope(second):
            model = load(kind, tmp_path / form)
        assert_close(go_on(model), expected, 1e-4)


SAVED = [
    *(("format_1", kind) for kind in ("wrapper", "functional", *SPLIT)),
    *(("second_release", kind) for kind in ("functional", "split", *SECOND)),
]
PENDING = {"wrapper": 2, "functional": 2, "norm": 2, "own_across": 2, "budget": 2}


@pytest.mark.parametrize("form", [*FORMS, PICKLE])
@pytest.mark.parametrize(("release", "kind"), SAVED)
@pytest.mark.each_value
def test_files_that_a_release_saved(release, kind, form):
    folder = TESTS / "saved" / release / kind
    if (release, form) == ("format_1", PICKLE):
        pytest.skip("No pickle was kept of the first release.")
    model = load(kind, folder / form)
    assert int(model.optimizer.pending_steps) == PENDING.get(kind, 0)
    assert_close(go_on(model), arrays(folder / "finished.npz"), 1e-4)


@pytest.mark.parametrize(("release", "kind"), SAVED)
@pytest.mark.each_value
def test_checkpoints_that_a_release_saved_are_used_up(release, kind):
    model, path = make(kind), TESTS / "saved" / release / kind / "checkpoint"
    status = tf.train.Checkpoint(model=model).read(str(path))
    model.optimizer.build(model.trainable_variables)
    status.assert_consumed()


def test_a_mark_and_the_objects_that_the_second_release_saved():
    folder = TESTS / "saved" / "second_release"
    (found,) = explain(load("marked", folder / "marked" / "model.keras"), *regression()).trusted
    assert "row_wise" in found.reason
    objects = pickle.loads((folder / "objects.pickle").read_bytes())
    assert (objects["optimizer"].steps, objects["optimizer"].track_norm) == (3, True)
    assert objects["scheduler"].schedule == {0: 2, 3: 5}
    assert isinstance(objects["flush"], callbacks.FlushWindow)


def half_way(model, steps=6):
    for batch in resumable.batches().take(steps):
        model.train_on_batch(*batch)
    return model


@pytest.mark.parametrize("kind", ["wrapper", "functional"])
def test_a_float16_model_under_the_default_policy(kind, tmp_path):
    resumable.needs_its_backend(kind)
    keras.config.set_dtype_policy("mixed_float16")
    model = KINDS[kind]()
    options = {} if kind == "wrapper" else {"batch_norm": "pooled"}
    model.compile(AccumulatingOptimizer("sgd", 4), "mse", **options)
    expected = run_and_save(model, tmp_path)
    keras.config.set_dtype_policy("float32")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(go_on(loaded), expected)
    assert float(loaded.optimizer.loss_scale) == float(model.optimizer.loss_scale) > 1


@pytest.mark.parametrize(
    "options",
    [
        {"accumulation_steps": 3, "partial_window": "carry"},
        {"samples_per_update": 9},
        {"micro_batch_size": "auto", "whole_batch_loss": True},
        {"micro_batch_size": 2, "batch_norm": "exact", "keep_every": 2},
    ],
    ids=str,
)
def test_settings_come_back(options, tmp_path):
    model = with_accumulation(with_statistics())
    model.compile("adam", "mse", metrics=["mae"], **options)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    saved = {
        **loaded.get_compile_config()["accumulation"],
        "accumulation_steps": loaded.optimizer.steps,
    }
    assert options.items() <= saved.items()
    assert isinstance(loaded, AccumulationMixin) and loaded.compiled


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize(
    "kind", ["wrapper", "subclassed", pytest.param("functional", marks=pytest.mark.slow)]
)
def test_pickle_and_deepcopy(kind, clone):
    model = half_way(make(kind))
    twin = clone(model)
    assert type(twin) is type(model)
    assert_same(state(twin), state(model))
    assert_close(go_on(twin), go_on(model))


def test_an_optimizer_alone_pickles_with_its_window():
    variable, optimizer = keras.Variable([0.0]), AccumulatingOptimizer(keras.optimizers.SGD(1.0), 2)
    optimizer.apply([ops.array([2.0])], [variable])
    pickle.loads(pickle.dumps(optimizer)).apply([ops.array([4.0])], [variable])
    assert variable.numpy() == -3


def test_a_checkpoint_is_used_up(tmp_path):
    path = tf.train.Checkpoint(model=half_way(make("functional"))).write(tmp_path / "checkpoint")
    model = make("functional")
    status = tf.train.Checkpoint(model=model).read(path)
    model.optimizer.build(model.trainable_variables)
    status.assert_consumed()
    assert int(model.optimizer.pending_steps) == 2


def test_nothing_is_stored_twice(tmp_path):
    model = half_way(make("functional"))
    model.save_weights(tmp_path / "model.weights.h5")
    shapes = []
    with h5py.File(tmp_path / "model.weights.h5") as file:
        file.visititems(lambda _, item: shapes.append(getattr(item, "shape", None)))
    assert shapes.count((4, 5)) == 4  # The kernel, two slots and the accumulator.
    path = tf.train.Checkpoint(model=model).write(tmp_path / "checkpoint")
    assert [shape for _, shape in tf.train.list_variables(path)].count([4, 5]) == 4


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_weights_files_move_between_plain_models_and_ours(policy, tmp_path):
    keras.config.set_dtype_policy(policy)
    path, data = tmp_path / "model.weights.h5", regression()
    plain, model = with_statistics(), with_accumulation(with_statistics())
    plain.compile("adam", "mse")
    plain.fit(*data, verbose=0)
    plain.save_weights(path)
    model.compile("adam", "mse", accumulation_steps=2)
    model.load_weights(path)
    inner = getattr(plain.optimizer, "inner_optimizer", plain.optimizer)
    assert_same(values(model.weights), values(plain.weights))
    assert_same(values(model.optimizer.inner_optimizer.variables), values(inner.variables))

    model.fit(*data, batch_size=4, verbose=0)
    model.save_weights(path)
    other = with_statistics()
    other.load_weights(path)
    assert_same(values(other.weights), values(model.weights))
    if policy == "float32":
        plain.load_weights(path)
        assert_same(values(inner.variables), values(model.optimizer.inner_optimizer.variables))


WITHOUT_US = """
import sys
sys.modules["keras_accum"] = None
import keras, numpy as np, tensorflow as tf
folder, x = sys.argv[1], np.ones((1, 4), "float32")
model = keras.saving.load_model(f"{folder}/plain.keras")
assert int(model.optimizer.iterations) == 1
served = tf.saved_model.load(f"{folder}/served")
np.savez(f"{folder}/out.npz", model(x), served.serve(x))
model.train_on_batch(x, x[:, :2])
"""


@pytest.mark.slow
def test_plain_and_exported_files_open_without_the_library(tmp_path):
    model = half_way(make("functional", keras.optimizers.Adam))
    without_accumulation(model).save(tmp_path / "plain.keras")
    model.export(str(tmp_path / "served"), verbose=False)
    run_python("-c", WITHOUT_US, tmp_path)
    assert_close(arrays(tmp_path / "out.npz"), [model(np.ones((1, 4)))] * 2)
    assert int(model.optimizer.pending_steps) == 2


def test_a_subclass_saves_without_the_mixin(tmp_path):
    model = half_way(make("subclassed", keras.optimizers.Adam))
    without_accumulation(model).save(tmp_path / "plain.keras")
    assert (
        "keras_accum" not in zipfile.ZipFile(tmp_path / "plain.keras").read("config.json").decode()
    )
    assert_same(
        keras.saving.load_model(tmp_path / "plain.keras").get_weights(), model.get_weights()
    )


KILLED = """
import os, signal, sys
import keras, numpy as np, resumable

class Kill(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        if epoch == 1 and sys.argv[2] == "kill":
            os.kill(os.getpid(), signal.SIGKILL)

def train(*callbacks):
    keras.utils.set_random_seed(0)
    model = resumable.KINDS["functional"]()
    model.compile("nadam", "mse", accumulation_steps=5, partial_window="carry", batch_norm="pooled")
    model.fit(resumable.batches(), epochs=3, shuffle=False, verbose=0, callbacks=callbacks)
    return resumable.state(model), model.history.epoch

state, epochs = train(keras.callbacks.BackupAndRestore(sys.argv[1]), Kill())
assert epochs == [2]
for ours, unbroken in zip(state, train()[0], strict=True):
    np.testing.assert_allclose(ours, unbroken, rtol=1e-6)
"""


@pytest.mark.slow
@pytest.mark.tensorflow
def test_backup_and_restore_after_a_kill(tmp_path):
    run_python("-c", KILLED, tmp_path / "backup", "kill", code=-signal.SIGKILL)
    run_python("-c", KILLED, tmp_path / "backup", "finish")


@pytest.mark.parametrize("kind", ["wrapper", "functional"])
def test_state_that_does_not_fit_is_an_error(kind, tmp_path):
    half_way(make(kind)).save_weights(tmp_path / "model.weights.h5")
    model = KINDS[kind]()
    model.compile(AccumulatingOptimizer("sgd", 4), "mse")
    with pytest.raises(ValueError, match="does not fit"):
        model.load_weights(tmp_path / "model.weights.h5")
        model.train_on_batch(*regression())  # The wrapper alone learns its variables only here.


def test_loading_a_closed_window_drops_the_open_one(tmp_path):
    model = half_way(make("functional"), 4)
    model.save_weights(tmp_path / "model.weights.h5")
    expected = state(model)
    half_way(model, 2).load_weights(tmp_path / "model.weights.h5")
    assert_same(state(model), expected)


def test_a_window_that_is_loaded_into_split_mode_is_applied_first(tmp_path):
    first, second = cut(regression(), (8, 13))
    model, split = with_accumulation(mlp()), with_accumulation(mlp())
    model.compile("sgd", "mse", accumulation_steps=4, hold_batches=False)
    split.compile("sgd", "mse", micro_batch_size=4)
    split.train_on_batch(*second)
    model.train_on_batch(*first)
    model.save_weights(tmp_path / "model.weights.h5")
    split.load_weights(tmp_path / "model.weights.h5")
    model.optimizer.flush()
    for run in (model, split):
        run.fit(*second, verbose=0)
    assert_close(split.get_weights(), model.get_weights())


def test_a_newer_format_is_refused():
    config = json.loads(json.dumps(keras.optimizers.serialize(AccumulatingOptimizer("sgd", 2))))
    assert keras.optimizers.deserialize(config).steps == 2
    config["config"]["format_version"] += 1
    with pytest.raises(ValueError, match="Upgrade keras_accum"):
        keras.optimizers.deserialize(config)
