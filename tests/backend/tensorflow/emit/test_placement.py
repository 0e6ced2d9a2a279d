"""Where tensors and variables live, with logical devices in place of GPUs."""

import functools
import importlib

import keras
import models
import pytest
import tensorflow as tf
from conftest import DEVICES, ON_GPU
from keras import layers
from reference import assert_close, dataset, fitted, mlp, regression, scope, tagger, tokens
from tensorflow.python.eager import context
from tensorflow.python.framework import kernels

from keras_accum import AccumulatingOptimizer, row_wise, with_accumulation
from keras_accum.backend.tensorflow.runtime.snapshot import Snapshot
from keras_accum.window.accumulator import accumulator_of

HOST = "CPU:0"


def partitions(run):
    """For the largest function that `run` calls, each device's nodes as they were executed."""
    context.enable_graph_collection()
    try:
        run()
        functions = context.export_run_metadata().function_graphs
    finally:
        context.disable_graph_collection()
    largest = max(functions, key=lambda f: len(f.post_optimization_graph.node))
    return [{node.name: node for node in graph.node} for graph in largest.partition_graphs]


def sent_in_each_round(nodes):
    """The tensors that enter a loop unchanged, and leave for another device within it."""
    for node in nodes.values():
        if node.op in ("_Send", "_HostSend"):
            source = nodes[node.input[0].lstrip("^").split(":")[0]]
            while source.op in ("Identity", "Switch", "Merge"):
                source = nodes[source.input[0].split(":")[0]]
            if source.op == "Enter" and node.attr["T"].type == tf.float32:
                yield source.name


def trained(make, strategy, **options):
    with scope(strategy):
        model = with_accumulation(make())
        model.compile("adam", "mse", micro_batch_size=2, **options)
    return model, lambda: model.fit(dataset(regression(), (12,)), verbose=0, shuffle=False)


@pytest.fixture(params=["one", "two"])
def devices(request):
    is_one = request.param == "one"
    return (
        tf.distribute.OneDeviceStrategy(DEVICES[0])
        if is_one
        else request.getfixturevalue("mirrored")
    )


def test_the_batch_crosses_to_a_device_once(devices):
    graphs = partitions(trained(mlp, devices)[1])
    assert [name for nodes in graphs for name in sent_in_each_round(nodes)] == []
    slices = [
        n for nodes in graphs for n in nodes.values() if n.op == "Slice" and "while" in n.name
    ]
    assert slices and not any(node.device.endswith(HOST) for node in slices)


def test_kept_tensors_wait_on_the_host(devices):
    def make():
        return models.net(4, 2, layers.BatchNormalization())

    graphs = partitions(trained(make, devices, batch_norm="exact", keep_every=1)[1])
    nodes = [node for own in graphs for node in own.values()]
    lists = [node for node in nodes if node.op in ("TensorListSetItem", "TensorListGetItem")]
    assert lists and all(node.device.endswith(HOST) for node in lists)
    products = [node for node in nodes if "MatMul" in node.op]
    assert products and not any(node.device.endswith(HOST) for node in products)


def test_a_backup_is_one_copy_in_host_memory(mirrored):
    with mirrored.scope():
        model = mlp()
    backup = Snapshot(model.weights)
    assert [value.device[-5:] for ((_, value),) in backup._saved.values()] == [HOST] * 4


def test_auto_backs_up_only_what_a_failed_try_could_have_changed(monkeypatch):
    backed_up = []
    monkeypatch.setattr(Snapshot, "__init__", lambda _, variables: backed_up.append(variables))
    for cls in (models.Distiller, models.Gan):
        model = with_accumulation(cls())
        model.compile(**cls.arguments(), micro_batch_size="auto")
        model.fit(dataset(cls.data(), (8,)), verbose=0, shuffle=False)
    handles = {id(variable.handle) for variable in backed_up[1]}
    assert backed_up[0] == []
    assert all(id(weight.value.handle) in handles for weight in model.critic.weights)
    assert not any(id(weight.value.handle) in handles for weight in model.generator.weights)


class Spread(keras.Model):
    def __init__(self):
        super().__init__()
        self.parts = [layers.Dense(4), layers.Dense(2)]
        for device, part in zip(DEVICES, self.parts, strict=True):
            with tf.device(device):
                part.build((None, 4))
        self.built = True

    def call(self, x):
        for device, part in zip(DEVICES, self.parts, strict=True):
            with tf.device(device):
                x = part(x)
        return x


