"""Steps on which a plausible guess would be wrong, against stock Keras."""

import functools

import keras
import models
import numpy as np
import planning
import pytest
import tensorflow as tf
from keras import layers
from reference import (
    MIXED,
    ROWS,
    assert_close,
    assert_same,
    assert_same_model,
    dataset,
    fitted,
    regression,
    sgd,
    state_of,
    take,
)

from keras_accum import explain, row_wise, with_accumulation

# The first batch has no empty row. In the second, so is the first of a micro-batch of 3.
LENGTHS = np.array([1, 2, 2, 1, 2, 1, 1, 2, 2, 1, 2, 1, 2, 0, 0, 0, 2, 1, 0, 2, 1], "int32")


def floats(tensor):
    return tf.cast(tensor, "float32")


def rows(tensor):
    return tf.shape(tensor)[0]


def by_place(tensor):
    """A sum that depends on the order of the entries."""
    flat = tf.reshape(floats(tensor), [-1])
    return 0.1 * tf.reduce_sum(tf.sin(flat + floats(tf.range(tf.size(flat)))))


def stepping(formula, **attributes):
    """A model whose loss takes `formula(outputs, lengths)`. It counts its steps first."""

    class Formula(models.Own):
        def __init__(self):
            super().__init__()
            self.calls = tf.Variable(0.0, trainable=False)
            for name, make in attributes.items():
                setattr(self, name, make())

        @staticmethod
        def data():
            return regression()[0], LENGTHS

        def objective(self, x, n):
            h = self.net(x) * (1 + self.calls.assign_add(0.1))
            own = {name: getattr(self, name) for name in attributes}
            return by_place(formula(h, n, **own)) + by_place(h)

    return Formula


def last_entries(h, n):
    """With an empty row, this leads into the row before."""
    return tf.gather(tf.reshape(h, [-1]), tf.range(rows(h)) * 2 + n - 1)


def splits_of(numbers):
    return tf.concat([tf.zeros(1, numbers.dtype), tf.cumsum(numbers)], 0)


def ragged(h, n):
    return tf.RaggedTensor.from_tensor(h, n)


def count_of_none(h, _):
    k = rows(tf.boolean_mask(h, h[:, 0] > 99))
    return h * floats(1 + k // tf.maximum(k, 1))


def count_in_python(h, _):
    scale = tf.numpy_function(lambda x, n: np.cos(x) / np.float32(n), [h, rows(h)], "float32")
    return h * tf.stop_gradient(tf.ensure_shape(scale, h.shape))


def outer_product_after_python(h, _):
    v = tf.ensure_shape(tf.numpy_function(np.cos, [tf.stop_gradient(h[:, 0])], "float32"), [None])
    return (h[:, 0] * v) * (h[:, 0] * v)[:, None]


FORMULAS = {
    "negative lengths": lambda h, n: tf.boolean_mask(h, tf.sequence_mask(n - 1, 2)),
    "the longest of negative lengths": lambda h, n: tf.boolean_mask(
        h[:, :1], tf.sequence_mask(n - 1)
    ),
    "a signed running sum": lambda h, n: h[:, 0] * floats(splits_of(n - 1)[1:]),
    "a lossy cast": lambda h, n: h[:, 0] * floats(splits_of(tf.cast(n * 200, "int8"))[:-1]),
    "row ends as indices": lambda h, n: tf.gather(
        tf.pad(ragged(h, n).flat_values, [[0, 1]]), ragged(h, n).row_splits[1:]
    ),
    "masked row ends": lambda h, n: tf.boolean_mask(ragged(h, n).row_splits[1:], n > 1),
    "a count of nothing": count_of_none,
    "last entries": last_entries,
    "a count in Python": count_in_python,
    "a mark before a scan": lambda h, n: tf.scan(lambda c, p: tf.tanh(c + p), row_wise(tf.sin)(h)),
    "a map over pairs": lambda h, n: tf.map_fn(tf.sin, h @ tf.transpose(h)),
    "a fold over pairs": lambda h, n: tf.foldl(tf.add, tf.matmul(h, h, transpose_b=True)),
    "an outer product after Python": outer_product_after_python,
}


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.slow_on_two
@pytest.mark.each_value
def test_awkward_values(name, strategy):
    cls = stepping(FORMULAS[name])
    assert_same_model(fitted(cls, strategy=strategy, micro_batch_size=3), fitted(cls))


@pytest.mark.parametrize(
    "options", [{}, {"jit_compile": True}, {"micro_batch_size": "auto"}], ids=str
)
def test_a_batch_that_breaks_an_assumption_runs_again(options, caplog):
    caplog.set_level("INFO", "keras_accum")
    cls, sizes = stepping(last_entries), (6, 6, 9)
    options = {"micro_batch_size": 3, **options}
    assert_same_model(fitted(cls, sizes=sizes, **options), fitted(cls, sizes=sizes))
    expected = int(options["micro_batch_size"] == 3)  # Or the batch is one micro-batch.
    assert caplog.text.count("took for granted") == expected


def test_an_update_before_a_failed_check_is_undone():
    class Twice(stepping(last_entries)):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = by_place(self.net(data[0]))
            self.optimizer.apply(tape.gradient(loss, self.net.weights), self.net.weights)
            return super().train_step(data)

    assert_same_model(fitted(Twice, micro_batch_size=3), fitted(Twice))


def compiled(cls, **options):
    keras.utils.set_random_seed(0)
    model = with_accumulation(cls()) if options else cls()
    model.compile(**cls.arguments(), **options)
    return model, tf.nest.map_structure(tf.constant, take(cls.data(), 10, ROWS))


def test_within_the_users_own_function_a_broken_assumption_names_its_line():
    model, data = compiled(stepping(last_entries), micro_batch_size=3)
    before, line = model.get_weights(), last_entries.__code__.co_firstlineno + 2
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"test_proof.py, line {line}"):
        tf.function(model.train_step)(data)
    assert_same(model.get_weights(), before)


