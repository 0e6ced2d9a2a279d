"""Random numbers. Philox can start anywhere, so a micro-batch draws the large batch's own."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import tensorflow as tf

from keras_accum._support.aliases import Function
from keras_accum.backend.tensorflow.classify.call import Call
from keras_accum.backend.tensorflow.classify.counting import (
    AS_BATCH,
    IN_LOOP,
    WHOLE,
    Spans,
    is_contiguous,
)
from keras_accum.backend.tensorflow.classify.endings import row_op, run_whole
from keras_accum.backend.tensorflow.classify.notation import table
from keras_accum.backend.tensorflow.classify.values import Value, Wholeness
from keras_accum.backend.tensorflow.graph.traced_ops import Substitute
from keras_accum.backend.tensorflow.runtime import distribute
from keras_accum.plan import sizes
from keras_accum.plan.errors import Unproven
from keras_accum.plan.nodes import Kind, Port
from keras_accum.plan.sizes import Dim

_STATELESS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}
_PHILOX = 1
# The steps of its counter that TensorFlow sets aside for a number whose cost it cannot foresee.
_RESERVE = 256
_ODD = 0x1E3779B97F4A7C15


def stateless(call: Call) -> list[Value]:
    if any(value.has_rows and not value.is_local for value in call.inputs):
        raise Unproven
    ports = [call.views.part(value) for value in call.inputs[1:]]
    return _Draw(call, call.type, ports, lambda: map(call.views.whole, call.inputs[1:])).results()


def stateful(call: Call) -> list[Value]:
    """Draws the same numbers from a counter of our own, so that a later loop can repeat them."""
    dims = call.sizes(0)
    has_rows = call.is_local or any(map(sizes.segments_of, dims))
    if not (has_rows or call.scope.is_repeated) or any(value.has_rows for value in call.inputs[1:]):
        return run_whole(call, [dims])
    if call.builder.is_dry_run:
        if call.is_local or not has_rows:
            return run_whole(call, [dims])
        axis, ports = _axis(dims), list(map(call.views.part_as_batch, call.inputs))
        return row_op(call, ports, [dims], [axis], can_run_whole=False)
    used = _advance(call, 2**32 if call.is_local else sizes.product(dims))
    ports = [*_generator(call, used), *map(call.views.whole, call.inputs[1:])]
    return _Draw(call, _STATELESS[call.type], ports, lambda: ports).results()


def _advance(call: Call, numbers: Dim) -> Port:
    """Moves the op's counter past so many numbers, and returns where it stood."""
    builder, state = call.builder, call.state

    def counter() -> Value:
        made = distribute.in_new_thread(functools.partial(_counter, state.variables.values()))
        return state.capture(made.handle)

    handle = (
        builder.unguarded(("counter", call.op), counter) if call.scope.is_repeated else counter()
    )
    used = state.read(handle, tf.int64, ()).whole
    assert used
    amount = call.counting.of(numbers * _RESERVE, WHOLE, tf.int64)
    state.write(handle, lambda h, n: tf.raw_ops.AssignAddVariableOp(resource=h, value=n), amount)
    return used


def _generator(call: Call, used: Port) -> list[Port]:
    """Returns the key, the counter and the algorithm that a stateless op takes."""
    builder = call.builder
    seeds, number = (call.attribute("seed"), call.attribute("seed2")), len(builder.nodes)

    def arguments(used: tf.Tensor, *fresh: tf.Tensor) -> list[tf.Tensor]:
        key, high = seeds if any(seeds) else (fresh[0], number)
        high += builder.target.seed_offset
        pair = tf.stack([tf.cast(key, "int64")]), tf.stack([used, high])
        return [*(tf.bitcast(tensor, "uint64") for tensor in pair), tf.constant(_PHILOX)]

    fresh = [] if any(seeds) else [builder.given(Kind.ONCE, "seed")]
    return builder.once(arguments, used, *fresh, outputs=3).node.results()


def _counter(neighbours: Iterable[tf.Variable]) -> tf.Variable:
    """Makes the counter beside the step's variables, since XLA can use none of another device."""
    with tf.device(
        next((variable.device for variable in neighbours if variable.dtype.is_floating), None)
    ):
        return tf.Variable(0, dtype="int64", trainable=False)


def _axis(dims: Sequence[Dim]) -> int:
    growing = sizes.growing_axes(dims)
    if len(growing) != 1 or not sizes.segments_of(dims[growing[0]]):
        raise Unproven
    return growing[0]


