"""The orders of several sources, whose storage lies end to end in one table."""

from collections.abc import Iterable, Iterator, Sequence

from snapshot_io._columns.dtypes import Array
from snapshot_io._order.base import Order, OrderExtent, PositionMap, SpanGroup, joined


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

    def plan(self, start: int, stop: int) -> Iterator["SpanGroup | Array"]:
        return self._shifted(self.base.plan(start, stop))

    def plan_stretches(self, starts: Array, stops: Array) -> Iterator["SpanGroup | Array"]:
        return self._shifted(self.base.plan_stretches(starts, stops))

    def _shifted(self, groups: Iterable["SpanGroup | Array"]) -> Iterator["SpanGroup | Array"]:
        offset = self._offset
        for group in groups:
            if isinstance(group, SpanGroup):
                yield SpanGroup([(start + offset, stop + offset) for start, stop in group.stretches], group.picks)
            else:
                yield group + offset

    def origins(self, start: int, stop: int) -> PositionMap:
        return self.base.origins(start, stop)


class SourceOrder(_Forwarding):
    """An order of the source with this `number`, whose storage begins at `offset`."""

    def __init__(self, base: Order, number: int, offset: int) -> None:
        super().__init__(base, offset, base.element_bytes)
        self.number = number
        self.mixing = base.mixing

    def unmixed(self, start: int, stop: int) -> "SourceOrder":
        return SourceOrder(self.base.unmixed(start, stop), self.number, self._offset)


class _Chained(_Forwarding):
    """The order of a concat.

    Unlike a plain join, it never counts as shuffled, so its shards are slices whatever its first source is.
    """

    def __init__(self, base: Order, element_bytes: float) -> None:
        super().__init__(base, 0, element_bytes)

    def extents(self, start: int, stop: int) -> Iterator[OrderExtent]:
        return self.base.extents(start, stop)

    def unmixed(self, start: int, stop: int) -> Order:
        return _Chained(self.base.unmixed(start, stop), self.element_bytes)


def average_bytes(orders: Sequence[Order]) -> float:
    return sum(order.length * order.element_bytes for order in orders) / max(1, sum(order.length for order in orders))


def chained(sources: Sequence[SourceOrder]) -> Order:
    return _Chained(joined(sources), average_bytes(sources))
