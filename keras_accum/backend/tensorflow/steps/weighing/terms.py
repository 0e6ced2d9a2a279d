"""Runs a model's `compute_loss` and notes what each of its terms was averaged over."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_accum._support import keras_internals
from keras_accum._support.hooks import intercept
from keras_accum.backend.tensorflow.runtime import distribute, keras_on_tf

# A term's basis. Terms that share one have counts in proportion, so one weight suits them all.
ROWS = "rows"  # A mean over rows.
SUM = "sum"  # Not averaged.
ONCE = "once"  # A weight regulariser: the same in every micro-batch.

_COUPLING_LOSSES = tuple(getattr(keras.losses, n) for n in ("Circle",) if hasattr(keras.losses, n))


@dataclasses.dataclass
class Term:
    """One part of a loss, what it was averaged over (its `basis`), and the count of those."""

    value: tf.Tensor
    basis: Hashable
    count: tf.Tensor
    # The Keras loss behind it, if any.
    loss: keras.Loss | None = None
    # Whether the loss saw all rows at once, so that it may not be a mean over them.
    may_couple_rows: bool = False

    @property
    def is_per_element(self) -> bool:
        """Whether it is a mean over all of its entries."""
        return self.basis == ROWS or (isinstance(self.basis, tuple) and self.basis[0] == "elements")


class Added(NamedTuple):
    """One result of `add_loss` or of an activity regulariser."""

    layer: keras.Layer
    value: tf.Tensor
    is_sum: bool


def added_losses(root: keras.Layer) -> list[Added]:
    """Returns what the last call of `root` added. A scalar counts as a mean over rows."""
    return [
        Added(layer, value, bool(value.shape.rank) or _sums_activity(layer))
        for layer in keras_internals.all_layers(root)
        for value in keras_internals.own_losses(layer)
    ]


def restore_added_losses(model: keras.Model, added: Sequence[Added]) -> None:
    """Leaves the model as if one call had just added these."""
    for layer in keras_internals.all_layers(model):
        keras_internals.own_losses(layer).clear()
    for layer, value, _ in added:
        keras_internals.own_losses(layer).append(value)


def keeping_added_losses(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    """Keeps this replica's added losses while others run, since they share the layers' lists."""

    def meet(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        own = added_losses(model)
        result = original(*args, **kwargs)
        restore_added_losses(model, own)
        return result

    return distribute.at_each_meeting(meet)


def _sums_activity(layer: keras.Layer) -> bool:
    return layer.activity_regularizer is not None and keras_on_tf.activity_losses_are_sums()


class Loss:
    """One micro-batch's loss, computed as on a single device.

    Attributes:
        total: What `compute_loss` returned, summed to a scalar.
        terms: Its known parts: Keras losses, then added losses, then regularisers.
        of_keras: Those of them that are Keras losses.
        rest: What to take for the part that a custom `compute_loss` computes by itself.
        main: The term whose count is the micro-batch's weight.
        outputs: The terms that Keras logs one by one, in the order of their trackers.
    """

    def __init__(self, model: keras.Model, data: Any, y_pred: Any, rows: Any, training: bool):
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        self.rows = tf.cast(rows, "float64")
        self.terms: list[Term] = []
        self.outputs: list[Term] = []
        self._tape = tf.GradientTape(watch_accessed_variables=False)
        self._regularizers: list[Term] = []
        added = [
            Term(value, SUM if is_sum else ROWS, self.rows)
            for _, value, is_sum in added_losses(model)
        ]
        with self._tape, contextlib.ExitStack() as self._hooks:
            self._tape.watch([term.value for term in added if term.value.dtype.is_floating])
            self._install_hooks(model)
            raw = keras_internals.compute_loss(model, x, y, y_pred, sample_weight, training)
            raw = tf.cast(raw, "float64" if raw.dtype == "float64" else "float32")
            self.total = tf.reduce_sum(raw)
        self.per_row = tf.reduce_mean(raw) if raw.shape.rank else None
        self.is_custom = type(model).compute_loss is not keras.Model.compute_loss
        leading = self.terms or ([] if self.is_custom else added)
        self.main = leading[0] if leading else Term(raw, SUM if raw.shape.rank else ROWS, self.rows)
        self.rest = Term(raw, SUM if self.main.basis == SUM else ROWS, self.rows)
        self.of_keras = list(self.terms)
        self.terms += added + self._regularizers

    def bases(self) -> set[Hashable]:
        return {term.basis for term in (self.main, *self.terms)} - {ONCE}

    def weighted(self, base: Any, coefficients: Sequence[Any]) -> tf.Tensor:
        """Returns `base * total`, except that a term with a coefficient of its own gets that."""
        base = tf.cast(base, self.total.dtype)
        result = base * self.total
        special = [
            pair for pair in zip(self.terms, coefficients, strict=True) if pair[1] is not None
        ]
        special = [pair for pair in special if pair[0].value.dtype.is_floating]
        if special:
            slopes = self._tape.gradient(self.total, [term.value for term, _ in special])
            for (term, coefficient), slope in zip(special, slopes, strict=True):
                if slope is not None:
                    part = tf.cast(tf.reduce_sum(tf.stop_gradient(slope) * term.value), base.dtype)
                    result += (tf.cast(coefficient, base.dtype) - base) * part
        return result

    def rebase(self, basis: Hashable, count: Any) -> None:
        """Takes the whole loss for a mean over one thing, whatever its terms suggest."""
        self.main = self.rest = Term(self.total, basis, tf.cast(count, "float64"))
        self.terms = self._regularizers

    def _install_hooks(self, model: keras.Model) -> None:
        enter = self._hooks.enter_context
        watched: set[int] = set()

        def watch_trackers() -> None:
            # Trackers come into being with the compiled losses.
            for tracker in keras_internals.loss_trackers(model)[1:]:
                if id(tracker) not in watched:
                    watched.add(id(tracker))
                    enter(intercept(tracker, "update_state", self._note_output))

        def note(term: Term) -> None:
            self._tape.watch(term.value)
            self.terms.append(term)
            watch_trackers()

        enter(distribute.as_one_replica())
        enter(keras_internals.intercept_regularizers(model, self._note_regularizers))
        enter(watching_losses(model, Measure(self.rows, note)))

    def _note_output(self, *_: Any, **__: Any) -> None:
        # Keras logs an output's loss right after computing it. `LossLog` does that instead.
        self.outputs.append(self.terms[-1])

    def _note_regularizers(self, original: Callable[[], list[Any]]) -> list[tf.Tensor]:
        values = [tf.convert_to_tensor(value) for value in original()]
        self._tape.watch(values)
        self._regularizers += [Term(value, ONCE, self.rows) for value in values]
        return values


@contextlib.contextmanager
def watching_losses(model: keras.Model, hook: Callable[..., Any]) -> Iterator[None]:
    """Sends calls of the model's Keras losses to `hook(loss, original, *args)`."""
    watched: set[int] = set()
    depth = 0

    def call(loss: keras.Loss, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        depth += 1
        try:  # A loss within a loss is part of the outer one.
            return original(*args, **kwargs) if depth > 1 else hook(loss, original, *args, **kwargs)
        finally:
            depth -= 1

    def watch(loss: Any) -> None:
        if isinstance(loss, keras.Loss) and id(loss) not in watched:
            watched.add(id(loss))
            stack.enter_context(intercept(loss, "__call__", functools.partial(call, loss)))

    with contextlib.ExitStack() as stack:
        stack.enter_context(keras_internals.visiting_compiled_losses(model, watch))
        for loss in keras_internals.held(model, keras.Loss):
            watch(loss)
        yield


class Measure:
    """A hook for `watching_losses`, which hands each call's `Term` to `note`."""

    def __init__(self, rows: Any, note: Callable[[Term], None]) -> None:
        self.rows, self._note = tf.cast(rows, "float64"), note
        # What the bases name by `id`. Once freed, its `id` could pass to another object.
        self._named: list[Any] = []

    def __call__(
        self, loss: keras.Loss, original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> tf.Tensor:
        elements: list[Any] = []

        def call(original_call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            elements.append(original_call(*args, **kwargs))
            return elements[-1]

        with intercept(loss, "call", call):
            value = original(*args, **kwargs)
        if value.shape == (0,):  # Keras leaves an empty batch unreduced.
            value = tf.reduce_sum(value)
        given = {**dict(zip(("y_true", "y_pred", "sample_weight"), args, strict=False)), **kwargs}
        values = tf.convert_to_tensor(elements[-1]) if elements else value
        masks = [keras_internals.get_mask(t) for t in (given.get("y_pred"), *elements[-1:])]
        basis, count = self._divisor(loss, values, masks, given.get("sample_weight"))
        couples = values.shape.rank == 0 or isinstance(loss, _COUPLING_LOSSES)
        count = tf.stop_gradient(tf.cast(count, "float64"))
        self._note(Term(value, basis, count, loss, couples))
        return value

    def _divisor(
        self, loss: keras.Loss, values: tf.Tensor, masks: list[Any], sample_weight: Any
    ) -> tuple[Hashable, tf.Tensor]:
        """Returns the basis and the count of one call of a Keras loss."""
        if loss.reduction in ("sum", "none", None):
            return SUM, self.rows
        if values.shape.rank == 0:
            return ROWS, self.rows
        masks = [mask for mask in masks if mask is not None]
        self._named += [*masks, sample_weight]
        mask = (
            functools.reduce(tf.logical_and, [tf.cast(m, "bool") for m in masks]) if masks else None
        )
        if loss.reduction == "mean_with_sample_weight" and sample_weight is not None:
            weights = keras_internals.masked_weights(loss, sample_weight, mask)
            count = tf.reduce_sum(tf.cast(weights, "float64"))
            return ("weighted", id(sample_weight), *map(id, masks)), count
        if mask is not None:
            return ("masked", *map(id, masks)), tf.math.count_nonzero(mask)
        row_shape = values.shape[1:]
        basis = ROWS if row_shape.is_fully_defined() else ("elements", *row_shape)
        return basis, tf.size(values, out_type=tf.int64)
