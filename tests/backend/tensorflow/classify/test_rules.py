"""Each rule against its op on the whole input: results, gradients, and what runs whole."""

import re

import cases
import expressions
import keras
import namespaces
import numpy as np
import pytest
import stock
import tensorflow as tf
from covering import in_groups
from planning import Planned, assert_alike, check, differentiated, tensors
from reference import OLDEST_KERAS, TESTS

from keras_accum import row_wise
from keras_accum.backend.tensorflow.classify import rule_table
from keras_accum.backend.tensorflow.trace.signature import Signature

slow = pytest.mark.slow
# A `while` runs as it was traced, so it cannot be cut if the trace knew the number of rows. Nor
# can the gradient of `to_tensor`, which then holds that number.
NEEDS_OPEN_ROWS = r"map_fn|while_loop|scan|fori_loop|foldl|recurrent|over_rows|to_tensor\(shape"


def check_cases(group, rows=(7,), whole=(), **options):
    planned, data = expressions.plan_of(group, **{"helpers": cases.HELPERS, **options})
    for count in rows:
        planned.check(data(count))
    if whole is not None:
        assert expressions.run_whole(planned, group) <= set(whole)
        assert not planned.broken
    return planned, data


@pytest.mark.parametrize("group", in_groups(cases.ROW_WISE, 9))
@pytest.mark.each_value
def test_what_treats_rows_apart_stays_in_micro_batches(group):
    expressions.check_awkward(*check_cases(group, rows=(7, 1, 2, 40)))


@pytest.mark.parametrize("group", in_groups(cases.MIXING, 9))
@pytest.mark.each_value
def test_what_mixes_rows_is_exact(group):
    expressions.check_awkward(*check_cases(group, rows=(7, 1, 2), whole=None))


@pytest.mark.parametrize("group", in_groups(cases.ROW_WISE + cases.MIXING, 6, quick=8))
def test_on_two_replicas(group, mirrored):
    """With one row or two, the first replica has none."""
    check_cases(group, rows=(7, 2), whole=None, strategy=mirrored)


@pytest.mark.parametrize("group", in_groups(cases.ROW_WISE + cases.MIXING, 9, quick=8))
@pytest.mark.parametrize("rows", [2, 4, 11])
def test_at_fixed_rows(group, rows):
    """With 2 or 4 rows, most other lengths are a multiple of theirs by chance."""
    planned, data = expressions.plan_of(
        group, helpers=cases.HELPERS, rows=rows, has_fixed_rows=True
    )
    planned.check(data(rows), size=min(3, rows - 1))
    if rows == 11:
        lost = expressions.run_whole(planned, group) - set(cases.MIXING)
        assert not {case for case in lost if not re.search(NEEDS_OPEN_ROWS, case)}


@pytest.mark.parametrize("group", in_groups(cases.COMPILED, 6, quick=8))
def test_under_xla(group):
    assert check_cases(group, xla=True, whole=cases.MIXING)[0].program.is_compiled


@pytest.mark.parametrize("group", in_groups(cases.UNCOMPILED, 8, quick=4))
def test_what_xla_cannot_take_in_loops_runs_without_it(group):
    """The reference does too, since XLA gets some of these wrong on the whole batch."""
    ours, data = expressions.plan_of(group, helpers=cases.HELPERS, xla=True)
    reference, _ = expressions.plan_of(group, helpers=cases.HELPERS)
    assert_alike(ours.run(data()), reference.traced(*tensors(data())), 1e-4)


@pytest.mark.skipif(OLDEST_KERAS, reason="The table is for the newest signatures.")
@pytest.mark.parametrize("group", in_groups(list(namespaces.cases()), 30, quick=5))
def test_the_functions_of_keras_and_tensorflow(group):
    check_cases(group)


def test_the_docs_list_the_functions_that_run_whole():
    page = (TESTS.parent / "docs" / "split.md").read_text()
    names = {name for text in namespaces.WHOLE.values() for name in text.split()}
    assert {name for name in names if f"`{name}`" not in page} == set()


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")  # Keras's RNNs.
@pytest.mark.parametrize("group", in_groups(stock.layer_cases(), 6, quick=4))
def test_the_layers_of_keras(group):
    layers, calls = stock.made(keras.layers, group, ", training=True")
    if "Normalization" in layers:  # Built within a trace, it fails in stock Keras too.
        layers["Normalization"].build((None, 4))
    whole = [calls[name] for name in stock.MIXING_LAYERS & calls.keys()]
    for is_augmenting in (False, True):
        if own := [call for call in calls.values() if ("255" in call) == is_augmenting]:
            options = {"helpers": layers, "layers": layers.values()}
            check_cases(own, whole=whole, gradients=not is_augmenting, **options)


