"""Cases as text, such as "ops.sum(x, 1)", over one set of inputs and weights."""

import functools
import re

import keras
import numpy as np
import tensorflow as tf
from planning import Planned, differentiated, tensors
from reference import rng

from keras_accum.backend.tensorflow.runtime import distribute


def inputs(rows=7):
    random = rng(rows)

    def uniform(*shape):
        return random.uniform(0.1, 0.9, (rows, *shape)).astype("float32")

    def whole_numbers(stop, *shape):
        return random.integers(0, stop, (rows, *shape)).astype("int32")

    square, lengths = uniform(3, 3), whole_numbers(4) + 1
    corners = np.sort(uniform(5, 2, 2), axis=2).reshape(rows, 5, 4)
    words = np.array(["a", "bb", "c d", "Ee"])[whole_numbers(4, 4)]
    return {
        "x": uniform(4),
        "y": uniform(4),
        "v": uniform(),
        "n": whole_numbers(4, 4),
        "k": whole_numbers(3, 4) + 1,
        "label": whole_numbers(4),
        "length": lengths,
        "b": uniform(4) > 0.5,
        "keep": (np.arange(rows) % 7 < 2) | (np.arange(rows) % 7 == 6),
        "c": (uniform(2, 2, 4) + 1j * uniform(2, 2, 4)).astype("complex64"),
        "seq": uniform(6, 4),
        "wave": uniform(32),
        "image": uniform(6, 6, 3),
        "volume": uniform(4, 4, 4, 2),
        "m": (square @ square.transpose(0, 2, 1) + np.diag([1, 2, 4])).astype("float32"),
        "boxes": corners,
        "words": tf.constant(words),
        "ragged": tf.RaggedTensor.from_tensor(uniform(4), lengths),
        "ids": tf.RaggedTensor.from_tensor(whole_numbers(4, 4), lengths),
        "sparse": tf.sparse.from_dense(uniform(4) * (uniform(4) > 0.5)),
        "shared": uniform(4)[:1],
        "signed": whole_numbers(4),
    }


def awkward_inputs(rows=7):
    """Ties, zeros, empty rows, a selection that is nearly empty, and negative or huge integers."""
    random, usual = rng(rows), inputs(rows)
    lengths = random.integers(0, 3, rows).astype("int32") * (np.arange(rows) % 3 > 0)
    return usual | {
        "x": np.round(2 * usual["x"] - 0.5) / 2,
        "y": np.repeat(usual["y"][:1], rows, 0),
        "v": np.round(usual["v"]),
        "length": lengths.astype("int32"),
        "label": np.zeros(rows, "int32"),
        "b": usual["b"] & (lengths > 0)[:, None],
        "keep": np.arange(rows) == 5,
        "signed": random.choice([-2, -1, 0, 1, 2**31 - 1], rows).astype("int32"),
        "ragged": tf.RaggedTensor.from_tensor(usual["x"], lengths),
        "ids": tf.RaggedTensor.from_tensor(usual["n"], lengths),
        "sparse": tf.sparse.from_dense(usual["x"] * (lengths > 0)[:, None]),
    }


@functools.cache
def weight(strategy, *shape):
    start = rng(len(shape)).uniform(0.1, 0.9, shape).astype("float32")
    return distribute.create(strategy, lambda: tf.Variable(start))


def plan_of(cases, gradients=True, helpers=None, **options):
    """One plan for all the cases. Returns it, and a function from a row count to its inputs."""
    words = set(re.findall(r"(?<![.\w])\w+", " ".join(cases)))
    words |= {"x"} if "rows" in words else set()
    names = [name for name in inputs() if name in words]
    known = {"tf": tf, "keras": keras, "ops": keras.ops, "np": np, **(helpers or {})}
    known["w"] = functools.partial(weight, options.get("strategy"))

    def evaluate(case, *tensors):
        given = dict(zip(names, tensors, strict=True))
        rows = tf.shape(tensors[0])[0] if isinstance(tensors[0], tf.Tensor) else None
        return eval(case, {**known, **given, "rows": rows})

    def function(*tensors):
        results = {}
        for i, case in enumerate(cases):
            run = functools.partial(evaluate, case)
            with tf.name_scope(f"case{i}"):
                results[case] = (differentiated(run) if gradients else run)(*tensors)
        return results

    def data(rows=7, make=inputs):
        made = make(rows)
        return [made[name] for name in names]

    return Planned(function, data(), **options), data


def check_awkward(planned, data):
    """The rows and the micro-batch's size also equal 1, each other, and another axis's length."""
    accepted = 0
    for rows, size in ((1, 1), (4, 4), (4, 1), (7, 4), (12, 3)):
        given = data(rows, awkward_inputs)
        try:
            planned.traced(*tensors(given))
        except tf.errors.InvalidArgumentError:
            continue
        planned.check(given, size)
        accepted += 1
    assert accepted


def run_whole(planned, cases):
    """The cases of which some op runs on all rows."""
    numbers = {int(re.search(r"case(\d+)", name)[1]) for name in planned.whole if "case" in name}
    others = {name for name in planned.whole if "case" not in name}
    return {cases[i] for i in numbers} | others
