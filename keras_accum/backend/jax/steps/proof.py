"""Proves that a function treats each row of a batch by itself, by the classifier's rules.

Those need a number of rows, and in such a trace Python may have used that number. So a second trace
with a symbol in its place shows that it has not.
"""

import functools
import inspect
from collections.abc import Hashable, Iterator, Sequence

import jax
import keras

from keras_accum._support.aliases import Data, Step
from keras_accum._support.iteration import reach
from keras_accum.backend.jax import findings
from keras_accum.backend.jax.classify import control, spreading
from keras_accum.backend.jax.graph.forms import Along, Cutting
from keras_accum.backend.jax.graph.ops import Graph, Op, Value
from keras_accum.backend.jax.steps import sketches
from keras_accum.backend.jax.steps import state as states
from keras_accum.backend.jax.trace import trusting
from keras_accum.backend.protocol import Untraceable
from keras_accum.layers import model_state
from keras_accum.plan.report import Finding, Reason

# A prime, so that no other length is likely to be a multiple of it.
_ROWS = 251
_Obstacles = Iterator[tuple[Op, Reason]]


class RowWiseProof:
    """Proves it for any number of rows, once for each shape that the rows have."""

    needs_shapes = False

    def __init__(self, model: keras.Model, function: Step) -> None:
        self._model, self._function = model, function
        self._proved: set[Hashable] = set()

    def obstacle(self, data: Data) -> Finding | Untraceable | None:
        leaves, structure = jax.tree.flatten(data)
        counts = [leaf.shape[:1] for leaf in leaves]
        is_single = set(counts) <= {(), (1,)}
        # Tensors with equally many rows get the same number, and those that all rows share get 0.
        order = [*dict.fromkeys(n for n in counts if n and (is_single or n != (1,)))]
        groups = tuple(order.index(n) + 1 if n in order else 0 for n in counts)
        key = structure, groups, *((leaf.dtype, leaf.shape[1:]) for leaf in leaves)
        if key not in self._proved and (failure := self._prove(data, groups)):
            return failure
        self._proved.add(key)
        return None

    def _prove(self, data: Data, groups: Sequence[int]) -> Finding | Untraceable | None:
        leaves, structure = jax.tree.flatten(data)
        symbols = jax.export.symbolic_shape(",".join(f"rows{i}" for i in range(max(groups) + 1)))
        cutting = Cutting(_ROWS * max(groups), _ROWS, 1)
        for rows in (symbols, [_ROWS * group for group in range(max(groups) + 1)]):
            pairs = zip(leaves, groups, strict=True)
            given = [
                sketches.described(leaf, rows[group] if group else None) for leaf, group in pairs
            ]
            if isinstance(graph := self._graph(structure.unflatten(given)), Untraceable):
                return graph
            inputs = zip(graph.ins[len(graph.ins) - len(given) :], groups, strict=True)
            for value, group in () if rows is symbols else inputs:
                value.rows = Along(0, value.shape[:1]) if group else None
            obstacles = _counting_rows(graph) if rows is symbols else _mixing_rows(graph, cutting)
            for op, reason in obstacles:
                return findings.finder(self._model)(op, reason)
        return None

    def _graph(self, data: Data) -> Graph | Untraceable:
        """Returns the function's graph, whose results are its own and what it has assigned."""
        model = self._model
        seeds = set(map(id, model_state.seeds(model)))
        others = [v for v in states.flat(states.variables_of(model)) if id(v) not in seeds]

        def with_writes(given: Data) -> Data:
            before = [variable.value for variable in others]
            with trusting(model):
                results = self._function(given)
            return results, [
                v.value for v, old in zip(others, before, strict=True) if v.value is not old
            ]

        if isinstance(traced := sketches.trace(model, with_writes, data), Untraceable):
            return traced
        graph = Graph(traced.jaxpr)
        graph.keep_only(graph.outs[: len(jax.tree.leaves(traced.results))])
        return graph


def _counting_rows(graph: Graph) -> _Obstacles:
    """Yields each op of a symbolic trace whose results or gradients may depend on other rows."""

    def axes_of_rows(value: Value) -> int:
        return sum(map(jax.export.is_symbolic_dim, value.shape))

    for op in graph.with_own_gradient:
        # The gradients that JAX and Keras define are true derivatives, and so linear in each row.
        file = op.params["call_jaxpr"].jaxpr.debug_info.func_filename or ""
        if not file.startswith(findings.LIBRARIES) or file == inspect.getfile(jax.custom_gradient):
            yield op, Reason.OWN_GRADIENT
    for op in graph.ops:
        loses_rows = any(map(axes_of_rows, op.ins)) and not any(map(axes_of_rows, op.outs))
        counts = op.name == "dim_as_value" or jax.export.is_symbolic_dim(op.params.get("length", 0))
        if counts or loses_rows or any(axes_of_rows(value) > 1 for value in op.outs):
            yield op, Reason.MIXES_ROWS
        for body in op.inner_graphs():
            yield from _counting_rows(body)


def _mixing_rows(graph: Graph, cutting: Cutting) -> _Obstacles:
    """Yields each op that may do something else on a batch than on its rows of the large one."""
    spreading.spread(graph, cutting, functools.partial(control.cuts_within, cutting))
    yield from _within(graph)
    for value in graph.outs:
        if value.op and not (isinstance(value.form, Along) and value.form.axis == 0):
            yield value.op, Reason.MIXES_ROWS if value.shape[:1] >= (_ROWS,) else Reason.WRITES


def _within(graph: Graph) -> _Obstacles:
    for op in graph.ops:
        if op.has_effects:
            yield op, Reason.WRITES
        elif op.name == "random_bits" and not (op.cut and _is_fresh(graph, op.ins[0])):
            yield op, Reason.SHARED_NOISE
        elif _mixes_rows(op):
            yield op, Reason.MIXES_ROWS
        for body in op.bodies if op.cut else ():
            yield from _within(body)


def _mixes_rows(op: Op) -> bool:
    """Whether it numbers the rows, combines them, or needs an input in another form than it has."""
    forms = op.cut.forms if op.cut else [None] * len(op.values)
    given = [value.form if value.op else value.rows for value in op.ins]
    is_position = op.name == "iota" and getattr(forms[0], "axis", None) == op.params["dimension"]
    has_meet = not all(isinstance(form, Along | None) for form in forms)
    return is_position or has_meet or given != list(forms[: len(given)])


def _is_fresh(graph: Graph, key: Value) -> bool:
    """Whether a key of random numbers comes from a generator's state, and is no constant."""
    return not reach([key], lambda value: value.op.ins if value.op else ()).isdisjoint(graph.ins)
