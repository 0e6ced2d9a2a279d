"""Runs a cut graph stage by stage over all micro-batches: forward, then back."""

import collections
import itertools
from contextlib import nullcontext
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_accum import _distribute
from keras_accum.exact.graph import Graph, Node, check_cuttable, noting_modes
from keras_accum.settings import Settings
from keras_accum.statistics import moments
from keras_accum.statistics.capture import Call, batch_norms, capture
from keras_accum.steps import state, tensors
from keras_accum.steps.micro_batches import MicroBatches, Pieces
from keras_accum.steps.split import Split
from keras_accum.steps.survey import Survey
from keras_accum.steps.terms import Added, added_losses


class Exact(Split):
    def __init__(self, model: keras.Model, settings: Settings) -> None:
        check_cuttable(model)
        super().__init__(model, settings)

    def accumulate(self, batches: MicroBatches) -> Any:
        check_cuttable(self.model)
        if not any(layer.trainable for layer in batch_norms(self.model)):
            return super().accumulate(batches)
        found = self.survey(batches, training=True)
        self.build()
        modes: dict[int, list[Any]] = {}

        def note_modes(data: Any) -> None:
            frozen = state.frozen(state.all_variables(self.model))
            with frozen, capture(batch_norms(self.model)), noting_modes(self.model) as noted:
                self.forward(_x(data))
            modes.update(noted)

        batches.dry_run(note_modes)
        return _Schedule(self, Graph(self.model, modes), batches, found).run()


def segment_starts(stages: int, keep_every: int | str) -> list[int]:
    """The stages whose inputs are kept. The rest are recomputed, one segment at a time.

    By default each segment is one stage shorter than the one before, because it is held beside
    one more kept input. That gives the lowest peak.
    """
    if isinstance(keep_every, int):
        return list(range(0, stages, keep_every))
    starts, length = [stages], 1
    while starts[0] > 0:
        starts.insert(0, max(starts[0] - length, 0))
        length += 1
    return starts[:-1]


class _Inputs(NamedTuple):
    """What a stage takes from earlier ones, and returns gradients for."""

    values: list[Any]  # One for each slot that it needs, packed.
    moments: list[tf.Tensor]  # One for each node that normalises.
    added: list[Any]  # The last stage alone takes the losses that the others added.


