"""Writes a plan into the current graph: each replica's loops, and what runs between them."""

import functools
import random
from collections.abc import Callable, Sequence

import tensorflow as tf

from keras_accum.backend.tensorflow.emit import exchange, looping
from keras_accum.backend.tensorflow.emit.replica import Replica
from keras_accum.backend.tensorflow.runtime import collectives, distribute
from keras_accum.backend.tensorflow.runtime.batching import Input, RowCount
from keras_accum.backend.tensorflow.schedule.program import Program

_RANDOM = random.SystemRandom()


def emit(
    program: Program,
    shares: Sequence[Sequence[Input]],
    size: RowCount | None,
    after_loops: Callable[[], object] = tf.no_op,
    run_body: looping.RunBody | None = None,
) -> list[tf.Tensor]:
    """Writes the program across replicas, and returns the results, which all have alike.

    Args:
        program: The scheduled step.
        shares: The tensors of each of this process's replicas.
        size: The rows of a micro-batch, or None for a replica's whole share.
        after_loops: Makes an op that runs when all loops have ended, before any write that waited.
        run_body: Writes each loop's body in place of its own ops, if a row is to be cut too.
    """
    seed = functools.cache(lambda: collectives.agreed(_RANDOM.getrandbits(62)))
    replicas: list[Replica] = []
    for device, share in zip(distribute.devices(), shares, strict=True):
        replicas.append(Replica(program, device, share, size, seed, replicas))
    exchange.begin(program, replicas)
    for replica in replicas:
        replica.give(program.givens)
    for loop in program.loops:
        for replica in replicas:
            replica.between(loop.before)
        parts = [looping.write(loop, replica, run_body) for replica in replicas]
        exchange.combine(loop, replicas, parts)
    with tf.control_dependencies([op for replica in replicas for op in replica.waits_for]):
        passed = after_loops()
    for replica in replicas:
        replica.waits_for = [passed]
        replica.finish()
    return [replicas[0].known.fetch(port) for port in program.results]
