"""Cases as text, such as "ops.sum(x, 1)", over one set of inputs and weights."""

import functools
import re

import arrays
import keras
import numpy as np
import tensorflow as tf
from planning import Planned, differentiated, tensors
from reference import rng

from keras_accum.backend.tensorflow.runtime import distribute


def inputs(rows=7):
    random, usual = rng(rows + 1), arrays.usual(rows)
    words = np.array(["a", "bb", "c d", "Ee"])[random.integers(0, 4, (rows, 4))]
    floats = random.uniform(0.1, 0.9, (rows, 4)).astype("float32")
    return usual | {
        "words": tf.constant(words),
        "ragged": tf.RaggedTensor.from_tensor(floats, usual["length"]),
        "ids": tf.RaggedTensor.from_tensor(usual["n"][::-1], usual["length"]),
        "sparse": tf.sparse.from_dense(floats * usual["b"]),
    }


def awkward_inputs(rows=7):
    usual, awkward = inputs(rows), arrays.awkward(rows)
    lengths = awkward["length"]
    return (
        usual
        | awkward
        | {
            "ragged": tf.RaggedTensor.from_tensor(usual["x"], lengths),
            "ids": tf.RaggedTensor.from_tensor(usual["n"], lengths),
            "sparse": tf.sparse.from_dense(usual["x"] * (lengths > 0)[:, None]),
        }
    )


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
        rows = keras.ops.shape(tensors[0])[0] if isinstance(tensors[0], tf.Tensor) else None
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

    return Planned(function, data(options.get("rows", 7)), **options), data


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