class _Schedule:
    """One replica's step. TensorFlow frees a stage's tensors after their last reader."""

    def __init__(self, step: Exact, graph: Graph, batches: MicroBatches, found: Survey) -> None:
        self.step, self.graph, self.batches, self.found = step, graph, batches, found
        self.last = len(graph.stages) - 1
        self.values: dict[int, Any] = {}  # By slot.
        self.moments: dict[Node, tf.Tensor] = {}
        self.added: list[tuple[int, Added]] = []  # With their stage.
        # Gradients for these three. A slot gets one list from each stage that reads it.
        self.of_values: dict[int, list[list[Any]]] = collections.defaultdict(list)
        self.of_moments: dict[Node, tf.Tensor] = {}
        self.of_added: dict[int, list[Any]] = collections.defaultdict(list)

    def run(self) -> Any:
        # A stage that runs again must draw the same random numbers.
        snapshots = []
        for level in range(self.last):
            snapshots.append(state.Snapshot(self.found.written))
            self._forward(level)
        logs = self._fit_last_stage()
        final = state.Snapshot(self.found.written)

        starts = segment_starts(self.last + 1, self.step.settings.keep_every)
        for start, stop in reversed(list(itertools.pairwise([*starts, self.last + 1]))):
            if stop <= self.last:  # The last segment is still at hand.
                for level in range(start, stop - 1):
                    snapshots[level].restore()
                    self._recompute(level, stop)
            for level in reversed(range(start, min(stop, self.last))):
                snapshots[level].restore()
                self._backward(level)

        final.restore()
        nodes = [node for node in self.graph.nodes if node.normalizes]
        self.step.window.moments.add([Call(node.layer, self.moments[node]) for node in nodes])
        return logs

    def _forward(self, level: int) -> None:
        """Runs a stage for the first time, and pools the next one's moments."""
        stage = self.graph.stages[level]
        added: list[Added] = []

        def body(data: Any, _: tf.Tensor, inputs: _Inputs) -> Any:
            values, added[:] = self._run_stage(level, _x(data), inputs)
            kept = [tensors.pack(values[slot]) for slot in stage.keeps]
            return (
                kept,
                [item.value for item in added],
                [_measure(n, values) for n in stage.measures],
            )

        kept, losses, parts = self.batches.map(body, self._inputs(level))
        self.values.update(zip(stage.keeps, kept, strict=True))
        self.added += [(level, a._replace(value=v)) for a, v in zip(added, losses, strict=True)]
        for node, part in zip(stage.measures, parts, strict=True):
            self.moments[node] = moments.pool(_distribute.gather(moments.pool(part.stack())[None]))

    def _recompute(self, level: int, stop: int) -> None:
        needed = {slot for stage in self.graph.stages[level + 1 : stop] for slot in stage.needs}
        slots = [slot for slot in self.graph.stages[level].keeps if slot in needed]

        def body(data: Any, _: tf.Tensor, inputs: _Inputs) -> Any:
            values, _ = self._run_stage(level, _x(data), inputs)
            return [tensors.pack(values[slot]) for slot in slots]

        self.values.update(zip(slots, self.batches.map(body, self._inputs(level)), strict=True))

    def _fit_last_stage(self) -> Any:
        def forward(x: Any, inputs: _Inputs) -> tuple[Any, list[Added]]:
            values, added = self._run_stage(self.last, x, inputs)
            pairs = zip(self.added, inputs.added, strict=True)
            earlier = [item._replace(value=value) for (_, item), value in pairs]
            return self.graph.nest_outputs(values), earlier + added

        inputs = self._inputs(self.last)._replace(added=[item.value for _, item in self.added])
        logs, gradients = self.step.fit_outputs(self.batches, self.found, forward, inputs)
        self._hand_back(self.last, inputs, gradients)
        return logs

    def _backward(self, level: int) -> None:
        stage = self.graph.stages[level]

        def body(data: Any, _: tf.Tensor, inputs: _Inputs, of_values: Any, of_added: Any) -> Any:
            x = _x(data)
            with self.step.taped(tensors.count_rows(x), tensors.floats(inputs)) as backward:
                values, added = self._run_stage(level, x, inputs)
                for slot, readers in zip(stage.keeps, of_values, strict=True):
                    for gradients in readers:
                        backward.start(tensors.floats(tensors.pack(values[slot])), gradients)
                backward.start(tensors.floats([item.value for item in added]), of_added)
                for node in stage.measures:
                    if node in self.of_moments:
                        part, whole = _measure(node, values), self.moments[node]
                        gradient = moments.pool_gradient(part, whole, self.of_moments[node])
                        backward.start([part], [gradient])
            return backward.input_gradients

        inputs, of_values = self._inputs(level), [self.of_values.pop(s, []) for s in stage.keeps]
        self._hand_back(
            level, inputs, self.batches.map(body, inputs, of_values, self.of_added[level])
        )

    def _inputs(self, level: int) -> _Inputs:
        stage = self.graph.stages[level]
        given = [self.moments[node] for node in stage.nodes if node.normalizes]
        return _Inputs([self.values[slot] for slot in stage.needs], given, [])

    def _hand_back(self, level: int, inputs: _Inputs, gradients: list[Pieces | None]) -> None:
        """Files a stage's gradients, which come in the order of its float inputs."""
        stage, remaining = self.graph.stages[level], iter(gradients)

        def take(structure: Any) -> list[Pieces | None]:
            leaves = [leaf for leaf in tf.nest.flatten(structure) if isinstance(leaf, Pieces)]
            return [next(remaining) for leaf in leaves if leaf.dtype.is_floating]

        for slot, value in zip(stage.needs, inputs.values, strict=True):
            self.of_values[slot].append(take(value))
        for node in stage.nodes:
            if node.normalizes and (parts := next(remaining)) is not None:
                self.of_moments[node] = _distribute.total(tf.reduce_sum(parts.stack(), axis=0))
        for (origin, _), value in zip(self.added, inputs.added, strict=False):
            self.of_added[origin] += take(value)

    def _run_stage(self, level: int, x: Any, inputs: _Inputs) -> tuple[dict[int, Any], list[Added]]:
        stage, given = self.graph.stages[level], iter(inputs.moments)
        values = self.graph.read_inputs(x)
        values.update(zip(stage.needs, tensors.unpack(inputs.values), strict=True))
        added: list[Added] = []
        for node in stage.nodes:
            with capture([node.layer], given=next(given)) if node.normalizes else nullcontext():
                results = node.run([values[slot] for slot in node.reads])
            values.update(zip(node.writes, results, strict=False))
            if node.layer is not None:
                added += added_losses(node.layer)
        return values, added


def _x(data: Any) -> Any:
    return keras.utils.unpack_x_y_sample_weight(data)[0]


def _measure(node: Node, values: dict[int, Any]) -> tf.Tensor:
    """A micro-batch's moments, as the layer itself takes them. Its output is never computed."""
    assert node.layer is not None
    with capture([node.layer]) as calls:
        node.run([values[slot] for slot in node.reads])
    if len(calls) > 1:
        raise ValueError(
            f"Layer '{node.layer.name}' normalises several times in one call, so the graph cannot "
            'be cut there. Use one layer for each, or `batch_norm="pooled"`.'
        )
    return calls[0].moments if calls else tf.zeros((3, node.layer.moving_mean.shape[0]), "float64")
