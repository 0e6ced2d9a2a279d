"""The plan: the large batch's own step, rewritten as loops over micro-batches.

    trace      the step, with the number of rows unknown
    classify   each op by its rule, as a row op, a meet, or one that runs once
    schedule   each meet into a loop
    keep       or recompute what a later loop needs
    check      that the plan does what the step does
    emit       the loops, on each replica

`trace` does the first, `make_program` the next four, and `emit.emit` the last.
"""

from collections.abc import Collection, Container, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_accum.backend.tensorflow.classify import inputs
from keras_accum.backend.tensorflow.classify.builder import Builder
from keras_accum.backend.tensorflow.classify.classifier import Classifier
from keras_accum.backend.tensorflow.classify.inputs import Signature
from keras_accum.backend.tensorflow.runtime import distribute
from keras_accum.backend.tensorflow.schedule import narrowing, sinking, sums, xla
from keras_accum.backend.tensorflow.schedule.program import Program
from keras_accum.backend.tensorflow.trace.tracing import trace, uses_xla
from keras_accum.plan import check, keeping, rereading, schedule
from keras_accum.plan.assumptions import Assumption
from keras_accum.plan.nodes import Port

__all__ = ["classified", "make_program", "trace"]


def make_program(
    model: keras.Model,
    function: Any,
    signature: Signature,
    keep_every: int | str = "auto",
    suspects: Collection[Any] = (),
    spares: Sequence[tf.Variable] = (),
    refused: Container[Assumption] = (),
    salt: int = 0,
) -> Program:
    """Plans a step that `trace` gave.

    Args:
        model: The step's model.
        function: The traced step.
        signature: The batches that it was traced for.
        keep_every: See `keeping`.
        suspects: Numbers that may stand for the rows of a micro-batch.
        spares: Variables that hold zeros, and may hold sums while the step runs.
        refused: What the plan may not assume.
        salt: Sets the plan's draws with `tf.random` apart from those of the step's other plans.
    """
    strategy = model.distribute_strategy
    builder = Builder(
        strategy.num_replicas_in_sync,
        uses_xla(model),
        distribute.has_workers(strategy),
        refused,
        salt,
    )
    classifier, results = classified(function, signature, builder, suspects)

    captures, roots = classifier.captures, [*builder.roots, *(port.node for port in results)]
    variables = classifier.state.variables.values()
    weights = sum((v.shape.num_elements() or 0) * v.dtype.size for v in variables)
    nodes = schedule.needed(builder.nodes, roots)
    nodes = narrowing.narrow(nodes, results, {tuple(variable.shape) for variable in spares})
    nodes = schedule.needed(sinking.sink(nodes, weights), roots)
    meets = schedule.meets_by_loop(nodes)
    pinned = sums.compared(nodes)
    loops = keeping.loops_for(nodes, meets, pinned, keep_every)
    rest = schedule.place_between(nodes, loops, {node for node in nodes if node.is_check})

    sums.share_totals(nodes, loops, results)
    used = {id(handle) for handle in function.captured_inputs}
    unused = [variable for variable in spares if id(variable.handle) not in used]
    sums.lend_storage(loops, dict(enumerate(unused, len(captures))))
    for loop, following in zip(loops, [*(loop.before for loop in loops[1:]), rest], strict=False):
        following[:0] = sums.side_by_side(loop)
    reads = rereading.reread(builder.nodes, loops, rest)
    check.check(builder.nodes, loops, rest, results, pinned)

    nodes += reads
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
        [*captures, *unused],
        written,
        nodes,
        loops,
        rest,
        results,
        notes,
        builder.in_xla,
        obstacle,
        builder.assumptions,
        salt,
    )


def classified(
    function: Any, signature: Signature, builder: Builder, suspects: Collection[int] = ()
) -> tuple[Classifier, list[Port]]:
    """Fills the builder with nodes. Returns the ports of the step's results too."""
    classifier = Classifier(builder, suspects)
    arguments = inputs.values(classifier, signature)
    arguments += [classifier.capture(tensor) for tensor in function.captured_inputs]
    results = [classifier.views.whole(v) for v in classifier.visit(function.graph, arguments)]
    classifier.views.counting.close()
    return classifier, results
