"""Runs one loop of a plan. Each device goes through its own rows, and they exchange at its end."""

import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from keras_accum._support.aliases import Data, Run
from keras_accum.backend.jax import devices
from keras_accum.backend.jax.classify.lowering import Lowered, Meet, Take, run_nodes
from keras_accum.backend.jax.graph.forms import Along, Combined, Cutting, Form, MicroBatch
from keras_accum.backend.jax.graph.ops import Value
from keras_accum.plan.nodes import Kind, Loop, Node, Port

# A sum with fewer entries is not worth the ops that clear a buffer.
_WORTH_A_BUFFER = 2**14
_ADD: dict[Combined, Callable[[jax.Array, jax.Array], jax.Array]] = {
    Combined.SUM: jnp.add,
    Combined.PRODUCT: jnp.multiply,
    Combined.MAX: jnp.maximum,
    Combined.MIN: jnp.minimum,
    Combined.POOLED: lambda *parts: Combined.POOLED.value(jnp.stack(parts)),
}


# Calls a loop's body on a micro-batch's slices, and on what all micro-batches share.
RunBody = Callable[[Run, Sequence[jax.Array], Sequence[jax.Array]], Sequence[jax.Array]]


class _OnHost(NamedTuple):
    """A kept tensor in host memory, micro-batch by micro-batch.

    A scan stacks the parts as its results, and a later one takes them as its inputs. That is the
    form in which XLA moves one part at a time, as it does for `jax.checkpoint`.

    Attributes:
        stacked: The parts of all micro-batches of the usual size.
        last: The part of a shorter last micro-batch, or None if there is none.
    """

    stacked: jax.Array
    last: jax.Array | None


def _taken(rows: Sequence[Node]) -> dict[Port, Port]:
    """Returns the results that are only slices of a whole from outside the loop, with that."""
    slices = (n for n in rows if isinstance(n.action, Take) and isinstance(n.action.form, Along))
    return {Port(n): n.inputs[0] for n in slices if n.inputs[0].node.kind is not Kind.ROW}


def _to_run(rows: Sequence[Node], given: Collection[Port]) -> tuple[list[Node], list[Port]]:
    """Returns the row ops whose results are not given, and what they take from outside the loop."""
    ops = [node for node in rows if Port(node) not in given or node.outputs > 1]
    inputs = (port for node in ops for port in node.inputs)
    return ops, list(dict.fromkeys(port for port in inputs if port.node.kind is not Kind.ROW))


