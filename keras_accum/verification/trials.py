"""Runs one batch unsplit, or accumulated in some way, and changes nothing."""

import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_accum import _internals
from keras_accum._intercept import intercept
from keras_accum.convert import plain_copy, with_accumulation
from keras_accum.mixin import AccumulationMixin, settings_of, start_accumulating
from keras_accum.optimizer import AccumulatingOptimizer, accumulator_of
from keras_accum.settings import Settings
from keras_accum.statistics.capture import batch_norms, capture
from keras_accum.steps import state, tensors
from keras_accum.window import is_overwritten


class Way(NamedTuple):
    """A way of accumulating."""

    mixin: bool
    reduction: str
    settings: Settings


class Outcome(NamedTuple):
    gradient: np.ndarray
    statistics: np.ndarray  # How far they moved.


def distances(ours: Outcome, reference: Outcome) -> tuple[float, float]:
    gradient, statistics = map(_distance, ours, reference)
    return gradient, statistics


def _distance(ours: np.ndarray, reference: np.ndarray) -> float:
    difference, size = np.linalg.norm(ours - reference), np.linalg.norm(reference)
    if not difference:
        return 0.0
    return float(difference / size) if size and np.isfinite(difference) else math.inf


def _vector(values: Iterable[Any]) -> np.ndarray:
    return np.concatenate([[], *(np.ravel(tf.cast(value, "float64")) for value in values)])