@pytest.mark.parametrize("group", in_groups(stock.loss_cases(), 12))
def test_the_losses_of_keras(group):
    losses, calls = stock.made(keras.losses, group, ", sample_weight=v")
    whole = [calls[name] for name in stock.MIXING_LOSSES & calls.keys()]
    check_cases(list(calls.values()), whole=whole, helpers=losses)


@pytest.mark.filterwarnings("ignore:You are passing weight as `float`")  # Keras's IoU.
@pytest.mark.parametrize("weights", ["", pytest.param(", sample_weight=v", marks=slow)])
@pytest.mark.parametrize("group", in_groups(stock.metric_cases(), 16))
def test_the_metrics_of_keras(group, weights):
    metrics, calls = stock.made(keras.metrics, group, weights)
    check_cases(list(calls.values()), helpers=metrics, gradients=False)


def test_each_rule_is_for_an_op_that_exists():
    missing = {kind for kind in rule_table.RULES if not hasattr(tf.raw_ops, kind)}
    assert missing == {"XlaDynamicUpdateSlice"}  # It has no public function.


def test_an_op_of_xla_without_a_rule_is_not_trusted(monkeypatch):
    monkeypatch.delitem(rule_table.RULES, "XlaDynamicUpdateSlice")
    check_cases(["tf.slice(x, [0, 0], [1, -1]) * y"], whole=None, xla=True)


def test_an_op_without_a_rule_runs_whole(monkeypatch):
    monkeypatch.delitem(rule_table.RULES, "Tanh")
    planned = check(lambda x: tf.reduce_sum(tf.tanh(x)), expressions.inputs()["x"])
    assert planned.whole == ["Tanh", "Sum"]


@pytest.mark.parametrize(
    ("case", "loops"),
    [
        ("tf.tanh(x @ w(4, 4))", 1),
        ("tf.reduce_mean(x * w(4)) / tf.reduce_mean(y)", 2),
        ("tf.tanh(x * w(4) - tf.reduce_mean(x * w(4), 0))", 3),
    ],
)
@pytest.mark.each_value
def test_the_fewest_loops(case, loops):
    assert check_cases([case])[0].loops == loops


def test_shares_that_are_padded_to_different_lengths(mirrored):
    """A count of elements is each share's own, so the reference is the mean over those."""
    short, long = np.full((2, 3), 2, "float32"), np.full((3, 5), 4, "float32")
    signature = Signature.of([tensors([short]), tensors([long])])
    planned = Planned(lambda x: (tf.reduce_mean(x), x), None, mirrored, signature=signature)
    mean, joined = planned.run(None, 2, shares=[[short], [long]])
    assert mean.numpy() == pytest.approx((6 * 2 + 15 * 4) / 21)
    np.testing.assert_array_equal(joined, np.concatenate([np.pad(short, [[0, 0], [0, 2]]), long]))


def test_tf_random_draws_the_large_batchs_numbers_from_its_seed():
    def noisy(x):
        return x + tf.random.normal(tf.shape(x), seed=1)

    x = expressions.inputs()["x"]
    planned = Planned(noisy, [x])
    for _ in range(2):
        np.testing.assert_allclose(planned.run([x]), planned.traced(tf.constant(x)), rtol=1e-6)


@pytest.mark.parametrize("shape", ["tf.shape(x)", "[4]"])
@pytest.mark.parametrize("draw", ["tf.random.uniform({})", "tf.random.gamma({}, 2.0)"])
def test_every_loop_and_replica_sees_the_same_draw(draw, shape, strategy):
    def twice(x):
        noise = eval(draw.format(shape)) + 0 * x
        return noise, noise + tf.reduce_mean(noise)

    x = expressions.inputs()["x"]
    tf.random.set_seed(None)
    planned = Planned(twice, [x], strategy)
    first, second = planned.run([x])
    np.testing.assert_allclose(second, first + np.mean(first), rtol=1e-5)
    assert len(np.unique(first, axis=0)) == (1 if shape == "[4]" else len(x))
    assert not np.allclose(planned.run([x])[0], first)


