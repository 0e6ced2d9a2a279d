"""`accumulate`, which makes a model accumulate in place, and what a copy still refers to."""

import copy
import functools
import inspect

import keras
import models
import numpy as np
import pytest
from reference import (
    MIXED,
    assert_close,
    assert_same,
    assert_same_model,
    cut,
    dataset,
    error,
    fitted,
    mlp,
    regression,
    run_python,
    scope,
    state_of,
    values,
)

from keras_accum import AccumulatingOptimizer, AccumulationMixin, accumulate, with_accumulation

OPTIONS = [({"micro_batch_size": 3}, (10, 11)), ({"accumulation_steps": 2}, (4, 6, 3, 8))]


def compiled(optimizer="adam", **kwargs):
    keras.utils.set_random_seed(0)
    model = mlp()
    model.compile(optimizer, "mse", metrics=["mae"], **kwargs)
    return model


def fit(model, sizes=(10, 11)):
    model.fit(dataset(regression(), sizes), verbose=0, shuffle=False)
    return model


@pytest.mark.each_value
@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
@pytest.mark.parametrize(("options", "sizes"), OPTIONS)
def test_in_mid_training_the_optimizer_goes_on(options, sizes, policy):
    keras.config.set_dtype_policy(policy)

    def optimizer():
        sgd = keras.optimizers.SGD(0.1, momentum=0.9)
        return sgd if policy == "float32" else keras.optimizers.LossScaleOptimizer(sgd, 4.0, 3)

    model, reference = compiled(optimizer()), compiled(optimizer())
    start = model.get_weights()
    assert accumulate(fit(model), **options) is model
    fit(model, sizes), fit(fit(reference))
    tolerance = 1e-4 if policy == "float32" else MIXED
    assert error(model.get_weights(), reference.get_weights(), start) <= tolerance
    assert_close(model.history.history.values(), reference.history.history.values(), tolerance)
    assert model.optimizer.iterations.numpy() == 4
    assert float(model.optimizer.loss_scale) == (1 if policy == "float32" else 8)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_class_with_its_own_compile(is_compiled, strategy):
    with scope(strategy):
        model = models.Gan()
        if not is_compiled:
            accumulate(model, micro_batch_size=3)
        model.compile(**models.Gan.arguments())
    if is_compiled:
        accumulate(model, micro_batch_size=3)
    model.fit(dataset(models.Gan.data(), (10, 11)), verbose=0, shuffle=False)
    assert model.micro_batch_size == 3
    assert_same_model(model, fitted(models.Gan))


class Inherits(AccumulationMixin, keras.Sequential):
    def compile(self, rate):
        super().compile(keras.optimizers.SGD(rate), "mse")


def test_the_options_hold_through_a_compile_that_names_none():
    model = accumulate(mlp(), micro_batch_size=3)
    for options, size in [({}, 3), ({"micro_batch_size": 5}, 5), ({"batch_norm": "exact"}, 3)]:
        model.compile("sgd", "mse", **options)
        assert model.micro_batch_size == size
    own = accumulate(Inherits(mlp().layers), accumulation_steps=4)
    for options, steps in [({}, 4), ({"accumulation_steps": 8}, 8)]:
        own.compile(0.1, **options)
        assert own.optimizer.steps == steps
    other = with_accumulation(mlp())
    other.compile("sgd", "mse", micro_batch_size=3)
    other.compile("sgd", "mse")
    assert other.micro_batch_size is None


def test_one_held_window_takes_batches_from_train_on_batch_and_from_fit():
    model, reference = accumulate(compiled(), accumulation_steps=3, hold_batches=True), compiled()
    first, second = cut(regression(), (9, 12))
    model.train_on_batch(*first)
    model.fit(*second, batch_size=7, verbose=0)
    reference.train_on_batch(*regression())
    assert_close(model.get_weights(), reference.get_weights())


def test_a_second_call_replaces_the_options_or_clears_them():
    model, reference = compiled(), compiled()
    inner, (first, second, third) = model.optimizer, cut(regression(), (5, 9, 7))
    accumulate(model, micro_batch_size=2).train_on_batch(*first)
    accumulate(model, accumulation_steps=4).train_on_batch(*second)
    assert (model.micro_batch_size, model.optimizer.steps) == (None, 4)
    accumulate(model).train_on_batch(*third)  # The open window is applied first.
    assert model.optimizer is inner
    for batch in (first, second, third):
        reference.train_on_batch(*batch)
    assert_close(model.get_weights(), reference.get_weights())
    model.compile("sgd", "mse")
    assert not isinstance(model.optimizer, AccumulatingOptimizer)


@pytest.mark.each_value
@pytest.mark.parametrize("way", ["file", "file without compile", "deepcopy"])
def test_saving_keeps_the_options(way, tmp_path):
    model = accumulate(compiled(), accumulation_steps=3, partial_window="carry", hold_batches=False)
    model.train_on_batch(*regression())
    model.optimizer.steps = 5
    model.save(tmp_path / "model.keras")
    if way == "deepcopy":
        loaded = copy.deepcopy(model)
    else:
        loaded = keras.saving.load_model(tmp_path / "model.keras", compile=way == "file")
    if loaded.compiled:
        assert_same(values(loaded.optimizer.variables), values(model.optimizer.variables))
    loaded.compile("sgd", "mse")
    assert loaded.optimizer.steps == 3
    assert loaded.get_compile_config()["accumulation"]["partial_window"] == "carry"


