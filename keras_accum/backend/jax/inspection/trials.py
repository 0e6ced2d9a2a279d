"""Runs a model's real step on one window, accumulated or unsplit, and puts everything back."""

import contextlib
import functools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from keras_accum._support import hooks, keras_internals
from keras_accum._support.aliases import Data, Run, Variable
from keras_accum._support.settings import Settings
from keras_accum.backend.jax import devices, internals
from keras_accum.backend.jax.steps import joining
from keras_accum.backend.jax.steps import state as states
from keras_accum.backend.jax.steps.across import AcrossSteps
from keras_accum.backend.jax.window import Accumulator
from keras_accum.models import comparing, model_state, trials
from keras_accum.models.holding import CannotHold
from keras_accum.models.outcomes import CannotJoin, Outcome
from keras_accum.models.step import Step, running, wrappers
from keras_accum.window import update
from keras_accum.window.accumulator import Options, accumulator_of
from keras_accum.window.saving import standing_in
from keras_accum.window.variables import as_int, is_overwritten


class Snapshot:
    """The values of variables at one time. JAX's arrays never change, so it copies nothing."""

    def __init__(self, variables: Iterable[Variable]) -> None:
        self.variables = list(variables)
        self.values = [variable.value for variable in self.variables]

    def restore(self) -> None:
        internals.put(self.variables, self.values)


@contextlib.contextmanager
def for_comparing(model: keras.Model) -> Iterator[None]:
    """Runs the model at full precision, without Keras's noise and its warnings."""
    with (
        warnings.catch_warnings(),
        comparing.noise_off(model),
        jax.default_matmul_precision("highest"),
    ):
        warnings.simplefilter("ignore")
        yield


def cut_batch(batch: Data, parts: int) -> list[Data]:
    counts = {len(leaf) for leaf in jax.tree.leaves(batch) if leaf.ndim} - {1}
    if len(counts) != 1:
        raise ValueError(
            "`verify` needs one batch of arrays with at least 2 rows, and as many in each, to cut "
            "it up. Or pass a list of ready-made micro-batches."
        )
    size = math.ceil((rows := counts.pop()) / parts)

    def cut(start: int, leaf: Any) -> Any:
        return leaf[start : start + size] if leaf.shape[:1] == (rows,) else leaf

    return [jax.tree.map(functools.partial(cut, start), batch) for start in range(0, rows, size)]


def join_batches(model: keras.Model, parts: Sequence[Data], may_stay_apart: bool = False) -> Any:
    try:
        whole = joining.joined(model, devices.to_host(list(parts)))
    except CannotHold as reason:
        raise CannotJoin(str(reason)) from reason
    if isinstance(whole, joining.Unstacked) and not may_stay_apart:
        raise CannotJoin("they cannot be stacked")
    return whole


class Trials(trials.Trials):
    def _is_scaled(self) -> bool:
        return any(accumulator_of(own).loss_scale.enabled for own in wrappers(self._model))

    @contextlib.contextmanager
    def _stand_ins(self, steps: int) -> Iterator[list["_Gradients"]]:
        """Gives each wrapper an empty window. Yields what each optimizer is handed."""
        noted: list[_Gradients] = []
        with contextlib.ExitStack() as stack:
            for real in model_state.held(self._model, keras.Optimizer):
                for leaf in update.leaves(getattr(real, "inner_optimizer", real)):
                    noted.append(_Gradients(leaf, self._model.trainable_variables))
                    apply = noted[-1].take_small_step
                    stack.enter_context(hooks.replacing(leaf, "apply", apply))
            for real in wrappers(self._model):
                old, options = (
                    accumulator_of(real),
                    Options(real.reduction, track_norm=real.track_norm),
                )
                own = Accumulator(old.inner, steps, options)
                scale = {
                    "initial_scale": float(real.loss_scale) / self._relief,
                    "growth_steps": None,
                }
                own.loss_scale.set_config(old.loss_scale.get_config() | scale)
                stack.enter_context(standing_in(real, own))
                own.build(old.targets)
            yield noted

    def _run(self, batches: Sequence[Any], settings: Settings | None, seed: int) -> Outcome:
        model, step = keras_internals.copy_as(self._model, type(self._model)), None
        snapshot = Snapshot(variable for group in states.variables_of(model) for variable in group)
        with contextlib.ExitStack() as stack:
            stack.callback(snapshot.restore)
            # A step reuses the memory of the values that it is given.
            internals.put(snapshot.variables, list(map(jnp.copy, snapshot.values)))
            noted = stack.enter_context(self._stand_ins(len(batches)))
            if settings is not None:
                step = self._accumulate(model, settings)
                model, step.messages.is_silent = step.model, True
            for state in keras_internals.seed_states(model):
                state.assign(state + seed)
            model.reset_metrics()
            compared = [*model.variables, *model.metrics_variables]
            before = [variable.numpy() for variable in compared]
            run = _runner(model, step, isinstance(batches[0], joining.Unstacked))
            logs = [run(batch) for batch in batches][-1]
            changes = {id(v): (old, v.numpy()) for v, old in zip(compared, before, strict=True)}
            is_skipped = any(as_int(accumulator_of(own).skipped) for own in wrappers(model))
        gradients = [each.by_update() for each in noted]
        is_finite = all(np.isfinite(gradient).all() for gradient in jax.tree.leaves(gradients))
        metrics = set(map(id, model.metrics_variables))
        return Outcome(gradients, changes, logs, step, is_skipped or not is_finite, metrics)


def _runner(model: keras.Model, step: Step | None, is_unstacked: bool) -> Run:
    if isinstance(step, AcrossSteps):
        step.held.start_anew()
        return step.held.feed

    def run(state: Any, data: Data) -> Any:
        with contextlib.nullcontext() if step else running(model):
            return model.train_step(state, data)

    return states.compiled(
        model, joining.batch_by_batch(model, run, lambda _: None) if is_unstacked else run
    )


class _Gradients:
    """Adds up what an optimizer is handed. References get it out of a step without a callback."""

    def __init__(self, optimizer: keras.Optimizer, variables: Sequence[Variable]) -> None:
        self._optimizer, self._updates = optimizer, jax.new_ref(jnp.int32(0))
        self._sums = {
            id(v): jax.new_ref(jnp.zeros(v.shape, jnp.promote_types(v.dtype, "float32")))
            for v in variables
        }

    def by_update(self) -> list[dict[int, np.ndarray]]:
        """Returns an entry for each update. The first has the gradients of all."""
        sums = {key: np.asarray(total[...]) for key, total in self._sums.items()}
        return [{} if i else sums for i in range(int(self._updates[...]))]

    def take_small_step(self, grads: Sequence[Any], variables: Any = None) -> None:
        """Stands in for an update, which would blow up the rounding errors of small gradients."""
        variables = variables or keras_internals.optimized_variables(self._optimizer)
        scale = self._optimizer.loss_scale_factor or 1
        pairs = [
            (gradient.astype(self._sums[id(variable)].dtype) / scale, variable)
            for gradient, variable in zip(grads, variables, strict=True)
            if gradient is not None and not is_overwritten(variable)
        ]

        def norm(tensors: Iterable[Any]) -> Any:
            return jnp.sqrt(sum(jnp.square(jnp.asarray(t, "float32")).sum() for t in tensors))

        size = trials.SMALL_STEP * norm(variable.value for _, variable in pairs)
        rate = keras.ops.divide_no_nan(size, norm(gradient for gradient, _ in pairs))
        self._updates[...] += 1
        for gradient, variable in pairs:
            self._sums[id(variable)][...] += gradient
            variable.assign_sub((rate * gradient).astype(variable.dtype))
