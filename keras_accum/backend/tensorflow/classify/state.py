"""Keeps the step's reads, writes and other effects in their order."""

import copy
import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from keras_accum.backend.tensorflow.classify.builder import Builder, Fork
from keras_accum.backend.tensorflow.classify.values import Value
from keras_accum.backend.tensorflow.graph.actions import CALLING, Uncompiled, nested_ops
from keras_accum.backend.tensorflow.runtime import tf_internals
from keras_accum.plan.nodes import Kind, Node, Port

PYTHON = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
_LOOKUPS = frozenset({"LookupTableFindV2", "LookupTableSizeV2", "LookupTableExportV2"})
_HARMLESS = CALLING | _LOOKUPS | {"Identity", "Assert", "CheckNumerics", "Empty"}
# Stands for all that Python code and printing can reach.
WORLD = "world"


class Traits(NamedTuple):
    """What an op, or a function that it calls, does besides giving results and using variables."""

    draws: bool = False
    calls_python: bool = False
    has_effects: bool = False


def traits(op: tf.Operation) -> Traits:
    if not (op.op_def.is_stateful or op.type in CALLING | PYTHON):
        return Traits()
    draws = calls_python = has_effects = False
    for inner in nested_ops(op):
        if inner.type in PYTHON:
            calls_python = has_effects = True
        elif inner.op_def.is_stateful and inner.type not in _HARMLESS:
            if "seed2" in (attributes := inner.node_def.attr):
                # cuDNN's recurrent ops take seeds, but draw only for their dropout.
                draws = draws or not inner.type.startswith("Cudnn") or attributes["dropout"].f > 0
            elif not _is_on_variable(inner.type):
                has_effects = True
    return Traits(draws, calls_python, has_effects)


def _is_on_variable(kind: str) -> bool:
    return "Var" in kind or kind.startswith("Resource") or kind.startswith("Rng")


class State:
    def __init__(self, builder: Builder, variables: Mapping[Value, tf.Variable]) -> None:
        self.builder = builder
        # By the value of their handle.
        self.variables = dict(variables)
        self._last_write: dict[Any, Node] = {}
        self._reads: dict[Any, tuple[Node, ...]] = {}
        # What each variable is known to hold, and in which branches.
        self._held: dict[Value, tuple[tuple[Fork, ...], Value | None]] = {}

    def for_trial(self) -> "State":
        trial = copy.copy(self)
        trial._last_write, trial._reads, trial._held = {}, {}, {}
        return trial

    @property
    def written(self) -> Collection[Any]:
        return self._last_write.keys()

    def read(self, handle: Value, dtype: tf.DType, shape: Any) -> Value:
        """A read takes what was assigned last without asking, so that the write can wait."""
        forks, value = self._held.get(handle, ((), None))
        if value is None or forks != self.builder.forks[: len(forks)]:
            assert handle.whole
            read = functools.partial(_read, dtype=dtype)
            value = Value(dtype, shape, whole=self.builder.once(read, handle.whole, is_read=True))
            assert value.whole
            self.order(value.whole.node, reads=[handle])
            self.hold(handle, value)
        return value

    def hold(self, handle: Value, value: Value) -> None:
        self.builder.put(self._held, handle, (self.builder.forks, value))

    def forget(self, handle: Any) -> None:
        self.builder.put(self._held, handle, ((), None))

    def write(self, handle: Value, action: Any, *inputs: Port) -> None:
        assert handle.whole
        port = self.builder.once(action, handle.whole, *inputs, outputs=0, is_effect=True)
        self.order(port.node, writes=[handle])

    def snapshot(self, handle: Value) -> Port:
        """A handle to the variable as it is now, for a loop that may run after it has changed."""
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
        """The resources that the op may change."""
        handles = [(t, v) for t, v in zip(op.inputs, inputs, strict=True) if t.dtype == tf.resource]
        if not handles:
            return []
        changed = {id(tensor) for tensor in tf_internals.written_resources(op)}
        return [
            value
            for tensor, value in handles
            if id(tensor) in changed and (value in self.variables or traits(op).has_effects)
        ]

    def order(self, node: Node, reads: Iterable[Any] = (), writes: Iterable[Any] = ()) -> None:
        """Puts a node that uses these resources after those that it must follow."""
        builder, node.reads, node.writes = self.builder, tuple(reads), tuple(writes)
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
