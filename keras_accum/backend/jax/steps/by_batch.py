"""Runs Keras's own step on a window whose inputs cannot be stacked, though its outputs can.

The model runs forward on each batch, the loss is differentiated for all outputs, and the model runs
backward on each batch. Then the step itself runs, with those results in place of the model's call.
Each part is compiled once for each shape.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import keras
import numpy as np

from keras_accum._support import batches, hooks, keras_internals
from keras_accum._support.aliases import Context, Data, Hook, Logs, Step
from keras_accum._support.iteration import spans
from keras_accum.backend.jax import devices, internals
from keras_accum.backend.jax.scopes import InnerScope
from keras_accum.backend.jax.steps import state as states
from keras_accum.backend.jax.trace import tensors_in
from keras_accum.layers import model_state
from keras_accum.plan.errors import Refused
from keras_accum.statistics import moments, norm_layers
from keras_accum.window.accumulator import Accumulator

_BY_ITSELF = "The model must run on each batch of this window by itself"
_WAYS_OUT = (
    "Pad all batches to one length and give them inputs that stack, or pass `hold_batches=False`, "
    "which averages the batches' own gradients."
)


class ByBatch:
    """Runs one step on such windows. `accumulator` is that of the optimizer, if the step trains."""

    def __init__(
        self, model: keras.Model, phase: str, step: Step, accumulator: Accumulator | None
    ) -> None:
        self._model, self._step, self._accumulator = model, step, accumulator
        self._seeds = keras_internals.seed_states(model)
        parts = self._forward, self._differentiate, self._backward, self._finish
        self._compiled = {part: states.Compiled(model, phase, part) for part in parts}
        # What a trace of the forward pass has shown.
        self._rebuild: Callable[[Sequence[jax.Array]], Data]
        self._normalising: list[keras.Layer] = []

    def run(self, pieces: Sequence[Data]) -> Logs:
        xs, *rest = zip(*map(keras.utils.unpack_x_y_sample_weight, pieces), strict=True)
        at_start, seeds, results = self._read_seeds(), [], []
        try:
            for x in xs:
                seeds.append(self._read_seeds())
                results.append(self._compiled[self._forward](devices.to_devices(x)))
            outputs, targets = [each[0] for each in results], list(zip(*rest, strict=True))
            if batches.differ_in_length(outputs) or batches.differ_in_length(targets):
                raise Refused(f"{_BY_ITSELF}, but its outputs differ in length. {_WAYS_OUT}")
            rows = np.zeros((sum(batches.row_counts(x)[0] for x in xs), 0), "float32")
            whole = _stacked(outputs), devices.to_devices((rows, *_stacked(targets)))
            if self._accumulator:
                gradients = self._compiled[self._differentiate](whole)
                stretches = [spans(map(len, column)) for column in zip(*outputs, strict=True)]
                for i, x in enumerate(xs):
                    pairs = zip(gradients, stretches, strict=True)
                    part = [g if g is None else g[slice(*span[i])] for g, span in pairs]
                    self._compiled[self._backward]((devices.to_devices(x), seeds[i], part))
            return self._compiled[self._finish]((*whole, [each[1] for each in results]))
        except BaseException:
            if not any(map(internals.is_emptied, self._model.variables)):
                internals.put(self._seeds, at_start)
                if self._accumulator:
                    self._accumulator.window.clear()
            raise

    def _read_seeds(self) -> list[jax.Array]:
        return [jnp.array(seed.value) for seed in self._seeds]

    def _call(
        self, x: Data, given: Iterable[tuple[keras.Variable, jax.Array]] = ()
    ) -> tuple[list[jax.Array], list[jax.Array], InnerScope]:
        """Returns the model's outputs with their masks, and BatchNormalization's moments."""
        layers = norm_layers.batch_norms(self._model)
        with InnerScope(given) as scope, norm_layers.capture(layers, jnp.asarray) as calls:
            outputs = keras_internals.call_model(self._model, x, self._accumulator is not None)
        if scope.has_effects_beside(model_state.seeds(self._model)):
            raise Refused(f"{_BY_ITSELF}, but it adds a loss or changes state. {_WAYS_OUT}")
        tensors, self._rebuild = tensors_in(outputs)
        self._normalising = [call.layer for call in calls]
        return tensors, [call.moments for call in calls], scope

    def _forward(self, x: Data) -> tuple[list[jax.Array], list[jax.Array]]:
        outputs, of_layers, scope = self._call(x)
        for seed in scope.written:
            seed.assign(scope.get_current_value(seed))
        return outputs, of_layers

    def _differentiate(self, whole: Data) -> list[jax.Array | None]:
        outputs, (_, y, weights) = whole

        def loss(floats: Sequence[jax.Array]) -> jax.Array:
            y_pred = self._rebuild(
                [t if f is None else f for t, f in zip(outputs, floats, strict=True)]
            )
            with InnerScope(), self._without_inputs():
                total = keras_internals.compute_loss(self._model, None, y, y_pred, weights, True)
                return self._model.optimizer.scale_loss(total)

        return jax.grad(loss)(_floats(outputs))

    def _backward(self, given: Data) -> None:
        (x, seeds, gradients), variables = given, self._model.trainable_variables

        def outputs(weights: Sequence[jax.Array]) -> list[jax.Array | None]:
            pairs = zip([*variables, *self._seeds], [*weights, *seeds], strict=True)
            return _floats(self._call(x, pairs)[0])

        _, backward = jax.vjp(outputs, [variable.value for variable in variables])
        assert self._accumulator
        self._accumulator.add(backward(gradients)[0], variables, None)

    def _finish(self, given: Data) -> Logs:
        (outputs, data, of_batches), variables, totals = given, self._model.trainable_variables, []
        if accumulator := self._accumulator:
            totals = [accumulator.window.sums[i].value for i in accumulator.indices(variables)]
            accumulator.window.clear()

        def call(*_: object, **__: object) -> Data:
            pooled = collections.defaultdict(list)
            for i, layer in enumerate(self._normalising):
                pooled[layer, self._normalising[:i].count(layer)] = [each[i] for each in of_batches]
            for key, parts in pooled.items():
                norm_layers.take_step(key[0], *moments.merge(*parts))
            weights = [InnerScope().get_current_value(variable) for variable in variables]
            return self._rebuild(_with_gradient(weights, outputs, totals) if totals else outputs)

        with hooks.replacing(self._model, "call", call), self._without_inputs():
            return self._step(data)

    def _without_inputs(self) -> Context:
        def hook(name: str, original: Hook, x: Data = None, *args: object, **kwargs: object) -> Any:
            return original(_Missing(name), *args, **kwargs)

        names = "compute_loss", "compute_metrics"
        return hooks.together(
            *(hooks.intercept(self._model, n, functools.partial(hook, n)) for n in names)
        )


class _Missing:
    """Stands for the inputs, which make no large batch."""

    def __init__(self, reader: str) -> None:
        self._reader = reader

    def _refuse(self, *_: object) -> NoReturn:
        raise Refused(f"{_BY_ITSELF}, but `{self._reader}` reads the inputs of all. {_WAYS_OUT}")

    __getattr__ = __getitem__ = __iter__ = __len__ = __eq__ = __ne__ = __gt__ = __lt__ = _refuse
    __add__ = __sub__ = __mul__ = __radd__ = __rsub__ = __rmul__ = _refuse


def _stacked(parts: Sequence[Data]) -> Data:
    return jax.tree.map(lambda *column: jnp.concatenate(column), *parts)


def _floats(tensors: Sequence[jax.Array]) -> list[jax.Array | None]:
    return [t if jnp.issubdtype(t.dtype, jnp.floating) else None for t in tensors]


@jax.custom_vjp
def _with_gradient(weights: jax.Array, outputs: Data, gradients: Data) -> Data:
    """Returns the outputs. Whatever is done with them, the weights get these gradients."""
    return outputs


_with_gradient.defvjp(
    lambda weights, outputs, gradients: (
        outputs,
        [
            gradient.astype(weight.dtype)
            for weight, gradient in zip(weights, gradients, strict=True)
        ],
    ),
    lambda gradients, _: (gradients, None, None),
)
