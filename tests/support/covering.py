"""Chooses among the combinations of a test's parameters, since their product is too slow to run.

`make test` runs one case of each test, or each value of each parameter if the test is marked
`each_value`. `make test-slow` runs all the others, and CI a share of them.
"""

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


def _with_each_value(items):
    """Returns a few items that have all values among them."""
    values = {item: set(_values(item)) for item in items}
    chosen, uses, missing = [], [], set().union(*values.values())
    while missing:
        # Among equals, values take turns, so that no value of a short list is favoured.
        best = max(
            items, key=lambda i: (len(values[i] & missing), -sum(map(uses.count, values[i])))
        )
        chosen.append(best)
        uses += values[best]
        missing -= values[best]
    return chosen


def sample(items):
    """The cases for `make test`. The name picks one, so that the tests differ in their choice."""
    if not items or items[0].get_closest_marker("each_value"):
        return _with_each_value(items)
    return [items[zlib.crc32(items[0].originalname.encode()) % len(items)]]


def share(items, turn, parts):
    """Each case is in one of the parts. Those that are marked `always` are in all."""
    parts = min(parts, len(items))  # No part is empty, since pytest fails if it runs no test.
    return [
        item
        for i, item in enumerate(items)
        if (i - turn) % parts == 0 or item.get_closest_marker("always")
    ]


def in_groups(items, size, quick=1):
    """One plan for each group is far quicker than one for each. Every `quick`-th is not slow."""
    starts = range(0, len(items), size)
    return [
        pytest.param(items[i : i + size], id=str(i), marks=[pytest.mark.slow] if n % quick else [])
        for n, i in enumerate(starts)
    ]
