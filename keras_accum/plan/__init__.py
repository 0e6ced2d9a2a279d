"""The plan: the large batch's own step, rewritten as loops over micro-batches.

    trace      the step, with the number of rows unknown
    classify   each op by its rule, as a row op, a meet, or one that runs once
    schedule   each meet into a loop
    keep       or recompute what a later loop needs
    emit       the loops, on each replica

`trace` does the first, `make_program` the next three, and `emit.emit` the last.
"""

from collections.abc import Collection
from typing import Any, cast

import keras

from keras_accum.plan import inputs, keeping, markers, schedule, sums, xla
from keras_accum.plan.builder import Builder
from keras_accum.plan.classify import Classifier
from keras_accum.plan.inputs import Signature
from keras_accum.plan.nodes import Port
from keras_accum.plan.program import Program
from keras_accum.plan.trace import in_xla, trace

__all__ = ["classified", "make_program", "trace"]


def make_program(
    model: keras.Model,
    function: Any,
    signature: Signature,
    keep_every: int | str = "auto",
    suspects: Collection[Any] = (),
) -> Program:
    """Plans a step that `trace` gave. `suspects` are numbers that may stand for its rows."""
    builder = Builder(model.distribute_strategy.num_replicas_in_sync, in_xla(model))
    classifier, results = classified(function, signature, builder, suspects)

    nodes = schedule.needed(builder.nodes, [*builder.roots, *(port.node for port in results)])
    meets = schedule.meets_by_loop(nodes)
    loops = keeping.loops_for(nodes, meets, sums.compared(nodes), keep_every)
    rest = schedule.place_between(nodes, loops, {node for node in nodes if node.is_check})

    sums.share_totals(nodes, loops, results)
    for call in classifier.calls:
        if markers.marker_of(call.op) == ("lend", 0) and (gradient := call.inputs[0].whole):
            key = cast(Port, call.inputs[1].whole).node.action.key
            sums.lend(gradient, key, classifier.captures[key])
    for loop, following in zip(loops, [*(loop.before for loop in loops[1:]), rest], strict=False):
        following[:0] = sums.side_by_side(loop)

    live = set(nodes)
    written = {
        h.whole.node.action.key
        for h in classifier.state.written & classifier.state.variables.keys()
    }
    notes = [note for note in builder.notes if note.node in live]
    obstacle = next(xla.obstacles(loops, classifier.calls, notes), None) if builder.in_xla else None
    return Program(
        signature,
        function,
        classifier.captures,
        written,
        nodes,
        loops,
        rest,
        results,
        notes,
        builder.in_xla,
        obstacle,
    )


def classified(
    function: Any, signature: Signature, builder: Builder, suspects: Collection[int] = ()
) -> tuple[Classifier, list[Port]]:
    """Fills the builder with nodes. Returns the ports of the step's results too."""
    classifier = Classifier(builder, suspects)
    arguments = inputs.values(classifier, signature)
    arguments += [classifier.capture(tensor) for tensor in function.captured_inputs]
    return classifier, [
        classifier.views.whole(v) for v in classifier.visit(function.graph, arguments)
    ]
