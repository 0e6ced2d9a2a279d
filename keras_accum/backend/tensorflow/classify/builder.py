"""Collects the plan's nodes while the rules go through the traced step."""

import collections
import contextlib
import dataclasses
import functools
import logging
import math
import traceback
from collections.abc import Callable, Container, Hashable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from keras_accum._support import messages
from keras_accum._support.aliases import Function
from keras_accum.backend.tensorflow.classify.values import Value
from keras_accum.backend.tensorflow.graph import places
from keras_accum.backend.tensorflow.graph.totals import Reduced
from keras_accum.backend.tensorflow.graph.traced_ops import Check, after
from keras_accum.plan.actions import Action, Constant, Given, Total
from keras_accum.plan.assumptions import Assumption
from keras_accum.plan.errors import Unproven
from keras_accum.plan.nodes import Branch, Kind, Node, Port
from keras_accum.plan.report import Reason

K = TypeVar("K")
T = TypeVar("T")
_NO_ATTEMPT = "it has no rule, or its rule did not try to cut it"

_UNSTACKABLE = (
    "The batches of this window differ in a length other than their rows, but the step needs them "
    "stacked, at {}. Reduce that axis first, pad all batches to one length, or pass "
    "`hold_batches=False`, which averages the batches' own gradients."
)


class Fork(NamedTuple):
    """A `Branch`, whose selector a loop may compute by itself."""

    whole: Port
    inside: Port
    number: int
    ways: int | None


class Note(NamedTuple):
    """Something to tell the user, if its node turns out to be needed."""

    kind: Reason
    node: Node
    op: tf.Operation | None
    values: Sequence[Value] = ()


@dataclasses.dataclass(frozen=True)
class Target:
    """What a plan is made for, beside the traced step itself.

    Attributes:
        in_xla: Whether the step was traced for XLA.
        has_workers: Whether some replicas live in other processes.
        refused: What the plan may not assume.
        seed_offset: What is added to the seeds of `tf.random`. Each plan counts its draws from
            zero, so two plans of one step must differ in this.
        rows: A guess at the rows of a batch. It decides whether pairs are worth cutting.
        other_rows: The same for each further group of inputs.
        has_fixed_rows: Whether the plan is for exactly those numbers, and no others.
        cuts_all_pairs: Whether to cut even the pairs that are small.
        is_held: Whether the micro-batches are those of a held window.
        is_within_row: Whether the step is the body of another plan's loop, and its rows are the
            positions of a second axis. No block keeps those apart.
        repeats_draws: Whether another plan draws the step's random numbers too, and must agree.
    """

    replicas: int = 1
    in_xla: bool = False
    has_workers: bool = False
    refused: Container[Assumption] = ()
    seed_offset: int = 0
    rows: int = 1
    other_rows: Sequence[int] = ()
    has_fixed_rows: bool = False
    cuts_all_pairs: bool = False
    is_held: bool = False
    is_within_row: bool = False
    repeats_draws: bool = False

    @property
    def is_in_pieces(self) -> bool:
        """Whether the batch comes in several pieces, whose other lengths may differ."""
        return self.replicas > 1 or self.is_held


