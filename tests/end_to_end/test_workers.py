"""Two real worker processes on loopback, against the reference on one device."""

import json
import pickle
import socket

import pytest
import tensorflow as tf
import worker
from reference import (
    FLOAT32,
    assert_close,
    assert_same,
    error,
    finish,
    fitted,
    mlp,
    regression,
    start_python,
    state_of,
    take,
    train_reference,
    with_statistics,
)


def addresses():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in (a, b)]


def assert_reaches(weights, reference):
    assert error(weights, reference.get_weights(), reference.start) <= FLOAT32


def on_two_workers(folder, part):
    """Returns what both workers end with, once the runs among that have met their references."""
    cluster = {"worker": addresses()}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
    arguments = worker.__file__, folder, part
    finish(*(start_python(*arguments, TF_CONFIG=json.dumps(c)) for c in configs), timeout=400)
    results, second = (pickle.loads((folder / f"{i}.pickle").read_bytes()) for i in range(2))
    assert_same(tf.nest.flatten(results), tf.nest.flatten(second))

    for name in results.keys() & worker.runs().keys():
        make, data, _, arguments = worker.runs()[name]
        reference = train_reference(make, data, **arguments)
        weights, history, logs = results[name]
        assert_reaches(weights, reference)
        expected = reference.history.history, reference.evaluate(*data, verbose=0, return_dict=True)
        assert_close(tf.nest.flatten((history, logs)), tf.nest.flatten(expected), FLOAT32)
    return results


@pytest.mark.slow
@pytest.mark.always
def test_a_streamed_a_held_and_a_split_run(tmp_path):
    assert tuple(on_two_workers(tmp_path, "first")) == worker.FIRST


# One test, because starting the workers takes longer than the comparisons.
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_all_else(tmp_path):
    results = on_two_workers(tmp_path, "others")
    for name, (cls, sizes, options) in worker.OWN_STEPS.items():
        reference = fitted(cls, sizes=(10, 11) if "accumulation_steps" in options else sizes)
        assert error(results[name], state_of(reference), reference.start) <= FLOAT32, name

    reference = train_reference(mlp, regression(), ((10,), (11,)), worker.scaled, loss="mse")
    assert_reaches(results["custom loop"], reference)

    weights, *skips_and_scale = results["overflow"]
    after = take(regression(16), 8, 16)
    assert_reaches(weights, train_reference(mlp, after, ((8,),), worker.scaled, loss="mse"))
    assert skips_and_scale == [1, 2**14]

    reference = train_reference(with_statistics, regression(), ((21,),), loss="mse")
    assert_reaches(results["resume"], reference)

    x, _ = regression()
    assert_close(results["recalibrated"], [x.mean(0), x.var(0)])
