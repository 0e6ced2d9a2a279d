"""Where replicas meet: once as a step begins, and once at the end of each loop."""

import itertools
from collections.abc import Sequence

import tensorflow as tf

from keras_accum.backend.tensorflow.emit.replica import Replica
from keras_accum.backend.tensorflow.graph.totals import Joined, Reduced
from keras_accum.backend.tensorflow.graph.traced_ops import checked
from keras_accum.backend.tensorflow.runtime import collectives, distribute, tf_internals
from keras_accum.backend.tensorflow.schedule.program import Program
from keras_accum.plan.actions import Given, Total
from keras_accum.plan.nodes import Loop, Port

# One replica's part of each total of a loop.
_Parts = dict[Total, tf.Tensor]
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
        if not isinstance(outer, tf.Variable):
            _hand_out_tensor(replicas, key, outer, key in used)
            continue
        copies = distribute.copies(outer)
        for replica, copy in zip(replicas, copies, strict=True):
            replica.variables[key], replica.givens[Given("capture", key)] = copy, copy.handle
        if key in used and distribute.replicas() > 1:
            sharing = distribute.sharing(outer)
            if sharing != "mirrored" and (key in program.written_captures or sharing):
                loose[key] = copies
    return loose


def _hand_out_tensor(
    replicas: Sequence[Replica], key: int, tensor: tf.Tensor, is_used: bool
) -> None:
    """Moves it to each device, or a loop would have it sent over in each round."""
    must_move = is_used and tensor.dtype not in (tf.resource, tf.variant)
    for replica in replicas:
        with replica.placed():
            replica.givens[Given("capture", key)] = tf.identity(tensor) if must_move else tensor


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

    if key in program.written_captures and (sharing or not replica.index):
        replica.clean_up.append(write_back)


def combine(loop: Loop, replicas: Sequence[Replica], parts: Sequence[_Parts]) -> None:
    """Gives each replica the results of the loop's meets, from all replicas' `parts`."""
    results = [dict(by_total) for by_total in parts]
    if distribute.replicas() > 1:
        totals = [total for total, part in parts[0].items() if part is not None]
        _exchange_at_once([total for total in totals if None not in total.shape], replicas, results)
        for total in (total for total in totals if None in total.shape):
            gathered = _gathered(total, replicas, [by_total[total] for by_total in parts])
            for by_total, value in zip(results, gathered, strict=True):
                by_total[total] = value
    for replica, by_total in zip(replicas, results, strict=True):
        replica.known.update({Port(meet): by_total[meet.total] for meet in loop.meets})


def _exchange_at_once(
    totals: Sequence[Total], replicas: Sequence[Replica], results: Sequence[_Parts]
) -> None:
    """Replaces each replica's parts of these totals, whose shapes are known, by those of all."""
    sums = list(filter(_is_plain_sum, totals))
    others = list(itertools.filterfalse(_is_plain_sum, totals))
    sent = ([[parts[total] for total in group] for parts in results] for group in (sums, others))
    received = collectives.packed(*sent)
    for replica, parts, summed, tables in zip(replicas, results, *received, strict=True):
        parts.update(zip(sums, summed, strict=True))
        with replica.placed():
            parts.update({t: t.merge(table) for t, table in zip(others, tables, strict=True)})


def _is_plain_sum(total: Total) -> bool:
    return isinstance(total, Reduced) and total.way == "Sum" and total.dtype.is_floating


def _gathered(
    total: Total, replicas: Sequence[Replica], parts: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Parts whose shapes may differ, padded to the largest."""
    if isinstance(total, Joined):
        return collectives.gather_padded(parts, tf.zeros((), total.dtype))
    assert isinstance(total, Reduced)
    tables = collectives.gather_padded([part[None] for part in parts], total.neutral())
    merged = []
    for replica, table in zip(replicas, tables, strict=True):
        with replica.placed():
            merged.append(total.merge(table))
    return merged
