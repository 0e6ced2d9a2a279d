"""Plans a function of arrays, and holds the plan to the function itself on the whole input."""

import functools
import re

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax import lax
from reference import assert_array_alike, rng

from keras_accum._support.settings import Settings
from keras_accum.backend.jax import findings
from keras_accum.backend.jax.planning import Plan

ROWS = 14


def plan_of(function, *inputs, size=4, state=(), model=None, **options):
    """`function` takes the state's arrays and then the inputs."""
    settings = Settings(micro_batch_size=size, **options)

    def step(own, data):
        return function(*own, *data)

    return Plan(model or keras.Model(), step, (tuple(state), inputs), size, settings)


def check(function, *inputs, state=(), tolerance=1e-4, **options):
    plan = plan_of(function, *inputs, state=state, **options)
    assert_alike(jax.jit(plan)(tuple(state), inputs), jax.jit(function)(*state, *inputs), tolerance)
    return plan


def whole(plan):
    """The ops that run on all rows, of any size."""
    return [op for each in plan.scheduled.all() for op, _ in findings.run_whole(each, 0)]


def assert_alike(ours, expected, tolerance=1e-4):
    """Relative to each array's largest entry."""
    assert jax.tree.structure(ours) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(ours), jax.tree.leaves(expected), strict=True
    ):
        if jnp.issubdtype(b.dtype, jax.dtypes.prng_key):
            a, b = map(jax.random.key_data, (a, b))
        assert_array_alike(a, b, tolerance, path)


def evaluator(case, names, helpers=None):
    """Makes a function of a case's text. `w(*shape)` cuts a weight from its first argument."""

    def run(weights, *arrays):
        def w(*shape):
            return weights[: np.prod(shape, dtype=int)].reshape(shape)

        known = {"jax": jax, "jnp": jnp, "lax": lax, "keras": keras, "ops": keras.ops, "np": np}
        given = dict(zip(names, arrays, strict=True))
        return eval(case, {**known, **(helpers or {}), **given, "w": w, "rows": len(arrays[0])})

    return run


def differentiated(function):
    """Also returns the gradients of a loss on the results, for all floating-point arguments."""

    def is_float(array):
        return isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jnp.floating)

    def both(*arrays):
        def loss(floats):
            results = function(*(floats.get(i, array) for i, array in enumerate(arrays)))
            terms = [jnp.sin(own).mean() for own in jax.tree.leaves(results) if is_float(own)]
            return sum(terms, jnp.float32(0)), results

        floats = {i: array for i, array in enumerate(arrays) if is_float(array)}
        try:
            return jax.grad(loss, has_aux=True)(floats)
        except (NotImplementedError, ValueError, TypeError):  # JAX has no gradient for an op.
            return function(*arrays)

    return both


def check_cases(cases, inputs, helpers=None, gradients=True, runs=True, **options):
    """One plan for all the cases. Returns those of which some op runs on all rows."""
    words = set(re.findall(r"(?<![.\w])\w+", " ".join(cases))) | {"x"}
    names = [name for name in inputs if name in words]
    wrap = differentiated if gradients else lambda function: function

    def function(*arrays):
        results = {}
        for i, case in enumerate(cases):
            with jax.named_scope(f"case{i}_"), keras.StatelessScope():
                results[case] = wrap(evaluator(case, names, helpers))(*arrays)
        return results

    state = [rng().uniform(0.1, 0.9, 256).astype("float32")]
    go = functools.partial(check if runs else plan_of, function, state=state, **options)
    scopes = " ".join(str(op.sources[0].name_stack) for op in whole(go(*map(inputs.get, names))))
    return {cases[int(i)] for i in re.findall(r"case(\d+)_", scopes)}
