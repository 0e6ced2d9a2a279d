"""The wrapper: one owner of the window, and its state. It knows nothing of models."""

from keras_accum.optimizer.wrapper import (
    AccumulatingOptimizer,
    accumulator_of,
    ensure_built,
    saved_state_of,
)

__all__ = ["AccumulatingOptimizer", "accumulator_of", "ensure_built", "saved_state_of"]
