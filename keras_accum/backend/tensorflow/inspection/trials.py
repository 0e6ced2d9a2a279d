"""Runs a model's real step on one window, accumulated or unsplit, and puts everything back."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_accum._support import hooks, keras_internals
from keras_accum._support.aliases import Run, Variable
from keras_accum._support.settings import Settings
from keras_accum.backend.tensorflow.inspection.windows import Unstacked
from keras_accum.backend.tensorflow.runtime import distribute, keras_on_tf, tf_internals
from keras_accum.backend.tensorflow.runtime.snapshot import Snapshot
from keras_accum.backend.tensorflow.steps.across.step import AcrossSteps
from keras_accum.backend.tensorflow.window.accumulator import Accumulator
from keras_accum.models import model_state, trials
from keras_accum.models.outcomes import Outcome
from keras_accum.models.step import has_own_step, running, wrappers
from keras_accum.window.accumulator import Options, accumulator_of, is_wrapper
from keras_accum.window.saving import standing_in
from keras_accum.window.variables import is_overwritten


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
        names = [id(keras_on_tf.tf_variable(variable)) for _, variable in pairs]
        tf.numpy_function(
            lambda *arrays: self.noted.append(dict(zip(names, arrays, strict=True))), dense, []
        )
        rate = tf.math.divide_no_nan(
            trials.SMALL_STEP * tf.linalg.global_norm(weights), tf.linalg.global_norm(dense)
        )
        scale, variables = self.loss_scale_factor or 1, [variable for _, variable in pairs]
        steps = [tf.cast(rate * g, v.dtype) * scale for g, v in zip(dense, variables, strict=True)]
        super().apply(steps, variables)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        self.assign_sub(variable, gradient)


class Trials(trials.Trials):
    def _is_scaled(self) -> bool:
        return any(map(self._scale, model_state.held(self._model, keras.Optimizer)))

    def _scale(self, optimizer: keras.Optimizer) -> float | None:
        if is_wrapper(optimizer):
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
            for real in model_state.held(self._model, keras.Optimizer):
                stand_ins.append(stand_in := _StandIn(real, self._scale(real)))
                if is_wrapper(real):
                    options = Options(real.reduction, track_norm=real.track_norm)
                    own = Accumulator(stand_in, steps, options)
                    own.loss_scale.follow_model(False)
                    own.is_for_option = accumulator_of(real).is_for_option
                    stack.enter_context(standing_in(real, own))
                    continue
                for name in ("apply", "scale_loss"):
                    stack.enter_context(hooks.replacing(real, name, getattr(stand_in, name)))
            yield stand_ins

    def _run(self, batches: Sequence[Any], settings: Settings | None, seed: int) -> Outcome:
        model = keras_internals.copy_as(self._model, type(self._model))
        keras_on_tf.leave_strategy(model)
        model.jit_compile = False
        with self._stand_ins(len(batches)) as stand_ins:
            step = None
            if settings is not None:
                step = self._accumulate(model, settings)
                model, step.messages.is_silent = step.model, True
            may_hold = isinstance(step, AcrossSteps) and step.settings.hold_batches is not False
            window = step.held.as_one_step(batches) if may_hold else None  # type: ignore[union-attr]
            run = (lambda _: window()) if window else model.train_step
            functions, used = _prepared(
                model, run, [()] if window else batches, settings is None, seed
            )
            accumulators = [accumulator_of(optimizer) for optimizer in wrappers(model)]
            known = {id(variable.handle): variable for variable in used}
            snapshot = Snapshot(known.values(), model)
            try:
                before = {key: variable.numpy() for key, variable in known.items()}
                for state in model_state.seeds(model):
                    state.assign(state.numpy() + seed)
                model.reset_metrics()
                logs = [function() for function in functions][-1]
                changes = {key: (before[key], variable.numpy()) for key, variable in known.items()}
            finally:
                snapshot.restore()
            ours = [
                v
                for a in accumulators
                for v in (*a.counters(), *a.window.state(), a.updated, a.norm)
            ]
            ours += [v for stand_in in stand_ins for v in stand_in.variables]
            for variable in ours:
                if variable is not None:
                    changes.pop(variable_id(variable), None)
            is_skipped = any(a.skipped.numpy() for a in accumulators)
        noted = [stand_in.noted for stand_in in stand_ins]
        is_finite = all(
            np.isfinite(g).all() for own in noted for update in own for g in update.values()
        )
        metrics = {variable_id(v) for v in model.metrics_variables}
        return Outcome(noted, changes, logs, step, is_skipped or not is_finite, metrics)


def _prepared(
    model: keras.Model, run: Run, batches: Sequence[Any], as_written: bool, seed: int
) -> tuple[Sequence[Callable[[], Any]], list[tf.Variable]]:
    """Returns a function that runs the step for each batch, and all the variables that they use."""

    def step(data: Any) -> Any:
        if not tf.executing_eagerly():  # So that `tf.random` draws the same in each trial.
            tf.compat.v1.get_default_graph().seed = seed + 1
        with contextlib.ExitStack() as stack:
            if as_written:
                stack.enter_context(running(model))
            if isinstance(data, Unstacked):
                stack.enter_context(hooks.intercept(model, "call", data.call))
                data = data.batch
            return run(data)

    raw = model_state.held(model, tf.Variable)
    if model.run_eagerly:
        functions, captured = [functools.partial(step, batch) for batch in batches], []
    else:
        function = tf.function(step, autograph=False)
        captured = [
            t for batch in batches for t in function.get_concrete_function(batch).captured_inputs
        ]
        functions = [functools.partial(function, batch) for batch in batches]
    own = map(keras_on_tf.first_copy, [*model.weights, *raw])
    return functions, [
        *(v for v in map(tf_internals.variable_behind, captured) if v is not None),
        *own,
    ]


def variable_id(variable: Variable) -> int:
    """Returns the key that a variable has among the changes of an `Outcome`."""
    return id(keras_on_tf.tf_variable(variable).handle)


def build_for_trials(model: keras.Model, data: Any) -> None:
    """Builds the model as `fit` would, so that no trial makes a variable that the model keeps."""
    with (
        distribute.scope(model.distribute_strategy),
        model_state.frozen(model_state.all_variables(model)),
    ):
        if has_own_step(model):
            return
        if distribute.active():
            keras_internals.build_for(model, data)
        else:
            model_state.build_quietly(model, keras.utils.unpack_x_y_sample_weight(data)[0])
