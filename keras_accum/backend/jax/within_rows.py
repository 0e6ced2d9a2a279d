"""Cuts a step along a second axis, such as its tokens, where one row is too large.

The rules do not care which axis is cut. So the body of each loop over the rows is traced and
planned once more, with the positions of that axis in the place of rows.
"""

import functools
from collections.abc import Sequence

import jax

from keras_accum._support.aliases import Run
from keras_accum.backend.jax.classify import control, spreading
from keras_accum.backend.jax.graph.forms import Along, Cutting
from keras_accum.backend.jax.graph.ops import Graph, Value
from keras_accum.backend.jax.schedule import Scheduled, make_program
from keras_accum.plan.fitting import Sizes


def schedule(graph: Graph, inputs: Sequence[Value], sizes: Sizes) -> Scheduled:
    """Plans a graph along the axis of `sizes.length`, which some of these inputs may have."""
    assert sizes.length and sizes.part
    cutting = Cutting.of([sizes.length], sizes.part)
    for value in inputs:
        _mark(value, sizes.length)
    spreading.spread(graph, cutting, functools.partial(control.cuts_within, cutting))
    # No input need have the axis, as when the model shifts its tokens or makes them from patches.
    if not any(value.rows for value in inputs) and (unreached := _unreached(graph, inputs)):
        _mark(max(unreached, key=lambda value: value.bytes), sizes.length)
    return make_program(graph, cutting, sizes.keep_every)


def _unreached(graph: Graph, inputs: Sequence[Value]) -> list[Value]:
    """Returns the activations in which no positions have been found."""
    derived = graph.derived_from(inputs)
    weights = {value.shape for value in graph.ins if value not in inputs}
    uncut = (value for op in graph.ops if not op.cut for value in op.outs if not value.rows)
    return [value for value in uncut if value in derived and value.shape not in weights]


def _mark(value: Value, length: int) -> None:
    if length in value.shape:
        value.rows = Along(value.shape.index(length), (length,))


class Bodies:
    """Runs the bodies of a plan's loops, each on a plan of its own.

    Attributes:
        planned: The plans of the bodies that have been traced so far.
    """

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self.planned: list[Scheduled] = []

    def __call__(
        self, body: Run, slices: Sequence[jax.Array], shared: Sequence[jax.Array]
    ) -> list[jax.Array]:
        graph = Graph(jax.make_jaxpr(body)(slices, shared))
        self.planned.append(schedule(graph, graph.ins[: len(slices)], self._sizes))
        return self.planned[-1].program(*slices, *shared)
