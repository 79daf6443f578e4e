"""The written order of elements that were dealt to several shards in turn."""

from collections.abc import Sequence

import numpy as np

from snapshot_io._order.base import Derived, Order, group_by_piece, joined, overlaps, sliced
from snapshot_io._values.containers import offsets_of
from snapshot_io._values.dtypes import INT64, Array


class RoundRobin(Derived):
    """`base` holds one lane after another. A round takes an element from each lane that hasn't ended."""

    def __init__(self, base: Order, lanes: Sequence[int]) -> None:
        super().__init__(base, base.length)
        self._lanes = np.array(lanes, INT64)
        self._lane_starts = offsets_of(self._lanes)
        # A phase is a stretch of rounds in which no lane ends.
        self._first_rounds = np.unique(np.append(self._lanes, 0))
        widths = len(lanes) - np.sort(self._lanes).searchsorted(self._first_rounds[:-1], "right")
        self._phase_starts = offsets_of(np.diff(self._first_rounds) * widths)

    def _active(self, phase: int) -> Array:
        return np.flatnonzero(self._lanes > self._first_rounds[phase])

    def locate(self, positions: Array) -> Array:
        located = np.empty(len(positions), INT64)
        for phase, chosen in group_by_piece(self._phase_starts, positions):
            active = self._active(phase)
            rounds, turns = np.divmod(positions[chosen] - self._phase_starts[phase], len(active))
            located[chosen] = self._lane_starts[active[turns]] + self._first_rounds[phase] + rounds
        return self.base.locate(located)

    def _taken_before(self, position: int) -> Array:
        """How many elements each lane has given before `position`."""
        for phase, within, _ in overlaps(self._phase_starts, position, min(position + 1, self.length)):
            active = self._active(phase)
            rounds, turn = divmod(within, len(active))
            taken = np.minimum(self._lanes, self._first_rounds[phase] + rounds)
            taken[active[:turn]] += 1
            return np.asarray(taken)
        return self._lanes

    def unmixed(self, start: int, stop: int) -> Order:
        if stop - start == self.length:
            return self.base
        starts, stops = (self._lane_starts[:-1] + self._taken_before(position) for position in (start, stop))
        return joined([sliced(self.base, range(a, b)) for a, b in zip(starts.tolist(), stops.tolist(), strict=True)])