@pytest.mark.parametrize("option", [{"accumulation_steps": 3}, {"micro_batch_size": 4}], ids=str)
def test_a_model_that_is_spread_over_devices_by_hand(option):
    data, model, plain = regression(12), with_accumulation(Spread()), Spread()
    plain.set_weights(model.get_weights())
    model.compile("sgd", "mse", jit_compile=False, **option)
    plain.compile("sgd", "mse", jit_compile=False)
    plain.train_on_batch(*data)
    size = 4 if "accumulation_steps" in option else 12
    graphs = partitions(lambda: model.fit(*data, batch_size=size, verbose=0))
    assert_close(model.get_weights(), plain.get_weights())
    sums = accumulator_of(model.optimizer).window.sums
    assert [own.value.device for own in sums] == [w.value.device for w in model.weights]
    products = {n.device[-5:] for own in graphs for n in own.values() if "MatMul" in n.op}
    assert products >= set(DEVICES)


def op_types(step, data):
    return {(n.op, n.attr["T"].type if "T" in n.attr else None) for n in nodes_of(step, data)}


def has_gpu_kernel(kind, dtype):
    def takes(kernel):
        allowed = [c.allowed_values.list.type for c in kernel.constraint if c.name == "T"]
        return not allowed or dtype in allowed[0]

    registered = kernels.get_registered_kernels_for_op(kind).kernel
    return any(k.device_type in ("GPU", "DEFAULT") and takes(k) for k in registered)


def normalized():
    return models.net(4, 2, layers.Dropout(0.5), layers.BatchNormalization())


