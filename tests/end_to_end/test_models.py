"""Split mode on models as users write them, against stock Keras on the large batch."""

import pathlib

import keras
import models
import numpy as np
import pytest
from keras import layers, ops
from reference import (
    MIXED,
    assert_close,
    assert_same,
    assert_same_model,
    dataset,
    fitted,
    needs_tensorflow,
    reference_of,
    regression,
    rng,
    scope,
    sgd,
    state_of,
    take,
    tf,
)

from keras_accum import AccumulationMixin, explain, with_accumulation

ALL = [*models.OWN_STEPS, *models.STOCK_STEPS]


def each(classes, quick=None):
    slow = [] if quick is None else [cls for cls in classes if cls not in quick]
    return [
        pytest.param(cls, id=cls.__name__, marks=[pytest.mark.slow] * (cls in slow))
        for cls in classes
    ]


def plan_of(model):
    data = take(model.data(), 0, 10)
    return explain(model, *(data if isinstance(data, tuple) else [data]))


@pytest.mark.parametrize("cls", each(ALL))
@pytest.mark.each_value
@pytest.mark.always
def test_on_one_device(cls):
    model = fitted(cls, micro_batch_size=3)
    assert_same_model(model, reference_of(cls))
    assert bool(plan_of(model).whole) == (cls in models.MIX_ROWS)


@pytest.mark.parametrize("cls", each(ALL, quick=(models.SimClr, models.Experts)))
@pytest.mark.each_value
def test_no_plan_takes_more_memory_than_the_unsplit_step(cls):
    """With enough rows for the activations to outweigh a plan's few counters."""
    if cls is models.Texts:
        pytest.skip("Its ragged data cannot be repeated in this way.")
    rows = take(cls.data(), 0, 16)
    data = keras.tree.map_structure(lambda array: np.concatenate([array] * 64), rows)
    model = cls()
    model.compile(**cls.arguments())
    plan = explain(model, *(data if isinstance(data, tuple) else [data]), micro_batch_size=16)
    assert plan.peak <= plan.unsplit_peak, plan


ON_TWO = models.Gan, models.SimClr, models.Dino, models.ForReplicas, models.BatchMetrics


@pytest.mark.parametrize("cls", each(ALL, quick=ON_TWO))
def test_on_two_replicas(cls, mirrored):
    assert_same_model(fitted(cls, strategy=mirrored, micro_batch_size=2), reference_of(cls))


COMPILABLE = [cls for cls in ALL if cls not in (*models.DRAW, models.Texts, models.Ctc)]
SIZED_BY_DATA = (models.LabelledOnly, models.Experts, models.Detector)


@pytest.mark.parametrize("cls", each(COMPILABLE, quick=(models.SharpnessAware, models.MaskedMean)))
@pytest.mark.tensorflow
def test_under_xla(cls, caplog):
    assert_same_model(fitted(cls, micro_batch_size=3, jit_compile=True), reference_of(cls))
    assert ("without XLA" in caplog.text) == (cls in SIZED_BY_DATA)


@pytest.mark.parametrize("sizes", [(1, 2, 18), (20, 1)], ids=str)
@pytest.mark.slow_on_two
@pytest.mark.tensorflow
def test_one_row_and_a_replica_without_any(sizes, strategy):
    model = fitted(models.Gan, sizes=sizes, strategy=strategy, micro_batch_size=4)
    assert_same_model(model, fitted(models.Gan, sizes=sizes))


@pytest.mark.parametrize(
    ("cls", "loops"), [(models.Own, 1), (models.MaskedMean, 2), (models.Gan, 2)]
)
def test_the_number_of_loops(cls, loops):
    model = with_accumulation(cls())
    model.compile(**cls.arguments(), micro_batch_size=3)
    assert plan_of(model).loops == loops


class Inherits(AccumulationMixin, models.Distiller):
    pass


class Overrides(AccumulationMixin, models.Distiller):
    def train_step(self, *given):  # JAX gives the state too.
        return models.Distiller.train_step(self, *given)

    def compile(self, optimizer, temperature):
        models.Distiller.compile(self, optimizer, temperature)


class CallsSuper(Inherits):
    def train_step(self, *given):
        return super().train_step(*given)


@pytest.mark.parametrize("cls", each([Inherits, Overrides, CallsSuper]))
def test_wherever_the_class_has_its_step(cls):
    model = fitted(cls, micro_batch_size=3)
    assert model.micro_batch_size == 3
    assert_same_model(model, reference_of(models.Distiller))


