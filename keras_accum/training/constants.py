"""Refuses a step with a constant that may count the rows of one batch, or the replicas.

Such a step has two readings. These checks are guesses, so they only ever ask the user.
"""

import math
from collections.abc import Callable, Sequence

import keras

from keras_accum._support import batches, keras_internals
from keras_accum._support.aliases import Data
from keras_accum.backend import backend
from keras_accum.plan.errors import Refused
from keras_accum.plan.outline import HardCodedNumber, Use
from keras_accum.training import stacking


def check_rows(
    model: keras.Model,
    pieces: Sequence[Data],
    of_window: Sequence[HardCodedNumber],
    of_piece: Callable[[], Sequence[HardCodedNumber]],
) -> None:
    """Refuses a constant that equals the rows of one batch.

    `of_piece` returns the constants that the step has at other numbers of rows too.
    """
    per_piece, in_all = batches.count_rows(pieces[0]), sum(map(batches.count_rows, pieces))
    fed = {per_piece, per_piece * backend.runtime(model).replicas_in_all} - {0, 1, in_all}
    for constant in of_window:
        for rows in fed if constant.use in (Use.DIVIDES_SUM, Use.IS_LENGTH) else ():
            # A factor such as 0.5 or 0.01 is far more often a coefficient.
            is_round = constant.is_inverted and float(f"{1 / rows:.0e}") == 1 / rows
            counts = rows, rows * constant.entries_per_row
            is_count = any(math.isclose(constant.number, n, rel_tol=1e-6) for n in counts)
            if is_count and not is_round and constant in of_piece():
                raise stacking.two_readings(rows, constant.place)


def check_replicas(model: keras.Model, constants: Sequence[HardCodedNumber]) -> None:
    replicas = backend.runtime(model).replicas_in_all
    attributes = keras_internals.users_attributes(model)
    is_stored = any(type(v) is int and v == replicas for k, v in attributes.items() if k[0] != "_")
    for constant in constants:
        is_plain = constant.use is Use.DIVIDES_MEAN and not constant.is_inverted
        is_of_loss = constant.use in (Use.DIVIDES_MEAN, Use.DIVIDES_SCALAR)
        is_suspect = is_plain or (is_of_loss and is_stored)
        if is_suspect and math.isclose(constant.number, replicas, rel_tol=1e-6):
            raise Refused(
                f"The step divides its loss by {replicas} at {constant.place}, which may be the "
                "number of replicas. It is traced for the whole batch, so that would make the loss "
                "too small. Leave the division out, or ask within the step for "
                "`tf.distribute.get_strategy().num_replicas_in_sync`. If you mean that number on "
                "any number of devices, scale the rows' losses before you average them."
            )