def test_a_branch_under_xla_hands_its_gradient_an_axis_of_length_one():
    """Its length is unknown in the trace, so the other branches need a stand-in for it."""
    kernel, scale = tf.Variable([[0.3]]), tf.Variable(0.7)

    def gradients(x):
        rows = tf.shape(x)[0]
        with tf.GradientTape() as tape:
            h = tf.tile(tf.tanh(x @ kernel), [rows, 1])
            h = tf.switch_case(rows % 3, [lambda: tf.sin(h * scale), lambda: h * 0.5, lambda: h])
            loss = tf.reduce_sum(tf.sin(h))
        return tape.gradient(loss, [scale, kernel])

    assert check(gradients, expressions.inputs(9)["x"][:, :1], size=2, xla=True).program.is_compiled


def test_the_debug_log_says_why_an_op_runs_whole(caplog):
    with caplog.at_level("DEBUG", "keras_accum"):
        Planned(lambda x: (tf.cumsum(x), tf.linalg.tensor_diag(x)), [expressions.inputs()["v"]])
    assert "`Cumsum` runs whole: `cut` gave up at" in caplog.text
    assert "`Diag` runs whole: it has no rule" in caplog.text


def test_a_scatter_of_booleans_or_strings_over_the_rows():
    check_cases(["tf.scatter_nd(label[:, None], keep, [4])"], gradients=False)
    check_cases(["tf.scatter_nd(label[:, None], words[:, 0], [4])"], whole=None, gradients=False)


@pytest.mark.each_value
@pytest.mark.parametrize("limit", [0.0, 100.0])
def test_under_xla_a_branch_declares_lengths_of_zero_for_what_only_the_other_has(limit):
    def choose(x):
        pairs = x @ tf.transpose(x)
        is_over = tf.reduce_any(pairs > limit)
        return tf.cond(is_over, lambda: tf.cumsum(pairs, 1), lambda: tf.sort(pairs, 1))

    # With an unknown number of rows, TensorFlow itself cannot compile this.
    step, x = differentiated(choose), expressions.inputs()["x"]
    assert_alike(Planned(step, [x], xla=True).run([x]), step(tf.constant(x)), 1e-4)


def test_under_xla_what_a_branch_keeps_for_a_later_loop_has_one_shape_on_every_way():
    def choose(x):
        padded = tf.pad(x[:, :1], [[1, 1], [0, 0]], "SYMMETRIC")
        h, scale = tf.stack([padded, tf.cos(padded)], 1), expressions.weight(None)
        ways = [lambda: tf.sin(h * scale), lambda: h * 0.5, lambda: h]
        h = tf.switch_case(tf.shape(x)[0] % 3, ways)
        return h - tf.reduce_mean(h, 0)

    planned = check(differentiated(choose), expressions.inputs(9)["x"], size=2, xla=True)
    assert planned.check([expressions.inputs(7)["x"]], size=2).program.is_compiled


def test_replicas_draw_the_large_batchs_numbers_at_a_length_that_only_a_loop_knows(mirrored):
    def dropped(x):
        h = x[:, : tf.maximum(tf.cast(tf.reduce_max(x), "int32"), 3)]
        return keras.random.dropout(
            tf.image.resize(h[..., None, None], tf.shape(h)[1:] * [1, 1]), 0.4, seed=3
        )

    check(dropped, expressions.inputs()["x"], strategy=mirrored)


@pytest.mark.each_value
@pytest.mark.parametrize("is_marked", [False, True])
def test_a_sparse_gradient_for_a_python_function(is_marked):
    def picked(x):
        h = tf.ensure_shape(tf.py_function(tf.sin, [x], x.dtype), x.shape)
        return tf.gather(h, tf.range(tf.shape(x)[0]))

    check(differentiated(row_wise(picked) if is_marked else picked), expressions.inputs()["x"])


def test_the_extremes_of_rows_that_are_all_on_one_side_of_zero():
    check_cases(
        ["tf.reduce_max(-x, 0)", "tf.reduce_min(x, 0)", "tf.reduce_max(-k), tf.reduce_min(k)"]
    )


def test_a_read_comes_before_a_later_write_that_a_loop_waits_for():
    count = tf.Variable(1.0)

    def step(x):
        before = count.read_value()
        count.assign_add(1.0)
        return before, tf.reduce_sum(x * count)

    check(step, expressions.inputs()["x"])


def test_a_convolution_in_a_micro_batch_that_a_selection_leaves_empty():
    images = "tf.reshape(tf.boolean_mask(x, tf.range(tf.shape(x)[0]) > 4), [-1, 2, 2, 1])"
    check_cases([f"tf.nn.conv2d({images}, tf.ones([2, 1, 1, 3]), 1, 'VALID')"], rows=(7,))
