"""The files that the third release saved resume to the weights of its unbroken runs."""

import pickle

import keras
import numpy as np
import pytest
import third_release
from reference import BACKEND, MIXED, OLDEST_KERAS, TESTS, assert_close, tf

import keras_accum

FORMS = ["model.keras", "model.weights.h5", "model.pickle"]
FORMS += ["checkpoint"] * (BACKEND == "tensorflow")


def load(kind, backend, path):
    if OLDEST_KERAS and path.suffix in (".keras", ".pickle"):
        pytest.skip("An older Keras cannot read the configs of the layers that a newer one saved.")
    if path.suffix == ".keras":
        return keras.saving.load_model(path)
    if path.suffix == ".pickle":
        return pickle.loads(path.read_bytes())
    model = third_release.make(kind, backend, batch_norm="pooled", embedding_gradient="summed")
    if path.suffix == ".h5":
        model.load_weights(path)
    else:
        tf.train.Checkpoint(model=model).read(str(path))
    return model


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", third_release.KINDS)
@pytest.mark.each_value
def test_a_file_resumes_to_its_pinned_weights(kind, form, backend=BACKEND):
    folder = TESTS / "saved" / "third_release" / backend / kind
    model = load(kind, backend, folder / form)
    if (kind, backend) == ("pooled", "jax"):  # The step that the changelog gives for it.
        keras_accum.accumulate(model, hold_batches=True)
    rest = third_release.batches(kind).skip(third_release.trained_batches(kind, backend))
    model.fit(rest, shuffle=False, verbose=0)
    with np.load(folder / "finished.npz") as finished:
        tolerance = MIXED if kind == "float16" else 1e-4
        assert_close(third_release.state(model), finished.values(), tolerance)


@pytest.mark.parametrize(
    "kind", ["tokens", "float16", "embedding", *["pooled"] * (BACKEND == "jax")]
)
@pytest.mark.each_value
def test_an_open_window_moves_to_the_other_backend(kind):
    other = "jax" if BACKEND == "tensorflow" else "tensorflow"
    test_a_file_resumes_to_its_pinned_weights(kind, "model.keras", other)
