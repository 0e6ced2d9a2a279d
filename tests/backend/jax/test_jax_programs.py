"""Seeded random programs with awkward values, planned, against the program itself."""

import os
import random

import arrays
import pytest
from jax_planning import check_cases

# From arrays of the shape (rows, 4) to one.
FORMS = [
    "jnp.tanh({} @ w(4, 4))",
    "({} * {})",
    "({} + {})",
    "jnp.where(b, {}, {})",
    "jnp.maximum({}, 0.5)",
    "jax.nn.softmax({}, 0)",
    "jax.nn.softmax({}, 1)",
    "({} - {}.mean(0))",
    "({} * (1 + keep[:, None] * {}).sum() / rows / 4)",
    "({} + {}.max(0))",
    "({} * jnp.var({}))",
    "jnp.cumsum({}, 0) / rows",
    "jnp.sort({}, 1)",
    "jnp.roll({}, 1, 0)",
    "({})[signed]",
    "({} + ({})[jnp.arange(rows), label][:, None])",
    "({}).at[label].add({})",
    "jnp.split(jnp.sin(jnp.concatenate([{}, {}])), 2)[1]",
    "jnp.sin(({}).T.reshape(-1)).reshape(4, -1).T",
    "({}).reshape(4, -1).T",
    "(jax.nn.softmax({} @ ({}).T) @ {})",
    "(jax.nn.softmax({} @ ({}).T, 0).T @ {})",
    "({} + (({}).T @ {})[0] / rows)",
    "({} * jax.random.uniform(jax.random.key(1), (rows, 4)))",
    "({} + jnp.arange(rows)[:, None] / rows)",
    "jax.checkpoint(lambda a: jnp.sin(a @ w(4, 4)))({})",
    "lax.cond(v.sum() > 3, lambda a, c: a * w(4), lambda a, c: c - a.mean(0), {}, {})",
    "lax.cond(w() > 0, lambda a, c: a * w(4) * c, lambda a, c: c, {}, {})",
    "lax.scan(lambda h, _: (jnp.tanh(h @ w(4, 4) + {}), None), {}, length=2)[0]",
    "lax.map(lambda row: row * w(4), {})",
]
FIRST = int(os.environ.get("KERAS_ACCUM_TEST_SEED", 0))


def program(choice, depth):
    if not depth:
        return choice("xy")
    form = choice(FORMS)
    return f"({form})".format(*(program(choice, choice(range(depth))) for _ in range(3)))


def check_seed(seed):
    choice = random.Random(FIRST + seed).choice
    rows, size = choice([(4, 1), (4, 3), (8, 2), (12, 4), (12, 5), (14, 4)])
    inputs = choice([arrays.usual, arrays.awkward])(rows)
    check_cases([program(choice, 4) for _ in range(2)], inputs, size=size)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(i, marks=pytest.mark.slow) for i in range(3, 20))]
)
@pytest.mark.each_value
def test_on_one_device(seed):
    check_seed(seed)


@pytest.mark.parametrize("seed", range(20, 30))
def test_on_two_devices(seed, data_parallel):
    check_seed(seed)