@contextlib.contextmanager
def in_inference(layers: Iterable[keras.Layer]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer in layers:
            if "training" in inspect.signature(layer.call).parameters:
                stack.enter_context(state.in_mode(layer, training=False))
        yield


class _Recorder(keras.Optimizer):
    """An inner optimizer that hands the gradient on and updates nothing."""

    def __init__(self, keep: Callable[[Sequence[Any]], None], scale: float | None) -> None:
        super().__init__(0.0, loss_scale_factor=scale, name="recorder")
        self._keep = keep

    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        self._keep(grads)


class Trials:
    def __init__(self, model: keras.Model, data: Any) -> None:
        self._data, self._rows = data, int(tensors.count_rows(data))
        self._x = keras.utils.unpack_x_y_sample_weight(data)[0]
        state.build_quietly(model, self._x)
        self._plain = plain_copy(model)
        self.dtypes = {layer.compute_dtype for layer in _internals.all_layers(model)}
        self.dtypes.add(keras.config.floatx())  # The losses' type.
        scale = accumulator_of(model.optimizer).loss_scale
        self._scale = float(scale.value()) if scale.enabled else None

        mixin = isinstance(model, AccumulationMixin)
        settings = settings_of(model) if mixin else Settings()
        if settings.split:
            self.size = min(model.micro_batch_size or self._rows, (self._rows + 1) // 2)
            settings = dataclasses.replace(settings, micro_batch_size=self.size)
        else:
            parts = 4 if settings.samples_per_update else model.optimizer.steps
            self.size, settings = math.ceil(self._rows / parts), Settings()
        self.own = Way(mixin, model.optimizer.reduction, settings)

    def random_layers(self) -> list[keras.Layer]:
        layers = _internals.all_layers(self._plain)
        return [k for k in layers if _internals.seed_generators(k) and not batch_norms(k)]

    def training_batch_norms(self) -> list[keras.Layer]:
        with self._restoring(), capture(batch_norms(self._plain)) as calls:
            _internals.call_model(self._plain, self._x, training=True)
        return list(dict.fromkeys(call.layer for call in calls))

    def unsplit(self) -> Outcome:
        """What Keras does with the whole batch."""
        outcome = self._run(self._compiled, self._rows)
        while not np.isfinite(outcome.gradient).all():
            if not self._scale or self._scale < 1:
                raise ValueError(
                    "The unsplit gradient is not finite on this batch, so there is nothing to "
                    "compare. Look for NaN in the data or the loss."
                )
            self._scale /= 4
            outcome = self._run(self._compiled, self._rows)
        return outcome

    def noise(self, unsplit: Outcome) -> float:
        """How far other random numbers move the unsplit gradient."""
        with self._restoring():
            for seed in [*_internals.seed_states(self._plain), *_internals.global_seeds()]:
                seed.assign(seed.numpy() + 1)
            again = self._run(self._compiled, self._rows)
        return distances(again, unsplit)[0]

    def accumulated(self, way: Way) -> Outcome:
        size = self._rows if way.settings.split else self.size

        def make(recorder: _Recorder) -> keras.Model:
            steps = math.ceil(self._rows / size)
            optimizer = AccumulatingOptimizer(
                recorder, steps, reduction=way.reduction, name="trial"
            )
            accumulator = accumulator_of(optimizer)
            accumulator.loss_scale.follow_model(False)
            # Not through the optimizer, which would refuse a strategy's variables here.
            accumulator.build(self._plain.trainable_variables)
            model = self._compiled(optimizer)
            if way.mixin:
                model = with_accumulation(model)
                start_accumulating(model, way.settings)
            return model

        return self._run(make, size)

    def row_mixers(self, tolerance: float) -> list[keras.Layer]:
        """The innermost layers whose first rows change when the others are left out."""
        found: list[keras.Layer] = []
        half, is_checking = self._rows // 2, False

        def first_half(values: Any) -> Any:
            def cut(value: tf.Tensor) -> tf.Tensor:
                return value[:half] if value.shape[:1] == [self._rows] else value

            return tensors.unpack(tensors.map_tensors(cut, tensors.pack(values)))

        def call(
            layer: keras.Layer, original: Callable[..., Any], *args: Any, **kwargs: Any
        ) -> Any:
            nonlocal is_checking
            known = len(found)
            outputs = original(*args, **kwargs)
            if not is_checking and len(found) == known:
                is_checking = True
                args, kwargs = first_half((args, kwargs))
                ours, whole = (
                    _vector(tensors.floats(v))
                    for v in (original(*args, **kwargs), first_half(outputs))
                )
                is_checking = False
                if ours.shape == whole.shape and _distance(ours, whole) > tolerance:
                    found.append(layer)
            return outputs

        skipped = {id(layer) for layer in self.random_layers() + batch_norms(self._plain)}
        with self._restoring(), contextlib.ExitStack() as stack:
            for layer in _internals.all_layers(self._plain):
                if id(layer) not in skipped:
                    stack.enter_context(intercept(layer, "call", functools.partial(call, layer)))
            _internals.call_model(self._plain, self._x, training=True)
        return list(dict.fromkeys(found))

    def _compiled(self, optimizer: keras.Optimizer) -> keras.Model:
        return _internals.eager_copy(self._plain, optimizer)

    def _run(self, make: Callable[[_Recorder], keras.Model], size: int) -> Outcome:
        variables, gradients = self._plain.trainable_variables, []

        def keep(values: Sequence[Any]) -> None:
            # A wrapper unscales by itself, and takes the factor off while it calls.
            for value, variable in zip(values, variables, strict=True):
                if not is_overwritten(variable):
                    value = (
                        tf.zeros(variable.shape) if value is None else tf.convert_to_tensor(value)
                    )
                    gradients.append(tf.cast(value, "float64") / (recorder.loss_scale_factor or 1))

        recorder = _Recorder(keep, self._scale)
        model = make(recorder)
        moving = [v for k in batch_norms(model) for v in (k.moving_mean, k.moving_variance)]
        with self._restoring():
            before = _vector(moving)
            for start in range(0, self._rows, size):
                model.train_step(
                    tensors.slice_rows(self._data, start, min(start + size, self._rows))
                )
            moved = _vector(moving) - before
        if not gradients:  # The window overflowed.
            return Outcome(np.array(math.inf), moved)
        return Outcome(_vector(gradients), moved)

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        before = state.Rollback(self._plain, self._plain.variables + _internals.global_seeds())
        try:
            yield
        finally:
            before.restore()
