"""Following elements through an epoch's shuffle and division, to learn their positions in the view."""

from collections.abc import Iterator

import numpy as np

from snapshot_io._order.base import Derived, Order, Origins
from snapshot_io._types.dtypes import Array

_AT_A_TIME = 4096


class Positions(Derived):
    """It is shuffled and divided exactly as its base is, but locates elements in that base, and not in storage.

    A shuffle begins by undoing the view's own, so the positions have to be traced back through `unmixed`.
    """

    def __init__(self, base: Order, origins: Origins = np.asarray) -> None:
        super().__init__(base, base.length)
        self.mixing = base.mixing
        self._origins = origins

    def locate(self, positions: Array) -> Array:
        return self._origins(positions)

    def segments(self) -> Array:
        return self.base.segments()

    def cuts_between(self, start: int, stop: int) -> Array:
        return self.base.cuts_between(start, stop)

    def unmixed(self, start: int, stop: int) -> Order:
        in_base = self.base.origins(start, stop)
        return Positions(self.base.unmixed(start, stop), lambda positions: self._origins(in_base(positions)))


def each_located(order: Order) -> Iterator[int]:
    for start in range(0, order.length, _AT_A_TIME):
        yield from order.locate(np.arange(start, min(start + _AT_A_TIME, order.length))).tolist()
