"""What a node does. Any plain function from tensors to tensors is an action too."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from keras_accum.backend.tensorflow.graph import places
from keras_accum.backend.tensorflow.runtime import tf_internals

_TRACE_ONLY = ("_class", "_output_shapes", "_gradient_op_type")


@dataclasses.dataclass(frozen=True)
class Given:
    """A tensor that `emit` has at hand, by a name below. `key` tells several of a kind apart.

    Between the loops: "input" (a component of the replica's share), "capture", "total" (the rows
    over all replicas) and "seed" (a random number that all replicas share). Within a loop: "start"
    and "count" (of the micro-batch in the share), "offset" (its first row in the batch) and
    "ordinal" (its number among all replicas' micro-batches).
    """

    name: str
    key: int = 0


@dataclasses.dataclass(eq=False)
class Constant:
    """It is made anew wherever it is used, so that no loop has to carry it."""

    make: Callable[[], tf.Tensor]


class Merge:
    """The result of a `cond`. Its inputs are the selector, then one value for each way."""

    def __init__(self, ways: int | None) -> None:
        self.ways = ways


@dataclasses.dataclass(eq=False)
class Copy:
    """A traced op, on other inputs.

    Attributes:
        in_xla: Whether it was traced in a function that must be compiled.
        draws: For an op that draws with `tf.random`, whether replicas must draw "alike" or "apart".
        is_single: Whether one replica runs it for all.
    """

    op: tf.Operation
    in_xla: bool = False
    draws: str | None = None
    is_single: bool = False

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        return {k: v for k, v in self.op.node_def.attr.items() if k not in _TRACE_ONLY}

    def __call__(self, *inputs: tf.Tensor, edit: Any = None) -> Sequence[tf.Tensor]:
        """`edit` changes the `NodeDef` of the op, and those of its functions."""
        op, attributes = self.op, self.attributes
        if edit or op.type in CALLING:
            definition = op.node_def
            for function in tf_internals.called_functions(definition.attr):
                function.name = tf_internals.import_function(op.graph, function.name, edit)
            if edit:
                edit(definition)
            attributes = {key: definition.attr[key] for key in attributes}
        create = functools.partial(tf_internals.create_op, op.type, inputs, attributes, op.name)
        if op.type == "Const" or places.is_gradient(op):
            return create().outputs
        return places.calling_from(places.place_of(op))(create).outputs


CALLING = frozenset(
    op
    for name in ("If", "Case", "While", "PartitionedCall")
    for op in (name, f"Stateless{name}", f"Stateful{name}")
) | {"For"}


def bytes_of(tensor: tf.Tensor) -> float:
    """Infinite unless it holds numbers, and the trace knows how many."""
    count, is_plain = tensor.shape.num_elements(), tensor.dtype.is_numeric or tensor.dtype.is_bool
    return count * tensor.dtype.size if is_plain and count is not None else math.inf


def bodies(op: tf.Operation) -> Iterator[tf.Graph]:
    """The graphs of the functions that an op calls, in the order of their attributes' names."""
    if tf_internals.is_function(op):
        yield tf_internals.function_graph(op, op.type, op.inputs)
    elif op.type in CALLING:
        inputs = op.inputs[1:] if op.type.endswith(("If", "Case")) else op.inputs
        for function in tf_internals.called_functions(op.node_def.attr):
            yield tf_internals.function_graph(op, function.name, inputs)


def nested_ops(op: tf.Operation) -> Iterator[tf.Operation]:
    """The op, and all that its functions hold."""
    yield op
    for body in bodies(op):
        for inner in body.get_operations():
            yield from nested_ops(inner)


@dataclasses.dataclass(eq=False)
class Own:
    """A function that stands for a traced op, and so is compiled where that would be."""

    function: Callable[..., Any]

    def __call__(self, *inputs: tf.Tensor) -> Any:
        return self.function(*inputs)


@dataclasses.dataclass(eq=False)
class Uncompiled:
    """A function that XLA cannot run."""

    function: Callable[..., Any]

    def __call__(self, *inputs: tf.Tensor) -> Any:
        return self.function(*inputs)