@pytest.mark.parametrize("cls", each([models.ClippedByHand, models.MaskedMean]))
@pytest.mark.slow_on_two
def test_mixed_float16(cls, strategy):
    if cls is models.ClippedByHand:
        needs_tensorflow()  # On JAX, the reference's own optimizer has no stateful `apply`.
    keras.config.set_dtype_policy("mixed_float16")

    class Wide(cls):
        def call(self, x, training=False):
            return ops.cast(super().call(x, training), "float32")

        def gradients(self, data):
            return models.Own.gradients(self, data)

    assert_same_model(fitted(Wide, strategy=strategy, micro_batch_size=3), fitted(Wide), MIXED)


@pytest.mark.tensorflow
def test_own_test_and_predict_steps(strategy):
    class Centered(models.Own):
        def predict_step(self, data):
            outputs = self(data)
            return {"centered": outputs - ops.mean(outputs, 0), "signs": outputs > 0}

    (x, y), plain = regression(), Centered()
    plain.compile()
    with scope(strategy):
        model = with_accumulation(Centered())
        model.compile(micro_batch_size=3)
    model.set_weights(plain.get_weights())
    options = {"batch_size": 10, "verbose": 0}
    assert_close(*([own.evaluate(x, y, **options)] for own in (model, plain)))
    assert_close(*(own.predict(x, **options).values() for own in (model, plain)))


def test_predicting_for_each_token():
    (texts, _), plain = models.Texts.data(), models.Texts()
    model = with_accumulation(plain)
    model.compile(micro_batch_size=4)
    assert_close([model.predict(texts, verbose=0)], [plain(texts)])


@pytest.mark.parametrize("size", [3, "auto"])
def test_an_input_that_all_rows_share(size, strategy):
    class Conditioned(models.Stock):
        def call(self, inputs):
            return self.net(inputs[0] * inputs[1] * inputs[2])

    def train(strategy=None, **options):
        with scope(strategy):
            keras.utils.set_random_seed(0)
            model = with_accumulation(Conditioned())
            model.compile(sgd(), "mse", **options)
        model.train_on_batch(inputs, y)
        return [*model.get_weights(), model.predict_on_batch(inputs)]

    x, y = regression(12)
    inputs = [x[:1] + 1, x, np.array(2, "float32")]
    keras.utils.set_random_seed(0)
    plain = Conditioned()
    plain.compile(sgd(), "mse")
    tf.function(plain.train_step)((inputs, y))
    assert_close(train(strategy, micro_batch_size=size), [*plain.get_weights(), plain(inputs)])


@pytest.mark.tensorflow
def test_lengths_that_vary_need_no_plan_each():
    traces = []

    class Counted(models.MaskedMean):
        def train_step(self, data):
            traces.append(data[0].shape)
            return super().train_step(data)

    def train(**options):
        keras.utils.set_random_seed(0)
        model = with_accumulation(Counted())
        model(np.ones((1, 2)))
        model.compile(sgd(), **options)
        traces.clear()
        for length in range(2, 8):
            ids = rng(length).integers(0, 9, (length + 3, length))
            model.train_on_batch(ids, ids - 1)
        return model.get_weights()

    expected = train(run_eagerly=True)
    assert_close(train(micro_batch_size=4), expected)
    assert len(traces) == 2


def test_steps_per_execution():
    def arguments():
        return {**models.Own.arguments(), "steps_per_execution": 4}

    model = fitted(models.ClippedByHand, arguments=arguments, micro_batch_size=3)
    assert_same_model(model, reference_of(models.ClippedByHand))


@pytest.mark.tensorflow
def test_a_gan_resumes_from_its_weights_file(tmp_path):
    def compiled():
        model = with_accumulation(models.Gan())
        model.compile(**models.Gan.arguments(), micro_batch_size=3)
        model.critic_optimizer.build(model.critic.trainable_weights)
        model.generator_optimizer.build(model.generator.trainable_weights)
        return model

    first = fitted(models.Gan, sizes=(10,), micro_batch_size=3)
    first.save_weights(tmp_path / "gan.weights.h5")
    model = compiled()
    model.load_weights(tmp_path / "gan.weights.h5")
    for ours, theirs in zip(
        model.non_trainable_variables, first.non_trainable_variables, strict=True
    ):
        ours.assign(theirs)  # Keras saves no seeds.
    model.fit(dataset(models.Gan.data()[10:], (11,)), verbose=0, shuffle=False)
    assert_same_model(model, reference_of(models.Gan), logs=False)


@pytest.mark.tensorflow
@pytest.mark.parametrize("xla", [False, True])
def test_every_loop_sees_the_same_masks_and_every_micro_batch_its_own(xla):
    class Twice(models.Own):
        def predict_step(self, data):
            masks = self.net.layers[1](ops.ones((ops.shape(data)[0], 64)), training=True)
            return masks, masks + ops.mean(masks)

    model = with_accumulation(Twice(layers.Dropout(0.5)))
    model.compile(micro_batch_size=2, jit_compile=xla)
    first, second = model.predict(regression(8)[0], batch_size=4, verbose=0)
    for rows in (slice(4), slice(4, 8)):
        assert_close([second[rows]], [first[rows] + first[rows].mean()])
    assert len(np.unique(first, axis=0)) == 8


