"""Attributes that are computed on first use, with no lock."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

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
