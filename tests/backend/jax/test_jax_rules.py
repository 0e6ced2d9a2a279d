"""Each rule against its primitive on the whole input: results, gradients, and what runs whole."""

import arrays
import jax
import jax.numpy as jnp
import keras
import namespaces
import numpy as np
import pytest
import stock
from covering import in_groups
from jax_planning import ROWS, assert_alike, check, check_cases, evaluator, plan_of, whole
from reference import TESTS, rng

from keras_accum.backend.jax.classify import table
from keras_accum.backend.jax.graph.forms import Along, Combined, Cutting
from keras_accum.backend.jax.graph.ops import Graph, Op
from keras_accum.backend.jax.graph.primitives import micro_batch_sum, pooled_moments

pytestmark = pytest.mark.filterwarnings("ignore:Explicitly requested dtype int64")  # By Keras.

KEY = "jax.random.key(3)"
ROW_WISE = [
    "jnp.concatenate([x, y]) @ w(4, 2)",
    "jnp.split(jnp.tanh(jnp.concatenate([x, y, x * y])), 3)",
    "(lambda z: z[:rows] * z[2 * rows :])(jnp.tanh(jnp.concatenate([x, y, x]) @ w(4, 4)))",
    "jnp.tile(x, (2, 1)) * jnp.concatenate([y, y])",
    "jnp.repeat(x, 3, 0)",
    "jnp.pad(x, ((rows, 0), (0, 1)))",
    "jnp.tanh(seq.transpose(1, 0, 2).reshape(-1, 4) @ w(4, 3)).reshape(6, rows, 3)",
    "x[jnp.arange(rows), label]",
    "seq[np.arange(rows)[:, None], n]",
    "x.at[jnp.arange(rows), label].set(v)",
    "x.at[jnp.arange(rows), label].multiply(2.0, unique_indices=True)",
    "w(4, 3)[n]",
    "jnp.zeros(4).at[label].add(v), jnp.ones(4).at[label].subtract(v)",
    "jnp.zeros(4, int).at[label].max(length), jnp.full(4, 9).at[label].min(length)",
    "x * jnp.arange(rows)[:, None]",
    "jnp.max(x, 0), jnp.min(n, 0), jnp.prod(k[:, 0] % 2 + 1), b.any(0), b.all(0)",
    "x - x.mean(0), x / x.max(0)",
    f"x * jax.random.normal({KEY}, x.shape) * jax.random.bernoulli({KEY}, 0.5, x.shape)",
    f"x * jax.random.bits({KEY}, x.shape, 'uint8')",
    f"x * jax.vmap(lambda key: jax.random.uniform(key, (4,)))(jax.random.split({KEY}, rows))",
    f"jax.vmap(lambda i: jax.random.uniform(jax.random.fold_in({KEY}, i)))(label)",
    "jax.vmap(lambda i: jax.random.key_data(jax.random.split(jax.random.key(i))))(label)",
    "jax.vmap(lambda i: jax.random.uniform(jax.random.wrap_key_data(i)))(n[:, :2].view('uint32'))",
    f"jax.random.categorical({KEY}, x)",
    f"jax.vmap(jax.random.gamma)(jax.random.split({KEY}, rows), x + 1)",
    "jax.checkpoint(lambda a, c: jnp.tanh(a @ w(4, 4)) * c)(x, y)",
    "lax.optimization_barrier((x, w(4), y))",
    "ops.custom_gradient(lambda a: (a * 2, lambda g: g * 3 * a))(x)",
    "lax.cond(w() > 0, lambda: jnp.tanh(x @ w(4, 4)), lambda: jnp.zeros_like(y))",
    "lax.cond(x.mean() > 0.2, lambda: (x @ w(4, 4)).sum(), lambda: y.mean())",
    "lax.scan(lambda h, s: (jnp.tanh(h @ w(4, 4) + s), h), x * 0, seq.swapaxes(0, 1))",
    "lax.scan(lambda t, s: (t + (s * w(4)).sum(), None), 1.0, seq.swapaxes(0, 1))[0]",
    "lax.scan(lambda t, row: (t + row * w(4), row * 2), w(4), x)",
    "lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * y), (0, x))",
    "lax.fori_loop(0, 2, lambda i, a: lax.cond(i > 0, jnp.sin, jnp.cos, a @ w(4, 4)), x)",
    "lax.map(lambda row: jnp.cumsum(row * w(4)), x, batch_size=2)",
    "jax.vmap(jax.grad(lambda u, row: jnp.tanh(row @ u).sum()), (None, 0))(w(4, 2), x).mean(0)",
    "jnp.linalg.solve(w(4, 4) + 3 * jnp.eye(4), x.T)",
    "lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos)",
    "lax.reduce(x, 1.0, lambda a, c: a * c + 0, [1]), jnp.bitwise_xor.reduce(n, 1)",
    "lax.dynamic_update_slice(x, lax.dynamic_slice(y, (3, 1), (rows, 2)), (5, 2))",
    "lax.approx_max_k(x, 2), lax.cumlogsumexp(x, 1), lax.cummax(x, 1), lax.cummin(x, 1)",
    "jax.device_put(x) + lax.empty(x.shape, 'int32') * 0",
    "jnp.tanh(x @ (w(4, 64) + w(4, 1) @ w(1, 64))) + x @ w(4, 64)",
    "x * shared",
    "jnp.log2(v) * ops.gelu(v)",
    # Before JAX 0.11 this is a loop that goes on until all rows are done.
    *[f"jax.vmap(jax.random.poisson)(jax.random.split({KEY}, rows), v)"]
    * (jax.__version_info__ >= (0, 11)),
    "jax.grad(lambda u: jnp.sin(ops.conv(image, u)).mean())(w(2, 2, 3, 2))",
]
MIXING = [
    "jnp.cumsum(x, 0)",
    "jnp.sort(v), jnp.argmax(x, 0), jnp.flip(x, 0)",
    "x[1:] - x[:-1], x[::2], x[:7] * y[7:], jnp.roll(x, 1, 0) * y",
    "jnp.tanh(x[label] @ w(4, 4)) * y",
    "x[jnp.arange(rows)[::-1], label], x[(jnp.arange(rows) + 1) % rows, label]",
    "x.at[label].add(y), x.at[label, label].set(2.0)",
    "jnp.pad(x, ((1, 1), (0, 0))), lax.pad(x, 0.0, ((1, -1, 0), (0, 0, 0)))",
    "x.reshape(4, rows) * v, x.reshape(7, 8)",
    "jnp.concatenate([x, w(3, 4)]) @ y.T",
    "jnp.bitwise_or.reduce(n, 0), jnp.bitwise_and.reduce(k, 0)",
    "lax.scan(lambda h, row: (jnp.tanh(h + row), h), w(4), x)",
    "lax.scan(lambda t, row: (t + row, t), w(4), x)",
    "lax.scan(lambda a, _: (jnp.tanh(a - a.mean(0)), None), x, length=2)[0]",
    "lax.scan(lambda t, s: (t * t / 9 + s.mean(), None), 1.0, seq.swapaxes(0, 1))[0]",
    "lax.while_loop(lambda a: a.max() < 9, lambda a: a * 2 + 1, x)",
    "jax.vmap(lambda a: lax.while_loop(lambda c: c < 9, lambda c: c * 2 + 1, a))(v)",
    "lax.cond(w() > 0, lambda: x - x.mean(0), lambda: x[::-1])",
    "lax.reduce_window(x, 0.0, lax.add, (2, 1), (1, 1), 'SAME')",
    "x * jax.random.uniform(jax.random.key(3, impl='rbg'), x.shape)",
    "jnp.fft.fft(x, axis=0).real",
    f"jax.random.gamma({KEY}, x + 1), v * jax.random.beta({KEY}, 1.0, 1.0, v.shape)",
]
PAIRS = [
    "jax.nn.logsumexp(x @ y.T, 0) + jax.nn.logsumexp(x @ y.T, 1)",
    "((x @ y.T) * (2 * jnp.eye(rows) - 1)).sum(1)",
    "jnp.square(x[:, None] - y[None]).sum(-1).min(0)",
    "jnp.log(jnp.where(v[None] >= v[:, None], jnp.exp(x[:, 0])[None], 0).sum(1))",
    "(lambda s: (s + s.T).mean(1) - jnp.diagonal(s))(x @ y.T)",
]
# One adds up rows within a `cond`, and one reads from a flat table of all rows' entries.
WHOLE_HERE = {"AugMix", "ContrastLimitedAdaptiveHistogramEqualization"}
# Stock Keras cannot compile these on JAX, with the table's arguments.
UNTRACEABLE = {
    "MaxNumBoundingBoxes",
    "RandomCrop",
    "ops.bincount",
    "ops.nonzero",
    "ops.cholesky_inverse",
}


