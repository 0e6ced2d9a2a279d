"""Every use of `tf.distribute`.

Replicas cannot meet inside their own `tf.cond` or `tf.while_loop`. So control flow runs `once`,
across replicas, and goes back to `each` replica from there. Without a strategy both are plain
calls.
"""

import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import tensorflow as tf

from keras_accum._support.hooks import intercept
from keras_accum.backend.tensorflow.runtime import tf_internals

T = TypeVar("T")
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
    if is_hidden():
        return
    if not is_default(strategy) and (not active() or tf.distribute.in_cross_replica_context()):
        raise RuntimeError(
            f"This optimizer was made under {type(strategy).__name__}, so each replica must "
            "give it its own gradients. Call `apply` inside `strategy.run(...)`."
        )


def scope(strategy: Strategy) -> contextlib.AbstractContextManager[Any]:
    """The strategy's scope, unless one is open already."""
    return contextlib.nullcontext() if active() or is_default(strategy) else strategy.scope()


def create(strategy: Strategy, make: Callable[[], T]) -> T:
    """Calls `make` eagerly and in the strategy's scope, also in the middle of a trace."""

    def in_scope() -> T:
        with tf.init_scope(), tf_internals.without_lifting(), scope(strategy):
            return make()

    return afresh(in_scope) if is_hidden() and not is_default(strategy) else in_scope()


class _Thread(threading.local):
    is_one_device = False


_thread = _Thread()


def is_hidden() -> bool:
    """Whether this runs within `as_one_device`."""
    return _thread.is_one_device


@contextlib.contextmanager
def as_one_device(strategy: Strategy) -> Iterator[None]:
    """Within a trace, hides the strategy from all who ask. Variables act as their first copy."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(tf_internals.tracing_afresh())
        if not is_default(strategy):
            default = stack.enter_context(tf_internals.without_strategy())
            for name in ("extended", "num_replicas_in_sync"):
                stack.enter_context(
                    intercept(strategy, name, lambda _, n=name: getattr(default, n))
                )
            for name in ("scope", "run", "reduce", "gather"):
                hook = functools.partial(_instead, getattr(default, name))
                stack.enter_context(intercept(strategy, name, hook))
        stack.callback(setattr, _thread, "is_one_device", _thread.is_one_device)
        _thread.is_one_device = True
        yield


def _instead(function: Callable[..., T], _: Any, *args: Any, **kwargs: Any) -> T:
    return function(*args, **kwargs)


def beside(variable: tf.Variable) -> contextlib.AbstractContextManager[Any]:
    """The variable's device, for a model that is spread over devices by hand."""
    is_placed = not active() and not tf_internals.in_xla() and variable.device
    return tf.device(variable.device) if is_placed else contextlib.nullcontext()


def afresh(function: Callable[[], T]) -> T:
    """Calls `function` eagerly, as if no scope, graph or hook were open. Those are a thread's."""
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


def replicas() -> int:
    """Their true number, also within `as_one_replica`."""
    return tf_internals.replicas_of(current())


def replica_id() -> tf.Tensor:
    return tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, "int32")


def has_workers(strategy: Strategy) -> bool:
    """Whether some replicas live in other processes."""
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return False
    return tf_internals.replicas_of(strategy) > len(strategy.extended.worker_devices)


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


def is_shared_out(data: Any) -> bool:
    return any(isinstance(leaf, tf.distribute.DistributedValues) for leaf in tf.nest.flatten(data))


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
    join = _between_workers if has_workers(current()) else functools.partial(tf.concat, axis=0)
    # A copy, because Python objects that are the same on all replicas count as one.
    gathered = once(lambda parts: join(local(parts)), tf.identity(value))
    return tf.ensure_shape(gathered, [None, *value.shape[1:]])


def mean(value: Any) -> tf.Tensor:
    """From `once`, averages a per-replica value."""
    return current().reduce("MEAN", value, axis=None)


def as_one_replica() -> contextlib.AbstractContextManager[Any]:
    """Hides the other replicas, so that no loss divides itself by their number."""
    if replicas() == 1:
        return contextlib.nullcontext()
    return intercept(current(), "num_replicas_in_sync", lambda _: 1)


