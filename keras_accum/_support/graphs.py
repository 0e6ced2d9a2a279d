"""Finds all that can be reached in a graph."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def reach(start: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    """Returns `start` together with all that its neighbours lead to."""
    found = set(start)
    frontier = list(found)
    while frontier:
        new = set(neighbours(frontier.pop())) - found
        found |= new
        frontier += new
    return found
