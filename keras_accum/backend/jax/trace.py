"""Traces a step, with pooled BatchNormalization and `row_wise` calls written for micro-batches.

Both need to know where their inputs have rows. So those inputs get names in the trace, and if the
rows turn out to lie elsewhere than was assumed, the step is traced again.
"""

import collections
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import keras
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from keras_accum._support import hooks, keras_internals
from keras_accum._support.aliases import Context, Data, Hook
from keras_accum._support.dtypes import wide
from keras_accum.backend.jax.graph.forms import Along, Cutting
from keras_accum.backend.jax.graph.primitives import micro_batch_sum, pooled_moments
from keras_accum.backend.jax.scopes import InnerScope
from keras_accum.layers import marks, model_state
from keras_accum.plan.errors import Refused
from keras_accum.plan.report import Reason
from keras_accum.statistics import norm_layers

# An odd number that spreads the seeds of micro-batches far apart.
_SEED_STRIDE = 0x9E3779B9


class Named(NamedTuple):
    """An input of a block, the form that it was taken to have, and whether that was of use."""

    form: Along | None
    kind: Reason
    op: str


class Blocks:
    """The blocks of one trace.

    Args:
        model: Whose layers the step calls.
        cutting: How the batch is cut.
        pools: Whether BatchNormalization normalises each micro-batch by itself.
        forms: The forms that an earlier trace has shown, by name.
    """

    def __init__(
        self, model: keras.Model, cutting: Cutting, pools: bool, forms: Mapping[str, Along | None]
    ) -> None:
        self._model, self._cutting, self._pools, self._forms = model, cutting, pools, forms
        self.named: dict[str, Named] = {}
        self._calls: collections.Counter[str] = collections.Counter()
        # Within a marked call, no other block begins.
        self._is_within = cutting.is_uncut

    def active(self) -> Context:
        layers = norm_layers.batch_norms(self._model) if self._pools else ()
        unmarked = [layer for layer in layers if not marks.mark_of(layer)]
        return hooks.together(
            marks.handling_all(self._model, self._marked),
            hooks.intercept_each(unmarked, "call", self._pooled, keras.layers.BatchNormalization),
        )

    def _name(self, title: str, x: jax.Array, default: Named) -> tuple[jax.Array, Along | None]:
        """Returns the tensor with a name in the trace, and its form as far as that is known."""
        self._calls[key := f"keras_accum {title} {x.shape}"] += 1
        name = f"{key} {self._calls[key]}"
        self.named[name] = default._replace(form=self._forms.get(name, default.form))
        return checkpoint_name(x, name), self.named[name].form

    def _pooled(
        self,
        layer: keras.Layer,
        original: Hook,
        inputs: jax.Array,
        training: bool | None = None,
        mask: jax.Array = None,
    ) -> jax.Array:
        form = None
        if training and layer.trainable and norm_layers.is_poolable(layer) and not self._is_within:
            usual = Along(0, inputs.shape[:1]) if len(inputs) % self._cutting.rows == 0 else None
            default = Named(usual, Reason.POOLED, type(layer).__name__)
            inputs, form = self._name(layer.name, jnp.asarray(inputs), default)
        if form is None or form.axis == layer.axis % inputs.ndim:
            return original(inputs, training=training, mask=mask)
        outputs, pooled = _normalised(layer, inputs, mask, form, self._cutting)
        norm_layers.take_step(layer, *pooled)
        return outputs

    def _marked(
        self, mark: str, title: str, function: Hook, /, *args: object, **kwargs: object
    ) -> Data:
        if self._is_within:
            return function(*args, **kwargs)
        self._is_within = True
        try:
            if mark == marks.WHOLE_BATCH:
                return function(*args, **kwargs)
            return self._row_wise(title, function, (args, kwargs))
        finally:
            self._is_within = False

    def _row_wise(self, title: str, function: Hook, arguments: Data) -> Data:
        """Writes the call as a scan over pieces of its rows, which has a rule."""
        tensors, rebuild = tensors_in(arguments)
        counts = {}
        for i, tensor in enumerate(tensors):
            tensors[i], form = self._name(title, tensor, Named(None, Reason.VOUCHED, "row_wise"))
            if form and form.axis == 0:
                counts[i] = len(tensor) * self._cutting.units // math.gcd(*form.segments)
        if not counts:
            args, kwargs = rebuild(tensors)
            return function(*args, **kwargs)
        count, seeds, seen = math.gcd(*counts.values()), model_state.seeds(self._model), []
        shifts = jnp.arange(count, dtype="uint32")[:, None] * jnp.uint32([_SEED_STRIDE, 0])

        def on_piece(given: Data) -> Data:
            pieces, shift = given
            args, kwargs = rebuild([pieces.get(i, tensor) for i, tensor in enumerate(tensors)])
            with InnerScope((seed, seed.value + shift) for seed in seeds) as scope:
                results, rebuild_results = tensors_in(function(*args, **kwargs))
            _check_call(title, results, min(map(len, pieces.values())), scope, seeds)
            seen.append((rebuild_results, scope.written))
            return results, [scope.get_current_value(seed) - shift for seed in scope.written]

        pieces = {i: tensors[i].reshape(count, -1, *tensors[i].shape[1:]) for i in counts}
        results, states = lax.map(on_piece, (pieces, shifts))
        for seed, state in zip(seen[-1][1], states, strict=True):
            seed.assign(state.max(0))  # They are all the same.
        return seen[-1][0]([result.reshape(-1, *result.shape[2:]) for result in results])


