"""Traces one of a model's steps for a plan, with its blocks marked."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from keras_accum._support import hooks, keras_internals
from keras_accum._support.aliases import Data, Hook, Logs, Step
from keras_accum._support.settings import Settings
from keras_accum.backend.tensorflow.graph.traced_ops import ConcreteFunction
from keras_accum.backend.tensorflow.runtime import keras_on_tf, tf_internals
from keras_accum.backend.tensorflow.trace import blocks, tracing
from keras_accum.backend.tensorflow.trace.signature import Signature
from keras_accum.plan.report import Reason
from keras_accum.statistics.norm_layers import is_poolable
from keras_accum.window.accumulator import Accumulator


class Tracer:
    """Traces one step, as often as planning asks for that.

    Args:
        accumulators: Those that update at once within the step.
        for_one_batch: Whether the step's Python is run a second time only where it must be.

    Attributes:
        idle: The window's sums for the variables that the step updates. They have nothing to
            hold, so a plan may use them.
    """

    def __init__(
        self,
        model: keras.Model,
        settings: Settings,
        step: Step,
        accumulators: Sequence[Accumulator] = (),
        for_one_batch: bool = False,
    ) -> None:
        self.model, self.settings, self._step = model, settings, step
        self._accumulators, self._for_one_batch = accumulators, for_one_batch
        self.idle: dict[int, tf.Variable] = {}

    def trace(self, signature: Signature, rows: int | None = None) -> ConcreteFunction:
        """Returns the step as a concrete function. `rows` is their number, if it has one."""
        kinds: list[Reason] = []
        hooked = self._hooked()

        def step(data: Data) -> Logs:
            nonlocal kinds
            by_batch = data if signature.is_by_batch else None
            with (
                blocks.marking(self.model, self._pools, rows, by_batch) as kinds,
                hooks.intercept_each(self._accumulators, "update_now", self._note_idle),
            ):
                return self._step(data)

        def needs_another() -> bool:
            nonlocal hooked
            earlier, hooked = hooked, self._hooked()
            # A marked function takes in the weights that the model had when it was called.
            has_marks = not {Reason.VOUCHED, Reason.BY_BATCH}.isdisjoint(kinds)
            return not self._for_one_batch or hooked != earlier or has_marks

        return tracing.trace(self.model, step, signature, needs_another)

    def _hooked(self) -> list[tuple[int, bool]]:
        """Returns the layers that must be there, and built, before the step uses them."""
        layers = filter(blocks.is_block, keras_internals.all_layers(self.model))
        return [(id(layer), layer.built) for layer in layers]

    def _pools(self, layer: keras.layers.BatchNormalization) -> bool:
        """Whether the layer is pooled. A synchronised one asks for the rows of all replicas."""
        is_shared = tf_internals.replicas_of(self.model.distribute_strategy) > 1
        return self.settings.pools and is_poolable(layer) and not (is_shared and layer.synchronized)

    def _note_idle(self, accumulator: Accumulator, update: Hook, *arguments: Data) -> None:
        for index in accumulator.indices(arguments[1]):
            total = accumulator.window.sums[index]
            self.idle[id(total)] = keras_on_tf.first_copy(total)
        update(*arguments)
