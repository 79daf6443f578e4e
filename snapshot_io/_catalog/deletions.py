"""Deletions: a set of deleted rows as a manifest stores it, and the arithmetic between rows and positions."""

import bisect
from collections.abc import Sequence

import numpy as np

from snapshot_io._base.errors import Malformed
from snapshot_io._columns.containers import cut_ranges, offsets_of
from snapshot_io._columns.dtypes import INT64, Array
from snapshot_io._proto.snapshot_pb2 import Manifest

_MOST_ROWS = 2**62


class Deletions:
    """The deleted rows of a sequence. A position counts only the others.

    `runs` has how many stay, how many are deleted, how many stay, and so on. All the rest stay.
    """

    def __init__(self, runs: "Sequence[int] | Array" = ()) -> None:
        self.runs = np.asarray(runs, INT64)
        # Stretch n of the rows that stay begins at the position cuts[n], after shifts[n] deleted ones.
        self._cuts = np.append(offsets_of(self.runs[::2]), _MOST_ROWS)
        self._shifts = offsets_of(self.runs[1::2])
        self._cut_list = self._cuts.data  # Indexing a memoryview gives plain ints.
        self.count = int(self._shifts[-1])

    @classmethod
    def of(cls, stays: Array) -> "Deletions":
        changes = np.flatnonzero(np.diff(stays, prepend=True, append=True))
        return cls(np.diff(changes, prepend=0))

    @classmethod
    def stored_in(cls, manifest: Manifest, number: int) -> "Deletions":
        if not number:
            return NONE_DELETED
        if number > len(manifest.deletions):
            raise Malformed("it lacks a list of deletions")
        stored = manifest.deletions[number - 1].runs
        runs = np.array(stored, np.uint64)
        if len(runs) % 2 or runs.sum(dtype=float) >= _MOST_ROWS / 2 or not runs[1:].all():
            raise Malformed("a list of deletions is impossible")
        return cls(runs.astype(INT64))

    @property
    def end(self) -> int:
        """The row after the last one that is deleted."""
        return int(self._cuts[-2]) + self.count

    def mask(self, num_rows: int) -> Array:
        """True for each row that stays."""
        return np.repeat(np.arange(len(self.runs) + 1) % 2 == 0, np.append(self.runs, num_rows - self.end))

    def after(self, stays: Array) -> "Deletions":
        """These, and the further ones that a mask over all the positions makes."""
        mask = self.mask(len(stays) + self.count)
        mask[mask.copy()] = stays
        return Deletions.of(mask)

    def before(self, position: int) -> "Deletions":
        """Those that come before some element of the first `position`."""
        return Deletions(self.runs[: 2 * int(self._cuts[1:].searchsorted(position))])

    def rows(self, positions: Array) -> Array:
        return np.asarray(positions + self._shifts[self._cuts.searchsorted(positions, "right") - 1])

    def row(self, position: int) -> int:
        return (
            position + int(self._shifts[bisect.bisect_right(self._cut_list, position) - 1]) if self.count else position
        )

    def positions(self, rows: Array) -> Array:
        """How many of the rows before each stay."""
        stretches = (self._cuts[1:-1] + self._shifts[:-1]).searchsorted(rows, "right")
        return np.asarray(np.maximum(rows - self._shifts[stretches], self._cuts[stretches]))

    def ranges(self, starts: Array, stops: Array) -> tuple[Array, Array]:
        """The rows at some ranges of positions, as ranges."""
        if not self.count:
            return starts, stops
        if len(starts) == 1:  # As in a scan, for which this is several times as quick.
            first, end = (
                bisect.bisect_right(self._cut_list, starts[0]) - 1,
                bisect.bisect_left(self._cut_list, stops[0]),
            )
            cuts, shifts = self._cuts[first : end + 1].copy(), self._shifts[first:end]
            cuts[0], cuts[-1] = starts[0], stops[0]
            return cuts[:-1] + shifts, cuts[1:] + shifts
        starts, stops, stretches = cut_ranges(self._cuts, starts, stops)
        shifts = self._shifts[stretches]
        return starts + shifts, stops + shifts


NONE_DELETED = Deletions()
