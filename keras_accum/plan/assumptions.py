"""What a plan takes for granted without a proof, and so checks in each run.

If a check fails, the step runs again on a plan that does without that assumption.
"""

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from keras_accum.backend.tensorflow.graph.places import Place

_NUMBER = re.compile(r"assumption (\d+) of keras_accum")


class Assumption(NamedTuple):
    """`claim` ends the sentence "The plan assumes that". `op` is the type of the op it is about."""

    claim: str
    op: str
    place: Place

    def failure(self, number: int) -> str:
        """The text of the error. Users see it only where the step cannot be run again."""
        return (
            f"This batch breaks assumption {number} of keras_accum, that {self.claim} "
            f"(`{self.op}` at {self.place}). The step cannot be run again on another plan within "
            "your own `tf.function`. Use `fit` or `train_on_batch`, or change that line."
        )


class Everything:
    """In place of the assumptions that are refused, for a plan that may make none."""

    def __contains__(self, _: object) -> bool:
        return True


def broken(error: BaseException, assumptions: Sequence[Assumption]) -> Assumption | None:
    """The assumption whose check raised this error, if one did."""
    found = isinstance(error, tf.errors.OpError) and _NUMBER.search(error.message)
    return assumptions[int(found[1])] if found else None


@dataclasses.dataclass(eq=False)
class Check:
    """Fails with the message unless its input is true. XLA would drop it, so it is never compiled.

    Attributes:
        guards_shapes: Whether later ops depend on it for their shapes. XLA fails on wrong shapes
            but not on wrong numbers, so other checks can wait until the compiled code has run.
    """

    message: str
    guards_shapes: bool

    def __call__(self, holds: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([tf.raw_ops.Assert(condition=holds, data=[self.message])]):
            return tf.identity(holds)


def after(tensor: tf.Tensor, passed: tf.Tensor) -> tf.Tensor:
    """The tensor, once a check has passed."""
    with tf.control_dependencies([passed]):
        return tf.identity(tensor)
