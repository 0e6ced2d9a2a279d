"""What is known of each tensor of the traced step, and where the plan has it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_accum.plan import sizes
from keras_accum.plan.nodes import Port
from keras_accum.plan.sizes import Dim

Shape = tuple[Dim, ...]


class Unproven(Exception):
    """A rule cannot show that its op keeps rows apart, so the op runs whole."""


class Pointer(NamedTuple):
    """Marks integers that are positions on an axis with rows, each within its own micro-batch.

    Within a loop they count from the micro-batch's start. With `axis`, only one column is meant.
    After multiplying by a `stride`, there is room to add smaller numbers. Unless it `is_certain`,
    they may lead out of their micro-batch, which is checked where they are used as indices.
    """

    target: Dim
    axis: int | None = None
    column: int = 0
    stride: Dim = 1
    is_certain: bool = True


class Fence(NamedTuple):
    """Marks the row splits of a ragged tensor, or their first or last entries (a `side`)."""

    rows: Dim
    entries: Dim
    side: str = "both"


class Items(NamedTuple):
    """What a TensorList holds. `along_rows`, it has one item for each row."""

    length: Dim | None = None
    item: "Value | None" = None
    along_rows: bool = False


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """One tensor of the large batch's step.

    Attributes:
        shape: None if not even the rank is known.
        axis: The axis that micro-batches cut, if any.
        inside: The micro-batch's part. Without an `axis`, the tensor as a loop computes it.
        whole: All of it, if that takes no joining.
        is_held: Whether `whole` needs no loop: it is made from sizes, or by ops that ran whole.
        is_paid: Whether it is the latter, so that its memory is spent anyway.
        is_local: Whether it lives in a block, where a micro-batch is all there is.
        entries: For a few integers, what they are.
        absolute: For a `pointer` that arithmetic made, its numbers from the batch's start.
        source: The `Call` that made it.
        rebuild: Gives `whole`, where joining the parts would not.
        content: For an Optional that a branch fills, what it holds there.
        contents: For one that several branches fill, its value in each, by their selector.
        is_one_row: In a loop over rows, whether all but the present row are zero.
        terms: In the body of a `while`, what must be verbatim for it to be a sum over rows.
    """

    dtype: tf.DType
    shape: Shape | None
    axis: int | None = None
    inside: Port | None = None
    whole: Port | None = None
    is_held: bool = False
    is_paid: bool = False
    is_local: bool = False
    entries: np.ndarray | None = None
    pointer: Pointer | None = None
    absolute: Port | None = None
    fence: Fence | None = None
    items: Items | None = None
    source: Any = None
    rebuild: Callable[[], Port] | None = None
    content: "Value | None" = None
    contents: "dict[Value, list[Value]]" = dataclasses.field(default_factory=dict)
    is_one_row: bool = False
    terms: list[Port] | None = None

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

    @property
    def is_new_list(self) -> bool:
        """Whether it is a TensorList that holds nothing yet, and would take items of any rows."""
        call = self.made_by("TensorListReserve", "EmptyTensorList")
        return bool(call) and call.inputs[0].entries is not None and not call.inputs[0].counts_rows

    def made_by(self, *kinds: str) -> Any:
        """Its `Call`, if that is of one of these op types."""
        return self.source if self.source and self.source.type in kinds else None

    def before(self, *kinds: str) -> "Value":
        """What it was, before ops of these types."""
        return call.inputs[0].before(*kinds) if (call := self.made_by(*kinds)) else self

    def bytes(self, rows: int = 1) -> float:
        """A guess at its size in a batch of so many rows."""
        if self.items:
            length, item, _ = self.items
            return (32 if length is None else sizes.estimate(length, rows)) * (
                item.bytes(rows) if item else 1024
            )
        elements = np.prod([max(sizes.estimate(dim, rows), 1) for dim in self.shape or ()])
        return float(elements) * (32 if self.dtype == tf.string else self.dtype.size)

    def static_shape(self) -> list[int | None] | None:
        if self.shape is None:
            return None
        return [dim if isinstance(dim, int) else None for dim in self.shape]


def as_numbers(pointer: Value) -> Value:
    """A pointer that has its `absolute` numbers, as a tensor like any other."""
    return dataclasses.replace(pointer, inside=pointer.absolute, pointer=None, absolute=None)


def entries_array(items: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """An array of sizes and Python's own integers."""
    array = np.array(items, dtype=object)
    return array if shape is None else array.reshape(shape)
