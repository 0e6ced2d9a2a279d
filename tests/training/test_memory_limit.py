"""`memory_limit`: the result is the large batch's, and the step stays within the limit."""

import re

import keras
import long_rows
import numpy as np
import pytest
from keras import layers, ops
from reference import (
    BACKEND,
    FLOAT32,
    MIXED,
    assert_close,
    assert_same,
    check,
    error,
    mlp,
    regression,
    rng,
    run_python,
    scope,
    take,
)

from keras_accum import accumulate, explain
from keras_accum._support import memory


def compiled(make, **arguments):
    keras.utils.set_random_seed(0)
    model, loss, data = make()
    # A large step, so that the weights' own rounding does not hide it.
    model.compile(keras.optimizers.SGD(8.0), loss, **arguments)
    return model, data


def limit_for(model, data, share):
    """Room for what any plan needs, and for this share of the other tensors of one row."""
    fixed = sum(array.nbytes for array in (*model.get_weights(), *data))
    return int(4 * fixed + share * (explain(model, *take(data, 0, 1)).unsplit_peak - fixed))


def cut_of(model, data):
    return explain(model, *data)._report.memory.within_row


def check_cut(make, share=0.3, tolerance=FLOAT32, strategy=None, **arguments):
    stock, data = compiled(make, **arguments)
    start, limit = stock.get_weights(), limit_for(stock, data, share)
    expected = stock.train_on_batch(*data)
    with scope(strategy):
        model = accumulate(compiled(make, **arguments)[0], memory_limit=limit)
    loss = model.fit(*data[:2], sample_weight=[*data, None, None][2], shuffle=False, verbose=0)
    assert error(model.get_weights(), stock.get_weights(), start) <= tolerance
    assert_close(loss.history["loss"], [expected], tolerance)
    return model, data, limit


QUICK = ("masked", "few_points", "video")
SLOW = (
    *("soft_capped", "with_lora", "with_dropout", "tied", "distilled", "convolved", "recurrent"),
    *("small_bag", "short_attention", "attention_with_dropout"),
)


@pytest.mark.each_value
@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def test_a_row_that_does_not_fit_is_cut(name, capsys):
    # On TensorFlow, a convolution's estimate is mostly what its kernels set aside.
    share = 0.03 if BACKEND == "tensorflow" and name in ("video", "small_bag") else 0.3
    shares = {"convolved": 0.01, "recurrent": 0.5} if BACKEND == "tensorflow" else {}
    check_cut(getattr(long_rows, name), shares.get(name, share))
    assert re.search(r"\d+ of a row's \d+ positions at a time", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "share"), long_rows.GOALS.items())
def test_the_measured_peak_of_one_long_row(name, share):
    printed = run_python(long_rows.__file__, name, share, TF_CPU_ALLOCATOR_USE_BFC="true")
    stock, ours, distance = map(float, printed.split()[-3:])
    assert ours <= share * stock and distance <= FLOAT32


@pytest.mark.slow
@pytest.mark.tensorflow
def test_under_xla():
    model, data, _ = check_cut(long_rows.masked, jit_compile=True)
    assert cut_of(model, data)


@pytest.mark.slow
def test_with_mixed_precision():
    keras.config.set_dtype_policy("mixed_float16")
    model, data, _ = check_cut(long_rows.masked, tolerance=MIXED)
    assert cut_of(model, data)


@pytest.mark.slow
def test_on_replicas(mirrored):
    model, data, _ = check_cut(long_rows.masked, strategy=mirrored)
    assert cut_of(model, data)


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "jax", reason="It is JAX's way to distribute.")
def test_on_a_mesh(data_parallel, capsys):
    check_cut(lambda: long_rows.masked(rows=4))
    assert "positions at a time" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("hold_batches", ["auto", True])
def test_across_steps(hold_batches, capsys):
    stock, data = compiled(long_rows.masked)
    start, limit = stock.get_weights(), limit_for(stock, data, 0.4)
    stock.train_on_batch(*data)
    options = {"accumulation_steps": 3, "memory_limit": limit, "hold_batches": hold_batches}
    model = accumulate(compiled(long_rows.masked)[0], **options)
    model.fit(*data[:2], sample_weight=data[2], batch_size=1, shuffle=False, verbose=0)
    assert error(model.get_weights(), stock.get_weights(), start) <= FLOAT32
    assert "positions at a time" in capsys.readouterr().out
    assert_close(*([m.evaluate(*data[:2], batch_size=3, verbose=0)] for m in (model, stock)), 1e-4)


@pytest.mark.slow
def test_evaluate_and_predict(capsys):
    stock, data = compiled(long_rows.short_attention)
    model = accumulate(compiled(long_rows.short_attention)[0], memory_limit="1.5MB")
    assert_close(*([each.evaluate(*data, verbose=0)] for each in (model, stock)))
    assert_close(*([each.predict(data[0], verbose=0)] for each in (model, stock)), 1e-4)
    assert "positions at a time" in capsys.readouterr().out


def test_frames_that_share_their_statistics_are_not_folded():
    def make():
        norm = layers.TimeDistributed(keras.Sequential([layers.BatchNormalization()]))
        body = [layers.Reshape((2, 2)), layers.Dense(3, "tanh"), norm, layers.Flatten()]
        return keras.Sequential([keras.Input((4,)), *body, layers.Dense(2)])

    check(make, regression(), {"micro_batch_size": 4, "memory_limit": "1GB"}, loss="mse")


def wide(**options):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(512, "tanh"), layers.Dense(2)])
    model.compile("sgd", "mse")
    return accumulate(model, **options) if options else model


