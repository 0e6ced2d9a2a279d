"""Estimates a peak of memory, from the order in which tensors are made and read."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from keras_accum.plan.nodes import Origin


class Allocation(NamedTuple):
    """A tensor that takes memory of its own. `origin` is the traced op that it is made for."""

    size: float
    origin: Origin | None = None


class Event(NamedTuple):
    """What one op reads and makes, by keys for its tensors.

    A result that shares the memory of another tensor has that one's key in place of an allocation.
    A tensor that it `may_overwrite` makes room for its results, if nothing reads that later.
    """

    reads: Iterable[Hashable]
    makes: Mapping[Hashable, Allocation | Hashable]
    may_overwrite: Iterable[Hashable] = ()


def at_peak(events: Sequence[Event]) -> list[Allocation]:
    """Returns the tensors that are alive when they take the most memory, largest first.

    A tensor lives from the op that makes it to the last one that reads it.
    """
    owners: dict[Hashable, Hashable] = {}
    sizes: dict[Hashable, Allocation] = {}
    spans: dict[Hashable, list[int]] = {}
    for now, event in enumerate(events):
        for key in (owners.get(key) for key in event.reads):
            if key in spans:
                spans[key][1] = now
        for key in spans.keys() & map(owners.get, event.may_overwrite):
            spans[key][1] = now - 1
        for key, made in event.makes.items():
            if key in owners:
                continue
            owners[key] = key if isinstance(made, Allocation) else owners.get(made)
            if isinstance(made, Allocation):
                sizes[key], spans[key] = made, [now, now]
    changes = [0.0] * (len(events) + 1)
    for key, (first, last) in spans.items():
        changes[first] += sizes[key].size
        changes[last + 1] -= sizes[key].size
    levels = list(itertools.accumulate(changes))
    peak = levels.index(max(levels))
    alive = [sizes[key] for key, (first, last) in spans.items() if first <= peak <= last]
    return sorted(alive, key=lambda tensor: -tensor.size)
