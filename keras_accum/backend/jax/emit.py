"""Runs a plan's loops. Each device goes through its own rows, and they exchange at a loop's end."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from keras_accum._support.aliases import Run, Tensor
from keras_accum.backend.jax import devices
from keras_accum.backend.jax.classify.lowering import Lowered, Meet, Take, run_nodes
from keras_accum.backend.jax.graph.forms import Along, Combined, Cutting, Form, MicroBatch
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
    """A checked plan. Calling it on a graph's inputs gives that graph's results.

    Attributes:
        run_body: Calls a function of a micro-batch's slices, and of what all micro-batches share.
    """

    lowered: Lowered
    cutting: Cutting
    loops: Sequence[Loop]
    rest: Sequence[Node]
    run_body: Callable[[Run, Any, Any], Any] = operator.call

    def __call__(self, *args: Tensor, idle: Mapping[int, int] | None = None) -> list[Tensor]:
        """`idle` has inputs that are zeros and only passed on, each with the result that it is.

        Totals are added up in those, to save one copy of the weights.
        """
        known: dict[Port, Tensor] = {}
        free = {result: args[given] for given, result in (idle or {}).items()}
        used: dict[int, Tensor] = {}
        zero = jnp.int32(0)
        for loop in self.loops:
            run_nodes(loop.before, known, args, None)
            one_pass = _Pass(self, loop)
            buffers = one_pass.take_buffers(free)
            zero = one_pass.run(known, zero)
            used.update({result: one_pass.totals[port] for port, result in buffers.items()})
        run_nodes(self.rest, known, args, None)
        return _cleared([known[port] for port in self.lowered.results], used, idle or {})


def _cleared(results: list[Tensor], used: Mapping[int, Tensor], idle: Mapping[int, int]) -> Any:
    """Turns totals into zeros again. XLA does so in place only after all that reads them."""
    others = [result for i, result in enumerate(results) if i not in idle.values()]
    arrays = (
        result
        for result in others
        if np.size(result) > 1 and jnp.issubdtype(result.dtype, jnp.floating)
    )
    if used:
        never = lax.optimization_barrier(False) & (sum(a[(0,) * a.ndim] for a in arrays) > 0)
        for i, total in used.items():
            results[i] = jnp.where(never, total.reshape(results[i].shape), 0)
    return results


def _slices_a_whole(node: Node) -> bool:
    is_slice = isinstance(node.action, Take) and isinstance(node.action.form, Along)
    return is_slice and node.inputs[0].node.kind is not Kind.ROW


class _Pass:
    """One loop, with the tensors that go in and out of it."""

    def __init__(self, program: Program, loop: Loop) -> None:
        self.cutting, self.meaning = program.cutting, program.lowered.meaning
        self.run_body = program.run_body
        self.mesh_axis = devices.batch_axis() if self.cutting.devices > 1 else None
        rows = [node for node in loop.nodes if node.kind is Kind.ROW]
        # For each tensor of which a micro-batch gets a slice, where the whole is found.
        self.sliced = {port: port for port in loop.reads}
        self.sliced |= {Port(node): node.inputs[0] for node in filter(_slices_a_whole, rows)}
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
        self.overwrites = self._overwrites(loop)

    def _overwrites(self, loop: Loop) -> dict[Port, Port]:
        """Pairs kept tensors with ones that no later loop reads, to overwrite those as they go."""
        pairs: dict[Port, Port] = {}
        for port in loop.keeps:
            if len(self._local(self.meaning[port][1]).segments) == 1:
                alike = (old for old in loop.frees if self._layout(old) == self._layout(port))
                if old := next((old for old in alike if old not in pairs.values()), None):
                    pairs[port] = old
        return pairs

    def _layout(self, port: Port) -> tuple[Any, ...]:
        value, form = self.meaning[port]
        return value.shape, value.aval.dtype, form

    def take_buffers(self, free: dict[int, Tensor]) -> dict[Port, int]:
        """Starts large sums from arrays of zeros, which it takes out of `free`."""
        taken = {}
        for port, (_, form) in self.results.items():
            aval = self.meaning[port][0].aval
            if form is Combined.SUM and aval.size >= _WORTH_A_BUFFER:
                wanted = aval.size, _sum_type(aval.dtype)
                key = next(
                    (k for k, array in free.items() if (array.size, array.dtype) == wanted), None
                )
                if key is not None:
                    taken[port], self.totals[port] = key, free.pop(key).reshape(aval.shape)
        return taken

    def run(self, known: dict[Port, Tensor], zero: Tensor) -> Tensor:
        """Adds the results to what is `known`.

        It takes and returns a zero that XLA cannot foresee. Otherwise XLA would make the buffers
        of all loops before the first one, and reuse none of them.
        """
        forms = [self.meaning[port][1] for port in self.sliced]
        wholes = [jnp.asarray(known[port]) for port in self.sliced.values()]
        arranged = [self._by_device(*pair) for pair in zip(wholes, forms, strict=True)]
        on_device, outs = self._on_device, [form for _, form in self.results.values()]
        if self.mesh_axis:
            specs = [[*map(self._spec, forms)], jax.P(), jax.P()]
            results = [*map(self._spec, outs)], jax.P()
            on_device = devices.on_each(on_device, [self.mesh_axis], specs, results)
        totals, zero = on_device(arranged, [known[port] for port in self.shared], zero)
        for port, form, total in zip(self.results, outs, totals, strict=True):
            if isinstance(form, Combined):
                self.totals[port] = total = form.value(total) if self.mesh_axis else total
                known[port] = total.astype(self.meaning[port][0].aval.dtype)
            else:
                known[port] = self._by_device(total, form, undo=True)
        return zero

    def _spec(self, form: Form) -> jax.sharding.PartitionSpec:
        """Each device's total is returned along a new first axis."""
        return jax.P(*[None] * getattr(form, "axis", 0), self.mesh_axis)

    def _by_device(self, whole: Tensor, form: Form, undo: bool = False) -> Tensor:
        """Brings each device's shares of several segments together, or takes them apart again."""
        assert isinstance(form, Along)
        count = self.cutting.devices
        if count == 1 or len(form.segments) == 1:
            return whole
        order = np.concatenate([MicroBatch(i, 1, count).positions(form) for i in range(count)])
        return jnp.take(whole, np.argsort(order) if undo else order, form.axis, mode="clip")

    def _on_device(self, arranged: Sequence[Tensor], shared: Sequence[Tensor], zero: Tensor) -> Any:
        cutting, units = self.cutting, self.cutting.units // self.cutting.devices
        first = lax.axis_index(self.mesh_axis) * units if self.mesh_axis else 0
        shares, overwritten = (
            dict(zip(self.sliced, arranged, strict=True)),
            self.overwrites.values(),
        )

        def body(size: int, slices: Sequence[Tensor], given: Any) -> list[Tensor]:
            start, *others = given
            known = dict(zip([*self.sliced, *self.shared], [*slices, *others], strict=True))
            run_nodes(self.ops, known, (), MicroBatch(start, size, cutting.units, self.mesh_axis))
            return [known[port] for port, _ in self.results.values()]

        def take(port: Port, whole: Tensor, start: Tensor, size: int = cutting.size) -> Tensor:
            return MicroBatch(start, size, units).take(whole, self._local(self.meaning[port][1]))

        def read_ahead(totals: Sequence[Tensor], start: Tensor) -> list[Tensor]:
            """XLA writes into a buffer in place only if each read of it follows from a write."""
            buffers = dict(zip(self.results, totals, strict=True))
            return [take(old, buffers[new], start) for new, old in self.overwrites.items()]

        def add_part(start: Tensor, size: int, totals: Any, ahead: Any) -> list[Tensor]:
            local, read = MicroBatch(start, size, units), dict(zip(overwritten, ahead, strict=True))
            slices = [read[p] if p in read else take(p, t, start, size) for p, t in shares.items()]
            parts = self.run_body(functools.partial(body, size), slices, [first + start, *shared])
            return [
                _ADD[form](total, jnp.asarray(part, total.dtype))
                if isinstance(form, Combined)
                else local.put(total, part, self._local(form))
                for total, part, (_, form) in zip(totals, parts, self.results.values(), strict=True)
            ]

        def step(carry: Any, _: None) -> Any:
            start, totals, ahead = carry
            totals = add_part(start, cutting.size, totals, ahead)
            start = jnp.minimum(start + cutting.size, units)
            return (start, totals, read_ahead(totals, start)), None

        count, left = divmod(units, cutting.size)
        started = self.totals | {new: shares[old] for new, old in self.overwrites.items()}
        totals = [
            started[port] if port in started else self._empty(self.meaning[port][0], form, zero)
            for port, (_, form) in self.results.items()
        ]
        carry = zero, totals, read_ahead(totals, zero)
        (done, totals, ahead), _ = lax.scan(step, carry, length=count)
        if left:
            # A read past a buffer's end has moved back, so the rows that are left come last in it.
            tail = MicroBatch(cutting.size - left, left, cutting.size)
            axes = (self._local(self.meaning[port][1]).axis for port in overwritten)
            ahead = [
                tail.take(t, Along(a, (t.shape[a],))) for t, a in zip(ahead, axes, strict=True)
            ]
            # It starts where the loop says that it has ended, so that it reuses the loop's memory.
            totals = add_part(done, left, totals, ahead)
        if self.mesh_axis:
            pairs = zip(totals, self.results.values(), strict=True)
            totals = [t[None] if isinstance(form, Combined) else t for t, (_, form) in pairs]
        return totals, done - count * cutting.size

    def _local(self, form: Form) -> Along:
        """Returns the form that a tensor has within one device's share."""
        assert isinstance(form, Along)
        return Along(form.axis, tuple(n // self.cutting.devices for n in form.segments))

    def _empty(self, value: Value, form: Form, zero: Tensor) -> Tensor:
        """Returns what a total starts from."""
        dtype = value.aval.dtype
        if isinstance(form, Along):
            shape = MicroBatch(0, 1, self.cutting.devices).shape(value.shape, form)
            if jnp.issubdtype(dtype, jax.dtypes.prng_key):
                return jnp.zeros(shape, dtype)
            return jnp.full(shape, zero.astype(dtype))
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
