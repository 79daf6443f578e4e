"""A cache for what readers parse."""

import threading
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class BoundedCache(Generic[T]):
    """Forgets its oldest entries beyond a total weight. A copy in another process starts empty."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[Any, T] = {}
        self._weights: dict[Any, int] = {}
        self._total = 0
        self._lock = threading.Lock()
        self.get = self._entries.get

    def __reduce__(self) -> tuple[Any, ...]:
        return BoundedCache, (self._capacity,)

    def put(self, key: Any, value: T, weight: int) -> T:
        # Never waiting means that a fork at a bad moment can't hang the child.
        if key not in self._entries and self._lock.acquire(blocking=False):
            try:
                while self._entries and self._total + weight > self._capacity:
                    oldest = next(iter(self._entries))
                    del self._entries[oldest]
                    self._total -= self._weights.pop(oldest)
                self._weights[key] = weight
                self._entries[key] = value
                self._total += weight
            finally:
                self._lock.release()
        return value
