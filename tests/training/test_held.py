"""Held windows: across steps, any step that has a plan gives the large batch's model."""

import logging

import keras
import models
import numpy as np
import pytest
from keras import layers, ops
from portable import differentiate, stateful
from reference import (
    FLOAT32,
    MIXED,
    Batches,
    across,
    assert_close,
    assert_same,
    assert_same_model,
    cut,
    dataset,
    error,
    feed,
    fitted,
    has_held,
    holder_of,
    reference_of,
    regression,
    rng,
    scope,
    sgd,
    tf,
    tokens,
)

import keras_accum
from keras_accum import AccumulatingOptimizer, accumulate, explain, verify

SIZES = (5, 1, 4, 3, 6, 2)


def ready(cls=models.BarlowTwins, **options):
    keras.utils.set_random_seed(0)
    model = cls()
    if not model.built:
        model(cls.data()[0][:2])
    model.compile(**cls.arguments())
    vars(model)["start"] = model.get_weights()
    return accumulate(model, **options or {"accumulation_steps": 3})


def batches(cls=models.BarlowTwins):
    return cut(cls.data(), SIZES)


@pytest.mark.parametrize("cls", [*models.OWN_STEPS, *models.STOCK_STEPS])
@pytest.mark.always_on_one
@pytest.mark.slow_on_two
def test_every_step_is_exact(cls, strategy, caplog):
    model = across(cls, strategy=strategy)
    assert_same_model(model, reference_of(cls))
    assert has_held(model) or cls is models.Ctc
    assert not caplog.text


@pytest.mark.parametrize("cls", [models.MaskedMean, models.Dino, models.BarlowTwins])
@pytest.mark.tensorflow
def test_under_xla(cls):
    assert_same_model(across(cls, jit_compile=True), fitted(cls, jit_compile=True))


class Dice(models.Stock):
    @staticmethod
    def arguments():
        return {"optimizer": sgd(), "loss": lambda y, y_pred: 1 - models.dice(y, y_pred)}


@pytest.mark.slow_on_two
def test_mixed_precision(strategy):
    keras.config.set_dtype_policy("mixed_float16")
    assert_same_model(across(Dice, strategy=strategy), fitted(Dice), MIXED)


@pytest.mark.parametrize("steps", [2, 4])
def test_steps_per_execution(steps, strategy):
    arguments = lambda: {**Dice.arguments(), "steps_per_execution": steps}  # noqa: E731
    assert_same_model(across(Dice, strategy=strategy, arguments=arguments), fitted(Dice))


def test_samples_per_update(strategy):
    assert_same_model(across(Dice, strategy=strategy, samples_per_update=10), fitted(Dice))


@pytest.mark.slow_on_two
def test_exact_batch_normalization(strategy):
    norm = layers.BatchNormalization
    ours = across(models.Stock, norm, strategy=strategy)
    assert_same_model(ours, fitted(models.Stock, norm))


def test_sparse_embedding_gradients():
    def arguments():
        return {"optimizer": keras.optimizers.Adam(0.01)}

    ours = across(models.LossOnTheSpot, arguments=arguments)
    assert_same_model(ours, fitted(models.LossOnTheSpot, arguments=arguments))


def test_the_window_keeps_its_members():
    model, parts = ready(), batches()
    optimizer, start = model.optimizer, model.get_weights()
    logs = feed(model, parts[:2])
    assert optimizer.pending_steps == 2 and not optimizer.has_updated
    assert_same(model.get_weights(), start)
    logs += feed(model, parts[2:3])
    assert optimizer.pending_steps == 0 and optimizer.has_updated and optimizer.iterations == 1
    logs += feed(model, parts[:1])
    assert not optimizer.has_updated
    assert [bool(np.isnan(own["tracked"])) for own in logs] == [True, True, False, False]
    optimizer.reset()
    feed(model, parts[3:5])
    optimizer.flush()
    assert optimizer.pending_steps == 0 and optimizer.has_updated
    assert_same_model(model, fitted(models.BarlowTwins, sizes=(10, 9)), logs=False)


