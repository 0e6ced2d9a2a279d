"""What the library relies on behind each private name of Keras and TensorFlow."""

import ast
import inspect
import pathlib
import threading

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers
from reference import assert_close, assert_same, dataset, mlp, regression

import keras_accum
from keras_accum import _distribute, _internals
from keras_accum._internals import intercept


def ids(items):
    return [id(item) for item in items]


def test_each_name_has_a_contract_here():
    own = [
        n
        for n, v in vars(_internals).items()
        if getattr(v, "__module__", "").endswith("_internals")
    ]
    source = pathlib.Path(__file__).read_text()
    assert [name for name in own if f"_internals.{name}" not in source] == []


def test_no_other_module_imports_private_ones():
    for path in pathlib.Path(keras_accum.__file__).parent.rglob("*.py"):
        imports = [
            n
            for n in ast.walk(ast.parse(path.read_text()))
            if isinstance(n, ast.Import | ast.ImportFrom)
        ]
        text = " ".join(map(ast.unparse, imports))
        assert path.name == "_internals.py" or not (
            "keras.src" in text or "tensorflow.python" in text
        )


def test_a_hook_serves_one_thread_and_is_undone_on_error():
    layer, seen = layers.Identity(), []
    with pytest.raises(KeyError), intercept(layer, "call", lambda original, x: original(x) + 1):
        thread = threading.Thread(target=lambda: seen.append(layer.call(1)))
        thread.start()
        thread.join()
        seen.append(layer.call(1))
        raise KeyError
    assert (seen, type(layer), layer.call(1)) == ([1, 2], layers.Identity, 1)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_in_xla(jit_compile):
    assert bool(tf.function(_internals.in_xla, jit_compile=jit_compile)()) == jit_compile


def test_strategies(mirrored):
    with mirrored.scope():
        model, optimizer = mlp(), optimizers.SGD()
    variable = model.weights[0]
    assert _internals.strategy_of_model(model) is mirrored
    assert _internals.strategy_of_optimizer(optimizer) is mirrored
    assert _internals.strategy_of_variable(variable) is mirrored
    assert _internals.strategy_of_variable(mlp().weights[0]) is None
    assert _distribute.is_default(_internals.strategy_of_model(mlp()))
    assert _distribute.is_default(_internals.strategy_of_optimizer(optimizers.SGD()))
    copies = [variable, *_internals.tf_variable(variable).values]
    assert len({_internals.variable_key(optimizer, copy) for copy in copies}) == 1


def test_optimizer_state():
    variables = [keras.Variable([1.0]), keras.Variable([2.0])]
    adam = optimizers.Adam(use_ema=True, ema_overwrite_frequency=1, ema_momentum=0.5)
    with _internals.averages_overwrite_locally(adam):
        for _ in range(2):
            adam.apply([tf.zeros(1), tf.ones(1)], variables)
    assert ids(_internals.optimized_variables(adam)) == ids(variables)
    assert_close(_internals.adam_slots(adam, variables[1]), [[0.19], [0.001999]])
    assert_same(*zip(*_internals.averages(adam), strict=True))
    assert len(_internals.averages(adam)) == 2 and not _internals.averages(optimizers.SGD())
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        gradients, kept = _internals.drop_missing(adam, [None, 1], variables)
    assert (list(gradients), ids(kept)) == ([1], ids(variables[1:]))


def test_a_saveable_gets_its_own_group(tmp_path):
    class Extra(_internals.Saveable):
        def save_own_variables(self, store):
            store["answer"] = np.array(42)

    model = mlp()
    model.extra = Extra()
    model.save_weights(tmp_path / "model.weights.h5")
    with h5py.File(tmp_path / "model.weights.h5") as file:
        assert file["extra/vars/answer"][()] == 42


def test_layers():
    dropout, normalization = layers.Dropout(0.5), layers.Normalization(axis=1)
    model = keras.Sequential(
        [keras.Input((2, 3)), keras.Sequential([dropout, dropout]), normalization]
    )
    assert ids(_internals.all_layers(model)).count(id(dropout)) == 1
    assert _internals.seed_generators(dropout) == [dropout.seed_generator]
    assert ids(_internals.seed_states(model)) == [id(dropout.seed_generator.state)]
    assert tuple(_internals.normalized_axes(normalization)) == (0, 2)
    with keras.RematScope("full"):
        assert _internals.is_rematerialized(layers.Dense(1))
    assert not _internals.is_rematerialized(dropout)
    keras.random.normal((1,))
    before = _internals.global_seeds()[0].numpy()
    keras.random.normal((1,))
    assert (_internals.global_seeds()[0].numpy() != before).any()


