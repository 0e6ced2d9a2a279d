"""Moves between the replicas of a `tf.distribute` strategy and the code across them.

Replicas cannot meet inside their own `tf.cond` or `tf.while_loop`. So control flow runs `once`,
across replicas, and goes back to `each` replica from there. Without a strategy both are plain
calls.
"""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TypeAlias, TypeVar

import tensorflow as tf

from keras_accum._support import hooks, scoped
from keras_accum._support.aliases import Context, Data, Function
from keras_accum._support.hooks import intercept
from keras_accum.backend.tensorflow.runtime import tf_internals

T = TypeVar("T")
Strategy: TypeAlias = tf.distribute.Strategy

current = tf.distribute.get_strategy
active = tf.distribute.has_strategy


def is_default(strategy: Strategy | None) -> bool:
    return strategy is None or isinstance(strategy, tf_internals.DefaultStrategy)


def scope(strategy: Strategy) -> Context:
    """Enters the strategy's scope, unless one is open already."""
    return contextlib.nullcontext() if active() or is_default(strategy) else strategy.scope()


def create(strategy: Strategy, make: Callable[[], T]) -> T:
    """Calls `make` eagerly and in the strategy's scope, also in the middle of a trace."""

    def in_scope() -> T:
        with tf.init_scope(), tf_internals.without_lifting(), scope(strategy):
            return make()

    return in_new_thread(in_scope) if is_hidden() and not is_default(strategy) else in_scope()


def is_hidden() -> bool:
    """Whether this runs within `as_one_device`."""
    return bool(scoped.current(as_one_device))


@contextlib.contextmanager
def as_one_device(strategy: Strategy) -> Iterator[None]:
    """Within a trace, hides the strategy from all who ask. Variables act as their first copy."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(tf_internals.tracing_afresh())
        if not is_default(strategy):
            default = stack.enter_context(tf_internals.without_strategy())
            for name in ("extended", "num_replicas_in_sync"):
                read = functools.partial(getattr, default, name)
                stack.enter_context(hooks.replacing(strategy, name, read))
            for name in ("scope", "run", "reduce", "gather"):
                stack.enter_context(hooks.replacing(strategy, name, getattr(default, name)))
        stack.enter_context(scoped.setting(as_one_device, True))
        yield


def on_device_of(variable: tf.Variable) -> Context:
    """Puts new ops on the variable's device, for a model that is spread over devices by hand."""
    is_placed = not active() and not tf_internals.in_xla() and variable.device
    return tf.device(variable.device) if is_placed else contextlib.nullcontext()


def in_new_thread(function: Callable[[], T]) -> T:
    """Calls `function` eagerly, as if no scope, graph or hook were open. Those are a thread's."""
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


def replicas() -> int:
    """Returns the true number of replicas, also within `as_one_replica`."""
    return tf_internals.replicas_of(current())


def replica_id() -> tf.Tensor:
    return tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, "int32")


def has_workers(strategy: Strategy) -> bool:
    """Whether some replicas live in other processes."""
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return False
    return tf_internals.replicas_of(strategy) > len(strategy.extended.worker_devices)


def is_on_replica() -> bool:
    return active() and not tf.distribute.in_cross_replica_context()


def once(function: Function, *args: Data) -> Data:
    """Waits for all replicas and calls `function` once, on per-replica arguments."""
    if not is_on_replica():
        return function(*args)
    context = tf.distribute.get_replica_context()
    return context.merge_call(lambda _, *values: function(*values), args=args)


def each(function: Function, *args: Data) -> Data:
    """Calls `function` on each replica. It is called from within `once`."""
    if not active():
        return function(*args)
    return current().extended.call_for_each_replica(function, args=args)


def local(value: Data) -> tuple[Data, ...]:
    """Returns the parts of a per-replica value that are in this process."""
    return current().experimental_local_results(value)


def is_shared_out(data: Data) -> bool:
    return any(isinstance(leaf, tf.distribute.DistributedValues) for leaf in tf.nest.flatten(data))


def as_one_replica() -> Context:
    """Hides the other replicas, so that no loss divides itself by their number."""
    if replicas() == 1:
        return contextlib.nullcontext()
    return intercept(current(), "num_replicas_in_sync", lambda _: 1)


def already_summed() -> Context:
    """Stops an optimizer from summing gradients that all replicas share already."""
    if not active():
        return contextlib.nullcontext()
    context = tf.distribute.get_replica_context()
    return intercept(context, "all_reduce", lambda _, op, value, options=None: value)


# Devices, and the copies of variables. Lists have an entry for each replica in this process.


def devices() -> list[str]:
    """Returns the replicas' devices. Without a strategy the one name is empty."""
    return list(current().extended.worker_devices) if active() else [""]


@functools.cache
def host_of(device: str) -> str:
    return tf.DeviceSpec.from_string(device).replace(device_type="CPU", device_index=0).to_string()


def leaving_lists() -> Context:
    """Within this, a graph's loop leaves each list on the device that fills it.

    A loop hands its results through `Identity`s. On a GPU, each would copy a whole list there.
    """

    def device(op: tf.Operation) -> str:
        if op.device or op.type != "Identity" or op.inputs[0].dtype != tf.variant:
            return op.device
        source = op.inputs[0]
        is_result = source.op.type.endswith("While")
        return (source.op.inputs[source.value_index] if is_result else source).device

    return tf.compat.v1.get_default_graph().device(device)


def replica_number(index: int) -> int:
    """Returns the number that one of this process's replicas has among those of all processes."""
    numbers: list[int] = []
    if active():
        current().experimental_distribute_values_from_function(
            lambda context: numbers.append(context.replica_id_in_sync_group)
        )
    return numbers[index] if numbers else 0


def all_copies(variable: tf.Variable) -> list[tf.Variable]:
    """Returns the replicas' copies of a variable, given the variable or one of the copies."""
    container = tf_internals.container_of(variable)
    return (
        list(container.values)
        if isinstance(container, tf.distribute.DistributedValues)
        else [variable]
    )


def copies(variable: tf.Variable) -> list[tf.Variable]:
    """Returns the copy of a variable that each replica uses."""
    existing = all_copies(variable)
    return existing if len(existing) == len(devices()) else [variable] * len(devices())


def sharing(variable: tf.Variable) -> str | None:
    """Returns "mirrored", or how a read combines the variable's copies, or None if it has none."""
    container = tf_internals.container_of(variable)
    if not isinstance(container, tf.distribute.DistributedValues):
        return None
    is_mirrored = container.synchronization != tf.VariableSynchronization.ON_READ
    return "mirrored" if is_mirrored else container.aggregation.name.lower()
