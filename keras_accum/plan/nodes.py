"""The nodes that a plan is made of, and its loops."""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, Protocol

from keras_accum._support.iteration import reach
from keras_accum.plan.actions import Action, Total


class Kind(enum.Enum):
    """When a node runs."""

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


class Origin(Protocol):
    """The traced op that a node was made for. The backend knows more about it."""

    name: str
    device: str


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One thing that a plan does.

    Attributes:
        action: What it does. For a meet that is a `Total`.
        outputs: The number of its results.
        guard: It runs only if all of these branches are taken.
        after: The nodes that must come first, though it takes nothing from them.
        sizes: A guess at the bytes of each result, for one row.
        work: A guess at the bytes that computing them touches, for one row.
        is_repeatable: Whether a later loop may compute it again. If not, its results are kept.
        is_verbatim: Whether the traced ops would compute the same if a micro-batch were their
            whole batch. A `while` can run on a micro-batch only if all of its body is verbatim.
        is_view: Whether it only moves or rounds its one input.
        is_read: Whether it gives a variable's value, and so shares the variable's memory.
        is_effect: Whether it changes state.
        is_check: Whether it is there to fail on bad data.
        reads: The variables and other resources that it reads.
        writes: Those that it changes.
    """

    kind: Kind
    action: Action
    inputs: list[Port]
    outputs: int = 1
    guard: tuple[Branch, ...] = ()
    after: list["Node"] = dataclasses.field(default_factory=list)
    origin: Origin | None = None
    sizes: tuple[float, ...] = ()
    work: float = 0.0
    is_repeatable: bool = True
    is_verbatim: bool = True
    is_view: bool = False
    is_read: bool = False
    is_effect: bool = False
    is_check: bool = False
    reads: tuple[Hashable, ...] = ()
    writes: tuple[Hashable, ...] = ()

    @property
    def total(self) -> Total:
        """How the micro-batches' results combine. Only a meet has this."""
        assert isinstance(self.action, Total)
        return self.action

    def ports(self) -> list[Port]:
        """Returns all the tensors that it needs, with the selectors of its branches."""
        return [*self.inputs, *(branch.selector for branch in self.guard)]

    def results(self) -> list[Port]:
        return [Port(self, i) for i in range(self.outputs)]

    def parents(self) -> list["Node"]:
        return [*(port.node for port in self.ports()), *self.after]


def ancestry(nodes: Iterable[Node], follow: Callable[[Node], bool] = lambda _: True) -> set[Node]:
    """Returns the nodes and all that they need, going on only through nodes to `follow`."""
    return reach(nodes, lambda node: node.parents() if follow(node) else ())


@dataclasses.dataclass
class Loop:
    """One pass over the micro-batches.

    Attributes:
        nodes: Its row ops and meets, in order.
        reads: What it takes from earlier loops, and of that what no later one will (`frees`).
        keeps: What it leaves for later ones.
        before: What runs once, ahead of it.
    """

    nodes: list[Node]
    reads: list[Port] = dataclasses.field(default_factory=list)
    frees: list[Port] = dataclasses.field(default_factory=list)
    keeps: list[Port] = dataclasses.field(default_factory=list)
    before: list[Node] = dataclasses.field(default_factory=list)

    @property
    def meets(self) -> list[Node]:
        return [node for node in self.nodes if node.kind is Kind.MEET]
