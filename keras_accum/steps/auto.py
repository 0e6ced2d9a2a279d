"""`micro_batch_size="auto"`: halves the micro-batch until it fits."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_accum import _distribute
from keras_accum.steps import state, tensors
from keras_accum.steps.runner import Run
from keras_accum.steps.split import Split


def with_retries(step: Split, make: Callable[[], Run], rows_of: Run = tensors.count_rows) -> Run:
    """Runs `make()` on a batch, and anew at half the size for as long as memory runs out."""
    model, strategy = step.model, step.model.distribute_strategy
    functions: dict[int | None, Run] = {}

    def attempt(data: Any) -> Any:
        if step.size not in functions:
            functions.clear()
            functions[step.size] = make()
        return functions[step.size](data)

    def run(data: Any) -> Any:
        with _distribute.scope(strategy):
            rows = max(rows_of(tensors.convert(part)) for part in _distribute.local(data))
        while True:
            with _distribute.scope(strategy):
                # Until a step has been traced, anything but the weights may change in it.
                before = state.Rollback(model, step.written.values() if functions else None)
            try:
                result = attempt(data)
            except tf.errors.ResourceExhaustedError as error:
                with _distribute.scope(strategy):
                    before.restore()
                    step.abandon()
                _halve(step, rows, error)
            else:
                _report(step, rows)
                return result

    return run


def _halve(step: Split, rows: int, error: tf.errors.ResourceExhaustedError) -> None:
    failed = min(step.size or rows, rows)
    if failed <= 1:
        raise tf.errors.ResourceExhaustedError(
            error.node_def,
            error.op,
            'Even one row does not fit in memory, so `micro_batch_size="auto"` cannot go lower. '
            f"Use smaller inputs, a smaller model or mixed precision.\n\n{error.message}",
        ) from error
    step.size = (failed + 1) // 2


def _report(step: Split, rows: int) -> None:
    chosen = step.size or max(rows, step.chosen_size or 0)
    if chosen != step.chosen_size:
        step.chosen_size = chosen
        print(f"keras_accum: using micro_batch_size={chosen}", flush=True)
