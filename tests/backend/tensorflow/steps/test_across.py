"""Across steps with a step of the user's own, the diagnosis, and counting what a batch holds."""

import functools
import warnings

import expressions
import keras
import models
import numpy as np
import pytest
import stock
import tensorflow as tf
from keras import layers, ops
from models import Graphs, graphs
from reference import (
    FLOAT32,
    MIXED,
    assert_close,
    assert_same_model,
    cut,
    dataset,
    fitted,
    mlp,
    regression,
    scope,
    sgd,
    tokens,
    with_statistics,
)

from keras_accum import AccumulatingOptimizer, verify, with_accumulation
from keras_accum.backend.tensorflow.runtime import keras_on_tf

SIZES = (5, 1, 4, 3, 6, 2)


def across(cls, *parts, sizes=SIZES, **options):
    sized = {} if "samples_per_update" in options else {"accumulation_steps": 3}
    return fitted(cls, *parts, sizes=sizes, **sized, **options)


def check(cls, tolerance=FLOAT32, reference=None, **options):
    """A step of the user's own logs what it sees of each micro-batch."""
    model = across(cls, **options)
    assert_same_model(model, fitted(reference or cls), tolerance, logs=False)
    return model


@pytest.mark.parametrize("cls", [models.Own, models.Distiller])
@pytest.mark.slow_on_two
def test_an_own_step_is_weighed_by_its_rows(cls, strategy):
    check(cls, strategy=strategy)


def test_samples_per_update(strategy):
    check(models.Own, strategy=strategy, samples_per_update=10)


def test_under_xla():
    check(models.Own, jit_compile=True)


class Summed(models.Own):
    def objective(self, x, y):
        return 0.1 * ops.sum(ops.square(y - self(x)))


def test_an_own_sum_is_summed(strategy):
    check(Summed, strategy=strategy)


class WithStatistics(models.Own):
    def __init__(self):
        super().__init__()
        self.norm = with_statistics()

    def objective(self, x, y):
        return super().objective(x, y) + models.mse(y, self.norm(x, training=True))


def test_an_own_step_pools_its_statistics(strategy):
    check(WithStatistics, strategy=strategy)


@pytest.mark.slow_on_two
def test_an_own_step_scales_its_loss(strategy):
    class Wide(models.Own):
        def call(self, x, training=False):
            return ops.cast(self.net(x), "float32")

    keras.config.set_dtype_policy("mixed_float16")
    assert float(check(Wide, MIXED, strategy=strategy).optimizer.loss_scale) == 2**15


class Tagger(models.MaskedMean):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
        self.update(tape.gradient(loss, self.weights), data)
        return {"loss": loss}

    def update(self, gradients, data):
        self.optimizer.apply([tf.convert_to_tensor(g) for g in gradients], self.weights)


def count_tokens(_, data):
    return ops.sum(ops.cast(data[1] >= 0, "int32"))


def test_a_weight_that_the_step_passes_wins(strategy):
    class Weighing(Tagger):
        def update(self, gradients, data):
            self.optimizer.apply(gradients, self.weights, weight=count_tokens(self, data))

        def count_samples(self, data):
            return 1

    check(Weighing, reference=Tagger, strategy=strategy)


@pytest.mark.parametrize("base", [Tagger, models.MaskedMean, models.LossOnTheSpot])
@pytest.mark.slow_on_two
def test_count_samples_makes_a_mean_over_tokens_exact(base, strategy):
    check(type("Counting", (base,), {"count_samples": count_tokens}), strategy=strategy)


@pytest.mark.slow_on_two
def test_a_budget_of_tokens(strategy):
    cls = type("Counting", (models.MaskedMean,), {"count_samples": count_tokens})
    counts = [int((labels >= 0).sum()) for _, labels in cut(tokens(), (3,) * 7)]
    windows, held, rows = [], 0, 0
    for count in counts:
        held, rows = held + count, rows + 3
        if held >= 20:
            windows, held, rows = [*windows, rows], 0, 0
    model = across(cls, sizes=(3,) * 7, strategy=strategy, samples_per_update=20)
    assert_same_model(model, fitted(cls, sizes=[*windows, *[rows] * bool(rows)]))


class CountedGraphs(Graphs):
    def count_samples(self, data):
        return ops.shape(data[1])[0]


