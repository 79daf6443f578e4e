"""The orders of several sources, whose storage lies end to end in one table."""

from collections.abc import Iterable, Iterator, Sequence

from snapshot_io._columns.dtypes import Array
from snapshot_io._order.base import Order, Origins, Run, Spans, joined


class _Forwarding(Order):
    """The order `base`, with `offset` added to its positions in storage."""

    follows_blocks = False

    def __init__(self, base: Order, offset: int, element_bytes: float) -> None:
        self.base = base
        self.length = base.length
        self.element_bytes = element_bytes
        self._offset = offset

    def locate(self, positions: Array) -> Array:
        return self.base.locate(positions) + self._offset

    def locate_one(self, position: int) -> int:
        return self.base.locate_one(position) + self._offset

    def plan(self, start: int, stop: int) -> Iterator["Spans | Array"]:
        return self._shifted(self.base.plan(start, stop))

    def plan_stretches(self, starts: Array, stops: Array) -> Iterator["Spans | Array"]:
        return self._shifted(self.base.plan_stretches(starts, stops))

    def _shifted(self, groups: Iterable["Spans | Array"]) -> Iterator["Spans | Array"]:
        offset = self._offset
        for group in groups:
            if isinstance(group, Spans):
                yield Spans([(start + offset, stop + offset) for start, stop in group.stretches], group.picks)
            else:
                yield group + offset

    def origins(self, start: int, stop: int) -> Origins:
        return self.base.origins(start, stop)


class Placed(_Forwarding):
    """An order of the source with this `number`, whose storage begins at `offset`."""

    def __init__(self, base: Order, number: int, offset: int) -> None:
        super().__init__(base, offset, base.element_bytes)
        self.number = number
        self.mixing = base.mixing

    def unmixed(self, start: int, stop: int) -> "Placed":
        return Placed(self.base.unmixed(start, stop), self.number, self._offset)


class Chained(_Forwarding):
    """Unlike a plain join, it never counts as shuffled, so its shards are slices whatever its first source is."""

    def __init__(self, base: Order, element_bytes: float) -> None:
        super().__init__(base, 0, element_bytes)

    def runs(self, start: int, stop: int) -> Iterator[Run]:
        return self.base.runs(start, stop)

    def unmixed(self, start: int, stop: int) -> Order:
        return Chained(self.base.unmixed(start, stop), self.element_bytes)


def average_bytes(orders: Sequence[Order]) -> float:
    return sum(order.length * order.element_bytes for order in orders) / max(1, sum(order.length for order in orders))


def chained(sources: Sequence[Placed]) -> Order:
    return Chained(joined(sources), average_bytes(sources))
