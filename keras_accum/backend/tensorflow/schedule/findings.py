"""Makes a program's report, by leading its notes back to the user's layers and lines."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from keras_accum._support import keras_internals
from keras_accum.backend.tensorflow.classify.builder import Note
from keras_accum.backend.tensorflow.graph import places
from keras_accum.backend.tensorflow.schedule import peaks
from keras_accum.backend.tensorflow.schedule.program import Program
from keras_accum.plan.memory import Allocation
from keras_accum.plan.report import (
    NAMED_AT_PEAK,
    TRUSTED,
    Finding,
    MemoryUse,
    PlanReport,
    Reason,
    one_for_each_place,
    why_loops,
)


def finding(
    model: keras.Model, op: tf.Operation, kind: Reason = Reason.WHOLE, size: float = 0
) -> Finding:
    layers = {k.name: k for k in keras_internals.all_layers(model) if k is not model}
    place, layer, name = places.place_of(op), places.layer_of(op, layers), op.type
    if kind in TRUSTED:  # The op is only the marker of a block.
        name = "row_wise" if kind == Reason.VOUCHED or not layer else type(layers[layer]).__name__
    return Finding(name, layer, place.file, place.line, int(size), kind)


def report(
    model: keras.Model,
    program: Program,
    rows: int | None,
    size: int | None,
    bodies: Sequence[Sequence[Allocation]] = (),
) -> PlanReport:
    """Returns the program's report, for a batch of so many rows in micro-batches of `size`.

    Either number is taken for 1 if it is not known. `bodies` is as for `peaks.planned`.
    """
    notes = [note for note in program.notes if note.op is not None]
    trusted = (finding(model, note.op, note.kind) for note in notes if note.kind in TRUSTED)
    obstacle = program.obstacle if program.obstacle and program.obstacle.op is not None else None
    return PlanReport(
        why_loops(
            program.loops, lambda ops: finding(model, min(ops, key=places.is_gradient), Reason.MEET)
        ),
        whole(model, program, rows or 1),
        list(dict.fromkeys(trusted)),
        finding(model, obstacle.op, obstacle.kind) if obstacle else None,
        _memory(model, program, rows or 1, size or 1, bodies),
    )


def _memory(
    model: keras.Model,
    program: Program,
    rows: int,
    size: int,
    bodies: Sequence[Sequence[Allocation]],
) -> MemoryUse:
    ours, theirs = peaks.planned(program, rows, size, bodies), peaks.unsplit(program, rows)
    tensors = [t for t in ours.tensors[:NAMED_AT_PEAK] if t.origin is not None and t.size]
    findings = (finding(model, places.forward_of(t.origin), Reason.LARGE, t.size) for t in tensors)
    largest = list(dict.fromkeys(findings))
    fraction = min(size * program.target.replicas / rows, 1)
    # Only what grows with the rows can shrink, and a single row shows how much does not.
    growing = (theirs.size - peaks.unsplit(program, program.target.replicas).size) * (1 - fraction)
    return MemoryUse(
        ours.size, theirs.size, size, int(growing), int(ours.fixed - theirs.fixed), largest
    )


def whole(model: keras.Model, program: Program, rows: int) -> list[Finding]:
    """Makes one finding for each line and layer. A gradient is listed only if its op is not."""
    notes = [note for note in program.notes if note.kind == Reason.WHOLE and note.op is not None]
    forward = {_scope(note.op) for note in notes if not places.is_gradient(note.op)}
    findings = []
    for note in notes:
        size = max((value.bytes(rows) for value in note.values if value.grows), default=0)
        is_told = _scope(note.op) in forward or _follows_whole(note)
        if not (places.is_gradient(note.op) and is_told):
            findings.append(finding(model, note.op, size=size))
    return one_for_each_place(findings)


def _follows_whole(note: Note) -> bool:
    """Whether the op runs whole only because its inputs have."""
    calls = [value.source for value in note.values if value.source]
    return any(call.op is note.op and call.follows_whole for call in calls)


def _scope(op: tf.Operation) -> str:
    """Returns a name that is the same for an op and for its gradient."""
    return op.name.replace("gradient_tape/", "").split("/")[0] if "/" in op.name else ""
