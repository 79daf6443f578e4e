"""Waiting for a field's first value with content."""

import copy
from typing import Any

from snapshot_io._errors import Misfit
from snapshot_io._types.casting import describe
from snapshot_io._types.columns import Column
from snapshot_io._types.field_type import Collector, infer_type, says_no_dtype


class Undecided(Collector):
    """A field that began with empty values. The first value with content decides its dtype and rank."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._empties: list[Any] = []
        self._guess: Collector | None = None
        self.decided: Collector | None = None

    def add(self, value: Any) -> int:
        if self.decided is not None:
            return self.decided.add(value)
        if not says_no_dtype(value):
            collector = infer_type(value).collector(self._max_bytes)
            try:
                for empty in self._empties:
                    collector.add(empty)
            except Misfit:
                raise Misfit(
                    f"expected something like the earlier {self._empties[0]!r}, got {describe(value)}"
                ) from None
            size = collector.add(value)
            self.decided = collector
            return size
        if self._guess is None:
            self._guess = infer_type(value).collector(self._max_bytes)
        size = self._guess.add(value)
        self._empties.append(copy.deepcopy(value))
        return size

    def truncate(self, count: int) -> None:
        if count <= len(self._empties):
            self.decided = None
        del self._empties[count:]
        for collector in (self._guess, self.decided):
            if collector is not None:
                collector.truncate(count)

    def settled(self) -> Collector:
        """The collector to go on with: the decided one, or else numpy's guess."""
        collector = self.decided or self._guess
        assert collector is not None
        return collector

    def drain(self) -> list[Column]:
        return self.settled().drain()
