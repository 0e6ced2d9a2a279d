"""A jaxpr as a flat list of ops, with the calls in it inlined."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from keras_accum.backend.jax.graph import parameters
from keras_accum.backend.jax.graph.forms import Along, Cut, Form

# The parameter that holds the jaxpr of each kind of call. Gradients have been taken by now.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "composite": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "eval_jaxpr": "call_jaxpr",
    "xla_metadata_call": "jaxpr",
}
BARRIER = "optimization_barrier"
# Where the gradient of cuDNN's LSTM takes the workspace that the forward pass has filled.
_WORKSPACE = 8

# JAX's records of where the calls around an op were made, outermost first, and then the op itself.
Sources = tuple[Any, ...]


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """One tensor of the trace.

    Attributes:
        op: What makes it. An input and a constant have none.
        rows: Where its rows seem to lie. This guess only chooses among right cuts.
        is_pair: Whether it seems to have a second axis of rows.
    """

    aval: jax.core.ShapedArray
    op: "Op | None" = None
    constant: jax.Array = None
    rows: Along | None = None
    is_pair: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.aval.dtype.itemsize if hasattr(self.aval, "dtype") else 0

    @property
    def form(self) -> Form:
        """The form in which its op gives it."""
        op = self.op
        return op.cut.forms[op.values.index(self, len(op.ins))] if op and op.cut else None


class Op:
    """One primitive of the trace.

    Attributes:
        is_understood: Whether the rules know all of its parameters.
        may_be_cut: Whether it also has no effects, and no rule has failed on it.
        cut: How it runs on each micro-batch, if it does.
        bodies: The graphs within a `cond` or a loop, once rows have been followed into them.
    """

    device = ""

    def __init__(
        self, equation: JaxprEqn, ins: Sequence[Value], sources: Sources, name: str = ""
    ) -> None:
        self.equation, self.params, self.sources = equation, equation.params, sources
        self.name: str = name or equation.primitive.name
        self.has_effects = bool(equation.effects) and not name
        self.is_understood = bool(name) or parameters.are_known(self.name, self.params)
        self.may_be_cut = self.is_understood and not self.has_effects
        made = ins if name == BARRIER else equation.outvars
        self.ins, self.outs = list(ins), [Value(each.aval, self) for each in made]
        self.cut: Cut | None = None
        self.bodies: Sequence[Graph] = ()

    @property
    def values(self) -> list[Value]:
        """Its inputs and then its results, as a `Cut` lists their forms."""
        return self.ins + self.outs

    def inner_graphs(self) -> list["Graph"]:
        """Returns a new graph for each function among its parameters."""
        leaves = jax.tree.leaves(list(self.params.values()))
        return [Graph(each, self.sources) for each in leaves if hasattr(each, "consts")]

    def bind(self, *args: jax.Array, **changes: object) -> Sequence[jax.Array]:
        """Runs the primitive, with these changes to its parameters."""
        if self.name == BARRIER:
            return lax.optimization_barrier(args)
        primitive, source = self.equation.primitive, self.sources[-1]
        # These name the mesh as it is outside the loops. On Keras's meshes they say nothing.
        if self.name != "sharding_constraint":
            changes |= dict.fromkeys(self.params.keys() & {"sharding", "out_sharding"})
        with source_info_util.user_context(source.traceback, name_stack=source.name_stack):
            results = primitive.bind(*args, **primitive.get_bind_params(self.params | changes))
        return results[: len(self.outs)] if primitive.multiple_results else [results]


class _LstmGradient(Op):
    """The gradient of cuDNN's LSTM. It fills its own workspace, because that one cannot be cut.

    XLA merges this forward pass with the first one wherever both lie in the same loop.
    """

    def __init__(self, equation: JaxprEqn, ins: Sequence[Value], sources: Sources) -> None:
        super().__init__(equation, [*ins[:_WORKSPACE], *ins[_WORKSPACE + 1 :]], sources)
        forward = ins[_WORKSPACE].op
        assert forward
        self._forward = forward.equation

    def bind(self, *args: jax.Array, **changes: object) -> Sequence[jax.Array]:
        *_, workspace = self._forward.primitive.bind(*args[3:7], args[-1], **self._forward.params)
        return super().bind(*args[:_WORKSPACE], workspace, *args[_WORKSPACE:], **changes)


class Graph:
    """The ops that a closed jaxpr's results and effects need, in order.

    Attributes:
        with_own_gradient: The calls that were inlined and had a rule of their own for gradients.
    """

    def __init__(self, closed: ClosedJaxpr, sources: Sources = ()) -> None:
        self.ops: list[Op] = []
        self.with_own_gradient: list[Op] = []
        self.ins = [Value(variable.aval) for variable in closed.jaxpr.invars]
        self.keep_only(self._inline(closed, self.ins, sources))

    def keep_only(self, results: list[Value]) -> None:
        """Makes these its results, and drops the ops that neither they nor an effect need."""
        self.outs, live, needed = results, set(results), []
        for op in reversed(self.ops):
            if op.has_effects or live.intersection(op.outs):
                live.update(op.ins)
                needed.append(op)
                if op.name == "rnn_fwd" and op.outs[-1] not in live:
                    op.outs.pop()
        self.ops = needed[::-1]

    @functools.cached_property
    def readers(self) -> dict[Value, list[Op | None]]:
        """The ops that read each value, once for each use. None stands for the graph's caller."""
        readers = collections.defaultdict(list)
        for op, values in (*((op, op.ins) for op in self.ops), (None, self.outs)):
            for value in values:
                readers[value].append(op)
        return readers

    def derived_from(self, values: Iterable[Value]) -> set[Value]:
        """Returns these values, together with all that its ops compute from any of them."""
        derived = set(values)
        for op in self.ops:
            derived.update(op.outs if derived.intersection(op.ins) else ())
        return derived

    def all_ops(self) -> Iterable[Op]:
        for op in self.ops:
            yield op
            for body in op.bodies:
                yield from body.all_ops()

    def _inline(self, closed: ClosedJaxpr, ins: Sequence[Value], outer: Sources) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip(jaxpr.invars, ins, strict=True))
        for variable, constant in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            known[variable] = Value(variable.aval, constant=constant)

        def read(atom: Literal | Var) -> Value:
            return Value(atom.aval, constant=atom.val) if isinstance(atom, Literal) else known[atom]

        for equation in jaxpr.eqns:
            args, sources = list(map(read, equation.invars)), (*outer, equation.source_info)
            known.update(zip(equation.outvars, self._add(equation, args, sources), strict=True))
        return list(map(read, jaxpr.outvars))

    def _add(self, equation: JaxprEqn, args: list[Value], sources: Sources) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name == BARRIER or (params.get("differentiated") and params.get("prevent_cse")):
            # One for each input, since only some have rows. Those are joined again later.
            barriers = [Op(equation, [arg], sources, BARRIER) for arg in args]
            self.ops += barriers
            args = [barrier.outs[0] for barrier in barriers]
        if name in (BARRIER, "reshard"):
            return args
        if name in ("custom_jvp_call", "custom_vjp_call"):
            self.with_own_gradient.append(Op(equation, args, sources))
        if call := _as_call(equation, args):
            return self._inline(*call, sources)
        source = args[_WORKSPACE].op if name == "rnn_bwd" and not params.get("dropout") else None
        kind = _LstmGradient if source and source.name == "rnn_fwd" else Op
        self.ops.append(op := kind(equation, args, sources))
        return op.outs


def _as_call(equation: JaxprEqn, args: list[Value]) -> tuple[ClosedJaxpr, list[Value]] | None:
    """Returns a jaxpr and its arguments, if the equation does no more than to call one."""
    name, params = equation.primitive.name, equation.params
    if _CALLS.get(name) in params:
        return params[_CALLS[name]], args
    if name == "call_hi_primitive":  # It stands for other primitives, as `searchsorted` does.
        call = jax.jit(lambda *arrays: equation.primitive.bind(*arrays, **params))
        return call.trace(*(arg.aval for arg in args)).lojax.jaxpr, args
    if name == "custom_linear_solve":
        lengths = params["const_lengths"]
        first = lengths.matvec + lengths.vecmat
        return params["jaxprs"].solve, args[first : first + lengths.solve] + args[sum(lengths) :]
    if platforms := params.get("branches_platforms"):
        # The last branch is the default. JAX's names for kinds of GPU are not the backend's.
        present = {jax.default_backend(), *jax.devices()[0].client.platform_version.split()}
        present |= {"cuda"} if "gpu" in present and "rocm" not in present else set()
        fitting = (i for i, names in enumerate(platforms) if present.intersection(names or ()))
        return params["branches"][next(fitting, -1)], args[1:]
    return None
