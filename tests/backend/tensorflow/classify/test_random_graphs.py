"""Seeded random graphs, with and without ops that mix rows, against themselves unplanned."""

import expressions
import pytest
from cases import HELPERS
from reference import rng

# Each takes tensors of shape (rows, 4) for A and B, and gives one. Values stay near 1.
ROW_WISE = [
    "tf.tanh(A @ w(4, 4) - 1)",
    "A * B",
    "tf.sin(A + B)",
    "tf.nn.softmax(A) + shared",
    "A - tf.reduce_mean(B, 0)",
    "A / (1 + tf.reduce_mean(B * B))",
    "A * tf.tanh(tf.reduce_max(B + x, 0))",
    "tf.tanh(A @ (tf.transpose(A) @ B) / tf.cast(rows, 'float32'))",
    "tf.where(b, A, B)",
    "tf.concat([A[:, 1:], B[:, :1]], 1)",
    "tf.reshape(tf.cumsum(tf.reshape(A, [-1, 2]), 1), [-1, 4])",
    "tf.transpose(tf.tanh(w(4, 4) @ tf.transpose(A)))",
    "tf.add_n(tf.split(tf.tanh(two(A, B) @ w(4, 4)), 2))",
    "tf.reduce_mean(tf.reshape(tf.cos(tf.tile(A, [3, 1])), [3, -1, 4]), 0)",
    "routed(A, keep, w(4, 4))",
    "A + tf.reduce_mean(tf.boolean_mask(B, keep), 0)",
    "experts(A, label % 2, [w(4, 4), -w(4, 4)])",
    "A * tf.gather(w(4, 4), label)",
    "A + tf.gather_nd(B, tf.stack([tf.range(rows), label], 1))[:, None]",
    "A + tf.gather(tf.math.unsorted_segment_mean(B, label, 4), label)",
    "A * tf.random.stateless_uniform(tf.shape(B), [1, 2])",
    "A + tf.cast(tf.range(rows) / rows, 'float32')[:, None]",
    "tf.cond(tf.reduce_mean(x) > 0.5, lambda: tf.sin(A), lambda: B * w(4))",
    "tf.map_fn(lambda row: tf.tanh(row * w(4)), A)",
    "recurrent(tf.stack([A, B], 1), w(4, 4))[:, -1]",
    "tf.stop_gradient(A) + B",
]
MIXING = [
    "tf.nn.softmax(A @ tf.transpose(B)) @ A",
    "tf.roll(A, 1, 0) + B",
    "A[::-1] * B",
    "A - B[0]",
    "tf.cumsum(A) / tf.cast(rows, 'float32')",
    "tf.gather(A, tf.argsort(v)) + B",
    "tf.reshape(tf.transpose(A), [-1, 4])",
    "tf.concat([A[1:], B[:1]], 0)",
    "tf.reshape(two(A, B), [-1, 8])[:, 2:6]",
    "tf.scan(lambda total, row: total / 2 + row, A)",
]


# Their plans hold only for some values, or seem to hold for all.
AWKWARD = [
    "A + tf.reduce_sum(tf.sin(tf.boolean_mask(B, tf.sequence_mask(length - 1, 4))))",
    "A * tf.sin(tf.cast(tf.concat([[0], tf.cumsum(signed)], 0)[1:] % 7, 'float32'))[:, None]",
    "A * tf.sin(tf.cast(tf.cumsum(tf.cast(signed, 'int8'), exclusive=True), 'float32'))[:, None]",
    "A + tf.gather(tf.reshape(B, [-1]), tf.abs(tf.range(rows) * 4 + length - 1))[:, None]",
    "A + tf.gather(tf.reshape(B, [-1]), tf.range(rows) * 4 + 3 - tf.sign(length))[:, None]",
    "A + tf.gather(tf.reshape(B, [-1]), tf.range(rows) * 4 + (rows - 1) % 3 * length)[:, None]",
    "A * tf.cast(1 + tf.size(B[keep]) // tf.maximum(tf.size(B[keep]), 1), 'float32')",
    "A + tf.reduce_sum(tf.RaggedTensor.from_tensor(B, length), 1)[:, None]",
    "A + tf.reduce_sum(tf.tanh(B[keep]), 0)",
    "A + tf.reduce_max(B, 0) * tf.reduce_min(x)",
    "A + tf.reduce_mean(tf.reshape(B, [4, -1]), 1)",
    "A + B[:, :1] * tf.reduce_sum(B[:1], 0)",
]


def graph(seed, ops):
    """Five ops, each on two of the tensors so far. Returns the last one and one other."""
    random, names, steps = rng(seed), ["x", "y"], []
    for i in range(5):
        first, second = names[-1], random.choice(names)
        steps.append((f"t{i}", random.choice(ops).replace("A", first).replace("B", second)))
        names.append(f"t{i}")
    # A mean: the loss takes its sine, which would magnify the rounding of a sum of thousands.
    text = f"[t4, tf.reduce_mean({random.choice(names)}, 0)]"
    for name, step in reversed(steps):
        text = f"(lambda {name}: {text})({step})"
    return text


def seeds(quick, count):
    return [pytest.param(i, marks=[pytest.mark.slow] * (i >= quick)) for i in range(count)]


@pytest.mark.parametrize("seed", seeds(6, 20))
@pytest.mark.slow_on_two
def test_graphs_that_mix_rows(seed, strategy):
    case = graph(seed, ROW_WISE + MIXING * 2)
    planned, data = expressions.plan_of([case], helpers=HELPERS, strategy=strategy)
    for rows, size in ((1, 4), (3, 4), (11, 3), (2003, 500)):
        planned.check(data(rows), size)


@pytest.mark.parametrize("seed", seeds(6, 20))
def test_graphs_that_do_not_run_nothing_whole(seed):
    planned, data = expressions.plan_of([graph(seed, ROW_WISE)], helpers=HELPERS)
    assert not planned.whole
    for rows, size in ((1, 4), (11, 3), (2003, 500)):
        planned.check(data(rows), size)


@pytest.mark.parametrize("seed", seeds(6, 12))
@pytest.mark.slow_on_two
def test_graphs_on_awkward_values(seed, strategy):
    case = graph(seed, [op for op in ROW_WISE if "reduce_mean(tf.boolean" not in op] + AWKWARD * 3)
    planned, data = expressions.plan_of([case], helpers=HELPERS, strategy=strategy)
    expressions.check_awkward(planned, data)
