"""Tells whether two traces of a step compute the same, so that one plan serves both."""

from collections.abc import Hashable, Sequence

import tensorflow as tf

from keras_accum.backend.tensorflow.graph import markers
from keras_accum.backend.tensorflow.graph.traced_ops import ConcreteFunction, attributes_of, bodies
from keras_accum.backend.tensorflow.runtime import tf_internals


def fingerprint(function: ConcreteFunction) -> Hashable:
    """Returns a key for what the function computes. It holds only while the function lives."""
    results = tf.nest.map_structure(
        lambda leaf: leaf if leaf is None else tf.type_spec_from_value(leaf),
        function.structured_outputs,
    )
    return _of_graph(function.graph), repr(results), *map(id, function.captured_inputs)


def _of_graph(graph: tf.Graph) -> Hashable:
    numbers = {op: i for i, op in enumerate(graph.get_operations())}

    def sources(tensors: Sequence[tf.Tensor]) -> Hashable:
        return tuple((numbers[tensor.op], tensor.value_index) for tensor in tensors)

    ops = tuple((*_of_op(op), sources(op.inputs)) for op in numbers)
    return ops, sources(graph.inputs), sources(graph.outputs)


def _of_op(op: tf.Operation) -> tuple[Hashable, ...]:
    attributes, inner = attributes_of(op), tuple(map(_of_graph, bodies(op)))
    # Each trace has new names for its functions, so their graphs stand for them.
    for function in tf_internals.called_functions(attributes) if inner else ():
        function.name = ""
    values = [
        (key, attributes[key].SerializeToString(deterministic=True))
        for key in sorted(attributes.keys() - {"backward_function_name", "forward_function_name"})
    ]
    shapes = tuple(tensor.shape for tensor in op.outputs)
    return op.type, op.device, markers.marker_of(op), shapes, tuple(values), inner
