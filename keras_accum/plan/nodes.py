"""The nodes that a plan is made of. Nothing here knows TensorFlow."""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from keras_accum._support.graphs import reach


class Kind(enum.Enum):
    ONCE = "runs once, between the loops"
    ROW = "runs on each micro-batch"
    MEET = "runs on each micro-batch, and has its result when the loop ends"


class Port(NamedTuple):
    """One result of a node."""

    node: "Node"
    output: int = 0


class Branch(NamedTuple):
    """One of the ways that a `cond` or a `switch_case` can take."""

    selector: Port
    number: int
    # How many ways there are. None stands for a `cond`, whose way 0 is the true one.
    ways: int | None
    # The same for all nodes of one `cond`, though a loop may compute its own selector.
    choice: Hashable = None


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    kind: Kind
    # What `emit` does for it: one of `actions`, or for a meet one of `totals`.
    action: Any
    inputs: list[Port]
    outputs: int = 1
    # It runs only if all these branches are taken.
    guard: tuple[Branch, ...] = ()
    # Nodes that come first, though it takes nothing from them.
    after: list["Node"] = dataclasses.field(default_factory=list)
    # The traced op that it was made for.
    origin: Any = None
    # Estimates for one row: the bytes of each result, and the work of computing them.
    sizes: tuple[float, ...] = ()
    work: float = 0.0
    # Whether a later loop may compute it again. If not, its results are kept.
    is_repeatable: bool = True
    # Whether the traced ops, given a micro-batch for a batch, would compute the same.
    is_verbatim: bool = True
    # Whether it only moves or rounds its one input.
    is_view: bool = False
    # Whether it is the result of a `cond`.
    is_merge: bool = False
    # Whether it gives a variable's value, which shares the variable's memory.
    is_read: bool = False
    # Whether it changes state, and whether it is there to fail.
    is_effect: bool = False
    is_check: bool = False
    # The variables and other resources that it reads, and those that it changes.
    reads: tuple[Hashable, ...] = ()
    writes: tuple[Hashable, ...] = ()

    def ports(self) -> list[Port]:
        """All that it reads."""
        return [*self.inputs, *(branch.selector for branch in self.guard)]

    def parents(self) -> list["Node"]:
        return [*(port.node for port in self.ports()), *self.after]


def ancestry(nodes: Iterable[Node], follow: Callable[[Node], bool] = lambda _: True) -> set[Node]:
    """The nodes, and all that they need by way of nodes to `follow`."""
    return reach(nodes, lambda node: node.parents() if follow(node) else ())
