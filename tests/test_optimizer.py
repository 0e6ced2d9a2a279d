"""`AccumulatingOptimizer` on plain models and in custom loops."""

import functools

import keras
import numpy as np
import pytest
from conftest import WITHOUT_MERGE_CALL
from keras import layers, ops, optimizers
from reference import (
    FLOAT32,
    OLDEST_KERAS,
    assert_close,
    assert_matches,
    assert_replicas_agree,
    assert_same,
    check,
    cut,
    dataset,
    error,
    mlp,
    regression,
    scope,
    tagger,
    tf,
    tokens,
    train_ours,
    train_reference,
    values,
)

from keras_accum import AccumulatingOptimizer

EVEN = ((4, 4), (4, 4), (2, 2))
NOT_PLAIN = {"Optimizer", "LossScaleOptimizer", "MultiOptimizer"}
BUILT_IN = [
    name
    for name, cls in vars(optimizers).items()
    if isinstance(cls, type) and issubclass(cls, keras.Optimizer) and name not in NOT_PLAIN
]


def check_wrapper(make=mlp, data=None, strategy=None, windows=EVEN, loss="mse", **kwargs):
    return check(
        make, data or regression(), "wrapper", strategy, windows=windows, loss=loss, **kwargs
    )


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.slow_on_two
def test_every_built_in_optimizer(name, strategy):
    if name == "Muon" and OLDEST_KERAS:
        pytest.skip("This version's Muon does not run on TensorFlow.")
    check_wrapper(strategy=strategy, optimizer=lambda: getattr(optimizers, name)(0.05))


@pytest.mark.skipif(not hasattr(optimizers, "MultiOptimizer"), reason="needs a newer Keras")
def test_multi_optimizer(strategy):
    def optimizer():
        by_name = optimizers.OptimizerMap(optimizers.Adam(0.01), {".*bias": optimizers.SGD(0.1)})
        return optimizers.MultiOptimizer(by_name)

    check_wrapper(strategy=strategy, optimizer=optimizer)


def with_exclusion():
    optimizer = optimizers.AdamW(0.05, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


OPTIONS = {
    "decay": with_exclusion,
    "clipnorm": lambda: optimizers.SGD(0.1, clipnorm=0.1),
    "clipvalue": lambda: optimizers.SGD(0.1, clipvalue=0.05),
    "global_clipnorm": lambda: optimizers.SGD(0.1, global_clipnorm=0.2),
    "schedule": lambda: optimizers.SGD(optimizers.schedules.ExponentialDecay(0.2, 1, 0.5)),
    "ema": lambda: optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=2),
    "amsgrad": lambda: optimizers.Adam(0.05, amsgrad=True),
}


@pytest.mark.parametrize("option", OPTIONS)
def test_options_act_on_the_window(option, strategy):
    check_wrapper(strategy=strategy, optimizer=OPTIONS[option])


def test_constraints(strategy):
    check_wrapper(lambda: mlp(kernel_constraint=keras.constraints.MaxNorm(0.5)), strategy=strategy)


def test_one_step_is_the_inner_optimizer():
    check_wrapper(windows=((6,), (4,)))


def test_sparse_gradients(strategy):
    ids, _ = tokens()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    check_wrapper(lambda: tagger(mask_zero=False), (ids, ids), strategy, loss=loss)