class Scan:
    """One loop, with the tensors that go in and out of it."""

    def __init__(
        self,
        loop: Loop,
        lowered: Lowered,
        cutting: Cutting,
        run_body: RunBody,
        on_host: Collection[Port],
    ) -> None:
        self.cutting, self.meaning, self.run_body = cutting, lowered.meaning, run_body
        self.mesh_axis = devices.batch_axis() if cutting.devices > 1 else None
        self.from_host = [port for port in loop.reads if port in on_host]
        self.to_host = [port for port in loop.keeps if port in on_host]
        rows = [node for node in loop.nodes if node.kind is Kind.ROW]
        # For each tensor of which a micro-batch gets a slice, where the whole is found.
        self.sliced = {port: port for port in loop.reads if port not in on_host} | _taken(rows)
        self.ops, self.shared = _to_run(rows, {*self.sliced, *self.from_host})
        # For each result on the device, the tensor that it is made of, and its form.
        self.results = {p: (p, self.meaning[p][1]) for p in loop.keeps if p not in on_host}
        self.overwrites = self._overwrites([port for port in loop.frees if port not in on_host])
        for node in loop.meets:
            assert isinstance(node.action, Meet)
            self.results[Port(node)] = node.inputs[0], node.action.form
        # The sums that start from a buffer, and after the run all of them.
        self.totals: dict[Port, jax.Array] = {}

    def _overwrites(self, freed: Sequence[Port]) -> dict[Port, Port]:
        """Pairs kept tensors with ones that no later loop reads, to overwrite those as they go."""
        pairs: dict[Port, Port] = {}
        for port, (_, form) in self.results.items():
            if len(self._local(form).segments) == 1:
                alike = (old for old in freed if self._layout(old) == self._layout(port))
                if old := next((old for old in alike if old not in pairs.values()), None):
                    pairs[port] = old
        return pairs

    def _layout(self, port: Port) -> Hashable:
        value, form = self.meaning[port]
        return value.shape, value.aval.dtype, form

    def take_buffers(self, free: dict[int, jax.Array]) -> dict[Port, int]:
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

    def run(self, known: dict[Port, jax.Array | _OnHost], zero: jax.Array) -> jax.Array:
        """Adds the results to what is `known`.

        It takes and returns a zero that XLA cannot foresee. Otherwise XLA would make the buffers
        of all loops before the first one, and reuse none of them.
        """
        forms = [self.meaning[port][1] for port in self.sliced]
        wholes = [jnp.asarray(known[port]) for port in self.sliced.values()]
        arranged = list(map(self._by_device, wholes, forms))
        waiting = [known[port] for port in self.from_host]
        on_device, outs = self._on_device, [form for _, form in self.results.values()]
        if self.mesh_axis:
            specs = [[*map(self._spec, forms)], jax.P(self.mesh_axis), jax.P(), jax.P()]
            results = [*map(self._spec, outs)], jax.P(self.mesh_axis), jax.P()
            on_device = devices.on_each(on_device, [self.mesh_axis], specs, results)
        totals, kept, zero = on_device(arranged, waiting, [known[p] for p in self.shared], zero)
        known.update(zip(self.to_host, kept, strict=True))
        for port, form, total in zip(self.results, outs, totals, strict=True):
            if isinstance(form, Combined):
                self.totals[port] = total = form.value(total) if self.mesh_axis else total
                known[port] = total.astype(self.meaning[port][0].aval.dtype)
            else:
                known[port] = self._by_device(total, form, undo=True)
        return zero

    def _spec(self, form: Form) -> jax.sharding.PartitionSpec:
        """Returns how the devices share a tensor. Their totals lie along a new first axis."""
        return jax.P(*[None] * getattr(form, "axis", 0), self.mesh_axis)

    def _by_device(self, whole: jax.Array, form: Form, undo: bool = False) -> jax.Array:
        """Brings each device's shares of several segments together, or takes them apart again."""
        assert isinstance(form, Along)
        count = self.cutting.devices
        if count == 1 or len(form.segments) == 1:
            return whole
        order = np.concatenate([MicroBatch(i, 1, count).positions(form) for i in range(count)])
        return jnp.take(whole, np.argsort(order) if undo else order, form.axis, mode="clip")

    # What one device does with its own share

    def _on_device(
        self,
        arranged: Sequence[jax.Array],
        waiting: Sequence[_OnHost],
        shared: Sequence[jax.Array],
        zero: jax.Array,
    ) -> tuple[list[jax.Array], list[_OnHost], jax.Array]:
        size, units = self.cutting.size, self.cutting.units // self.cutting.devices
        shares = dict(zip(self.sliced, arranged, strict=True))

        def step(carry: Data, from_host: Sequence[jax.Array]) -> tuple[Data, Data]:
            start, totals, ahead = carry
            part = MicroBatch(start, size, units)
            totals, to_host = self._add_part(part, shares, ahead, from_host, shared, totals)
            start = jnp.minimum(start + size, units)
            return (start, totals, self._read_ahead(totals, part._replace(start=start))), to_host

        count, left = divmod(units, size)
        started = self.totals | {new: shares[old] for new, old in self.overwrites.items()}
        totals = [
            started[port] if port in started else self._empty(self.meaning[port][0], form, zero)
            for port, (_, form) in self.results.items()
        ]
        carry = zero, totals, self._read_ahead(totals, MicroBatch(zero, size, units))
        (done, totals, ahead), stacked = lax.scan(step, carry, [w.stacked for w in waiting], count)
        last: Sequence[jax.Array | None] = [None] * len(stacked)
        if left:
            # It starts where the loop says that it has ended, so that it reuses the loop's memory.
            part, ahead = MicroBatch(done, left, units), self._last_rows(ahead, left)
            from_host = [each.last for each in waiting]
            totals, last = self._add_part(part, shares, ahead, from_host, shared, totals)
        if self.mesh_axis:
            pairs = zip(totals, self.results.values(), strict=True)
            totals = [t[None] if isinstance(form, Combined) else t for t, (_, form) in pairs]
        return totals, list(map(_OnHost, stacked, last)), done - count * size

    def _add_part(
        self,
        part: MicroBatch,
        shares: Mapping[Port, jax.Array],
        ahead: Sequence[jax.Array],
        from_host: Sequence[jax.Array],
        shared: Sequence[jax.Array],
        totals: Sequence[jax.Array],
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """Runs one micro-batch. Returns the totals with it, and its parts for the host."""
        read = dict(zip(self.overwrites.values(), ahead, strict=True))
        slices = [read[p] if p in read else self._take(part, p, t) for p, t in shares.items()]
        slices += [jax.device_put(array, jax.memory.Space.Device) for array in from_host]
        first = lax.axis_index(self.mesh_axis) * part.units if self.mesh_axis else 0
        body = functools.partial(self._body, part.size)
        results = self.run_body(body, slices, [first + part.start, *shared])
        forms, on_host = [form for _, form in self.results.values()], results[len(totals) :]
        added = [
            _ADD[form](total, jnp.asarray(result, total.dtype))
            if isinstance(form, Combined)
            else part.put(total, result, self._local(form))
            for total, result, form in zip(totals, results, forms, strict=False)
        ]
        return added, [jax.device_put(array, jax.memory.Space.Host) for array in on_host]

    def _body(
        self, size: int, slices: Sequence[jax.Array], given: Sequence[jax.Array]
    ) -> list[jax.Array]:
        start, *shared = given
        ports = [*self.sliced, *self.from_host, *self.shared]
        known = dict(zip(ports, [*slices, *shared], strict=True))
        run_nodes(self.ops, known, (), MicroBatch(start, size, self.cutting.units, self.mesh_axis))
        results = [port for port, _ in self.results.values()]
        return [known[port] for port in (*results, *self.to_host)]

    def _take(self, part: MicroBatch, port: Port, share: jax.Array) -> jax.Array:
        return part.take(share, self._local(self.meaning[port][1]))

    def _read_ahead(self, totals: Sequence[jax.Array], part: MicroBatch) -> list[jax.Array]:
        """Reads this part from each buffer that the loop overwrites.

        XLA writes into a buffer in place only if each read of it follows from a write.
        """
        buffers = dict(zip(self.results, totals, strict=True))
        return [self._take(part, old, buffers[new]) for new, old in self.overwrites.items()]

    def _last_rows(self, ahead: Sequence[jax.Array], left: int) -> list[jax.Array]:
        """Returns the last `left` rows of what was read ahead, since that read was moved back."""
        tail = MicroBatch(self.cutting.size - left, left, self.cutting.size)
        axes = (self._local(self.meaning[port][1]).axis for port in self.overwrites.values())
        return [tail.take(t, Along(a, (t.shape[a],))) for t, a in zip(ahead, axes, strict=True)]

    def _local(self, form: Form) -> Along:
        """Returns the form that a tensor has within one device's share."""
        assert isinstance(form, Along)
        return Along(form.axis, tuple(n // self.cutting.devices for n in form.segments))

    def _empty(self, value: Value, form: Form, zero: jax.Array) -> jax.Array:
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
        ends: tuple[float, float] = (-jnp.inf, jnp.inf) if is_float else (False, True)
        if jnp.issubdtype(dtype, jnp.integer):
            ends = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
        return jnp.full(value.shape, np.array(ends[form is Combined.MIN], dtype))


def _sum_type(dtype: np.dtype) -> np.dtype:
    """Sums of 16 bits are made in 32."""
    return jnp.promote_types(dtype, "float32") if jnp.issubdtype(dtype, jnp.inexact) else dtype
