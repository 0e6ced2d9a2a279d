"""Keeps the step's reads, writes and other effects in their order."""

import contextlib
import functools
from collections.abc import Container, Hashable, Iterable, Iterator, KeysView
from typing import NamedTuple

import tensorflow as tf

from keras_accum._support.aliases import Function
from keras_accum.backend.tensorflow.classify.builder import Fork
from keras_accum.backend.tensorflow.classify.values import Shape, Value
from keras_accum.backend.tensorflow.classify.views import Views, refined
from keras_accum.backend.tensorflow.graph import op_table
from keras_accum.backend.tensorflow.graph.traced_ops import Uncompiled, nested_ops
from keras_accum.backend.tensorflow.runtime import tf_internals
from keras_accum.plan.nodes import Kind, Node, Port

# Stands for all that Python code and printing can reach.
WORLD = "world"


class Traits(NamedTuple):
    """What an op, or a function that it calls, does besides giving results and using variables."""

    draws: bool = False
    calls_python: bool = False
    has_effects: bool = False


def traits(op: tf.Operation) -> Traits:
    if not (op.op_def.is_stateful or op.type in op_table.CALLING | op_table.PYTHON):
        return Traits()
    draws = calls_python = has_effects = False
    for inner in nested_ops([op]):
        if inner.type in op_table.PYTHON:
            calls_python = has_effects = True
        elif inner.op_def.is_stateful and inner.type not in op_table.WITHOUT_EFFECT:
            if "seed2" in inner.node_def.attr:
                draws = draws or op_table.draws(inner)
            elif not _is_on_variable(inner.type):
                has_effects = True
    return Traits(draws, calls_python, has_effects)


def written_by(
    op: tf.Operation, inputs: Iterable[Value], variables: Container[Value]
) -> list[Value]:
    """Returns those of the op's inputs that are handles to something that it may change."""
    handles = [(t, v) for t, v in zip(op.inputs, inputs, strict=True) if t.dtype == tf.resource]
    if not handles:
        return []
    changed = {id(tensor) for tensor in tf_internals.written_resources(op)}
    return [
        value
        for tensor, value in handles
        if id(tensor) in changed and (value in variables or traits(op).has_effects)
    ]


def _is_on_variable(kind: str) -> bool:
    return "Var" in kind or kind.startswith("Resource") or kind.startswith("Rng")


class State:
    """The variables and other resources of the step, and the order in which it uses them.

    Attributes:
        captures: The variables and tensors from outside the step that it uses.
        variables: The variables among them, by the value of their handle.
    """

    def __init__(self, views: Views) -> None:
        self.builder, self.views = views.builder, views
        self.captures: list[tf.Variable | tf.Tensor] = []
        self.variables: dict[Value, tf.Variable] = {}
        self._last_write: dict[Hashable, Node] = {}
        self._reads: dict[Hashable, tuple[Node, ...]] = {}
        # What each variable is known to hold, and in which branches.
        self._values: dict[Hashable, tuple[tuple[Fork, ...], Value | None]] = {}

    def capture(self, tensor: tf.Tensor) -> Value:
        """Returns the value of a tensor from outside the step, such as a variable's handle."""
        variable = tf_internals.variable_behind(tensor)
        port = self.builder.given(Kind.ONCE, "capture", len(self.captures))
        self.builder.append(self.captures, tensor if variable is None else variable)
        value = self.views.with_symbols(
            Value(tensor.dtype, refined(None, tensor, None), whole=port)
        )
        if variable is not None:
            self.builder.put(self.variables, value, variable)
        return value

    @contextlib.contextmanager
    def dry_run(self) -> Iterator[None]:
        """Within the block no use of a resource is known, and none is remembered afterwards."""
        outer = self._last_write, self._reads, self._values
        self._last_write, self._reads, self._values = {}, {}, {}
        try:
            yield
        finally:
            self._last_write, self._reads, self._values = outer

    @property
    def written(self) -> KeysView[Hashable]:
        return self._last_write.keys()

    def read(self, handle: Value, dtype: tf.DType, shape: Shape | None) -> Value:
        """Returns a variable's value.

        If that was assigned in this step, it takes the assigned tensor, so that the write can wait.
        """
        forks, value = self._values.get(handle, ((), None))
        if value is None or forks != self.builder.forks[: len(forks)]:
            assert handle.whole
            read = functools.partial(_read, dtype=dtype)
            port = self.builder.once(read, handle.whole, is_read=True)
            self.order(port.node, reads=[handle])
            value = self.views.with_symbols(Value(dtype, shape, whole=port))
            self.remember(handle, value)
        return value

    def remember(self, handle: Value, value: Value) -> None:
        self.builder.put(self._values, handle, (self.builder.forks, value))

    def forget(self, handle: Hashable) -> None:
        self.builder.put(self._values, handle, ((), None))

    def write(self, handle: Value, action: Function, *inputs: Port) -> None:
        assert handle.whole
        port = self.builder.once(action, handle.whole, *inputs, outputs=0, is_effect=True)
        self.order(port.node, writes=[handle])

    def snapshot(self, handle: Value) -> Port:
        """Returns a handle to the variable as it is now, for a loop that may run later."""
        variable = self.variables[handle]
        value = self.read(handle, variable.dtype, tuple(variable.shape))

        def make(tensor: tf.Tensor) -> tf.Tensor:
            return tf_internals.scratch_variable(tf.ensure_shape(tensor, variable.shape))

        assert value.whole
        port = value.whole
        return self.builder.cached(
            ("snapshot", value), lambda: self.builder.once(Uncompiled(make), port)
        )

    def writes(self, op: tf.Operation, inputs: Iterable[Value]) -> list[Value]:
        return written_by(op, inputs, self.variables)

    def order(
        self, node: Node, reads: Iterable[Hashable] = (), writes: Iterable[Hashable] = ()
    ) -> None:
        """Puts a node that uses these resources after those that it must follow."""
        builder, node.reads, node.writes = self.builder, tuple(reads), (*dict.fromkeys(writes),)
        end = node if node.kind is Kind.ONCE else builder.end_of(node)
        for key in node.reads:
            node.after += filter(None, [self._last_write.get(key)])
            builder.put(self._reads, key, (*self._reads.get(key, ()), end))
        for key in node.writes:
            for reader in self._reads.get(key, ()):
                node.after.append(reader)
                if reader.kind is Kind.MEET:  # A later loop would see the change.
                    builder.put(vars(reader.after[0]), "is_repeatable", False)
                    builder.roots.append(reader)
            node.after += filter(None, [self._last_write.get(key)])
            builder.put(self._reads, key, ())
            builder.put(self._last_write, key, end)
            self.forget(key)


def _read(handle: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