@pytest.mark.untraceable
@pytest.mark.parametrize("option", [{"samples_per_update": 9}, {"accumulation_steps": 3}], ids=str)
def test_graphs_are_counted_by_count_samples_and_never_by_their_atoms(option):
    def train(cls):
        model = with_accumulation(cls())
        model.compile("sgd", "mse", **option)
        for batch in graphs(9):
            model.train_on_batch(*batch)
        return model

    model = train(CountedGraphs)
    assert int(model.optimizer.iterations) == 3
    assert verify(model, graphs(3))
    if "samples_per_update" in option:
        with pytest.raises(ValueError, match="Override `count_samples`"):
            train(Graphs)
    else:  # Keras's loss knows what it has averaged over.
        assert verify(train(Graphs), graphs(3))


def test_a_shared_input_is_not_counted():
    class Conditioned(models.Stock):
        def call(self, inputs):
            return self.net(inputs[0] * inputs[1])

    (x, y), model = regression(12), with_accumulation(Conditioned())
    model.compile("sgd", "mse", samples_per_update=12)
    for _ in range(2):
        model.train_on_batch([x[:1], x], y)
    assert int(model.optimizer.iterations) == 2


class Teacher(models.Diffusion):
    objective = models.Own.objective

    def train_step(self, data):
        logs, share = models.Own.train_step(self, data), 0.3
        if isinstance(self.optimizer, AccumulatingOptimizer):
            share *= ops.cast(self.optimizer.has_updated, "float32")
        for weight, average in zip(self.net.weights, self.average.weights, strict=True):
            average.assign(average + share * (weight - average))
        return logs


class TeacherInABranch(Teacher):
    def train_step(self, data):
        def follow():
            for weight, average in zip(self.net.weights, self.average.weights, strict=True):
                average.assign(0.7 * average + 0.3 * weight)

        logs = models.Own.train_step(self, data)
        tf.cond(self.optimizer.has_updated, follow, lambda: None)
        return logs


@pytest.mark.parametrize("cls", [Teacher, TeacherInABranch])
@pytest.mark.slow_on_two
def test_a_teacher_that_waits_for_the_update_is_exact_and_draws_no_warning(cls, strategy):
    check(cls, reference=Teacher, strategy=strategy)
    assert_same_model(fitted(cls, strategy=strategy, micro_batch_size=3), fitted(Teacher))


class TwoParts(models.Own):
    """Each part has its own loss and its own wrapper."""

    def __init__(self):
        super().__init__()
        self.other = models.net(4, 2)

    def compile(self, optimizer, steps=None):
        super().compile(optimizer)
        self.other_optimizer = AccumulatingOptimizer(sgd(), steps) if steps else sgd()

    def train_step(self, data):
        for part, optimizer in ((self.net, self.optimizer), (self.other, self.other_optimizer)):
            with tf.GradientTape() as tape:
                loss = models.mse(data[1], part(data[0]))
            optimizer.apply(tape.gradient(loss, part.weights), part.weights)
        return self.logs(loss)


def test_an_epochs_end_finishes_every_wrapper(strategy):
    arguments = functools.partial(lambda **more: {"optimizer": sgd(), **more}, steps=3)
    model = across(TwoParts, sizes=(5, 1, 4, 5, 6), strategy=strategy, arguments=arguments)
    assert_same_model(model, fitted(TwoParts), logs=False)


def diagnosis(cls, *parts):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        model = across(cls, *parts, sizes=(5, 2, 3, 3, 6, 2), hold_batches=False)
    return model, [str(warning.message) for warning in caught if warning.category is UserWarning]


def faults(*rows):
    return [
        pytest.param(*row, id=row[0].__name__, marks=[pytest.mark.slow] * (i % 2))
        for i, row in enumerate(rows)
    ]