class Builder:
    """Collects the nodes that rules make, and takes them back if a rule fails.

    Attributes:
        nodes: All nodes, in an order in which they could run.
        roots: The nodes that must run, though no result needs them.
        assumptions: What the nodes check, by the number in each check's message.
        forks: The branches that new nodes lie in.
        origin: The traced op that new nodes are made for.
        is_dry_run: Whether new nodes are only looked at, and then dropped.
        most_rows: From this many rows on, a pair that the plan leaves whole is worth cutting.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self._rule_states: dict[type, Any] = {}
        # For each op, the line at which its rule last gave up. It is kept only for debugging.
        self._gave_up: dict[tf.Operation, traceback.FrameSummary] = {}
        self.nodes: list[Node] = []
        self.roots: list[Node] = []
        self.notes: list[Note] = []
        self.assumptions: list[Assumption] = []
        self.forks: tuple[Fork, ...] = ()
        self.origin: tf.Operation | None = None
        self.is_dry_run = False
        self.most_rows = math.inf
        self._cache: collections.ChainMap[Hashable, Any] = collections.ChainMap()
        self._undo: list[Callable[[], object]] = []

    def state_of(self, kind: type[T]) -> T:
        """Returns the one object of a kind, in which a family of rules keeps what it has seen."""
        return self._rule_states.setdefault(kind, kind())

    # Changes that a failed rule takes back

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Takes back all that the block has made and changed, if it raises."""
        lists: list[list[Any]] = [self.nodes, self.roots, self.notes, self.assumptions]
        lengths, changes, origin = list(map(len, lists)), len(self._undo), self.origin
        try:
            yield
        except Exception as error:
            if messages.logger.isEnabledFor(logging.DEBUG):
                self._gave_up[origin] = traceback.extract_tb(error.__traceback__)[-1]
            while len(self._undo) > changes:
                self._undo.pop()()
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]
            self.origin = origin
            raise

    def put(self, mapping: MutableMapping[K, T], key: K, value: T) -> None:
        """Sets an entry of a mapping in a way that a failed attempt takes back."""
        if key in mapping:
            self._undo.append(functools.partial(mapping.__setitem__, key, mapping[key]))
        else:
            self._undo.append(functools.partial(mapping.pop, key))
        mapping[key] = value

    def append(self, items: list[T], item: T) -> None:
        self._undo.append(items.pop)
        items.append(item)

    # Nodes

    def add(self, kind: Kind, action: Action, inputs: Sequence[Port], **fields: Any) -> Port:
        guard = tuple(
            Branch(
                fork.whole if kind is Kind.ONCE else fork.inside, fork.number, fork.ways, fork.whole
            )
            for fork in self.forks
        )
        node = Node(kind, action, list(inputs), guard=guard, origin=self.origin, **fields)
        self.nodes.append(node)
        if node.is_effect or node.is_check:
            self.roots.append(node if kind is Kind.ONCE else self.end_of(node))
        return Port(node)

    def once(self, action: Action, *inputs: Port, **fields: Any) -> Port:
        return self.add(Kind.ONCE, action, inputs, **fields)

    def row(self, action: Action, *inputs: Port, **fields: Any) -> Port:
        return self.add(Kind.ROW, action, inputs, **fields)

    def meet(self, total: Total, *inputs: Port) -> Port:
        if self.target.is_held and self.origin is not None and None in total.shape:
            total.shape_error = _UNSTACKABLE.format(places.place_of(self.origin))
        return self.add(Kind.MEET, total, inputs, is_verbatim=False)

    def compute(self, action: Action, *inputs: Port, **fields: Any) -> Port:
        """Makes a node that runs in a loop if any of its inputs does, and else once."""
        in_loop = any(port.node.kind is Kind.ROW for port in inputs)
        return self.add(Kind.ROW if in_loop else Kind.ONCE, action, inputs, **fields)

    def end_of(self, node: Node) -> Node:
        """Makes a meet that is ready when a row op has run on all micro-batches."""
        return self.add(Kind.MEET, Total(), (), outputs=0, after=[node]).node

    def given(self, kind: Kind, name: str, key: int = 0) -> Port:
        is_verbatim = name not in ("total", "offset", "ordinal")
        return self.unguarded(
            (name, key), lambda: self.add(kind, Given(name, key), (), is_verbatim=is_verbatim)
        )

    def constant(self, value: object, dtype: tf.DType = tf.int32) -> Port:
        array = np.asarray(value, dtype.as_numpy_dtype)
        action = Constant(lambda: tf.constant(array, dtype))
        return self.unguarded((dtype, array.shape, array.tobytes()), lambda: self.once(action))

    def unguarded(self, key: Hashable, make: Callable[[], T]) -> T:
        """Like `cached`, for what holds in every branch."""
        with self.within(()):
            return self.cached(key, make)

    # Checks

    def assume(self, claim: str, holds: Function, *ports: Port, **options: Any) -> Port:
        """Has each run check `holds(*ports)`, and go on with another plan if it does not hold.

        Raises `Unproven` where no check can be made, or one has failed before. The options and
        the result are those of `require`.
        """
        assert self.origin is not None
        assumption = Assumption(claim, self.origin.type, places.place_of(self.origin))
        # The body of a `while` is never rewritten, so a check has no place in it.
        if self.is_dry_run or assumption in self.target.refused:
            raise Unproven
        self.assumptions.append(assumption)
        message = assumption.failure(len(self.assumptions) - 1)
        verdict = self.compute(holds, *ports)
        if self.target.has_workers and verdict.node.kind is Kind.ROW:  # All must fail together.
            verdict = self.meet(Reduced("All", tf.bool, ()), verdict)
        return self.require(message, verdict, **options)

    def require(
        self, message: str, verdict: Port, guarding: Port | None = None, guards_shapes: bool = True
    ) -> Port:
        """Has each run fail with the message unless the verdict is true.

        Returns what is to be used in place of `guarding`, a tensor that must wait for the check.
        """
        passed = self.compute(Check(message, guards_shapes), verdict, is_check=True)
        if guarding is None:
            return passed
        sizes = guarding.node.sizes[guarding.output : guarding.output + 1]
        return self.compute(after, guarding, passed, sizes=sizes)

    # What holds in the present branch and in those within it

    def known(self, key: Hashable) -> Any:
        entries = (
            self._cache.get((key, self.forks[:depth])) for depth in range(len(self.forks) + 1)
        )
        return next((made for made in entries if made is not None), None)

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """Calls `make` once for a key in this branch. Branches within it share the result."""
        if (made := self.known(key)) is None:
            made = make()
            self.put(self._cache.maps[0], (key, self.forks), made)
        return made

    def note(self, kind: Reason, port: Port, values: Sequence[Value] = ()) -> None:
        """Notes what to tell the user of the present op, if a plan turns out to need this node."""
        self.notes.append(Note(kind, port.node, self.origin, values))
        if kind == Reason.WHOLE and self.origin is not None:
            line = self._gave_up.get(self.origin)
            why = f"`{line.name}` gave up at {line.filename}:{line.lineno}" if line else _NO_ATTEMPT
            messages.logger.debug("`%s` runs whole: %s.", self.origin.name, why)

    @contextlib.contextmanager
    def made_for(self, op: tf.Operation) -> Iterator[None]:
        """Within the block, new nodes belong to this earlier op."""
        outer, self.origin = self.origin, op
        try:
            yield
        finally:
            self.origin = outer

    @contextlib.contextmanager
    def within(self, forks: tuple[Fork, ...]) -> Iterator[None]:
        outer, self.forks = self.forks, forks
        try:
            yield
        finally:
            self.forks = outer

    @contextlib.contextmanager
    def dry_run(self) -> Iterator[None]:
        """Drops all nodes that the block makes, once they have been looked at."""
        outer = dict(vars(self))
        self.nodes, self.roots, self.notes, self.forks, self.is_dry_run = [], [], [], (), True
        self._cache = self._cache.new_child()
        try:
            yield
        finally:
            vars(self).update(outer)
