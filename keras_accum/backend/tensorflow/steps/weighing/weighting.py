"""How much each micro-batch, and each term of its loss, counts in the window."""

from typing import Any, NamedTuple

import tensorflow as tf

from keras_accum.backend.tensorflow.runtime import distribute
from keras_accum.backend.tensorflow.steps.weighing.terms import ONCE, SUM, Added, Loss
from keras_accum.window.accumulator import Accumulator

# Lets regularisers act in a window that is all padding. Any real weight drowns it.
_TINY = 2.0**-60


class Contribution(NamedTuple):
    """A micro-batch's part in the window's loss, which is `sum(objective) / sum(weight)`."""

    objective: tf.Tensor
    weight: tf.Tensor
    # About what the window's weight will come to, or None for 1. It keeps float16 in range.
    expected_weight: tf.Tensor | None = None


def by_main_term(
    loss: Loss, once: tf.Tensor, parts: tf.Tensor, summed: bool = False
) -> Contribution:
    """Gives the micro-batch one weight, which is exact if all terms share a basis.

    Args:
        loss: The micro-batch's loss.
        once: A number that sums to 1 over the window.
        parts: How many micro-batches like this one the window should hold, over all replicas.
        summed: Whether the window adds up means, with `parts` counting one step's replicas.
    """
    if loss.main.basis == SUM or summed:
        by_basis: dict[Any, Any] = {SUM: tf.ones_like(parts), ONCE: once}
        base = by_basis.get(loss.main.basis, 1 / parts)
        coefficients = [
            None if term.basis == loss.main.basis else by_basis.get(term.basis, 1 / parts)
            for term in loss.terms
        ]
        return Contribution(loss.weighted(base, coefficients), once)
    weight = loss.main.count + _TINY * tf.sign(loss.rows)
    expected = tf.where(loss.main.count > 0, weight * parts, tf.ones_like(weight))
    coefficients = [expected if term.basis == SUM else None for term in loss.terms]
    return Contribution(loss.weighted(weight, coefficients), weight, expected)


def counts(loss: Loss) -> tf.Tensor:
    """Returns the counts that `by_totals` needs summed over the window."""
    return tf.stack([term.count for term in (loss.rest, *loss.terms)])


def by_totals(loss: Loss, once: tf.Tensor, totals: tf.Tensor) -> Contribution:
    """Gives each term a weight of its own, from the window's totals. That is always exact."""
    shares = tf.unstack(tf.math.divide_no_nan(counts(loss), totals))
    by_basis: dict[Any, Any] = {SUM: 1.0, ONCE: once}
    base, *coefficients = (
        by_basis.get(term.basis, share)
        for term, share in zip((loss.rest, *loss.terms), shares, strict=True)
    )
    return Contribution(loss.weighted(base, coefficients), once)


def needs_totals(loss: Loss) -> bool:
    hidden = {loss.rest.basis} if loss.is_custom else set()
    return len(loss.bases() | hidden) > 1


def by_rows(loss: Loss, once: tf.Tensor, total_rows: Any) -> Contribution:
    """Like `by_main_term`, for a micro-batch of a large batch whose rows are known."""
    return by_main_term(loss, once, tf.cast(total_rows, "float64") / tf.maximum(loss.rows, 1.0))


def portion(added: Added, rows: Any, total_rows: Any) -> tf.Tensor:
    """Returns a micro-batch's part of what `add_loss` would have added for the whole batch."""
    value = tf.reduce_sum(added.value)
    value = tf.cast(value, "float64" if value.dtype == "float64" else "float32")
    if added.is_sum:
        return value
    fraction = tf.cast(rows, value.dtype) / tf.cast(total_rows, value.dtype)
    return tf.math.multiply_no_nan(value, fraction)


def of_applied(
    accumulator: Accumulator, count: Any, rows: Any, is_given: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """Weighs the gradients that a user's own step has computed.

    Args:
        accumulator: The one that they are applied to.
        count: What their loss was averaged over, or None if it is a sum.
        rows: The number of rows that this replica has.
        is_given: Whether the step itself has passed that count, as `weight`.

    Returns:
        What to multiply the gradients by, and what to add to the window's weight.
    """
    # A replica without rows may have NaN for a gradient.
    present, once = tf.cast(tf.sign(rows), "float64"), accumulator.window.once_per_window()
    if count is None:
        return present, once
    count = tf.cast(count, "float64")
    if accumulator.options.reduction == "sum":
        return (count if is_given else present) / distribute.replicas(), once
    return count * present, count * present