def test_within_the_users_own_compiled_function_nothing_is_assumed(caplog):
    cls = stepping(last_entries)
    (model, data), (reference, _) = compiled(cls, micro_batch_size=3), compiled(cls)
    tf.function(model.train_step, jit_compile=True)(data)
    reference.train_step(data)
    assert_close(state_of(model), state_of(reference))
    assert "No memory is saved" in caplog.text


@pytest.mark.parametrize(
    "formula",
    [
        last_entries,
        lambda h, n: tf.reshape(tf.tanh(tf.boolean_mask(h, n > 0)), tf.shape(h)),
        lambda h, n: tf.boolean_mask(h, tf.sequence_mask(n - 1, 2)),
    ],
)
def test_what_is_checked_stays_in_micro_batches(formula, caplog):
    cls = stepping(formula)
    model = fitted(cls, sizes=(10,), micro_batch_size=3)
    assert_same_model(model, fitted(cls, sizes=(10,)))
    assert not explain(model, *take(cls.data(), 0, 10)).whole and not caplog.text


@pytest.mark.parametrize(
    "pick",
    [
        lambda h, n: tf.gather(h, n % 2, batch_dims=1),
        lambda h, n: tf.gather(h[:, None] * [[1.0], [2.0]], tf.stack([n, n], 1) % 2, batch_dims=2),
        lambda h, n: tf.math.top_k(h, 1).values,
    ],
)
def test_the_gradient_of_indices_that_an_op_has_vouched_for_needs_no_check(pick):
    x = regression()[1]
    planned = planning.check(planning.differentiated(pick), x, LENGTHS)
    assert not planned.whole and not planned.program.assumptions


def test_nor_does_it_for_indices_that_a_loop_computes():
    def pick(h, n):
        def body(i, h):
            return i + 1, tf.sin(h) * tf.gather(h, (n + i) % 2, batch_dims=1)[:, None]

        return tf.while_loop(lambda i, _: i < 3, body, (0, h))[1]

    planned = planning.check(planning.differentiated(pick), regression()[1], LENGTHS)
    assert not planned.whole and not planned.program.assumptions


@pytest.mark.parametrize("sizes", [(6, 9), (1, 6)])
def test_code_that_takes_unknown_rows_for_one_gets_their_number(sizes):
    cls = stepping(lambda h, n: tf.stack([tf.sin(h[i]) for i in range(h.shape[0] or 1)]))
    reference = fitted(cls, sizes=sizes, run_eagerly=True)
    assert_same_model(fitted(cls, sizes=sizes, micro_batch_size=3), reference)


