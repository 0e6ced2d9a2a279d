"""The private names of TensorFlow. A contract test holds each to its meaning."""

import contextlib
import inspect
import itertools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.distribute import distribute_lib, distribute_utils
from tensorflow.python.eager import context, execute
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import auto_control_deps_utils, ops
from tensorflow.python.ops import control_flow_util_v2, resource_variable_ops, script_ops
from tensorflow.python.saved_model import save_context
from tensorflow.python.util import _pywrap_util_port

from keras_accum._support.aliases import Function

DefaultStrategy = distribute_lib._DefaultDistributionStrategy
_LIFTING_PRIORITY = 50
_copies = itertools.count()


def in_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def uses_onednn() -> bool:
    """Whether a CPU runs oneDNN's kernels. By default that depends on the processor."""
    return _pywrap_util_port.IsMklEnabled()


def set_kernel(definition: tf.compat.v1.NodeDef, label: str) -> None:
    """Has a `NodeDef` ask for one of the several kernels that its op has on a device."""
    definition.attr["_kernel"].s = label.encode()


def with_autograph(function: Function) -> Function:
    """Converts a function as `tf.function` would, so that its errors still lead to its lines."""
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return tf.__internal__.autograph.tf_convert(function, enabled, user_requested=True)


class _NoCopies:
    """A policy for saving variables that equals no other."""

    def _expand_distributed_variables(self) -> bool:
        return False


@contextlib.contextmanager
def tracing_afresh() -> Iterator[None]:
    """Makes distributed variables act as their first copy, and keeps traces from being shared.

    This is the context in which a SavedModel is traced, and it is part of the key to a trace.
    """
    state = save_context._save_context
    outer = dict(vars(state))
    state.enter_save_context(types.SimpleNamespace(experimental_variable_policy=_NoCopies()))
    try:
        yield
    finally:
        vars(state).update(outer)


@contextlib.contextmanager
def without_strategy() -> Iterator[tf.distribute.Strategy]:
    """Hides an open scope from the current graph, and yields the default strategy."""
    mode = distribute_lib._DefaultReplicaThreadMode()
    distribute_lib._push_per_thread_mode(mode)
    try:
        yield mode.strategy
    finally:
        distribute_lib._pop_per_thread_mode()


@contextlib.contextmanager
def without_lifting() -> Iterator[None]:
    """Hides new variables from `tf.function`, which then need not trace a second time."""
    graph = tf.compat.v1.get_default_graph()
    creators = graph._variable_creator_stack
    graph._variable_creator_stack = [entry for entry in creators if entry[0] != _LIFTING_PRIORITY]
    try:
        yield
    finally:
        graph._variable_creator_stack = creators


def replicas_of(strategy: tf.distribute.Strategy) -> int:
    return strategy._extended._num_replicas_in_sync


def container_of(variable: tf.Variable) -> tf.Variable:
    """Returns the distributed variable that this is a copy of, or else the variable itself."""
    return distribute_utils.value_container(variable)


def variable_behind(tensor: tf.Tensor) -> tf.Variable | None:
    """Returns a variable with this handle, or None if the tensor is no variable's handle."""
    if hasattr(tensor, "_distributed_container"):
        return next(v for v in tensor._distributed_container().values if v.handle is tensor)
    data = getattr(tensor, "_handle_data", None) if tensor.dtype == tf.resource else None
    if data is None or not data.shape_and_type:
        return None
    content = data.shape_and_type[0]
    if len(data.shape_and_type) > 1 and content.dtype != tf.variant:
        return None
    return resource_variable_ops.BaseResourceVariable(
        False,
        tf.TensorShape(content.shape),
        tf.as_dtype(content.dtype),
        tensor,
        handle_name="behind",
    )


def before_each_call(closure: Callable[[], tf.Tensor], default: tf.Tensor) -> None:
    """Gives the function that is being traced an input that `closure` makes at each call."""
    graph = tf.compat.v1.get_default_graph()
    while graph.is_control_flow_graph:  # A branch is never called from Python.
        graph = graph.outer_graph
    graph.capture_call_time_value(
        closure, tf.TensorSpec.from_tensor(default), default_value=default
    )


def create_op(
    kind: str,
    inputs: Sequence[tf.Tensor],
    attributes: Mapping[str, tf.compat.v1.AttrValue],
    name: str,
) -> tf.Operation:
    """Makes an op in the current graph from the attributes of a `NodeDef`."""
    graph = tf.compat.v1.get_default_graph()
    return graph._create_op_internal(kind, inputs, name=name, attrs=attributes)