@pytest.mark.parametrize(("partial", "sizes"), [("flush", (13, 8) * 2), ("carry", (13, 14, 15))])
def test_a_short_last_window_with_validation_in_between(partial, sizes):
    model, data = ready(Dice, accumulation_steps=4, partial_window=partial), Dice.data()
    model.fit(dataset(data, SIZES), epochs=2, validation_data=data, shuffle=False, verbose=0)
    twice = tuple(np.concatenate([part, part]) for part in data)
    assert_same_model(model, fitted(Dice, sizes=sizes, data=twice), logs=False)


def test_a_scheduler_changes_the_window():
    model, data = ready(Dice), Dice.data()
    scheduler = keras_accum.callbacks.AccumulationScheduler({0: 3, 1: 6})
    model.fit(dataset(data, SIZES), epochs=2, callbacks=[scheduler], shuffle=False, verbose=0)
    twice = tuple(np.concatenate([part, part]) for part in data)
    assert_same_model(model, fitted(Dice, sizes=(10, 11, 21), data=twice), logs=False)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_refilled_array_does_not_change_what_is_held(by_hand):
    (x, y), model = regression(24), ready(Dice)

    def refilling():
        buffers = np.empty_like(x[:4]), np.empty_like(y[:4])
        for start in range(0, 24, 4):
            buffers[0][:], buffers[1][:] = x[start : start + 4], y[start : start + 4]
            yield buffers

    if by_hand:
        feed(model, refilling())
    else:
        model.fit(refilling(), steps_per_epoch=6, shuffle=False, verbose=0)
    assert_same_model(model, fitted(Dice, sizes=(12, 12), data=(x, y)), logs=False)


def cox(y, risk):
    at_risk = ops.cast(y[None, :, 0] >= y[:, None, 0], "float32")
    return ops.mean(ops.log(at_risk @ ops.exp(risk)) - risk)


def contrast(y, z):
    return -ops.mean(ops.diagonal(ops.log_softmax(z @ ops.transpose(y))))


def attending():
    patches = keras.Input((None, 3))
    weights = layers.Softmax(axis=1)(layers.Dense(1, use_bias=False)(patches))
    return keras.Model(patches, layers.Dense(1)(ops.sum(weights * layers.Dense(4)(patches), 1)))


class OneBag(keras.Model):
    """Written for one patient at a time, whose patches are its rows."""

    def __init__(self):
        super().__init__()
        self.score, self.head = layers.Dense(1, use_bias=False), layers.Dense(1)

    def call(self, patches):
        patches = patches[0] if len(patches.shape) == 3 else patches
        weights = ops.softmax(self.score(patches), axis=0)
        return self.head(ops.sum(weights * ops.tanh(patches), axis=0, keepdims=True))


def sequential(shape, *body, **kwargs):
    return lambda: keras.Sequential([keras.Input(shape, **kwargs), *(make() for make in body)])


def normal(seed, *shape):
    return rng(seed).normal(size=shape).astype("float32")


def head():
    return layers.Dense(2)


class Bagged(layers.Layer):
    def call(self, ids):
        return tf.reduce_mean(tf.sin(tf.cast(ids, "float32"))[..., None] * [1.0, 2.0], 1)


class Neighbours(keras.Model):
    """Each node hears one other node of its graph. All tensors have one entry for each node."""

    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(1)

    def call(self, inputs):
        return self.dense(inputs[0] * ops.take(inputs[0], inputs[1], axis=0))


def neighbours(i):
    return (normal(i, 4, 3), rng(i).integers(0, 4, 4).astype("int32")), normal(i + 9, 4, 1)


