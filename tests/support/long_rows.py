"""Models for which one row is too large, written as users write them.

`long_rows.py NAME SHARE` prints stock Keras's peak, ours at that share of it, and our error.
"""

import gc
import sys

import keras
from keras import layers, ops
from reference import BACKEND, error, rng, tf

import keras_accum

# The share of stock Keras's tensors that each of the four main models may take.
GOALS = {"logits": 0.15, "bag": 0.15, "attention": 0.25, "points": 0.25}
CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy


def _ids(rows, length, words):
    return rng().integers(1, words, (2, rows, length)).astype("int32")


def logits(rows=1, length=2048, words=8000, width=32, loss=None, body=(), **embedding):
    ids = keras.Input((length,), dtype="int32")
    h = layers.Dense(width, "gelu")(layers.Embedding(words, width, **embedding)(ids))
    for layer in body:
        h = layer(h)
    model = keras.Model(ids, layers.Dense(words)(h))
    return model, loss or CROSS_ENTROPY(from_logits=True), tuple(_ids(rows, length, words))


def masked(rows=3, length=256, words=1000):
    model, loss, (x, y) = logits(rows, length, words, mask_zero=True)
    x[:, length - 37 :], x[0, length // 2 :] = 0, 0
    return model, loss, (x, y, rng().uniform(0.5, 2, x.shape).astype("float32"))


def soft_capped(rows=2, length=256, words=1000):
    def loss(y, scores):
        return ops.sparse_categorical_crossentropy(y, 3 * ops.tanh(scores / 3), True)

    return logits(rows, length, words, loss=loss)


def with_dropout(rows=2, length=256, words=1000):
    return logits(rows, length, words, body=[layers.Dropout(0.3, seed=1)])


def with_lora(rows=2, length=256, words=1000):
    model, loss, data = logits(rows, length, words)
    model.layers[-1].enable_lora(4)
    model.layers[-1].lora_kernel_b.assign(rng().normal(0, 0.1, (4, words)))
    return model, loss, data


def convolved(rows=1, length=256, words=1000):
    return logits(rows, length, words, body=[layers.Conv1D(32, 5, padding="causal")])


def recurrent(rows=1, length=256, words=1000):
    return logits(rows, length, words, body=[layers.GRU(16, return_sequences=True)])


class Tied(keras.Model):
    """It shifts its own input, so that no input has the length of its logits."""

    def __init__(self, words):
        super().__init__()
        self.embedding, self.dense = layers.Embedding(words, 32), layers.Dense(32, "tanh")

    def call(self, ids):
        h = self.dense(self.embedding(ids[:, :-1]))
        return ops.matmul(h, ops.transpose(self.embedding.embeddings))

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return ops.mean(ops.sparse_categorical_crossentropy(x[:, 1:], y_pred, True))


def tied(rows=2, length=256, words=1000):
    model, ids = Tied(words), _ids(rows, length + 1, words)[0]
    model(ids[:1, :4])
    return model, None, (ids,)


class Distilled(keras.Model):
    def __init__(self, length, words):
        super().__init__()
        self.student, self.teacher = (logits(1, length, words)[0] for _ in range(2))
        self.teacher.trainable, self.built = False, True

    def call(self, ids):
        return self.student(ids)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        target = ops.softmax(20 * self.teacher(x))
        return ops.mean(keras.losses.kl_divergence(target, ops.softmax(y_pred)))


def distilled(rows=1, length=256, words=1000):
    return Distilled(length, words), None, (_ids(rows, length, words)[0],)


def _tiles(rows, *shape):
    x = rng().normal(size=(rows, *shape)).astype("float32")
    return x, rng().integers(2, size=(rows, 1)).astype("float32")


def bag(rows=1, length=1024, side=16):
    tiles = keras.Input((length, side, side, 3))
    h = ops.reshape(tiles, (-1, side, side, 3))
    for _ in range(3):
        h = layers.Conv2D(32, 3, padding="same", activation="relu")(h)
    h = ops.reshape(layers.GlobalAveragePooling2D()(h), (-1, length, 32))
    weights = ops.softmax(layers.Dense(1, use_bias=False)(layers.Dense(16, "tanh")(h)), axis=1)
    model = keras.Model(tiles, layers.Dense(1)(ops.sum(weights * h, axis=1)))
    return model, keras.losses.BinaryCrossentropy(True), _tiles(rows, length, side, side, 3)


def video(rows=2, length=48, side=16):
    convolutions = [layers.Conv2D(32, 3, padding="same", activation="tanh") for _ in range(2)]
    encoder = keras.Sequential([*convolutions, layers.GlobalAveragePooling2D()])
    body = [layers.TimeDistributed(encoder), layers.GlobalAveragePooling1D(), layers.Dense(1)]
    model = keras.Sequential([keras.Input((length, side, side, 3)), *body])
    return model, "mse", _tiles(rows, length, side, side, 3)


class Positions(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape[1:], "random_normal")

    def call(self, h):
        return h + self.table


def attention(rows=1, length=1536, width=32, words=64, dropout=0.0):
    ids = keras.Input((length,), dtype="int32")
    h = Positions()(layers.Embedding(words, width)(ids))
    for i in range(2):
        own = layers.LayerNormalization()(h)
        attend = layers.MultiHeadAttention(4, width // 4, dropout=dropout, seed=i)
        h += attend(own, own, use_causal_mask=True)
        h += layers.Dense(width)(layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(h)))
    model = keras.Model(ids, layers.Dense(words)(h))
    return model, CROSS_ENTROPY(from_logits=True), tuple(_ids(rows, length, words))


def points(rows=1, length=30_000):
    body = [layers.Dense(units, "relu") for units in (64, 128, 256)]
    pooling = [layers.GlobalMaxPooling1D(), layers.Dense(1)]
    model = keras.Sequential([keras.Input((length, 3)), *body, *pooling])
    return model, "mse", _tiles(rows, length, 3)


def short_attention(rows=2, length=256):
    return attention(rows, length)


def attention_with_dropout(rows=1, length=256):
    return attention(rows, length, dropout=0.2)


def small_bag(rows=2, length=64):
    return bag(rows, length)


def few_points(rows=3, length=2000):
    return points(rows, length)


def measured(make, **options):
    """Returns a step's peak, and the weights before and after. JAX's peak is the compiler's."""
    keras.backend.clear_session()
    gc.collect()
    before = tf.config.experimental.get_memory_info("CPU:0") if BACKEND == "tensorflow" else None
    keras.utils.set_random_seed(0)
    model, loss, data = make()
    model.compile(keras.optimizers.SGD(0.5), loss)
    start = model.get_weights()
    if options:
        keras_accum.accumulate(model, **options)
    model.train_on_batch(*data)
    weights = model.get_weights()
    if before is None:
        plan = keras_accum.explain(model, *data)
        return plan.peak if options else plan.unsplit_peak, start, weights
    tf.config.experimental.reset_memory_stats("CPU:0")
    model.train_on_batch(*data)
    peak = tf.config.experimental.get_memory_info("CPU:0")["peak"] - before["current"]
    return peak, start, weights


if __name__ == "__main__":
    make, share = globals()[sys.argv[1]], float(sys.argv[2])
    stock, start, expected = measured(make)
    ours, _, weights = measured(make, memory_limit=share * stock)
    print(stock, ours, error(weights, expected, start))
