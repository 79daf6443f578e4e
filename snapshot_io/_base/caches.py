"""Caches that never make a thread wait, so that neither threads nor a fork can deadlock on one."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

T = TypeVar("T")


if TYPE_CHECKING:
    from functools import cached_property as cached_property  # noqa: TID251
else:

    class cached_property:
        """A `functools.cached_property` as Python 3.12 has it.

        Before 3.12 all instances share one lock for each property. Views refer to each other, so two threads can take
        two such locks in opposite orders, and a fork can copy one that is held. Here two threads may both compute the
        value, and both get the one that was stored first.
        """

        def __init__(self, function: Callable[[Any], Any]) -> None:
            self._function = function
            self.__doc__ = function.__doc__

        def __set_name__(self, owner: type, name: str) -> None:
            self._name = name
            # Pickle goes through an instance's own dict, and fails if another thread adds a value meanwhile.
            if getattr(owner, "__getstate__", None) is getattr(object, "__getstate__", None):
                owner.__getstate__ = lambda instance: vars(instance).copy()

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            return self if instance is None else vars(instance).setdefault(self._name, self._function(instance))


class BoundedCache(Generic[T]):
    """A cache that forgets its oldest entries beyond a total weight. A copy in another process starts empty."""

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