@pytest.mark.each_value
@pytest.mark.parametrize(
    ("optimizer", "options", "message"),
    [
        ("sgd", {"micro_batch": 3}, "Received: micro_batch"),
        ("sgd", {"micro_batch_size": 0}, "1 or more"),
        (
            "sgd",
            {"accumulation_steps": 2, "batch_norm": "exact", "hold_batches": False},
            "whole batch",
        ),
        ("wrapped", {"micro_batch_size": 2}, "two sizes"),
    ],
)
def test_bad_options_leave_the_model_as_it_was(optimizer, options, message):
    model = compiled(AccumulatingOptimizer("sgd", 4) if optimizer == "wrapped" else optimizer)
    before = type(model), model.optimizer, set(vars(model))
    with pytest.raises((TypeError, ValueError), match=message):
        accumulate(model, **options)
    assert (type(model), model.optimizer, set(vars(model))) == before


class Picking(keras.Model):
    """It picks its loss in `__init__`, and a callback may change the weight."""

    def __init__(self):
        super().__init__()
        self.net, self.weight, self.built = mlp(), 1.0, True
        self.picked = self.weighted

    def weighted(self, y, y_pred):
        return self.weight * keras.ops.mean(keras.ops.square(y - y_pred))

    def call(self, x):
        return self.net(x)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return self.picked(y, y_pred)


def test_a_copy_has_its_own_bound_methods(caplog):
    original = Picking()
    model = with_accumulation(original)
    model.weight = 0.0
    model.compile("sgd", micro_batch_size=3)
    before = state_of(model)
    assert_same(state_of(fit(model)), before)
    assert original.picked.__self__ is original and not caplog.text


@pytest.mark.each_value
@pytest.mark.parametrize(
    "held",
    [
        lambda model: lambda: model.weight,
        lambda model: functools.partial(model.weighted, np.ones(1)),
        lambda model: {"losses": [model.weighted]},
    ],
)
def test_a_notice_names_what_still_refers_to_the_original(held, caplog):
    original = Picking()
    original.helper = held(original)
    with_accumulation(original)
    assert "`helper` still refers to the original" in caplog.text and "accumulate(" in caplog.text


@keras.saving.register_keras_serializable("tests")
class Deployed(keras.Model):
    def build(self, shape):
        self.dense = keras.layers.Dense(2)
        self.dense.build(shape)

    def call(self, x):
        return self.dense(x)


def functional():
    x = keras.Input((4,))
    return keras.Model(x, mlp()(x))


DEPLOYING = """
import sys, keras, numpy as np
sys.modules["keras_accum"] = None
{}
for path in sys.argv[1:]:
    model = keras.saving.load_model(path, compile=False)
    np.save(path + ".npy", model.predict(np.ones((1, 4)), verbose=0))
"""


@pytest.mark.each_value
@pytest.mark.parametrize(
    "policy", ["float32", pytest.param("mixed_float16", marks=pytest.mark.slow)]
)
def test_a_checkpoint_opens_in_plain_keras_and_resumes_with_us(policy, tmp_path):
    keras.config.set_dtype_policy(policy)
    (x, y), expected = regression(20), {}
    for make in (mlp, functional, Deployed):
        model = accumulate(make(), accumulation_steps=3, partial_window="carry")
        model.compile("adam", "mse")
        saving = keras.callbacks.ModelCheckpoint(tmp_path / f"{make.__name__}{{epoch}}.keras")
        fit = {"batch_size": 4, "epochs": 2, "shuffle": False, "verbose": 0}
        model.fit(x, y, callbacks=[saving], **fit)
        loaded = keras.saving.load_model(path := tmp_path / f"{make.__name__}1.keras")
        assert type(loaded) is type(model) and int(loaded.optimizer.pending_steps) == 2
        expected[path] = loaded.predict(np.ones((1, 4)), verbose=0)
        loaded.fit(x, y, initial_epoch=1, **fit)
        assert_same(loaded.get_weights(), model.get_weights())
    run_python("-c", DEPLOYING.format(inspect.getsource(Deployed)), *expected)
    assert_close([np.load(f"{path}.npy") for path in expected], expected.values(), 1e-3)


def test_trackers_find_the_learning_rate_in_the_config():
    config = AccumulatingOptimizer(keras.optimizers.Adam(0.25), 2).get_config()
    assert config["learning_rate"] == 0.25
    assert AccumulatingOptimizer.from_config({**config, "learning_rate": 0.5}).learning_rate == 0.5


def test_a_preset_is_written_by_the_plain_model():
    class Task(keras.Sequential):
        def save_to_preset(self, path):
            return type(self), type(self.optimizer), path

    model = Task(mlp().layers)
    model.compile("sgd", "mse")
    accumulate(model, micro_batch_size=2)
    assert model.save_to_preset("preset") == (Task, keras.optimizers.SGD, "preset")
