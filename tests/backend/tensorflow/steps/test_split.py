"""What only split mode does. What it shares is tested beside the across-steps step."""

import keras
import models
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from planning import tensors
from reference import (
    MIXED,
    OLDEST_KERAS,
    ROWS,
    assert_close,
    assert_matches,
    assert_same,
    assert_same_model,
    check,
    dataset,
    fitted,
    mlp,
    regression,
    rng,
    scope,
    sgd,
    tagger,
    tokens,
    train_ours,
    train_reference,
    values,
)

from keras_accum import row_wise, with_accumulation
from keras_accum._support.settings import Settings
from keras_accum.backend.tensorflow.steps import auto, planning
from keras_accum.backend.tensorflow.steps.shares import BatchShape
from keras_accum.backend.tensorflow.steps.traces import Tracer


class Mixed(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding, self.dense = layers.Embedding(9, 2), layers.Dense(2)

    def call(self, inputs):
        assert inputs.get("absent") is None
        words = inputs["words"]
        bag = tf.reduce_sum(words.with_flat_values(self.embedding(words.flat_values)), axis=1)
        return bag + self.dense(inputs["nested"][0] + tf.sparse.to_dense(inputs["nested"][1]))


def test_nested_ragged_sparse_and_absent_inputs():
    x, y = regression()
    words = tf.RaggedTensor.from_tensor(tokens()[0], padding=0)
    inputs = {
        "absent": None,
        "nested": (tf.constant(x), tf.sparse.from_dense(x * (x > 0))),
        "words": words,
    }
    if OLDEST_KERAS:  # Its layers take no None inside a dictionary.
        del inputs["absent"]
    results = []
    for options in ({}, {"micro_batch_size": 4}):
        keras.utils.set_random_seed(0)
        model = with_accumulation(Mixed())
        model(inputs)
        model.compile("sgd", "mse", **options)
        step = tf.function(model.train_step) if options else model.train_step
        if options:
            step((inputs, tf.constant(y)))
        else:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(inputs) - y))
            model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)
        results.append([*model.get_weights(), model.predict_on_batch(inputs)])
    assert_close(*results)


@pytest.mark.parametrize("known_rows", [True, False])
def test_an_input_with_other_rows_needs_their_numbers_to_be_known(known_rows):
    class Shared(keras.Model):
        def call(self, inputs):
            return inputs[0] + ops.sum(inputs[1])

    x, _ = regression()
    model, data = with_accumulation(Shared()), ((x[:8], x), x[:8])
    model.compile("sgd", "mse", micro_batch_size=4)
    spec = tf.nest.map_structure(lambda _: tf.TensorSpec((None, 4)), data)
    step = tf.function(model.test_step, input_signature=None if known_rows else [spec])
    if known_rows:
        assert_close([step(data)["loss"]], [x.sum() ** 2])
        return
    with pytest.raises(tf.errors.InvalidArgumentError, match="numbers of rows"):
        step(data)


def graph_size(function):
    graph = function.graph.as_graph_def()
    return len(graph.node) + sum(len(f.node_def) for f in graph.library.function)


def test_the_graph_does_not_grow_with_the_number_of_micro_batches():
    model = with_accumulation(mlp())
    model.compile("sgd", "mse", micro_batch_size=2)
    sizes = [
        graph_size(tf.function(model.train_step).get_concrete_function(regression(rows)))
        for rows in (8, 8, 800)
    ]
    assert sizes[1] == sizes[2]


@row_wise
class Counting(layers.Layer):
    """Notes its traces, and the rows that it is run on."""

    def __init__(self):
        super().__init__()
        vars(self).update(traces=0, rows=[])

    def call(self, x):
        def note(own):
            self.rows.append(len(own))
            return own

        self.traces += 1
        return tf.ensure_shape(tf.py_function(note, [x], x.dtype), x.shape)

    def compute_output_shape(self, shape):
        return shape


def test_a_short_last_batch_does_not_retrace_each_epoch():
    model = with_accumulation(keras.Sequential([keras.Input((4,)), Counting(), layers.Dense(2)]))
    model.compile("sgd", "mse", micro_batch_size=3)
    model.fit(*regression(), batch_size=8, verbose=0)
    traces = model.layers[0].traces
    model.fit(*regression(), batch_size=8, epochs=3, verbose=0)
    assert (model.layers[0].traces, int(model.optimizer.iterations)) == (traces, 12)


