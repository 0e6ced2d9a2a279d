"""The mixin on each kind of model, and its part in `fit`."""

import keras
import numpy as np
import pytest
from keras import layers
from reference import (
    MODES,
    assert_close,
    assert_matches,
    assert_same,
    check,
    dataset,
    mlp,
    regression,
    scope,
    sgd,
    tf,
    train_ours,
    train_reference,
)

from keras_accum import (
    AccumulatingOptimizer,
    AccumulationMixin,
    with_accumulation,
    without_accumulation,
)


class Subclassed(AccumulationMixin, keras.Model):
    def __init__(self):
        super().__init__()
        self.stack = []

    def build(self, shape):
        self.stack += [layers.Dense(5, "tanh"), layers.Dense(2)]

    def call(self, x):
        return self.stack[1](self.stack[0](x))


class Functional(AccumulationMixin, keras.Model):
    pass


class Sequential(AccumulationMixin, keras.Sequential):
    pass


def functional():
    x = keras.Input((4,))
    hidden = layers.Dense(5, "tanh")(x)
    return Functional(x, layers.Dense(2)(hidden))


def sequential():
    return Sequential([layers.Dense(5, "tanh"), layers.Dense(2)])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("make", [functional, Subclassed, sequential])
def test_each_kind_of_model(make, mode):
    reference = train_reference(mlp, regression(), loss="mse")
    assert_matches(train_ours(make, regression(), mode, loss="mse"), reference)


@pytest.mark.parametrize("mode", MODES)
def test_a_lazily_built_model_on_two_replicas(mode, mirrored):
    reference = train_reference(mlp, regression(), loss="mse")
    assert_matches(
        train_ours(Subclassed, regression(), mode, strategy=mirrored, loss="mse"), reference
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("how", [{"run_eagerly": True}, {"jit_compile": True}], ids=str)
def test_eager_and_xla(mode, how):
    check(mlp, regression(), mode, loss="mse", ours=how, optimizer=keras.optimizers.Adam)


@pytest.mark.parametrize("mode", MODES)
def test_steps_per_execution(mode, strategy):
    check(mlp, regression(), mode, strategy, loss="mse", ours={"steps_per_execution": 4})


def test_without_options_it_trains_as_without_the_mixin():
    plain = train_reference(mlp, regression(), loss="mse", run_eagerly=False)
    keras.utils.set_random_seed(0)
    model = with_accumulation(mlp())
    model.compile(sgd(), "mse")
    model.fit(dataset(regression(), (10, 11)), verbose=0, shuffle=False)
    assert isinstance(model.optimizer, keras.optimizers.SGD)
    assert_same(model.get_weights(), plain.get_weights())


def test_with_accumulation_shares_everything_and_changes_nothing():
    plain = keras.applications.MobileNet((32, 32, 3), alpha=0.25, weights=None, classes=2)
    kind = type(plain)
    model = with_accumulation(plain)
    model.compile("sgd", "mse", accumulation_steps=2)
    assert isinstance(model, kind) and isinstance(model, AccumulationMixin)
    assert type(plain) is kind and not plain.compiled
    assert with_accumulation(model) is model
    back = without_accumulation(model)
    assert type(back) is kind and isinstance(back.optimizer, keras.optimizers.SGD)
    model.train_on_batch(np.ones((2, 32, 32, 3)), np.ones((2, 2)))
    for other in (model, back):
        assert list(map(id, other.weights)) == list(map(id, plain.weights))
        assert other.layers == plain.layers


def test_without_accumulation_keeps_a_subclasss_own_code():
    model = Subclassed()
    x, _ = regression()
    expected = model(x)
    plain = without_accumulation(model)
    assert not isinstance(plain, AccumulationMixin)
    assert_same([plain(x)], [expected])
    assert type(with_accumulation(plain)) is Subclassed


def test_a_model_that_was_compiled_with_the_wrapper_gains_the_weighting():
    reference = train_reference(mlp, regression(), loss="mse")
    keras.utils.set_random_seed(0)
    plain = mlp()
    plain.compile(AccumulatingOptimizer(sgd(), 3), "mse")
    model = with_accumulation(plain)
    model.fit(dataset(regression(), (5, 1, 4, 3, 6, 2)), verbose=0, shuffle=False)
    assert_matches(model, reference)


def test_samples_per_update(strategy):
    data = regression(84)
    reference = train_reference(mlp, data, ((36,), (36,), (12,)), loss="mse")
    with scope(strategy):
        keras.utils.set_random_seed(0)
        model = with_accumulation(mlp())
        model.compile(sgd(), "mse", samples_per_update=32)
    model.fit(*data, batch_size=12, shuffle=False, verbose=0)
    assert_matches(model, reference)


class Spy(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.seen = []

    def note(self, *_):
        self.seen.append(int(self.model.optimizer.iterations.numpy()))

    on_test_begin = on_epoch_end = note


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize(
    ("partial_window", "seen", "total"), [("flush", [3, 3, 6, 6], 6), ("carry", [2, 2, 5, 5], 5)]
)
@pytest.mark.tensorflow
def test_the_end_of_an_epoch_of_unknown_length(partial_window, seen, total):
    data, spy = regression(20), Spy()
    batches = dataset(data, [2] * 10).filter(lambda *_: True)
    assert batches.cardinality() == tf.data.UNKNOWN_CARDINALITY
    model = with_accumulation(mlp())
    model.compile("sgd", "mse", accumulation_steps=4, partial_window=partial_window)
    model.fit(batches, None, None, 2, 0, [spy], validation_data=data, shuffle=False)
    assert (spy.seen, int(model.optimizer.iterations)) == (seen, total)


def test_an_epoch_shorter_than_the_window_trains_and_logs_the_true_loss(strategy):
    data, loss = regression(12), keras.losses.MeanSquaredError(reduction="sum")

    def optimizer():
        return keras.optimizers.SGD(0.01, use_ema=True)

    reference = train_reference(mlp, data, ((12,),), optimizer, {"epochs": 2}, loss=loss)
    with scope(strategy):
        keras.utils.set_random_seed(0)
        model = with_accumulation(mlp())
        model.compile(optimizer(), loss, accumulation_steps=8)
    model.fit(*data, batch_size=4, epochs=2, shuffle=False, verbose=0)
    assert_matches(model, reference)


def test_freezing_and_unfreezing():
    data = regression()

    def train(model, batch_size, **options):
        for trainable in (False, True):
            model.layers[0].trainable = trainable
            model.compile("adam", "mse", **options)
            model.fit(*data, batch_size=batch_size, shuffle=False, verbose=0)
        return model.get_weights()

    plain = mlp()
    model = with_accumulation(mlp())
    model.set_weights(plain.get_weights())
    assert_close(train(model, 4, accumulation_steps=2), train(plain, 8))


def test_fit_goes_on_after_an_interruption():
    def interrupt(batch, logs):
        if batch == 1:
            raise KeyboardInterrupt

    data = regression()
    reference = train_reference(mlp, data, loss="mse")
    keras.utils.set_random_seed(0)
    model = with_accumulation(mlp())
    model.compile(sgd(), "mse", accumulation_steps=3)
    batches = dataset(data, (5, 1, 4, 3, 6, 2))
    stop = keras.callbacks.LambdaCallback(on_train_batch_begin=interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(batches, callbacks=[stop], verbose=0, shuffle=False)
    with pytest.warns(UserWarning, match="still holds 1 micro-batches.*reset"):
        model.fit(batches.skip(1), verbose=0, shuffle=False)
    assert_matches(model, reference, logs=False)
