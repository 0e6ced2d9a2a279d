"""Runs a model's real step on one window, accumulated or unsplit, and puts everything back."""

import contextlib
import dataclasses
import inspect
import warnings
from collections.abc import Hashable, Iterator, Sequence

import keras
import numpy as np
from keras import ops

from keras_accum._support import hooks, keras_internals
from keras_accum._support.aliases import Data, Logs, Step, Tensor, Variable
from keras_accum._support.dtypes import wide
from keras_accum._support.settings import Settings
from keras_accum.backend import backend
from keras_accum.backend.protocol import RunningTotal, Sketch
from keras_accum.classes import copy_with_mixin
from keras_accum.layers import model_state
from keras_accum.statistics.norm_layers import batch_norms
from keras_accum.training import compiling, methods
from keras_accum.training.runner import Runner
from keras_accum.training.training import Training
from keras_accum.window import update
from keras_accum.window.accumulator import Options, accumulator_of, is_wrapper
from keras_accum.window.saving import standing_in
from keras_accum.window.variables import as_int, is_overwritten

# How far a stand-in for an update moves the weights, relative to their size.
_SMALL_STEP = 0.01


@dataclasses.dataclass
class Outcome:
    """What one way of running the step did. Variables are known by `backend.snapshot.key`.

    Attributes:
        gradients: For each optimizer, its number of updates and the sums of their gradients.
        changes: The old and the new value of each variable that has changed.
        runner: What accumulated, if the mixin did.
    """

    gradients: list[tuple[int, dict[Hashable, np.ndarray]]]
    changes: dict[Hashable, tuple[np.ndarray, np.ndarray]]
    logs: Logs
    has_overflowed: bool
    runner: Runner | None = None


class Trials:
    """Runs a model's step in several ways, on one device and without Keras's noise."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        # What the loss scales are divided by, so that the unsplit step does not overflow.
        self._scale_divisor = 1.0
        self._used: Sequence[Variable] | None = None

    def unsplit(self, batch: Data, seed: int = 0) -> Outcome:
        """Runs the whole batch as Keras would. Another `seed` gives other random numbers."""
        is_scaled = any(each.loss_scale.enabled for each in methods.accumulators(self._model))
        while (outcome := self.run([batch], None, seed)).has_overflowed:
            if not is_scaled or self._scale_divisor > 2**30:
                raise ValueError(
                    "The unsplit gradient is not finite on this batch, so there is nothing to "
                    "compare. Look for NaN in the data or the loss."
                )
            self._scale_divisor *= 4
        return outcome

    def run(self, batches: Sequence[Data], settings: Settings | None, seed: int = 0) -> Outcome:
        """Runs the batches with the mixin and these settings, or with None as they are written."""
        model = keras_internals.copy_as(copy := copy_with_mixin(self._model), type(copy))
        with contextlib.ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(backend.for_comparing(model))
            stack.enter_context(model_state.in_mode(noise_layers(model), training=False))
            if self._used is None:  # With stand-ins of their own, which no trial then changes.
                with self._stand_ins(1):
                    self._used = _used_by_step(model, batches[0])
            stand_ins = stack.enter_context(self._stand_ins(len(batches)))
            step, runner = _step_of(model, settings)
            snapshot = backend.snapshot([*self._used, *_state_of(model)], model)
            stack.callback(snapshot.restore)
            # The backend's own generators give other numbers in the second run of a trace.
            for _ in range(1 + seed):
                snapshot.restore()
                for state in model_state.seeds(model):
                    state.assign(state.numpy() + seed)
                model.reset_metrics()
                logs = [step(batch) for batch in batches][-1]
            changes, gradients = snapshot.changes(), [s.totals(1 + seed) for s in stand_ins]
            is_skipped = any(as_int(each.skipped) for each in methods.accumulators(model))
            for key in map(backend.snapshot.key, _not_compared(model)):
                changes.pop(key, None)
        is_finite = all(np.isfinite(g).all() for _, sums in gradients for g in sums.values())
        return Outcome(gradients, changes, logs, is_skipped or not is_finite, runner)

    @contextlib.contextmanager
    def _stand_ins(self, steps: int) -> Iterator[list["_StandIn"]]:
        """Gives each wrapper an empty window, and has a `_StandIn` make every update."""
        updating = []
        with contextlib.ExitStack() as stack:
            for real in model_state.objects_of_type(self._model, keras.Optimizer):
                if not is_wrapper(real):
                    updating += update.leaves(getattr(real, "inner_optimizer", real))
                    continue
                old = accumulator_of(real)
                inner = keras.optimizers.SGD(real.learning_rate.numpy().item())
                inner.iterations.assign(real.iterations.numpy())
                options = Options(real.reduction, track_norm=real.track_norm)
                new = backend.accumulator_type(backend.runtime(inner), inner, steps, options, None)
                scale = float(real.loss_scale) / self._scale_divisor
                new.loss_scale.set_config(
                    {
                        "enabled": old.loss_scale.enabled,
                        "initial_scale": scale,
                        "growth_steps": None,
                    }
                )
                new.is_for_option, new.needs_occurrences = old.is_for_option, old.needs_occurrences
                stack.enter_context(standing_in(real, new))
                if old.built:
                    new.build(old.targets)
                updating.append(inner)
            stand_ins = [_StandIn(optimizer, self._model) for optimizer in updating]
            for optimizer, stand_in in zip(updating, stand_ins, strict=True):
                stack.enter_context(hooks.replacing(optimizer, "apply", stand_in.apply))
            yield stand_ins


def _step_of(model: keras.Model, settings: Settings | None) -> tuple[Step, Runner | None]:
    if settings is None:
        step = methods.as_written(model, "train", model.train_step)
        return backend.compiled(model, "train", step), None
    compiling.start_accumulating(model, settings)
    runner = Training(model, settings, is_silent=True).runner("train", model.train_step)
    runner.begin()
    return runner.feed, runner


def _used_by_step(model: keras.Model, batch: Data) -> Sequence[Variable]:
    """Returns the variables that a trace uses, which may lie outside the model."""
    sketch = backend.sketch(model, methods.as_written(model, "train", model.train_step), batch)
    return sketch.variables if isinstance(sketch, Sketch) else ()


def _state_of(model: keras.Model) -> list[Variable]:
    optimizers = model_state.objects_of_type(model, keras.Optimizer)
    counters = [v for optimizer in optimizers for v in optimizer.variables if not v.shape]
    return [*model_state.objects_of_type(model, backend.variable_type), *model.variables, *counters]


def _not_compared(model: keras.Model) -> list[Variable]:
    """Returns the variables that may differ in an exact run: seeds, metrics and optimizers'."""
    variables = [
        *model_state.seeds(model),
        *model_state.metric_variables(model),
        *model.metrics_variables,
    ]
    for optimizer in model_state.objects_of_type(model, keras.Optimizer):
        variables += optimizer.variables
    return variables