def at_each_meeting(hook: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """`hook(meet, *args)` stands in wherever this replica waits, and the others run."""
    if replicas() == 1 or tf.distribute.in_cross_replica_context():
        return contextlib.nullcontext()
    return intercept(tf.distribute.get_replica_context(), "merge_call", hook)


def already_summed() -> contextlib.AbstractContextManager[Any]:
    """Stops an optimizer from summing gradients that all replicas share already."""
    if not active():
        return contextlib.nullcontext()
    context = tf.distribute.get_replica_context()
    return intercept(context, "all_reduce", lambda _, op, value, options=None: value)


# Across replicas, with a list entry for each of this process's replicas.


def devices() -> list[str]:
    """Without a strategy, TensorFlow chooses."""
    return list(current().extended.worker_devices) if active() else [""]


def host_of(device: str) -> str:
    return tf.DeviceSpec.from_string(device).replace(device_type="CPU", device_index=0).to_string()


def leaving_lists() -> contextlib.AbstractContextManager[Any]:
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


def moved_here(tensor: tf.Tensor) -> tf.Tensor:
    return tf.identity(tensor)


def replica_number(index: int) -> int:
    """Among the replicas of all processes."""
    return _from_function(lambda context: context.replica_id_in_sync_group)[index]


def _from_function(function: Callable[[Any], Any]) -> list[Any]:
    found: list[Any] = []
    if active():
        current().experimental_distribute_values_from_function(lambda c: found.append(function(c)))
    return found or [0]


def _per_replica(values: Sequence[tf.Tensor]) -> Any:
    remaining = iter(values)
    return current().experimental_distribute_values_from_function(lambda _: next(remaining))


def all_copies(variable: tf.Variable) -> list[tf.Variable]:
    """Those of a variable, or of the variable that this is one of."""
    container = tf_internals.container_of(variable)
    return (
        list(container.values)
        if isinstance(container, tf.distribute.DistributedValues)
        else [variable]
    )


def copies(variable: tf.Variable) -> list[tf.Variable]:
    """The one that each replica uses."""
    found = all_copies(variable)
    return found if len(found) == len(devices()) else [variable] * len(devices())


def sharing(variable: tf.Variable) -> str | None:
    """How this and the other copies relate: "mirrored", or what reading does with them."""
    container = tf_internals.container_of(variable)
    if not isinstance(container, tf.distribute.DistributedValues):
        return None
    is_mirrored = container.synchronization != tf.VariableSynchronization.ON_READ
    return "mirrored" if is_mirrored else container.aggregation.name.lower()


def packed(
    sums: Sequence[Sequence[tf.Tensor]], tables: Sequence[Sequence[tf.Tensor]]
) -> tuple[list[list[tf.Tensor]], list[list[tf.Tensor]]]:
    """One exchange, of tensors whose shapes all replicas agree on.

    The `sums` come back summed. The `tables` come back with each replica's along a new first axis.
    """
    count, sent = replicas(), []
    for index, (device, own, entries) in enumerate(zip(devices(), sums, tables, strict=True)):
        with tf.device(device):
            number = replica_number(index)
            rows = [
                tf.pad(_as_floats(t)[None], [[number, count - number - 1], [0, 0]]) for t in entries
            ]
            sent.append([*own, *([tf.concat(rows, 1)] if rows else [])])
    received = [list(own) for own in sent]
    for dtype in dict.fromkeys(tensor.dtype for tensor in sent[0]):
        at = [i for i, tensor in enumerate(sent[0]) if tensor.dtype == dtype]
        values = [_per_replica([own[i] for own in sent]) for i in at]
        totals = current().extended.batch_reduce_to("SUM", [(value, value) for value in values])
        for i, total in zip(at, totals, strict=True):
            for own, part in zip(received, local(total), strict=True):
                own[i] = part
    unpacked = []
    for device, own, entries in zip(devices(), received, tables, strict=True):
        with tf.device(device):
            widths = [t.shape.num_elements() * _pieces(t.dtype) for t in entries]
            columns = tf.split(own.pop(), widths, axis=1) if entries else []
            unpacked.append(list(map(_from_floats, columns, entries)))
    return received, unpacked


def _pieces(dtype: tf.DType) -> int:
    return 1 if dtype.size < 2 or dtype == tf.float32 else dtype.size // 2


def _as_floats(tensor: tf.Tensor) -> tf.Tensor:
    """Its bits, 16 at a time, as numbers that adding zeros does not change."""
    is_cut = tensor.dtype.size >= 2 and tensor.dtype != tf.float32
    return tf.reshape(tf.cast(tf.bitcast(tensor, "int16") if is_cut else tensor, "float32"), [-1])


def _from_floats(table: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    shape, pieces = [table.shape[0], *like.shape], _pieces(like.dtype)
    if like.dtype.size < 2 or like.dtype == tf.float32:
        return tf.cast(tf.reshape(table, shape), like.dtype)
    bits = tf.cast(tf.reshape(table, shape + [pieces] * (pieces > 1)), "int16")
    return tf.bitcast(bits, like.dtype)


def gather_padded(parts: Sequence[tf.Tensor], filler: tf.Tensor) -> list[tf.Tensor]:
    """Concatenates all replicas' parts, after padding their other axes to the longest."""
    shape = parts[0].shape
    if None in shape[1:]:
        shapes = gather_all([tf.shape(part)[None] for part in parts])
        parts = [
            tf.pad(part, _margins(part, tf.reduce_max(table, 0)), constant_values=filler)
            for part, table in zip(parts, shapes, strict=True)
        ]
    return [tf.ensure_shape(whole, [None, *shape[1:]]) for whole in gather_all(parts)]


def _margins(part: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    missing = (shape - tf.shape(part)) * ([0] + [1] * (part.shape.rank - 1))
    return tf.stack([0 * missing, missing], axis=1)


def gather_all(parts: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    if has_workers(current()):
        parts = [_between_workers(parts)]
    wholes = []
    for device in devices():
        with tf.device(device):
            wholes.append(tf.concat(list(parts), 0))
    return wholes


def _between_workers(parts: Sequence[tf.Tensor]) -> tf.Tensor:
    """Collectives carry only a few types."""
    dtype = parts[0].dtype
    if dtype == tf.string:
        flat = [tf.reshape(part, [-1]) for part in parts]
        lengths = _between_workers([tf.strings.length(own) for own in flat])
        data = _between_workers(
            [tf.io.decode_raw(tf.strings.reduce_join(own), "uint8") for own in flat]
        )
        text = tf.strings.reduce_join(
            tf.gather([bytes([i]) for i in range(256)], tf.cast(data, "int32"))
        )
        strings = tf.strings.substr(text, tf.cumsum(lengths, exclusive=True), lengths)
        return tf.reshape(strings, tf.concat([[-1], tf.shape(parts[0])[1:]], 0))
    if dtype.is_complex:
        pairs = _between_workers([tf.stack([tf.math.real(p), tf.math.imag(p)], -1) for p in parts])
        return tf.complex(pairs[..., 0], pairs[..., 1])
    wide = dtype if dtype == tf.float64 else "float32" if dtype.is_floating else "int64"
    sent = []
    for device, part in zip(devices(), parts, strict=True):
        with tf.device(device):
            sent.append(tf.identity(tf.cast(part, wide)))
    return tf.cast(current().gather(_per_replica(sent), axis=0), dtype)


def from_first(value: tf.Tensor) -> tf.Tensor:
    """What the first worker has for this."""
    if not has_workers(current()) or value.dtype in (tf.variant, tf.resource):
        return value
    first = _between_workers([tf.reshape(value, [1, -1])] * len(devices()))[0]
    return tf.ensure_shape(tf.reshape(first, tf.shape(value)), value.shape)


def agreed(number: int) -> int:
    """The first worker's number. All must ask at once."""
    strategy = current()
    if not has_workers(strategy):
        return number
    with tf.init_scope(), scope(strategy):
        return int(from_first(tf.constant(number, "int64")))
