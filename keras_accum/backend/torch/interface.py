"""The backend for PyTorch, which has the wrapper and the stream."""

import contextlib
from typing import TypeVar

import keras
import numpy as np
import torch

from keras_accum._support.aliases import Data, Logs, Run, Step
from keras_accum.backend.protocol import Backend
from keras_accum.backend.torch import window
from keras_accum.window.accumulator import accumulator_of, is_wrapper

T = TypeVar("T")


class TorchBackend(Backend):
    accumulator_type = window.Accumulator

    def runtime(self, owner: keras.Model | keras.Optimizer) -> window.Runtime:
        return window.Runtime()

    def known_value(self, tensor: torch.Tensor) -> np.ndarray:
        return tensor.detach().cpu().numpy()

    def unconverted(self, function: T) -> T:
        """Hides it from `torch.compile`, which cannot follow the window's choices in Python."""
        return torch.compiler.disable(function)

    def as_step(self, model: keras.Model, phase: str, method: Run) -> Step:
        """Has the processes exchange the window's sums, since they weigh their batches apart."""

        def step(data: Data) -> Logs:
            shared = getattr(model, "ddp_model", None)
            with contextlib.ExitStack() as stack:
                if shared is not None and phase == "train" and is_wrapper(model.optimizer):
                    stack.enter_context(accumulator_of(model.optimizer).no_sync(shared))
                return method(data)

        return step
