"""Chooses among the combinations of a test's parameters, since their product is too slow to run.

`make test` runs one case of each test, or each value of each parameter if the test is marked
`each_value`. With `make test-slow`, each pair of values has run.
"""

import collections
import itertools
import zlib

import pytest


def _values(item):
    """One key for each `parametrize` and each parametrised fixture of the test."""
    params = dict(item.callspec.params)
    keys = []
    for mark in item.iter_markers("parametrize"):
        names = mark.args[0]
        names = [name.strip() for name in names.split(",")] if isinstance(names, str) else names
        keys.append(tuple((name, id(params.pop(name))) for name in names))
    return keys + [(name, id(value)) for name, value in params.items()]


def cover(items, together, chosen=()):
    """Returns `chosen` and a few more items, which have all sets of so many values among them."""
    sets = {}
    for item in items:
        values = _values(item)
        sets[item] = set(itertools.combinations(values, min(together, len(values))))
    chosen, uses = list(chosen), []
    missing = set().union(*sets.values()).difference(*(sets[item] for item in chosen))
    while missing:
        # Among equals, values take turns, so that no value of a short list is favoured.
        best = max(items, key=lambda i: (len(sets[i] & missing), -sum(map(uses.count, _values(i)))))
        chosen.append(best)
        uses += _values(best)
        missing -= sets[best]
    return chosen


def sample(items):
    """The cases for `make test`. The name picks one, so that the tests differ in their choice."""
    if not items or items[0].get_closest_marker("each_value"):
        return cover(items, 1)
    return [items[zlib.crc32(items[0].originalname.encode()) % len(items)]]


def share(items, turn, parts):
    """At least one case of each test. Any `parts` turns in a row run all cases."""
    by_test = collections.defaultdict(list)
    for item in items:
        by_test[item.function].append(item)
    kept = {item for own in by_test.values() for item in own[turn % min(parts, len(own)) :: parts]}
    return [item for item in items if item in kept]


def in_groups(items, size, quick=1):
    """One plan for each group is far quicker than one for each. Every `quick`-th is not slow."""
    starts = range(0, len(items), size)
    return [
        pytest.param(items[i : i + size], id=str(i), marks=[pytest.mark.slow] if n % quick else [])
        for n, i in enumerate(starts)
    ]
