"""Expressions that try the rules: those that must stay in micro-batches, and near misses."""

import re

import tensorflow as tf


def lines(text):
    return [line.strip() for line in re.sub(r"\\\n *", "", text).splitlines() if line.strip()]


def two(a, b):
    """Two views of a batch."""
    return tf.concat([a, b], 0)


def experts(x, choice, weights):
    parts = tf.dynamic_partition(x, choice, len(weights))
    numbers = tf.dynamic_partition(tf.range(tf.shape(x)[0]), choice, len(weights))
    return tf.dynamic_stitch(numbers, [tf.tanh(p @ w) for p, w in zip(parts, weights, strict=True)])


def routed(x, chosen, weight):
    at = tf.where(chosen)
    return tf.tensor_scatter_nd_add(x, at, tf.tanh(tf.gather_nd(x, at) @ weight))


def recurrent(seq, weight, step=lambda state: state):
    """A user's own loop over time, with a `TensorArray`."""
    length = tf.shape(seq)[1]

    def body(t, state, outputs):
        state = step(tf.tanh(seq[:, t] + state @ weight))
        return t + 1, state, outputs.write(t, state)

    start = 0, tf.zeros_like(seq[:, 0]), tf.TensorArray("float32", length)
    outputs = tf.while_loop(lambda t, *_: t < length, body, start, maximum_iterations=length)[2]
    return tf.transpose(outputs.stack(), [1, 0, 2])


def over_rows(x, step):
    """`for i in tf.range(rows)`, with a running value."""
    return tf.while_loop(
        lambda i, _: i < tf.shape(x)[0], lambda i, a: (i + 1, step(a, i)), (0, tf.zeros(4))
    )[1]


@tf.custom_gradient
def reversed_gradient(x):
    return x * 2, lambda upstream: -upstream


def jacobian(function, source, batch=False):
    source = tf.convert_to_tensor(source)
    with tf.GradientTape() as tape:
        tape.watch(source)
        result = function(source)
    return (tape.batch_jacobian if batch else tape.jacobian)(result, source)


HELPERS = {f.__name__: f for f in (two, experts, routed, recurrent, over_rows, jacobian)} | {
    "reversed_gradient": reversed_gradient
}

MEETS = lines(r"""
    x - tf.reduce_mean(x, 0)
    x / tf.reduce_sum(x)
    x * tf.reduce_max(x) - tf.reduce_min(x, 0)
    tf.reduce_prod(k, 0)
    [tf.reduce_any(b, 0), tf.reduce_all(b | keep[:, None], 0), tf.reduce_mean(n), tf.reduce_max(n)]
    tf.nn.moments(image, [0, 1, 2])
    tf.math.reduce_std(x, 0)
    tf.reduce_logsumexp(x, 0)
    tf.norm(x)
    tf.transpose(x) @ y
    tf.einsum('bi,bj->ij', x, y)
    tf.tensordot(seq, seq, [[0, 1], [0, 1]])
    tf.reduce_sum(x * tf.cast(b, 'float32')) / tf.reduce_sum(tf.cast(b, 'float32'))
    tf.reduce_mean(x) * tf.reduce_mean(tf.square(y - tf.reduce_mean(x * y)))
    tf.reduce_sum(x) / tf.cast(rows, 'float32') + tf.cast(tf.size(x), 'float32')
    x / tf.sqrt(tf.cast(rows, 'float32'))
    x * tf.cast(rows // 2 + rows % 3, 'float32')
    tf.math.bincount(label, minlength=4, maxlength=4)
    tf.math.unsorted_segment_sum(x, label - 1, 3)
    tf.scatter_nd(label[:, None], x, [4, 4])
    tf.histogram_fixed_width(x, [0.0, 1.0], 5)
    tf.gather(w(4, 4), label) * x
    tf.gather(w(4, 4), n) * tf.reduce_mean(x)
    tf.reduce_mean(tf.boolean_mask(x, keep) * w(4))
    x * shared + tf.reduce_sum(shared * w(4))
    x + tf.tile(shared, [rows, 1]) + tf.broadcast_to(shared, tf.shape(x))
    x + tf.repeat(w(1, 4), rows, axis=0)
""")

