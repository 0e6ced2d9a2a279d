"""The loss scale on TensorFlow, where a graph shows which gradients have been scaled."""

import weakref
from collections.abc import Iterator, Sequence

import keras
import tensorflow as tf

from keras_accum._support.iteration import reach
from keras_accum.backend.tensorflow.runtime.batching import Gradient
from keras_accum.backend.tensorflow.window.runtime import Runtime
from keras_accum.window import loss_scale

# For each graph, the names of the ops by which its losses were scaled, with their owners' ids.
_factors: weakref.WeakKeyDictionary[tf.Graph, set[tuple[int, str]]] = weakref.WeakKeyDictionary()


class LossScale(loss_scale.LossScale, tf.Module):
    def __init__(
        self, runtime: Runtime, settings: keras.Optimizer | None, fixed: float | None
    ) -> None:
        tf.Module.__init__(self, name="loss_scale")
        super().__init__(runtime, settings, fixed)

    def _traceable_value(self) -> tf.Tensor:
        factor = self.value()
        if not tf.executing_eagerly():
            _factors.setdefault(factor.graph, set()).add((id(self), factor.op.name))
        return factor

    def _shows_scaling(self, gradients: Sequence[Gradient]) -> bool:
        tensors: list[tf.Tensor] = [getattr(gradient, "values", gradient) for gradient in gradients]
        ops = reach([t.op for t in tensors if tf.is_symbolic_tensor(t)], _sources)
        return any((id(self), op.name) in _factors.get(op.graph, ()) for op in ops)


def _sources(op: tf.Operation) -> Iterator[tf.Operation]:
    """Yields the ops whose results this one takes, also from the graph around a branch."""
    yield from (tensor.op for tensor in op.inputs)
    for outer, inner in op.graph.captures if op.type == "Placeholder" else ():
        if inner is op.outputs[0] and tf.is_symbolic_tensor(outer):
            yield outer.op
