"""Dealing segments to the windows of a shuffle, in closed form: from a length and an average size alone.

Think of a table with a row for each window, and a column for each stretch of neighbouring elements. A cell is a
segment. Each column's segments are permuted among the rows, so a window holds every class of sorted data, and the
result is the table read row by row. The last row may be short. Nothing here may change between releases.
"""

import math
from collections.abc import Iterator

import numpy as np

from snapshot_io._limits import KIB
from snapshot_io._order.base import INDEX_BYTES, Derived, Mixing, Order, Spans, overlaps
from snapshot_io._order.cuts import EvenCuts
from snapshot_io._order.permutation import derive_key, golden_steps, permute, scramble
from snapshot_io._types.containers import offsets_of
from snapshot_io._types.dtypes import INT64, Array

# A default window then draws from 342 places, and a batch of 256 from about 180 of them.
_DEFAULT_SEGMENT_BYTES = 96 * KIB
_LEAST_SEGMENTS_IN_FULL_WINDOW = 32


def _bytes_in_memory(order: Order) -> float:
    return order.length * (order.element_bytes + INDEX_BYTES)


def window_length(order: Order, mixing: Mixing) -> int:
    """The elements in each window but the last, which may have fewer."""
    windows = int(_bytes_in_memory(order) // mixing.window_bytes) + 1
    return max(1, -(-order.length // windows))


def _segments_in_full_window(mixing: Mixing) -> int:
    segment_bytes = mixing.segment_bytes or _DEFAULT_SEGMENT_BYTES
    return max(_LEAST_SEGMENTS_IN_FULL_WINDOW, math.ceil(mixing.window_bytes / segment_bytes))


def segment_count(order: Order, mixing: Mixing) -> int:
    """About how many segments an order is cut into."""
    segment_bytes = mixing.window_bytes / _segments_in_full_window(mixing)
    return min(order.length, math.ceil(_bytes_in_memory(order) / segment_bytes))


class Dealt(Derived):
    """Its arrays have an entry for each column, in the order that a row visits them."""

    def __init__(self, base: Order, mixing: Mixing) -> None:
        super().__init__(base, base.length)
        self._key = derive_key(mixing.key, "deal")
        self._row_length = row_length = window_length(base, mixing)
        whole_rows, in_last_row = divmod(self.length, row_length)
        columns = segment_count(base, mixing)
        if row_length < self.length:
            columns = _segments_in_full_window(mixing)
        numbers = np.arange(min(columns, row_length))
        self._cuts = np.arange(len(numbers) + 1) * row_length // len(numbers)
        self._widths = np.diff(self._cuts)
        sizes = whole_rows * self._widths + np.clip(in_last_row - self._cuts[:-1], 0, self._widths)
        self._whole_segments = sizes // self._widths
        self._row_shifts = (scramble(numbers, self._key) >> np.uint64(1)).astype(INT64) % self._whole_segments
        # Columns that follow each other in a row lie far apart in the base, so any span of a row is spread too.
        in_base_order = np.argsort(golden_steps(numbers, derive_key(mixing.key, "arrange")), kind="stable")
        self._stretch_starts = np.empty(len(numbers), INT64)
        # Turning the base by a seeded amount gives other segments and stretches in each epoch.
        self._stretch_starts[in_base_order] = offsets_of(sizes[in_base_order])[:-1] + mixing.key % self.length

    def _segment_starts(self, rows: Array, columns: Array) -> Array:
        """In the base, whose end is joined to its start."""
        counts = self._whole_segments[columns]
        segments = rows.copy()  # A column's last segment stays in the last row if it isn't whole.
        for count in {int(counts.min()), int(counts.max())}:
            own = np.flatnonzero((counts == count) & (rows < count))
            segments[own] = permute((rows[own] + self._row_shifts[columns[own]]) % count, count, self._key)
        return np.asarray((self._stretch_starts[columns] + segments * self._widths[columns]) % self.length)

    def locate(self, positions: Array) -> Array:
        if not len(positions):
            return positions
        rows, within = np.divmod(positions, self._row_length)
        columns = self._cuts.searchsorted(within, "right") - 1
        return self.base.locate((self._segment_starts(rows, columns) + within - self._cuts[columns]) % self.length)

    def plan(self, start: int, stop: int) -> Iterator["Spans | Array"]:
        for row, row_start, row_stop in overlaps(EvenCuts(self.length, self._row_length), start, stop):
            cuts = np.clip(self._cuts, row_start, row_stop)
            columns = np.flatnonzero(np.diff(cuts))
            firsts = self._segment_starts(np.full(len(columns), row), columns)
            starts = (firsts + cuts[columns] - self._cuts[columns]) % self.length
            yield from self.base.plan_stretches(*self._cut_at_the_end(starts, starts + np.diff(cuts)[columns]))

    def _cut_at_the_end(self, starts: Array, stops: Array) -> tuple[Array, Array]:
        """The same stretches, with the one that goes round the base's end, if any does, in two."""
        past = np.flatnonzero(stops > self.length)
        if not len(past):
            return starts, stops
        rests = stops[past] - self.length
        return np.insert(starts, past + 1, 0), np.insert(np.minimum(stops, self.length), past + 1, rests)
