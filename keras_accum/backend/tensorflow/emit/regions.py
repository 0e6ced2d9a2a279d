"""Writes instructions into the current graph, within the `cond`s and XLA functions they need."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_accum._support.aliases import Function, Tensor
from keras_accum.backend.tensorflow.runtime import tf_internals
from keras_accum.plan.actions import Constant
from keras_accum.plan.nodes import Branch, Port


class Instruction(NamedTuple):
    """One thing to write. It takes the tensors under `reads`, and gives those for `writes`."""

    run: Function
    reads: Sequence[Hashable]
    writes: Sequence[Hashable]
    guard: tuple[Branch, ...] = ()
    in_xla: bool = False
    waits: bool = False
    is_check: bool = False


class Tensors(collections.ChainMap[Hashable, Any]):
    """The tensors that have been written so far. Constants are made where they are asked for."""

    def fetch(self, key: Hashable) -> Tensor:
        if isinstance(key, Port) and isinstance(key.node.action, Constant):
            if key not in self.maps[0]:
                with tf.control_dependencies(None):
                    self[key] = key.node.action.make()
            return self.maps[0][key]
        return self[key]


def write(
    instructions: Sequence[Instruction],
    known: Tensors,
    wanted: Collection[Hashable],
    waits_for: list[Any] | None = None,
    depth: int = 0,
) -> None:
    """Writes the instructions in order.

    Args:
        instructions: In order.
        known: What they read, and where their results go.
        wanted: The keys that are read after them.
        waits_for: What the instructions that wait must wait for. Checks join it.
        depth: How many of each guard's branches the current graph is in already.
    """
    last_read = {key: i for i, instruction in enumerate(instructions) for key in _keys(instruction)}
    done = 0

    def region(instruction: Instruction) -> Hashable:
        return instruction.in_xla or (
            instruction.guard[depth].selector if len(instruction.guard) > depth else None
        )

    for key, members in itertools.groupby(instructions, region):
        group = list(members)
        done += len(group)
        written = dict.fromkeys(name for instruction in group for name in instruction.writes)
        results = [name for name in written if name in wanted or last_read.get(name, -1) >= done]
        for part in [group] if key else ([instruction] for instruction in group):
            must_wait = waits_for and any(instruction.waits for instruction in part)
            with tf.control_dependencies(waits_for) if must_wait else contextlib.nullcontext():
                if key is None:
                    token = _plain(part[0], known)
                else:
                    token = (_compiled if key is True else _branches)(part, known, results, depth)
            if waits_for is not None and any(instruction.is_check for instruction in part):
                waits_for.append(token)


def _keys(instruction: Instruction) -> list[Hashable]:
    return [*instruction.reads, *(branch.selector for branch in instruction.guard)]


def _plain(instruction: Instruction, known: Tensors) -> Any:
    results = instruction.run(*map(known.fetch, instruction.reads))
    tensors = results if isinstance(results, list | tuple) else [results]
    known.update(zip(instruction.writes, tensors, strict=False))
    return results


def _traced(
    instructions: Sequence[Instruction],
    known: Tensors,
    keys: Sequence[Hashable],
    depth: int,
    **options: Any,
) -> Any:
    """Traces a function of the instructions, which returns those of `keys` that they write.

    It also returns a token, which later ops can wait for.
    """

    def function() -> Any:
        inner = known.new_child()
        write(instructions, inner, keys, [], depth)
        return {i: inner[key] for i, key in enumerate(keys) if key in inner.maps[0]}, tf.constant(0)

    return tf.function(function, autograph=False, **options).get_concrete_function()


def _compiled(
    instructions: Sequence[Instruction], known: Tensors, keys: Sequence[Hashable], depth: int
) -> Any:
    plain = [instruction._replace(in_xla=False) for instruction in instructions]
    results, token = _traced(plain, known, keys, depth, jit_compile=True)()
    known.update({keys[i]: tensor for i, tensor in results.items()})
    return token


def _branches(
    instructions: Sequence[Instruction], known: Tensors, keys: Sequence[Hashable], depth: int
) -> Any:
    """Writes a `cond`. What a branch does not give stays as it was, or is an unused stand-in."""
    selector, _, ways, _ = instructions[0].guard[depth]
    groups = [[i for i in instructions if i.guard[depth].number == way] for way in range(ways or 2)]
    functions = [_traced(group, known, keys, depth + 1) for group in groups]
    given = [function.structured_outputs[0] for function in functions]
    like = {i: tensor for outputs in given for i, tensor in outputs.items()}
    # XLA takes a length that differs between branches for dynamic, and then often fails.
    shapes: dict[Hashable, tf.Tensor] = {}
    for group, outputs in zip(groups, given, strict=True) if tf_internals.in_xla() else ():
        lacking = [i for i in outputs if keys[i] not in known and any(i not in o for o in given)]
        unknown = [keys[i] for i in lacking if not like[i].shape.is_fully_defined()]
        shapes |= _shapes(group, known, unknown, depth + 1)

    def branch(function: Any) -> Callable[[], Any]:
        def run() -> Any:
            outputs, token = function()
            for i, key in enumerate(keys):
                if i not in outputs:
                    outputs[i] = known[key] if key in known else _stand_in(like[i], shapes.get(key))
            return [outputs[i] for i in range(len(keys))], token

        return run

    branches = [branch(function) for function in functions]
    choice = known.fetch(selector)
    results, token = tf.switch_case(choice, branches) if ways else tf.cond(choice, *branches)
    known.update(zip(keys, results, strict=True))
    return token


def _shapes(
    instructions: Sequence[Instruction], known: Tensors, keys: Sequence[Hashable], depth: int
) -> dict[Hashable, tf.Tensor]:
    """Returns the shapes that a branch gives these keys, by writing its ops outside of it too.

    XLA works shapes out while it compiles, and then drops the ops, whose results nothing reads.
    """
    needed, pure = set(keys), list[Instruction]()
    for instruction in reversed(instructions):
        if needed.intersection(instruction.writes):
            pure.insert(0, instruction)
            needed.update(_keys(instruction))
    if any(instruction.waits for instruction in pure):  # It may have an effect.
        return {}
    inner = known.new_child()
    write(pure, inner, keys, [], depth)
    return {key: tf.shape(inner[key]) for key in keys if inner[key].dtype != tf.variant}


def _stand_in(like: tf.Tensor, shape: tf.Tensor | None) -> tf.Tensor:
    if like.dtype == tf.variant:
        return tf.raw_ops.OptionalNone()
    if like.dtype == tf.resource:
        return tf.raw_ops.FakeParam(dtype=like.dtype, shape=())
    if shape is not None:
        return tf.ensure_shape(tf.zeros(shape, like.dtype), like.shape)
    lengths = [] if like.shape.rank is None else [1 if dim is None else dim for dim in like.shape]
    return tf.zeros(lengths, like.dtype)