UNSTACKABLE = {
    "bags": (attending, cox, lambda i: (normal(i, 1, 3 + i, 3), normal(i + 9, 1, 1))),
    "squeezed bags": (OneBag, cox, lambda i: (normal(i, 1, 3 + i, 3), normal(i + 9, 1, 1))),
    "bare bags": (OneBag, cox, lambda i: (normal(i, 3 + i, 3), normal(i + 9, 1, 1))),
    "images": (
        sequential((None, None, 2), lambda: layers.Conv2D(3, 2), layers.GlobalMaxPooling2D, head),
        contrast,
        lambda i: (normal(i, 2 + i % 2, 3 + i, 9 - i, 2), normal(i + 9, 2 + i % 2, 2)),
    ),
    "sequences": (
        sequential((None, 2), lambda: layers.GRU(3), head),
        contrast,
        lambda i: (normal(i, 3, 2 + i, 2), normal(i + 9, 3, 2)),
    ),
    "ragged": (
        sequential((None,), Bagged, head, ragged=True, dtype="int32"),
        contrast,
        lambda i: (tf.ragged.constant([[i, 1], [2] * (i + 1)]), normal(i + 9, 2, 2)),
    ),
    "sparse": (
        sequential((4,), head, sparse=True),
        contrast,
        lambda i: (tf.sparse.from_dense(np.maximum(normal(i, 3, 4), 0)), normal(i + 9, 3, 2)),
    ),
    "bags whose labels agree": (
        OneBag,
        "mse",
        lambda i: (normal(i, 3 + i, 3), np.ones((1, 1), "float32")),
    ),
    "graphs with a mean loss": (models.Graphs, "mse", lambda i: models.graphs(6)[i]),
    "one index for each node": (Neighbours, "mse", neighbours),
    "graphs": (models.Graphs, cox, lambda i: models.graphs(6)[i]),
}


def by_hand(make, loss, parts, steps):
    """The model on each batch, and the loss on all outputs together."""
    keras.utils.set_random_seed(0)
    model = make()
    model(parts[0][0])
    model.compile(sgd())
    model.optimizer.build(model.trainable_weights)
    start = model.get_weights()
    for at in range(0, len(parts), steps):
        xs, ys = zip(*parts[at : at + steps], strict=True)
        # Op by op, JAX would compile each one for each shape.
        _, gradients = differentiate(
            model, lambda xs=xs, ys=ys: loss(ys, list(map(model, xs))), jit=True
        )
        model.optimizer.apply(gradients, model.trainable_weights)
    return model.get_weights(), start


def compiled(make, loss, parts, strategy=None, **arguments):
    with scope(strategy):
        keras.utils.set_random_seed(0)
        model = make()
        model(parts[0][0])
        model.compile(sgd(), loss, **arguments)
        return accumulate(model, accumulation_steps=4)


@pytest.mark.parametrize("name", UNSTACKABLE)
@pytest.mark.each_value
def test_batches_that_cannot_be_stacked(name):
    make, loss, batch = UNSTACKABLE[name]
    parts = list(map(batch, range(6)))
    model, loss = compiled(make, loss, parts), models.mse if loss == "mse" else loss
    assert bool(verify(model, parts[:4])) == (name in ("ragged", "sparse"))
    feed(model, parts)
    model.optimizer.flush()
    expected = by_hand(make, lambda *own: loss(*(ops.concatenate(t) for t in own)), parts, 4)
    assert error(model.get_weights(), *expected) <= FLOAT32


@pytest.mark.parametrize("name", ["bags", "images"])
@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.slow_on_two
def test_a_generator_of_batches_that_cannot_be_stacked(name, xla, strategy):
    make, loss, batch = UNSTACKABLE[name]
    parts = list(map(batch, range(6)))
    model = compiled(make, loss, parts, strategy, jit_compile=xla and not strategy)
    # Under a strategy, Keras uses up a generator's first batches to build the model.
    model.fit(
        Batches(parts) if strategy else (part for part in parts),
        steps_per_epoch=6,
        shuffle=False,
        verbose=0,
    )
    expected = by_hand(make, lambda *own: loss(*(ops.concatenate(t) for t in own)), parts, 4)
    assert error(model.get_weights(), *expected) <= FLOAT32


@pytest.mark.parametrize("loss", [models.dice, models.mse])
@pytest.mark.tensorflow
def test_sums_and_counts_run_over_the_positions_that_exist(loss):
    make = sequential((None, 2), head)
    parts = [(normal(i, 2, 2 + i, 2), normal(i + 9, 2, 2 + i, 2)) for i in range(4)]
    model = compiled(make, loss, parts)
    model.fit((part for part in parts), steps_per_epoch=4, shuffle=False, verbose=0)

    def flat(tensors):
        return ops.concatenate([ops.reshape(t, [-1]) for t in tensors])

    expected = by_hand(make, lambda *own: loss(*map(flat, own)), parts, 4)
    assert error(model.get_weights(), *expected) <= FLOAT32


