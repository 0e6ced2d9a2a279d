"""Runs the examples and the benchmarks as a user would."""

import os
import re

import pytest
from reference import TESTS, run_python

pytestmark = pytest.mark.slow
EXAMPLES, BENCHMARKS = TESTS.parent / "examples", TESTS.parent / "benchmarks"
DEBIAN_FILES = "/usr/share/datasets/fashion-mnist"
FILES = ("--files", DEBIAN_FILES) if os.path.isdir(DEBIAN_FILES) else ()


def number_after(words, output):
    return float(re.search(rf"{words}\s+([\d.]+)", output)[1])


def test_demo():
    output = run_python(EXAMPLES / "demo.py")
    assert number_after(r"keras_accum, exact\s+2", output) < 0.5
    assert number_after(r"built-in option\s+1", output) > 5
    assert number_after("in float32: weights off", output) <= 0.01


def test_multi_worker():
    assert number_after("Test accuracy", run_python(EXAMPLES / "multi_worker.py")) > 0.8


@pytest.mark.parametrize(
    ("name", "rows", "words", "least"),
    [
        ("fashion_mnist", 6400, "Test accuracy", 0.7),
        ("contrastive", 10240, "out of 1000 for", 2),
        ("gan", 12800, "with the real one:", 0.7),
        ("unet", 512, "test images:", 0.8),
    ],
)
def test_fashion_mnist(name, rows, words, least, tmp_path):
    output = run_python(
        EXAMPLES / f"{name}.py", *FILES, "--rows", rows, cwd=tmp_path, TFDS_DATA_DIR=tmp_path
    )
    assert number_after(words, output) > least


@pytest.mark.parametrize(
    ("arguments", "row"),
    [
        (("speed.py", "--rounds", 1, "--workloads", "small"), r"small \| split \|"),
        (("idle.py", "--rounds", 1), r"one batch of 256 \| 1 \|"),
        (
            ("accuracy.py", *FILES, "--rows", 128, "--seeds", 1, "--epochs", 1),
            r"tokens \| split \|",
        ),
    ],
    ids=["speed", "idle", "accuracy"],
)
def test_benchmarks_run(arguments, row, tmp_path):
    script, *options = arguments
    output = run_python(BENCHMARKS / script, *options, cwd=tmp_path, TFDS_DATA_DIR=tmp_path)
    assert number_after(row, output) > 0
