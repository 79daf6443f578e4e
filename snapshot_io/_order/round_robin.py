"""The written order of elements that were dealt to several shards in turn."""

from collections.abc import Sequence

import numpy as np

from snapshot_io._base.round_robin import phases, positions_in_phase
from snapshot_io._columns.containers import offsets_of
from snapshot_io._columns.dtypes import INT64, Array
from snapshot_io._order.base import Derived, Order, PositionMap, group_by_piece, joined, sliced


class RoundRobin(Derived):
    """The order in which shards of these lengths took turns. `base` holds one shard after another."""

    def __init__(self, base: Order, lengths: Sequence[int]) -> None:
        super().__init__(base, base.length)
        self._lengths = np.array(lengths, INT64)
        self._shard_starts = offsets_of(self._lengths)[:-1]
        self._rounds_before = [0]
        phase_sizes = []
        for active, rounds in phases(lengths, lambda length: length - self._rounds_before[-1]):
            self._rounds_before.append(self._rounds_before[-1] + rounds)
            phase_sizes.append(rounds * len(active))
        self._phase_starts = offsets_of(phase_sizes)

    def _active(self, phase: int) -> Array:
        return np.flatnonzero(self._lengths > self._rounds_before[phase])

    def locate(self, positions: Array) -> Array:
        located = np.empty(len(positions), INT64)
        for phase, chosen in group_by_piece(self._phase_starts, positions):
            starts = self._shard_starts[self._active(phase)] + self._rounds_before[phase]
            located[chosen] = positions_in_phase(positions[chosen] - self._phase_starts[phase], starts)
        return self.base.locate(located)

    def _taken_before(self, position: int) -> Array:
        """How many elements each shard has given before `position`."""
        if position == self.length:
            return self._lengths
        phase = int(self._phase_starts.searchsorted(position, "right")) - 1
        active = self._active(phase)
        whole_rounds, turns_in_last_round = divmod(position - int(self._phase_starts[phase]), len(active))
        taken = np.minimum(self._lengths, self._rounds_before[phase] + whole_rounds)
        taken[active[:turns_in_last_round]] += 1
        return np.asarray(taken)

    def unmixed(self, start: int, stop: int) -> Order:
        if stop - start == self.length:
            return self.base
        starts = (self._shard_starts + self._taken_before(start)).tolist()
        stops = (self._shard_starts + self._taken_before(stop)).tolist()
        return joined([sliced(self.base, range(a, b)) for a, b in zip(starts, stops, strict=True)])

    def origins(self, start: int, stop: int) -> PositionMap:
        firsts = self._taken_before(start)
        offsets = offsets_of(self._taken_before(stop) - firsts)

        def find(positions: Array) -> Array:
            shards = offsets.searchsorted(positions, "right") - 1
            rounds = firsts[shards] + positions - offsets[shards]
            found = np.empty(len(positions), INT64)
            for phase, chosen in group_by_piece(np.array(self._rounds_before), rounds):
                active = self._active(phase)
                turns = (rounds[chosen] - self._rounds_before[phase]) * len(active) + active.searchsorted(
                    shards[chosen]
                )
                found[chosen] = self._phase_starts[phase] + turns
            return found

        return find
