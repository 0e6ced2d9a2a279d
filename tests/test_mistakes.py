"""Each mistake gets an error that names the fix, and loses nothing."""

import keras
import numpy as np
import pytest
from keras import ops, optimizers
from reference import assert_same, mlp, regression, tf, values

from keras_accum import (
    AccumulatingOptimizer,
    AccumulationMixin,
    explain,
    recalibrate_statistics,
    verify,
    with_accumulation,
)

pytestmark = pytest.mark.each_value

BAD_COUNTS = [0, -1, 2.5, True, "4"]


@pytest.mark.parametrize("value", [*BAD_COUNTS, None])
def test_bad_steps(value):
    with pytest.raises(ValueError, match="Received: steps="):
        AccumulatingOptimizer("sgd", value)
    optimizer = AccumulatingOptimizer("sgd", np.int64(3))
    with pytest.raises(ValueError, match="Received: steps="):
        optimizer.steps = value
    assert optimizer.steps == 3


@pytest.mark.parametrize("value", BAD_COUNTS)
@pytest.mark.parametrize("option", ["accumulation_steps", "samples_per_update", "micro_batch_size"])
def test_bad_sizes(option, value):
    with pytest.raises(ValueError, match=f"Received: {option}="):
        with_accumulation(mlp()).compile("sgd", "mse", **{option: value})


@pytest.mark.parametrize(
    "options", [{"reduction": "max"}, {"skip_nonfinite": 1}, {"adaptive_clip": 0}], ids=str
)
def test_bad_optimizer_options(options):
    with pytest.raises(ValueError, match=f"Received: {next(iter(options))}="):
        AccumulatingOptimizer("sgd", 2, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulation_steps": 2, "micro_batch_size": 2}, "Keep one"),
        ({"accumulation_steps": 2, "samples_per_update": 2}, "Keep one"),
        ({"accumulation_steps": 2, "whole_batch_loss": True, "hold_batches": False}, "whole batch"),
        ({"batch_norm": "exact"}, "Add `micro_batch_size`"),
        ({"batch_norm": "sync"}, "'pooled' or 'exact'"),
        ({"partial_window": "drop"}, "'flush' or 'carry'"),
        ({"micro_batch_size": 2, "partial_window": "carry"}, "nothing to carry"),
        ({"micro_batch_size": 2, "keep_every": 2, "batch_norm": "pooled"}, "tunes"),
        ({"accumulation_steps": 2, "optimizer": None}, "must be an optimizer"),
    ],
    ids=str,
)
def test_a_refused_compile_leaves_the_model_as_it_was(options, message):
    model = with_accumulation(mlp())
    model.compile("sgd", "mse", accumulation_steps=3)
    optimizer = model.optimizer
    with pytest.raises(ValueError, match=message):
        model.compile(**{"optimizer": "adam", "loss": "mae", **options})
    assert (model.optimizer, model.loss) == (optimizer, "mse")


def test_two_window_sizes():
    with pytest.raises(ValueError, match="two sizes"):
        with_accumulation(mlp()).compile(AccumulatingOptimizer("sgd", 2), accumulation_steps=3)


@pytest.mark.parametrize(
    "inner",
    [
        lambda: optimizers.SGD(gradient_accumulation_steps=2),
        lambda: optimizers.LossScaleOptimizer(optimizers.SGD(gradient_accumulation_steps=2)),
        lambda: AccumulatingOptimizer("sgd", 2),
    ],
)
def test_an_inner_optimizer_that_accumulates(inner):
    with pytest.raises(ValueError, match="accumulates gradients already"):
        AccumulatingOptimizer(inner(), 2)


def test_the_wrapper_inside_a_loss_scale_optimizer():
    with pytest.raises(ValueError, match=r"right: AccumulatingOptimizer\(LossScaleOptimizer"):
        optimizers.LossScaleOptimizer(AccumulatingOptimizer("sgd", 2))


