"""The single rows that a `while` takes when it counts through the rows, as `map_fn` does."""

from collections.abc import Sequence
from typing import Any

from keras_accum.backend.tensorflow.classify.call import Call
from keras_accum.backend.tensorflow.classify.values import Fact, PartialShape, Value
from keras_accum.backend.tensorflow.classify.views import refined
from keras_accum.plan import sizes
from keras_accum.plan.nodes import Port
from keras_accum.plan.sizes import Dim, Size


class OneRow(Fact):
    """All rows of the value are zero, except for that of the loop's present round."""


class UsedCounters(set[Dim]):
    """The counters by which the body of the present `while` has taken rows."""


def counted_rows(dim: Dim | None) -> Dim | None:
    """Returns the rows that this number counts through, if it is a loop's counter."""
    symbols = sizes.symbols_of([dim])
    return next((s.counter_of for s in symbols if dim == Size.of(s) and s.counter_of), None)


def is_one_row(call: Call, kind: str, begin: Any, end: Dim | None, stride: Dim, rows: Dim) -> bool:
    """Whether an index, or a range, takes just the row of this round."""
    counted = counted_rows(begin)
    is_one = kind == "index" or (stride == 1 and end == begin + 1 if counted else False)
    if not counted or not is_one or sizes.segments_of(counted) != sizes.segments_of(rows):
        return False
    call.builder.state_of(UsedCounters).add(begin)
    return True


def one_row(call: Call, shape: PartialShape | None, ports: Sequence[Any]) -> list[Value]:
    """Ends a rule with what the op takes out of this round's row. Any op may work on that."""
    tensor = call.op.outputs[0]
    port = call.builder.row(call.copy, *ports)
    value = Value(
        tensor.dtype, refined(shape, tensor, None), inside=port, is_local=True, source=call
    )
    return [call.views.with_symbols(value)]


def in_one_row(call: Call, shape: Sequence[Dim], axis: int, ports: Sequence[Port]) -> list[Value]:
    port, dtype = call.builder.row(call.copy, *ports), call.op.outputs[0].dtype
    return [Value(dtype, tuple(shape), axis, port, source=call).with_facts(OneRow())]
