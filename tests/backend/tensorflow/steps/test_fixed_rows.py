"""Steps that need their number of rows in Python, or hold it as a constant."""

import keras
import models
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from reference import assert_close, assert_same_model, fitted, regression, sgd

import keras_accum

ROWS = 12


def over_its_rows(self, x, y):
    return tf.reduce_sum(tf.square(self(x) - y)) / x.shape[0]


def noise(self, x, y):
    drawn = keras.random.normal((ROWS, 4), seed=self.seed)
    return models.mse(self(x + drawn * keras.random.uniform((ROWS, 1), seed=self.seed)), y)


def noise_alone(self, x, y):
    fake = self(keras.random.normal((ROWS, 4), seed=self.seed))
    return ops.mean(ops.softplus(fake)) + models.mse(self(x), y)


def noise_beside(self, x, y):
    both = self(tf.concat([keras.random.normal((ROWS, 4), seed=self.seed), x], 0))
    labels = tf.concat([tf.zeros((ROWS, 2)), y], 0)
    return models.mse(both, labels) + models.mse(both[:ROWS], both[ROWS:])


def picking(self, x, y):
    at = tf.stack([tf.range(ROWS), tf.argmax(y, 1, "int32")], 1)
    return ops.mean(ops.square(tf.gather_nd(self(x), at)))


def reshaping(self, x, y):
    halves = tf.tanh(tf.reshape(x, (2 * ROWS, 2)))
    return models.mse(self(tf.reshape(halves, (ROWS, -1))), y)


def in_halves(self, x, y):
    first, second = tf.split(self(tf.concat([x, -x], 0)), [x.shape[0]] * 2)
    return models.mse(first - 2 * second, y)


def with_objective(objective):
    class Fixed(models.Own):
        def __init__(self, *more):
            super().__init__(*more)
            vars(self)["seed"] = keras.random.SeedGenerator(1)

        data = staticmethod(lambda: regression(2 * ROWS))

    Fixed.objective = objective
    return Fixed


@pytest.mark.parametrize(
    "objective", [over_its_rows, noise, noise_alone, noise_beside, picking, reshaping, in_halves]
)
def test_an_own_step(objective, strategy):
    cls = with_objective(objective)
    parts = (lambda: layers.Dense(512), lambda: layers.Dense(6, "tanh"))
    model = fitted(cls, *parts, sizes=(ROWS, ROWS), micro_batch_size=1, strategy=strategy)
    assert_same_model(model, fitted(cls, *parts, sizes=ROWS))
    found = keras_accum.explain(model, *regression(ROWS))
    assert not found.whole
    assert all(tensor.size < ROWS * 512 * 4 for tensor in found._report.memory.largest)


def by_its_rows(x):
    return ops.reshape(ops.tanh(ops.reshape(x, (-1,))), (x.shape[0], -1))


def stock(*body, **input_args):
    inputs = keras.Input((4,), **input_args)
    outputs = inputs
    for layer in (layers.Dense(6), layers.Lambda(by_its_rows, lambda s: s), *body, layers.Dense(2)):
        outputs = layer(outputs)
    return keras.Model(inputs, outputs)


def contrastive(y, p):
    return ops.categorical_crossentropy(tf.eye(p.shape[0]), ops.matmul(p, ops.transpose(y)), True)


def trained(make, loss, rows=2 * ROWS, **options):
    keras.utils.set_random_seed(0)
    model = make()
    model.compile(sgd(), loss)
    if options:
        keras_accum.accumulate(model, **options)
    x, y = regression(rows)
    batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(ROWS, drop_remainder=not rows % ROWS)
    for batch in batches:
        model.train_on_batch(*batch)
        if not options:  # Stock Keras would trace a second shape with an unknown number of rows.
            model.make_train_function(force=True)
    return model