@pytest.mark.parametrize("group", in_groups(ROW_WISE, 11))
@pytest.mark.each_value
def test_what_treats_rows_apart_stays_in_micro_batches(group):
    assert check_cases(group, arrays.usual(ROWS)) == set()


@pytest.mark.parametrize("group", in_groups(MIXING + PAIRS, 9))
@pytest.mark.each_value
def test_what_mixes_rows_is_exact(group):
    check_cases(group, arrays.usual(ROWS))


@pytest.mark.slow
@pytest.mark.parametrize("group", in_groups(ROW_WISE + MIXING + PAIRS, 9))
@pytest.mark.parametrize(("rows", "size"), [(14, 1), (14, 5)])
def test_awkward_values_and_sizes(group, rows, size):
    check_cases(group, arrays.awkward(rows), size=size)


@pytest.mark.parametrize("group", in_groups(ROW_WISE + MIXING + PAIRS, 6, quick=5))
def test_on_two_devices(group, data_parallel):
    check_cases(group, arrays.usual(ROWS), size=3)


def test_each_cut_of_each_op_by_itself():
    """Each axis is tried, whether or not rows could lie on it."""
    inputs, tried = arrays.usual(4), set()
    for case in (case for case in ROW_WISE + MIXING if "7" not in case and "empty" not in case):
        given = [rng().uniform(0.1, 0.9, 256).astype("float32"), *inputs.values()]
        graph = Graph(jax.make_jaxpr(evaluator(case, inputs))(*given))
        known = dict(zip(graph.ins, given, strict=True))
        for op in graph.ops:
            args = [known.get(value, value.constant) for value in op.ins]
            known.update(zip(op.outs, op.bind(*args), strict=True))
            for cut in all_cuts(op):
                if (key := (op.name, cut.forms)) not in tried:
                    tried.add(key)
                    assert_alike(by_parts(op, cut, args), [*map(known.get, op.outs)])
    assert len({name for name, _ in tried}) > 50


