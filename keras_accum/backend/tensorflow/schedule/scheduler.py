"""Makes a program of a classified step: it places the nodes in loops, and checks the result."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from keras_accum.backend.tensorflow.classify.classifier import Classified
from keras_accum.backend.tensorflow.schedule import extremes, narrowing, sinking, sums, xla
from keras_accum.backend.tensorflow.schedule.program import Program
from keras_accum.plan import check, keeping, rereading, schedule


def make_program(
    step: Classified, keep_every: int | str = "auto", idle: Sequence[tf.Variable] = ()
) -> Program:
    """Schedules the step's nodes, which it takes over and changes.

    Args:
        step: What `classify` has made of the traced step.
        keep_every: The option of `compile`, which `keeping` follows.
        idle: Variables that hold zeros, and may hold totals while the step runs.
    """
    results, traced = step.results, list(step.nodes)
    roots = [*step.roots, *(port.node for port in results)]
    weights = sum((v.shape.num_elements() or 0) * v.dtype.size for v in step.variables.values())

    # Decide which side of a loop's edge each op belongs on.
    nodes = schedule.needed(traced, roots)
    nodes = narrowing.narrow(nodes, results, {tuple(variable.shape) for variable in idle})
    nodes = schedule.needed(sinking.sink(nodes, weights), roots)

    # Make the loops, and decide what each one keeps for the later ones.
    pinned = extremes.pin(nodes)
    loops = keeping.loops_for(nodes, schedule.meets_by_loop(nodes), pinned, keep_every)
    rest = schedule.place_between(nodes, loops, {node for node in nodes if node.is_check})

    # Save memory and ops where totals and variables allow it.
    sums.share_totals(nodes, loops, results)
    used = set(map(id, step.function.captured_inputs))
    unused = [variable for variable in idle if id(variable.handle) not in used]
    sums.reuse_buffers(loops, dict(enumerate(unused, len(step.captures))))
    sums.merge_moments(loops, rest)
    nodes += rereading.reread(traced, loops, rest)

    check.check(traced, loops, rest, results, pinned)
    live = set(nodes)
    notes = [note for note in step.notes if note.node in live]
    obstacle = next(xla.obstacles(loops, step.calls, notes), None) if step.target.in_xla else None
    step = dataclasses.replace(step, captures=[*step.captures, *unused], nodes=nodes, notes=notes)
    return Program(**vars(step), loops=loops, rest=rest, obstacle=obstacle)
