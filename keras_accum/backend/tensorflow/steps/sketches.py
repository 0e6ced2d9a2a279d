"""Traces functions of a batch to learn something about them, and runs nothing."""

import functools
from collections.abc import Sequence

import keras
import tensorflow as tf

from keras_accum._support import batches
from keras_accum._support.aliases import Data, Step
from keras_accum.backend import protocol
from keras_accum.backend.protocol import Sketch, Untraceable
from keras_accum.backend.tensorflow.graph import places
from keras_accum.backend.tensorflow.graph.traced_ops import nested_ops
from keras_accum.backend.tensorflow.runtime import distribute, tf_internals
from keras_accum.backend.tensorflow.runtime.batching import Gradient
from keras_accum.backend.tensorflow.trace import outlining, tracing
from keras_accum.backend.tensorflow.trace.signature import Signature, tensors_of


def sketch(model: keras.Model, step: Step, piece: Data, copies: int = 1) -> Sketch | Untraceable:
    # A single row of targets is a bag's own. Any other single row is shared by all.
    targets = set(map(id, tensors_of(keras.utils.unpack_x_y_sample_weight(piece)[1:])))
    own_rows = [i for i, tensor in enumerate(tensors_of(piece)) if id(tensor) in targets]
    signature = Signature.of([piece], own_rows)
    counts = signature.counts(tensors_of(piece), lambda tensor: tensor.shape[0])
    signature = signature.at([count and count * copies for count in counts])
    with distribute.scope(model.distribute_strategy):
        trace = functools.partial(tracing.trace, model, step, signature, lambda: False)
        if isinstance(function := protocol.traced(trace, places.place_of_error), Untraceable):
            return function
    captured = map(tf_internals.variable_behind, function.captured_inputs)
    return Sketch(
        function.structured_outputs,
        lambda: outlining.of(function, len(signature.components())),
        [variable for variable in captured if variable is not None],
    )


def has_sparse_gradient(model: keras.Model, function: Step, piece: Data) -> bool:
    gradients: list[Gradient] = []

    def differentiate(data: Data) -> None:
        with tf.GradientTape() as tape:
            results = [t for t in batches.tensors_in(function(data)) if t.dtype.is_floating]
        if results and _gathers(tf.compat.v1.get_default_graph().get_operations()):
            results = [getattr(result, "flat_values", result) for result in results]
            gradients.extend(tape.gradient(results, model.trainable_weights))

    is_known = isinstance(sketch(model, differentiate, piece), Sketch)
    return not is_known or any(isinstance(gradient, tf.IndexedSlices) for gradient in gradients)


def _gathers(ops: Sequence[tf.Operation]) -> bool:
    """Whether there is a lookup among the ops. Only its gradient comes as slices."""
    return any("Gather" in op.type or "Segment" in op.type for op in nested_ops(ops))
