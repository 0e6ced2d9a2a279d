"""What Keras and JAX do on a GPU or a TPU, with the device and its kernels imitated on the CPU."""

import functools
import types

import jax
import jax.numpy as jnp
import keras
import models
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import rnn
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.interpreters import mlir
from jax_planning import check, plan_of, whole
from keras import layers, ops
from reference import FLOAT32, MIXED, error, mlp, regression, rng, run_python

from keras_accum import accumulate, verify
from keras_accum.backend.jax import devices
from keras_accum.backend.jax.graph.ops import Graph

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="It imitates the device.")


def normal(*shape, dtype="float32"):
    return rng(sum(shape)).normal(size=shape).astype(dtype)


def distance_from_stock(make, x, batch_size=None, **options):
    def trained(batch_size, **options):
        keras.utils.set_random_seed(0)
        model = make()
        model.compile("sgd", "mse")
        start = model.get_weights()
        accumulate(model, **options) if options else None
        model.fit(x, normal(len(x), 1), batch_size=batch_size, shuffle=False, verbose=0)
        return model.get_weights(), start

    return error(trained(batch_size or len(x), **options)[0], *trained(len(x)))


# Attention


@pytest.fixture
def flash_attention(monkeypatch):
    """Keras then picks cuDNN's attention for 16 bits. Yields the shapes that the kernel gets."""
    shapes = []

    def attend(q, k, v, bias):
        shapes.append(q.shape)
        wide = (array.astype("float32") for array in (q, k, v))
        return jax.nn.dot_product_attention(*wide, bias if bias.size else None).astype(q.dtype)

    def forward(q, k, v, bias, *_, is_training, **__):
        statistics = jnp.zeros(q.shape[:3]).swapaxes(1, 2)
        return [attend(q, k, v, bias), *[statistics] * is_training]

    def backward(*args, variadic_args, **_):
        return jax.vjp(attend, *args[:4])[1](args[12])[: 3 + variadic_args[1]]

    mlir.register_lowering(cudnn._dot_product_attention_fwd_p, mlir.lower_fun(forward), "cpu")
    mlir.register_lowering(cudnn._dot_product_attention_bwd_p, mlir.lower_fun(backward), "cpu")
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    jax.clear_caches()
    return shapes


def attending():
    x = keras.Input((16, 8))
    heard = layers.MultiHeadAttention(2, 8, dtype="mixed_float16", name="attention")(x, x)
    return keras.Model(x, layers.Dense(1)(layers.GlobalAveragePooling1D()(heard)))


def test_flash_attention_under_data_parallel(flash_attention, data_parallel):
    assert distance_from_stock(attending, normal(24, 16, 8), micro_batch_size=3) <= MIXED
    assert (3, 16, 2, 8) in flash_attention


def test_flash_attention_shares_its_heads_out_under_model_parallel(flash_attention):
    distribution = keras.distribution
    mesh = distribution.DeviceMesh((2, 2), ("batch", "model"), distribution.list_devices())
    layouts = distribution.LayoutMap(mesh)
    layouts["attention.*(query|key|value).kernel"] = (None, "model", None)
    with distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
        assert distance_from_stock(attending, normal(24, 16, 8), micro_batch_size=3) <= MIXED
    assert (3, 16, 1, 8) in flash_attention


def test_flash_attention_adds_up_a_shared_bias(flash_attention):
    def gradients(bias, heads):
        def loss(bias, heads):
            return ops.dot_product_attention(*[heads] * 3, bias=bias).astype("float32").std()

        return jax.grad(loss, (0, 1))(bias, heads)

    bias, heads = normal(1, 2, 16, 16, dtype="float16"), normal(8, 16, 2, 8, dtype="float16")
    assert not whole(check(gradients, heads, state=[bias], tolerance=MIXED))
    assert (4, 16, 2, 8) in flash_attention


def test_the_attention_kernel_of_a_tpu():
    mask = splash.MultiHeadMask([splash.CausalMask((128, 128))])
    kernel = splash.make_splash_mha(mask, head_shards=1, q_seq_shards=1, interpret=True)
    gradient = jax.grad(lambda q: jnp.sin(jax.vmap(kernel)(q, q, q)).mean())
    plan = check(gradient, normal(5, 1, 128, 128) / 8, size=2)
    assert not whole(plan) and "pallas_call" in {op.name for op in plan.scheduled.graph.ops}


# The LSTM


