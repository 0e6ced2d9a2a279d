"""Spares a plan the memory that a CPU's usual kernels set aside for a convolution's gradients.

That amount does not shrink with the micro-batch. Eigen's kernels need none, and without strides
they are as fast. With strides they are much slower, so only a row that does not fit takes those.
"""

import tensorflow as tf

from keras_accum.backend.tensorflow.graph import op_table
from keras_accum.backend.tensorflow.runtime import tf_internals
from keras_accum.backend.tensorflow.schedule.program import Program

_WORKSPACE = 30 * 2**20


def workspace(program: Program, is_planned: bool) -> int:
    """Returns the bytes that the step's kernels set aside. Two of them can run at once."""
    ops = [call.op for call in program.calls if _sets_aside(call.op, program)]
    kinds = {op.type for op in ops if not (is_planned and takes_eigens(op, program))}
    return min(len(kinds), 2) * _WORKSPACE


def takes_eigens(op: tf.Operation, program: Program) -> bool:
    if not _sets_aside(op, program) or op.outputs[0].dtype not in (tf.float32, tf.float64):
        return False
    return program.target.is_within_row or set(op.get_attr("strides")) == {1}


def ask_for_eigens(definition: tf.compat.v1.NodeDef) -> None:
    tf_internals.set_kernel(definition, "eigen_tensor")


def _sets_aside(op: tf.Operation, program: Program) -> bool:
    if op.type not in op_table.WITH_WORKSPACE or program.is_compiled or tf_internals.uses_onednn():
        return False
    return all(device.device_type == "CPU" for device in tf.config.list_logical_devices())
