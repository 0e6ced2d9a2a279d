"""Runs the examples and the benchmarks as a user would."""

import os
import re

import keras
import numpy as np
import pytest
from reference import TESTS, run_python

pytestmark = pytest.mark.slow
EXAMPLES, BENCHMARKS = TESTS.parent / "examples", TESTS.parent / "benchmarks"
DEBIAN_FILES = "/usr/share/datasets/fashion-mnist"
FILES = ("--files", DEBIAN_FILES) if os.path.isdir(DEBIAN_FILES) else ()


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    """The tests share it, since preparing the data set takes longer than most of them."""
    return tmp_path_factory.mktemp("tensorflow_datasets")


def number_after(words, output):
    return float(re.search(rf"{words}\s+([\d.]+)", output)[1])


def test_demo():
    output = run_python(EXAMPLES / "demo.py")
    assert number_after(r"keras_accum\s+2", output) < 0.5
    assert number_after(r"built-in option\s+1", output) > 5
    assert number_after("in float32: weights off", output) <= 0.01
    assert number_after("`accumulation_steps`: weights off", output) <= 0.01
    assert number_after("built-in option: weights off", output) > 5
    assert "Epoch" not in output


def test_multi_worker():
    assert number_after("Test accuracy", run_python(EXAMPLES / "multi_worker.py")) > 0.8


@pytest.mark.parametrize(
    ("name", "rows", "words", "least"),
    [
        ("fashion_mnist", 6400, "Test accuracy", 0.7),
        ("contrastive", 10240, "out of 1000 for", 2),
        ("unet", 512, "test images:", 0.8),
    ],
)
def test_fashion_mnist(name, rows, words, least, tmp_path, data_dir):
    output = run_python(
        EXAMPLES / f"{name}.py", *FILES, "--rows", rows, cwd=tmp_path, TFDS_DATA_DIR=data_dir
    )
    assert number_after(words, output) > least


def test_the_gan_draws_a_picture(tmp_path, data_dir):
    run_python(EXAMPLES / "gan.py", *FILES, "--rows", 512, cwd=tmp_path, TFDS_DATA_DIR=data_dir)
    picture = np.asarray(keras.utils.load_img(tmp_path / "gan.png", color_mode="grayscale"))
    assert picture.shape == (4 * 28, 16 * 28) and picture.std() > 0


_FIRST_UPDATES = """
import argparse, sys
sys.path.insert(0, sys.argv.pop(1))
import fashion_mnist, gan, reference

parser = argparse.ArgumentParser()
fashion_mnist.add_arguments(parser, rows=128 + 128 + 70, epochs=1)
images, _ = fashion_mnist.arrays(parser.parse_args(), "train")
arguments = lambda: dict(zip(("for_critic", "for_generator"), gan.optimizers()))
options = {"data": images, "sizes": (128, 128, 70), "arguments": arguments}
ours = reference.fitted(gan.Gan, micro_batch_size=32, **options)
reference.assert_same_model(ours, reference.fitted(gan.Gan, **options))
print("critic updates:", int(ours.optimizer.iterations))
"""


def test_the_first_updates_of_the_gan_are_those_of_stock_keras(data_dir):
    output = run_python("-c", _FIRST_UPDATES, EXAMPLES, *FILES, TFDS_DATA_DIR=data_dir)
    assert number_after("critic updates:", output) == 6


@pytest.mark.parametrize(
    ("arguments", "row"),
    [
        (("speed.py", "--rounds", 1, "--workloads", "small"), r"small \| split \|"),
        (("idle.py", "--rounds", 1), r"one batch of 256 \| 1 \|"),
        (
            ("accuracy.py", *FILES, "--rows", 128, "--seeds", 1, "--epochs", 1),
            r"tokens \| keras_accum \|",
        ),
    ],
    ids=["speed", "idle", "accuracy"],
)
def test_benchmarks_run(arguments, row, tmp_path, data_dir):
    script, *options = arguments
    output = run_python(BENCHMARKS / script, *options, cwd=tmp_path, TFDS_DATA_DIR=data_dir)
    assert number_after(row, output) > 0