@pytest.mark.parametrize("how", [{}, {"run_eagerly": True}, {"jit_compile": True}], ids=str)
def test_evaluate_and_predict_are_split(how):
    """XLA cannot call Python, but a block can tell its rows."""
    rows = row_wise(
        layers.Lambda(lambda x: 0 * x + ops.cast(ops.shape(x)[0], x.dtype), lambda s: s)
    )
    model = with_accumulation(keras.Sequential([keras.Input((4,)), rows]))
    model.compile("sgd", "mae", micro_batch_size=4, **how)
    x, _ = regression(10)
    assert_same([model.predict(x, verbose=0)[:, 0]], [[4] * 8 + [2] * 2])
    assert model.evaluate(x, 0 * x, verbose=0) == pytest.approx(3.6)

    plain = mlp()
    model, (x, y) = with_accumulation(plain), regression()
    model.compile("sgd", "mse", metrics=["mae"], micro_batch_size=4, **how)
    ours = model.evaluate(x, y, verbose=0), model.predict(x, verbose=0)
    plain.compile("sgd", "mse", metrics=["mae"])
    assert_close(ours, (plain.evaluate(x, y, verbose=0), plain.predict(x, verbose=0)))


def test_predict_on_two_replicas(mirrored):
    x, _ = regression()
    with mirrored.scope():
        model = with_accumulation(mlp())
        model.compile("sgd", "mse", micro_batch_size=2)
    assert_close([model.predict(x, batch_size=10, verbose=0)], [model(x)])


def binary():
    x, y = regression()
    return x, (y > 0).astype("float32")


def sigmoid_mlp():
    return keras.Sequential([*mlp(kernel_regularizer="l2").layers, layers.Activation("sigmoid")])


both_ways = pytest.mark.parametrize("mode", ["split", {"whole_batch_loss": True}], ids=str)


@both_ways
@pytest.mark.parametrize("loss", ["dice", "tversky"])
@pytest.mark.slow_on_two
def test_a_loss_over_the_whole_batch(loss, mode, strategy):
    fit = {"validation_data": binary(), "validation_batch_size": 12}
    arguments = {"loss": loss, "metrics": lambda: ["mae"], "fit": fit}
    check(sigmoid_mlp, binary(), mode, strategy, **arguments)


def test_a_loss_over_the_whole_batch_under_xla():
    check(sigmoid_mlp, binary(), "split", loss="dice", ours={"jit_compile": True})


@both_ways
def test_a_loss_over_the_whole_batch_in_mixed_precision(mode):
    keras.config.set_dtype_policy("mixed_float16")
    check(sigmoid_mlp, binary(), mode, None, MIXED, loss="dice")


@both_ways
@pytest.mark.slow_on_two
def test_a_loss_over_the_whole_batch_keeps_masks(mode, strategy):
    ids, labels = tokens()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    check(tagger, (ids, np.abs(labels)), mode, strategy, loss=loss)


class TwoTowers(keras.Model):
    def __init__(self):
        super().__init__()
        self.left, self.right = layers.Dense(3, activity_regularizer="l2"), layers.Dense(3)
        self.temperature = self.add_weight((), "ones")

    def call(self, x):
        right = self.right(x[:, 2:])
        self.add_loss(0.1 * ops.mean(ops.abs(right)))
        return {"left": self.left(x[:, :2]), "right": right}

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        logits = ops.matmul(y_pred["left"], ops.transpose(y_pred["right"])) / self.temperature
        matches = ops.arange(ops.shape(x)[0])
        return ops.mean(ops.sparse_categorical_crossentropy(matches, logits, True)) + sum(
            self.losses
        )


@both_ways
def test_a_contrastive_loss_with_a_temperature_and_added_losses(mode, strategy):
    check(TwoTowers, regression()[:1], mode, strategy)


@row_wise
class Hungry(layers.Layer):
    """Asks for petabytes when a micro-batch holds more than `limit` positive inputs."""

    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def call(self, x):
        load = tf.math.count_nonzero(x[:, 0])
        size = tf.where(load > self.limit, tf.constant(2**50, "int64"), 1)
        return x + 0 * tf.reduce_max(tf.fill([size], x[0:1, 0:1].dtype.as_numpy_dtype(1)))

    def compute_output_shape(self, shape):
        return shape


def hungry(limit):
    body = [layers.Dropout(0.2), layers.Dense(4), layers.BatchNormalization(), layers.Dense(2)]
    x = keras.Input((4,))
    return keras.Model(x, keras.Sequential(body)(Hungry(limit)(x)))


