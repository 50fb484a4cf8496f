"""Walking a graph without recursion: a user's chain of operators can outrun Python's stack."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from torch import fx

T = TypeVar("T")


def between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    """The nodes after `first` and before `last`, in the graph's order."""
    while (first := first.next) is not last:
        yield first


def depth_first(start: T, neighbours: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Each node that can be reached from `start`, once, and after its neighbours."""
    seen, path = {start}, [(start, iter(neighbours(start)))]
    while path:
        node, waiting = path[-1]
        if (following := next((each for each in waiting if each not in seen), None)) is None:
            path.pop()
            yield node
        else:
            seen.add(following)
            path.append((following, iter(neighbours(following))))
