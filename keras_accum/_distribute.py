"""Every use of `tf.distribute`.

Replicas cannot meet inside their own `tf.cond` or `tf.while_loop`. So control flow runs `once`,
across replicas, and goes back to `each` replica from there. Without a strategy both are plain
calls.
"""

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import tensorflow as tf

from keras_accum._intercept import intercept

Strategy: TypeAlias = tf.distribute.Strategy

current = tf.distribute.get_strategy
active = tf.distribute.has_strategy


def is_default(strategy: Strategy | None) -> bool:
    return strategy is None or type(strategy).__name__ == "_DefaultDistributionStrategy"


def check_supported(strategy: Strategy) -> None:
    supported = (
        tf.distribute.MirroredStrategy,
        tf.distribute.MultiWorkerMirroredStrategy,
        tf.distribute.OneDeviceStrategy,
    )
    if not is_default(strategy) and not isinstance(strategy, supported):
        raise ValueError(
            "keras_accum needs replicas that keep their own variables and update in step. "
            f"Received: {type(strategy).__name__}. Use MirroredStrategy, "
            "MultiWorkerMirroredStrategy or OneDeviceStrategy."
        )


def check_same(model: Strategy | None, optimizer: Strategy) -> None:
    if model is not optimizer and not (is_default(model) and is_default(optimizer)):
        names = ["no strategy" if is_default(s) else type(s).__name__ for s in (model, optimizer)]
        raise ValueError(
            "The model and the optimizer must be made in the same strategy scope. Received: a "
            f"model made under {names[0]} and an optimizer made under {names[1]}. Make both "
            "inside one `with strategy.scope():` block."
        )


def check_in_replica(strategy: Strategy) -> None:
    if not is_default(strategy) and (not active() or tf.distribute.in_cross_replica_context()):
        raise RuntimeError(
            f"This optimizer was made under {type(strategy).__name__}, so each replica must "
            "give it its own gradients. Call `apply` inside `strategy.run(...)`."
        )


def scope(strategy: Strategy) -> contextlib.AbstractContextManager[Any]:
    """The strategy's scope, unless one is open already."""
    return contextlib.nullcontext() if active() or is_default(strategy) else strategy.scope()


@contextlib.contextmanager
def creating(strategy: Strategy) -> Iterator[None]:
    """Where to make variables, also in the middle of a trace."""
    with tf.init_scope(), scope(strategy):
        yield


def outside_scope(function: Callable[[], Any]) -> Any:
    """Calls `function` as if no strategy's scope were open. Scopes belong to a thread."""
    if not active():
        return function()
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


def replicas() -> int:
    return current().num_replicas_in_sync


def replica_id() -> tf.Tensor:
    return tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, "int32")


def has_workers(strategy: Strategy) -> bool:
    """Whether some replicas live in other processes."""
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return False
    return strategy.num_replicas_in_sync > len(strategy.extended.worker_devices)


def once(function: Callable[..., Any], *args: Any) -> Any:
    """Waits for all replicas and calls `function` once, on per-replica arguments."""
    if not active() or tf.distribute.in_cross_replica_context():
        return function(*args)
    context = tf.distribute.get_replica_context()
    return context.merge_call(lambda _, *values: function(*values), args=args)


def each(function: Callable[..., Any], *args: Any) -> Any:
    """From `once`, calls `function` on each replica."""
    if not active():
        return function(*args)
    return current().extended.call_for_each_replica(function, args=args)


def local(value: Any) -> tuple[Any, ...]:
    """The parts of a per-replica value that are in this process."""
    return current().experimental_local_results(value)


def exchange(gradients: list[tf.Tensor]) -> list[tf.Tensor]:
    """Sums gradients over replicas. Nothing else moves data of the model's size."""
    if replicas() == 1:
        return gradients
    return tf.distribute.get_replica_context().all_reduce("SUM", gradients)


def total(value: tf.Tensor) -> tf.Tensor:
    """Sums a small tensor over replicas."""
    return value if replicas() == 1 else tf.reduce_sum(gather(value[None]), axis=0)


def gather(value: Any) -> Any:
    """Concatenates a tensor's rows from all replicas, in their order."""
    if replicas() == 1:
        return value
    if not has_workers(current()):
        # A copy, because Python objects that are the same on all replicas count as one.
        return once(lambda parts: tf.concat(local(parts), axis=0), tf.identity(value))
    if value.dtype == tf.string:
        raise ValueError(
            "Workers cannot exchange strings. Turn them into numbers in the input pipeline."
        )
    # Collectives carry only a few types.
    wide = "float32" if value.dtype.is_floating else "int64"
    sent = tf.identity(value if value.dtype == tf.float64 else tf.cast(value, wide))
    gathered = once(lambda parts: current().gather(parts, axis=0), sent)
    return tf.ensure_shape(tf.cast(gathered, value.dtype), [None, *value.shape[1:]])


def mean(value: Any) -> tf.Tensor:
    """From `once`, averages a per-replica value."""
    return current().reduce("MEAN", value, axis=None)


def as_one_replica() -> contextlib.AbstractContextManager[Any]:
    """Hides the other replicas, so that no loss divides itself by their number."""
    if replicas() == 1:
        return contextlib.nullcontext()
    return intercept(current(), "num_replicas_in_sync", lambda _: 1)


def already_summed() -> contextlib.AbstractContextManager[Any]:
    """Stops an optimizer from summing gradients that all replicas share already."""
    if not active():
        return contextlib.nullcontext()
    context = tf.distribute.get_replica_context()
    return intercept(context, "all_reduce", lambda _, op, value, options=None: value)
