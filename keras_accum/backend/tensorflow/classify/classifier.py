"""Goes through the traced ops in order, and has each one's rule say what becomes of it."""

import dataclasses
import graphlib
import heapq
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import tensorflow as tf

from keras_accum._support import messages
from keras_accum._support.iteration import reach
from keras_accum.backend.tensorflow.classify import fixed_rows, inputs, rule_table
from keras_accum.backend.tensorflow.classify.builder import Builder, Note, Target
from keras_accum.backend.tensorflow.classify.call import Call, Scope
from keras_accum.backend.tensorflow.classify.endings import run_whole
from keras_accum.backend.tensorflow.classify.fold import fold
from keras_accum.backend.tensorflow.classify.rules import blocks
from keras_accum.backend.tensorflow.classify.state import State
from keras_accum.backend.tensorflow.classify.values import TracedOp, Value, as_numbers
from keras_accum.backend.tensorflow.classify.views import Views
from keras_accum.backend.tensorflow.graph import markers, op_table, places
from keras_accum.backend.tensorflow.graph.traced_ops import ConcreteFunction
from keras_accum.backend.tensorflow.trace.signature import Signature
from keras_accum.plan.assumptions import Assumption
from keras_accum.plan.errors import ConstantRows, Refused, Unproven
from keras_accum.plan.nodes import Kind, Node, Port
from keras_accum.plan.sizes import RowGroup


@dataclasses.dataclass
class Classified:
    """A step as nodes, each of which is a row op, a meet, or one that runs once.

    Attributes:
        function: The traced step, whose ops the nodes copy.
        signature: The batches that it serves.
        nodes: All nodes that the rules have made, in an order in which they could run.
        roots: Those that must run, though no result needs them.
        returned: The value of each tensor that the step returns, and `results` its port.
        captures: The variables and tensors from outside the step that it uses.
        variables: The variables among them, by the value of their handle.
        written: The handles of the variables that the step changes.
        calls: The traced ops, each with the values of its inputs and its results.
        notes: What there is to tell the user.
        assumptions: What each run has to check.
        most_rows: From this many rows on, another plan would save more memory.
        batch: The symbol for the rows of the batch.
    """

    function: ConcreteFunction
    signature: Signature
    target: Target
    nodes: Sequence[Node]
    roots: Sequence[Node]
    returned: Sequence[Value]
    results: Sequence[Port]
    captures: Sequence[tf.Variable | tf.Tensor]
    variables: Mapping[Value, tf.Variable]
    written: Collection[Value]
    calls: Sequence[TracedOp]
    notes: Sequence[Note]
    assumptions: Sequence[Assumption]
    most_rows: float
    batch: RowGroup


def classify(function: ConcreteFunction, signature: Signature, target: Target) -> Classified:
    """Turns a traced step into nodes. It raises `Refused` or `ConstantRows` if that cannot be."""
    classifier = _Classifier(target)
    builder, views, state = classifier.builder, classifier.views, classifier.state
    arguments = [*inputs.values(views, signature), *map(state.capture, function.captured_inputs)]
    returned = classifier.visit(function.graph, arguments, Scope())
    results = list(map(views.whole, returned))
    views.counting.close()
    return Classified(
        function,
        signature,
        target,
        builder.nodes,
        builder.roots,
        returned,
        results,
        state.captures,
        state.variables,
        [handle for handle in state.variables if handle in state.written],
        classifier.calls,
        builder.notes,
        builder.assumptions,
        builder.most_rows,
        views.counting.batch,
    )


class _Classifier:
    def __init__(self, target: Target) -> None:
        self.builder = Builder(target)
        self.views = Views(self.builder)
        self.state = State(self.views)
        self.calls: list[TracedOp] = []
        self._failed_rules: set[str] = set()
        self._from_rows: set[Value] = set()

    def visit(self, graph: tf.Graph, arguments: Sequence[Value], outer: Scope) -> list[Value]:
        """Classifies the ops of a function, and returns the values of its results."""
        values = {id(tensor): value for tensor, value in zip(graph.inputs, arguments, strict=True)}
        origin, openings = self.builder.origin, markers.openings(graph)
        try:
            for op in _in_order(graph):
                if not (op.outputs and id(op.outputs[0]) in values):
                    self.builder.origin = op
                    scope = blocks.within(self.builder, outer, openings.get(op))
                    results = self._classify(op, [values[id(t)] for t in op.inputs], scope)
                    values.update(zip(map(id, op.outputs), results, strict=True))
        finally:
            self.builder.origin = origin
        return [values[id(tensor)] for tensor in graph.outputs]

    def _classify(self, op: tf.Operation, inputs: list[Value], scope: Scope) -> list[Value]:
        if scope.is_in_block:
            inputs = list(map(self.views.counted_as_rows, inputs))
        # Within a block these take a count of rows for the micro-batch's, whatever else they get.
        if scope.is_in_block and (op.type == "Range" or op.type in op_table.PYTHON):
            inputs = list(map(self.views.counted_in_block, inputs))
        call = Call(op, inputs, scope, self.state, self.visit)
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
                results = self._with_true_numbers(call, inputs, _by_rule(call))
        except (Refused, ConstantRows):
            raise
        except Exception as error:
            if not isinstance(error, Unproven):
                self._tell_of_bug(op)
            call = call.untouched(inputs)
            results = run_whole(call)
        if self.builder.target.is_within_row and not self.builder.is_dry_run:
            results = self._cut_again(call, results)
        call.results = results
        if not self.builder.is_dry_run:
            self.builder.append(self.calls, call)
        return results

    def _cut_again(self, call: Call, results: list[Value]) -> list[Value]:
        """Looks for the positions again after several ops that ran whole, as an RNN's do."""
        if not any(value.has_rows or value in self._from_rows for value in call.inputs):
            return results

        def shared_out(value: Value) -> Value:
            if value.has_rows or not value.whole or value.whole.node.kind is not Kind.ONCE:
                return value
            is_plain = value.entries is None and None not in (value.static_shape() or [None])
            value = call.shared_out(value, True) if is_plain else value
            self._from_rows.add(value)
            return value

        return list(map(shared_out, results))

    def _with_true_numbers(
        self, call: Call, inputs: list[Value], results: list[Value]
    ) -> list[Value]:
        """Also runs the op on a pointer's true numbers, which arithmetic may need."""
        is_new = [value.pointer and not value.absolute and value.inside for value in results]
        if not any(is_new) or not any(value.absolute for value in inputs):
            return results
        numbers = _by_rule(call.untouched([as_numbers(v) if v.absolute else v for v in inputs]))
        return [
            value if not new else replace(value, absolute=self.views.aligned(plain, value))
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
    if results := blocks.marker(call):
        return results
    fixed_rows.rewrite_inputs(call)
    return fold(call) or rule_table.find(call.op)(call)


def _has_place(op: tf.Operation) -> bool:
    """Whether it matters where among the other ops it stands, and how often."""
    return (
        op.op_def.is_stateful
        or op.type in op_table.CALLING
        or op.type in op_table.PYTHON
        or markers.is_marker(op)
    )


def _in_order(graph: tf.Graph) -> Iterator[tf.Operation]:
    """Yields the ops that matter in the step's own order, as far as their inputs allow that."""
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
