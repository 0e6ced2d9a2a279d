"""Runs a model's real step on one window, accumulated or unsplit, and puts everything back."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_accum._support import hooks, keras_internals
from keras_accum._support.settings import Settings
from keras_accum.backend.tensorflow.runtime import distribute, tf_internals
from keras_accum.convert import with_accumulation
from keras_accum.mixin import start_accumulating
from keras_accum.models import model_state
from keras_accum.models.step import Step, running, wrappers
from keras_accum.optimizer import AccumulatingOptimizer, accumulator_of, standing_in
from keras_accum.window.accumulator import Accumulator
from keras_accum.window.sums import is_overwritten

# How far a stand-in for an optimizer moves its weights, relative to their size.
_STEP = 0.01


@dataclasses.dataclass
class Outcome:
    """What one way of running the step did.

    Attributes:
        gradients: For each optimizer, that of each of its updates.
        changes: For each variable of the step, by its handle's `id`, its value before and after.
        step: What accumulated, if the mixin did.
        metrics: The keys among `changes` that belong to the model's metrics.
    """

    gradients: list[list[dict[Any, np.ndarray]]]
    changes: dict[int, tuple[np.ndarray, np.ndarray]]
    logs: Any
    step: Step | None
    has_overflowed: bool
    metrics: set[int]


class _StandIn(keras.Optimizer):
    """Notes each gradient and takes a small step along it.

    Later parts of a step may depend on the update, but a real optimizer would blow up the rounding
    errors of gradients near zero, and its state would have to be put back.
    """

    def __init__(self, real: keras.Optimizer, scale: float | None) -> None:
        super().__init__(
            float(real.learning_rate.numpy()), loss_scale_factor=scale, name="stand_in"
        )
        self.iterations.assign(real.iterations.numpy())
        self.__dict__["noted"] = []

    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        pairs = zip(
            grads, trainable_variables or keras_internals.optimized_variables(self), strict=True
        )
        pairs = [(g, v) for g, v in pairs if not is_overwritten(v)]  # type: ignore[assignment]
        # A wrapper unscales by itself, and takes the factor off while it calls.
        dense = [
            tf.zeros(v.shape, "float64")
            if g is None
            else tf.cast(tf.convert_to_tensor(g), "float64") / (self.loss_scale_factor or 1)
            for g, v in pairs
        ]
        weights = [tf.cast(variable, "float64") for _, variable in pairs]
        names = [id(keras_internals.tf_variable(variable)) for _, variable in pairs]
        tf.numpy_function(
            lambda *arrays: self.noted.append(dict(zip(names, arrays, strict=True))), dense, []
        )
        rate = tf.math.divide_no_nan(
            _STEP * tf.linalg.global_norm(weights), tf.linalg.global_norm(dense)
        )
        scale, variables = self.loss_scale_factor or 1, [variable for _, variable in pairs]
        steps = [tf.cast(rate * g, v.dtype) * scale for g, v in zip(dense, variables, strict=True)]
        super().apply(steps, variables)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        self.assign_sub(variable, gradient)


def optimizers(model: keras.Model) -> list[keras.Optimizer]:
    found = [
        o
        for layer in keras_internals.all_layers(model)
        for o in keras_internals.held(layer, keras.Optimizer)
    ]
    return list({id(optimizer): optimizer for optimizer in found}.values())


class Trials:
    """For use within `_distribute.as_one_device`."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        # What the loss scales are divided by, so that the unsplit step does not overflow.
        self._relief = 1.0

    def unsplit(self, batch: Any, seed: int = 0) -> Outcome:
        """What Keras does with the whole batch."""
        while (outcome := self._run([batch], None, seed)).has_overflowed:
            if not any(map(self._scale, optimizers(self._model))) or self._relief > 2**30:
                raise ValueError(
                    "The unsplit gradient is not finite on this batch, so there is nothing to "
                    "compare. Look for NaN in the data or the loss."
                )
            self._relief *= 4
        return outcome

    def accumulated(self, batches: Sequence[Any], settings: Settings | None) -> Outcome:
        """With the mixin and these settings, or with None as the wrapper alone."""
        return self._run(batches, settings, 0)

    def _scale(self, optimizer: keras.Optimizer) -> float | None:
        if isinstance(optimizer, AccumulatingOptimizer):
            scale = (
                float(optimizer.loss_scale) if accumulator_of(optimizer).loss_scale.enabled else 0
            )
        else:
            scale = float(optimizer.scale_loss(tf.constant(1.0)))
        return None if scale in (0, 1) else scale / self._relief

    @contextlib.contextmanager
    def _stand_ins(self, steps: int) -> Iterator[list[_StandIn]]:
        stand_ins = []
        with contextlib.ExitStack() as stack:
            for real in optimizers(self._model):
                stand_ins.append(stand_in := _StandIn(real, self._scale(real)))
                if isinstance(real, AccumulatingOptimizer):
                    own = Accumulator(
                        stand_in, steps, None, reduction=real.reduction, track_norm=real.track_norm
                    )
                    own.loss_scale.follow_model(False)
                    stack.enter_context(standing_in(real, own))
                    continue
                for name in ("apply", "scale_loss"):
                    hook = functools.partial(_instead, getattr(stand_in, name))
                    stack.enter_context(hooks.intercept(real, name, hook))
            yield stand_ins

    def _run(self, batches: Sequence[Any], settings: Settings | None, seed: int) -> Outcome:
        model = keras_internals.copy_as(self._model, type(self._model))
        keras_internals.leave_strategy(model)
        model.jit_compile = False
        with self._stand_ins(len(batches)) as stand_ins:
            step = None
            if settings is not None:
                start_accumulating(model := with_accumulation(model), settings)
                step = model._current_step()
                step.messages.is_silent = True
            functions, used = _prepared(model, batches, settings is None, seed)
            accumulators = [accumulator_of(optimizer) for optimizer in wrappers(model)]
            known = {id(variable.handle): variable for variable in used}
            rollback = model_state.Rollback(model, known.values())
            try:
                before = {key: variable.numpy() for key, variable in known.items()}
                for state in [*keras_internals.seed_states(model), *keras_internals.global_seeds()]:
                    state.assign(state.numpy() + seed)
                model.reset_metrics()
                logs = [function() for function in functions][-1]
                changes = {key: (before[key], variable.numpy()) for key, variable in known.items()}
            finally:
                rollback.restore()
            ours = [
                v
                for a in accumulators
                for v in (*a.counters(), *a.window.state(), a.updated, a.norm)
            ]
            ours += [v for stand_in in stand_ins for v in stand_in.variables]
            for variable in ours:
                if variable is not None:
                    changes.pop(id(keras_internals.tf_variable(variable).handle), None)
            is_skipped = any(a.skipped.numpy() for a in accumulators)
        noted = [stand_in.noted for stand_in in stand_ins]
        is_finite = all(
            np.isfinite(g).all() for own in noted for update in own for g in update.values()
        )
        metrics = {id(keras_internals.tf_variable(v).handle) for v in model.metrics_variables}
        return Outcome(noted, changes, logs, step, is_skipped or not is_finite, metrics)


def _instead(function: Callable[..., Any], _: Any, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _prepared(
    model: keras.Model, batches: Sequence[Any], as_written: bool, seed: int
) -> tuple[Sequence[Callable[[], Any]], list[tf.Variable]]:
    """A function that runs the step for each batch, and all the variables that they use."""

    def step(data: Any) -> Any:
        if not tf.executing_eagerly():  # So that `tf.random` draws the same in each trial.
            tf.compat.v1.get_default_graph().seed = seed + 1
        with running(model) if as_written else contextlib.nullcontext():
            return model.train_step(data)

    layers = keras_internals.all_layers(model)
    raw = [variable for layer in layers for variable in keras_internals.held(layer, tf.Variable)]
    if model.run_eagerly:
        functions, captured = [functools.partial(step, batch) for batch in batches], []
    else:
        function = tf.function(step, autograph=False)
        captured = [
            t for batch in batches for t in function.get_concrete_function(batch).captured_inputs
        ]
        functions = [functools.partial(function, batch) for batch in batches]
    own = [distribute.all_copies(keras_internals.tf_variable(v))[0] for v in [*model.weights, *raw]]
    return functions, [
        *(v for v in map(tf_internals.variable_behind, captured) if v is not None),
        *own,
    ]