def test_the_mixin_after_the_model():
    class Net(keras.Model, AccumulationMixin):
        pass

    x = keras.Input((4,))
    for arguments in ((), (x, x * 2)):
        with pytest.raises(TypeError, match=r"right: class Net\(AccumulationMixin, keras.Model\)"):
            Net(*arguments)


def test_keras_2():
    """`tf_keras` is what `tf.keras` becomes with TF_USE_LEGACY_KERAS."""
    model, optimizer = (type(name, (), {"__module__": "tf_keras.src"}) for name in ("Model", "SGD"))
    for mistake in (
        lambda: with_accumulation(model()),
        lambda: type("Net", (AccumulationMixin, model), {})(),
        lambda: AccumulatingOptimizer(optimizer(), 2),
        lambda: with_accumulation(mlp()).compile(optimizer(), micro_batch_size=2),
        lambda: verify(model(), *regression()),
        lambda: explain(model(), *regression()),
        lambda: recalibrate_statistics(model(), regression()[0]),
    ):
        with pytest.raises(TypeError, match=r"needs Keras 3.*TF_USE_LEGACY_KERAS"):
            mistake()


def test_count_samples_must_give_one_number():
    class Net(AccumulationMixin, keras.Sequential):
        def count_samples(self, data):
            return data[1]

    model = Net(mlp().layers)
    model.compile("sgd", "mse", samples_per_update=8)
    with pytest.raises(ValueError, match="one number"):
        model.train_on_batch(*regression())


@pytest.mark.parametrize(
    "convert", [with_accumulation, lambda model: model], ids=["mixin", "plain"]
)
@pytest.mark.parametrize("inside", ["model", "optimizer"])
def test_different_strategy_scopes(inside, convert, mirrored):
    makers = {"model": lambda: convert(mlp()), "optimizer": lambda: AccumulatingOptimizer("sgd", 2)}
    with mirrored.scope():
        made = {inside: makers.pop(inside)()}
    made.update({name: make() for name, make in makers.items()})
    with pytest.raises(ValueError, match="same strategy scope"):
        made["model"].compile(made["optimizer"], "mse")
        assert convert is not with_accumulation  # A plain `compile` tells the optimizer nothing.
        made["model"].fit(*regression(8), verbose=0)


def test_a_strategy_that_cannot_work():
    strategy = tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"])
    with strategy.scope(), pytest.raises(ValueError, match="Received: CentralStorageStrategy"):
        AccumulatingOptimizer("sgd", 2)


def test_apply_outside_the_replicas(mirrored):
    with mirrored.scope():
        variable, optimizer = keras.Variable([0.0]), AccumulatingOptimizer("sgd", 2)
    with pytest.raises(RuntimeError, match=r"strategy\.run"):
        optimizer.apply([ops.ones((1,))], [variable])


def test_another_backend(monkeypatch):
    model = mlp()
    monkeypatch.setattr(keras.backend, "backend", lambda: "openvino")
    for make in (lambda: AccumulatingOptimizer("sgd", 2), lambda: with_accumulation(model)):
        with pytest.raises(RuntimeError, match="KERAS_BACKEND=tensorflow"):
            make()


def test_a_bad_call_leaves_the_window_as_it_was():
    a, b, stranger = (keras.Variable([0.0, 0.0]) for _ in range(3))
    optimizer, good = AccumulatingOptimizer("sgd", 4), ops.ones((2,))
    optimizer.apply([good, good], [a, b])
    before = values(optimizer.variables)
    for arguments, message in [
        (([good, ops.ones((3,))], [a, b]), "same order"),
        (([good], [a, b]), "one gradient"),
        (([good, good], [a, stranger]), "built without"),
        (([good, good], [a, b], -1), "`weight` must"),
        (([good, good], [a, b], [1, 2]), "`weight` must"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.apply(*arguments)
    assert_same(values(optimizer.variables), before)
