"""Number types, loss scaling and overflow."""

import keras
import numpy as np
import pytest
from keras import layers, ops, optimizers
from reference import (
    FLOAT32,
    FLOAT64,
    MIXED,
    MODES,
    assert_matches,
    assert_replicas_agree,
    assert_same,
    batch_norm_first,
    check,
    dataset,
    error,
    mlp,
    regression,
    scope,
    take,
    tf,
    train_ours,
    train_reference,
    values,
)

from keras_accum import AccumulatingOptimizer, with_accumulation

EVEN = ((4, 4), (4, 4))
ALL_MODES = ("wrapper", *MODES)


def windows_for(mode):
    return {"windows": EVEN} if mode == "wrapper" else {}


@pytest.mark.parametrize("mode", ALL_MODES)
@pytest.mark.tensorflow
def test_float64(mode, strategy, float64):
    check(mlp, regression(), mode, strategy, FLOAT64, loss="mse", **windows_for(mode))


@pytest.mark.parametrize("mode", ALL_MODES)
def test_mixed_float16(mode, strategy):
    keras.config.set_dtype_policy("mixed_float16")
    model = check(mlp, regression(), mode, strategy, MIXED, loss="mse", **windows_for(mode))
    assert float(model.optimizer.loss_scale) == 2**15


def check_bfloat16(make, mode, policy, strategy=None):
    """bfloat16 rounds so coarsely that the yardstick is stock Keras's distance from float32."""
    arguments = {"loss": "mse", **windows_for(mode)}

    def rounded():
        """With first weights that are the same in every type."""
        model = make()
        model.set_weights([np.round(weight * 16) / 16 for weight in model.get_weights()])
        return model

    true = train_reference(rounded, regression(), **arguments)
    keras.config.set_dtype_policy(policy)
    stock = train_reference(rounded, regression(), run_eagerly=False, **arguments)
    model = train_ours(rounded, regression(), mode, strategy=strategy, **arguments)
    ours, theirs = (error(m.get_weights(), true.get_weights(), true.start) for m in (model, stock))
    assert ours <= 2 * theirs and float(model.optimizer.loss_scale) == 1


@pytest.mark.parametrize("mode", ALL_MODES)
def test_mixed_bfloat16(mode, strategy):
    check_bfloat16(mlp, mode, "mixed_bfloat16", strategy)


def linear():
    return keras.Sequential([keras.Input((4,)), layers.Dense(2, kernel_initializer="zeros")])


@pytest.mark.parametrize("mode", ALL_MODES)
def test_float16_variables(mode):
    keras.config.set_dtype_policy("float16")
    check(linear, regression(), mode, tolerance=MIXED, loss="mse", **windows_for(mode))


@pytest.mark.parametrize("mode", ALL_MODES)
def test_bfloat16_variables(mode):
    check_bfloat16(linear, mode, "bfloat16")


def test_a_thousand_bfloat16_gradients_average_to_themselves():
    variable, gradient = keras.Variable([0.0], dtype="bfloat16"), ops.array([0.3], "bfloat16")
    optimizer = AccumulatingOptimizer(optimizers.SGD(1.0), 1000)
    step = tf.function(lambda: optimizer.apply([gradient], [variable]))
    for _ in range(1000):
        step()
    assert variable.numpy() == -gradient.numpy()


def test_only_what_was_scaled_is_unscaled():
    keras.config.set_dtype_policy("mixed_float16")
    variable, optimizer = keras.Variable([0.0]), AccumulatingOptimizer(optimizers.SGD(1.0), 3)
    optimizer.apply([ops.array([3.0])], [variable])
    scaled = optimizer.scale_loss(ops.array([6.0]))
    assert float(scaled[0]) == 6 * 2**15
    optimizer.apply([scaled], [variable])
    optimizer.apply([ops.array([9.0])], [variable])
    assert variable.numpy() == -6


def test_the_mixin_follows_its_layers_and_not_the_global_policy():
    model = with_accumulation(mlp(dtype="mixed_float16"))
    model.compile("sgd", "mse", accumulation_steps=2)
    assert float(model.optimizer.loss_scale) == 2**15
    model.compile("sgd", "mse", accumulation_steps=2, auto_scale_loss=False)
    assert float(model.optimizer.loss_scale) == 1
    model = with_accumulation(mlp())
    keras.config.set_dtype_policy("mixed_float16")
    model.compile(AccumulatingOptimizer("sgd", 2), "mse")
    assert float(model.optimizer.loss_scale) == 1