def test_a_map_over_a_micro_batch_that_has_none_of_its_rows():
    def formula(h, n):
        lengths_unknown = h[:, None] * tf.ones((rows(h) // 2, 1))
        fewer = tf.math.segment_sum(lengths_unknown, tf.range(rows(h)) // 4)
        return tf.map_fn(lambda own: own - tf.reduce_max(own), fewer)

    cls = stepping(formula)
    assert_same_model(fitted(cls, micro_batch_size=2), fitted(cls))


# Storage


class AppliesSeveralTimes(models.Own):
    def train_step(self, data):
        for _ in range(3):
            logs = super().train_step(data)
        return logs


class AppliesTwoGradients(models.Own):
    """Both are taken at the same weights, so they are summed in the same loop."""

    def train_step(self, data):
        for loss, gradients in [self.gradients((data[0], sign * data[1])) for sign in (1, -1)]:
            self.optimizer.apply(gradients, self.trainable_weights)
            logs = self.logs(loss)
        return logs


class AppliesInABranch(models.Own):
    def train_step(self, data):
        def again():
            self.optimizer.apply(self.gradients(data)[1], self.trainable_weights)

        logs = super().train_step(data)
        tf.cond(self.optimizer.iterations < 2, again, lambda: None)
        return logs


class CallsKerasTwice(keras.Sequential):
    data = staticmethod(regression)

    def __init__(self):
        super().__init__(models.net(4, 2).layers)

    @staticmethod
    def arguments():
        return {"optimizer": sgd(), "loss": "mse"}

    def train_step(self, data):
        super().train_step(data)
        return super().train_step(data)


@pytest.mark.parametrize(
    "cls", [AppliesSeveralTimes, AppliesTwoGradients, AppliesInABranch, CallsKerasTwice]
)
@pytest.mark.slow_on_two
def test_an_optimizer_may_be_applied_any_number_of_times(cls, strategy):
    assert_same_model(fitted(cls, strategy=strategy, micro_batch_size=3), fitted(cls))


@pytest.mark.parametrize("cls", [models.Own, AppliesSeveralTimes])
def test_gradients_add_up_in_the_accumulators(cls):
    model, data = compiled(cls, micro_batch_size=3)
    graph = tf.function(model.train_step).get_concrete_function(data).graph
    loops = [op for op in graph.get_operations() if op.type.endswith("While")]
    # A total that a loop carries would start as a `Fill`.
    filled = {tuple(t.shape) for op in loops for t in op.inputs if t.op.type in ("Fill", "Const")}
    assert loops and not filled & {(4, 6), (6, 2)}


class InTwoHalves(models.Own):
    @staticmethod
    def arguments():
        return {"optimizer": keras.optimizers.LossScaleOptimizer(sgd(), initial_scale=1024.0)}

    def train_step(self, data):
        (loss, gradients), weights = self.gradients(data), self.trainable_weights
        self.optimizer.build(weights)
        self.optimizer.apply(gradients[:2], weights[:2])
        second = functools.partial(self.optimizer.apply, gradients[2:], weights[2:])
        tf.cond(loss > 0, lambda: second() and None, lambda: None)
        return self.logs(loss)


def test_one_scaled_loss_may_be_applied_in_two_halves():
    class Unscaled(InTwoHalves):
        arguments = staticmethod(models.Own.arguments)

    assert_same_model(fitted(InTwoHalves, micro_batch_size=3), fitted(Unscaled))


class ScaledGan(models.Gan):
    @staticmethod
    def arguments():
        scaled = functools.partial(keras.optimizers.LossScaleOptimizer, initial_scale=256.0)
        return {"critic_optimizer": scaled(sgd()), "generator_optimizer": scaled(sgd())}

    def learn(self, optimizer, part, tracker, loss, *arguments):
        with tf.GradientTape() as tape:
            value = loss(*arguments)
            scaled = optimizer.scale_loss(value)
        optimizer.apply(tape.gradient(scaled, part.trainable_weights), part.trainable_weights)
        tracker.update_state(value)


def test_a_gan_in_float16(strategy):
    keras.config.set_dtype_policy("mixed_float16")
    data = models.Gan.data().astype("float16")
    ours = fitted(ScaledGan, data=data, strategy=strategy, micro_batch_size=3)
    assert_same_model(ours, fitted(ScaledGan, data=data), MIXED)


# Names, and numbers that happen to agree


def spread_in_groups(h, _=None):
    """A minibatch standard deviation, over groups of 4."""
    spread = tf.math.reduce_variance(tf.reshape(h, [4, -1, 2]), 0)
    return h + tf.tile(spread, [4, 1])


@pytest.mark.parametrize("size", [3, 4])
def test_a_number_in_an_own_step_is_just_a_number(size):
    cls, sizes = stepping(spread_in_groups), (4, 12)
    assert_same_model(fitted(cls, sizes=sizes, micro_batch_size=size), fitted(cls, sizes=sizes))


@pytest.mark.parametrize("name", ["gradients", "gradient_tape", "gradients_net"])
def test_a_name_changes_nothing(name):
    def trained(name):
        keras.utils.set_random_seed(0)
        body = models.net(4, 2, layers.BatchNormalization()).layers
        model = with_accumulation(keras.Sequential(body, name=name))
        model.compile(sgd(), "mse", micro_batch_size=3, batch_norm="pooled")
        model.fit(dataset(regression(), (10, 11)), verbose=0, shuffle=False)
        return model.get_weights()

    assert_same(trained(name), trained("net"))


# Blocks


def built(layer, *shape):
    layer.build((None, *shape))
    return layer


def test_a_stock_layer_with_the_users_activation_is_not_trusted():
    def recurrent():
        return built(layers.SimpleRNN(2, lambda x: x / tf.reduce_max(tf.abs(x))), 2, 1)

    cls = stepping(lambda h, _, rnn: rnn(h[..., None]), rnn=recurrent)
    assert_same_model(fitted(cls, micro_batch_size=3), fitted(cls))


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_recurrent_layer_of_one_unit_that_is_called_twice(jit_compile):
    def formula(h, n, gru):
        steps = h[..., None]
        return gru(steps, mask=n[:, None] > [0, 1]) * gru(steps, initial_state=h[:, :1])

    cls = stepping(formula, gru=lambda: built(layers.GRU(1), 2, 1))
    assert_same_model(fitted(cls, micro_batch_size=3, jit_compile=jit_compile), fitted(cls))


def test_a_pooled_layer_takes_nothing_from_an_empty_micro_batch():
    def formula(h, n, norm):
        return 0.0 * norm(tf.boolean_mask(h, n > 0), training=True)

    cls = stepping(formula, norm=lambda: built(layers.BatchNormalization(momentum=0.5), 2))
    assert_same_model(fitted(cls, micro_batch_size=3, batch_norm="pooled"), fitted(cls))
