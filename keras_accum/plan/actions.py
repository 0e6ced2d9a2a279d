"""What a node does when it runs. A function from tensors to tensors is an action too."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from keras_accum._support.aliases import Tensor

# A length is an `int`, or None where only a run can tell it.
StaticShape = Sequence[Any]
# The tensors that a total carries from one micro-batch to the next.
Carried = list[Tensor]


class Total:
    """How the micro-batches' results of a meet combine. This base class only waits for them.

    A loop calls `start` once, `add` for each micro-batch, and `finish` at its end. `buffer` is the
    number of a variable that holds the total meanwhile, if one is idle and fits.
    """

    dtype: Any = None
    shape: StaticShape = ()
    buffer: int | None = None
    # The error for parts whose shapes do not fit, where that can happen.
    shape_error: str | None = None
    # Whether the result has all rows of its parts.
    is_join = False

    def start(self) -> Carried:
        return []

    def add(self, state: Carried, *parts: Tensor) -> Carried:
        return state

    def finish(self, state: Carried) -> Tensor | None:
        """Returns the result of one replica."""
        return None

    def merge(self, results: Tensor) -> Tensor:
        """Returns the result over all replicas, given theirs along a new first axis."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Given:
    """A tensor that `emit` has at hand, by a name below. `key` tells several of a kind apart.

    Between the loops: "input" (a component of the replica's share), "capture", "total" (the rows
    over all replicas) and "seed" (a random number that all replicas share). Within a loop: "start"
    and "count" (of the micro-batch in the share), "offset" (its first row in the batch) and
    "ordinal" (its number among all replicas' micro-batches). The key of those that count rows is
    the number of their group. In a held window, each micro-batch has its own "input".
    """

    name: str
    key: int = 0


@dataclasses.dataclass(eq=False)
class Constant:
    """A small tensor that is made anew wherever it is used, so that no loop has to carry it."""

    make: Callable[[], Tensor]


class Merge:
    """The result of a `cond`. Its inputs are the selector, then one value for each way."""

    def __init__(self, ways: int | None) -> None:
        self.ways = ways


# A node without an action is only ever looked at, in the dry run of a loop's body.
Action: TypeAlias = Callable[..., Any] | Given | Constant | Merge | Total | None
