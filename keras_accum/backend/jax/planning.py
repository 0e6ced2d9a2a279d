"""Plans a function of state and data: the same function, in loops over the data's rows."""

from collections.abc import Mapping, Sequence

import jax
import keras

from keras_accum._support import messages
from keras_accum._support.aliases import Data, Run
from keras_accum._support.settings import Settings
from keras_accum.backend.jax import devices, findings, within_rows
from keras_accum.backend.jax.graph.forms import Along, Cutting
from keras_accum.backend.jax.graph.ops import Graph, Op, Value
from keras_accum.backend.jax.schedule import Scheduled, make_program
from keras_accum.backend.jax.trace import Blocks, Named
from keras_accum.plan import fitting
from keras_accum.plan.fitting import Sizes
from keras_accum.plan.report import Finding

# One trace finds the rows of the batch, one those of the blocks, and one makes use of them.
_MOST_TRACES = 3
# A kept tensor of fewer bytes stays on the device.
_WORTH_MOVING = 2**20


class Plan:
    """A step's plan for one shape of batch. It is called as the step is.

    Args:
        model: Whose step it is.
        step: A pure function of the state and a batch.
        arguments: Those two, or anything of their shapes and types.
        sizes: How to cut it, or only the most rows in one device's micro-batch.
        settings: The options of `compile`.
        zeros: The positions among the state's arrays of those that are sure to hold zeros.
    """

    def __init__(
        self,
        model: keras.Model,
        step: Run,
        arguments: tuple[Sequence[jax.Array], Data],
        sizes: Sizes | int,
        settings: Settings,
        zeros: Sequence[int] = (),
    ) -> None:
        self._model, self._settings = model, settings
        self.sizes = sizes if isinstance(sizes, Sizes) else Sizes(sizes, settings.keep_every)
        self._bodies = within_rows.Bodies(self.sizes)
        named = self._trace_and_schedule(step, arguments)
        graph = self.scheduled.graph
        if devices.has_own_memory():
            self.scheduled.program.keep_on_host(_WORTH_MOVING)
        with messages.blaming_us():
            self.report = findings.report_on(model, self.scheduled, named)
        unread = [i for i in zeros if graph.readers[graph.ins[i]] == [None]]
        self._idle = {i: graph.outs.index(graph.ins[i]) for i in unread}

    def _trace_and_schedule(
        self, step: Run, arguments: tuple[Sequence[jax.Array], Data]
    ) -> Mapping[str, Named]:
        """Traces until the rows lie where the blocks have assumed. Returns the blocks' inputs."""
        inputs = jax.tree.leaves(arguments[1])
        counts = [len(leaf) for leaf in inputs if jax.numpy.ndim(leaf)]
        cutting = Cutting.of(counts, self.sizes.rows, devices.replicas())
        forms: dict[str, Along | None] = {}
        for _ in range(_MOST_TRACES):
            blocks, assumed = Blocks(self._model, cutting, self._settings.pools, forms), cutting
            with blocks.active():
                # A new function each time, or JAX would reuse the last trace.
                trace = jax.make_jaxpr(lambda *args: step(*args), return_shape=True)
                closed, self._results = trace(*arguments)
            with messages.blaming_us():
                graph = Graph(closed)
                self._inputs = graph.ins[len(graph.ins) - len(inputs) :]
                cutting = _find_rows(graph, self._inputs, self.sizes.rows)
                self.scheduled = self._schedule(graph, cutting)
            names = (op for op in graph.all_ops() if op.name == "name")
            forms = {op.params["name"]: op.ins[0].rows for op in names}
            is_as_assumed = all(forms.get(k, v.form) == v.form for k, v in blocks.named.items())
            if (is_as_assumed and cutting == assumed) or (cutting.is_uncut and self.sizes.length):
                break
        return blocks.named

    def _schedule(self, graph: Graph, cutting: Cutting) -> Scheduled:
        if cutting.is_uncut and self.sizes.length:
            return within_rows.schedule(graph, self._inputs, self.sizes)
        scheduled = make_program(graph, cutting, self.sizes.keep_every)
        for each in scheduled.all() if self.sizes.length else ():
            each.program.run_body = self._bodies
        return scheduled

    def __call__(self, state: Data, data: Data) -> Data:
        with messages.blaming_us():
            results = self.scheduled.program(*jax.tree.leaves((state, data)), idle=self._idle)
        return jax.tree.unflatten(jax.tree.structure(self._results), results)

    def largest(self) -> Sequence[Finding]:
        """Returns the tensors that weigh most at the peak. Bodies count once it has been traced."""
        bodies = [findings.report_on(self._model, body, {}) for body in self._bodies.planned]
        memories = [report.memory for report in bodies or [self.report]]
        return max(memories, key=lambda memory: memory.peak).largest

    def lengths_to_cut(self) -> list[int]:
        graph = self.scheduled.graph
        weights = {value.shape for value in graph.ins if value not in self._inputs}
        made = (value for op in graph.ops for value in op.outs if value.shape not in weights)
        largest = max(made, key=lambda value: value.bytes, default=self._inputs[0])
        return fitting.lengths_to_cut([value.shape for value in self._inputs], largest.shape)


def _find_rows(graph: Graph, inputs: Sequence[Value], size: int) -> Cutting:
    """Gives the batch's inputs their rows, and returns how those are cut."""
    axes = {value: int(_has_views(graph, value)) for value in inputs if value.shape and value.size}
    counts = [value.shape[axis] for value, axis in axes.items()]
    cutting = Cutting.of(counts, size, devices.replicas())
    for value, axis in () if cutting.is_uncut else axes.items():
        if cutting.fits(form := Along(axis, (value.shape[axis],))):
            value.rows = form
    return cutting


def _has_views(graph: Graph, value: Value) -> bool:
    """Whether an input is only taken apart along its first axis, so that its rows come second."""

    def takes_one(op: Op) -> bool:
        if op.name == "unstack":
            return op.params.get("axis") == 0
        is_slice = op.name in ("slice", "dynamic_slice", "split")
        return is_slice and all(result.shape == (1, *value.shape[1:]) for result in op.outs)

    readers = graph.readers[value]
    is_wide = len(value.shape) > 1 and 1 < value.shape[0] < value.shape[1]
    return is_wide and bool(readers) and all(op and takes_one(op) for op in readers)
