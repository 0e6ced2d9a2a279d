"""Goes through the traced ops in order, and has each one's rule say what becomes of it."""

import dataclasses
import graphlib
import heapq
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import tensorflow as tf

from keras_accum._support import messages
from keras_accum._support.graphs import reach
from keras_accum.backend.tensorflow.classify import rules
from keras_accum.backend.tensorflow.classify.builder import Builder
from keras_accum.backend.tensorflow.classify.call import Call
from keras_accum.backend.tensorflow.classify.fold import fold
from keras_accum.backend.tensorflow.classify.state import PYTHON, State
from keras_accum.backend.tensorflow.classify.values import Unproven, Value, as_numbers
from keras_accum.backend.tensorflow.classify.views import Views, refined
from keras_accum.backend.tensorflow.graph import markers, places
from keras_accum.backend.tensorflow.graph.actions import CALLING
from keras_accum.backend.tensorflow.graph.places import ConstantRows, Refused
from keras_accum.backend.tensorflow.runtime import tf_internals
from keras_accum.plan.nodes import Kind

# Within a block, these take a count of rows for the micro-batch's, though nothing else is local.
_COUNTING_IN_BLOCK = frozenset({"Range", *PYTHON})


class Classifier:
    """Attributes:
    suspects: Numbers that, at the front of a shape, are taken for the number of rows.
    blocks: The blocks that have rows, by their number.
    is_in_block: Whether the present op was traced within one of them.
    calls: The ops so far, with their results.
    selectors: Those of the branches that the present op is in.
    cursors: The counters by which the body of a `while` has taken rows.
    taped: The differentiated calls of `tf.py_function`, by their token.
    captures: The tensors from outside the step that it uses.
    """

    def __init__(self, builder: Builder, suspects: Collection[int] = ()) -> None:
        self.builder, self.views, self.state = builder, Views(builder), State(builder, {})
        self.suspects = suspects
        self.in_xla = False
        self.captures: list[Any] = []
        self.blocks: dict[int, rules.blocks.Block] = {}
        self.is_in_block = False
        self.calls: list[Call] = []
        self.selectors: tuple[Value, ...] = ()
        self.cursors: set[Any] = set()
        self.taped: dict[bytes, Any] = {}
        self._failed_rules: set[str] = set()

    def capture(self, tensor: tf.Tensor) -> Value:
        """A tensor from outside the step, such as a variable's handle."""
        variable = tf_internals.variable_behind(tensor)
        port = self.builder.given(Kind.ONCE, "capture", len(self.captures))
        self.builder.append(self.captures, tensor if variable is None else variable)
        value = self.views.complete(Value(tensor.dtype, refined(None, tensor, None), whole=port))
        if variable is not None:
            self.builder.put(self.state.variables, value, variable)
        return value

    def visit(self, graph: tf.Graph, arguments: Sequence[Value]) -> list[Value]:
        """The values of a function's results."""
        values = {id(tensor): value for tensor, value in zip(graph.inputs, arguments, strict=True)}
        outer, openings = (self.builder.origin, self.is_in_block), markers.openings(graph)
        try:
            for op in _in_order(graph):
                if not (op.outputs and id(op.outputs[0]) in values):
                    self.builder.origin = op
                    opening = op in openings and markers.marker_of(openings[op])
                    self.is_in_block = outer[1] or bool(opening and opening.number in self.blocks)
                    results = self._classify(op, [values[id(tensor)] for tensor in op.inputs])
                    values.update(zip(map(id, op.outputs), results, strict=True))
        finally:
            self.builder.origin, self.is_in_block = outer
        return [values[id(tensor)] for tensor in graph.outputs]

    def _classify(self, op: tf.Operation, inputs: list[Value]) -> list[Value]:
        if self.is_in_block and op.type in _COUNTING_IN_BLOCK:
            inputs = list(map(self.views.counted_in_block, inputs))
        call = Call(self, op, inputs)
        if _has_place(op):
            return self._apply(call)
        # Equal ops give one value, which is how two `boolean_mask`s are known to agree.
        key = (
            call.signature,
            op.device,
            markers.marker_of(op),
            *inputs,
            *(t.shape for t in op.outputs),
        )
        return self.builder.cached(key, lambda: self._apply(call))

    def _apply(self, call: Call) -> list[Value]:
        op, inputs = call.op, call.inputs
        try:
            with self.builder.attempt():
                results = self._with_true_numbers(op, inputs, _by_rule(call))
        except (Refused, ConstantRows):
            raise
        except Exception as error:
            if not isinstance(error, Unproven):
                self._tell_of_bug(op)
            call = Call(self, op, inputs)
            results = call.uncut()
        call.results = results
        if not self.builder.is_trial:
            self.builder.append(self.calls, call)
        return results

    def _with_true_numbers(
        self, op: tf.Operation, inputs: list[Value], results: list[Value]
    ) -> list[Value]:
        """Arithmetic can make any number of a pointer, so the op also runs on its true one."""
        is_new = [value.pointer and not value.absolute and value.inside for value in results]
        if not any(is_new) or not any(value.absolute for value in inputs):
            return results
        numbers = _by_rule(Call(self, op, [as_numbers(v) if v.absolute else v for v in inputs]))
        return [
            value
            if not new
            else dataclasses.replace(value, absolute=self.views.aligned(plain, value))
            for value, plain, new in zip(results, numbers, is_new, strict=True)
        ]

    def _tell_of_bug(self, op: tf.Operation) -> None:
        if op.type not in self._failed_rules:
            self._failed_rules.add(op.type)
            messages.logger.warning(
                "keras_accum: The rule for `%s` failed at %s, so the op runs on all rows at once. "
                "The result is exact, but may take more memory. %s",
                op.type,
                places.place_of(op),
                messages.OUR_BUG,
                exc_info=True,
            )


def _by_rule(call: Call) -> list[Value]:
    return rules.blocks.marker(call) or fold(call) or rules.find(call.op)(call)


def _has_place(op: tf.Operation) -> bool:
    """Whether it matters where among the other ops it stands, and how often."""
    return op.op_def.is_stateful or op.type in CALLING or op.type in PYTHON or markers.is_marker(op)


def _in_order(graph: tf.Graph) -> Iterator[tf.Operation]:
    """The ops that matter, as the step made them but for inputs that a gradient added later."""
    ops = graph.get_operations()
    ends = [*(tensor.op for tensor in graph.outputs), *filter(_has_place, ops)]
    number, sorter = {op: i for i, op in enumerate(ops)}, graphlib.TopologicalSorter[int]()
    openings = markers.openings(graph)
    for op in reach(ends, lambda op: (tensor.op for tensor in op.inputs)):
        parents = [*(tensor.op for tensor in op.inputs), *filter(None, [openings.get(op)])]
        sorter.add(number[op], *(number[parent] for parent in parents))
    placed = [number[op] for op in ops if _has_place(op)]
    for earlier, later in itertools.pairwise(placed):
        sorter.add(later, earlier)
    sorter.prepare()
    ready: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        sorter.done(index := heapq.heappop(ready))
        yield ops[index]
