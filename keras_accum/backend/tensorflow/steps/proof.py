"""Proves that a function treats each row of a batch by itself, by the classifier's rules."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence

import keras
import tensorflow as tf

from keras_accum._support.aliases import Data, Step
from keras_accum._support.settings import Settings
from keras_accum.backend import protocol
from keras_accum.backend.protocol import Untraceable
from keras_accum.backend.tensorflow.classify import classifier
from keras_accum.backend.tensorflow.classify.builder import Target
from keras_accum.backend.tensorflow.classify.classifier import Classified
from keras_accum.backend.tensorflow.classify.rules import random
from keras_accum.backend.tensorflow.classify.values import TracedOp
from keras_accum.backend.tensorflow.graph import op_table, places
from keras_accum.backend.tensorflow.graph.traced_ops import nested_ops
from keras_accum.backend.tensorflow.runtime import distribute, keras_on_tf, tf_internals
from keras_accum.backend.tensorflow.schedule.findings import finding
from keras_accum.backend.tensorflow.steps.shares import BatchShape, Reader
from keras_accum.backend.tensorflow.steps.traces import Tracer
from keras_accum.backend.tensorflow.trace.signature import Signature, tensors_of
from keras_accum.layers import model_state
from keras_accum.plan.assumptions import Everything
from keras_accum.plan.nodes import Kind, Node, ancestry
from keras_accum.plan.report import Finding, Reason

# The gradients that these packages define are true derivatives, and so linear in each row.
_FRAMEWORKS = ("tensorflow.", "keras.")

_Obstacles = Iterator[tuple[tf.Operation, Reason]]


class RowWiseProof:
    """Proves it for any number of rows, and for any of the lengths that have varied so far."""

    def __init__(self, model: keras.Model, function: Step) -> None:
        self._model, self._strategy = model, model.distribute_strategy
        self._tracer = Tracer(model, Settings(), function)
        self._reader = Reader(self._strategy)
        self._proved: list[Signature] = []
        self._shapes: set[Hashable] = set()
        self.needs_shapes = False

    def obstacle(self, data: Data) -> Finding | Untraceable | None:
        pieces = self._reader.shares(data)
        shapes = tuple((tensor.dtype, tensor.shape) for tensor in tensors_of(pieces))
        if shapes in self._shapes:
            return None
        # Workers compare their shapes only once, since that makes them wait for one another.
        signature = (BatchShape.of if self._proved else self._reader.shape_of)(pieces).signature
        is_proved = any(proved.serves(signature) for proved in self._proved)
        failure = None if is_proved else self._extend(signature)
        if failure is None:
            self._shapes.add(shapes)
        return failure

    def _extend(self, signature: Signature) -> Finding | Untraceable | None:
        widened = signature
        for earlier in () if self.needs_shapes else self._proved:
            widened = earlier.widened(widened)
        obstacle = self._prove(widened)
        if obstacle and widened != signature and not (obstacle := self._prove(signature)):
            self.needs_shapes = True
        return obstacle

    def _prove(self, signature: Signature) -> Finding | Untraceable | None:
        held = dataclasses.replace(signature, is_held=True)
        target = Target(refused=Everything(), other_rows=[1] * (held.group_count - 1), is_held=True)
        with distribute.scope(self._strategy):
            step = protocol.traced(
                lambda: classifier.classify(self._tracer.trace(held), held, target),
                places.place_of_error,
            )
        if isinstance(step, Untraceable):
            return step
        obstacles = _obstacles(step, keras_on_tf.handle_ids(model_state.seeds(self._model)))
        if tf_internals.replicas_of(self._strategy) > 1:
            obstacles = itertools.chain(obstacles, _needing_rows(step))
        for op, reason in obstacles:
            return finding(self._model, op, reason)
        self._proved.append(signature)
        return None


def _obstacles(step: Classified, seeds: set[int]) -> _Obstacles:
    """Yields each op that may do something else on a batch than on its rows of the large one."""
    # A plan gives each row the large batch's random numbers. Streaming needs only fresh ones.
    draws = [call for call in step.calls if call.type in random.RULES]
    noise = {port.node for call in draws if (port := call.results[0].inside)}
    parts = [port.node for value in step.returned if (port := value.inside or value.whole)]
    needed = ancestry(parts, lambda node: node not in noise and node.kind is not Kind.MEET)
    yield from _own_gradients(step.function.graph)
    yield from _writes(step, seeds)
    yield from _shared_noise(step, draws, needed)
    yield from _mixing_rows(step, needed - noise)


def _own_gradients(graph: tf.Graph) -> _Obstacles:
    for op in nested_ops(graph.get_operations()):
        gradient = op.type not in op_table.CALLING and tf_internals.custom_gradient_of(op)
        if gradient and not getattr(gradient, "__module__", "").startswith(_FRAMEWORKS):
            yield op, Reason.OWN_GRADIENT


def _writes(step: Classified, seeds: set[int]) -> _Obstacles:
    """Yields each op that changes state, other than the handles whose ids are in `seeds`."""
    seed_handles = {handle for handle, v in step.variables.items() if id(v.handle) in seeds}
    for node in step.nodes:
        is_harmless = node.writes and set(node.writes) <= seed_handles
        is_drawing = getattr(node.origin, "type", None) in random.RULES
        if node.is_effect and node.kind is Kind.ONCE and not (is_harmless or is_drawing):
            yield node.origin, Reason.WRITES


def _shared_noise(step: Classified, draws: Sequence[TracedOp], needed: set[Node]) -> _Obstacles:
    for call in draws:
        value = call.results[0]
        if (port := value.inside or value.whole) and port.node in needed:
            reads = (node.reads[0] for node in ancestry([port.node]) if node.is_read)
            if not (value.has_rows and any(handle in step.written for handle in reads)):
                yield call.op, Reason.SHARED_NOISE


def _mixing_rows(step: Classified, needed: set[Node]) -> _Obstacles:
    last = step.function.graph.outputs[-1].op
    for node in filter(needed.__contains__, step.nodes):
        if not (node.is_verbatim or (node.kind is Kind.MEET and not node.outputs)):
            yield node.origin or last, Reason.MIXES_ROWS
    for value in step.returned:
        if value.axis != 0 or not value.inside or value.pointer:
            yield value.source.op if value.source else last, Reason.MIXES_ROWS


def _needing_rows(step: Classified) -> _Obstacles:
    """Yields each op that would fail on a replica that a short batch has left without rows."""
    for call in step.calls:
        if call.type in op_table.NEEDING_ENTRIES and any(v.has_rows for v in call.results):
            yield call.op, Reason.NEEDS_ROWS