class _Draw:
    """One op that draws, written as a stateless op of this `kind`.

    Args:
        ports: The key, the counter, the algorithm and any limits, as a loop has them.
        whole: Returns the same between the loops.
    """

    def __init__(
        self, call: Call, kind: str, ports: list[Port], whole: Callable[[], Iterable[Port]]
    ) -> None:
        self._call, self._kind, self._ports, self._whole = call, kind, ports, whole
        self._dims, self._dtype = call.sizes(0), call.op.outputs[0].dtype
        self._draw = functools.partial(_stateless_op, kind, self._dtype)

    def results(self) -> list[Value]:
        call, dims, target = self._call, self._dims, self._call.builder.target
        if call.is_local:
            return run_whole(call, [dims]) if call.builder.is_dry_run else [self._in_block()]
        if call.scope.is_repeated and not any(map(sizes.grows, dims)):
            return [Value(self._dtype, tuple(dims), whole=self._at_once(), source=call)]
        try:
            axis = _axis(dims)
        except Unproven:
            return run_whole(call, [dims])
        shape = call.counting.of(dims, IN_LOOP, local_at=[axis])
        is_padded = call.counting.has_uneven_shares and call.counting.varies(*dims)
        if not (target.in_xla or call.scope.must_compile or is_padded):
            return [self._as_in_large_batch(shape, axis)]
        # XLA has another generator, and padded shares have no place in one batch.
        if target.repeats_draws:
            return run_whole(call, [dims])
        ports = [shape, *self._with_own_key()]
        return row_op(call, ports, [dims], [axis], Substitute(self._draw), can_run_whole=False)

    def _at_once(self) -> Port:
        shape = self._call.counting.of(self._dims, WHOLE)
        return self._call.builder.once(self._draw, shape, *self._whole())

    def _with_own_key(self) -> list[Port]:
        builder, (key, *rest) = self._call.builder, self._ports
        return [builder.row(_own_key, key, builder.given(Kind.ROW, "ordinal")), *rest]

    def _in_block(self) -> Value:
        call, dims = self._call, list(map(sizes.localized, self._dims))
        shape = call.counting.of(dims, AS_BATCH)
        port = call.builder.row(Substitute(self._draw), shape, *self._with_own_key())
        value = Value(self._dtype, tuple(dims), inside=port, is_local=True, source=call)
        call.estimate_costs(port.node, [value])
        return value

    def _as_in_large_batch(self, shape: Port, axis: int) -> Value:
        call, dims = self._call, self._dims
        before, after = sizes.product(dims[:axis]), sizes.product(dims[axis + 1 :])
        group = 2 if self._dtype.size == 8 else 4
        stride = group * _RESERVE // 4 if "Truncated" in self._kind else 1
        is_aligned = sizes.quotient(after, group) is not None
        philox = _Philox(self._draw, self._dtype, group, stride, is_aligned)
        part = philox.side_by_side if before == 1 and is_contiguous(dims[axis]) else philox.apart
        around = call.counting.of([before, after], IN_LOOP)
        port = call.counting.per_segment(dims[axis], part, shape, around, *self._ports)
        # It computes, and does not merely cut.
        port.node.action = Substitute(cast(Function, port.node.action))
        (value,) = row_op(call, [port], [dims], [axis], tf.identity, can_run_whole=False)
        return replace(value, whole=self._at_once(), wholeness=Wholeness.CHEAP)


def _stateless_op(
    kind: str,
    dtype: tf.DType,
    shape: tf.Tensor,
    key: tf.Tensor,
    counter: tf.Tensor,
    algorithm: tf.Tensor,
    *limits: tf.Tensor,
) -> tf.Tensor:
    more = dict(zip(("minval", "maxval"), limits, strict=True)) if limits else {"dtype": dtype}
    return getattr(tf.raw_ops, kind)(shape=shape, key=key, counter=counter, alg=algorithm, **more)


class _Philox(NamedTuple):
    """Draws some rows of a larger draw. Each `stride` steps of the counter give a `group`.

    Its methods get the `spans` of `Counting.per_segment`, the part's shape, and the entries
    `around` the axis of rows, ahead of it and behind. Shapes stay in 32 bits. In 64 they would
    live on a GPU, and the host would wait for them.
    """

    draw: Function
    dtype: tf.DType
    group: int
    stride: int
    is_aligned: bool

    def side_by_side(
        self, spans: Spans, shape: tf.Tensor, around: tf.Tensor, *generator: tf.Tensor
    ) -> tf.Tensor:
        _, start, length, _ = spans[0]
        return self._stretch(start, length, around[1], generator, shape)

    def apart(
        self, spans: Spans, shape: tf.Tensor, around: tf.Tensor, *generator: tf.Tensor
    ) -> tf.Tensor:
        repeats, width = around[0], around[1]
        pieces, base, extent = [], 0, sum(outer * whole for outer, _, _, whole in spans)
        for outer, start, length, whole in spans:
            starts = tf.range(repeats)[:, None] * extent + base + tf.range(outer) * whole + start
            drawn = tf.map_fn(
                lambda at, n=length: self._stretch(at, n, width, generator),
                tf.reshape(starts, [-1]),
                fn_output_signature=self.dtype,
            )
            pieces.append(tf.reshape(drawn, [repeats, -1]))
            base += outer * whole
        return tf.reshape(tf.concat(pieces, 1), shape)

    def _stretch(
        self,
        start: tf.Tensor,
        length: tf.Tensor,
        width: tf.Tensor,
        generator: Sequence[tf.Tensor],
        shape: tf.Tensor | None = None,
    ) -> tf.Tensor:
        (key, counter, *rest), group = generator, self.group
        first = tf.cast(start, "int64") * tf.cast(width, "int64")
        steps = first // group * tf.constant([self.stride, 0], "int64")
        counter = tf.bitcast(tf.bitcast(counter, "int64") + steps, "uint64")
        if self.is_aligned:
            return self.draw([length * width] if shape is None else shape, key, counter, *rest)
        skipped = (start % group) * (width % group) % group
        drawn = self.draw([skipped + length * width], key, counter, *rest)[skipped:]
        return drawn if shape is None else tf.reshape(drawn, shape)


def _own_key(key: tf.Tensor, ordinal: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(tf.bitcast(key, "int64") + tf.cast(ordinal, "int64") * _ODD, "uint64")


RULES = table(
    {
        stateless: " ".join([*_STATELESS.values(), "StatelessRandomUniformFullIntV2"]),
        stateful: " ".join(_STATELESS),
    }
)