class Unused(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(2)
        self.spare = self.add_weight((3,), "ones", constraint=keras.constraints.MaxNorm(0.1))

    def call(self, x):
        return self.dense(x)


@pytest.mark.parametrize("merges", [True, False], ids=["merge_call", "as under NCCL"])
@pytest.mark.tensorflow
def test_a_none_gradient_skips_decay_and_constraints(merges, strategy, monkeypatch):
    if strategy:
        monkeypatch.setattr(strategy.extended, "_use_merge_call", lambda: merges)
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        model = check_wrapper(Unused, strategy=strategy, optimizer=with_exclusion)
    assert_same([model.spare.numpy()], [np.ones(3)])


@pytest.mark.parametrize(
    "how",
    [
        {"run_eagerly": True},
        {"jit_compile": True},
        {"steps_per_execution": 2},
        {"steps_per_execution": 3},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # By `torch.compile` itself.
def test_ways_of_running(how):
    check_wrapper(ours=how, optimizer=optimizers.Adam)


def test_the_end_of_fit_applies_an_unfinished_window(strategy):
    model = check_wrapper(strategy=strategy, windows=((4, 4, 4), (4, 4)), optimizer=OPTIONS["ema"])
    assert int(model.optimizer.pending_steps) == 0


def test_nothing_moves_between_updates():
    model = mlp(kernel_constraint="non_neg")
    inner = optimizers.AdamW(optimizers.schedules.CosineDecay(0.1, 3), use_ema=True)
    model.compile(AccumulatingOptimizer(inner, 3), "mse")
    model.optimizer.build(model.trainable_variables)
    before = values(model.weights + inner.variables)
    for _ in range(2):
        model.train_on_batch(*regression(4))
    assert_same(values(model.weights + inner.variables), before)
    assert int(model.optimizer.pending_steps) == 2
    model.train_on_batch(*regression(4))
    assert (int(model.optimizer.pending_steps), int(model.optimizer.iterations)) == (0, 1)


def variable_and_optimizer(steps, inner=None, value=0.0, dtype="float32", **kwargs):
    variable = keras.Variable(np.atleast_1d(value), dtype=dtype)
    return variable, AccumulatingOptimizer(inner or optimizers.SGD(1.0), steps, **kwargs)


@pytest.mark.parametrize(
    ("reduction", "weights", "expected"),
    [
        ("mean", (None, None), 3),
        ("mean", (1, 3), 3.5),
        ("sum", (None, None), 6),
        ("sum", (1, 3), 14),
    ],
)
def test_reductions_and_weights(reduction, weights, expected):
    variable, optimizer = variable_and_optimizer(2, reduction=reduction)
    for gradient, weight in zip((2.0, 4.0), weights, strict=True):
        optimizer.apply([ops.array([gradient])], [variable], weight)
    assert variable.numpy() == -expected


def test_a_weight_of_zero_silences_nan():
    variable, optimizer = variable_and_optimizer(2)
    optimizer.apply([ops.array([np.nan])], [variable], weight=0)
    optimizer.apply_gradients([(ops.array([2.0]), variable)], weight=5)
    assert variable.numpy() == -2


@pytest.mark.parametrize("traced", [False, True])
def test_flush_and_reset(traced):
    variable, optimizer = variable_and_optimizer(4)
    optimizer.build([variable])
    flush, reset = (tf.function(f) if traced else f for f in (optimizer.flush, optimizer.reset))
    optimizer.apply([ops.array([100.0])])
    reset()
    flush()
    assert int(optimizer.iterations) == 0
    optimizer.apply([ops.array([1.0])])
    optimizer.apply([ops.array([3.0])])
    flush()
    assert (variable.numpy(), int(optimizer.iterations)) == (-2, 1)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_steps_that_reach_different_variables():
    """Each has its own trace, and neither knows of the other."""
    ours, theirs = ([keras.Variable([1.0]) for _ in range(3)] for _ in range(2))
    optimizer, plain = AccumulatingOptimizer(with_exclusion(), 2), with_exclusion()
    optimizer.build(ours)
    plain.build(theirs)
    steps = [
        tf.function(lambda i=i: optimizer.apply([ops.array([2.0])], [ours[i]])) for i in range(3)
    ]
    for window in ((0, 1), (1, 1), (2, 0)):
        for i in window:
            steps[i]()
        plain.apply([ops.array([1.0 * window.count(i)]) if i in window else None for i in range(3)])
    assert_close(
        values(ours + optimizer.inner_optimizer.variables), values(theirs + plain.variables)
    )


def test_float8_scales_combine_by_maximum(strategy):
    with scope(strategy):
        variable, optimizer = variable_and_optimizer(2, value=[9.0, 9.0])
        other = keras.Variable([0.0])
        variable.overwrite_with_gradient = True

    def step(gradient):
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        gradient = gradient / tf.cast(replica + 1, "float32")
        optimizer.apply([gradient, ops.ones((1,))], [variable, other], weight=7)

    run = tf.function(lambda g: (strategy or tf.distribute.get_strategy()).run(step, (g,)))
    run(ops.array([1.0, 4.0]))
    assert_same([variable.numpy()], [[9, 9]])
    run(ops.array([3.0, 2.0]))
    assert_same([variable.numpy()], [[3, 4]])


def test_custom_loop_with_weights(strategy):
    data, windows = regression(), ((5, 1, 4), (3, 6))
    reference = train_reference(mlp, data, windows, OPTIONS["global_clipnorm"], loss="mse")
    with scope(strategy):
        keras.utils.set_random_seed(0)
        model, optimizer = mlp(), AccumulatingOptimizer(OPTIONS["global_clipnorm"](), 3)
    strategy = strategy or tf.distribute.get_strategy()

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(keras.losses.MeanSquaredError()(y, model(x)))
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply(gradients, model.trainable_variables, weight=tf.shape(x)[0])

    run = tf.function(lambda batch: strategy.run(step, batch), reduce_retracing=True)
    for batch in strategy.experimental_distribute_dataset(dataset(data, (5, 1, 4, 3, 6))):
        run(batch)
    optimizer.flush()
    assert error(model.get_weights(), reference.get_weights(), reference.start) <= FLOAT32
    assert_replicas_agree(model.weights)


class Gan(keras.Model):
    def __init__(self, wrap):
        super().__init__()
        self.generator, self.critic = mlp(), keras.Sequential([keras.Input((2,)), layers.Dense(1)])
        self.for_generator, self.for_critic = wrap(optimizers.Adam(0.1)), wrap(optimizers.SGD(0.1))
        self.built = True

    def train_step(self, data):
        noise, real = data
        loss = keras.losses.BinaryCrossentropy(from_logits=True)
        with tf.GradientTape(persistent=True) as tape:
            fake, true = self.critic(self.generator(noise)), self.critic(real)
            critic_loss = loss(tf.zeros_like(fake), fake) + loss(tf.ones_like(true), true)
            generator_loss = loss(tf.ones_like(fake), fake)
        for part, value, optimizer in (
            (self.critic, critic_loss, self.for_critic),
            (self.generator, generator_loss, self.for_generator),
        ):
            optimizer.apply(tape.gradient(value, part.trainable_weights), part.trainable_weights)
        return {"loss": generator_loss}


@pytest.mark.tensorflow
def test_a_gan_with_two_optimizers(strategy):
    def train(wrap, batch_size, strategy):
        with scope(strategy):
            keras.utils.set_random_seed(0)
            gan = Gan(wrap)
            start = gan.get_weights()
            gan.compile()
        gan.fit(*regression(16), batch_size=batch_size, shuffle=False, verbose=0)
        return gan.get_weights(), start

    ours, _ = train(lambda optimizer: AccumulatingOptimizer(optimizer, 2), 4, strategy)
    assert error(ours, *train(lambda optimizer: optimizer, 8, None)) <= FLOAT32


def test_a_model_that_is_built_in_the_first_step():
    def make():
        return keras.Sequential([layers.Dense(2)])

    check_wrapper(make, optimizer=optimizers.Nadam)


def test_settings_go_to_the_inner_optimizer():
    inner = optimizers.Adam(0.1, weight_decay=0.3)
    variable, optimizer = variable_and_optimizer(2, inner, value=1.0)
    other = keras.Variable([1.0])
    optimizer.learning_rate, optimizer.clipnorm, optimizer.beta_1 = 0.5, 2.0, 0.8
    optimizer.exclude_from_weight_decay([variable])
    assert (float(inner.learning_rate), inner.clipnorm, inner.beta_1) == (0.5, 2.0, 0.8)
    assert optimizer.weight_decay == 0.3
    for _ in range(2):
        optimizer.apply([ops.zeros((1,))] * 2, [variable, other])
    assert variable.numpy() == 1 > other.numpy()


def test_set_weights_restores_an_open_window():
    (variable, optimizer), (copy, other) = variable_and_optimizer(2), variable_and_optimizer(2)
    optimizer.apply([ops.array([2.0])], [variable])
    other.build([copy])
    other.set_weights(values(optimizer.variables))
    other.apply([ops.array([4.0])])
    assert copy.numpy() == -3


def test_steps_change_from_the_next_window_without_retracing():
    variable, optimizer = variable_and_optimizer(2)
    optimizer.build([variable])
    step = tf.function(lambda: optimizer.apply([ops.ones((1,))]))
    step()
    optimizer.steps = np.int64(3)
    pending = []
    for _ in range(5):
        step()
        pending.append(int(optimizer.pending_steps))
    assert (pending, variable.numpy(), optimizer.steps) == ([0, 1, 2, 0, 1], -2, 3)
    assert step.experimental_get_tracing_count() == 1


def test_adaptive_clip_acts_on_the_window_unit_by_unit(strategy):
    data, limit = regression(8), 0.05
    plain = train_reference(mlp, data, ((8,),), lambda: optimizers.SGD(1.0), loss="mse")
    with scope(strategy):
        keras.utils.set_random_seed(0)
        model = mlp()
        model.compile(AccumulatingOptimizer(optimizers.SGD(1.0), 2, adaptive_clip=limit), "mse")
    model.fit(*data, batch_size=4, shuffle=False, verbose=0)
    expected = []
    for start, end in zip(plain.start, plain.get_weights(), strict=True):
        gradient = start - end
        allowed = limit * np.maximum(np.linalg.norm(start, axis=0), 1e-3)
        expected.append(
            start - gradient * np.minimum(1, allowed / np.linalg.norm(gradient, axis=0))
        )
    assert error(model.get_weights(), expected, plain.start) <= FLOAT32
    assert error(model.get_weights(), plain.get_weights(), plain.start) > 0.1


@pytest.mark.skipif(WITHOUT_MERGE_CALL, reason="The exchange then bypasses what this counts.")
def test_replicas_exchange_gradients_on_updates_only(mirrored, monkeypatch):
    exchanges = tf.Variable(0)
    original = mirrored.extended.batch_reduce_to

    def counting(operation, pairs, options=None):
        pairs = list(pairs)
        if any(tuple(value.values[0].shape) == (4, 5) for value, _ in pairs):
            with tf.device("CPU:0"):
                tf.raw_ops.AssignAddVariableOp(resource=exchanges.handle, value=1)
        return original(operation, pairs, options)

    monkeypatch.setattr(mirrored.extended, "batch_reduce_to", counting)
    data, windows = regression(), ((2,) * 4, (2,) * 4, (2, 2))
    for mode in ("wrapper", "across", {"micro_batch_size": 1}):
        exchanges.assign(0)
        model = train_ours(mlp, data, mode, windows, strategy=mirrored, loss="mse")
        assert exchanges.numpy() == model.optimizer.iterations.numpy() == 3


def test_one_device_strategy():
    strategy = tf.distribute.OneDeviceStrategy("CPU:1")
    reference = train_reference(mlp, regression(), EVEN, loss="mse")
    for mode in ("wrapper", "across", "split"):
        ours = train_ours(mlp, regression(), mode, EVEN, strategy=strategy, loss="mse")
        assert_matches(ours, reference)


def test_plain_tensorflow_variables():
    variable, optimizer = tf.Variable([0.0]), AccumulatingOptimizer(optimizers.SGD(1.0), 2)
    for (gradient,) in cut((np.array([1.0, 3.0], "float32"),), (1, 1)):
        optimizer.apply([gradient], [variable])
    assert variable.numpy() == -2


class Centering(optimizers.SGD):
    def apply_gradients(self, grads_and_vars):
        return super().apply_gradients([(g - ops.mean(g), v) for g, v in grads_and_vars])


@pytest.mark.parametrize("mode", ["wrapper", "across", "split"])
@pytest.mark.slow_on_two
def test_an_inner_optimizer_that_overrides_apply_gradients(mode, strategy):
    windows = ((4, 4), (4, 4))
    check(mlp, regression(), mode, strategy, windows=windows, loss="mse", optimizer=Centering)


@pytest.mark.parametrize(
    "make",
    [
        *(functools.partial(optimizers.Adam, beta_2=b) for b in (0.9, 0.999, 0.99999, 1 - 1e-8)),
        functools.partial(optimizers.AdamW, beta_1=0.99999),
        functools.partial(optimizers.SGD, momentum=0.9, nesterov=True),
        *(functools.partial(optimizers.RMSprop, rho=r, momentum=0.5) for r in (0.9, 0.99999)),
        functools.partial(optimizers.RMSprop, momentum=0.5, centered=True),
    ],
)
def test_fused_kernels_equal_the_formulas_of_keras(make):
    gradients = ops.array(np.random.default_rng(0).normal(size=(5, 20)), "float32")
    results = []
    for optimizer in (make(), AccumulatingOptimizer(make(), 1)):
        variable = keras.Variable(np.zeros(20), dtype="float32")
        for gradient in gradients:
            optimizer.apply([gradient], [variable])
        results.append(variable.numpy())
    assert np.linalg.norm(results[0] - results[1]) <= 2e-5 * np.linalg.norm(results[0])
