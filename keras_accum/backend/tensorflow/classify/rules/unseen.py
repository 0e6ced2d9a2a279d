"""Code that no graph shows: Python functions, and ops of other libraries.

With rows in and rows out it is trusted to treat each row by itself. Its results are kept, because
they might not come out the same again.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from keras_accum.backend.tensorflow.classify.axes import table
from keras_accum.backend.tensorflow.classify.call import Call
from keras_accum.backend.tensorflow.classify.counting import LOCAL
from keras_accum.backend.tensorflow.classify.rules import entrywise
from keras_accum.backend.tensorflow.classify.values import Pair, Value
from keras_accum.backend.tensorflow.classify.views import refined, static_shape
from keras_accum.backend.tensorflow.runtime import tf_internals
from keras_accum.plan import sizes
from keras_accum.plan.errors import Unproven
from keras_accum.plan.nodes import Port
from keras_accum.plan.report import Reason


def trusted(call: Call) -> list[Value]:
    if call.scope.must_see_all:
        raise Unproven
    python = call.type == "EagerPyFunc" and tf_internals.python_function(call.attribute("token"))
    if python and python.gradient_of:
        if (tapes := call.builder.memory(_TapesByToken).get(python.gradient_of)) is None:
            raise Unproven
        return tapes.backward(call, python.widths or [1] * len(call.inputs))
    shapes = [refined(None, t, None) for t in call.outputs] if call.is_local else _with_rows(call)
    ports = call.in_block() if call.is_local else list(map(call.views.true, call.inputs))
    if python and python.is_differentiated and not call.builder.is_dry_run:
        tapes = _Tapes(call, python.function)
        call.builder.put(call.builder.memory(_TapesByToken), call.attribute("token"), tapes)
        node = tapes.forward(ports).node
    elif call.is_local:
        raise Unproven
    else:
        node = call.in_loop(ports).node
    call.builder.note(Reason.UNSEEN, Port(node))
    values = [
        Value(tensor.dtype, shape, inside=Port(node, i), is_local=call.is_local, source=call)
        for i, (tensor, shape) in enumerate(zip(call.outputs, shapes, strict=True))
    ]
    return [call.views.complete(v if call.is_local else _checked(call, v)) for v in values]


def _with_rows(call: Call) -> list[Any]:
    """Returns the shapes of the results, provided that the call has rows in and rows out."""
    cut = [value for value in call.inputs if value.has_rows]
    # A count of rows could mean the micro-batch's or the batch's.
    if not cut or call.follows_whole or any(value.counts_rows for value in call.inputs):
        raise Unproven
    if any(Pair.of(value) or value.has_uncut_rows for value in call.inputs):
        raise Unproven  # Code that is given all against all may well look along both axes.
    if not all(map(call.views.has_certain_rows, cut)):
        raise Unproven
    rows = cut[0].rows
    if any(value.axis != 0 or not sizes.same_layout(value.rows, rows) for value in cut):
        raise Unproven
    shapes = []
    for tensor in call.outputs:
        declared = _declared_shape(tensor) if _is_used(tensor) else [None]
        if not declared or not (declared[0] is None or call.counting.are_equal(declared[0], rows)):
            raise Unproven
        shapes.append((rows, *declared[1:]))
    return shapes


def _is_used(tensor: tf.Tensor) -> bool:
    return bool(tensor.consumers()) or any(tensor is result for result in tensor.graph.outputs)


def _declared_shape(tensor: tf.Tensor) -> Sequence[Any] | None:
    """Returns the shape that the next op knows. If that op reshapes, `...` stands for the rest."""
    if tensor.shape.rank is not None:
        return static_shape(tensor)
    for op in (op for op in tensor.consumers() if op.type != "Shape" and op.outputs):
        result = op.outputs[list(op.inputs).index(tensor) if op.type == "IdentityN" else 0]
        if op.type == "Reshape" and result.shape.rank and result.shape[0] is None:
            return (None, ...) if len(tensor.consumers()) == 1 else static_shape(result)
        if op.type in entrywise.RULES and (shape := _declared_shape(result)) is not None:
            is_broadcast = op.type != "IdentityN" and len(op.inputs) > 1
            return [None] * len(shape) if is_broadcast and shape[0] is None else shape
    return None


def _checked(call: Call, value: Value) -> Value:
    assert value.inside
    shape: Any = value.shape
    builder, port = call.builder, value.inside

    def holds(tensor: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        has_rank = shape[-1] is ... or tf.equal(tf.rank(tensor), len(shape))
        return tf.equal(tf.concat([tf.shape(tensor), [-1]], 0)[0], rows) & has_rank

    claim = "code that no graph shows returns one entry for each row"
    if _is_used(call.outputs[port.output]):
        port = builder.assume(claim, holds, port, call.counting.of(shape[0], LOCAL), guarding=port)
    if shape[-1] is ...:
        shape = shape[0], None
        port = call.builder.row(lambda tensor: tf.reshape(tensor, [tf.shape(tensor)[0], -1]), port)
    return replace(value, shape=shape, axis=0, inside=port)


class _Tapes:
    """Keeps a tape of a `tf.py_function` for each micro-batch. TensorFlow keeps only the last."""

    def __init__(self, call: Call, function: Callable[..., Any]) -> None:
        self._call, self._function = call, function
        self._tapes: dict[int, Any] = {}
        self._tickets = itertools.count()

    def _run(self, call: Call, function: Any, ports: Sequence[Port], *more: tf.DType) -> Port:
        dtypes = [*(tensor.dtype for tensor in call.outputs), *more]
        action = lambda *inputs: tf.py_function(function, inputs, dtypes)  # noqa: E731
        fields = {"outputs": len(dtypes), "is_repeatable": False, "is_effect": True}
        return call.builder.row(action, *ports, **fields)

    def forward(self, ports: Sequence[Port]) -> Port:
        dtypes = [tensor.dtype for tensor in self._call.outputs]

        def taped(*inputs: tf.Tensor) -> list[Any]:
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

        is_local, views = self._call.is_local, call.views
        given, ports = iter(call.inputs), []
        for width, like in zip(widths, self._call.results, strict=True):
            value = _dense(call, list(itertools.islice(given, width)), like)
            ports.append(views.local(value) if is_local else views.aligned(value, like))
        node = self._run(call, gradients, [self._ticket, *ports]).node
        return [
            Value(like.dtype, like.shape, like.axis, Port(node, i), is_local=is_local)
            if like.has_rows or is_local or not like.dtype.is_floating
            else call.total([Port(node, i)], like.shape, output=i)
            for i, like in enumerate(self._call.inputs)
        ]


def _dense(call: Call, parts: Sequence[Value], like: Value) -> Value:
    """Returns the gradient for `like`, which may come as slices and their indices."""
    if len(parts) == 1:
        return parts[0]
    view = call.views.local if like.is_local else call.views.whole
    port = call.builder.compute(_scattered, *map(view, parts))
    if like.is_local:
        return Value(like.dtype, like.shape, inside=port, is_local=True)
    call.builder.note(Reason.WHOLE, port, [like])
    return Value(like.dtype, like.shape, whole=port)


def _scattered(slices: tf.Tensor, indices: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    return tf.math.unsorted_segment_sum(slices, indices, shape[0])


class _TapesByToken(dict[bytes, _Tapes]):
    """The differentiated calls of `tf.py_function`. A gradient names its call by a token."""


RULES = table({trusted: "PyFunc PyFuncStateless EagerPyFunc"})
