"""BatchNormalization normalises by the large batch, with no option."""

import keras
import models
import numpy as np
import pytest
from keras import layers, ops
from reference import (
    BACKEND,
    FLOAT32,
    FLOAT64,
    MIXED,
    MODES,
    ROWS,
    across,
    assert_same_model,
    check,
    error,
    fitted,
    regression,
    rng,
    sgd,
    tokens,
    train_ours,
    train_reference,
)

from keras_accum import explain, with_accumulation

both_modes = pytest.mark.parametrize("mode", MODES)
SAME_SIZE = ((5, 1, 4), (3, 5, 2))


def norm(**kwargs):
    return layers.BatchNormalization(momentum=0.5, **kwargs)


def residual(blocks=1):
    inputs = keras.Input((4,))
    x = layers.Dense(6)(inputs)
    for _ in range(blocks):
        branch = layers.Dense(6, kernel_regularizer="l2")(ops.tanh(norm()(x)))
        x = x + layers.Dense(6)(ops.tanh(norm()(branch)))
    return keras.Model(inputs, layers.Dense(2)(x))


@pytest.mark.parametrize(
    ("size", "keep_every"),
    [(1, "auto"), *(pytest.param(*case, marks=pytest.mark.slow) for case in ((3, 1), (4, 5)))],
)
@pytest.mark.tensorflow
def test_a_deep_net_in_float64(size, keep_every, float64):
    options = {"micro_batch_size": size, "keep_every": keep_every}
    check(lambda: residual(5), regression(), options, None, FLOAT64, windows=SAME_SIZE, loss="mse")


def test_pooling_alone_is_far_off():
    reference = train_reference(residual, regression(), loss="mse")
    pooled = train_ours(residual, regression(), {"batch_norm": "pooled"}, loss="mse")
    assert error(pooled.get_weights(), reference.get_weights(), reference.start) > 0.1


@both_modes
def test_replicas_of_uneven_sizes(mode, mirrored):
    check(residual, regression(), mode, mirrored, windows=((4, 5), (8, 3)), loss="mse")


@pytest.mark.parametrize("how", [{"run_eagerly": True}, {"jit_compile": True}], ids=str)
@both_modes
def test_eager_and_xla(mode, how):
    check(residual, regression(), mode, windows=SAME_SIZE, loss="mse", ours=how)


@both_modes
def test_mixed_precision(mode):
    keras.config.set_dtype_policy("mixed_float16")

    def scaled():  # The default scale overflows at first, and then no update would be compared.
        return keras.optimizers.LossScaleOptimizer(sgd(), initial_scale=64.0)

    model = check(
        residual, regression(), mode, None, MIXED, windows=SAME_SIZE, loss="mse", optimizer=scaled
    )
    assert int(model.optimizer.iterations) == 2


def tangled():
    """Nested, shared and frozen layers, with two inputs, two outputs and added losses."""
    left, right = keras.Input((4,)), keras.Input((2,))
    tower = keras.Sequential([layers.Dense(4, activity_regularizer="l2"), norm(), layers.ReLU()])
    a, b = tower(left), tower(layers.Dense(4)(right))
    early = layers.Dense(2, name="early")(a)
    joined = norm(trainable=False)(layers.Concatenate()([a, b, right]))
    inner = keras.Input((10,))
    nested = keras.Model(
        inner,
        keras.Sequential([layers.Dense(3), norm(synchronized=BACKEND == "tensorflow")])(inner),
    )
    return keras.Model([left, right], [early, layers.Dense(2, name="late")(nested(joined))])


@pytest.mark.parametrize("run_eagerly", [False, True])
@pytest.mark.slow_on_two
def test_a_tangled_graph(run_eagerly, strategy):
    x, y = regression()
    options = {"run_eagerly": run_eagerly}
    check(tangled, ((x, y), (y, -y)), options, strategy, windows=SAME_SIZE, loss=["mse", "mae"])


@both_modes
def test_a_part_that_is_called_with_training_false(mode):
    """Keras versions differ in what that means. The large batch decides."""

    def make():
        x = keras.Input((4,))
        base = keras.Sequential([layers.Dense(3), norm()])
        return keras.Model(x, norm()(layers.Dense(2)(base(norm()(x), training=False))))

    check(make, regression(), mode, windows=SAME_SIZE, loss="mse")


