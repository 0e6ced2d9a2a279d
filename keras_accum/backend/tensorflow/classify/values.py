"""What is known of each tensor of the traced step, and where the plan has it."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from keras_accum.backend.tensorflow.graph.traced_ops import attributes_of
from keras_accum.plan import sizes
from keras_accum.plan.errors import Unproven
from keras_accum.plan.nodes import Port
from keras_accum.plan.sizes import Dim

Shape = tuple[Dim, ...]
# A shape in which None stands for a length that a rule does not know.
PartialShape = Sequence[Dim | None]


class Pointer(NamedTuple):
    """Marks integers that are positions on an axis with rows, each within its own micro-batch.

    Within a loop they count from the micro-batch's start. With `axis`, only one column is meant.
    After multiplying by a `stride`, there is room to add smaller numbers, and `added` is the most
    that has been. Unless it `is_certain`, they may lead out of their micro-batch, which is checked
    where they are used as indices.
    """

    target: Dim
    axis: int | None = None
    column: int = 0
    stride: Dim = 1
    is_certain: bool = True
    added: Dim = 0


class Fact:
    """Something that one family of rules knows of a value. Each family defines its own kinds."""

    @classmethod
    def of(cls, value: "Value | None") -> Self | None:
        """Returns the fact of this kind that the value has, if any."""
        return (
            next((fact for fact in value.facts if isinstance(fact, cls)), None) if value else None
        )

    def bytes(self, rows: int) -> float | None:
        """Returns a guess at the value's size, if this fact knows it better than the shape does."""
        return None


@dataclasses.dataclass(frozen=True)
class Pair(Fact):
    """The value has several axes of rows, and is cut along one of them.

    Attributes:
        work: A guess at what it costs to compute it again from tensors that are no pairs.
        recut: Computes it again, cut along another axis or in another layout.
    """

    work: float = math.inf
    recut: "Callable[[int, Dim], Value] | None" = None


class Wholeness(enum.Enum):
    """What it costs to have a tensor with rows whole."""

    # A loop has to make its parts, and to join them.
    NEEDS_LOOP = enum.auto()
    # It can be made from sizes alone, as zeros can, or from a total that a loop has left.
    CHEAP = enum.auto()
    # Ops that ran whole have made it, so its memory is spent already.
    RAN_WHOLE = enum.auto()


