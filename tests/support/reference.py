"""The reference: stock Keras on one device, with each window as one batch."""

import contextlib
import functools
import importlib
import itertools
import os
import pathlib
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers

import keras_accum

BACKEND = keras.backend.backend()


def needs_tensorflow():
    if BACKEND != "tensorflow":
        pytest.skip("It needs TensorFlow.")


class _Absent:
    """Stands for TensorFlow on the other backends, and skips a test that uses it."""

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        needs_tensorflow()


tf = importlib.import_module("tensorflow") if BACKEND == "tensorflow" else _Absent()

TESTS = pathlib.Path(__file__).parents[1]
OLDEST_KERAS = keras.__version__.startswith("3.10.")
FLOAT64, FLOAT32, MIXED = 1e-9, 1e-4, 5e-3

# Two windows of three uneven micro-batches. On two replicas, a batch of 1 leaves one without rows.
WINDOWS = ((5, 1, 4), (3, 6, 2))
ROWS = sum(map(sum, WINDOWS))
MODES = ("across", "split")


def scope(strategy):
    return strategy.scope() if strategy else contextlib.nullcontext()


def start_python(*arguments, cwd=None, **environment):
    """A fresh process, which can import the tests' modules."""
    path = os.pathsep.join(
        [str(TESTS / "support"), str(TESTS.parent), os.environ.get("PYTHONPATH", "")]
    )
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*processes, code=0, timeout=900):
    """Waits for the processes, checks how they ended, and returns the first one's output."""
    try:
        outputs = [process.communicate(timeout=timeout)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    for process, output in zip(processes, outputs, strict=True):
        assert process.returncode == code, output[-6000:]
    return outputs[0]


def run_python(*arguments, code=0, **kwargs):
    return finish(start_python(*arguments, **kwargs), code=code)


def rng(seed=0):
    return np.random.default_rng(seed)


def regression(rows=ROWS, features=4, outputs=2):
    floatx, random = keras.config.floatx(), rng()
    return tuple(random.normal(size=(rows, n)).astype(floatx) for n in (features, outputs))


def tokens(rows=ROWS, length=6, vocabulary=9):
    """Ids that are padded with 0 to uneven lengths, and labels that are -1 at the padding."""
    random = rng()
    ids, labels = (random.integers(1, vocabulary, (rows, length)).astype("int32") for _ in "xy")
    padding = np.arange(length) >= random.integers(1, length + 1, (rows, 1))
    return np.where(padding, 0, ids), np.where(padding, -1, labels)


def mlp(**kwargs):
    return keras.Sequential(
        [keras.Input((4,)), layers.Dense(5, "tanh", **kwargs), layers.Dense(2)], name="mlp"
    )


def batch_norm_first(**kwargs):
    """Normalises the inputs themselves, so its statistics do not depend on the weights."""
    return keras.Sequential(
        [keras.Input((4,)), layers.BatchNormalization(**kwargs), layers.Dense(2)]
    )


def beside(x, hidden, norm, head):
    """The normalised branch adds 0, so that statistics and gradients both have a reference."""
    return head(hidden(x)) + 0.0 * norm(x)[:, :2]


def parts():
    norm = layers.BatchNormalization(momentum=0.5, center=False, scale=False)
    return layers.Dense(5, "tanh"), norm, layers.Dense(2)


def with_statistics():
    x = keras.Input((4,))
    return keras.Model(x, beside(x, *parts()))


def tagger(mask_zero=True, **kwargs):
    embedding = layers.Embedding(9, 4, mask_zero=mask_zero)
    return keras.Sequential(
        [keras.Input((6,), dtype="int32"), embedding, layers.Dense(9, **kwargs)]
    )


def take(data, start, stop):
    nest = tf.nest if BACKEND == "tensorflow" else keras.tree
    return nest.map_structure(lambda a: None if a is None else a[start:stop], data)


def cut(data, sizes):
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [take(data, start, stop) for start, stop in edges]


class Batches(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, i):
        return self.batches[i]

    def take(self, count):
        return Batches(self.batches[:count])

    def skip(self, count):
        return Batches(self.batches[count:])


def dataset(data, sizes):
    """Batches of these sizes. With one number for all, their shape says so."""
    if BACKEND != "tensorflow":
        return Batches(cut(data, sizes))
    if isinstance(sizes, int):
        return tf.data.Dataset.from_tensor_slices(data).batch(sizes, drop_remainder=True)
    edges = np.cumsum([0, *sizes])
    tensors = tf.nest.map_structure(
        lambda a: tf.constant(a) if isinstance(a, np.ndarray) else a, data
    )
    bounds = tf.data.Dataset.from_tensor_slices((edges[:-1], edges[1:]))
    options = tf.data.Options()
    options.autotune.enabled = False  # Its thread can hold up the end of `fit` for a minute.
    options.experimental_optimization.apply_default_optimizations = False  # They take long.
    return bounds.map(lambda start, stop: take(tensors, start, stop)).with_options(options)


def flat(windows):
    return [size for window in windows for size in window]


def sgd():
    """The optimizer of both sides, unless a test names another."""
    return keras.optimizers.SGD(0.1, momentum=0.5)


def train_reference(make, data, windows=WINDOWS, optimizer=None, fit=None, **compile_args):
    """Returns the trained model, with its first weights as `start`."""
    keras.utils.set_random_seed(0)
    model = make()
    if not model.built:
        model(take(data, 0, 1)[0])
    start = model.get_weights()
    optimizer = (optimizer or sgd)()
    # The reference has few steps, and TensorFlow takes longer to trace them than to run them.
    eagerly = {"run_eagerly": BACKEND != "jax"}
    model.compile(optimizer, **eagerly | fresh(compile_args))
    model.fit(dataset(data, map(sum, windows)), verbose=0, shuffle=False, **(fit or {}))
    vars(model)["start"] = start
    return model


def fresh(compile_args):
    """Metrics hold state, so tests give a function that makes them."""
    return {k: v() if "metrics" in k else v for k, v in compile_args.items()}


def train_ours(
    make, data, mode, windows=WINDOWS, optimizer=None, strategy=None, fit=None, **compile_args
):
    """`mode` is "wrapper", "across", "streamed", "split", or the options of a split mode."""
    sizes, steps = flat(windows), len(windows[0])
    with scope(strategy):
        keras.utils.set_random_seed(0)
        model = make()
        optimizer = (optimizer or sgd)()
        if mode == "wrapper":
            optimizer, options = keras_accum.AccumulatingOptimizer(optimizer, steps), {}
        else:
            model, options = keras_accum.with_accumulation(model), {"accumulation_steps": steps}
        if mode == "streamed":
            options["hold_batches"] = False
        elif mode not in ("wrapper", "across"):
            sizes = list(map(sum, windows))
            options = {"micro_batch_size": 4, **({} if mode == "split" else mode)}
        model.compile(optimizer, **options, **fresh(compile_args))
    model.fit(dataset(data, sizes), verbose=0, shuffle=False, **(fit or {}))
    return model


def vector(values):
    return np.concatenate([np.asarray(value).astype("float64").ravel() for value in values])


def error(ours, reference, start):
    ours, reference, start = map(vector, (ours, reference, start))
    return np.linalg.norm(ours - reference) / np.linalg.norm(reference - start)


def inner(optimizer):
    return getattr(optimizer, "inner_optimizer", optimizer)


def assert_matches(ours, reference, tolerance=FLOAT32, logs=True):
    """Weights, moving statistics, optimizer state and logs."""
    assert error(ours.get_weights(), reference.get_weights(), reference.start) <= tolerance
    assert_replicas_agree(ours.weights)
    pairs = zip(inner(ours.optimizer).variables, inner(reference.optimizer).variables, strict=True)
    ours_state, reference_state = zip(*((a.numpy(), b.numpy()) for a, b in pairs), strict=True)
    assert ours.optimizer.iterations.numpy() == reference.optimizer.iterations.numpy()
    slots = [i for i, value in enumerate(reference_state) if np.ndim(value)]
    if slots:
        theirs = [reference_state[i] for i in slots]
        assert error([ours_state[i] for i in slots], theirs, [0 * v for v in theirs]) <= tolerance
    if logs:
        assert ours.history.history.keys() == reference.history.history.keys()
        for name, values in reference.history.history.items():
            np.testing.assert_allclose(
                ours.history.history[name], values, rtol=max(tolerance, 1e-6), err_msg=name
            )


def assert_replicas_agree(variables):
    for variable in variables if BACKEND == "tensorflow" else ():
        first, *others = getattr(variable.value, "values", [variable.value])
        for other in others:
            np.testing.assert_array_equal(first.numpy(), other.numpy(), err_msg=variable.path)


def check(make, data, mode, strategy=None, tolerance=FLOAT32, logs=True, ours=None, **kwargs):
    """Trains both ways and compares. `ours` holds `compile` arguments for our side alone."""
    reference = train_reference(make, data, **kwargs)
    model = train_ours(make, data, mode, strategy=strategy, **kwargs, **(ours or {}))
    assert_matches(model, reference, tolerance, logs)
    return model


def _as_array(value):
    return np.asarray(value.detach() if hasattr(value, "detach") else value)


def assert_same(first, second):
    for a, b in zip(first, second, strict=True):
        np.testing.assert_array_equal(_as_array(a), _as_array(b))


def assert_close(first, second, tolerance=1e-5):
    for a, b in zip(first, second, strict=True):
        np.testing.assert_allclose(_as_array(a), _as_array(b), rtol=tolerance, atol=tolerance / 10)


def assert_array_alike(ours, expected, tolerance, path):
    """Of one shape and type. Floats are compared relative to the largest entry."""
    a, b = np.asarray(ours), np.asarray(expected)
    assert (a.shape, a.dtype) == (b.shape, b.dtype), path
    if a.dtype.kind in "fc":
        scale = np.max(np.abs(b), initial=1e-2, where=np.isfinite(b))
        np.testing.assert_allclose(a, b, 0, tolerance * scale, err_msg=str(path))
    else:
        np.testing.assert_array_equal(a, b, err_msg=str(path))


def values(variables):
    return [variable.numpy() for variable in variables]


def fitted(cls, *parts, sizes=(10, 11), strategy=None, arguments=None, data=None, **options):
    """One of `models`, trained on batches of these sizes. Without options it is stock Keras's."""
    data = cls.data() if data is None else data
    with scope(strategy):
        keras.utils.set_random_seed(0)
        model = cls(*(part() for part in parts))
        if not model.built:
            model(take(data, 0, 2)[0])
        start, xla = state_of(model), options.pop("jit_compile", False)
        model = keras_accum.with_accumulation(model) if options else model
        model.compile(**(arguments or cls.arguments)(), **options)
        model.jit_compile = xla or BACKEND == "jax"
    model.fit(dataset(data, sizes), verbose=0, shuffle=False)
    vars(model)["start"] = start
    return model


def state_of(model):
    """Its weights, and the TensorFlow variables that it holds."""
    kind = tf.Variable if BACKEND == "tensorflow" else ()
    held = [value for value in vars(model).values() if isinstance(value, kind)]
    return values([*model.weights, *held])


def optimizers_of(model):
    held = sorted(vars(model).items())
    found = [value for _, value in held if isinstance(value, keras.Optimizer)]
    return [inner(optimizer) for optimizer in found if optimizer.iterations.numpy()]


def assert_same_model(ours, reference, tolerance=FLOAT32, logs=True):
    assert error(state_of(ours), state_of(reference), reference.start) <= tolerance
    assert_replicas_agree(ours.weights)
    for first, second in zip(optimizers_of(ours), optimizers_of(reference), strict=True):
        assert first.iterations.numpy() == second.iterations.numpy()
        # Under a strategy Keras makes slots for all weights, also those that are never updated.
        slots = [
            [v for v in values(own.variables) if v.ndim and v.any()] for own in (first, second)
        ]
        assert error(*slots, [0 * slot for slot in slots[0]]) <= tolerance
        assert_replicas_agree(first.variables)
    if logs:
        assert ours.history.history.keys() == reference.history.history.keys()
        assert_close(ours.history.history.values(), reference.history.history.values(), tolerance)


reference_of = functools.cache(fitted)


def across(cls, *parts, sizes=(5, 1, 4, 3, 6, 2), **options):
    """Like `fitted`, in the windows that its default sizes stand for."""
    sized = {} if "samples_per_update" in options else {"accumulation_steps": 3}
    return fitted(cls, *parts, sizes=sizes, **sized | options)


def holder_of(model):
    return model._current_training().phases["train"].holder


def has_held(model):
    return hasattr(holder_of(model), "plan")


def feed(model, batches):
    return [model.train_on_batch(*batch, return_dict=True) for batch in batches]