HALVES = Cutting(2, 2, 1)


def all_cuts(op):
    for position, value in enumerate(op.values):
        for axis, length in enumerate(value.shape):
            yield from table.cuts_of(op, position, Along(axis, (length,)), HALVES)


def by_parts(op, cut, args):
    @jax.jit
    def run(*args):
        parts = []
        for part in HALVES.parts():
            own = [part.take(a, f) if f else a for a, f in zip(args, cut.forms, strict=False)]
            parts.append(cut.run(part, *own) if cut.run else op.bind(*own))
        for i, (value, form) in enumerate(zip(op.outs, cut.forms[len(args) :], strict=True)):
            result = jnp.zeros(value.shape, value.aval.dtype)
            for part, own in zip(HALVES.parts(), parts, strict=True):
                result = result if isinstance(form, Combined) else part.put(result, own[i], form)
            if isinstance(form, Combined):
                result = form.value(jnp.stack([own[i] for own in parts])).astype(result.dtype)
            results.append(result)
        return results

    results = []
    return run(*map(jnp.asarray, args))


def without(cases, names):
    return [case for case in cases if case.partition("(")[0] not in names]


@pytest.mark.parametrize("group", in_groups(without(namespaces.cases(), UNTRACEABLE), 25, quick=5))
def test_the_functions_of_keras(group):
    assert check_cases(group, arrays.usual(ROWS)) == set()


# These take strings or tables, which only TensorFlow has.
NOT_ON_JAX = {"HashedCrossing", "Hashing", "IntegerLookup", "StringLookup", "TextVectorization"}
LAYERS = [case for case in stock.layer_cases() if case[0] not in NOT_ON_JAX | UNTRACEABLE]


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")  # Keras's RNNs.
@pytest.mark.parametrize("group", in_groups(LAYERS, 6, quick=5))
def test_the_layers_of_keras(group):
    layers, calls = stock.made(keras.layers, group, ", training=True")
    inputs = arrays.usual(ROWS)
    for call in calls.values():
        evaluator(call, inputs, layers)(None, *map(jnp.asarray, inputs.values()))
    found = check_cases(
        list(calls.values()), inputs, {k: differentiable(v) for k, v in layers.items()}
    )
    assert found <= {calls[name] for name in (stock.MIXING_LAYERS | WHOLE_HERE) & calls.keys()}


