"""Tensors with two axes of rows are cut along one of them, forward and backward."""

import pairs
import pytest
import tensorflow as tf
from planning import Planned
from reference import rng

from keras_accum.backend.tensorflow.graph.traced_ops import type_of
from keras_accum.backend.tensorflow.schedule import peaks

LARGE = 4096


def inputs(rows):
    random = rng(rows)
    return [random.normal(size=shape).astype("float32") for shape in ((rows, 4), (rows, 4), rows)]


def with_gradient(loss, **options):
    w = tf.Variable(rng(1).normal(size=(4, 3)).astype("float32"))

    def function(x, y, t):
        with tf.GradientTape() as tape:
            value = loss(tf.tanh(x @ w), tf.tanh(y @ w), t, **options)
        return value, tape.gradient(value, w)

    return function


def peak(planned, rows):
    return sum(tensor.size for tensor in peaks.planned(planned.program, rows, 8).tensors)


@pytest.mark.each_value
@pytest.mark.parametrize("loss", pairs.LOSSES)
def test_a_loss_is_exact_and_never_has_the_whole_matrix(loss):
    planned = Planned(with_gradient(loss), inputs(7), rows=LARGE)
    planned.check(inputs(7)).check(inputs(11), size=4)
    assert not planned.whole and not planned.broken
    assert peak(planned, LARGE) < LARGE**2 * 4 / 20


@pytest.mark.parametrize("loss", pairs.LOSSES)
@pytest.mark.parametrize("where", ["replicas", "xla"])
def test_so_it_is_on_replicas_and_under_xla(loss, where, mirrored):
    options = {"xla": True} if where == "xla" else {"strategy": mirrored}
    planned = Planned(with_gradient(loss), inputs(8), rows=LARGE, **options)
    # XLA cannot compile the reference of these two.
    if not (where == "xla" and loss in (pairs.masked, pairs.hardest_negative)):
        planned.check(inputs(8)).check(inputs(2))
    assert not planned.whole


def test_one_loop_does_all_the_work_on_the_matrix():
    def siglip(a, b, t):
        signs = 2 * tf.eye(tf.shape(a)[0]) - 1
        return tf.reduce_mean(tf.nn.softplus(-signs * tf.matmul(a, b, transpose_b=True)))

    planned = Planned(with_gradient(siglip), inputs(7), rows=LARGE)
    planned.check(inputs(7))
    loops = [set(map(type_of, loop.nodes)) for loop in planned.program.loops]
    assert sum(bool({"Softplus", "SoftplusGrad"} & types) for types in loops) == 1


def test_a_small_matrix_stays_whole_until_it_would_be_large():
    planned = Planned(with_gradient(pairs.clip), inputs(7), rows=500)
    assert planned.whole and planned.program.suits(511) and not planned.program.suits(513)


def test_python_code_is_given_the_whole_matrix():
    def loss(a, b, t):
        matrix = pairs.scores(a, b)
        centred = tf.numpy_function(lambda m: m - m.mean(0), [matrix], "float32")
        return tf.reduce_mean(tf.ensure_shape(centred, matrix.shape) * matrix)

    assert Planned(with_gradient(loss), inputs(7), rows=LARGE).check(inputs(7)).whole


def test_a_label_out_of_range_still_fails():
    def loss(a, b, t):
        labels = tf.range(tf.shape(a)[0]) + 1
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, pairs.scores(a, b))

    with pytest.raises(tf.errors.InvalidArgumentError, match="outside the range"):
        Planned(with_gradient(loss), inputs(7), rows=LARGE).run(inputs(7))


@pytest.mark.parametrize("loss", pairs.LOSSES)
def test_so_it_is_where_the_rows_are_a_python_number(loss):
    function = with_gradient(loss, rows=lambda z: z.shape[0])
    planned = Planned(function, inputs(520), rows=520, has_fixed_rows=True)
    assert not planned.check(inputs(520), size=200, tolerance=1e-3).whole
    assert peak(planned, 520) < 520**2 * 4 / 2
