"""Makes one batch of a window's batches, also where their inputs cannot be stacked."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax import lax

from keras_accum._support import hooks, keras_internals
from keras_accum._support.aliases import Data, Hook, Run, Tensor
from keras_accum.backend.jax.scopes import InnerScope
from keras_accum.backend.jax.trace import tensors_in
from keras_accum.models.holding import CannotHold
from keras_accum.models.step import has_own_step
from keras_accum.statistics import moments, norm_layers


class Unstacked(NamedTuple):
    """A window whose model must run on each batch by itself, and whose loss sees all outputs."""

    batches: Sequence[Data]


def joined(model: keras.Model, batches: Sequence[Data]) -> Data | Unstacked:
    """Concatenates batches that are in host memory, if each row then means what it did."""
    if len(structures := set(map(jax.tree.structure, batches))) > 1:
        raise CannotHold("its batches do not all have the same inputs")
    columns = list(zip(*map(jax.tree.leaves, batches), strict=True))
    has_rows = any(leaf.shape[:1] > (1,) for column in columns for leaf in column)
    own = [column for column in columns if not _is_shared(column, has_rows)]
    is_stackable = all(c[0].ndim and len({leaf.shape[1:] for leaf in c}) == 1 for c in own)
    # In a bag or a graph, the inputs have other numbers of rows than the target.
    if is_stackable and (has_own_step(model) or len({tuple(map(len, c)) for c in own}) == 1):
        stacked = {id(column): np.concatenate(column) for column in own}
        return jax.tree.unflatten(structures.pop(), [stacked.get(id(c), c[0]) for c in columns])
    if len(batches) > 1 and has_own_step(model):
        raise CannotHold("your `train_step` needs its batches stacked, and their shapes differ")
    return Unstacked(tuple(batches)) if len(batches) > 1 else batches[0]


def _is_shared(column: Sequence[np.ndarray], has_rows: bool) -> bool:
    """Whether an input is one value for all rows, and the same in every batch."""
    is_single = all(leaf.shape == () or (has_rows and len(leaf) == 1) for leaf in column)
    return is_single and all(np.array_equal(leaf, column[0]) for leaf in column)


def batch_by_batch(model: keras.Model, step: Run, on_pooling: Callable[[list[str]], None]) -> Run:
    """Returns Keras's own step for an `Unstacked` window."""

    def run(state: Any, window: Unstacked) -> Any:
        inputs, ys, weights = zip(
            *map(keras.utils.unpack_x_y_sample_weight, window.batches), strict=True
        )
        if len({_varying(own) for own in zip(*map(jax.tree.leaves, ys), strict=True)} - {1}):
            _check_by_position(model)
            weights = tuple(map(functools.partial(_for_each_position, ys), ys, weights))

        def call(original: Hook, _: Any, **kwargs: Any) -> Any:
            outputs = _on_each(model, functools.partial(original, **kwargs), inputs, on_pooling)
            tensors, rebuilders = zip(*map(tensors_in, outputs), strict=True)
            columns = list(zip(*tensors, strict=True))
            if any(_varying(own) > 1 for own in columns):
                _check_by_position(model, list(zip(*map(jax.tree.leaves, outputs), strict=True)))
            return rebuilders[0]([_end_to_end(*own) for own in columns])

        def update_loss(original: Hook, loss: Tensor, sample_weight: Any = None) -> None:
            original(loss, sample_weight=sum(len(jax.tree.leaves(x)[0]) for x in inputs))

        tracker = keras_internals.loss_trackers(model)[0]
        targets = [jax.tree.map(_end_to_end, *own) for own in (ys, weights)]
        with (
            hooks.intercept(model, "call", call),
            hooks.intercept(tracker, "update_state", update_loss),
        ):
            return step(state, (inputs[0], *targets))

    return run


def _varying(tensors: Sequence[Tensor]) -> int:
    """Returns how many axes there are up to the last one whose length differs, and at least 1."""
    lengths = zip(*(tensor.shape for tensor in tensors), strict=True)
    return 1 + max((axis for axis, own in enumerate(lengths) if len(set(own)) > 1), default=0)