@both_modes
def test_masks(mode):
    def make():
        body = [layers.Embedding(9, 4, mask_zero=True), norm(), layers.Dense(5, "tanh"), norm()]
        return keras.Sequential([keras.Input((6,), dtype="int32"), *body, layers.Dense(9)])

    ids, labels = tokens()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    check(make, (ids, np.abs(labels)), mode, windows=SAME_SIZE, loss=loss)


@pytest.mark.parametrize("keep_every", [1, 3])
def test_every_loop_draws_the_large_batchs_dropout_masks(keep_every):

    def make():
        dropout = layers.Dropout(0.3)
        x = inputs = keras.Input((4,))
        for _ in range(3):
            x = norm()(dropout(layers.Dense(6, "tanh")(x)))
        return keras.Model(inputs, layers.Dense(2)(dropout(x)))

    check(make, regression(), {"keep_every": keep_every}, windows=SAME_SIZE, loss="mse")


def test_a_u_net_with_dice():
    def make():
        def block(x):
            return layers.ReLU()(norm()(layers.Conv2D(3, 3, padding="same", use_bias=False)(x)))

        inputs = keras.Input((8, 8, 1))
        skip = block(inputs)
        up = layers.UpSampling2D()(block(layers.MaxPooling2D()(skip)))
        merged = block(layers.Concatenate()([skip, up]))
        return keras.Model(inputs, layers.Conv2D(1, 1, activation="sigmoid")(merged))

    x = rng().normal(size=(ROWS, 8, 8, 1)).astype("float32")
    options = {"micro_batch_size": 2}
    check(make, (x, (x > 0.5).astype("float32")), options, windows=SAME_SIZE, loss="dice")


@pytest.mark.slow
@pytest.mark.tensorflow
def test_resnet_50(float64):
    def make():
        return keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classes=3)

    data = rng().normal(size=(6, 32, 32, 3)), np.arange(6) % 3
    options, loss = {"micro_batch_size": 2}, "sparse_categorical_crossentropy"
    check(make, data, options, None, FLOAT32 / 100, windows=((6,),), loss=loss)


class Residual(layers.Layer):
    def __init__(self, make_norm=norm):
        super().__init__()
        self.dense, self.norm = layers.Dense(6), make_norm()

    def build(self, shape):
        self.dense.build(shape)
        self.norm.build(shape)

    def call(self, x, training=False):
        for _ in range(2):
            x += ops.tanh(self.norm(self.dense(x), training=training))
        return x


class OwnNorm(models.RunningMean):
    def call(self, x, training=False):
        return super().call(x, training) - ops.mean(x, 0) / ops.sqrt(ops.var(x, 0) + 0.1)


def renorm():
    clipping = {"rmax": 2.0, "rmin": 0.5, "dmax": 1.0}
    return norm(renorm=True, renorm_clipping=clipping, renorm_momentum=0.5)


WITH_RENORM = pytest.mark.skipif(not hasattr(norm(), "renorm"), reason="needs a newer Keras")


@pytest.mark.parametrize(
    ("cls", "part"),
    [
        (models.Stock, Residual),
        (models.Own, norm),
        (models.Detector, norm),
        pytest.param(models.SharpnessAware, norm, marks=pytest.mark.slow),
        pytest.param(models.Stock, lambda: Residual(OwnNorm), marks=pytest.mark.slow),
        pytest.param(models.Stock, renorm, marks=WITH_RENORM),
    ],
)
@pytest.mark.slow_on_two
def test_wherever_the_layer_sits(cls, part, strategy):
    model = fitted(cls, part, strategy=strategy, micro_batch_size=3)
    assert_same_model(model, fitted(cls, part))
    assert not explain(model, *cls.data()).whole
    assert_same_model(across(cls, part, strategy=strategy), fitted(cls, part))


def test_a_frozen_layer_needs_no_further_loop():
    model = with_accumulation(models.Stock(Residual()))
    model.compile("sgd", "mse", micro_batch_size=2)
    assert explain(model, *regression()).loops > 2
    model.net.layers[1].norm.trainable = False
    assert explain(model, *regression()).loops == 1


def test_a_gan_whose_critic_normalises_real_and_fake_rows_together():
    class Normalized(models.Gan):
        def __init__(self):
            super().__init__()
            self.critic = models.net(4, 1, norm())

    assert_same_model(fitted(Normalized, micro_batch_size=3), fitted(Normalized))


def test_a_single_row_at_a_time():
    check(residual, regression(), {"micro_batch_size": 1}, loss="mse")