ROW_NUMBERS = lines(r"""
    x * tf.cast(tf.range(rows), 'float32')[:, None]
    tf.gather_nd(x, tf.stack([tf.range(rows), label], 1))
    tf.gather(tf.reshape(x, [-1]), tf.range(rows) * 4 + label)
    tf.gather(x, n, batch_dims=1)
    tf.gather(x, tf.range(rows))
    tf.tensor_scatter_nd_update(x, tf.stack([tf.range(rows), label], 1), v * w())
    tf.scatter_nd(tf.stack([tf.range(rows), label], 1), v, [rows, 4])
    tf.where(b)
    tf.where(keep)[:, 0] * 2
    tf.boolean_mask(x, keep) @ w(4, 2)
    tf.boolean_mask(x, b) * tf.boolean_mask(y, b)
    tf.boolean_mask(seq, keep)[:, 1]
    tf.boolean_mask(tf.boolean_mask(x, keep), tf.boolean_mask(v, keep) > 0.3)
    tf.gather(x, tf.where(keep)[:, 0])
    routed(x, keep, w(4, 4))
    routed(seq, seq[..., 0] > 0.5, w(4, 4))
    experts(x, label % 2, [w(4, 4), w(4, 4) * 2])
    experts(tf.reshape(seq, [-1, 4]), tf.cast(tf.reshape(seq[..., 0], [-1]) * 2, 'int32'), \
        [w(4, 4), -w(4, 4)])
    tf.repeat(x, length, axis=0)
    tf.repeat(x, 2, axis=0)
    tf.sequence_mask(length)
    [tf.range(1, rows + 1), tf.range(rows, 3 * rows)]
""")

LAYOUTS = lines(r"""
    tf.tanh(two(x, y) @ w(4, 4))
    tf.split(tf.tanh(two(x, y) @ w(4, 4)), 2)
    tf.tanh(two(x, y))[:rows] * tf.tanh(two(x, y))[rows:]
    tf.tanh(two(x, y))[-rows:]
    tf.split(tf.concat([x, y, x], 0) * w(4), [rows, 2 * rows])
    two(x, y) * two(tf.ones((rows, 1)), tf.zeros((rows, 1)))
    tf.tile(x, [3, 1]) * w(4)
    tf.reshape(tf.tanh(two(x, y)), [2, -1, 4])
    tf.reshape(tf.stack([x, y]), [-1, 4]) * two(y, x)
    tf.reshape(tf.stack([x, y], 1), [-1, 4]) * tf.repeat(x, 2, 0)
    tf.reshape(tf.reshape(seq, [-1, 4]) @ w(4, 2), [rows, 6, 2])
    tf.reshape(tf.reshape(seq, [rows * 6, 4]) @ w(4, 2), [-1, 12])
    tf.reshape(tf.reshape(tf.transpose(seq, [1, 0, 2]), [-1, 4]) @ w(4, 2), [6, -1, 2])
    tf.reduce_sum(tf.transpose(seq, [1, 2, 0]) * v, 0)
    w(3, 4) @ tf.transpose(x)
    tf.boolean_mask(two(x, y), two(keep, ~keep))
    two(tf.boolean_mask(x, keep), y) * w(4)
    two(x, y) * tf.cast(tf.range(2 * rows), 'float32')[:, None]
    tf.nn.atrous_conv2d(two(image, image), w(2, 2, 3, 2), 2, 'SAME')
    tf.squeeze(x[:, None, :, None], [1, 3])
    tf.pad(x, [[0, 0], [1, 1]], 'REFLECT')
    tf.slice(seq * w(4), [0, 1, 1], [-1, 2, 3]) * tf.slice(seq, [0, 0, 0], [rows, 2, 3])
    tf.bitcast(tf.bitcast(n, 'uint8'), 'int32')
    tf.linalg.trace(jacobian(lambda a: tf.tanh(a @ w(4, 4)), x, batch=True))
""")

DRAWS = lines(r"""
    x * tf.random.stateless_uniform(tf.shape(x), [1, 2])
    v + tf.random.stateless_normal([rows], [1, 2])
    tf.random.stateless_normal([rows, 3], [1, 2], dtype='float64')
    tf.random.stateless_truncated_normal([rows, 3], [1, 2])
    tf.random.stateless_uniform([rows, 5], [1, 2], 0, 10, 'int32')
    tf.random.stateless_uniform([rows, 3], [1, 2], dtype='float16')
    tf.random.stateless_uniform([3, rows, 5], [1, 2])
    two(x, y) * tf.random.stateless_uniform([2 * rows, 1], [1, 2])
    tf.boolean_mask(x, keep) * tf.random.stateless_uniform(tf.shape(tf.boolean_mask(x, keep)), \
        [1, 2])
    x * tf.random.stateless_uniform([4], [1, 2])
    keras.random.dropout(seq, 0.5, noise_shape=(None, 1, 4), seed=3)
""")

