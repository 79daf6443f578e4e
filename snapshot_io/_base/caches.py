"""Caches under one budget. They never make a thread wait, so that neither threads nor a fork can deadlock on one."""

import os
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from snapshot_io._base.limits import KIB, MIB

T = TypeVar("T")

BUDGET_BYTES = 64 * MIB
_ENTRY_BYTES = 400  # What an entry's key and its place in the account take.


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


class _Budget:
    """The account of what all caches hold. Each entry is named by a weak reference to its cache, and its key."""

    def __init__(self) -> None:
        self._weights: OrderedDict[Any, int] = OrderedDict()
        self._total = 0
        self._uncounted: deque[tuple[Any, int]] = deque()
        self.adding: set[object] = set()  # The calls of `add` under way. A Ctrl-C could leave a lock locked for good.

    def add(self, entry: Any, weight: int) -> None:
        self._uncounted.append((entry, weight))
        call = object()
        try:
            self.adding.add(call)
            # If another is under way, it or the next one counts this entry too.
            if len(self.adding) == 1:
                while self._uncounted:
                    self._count(*self._uncounted.popleft())
        finally:
            self.adding.discard(call)

    def _count(self, entry: Any, weight: int) -> None:
        self._total += weight - self._weights.pop(entry, 0)
        while self._weights and self._total > BUDGET_BYTES:
            (reference, key), freed = self._weights.popitem(last=False)
            self._total -= freed
            if (cache := reference()) is not None:
                cache.forget(key)
        self._weights[entry] = weight


_BUDGET = _Budget()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_BUDGET.adding.clear)


class Cache(Generic[T]):
    """A cache of what can be found again. Once all caches hold over BUDGET_BYTES, their oldest entries are forgotten.

    Its entries go when it does, and a copy in another process starts empty.
    """

    def __init__(self) -> None:
        self._entries: dict[Any, T] = {}
        self.get = self._entries.get
        self._reference = weakref.ref(self)
        hash(self._reference)  # It can't be hashed for the first time once we are gone, and may be counted only then.

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, ()

    def put(self, key: Any, value: T, weight: int = 4 * KIB) -> T:
        """`weight` is about the bytes that the value takes. The entry becomes the newest."""
        self._entries[key] = value
        _BUDGET.add((self._reference, key), weight + _ENTRY_BYTES)
        return value

    def forget(self, key: Any) -> None:
        self._entries.pop(key, None)