def test_the_masks_within_a_recurrent_layer_differ_between_micro_batches_and_steps():
    cell = layers.SimpleRNN(64, dropout=0.5, recurrent_dropout=0.5)

    class Noisy(models.Stock):
        def call(self, x):
            return self.net(x, training=True)

    model = with_accumulation(Noisy(body=[cell]))
    model.compile(micro_batch_size=2)
    outputs = model.predict(np.ones((8, 3, 32), "float32"), batch_size=4, verbose=0)
    assert len(np.unique(outputs, axis=0)) == 8


def line_of(words):
    lines = pathlib.Path(__file__).read_text().splitlines()
    return next(i for i, line in enumerate(lines, 1) if line.endswith(f"# {words}"))


def refused(cls, message, error=ValueError, **options):
    model = with_accumulation(cls())
    model.compile(**cls.arguments(), micro_batch_size=3, **options)
    before = state_of(model)
    with pytest.raises(error, match=message) as caught:
        model.fit(*regression(8), batch_size=8, verbose=0)
    assert_same(state_of(model), before)
    return caught


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.tensorflow
@pytest.mark.untraceable
def test_an_own_step_that_cannot_be_traced_runs_whole(eager, caplog):
    class InNumpy(models.Own):
        def objective(self, x, y):
            return super().objective(x, y) * y.numpy().std()  # Needs NumPy.

    def arguments(run_eagerly=eager):
        return {"optimizer": sgd(), "run_eagerly": run_eagerly}

    model = fitted(InNumpy, arguments=arguments, micro_batch_size=3)
    assert_same_model(model, fitted(InNumpy, arguments=lambda: arguments(True)))
    assert caplog.text.count(f"test_models.py, line {line_of('Needs NumPy.')}") == 1


@pytest.mark.parametrize("rows", [8, "x.shape[0]"])
def test_an_own_step_that_holds_the_number_of_rows(rows):
    class Fixed(models.Own):
        def objective(self, x, y):
            count = x.shape[0] if isinstance(rows, str) else rows
            return super().objective(x + tf.ones((count, 4)), y)

    ours = fitted(Fixed, sizes=(8, 8), micro_batch_size=3)
    assert_same_model(ours, fitted(Fixed, sizes=(8, 8)))


def test_an_error_as_the_step_runs_points_at_the_users_line():
    class OutOfRange(models.Own):
        def objective(self, x, y):
            picked = tf.gather(x, tf.fill(tf.shape(x), 9), batch_dims=1)  # Out of range.
            return super().objective(picked, y)

    message = rf'test_models.py", line {line_of("Out of range.")}'
    refused(OutOfRange, message, tf.errors.InvalidArgumentError)


def test_a_mistake_in_the_step_is_raised_as_it_is():
    class Mistaken(models.Own):
        def objective(self, x, y):
            return {}["missing"]  # Mistaken.

    caught = refused(Mistaken, "missing", KeyError)
    assert line_of("Mistaken.") in [entry.lineno + 1 for entry in caught.traceback]


@pytest.mark.tensorflow
def test_a_stateful_recurrent_layer_is_refused():
    body = [keras.Input((2, 2), batch_size=8), layers.GRU(2, stateful=True, name="memory")]
    model = with_accumulation(keras.Sequential(body))
    with pytest.raises(ValueError, match=r"'memory' is stateful.*initial_state"):
        model.compile("sgd", "mse", micro_batch_size=4)
        model.train_on_batch(np.ones((8, 2, 2)), np.ones((8, 2)))


@pytest.mark.parametrize("option", [{"micro_batch_size": 3}, {"accumulation_steps": 1}], ids=str)
def test_a_class_without_call_builds_in_its_step_on_replicas_too(option, mirrored):
    class Lazy(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2, kernel_initializer="ones")

        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(y=data[1], y_pred=self.dense(data[0]))
            self.optimizer.apply(tape.gradient(loss, self.dense.weights), self.dense.weights)
            return self.compute_metrics(*data[:2], self.dense(data[0]))

    def train(strategy=None, **options):
        with scope(strategy):
            model = with_accumulation(Lazy())
            model.compile(sgd(), "mse", metrics=["mae"], **options)
        model.fit(dataset(regression(), (10, 11)), verbose=0, shuffle=False)
        return model.dense.get_weights()

    assert_close(train(mirrored, **option), train())