def test_batch_normalization_takes_its_moments_from_one_place():
    layer, x = layers.BatchNormalization(epsilon=0.0), tf.constant([[1.0], [5.0]])

    def hook(original, inputs, mask):
        assert_same(original(inputs, mask), [[3], [4]])
        return tf.ones(1), tf.fill([1], 16.0)

    with _internals.intercept_moments(layer, hook):
        assert_close([layer(x, training=True)], [[[0], [1]]])


@pytest.mark.parametrize("training", [False, True])
def test_calls(training):
    class Probe(keras.Model):
        def call(self, x, training=None):
            self.add_loss(x[0])
            return _internals.training_in_call(self)

    model = Probe()
    assert _internals.call_model(model, tf.ones(1), training) is training
    assert_same(model.losses, [1])
    _internals.own_losses(model).clear()
    assert not model.losses


def test_activity_losses():
    layer = layers.Identity(activity_regularizer=keras.regularizers.L1(1.0))
    layer(tf.ones((3, 1)))
    assert float(layer.losses[0]) == (3 if _internals.activity_losses_are_sums() else 1)


def test_masks_and_weights():
    values, mask, weights = tf.ones(2), tf.constant([True, False]), tf.constant([2.0, 3.0])
    _internals.set_mask(values, mask)
    assert _internals.get_mask(values) is mask
    loss = keras.losses.MeanSquaredError(reduction="mean_with_sample_weight")
    assert_same([_internals.masked_weights(loss, weights, mask)], [[2, 0]])


def test_compiled_losses():
    x = keras.Input((1,))
    model = keras.Model(x, [layers.Dense(1, kernel_regularizer="l2", name=n)(x) for n in "ab"])
    model.compile(loss=["mse", "mae"])
    zero, two, seen = tf.zeros((1, 1)), tf.fill((1, 1), 2.0), []
    with (
        _internals.visiting_compiled_losses(model, seen.append),
        _internals.intercept_regularizers(
            model, lambda original: [tf.constant(10.0) for _ in original()]
        ),
    ):
        assert _internals.compute_loss(model, zero, [zero, zero], [two, two], None, True) == 26
    assert [float(loss(zero, two)) for loss in seen] == [4, 2]
    assert [t.name for t in _internals.loss_trackers(model)] == ["loss", "a_loss", "b_loss"]
    model.extra = {"own": keras.losses.Huber()}
    assert _internals.held_losses(model) == [model.extra["own"]]


def test_fit_builds_through_the_method_that_is_replaced(mirrored):
    class Net(_internals.BuildsFromOneReplica, keras.Sequential):
        pass

    assert "_maybe_symbolic_build" in inspect.getsource(keras.Model.fit)
    with mirrored.scope():
        model = Net([layers.Dense(2)])
        model.compile("sgd", "mse")
    model.fit(dataset(regression(), (7,)), verbose=0, shuffle=False)
    assert model.optimizer.iterations.numpy() == 1


def test_copies():
    model, (x, y), adam = mlp(), regression(), optimizers.Adam()
    model.compile("sgd", "mse", loss_weights=2.0, metrics=["mae"])
    twin = _internals.copy_as(model, type(model))
    _internals.set_optimizer(twin, adam)
    names = [m.get_compile_config()["optimizer"] for m in (model, twin)]
    assert "SGD" in str(names[0]) and names[1]["class_name"] == "Adam"
    assert ids(twin.weights) == ids(model.weights)
    eager = _internals.eager_copy(model, adam)
    assert eager.run_eagerly and not model.run_eagerly
    assert_close([eager.test_on_batch(x, y)], model.test_on_batch(x, y)[:1])
    assert_same(_internals.unpickle_model(*mlp().__reduce__()[1]).input_shape, (None, 4))


def test_as_dataset():
    batches, length = _internals.as_dataset(np.arange(5), 2)
    assert length == 3
    assert_same(tf.nest.flatten(list(batches)), [[0, 1], [2, 3], [4]])


def test_a_graph_can_be_run_node_by_node():
    inputs = {"b": keras.Input((2,), name="b"), "a": keras.Input((2,), name="a")}
    model = keras.Model(inputs, {"out": layers.Dense(1)(inputs["a"] - 2 * inputs["b"])})
    x = {"b": np.ones((1, 2)), "a": np.zeros((1, 2))}
    graph = _internals.graph_of(model)
    known = dict(zip(ids(graph.inputs), _internals.graph_inputs(graph, x), strict=True))
    for operation, sources, results, fill in _internals.graph_nodes(graph):
        args, kwargs = fill([known[id(source)] for source in sources])
        known[id(results[0])] = operation(*args, **kwargs)
    outputs = _internals.graph_outputs(graph, [known[id(output)] for output in graph.outputs])
    assert outputs["out"] == model(x)["out"]
    assert _internals.graph_of(mlp()).output_shape == (None, 2)
    assert _internals.graph_of(layers.Dense(1)) is None
