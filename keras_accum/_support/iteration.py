"""Ways to go through a graph or a list that Python does not have."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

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


def spans(lengths: Iterable[Any]) -> list[tuple[Any, Any]]:
    """Returns where each stretch starts and stops, if stretches of these lengths lie end to end."""
    return list(itertools.pairwise(itertools.accumulate(lengths, initial=0)))