def _check_call(
    title: str,
    results: Sequence[jax.Array],
    rows: int,
    scope: InnerScope,
    seeds: Sequence[keras.Variable],
) -> None:
    has_rows = all(result.ndim and len(result) % rows == 0 for result in results)
    if not has_rows or scope.has_effects_beside(seeds):
        raise Refused(
            f"'{title}' is marked `row_wise`, so each of its results must have one entry for each "
            "row, and it may neither call `add_loss` nor assign a variable. Move that part out of "
            "`row_wise`."
        )


def trusting(model: keras.Model) -> Context:
    """For a trace that is never run, puts a row op in the place of each `row_wise` call."""

    def stand_in(mark: str, _: str, function: Hook, /, *args: object, **kwargs: object) -> Data:
        results, given = function(*args, **kwargs), tensors_in((args, kwargs))[0]
        tensors, rebuild = tensors_in(results)
        if mark != marks.ROW_WISE:
            return results

        def from_rows(like: jax.Array) -> jax.Array:
            with_rows = [t for t in given if t.shape[:1] == like.shape[:1] != ()]
            shared = [t.sum() for t in given if t.shape[:1] != like.shape[:1]]
            if not with_rows:
                return like
            terms = [*(t.sum(tuple(range(1, t.ndim))) for t in with_rows), *shared]
            total = functools.reduce(jnp.add, terms)
            return lax.broadcast_in_dim(total.astype(like.dtype), like.shape, [0])

        return rebuild(list(map(from_rows, tensors)))

    return marks.handling_all(model, stand_in)


def tensors_in(structure: Data) -> tuple[list[jax.Array], Callable[[Sequence[jax.Array]], Data]]:
    """Returns a structure's tensors and their masks, and a function that puts others in place."""
    leaves = keras.tree.flatten(structure)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]
    masks = {i: keras_internals.get_mask(leaves[i]) for i in places}
    masked = [i for i in places if masks[i] is not None]

    def rebuild(tensors: Sequence[jax.Array]) -> Data:
        new = dict(zip(places, tensors, strict=False))
        for i, mask in zip(masked, tensors[len(places) :], strict=True):
            keras_internals.set_mask(new[i], mask)
        return keras.tree.pack_sequence_as(structure, [new.get(*p) for p in enumerate(leaves)])

    return [*(leaves[i] for i in places), *(masks[i] for i in masked)], rebuild


def _normalised(
    layer: keras.Layer, inputs: jax.Array, mask: jax.Array, form: Along, cutting: Cutting
) -> tuple[jax.Array, jax.Array]:
    """Returns what the layer gives for each micro-batch by itself, and the moments of all."""
    x = inputs.astype(jnp.promote_types(inputs.dtype, "float32"))
    axes, valid = norm_layers.positions(layer, x, mask)
    within = [axis for axis in axes if axis != form.axis]
    # What is known for each row has two axes, the rows and the channels.
    at = int(form.axis > layer.axis % x.ndim)

    def by_row(values: jax.Array) -> jax.Array:
        counted = values if valid is None else jnp.where(valid, values, 0)
        return jnp.moveaxis(counted.sum(within), at, 0)

    def by_micro_batch(sums: jax.Array) -> jax.Array:
        return micro_batch_sum.bind(sums, segments=form.segments, cutting=cutting)

    def by_entry(values: jax.Array) -> jax.Array:
        return jnp.expand_dims(jnp.moveaxis(values, 0, at), within)

    sums = by_row(x)
    positions = jnp.full_like(sums, math.prod(x.shape[axis] for axis in within))
    counts = positions if valid is None else by_row(jnp.ones_like(x))
    count = jnp.maximum(by_micro_batch(counts), 1)
    mean = by_micro_batch(sums) / count
    variance = by_micro_batch(by_row(jnp.square(x - by_entry(mean)))) / count
    gain = keras.ops.cast(layer.gamma, x.dtype) if layer.scale else 1
    gain *= lax.rsqrt(variance + layer.epsilon)
    shift = (keras.ops.cast(layer.beta, x.dtype) if layer.center else 0) - mean * gain
    outputs = (x * by_entry(gain) + by_entry(shift)).astype(layer.compute_dtype)
    of_rows = lax.stop_gradient(jnp.stack([counts, mean, variance], 1))
    return outputs, pooled_moments.bind(of_rows.astype(wide()))
