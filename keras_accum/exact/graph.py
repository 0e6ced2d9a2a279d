"""Cuts a model's graph into stages at its BatchNormalization layers.

Once a layer's moments are fixed, rows are independent up to the next such layer. A stage is what
can run before new moments are needed.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from keras_accum import _internals
from keras_accum._intercept import intercept
from keras_accum.statistics.capture import batch_norms


@dataclasses.dataclass(eq=False)
class Node:
    """One call in the flattened graph. Values live in numbered slots."""

    reads: list[int]
    writes: list[int]
    # From the values read to the values written.
    run: Callable[[Sequence[Any]], Sequence[Any]]
    layer: keras.Layer | None = None
    # Whether it normalises by the batch.
    normalizes: bool = False


@dataclasses.dataclass
class Stage:
    nodes: list[Node] = dataclasses.field(default_factory=list)
    # The next stage's normalising nodes, whose moments this one measures.
    measures: list[Node] = dataclasses.field(default_factory=list)
    # Slots that it takes from earlier stages, and slots that it leaves for later ones.
    needs: list[int] = dataclasses.field(default_factory=list)
    keeps: list[int] = dataclasses.field(default_factory=list)


def _needs_cut(layer: keras.Layer) -> bool:
    return any(norm.trainable for norm in batch_norms(layer))


def check_cuttable(layer: keras.Layer) -> None:
    """Raises if a trainable BatchNormalization is out of the graph's reach."""
    if not _needs_cut(layer):
        return
    reason = None
    if _internals.is_rematerialized(layer):
        reason = "which is rematerialised"
    elif isinstance(layer, keras.layers.BatchNormalization):
        return
    elif _internals.graph_of(layer) is None and type(layer).call is not keras.Sequential.call:
        reason = "which has a `call` of its own"
    elif layer.activity_regularizer is not None:
        reason = "which has an activity regulariser"
    if reason:
        _refuse(layer, reason)
    for child in layer.layers:
        check_cuttable(child)


def _refuse(layer: keras.Layer, reason: str) -> None:
    hidden = next(norm for norm in batch_norms(layer) if norm.trainable)
    raise ValueError(
        f"`batch_norm=\"exact\"` cuts the graph at each BatchNormalization, but '{hidden.name}' is "
        f"hidden in '{layer.name}' ({type(layer).__name__}), {reason}. Build that part as a "
        'plain Functional or Sequential model, freeze the layer, or use `batch_norm="pooled"`.'
    )


def _leaves(model: keras.Layer) -> Iterator[keras.Layer]:
    """The layers that the flattened graph calls as they are."""
    for layer in model.layers:
        is_inlined = _needs_cut(layer) and not isinstance(layer, keras.layers.BatchNormalization)
        yield from _leaves(layer) if is_inlined else [layer]


@contextlib.contextmanager
def noting_modes(model: keras.Model) -> Iterator[dict[int, list[Any]]]:
    """Notes the `training` that each call of a layer gets. Keras versions differ in the rules."""
    modes: dict[int, list[Any]] = {}
    depth = 0

    def note(layer: keras.Layer, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        if not depth:
            modes.setdefault(id(layer), []).append(_internals.training_in_call(layer))
        depth += 1
        try:
            return original(*args, **kwargs)
        finally:
            depth -= 1

    with contextlib.ExitStack() as stack:
        for layer in {id(layer): layer for layer in _leaves(model)}.values():
            stack.enter_context(intercept(layer, "call", functools.partial(note, layer)))
        yield modes


class Graph:
    """A model as a list of stages.

    Args:
        model: A built Functional or Sequential model.
        modes: From `noting_modes`, over one call in training mode.
    """

    def __init__(self, model: keras.Model, modes: dict[int, list[Any]]) -> None:
        self._slots = itertools.count()
        self._modes = {key: iter(values) for key, values in modes.items()}
        self._graph = self._graph_of(model)
        self.nodes: list[Node] = []
        self.inputs = self._new_slots(self._graph.inputs)
        self.outputs = self._inline(self._graph, self.inputs)
        self.stages = self._cut()

    def read_inputs(self, x: Any) -> dict[int, Any]:
        return dict(zip(self.inputs, _internals.graph_inputs(self._graph, x), strict=True))

    def nest_outputs(self, values: dict[int, Any]) -> Any:
        return _internals.graph_outputs(self._graph, [values[slot] for slot in self.outputs])

    @staticmethod
    def _graph_of(model: keras.Layer) -> Any:
        graph = _internals.graph_of(model)
        if graph is None:
            _refuse(model, "whose graph Keras could not work out")
        return graph

    def _new_slots(self, tensors: Sequence[Any]) -> list[int]:
        return [next(self._slots) for _ in tensors]

    def _inline(self, graph: Any, inputs: list[int]) -> list[int]:
        """Appends one call of `graph` to the nodes, and returns the slots of its outputs."""
        slots = dict(zip(map(id, graph.inputs), inputs, strict=True))
        for operation, sources, results, fill in _internals.graph_nodes(graph):
            reads = [slots[id(tensor)] for tensor in sources]
            is_layer = isinstance(operation, keras.Layer)
            is_norm = isinstance(operation, keras.layers.BatchNormalization)
            if is_layer and not is_norm and _needs_cut(operation):
                nested = self._graph_of(operation)
                entered = self._new_slots(nested.inputs)
                self.nodes.append(Node(reads, entered, functools.partial(_enter, nested, fill)))
                writes = self._inline(nested, entered)
            else:
                # A quantised layer does not go through `call`.
                training = (
                    next(self._modes.get(id(operation), iter(())), True) if is_layer else None
                )
                writes = self._new_slots(results)
                run = functools.partial(_call, operation, fill, training)
                normalizes = is_norm and operation.trainable and bool(training)
                self.nodes.append(
                    Node(reads, writes, run, operation if is_layer else None, normalizes)
                )
            slots.update(zip(map(id, results), writes, strict=True))
        return [slots[id(tensor)] for tensor in graph.outputs]

    def _cut(self) -> list[Stage]:
        stages = [Stage()]
        made_in: dict[int, int] = {}
        for node in self.nodes:
            level = max((made_in.get(slot, 0) for slot in node.reads), default=0)
            if node.normalizes:
                stages[level].measures.append(node)
                level += 1
            if level == len(stages):
                stages.append(Stage())
            stages[level].nodes.append(node)
            made_in.update(dict.fromkeys(node.writes, level))
        for level, stage in enumerate(stages):
            reads = {slot for node in (*stage.nodes, *stage.measures) for slot in node.reads}
            if stage is stages[-1]:
                reads.update(self.outputs)
            # The model's inputs are cut from the batch again, and never kept.
            stage.needs = sorted(slot for slot in reads if made_in.get(slot, level) < level)
            for slot in stage.needs:
                if slot not in stages[made_in[slot]].keeps:
                    stages[made_in[slot]].keeps.append(slot)
        return stages


def _call(operation: Any, fill: Any, training: bool | None, values: Sequence[Any]) -> list[Any]:
    args, kwargs = fill(values)
    if training is not None:
        kwargs = {**kwargs, "training": training}
    return keras.tree.flatten(operation(*args, **kwargs))


def _enter(graph: Any, fill: Any, values: Sequence[Any]) -> list[Any]:
    """What a nested model does before its first layer."""
    args, kwargs = fill(values)
    inputs = _internals.graph_inputs(graph, args[0] if args else kwargs["inputs"])
    for tensor, mask in zip(inputs, keras.tree.flatten(kwargs.get("mask")), strict=False):
        if mask is not None:
            _internals.set_mask(tensor, mask)
    return inputs