@pytest.mark.each_value
@pytest.mark.parametrize(
    ("options", "fewest", "most"),
    [
        ({"memory_limit": "1GB"}, 1024, 1024),
        ({"memory_limit": "1MB"}, 64, 256),
        ({"memory_limit": "1GB", "micro_batch_size": 16}, 16, 16),
        ({"memory_limit": "1MB", "micro_batch_size": 512}, 64, 256),
    ],
    ids=str,
)
def test_it_takes_the_largest_size_that_fits(options, fewest, most):
    model, data = wide(**options), regression(1024)
    plan = explain(model, *data)
    model.train_on_batch(*data)
    assert fewest <= model.micro_batch_size <= most
    assert f"micro-batches of {model.micro_batch_size}," in str(plan)
    assert plan.peak <= memory.parse_limit(options["memory_limit"])


def test_auto_takes_what_is_free(monkeypatch):
    monkeypatch.setattr(memory, "free_on_host", lambda: 1_000_000)
    model = check(
        wide, regression(1024), {"micro_batch_size": "auto"}, windows=((1024,),), loss="mse"
    )
    assert 64 <= model.micro_batch_size <= 256


def test_a_container_leaves_less_than_the_system(monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    files = {"max": "max", "current": "700", "stat": "anon 600\ninactive_file 100"}
    for name, text in files.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert memory.free_on_host() > 10**6
    (tmp_path / "memory.max").write_text("1000")
    assert memory.free_on_host() == 400


def test_a_limit_that_nothing_meets_names_the_least_that_would_do():
    model, data = wide(memory_limit="20kB"), regression(64)
    before = model.get_weights()
    with pytest.raises(ValueError, match=r"No plan fits.*the layer 'dense") as raised:
        model.train_on_batch(*data)
    assert_same(model.get_weights(), before)
    accumulate(model, memory_limit=re.search(r'memory_limit="(.*?)"', str(raised.value))[1])
    model.train_on_batch(*data)
    assert int(model.optimizer.iterations) == 1


@pytest.mark.each_value
@pytest.mark.parametrize("limit", ["8", "lots", "-1GB", "8 apples", -1, 0, True, float("nan")])
def test_a_limit_that_cannot_be_read(limit):
    with pytest.raises(ValueError, match=r"`memory_limit` must be"):
        accumulate(mlp(), memory_limit=limit)


def test_units():
    limits = "8GB", "1.5 GiB", "512mb", 2e9, np.int64(7)
    assert list(map(memory.parse_limit, limits)) == [8e9, 1.5 * 2**30, 512e6, 2e9, 7]


def test_the_limit_is_saved_and_its_size_is_not(tmp_path):
    model = wide(memory_limit="1MB")
    model.train_on_batch(*regression(1024))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.micro_batch_size is None
    loaded.train_on_batch(*regression(1024))
    assert loaded.micro_batch_size == model.micro_batch_size < 1024


def test_explain_takes_options_and_changes_nothing():
    model, data = wide(), regression(1024)
    optimizer = model.optimizer
    assert explain(model, *data, memory_limit="1MB").peak <= 1e6
    streamed = explain(model, *take(data, 0, 256), accumulation_steps=4)
    assert streamed.peak == pytest.approx(explain(model, *data, micro_batch_size=256).peak, rel=0.3)
    assert model.optimizer is optimizer and type(model) is keras.Sequential
    with pytest.raises(TypeError, match="takes the options"):
        explain(model, *data, memory="1MB")


# Each takes and gives a tensor of (rows, positions, width), and `g` is a weight.
ALONG_POSITIONS = [
    lambda h, g: ops.tanh(h * g),
    lambda h, g: h - ops.mean(h, 1, keepdims=True),
    lambda h, g: h * ops.softmax(h * g, 1) * 9,
    lambda h, g: h + ops.max(h * g, 1, keepdims=True),
    lambda h, g: h + ops.cumsum(h, 1) / 50,
    lambda h, g: h * ops.roll(h, 1, 1),
    lambda h, g: h + h[:, -1:] * g,
    lambda h, g: h - ops.mean(h * g, 0),
    lambda h, g: h / (1 + ops.std(h, (0, 1))),
    lambda h, g: h * ops.cos(ops.arange(h.shape[1], dtype="float32"))[:, None],
    lambda h, g: ops.softmax(ops.einsum("btd,bsd->bts", h, h * g) / 3) @ h,
    lambda h, g: ops.concatenate([h[:, 5:], h[:, :5] * g], 1),
    lambda h, g: ops.where(ops.sum(h, 1, keepdims=True) > 0, h, h * g),
]


class Program(keras.Layer):
    def __init__(self, lines):
        super().__init__()
        self.lines, self.g = lines, self.add_weight((4,), "uniform")

    def call(self, h):
        for line in self.lines:
            h = ALONG_POSITIONS[line](h, 1 + self.g)
        return h


@pytest.mark.each_value
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))]
)
def test_random_programs_are_exact_when_rows_are_cut(seed, capsys):
    random = rng(seed)
    lines, rows, length = random.choice(len(ALONG_POSITIONS), 3), *random.integers((1, 60), (4, 99))

    def make():
        body = [
            layers.Dense(4, "tanh"),
            Program(tuple(map(int, lines))),
            layers.Dense(4000, "tanh"),
        ]
        model = keras.Sequential([keras.Input((int(length), 2)), *body, layers.Dense(1)])
        return (
            model,
            "mse",
            tuple(rng().normal(size=(rows, length, n)).astype("f4") for n in (2, 1)),
        )

    check_cut(make)
    assert "positions at a time" in capsys.readouterr().out
