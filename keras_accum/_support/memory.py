"""Amounts of memory: those that users state, and what the host has left."""

import contextlib
import numbers
import pathlib

import humanfriendly
import psutil

# A container's limit and its use, as the two versions of Linux's control groups give them.
_GROUPS = pathlib.Path("/sys/fs/cgroup")
_LIMIT_AND_USE = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)


def parse_limit(value: object) -> int:
    """Returns `memory_limit` in bytes. A string needs its unit, since "8" rarely means bytes."""
    amount = 0.0
    if isinstance(value, str) and value.strip()[-1:].isalpha():
        with contextlib.suppress(humanfriendly.InvalidSize):
            amount = humanfriendly.parse_size(value)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        amount = float(value)
    if not 1 <= amount < float("inf"):
        raise ValueError(
            '`memory_limit` must be a positive number of bytes, or a string such as "8GB" or '
            f'"512MiB". Received: memory_limit={value!r}.'
        )
    return int(amount)


def free_on_host() -> int:
    """Returns the bytes that the system, or the container if there is one, has left."""
    free = psutil.virtual_memory().available
    for names in _LIMIT_AND_USE:
        with contextlib.suppress(OSError, ValueError):  # There is no such group, or no limit.
            limit, use = (int((_GROUPS / name).read_text()) for name in names)
            free = min(free, limit - use + _reclaimable((_GROUPS / names[0]).parent))
    return free


def _reclaimable(group: pathlib.Path) -> int:
    """Returns the bytes of a group's cached files, which the system drops when it needs room."""
    counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
    return int(counts.get("inactive_file", 0)) + int(counts.get("active_file", 0))