@pytest.fixture
def cudnn_lstm(monkeypatch):
    """Its workspace is opaque and has the inputs. Yields the rows that the kernel gets."""
    rows = []

    def run(x, h, c, weights, lengths, *, cudnn_allow_tf32, dropout, **sizes):
        rows.append(len(x))
        parts = rnn.unpack_lstm_weights(weights, **sizes)
        return rnn.lstm_ref(x, h, c, *parts, lengths, dropout=dropout, **sizes)

    def forward(x, *rest, **params):
        return *run(x, *rest, **params), jnp.append(x.swapaxes(0, 1), 0)

    def backward(dy, dh, dc, x, h, c, weights, y, workspace, lengths, **params):
        x = workspace[:-1].reshape(x.swapaxes(0, 1).shape).swapaxes(0, 1)
        return jax.vjp(functools.partial(run, lengths=lengths, **params), x, h, c, weights)[1](
            (dy, dh, dc)
        )

    def sizes(features, hidden, layers, rows, steps, *_):
        return 0, rows * steps * features + 1

    mlir.register_lowering(rnn.rnn_fwd_p, mlir.lower_fun(forward), "cpu")
    mlir.register_lowering(rnn.rnn_bwd_p, mlir.lower_fun(backward), "cpu")
    library = types.SimpleNamespace(compute_rnn_workspace_reserve_space_sizes=sizes)
    monkeypatch.setattr(rnn, "gpu_rnn", library)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    return rows


@pytest.mark.parametrize("wrap", [lambda layer: layer, layers.Bidirectional], ids=["one", "both"])
def test_the_lstm_of_cudnn(wrap, cudnn_lstm):
    def make():
        return keras.Sequential([keras.Input((5, 4)), wrap(layers.LSTM(3)), layers.Dense(1)])

    assert distance_from_stock(make, normal(7, 5, 4), micro_batch_size=3) <= FLOAT32
    # The planned step was lowered first, and the stock one after it.
    assert set(cudnn_lstm[: cudnn_lstm.index(7)]) == {3, 1}


@pytest.mark.parametrize(("version", "expected"), [("cuda 12090", "sin"), ("rocm 70200", "cos")])
@pytest.mark.each_value
def test_the_branch_for_each_make_of_gpu(version, expected, monkeypatch):
    branches = {"cuda": jnp.sin, "rocm": jnp.cos, "default": jnp.tan}
    traced = jax.make_jaxpr(lambda x: jax.lax.platform_dependent(x, **branches))(1.0)
    client = types.SimpleNamespace(platform_version=f"PJRT C API\n{version}")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "devices", lambda: [types.SimpleNamespace(client=client)])
    assert [op.name for op in Graph(traced).ops] == [expected]


# Memory


def size_on_a_device_with(monkeypatch, **statistics):
    device = types.SimpleNamespace(memory_stats=lambda: statistics)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    model = models.net(4, 2, layers.Dense(512, "tanh"))
    model.compile("sgd", "mse")
    accumulate(model, micro_batch_size="auto").train_on_batch(*regression(1024))
    return model.micro_batch_size


def test_auto_leaves_room_for_what_is_on_the_device(monkeypatch):
    empty, crowded = (
        size_on_a_device_with(monkeypatch, bytes_limit=4_000_000, bytes_in_use=used)
        for used in (0, 3_000_000)
    )
    assert crowded < empty


def test_auto_where_the_compiler_refuses_what_does_not_fit(monkeypatch):
    original = jax.stages.Lowered.compile

    def compile_(*args, **kwargs):
        compiled = original(*args, **kwargs)
        if compiled.memory_analysis().temp_size_in_bytes > 1_000_000:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: no room in hbm")
        return compiled

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_)
    assert size_on_a_device_with(monkeypatch, bytes_limit=1_000_000) < 1024


# The host


@pytest.fixture
def own_memory(monkeypatch):
    """The plan then takes the CPU for a device that has memory of its own."""
    monkeypatch.setattr(devices, "has_own_memory", lambda: True)


def normalising():
    stages = []
    for _ in range(5):
        stages += [layers.Conv2D(8, 3, 1, "same", activation="tanh"), layers.BatchNormalization()]
    head = [layers.GlobalAveragePooling2D(), layers.Dense(1)]
    return keras.Sequential([keras.Input((32, 32, 1)), *stages, *head])


