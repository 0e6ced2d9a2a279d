"""Makes a plan's report, by leading its ops back to the user's layers and lines."""

import dataclasses
import os
import re
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

import jax
import keras

from keras_accum._support import keras_internals
from keras_accum.backend.jax import internals
from keras_accum.backend.jax.classify.lowering import Meet
from keras_accum.backend.jax.graph.forms import Along
from keras_accum.backend.jax.graph.ops import Op, Value
from keras_accum.backend.jax.schedule import Scheduled
from keras_accum.backend.jax.trace import Named
from keras_accum.plan import memory, report
from keras_accum.plan.nodes import Kind, Port
from keras_accum.plan.report import LARGE, Finding, MemoryUse, Place, PlanReport, Reason

LIBRARIES = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (keras, jax))
# XLA computes these anew wherever they are read, if it has their one large input at hand.
_FUSED = ("add", "sub", "mul", "neg", "reshape", "convert_element_type")


def finder(model: keras.Model) -> Callable[..., Finding]:
    """Returns a function that leads an op back to its layer and line."""
    layers = {layer.name for layer in keras_internals.all_layers(model)[1:]}
    # An op's own frames end where its trace began.
    stack = traceback.extract_stack()

    def finding(op: Op, kind: Reason = Reason.WHOLE, size: float = 0) -> Finding:
        place = place_of(op, stack)
        scopes = re.findall(r"[^/()]+", "/".join(str(source.name_stack) for source in op.sources))
        layer = next((scope for scope in reversed(scopes) if scope in layers), None)
        return Finding(op.name, layer, place.file, place.line, int(size), kind)

    return finding


def place_of(op: Op, stack: Sequence[traceback.FrameSummary] = ()) -> Place:
    # JAX reuses the trace of a jitted function, so only the outermost frames are this call's.
    return Place.innermost([*stack, *internals.frames_of(op.sources[0])], LIBRARIES)


def place_of_error(error: Exception) -> Place:
    return Place.of_error(error, LIBRARIES)


def report_on(model: keras.Model, step: Scheduled, named: Mapping[str, Named]) -> PlanReport:
    finding = finder(model)
    whole = (finding(op, size=size) for each in step.all() for op, size in run_whole(each))
    trusted = [
        dataclasses.replace(finding(op, block.kind), op=block.op)
        for op in step.graph.all_ops()
        if op.name == "name" and (block := named.get(op.params["name"])) and block.form
    ]
    loops = [loop for each in step.all() for loop in each.program.loops]
    return PlanReport(
        report.why_loops(loops, lambda ops: finding(ops[0], Reason.MEET))
        or [report.LoopReason("the whole batch at once")],
        report.one_for_each_place(whole),
        list(dict.fromkeys(trusted)),
        None,
        _memory(step, finding),
    )


def _memory(step: Scheduled, finding: Callable[..., Finding]) -> MemoryUse:
    """Guesses at the tensors that grow with the batch. `explain` asks the compiler instead."""
    cutting, at_peak = step.program.cutting, _at_peak(step)
    share = cutting.size / cutting.units
    sizes = [(tensor.size / cutting.devices, tensor.origin) for tensor in _between_loops(step)]
    sizes += [(tensor.size * share, tensor.origin) for tensor in at_peak]
    sizes.sort(key=lambda pair: -pair[0])
    largest = [finding(op, Reason.LARGE, size) for size, op in sizes[: report.NAMED_AT_PEAK] if op]
    growing = sum(tensor.size for tensor in at_peak)
    peak, unsplit = int(sum(size for size, _ in sizes)), int(growing / cutting.devices)
    rows, saving = round(cutting.rows * share), int(unsplit - growing * share)
    return MemoryUse(peak, unsplit, rows, saving, 0, list(dict.fromkeys(largest)))


def run_whole(step: Scheduled, large: int = LARGE) -> Iterator[tuple[Op, int]]:
    """Yields each op that needs a tensor for all rows at once, and that tensor's bytes.

    An op that still runs on micro-batches, or has no rows to wait for, counts only if it is large.
    """
    lowered = step.program.lowered
    for node in lowered.nodes:
        if not isinstance(op := node.origin, Op) or node.kind is Kind.MEET:
            continue
        is_once = node.kind is Kind.ONCE and op not in step.nested
        joined = [lowered.meaning[port][0] for port in filter(_is_joined, node.inputs)]
        # An input is there anyway, so it counts only for an op that runs once.
        with_rows = [value for value in op.values if value.rows] if is_once else []
        joined += filter(step.graph.ins.__contains__, with_rows)
        made = [value for value in with_rows if value.op is op]
        size = max((value.bytes for value in joined + made), default=0)
        if (joined and is_once) or size > large:
            yield op, size


def _is_joined(port: Port) -> bool:
    return isinstance(port.node.action, Meet) and isinstance(port.node.action.form, Along)


def _between_loops(step: Scheduled) -> list[memory.Allocation]:
    """Guesses at the most that the plan has of all rows at once: kept, joined or run whole."""
    program, grows, events = step.program, _growing(step), list[memory.Event]()
    # A loop may restore a tensor that an earlier one has kept, so its key names that loop.
    keys: dict[Port, Hashable] = {}

    def add(reads: Iterable[Port], makes: Iterable[Port]) -> None:
        read, made = [keys.get(port) for port in reads], {}
        for port in makes:
            if (value := program.lowered.meaning[port][0]) in grows:
                keys[port] = port, len(events)
                made[keys[port]] = memory.Allocation(value.bytes, value.op)
        events.append(memory.Event(read, made))

    for nodes, loop in [*((loop.before, loop) for loop in program.loops), (program.rest, None)]:
        for node in nodes:
            add(node.inputs, node.results())
        if loop:
            add(loop.frees, ())  # What the loop keeps takes their place.
            reads = [p for node in loop.nodes for p in node.inputs if p.node.kind is not Kind.ROW]
            reads += [port for port in loop.reads if port not in loop.frees]
            on_device = [port for port in loop.keeps if port not in program.on_host]
            add(reads, [*on_device, *map(Port, loop.meets)])
    return memory.at_peak(events)


def _growing(step: Scheduled) -> set[Value]:
    """Guesses at the tensors that grow with the batch, though their rows may have been mixed."""
    graph, rows = step.graph, step.program.cutting.rows
    of_batch = graph.derived_from(value for value in graph.ins if value.rows)
    weights = {value.shape for value in graph.ins if not value.rows}
    return {
        value
        for op in graph.ops
        for value in op.outs
        if value.rows
        or (value in of_batch and value.shape not in weights and value.size % rows == 0)
    }


def _at_peak(step: Scheduled) -> list[memory.Allocation]:
    """Guesses at the tensors that grow and are alive at the peak of the step as it was traced."""
    grows, events = _growing(step), []
    for op in step.graph.ops:
        sources = {value for value in op.ins if value in grows}
        makes: dict[Hashable, memory.Allocation | Hashable] = {
            v: memory.Allocation(v.bytes, op) for v in op.outs if v in grows
        }
        if op.name in _FUSED and len(sources) == 1:
            makes = dict.fromkeys(makes, *sources)
        events.append(memory.Event(op.ins, makes))
    return memory.at_peak(events)