CONTROL_FLOW = lines(r"""
    tf.cond(w() > 0, lambda: tf.tanh(x @ w(4, 4)), lambda: x)
    tf.cond(w() < 0, lambda: tf.tanh(x @ w(4, 4)), lambda: y - tf.reduce_mean(x, 0))
    tf.cond(tf.reduce_mean(x) > 0.1, lambda: tf.reduce_sum(x * w(4)), lambda: tf.reduce_max(y))
    tf.cond(tf.greater(rows, 2), lambda: x * w(4), lambda: -x)
    tf.cond(w() < 0, lambda: tf.sin(x @ w(4, 4)), lambda: tf.cos(tf.exp(y * w(4)) + x))
    tf.switch_case(tf.cast(w() + 1, 'int32'), [lambda: tf.sin(x * x), lambda: tf.cos(y * w(4))])
    tf.cond(w() > 0, lambda: tf.cond(w() > 9, lambda: x, lambda: x * y * w(4)), lambda: y)
    tf.cond(w() > 0, lambda: tf.reduce_mean(tf.boolean_mask(x, keep)), lambda: 0.0)
    tf.switch_case(tf.cast(w() + 1, 'int32'), [lambda: x, lambda: x * w(4), lambda: y])
    tf.function(lambda a: tf.tanh(a @ w(4, 4)) - tf.reduce_mean(a))(x)
    tf.function(lambda a: tf.tanh(a @ w(4, 4)), jit_compile=True)(x)
    tf.recompute_grad(lambda a: tf.tanh(a @ w(4, 4)))(x)
    reversed_gradient(x) * w(4)
    tf.map_fn(lambda row: tf.cumsum(tf.tanh(row @ w(4, 4))), seq)
    tf.map_fn(lambda r: tf.reduce_sum(r[0][: r[1]]), (x, length), fn_output_signature='float32')
    tf.map_fn(lambda row: tf.cond(row[0] > 0.5, lambda: row * w(4), lambda: -row), x)
    tf.map_fn(lambda r: tf.cond(r[0] > 0.5, lambda: tf.sin(r * w(4)), lambda: tf.cos(r * r)), x)
    tf.map_fn(lambda i: x[i] * w(4), tf.range(rows), fn_output_signature='float32')
    tf.map_fn(lambda row: tf.map_fn(lambda t: t * w(4), row), seq)
    tf.map_fn(lambda row, mean=tf.reduce_mean(y): row - mean, x)
    tf.map_fn(lambda row: tf.size(tf.unique(row)[0]), n)
    tf.map_fn(lambda row: tf.gather(w(4, 3), row), n, fn_output_signature='float32')
    tf.vectorized_map(lambda row: tf.tanh(row @ w(4, 4)), seq)
    recurrent(seq, w(4, 4))
    recurrent(seq, w(4, 4), lambda state: state * tf.gather(w(4, 4), label))
    recurrent(seq, w(4, 4), lambda state: state + w(4) * y)
    tf.scan(lambda a, s: tf.tanh(a @ w(4, 4) + s), tf.transpose(seq, [1, 0, 2]))
    over_rows(x, lambda a, i: a + x[i] * w(4))
""")

COMPOSITE = lines(r"""
    ragged.to_tensor()
    ragged.to_tensor(shape=[None, 3]) * w(3)
    ragged * w()
    tf.reduce_sum(ragged * w(), 1)
    tf.reduce_mean(ragged, 1)
    tf.reduce_max(ragged, 1)
    tf.reduce_mean(ragged.flat_values)
    ragged.row_lengths()
    tf.reduce_sum(tf.gather(w(4, 3), ids), 1)
    tf.RaggedTensor.from_tensor(x, length)
    tf.RaggedTensor.from_row_lengths(ragged.flat_values * 2, ragged.row_lengths())
    tf.sparse.to_dense(sparse) * w(4)
    tf.sparse.sparse_dense_matmul(sparse, w(4, 2))
    sparse * tf.stop_gradient(x)
    tf.strings.length(tf.strings.lower(words))
    tf.strings.to_hash_bucket_fast(words, 5)
    tf.strings.reduce_join(words, 1)
    tf.strings.split(words[:, 0]).to_tensor()
""")

ROW_WISE = [*MEETS, *ROW_NUMBERS, *LAYOUTS, *DRAWS, *CONTROL_FLOW, *COMPOSITE]

