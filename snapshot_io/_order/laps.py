"""A source of a mix that starts again when it runs out. Like the shuffles, this must stay the same in every release."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from snapshot_io._order.base import (
    Derived,
    Order,
    Origins,
    Run,
    Spans,
    group_by_piece,
    joined,
    overlaps,
    plan_by_piece,
    sliced,
)
from snapshot_io._order.cuts import EvenCuts
from snapshot_io._order.permutation import derive_key, scramble
from snapshot_io._order.shuffles import DEFAULT_WINDOW_BYTES, shuffled
from snapshot_io._types.dtypes import INT64, Array

# Laps this short may be millions, so many of them are shuffled and read at once.
_SHORT_LAP = 1024
_LAPS_KEPT = 64


def repeated(base: Order, length: int, key: int) -> Order:
    """`length` elements: those of `base` as they are, and then again and again in new orders."""
    if length <= base.length:
        return sliced(base, range(length))
    return _ShortLaps(base, length, key) if base.length <= _SHORT_LAP else _Laps(base, length, key)


class _ShortLaps(Derived):
    def __init__(self, base: Order, length: int, key: int) -> None:
        super().__init__(base, length)
        self.follows_blocks = False
        self._key = key

    def locate(self, positions: Array) -> Array:
        size = self.base.length
        lap_of_each, within = np.divmod(positions, size)
        laps, rows = np.unique(lap_of_each, return_inverse=True)
        shuffled_positions = np.empty(len(positions), INT64)
        for number, chosen in group_by_piece(EvenCuts(len(laps), _SHORT_LAP), rows):
            own = laps[number * _SHORT_LAP : (number + 1) * _SHORT_LAP]
            orders = scramble(own[:, None] * size + np.arange(size), self._key).argsort(axis=1)
            orders[own == 0] = np.arange(size)
            shuffled_positions[chosen] = orders[rows[chosen] % _SHORT_LAP, within[chosen]]
        return self.base.locate(shuffled_positions)


class _Laps(Derived):
    def __init__(self, base: Order, length: int, key: int, are_unmixed: bool = False) -> None:
        super().__init__(base, length)
        self.follows_blocks = False
        self._key = key
        self._are_unmixed = are_unmixed
        self._cuts = EvenCuts(length, base.length)
        self._made: dict[int, Order] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_made": {}}

    def _lap(self, number: int) -> Order:
        if (lap := self._made.get(number)) is not None:
            return lap
        lap = shuffled(self.base, derive_key(self._key, "lap", number), DEFAULT_WINDOW_BYTES) if number else self.base
        if self._are_unmixed:
            lap = lap.unmixed(0, lap.length)
        if len(self._made) >= _LAPS_KEPT:
            self._made.clear()
        self._made[number] = lap
        return lap

    def locate(self, positions: Array) -> Array:
        located = np.empty(len(positions), INT64)
        for number, chosen in group_by_piece(self._cuts, positions):
            located[chosen] = self._lap(number).locate(positions[chosen] % self.base.length)
        return located

    def locate_one(self, position: int) -> int:
        number, within = divmod(position, self.base.length)
        return self._lap(number).locate_one(within)

    def plan(self, start: int, stop: int) -> Iterator["Spans | Array"]:
        for number, first, last in overlaps(self._cuts, start, stop):
            yield from self._lap(number).plan(first, last)

    def plan_stretches(self, starts: Array, stops: Array) -> Iterator["Spans | Array"]:
        return plan_by_piece(self._cuts, starts, stops, self._lap)

    def runs(self, start: int, stop: int) -> Iterator[Run]:
        end_of_first = self.base.length
        if start < end_of_first:
            yield from self._lap(0).runs(start, min(stop, end_of_first))
        if stop > end_of_first:
            yield Run(self, max(start, end_of_first), stop)

    def unmixed(self, start: int, stop: int) -> Order:
        """Every element stays in its lap."""
        if self._are_unmixed or start == stop:
            return super().unmixed(start, stop)
        size = self.base.length
        inner_start = min(stop, -(-start // size) * size)
        inner_stop = max(inner_start, stop // size * size)
        inner = sliced(_Laps(self.base, self.length, self._key, are_unmixed=True), range(inner_start, inner_stop))
        return joined([*self._part_of_lap(start, inner_start), inner, *self._part_of_lap(inner_stop, stop)])

    def _part_of_lap(self, start: int, stop: int) -> Iterator[Order]:
        for number, first, last in overlaps(self._cuts, start, stop):
            yield self._lap(number).unmixed(first, last)

    def origins(self, start: int, stop: int) -> Origins:
        if self._are_unmixed or start == stop:
            return super().origins(start, stop)
        size = self.base.length

        def find(positions: Array) -> Array:
            found = np.empty(len(positions), INT64)
            for number, chosen in group_by_piece(self._cuts, positions + start):
                begin = number * size
                first, last = max(start - begin, 0), min(stop - begin, size)
                in_lap = self._lap(number).origins(first, last)
                found[chosen] = begin + in_lap(positions[chosen] + start - begin - first)
            return found

        return find
