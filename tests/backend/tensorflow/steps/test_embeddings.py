"""`embedding_gradient`, against stock Keras as it is, with its sparse gradients."""

import keras
import pytest
from keras import optimizers
from reference import assert_matches, dataset, error, scope, tagger, tokens

from keras_accum import AccumulatingOptimizer, accumulate, explain

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
DIFFERING = {
    "adam": lambda: optimizers.Adam(0.01),
    "rmsprop": lambda: optimizers.RMSprop(0.01),
    "adagrad": lambda: optimizers.Adagrad(0.1, 1e-3),
    "clipnorm": lambda: optimizers.SGD(0.1, clipnorm=0.01),
    "global_clipnorm": lambda: optimizers.SGD(0.1, global_clipnorm=0.01),
    "loss scale": lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.01), 16.0),
}


def trained(optimizer, strategy=None, run_eagerly=False, **options):
    with scope(strategy):
        keras.utils.set_random_seed(0)
        model = tagger()
        model.compile(optimizer(), LOSS, run_eagerly=run_eagerly)
    vars(model)["start"] = model.get_weights()
    accumulate(model, **options) if options else None
    model.fit(dataset(tokens(), (10, 11)), verbose=0, shuffle=False)
    return model


@pytest.mark.each_value
@pytest.mark.slow_on_two
@pytest.mark.parametrize("name", DIFFERING)
def test_sparse_is_stock_keras(name, strategy, caplog):
    options = {"micro_batch_size": 3, "embedding_gradient": "sparse"}
    model = trained(DIFFERING[name], strategy, **options)
    assert_matches(model, trained(DIFFERING[name], run_eagerly=True))
    assert not caplog.text
    assert name not in ("adam", "loss scale") or not explain(model, *tokens()).whole


def test_sparse_goes_with_the_wrappers_options():
    def wrapped():
        return AccumulatingOptimizer("sgd", 1, track_norm=True, adaptive_clip=0.01)

    sparse, summed = (
        trained(wrapped, micro_batch_size=3, embedding_gradient=way) for way in ("sparse", "summed")
    )
    assert error(sparse.get_weights(), summed.get_weights(), summed.start) <= 1e-4
    assert float(sparse.optimizer.gradient_norm) == pytest.approx(
        float(summed.optimizer.gradient_norm)
    )


@pytest.mark.each_value
@pytest.mark.parametrize(
    ("optimizer", "options", "notices"),
    [
        (optimizers.Adam, {"micro_batch_size": 3}, 1),
        (DIFFERING["clipnorm"], {"accumulation_steps": 2}, 1),
        (optimizers.Adam, {"micro_batch_size": 3, "embedding_gradient": "summed"}, 0),
        (lambda: optimizers.SGD(momentum=0.9), {"micro_batch_size": 3}, 0),
    ],
)
def test_one_notice_where_summing_makes_a_difference(optimizer, options, notices, caplog):
    trained(optimizer, **options)
    assert caplog.text.count('embedding_gradient="sparse"') == notices


def test_sparse_warns_on_the_plain_loop():
    with pytest.warns(UserWarning, match="needs a plan"):
        trained(optimizers.Adam, run_eagerly=True, micro_batch_size=3, embedding_gradient="sparse")
