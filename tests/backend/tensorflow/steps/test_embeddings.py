"""An embedding's gradient reaches the optimizer as stock Keras hands it over."""

import keras
import pytest
from keras import optimizers
from reference import assert_matches, dataset, error, has_held, scope, tagger, tokens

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
    sizes = (4, 6, 8, 3) if "accumulation_steps" in options else (10, 11)
    model.fit(dataset(tokens(), sizes), verbose=0, shuffle=False)
    return model


@pytest.mark.each_value
@pytest.mark.slow_on_two
@pytest.mark.parametrize("size", [{"micro_batch_size": 3}, {"accumulation_steps": 2}], ids=str)
@pytest.mark.parametrize("name", DIFFERING)
def test_it_is_stock_keras_with_no_option(name, size, strategy, caplog):
    model = trained(DIFFERING[name], strategy, **size)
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
    ("optimizer", "options", "is_held"),
    [
        (optimizers.Adam, {}, True),
        (optimizers.Adam, {"embedding_gradient": "summed"}, False),
        (lambda: optimizers.SGD(momentum=0.9), {}, False),
    ],
)
def test_a_window_is_held_only_where_summing_makes_a_difference(optimizer, options, is_held):
    assert has_held(trained(optimizer, accumulation_steps=2, **options)) == is_held
