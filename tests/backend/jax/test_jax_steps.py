"""What the modes do on JAX alone. The shared tests have all that they do on every backend."""

import functools
import re

import jax
import jax.numpy as jnp
import keras
import models
import numpy as np
import pytest
from keras import layers, ops
from reference import (
    FLOAT32,
    MIXED,
    Batches,
    assert_close,
    assert_same,
    check,
    cut,
    error,
    feed,
    mlp,
    regression,
    rng,
    run_python,
    sgd,
    tokens,
    train_reference,
    values,
)

from keras_accum import AccumulatingOptimizer, accumulate, explain, row_wise, verify, whole_batch
from keras_accum._support import keras_internals
from keras_accum.backend.jax import devices, internals
from keras_accum.backend.jax.steps import state as states
from keras_accum.training import feeding

EVEN = ((8, 8), (8, 8))


def compiled(make, loss="mse", **options):
    keras.utils.set_random_seed(0)
    model = make()
    model.compile(sgd(), loss)
    return accumulate(model, **options) if options else model


def step_of(model, data):
    """The compiled step that `fit` would run."""
    feeding.build(model, data)
    if training := getattr(model, "_accumulation_training", None):
        planned = training.runner("train", model.train_step).large_batch._plans
        found = planned._chosen(data, training.settings.micro_batch_size)
        return found.function.lower(*planned._arguments(data)).compile()
    state = states.read(states.variables_of(model))
    return jax.jit(model.train_step, donate_argnums=0).lower(state, data).compile()


def test_it_loads_no_other_backend():
    built = "keras_accum.AccumulatingOptimizer('sgd', 2).build([keras.Variable(1.0)])"
    loaded = run_python("-c", f"import sys, keras, keras_accum; {built}; print(*sys.modules)")
    assert "tensorflow" not in loaded.split()
    assert set(re.findall(r"keras_accum\.backend\.(\w+)", loaded)) == {"protocol", "jax"}


def test_a_custom_loop_through_stateless_apply():
    data, windows = regression(), ((5, 1, 4), (3, 6, 2))

    def inner():
        return keras.optimizers.AdamW(0.05, global_clipnorm=0.2, use_ema=True)

    reference = train_reference(mlp, data, windows, inner, loss="mse")
    model, optimizer = compiled(mlp), AccumulatingOptimizer(inner(), 3, track_norm=True)
    optimizer.build(model.trainable_variables)

    @jax.jit
    def step(weights, state, x, y):
        gradients = jax.grad(lambda w: models.mse(model.stateless_call(w, [], x)[0], y))(weights)
        return optimizer.stateless_apply(state, gradients, weights, weight=len(x))

    own, before = states.read([model.trainable_variables, optimizer.variables]), model.get_weights()
    for batch in cut(data, [*windows[0], *windows[1]]):
        own = step(*own, *batch)
    assert_same(model.get_weights(), before)
    internals.put([*model.trainable_variables, *optimizer.variables], states.flat(own))
    assert optimizer.has_updated and optimizer.gradient_norm > 0
    optimizer.finalize_variable_values(model.trainable_variables)
    assert error(model.get_weights(), reference.get_weights(), reference.start) <= FLOAT32
    with pytest.raises(ValueError, match="values of all"):
        optimizer.stateless_apply(own[1][1:], own[0], own[0])