@pytest.mark.parametrize("options", [{"micro_batch_size": 4}, {"accumulation_steps": 10}], ids=str)
@pytest.mark.parametrize("is_parallel", [False, True])
@pytest.mark.each_value
def test_a_plan_that_keeps_tensors_on_the_host_is_exact(options, is_parallel, own_memory, request):
    """The last micro-batch is short."""
    if is_parallel:
        request.getfixturevalue("data_parallel")
    batch_size = 4 if "accumulation_steps" in options else None
    assert distance_from_stock(normalising, normal(38, 32, 32, 1), batch_size, **options) <= FLOAT32


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("keep_every", [1, "auto"])
def test_the_device_has_one_micro_batch_of_what_is_kept(platform, keep_every, own_memory):
    model, x = normalising(), normal(42, 32, 32, 1)

    def gradients(weights, x):
        def loss(weights):
            return model.stateless_call(weights, model.non_trainable_variables, x, training=True)

        return jax.grad(lambda weights: loss(weights)[0].var())(weights)

    weights = [variable.value for variable in model.trainable_variables]
    plan = plan_of(gradients, x, state=[weights], model=model, keep_every=keep_every)
    traced = jax.jit(plan).trace((weights,), (x,))
    largest = dict.fromkeys(jax.memory.Space, 0)
    for equation in traced.jaxpr.eqns:
        for aval in (variable.aval for variable in equation.outvars):
            largest[aval.memory_space] = max(largest[aval.memory_space], aval.size)
    # Between the loops, nothing on the device is larger than the input.
    assert largest[jax.memory.Space.Device] <= x.size
    assert largest[jax.memory.Space.Host] == 40 * 32 * 32 * 8
    assert plan.report.memory.peak < plan.report.memory.unsplit_peak / 10
    assert "pinned_host" in traced.lower(lowering_platforms=(platform,)).as_text()


def test_a_float16_step_calls_nothing_on_the_host():
    keras.config.set_dtype_policy("mixed_float16")
    model = mlp()
    model.compile("sgd", "mse")
    accumulate(model, micro_batch_size=2).train_on_batch(*regression())
    groups = model.trainable_variables, [], model.optimizer.variables, model.metrics_variables
    state = tuple([variable.value for variable in group] for group in groups)
    assert "callback" not in str(jax.make_jaxpr(model.train_step)(state, regression()))


def test_verify_needs_no_cpu_platform(monkeypatch):
    monkeypatch.delattr(jax.debug, "callback")
    model = mlp()
    model.compile("sgd", "mse")
    assert verify(accumulate(model, micro_batch_size=4), *regression())


WIDE_IDS = """
import keras, numpy as np, keras_accum
from reference import error

class Buckets(keras.Layer):
    def call(self, ids):
        return keras.ops.cast(ids % 11, "int32")

ids = np.random.default_rng(0).integers(2**40, 2**41, (12, 1))

def trained(rows, **options):
    keras.utils.set_random_seed(0)
    body = [keras.Input((1,), dtype="int64"), Buckets(), keras.layers.Embedding(11, 1)]
    model = keras.Sequential(body)
    model.compile("sgd", "mse")
    start = model.get_weights()
    keras_accum.accumulate(model, **options)
    model.fit(ids, np.ones((12, 1, 1), "float32"), rows, verbose=0)
    return model.get_weights(), start

stock = trained(12)
assert error(trained(4, accumulation_steps=3, hold_batches=True)[0], *stock) < 1e-4
assert error(trained(12, micro_batch_size=5)[0], *stock) < 1e-4
print("Both are exact.")
"""


@pytest.mark.skipif(not hasattr(keras.config, "x64_mode"), reason="It came with Keras 3.16.")
def test_ids_of_64_bits_keep_them():
    assert "Both are exact." in run_python("-c", WIDE_IDS, KERAS_X64_MODE="explicit_x64")


@pytest.mark.filterwarnings("ignore:Sharding info not provided")  # By Keras.
def test_orbax_numbers_its_checkpoints_onwards_after_a_resume(tmp_path):
    pytest.importorskip("orbax.checkpoint")

    def train(model, rows):
        saving = keras.callbacks.OrbaxCheckpoint(
            tmp_path, save_freq=4, max_to_keep=1, save_on_background=False
        )
        model.fit(*regression(rows), batch_size=2, verbose=0, callbacks=[saving])

    model = mlp()
    model.compile("sgd", "mse")
    train(accumulate(model, accumulation_steps=4), 24)
    train(keras.saving.load_model(tmp_path), 16)
    assert np.array_equal(keras.saving.load_model(tmp_path).optimizer.iterations, 5)
