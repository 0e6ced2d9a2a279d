"""The names that `keras_accum.backend` gives on TensorFlow."""

from keras_accum.backend.tensorflow.inspection.measuring import measure_moments
from keras_accum.backend.tensorflow.inspection.trials import Trials, build_for_trials, variable_id
from keras_accum.backend.tensorflow.inspection.windows import cut_batch, join_batches
from keras_accum.backend.tensorflow.runtime.batching import (
    as_tensors,
    count_rows,
    known_value,
    may_have_shape,
)
from keras_accum.backend.tensorflow.runtime.conditions import for_comparing
from keras_accum.backend.tensorflow.runtime.feeding import batches
from keras_accum.backend.tensorflow.runtime.keras_on_tf import ModelBase
from keras_accum.backend.tensorflow.runtime.snapshot import Snapshot
from keras_accum.backend.tensorflow.runtime.strategies import (
    check_in_replica,
    check_model,
    check_optimizer,
    check_variables,
    scope,
)
from keras_accum.backend.tensorflow.steps.across.step import AcrossSteps, why_held
from keras_accum.backend.tensorflow.steps.runner import (
    function_for_replicas,
    python_function,
    unconverted,
)
from keras_accum.backend.tensorflow.steps.split.planning import report_on_plan
from keras_accum.backend.tensorflow.steps.split.step import Split
from keras_accum.backend.tensorflow.window.accumulator import Accumulator

STEP_ARGUMENTS = ("data",)

__all__ = [  # noqa: RUF022
    # For the wrapper
    "Accumulator",
    "known_value",
    "may_have_shape",
    "unconverted",
    "check_in_replica",
    "check_model",
    "check_optimizer",
    "check_variables",
    "scope",
    # For the mixin
    "STEP_ARGUMENTS",
    "AcrossSteps",
    "ModelBase",
    "Split",
    "function_for_replicas",
    "python_function",
    "as_tensors",
    "count_rows",
    # For `explain`, `verify` and `recalibrate_statistics`
    "batches",
    "report_on_plan",
    "why_held",
    "measure_moments",
    "Snapshot",
    "Trials",
    "build_for_trials",
    "for_comparing",
    "variable_id",
    "cut_batch",
    "join_batches",
]
