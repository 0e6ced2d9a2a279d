"""Collects the plan's nodes while the rules go through the traced step."""

import collections
import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from keras_accum.plan.actions import Constant, Given
from keras_accum.plan.nodes import Branch, Kind, Node, Port
from keras_accum.plan.totals import Total
from keras_accum.plan.values import Value

T = TypeVar("T")


class Fork(NamedTuple):
    """A `Branch`, whose selector a loop may compute by itself."""

    whole: Port
    inside: Port
    number: int
    ways: int | None


class Note(NamedTuple):
    """Something to tell the user, if its node turns out to be needed."""

    kind: str
    node: Node
    op: tf.Operation | None
    values: Sequence[Value] = ()


class Builder:
    """Attributes:
    nodes: In an order in which they could run.
    roots: The nodes that must run, though no result needs them.
    forks: The branches that new nodes are in.
    origin: The traced op that they are made for.
    """

    def __init__(self, replicas: int, in_xla: bool) -> None:
        self.replicas, self.in_xla = replicas, in_xla
        self.nodes: list[Node] = []
        self.roots: list[Node] = []
        self.notes: list[Note] = []
        self.forks: tuple[Fork, ...] = ()
        self.origin: tf.Operation | None = None
        self.is_trial = False
        self._cache: collections.ChainMap[Hashable, Any] = collections.ChainMap()

    def add(self, kind: Kind, action: Any, inputs: Sequence[Port], **fields: Any) -> Port:
        guard = tuple(
            Branch(fork.whole if kind is Kind.ONCE else fork.inside, fork.number, fork.ways)
            for fork in self.forks
        )
        node = Node(kind, action, list(inputs), guard=guard, origin=self.origin, **fields)
        self.nodes.append(node)
        if node.is_effect or node.is_check:
            self.roots.append(node if kind is Kind.ONCE else self.end_of(node))
        return Port(node)

    def once(self, action: Any, *inputs: Port, **fields: Any) -> Port:
        return self.add(Kind.ONCE, action, inputs, **fields)

    def row(self, action: Any, *inputs: Port, **fields: Any) -> Port:
        return self.add(Kind.ROW, action, inputs, **fields)

    def meet(self, total: Total, *inputs: Port) -> Port:
        return self.add(Kind.MEET, total, inputs, is_verbatim=False)

    def compute(self, action: Any, *inputs: Port, **fields: Any) -> Port:
        """In a loop if any of its inputs is, and once if not."""
        in_loop = any(port.node.kind is Kind.ROW for port in inputs)
        return self.add(Kind.ROW if in_loop else Kind.ONCE, action, inputs, **fields)

    def end_of(self, node: Node) -> Node:
        """A meet that is ready when a row op has run on all micro-batches."""
        return self.add(Kind.MEET, Total(), (), outputs=0, after=[node]).node

    def given(self, kind: Kind, name: str, key: int = 0) -> Port:
        is_verbatim = name not in ("total", "offset", "ordinal")
        return self._unguarded(
            (name, key), lambda: self.add(kind, Given(name, key), (), is_verbatim=is_verbatim)
        )

    def constant(self, value: Any, dtype: tf.DType = tf.int32) -> Port:
        array = np.asarray(value, dtype.as_numpy_dtype)
        action = Constant(lambda: tf.constant(array, dtype))
        return self._unguarded((dtype, array.shape, array.tobytes()), lambda: self.once(action))

    def _unguarded(self, key: Hashable, make: Callable[[], T]) -> T:
        with self.within(()):
            return self.cached(key, make)

    def checked(self, message: str, holds: Callable[..., Any], port: Port, *others: Port) -> Port:
        """`port`, but the run fails with the message unless `holds(port, *others)`."""

        def check(*tensors: tf.Tensor) -> tf.Tensor:
            assertion = tf.raw_ops.Assert(condition=holds(*tensors), data=[message])
            with tf.control_dependencies([assertion]):
                return tf.identity(tensors[0])

        sizes = port.node.sizes[port.output : port.output + 1]
        return self.compute(check, port, *others, sizes=sizes)

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave for this key, in the present branch or one around it."""
        for depth in range(len(self.forks) + 1):
            if (found := self._cache.get((key, self.forks[:depth]))) is not None:
                return found
        self._cache[key, self.forks] = made = make()
        return made

    def note(self, kind: str, port: Port, values: Sequence[Value] = ()) -> None:
        self.notes.append(Note(kind, port.node, self.origin, values))

    @contextlib.contextmanager
    def within(self, forks: tuple[Fork, ...]) -> Iterator[None]:
        outer, self.forks = self.forks, forks
        try:
            yield
        finally:
            self.forks = outer

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """What is built here is only looked at, and then dropped."""
        outer = dict(vars(self))
        self.nodes, self.roots, self.notes, self.forks, self.is_trial = [], [], [], (), True
        self._cache = self._cache.new_child()
        try:
            yield
        finally:
            vars(self).update(outer)
