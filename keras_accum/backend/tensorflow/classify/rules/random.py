"""Random numbers. Philox can start anywhere, so a micro-batch draws the large batch's own."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, cast

import tensorflow as tf

from keras_accum.backend.tensorflow.classify.axes import table
from keras_accum.backend.tensorflow.classify.call import Call
from keras_accum.backend.tensorflow.classify.counting import AS_BATCH, IN_LOOP, WHOLE
from keras_accum.backend.tensorflow.classify.endings import row_op
from keras_accum.backend.tensorflow.classify.values import Value, Wholeness
from keras_accum.backend.tensorflow.classify.whole import run_whole
from keras_accum.backend.tensorflow.graph.traced_ops import Substitute
from keras_accum.backend.tensorflow.runtime import distribute
from keras_accum.plan import sizes
from keras_accum.plan.errors import Unproven
from keras_accum.plan.nodes import Kind, Port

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
    return _draw(call, call.type, ports, lambda: [call.views.whole(v) for v in call.inputs[1:]])


def stateful(call: Call) -> list[Value]:
    """Draws the same numbers from a counter of our own, so that a later loop can repeat them."""
    builder, state, dims = call.builder, call.state, call.sizes(0)
    has_rows = call.is_local or any(map(sizes.segments_of, dims))
    if not (has_rows or call.scope.is_repeated) or any(value.has_rows for value in call.inputs[1:]):
        return run_whole(call, [dims])
    if builder.is_dry_run:
        if call.is_local or not has_rows:
            return run_whole(call, [dims])
        axis, ports = _axis(dims), [call.views.part_as_batch(value) for value in call.inputs]
        return row_op(call, ports, [dims], [axis], can_run_whole=False)

    def counter() -> Value:
        made = distribute.afresh(functools.partial(_counter, state.variables.values()))
        return state.capture(made.handle)

    handle = (
        builder.unguarded(("counter", call.op), counter) if call.scope.is_repeated else counter()
    )
    used = state.read(handle, tf.int64, ()).whole
    assert used
    numbers = 2**32 if call.is_local else sizes.product(dims)
    amount = call.counting.of(numbers * _RESERVE, WHOLE, tf.int64)
    state.write(handle, lambda h, n: tf.raw_ops.AssignAddVariableOp(resource=h, value=n), amount)

    def stream(used: tf.Tensor, *fresh: tf.Tensor) -> list[tf.Tensor]:
        key, high = seeds if any(seeds) else (fresh[0], number)
        high += builder.target.seed_offset
        pair = tf.stack([tf.cast(key, "int64")]), tf.stack([used, high])
        return [*(tf.bitcast(tensor, "uint64") for tensor in pair), tf.constant(_PHILOX)]

    seeds, number = (call.attribute("seed"), call.attribute("seed2")), len(builder.nodes)
    fresh = [] if any(seeds) else [builder.given(Kind.ONCE, "seed")]
    node = builder.once(stream, used, *fresh, outputs=3).node
    ports = [Port(node, i) for i in range(3)]
    ports += [call.views.whole(value) for value in call.inputs[1:]]
    return _draw(call, _STATELESS[call.type], ports, lambda: ports)


def _counter(neighbours: Iterable[tf.Variable]) -> tf.Variable:
    """Makes the counter beside the step's variables, since XLA can use none of another device."""
    with tf.device(
        next((variable.device for variable in neighbours if variable.dtype.is_floating), None)
    ):
        return tf.Variable(0, dtype="int64", trainable=False)


def _axis(dims: Sequence[Any]) -> int:
    growing = [i for i, dim in enumerate(dims) if sizes.grows(dim)]
    if len(growing) != 1 or not sizes.segments_of(dims[growing[0]]):
        raise Unproven
    return growing[0]


