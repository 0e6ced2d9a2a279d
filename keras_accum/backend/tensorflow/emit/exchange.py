"""Where replicas meet: once as a step begins, and once at the end of each loop."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_accum.backend.tensorflow.emit.replica import Replica
from keras_accum.backend.tensorflow.graph.totals import Joined, Reduced
from keras_accum.backend.tensorflow.graph.traced_ops import checked
from keras_accum.backend.tensorflow.runtime import collectives, distribute, tf_internals
from keras_accum.backend.tensorflow.schedule.program import Program
from keras_accum.plan.actions import Given, Total
from keras_accum.plan.nodes import Loop, Port

_NOT_SHARED = (
    "An input has a single row on each replica, so it is taken for one that all rows share. But "
    "the replicas have different values of it. Give each replica at least two of its rows."
)


def begin(program: Program, replicas: Sequence[Replica]) -> None:
    """Tells each replica where its rows lie in the batch, and hands it the step's variables."""
    loose = _hand_out_captures(program, replicas)
    if distribute.replicas() == 1:
        for group, rows in enumerate(replicas[0].pieces.rows):
            replicas[0].givens[Given("total", group)] = tf.convert_to_tensor(rows)
        return

    def to_send(replica: Replica) -> list[tf.Tensor]:
        with replica.placed():
            counts = tf.stack([*replica.pieces.rows, replica.pieces.rounds])
            values = [copies[replica.index].read_value() for copies in loose.values()]
            return [counts, _digest_of_shared(program, replica), *values]

    _, tables = collectives.packed([[] for _ in replicas], list(map(to_send, replicas)))
    for replica, (counts, digests, *values) in zip(replicas, tables, strict=True):
        number = distribute.replica_number(replica.index)
        with replica.placed():
            agree = tf.reduce_all(tf.equal(digests, digests[0]))
            totals = tf.unstack(checked(tf.reduce_sum(counts, 0), agree, _NOT_SHARED))
            replica.givens |= {
                Given("total", group): rows for group, rows in enumerate(totals[:-1])
            }
            replica.first_rows = tf.reduce_sum(counts[:number], 0)
            replica.first_loop = replica.first_rows[-1]
            replica.waits_for.append(totals[0])
            for key, value in zip(loose, values, strict=True):
                _stand_in(program, replica, key, value)


def _hand_out_captures(
    program: Program, replicas: Sequence[Replica]
) -> dict[int, list[tf.Variable]]:
    """Returns the copies of each variable that the replicas do not keep equal by themselves."""
    loose: dict[int, list[tf.Variable]] = {}
    used = {given.key for given in program.givens.values() if given.name == "capture"}
    for key, outer in enumerate(program.captures):
        is_variable = isinstance(outer, tf.Variable)
        copies = distribute.copies(outer) if is_variable else [outer] * len(replicas)
        for replica, copy in zip(replicas, copies, strict=True):
            replica.variables[key] = copy
            replica.givens[Given("capture", key)] = copy.handle if is_variable else copy
            if key in used and not is_variable and copy.dtype not in (tf.resource, tf.variant):
                with replica.placed():  # Or a loop would have it sent over in each round.
                    replica.givens[Given("capture", key)] = distribute.moved_here(copy)
        if is_variable and key in used and distribute.replicas() > 1:
            sharing = distribute.sharing(outer)
            if sharing != "mirrored" and (key in program.written or sharing):
                loose[key] = copies

    return loose


def _digest_of_shared(program: Program, replica: Replica) -> tf.Tensor:
    """Returns a number for the inputs whose single row all replicas are taken to share."""
    signature, digest = program.signature, tf.constant(0)
    tensors = tf.nest.pack_sequence_as(signature.specs, replica.pieces.tensors, True)
    for tensor, has_rows in zip(tensors, signature.has_rows, strict=True):
        is_dense = isinstance(tensor, tf.Tensor)
        if is_dense and not has_rows and tensor.shape.rank and tensor.shape.is_fully_defined():
            with replica.on_host():
                digest += tf.reduce_sum(
                    tf.bitcast(tf.reshape(tf.fingerprint(tensor), [2, 4]), "int32")
                )
    return digest


def _stand_in(program: Program, replica: Replica, key: int, values: tf.Tensor) -> None:
    """Gives the step one value of a variable whose copies differ, and shares that out later."""
    variable, number = replica.variables[key], distribute.replica_number(replica.index)
    sharing = distribute.sharing(variable)
    combine = {"sum": tf.reduce_sum, "mean": tf.reduce_mean}.get(sharing or "")
    handle = tf_internals.scratch_variable(combine(values, axis=0) if combine else values[0])
    replica.givens[Given("capture", key)] = handle

    def write_back() -> None:
        value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=variable.dtype)
        if sharing == "sum":
            count = distribute.replicas()
            value = value * int(not number) if variable.dtype.is_integer else value / count
        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)

    if key in program.written and (sharing or not replica.index):
        replica.clean_up.append(write_back)


def combine(loop: Loop, replicas: Sequence[Replica], parts: Sequence[Mapping[Total, Any]]) -> None:
    """Gives each replica the results of the loop's meets, from all replicas' `parts`."""
    totals = [total for total, part in parts[0].items() if part is not None]
    results = [dict(by_total) for by_total in parts]
    if distribute.replicas() > 1:
        uneven = [total for total in totals if None in total.shape]
        sums = [total for total in totals if _is_plain_sum(total)]
        others = [total for total in totals if total not in {*uneven, *sums}]
        summed, tables = collectives.packed(
            *(
                [[by_total[total] for total in group] for by_total in parts]
                for group in (sums, others)
            )
        )
        for replica, by_total, *values in zip(replicas, results, summed, tables, strict=True):
            by_total.update(zip(sums, values[0], strict=True))
            with replica.placed():
                by_total.update(
                    {t: t.merge(table) for t, table in zip(others, values[1], strict=True)}
                )
        for total in uneven:
            gathered = _gathered(total, replicas, [by_total[total] for by_total in parts])
            for by_total, value in zip(results, gathered, strict=True):
                by_total[total] = value
    for replica, by_total in zip(replicas, results, strict=True):
        replica.known.update({Port(meet): by_total[meet.total] for meet in loop.meets})


def _is_plain_sum(total: Total) -> bool:
    is_sum = isinstance(total, Reduced) and total.way == "Sum" and total.dtype.is_floating
    return is_sum and None not in total.shape


def _gathered(
    total: Any, replicas: Sequence[Replica], parts: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Parts whose shapes may differ, padded to the largest."""
    if isinstance(total, Joined):
        return collectives.gather_padded(parts, tf.zeros((), total.dtype))
    tables = collectives.gather_padded([part[None] for part in parts], total.neutral())
    merged = []
    for replica, table in zip(replicas, tables, strict=True):
        with replica.placed():
            merged.append(total.merge(table))
    return merged
