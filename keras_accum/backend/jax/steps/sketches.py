"""Traces functions of a batch to learn something about them, and runs nothing."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import keras
import numpy as np
from jax.extend.core import ClosedJaxpr

from keras_accum._support import batches
from keras_accum._support.aliases import Data, Step
from keras_accum.backend import protocol
from keras_accum.backend.jax import devices, findings
from keras_accum.backend.jax.graph.ops import Graph, Op, Value
from keras_accum.backend.jax.steps import state as states
from keras_accum.backend.protocol import Sketch, Untraceable
from keras_accum.plan.outline import Outline, Role, Term

# For each role, the primitives that have it and those of their inputs that matter.
_TABLE = {
    "convert_element_type broadcast_in_dim slice squeeze transpose split unstack name copy": (
        Role.MOVE,
        slice(1),
    ),
    "dynamic_slice stop_gradient optimization_barrier": (Role.MOVE, slice(1)),
    "concatenate stack max min clamp": (Role.MOVE, slice(None)),
    "select_n": (Role.MOVE, slice(1, None)),
    "reshape": (Role.RESHAPE, slice(1)),
    "add sub": (Role.ADD, slice(None)),
    "mul": (Role.MULTIPLY, slice(None)),
    "div": (Role.DIVIDE, slice(None)),
    "random_bits": (Role.NOISE, slice(0)),
}
_ROLES = {name: entry for names, entry in _TABLE.items() for name in names.split()}


def described(leaf: Data, rows: object = None) -> jax.ShapeDtypeStruct:
    """Returns an array's shape and its type on the device. `rows` replaces its first length."""
    dtype = jax.eval_shape(lambda: devices.as_array(np.zeros((), leaf.dtype))).dtype
    shape = leaf.shape if rows is None or not leaf.shape else (rows, *leaf.shape[1:])
    return jax.ShapeDtypeStruct(shape, dtype)


class Traced(NamedTuple):
    jaxpr: ClosedJaxpr
    results: Data


def trace(model: keras.Model, step: Step, data: Data) -> Traced | Untraceable:
    """Traces the step as a `pure` function of all the model's state."""
    variables = states.flat(states.variables_of(model))
    values = [jax.ShapeDtypeStruct(variable.shape, variable.dtype) for variable in variables]
    make = jax.make_jaxpr(states.pure(variables, step), return_shape=True)
    made = protocol.traced(lambda: make(values, data), findings.place_of_error)
    return made if isinstance(made, Untraceable) else Traced(made[0], made[1][0])


def sketch(model: keras.Model, step: Step, piece: Data, copies: int = 1) -> Sketch | Untraceable:
    # A single row of targets is a bag's own. Any other single row is shared by all.
    targets = set(map(id, batches.tensors_in(keras.utils.unpack_x_y_sample_weight(piece)[1:])))
    is_shared = iter(batches.shared_inputs([piece]))

    def stacked(leaf: Data) -> jax.ShapeDtypeStruct:
        has_rows = (not next(is_shared) or id(leaf) in targets) and leaf.shape
        return described(leaf, leaf.shape[0] * copies if has_rows else None)

    if isinstance(traced := trace(model, step, batches.map_tensors(stacked, piece)), Untraceable):
        return traced
    closed, results = traced.jaxpr, traced.results
    return Sketch(results, lambda: outline_of(Graph(closed), len(jax.tree.leaves(piece))))


def outline_of(graph: Graph, inputs: int) -> Outline:
    """Returns the outline of a graph whose last so many `inputs` are the batch's tensors."""
    terms: list[Term] = []
    given = [Term(Role.INPUT, (), value.shape) for value in graph.ins[len(graph.ins) - inputs :]]
    return Outline(terms, _visit(graph, given, terms))


def _visit(graph: Graph, arguments: Sequence[Term], terms: list[Term]) -> list[Term]:
    """Adds the graph's ops to `terms`, and returns its results. `arguments` are its last inputs."""
    known = dict(zip(graph.ins[::-1], arguments[::-1], strict=False))

    def read(value: Value) -> Term:
        is_number = not value.shape and not isinstance(
            value.constant, jax.core.Tracer | jax.Ref | None
        )
        number = float(value.constant) if is_number and _is_real(value) else None
        return known.get(value) or Term(Role.OTHER, (), value.shape, number=number)

    for op in graph.ops:
        if not any("transpose(" in str(source.name_stack) for source in op.sources):
            inputs = list(map(read, op.ins))
            for body in op.inner_graphs():
                _visit(body, inputs, terms)
            known.update({value: _term(op, value, inputs) for value in op.outs})
            terms += map(known.__getitem__, op.outs)
    return list(map(read, graph.outs))


def _is_real(value: Value) -> bool:
    return any(jax.numpy.issubdtype(value.aval.dtype, kind) for kind in (np.floating, np.integer))


def _term(op: Op, value: Value, inputs: list[Term]) -> Term:
    make = functools.partial(
        Term, shape=value.shape, place=functools.partial(findings.place_of, op)
    )
    if op.name in _ROLES:
        role, used = _ROLES[op.name]
        return make(role, inputs[used])
    if op.name == "reduce_sum" and 0 in op.params["axes"]:
        return make(Role.SUM, inputs)
    if op.name == "reduce_sum":
        return make(Role.SUM_IN_ROW, inputs, length=op.ins[0].size // max(value.size, 1))
    if op.name == "gather" or op.name.startswith("scatter"):
        _, _, addressed, paired, _ = op.params["dimension_numbers"]
        if addressed and not paired:  # Or each row reads from its own entries.
            return make(Role.PICK, [inputs[1], *inputs], length=op.ins[0].shape[addressed[0]])
    if op.name == "eq":  # As in `one_hot`.
        for indices, positions in (inputs, inputs[::-1]):
            if positions.source.length and positions.source.role is Role.OTHER:
                return make(Role.PICK, [indices], length=positions.source.length)
    length = value.shape[op.params["dimension"]] if op.name == "iota" else None
    return make(Role.OTHER, inputs, length=length)
