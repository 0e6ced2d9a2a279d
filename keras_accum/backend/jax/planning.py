"""Plans a function of state and data: the same function, in loops over the data's rows."""

from collections.abc import Sequence
from typing import Any

import jax
import keras

from keras_accum._support import messages
from keras_accum._support.aliases import Data, Run
from keras_accum._support.settings import Settings
from keras_accum.backend.jax import devices, findings
from keras_accum.backend.jax.graph.forms import Along, Cutting
from keras_accum.backend.jax.graph.ops import Graph, Value
from keras_accum.backend.jax.schedule import make_program
from keras_accum.backend.jax.trace import Blocks

# One trace finds the rows of the batch, one those of the blocks, and one makes use of them.
_MOST_TRACES = 3


class Plan:
    """A step's plan for one shape of batch. It is called as the step is.

    Args:
        model: Whose step it is.
        step: A pure function of the state and a batch.
        arguments: Those two, or anything of their shapes and types.
        size: The most rows in one device's micro-batch.
        settings: The options of `compile`.
        zeros: The positions among the state's arrays of those that are sure to hold zeros.
    """

    def __init__(
        self,
        model: keras.Model,
        step: Run,
        arguments: Any,
        size: int,
        settings: Settings,
        zeros: Sequence[int] = (),
    ) -> None:
        inputs = jax.tree.leaves(arguments[1])
        counts = [len(leaf) for leaf in inputs if jax.numpy.ndim(leaf)]
        cutting = Cutting.of(counts, size, devices.replicas())
        found: dict[str, Along | None] = {}
        for _ in range(_MOST_TRACES):
            blocks, assumed = Blocks(model, cutting, settings.pools, found), cutting
            with blocks.active():
                # A new function each time, or JAX would reuse the last trace.
                trace = jax.make_jaxpr(lambda *args: step(*args), return_shape=True)
                closed, self._results = trace(*arguments)
            with messages.blaming_us():
                graph = Graph(closed)
                cutting = _find_rows(graph, graph.ins[len(graph.ins) - len(inputs) :], size)
                self.scheduled = make_program(graph, cutting, settings.keep_every)
            names = (op for op in graph.all_ops() if op.name == "name")
            found = {op.params["name"]: op.ins[0].rows for op in names}
            is_as_assumed = all(found.get(k, v.form) == v.form for k, v in blocks.named.items())
            if is_as_assumed and cutting == assumed:
                break
        with messages.blaming_us():
            self.report = findings.report_on(model, self.scheduled, blocks.named)
        unread = [i for i in zeros if graph.readers[graph.ins[i]] == [None]]
        self._idle = {i: graph.outs.index(graph.ins[i]) for i in unread}

    def __call__(self, state: Any, data: Data) -> Any:
        with messages.blaming_us():
            results = self.scheduled.program(*jax.tree.leaves((state, data)), idle=self._idle)
        return jax.tree.unflatten(jax.tree.structure(self._results), results)


def _find_rows(graph: Graph, inputs: Sequence[Value], size: int) -> Cutting:
    """Gives the batch's inputs their rows, and returns how those are cut."""
    axes = {value: int(_has_views(graph, value)) for value in inputs if value.shape and value.size}
    counts = [value.shape[axis] for value, axis in axes.items()]
    cutting = Cutting.of(counts, size, devices.replicas())
    for value, axis in () if cutting.is_whole else axes.items():
        if cutting.fits(form := Along(axis, (value.shape[axis],))):
            value.rows = form
    return cutting


def _has_views(graph: Graph, value: Value) -> bool:
    """Whether an input is only taken apart along its first axis, so that its rows come second."""

    def takes_one(op: Any) -> bool:
        if op.name == "unstack":
            return op.params.get("axis") == 0
        is_slice = op.name in ("slice", "dynamic_slice", "split")
        return is_slice and all(own.shape == (1, *value.shape[1:]) for own in op.outs)

    readers = graph.readers[value]
    is_wide = len(value.shape) > 1 and 1 < value.shape[0] < value.shape[1]
    return is_wide and bool(readers) and all(op and takes_one(op) for op in readers)
