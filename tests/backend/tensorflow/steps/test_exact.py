"""`batch_norm="exact"`."""

import keras
import models
import numpy as np
import pytest
from keras import layers, ops
from planning import tensors
from reference import (
    FLOAT32,
    FLOAT64,
    MIXED,
    ROWS,
    assert_same_model,
    check,
    error,
    fitted,
    regression,
    rng,
    tokens,
    train_ours,
    train_reference,
)

from keras_accum import explain, with_accumulation
from keras_accum._support.settings import Settings
from keras_accum.backend.tensorflow.steps import planning
from keras_accum.backend.tensorflow.steps.shares import Layout
from keras_accum.backend.tensorflow.steps.traces import Tracer

EXACT = {"batch_norm": "exact"}
SAME_SIZE = ((10,), (10,))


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
def test_a_deep_net_in_float64(size, keep_every, float64):
    options = {**EXACT, "micro_batch_size": size, "keep_every": keep_every}
    check(lambda: residual(5), regression(), options, None, FLOAT64, windows=SAME_SIZE, loss="mse")


def test_pooling_alone_is_far_off():
    reference = train_reference(residual, regression(), loss="mse")
    pooled = train_ours(residual, regression(), "split", loss="mse")
    assert error(pooled.get_weights(), reference.get_weights(), reference.start) > 0.1


def test_replicas_of_uneven_sizes(mirrored):
    check(residual, regression(), EXACT, mirrored, windows=((9,), (11,)), loss="mse")


@pytest.mark.parametrize("how", [{"run_eagerly": True}, {"jit_compile": True}], ids=str)
def test_eager_and_xla(how):
    check(residual, regression(), EXACT, windows=SAME_SIZE, loss="mse", ours=how)


def test_mixed_precision():
    keras.config.set_dtype_policy("mixed_float16")
    check(residual, regression(), EXACT, None, MIXED, windows=SAME_SIZE, loss="mse")


def tangled():
    """Nested, shared and frozen layers, with two inputs, two outputs and added losses."""
    left, right = keras.Input((4,)), keras.Input((2,))
    tower = keras.Sequential([layers.Dense(4, activity_regularizer="l2"), norm(), layers.ReLU()])
    a, b = tower(left), tower(layers.Dense(4)(right))
    early = layers.Dense(2, name="early")(a)
    joined = norm(trainable=False)(layers.Concatenate()([a, b, right]))
    inner = keras.Input((10,))
    nested = keras.Model(inner, keras.Sequential([layers.Dense(3), norm(synchronized=True)])(inner))
    return keras.Model([left, right], [early, layers.Dense(2, name="late")(nested(joined))])


@pytest.mark.parametrize("run_eagerly", [False, True])
@pytest.mark.slow_on_two
def test_a_tangled_graph(run_eagerly, strategy):
    x, y = regression()
    options = {**EXACT, "run_eagerly": run_eagerly}
    check(tangled, ((x, y), (y, -y)), options, strategy, windows=SAME_SIZE, loss=["mse", "mae"])


def test_a_part_that_is_called_with_training_false():
    """Keras versions differ in what that means. The large batch decides."""

    def make():
        x = keras.Input((4,))
        base = keras.Sequential([layers.Dense(3), norm()])
        return keras.Model(x, norm()(layers.Dense(2)(base(norm()(x), training=False))))

    check(make, regression(), EXACT, windows=SAME_SIZE, loss="mse")


def test_masks():
    def make():
        body = [layers.Embedding(9, 4, mask_zero=True), norm(), layers.Dense(5, "tanh"), norm()]
        return keras.Sequential([keras.Input((6,), dtype="int32"), *body, layers.Dense(9)])

    ids, labels = tokens()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    check(make, (ids, np.abs(labels)), EXACT, windows=SAME_SIZE, loss=loss)


@pytest.mark.parametrize("keep_every", [1, 3])
def test_every_loop_draws_the_large_batchs_dropout_masks(keep_every):

    def make():
        dropout = layers.Dropout(0.3)
        x = inputs = keras.Input((4,))
        for _ in range(3):
            x = norm()(dropout(layers.Dense(6, "tanh")(x)))
        return keras.Model(inputs, layers.Dense(2)(dropout(x)))

    check(make, regression(), {**EXACT, "keep_every": keep_every}, windows=SAME_SIZE, loss="mse")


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
    options = {**EXACT, "micro_batch_size": 2}
    check(make, (x, (x > 0.5).astype("float32")), options, windows=SAME_SIZE, loss="dice")


@pytest.mark.slow
def test_resnet_50(float64):
    def make():
        return keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classes=3)

    data = rng().normal(size=(6, 32, 32, 3)), np.arange(6) % 3
    options, loss = {**EXACT, "micro_batch_size": 2}, "sparse_categorical_crossentropy"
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
    model = fitted(cls, part, strategy=strategy, micro_batch_size=3, **EXACT)
    assert_same_model(model, fitted(cls, part))
    assert not explain(model, *cls.data()).whole


def test_a_frozen_layer_needs_no_further_loop():
    model = with_accumulation(models.Stock(Residual()))
    model.compile("sgd", "mse", micro_batch_size=2, **EXACT)
    assert explain(model, *regression()).loops > 2
    model.net.layers[1].norm.trainable = False
    assert explain(model, *regression()).loops == 1


def test_a_gan_whose_critic_normalises_real_and_fake_rows_together():
    class Normalized(models.Gan):
        def __init__(self):
            super().__init__()
            self.critic = models.net(4, 1, norm())

    assert_same_model(fitted(Normalized, micro_batch_size=3, **EXACT), fitted(Normalized))


@pytest.mark.parametrize("keep_every", [1, 2, "auto"])
def test_each_kept_tensor_is_freed_by_its_last_reader(keep_every):
    model, data = with_accumulation(residual(4)), regression()
    model.compile("sgd", "mse")
    settings = Settings(micro_batch_size=2, keep_every=keep_every, **EXACT)
    layout = Layout.of([tensors(data)])
    tracer = Tracer(model, settings, "train", model.train_step, False)
    loops = planning.Traced(tracer, layout.signature, layout).planned().loops
    held = set()
    for loop in loops:
        assert held >= set(loop.reads) >= set(loop.frees)
        held = held - set(loop.frees) | set(loop.keeps)
    assert not held and any(loop.keeps for loop in loops)
