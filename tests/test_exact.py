"""`batch_norm="exact"`."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from reference import (
    FLOAT32,
    FLOAT64,
    MIXED,
    ROWS,
    assert_close,
    check,
    error,
    regression,
    rng,
    tokens,
    train_ours,
    train_reference,
    values,
)

from keras_accum import with_accumulation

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


@pytest.mark.parametrize("whole_batch_loss", [False, True])
@pytest.mark.slow_on_two
def test_a_tangled_graph(whole_batch_loss, strategy):
    x, y = regression()
    options = {**EXACT, "whole_batch_loss": whole_batch_loss}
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


def test_recomputed_stages_draw_the_same_dropout_masks():
    """One micro-batch draws the large batch's masks; several must not depend on `keep_every`."""

    def make():
        dropout = layers.Dropout(0.3)
        x = inputs = keras.Input((4,))
        for _ in range(3):
            x = norm()(dropout(layers.Dense(6, "tanh")(x)))
        return keras.Model(inputs, layers.Dense(2)(dropout(x)))

    arguments = {"windows": SAME_SIZE, "loss": "mse"}
    check(make, regression(), {**EXACT, "micro_batch_size": 10}, **arguments)
    kept, recomputed = (
        values(train_ours(make, regression(), {**EXACT, "keep_every": n}, **arguments).variables)
        for n in (1, 3)
    )
    assert_close(kept, recomputed)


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
    options = {**EXACT, "micro_batch_size": 2, "whole_batch_loss": True}
    check(make, (x, (x > 0.5).astype("float32")), options, windows=SAME_SIZE, loss="dice")


@pytest.mark.slow
def test_resnet_50(float64):
    def make():
        return keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classes=3)

    data = rng().normal(size=(6, 32, 32, 3)), np.arange(6) % 3
    options, loss = {**EXACT, "micro_batch_size": 2}, "sparse_categorical_crossentropy"
    check(make, data, options, None, FLOAT32 / 100, windows=((6,),), loss=loss)


class Block(layers.Layer):
    def __init__(self):
        super().__init__(name="block")
        self.norm = norm(name="inside")

    def build(self, shape):
        self.norm.build(shape)

    def call(self, x):
        return self.norm(x)


def test_a_hidden_layer_is_refused_unless_frozen():
    model = with_accumulation(keras.Sequential([keras.Input((4,)), Block(), layers.Dense(2)]))
    with pytest.raises(ValueError, match=r"'inside' is hidden in 'block'.*freeze.*pooled"):
        model.compile("sgd", "mse", micro_batch_size=2, **EXACT)
    model.layers[0].trainable = False
    model.compile("sgd", "mse", micro_batch_size=2, **EXACT)
    assert np.isfinite(model.train_on_batch(*regression()))