def differentiable(layer):
    """Also returns the gradients for the layer's weights."""

    def call(*args, **kwargs):
        def loss(weights):
            others = layer.non_trainable_variables
            results = layer.stateless_call(weights, others, *args, **kwargs)
            return jnp.sin(jax.tree.leaves(results)[0].astype("float32")).mean(), results

        weights = [variable.value for variable in layer.trainable_variables]
        return loss(weights)[1], jax.lax.stop_gradient(jax.grad(lambda w: loss(w)[0])(weights))

    return call


@pytest.mark.parametrize("group", in_groups(stock.loss_cases(), 12, quick=2))
def test_the_losses_of_keras(group):
    losses, calls = stock.made(keras.losses, group, ", sample_weight=v")
    found = check_cases(list(calls.values()), arrays.usual(ROWS), losses)
    assert found <= {calls[name] for name in stock.MIXING_LOSSES & calls.keys()}


@pytest.mark.filterwarnings("ignore:You are passing weight as `float`")  # Keras's IoU.
@pytest.mark.parametrize("group", in_groups(stock.metric_cases(), 16, quick=2))
def test_the_metrics_of_keras(group):
    metrics, calls = stock.made(keras.metrics, group, ", sample_weight=v")
    inputs = arrays.usual(ROWS)
    for call in calls.values():
        evaluator(call, inputs, metrics)(None, *map(jnp.asarray, inputs.values()))
    assert check_cases(list(calls.values()), inputs, metrics, gradients=False) == set()


def test_the_docs_list_what_runs_whole():
    page = (TESTS.parent / "docs" / "backends.md").read_text()
    assert {name for name in WHOLE_HERE if f"`{name.rpartition('.')[2]}`" not in page} == set()


def test_an_op_without_a_rule_runs_whole(monkeypatch):
    monkeypatch.delitem(table.RULES, "tanh")
    plan = check(lambda x: jnp.tanh(x * 2).sum(), arrays.usual(ROWS)["x"])
    assert [op.name for op in whole(plan)] == ["tanh"]


def changing(name, change):
    """Makes each op of this name look as if a newer JAX had traced it."""
    original = Op.__init__

    def init(op, equation, *args):
        is_changed = equation.primitive.name == name
        params = change(equation.params) if is_changed else equation.params
        original(op, equation.replace(params=params), *args)
        op.bind = lambda *own, **changes: Op.bind(plain, *own, **changes)
        original(plain := object.__new__(Op), equation, *args)

    return init


@pytest.mark.with_a_bug
@pytest.mark.parametrize("name", ["scan", "dot_general", "reduce_sum"])
@pytest.mark.parametrize(
    "change", [lambda params: {**params, "novel": 1}, lambda _: {}], ids=["added", "removed"]
)
@pytest.mark.each_value
def test_an_op_whose_parameters_have_changed_runs_whole(name, change, monkeypatch):
    def function(x):
        return jax.lax.scan(lambda h, _: (jnp.sin(h), None), x @ jnp.ones((4, 2)), length=2)[0].sum(
            1
        )

    monkeypatch.setattr(Op, "__init__", changing(name, change))
    assert [op.name for op in whole(check(function, arrays.usual(ROWS)["x"]))] == [name]


def test_our_own_primitives_mean_the_same_when_whole():
    cutting = Cutting.of([ROWS], 4)

    def function(x):
        sums = micro_batch_sum.bind(x, segments=(ROWS,), cutting=cutting)
        return sums, pooled_moments.bind(jnp.stack([x, sums, x], 1))

    x = arrays.usual(ROWS)["x"]
    assert not whole(check(function, x))
    np.testing.assert_allclose(jax.vmap(function)(x[None])[0][0, -1], x[12:].sum(0), 1e-6)
    assert whole(check(function, x, size=5))


@pytest.mark.parametrize("case", PAIRS)
@pytest.mark.each_value
def test_pairs_take_memory_linear_in_the_rows(case):
    inputs = {name: arrays.usual(1024)[name] for name in "xyv"}

    def function(*given):
        return jax.grad(lambda own: evaluator(case, inputs)(None, *own).mean())(given)

    plan = plan_of(function, *inputs.values(), size=16)
    memory = jax.jit(plan).lower((), tuple(inputs.values())).compile().memory_analysis()
    # A minimum along the cut axis keeps its matrix, so that its gradient finds the same bits.
    assert memory.temp_size_in_bytes < 4 * 1024**2 * (1.5 if ".min(0)" in case else 0.25)