def test_the_inner_update_runs_only_when_the_window_is_full():
    calls = []

    class Counting(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            jax.debug.callback(lambda: calls.append(1))
            super().update_step(gradient, variable, learning_rate)

    model = mlp()
    model.compile(AccumulatingOptimizer(Counting(), 4), "mse")
    model.fit(*regression(16), batch_size=2, verbose=0)
    jax.effects_barrier()
    assert len(calls) == 2 * len(model.weights)


def test_a_long_streak_of_skips_warns_and_an_error_loses_nothing():
    model, (x, y) = mlp(), regression(25)
    start = model.get_weights()
    model.compile(AccumulatingOptimizer("sgd", 1, skip_nonfinite=True), "mse")
    with pytest.raises(UserWarning, match="windows were skipped"):
        model.fit(x, y * np.nan, batch_size=1, verbose=0)
    assert_same(model.get_weights(), start)


def wide():
    body = [layers.Dense(256, "relu"), layers.Dropout(0.1), layers.Dense(256, "tanh")]
    return models.net(4, 2, *body)


@pytest.mark.parametrize("rows", [2048, 2047])
@pytest.mark.each_value
def test_it_saves_memory_also_with_a_short_last_micro_batch(rows):
    data = regression(rows)
    ours, theirs = (step_of(compiled(wide, **o), data) for o in ({"micro_batch_size": 64}, {}))
    assert (
        ours.memory_analysis().temp_size_in_bytes < theirs.memory_analysis().temp_size_in_bytes / 8
    )


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
@pytest.mark.each_value
def test_totals_take_no_room_beside_the_accumulators(policy):
    def make():
        return models.net(4, 2, *(layers.Dense(256, "tanh") for _ in range(13)))

    keras.config.set_dtype_policy(policy)
    options = {"windows": EVEN, "loss": "mse", "optimizer": keras.optimizers.SGD}
    model = check(
        make,
        regression(32),
        "split",
        tolerance=FLOAT32 if policy == "float32" else MIXED,
        **options,
    )
    assert not any(v.numpy().any() for v in model.optimizer.variables if "accumulator" in v.name)
    temporary = step_of(model, regression(16)).memory_analysis().temp_size_in_bytes
    assert policy != "float32" or temporary < 4 * model.count_params() / 2


def test_lora_adds_up_only_its_factors():
    def make():
        model = models.net(4, 2, *(layers.Dense(512, "tanh") for _ in range(7)))
        for layer in model.layers[2:-1]:
            layer.enable_lora(2)
        return model

    model, data = compiled(make, micro_batch_size=4), regression(16)
    loops = re.findall(r"= \((.*)\) while\(", step_of(model, data).as_text())
    # The six frozen kernels pass through the loop, and nothing else of their size does.
    assert max(text.count("f32[512,512]") for text in loops) == 6
    assert verify(model, *data)


def test_auto_goes_by_the_compilers_account(monkeypatch, capsys):
    data = regression(1024)
    room = step_of(compiled(wide, micro_batch_size=128), data).memory_analysis().temp_size_in_bytes
    monkeypatch.setattr(devices, "free_memory", lambda: room * 1.2)
    model = check(wide, data, {"micro_batch_size": "auto"}, windows=((1024,),), loss="mse")
    assert 100 <= model.micro_batch_size <= 150
    assert f"micro_batch_size={model.micro_batch_size}" in capsys.readouterr().out
    monkeypatch.setattr(devices, "free_memory", lambda: 10)
    model = compiled(mlp, micro_batch_size="auto")
    start = model.get_weights()
    with pytest.raises(ValueError, match=r"No plan fits into the .* that are free"):
        model.fit(*regression(2), verbose=0)
    assert_same(model.get_weights(), start)


def through(function):
    return lambda: models.net(4, 2, layers.Lambda(function, lambda shape: shape))


@pytest.mark.parametrize("mark", [row_wise, whole_batch, lambda f: f], ids=["row", "whole", "none"])
@pytest.mark.each_value
def test_numpy_code_runs_whole_unless_it_is_marked(mark):
    seen = []

    def double(h):
        seen.append(len(h))
        return 2 * np.asarray(h)

    def function(h, scale):
        shape = jax.ShapeDtypeStruct(h.shape, h.dtype)
        return h * scale * jax.pure_callback(double, shape, jax.lax.stop_gradient(h))

    # The second argument is as long as the batch by chance.
    make = through(lambda h: mark(function)(h, jnp.arange(6.0)))
    check(make, regression(), {"micro_batch_size": 2}, windows=((6,),), loss="mse")
    assert seen[-1] == (2 if mark is row_wise else 6)


def test_a_marked_layer_has_its_gradients_masks_and_new_noise():
    def make():
        body = map(row_wise, [layers.Dense(3), layers.GlobalAveragePooling1D()])
        embedding = layers.Embedding(9, 4, mask_zero=True)
        return keras.Sequential([keras.Input((6,), dtype="int32"), embedding, *body])

    model = check(make, (tokens()[0], regression(outputs=3)[1]), "split", loss="mse")
    assert [found.op for found in explain(model, tokens()[0], regression(outputs=3)[1]).trusted]

    class Noisy(layers.Dropout):
        def call(self, x, training=False):
            return super().call(x, training=True)

    model = compiled(
        lambda: keras.Sequential([keras.Input((64,)), row_wise(Noisy(0.5))]), micro_batch_size=1
    )
    masks = [row.tobytes() for _ in range(2) for row in model.predict_on_batch(np.ones((3, 64)))]
    assert len(set(masks)) == 6


def test_a_marked_call_must_give_rows():
    model = compiled(through(lambda h: h * row_wise(jnp.mean)(h)), micro_batch_size=2)
    with pytest.raises(ValueError, match="one entry for each row"):
        model.train_on_batch(*regression())


class Ghost(layers.BatchNormalization):
    """Stock code on each micro-batch of 4, for inputs that are two views end to end."""

    def call(self, x, training=False, mask=None):
        views = x.reshape(2, -1, *x.shape[1:])
        mean, variance = ops.moments(x, [0, 1])
        old = [variable.value for variable in self.non_trainable_weights]
        parts = [
            super(Ghost, self).call(views[:, i : i + 4].reshape(-1, *x.shape[1:]), training)
            for i in range(0, views.shape[1], 4)
        ]
        for variable, *both in zip(self.non_trainable_weights, old, (mean, variance), strict=True):
            variable.assign(both[0] * self.momentum + both[1] * (1 - self.momentum))
        return jnp.concatenate([p.reshape(2, -1, *x.shape[1:]) for p in parts], 1).reshape(x.shape)


def test_pooled_normalisation_is_the_stock_layer_on_each_micro_batch():
    def make(cls):
        x = keras.Input((4,))
        both = layers.Reshape((2, 3))(layers.Dense(6)(ops.concatenate([x, x * x + 3])))
        first, second = ops.split(layers.Flatten()(cls(momentum=0.5)(both)), 2)
        return keras.Model(x, layers.Dense(2)(ops.tanh(first) * second))

    data = regression(10)
    reference = compiled(functools.partial(make, Ghost))
    model = compiled(
        functools.partial(make, layers.BatchNormalization), micro_batch_size=4, batch_norm="pooled"
    )
    start = model.get_weights()
    for each in (model, reference):
        each.train_on_batch(*data)
    assert error(model.get_weights(), reference.get_weights(), start) <= FLOAT32
    plan = explain(model, *data)
    assert (plan.loops, plan.whole, len(plan.trusted)) == (1, (), 1)


def test_pooled_statistics_leave_out_masked_positions_and_keep_their_precision():
    x = rng().normal(1e3, 1, (10, 6, 2)).astype("float32")
    x[np.arange(6) >= rng(1).integers(0, 6, (10, 1))] = 0
    norm = layers.BatchNormalization(momentum=0.0)
    body = [keras.Input((6, 2)), layers.Masking(), norm, layers.Dense(2)]
    compiled(
        lambda: keras.Sequential(body), micro_batch_size=3, batch_norm="pooled"
    ).train_on_batch(x, x)
    valid = x[x.any(-1)].astype("float64")
    assert_close(values(norm.non_trainable_weights), [valid.mean(0), valid.var(0)], 2e-4)


class Critic(keras.Model):
    """Several updates in a loop, on views that come first and on inputs with fewer rows."""

    def __init__(self):
        super().__init__()
        self.net, self.built = models.net(4, 2), True

    def train_step(self, state, data):
        views, (x, y) = data

        def loss(weights):
            first, second, few = (self.net.stateless_call(weights, [], a)[0] for a in (*views, x))
            return models.mse(first, second) / ops.std(first) + models.mse(few, y)

        def update(_, own):
            return self.optimizer.stateless_apply(own[1], jax.grad(loss)(own[0]), own[0])

        weights, slots = jax.lax.fori_loop(0, 3, update, (state[0], state[2]))
        return {"own": loss(weights)}, (weights, state[1], slots, state[3])


def test_a_loop_of_updates_on_other_shapes_of_batch():
    data = regression(48)[0].reshape(2, 24, 4), regression(6)
    model, reference = compiled(Critic, None, micro_batch_size=8), compiled(Critic, None)
    start = model.get_weights()
    for each in (model, reference):
        each.fit(Batches([data]), verbose=0)
    assert error(model.get_weights(), reference.get_weights(), start) <= FLOAT32
    assert int(model.optimizer.iterations) == 3


@pytest.mark.parametrize("jit_compile", [True, False])
def test_own_test_and_predict_steps_that_are_jitted(jit_compile):
    class Centred(models.Own):
        @functools.partial(jax.jit, static_argnums=0)
        def predict_step(self, state, data):
            outputs, others = self.stateless_call(*state, data)
            return outputs - outputs.mean(0), others

    (x, y), model = regression(), compiled(Centred)
    expected = model.predict(x, verbose=0), model.evaluate(x, y, verbose=0)
    accumulate(model, micro_batch_size=4).jit_compile = jit_compile
    assert_close([model.predict(x, verbose=0), model.evaluate(x, y, verbose=0)], expected)


# Held windows


def tagger():
    body = [layers.Embedding(9, 4, mask_zero=True), layers.Dense(9, "softmax")]
    return keras.Sequential([keras.Input((None,), dtype="int32"), *body])


def test_lengths_that_differ_are_the_padded_batch():
    ids, labels = tokens(12)
    ids[:4, 3:] = 0
    weights, loss = rng().random(12).astype("float32"), "sparse_categorical_crossentropy"
    whole = ids, np.maximum(labels, 0), np.repeat(weights[:, None], 6, 1)
    first, second = cut(whole, (4, 8))
    parts = [tuple(array[:, :3] for array in first), second]
    held = compiled(tagger, loss, accumulation_steps=2, hold_batches=True)
    with pytest.raises(ValueError, match=r"outputs differ in length\. Pad"):
        feed(held, parts)
    model, reference = compiled(tagger, loss, accumulation_steps=2), compiled(tagger, loss)
    start = model.get_weights()
    assert verify(model, parts)
    logs = model.fit(Batches(parts), shuffle=False, verbose=0).history["loss"]
    assert_close(logs, [reference.train_on_batch(*whole)])
    assert error(model.get_weights(), reference.get_weights(), start) <= FLOAT32


@pytest.mark.parametrize("name", ["outputs", "mixing", "inputs"])
@pytest.mark.each_value
def test_lengths_that_differ_are_refused_where_the_model_cannot_run_on_each_batch(name):
    class Net(models.Stock):
        def call(self, x):
            h = self.net(x - ops.mean(x) if name == "mixing" else x)
            return h if name == "outputs" else ops.sum(h, 1)

        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return ops.std(y_pred) * (ops.mean(x) if name == "inputs" else 1)

    parts = [(np.ones((2, n, 4), "float32"), np.ones(2, "float32")) for n in (3, 5)]
    model = compiled(lambda: Net(body=[layers.Dense(2)]), None, accumulation_steps=2)
    with pytest.raises(ValueError, match=r"one length.*hold_batches=False"):
        model.fit(Batches(parts), shuffle=False, verbose=0)
    assert int(model.optimizer.iterations) == 0


def test_a_streamed_step_is_compiled_once_for_each_length():
    model = compiled(tagger, "sparse_categorical_crossentropy", accumulation_steps=3)
    parts = [(np.ones((2, n), "int32"),) * 2 for n in (3, 5, 4, 4, 3, 5, 5, 5, 3)]
    model.fit(Batches(parts[:3]), shuffle=False, verbose=0)
    traces, call = [], model.layers[0].call
    model.layers[0].call = lambda ids: traces.append(ids.shape) or call(ids)
    model.fit(Batches(parts[3:]), shuffle=False, verbose=0)
    assert not traces and int(model.optimizer.iterations) == 3


def test_a_callback_can_flush_and_set_weights_between_batches():
    model, (x, y) = compiled(mlp, accumulation_steps=3), regression(16)
    reference = train_reference(mlp, (x, y), ((4, 4), (4, 4)), loss="mse")

    class Flushing(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 1:
                model.optimizer.flush()
                self.model.set_weights(self.model.get_weights())

    model.fit(x, y, batch_size=4, shuffle=False, verbose=0, callbacks=[Flushing()])
    assert error(model.get_weights(), reference.get_weights(), reference.start) <= FLOAT32


@pytest.mark.parametrize("mode", ["across", "streamed", "split"])
@pytest.mark.each_value
def test_several_steps_in_one_execution(mode):
    check(
        mlp,
        regression(32),
        mode,
        windows=EVEN,
        loss="mse",
        ours={"steps_per_execution": 2},
    )


# Devices


def exchanges(text):
    """The collectives of a compiled step, and of those the ones within a loop."""
    bodies = dict(re.findall(r"^(?:ENTRY )?(%[\w.-]+) .*?\{\n(.*?)^\}", text, re.S | re.M))
    inside, new = set(), set(re.findall(r"body=(%[\w.-]+)", text))
    assert new
    while new:
        inside |= new
        new = {
            n for own in new for n in re.findall(r"%[\w.-]+", bodies[own]) if n in bodies
        } - inside
    pattern = (
        r" (?:all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    )
    return len(re.findall(pattern, text)), sum(len(re.findall(pattern, bodies[n])) for n in inside)


def normalised():
    return models.net(4, 2, layers.BatchNormalization(), layers.Dropout(0.2, seed=1))


@pytest.mark.parametrize("mode", ["wrapper", "across", "split"])
@pytest.mark.each_value
def test_data_parallel(mode, request):
    make, more = (mlp, {}) if mode == "wrapper" else (normalised, {"batch_norm": "exact"})
    reference = train_reference(make, regression(32), EVEN, loss="mse")
    request.getfixturevalue("data_parallel")
    model = compiled(make)
    if mode == "wrapper":
        model.compile(AccumulatingOptimizer(sgd(), 2), "mse")
    else:
        accumulate(
            model, **{"accumulation_steps" if mode == "across" else "micro_batch_size": 2}, **more
        )
    model.fit(*regression(32), batch_size=16 if mode == "split" else 8, shuffle=False, verbose=0)
    assert error(model.get_weights(), reference.get_weights(), reference.start) <= FLOAT32


@pytest.mark.parametrize("batch_norm", ["pooled", "exact"])
@pytest.mark.each_value
def test_no_exchange_lies_inside_a_loop(batch_norm, data_parallel):
    model = compiled(normalised, micro_batch_size=3, batch_norm=batch_norm)
    total, inside = exchanges(step_of(model, devices.to_devices(regression(28))).as_text())
    assert total and not inside


@pytest.mark.parametrize(
    "options", [{"micro_batch_size": 2}, {"accumulation_steps": 2}, {}], ids=str
)
@pytest.mark.each_value
def test_model_parallel(options):
    def make():
        body = [layers.Dense(8, "tanh", name="wide"), layers.Dense(2, name="head")]
        return keras.Sequential([keras.Input((4,)), *body])

    if len(found := keras.distribution.list_devices()) < 4:
        pytest.skip("It needs four devices.")
    reference = train_reference(make, regression(32), EVEN, loss="mse")
    mesh = keras.distribution.DeviceMesh((2, 2), ["data", "model"], found[:4])
    layouts = keras.distribution.LayoutMap(mesh)
    layouts.update({".*wide/kernel": (None, "model"), ".*wide/output": ("data", "model")})
    with keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="data").scope():
        model = compiled(make)
        model.set_weights(reference.start)
        model.compile(
            AccumulatingOptimizer(sgd(), 1 if "micro_batch_size" in options else 2), "mse"
        )
        model = accumulate(model, **options) if options else model
        rows = 16 if "micro_batch_size" in options else 8
        model.fit(*regression(32), batch_size=rows, shuffle=False, verbose=0)
    assert error(model.get_weights(), reference.get_weights(), reference.start) <= FLOAT32
    (total,) = (v for v in model.optimizer.variables if v.name.endswith("wide_kernel_accumulator"))
    assert total.value.addressable_shards[0].data.shape == (4, 4)
    assert keras_internals.layout_of(total) == keras_internals.layout_of(model.weights[0]) != {}


# The private names of Keras


def test_the_scope_and_the_values_of_variables():
    variable = keras.Variable([1.0])
    assert internals.stateless_scope() is None and not internals.is_emptied(variable)
    with keras.StatelessScope() as scope:
        assert internals.stateless_scope() is scope
    internals.put([variable], [jnp.ones(1) * 2])
    assert variable.numpy() == 2


def test_fit_empties_the_variables_and_shows_when_it_fails():
    model, seen = compiled(mlp), []

    def function(state, iterator):
        seen.append(
            (internals.values_of(model.weights)[0], len(internals.next_batches(model, iterator)))
        )
        internals.put(states.flat(states.variables_of(model)), states.flat(state))
        raise KeyboardInterrupt

    model.train_function, model.steps_per_execution = function, 2
    model.optimizer.finalize_variable_values = lambda _: seen.append(internals.is_fit_failing())
    with pytest.raises(KeyboardInterrupt):
        model.fit(*regression(6), batch_size=2, verbose=0)
    assert seen[0] == (None, 2) and all(seen[1:]) and not internals.is_fit_failing()


def test_the_scope_can_be_left():
    with keras.StatelessScope() as scope:
        with internals.without_stateless_scope():
            assert internals.stateless_scope() is None
        assert internals.stateless_scope() is scope


def test_a_tracer_knows_its_trace():
    def outer(x):
        state = jax.extend.core.get_opaque_trace_state()
        jax.make_jaxpr(lambda inner: seen.append(internals.is_of_trace(inner, state)))(x)
        seen.append(internals.is_of_trace(x, state))

    seen = []
    jax.make_jaxpr(outer)(1.0)
    assert seen == [False, True]


def test_the_frames_of_an_op():
    (equation,) = jax.make_jaxpr(lambda x: jax.lax.sin(x))(1.0).eqns
    assert __file__ in [frame.filename for frame in internals.frames_of(equation.source_info)]