# Each is a small step from one above, and would be wrong in micro-batches.
MIXING = lines(r"""
    x @ tf.transpose(y)
    x[:, None] - y[None]
    tf.nn.softmax(x, 0)
    tf.cumsum(x)
    tf.sort(x, 0)
    tf.argmax(x, 0)
    tf.math.top_k(v, 1)
    tf.roll(x, 1, 0) * y
    x[::-1] * y
    x[1:] - x[:-1]
    x[::2] * w(4)
    x - x[0]
    x - x[-1:]
    (x[:1] @ w(4, 4)) * (y @ w(4, 4)) + (x[-1:] @ w(4, 4)) * (y @ w(4, 4))
    (tf.boolean_mask(x, keep)[:1] @ w(4, 4)) * (y @ w(4, 4))
    (tf.boolean_mask(x, v == tf.reduce_max(v)) @ w(4, 4)) * (y @ w(4, 4))
    tf.boolean_mask(x, v == tf.reduce_max(v)) * tf.boolean_mask(y, keep)
    tf.slice(x, [0, 0], [1, -1]) * y
    tf.slice(two(x, y), [rows, 0], [rows, 4]) * x
    x[:2] * w(4)
    x[: rows // 2] * w(4)
    tf.concat([shared, x], 0) * w(4)
    tf.concat([x[1:], x[:1]], 0) * y
    tf.pad(x, [[1, 0], [0, 0]]) * w(4)
    two(x, y)[1 : rows + 1] * y
    two(x, y) * tf.repeat(x, 2, 0)
    tf.reshape(two(x, y), [-1, 8])
    tf.reshape(two(x, y), [rows, 8]) * w(8)
    tf.reshape(x, [4, -1]) * tf.transpose(y)
    tf.reshape(tf.transpose(x), [-1, 4]) * y
    tf.reshape(tf.transpose(seq, [1, 0, 2]), [rows, 6, 4]) * seq
    tf.reshape(x[:, :2], [2, rows]) * v
    tf.reshape(tf.reshape(tf.reshape(v[:, None] * v, [-1])[:-1], [rows - 1, rows + 1])[:, 1:], \
        [rows, rows - 1])
    tf.reshape(tf.tile(v[1:, None], [1, rows]) @ tf.eye(rows), [rows, -1])
    tf.reshape(seq[1:] @ w(4, 4), [-1, 4]) * (tf.reshape(seq, [-1, 4])[6:] @ w(4, 4))
    tf.reshape(tf.reshape(x[:, None] * y, [-1, 4]) @ w(4, 1), [rows, -1])
    jacobian(lambda a: tf.reduce_sum(tf.tanh(x @ a), 1), w(4, 2))
    jacobian(lambda a: tf.gather(tf.tanh(x @ a), label, batch_dims=1), w(4, 4))
    tf.tile(v, [2]) * tf.repeat(v, 2)
    tf.tile(x, [1, rows])
    tf.gather(x, label % rows) * y
    tf.gather(x, (tf.range(rows) + 1) % rows) * y
    tf.gather(x, rows - 1 - tf.range(rows)) * y
    tf.gather(x, tf.range(rows) // 2) * y
    tf.gather(tf.reshape(x, [-1]), tf.range(rows) * 2 + label)
    tf.gather(tf.reshape(x, [-1]), tf.range(rows))
    tf.gather(tf.reshape(x, [-1]), (tf.range(rows) * 4 + label + 3) % (rows * 4))
    tf.gather(tf.reshape(tf.transpose(x), [-1]), tf.range(rows) * 4 + label)
    tf.gather(tf.concat([x, y], 0), tf.range(rows) * 2)
    tf.gather_nd(x, tf.stack([label % rows, tf.range(rows) % 4], 1))
    tf.gather_nd(x, tf.range(rows)[:, None] * [0, 1] % 4)
    tf.gather(x, tf.argsort(v)) * y
    tf.gather(x, tf.random.experimental.stateless_shuffle(tf.range(rows), [1, 2])) * y
    tf.scatter_nd((label % rows)[:, None], x, tf.shape(x)) * y
    tf.tensor_scatter_nd_update(x, [[0]], shared) * y
    tf.math.unsorted_segment_sum(x, tf.range(rows) // 2, rows) * y
    tf.math.segment_sum(x, tf.sort(label))
    tf.boolean_mask(x, keep)[:1] * y
    tf.boolean_mask(x, keep) * tf.boolean_mask(y, keep[::-1])
    tf.boolean_mask(x, keep) * y[: tf.shape(tf.boolean_mask(x, keep))[0]]
    tf.boolean_mask(tf.transpose(x), tf.transpose(b))
    tf.unique(label)
    tf.one_hot(tf.range(rows), rows) * v
    tf.eye(rows) * v
    tf.linalg.diag_part(x[:, None] * y[..., None])[::-1] * x
    tf.linalg.diag(v)
    tf.linalg.band_part(x, 1, 0)
    tf.linalg.diag_part(x)
    tf.linalg.svd(x, compute_uv=False)
    tf.nn.avg_pool1d(x[None], 2, 1, 'SAME')
    tf.nn.conv1d(x[None], w(2, 4, 4), 1, 'SAME')
    tf.signal.rfft(tf.transpose(x))
    tf.image.resize(seq[None], [2, 2])
    x * tf.linspace(0.0, 1.0, rows)[:, None]
    tf.random.stateless_uniform([rows, rows], [1, 2]) @ x
    tf.random.stateless_categorical(x, 2, [1, 2])
    tf.random.stateless_gamma(tf.shape(x), [1, 2], 2.0) * x
    tf.cond(w() > 0, lambda: x[::-1], lambda: x) * y
    tf.cond(w() < 0, lambda: x[::-1] @ w(4, 4), lambda: x) * y
    tf.cond(w() > 0, lambda: x[:1], lambda: x) * w(4)
    tf.cond(w() > 0, lambda: two(x, y), lambda: tf.repeat(x, 2, 0)) * w(4)
    tf.cond(w() > 0, lambda: tf.gather(w(4, 4), label), lambda: x)
    tf.cond(tf.equal(rows, 2), lambda: x[::-1], lambda: x)
    tf.map_fn(lambda row: row - tf.reduce_mean(y), x)
    tf.reduce_prod(x + 0.5, 0)
    tf.cond(v[0] > 0.5, lambda: x, lambda: y)
    tf.map_fn(lambda row: tf.reduce_max(row * y, 0), x)
    tf.map_fn(lambda i: x[rows - 1 - i], tf.range(rows), fn_output_signature='float32')
    tf.map_fn(lambda i: x[i] * tf.cast(i, 'float32'), tf.range(rows), fn_output_signature='float32')
    tf.map_fn(lambda row: row / tf.cast(rows, 'float32'), x)
    tf.map_fn(lambda row: row * tf.random.stateless_uniform([4], [1, 2]), x)[::-1]
    tf.scan(lambda a, row: a * 0.5 + row, x)
    tf.scan(lambda a, row: a * 0.5 + row, x @ w(4, 4)) * y
    tf.foldl(lambda a, row: a * row, x)
    over_rows(x, lambda a, i: a * 0.5 + x[i])
    over_rows(x, lambda a, i: a + x[i] * tf.cast(i, 'float32'))
    over_rows(x, lambda a, i: a + x[i] * x[0])
    over_rows(x, lambda a, i: a + x[i] * tf.tanh(a + 1))
    recurrent(seq, w(4, 4), lambda state: state - tf.reduce_mean(state, 0))
    recurrent(seq, w(4, 4), lambda state: state / tf.cast(tf.shape(state)[0], 'float32'))
    recurrent(seq, w(4, 4), lambda state: state[::-1])
    recurrent(seq, w(4, 4), lambda s: s * tf.random.stateless_uniform(tf.shape(s), [1, 2]))
    tf.while_loop(lambda a: tf.reduce_max(a) < 3, lambda a: [a * 1.5], [x])
    tf.while_loop(lambda i, a: i < rows, lambda i, a: (i + 1, tf.sin(a)), (0, x))
    ragged[1:].to_tensor()
    ragged.value_rowids()
    ragged.row_splits[1:] * 2
    tf.gather(ragged.flat_values, ragged.row_starts() // 2)
    tf.cumsum(length) + label
    tf.sparse.to_dense(tf.sparse.transpose(sparse))
    tf.sparse.reduce_sum(sparse, 0)
    tf.strings.reduce_join(words, 0)
""")


def _having(words, cases):
    return [case for case in cases if any(word in case for word in words)]


# XLA itself cannot compile these, or draws other numbers.
_BEYOND_XLA = _having(
    [
        *("histogram", "r[1]", "over_rows", "math.segment_sum", "while_loop", "random", "ragged"),
        *("Ragged", "ids", "sparse", "words", "lambda: x[:1]", "lambda: two("),
    ],
    [*ROW_WISE, *MIXING],
)
_WITHIN_XLA = [case for case in (*ROW_WISE, *MIXING) if case not in _BEYOND_XLA]
# The data decides a size, an op runs whole in a branch, or a list would enter a loop.
UNCOMPILED = _having(
    [
        *("boolean_mask(", "where(", "routed", "experts", "repeat(x, length"),
        *("gather(tf.concat(", "lambda: x[::-1]", "+ row, x @"),
    ],
    _WITHIN_XLA,
)
COMPILED = [case for case in _WITHIN_XLA if case not in UNCOMPILED]