def test_a_step_that_needs_its_batches_stacked_says_so():
    def loss(y, y_pred):
        return models.mse(y, ops.sort(y_pred, axis=0))

    parts = [(normal(i, 2, 2 + i, 2), normal(i + 9, 2, 2 + i, 2)) for i in range(4)]
    model = compiled(sequential((None, 2), head), loss, parts)
    with pytest.raises(Exception, match=r"(?s)(stacked|one length).*reset"):
        feed(model, parts)
    assert model.optimizer.pending_steps == 3


class OwnGraphs(models.Graphs):
    def train_step(self, *given):
        return super().train_step(*given)


def test_an_own_step_cannot_take_graphs_apart():
    parts = models.graphs(4)
    model = compiled(OwnGraphs, "mse", parts)
    with pytest.raises(ValueError, match=r"whole of its own.*hold_batches=False"):
        feed(model, parts)
    assert int(model.optimizer.iterations) == 0


class Checked(models.Dino):
    """Fails before its update on a target of 99, and after it on one of 98."""

    def objective(self, x, y):
        loss = super().objective(x, y)
        with tf.control_dependencies([tf.debugging.assert_none_equal(y + 0 * loss, 99.0)]):
            return tf.identity(loss)


def test_a_failure_drops_only_the_batch_that_closed_the_window():
    model, parts = ready(Checked), batches(Checked)
    feed(model, parts[:2])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"reset\(\)"):
        model.train_on_batch(parts[2][0], 0 * parts[2][1] + 99)
    assert model.optimizer.pending_steps == 2
    feed(model, parts[2:])
    assert_same_model(model, fitted(Checked), logs=False)


@pytest.mark.parametrize("is_after", [False, True])
def test_an_interruption_applies_no_batch_twice(is_after):
    model, parts = ready(), batches()
    feed(model, parts[:2])
    function = holder_of(model).plan.__self__._plans
    for_window = function.for_window

    def interrupted(*args):
        del function.for_window
        planned = for_window(*args)

        def run():
            if is_after:
                planned.run()
            raise KeyboardInterrupt

        return planned._replace(run=run)

    function.for_window = interrupted
    with pytest.raises(KeyboardInterrupt):
        feed(model, parts[2:3])
    assert model.optimizer.pending_steps == (0 if is_after else 2)
    feed(model, parts[2 + is_after :])
    assert_same_model(model, fitted(models.BarlowTwins), logs=False)


@keras.saving.register_keras_serializable("tests")
def overlap(y, y_pred):
    return 1 - models.dice(y, y_pred)


@pytest.mark.parametrize("kind", ["keras", "weights.h5", "checkpoint"])
@pytest.mark.each_value
def test_held_batches_go_into_no_file(kind, tmp_path, caplog):
    def make():
        model = models.net(4, 2)
        model.compile(sgd(), overlap)
        model.optimizer.build(model.weights)
        return accumulate(model, accumulation_steps=3)

    model, loaded, path = make(), make(), str(tmp_path / f"model.{kind}")
    feed(model, batches()[:5])
    if kind == "checkpoint":
        tf.train.Checkpoint(model=model).write(path)
    else:
        (model.save if kind == "keras" else model.save_weights)(path)
    assert not caplog.text
    feed(loaded, batches()[:1])
    if kind == "checkpoint":
        tf.train.Checkpoint(model=loaded).read(path)
    elif kind == "keras":
        loaded = keras.saving.load_model(path)
    else:
        loaded.load_weights(path)
    assert (model.optimizer.pending_steps, loaded.optimizer.pending_steps) == (2, 0)
    assert caplog.text.count("last 2 batches again") == 1
    feed(model, batches()[5:])
    feed(loaded, batches()[3:])
    assert_close(loaded.get_weights(), model.get_weights())


def test_a_window_that_is_loaded_with_sums_finishes_streamed(tmp_path):
    path, model = tmp_path / "model.weights.h5", ready(Dice)
    streamed = ready(Dice, accumulation_steps=3, hold_batches=False)
    feed(streamed, batches()[:2])
    streamed.save_weights(path)
    model.optimizer.build(model.weights)
    model.load_weights(path)
    for each in (model, streamed):
        feed(each, batches()[2:3])
    assert_close(model.get_weights(), streamed.get_weights())
    feed(model, batches()[3:4])
    assert holder_of(model).batches


