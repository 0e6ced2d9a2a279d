"""What a backend need not give if it has no strategies, or no steps of its own."""

import contextlib
from collections.abc import Sequence
from typing import Any

from keras_accum._support import checks
from keras_accum._support.aliases import Context, Run, Tensor
from keras_accum.models.step import OpenLog, Step, running

STEP_ARGUMENTS = ("data",)


def _nothing(*_: Any) -> None:
    """Finds no fault, and has nothing to offer."""


check_in_replica = check_model = check_optimizer = check_variables = _nothing
function_for_replicas = python_function = _nothing


def scope(_: Any) -> Context:
    return contextlib.nullcontext()


def unconverted(function: Any) -> Any:
    return function


def may_have_shape(tensor: Tensor, shape: Sequence[int]) -> bool:
    return tensor is None or tuple(getattr(tensor, "shape", shape)) == tuple(shape)


class ModelBase:
    """Adds nothing to the mixin."""


class _Untrainable(Step):
    """The step of a model that another backend has saved with the mixin. It can still predict."""

    def run(self, phase: str, method: Run, *args: Any, **kwargs: Any) -> Any:
        self.function(phase)
        with running(self.model):
            return method(*args)

    def function(self, phase: str) -> None:
        if phase == "train":
            checks.can_trace()

    def logs(self) -> Sequence[OpenLog]:
        return ()


AcrossSteps = Split = _Untrainable
