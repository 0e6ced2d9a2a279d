"""Writes instructions into the current graph, within the `cond`s and XLA functions they need."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from keras_accum._support.aliases import Function
from keras_accum.backend.tensorflow.graph.traced_ops import ConcreteFunction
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


class Tensors(collections.ChainMap[Hashable, tf.Tensor]):
    """The tensors that have been written so far. Constants are made where they are asked for."""

    def fetch(self, key: Hashable) -> tf.Tensor:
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
    waits_for: list[tf.Tensor] | None = None,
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
    for group in _regions(instructions, depth):
        done += len(group)
        written = dict.fromkeys(key for instruction in group for key in instruction.writes)
        results = [key for key in written if key in wanted or last_read.get(key, -1) >= done]
        must_wait = waits_for and any(instruction.waits for instruction in group)
        with tf.control_dependencies(waits_for) if must_wait else contextlib.nullcontext():
            token = _write_region(group, known, results, depth)
        if waits_for is not None and any(instruction.is_check for instruction in group):
            waits_for.append(token)


def _regions(instructions: Sequence[Instruction], depth: int) -> Iterator[list[Instruction]]:
    """Groups the instructions that share an XLA function or a `cond`. Any other stands alone."""

    def region(instruction: Instruction) -> Hashable:
        is_guarded = len(instruction.guard) > depth
        return instruction.in_xla or (instruction.guard[depth].selector if is_guarded else object())

    return (list(members) for _, members in itertools.groupby(instructions, region))


def _write_region(
    group: Sequence[Instruction], known: Tensors, results: Sequence[Hashable], depth: int
) -> tf.Tensor:
    """Returns something that later ops can wait for."""
    if group[0].in_xla:
        return _compiled(group, known, results, depth)
    if len(group[0].guard) > depth:
        return _branches(group, known, results, depth)
    return _plain(group[0], known)


def _keys(instruction: Instruction) -> list[Hashable]:
    return [*instruction.reads, *(branch.selector for branch in instruction.guard)]


def _plain(instruction: Instruction, known: Tensors) -> tf.Tensor:
    results = instruction.run(*map(known.fetch, instruction.reads))
    tensors = results if isinstance(results, list | tuple) else [results]
    known.update(zip(instruction.writes, tensors, strict=False))
    return results


def _traced(
    instructions: Sequence[Instruction],
    known: Tensors,
    keys: Sequence[Hashable],
    depth: int,
    **options: bool,
) -> ConcreteFunction:
    """Traces a function of the instructions, which returns those of `keys` that they write.

    It also returns a token, which later ops can wait for.
    """

    def function() -> tuple[dict[int, tf.Tensor], tf.Tensor]:
        inner = known.new_child()
        write(instructions, inner, keys, [], depth)
        return {i: inner[key] for i, key in enumerate(keys) if key in inner.maps[0]}, tf.constant(0)

    return tf.function(function, autograph=False, **options).get_concrete_function()


def _compiled(
    instructions: Sequence[Instruction], known: Tensors, keys: Sequence[Hashable], depth: int
) -> tf.Tensor:
    plain = [instruction._replace(in_xla=False) for instruction in instructions]
    results, token = _traced(plain, known, keys, depth, jit_compile=True)()
    known.update({keys[i]: tensor for i, tensor in results.items()})
    return token


def _branches(
    instructions: Sequence[Instruction], known: Tensors, keys: Sequence[Hashable], depth: int
) -> tf.Tensor:
    """Writes a `cond`. What a branch does not give stays as it was, or is an unused stand-in."""
    selector, _, ways, _ = instructions[0].guard[depth]
    groups = [[i for i in instructions if i.guard[depth].number == way] for way in range(ways or 2)]
    functions = [_traced(group, known, keys, depth + 1) for group in groups]
    given = [function.structured_outputs[0] for function in functions]
    like = {i: tensor for outputs in given for i, tensor in outputs.items()}
    shapes: dict[Hashable, tf.Tensor] = {}
    # XLA takes a length that differs between branches for dynamic, and then often fails.
    for group, outputs in zip(groups, given, strict=True) if tf_internals.in_xla() else ():
        shapes |= _shapes(group, known, _of_open_shape(outputs, given, keys, known), depth + 1)

    def filler(i: int) -> tf.Tensor:
        return known[keys[i]] if keys[i] in known else _stand_in(like[i], shapes.get(keys[i]))

    branches = [functools.partial(_filled, function, len(keys), filler) for function in functions]
    choice = known.fetch(selector)
    results, token = tf.switch_case(choice, branches) if ways else tf.cond(choice, *branches)
    known.update(zip(keys, results, strict=True))
    return token


def _filled(
    branch: ConcreteFunction, count: int, filler: Callable[[int], tf.Tensor]
) -> tuple[list[tf.Tensor], tf.Tensor]:
    outputs, token = branch()
    return [outputs[i] if i in outputs else filler(i) for i in range(count)], token


def _of_open_shape(
    outputs: Mapping[int, tf.Tensor],
    of_all: Sequence[Mapping[int, tf.Tensor]],
    keys: Sequence[Hashable],
    known: Tensors,
) -> list[Hashable]:
    """Returns those of a branch's keys for which another one needs a stand-in of unknown shape."""
    lacking = [i for i in outputs if keys[i] not in known and any(i not in o for o in of_all)]
    return [keys[i] for i in lacking if not outputs[i].shape.is_fully_defined()]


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
