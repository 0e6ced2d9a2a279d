"""What a plan has to tell its user: why each loop is there, what runs whole, what is trusted."""

import dataclasses
from collections.abc import Collection, Hashable, Iterable, Iterator

import keras
import tensorflow as tf

from keras_accum._support import keras_internals
from keras_accum.backend.tensorflow.classify.builder import Note
from keras_accum.backend.tensorflow.graph import places
from keras_accum.backend.tensorflow.schedule.program import Program
from keras_accum.plan.nodes import Kind, Node, ancestry
from keras_accum.plan.schedule import Loop

# From this many bytes on, running whole is worth a notice.
_LARGE = 2**20
_TRUST = {
    "pooled": "normalises each micro-batch by its own moments",
    "stock": "a Keras layer that treats each row by itself",
    "vouched": "marked `row_wise`",
    "trusted": "code that no graph shows",
}
_OBSTACLES = {
    "sized by data": ("gives a size that the data decides", "multiply by a mask instead"),
    "whole in a branch": ("runs on all rows at once within a `cond`", "choose with `where`"),
    "list": (
        "belongs to a loop that mixes rows or draws random numbers",
        "do that outside the loop",
    ),
}


@dataclasses.dataclass(frozen=True)
class Finding:
    """An op of the step, and what the plan does about it.

    Attributes:
        op: The op's type, or "call" for the call of a layer or a function.
        layer: The name of the innermost layer that made it, if any.
        file: With `line`, the last place in the user's own code that led to it.
        size: The bytes of the largest tensor that it needs for all rows at once.
    """

    op: str
    layer: str | None
    file: str
    line: int
    reason: str
    size: int = 0
    kind: str = "whole"

    def __str__(self) -> str:
        where = f" in layer '{self.layer}'" if self.layer else ""
        return f"`{self.op}`{where} at {self.file}, line {self.line}"


def megabytes(size: float) -> str:
    return f"{size / 1e6:.3g} MB"


def finding(model: keras.Model, op: tf.Operation, reason: str, size: float = 0) -> Finding:
    names = {layer.name for layer in keras_internals.all_layers(model) if layer is not model}
    place = places.place_of(op)
    return Finding(op.type, places.layer_of(op, names), place.file, place.line, reason, int(size))


class Findings:
    """`rows` is the batch's number of rows, if it is known."""

    def __init__(self, model: keras.Model, program: Program, rows: int | None) -> None:
        self._model, self._program, self._rows = model, program, rows or 1

    def _notes(self, *kinds: str) -> list[Note]:
        return [note for note in self._program.notes if note.kind in kinds and note.op is not None]

    @property
    def whole(self) -> list[Finding]:
        """One for each line and layer. Gradients are listed only where nothing else is."""
        notes = self._notes("whole")
        forward = {_scope(note.op) for note in notes if not places.is_gradient(note.op)}
        found: dict[Hashable, Finding] = {}
        for note in notes:
            size = max((value.bytes(self._rows) for value in note.values if value.grows), default=0)
            is_told = _scope(note.op) in forward or _follows_whole(note)
            if not (places.is_gradient(note.op) and is_told):
                new = finding(self._model, note.op, "runs on all rows at once", size)
                old = found.setdefault((new.layer, new.file, new.line), new)
                found[new.layer, new.file, new.line] = dataclasses.replace(
                    old, size=max(old.size, new.size)
                )
        return list(found.values())

    @property
    def trusted(self) -> list[Finding]:
        found = [
            dataclasses.replace(
                finding(self._model, note.op, _TRUST[note.kind]), op=_name(note), kind=note.kind
            )
            for note in self._notes(*_TRUST)
        ]
        return list(dict.fromkeys(found))

    @property
    def pooled(self) -> list[str]:
        names = {layer.name for layer in keras_internals.all_layers(self._model)}
        return list(
            dict.fromkeys(places.layer_of(n.op, names) or "?" for n in self._notes("pooled"))
        )

    def notices(self) -> Iterator[tuple[Hashable, str]]:
        for found in self.whole:
            if found.size >= _LARGE:
                yield (
                    (found.op, found.layer, found.file, found.line),
                    (
                        f"{found} runs on all rows at once ({megabytes(found.size)}), because it "
                        "mixes rows or has no rule. The result is exact, but this memory grows "
                        "with the batch. If it treats each row by itself, mark its layer or "
                        "function with `keras_accum.row_wise`."
                    ),
                )
        for note in self._notes("trusted"):
            found = finding(self._model, note.op, "")
            yield (
                (found.op, found.file, found.line),
                (
                    f"{found} is code that no graph shows. It runs on each micro-batch, and is "
                    "trusted to treat each row by itself. If it looks at other rows, the result "
                    "differs from the large batch's: write it with TensorFlow's ops then. If it "
                    "does not, `keras_accum.row_wise` around the call ends this notice."
                ),
            )
        if (obstacle := self._program.obstacle) and obstacle.op is not None:
            found, (cause, fix) = finding(self._model, obstacle.op, ""), _OBSTACLES[obstacle.kind]
            yield (
                (obstacle.kind, found.file, found.line),
                f"{found} {cause}, so the step runs without XLA. The result is exact. "
                f"To have it compiled, {fix}.",
            )

    def loops(self) -> Iterator[Finding | None]:
        """For each loop, a meet whose result a later one needs. None for the last, or a refill."""
        loops = self._program.loops
        for i, loop in enumerate(loops):
            meet = _awaited(loop, loops[i + 1 :])
            yield finding(self._model, meet.origin, "") if meet and meet.origin else None


def _awaited(loop: Loop, later: Iterable[Loop]) -> Node | None:
    for other in later:
        needs = _needs(other)
        if meets := [meet for meet in loop.meets if meet in needs and meet.origin is not None]:
            return min(meets, key=lambda meet: places.is_gradient(meet.origin))
    return None


def _needs(loop: Loop) -> Collection[Node]:
    own = set(loop.nodes)
    return ancestry(loop.nodes, lambda node: node.kind is Kind.ONCE or node in own)


def _follows_whole(note: Note) -> bool:
    """Whether the op runs whole only because its inputs have."""
    calls = [value.source for value in note.values if value.source]
    return any(call.op is note.op and call.is_paid for call in calls)


def _scope(op: tf.Operation) -> str:
    """The same for an op and for its gradient."""
    return op.name.replace("gradient_tape/", "").split("/")[0] if "/" in op.name else ""


def _name(note: Note) -> str:
    return note.op.type if note.op and note.kind == "trusted" else "call"
