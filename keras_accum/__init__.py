"""Exact gradient accumulation for Keras 3.

The names below are the public interface. Every other module is private.
"""

from keras_accum import callbacks
from keras_accum.convert import accumulate, with_accumulation, without_accumulation
from keras_accum.inspection.explanation import explain
from keras_accum.inspection.verification import verify
from keras_accum.layers.marks import row_wise, whole_batch
from keras_accum.mixin import AccumulationMixin
from keras_accum.optimizer import AccumulatingOptimizer
from keras_accum.recalibration import recalibrate_statistics

__version__ = "0.4.0"

__all__ = [
    "AccumulatingOptimizer",
    "AccumulationMixin",
    "accumulate",
    "callbacks",
    "explain",
    "recalibrate_statistics",
    "row_wise",
    "verify",
    "whole_batch",
    "with_accumulation",
    "without_accumulation",
]
