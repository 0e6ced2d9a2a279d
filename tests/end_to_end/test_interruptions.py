"""Steps that fail, runs that are interrupted, and Keras's own ways of moving a model."""

import sys

import keras
import models
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from reference import (
    assert_close,
    assert_same,
    cut,
    dataset,
    mlp,
    regression,
    scope,
    sgd,
    values,
    with_statistics,
)

from keras_accum import AccumulatingOptimizer, AccumulationMixin, with_accumulation
from keras_accum.callbacks import FlushWindow

FIT = {"batch_size": 4, "shuffle": False, "verbose": 0}


def compiled(make=mlp, optimizer=sgd, loss="mse", **options):
    keras.utils.set_random_seed(0)
    if options.pop("wrapper", False):
        model, optimizer = make(), AccumulatingOptimizer(optimizer(), 3)
    else:
        model, optimizer = with_accumulation(make()), optimizer()
        options = options if "micro_batch_size" in options else {"accumulation_steps": 3, **options}
    model.compile(optimizer, loss, **options)
    return model


def state(model):
    return values([*model.variables, *model.optimizer.variables])


def noisy():
    return keras.Sequential([keras.Input((4,)), layers.Dropout(0.3), with_statistics()])


class OwnStep(models.Own):
    def objective(self, x, y):
        return ops.mean(ops.sparse_categorical_crossentropy(y, self(x, training=True), True))


def noisy_own_step():
    return OwnStep(layers.Dropout(0.3), layers.BatchNormalization())


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (mlp, {"wrapper": True}),
        (noisy, {"batch_norm": "pooled"}),
        (noisy, {"batch_norm": "pooled", "run_eagerly": True}),
        (noisy, {"micro_batch_size": 3}),
        (
            lambda: OwnStep(layers.Dropout(0.3), layers.BatchNormalization()),
            {"hold_batches": False},
        ),
    ],
    ids=["wrapper", "across", "eager", "split", "own step"],
)
@pytest.mark.slow_on_two
@pytest.mark.each_value
def test_a_step_that_fails_leaves_no_trace(make, options, strategy):
    x, y = regression(24)
    batches, results = cut((x, (y[:, 0] > 0).astype("int32")), (4,) * 6), []
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    for fails in (False, True):
        with scope(strategy):
            model = compiled(make, loss=loss, **options)
        for i, batch in enumerate(batches):
            if fails and i in (1, 2):
                with pytest.raises(tf.errors.OpError):
                    model.train_on_batch(batch[0], np.array([0, 0, 0, 7], "int32"))
            model.train_on_batch(*batch)
        results.append(state(model))
    assert_close(*results)


@pytest.mark.parametrize("options", [{}, {"wrapper": True}, {"run_eagerly": True}], ids=str)
def test_an_update_is_all_or_nothing_wherever_ctrl_c_lands(options):
    model = compiled(optimizer=keras.optimizers.Adam, **options)

    def open_window():
        model.optimizer.reset()
        model.train_on_batch(*regression(4))
        return values([*model.weights, model.optimizer.iterations])

    def flush(calls):
        """Interrupts as so many calls of TensorFlow's kernels have returned."""

        def watch(frame, event, function):
            nonlocal calls
            if event == "c_return" and "Execute" in function.__name__:
                calls -= 1
                if calls == 0:
                    raise KeyboardInterrupt

        sys.setprofile(watch)
        try:
            model.optimizer.flush()
        except KeyboardInterrupt:
            return False
        finally:
            sys.setprofile(None)
        return True

    open_window()
    flush(-1)
    for calls in range(1, 2000, 13 if options.get("run_eagerly") else 1):
        before = open_window()
        is_done = flush(calls)
        after = values([*model.weights, model.optimizer.iterations])
        moved = {not np.array_equal(a, b) for a, b in zip(before, after, strict=True)}
        assert moved == {int(model.optimizer.pending_steps) == 0}
        if is_done:
            break
    assert is_done and calls > 1


def interrupting(at):
    def interrupt(batch, logs):
        if batch == at:
            raise KeyboardInterrupt

    return keras.callbacks.LambdaCallback(on_train_batch_begin=interrupt)


@pytest.mark.parametrize("wrapper", [False, True])
def test_a_fit_that_starts_again_is_told_of_the_old_window(wrapper):
    data, callbacks = regression(24), [FlushWindow()] if wrapper else []
    unbroken, model = compiled(wrapper=wrapper), compiled(wrapper=wrapper)
    unbroken.fit(*data, **FIT)
    for is_reset in (False, True):
        with pytest.raises(KeyboardInterrupt):
            model.fit(*data, callbacks=[*callbacks, interrupting(2)], **FIT)
        with pytest.raises(UserWarning, match=r"2 micro-batches.*reset\(\)"):
            model.fit(*data, callbacks=callbacks, **FIT)
        model.optimizer.reset()
        if is_reset:
            model.fit(*data, callbacks=callbacks, **FIT)
    assert_close(model.get_weights(), unbroken.get_weights())