def run_eagerly(op: tf.Operation, arrays: Sequence[np.ndarray]) -> Sequence[tf.Tensor]:
    """Returns what an op of a graph gives for these inputs."""
    attributes = [item for a in op.op_def.attr for item in (a.name, op.get_attr(a.name))]
    with tf.init_scope(), tf.device("CPU:0"):
        inputs = [tf.constant(array, t.dtype) for array, t in zip(arrays, op.inputs, strict=True)]
        kind = op.type.encode()
        return execute.execute(kind, len(op.outputs), inputs, tuple(attributes), context.context())


def run_after(op: tf.Operation, earlier: tf.Operation) -> None:
    op._add_control_input(earlier)


def written_resources(op: tf.Operation) -> list[tf.Tensor]:
    """Returns the handles among an op's inputs that it, or a function of it, may write to."""
    return list(auto_control_deps_utils.get_read_write_resource_inputs(op)[1])


def _function(graph: tf.Graph, name: str) -> Any:
    return graph._get_function(name) or _function(graph.outer_graph, name)


def is_function(op: tf.Operation) -> bool:
    """Whether its type is a function's name, as TensorFlow 1 made its calls."""
    return not hasattr(tf.raw_ops, op.type) and op.graph._is_function(op.type)


def function_graph(op: tf.Operation, name: str, inputs: Sequence[tf.Tensor]) -> tf.Graph:
    """Returns the graph of a function that `op` calls on `inputs`."""
    traced = getattr(_function(op.graph, name), "_cached_graph", None)
    return traced or control_flow_util_v2.get_func_graph(op, [t.shape for t in inputs], name)


def import_function(
    source: tf.Graph, name: str, edit: Callable[[tf.compat.v1.NodeDef], None] | None = None
) -> str:
    """Lets the current graph call a function of `source`, and those that it calls.

    With `edit`, which changes a `NodeDef` in place, they are copies. Returns the name to call.
    """
    function = _function(source, name)
    definition = type(function.cached_definition)()
    definition.CopyFrom(function.cached_definition)
    children = {child.name.decode(): child for child in getattr(function, "children", ())}
    owner = types.SimpleNamespace(_get_function=children.get, outer_graph=source)
    for node in definition.node_def:
        for called in called_functions(node.attr):
            called.name = import_function(owner, called.name, edit)
        if edit:
            edit(node)
    if edit:
        definition.signature.name = name = f"{name}_copy_{next(_copies)}"
        kind = getattr(function, "function_type", None)
        function = atomic_function.from_function_def(definition, kind)
    tf.compat.v1.get_default_graph()._add_function_recursive(function)
    return name


def called_functions(
    attributes: Mapping[str, tf.compat.v1.AttrValue],
) -> list[tf.compat.v1.NameAttrList]:
    """Returns the references to functions among the attributes of a `NodeDef`."""
    values = [attributes[key] for key in sorted(attributes)]
    return [f for value in values for f in (value.func, *value.list.func) if f.name]


def scratch_variable(value: tf.Tensor) -> tf.Tensor:
    """Returns the handle of a variable that holds `value`, and is freed after its last use."""
    name = context.anonymous_name()
    handle = tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=value.shape, shared_name=name)
    with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=handle, value=value)]):
        return tf.identity(handle)


class PythonFunction(NamedTuple):
    function: Function
    is_differentiated: bool
    # If it is the gradient of another, that one's token.
    gradient_of: bytes | None = None
    # If some of the gradients that it takes are sparse, how many tensors each one consists of.
    widths: Sequence[int] = ()


def python_function(token: bytes) -> PythonFunction:
    """Returns the Python code behind a `tf.py_function`."""
    registered = script_ops._py_funcs.get(token.decode())
    if not registered._is_grad_func:
        return PythonFunction(registered._func, registered._support_graph_mode_gradient)
    closure, widths = inspect.getclosurevars(inspect.unwrap(registered._func)).nonlocals, []
    if "in_structure" in closure:  # A wrapper puts the sparse gradients together again.
        given = closure["in_structure"]
        widths = [len(tf.nest.flatten(gradient, expand_composites=True)) for gradient in given]
        closure = inspect.getclosurevars(inspect.unwrap(closure["func"])).nonlocals
    return PythonFunction(
        registered._func, registered._support_graph_mode_gradient, closure["token"], widths
    )


def custom_gradient_of(op: tf.Operation) -> Function | None:
    """Returns the function that gives the op's gradient, if that is not the usual one."""
    if "_gradient_op_type" not in op.node_def.attr:
        return None
    function = ops.get_gradient_function(op)
    for wrapped in ("tape_grad_fn", "grad_fn"):  # `tf.custom_gradient` wraps it twice.
        function = inspect.getclosurevars(function).nonlocals.get(wrapped, function)
    return function