def _draw(call: Call, kind: str, ports: list[Port], whole: Any) -> list[Value]:
    """Draws the micro-batch's part. `ports` are the key, counter, algorithm and any limits."""
    builder, counting, dims = call.builder, call.counting, call.sizes(0)
    dtype = call.op.outputs[0].dtype

    def draw(shape: Any, key: tf.Tensor, counter: tf.Tensor, alg: Any, *limits: Any) -> tf.Tensor:
        more = dict(zip(("minval", "maxval"), limits, strict=True)) if limits else {"dtype": dtype}
        return getattr(tf.raw_ops, kind)(shape=shape, key=key, counter=counter, alg=alg, **more)

    def own_key() -> list[Port]:
        return [builder.row(_own_key, ports[0], builder.given(Kind.ROW, "ordinal")), *ports[1:]]

    if call.is_local:
        if builder.is_dry_run:
            return run_whole(call, [dims])
        dims = [sizes.localized(dim) for dim in dims]
        port = builder.row(Substitute(draw), counting.of(dims, AS_BATCH), *own_key())
        value = Value(dtype, tuple(dims), inside=port, is_local=True, source=call)
        call.weigh(port.node, [value])
        return [value]
    if call.scope.is_repeated and not any(map(sizes.grows, dims)):
        port = builder.once(draw, counting.of(dims, WHOLE), *whole())
        return [Value(dtype, tuple(dims), whole=port, source=call)]
    try:
        axis = _axis(dims)
    except Unproven:
        return run_whole(call, [dims])
    shape = counting.of(dims, IN_LOOP, local_at=[axis])
    is_padded = counting.has_uneven_shares and counting.varies(*dims)
    if builder.target.in_xla or call.scope.must_compile or is_padded:
        if builder.target.repeats_draws:
            return run_whole(call, [dims])
        # XLA has another generator, and padded shares have no place in one batch.
        return row_op(
            call, [shape, *own_key()], [dims], [axis], Substitute(draw), can_run_whole=False
        )

    before, after = sizes.product(dims[:axis]), sizes.product(dims[axis + 1 :])
    around = counting.of([before, after], IN_LOOP)
    outers = [before * part.outer for part in sizes.segments_of(dims[axis]) or ()]
    group = 2 if dtype.size == 8 else 4
    stretch = functools.partial(
        _stretch,
        draw=draw,
        group=group,
        stride=group * _RESERVE // 4 if "Truncated" in kind else 1,
        is_aligned=sizes.quotient(after, group) is not None,
    )

    def part(spans: Sequence[Any], shape: tf.Tensor, around: tf.Tensor, *stream: Any) -> tf.Tensor:
        repeats, width = around[0], around[1]
        if outers == [1]:
            _, start, length, _ = spans[0]
            return stretch(start, length, width, *stream, shape=shape)
        pieces, base, extent = [], 0, sum(outer * whole for outer, _, _, whole in spans)
        for outer, start, length, whole in spans:
            starts = tf.range(repeats)[:, None] * extent + base + tf.range(outer) * whole + start
            drawn = tf.map_fn(
                lambda at, n=length: stretch(at, n, width, *stream),
                tf.reshape(starts, [-1]),
                fn_output_signature=dtype,
            )
            pieces.append(tf.reshape(drawn, [repeats, -1]))
            base += outer * whole
        return tf.reshape(tf.concat(pieces, 1), shape)

    port = counting.per_segment(dims[axis], part, shape, around, *ports)
    port.node.action = Substitute(
        cast(Any, port.node.action)
    )  # It computes, and does not merely cut.
    (value,) = row_op(call, [port], [dims], [axis], tf.identity, can_run_whole=False)
    all_rows = builder.once(draw, counting.of(dims, WHOLE), *whole())
    return [replace(value, whole=all_rows, wholeness=Wholeness.CHEAP)]


def _stretch(
    start: tf.Tensor,
    length: tf.Tensor,
    width: tf.Tensor,
    key: tf.Tensor,
    counter: tf.Tensor,
    *rest: tf.Tensor,
    draw: Any,
    group: int,
    stride: int,
    is_aligned: bool,
    shape: tf.Tensor | None = None,
) -> tf.Tensor:
    """Returns some rows of a flat draw, in this shape if there is one.

    Each `stride` steps of the counter give a `group` of numbers. Shapes stay in 32 bits. In 64 they
    would live on a GPU, and the host would wait for them.
    """
    first = tf.cast(start, "int64") * tf.cast(width, "int64")
    steps = first // group * tf.constant([stride, 0], "int64")
    counter = tf.bitcast(tf.bitcast(counter, "int64") + steps, "uint64")
    if is_aligned:
        return draw([length * width] if shape is None else shape, key, counter, *rest)
    skipped = (start % group) * (width % group) % group
    drawn = draw([skipped + length * width], key, counter, *rest)[skipped:]
    return drawn if shape is None else tf.reshape(drawn, shape)


def _own_key(key: tf.Tensor, ordinal: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(tf.bitcast(key, "int64") + tf.cast(ordinal, "int64") * _ODD, "uint64")


RULES = table(
    {
        stateless: " ".join([*_STATELESS.values(), "StatelessRandomUniformFullIntV2"]),
        stateful: " ".join(_STATELESS),
    }
)
