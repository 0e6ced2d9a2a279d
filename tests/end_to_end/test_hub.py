"""Pretrained keras-hub models, which are downloaded."""

import importlib

import keras
import numpy as np
import pytest
from reference import FLOAT32, TESTS, assert_same, error, run_python, values

from keras_accum import accumulate, explain, verify, with_accumulation

pytestmark = pytest.mark.hub
EXAMPLES = TESTS.parent / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def trainer(task, *data):
    """Returns a function that trains from the task's present weights, and leaves them so."""
    start = values(task.weights)

    def train(model, batch_size, optimizer=None, **options):
        model.compile(optimizer or keras.optimizers.SGD(0.1), **options)
        model.fit(*data, batch_size=batch_size, shuffle=False, verbose=0)
        moved = [w.numpy() - s for w, s in zip(task.weights, start, strict=True)]
        task.set_weights(start)
        return moved

    return train


def distance(ours, reference):
    pairs = [(a, b) for a, b in zip(ours, reference, strict=True) if a.any() or b.any()]
    return error(*zip(*pairs, strict=True), [0 * b for _, b in pairs])


def assert_nothing_runs_whole(plan):
    assert plan.no_plan is None and not plan.whole, plan


def test_distilgpt2_with_lora(example):
    lora = example("distilgpt2_lora")
    task, text = lora.pretrained(), lora.lines()[5:13]
    for layer in task._flatten_layers():
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0.0
    train, model, loss = trainer(task, text), with_accumulation(task), lora.PER_TOKEN
    reference = train(task, 8, loss=loss)
    assert distance(train(model, 2, loss=loss, accumulation_steps=4), reference) <= FLOAT32
    assert distance(train(model, 8, loss=loss, micro_batch_size=3), reference) <= FLOAT32
    built_in = keras.optimizers.SGD(0.1, gradient_accumulation_steps=4)
    assert distance(train(task, 2, built_in, loss=loss), reference) > 0.05

    task.compile(sampler="greedy")
    model.compile(sampler="greedy", accumulation_steps=2)
    assert type(model.optimizer.inner_optimizer) is type(task.optimizer)
    assert model.evaluate(text, verbose=0) == pytest.approx(task.evaluate(text, verbose=0))
    assert model.generate("Flat is", max_length=8) == task.generate("Flat is", max_length=8)
    assert verify(model, text)
    assert_nothing_runs_whole(explain(model, text))


@pytest.mark.tensorflow
def test_resnet_18_frozen_then_unfrozen(example, tmp_path):
    resnet = example("resnet18")
    task, (x, y) = resnet.pretrained(), (array[:12] for array in resnet.digits())
    model, train, loss = with_accumulation(task), trainer(task, x, y), resnet.LOSS
    assert_same([model.predict(x, verbose=0)], [task.predict(x, verbose=0)])

    task.backbone.trainable = False
    reference = train(task, 12, loss=loss)
    assert distance(train(model, 5, loss=loss, accumulation_steps=3), reference) <= FLOAT32

    task.backbone.trainable = True
    reference = train(task, 12, loss=loss)
    ours = train(model, 12, loss=loss, micro_batch_size=5)
    assert distance(ours, reference) <= FLOAT32

    assert_nothing_runs_whole(explain(model, x, y))

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded) is type(model) and loaded.micro_batch_size == 5
    assert_same(loaded.get_weights(), model.get_weights())


def test_the_lora_example_learns_its_text():
    output = run_python(EXAMPLES / "distilgpt2_lora.py")
    assert "Accumulation is exact" in output and "After: Explicit is better than" in output


@pytest.mark.tensorflow
def test_the_resnet_example_learns():
    output = run_python(EXAMPLES / "resnet18.py")
    assert np.float64(output.split("Test accuracy ")[1].split()[0]) > 0.7


WITHOUT_US = """
import sys
sys.modules["keras_accum"] = None
import keras_hub, numpy as np
task = keras_hub.models.ImageClassifier.from_preset(sys.argv[1])
np.save(sys.argv[2], task.get_weights()[-2])
"""


@pytest.mark.tensorflow
def test_a_preset_loads_without_the_library(example, tmp_path):
    resnet = example("resnet18")
    task, (x, y) = resnet.pretrained(), (array[:4] for array in resnet.digits())
    task.backbone.trainable = False
    task.compile("adam", resnet.LOSS)
    accumulate(task, micro_batch_size=2).fit(x, y, shuffle=False, verbose=0)
    task.save_to_preset(str(tmp_path / "preset"))
    run_python("-c", WITHOUT_US, tmp_path / "preset", tmp_path / "kernel.npy")
    assert_same([np.load(tmp_path / "kernel.npy")], [task.get_weights()[-2]])
