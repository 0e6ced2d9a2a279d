"""A checked plan as a function of arrays: its loops, and what runs once between them."""

import dataclasses
import operator
from collections.abc import Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from keras_accum.backend.jax.classify.lowering import Lowered, run_nodes
from keras_accum.backend.jax.graph.forms import Cutting
from keras_accum.backend.jax.scan import RunBody, Scan
from keras_accum.plan.nodes import Loop, Node, Port


@dataclasses.dataclass(eq=False)
class Program:
    """A checked plan. Calling it on a graph's inputs gives that graph's results.

    Attributes:
        run_body: Calls a function of a micro-batch's slices, and of what all micro-batches share.
        on_host: The kept tensors that wait in host memory between their loops.
    """

    lowered: Lowered
    cutting: Cutting
    loops: Sequence[Loop]
    rest: Sequence[Node]
    run_body: RunBody = operator.call
    on_host: Collection[Port] = ()

    def keep_on_host(self, least: int) -> None:
        """Has the kept tensors of at least so many bytes wait in host memory."""
        values = {port: self.lowered.meaning[port][0] for loop in self.loops for port in loop.keeps}
        self.on_host = {
            port
            for port, value in values.items()
            if value.bytes >= least and not jnp.issubdtype(value.aval.dtype, jax.dtypes.prng_key)
        }

    def __call__(self, *args: jax.Array, idle: Mapping[int, int] | None = None) -> list[jax.Array]:
        """Returns the graph's results for these inputs.

        `idle` maps the inputs that are zeros and only passed on to their results.
        Totals are added up in those, to save one copy of the weights.
        """
        known: dict[Port, jax.Array] = {}
        free = {result: args[given] for given, result in (idle or {}).items()}
        used: dict[int, jax.Array] = {}
        zero = jnp.int32(0)
        for loop in self.loops:
            run_nodes(loop.before, known, args, None)
            scan = Scan(loop, self.lowered, self.cutting, self.run_body, self.on_host)
            buffers = scan.take_buffers(free)
            zero = scan.run(known, zero)
            used.update({result: scan.totals[port] for port, result in buffers.items()})
        run_nodes(self.rest, known, args, None)
        return _cleared([known[port] for port in self.lowered.results], used, idle or {})


def _cleared(
    results: list[jax.Array], used: Mapping[int, jax.Array], idle: Mapping[int, int]
) -> list[jax.Array]:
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
