"""Makes a traced step leave no trace if it fails: nothing is written until all else has run."""

import collections
from collections.abc import Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from keras_accum._support.graphs import reach
from keras_accum.backend.tensorflow.runtime import tf_internals
from keras_accum.window.accumulator import READY

Op: TypeAlias = tf.Operation


def hold_writes(results: Any) -> None:
    """For the current graph, once the step is in it. Writes that a gradient needs cannot wait."""
    if tf.executing_eagerly() or tf_internals.in_xla():  # XLA writes only when it has succeeded.
        return
    ops = tf.compat.v1.get_default_graph().get_operations()
    parents, writes = _order(ops)
    ready = [op for op in ops if op.type == "NoOp" and READY in op.name]
    held = writes - reach(ready, parents.__getitem__) | set(ready)
    children = collections.defaultdict(list)
    for op, own in parents.items():
        for parent in own:
            children[parent].append(op)
    late = reach(held, children.__getitem__)
    outputs = [t.op for t in tf.nest.flatten(results) if isinstance(t, tf.Tensor)]
    checks = [op for op in ops if op.type in _CHECKS]
    live = reach([*outputs, *writes, *checks], parents.__getitem__)
    early = [op for op in ops if op in live and op not in late and op.type not in _CANNOT_FAIL]
    last = [op for op in early if not any(c in live and c not in late for c in children[op])]
    with tf.control_dependencies(last):
        barrier = tf.no_op()
    for op in held:
        if not any(parent in late for parent in parents[op]):
            tf_internals.run_after(op, barrier)


_CHECKS = frozenset({"Assert", "CheckNumerics"})
_CANNOT_FAIL = frozenset({"Const", "Placeholder", "ReadVariableOp"})


def _order(ops: Sequence[Op]) -> tuple[dict[Op, list[Op]], set[Op]]:
    """What each op must follow, as `tf.function` will have it, and the ops that write."""
    parents, writes = {}, set()
    last_write: dict[Any, Op] = {}
    reads: dict[Any, list[Op]] = collections.defaultdict(list)
    for op in ops:
        own = parents[op] = [*(tensor.op for tensor in op.inputs), *op.control_inputs]
        handles: list[Any] = [id(tensor) for tensor in op.inputs if tensor.dtype == tf.resource]
        written: list[Any] = list(map(id, tf_internals.written_resources(op))) if handles else []
        if not handles and op.op_def.is_stateful:
            handles = written = [None]
        elif written and op.op_def.is_stateful and "LookupTableFind" not in op.type:
            writes.add(op)
        for handle in handles:
            own += filter(None, [last_write.get(handle)])
            if handle in written:
                own += reads.pop(handle, ())
                last_write[handle] = op
            else:
                reads[handle].append(op)
    return parents, writes