@pytest.mark.parametrize(
    ("cls", "words", "source"),
    faults(
        (models.Experts, "multiplied or divided by another", "self.add_loss(3 *"),
        (models.BarlowTwins, "mixes rows", "(z - ops.mean(z, 0))"),
        (models.MaskedMean, "count_samples", "ops.sum(mask)"),
        (models.Detector, "count_samples", "positives = "),
        (models.ClippedByHand, "not linear", "clip_by_global_norm"),
        (models.SkipsOutliers, "not linear", "if loss > 100"),
        (models.SimClr, "mixes rows", "left @ ops.transpose(right)"),
        (models.HardestHalf, "mixes rows", "top_k"),
        (models.Dino, "assigned on every call", "self.center.assign"),
        (models.Diffusion, "has_updated", "average.assign"),
        (models.WithState, "in layer 'spectral_normalization", "return self.net("),
        (models.BatchMetrics, "function of the whole batch", "return 2 * ops.sum"),
        (models.Gan, "not wrapped", "optimizer.apply("),
        (models.Texts, "padding", "GlobalAveragePooling1D"),
    ),
)
@pytest.mark.each_value
def test_a_window_that_can_differ_is_told_once_with_its_line(cls, words, source):
    _, said = diagnosis(cls)
    assert len(set(said)) == len(said)
    with open(models.__file__) as file:
        lines = [f"models.py, line {i}" for i, text in enumerate(file, 1) if source in text]
    found = [text for text in said if words in text and any(line in text for line in lines)]
    assert found and "micro_batch_size" in found[0], said


@pytest.mark.parametrize("cls", [models.Vae, models.Ctc])
def test_no_false_alarm_on_noise_or_loops(cls):
    assert diagnosis(cls)[1] == []


def with_loss(function):
    """Its loss is a function of each row's."""

    class Choosing(models.Own):
        def objective(self, x, y):
            return function(ops.mean(ops.square(self.net(x) - y), 1))

    return Choosing


@pytest.mark.parametrize(
    "function",
    [
        lambda t: tf.where(tf.reduce_mean(t) > 1, tf.reduce_mean(t), 0.0),
        lambda t: tf.cond(tf.reduce_mean(t) > 1, lambda: tf.reduce_mean(t), lambda: 0.0),
        lambda t: tf.reduce_mean(tf.cond(tf.reduce_mean(t) > 1, lambda: t, lambda: t * t)),
        lambda t: tf.reduce_mean(t) * tf.cast(tf.reduce_mean(t) > 1, t.dtype),
        lambda t: tf.maximum(tf.reduce_mean(t), 1.0),
    ],
    ids=["where", "cond", "cond of rows", "factor", "maximum"],
)
def test_a_choice_by_a_mean_over_the_batch_is_warned_of(function):
    _, said = diagnosis(with_loss(function))
    assert any("test_across.py" in text and "micro_batch_size" in text for text in said), said


def test_a_guard_against_a_count_of_zero_is_no_choice():
    def guarded(t):
        rows = tf.cast(tf.shape(t)[0], t.dtype)
        return tf.where(rows > 0, tf.reduce_sum(t) / rows, 0.0)

    assert diagnosis(with_loss(guarded))[1] == []


def analysed(cases, loss="mse", metrics=()):
    """Traces one step, which warns of whatever the diagnosis finds."""

    names = [name for name in expressions.inputs(8) if name not in ("sparse", "ids", "ragged")]
    known = {"layers": layers, "ops": ops, "keras": keras}

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = {name: eval(f"layers.{name}({given})", known) for name, given, _ in cases}
            self.gain = self.add_weight((), "ones")

        def call(self, inputs, training=False):
            scope = {**known, **self.parts, **inputs}
            scope |= {name: scope[name] * self.gain for name in ("x", "seq", "wave", "volume")}
            results = [eval(f"{name}({call}, training=True)", scope) for name, _, call in cases]
            tensors = [t for t in tf.nest.flatten(results) if t.dtype.is_floating]
            means = [ops.mean(ops.reshape(t, (ops.shape(t)[0], -1)), 1)[:, None] for t in tensors]
            return ops.sigmoid(sum(means, scope["x"]))

    model, data = with_accumulation(Net()), expressions.inputs(8)
    model.built = True
    model.compile("sgd", loss, metrics=list(metrics), accumulation_steps=2, batch_norm="pooled")
    return model, {name: tf.constant(data[name]) for name in names}


def trace(model, *data):
    tf.function(model.train_step).get_concrete_function(data)


# The others mix rows, assign on every call, add a sum to the mean, or are too large to trace here.
QUIET = [
    case
    for case in stock.layer_cases()
    if case[0] not in {*stock.MIXING_LAYERS, "Equalization", "MelSpectrogram", "AugMix"}
    and case[0] not in ("RandAugment", "SpectralNormalization")
    and not (case[0] == "ActivityRegularization" and keras_on_tf.activity_losses_are_sums())
]


