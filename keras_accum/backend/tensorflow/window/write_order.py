"""Makes a traced step leave no trace if it fails, by holding its writes until the rest has run.

The writes wait for one barrier. `after_gradients` sets it up for the window's own writes, which is
all that the wrapper can see. Where the mixin has traced the whole step, `delay_writes` extends that
barrier to every other op and write.
"""

import collections
import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import tensorflow as tf

from keras_accum._support.aliases import Context, Logs
from keras_accum._support.iteration import reach
from keras_accum.backend.tensorflow.graph import op_table
from keras_accum.backend.tensorflow.runtime import distribute, tf_internals
from keras_accum.backend.tensorflow.runtime.batching import Gradient

Op: TypeAlias = tf.Operation


# The name of the op that has run when all of a micro-batch's gradients are there.
_BARRIER = "gradients_ready"
# A guess at the rows of a micro-batch, or at another length that a trace does not know.
_USUAL_LENGTH = 32


def after_gradients(gradients: Sequence[Gradient]) -> Context:
    """Makes the block's ops wait for the gradients, so that none runs if one of those fails."""
    if tf.executing_eagerly():
        distribute.once(lambda: None)  # Nor if another replica fails.
        return contextlib.nullcontext()
    tensors = [getattr(g, "values", g) for g in gradients if g is not None]
    tensors = list(map(tf.convert_to_tensor, tensors))
    products = list(map(_growing_product, tensors))
    needed = [op.inputs if op else [t] for t, op in zip(tensors, products, strict=True)]
    with tf.control_dependencies(list(itertools.chain(*needed))):
        ready = tf.no_op(_BARRIER)
    for op in filter(None, products):
        tf_internals.run_after(op, ready)
    return tf.control_dependencies([ready])


def _growing_product(gradient: tf.Tensor, uses: int = 0) -> tf.Operation | None:
    """Returns the last op of a weight's gradient, if that result is larger than its inputs.

    No data can make such a product fail. So it can come after the barrier, and the large gradients
    need not all be alive at once.
    """
    is_here = getattr(gradient, "graph", None) is tf.compat.v1.get_default_graph()
    if not is_here or len(gradient.consumers()) != uses:
        return None
    op = gradient.op
    if op.type == "Cast":
        return _growing_product(op.inputs[0], 1)
    if op.type not in ("MatMul", "Einsum") or any(t.shape.rank is None for t in op.inputs):
        return None
    size, *inputs = (
        math.prod(_USUAL_LENGTH if dim is None else dim for dim in tensor.shape)
        for tensor in (gradient, *op.inputs)
    )
    return op if sum(inputs) < size else None


def delay_writes(results: Logs) -> None:
    """Makes the writes in the current graph wait, apart from those that a gradient needs."""
    if tf.executing_eagerly() or tf_internals.in_xla():  # XLA writes only when it has succeeded.
        return
    ops = tf.compat.v1.get_default_graph().get_operations()
    parents, writes = _order(ops)
    ready = [op for op in ops if op.type == "NoOp" and _BARRIER in op.name]
    delayed = writes - reach(ready, parents.__getitem__) | set(ready)
    children = _inverted(parents)
    late = reach(delayed, children.__getitem__)
    early = reach([*_ends(ops, results), *writes], parents.__getitem__) - late
    fallible = [op for op in ops if op in early and op.type not in op_table.INFALLIBLE]
    with tf.control_dependencies([op for op in fallible if early.isdisjoint(children[op])]):
        barrier = tf.no_op()
    for op in delayed:
        if late.isdisjoint(parents[op]):
            tf_internals.run_after(op, barrier)


def _ends(ops: Sequence[Op], results: Logs) -> list[Op]:
    """Returns the ops that run though nothing else needs them, apart from the writes."""
    outputs = [t.op for t in tf.nest.flatten(results) if isinstance(t, tf.Tensor)]
    return [*outputs, *(op for op in ops if op.type in op_table.CHECKS)]


def _inverted(parents: Mapping[Op, Sequence[Op]]) -> dict[Op, list[Op]]:
    children = collections.defaultdict(list)
    for op, earlier in parents.items():
        for parent in earlier:
            children[parent].append(op)
    return children


def _order(ops: Sequence[Op]) -> tuple[dict[Op, list[Op]], set[Op]]:
    """Returns what each op must follow in a `tf.function`, and the ops that write."""
    parents, writes = {}, set()
    last_write: dict[int | None, Op] = {}
    reads: dict[int | None, list[Op]] = collections.defaultdict(list)
    for op in ops:
        earlier = parents[op] = [*(tensor.op for tensor in op.inputs), *op.control_inputs]
        handles: list[int | None] = [
            id(tensor) for tensor in op.inputs if tensor.dtype == tf.resource
        ]
        written: list[int | None] = (
            list(map(id, tf_internals.written_resources(op))) if handles else []
        )
        if not handles and op.op_def.is_stateful:
            handles = written = [None]
        elif written and op.op_def.is_stateful and op.type not in op_table.LOOKUPS:
            writes.add(op)
        for handle in handles:
            earlier += filter(None, [last_write.get(handle)])
            if handle in written:
                earlier += reads.pop(handle, ())
                last_write[handle] = op
            else:
                reads[handle].append(op)
    return parents, writes
