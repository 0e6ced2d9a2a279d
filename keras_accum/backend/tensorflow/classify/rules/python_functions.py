"""`tf.py_function` within a call that is marked `row_wise`. Anywhere else it runs whole."""

import itertools
from collections.abc import Sequence

import tensorflow as tf

from keras_accum._support.aliases import Function
from keras_accum.backend.tensorflow.classify.as_traced import inputs_in_block
from keras_accum.backend.tensorflow.classify.call import Call
from keras_accum.backend.tensorflow.classify.notation import table
from keras_accum.backend.tensorflow.classify.values import Value
from keras_accum.backend.tensorflow.classify.views import refined
from keras_accum.backend.tensorflow.runtime import tf_internals
from keras_accum.plan.errors import Unproven
from keras_accum.plan.nodes import Port


def python_function(call: Call) -> list[Value]:
    python = tf_internals.python_function(call.attribute("token"))
    if tapes := call.builder.state_of(_TapesByToken).get(python.gradient_of or b""):
        return tapes.backward(call, python.widths or [1] * len(call.inputs))
    if python.gradient_of or call.builder.is_dry_run:
        raise Unproven
    if not (call.is_local and python.is_differentiated):
        raise Unproven
    tapes = _Tapes(call, python.function)
    call.builder.put(call.builder.state_of(_TapesByToken), call.attribute("token"), tapes)
    node = tapes.forward(inputs_in_block(call)).node
    return [
        call.views.with_symbols(
            Value(t.dtype, refined(None, t, None), inside=Port(node, i), is_local=True, source=call)
        )
        for i, t in enumerate(call.outputs)
    ]


class _Tapes:
    """Keeps a tape of a `tf.py_function` for each micro-batch. TensorFlow keeps only the last."""

    def __init__(self, call: Call, function: Function) -> None:
        self._call, self._function = call, function
        self._tapes: dict[int, tuple[tf.GradientTape, list[tf.Tensor], list[tf.Tensor]]] = {}
        self._tickets = itertools.count()

    def _run(self, call: Call, function: Function, ports: Sequence[Port], *more: tf.DType) -> Port:
        dtypes = [*(tensor.dtype for tensor in call.outputs), *more]
        action = lambda *inputs: tf.py_function(function, inputs, dtypes)  # noqa: E731
        fields = {"outputs": len(dtypes), "is_repeatable": False, "is_effect": True}
        return call.builder.row(action, *ports, **fields)

    def forward(self, ports: Sequence[Port]) -> Port:
        dtypes = [tensor.dtype for tensor in self._call.outputs]

        def taped(*inputs: tf.Tensor) -> list[tf.Tensor]:
            with tf.GradientTape() as tape:
                tape.watch([tensor for tensor in inputs if tensor.dtype.is_floating])
                results = tf.nest.flatten(self._function(*inputs))
                results = list(map(tf.convert_to_tensor, results, dtypes))
            self._tapes[ticket := next(self._tickets)] = tape, list(inputs), results
            return [*results, ticket]

        node = self._run(self._call, taped, ports, tf.int64).node
        self._ticket = Port(node, len(dtypes))
        return Port(node)

    def backward(self, call: Call, widths: Sequence[int]) -> list[Value]:
        def gradients(ticket: tf.Tensor, *upstream: tf.Tensor) -> list[tf.Tensor]:
            tape, inputs, results = self._tapes.pop(int(ticket))
            return tape.gradient(results, inputs, list(upstream), unconnected_gradients="zero")

        given = iter(call.inputs)
        ports = [_dense(call, list(itertools.islice(given, width))) for width in widths]
        node = self._run(call, gradients, [self._ticket, *ports]).node
        return [
            Value(like.dtype, like.shape, like.axis, Port(node, i), is_local=True)
            for i, like in enumerate(self._call.inputs)
        ]


def _dense(call: Call, parts: Sequence[Value]) -> Port:
    """Returns a gradient that may come as slices and their indices."""
    ports = list(map(call.views.part_as_batch, parts))
    return ports[0] if len(ports) == 1 else call.builder.compute(_scattered, *ports)


def _scattered(slices: tf.Tensor, indices: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    return tf.math.unsorted_segment_sum(slices, indices, shape[0])


class _TapesByToken(dict[bytes, _Tapes]):
    """The differentiated calls of `tf.py_function`. A gradient names its call by a token."""


RULES = table({python_function: "EagerPyFunc"})
