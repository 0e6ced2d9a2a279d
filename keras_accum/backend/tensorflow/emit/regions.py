"""Writes a run of steps into the current graph, within the `cond`s and XLA functions they need."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_accum.backend.tensorflow.graph.actions import Constant
from keras_accum.plan.nodes import Branch, Port


class Step(NamedTuple):
    """Takes the tensors under `reads`, and gives those for `writes`."""

    run: Callable[..., Any]
    reads: Sequence[Hashable]
    writes: Sequence[Hashable]
    guard: tuple[Branch, ...] = ()
    in_xla: bool = False
    waits: bool = False
    is_check: bool = False


class Scope(collections.ChainMap[Hashable, Any]):
    """The tensors that steps have given. Constants are made when and where they are asked for."""

    def fetch(self, key: Hashable) -> Any:
        if isinstance(key, Port) and isinstance(key.node.action, Constant):
            if key not in self.maps[0]:
                with tf.control_dependencies(None):
                    self[key] = key.node.action.make()
            return self.maps[0][key]
        return self[key]


def write(
    steps: Sequence[Step],
    scope: Scope,
    wanted: Collection[Hashable],
    gate: list[Any] | None = None,
    depth: int = 0,
) -> None:
    """Args:
    steps: In order.
    scope: What they read, and where their results go.
    wanted: The keys that are read after them.
    gate: What the steps that wait must wait for. Checks join it.
    depth: How many of each guard's branches the current graph is in already.
    """
    last_read = {key: i for i, step in enumerate(steps) for key in _keys(step)}
    done = 0

    def region(step: Step) -> Hashable:
        return step.in_xla or (step.guard[depth].selector if len(step.guard) > depth else None)

    for key, members in itertools.groupby(steps, region):
        group = list(members)
        done += len(group)
        written = dict.fromkeys(name for step in group for name in step.writes)
        results = [name for name in written if name in wanted or last_read.get(name, -1) >= done]
        for part in [group] if key else ([step] for step in group):
            is_gated = gate and any(step.waits for step in part)
            with tf.control_dependencies(gate) if is_gated else contextlib.nullcontext():
                if key is None:
                    token = _plain(part[0], scope)
                else:
                    token = (_compiled if key is True else _branches)(part, scope, results, depth)
            if gate is not None and any(step.is_check for step in part):
                gate.append(token)


def _keys(step: Step) -> list[Hashable]:
    return [*step.reads, *(branch.selector for branch in step.guard)]


def _plain(step: Step, scope: Scope) -> Any:
    results = step.run(*map(scope.fetch, step.reads))
    tensors = results if isinstance(results, list | tuple) else [results]
    scope.update(zip(step.writes, tensors, strict=False))
    return results


def _traced(
    steps: Sequence[Step], scope: Scope, keys: Sequence[Hashable], depth: int, **options: Any
) -> Any:
    """A function that runs the steps. It returns those of `keys` that they write, and a token."""

    def function() -> Any:
        inner = scope.new_child()
        write(steps, inner, keys, [], depth)
        return {i: inner[key] for i, key in enumerate(keys) if key in inner.maps[0]}, tf.constant(0)

    return tf.function(function, autograph=False, **options).get_concrete_function()


def _compiled(steps: Sequence[Step], scope: Scope, keys: Sequence[Hashable], depth: int) -> Any:
    plain = [step._replace(in_xla=False) for step in steps]
    results, token = _traced(plain, scope, keys, depth, jit_compile=True)()
    scope.update({keys[i]: tensor for i, tensor in results.items()})
    return token


def _branches(steps: Sequence[Step], scope: Scope, keys: Sequence[Hashable], depth: int) -> Any:
    """What a branch does not give stays as it was, or is an empty stand-in that no one reads."""
    selector, _, ways, _ = steps[0].guard[depth]
    functions = [
        _traced(
            [step for step in steps if step.guard[depth].number == number], scope, keys, depth + 1
        )
        for number in range(ways or 2)
    ]
    like = {i: tensor for f in functions for i, tensor in f.structured_outputs[0].items()}

    def branch(function: Any) -> Callable[[], Any]:
        def run() -> Any:
            own, token = function()
            stand_ins = ((i, key) for i, key in enumerate(keys) if i not in own)
            own |= {i: scope[key] if key in scope else _empty(like[i]) for i, key in stand_ins}
            return [own[i] for i in range(len(keys))], token

        return run

    branches = [branch(function) for function in functions]
    choice = scope.fetch(selector)
    results, token = tf.switch_case(choice, branches) if ways else tf.cond(choice, *branches)
    scope.update(zip(keys, results, strict=True))
    return token


def _empty(like: tf.Tensor) -> tf.Tensor:
    if like.dtype == tf.variant:
        return tf.raw_ops.OptionalNone()
    if like.dtype == tf.resource:
        return tf.raw_ops.FakeParam(dtype=like.dtype, shape=())
    shape = [] if like.shape.rank is None else [dim or 0 for dim in like.shape]
    return tf.zeros(shape, like.dtype)