@pytest.mark.parametrize("batch_size", [None, ROWS])
def test_keras_s_own_steps(batch_size):
    def make():
        return stock(layers.Dropout(0.3, seed=1), batch_size=batch_size)

    ours, reference = trained(make, contrastive, micro_batch_size=5), trained(make, contrastive)
    assert_close(ours.get_weights(), reference.get_weights(), 1e-4)
    x, y = regression(ROWS)
    assert_close([ours.predict_on_batch(x)], [reference.predict_on_batch(x)], 1e-4)
    for model in (ours, reference):
        model.reset_metrics()
    assert_close([ours.test_on_batch(x, y)], [reference.test_on_batch(x, y)], 1e-4)


def test_blocks_see_only_a_micro_batch():
    seen = []

    @keras_accum.row_wise
    def in_numpy(x):
        look = tf.numpy_function(lambda a: seen.append(len(a)) or np.sign(a), [x], x.dtype)
        return x * tf.ensure_shape(look, x.shape)

    def make():
        rnn = [layers.Reshape((3, 2)), layers.GRU(6)]
        return stock(
            *rnn, layers.Lambda(in_numpy, lambda s: s), keras_accum.row_wise(layers.Dense(3))
        )

    reference = trained(make, "mse")
    seen.clear()
    ours = trained(make, "mse", micro_batch_size=5)
    assert_close(ours.get_weights(), reference.get_weights(), 1e-4)
    assert seen == [5, 5, 2] * 2
    found = keras_accum.explain(ours, *regression(ROWS))
    assert len(found.trusted) == 3 and not found.whole


@pytest.mark.parametrize("batch_norm", ["pooled", "exact"])
def test_batch_normalization_is_as_with_open_rows(batch_norm):
    def open_rows():
        body = [layers.Dense(6), layers.Activation("tanh"), layers.BatchNormalization()]
        return keras.Sequential([keras.Input((4,)), *body, layers.Dense(2)])

    options = {"micro_batch_size": 5, "batch_norm": batch_norm}
    ours = trained(lambda: stock(layers.BatchNormalization()), "mse", **options)
    assert_close(ours.get_weights(), trained(open_rows, "mse", **options).get_weights(), 1e-4)


def test_a_table_as_long_as_the_rows_is_not_cut_for_a_marked_call():
    project = keras_accum.row_wise(lambda x, table: x @ tf.transpose(table))

    def objective(self, x, y):
        table = tf.cast(tf.range(ROWS)[:, None], "float32") * tf.ones((1, 2)) / x.shape[0]
        return ops.mean(ops.square(project(self(x), table) - y[:, :1]))

    cls = with_objective(objective)
    assert_same_model(fitted(cls, sizes=ROWS, micro_batch_size=5), fitted(cls, sizes=ROWS))


def test_a_short_last_batch_gets_its_own_plan():
    ours = trained(stock, contrastive, rows=ROWS + 7, micro_batch_size=5)
    assert_close(ours.get_weights(), trained(stock, contrastive, ROWS + 7).get_weights(), 1e-4)


def test_a_constant_that_fits_no_batch_is_an_error():
    with pytest.raises(tf.errors.InvalidArgumentError, match="shapes"):
        fitted(with_objective(noise), sizes=(ROWS - 1,), micro_batch_size=5)


def test_a_recurrent_layer_whose_first_state_has_the_rows_as_a_constant():
    class Started(models.Stock):
        def __init__(self):
            super().__init__()
            self.cell = layers.GRU(2)

        def call(self, x):
            return self.cell(self.net(x)[:, None], initial_state=ops.ones((6, 2)))

        def build(self, _):
            self.cell.build((None, 1, 2))

    def train(**options):
        keras.utils.set_random_seed(0)
        model = Started()
        model.build(None)
        model.compile(sgd(), "mse")
        model = keras_accum.accumulate(model, **options) if options else model
        model.fit(*regression(12), batch_size=6, shuffle=False, verbose=0)
        return model.get_weights()

    assert_close(train(micro_batch_size=4), train())