class TracedOp:
    """An op of the step with the values of its inputs. A value's `source` is one.

    Its methods raise `Unproven` where the answer is not known while planning.

    Attributes:
        selectors: The conditions of the `cond`s and `switch_case`s that it lies in.
        results: Its results, once its rule has ended.
        options: For a `cond` or a `switch_case`, what each result is in each branch.
    """

    # Whether a rule has made it up, so that the step as it was traced does not run it.
    is_rewritten = False

    def __init__(
        self, op: tf.Operation, inputs: list["Value"], selectors: tuple["Value", ...]
    ) -> None:
        self.op, self.type, self.inputs, self.selectors = op, op.type, inputs, selectors
        self.results: list[Value] = []
        self.options: Sequence[Sequence[Value]] = ()

    @functools.cached_property
    def attributes(self) -> dict[str, tf.compat.v1.AttrValue]:
        return attributes_of(self.op)

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.op.get_attr(name) if name in self.attributes else default

    def constant(self, index: int) -> np.ndarray:
        """Returns the numbers that an input holds."""
        if (array := self.inputs[index].constant) is None:
            raise Unproven
        return array

    def axes(self, index: int, rank: int) -> list[int]:
        """Returns the axes that an input names, counted from the first."""
        return [int(axis) % max(rank, 1) for axis in self.constant(index).flat]

    @property
    def is_local(self) -> bool:
        """Whether it takes a tensor that lives in a block."""
        return any(value.is_local for value in self.inputs)

    @property
    def depends_on_rows(self) -> bool:
        """Whether it takes a tensor that has rows, or a count of them."""
        return any(value.has_rows or value.counts_rows for value in self.inputs)

    @property
    def has_constant_rows(self) -> bool:
        """Whether the trace knows the number of an input's rows, so that the op may hold it."""
        shapes = [tensor.shape for tensor in self.op.inputs]
        return any(
            value.axis is not None and shape.rank and shape[value.axis] is not None
            for value, shape in zip(self.inputs, shapes, strict=True)
        )

    @functools.cached_property
    def follows_whole(self) -> bool:
        """Whether its inputs are whole already, so that cutting it up would save no memory."""
        cut = [value for value in self.inputs if value.has_rows]
        return all(value.whole and not Pair.of(value) for value in cut) and any(
            value.ran_whole or (not value.has_rows and any(map(sizes.grows, value.shape or ())))
            for value in self.inputs
        )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Value:
    """One tensor of the large batch's step. Rules make new values, and never change one.

    Attributes:
        shape: Its lengths in the large batch, or None if not even its rank is known.
        axis: The axis that micro-batches cut, if any.
        inside: Where a loop has the micro-batch's part. If there is no `axis`, this is the loop's
            own copy of the tensor.
        whole: Where all of it is, if it need not be joined first. `Views.whole` remembers here
            what it has joined.
        rebuild: Makes all of it, where joining the parts would give something else.
        is_local: Whether it lives in a block, where a micro-batch is all there is.
        entries: For a few integers, such as a shape, the sizes that they are.
        pointer: Is set if its numbers are positions among the rows.
        absolute: For a pointer that arithmetic has made, the same numbers as the large batch has.
        source: The op that made it.
        facts: What else is known of it. `Fact.of` looks one up.
    """

    dtype: tf.DType
    shape: Shape | None
    axis: int | None = None
    inside: Port | None = None
    whole: Port | None = None
    rebuild: Callable[[], Port] | None = None
    wholeness: Wholeness = Wholeness.NEEDS_LOOP
    is_local: bool = False
    entries: np.ndarray | None = None
    pointer: Pointer | None = None
    absolute: Port | None = None
    source: TracedOp | None = None
    facts: tuple[Fact, ...] = ()

    def with_facts(self, *facts: Fact | None) -> "Value":
        """Returns the value with these facts in place of any others of their kinds."""
        new = tuple(fact for fact in facts if fact is not None)
        old = tuple(fact for fact in self.facts if type(fact) not in map(type, new))
        return replace(self, facts=old + new) if new else self

    def with_pointer(self, pointer: Pointer | None) -> "Value":
        return self if pointer is self.pointer else replace(self, pointer=pointer)

    @property
    def op(self) -> tf.Operation:
        """The traced op that made it. An input of the step has none."""
        assert self.source
        return self.source.op

    @property
    def ran_whole(self) -> bool:
        return self.wholeness is Wholeness.RAN_WHOLE

    @property
    def dims(self) -> Shape:
        if self.shape is None:
            raise Unproven
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def rows(self) -> Dim:
        """The length of the axis that is cut, with its layout."""
        if self.axis is None:
            raise Unproven
        return self.dims[self.axis]

    @property
    def has_rows(self) -> bool:
        """Whether it differs between micro-batches."""
        is_bound = self.inside is not None and self.rebuild is not None
        return self.axis is not None or self.is_local or is_bound

    @property
    def grows(self) -> bool:
        """Whether its size depends on the batch's."""
        return self.has_rows or any(map(sizes.grows, self.shape or ()))

    @property
    def counts_rows(self) -> bool:
        return self.entries is not None and any(map(sizes.grows, self.entries.flat))

    @property
    def has_uncut_rows(self) -> bool:
        """Whether its shape or its entries count rows that micro-batches do not share out."""
        entries = () if self.entries is None else self.entries.flat
        return any(map(sizes.is_uncut, [*(self.shape or ()), *entries]))

    @property
    def constant(self) -> np.ndarray | None:
        if self.entries is None or sizes.symbols_of(self.entries.flat):
            return None
        return self.entries.astype(self.dtype.as_numpy_dtype)

    @property
    def is_zeros(self) -> bool:
        if self.entries is not None:
            return all(entry == 0 for entry in self.entries.flat)
        if call := self.made_by("Fill"):
            return call.inputs[1].is_zeros
        if call := self.made_by("Const"):
            return not np.any(tf.get_static_value(call.op.outputs[0]))
        if call := self.made_by("Reshape", "BroadcastTo", "Cast"):
            return call.inputs[0].is_zeros
        return bool(self.made_by("ZerosLike"))

    def made_by(self, *kinds: str) -> TracedOp | None:
        """Returns its source, if that is an op of one of these types."""
        return self.source if self.source and self.source.type in kinds else None

    def before(self, *kinds: str) -> "Value":
        """Returns the value that this was made from, by any number of ops of these types."""
        return call.inputs[0].before(*kinds) if (call := self.made_by(*kinds)) else self

    def bytes(self, rows: int = 1) -> float:
        """Returns a guess at its size in a batch of so many rows."""
        for fact in self.facts:
            if (size := fact.bytes(rows)) is not None:
                return size
        elements = np.prod([max(sizes.estimate(dim, rows), 1) for dim in self.shape or ()])
        return float(elements) * (32 if self.dtype == tf.string else self.dtype.size)

    def static_shape(self) -> list[int | None] | None:
        if self.shape is None:
            return None
        return [dim if isinstance(dim, int) else None for dim in self.shape]


def as_numbers(pointer: Value) -> Value:
    """Returns a pointer's true numbers as a value that is no pointer."""
    return replace(pointer, inside=pointer.absolute, pointer=None, absolute=None)


def entries_array(items: object, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Makes an array that holds sizes and Python's own integers."""
    array = np.array(items, dtype=object)
    return array if shape is None else array.reshape(shape)