def _end_to_end(*tensors: Tensor) -> Tensor:
    """Concatenates rows. Where their lengths differ, each position becomes a row."""
    count = _varying(tensors)
    return jnp.concatenate(
        [t.reshape(math.prod(t.shape[:count]), *t.shape[count:]) for t in tensors]
    )


def _for_each_position(ys: Sequence[Any], y: Any, weights: Any) -> Any:
    def spread(own: Tensor, *targets: Tensor) -> Tensor:
        shape = targets[0].shape[: _varying(targets)]
        return jnp.broadcast_to(
            own.reshape(own.shape + (1,) * (len(shape) - own.ndim)), shape + own.shape[len(shape) :]
        )

    if weights is not None and jax.tree.structure(weights) != jax.tree.structure(y):
        raise CannotHold("its lengths differ, and its sample weights are not one for each target")
    return weights if weights is None else jax.tree.map(spread, weights, y, *ys)


def _check_by_position(model: keras.Model, outputs: Sequence[Sequence[Tensor]] = ()) -> None:
    """Refuses a loss that might tell a row's positions from those of other rows."""
    losses: list[Any] = []
    with keras_internals.visiting_compiled_losses(model, losses.append):
        functions = [getattr(loss, "fn", loss) for loss in losses]
    is_keras = all(
        own.__module__.startswith("keras.")
        for own in (*functions, *map(type, losses), type(model).compute_loss)
    )
    names = {getattr(function, "__name__", "") for function in functions}
    has_axes = any(isinstance(getattr(loss, "axis", None), list | tuple) for loss in losses)
    has_features = all(_varying(own) < own[0].ndim or _varying(own) == 1 for own in outputs)
    if not (is_keras and has_features) or has_axes or names & {"ctc", "circle"}:
        raise CannotHold(
            "its targets differ in length, and on JAX only Keras's own losses for each position "
            "can take those. Pad the batches to one length"
        )


def _on_each(
    model: keras.Model, call: Hook, inputs: Sequence[Any], on_pooling: Callable[[list[str]], None]
) -> list[Any]:
    """Calls the model on each batch. The backward pass computes one's activations at a time."""
    layers = [layer for layer in norm_layers.batch_norms(model) if norm_layers.is_poolable(layer)]
    seen: list[Any] = []

    def on_batch(x: Any, weights: Sequence[Tensor]) -> Any:
        calls: list[norm_layers.LayerCall] = []

        def note(layer: keras.Layer, inputs: Tensor, mask: Tensor, *own: Tensor) -> Any:
            found = moments.of(
                lax.stop_gradient(inputs), *norm_layers.positions(layer, inputs, mask)
            )
            calls.append(norm_layers.LayerCall(layer, found))
            return own

        with contextlib.ExitStack() as stack:
            scope = stack.enter_context(
                InnerScope(zip(model.trainable_variables, weights, strict=True))
            )
            for layer in layers:
                stack.enter_context(norm_layers.watching(layer, functools.partial(note, layer)))
            outputs, rebuild = tensors_in(call(x))
        if scope.losses:
            raise CannotHold("its batches cannot be stacked, and the model calls `add_loss`")
        seen.append((rebuild, scope.written, [own.layer for own in calls]))
        return (
            outputs,
            list(map(scope.get_current_value, scope.written)),
            [c.moments for c in calls],
        )

    results, pooled = [], collections.defaultdict(list)
    weights = list(map(InnerScope().get_current_value, model.trainable_variables))
    for x in inputs:
        # A new function each time, or JAX would reuse the last trace with its seeds.
        outputs, values, found = jax.checkpoint(lambda *args: on_batch(*args))(x, weights)
        # So the batches take turns, forward and backward.
        outputs, weights = lax.optimization_barrier((outputs, weights))
        rebuild, written, called = seen[-1]
        results.append(rebuild(outputs))
        for variable, value in zip(written, values, strict=True):
            variable.assign(value)
        for i, layer in enumerate(called):
            pooled[layer, called[:i].count(layer)].append(found[i])
    for (layer, _), parts in pooled.items():
        norm_layers.take_step(layer, *moments.merge(*parts))
    on_pooling([layer.name for layer, _ in pooled])
    return results
