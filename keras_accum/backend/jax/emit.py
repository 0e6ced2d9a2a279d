"""Runs a plan's loops. Each device goes through its own rows, and they exchange at a loop's end."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from keras_accum._support.aliases import Tensor
from keras_accum.backend.jax import devices
from keras_accum.backend.jax.classify.lowering import Lowered, Meet, Take, run_nodes
from keras_accum.backend.jax.graph.forms import Along, Combined, Cutting, Form, Part
from keras_accum.backend.jax.graph.ops import Value
from keras_accum.plan.nodes import Kind, Loop, Node, Port

# A sum with fewer entries is not worth the ops that clear a buffer.
_WORTH_A_BUFFER = 2**14
_ADD: dict[Combined, Callable[[Tensor, Tensor], Tensor]] = {
    Combined.SUM: jnp.add,
    Combined.PRODUCT: jnp.multiply,
    Combined.MAX: jnp.maximum,
    Combined.MIN: jnp.minimum,
    Combined.POOLED: lambda *parts: Combined.POOLED.value(jnp.stack(parts)),
}


@dataclasses.dataclass(eq=False)
class Program:
    """A checked plan. Calling it on a graph's inputs gives that graph's results."""

    lowered: Lowered
    cutting: Cutting
    loops: Sequence[Loop]
    rest: Sequence[Node]

    def __call__(self, *args: Tensor, idle: Mapping[int, int] | None = None) -> list[Tensor]:
        """`idle` has inputs that are zeros and only passed on, each with the result that it is.

        Totals are added up in those, to save one copy of the weights.
        """
        known: dict[Port, Tensor] = {}
        free = {result: args[given] for given, result in (idle or {}).items()}
        used: dict[int, Tensor] = {}
        done = jnp.int32(0)
        for loop in self.loops:
            run_nodes(loop.before, known, args, None)
            own = _Pass(self, loop)
            buffers = own.take_buffers(free)
            done = own.run(known, done)
            used.update({result: own.totals[port] for port, result in buffers.items()})
        run_nodes(self.rest, known, args, None)
        return _cleared([known[port] for port in self.lowered.results], used, idle or {})


def _cleared(results: list[Tensor], used: Mapping[int, Tensor], idle: Mapping[int, int]) -> Any:
    """Turns totals into zeros again. XLA does so in place only after all that reads them."""
    others = [own for i, own in enumerate(results) if i not in idle.values()]
    arrays = (own for own in others if np.size(own) > 1 and jnp.issubdtype(own.dtype, jnp.floating))
    if used:
        never = lax.optimization_barrier(False) & (sum(a[(0,) * a.ndim] for a in arrays) > 0)
        for i, total in used.items():
            results[i] = jnp.where(never, total.reshape(results[i].shape), 0)
    return results


class _Pass:
    """One loop, with the tensors that go in and out of it."""

    def __init__(self, program: Program, loop: Loop) -> None:
        self.cutting, self.meaning = program.cutting, program.lowered.meaning
        self.mesh_axis = devices.batch_axis() if self.cutting.devices > 1 else None
        rows = [node for node in loop.nodes if node.kind is Kind.ROW]
        # For each tensor of which a micro-batch gets a slice, where the whole is found.
        self.sliced = {port: port for port in loop.reads}
        for node in rows:
            is_slice = isinstance(node.action, Take) and isinstance(node.action.form, Along)
            if is_slice and node.inputs[0].node.kind is not Kind.ROW:
                self.sliced[Port(node)] = node.inputs[0]
        self.ops = [node for node in rows if Port(node) not in self.sliced or node.outputs > 1]
        needed = (port for node in self.ops for port in node.inputs)
        self.shared = list(dict.fromkeys(p for p in needed if p.node.kind is not Kind.ROW))
        # For each result, the tensor that it is made of, and its form.
        self.results = {port: (port, self.meaning[port][1]) for port in loop.keeps}
        # The sums that start from a buffer, and after the run all of them.
        self.totals: dict[Port, Tensor] = {}
        for node in loop.meets:
            assert isinstance(node.action, Meet)
            self.results[Port(node)] = node.inputs[0], node.action.form

    def take_buffers(self, free: dict[int, Tensor]) -> dict[Port, int]:
        """Starts large sums from arrays of zeros, which it takes out of `free`."""
        taken = {}
        for port, (_, form) in self.results.items():
            aval = self.meaning[port][0].aval
            if form is Combined.SUM and aval.size >= _WORTH_A_BUFFER:
                wanted = aval.size, _sum_type(aval.dtype)
                key = next((k for k, own in free.items() if (own.size, own.dtype) == wanted), None)
                if key is not None:
                    taken[port], self.totals[port] = key, free.pop(key).reshape(aval.shape)
        return taken

    def run(self, known: dict[Port, Tensor], done: Tensor) -> Tensor:
        """Adds the results to what is `known`. `done` is a number that the last loop has given."""
        forms = [self.meaning[port][1] for port in self.sliced]
        wholes = [jnp.asarray(known[port]) for port in self.sliced.values()]
        own = [self._by_device(*pair) for pair in zip(wholes, forms, strict=True)]
        on_device, outs = self._on_device, [form for _, form in self.results.values()]
        if self.mesh_axis:
            specs = [[*map(self._spec, forms)], jax.P(), jax.P()]
            results = [*map(self._spec, outs)], jax.P()
            on_device = devices.on_each(on_device, [self.mesh_axis], specs, results)
        totals, done = on_device(own, [known[port] for port in self.shared], done)
        for port, form, total in zip(self.results, outs, totals, strict=True):
            if isinstance(form, Combined):
                self.totals[port] = total = form.value(total) if self.mesh_axis else total
                known[port] = total.astype(self.meaning[port][0].aval.dtype)
            else:
                known[port] = self._by_device(total, form, undo=True)
        return done

    def _spec(self, form: Form) -> Any:
        """Each device's total is returned along a new first axis."""
        return jax.P(*[None] * getattr(form, "axis", 0), self.mesh_axis)

    def _by_device(self, whole: Tensor, form: Form, undo: bool = False) -> Tensor:
        """Brings each device's shares of several segments together, or takes them apart again."""
        assert isinstance(form, Along)
        count = self.cutting.devices
        if count == 1 or len(form.segments) == 1:
            return whole
        order = np.concatenate([Part(i, 1, count).positions(form) for i in range(count)])
        return jnp.take(whole, np.argsort(order) if undo else order, form.axis, mode="clip")

    def _on_device(self, own: Sequence[Tensor], shared: Sequence[Tensor], done: Tensor) -> Any:
        cutting, units = self.cutting, self.cutting.units // self.cutting.devices
        first = lax.axis_index(self.mesh_axis) * units if self.mesh_axis else 0

        def add_part(start: Tensor, size: int, totals: Sequence[Tensor]) -> list[Tensor]:
            local, known = Part(start, size, units), dict(zip(self.shared, shared, strict=True))
            for port, share in zip(self.sliced, own, strict=True):
                known[port] = local.take(share, self._local(self.meaning[port][1]))
            run_nodes(self.ops, known, (), Part(first + start, size, cutting.units, self.mesh_axis))
            return [
                _ADD[form](total, jnp.asarray(known[port], total.dtype))
                if isinstance(form, Combined)
                else local.put(total, known[port], self._local(form))
                for total, (port, form) in zip(totals, self.results.values(), strict=True)
            ]

        def step(carry: Any, _: None) -> Any:
            return (carry[0] + cutting.size, add_part(carry[0], cutting.size, carry[1])), None

        count, left = divmod(units, cutting.size)
        totals = [
            self.totals[port]
            if port in self.totals
            else self._empty(self.meaning[port][0], form, done)
            for port, (_, form) in self.results.items()
        ]
        (done, totals), _ = lax.scan(step, (jnp.int32(0), totals), length=count)
        if left:
            # It starts where the loop says that it has ended, so that it reuses the loop's memory.
            totals = add_part(done, left, totals)
        if self.mesh_axis:
            pairs = zip(totals, self.results.values(), strict=True)
            totals = [t[None] if isinstance(form, Combined) else t for t, (_, form) in pairs]
        return totals, done

    def _local(self, form: Form) -> Along:
        """Returns the form that a tensor has within one device's share."""
        assert isinstance(form, Along)
        return Along(form.axis, tuple(n // self.cutting.devices for n in form.segments))

    def _empty(self, value: Value, form: Form, done: Tensor) -> Tensor:
        """Returns what a total starts from."""
        dtype = value.aval.dtype
        if isinstance(form, Along):
            shape = Part(0, 1, self.cutting.devices).shape(value.shape, form)
            if jnp.issubdtype(dtype, jax.dtypes.prng_key):
                return jnp.zeros(shape, dtype)
            # XLA would make a buffer of zeros before the first loop. This one waits for the last.
            return jnp.full(shape, done.astype(dtype))
        is_float = jnp.issubdtype(dtype, jnp.inexact)
        if form not in (Combined.MAX, Combined.MIN):
            return jnp.full(value.shape, form is Combined.PRODUCT, _sum_type(dtype))
        ends: Any = (-jnp.inf, jnp.inf) if is_float else (False, True)
        if jnp.issubdtype(dtype, jnp.integer):
            ends = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
        return jnp.full(value.shape, np.array(ends[form is Combined.MIN], dtype))


def _sum_type(dtype: Any) -> Any:
    """Sums of 16 bits are made in 32."""
    return jnp.promote_types(dtype, "float32") if jnp.issubdtype(dtype, jnp.inexact) else dtype
