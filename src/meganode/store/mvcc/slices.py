"""Long work is a generator, so that whoever drives it can do other things between its slices."""

import heapq
from array import array
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
Sliced = Generator[int, None, T]
"""Yields the bytes of reply that each slice has gathered."""


def at_once(work: Sliced[T]) -> T:
    try:
        while True:
            next(work)
    except StopIteration as finished:
        result: T = finished.value
        return result


def chunks(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def sort(
    chunks: Iterable[Sequence[T]], key: Callable[[T], Any] | None = None, descending: bool = False
) -> Sliced[Iterator[T]]:
    """Sorts one chunk in each slice. The rest of the work is done as the result is read."""
    runs: list[Iterator[Any]] = []
    for chunk in chunks:
        if runs:
            yield 0
        # Only positions are kept. An object for each message would take one long step to collect, or free.
        keys: list[Any] = list(map(key, chunk) if key else chunk)
        order = sorted(range(len(keys)), key=keys.__getitem__, reverse=descending)
        runs.append(map(chunk.__getitem__, array("L", order)))
    return heapq.merge(*runs, key=key, reverse=descending)
