"""Traces one of a model's steps for a plan, with its blocks marked and its updates made at once."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_accum._support import keras_internals
from keras_accum._support.aliases import Context, Run
from keras_accum._support.settings import Settings
from keras_accum.backend.tensorflow.runtime import keras_on_tf, tf_internals
from keras_accum.backend.tensorflow.trace import blocks, tracing
from keras_accum.backend.tensorflow.trace.signature import Signature
from keras_accum.models.step import has_own_step, is_keras, running, wrappers
from keras_accum.plan import errors
from keras_accum.plan.errors import NoPlan
from keras_accum.plan.report import Reason
from keras_accum.statistics.norm_layers import batch_norms
from keras_accum.window.accumulator import accumulator_of, is_wrapper


class Tracer:
    """Traces one step, as often as planning asks for that.

    If it is `for_one_batch`, the step's Python is run a second time only where it must be.

    Attributes:
        idle: The accumulators of the variables that the step updates. A plan may use them.
    """

    def __init__(
        self, model: keras.Model, settings: Settings, phase: str, method: Run, for_one_batch: bool
    ) -> None:
        self.model, self.settings, self._phase, self._method = model, settings, phase, method
        self._for_one_batch = for_one_batch
        self._is_own, self._has_reached_keras = has_own_step(model, phase), False
        self.idle: dict[int, tf.Variable] = {}
        _check_layers(model, settings)
        if model.run_eagerly and not self._is_own:
            raise NoPlan("the model runs eagerly")

    def has_plain_loop(self, has_failed: bool = False) -> bool:
        """Whether the step can do without a plan, as far as its traces have shown."""
        is_stock = self._phase != "train" or not self._is_own or self._has_reached_keras
        return is_stock or (has_failed and _calls_mixins(self.model))

    def trace(self, signature: Signature, rows: int | None = None) -> Any:
        """Returns the step as a concrete function. `rows` is their number, if it has one."""
        model, settings = self.model, self.settings
        kinds: list[Reason] = []
        hooked = _hooked(model)

        def step(data: Any) -> Any:
            nonlocal kinds
            normalizing = functools.partial(_normalizing, model, settings)
            with contextlib.ExitStack() as stack:
                stack.enter_context(running(model, self._inherited))
                by_batch = data if signature.is_by_batch else None
                kinds = stack.enter_context(blocks.marking(model, normalizing, rows, by_batch))
                for optimizer in self._updating(signature):
                    stack.enter_context(_updating_at_once(optimizer, settings, self.idle))
                if settings.split or signature.is_held:
                    stack.enter_context(_dropping_statistics(model))
                return self._method(data)

        def needs_another() -> bool:
            nonlocal hooked
            earlier, hooked = hooked, _hooked(model)
            # A marked function takes in the weights that the model had when it was called.
            has_marks = not {Reason.VOUCHED, Reason.BY_BATCH}.isdisjoint(kinds)
            return not self._for_one_batch or hooked != earlier or has_marks

        return tracing.trace(model, step, signature, needs_another)

    def _updating(self, signature: Signature) -> list[keras.Optimizer]:
        """Returns the wrappers whose window the step is. In split mode, others keep their own."""
        if signature.is_held:
            return wrappers(self.model)
        optimizer = getattr(self.model, "optimizer", None)
        return [optimizer] if self.settings.split and is_wrapper(optimizer) else []

    def _inherited(self, phase: str, run: Run, data: Any) -> Any:
        if is_keras(run, phase) and phase == self._phase:
            self._has_reached_keras = True
            if self.model.run_eagerly:
                raise NoPlan("the model runs eagerly")
        return run(data)


def _hooked(model: keras.Model) -> list[int]:
    """Returns the ids of the layers and variables that must be hooked before the step uses them."""
    layers = [layer for layer in keras_internals.all_layers(model) if blocks.is_block(layer)]
    return [*map(id, layers), *map(id, _guarded_statistics(model))]


def _normalizing(model: keras.Model, settings: Settings, layer: keras.Layer) -> blocks.Normalizing:
    """Returns how a layer normalises.

    Renormalisation has no pooled form, and a synchronised layer asks for the rows of all replicas.
    """
    is_shared = tf_internals.replicas_of(model.distribute_strategy) > 1
    if settings.exact or getattr(layer, "renorm", False) or (is_shared and layer.synchronized):
        return blocks.Normalizing.EXACT
    return blocks.Normalizing.POOLED


def _check_layers(model: keras.Model, settings: Settings) -> None:
    for layer in keras_internals.all_layers(model) if settings.split else ():
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            raise errors.Refused(
                f"Layer '{layer.name}' is stateful: it holds a state for each row of the batch, so "
                "the batch cannot be split. Use `stateful=False` and pass `initial_state`, or "
                "feed smaller batches without `micro_batch_size`."
            )


def _updating_at_once(
    optimizer: keras.Optimizer, settings: Settings, idle: dict[int, tf.Variable]
) -> Context:
    """Makes each `apply` update, since its gradients are those of a whole window.

    The accumulators of their variables then have nothing to hold, and are put into `idle`.
    """
    accumulator = accumulator_of(optimizer)

    def receive(gradients: Sequence[Any], variables: Sequence[Any], weight: Any) -> None:
        for total in (accumulator.window.sums[i] for i in accumulator.indices(variables)):
            idle[id(total)] = keras_on_tf.first_copy(total)
        if not settings.sparse:
            accumulator.on_gradients(gradients, variables)
            gradients = list(map(_dense, gradients, variables))
        accumulator.update_now(gradients, variables, weight)

    return accumulator.redirected(receive)


def _dense(gradient: Any, variable: Any) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, variable.shape[0])
    return tf.convert_to_tensor(gradient)


def _guarded_statistics(model: keras.Model) -> list[keras.Variable]:
    optimizer = getattr(model, "optimizer", None)
    if not (is_wrapper(optimizer) and accumulator_of(optimizer).guarded()):
        return []
    layers = [layer for layer in batch_norms(model) if layer.trainable]
    return [variable for layer in layers for variable in layer.non_trainable_weights]


@contextlib.contextmanager
def _dropping_statistics(model: keras.Model) -> Iterator[None]:
    """Puts the moving statistics back if the update is dropped for its gradient."""
    variables = _guarded_statistics(model)
    before = [tf.convert_to_tensor(variable) for variable in variables]
    skipped = model.optimizer.skipped_updates if variables else None
    yield
    for variable, old in zip(variables, before, strict=True):
        variable.assign(tf.where(model.optimizer.skipped_updates > skipped, old, variable))


def _calls_mixins(model: keras.Model) -> bool:
    """Whether a step that failed on its way there was written to call the mixin's `train_step`."""
    order = type(model).__mro__
    after = next(
        (
            i
            for i, cls in enumerate(order)
            if getattr(vars(cls).get("train_step"), "as_written", ...) is None
        ),
        0,
    )
    following = next(
        vars(cls)["train_step"] for cls in order[after + 1 :] if "train_step" in vars(cls)
    )
    methods = [
        inspect.unwrap(m)
        for cls in order[:after]
        for m in vars(cls).values()
        if inspect.isfunction(m)
    ]
    names = {
        name
        for method in methods
        for name in getattr(getattr(method, "__code__", None), "co_names", ())
    }
    return is_keras(following, "train") and "train_step" in names
