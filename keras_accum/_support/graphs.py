"""Finds all that can be reached in a graph."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def reach(start: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    """Returns `start` together with all that its neighbours lead to."""
    reached = set(start)
    frontier = list(reached)
    while frontier:
        new = set(neighbours(frontier.pop())) - reached
        reached |= new
        frontier += new
    return reached