@pytest.mark.filterwarnings("ignore:Gradients do not exist", "ignore:.*will therefore destroy")
@pytest.mark.parametrize(
    "start", [pytest.param(i, marks=[pytest.mark.slow] * bool(i % 40)) for i in range(0, 130, 10)]
)
def test_no_false_alarm_on_the_layers_of_keras(start):
    model, inputs = analysed(QUIET[start : start + 10])
    model(inputs)
    trace(model, inputs, inputs["y"])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "arguments", "call"), stock.loss_cases())
def test_the_losses_of_keras_warn_only_if_they_couple_rows(name, arguments, call):
    model, inputs = analysed([], eval(f"keras.losses.{name}({arguments})"))
    labels = inputs["label" if "label" in call else "y"]
    if name == "CTC":  # It takes a sequence of logits.
        model = with_accumulation(keras.Sequential([keras.Input((6, 4)), layers.Dense(4)]))
        model.compile("sgd", keras.losses.CTC(), accumulation_steps=2)
        inputs, labels, weights = inputs["seq"], inputs["k"][:, :2], inputs["v"]
    else:
        weights = inputs["v"]
    if name in ("Dice", "Tversky", "Circle"):
        with pytest.warns(UserWarning, match="micro_batch_size"):
            trace(model, inputs, labels, weights if name == "Circle" else None)
    else:
        trace(model, inputs, labels, weights)


def test_no_false_alarm_on_the_metrics_of_keras():
    cases = [
        case for case in stock.metric_cases() if case[2].endswith(", x") and "label" not in case[2]
    ]
    metrics = [eval(f"keras.metrics.{name}({arguments})") for name, arguments, _ in cases]
    model, inputs = analysed([], metrics=metrics)
    trace(model, inputs, ops.cast(inputs["b"], "float32"))


@pytest.mark.untraceable
def test_a_step_that_cannot_be_analysed_says_so_and_trains(caplog):
    class InNumpy(models.Own):
        def objective(self, x, y):
            return super().objective(tf.constant(x.numpy()), y)

    def arguments():
        return {"optimizer": sgd(), "run_eagerly": True}

    model = across(InNumpy, arguments=arguments)
    assert_same_model(model, fitted(models.Own), logs=False)
    assert caplog.text.count("cannot be analysed") == 1 and "test_across.py" in caplog.text


def test_has_updated():
    variable, optimizer = (
        keras.Variable([0.0]),
        AccumulatingOptimizer("sgd", 2, skip_nonfinite=True),
    )
    seen = [bool(optimizer.has_updated)]
    for gradient in (1.0, 1.0, 1.0, np.nan, 1.0):
        optimizer.apply([tf.constant([gradient])], [variable])
        seen.append(bool(optimizer.has_updated))
    for _ in range(2):
        optimizer.flush()
        seen.append(bool(optimizer.has_updated))
    assert seen == [False, False, True, False, False, False, True, False]


@pytest.mark.parametrize("option", [{}, {"micro_batch_size": 2}], ids=str)
@pytest.mark.slow_on_two
def test_the_gradient_norm_is_unscaled_and_unclipped(option, strategy):
    data = regression(8)
    with scope(strategy):
        inner = keras.optimizers.SGD(global_clipnorm=1e-3, loss_scale_factor=64.0)
        optimizer = AccumulatingOptimizer(inner, 1 if option else 2, track_norm=True)
        model = with_accumulation(mlp())
        model.compile(optimizer, "mse", **option)
    plain = mlp()
    plain.set_weights(model.get_weights())
    with tf.GradientTape() as tape:
        loss = models.mse(data[1], plain(data[0]))
    model.fit(dataset(data, (8,) if option else (5, 3)), verbose=0, shuffle=False)
    expected = tf.linalg.global_norm(tape.gradient(loss, plain.weights))
    assert_close([optimizer.gradient_norm], [expected])
    assert AccumulatingOptimizer.from_config(optimizer.get_config()).track_norm


def test_the_norm_costs_nothing_when_off():
    for track_norm in (True, False):
        variable = keras.Variable([0.0])
        optimizer = AccumulatingOptimizer("sgd", 2, track_norm=track_norm)
        step = tf.function(functools.partial(optimizer.apply, [tf.ones(1)], [variable]))
        assert ('"Sqrt"' in str(step.get_concrete_function().graph.as_graph_def())) == track_norm
    with pytest.raises(AttributeError, match="track_norm=True"):
        _ = optimizer.gradient_norm
