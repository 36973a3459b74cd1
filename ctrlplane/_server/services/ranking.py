"""Picks the best few of many items, one item at a time, so that no long sort holds the server."""

import heapq
from typing import Generic, TypeVar

T = TypeVar("T")


class Ranking(Generic[T]):
    """Keeps the `limit` items of the highest rank. Among equals, the later ones rank higher."""

    def __init__(self, limit: int) -> None:
        self.count = 0
        self._limit = limit
        self._heap: list[tuple[float, int, T]] = []

    def add(self, item: T, rank: float) -> None:
        self.count += 1
        if len(self._heap) < self._limit:
            heapq.heappush(self._heap, (rank, self.count, item))
        elif rank >= self._heap[0][0]:
            heapq.heapreplace(self._heap, (rank, self.count, item))

    def best(self) -> list[T]:
        return [item for _, _, item in sorted(self._heap, reverse=True)]