@pytest.mark.parametrize("lazy", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.slow_on_two
def test_auto_leaves_no_trace_of_failed_tries(lazy, capsys, strategy):
    """The first micro-batches of a try succeed, because their rows are light."""
    x, y = regression(32)
    x[:8, 0] = x[16:24, 0] = 0

    def make():
        return keras.Sequential([Hungry(2), *hungry(2).layers[-1].layers]) if lazy else hungry(2)

    arguments = {
        "windows": ((16,), (16,)),
        "strategy": strategy,
        "loss": "mse",
        "metrics": lambda: ["mae"],
    }
    fixed = train_ours(make, (x, y), {"micro_batch_size": 2}, **arguments)
    found = train_ours(make, (x, y), {"micro_batch_size": "auto"}, **arguments)
    assert found.micro_batch_size == 2
    assert "micro_batch_size=2" in capsys.readouterr().out
    assert_close(values(found.variables), values(fixed.variables))
    assert_close(found.history.history.values(), fixed.history.history.values())


@pytest.mark.slow
def test_auto_loses_no_batch_when_a_longer_one_fails_later():
    def make():
        return keras.Sequential([keras.Input((4,)), Hungry(5), layers.Dense(2)])

    data, windows = regression(), ((4,), (12,), (5,))
    model = train_ours(make, data, {"micro_batch_size": "auto"}, windows, loss="mse")
    assert model.micro_batch_size == 3
    reference = train_reference(
        lambda: keras.Sequential([keras.Input((4,)), Hungry(ROWS), layers.Dense(2)]),
        data,
        windows,
        loss="mse",
    )
    assert_matches(model, reference)


@pytest.mark.slow
def test_auto_also_serves_evaluate_and_predict():
    (x, y), plain = regression(), hungry(ROWS)
    plain.compile(loss="mse")
    for call in (lambda m: m.predict(x, verbose=0), lambda m: m.evaluate(x, y, verbose=0)):
        model = with_accumulation(hungry(6))
        model.set_weights(plain.get_weights())
        model.compile("sgd", "mse", micro_batch_size="auto")
        assert_close([call(model)], [call(plain)])
        assert model.micro_batch_size == 6


@pytest.mark.slow
def test_auto_says_when_one_row_does_not_fit():
    model = with_accumulation(hungry(0))
    model.compile("sgd", "mse", micro_batch_size="auto")
    before = values(model.variables)
    with pytest.raises(tf.errors.ResourceExhaustedError, match="Even one row"):
        model.train_on_batch(*regression(3))
    assert_same(values(model.variables), before)


@pytest.mark.slow_on_two
def test_a_step_that_fails_halfway_adds_nothing_to_the_next(strategy):
    def make():
        return keras.Sequential([keras.Input((4,)), Hungry(1), layers.Dense(2)])

    x, y = regression(8)
    light = x * [0, 1, 1, 1]
    x[:6, 0] = 0
    data = light.astype("float32"), y
    reference = train_reference(make, data, ((8,),), loss="mse")
    with scope(strategy):
        keras.utils.set_random_seed(0)
        model = with_accumulation(make())
        model.compile(sgd(), "mse", micro_batch_size=2)
    with pytest.raises(tf.errors.ResourceExhaustedError):
        model.fit(x, rng(1).normal(size=(8, 2)), verbose=0, shuffle=False)
    model.fit(dataset(data, (8,)), verbose=0, shuffle=False)
    assert_matches(model, reference)


@pytest.mark.parametrize(
    ("error", "words", "expected"),
    [
        (tf.errors.UnknownError, "No algorithm worked!", True),
        (tf.errors.InternalError, "Dst tensor is not initialized.", True),
        (tf.errors.NotFoundError, "Autotuning failed for HLO", True),
        (tf.errors.InternalError, "Failed to call DoRnnBackward with model config", True),
        (tf.errors.InternalError, "Unable to get 8 bytes with scratch allocator", True),
        (tf.errors.InternalError, "Blas GEMM launch failed", False),
        (tf.errors.InvalidArgumentError, "Failed to allocate", False),
    ],
)
def test_auto_knows_how_a_gpu_runs_out_of_memory(error, words, expected):
    assert auto.is_out_of_memory(error(None, None, words)) == expected


@pytest.mark.slow_on_two
def test_auto_puts_back_the_updates_that_a_failed_try_had_made(strategy):
    """The critic has been updated when the generator's loop runs out of memory."""

    class Starving(models.Gan):
        def __init__(self):
            super().__init__()
            self.hungry = Hungry(3)

        def generator_loss(self, rows):
            fakes = self.hungry(self.fakes(rows) + 0 * self.critic.weights[0][0, 0])
            return ops.mean(self.critic(fakes))

    model = fitted(Starving, strategy=strategy, micro_batch_size="auto")
    assert model.micro_batch_size == 3
    assert_same_model(model, fitted(Starving, strategy=strategy, micro_batch_size=3))


@pytest.mark.parametrize("keep_every", [1, 2, "auto"])
def test_each_kept_tensor_is_freed_by_its_last_reader(keep_every):
    model, data = (
        with_accumulation(models.net(4, 2, *(layers.BatchNormalization() for _ in range(8)))),
        regression(),
    )
    model.compile("sgd", "mse")
    settings = Settings(micro_batch_size=2, keep_every=keep_every)
    layout = BatchShape.of([tensors(data)])
    tracer = Tracer(model, settings, model.train_step)
    loops = planning.Traced(tracer, layout.signature, layout).planned().loops
    held = set()
    for loop in loops:
        assert held >= set(loop.reads) >= set(loop.frees)
        held = held - set(loop.frees) | set(loop.keeps)
    assert not held and any(loop.keeps for loop in loops)
