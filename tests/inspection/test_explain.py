"""The peaks that `explain` estimates, and the notice about a plan that saves little."""

import keras
import pytest
from keras import layers, ops
from reference import regression

from keras_accum import accumulate, explain
from keras_accum.plan.memory import Allocation, Event, at_peak

ROWS, WIDTH, DEPTH = 4096, 64, 6
ACTIVATION = ROWS * WIDTH * 4


def deep(*middle, **options):
    body = [layers.Dense(WIDTH, "tanh") for _ in range(DEPTH)]
    model = keras.Sequential([keras.Input((4,)), *body, *middle, layers.Dense(2)])
    model.compile("sgd", "mse")
    return accumulate(model, **options)


def test_a_tensor_lives_until_its_last_reader_or_that_of_a_view():
    first, second, third = map(Allocation, (4, 2, 1))
    moments = [Event([], {"a": first}), Event(["a"], {"view": "a"}), Event([], {"b": second})]
    assert at_peak([*moments, Event(["b"], {"c": third})]) == [first]
    assert at_peak([*moments, Event(["view"], {"c": third})]) == [first, second]


def test_the_peaks_are_those_of_the_activations():
    """The backward pass needs each layer's result, and has two more such tensors at a time."""
    plan = explain(deep(micro_batch_size=ROWS // 8), *regression(ROWS))
    assert plan.unsplit_peak == pytest.approx((DEPTH + 2) * ACTIVATION, rel=0.2)
    assert plan.peak == pytest.approx((DEPTH + 2) * ACTIVATION / 8, rel=0.3)
    assert "In micro-batches of 512" in str(plan) and "at the peak" in str(plan)


def test_the_table_leaves_out_what_is_small():
    model = deep(
        layers.Lambda(lambda h: h * ops.sort(h[:, :1], axis=0)), micro_batch_size=ROWS // 2
    )
    plan = explain(model, *regression(ROWS))
    assert plan.whole and "whole" not in str(plan)


def scores(y, h):
    return ops.logsumexp(ops.matmul(h, ops.transpose(h)), 1)


@pytest.mark.tensorflow
def test_in_batch_softmax_takes_one_matrix_unsplit():
    def loss(y, h):
        matches = ops.arange(ops.shape(h)[0])
        return ops.sparse_categorical_crossentropy(matches, h @ ops.transpose(h), True)

    model = keras.Sequential([keras.Input((4,)), layers.Dense(8)])
    model.compile("sgd", loss)
    plan = explain(model, *regression(ROWS), micro_batch_size=8)
    assert plan.unsplit_peak == pytest.approx(4 * ROWS**2, rel=0.2)


def test_a_gradient_at_the_peak_is_named_by_the_line_of_its_op():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(WIDTH)])
    model.compile("sgd", scores)
    plan = explain(accumulate(model, micro_batch_size=8), *regression(ROWS))
    lines = {tensor.line for tensor in plan._report.memory.largest if tensor.layer is None}
    assert lines == {scores.__code__.co_firstlineno + 1}


def test_a_trusted_call_is_named_by_its_layer():
    (found,) = explain(
        deep(layers.BatchNormalization(name="norm"), micro_batch_size=2, batch_norm="pooled"),
        *regression(),
    ).trusted
    assert (found.op, found.layer, found.file) == ("BatchNormalization", "norm", __file__)


class KeepsAll(keras.Layer):
    def call(self, x):
        for _ in range(2 * DEPTH):
            x = ops.tanh(ops.matmul(x - ops.mean(x, 0), ops.eye(WIDTH)))
        return x


@pytest.mark.each_value
@pytest.mark.parametrize(("keep_every", "notices"), [(1, 1), ("auto", 0)])
def test_a_plan_that_saves_little_says_so_once(keep_every, notices, caplog):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(WIDTH), KeepsAll(), layers.Dense(2)])
    model.compile("sgd", "mse")
    accumulate(model, micro_batch_size=256, batch_norm="exact", keep_every=keep_every)
    model.fit(*regression(ROWS), batch_size=ROWS, epochs=2, verbose=0)
    assert caplog.text.count("save little memory") == notices


class SortingExperts(keras.Layer):
    def build(self, shape):
        self.kernels = self.add_weight((4, WIDTH, 4 * WIDTH))

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        order = ops.argsort(ops.argmax(x[:, :4], 1))
        shares = ops.reshape(ops.take(x, order, 0), (4, -1, WIDTH))
        h = ops.tanh(ops.tanh(shares @ self.kernels) @ ops.swapaxes(self.kernels, 1, 2))
        return ops.take(ops.reshape(h, (-1, WIDTH)), ops.argsort(order), 0)


def test_experts_that_sort_their_tokens_save_memory_or_say_so(caplog):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(WIDTH), SortingExperts()])
    model.compile("sgd", lambda y, h: ops.mean(h * h, 1))
    data = regression(4 * ROWS)
    accumulate(model, micro_batch_size=256).train_on_batch(*data)
    plan = explain(model, *data)
    is_told = "save little memory" in caplog.text or "Memory grows" in caplog.text
    assert is_told or plan.peak < plan.unsplit_peak / 2
