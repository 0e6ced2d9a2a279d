"""Losses of all rows against all, as functions of two embeddings and one number for each row."""

import keras
import tensorflow as tf
from keras import ops


def rows(z):
    return tf.shape(z)[0]


def scores(a, b):
    return tf.matmul(a, b, transpose_b=True)


def in_batch_negatives(a, b, t, rows=rows):
    return ops.mean(ops.sparse_categorical_crossentropy(tf.range(rows(a)), scores(a, b), True))


def clip(a, b, t, rows=rows):
    logits = ops.matmul(a, ops.transpose(b)) * 3.0
    labels = ops.arange(rows(logits))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return loss(labels, logits) + loss(labels, ops.transpose(logits))


def clip_with_eye(a, b, t, rows=rows):
    logits, labels = scores(a, b), ops.eye(rows(a))
    both = (ops.categorical_crossentropy(labels, z, True) for z in (logits, ops.transpose(logits)))
    return ops.mean(sum(both))


def soft_targets(a, b, t, rows=rows):
    logits, targets = scores(a, b), ops.softmax((scores(a, a) + scores(b, b)) / 2)
    first = keras.losses.categorical_crossentropy(targets, logits, True)
    second = keras.losses.categorical_crossentropy(
        ops.transpose(targets), ops.transpose(logits), True
    )
    return ops.mean(first + second)


def softmax_along_both(a, b, t, rows=rows):
    logits = ops.einsum("id,jd->ij", a, b)
    both = ops.log_softmax(logits, 0) + tf.nn.log_softmax(logits, 1) + tf.nn.softmax(logits, 0)
    return -ops.mean(tf.linalg.diag_part(both))


def siglip(a, b, t, rows=rows):
    signs = 2 * tf.eye(rows(a)) - tf.ones((rows(a), rows(a)))
    total = tf.reduce_sum(tf.math.log_sigmoid(signs * (scores(a, b) - 1.0)))
    return -total / tf.cast(rows(a), "float32")


def nested_widths(a, b, t, rows=rows):
    return sum(clip(a[:, :width], b[:, :width], t, rows) for width in (1, 3))


def cox(a, b, t, rows=rows):
    risk = a[:, 0]
    at_risk = tf.cast(t[None, :] >= t[:, None], "float32")
    return -tf.reduce_mean(risk - tf.math.log(tf.reduce_sum(tf.exp(risk)[None] * at_risk, 1)))


def cox_by_product(a, b, t, rows=rows):
    at_risk = ops.cast(ops.reshape(t, (1, -1)) >= ops.reshape(t, (-1, 1)), "float32")
    return -ops.mean(a[:, :1] - ops.log(ops.matmul(at_risk, ops.exp(a[:, :1]))))


def ranking(a, b, t, rows=rows):
    is_ahead = t[:, None] > t[None]
    losses = tf.where(is_ahead, tf.nn.softplus(a[None, :, 0] - a[:, :1]), 0.0)
    return tf.reduce_sum(losses) / tf.reduce_sum(tf.cast(is_ahead, "float32"))


def distances(a, b, t, rows=rows):
    squares = tf.reduce_sum(tf.square(a[:, None] - b[None]), -1)
    return tf.reduce_mean(tf.reduce_logsumexp(-squares, 0)) + tf.linalg.trace(squares) / 9


def supervised(a, b, t, rows=rows):
    classes = tf.cast(t > 0, "int32")
    others = 1 - tf.eye(rows(a))
    same = tf.cast(tf.equal(classes[:, None], classes[None]), "float32") * others
    logits = scores(a, a)
    logits -= tf.stop_gradient(tf.reduce_max(logits, 1, keepdims=True))
    log_p = logits - tf.math.log(tf.reduce_sum(tf.exp(logits) * others, 1, keepdims=True))
    return -tf.reduce_mean(tf.reduce_sum(same * log_p, 1) / (tf.reduce_sum(same, 1) + 1))


def two_views(a, b, t, rows=rows):
    z, n = tf.concat([a, b], 0), rows(a)
    labels = tf.concat([tf.range(n) + n, tf.range(n)], 0)
    logits = scores(z, z) - 1e9 * tf.eye(2 * n)
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def side_by_side(a, b, t, rows=rows):
    n = rows(a)
    labels, own = tf.one_hot(tf.range(n), 2 * n), tf.one_hot(tf.range(n), n)
    logits = tf.concat([scores(a, b), scores(a, a) - 1e9 * own], 1)
    return tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(labels, logits))


def symmetric(a, b, t, rows=rows):
    logits = scores(a, b)
    return tf.reduce_mean(tf.square(tf.nn.softmax(logits + tf.transpose(logits)) - 1))


def hardest_negative(a, b, t, rows=rows):
    logits = scores(a, b)
    others = tf.linalg.set_diag(logits, tf.fill([rows(a)], -9.0))
    return ops.mean(ops.softplus(ops.max(others, 1) - ops.diagonal(logits)))


def triangles(a, b, t, rows=rows):
    powers = tf.exp(scores(a, b))
    return ops.mean(tf.linalg.band_part(powers, -1, 0)) + ops.mean(ops.triu(powers, 1) ** 2)


def picked(a, b, t, rows=rows):
    log_p, numbers = ops.log_softmax(scores(a, b)), tf.range(rows(a))
    first = ops.take_along_axis(log_p, numbers[:, None], 1)
    second = tf.gather_nd(log_p, tf.stack([numbers, numbers], 1))
    return -ops.mean(first) - ops.mean(second) - ops.mean(tf.gather(log_p, numbers, batch_dims=1))


def tiled(a, b, t, rows=rows):
    n = rows(a)
    first, second = tf.tile(a[:, None], [1, n, 1]), tf.tile(b[None], [n, 1, 1])
    return tf.reduce_mean(tf.tanh(tf.reduce_sum(first * second, -1)) ** 2)


def with_accuracy(a, b, t, rows=rows):
    logits, numbers = scores(a, b), tf.range(rows(a))
    hits = [ops.mean(ops.argmax(logits, axis) == numbers) for axis in (0, 1)]
    return in_batch_negatives(a, b, t, rows) + sum(hits)


def masked(a, b, t, rows=rows):
    logits = scores(a, b)
    negatives = tf.boolean_mask(logits, ~tf.eye(rows(a), dtype="bool"))
    return tf.reduce_mean(tf.exp(negatives)) - tf.reduce_mean(logits)


def flattened(a, b, t, rows=rows):
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    return loss(tf.reshape(tf.eye(rows(a)), [-1, 1]), tf.reshape(scores(a, b), [-1, 1]))


LOSSES = [
    *(in_batch_negatives, clip, clip_with_eye, soft_targets, softmax_along_both, siglip),
    *(nested_widths, cox, cox_by_product, ranking, distances, supervised, two_views, side_by_side),
    *(symmetric, hardest_negative, triangles, picked, tiled, with_accuracy, masked, flattened),
]
