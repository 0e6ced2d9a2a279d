"""The names that `keras_accum.backend` gives on PyTorch, beside the defaults."""

import torch

from keras_accum.backend.torch.window import Accumulator

known_value = torch.Tensor.cpu
# The window decides in Python when to update, which `torch.compile` cannot follow.
unconverted = torch.compiler.disable

__all__ = ["Accumulator", "known_value", "unconverted"]
