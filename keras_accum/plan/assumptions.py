"""What a plan takes for granted without a proof, and so checks in each run.

If a check fails, the step runs again on a plan that does without that assumption.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from keras_accum.plan.report import Place

_NUMBER = re.compile(r"assumption (\d+) of keras_accum")


class Assumption(NamedTuple):
    """One thing that a plan takes for granted.

    `claim` ends the sentence "The plan assumes that". `op` is the type of the op that it is about.
    """

    claim: str
    op: str
    place: Place

    def failure(self, number: int) -> str:
        """Returns the text of the error, which users see only if the step cannot run again."""
        return (
            f"This batch breaks assumption {number} of keras_accum, that {self.claim} "
            f"(`{self.op}` at {self.place}). The step cannot be run again on another plan within "
            "your own `tf.function`. Use `fit` or `train_on_batch`, or change that line."
        )


class Everything:
    """Stands for the set of all assumptions, for a plan that may make none."""

    def __contains__(self, _: object) -> bool:
        return True


def broken(message: str, assumptions: Sequence[Assumption]) -> Assumption | None:
    """Returns the assumption whose check has failed with this message, if it is from one."""
    match = _NUMBER.search(message)
    return assumptions[int(match[1])] if match else None
