"""What training, testing and predicting each keep for as long as a model stays compiled."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import keras

from keras_accum._support.aliases import Logs
from keras_accum._support.messages import Messages
from keras_accum._support.settings import Settings
from keras_accum.backend import backend
from keras_accum.backend.protocol import Planner
from keras_accum.training.counting import Filling
from keras_accum.training.holding import Holder
from keras_accum.training.loss_log import LossLog

PHASES = ("train", "test", "predict")


class Epoch(Protocol):
    """A pass of `fit` or `evaluate` that is under way."""

    # How many batches are still to come, if that is known.
    batches_left: int | None

    def count(self, batches: int, logs: Logs) -> Logs:
        """Is told of batches that have run. Returns their logs, or newer ones if the pass ends."""


@dataclasses.dataclass(eq=False)
class Phase:
    """What all runners of one phase share.

    Attributes:
        name: One of `PHASES`.
        planner: Returns the model's one planner, which is made when it is first needed.
        epoch: The pass that is under way. Outside one, each test batch is a window by itself.
        filling: The count of the test window that is being streamed.
    """

    name: str
    model: keras.Model
    settings: Settings
    messages: Messages
    planner: Callable[[], Planner]
    epoch: Epoch | None = None
    filling: Filling | None = None

    def __post_init__(self) -> None:
        self.holder = Holder(self.model, self.messages, self.name)
        self.log = LossLog(self.model, backend.runtime(self.model))