def test_a_backup_from_the_middle_of_an_epoch_is_told_of_too(tmp_path):
    def fit(*callbacks):
        backup = keras.callbacks.BackupAndRestore(tmp_path / "backup", save_freq=2)
        compiled().fit(*regression(24), callbacks=[backup, *callbacks], **FIT)

    with pytest.raises(KeyboardInterrupt):
        fit(interrupting(2))
    with pytest.warns(UserWarning, match=r"reset\(\)"):
        fit()


@pytest.mark.parametrize("known_length", [True, False])
@pytest.mark.parametrize("wrapper", [False, True])
@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_a_checkpoint_after_an_epochs_last_batch(wrapper, known_length, tmp_path):
    data = dataset(regression(20), (4,) * 5)
    data = data if known_length else data.filter(lambda *_: True)
    first = [FlushWindow()] if wrapper else []
    saver = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras", save_freq=5)
    unbroken, options = compiled(wrapper=wrapper), {"epochs": 2, "shuffle": False, "verbose": 0}
    unbroken.fit(data, callbacks=[*first, saver], **options)
    model = keras.saving.load_model(tmp_path / "1.keras")
    model.fit(data, initial_epoch=1, callbacks=first, **options)
    assert_close(model.get_weights(), unbroken.get_weights())


def by_state_tree(source, target):
    target.set_state_tree(source.get_state_tree(value_format="numpy_array"))


def by_weights(source, target):
    target.set_weights(source.get_weights())
    target.optimizer.build(target.trainable_variables)
    target.optimizer.set_weights(values(source.optimizer.variables))


@pytest.mark.parametrize("move", [by_state_tree, by_weights])
@pytest.mark.slow_on_two
def test_an_open_window_moves_with_its_moments(move, strategy):
    def make():
        keras.backend.clear_session()  # A state tree goes by the layers' names.
        with scope(strategy):
            return compiled(with_statistics, batch_norm="pooled")

    first, *others = cut(regression(12), (4, 4, 4))
    source, target = make(), make()
    source.train_on_batch(*first)
    with scope(strategy):
        move(source, target)
    for model in (source, target):
        for batch in others:
            model.train_on_batch(*batch)
    assert_close(target.get_weights(), source.get_weights())


def functional():
    x = keras.Input((4,))
    return keras.Model(x, mlp()(x))


@keras.saving.register_keras_serializable("tests")
class BuildsItself(AccumulationMixin, keras.Model):
    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], 2))

    def call(self, x):
        return x @ self.kernel


def from_json(model):
    return keras.models.model_from_json(model.to_json())


@pytest.mark.filterwarnings("ignore:The structure of `inputs`")  # Keras 3.10, after `to_json`.
@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 2}], ids=str)
@pytest.mark.parametrize("make", [mlp, functional, BuildsItself])
@pytest.mark.parametrize("copy", [keras.models.clone_model, from_json])
def test_a_clone_accumulates_as_the_original(copy, make, options):
    x, y = regression(24)
    model = compiled(make, **options)
    model(x)
    clone = copy(model)
    clone(x)
    clone.set_weights(model.get_weights())
    if not clone.compiled:
        clone.compile(sgd(), "mse", **(options or {"accumulation_steps": 3}))
    for each in (model, clone):
        each.fit(x, y, **FIT)
    assert clone.optimizer is not model.optimizer and isinstance(clone, AccumulationMixin)
    assert_close(clone.get_weights(), model.get_weights())


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 2}], ids=str)
def test_a_saved_model(options, tmp_path):
    model, (x, y) = compiled(with_statistics, **options), regression()
    model.train_on_batch(x, y)
    tf.saved_model.save(model, str(tmp_path))
    serve = tf.saved_model.load(str(tmp_path)).signatures["serving_default"]
    assert_close(serve(tf.constant(x)).values(), [model(x)])


def freeze(model):
    model.layers[0].trainable = False


def extend(model):
    model.add(layers.Dense(2))


@pytest.mark.parametrize("options", [{}, {"wrapper": True}, {"micro_batch_size": 2}], ids=str)
@pytest.mark.parametrize("change", [freeze, extend])
def test_a_model_that_has_changed_since_training_still_opens(change, options, tmp_path):
    model = compiled(optimizer=keras.optimizers.Adam, **options)
    for _ in range(4):
        model.train_on_batch(*regression())
    change(model)
    model.save(tmp_path / "model.keras")
    with pytest.warns(UserWarning, match="left behind"):
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same(loaded.get_weights(), model.get_weights())
    loaded.fit(*regression(12), **FIT)
    assert int(loaded.optimizer.iterations) == (3 if "micro_batch_size" in options else 1)


@pytest.mark.parametrize("first", ["original", "converted"])
def test_an_unbuilt_subclass_is_built_once_for_both(first):
    class Plain(keras.Model):
        build, call = BuildsItself.build, BuildsItself.call

    (x, y), plain = regression(), Plain()
    model = with_accumulation(plain)
    model.compile("sgd", "mse", micro_batch_size=4)
    if first == "original":
        plain(x)
    model.train_on_batch(x, y)
    assert_same([plain(x)], [model(x)])
    assert len(plain.weights) == len(model.weights) == 1
