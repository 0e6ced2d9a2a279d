"""Looks into traced ops, and holds the actions that TensorFlow's nodes can have."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

import tensorflow as tf

from keras_accum._support.aliases import Data, Function
from keras_accum.backend.tensorflow.graph import op_table, places
from keras_accum.backend.tensorflow.runtime import tf_internals
from keras_accum.plan.nodes import Node

ConcreteFunction: TypeAlias = tf.types.experimental.ConcreteFunction

_TRACE_ONLY = ("_class", "_output_shapes", "_gradient_op_type")


def attributes_of(op: tf.Operation) -> dict[str, tf.compat.v1.AttrValue]:
    """Returns the attributes that say what the op does, without those that only the trace needs."""
    return {key: value for key, value in op.node_def.attr.items() if key not in _TRACE_ONLY}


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

    def __call__(
        self, *inputs: tf.Tensor, edit: Callable[[tf.compat.v1.NodeDef], None] | None = None
    ) -> Sequence[tf.Tensor]:
        """Makes the op anew. `edit` changes its `NodeDef`, and those of its functions."""
        op, attributes = self.op, attributes_of(self.op)
        if edit or op.type in op_table.CALLING:
            definition = op.node_def
            for function in tf_internals.called_functions(definition.attr):
                function.name = tf_internals.import_function(op.graph, function.name, edit)
            if op.type in op_table.BRANCHING:
                for shape in definition.attr["output_shapes"].list.shape:
                    for dim in shape.dim:
                        dim.size = dim.size or -1
            if edit:
                edit(definition)
            attributes = {key: v for key, v in definition.attr.items() if key not in _TRACE_ONLY}
        create = functools.partial(tf_internals.create_op, op.type, inputs, attributes, op.name)
        if op.type == "Const" or places.is_gradient(op):
            return create().outputs
        return places.calling_from(places.place_of(op))(create).outputs


def bytes_of(tensor: tf.Tensor) -> float:
    """Returns the tensor's size, or infinity if the trace does not know it."""
    count, is_plain = tensor.shape.num_elements(), tensor.dtype.is_numeric or tensor.dtype.is_bool
    return count * tensor.dtype.size if is_plain and count is not None else math.inf


def bodies(op: tf.Operation) -> Iterator[tf.Graph]:
    """Yields the graphs of the functions that an op calls, ordered by their attributes' names."""
    if tf_internals.is_function(op):
        yield tf_internals.function_graph(op, op.type, op.inputs)
    elif op.type in op_table.CALLING:
        inputs = op.inputs[1:] if (op.type in op_table.BRANCHING) else op.inputs
        for function in tf_internals.called_functions(op.node_def.attr):
            yield tf_internals.function_graph(op, function.name, inputs)


def nested_ops(ops: Iterable[tf.Operation]) -> Iterator[tf.Operation]:
    """Yields the ops, and all those that their functions hold."""
    for op in ops:
        yield op
        for body in bodies(op):
            yield from nested_ops(body.get_operations())


@dataclasses.dataclass(eq=False)
class Substitute:
    """A function that stands for a traced op, and so is compiled where that would be."""

    function: Function

    def __call__(self, *inputs: tf.Tensor) -> Data:
        return self.function(*inputs)


@dataclasses.dataclass(eq=False)
class Uncompiled:
    """A function that XLA cannot run."""

    function: Function

    def __call__(self, *inputs: tf.Tensor) -> Data:
        return self.function(*inputs)


@dataclasses.dataclass(eq=False)
class Check:
    """Fails with the message unless its input is true. XLA would drop it, so it is never compiled.

    Attributes:
        guards_shapes: Whether later ops depend on it for their shapes. XLA fails on wrong shapes
            but not on wrong numbers, so other checks can wait until the compiled code has run.
    """

    message: str
    guards_shapes: bool

    def __call__(self, holds: tf.Tensor) -> tf.Tensor:
        return checked(holds, holds, self.message)


def checked(tensor: tf.Tensor, holds: tf.Tensor, message: str) -> tf.Tensor:
    """Returns the tensor, or fails with the message unless `holds` is true."""
    return after(tensor, tf.raw_ops.Assert(condition=holds, data=[message]))


def after(tensor: tf.Tensor, passed: tf.Tensor | tf.Operation) -> tf.Tensor:
    """Returns the tensor once a check has passed."""
    with tf.control_dependencies([passed]):
        return tf.identity(tensor)


def op_of(node: Node) -> tf.Operation:
    """Returns the traced op that the node is a copy of, or None if it does something else."""
    return node.action.op if isinstance(node.action, Copy) else None


def type_of(node: Node) -> str | None:
    return getattr(op_of(node), "type", None)