@pytest.mark.skipif(not (ON_GPU or has_gpu_kernel("MatMul", 1)), reason="needs a build for GPUs")
@pytest.mark.parametrize(
    "options",
    [
        {"accumulation_steps": 2, "hold_batches": False},
        {"samples_per_update": 8, "hold_batches": False},
        {"micro_batch_size": 2, "batch_norm": "pooled", "embedding_gradient": "summed"},
        {"micro_batch_size": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("make", [normalized, tagger])
@pytest.mark.slow_on_two
def test_every_op_that_we_add_has_a_gpu_kernel(make, options, strategy):
    keras.config.set_dtype_policy("mixed_float16")
    data = regression() if make is normalized else tokens()
    loss = "mse" if make is normalized else "sparse_categorical_crossentropy"
    plain = make()
    plain.compile("adam", loss)
    with scope(strategy):
        model = with_accumulation(make())
        steps = options.get("accumulation_steps", 1)
        optimizer = AccumulatingOptimizer("adam", steps, adaptive_clip=0.1, track_norm=True)
        model.compile(optimizer, loss, **options)
    step = (lambda d: strategy.run(model.train_step, (d,))) if strategy else model.train_step
    added = op_types(step, data) - op_types(plain.train_step, data)
    # A warning about skipped updates calls Python, in a branch that is all but never taken.
    assert {op for op in added if not has_gpu_kernel(*op)} <= {("PyFunc", None)}


@pytest.mark.parametrize(("cls", "loops"), [(models.Own, 1), (models.Gan, 2)])
def test_each_loop_ends_in_one_exchange(cls, loops, mirrored, monkeypatch):
    """One more, of a few numbers, tells the replicas each other's rows as the step begins."""
    sizes, reduce = [], mirrored.extended.batch_reduce_to

    def counting(op, pairs):
        sizes.append(sum(value.values[0].shape.num_elements() for value, _ in pairs))
        return reduce(op, pairs)

    monkeypatch.setattr(mirrored.extended, "batch_reduce_to", counting)
    model = fitted(cls, strategy=mirrored, micro_batch_size=3)
    weights = sum(weight.shape.num_elements() for weight in model.trainable_weights)
    assert len(sizes) == 1 + loops and weights <= sum(sizes[1:]) < weights + 10


def test_no_list_crosses_to_a_device():
    """It would be copied there with all that it holds, in each round."""

    def make():
        return models.net(4, 2, layers.BatchNormalization())

    with tf.device(DEVICES[0]):
        model, _ = trained(make, None, jit_compile=False, keep_every=1)
        graphs = partitions(lambda: model.train_on_batch(*regression(12)))
    sends = [n for own in graphs for n in own.values() if n.op in ("_Send", "_HostSend")]
    assert sends and not [node.name for node in sends if node.attr["T"].type == tf.variant]


def test_a_captured_tensor_crosses_to_a_device_once(devices):
    table = tf.constant(regression(6, 300)[0])
    graphs = partitions(trained(lambda: around(lambda x: (x @ table)[:, :6]), devices)[1])
    assert [name for nodes in graphs for name in sent_in_each_round(nodes)] == []


def around(function):
    return models.net(4, 2, layers.Lambda(function, lambda shape: shape))


def nodes_of(step, data):
    graph = tf.function(step).get_concrete_function(data).graph.as_graph_def()
    return [*graph.node, *(node for f in graph.library.function for node in f.node_def)]


@pytest.mark.parametrize("axis", [0, 1])
def test_no_shape_of_a_draw_is_computed_on_the_device(axis):
    """A GPU holds int32 in host memory, but the host would have to wait for an int64."""
    dropout = layers.Dropout(0.5)

    def dropping(x):
        return (
            tf.transpose(dropout(tf.transpose(x), training=True))
            if axis
            else dropout(x, training=True)
        )

    model, _ = trained(lambda: around(dropping), None, jit_compile=False)
    draws = [n for n in nodes_of(model.train_step, regression()) if "StatelessRandomU" in n.op]
    assert draws and {node.attr["Tshape"].type for node in draws} == {tf.int32}


def test_tf_random_under_xla_on_a_device_that_is_not_the_first():
    with tf.device(DEVICES[1]):
        make = functools.partial(around, lambda x: x + tf.random.normal(tf.shape(x)))
        model, _ = trained(make, None, jit_compile=True)
        model.optimizer.learning_rate = 0.0
        losses = [model.train_on_batch(*regression()) for _ in range(2)]
    assert losses[0] != losses[1]


def test_rematerialisation_survives_xla():
    def products(wrap):
        class Pair(layers.Layer):
            def build(self, _):
                self.kernels = [self.add_weight((6, 6)) for _ in range(2)]

            def call(self, x):
                return wrap(lambda x: tf.tanh(tf.tanh(x @ self.kernels[0]) @ self.kernels[1]))(x)

        model, _ = trained(lambda: models.net(4, 2, Pair()), None, jit_compile=False)
        step = tf.function(model.train_step, jit_compile=True)
        data = tuple(map(tf.constant, regression(4)))
        return step.experimental_get_compiler_ir(data)("optimized_hlo").count(" dot(")

    assert products(keras.remat) == products(lambda function: function) + 2


@pytest.fixture
def cudnn(monkeypatch):
    """Keras's LSTM and GRU trace the ops that they would run on a GPU."""
    rnn = importlib.import_module("keras.src.backend.tensorflow.rnn")
    monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)


def recurrent():
    rnns = layers.GRU(2, return_sequences=True), layers.LSTM(6)
    return models.net(4, 2, layers.Reshape((3, 2)), *rnns)


@pytest.mark.parametrize("option", [{"micro_batch_size": 2}, {"accumulation_steps": 2}], ids=str)
def test_the_seeds_of_cudnn_fit_32_bits(option, mirrored, cudnn):
    with mirrored.scope():
        model = with_accumulation(recurrent())
        model.compile("sgd", "mse", **option)
    step = model.train_step if "micro_batch_size" in option else model.test_step
    nodes = nodes_of(lambda data: mirrored.run(step, (data,)), regression())
    seeds = [n.attr[name].i for n in nodes if "CudnnRNN" in n.op for name in ("seed", "seed2")]
    assert seeds and all(abs(seed) < 2**31 for seed in seeds)


def test_the_seeds_of_replicas_differ_and_fit_32_bits(mirrored):
    make = functools.partial(around, lambda x: x * row_wise(noise)(x))
    model, _ = trained(make, mirrored)
    nodes = nodes_of(lambda data: mirrored.run(model.train_step, (data,)), regression())
    seeds = {(n.attr["seed"].i, n.attr["seed2"].i) for n in nodes if n.op == "RandomGamma"}
    assert len(seeds) == 2 and all(abs(seed) < 2**31 for pair in seeds for seed in pair)


def noise(x):
    return tf.random.gamma(tf.shape(x), 2.0)


@pytest.mark.parametrize("keep_every", ["auto", 1])
def test_the_reserve_space_of_cudnn_is_computed_again(keep_every, cudnn):
    model = with_accumulation(recurrent())
    options = {"batch_norm": "exact", "keep_every": keep_every, "jit_compile": False}
    model.compile("sgd", "dice", micro_batch_size=2, **options)
    nodes = nodes_of(model.train_step, regression())
    assert [node.op for node in nodes].count("CudnnRNNV3") == 4
    assert not [n for n in nodes if n.op == "OptionalFromValue" and "reserve" in n.input[0]]
