"""What a step computes from its weights alone must not stay in memory through a loop."""

import keras
import models
import pytest
import tensorflow as tf
from keras import layers, ops
from reference import FLOAT32, MIXED, OLDEST_KERAS, assert_same_model, fitted, regression, rng, sgd

from keras_accum.backend.tensorflow.schedule import scheduler

WIDTH, IDS = 32, 40


class Derived(layers.Layer):
    """A dense layer whose kernel is a function of its weights."""

    def __init__(self, formula, trainable_kernel=True):
        super().__init__()
        self.formula, self.trainable_kernel = formula, trainable_kernel

    def build(self, _):
        self.kernel = self.add_weight((WIDTH, WIDTH), trainable=self.trainable_kernel)
        self.gain = self.add_weight((WIDTH,), "ones")
        self.mask = tf.constant(rng().integers(0, 2, (WIDTH, WIDTH)), "int8")

    def call(self, x):
        return ops.tanh(x @ self.formula(self.kernel, self.gain, ops.cast(self.mask, x.dtype)))


def stack(*body):
    return keras.Sequential([keras.Input((WIDTH,)), *body])


def lora(quantized=None):
    model = stack(layers.Dense(WIDTH, "tanh"), layers.EinsumDense("ab,bc->ac", WIDTH))
    if quantized:
        model.quantize(quantized)
    for layer in model.layers:
        layer.enable_lora(2, b_initializer="glorot_uniform")
    return model


def lora_embedding():
    table = layers.Embedding(IDS, WIDTH, lora_rank=2)
    return stack(layers.Lambda(lambda x: ops.cast(x[:, 0] ** 2, "int32")), table)


def derived(formula, **options):
    return lambda: stack(Derived(formula, **options), Derived(formula, **options))


class Tied(layers.Layer):
    def build(self, _):
        self.table = self.add_weight((IDS, WIDTH))

    def call(self, x):
        looked_up = ops.take(self.table, ops.cast(x[:, 0] ** 2, "int32"), 0)
        return ops.tanh((x + looked_up) @ ops.transpose(self.table))[:, :WIDTH]


NETS = {
    "lora": lora,
    "lora on int8": lambda: lora("int8"),
    "lora on int4": lambda: lora("int4"),
    "lora on an embedding": lora_embedding,
    "weight normalisation": derived(lambda w, g, _: g * w / ops.norm(w, axis=0)),
    "a pruning mask": derived(lambda w, g, mask: w * mask * g),
    "a gain on a frozen kernel": derived(lambda w, g, _: w * g, trainable_kernel=False),
    "tied weights": lambda: stack(Tied()),
}


def training(make):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.net, self.built = make(), True

        @staticmethod
        def data():
            return regression(features=WIDTH, outputs=WIDTH)

        @staticmethod
        def arguments():
            return {"optimizer": sgd(), "loss": "mse"}

        def call(self, x):
            return self.net(x)

    return Net


def large_in_loops(model, data):
    """The kernel-sized floats that a loop takes in or carries, and that are no variable's own."""
    graph = tf.function(model.train_step).get_concrete_function(data).graph
    loops = [op for op in graph.get_operations() if op.type.endswith("While")]
    assert loops
    tensors = [t for op in loops for t in op.inputs if t.op.type != "ReadVariableOp"]
    return [t for t in tensors if t.dtype.is_floating and (t.shape.num_elements() or 0) >= WIDTH**2]


@pytest.mark.parametrize("name", NETS)
@pytest.mark.slow_on_two
def test_kernels_are_made_and_dropped_within_the_loop(name, strategy):
    if "int4" in name and OLDEST_KERAS:
        pytest.skip("It has no int4.")
    cls = training(NETS[name])
    model = fitted(cls, strategy=strategy, micro_batch_size=3)
    assert_same_model(model, fitted(cls))
    assert strategy or not large_in_loops(model, cls.data())


@pytest.mark.parametrize(
    ("policy", "tolerance", "xla"), [("mixed_float16", MIXED, False), ("float32", FLOAT32, True)]
)
def test_lora_in_float16_and_under_xla(policy, tolerance, xla):
    keras.config.set_dtype_policy(policy)
    cls = training(lora)
    model = fitted(cls, micro_batch_size=3, jit_compile=xla)
    assert_same_model(model, fitted(cls), tolerance)
    assert not large_in_loops(model, cls.data())


def test_each_loop_makes_its_own_kernels_and_keeps_none(monkeypatch):
    programs, make = [], scheduler.make_program
    monkeypatch.setattr(
        scheduler, "make_program", lambda *a: programs.append(make(*a)) or programs[-1]
    )

    def centered():
        return stack(lora(), layers.Lambda(lambda x: x - ops.mean(x, 0)), lora())

    cls = training(centered)
    model = fitted(cls, micro_batch_size=3, keep_every=1, batch_norm="exact")
    assert_same_model(model, fitted(cls))
    kept = [port.node.origin.outputs[port.output] for o in programs[0].loops for port in o.keeps]
    assert kept and not any(tensor.shape == (WIDTH, WIDTH) for tensor in kept)
    assert not large_in_loops(model, cls.data())


def test_what_is_dear_to_compute_stays_outside():
    cls = training(derived(lambda w, g, _: g * ops.inv(w + 3 * ops.eye(WIDTH))))
    model = fitted(cls, micro_batch_size=3)
    assert_same_model(model, fitted(cls))
    graph = tf.function(model.train_step).get_concrete_function(cls.data()).graph
    assert [op.type for op in graph.get_operations()].count("MatrixInverse") == 2


def test_a_large_result_waits_for_the_loop_that_does_not_need_it():
    """Weight decay needs no gradient, so TensorFlow would compute it first."""
    cls = training(lambda: stack(layers.Dense(WIDTH)))
    model = fitted(cls, micro_batch_size=3, arguments=lambda: {"optimizer": "adamw", "loss": "mse"})
    graph = tf.function(model.train_step).get_concrete_function(cls.data()).graph
    products = [op for op in graph.get_operations() if op.type == "Mul"]
    large = [op for op in products if op.outputs[0].shape == (WIDTH, WIDTH)]
    assert large and all(op.control_inputs for op in large)


def test_the_compiled_update_takes_a_weight_as_a_variable_alone():
    """XLA could not update it in place if it were given its value too."""
    options = {"jit_compile": True, "arguments": lambda: {"optimizer": "adamw"}}
    model = fitted(models.Own, micro_batch_size=3, **options)
    assert_same_model(model, fitted(models.Own, **options))
    graph = tf.function(model.train_step).get_concrete_function(regression()).graph
    (update,) = (op for op in graph.get_operations() if op.type == "StatefulPartitionedCall")
    reads = [t.op for t in update.inputs if t.op.type == "ReadVariableOp" and t.shape.rank]
    assert not any(read.inputs[0] is t for read in reads for t in update.inputs)