def noise_layers(model: keras.Model) -> list[keras.Layer]:
    """Returns Keras's own layers that draw random numbers in training, such as dropout."""

    def is_noise(layer: keras.Layer) -> bool:
        is_stock = hooks.own_class(layer).call.__module__.startswith(("keras.", "keras_hub."))
        if not is_stock or isinstance(layer, keras.layers.MixUp | keras.layers.CutMix):
            return False
        # A fused kernel takes its cell's masks, and never calls the cell.
        source = layer.cell if isinstance(layer, keras.layers.GRU | keras.layers.LSTM) else layer
        has_mode = "training" in inspect.signature(layer.call).parameters
        return has_mode and bool(keras_internals.seed_generators(source)) and not batch_norms(layer)

    return list(filter(is_noise, keras_internals.all_layers(model)))


class _StandIn:
    """Notes each gradient that an optimizer is handed, and takes a small step along it.

    Later parts of a step may depend on the update, but a real optimizer would blow up the rounding
    errors of gradients near zero, and its state would have to be put back.
    """

    def __init__(self, optimizer: keras.Optimizer, model: keras.Model) -> None:
        self._optimizer, self._updates = optimizer, backend.running_total(())
        self._dense = backend.runtime(model).dense
        self._sums: dict[Hashable, RunningTotal] = {}

    def totals(self, runs: int) -> tuple[int, dict[Hashable, np.ndarray]]:
        sums = {key: total.numpy() / runs for key, total in self._sums.items()}
        return round(float(self._updates.numpy()) / runs), sums

    def apply(
        self, grads: Sequence[Tensor], trainable_variables: Sequence[Variable] | None = None
    ) -> None:
        variables = trainable_variables or keras_internals.optimized_variables(self._optimizer)
        scale = self._optimizer.loss_scale_factor or 1
        pairs = [
            (ops.cast(self._dense(gradient), wide()) / scale, variable)
            for gradient, variable in zip(grads, variables, strict=True)
            if gradient is not None and not is_overwritten(variable)
        ]
        size, norm = (_norm(tensors) for tensors in list(zip(*pairs, strict=True))[::-1])
        rate = ops.divide_no_nan(_SMALL_STEP * size, norm)
        self._updates.add(1.0)
        self._optimizer.iterations.assign_add(1)
        for gradient, variable in pairs:
            if (key := backend.snapshot.key(variable)) not in self._sums:
                self._sums[key] = backend.running_total(variable.shape)
            self._sums[key].add(gradient)
            variable.assign_sub(ops.cast(rate * gradient, variable.dtype))


def _norm(tensors: Sequence[Tensor]) -> Tensor:
    return ops.sqrt(sum(ops.sum(ops.square(ops.cast(tensor, wide()))) for tensor in tensors))