@pytest.mark.parametrize("mode", ALL_MODES)
@pytest.mark.parametrize(
    ("optimizer", "final_scale"),
    [
        (lambda: optimizers.LossScaleOptimizer(optimizers.SGD(0.1), 64.0, 2), 128),
        (lambda: optimizers.SGD(0.1, loss_scale_factor=32.0), 32),
    ],
    ids=["dynamic", "fixed"],
)
def test_the_users_scale_settings_hold(mode, optimizer, final_scale):
    keras.config.set_dtype_policy("mixed_float16")
    model = check(
        mlp, regression(), mode, None, MIXED, windows=EVEN, loss="mse", optimizer=optimizer
    )
    assert float(model.optimizer.loss_scale) == final_scale


@pytest.mark.parametrize("mode", ALL_MODES)
def test_an_overflow_on_the_last_replica_drops_one_window(mode, strategy):
    def scaled():
        return optimizers.LossScaleOptimizer(optimizers.Adam(0.1))

    x, y = regression(16)
    reference = train_reference(mlp, take((x, y), 8, 16), EVEN[:1], scaled, loss="mse")
    y[3] = np.inf
    model = train_ours(mlp, (x, y), mode, EVEN, scaled, strategy, loss="mse")
    assert_matches(model, reference, logs=False)
    assert (int(model.optimizer.skipped_updates), float(model.optimizer.loss_scale)) == (1, 2**14)


def test_skip_nonfinite_drops_the_statistics_too(strategy):
    x, y = regression(8)
    y[7] = np.nan
    with scope(strategy):
        model = with_accumulation(batch_norm_first())
        model.compile(AccumulatingOptimizer("sgd", 2, skip_nonfinite=True), "mse")
    before = model.get_weights()
    model.fit(dataset((x, y), (4, 4)), verbose=0, shuffle=False)
    assert_same(model.get_weights(), before)
    assert_replicas_agree(model.optimizer.inner_optimizer.variables)
    assert (int(model.optimizer.skipped_updates), float(model.optimizer.loss_scale)) == (1, 1)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_many_skipped_windows_warn_once(jit_compile):
    x, y = regression(30)
    model = mlp()
    optimizer = AccumulatingOptimizer("sgd", 1, skip_nonfinite=True)
    model.compile(optimizer, "mse", jit_compile=jit_compile)
    with pytest.warns(UserWarning, match="windows were skipped") as seen:
        model.fit(x, y * np.nan, batch_size=1, verbose=0)
    assert sum(warning.category is UserWarning for warning in seen) == 1


@pytest.mark.parametrize("options", [None, {}, {"micro_batch_size": 1}])
@pytest.mark.tensorflow
def test_under_xla_that_warning_comes_while_fit_runs(options):
    x, y = regression(60)
    model, steps = mlp() if options is None else with_accumulation(mlp()), []
    optimizer = AccumulatingOptimizer("sgd", 1, skip_nonfinite=True)
    model.compile(optimizer, "mse", jit_compile=True, **(options or {}))
    counter = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda i, logs: steps.append(i))
    with pytest.raises(UserWarning, match="windows were skipped"):
        model.fit(x, y * np.nan, batch_size=1, verbose=0, callbacks=[counter])
    assert len(steps) <= 30


@pytest.mark.parametrize("mode", MODES)
def test_a_float16_overflow_on_one_replica_drops_the_window_with_its_statistics(mode, mirrored):
    keras.config.set_dtype_policy("mixed_float16")
    x, y = regression(8)
    y[7] = 1e4
    start = values(batch_norm_first().weights)
    model = train_ours(batch_norm_first, (x, y), mode, EVEN[:1], strategy=mirrored, loss="mse")
    assert_same(values(model.weights), start)
    assert (int(model.optimizer.skipped_updates), float(model.optimizer.loss_scale)) == (1, 2**14)


def test_float8_layers_train_as_on_the_large_batch():
    def make():
        model = keras.Sequential([keras.Input((4,)), layers.Dense(2)])
        model.layers[0].quantize("float8")
        return model

    data = regression(8)
    reference = train_reference(make, data, EVEN[:1], loss="mse", run_eagerly=False)
    model = train_ours(make, data, "across", EVEN[:1], loss="mse")
    assert error(values(model.weights), values(reference.weights), reference.start) <= FLOAT32
