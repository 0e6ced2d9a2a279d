"""What one run of a step did, for `verify` to compare with another."""

import dataclasses
from typing import Any

import numpy as np

from keras_accum.models.step import Step


@dataclasses.dataclass
class Outcome:
    """What one way of running the step did.

    Attributes:
        gradients: For each optimizer, that of each of its updates.
        changes: Each variable's value before and after, by `backend.variable_id`.
        step: What accumulated, if the mixin did.
        metrics: The keys among `changes` that belong to the model's metrics.
    """

    gradients: list[list[dict[Any, np.ndarray]]]
    changes: dict[int, tuple[np.ndarray, np.ndarray]]
    logs: Any
    step: Step | None
    has_overflowed: bool
    metrics: set[int]


class CannotJoin(Exception):
    """Its argument says why there is no large batch to compare with."""
