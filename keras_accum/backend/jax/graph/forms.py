"""Forms, which say how the micro-batches' parts of a value make up the whole."""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from keras_accum.statistics import moments


class Along(NamedTuple):
    """The parts lie side by side along an axis.

    The axis is made of `segments` of these lengths, and a part has its share of each. There are
    several after a concatenation of rows, or a reshape that puts another axis in front of them.
    """

    axis: int
    segments: tuple[int, ...]


class Combined(enum.Enum):
    """Each part has the whole shape, and this function of all parts gives the value."""

    SUM = enum.member(functools.partial(jnp.sum, axis=0))
    PRODUCT = enum.member(functools.partial(jnp.prod, axis=0))
    MAX = enum.member(functools.partial(jnp.max, axis=0))
    MIN = enum.member(functools.partial(jnp.min, axis=0))
    POOLED = enum.member(moments.pool)


# None says that each part is the whole value.
Form: TypeAlias = Along | Combined | None


class Cut(NamedTuple):
    """Given its inputs in the first of these forms, an op gives its results in the rest.

    `run(part, *inputs)` computes them, where the op as it was traced will not do.
    """

    forms: tuple[Form, ...]
    run: Callable[..., Sequence[jax.Array]] | None = None


class MicroBatch(NamedTuple):
    """A micro-batch. Each segment has `units` equal pieces, and it takes `size` from `start` on.

    `mesh_axis` names the devices that each run a loop of their own, if there are several.
    """

    start: int | jax.Array
    size: int
    units: int
    mesh_axis: str | None = None

    def length(self, whole: int) -> int:
        return whole // self.units * self.size

    def shape(self, whole: Sequence[int], form: Form) -> tuple[int, ...]:
        axis = form.axis if isinstance(form, Along) else None
        return tuple(self.length(n) if a == axis else n for a, n in enumerate(whole))

    def positions(self, form: Along) -> jax.Array:
        """Returns where this part's entries lie along the whole axis."""
        lengths = np.array(form.segments)
        counts, offsets = lengths // self.units * self.size, np.cumsum(lengths) - lengths
        first = np.arange(counts.sum()) + np.repeat(offsets - np.cumsum(counts) + counts, counts)
        strides = np.repeat(lengths // self.units, counts)
        return first.astype("int32") + self.start * strides.astype("int32")

    def take(self, whole: jax.Array, form: Form) -> jax.Array:
        """Returns this part of a value. To a sum, the first part brings all of it."""
        whole = jnp.asarray(whole)
        if not isinstance(form, Along):
            assert form is Combined.SUM
            return jnp.where(self.start == 0, whole, jnp.zeros_like(whole))
        if len(form.segments) > 1:
            return jnp.take(whole, self.positions(form), form.axis, mode="clip")
        length = form.segments[0]
        offset = self.start * (length // self.units)
        return lax.dynamic_slice_in_dim(whole, offset, self.length(length), form.axis)

    def put(self, whole: jax.Array, part: jax.Array, form: Along) -> jax.Array:
        if len(form.segments) > 1:
            return whole.at[(*[slice(None)] * form.axis, self.positions(form))].set(part)
        offset = self.start * (form.segments[0] // self.units)
        return lax.dynamic_update_slice_in_dim(whole, part, offset, form.axis)


class Cutting(NamedTuple):
    """How a batch of so many `rows` is cut.

    It has `units` equal pieces, which the `devices` share evenly. Each of them goes through its
    own in micro-batches of `size` pieces, and the last of those may be short.
    """

    rows: int
    units: int
    size: int
    devices: int = 1

    @classmethod
    def of(cls, counts: Sequence[int], micro_batch_size: int, devices: int = 1) -> "Cutting":
        """Cuts the most rows to this size, and inputs with other counts into as many parts."""
        rows = units = max(counts, default=1)
        devices = 1 if rows % devices else devices
        for count in sorted(counts, reverse=True):
            common = math.gcd(units, count)
            if rows // common <= micro_batch_size and common % devices == 0 and count > 1:
                units = common
        size = min(micro_batch_size // (rows // units), units // devices)
        # The largest pieces let the most reshapes keep them apart.
        merged = math.gcd(units // devices, size)
        return cls(rows, units // merged, size // merged, devices)

    @property
    def is_uncut(self) -> bool:
        """Whether each device has a single micro-batch."""
        return self.size * self.devices >= self.units

    def fits(self, form: Form) -> bool:
        return not isinstance(form, Along) or all(n and n % self.units == 0 for n in form.segments)

    def parts(self) -> list[MicroBatch]:
        share = self.units // self.devices
        return [
            MicroBatch(device * share + start, min(self.size, share - start), self.units)
            for device in range(self.devices)
            for start in range(0, share, self.size)
        ]
