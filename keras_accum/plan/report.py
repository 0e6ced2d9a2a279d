"""What a plan has to tell its user: why each loop is there, what runs whole and what is trusted."""

import dataclasses
import enum
import os
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from rich import filesize

from keras_accum.plan.nodes import Kind, Loop, Node, ancestry

OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
# From this many bytes on, running whole is worth a notice.
LARGE = 2**20
# How many of the tensors at the peak are named.
NAMED_AT_PEAK = 3


class Place(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"

    @classmethod
    def innermost(
        cls, frames: Iterable[traceback.FrameSummary], libraries: tuple[str, ...]
    ) -> Self:
        """Returns the last of these places that lies neither in our folder nor in a library's."""
        places = [cls(frame.filename, frame.lineno or 0, frame.name) for frame in frames]
        outside = [place for place in places if not place.file.startswith((OUR_FOLDER, "<"))]
        # A replica's thread has none of the user's frames, and Keras's say more than ours.
        of_user = [place for place in outside if not place.file.startswith(libraries)]
        return (of_user or outside or places or [cls("?", 0, "?")])[-1]

    @classmethod
    def of_error(cls, error: BaseException, libraries: tuple[str, ...]) -> Self:
        return cls.innermost(traceback.extract_tb(error.__traceback__), libraries)


class Reason(enum.StrEnum):
    """Why an op is worth telling of."""

    WHOLE = "whole"
    MEET = "meet"
    LARGE = "large"
    # It is a block, which runs on each micro-batch without a proof that it may.
    POOLED = "pooled"
    STOCK = "stock"
    VOUCHED = "vouched"
    BY_BATCH = "by_batch"
    # It keeps the step from being streamed.
    MIXES_ROWS = "mixes rows"
    WRITES = "writes"
    SHARED_NOISE = "shared noise"
    OWN_GRADIENT = "own gradient"
    NEEDS_ROWS = "needs rows"
    # It keeps the step from being compiled with XLA.
    SIZED_BY_DATA = "sized by data"
    WHOLE_IN_BRANCH = "whole in a branch"
    LIST = "list"


TRUSTED = (Reason.POOLED, Reason.STOCK, Reason.VOUCHED, Reason.BY_BATCH)
_WORDS = {
    Reason.WHOLE: "runs on all rows at once",
    Reason.MEET: "a later loop needs its result",
    Reason.LARGE: "is among the largest tensors at the peak",
    Reason.POOLED: "normalises each micro-batch by its own moments",
    Reason.STOCK: "a Keras layer that treats each row by itself",
    Reason.VOUCHED: "marked `row_wise`",
    Reason.BY_BATCH: "the model, which takes each batch as a whole of its own",
    Reason.MIXES_ROWS: "may depend on other rows, or on a row's position or their number",
    Reason.WRITES: "changes state",
    Reason.SHARED_NOISE: "draws random numbers that batches would not share as rows do",
    Reason.OWN_GRADIENT: "has a gradient of its own, which may depend on other rows",
    Reason.NEEDS_ROWS: "would fail on a replica that gets no rows",
    Reason.SIZED_BY_DATA: "gives a size that the data decides",
    Reason.WHOLE_IN_BRANCH: "runs on all rows at once within a `cond`",
    Reason.LIST: "belongs to a loop that mixes rows or draws random numbers",
}
_TO_COMPILE = {
    Reason.SIZED_BY_DATA: "multiply by a mask instead",
    Reason.WHOLE_IN_BRANCH: "choose with `where`",
    Reason.LIST: "do that outside the loop",
}


@dataclasses.dataclass(frozen=True)
class Finding:
    """An op of the step, and what the plan does about it.

    Attributes:
        op: The op's type. For a trusted call it is the layer's class, or "row_wise".
        layer: The name of the innermost layer that made it, if any.
        file: With `line`, the last place in the user's own code that led to it.
        size: The bytes of the largest tensor that it needs for all rows at once.
    """

    op: str
    layer: str | None
    file: str
    line: int
    size: int = 0
    kind: Reason = Reason.WHOLE

    @property
    def reason(self) -> str:
        return _WORDS[self.kind]

    def __str__(self) -> str:
        what = f"the layer '{self.layer}'" if self.layer else "the code"
        return f"{what} at {self.file}, line {self.line}"


def one_for_each_place(findings: Iterable[Finding]) -> list[Finding]:
    """Returns the first finding of each layer and line, with the largest size that any has."""
    by_place: dict[Hashable, Finding] = {}
    for new in findings:
        old = by_place.setdefault(key := (new.layer, new.file, new.line), new)
        by_place[key] = dataclasses.replace(old, size=max(old.size, new.size))
    return list(by_place.values())


class LoopReason(NamedTuple):
    """Why a loop is there, in words, and the meet that ends it if a later loop waits for one."""

    why: str
    meet: Finding | None = None


def why_loops(loops: Sequence[Loop], find: Callable[[list[Any]], Finding]) -> list[LoopReason]:
    """Returns each loop's reason. `find` names one of the ops that a later loop waits for."""

    def needs(loop: Loop) -> set[Node]:
        in_loop = set(loop.nodes)
        return ancestry(loop.nodes, lambda node: node.kind is Kind.ONCE or node in in_loop)

    def why(number: int, loop: Loop) -> LoopReason:
        for later in needed[number + 1 :]:
            if ops := [m.origin for m in loop.meets if m in later and m.origin is not None]:
                return LoopReason(_WORDS[Reason.MEET], find(ops))
        return LoopReason(
            "the sums for the update and the logs" if loop.meets else "restores what was not kept"
        )

    needed = list(map(needs, loops))
    return [why(*pair) for pair in enumerate(loops)]


@dataclasses.dataclass(frozen=True)
class MemoryUse:
    """Estimates of a step's tensors on one device, in bytes.

    Attributes:
        peak: With the plan, in micro-batches of `micro_batch_size` rows.
        unsplit_peak: Without it.
        expected_saving: What micro-batches would save if all that has rows were cut into them.
        accumulators: What the plan holds all the time, and the unsplit step does not.
        largest: The few tensors that weigh most at the plan's peak.
        within_row: If a row is cut too, the positions in one pass and in the row.
    """

    peak: int
    unsplit_peak: int
    micro_batch_size: int
    expected_saving: int
    accumulators: int
    largest: Sequence[Finding]
    within_row: tuple[int, int] | None = None

    @property
    def saves_too_little(self) -> bool:
        saving = self.unsplit_peak - self.peak + self.accumulators
        return self.expected_saving >= LARGE and saving < self.expected_saving / 2


@dataclasses.dataclass(frozen=True)
class PlanReport:
    """All that is told of one plan.

    Attributes:
        loops: One entry for each loop.
        whole: One entry for each line and layer that runs on all rows at once.
        trusted: The blocks.
        obstacle: What makes a step that was meant for XLA run without it.
        memory: How much the plan saves.
    """

    loops: Sequence[LoopReason]
    whole: Sequence[Finding]
    trusted: Sequence[Finding]
    obstacle: Finding | None
    memory: MemoryUse

    def memory_notices(self) -> Iterator[tuple[Hashable, str]]:
        """Yields each notice with a key that stays the same from plan to plan."""
        memory = self.memory
        for tensor in sorted(self.whole, key=lambda tensor: -tensor.size):
            if tensor.size >= LARGE:
                text = (
                    f"Memory grows with the batch, because {tensor} runs on all rows at once "
                    f"({filesize.decimal(tensor.size)}). If it treats each row by itself, mark its "
                    "layer or function with `keras_accum.row_wise`."
                )
                yield (tensor.layer, tensor.file, tensor.line), text
        if memory.saves_too_little and all(tensor.size < LARGE for tensor in self.whole):
            because = "".join(f", above all for {tensor}" for tensor in memory.largest[:1])
            text = (
                f"Micro-batches save little memory here: the peak is about "
                f"{filesize.decimal(memory.peak)}{because}, against "
                f"{filesize.decimal(memory.unsplit_peak)} unsplit. `keras_accum.explain` shows "
                "what is needed for all rows at once."
            )
            yield "saves little", text

    def time_notices(self) -> Iterator[tuple[Hashable, str]]:
        if obstacle := self.obstacle:
            text = (
                f"The step runs without XLA, because {obstacle} {obstacle.reason}. To have it "
                f"compiled, {_TO_COMPILE[obstacle.kind]}."
            )
            yield (obstacle.kind, obstacle.file, obstacle.line), text
