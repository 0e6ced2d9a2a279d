"""Walks a graph of anything."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def reach(start: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    """`start`, and all that its neighbours lead to."""
    found = set(start)
    frontier = list(found)
    while frontier:
        new = set(neighbours(frontier.pop())) - found
        found |= new
        frontier += new
    return found