class Weighing(models.Own):
    @stateful
    def train_step(self, data):
        loss, gradients = self.gradients(data)
        self.optimizer.apply(gradients, self.trainable_weights, weight=2)
        return self.logs(loss)


class Flushing(models.Own):
    @stateful
    def train_step(self, data):
        logs = super().train_step(data)
        self.optimizer.flush()
        return logs


class Summing(models.Own):
    @staticmethod
    def arguments():
        return {"optimizer": AccumulatingOptimizer(sgd(), 3, reduction="sum")}


@pytest.mark.parametrize("cls", [Weighing, Flushing, Summing])
@pytest.mark.each_value
def test_a_step_that_was_written_for_micro_batches_is_streamed(cls):
    model, streamed = (across(cls, **options) for options in ({}, {"hold_batches": False}))
    assert_same(model.get_weights(), streamed.get_weights())
    assert not has_held(model)


def test_the_notice_says_how_much_the_host_holds(caplog):
    caplog.set_level(logging.INFO, "keras_accum")
    feed(ready(), cut(regression(100), [100]))
    assert "3 batches" in caplog.text and "7.2 kB" in caplog.text


@pytest.mark.parametrize("cls", [models.MaskedMean, models.Dino, models.ClippedByHand, Dice])
def test_verify_and_explain_know_of_held_windows(cls):
    model, data = ready(cls), cls.data()
    feed(model, batches(cls)[:1])
    assert verify(model, *data) and model.optimizer.pending_steps == 1
    assert "held" in str(explain(model, *data)) and explain(model, *data).held
    assert not verify(ready(cls, accumulation_steps=3, hold_batches=False), *data)


def test_explain_says_that_a_window_is_streamed():
    found = explain(
        ready(models.LossOnTheSpot, accumulation_steps=3, hold_batches=False), *tokens()
    )
    assert found.held is None and explain(ready(models.Stock), *regression()).held is None


def test_no_log_is_made_up_and_early_stopping_keeps_trained_weights():
    model, seen = ready(Dice, accumulation_steps=9, partial_window="carry"), []
    callbacks = [
        keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(dict(logs))),
        keras.callbacks.EarlyStopping("loss", mode="min", restore_best_weights=True),
    ]
    with pytest.warns(UserWarning, match="not available"):
        model.fit(
            dataset(Dice.data(), SIZES), epochs=3, callbacks=callbacks, verbose=0, shuffle=False
        )
    assert seen[:8] == [{}] * 8 and seen[8]["loss"] > 0
    assert error(model.get_weights(), model.start, [0 * w for w in model.start]) > 0


def test_the_validation_loss_is_that_of_the_large_batches(strategy):
    def trained(sizes, strategy=None, **options):
        with scope(strategy):
            keras.utils.set_random_seed(0)
            model = models.net(4, 2)
            model.compile(sgd(), contrast)
        model, data = (
            accumulate(model, **options) if options else model,
            dataset(regression(), sizes),
        )
        model.fit(data, validation_data=data, shuffle=False, verbose=0)
        return [*model.history.history.values(), model.evaluate(data, verbose=0)]

    assert_close(trained(SIZES, strategy, accumulation_steps=4), trained((13, 8)), 1e-4)


@pytest.mark.filterwarnings("ignore:.*will therefore destroy")
@pytest.mark.parametrize("wrap", [layers.TimeDistributed, lambda layer: layer])
@pytest.mark.each_value
def test_masked_sequences_of_different_lengths_are_the_padded_batch(wrap):
    def make():
        ids = keras.Input((None,), dtype="int32")
        tokens = wrap(layers.Dense(2))(layers.Embedding(9, 4, mask_zero=True)(ids))
        return keras.Model(ids, ops.sum(tokens * ops.cast(ids > 0, "float32")[..., None], 1))

    ids, y = tokens(12)[0], regression(12)[1]
    ids[:4, 3:] = 0
    parts = [(ids[:4, :3], y[:4]), (ids[4:], y[4:])]
    model, reference = compiled(make, contrast, parts), compiled(make, contrast, parts)
    start = model.get_weights()
    feed(model, parts)
    model.optimizer.flush()
    accumulate(reference).train_on_batch(ids, y)
    assert error(model.get_weights(), reference.get_weights(), start) <= FLOAT32
