"""Shuffled orders, and shards of them. Nothing here may change between releases, since saved states rest on it.

A windowed shuffle has two steps. `Dealt` shuffles segments of neighbours, or `_SegmentsShuffled` does where those
follow the stored blocks. `_WindowShuffled` then permutes the elements within each window. `Uniform` permutes them all
in one step. Where neighbours overlap, `_Strided` first sets them apart.
"""

import math
from collections.abc import Iterator

import numpy as np

from snapshot_io._base.caches import cached_property
from snapshot_io._base.limits import KIB, MIB
from snapshot_io._columns.containers import offsets_of
from snapshot_io._columns.dtypes import INT64, Array
from snapshot_io._order.base import (
    INDEX_BYTES,
    Counted,
    Cuts,
    Derived,
    EvenCuts,
    Mixing,
    Order,
    PositionMap,
    SpanGroup,
    Subset,
    group_by_piece,
    joined,
    joined_spans,
    overlaps,
    sliced,
)
from snapshot_io._order.permutation import derive_key, golden_steps, permute, scramble, unpermute

# A default window then draws from 342 places, and a batch of 256 from about 180 of them.
_DEFAULT_SEGMENT_BYTES = 96 * KIB
_LEAST_SEGMENTS_IN_FULL_WINDOW = 32
DEFAULT_WINDOW_BYTES = 32 * MIB


def shuffled(order: Order, key: int, window_bytes: int, segment_bytes: int | None = None) -> Order:
    """Shuffle segments of neighbours, and then mix the elements within each window of segments."""
    if not order.length:
        return order
    mixing = Mixing(key, window_bytes, segment_bytes)
    deal = _SegmentsShuffled if order.follows_blocks else Dealt
    base = order.unmixed(0, order.length)
    return _WindowShuffled(deal(_Strided(base) if base.overlap > 1 else base, mixing), mixing)


def part(order: Order, start: int, stop: int) -> Order:
    """One of the parts that cuts such as `start` and `stop` divide an order into.

    A slice of a shuffled order would need every segment of each window that it touches. So the cut is made in the
    order of the segments, and the part is mixed again.
    """
    if order.mixing is not None and 0 < stop - start < order.length:
        unmixed = order.unmixed(0, order.length)
        # With so few segments that would save little, and would give much the same parts for every seed.
        if _has_three_segments(unmixed, order.mixing):
            mixing = order.mixing._replace(key=derive_key(order.mixing.key, "part", start, stop))
            return _WindowShuffled(sliced(unmixed, range(start, stop)), mixing)
    return sliced(order, range(start, stop))


def _has_three_segments(order: Order, mixing: Mixing) -> bool:
    if not order.follows_blocks:
        return _segment_count(order, mixing) > 2
    # The start usually decides it, and the rest may be the unfinished work of thousands of ranks.
    start = min(order.length, int(8 * MIB / (order.element_bytes + INDEX_BYTES)) + 8)
    return len(np.unique(order.cuts_between(0, start))) >= 2 or len(order.segments()) > 3


def shard_of(order: Order, index: int, count: int, remainder: str) -> Order:
    """One of `count` parts. With the remainder "spread", the first few of them are one element longer."""
    size, num_longer = divmod(order.length, count)
    start = index * size + min(index, num_longer)
    is_longer = index < num_longer
    stop = start + size + 1 if is_longer and remainder != "drop" else start + size
    own = part(order, start, stop)
    if remainder != "pad" or is_longer or not num_longer:
        return own
    # A part that is one short repeats an element that it reads anyway, if it has any.
    if size:
        return joined([own, sliced(own, range(1))])
    borrowed = index % num_longer
    return sliced(order, range(borrowed, borrowed + 1))


def _bytes_in_memory(order: Order) -> float:
    return order.length * (order.element_bytes + INDEX_BYTES)


def window_length(order: Order, mixing: Mixing) -> int:
    """The elements in each window but the last, which may have fewer."""
    windows = int(_bytes_in_memory(order) // mixing.window_bytes) + 1
    return max(1, -(-order.length // windows))


def _segments_in_full_window(mixing: Mixing) -> int:
    segment_bytes = mixing.segment_bytes or _DEFAULT_SEGMENT_BYTES
    return max(_LEAST_SEGMENTS_IN_FULL_WINDOW, math.ceil(mixing.window_bytes / segment_bytes))


def _segment_count(order: Order, mixing: Mixing) -> int:
    """About how many segments an order is cut into."""
    segment_bytes = mixing.window_bytes / _segments_in_full_window(mixing)
    return min(order.length, math.ceil(_bytes_in_memory(order) / segment_bytes))


class _Strided(Derived):
    """Every `overlap`th element of an order from the first on, then those from the second on, and so forth.

    A segment of this is still one stretch of the stored values, but has none of them twice.
    """

    def __init__(self, base: Order) -> None:
        super().__init__(base, base.length)
        self.overlap = 1
        self._stride = min(base.overlap, base.length)

    def locate(self, positions: Array) -> Array:
        size, num_longer = divmod(self.length, self._stride)
        firsts = np.maximum(positions // (size + 1), (positions - num_longer) // size)
        places = positions - firsts * size - np.minimum(firsts, num_longer)
        return self.base.locate(firsts + places * self._stride)


class Dealt(Derived):
    """A shuffle of segments that needs only the number and the size of the elements.

    Think of a table with a row for each window, and a column for each stretch of neighbouring elements. A cell is a
    segment. Each column's segments are permuted among the rows, so a window holds every class of sorted data, and the
    result is the table read row by row. The last row may be short.

    Its arrays have an entry for each column, in the order that a row visits them.
    """

    def __init__(self, base: Order, mixing: Mixing) -> None:
        super().__init__(base, base.length)
        self._key = derive_key(mixing.key, "deal")
        self._row_length = row_length = window_length(base, mixing)
        whole_rows, in_last_row = divmod(self.length, row_length)
        columns = _segment_count(base, mixing)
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

    def plan(self, start: int, stop: int) -> Iterator["SpanGroup | Array"]:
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


def _window_cuts(order: Order, window_bytes: int) -> Array:
    """Cuts in the list of an order's segments that make windows of about equal size."""
    segments = len(order.segments()) - 1
    windows = min(segments, int(_bytes_in_memory(order) // window_bytes) + 1)
    return np.arange(windows + 1) * segments // windows


class _SegmentsShuffled(Derived):
    """A shuffle of the segments of an order that follows blocks.

    Each window gets one segment at random from every stretch of the base, so it holds every class of sorted data.
    """

    def __init__(self, base: Order, mixing: Mixing) -> None:
        super().__init__(base, base.length)
        cuts = base.segments()
        numbers = np.arange(len(cuts) - 1)
        windows = len(_window_cuts(base, mixing.window_bytes)) - 1
        # Turning the stretches by a seeded amount lets neighbouring segments meet in some epochs.
        turned = (numbers + mixing.key % len(numbers)) % len(numbers)
        stretch = turned // windows
        by_stretch = np.lexsort((scramble(numbers, derive_key(mixing.key, "deal")), stretch))
        # Every deal visits the stretches in one evenly spread order, so any span of segments is spread too.
        place_in_window = golden_steps(numbers // windows, derive_key(mixing.key, "arrange"))
        dealt = np.lexsort((place_in_window, numbers % windows))
        chosen = by_stretch[dealt]
        self._base_starts = cuts[chosen]
        self._cuts = offsets_of(np.diff(cuts)[chosen])

    def locate(self, positions: Array) -> Array:
        segments = self._cuts.searchsorted(positions, "right") - 1
        return self.base.locate(self._base_starts[segments] + positions - self._cuts[segments])

    def segments(self) -> Array:
        return self._cuts

    def plan(self, start: int, stop: int) -> Iterator["SpanGroup | Array"]:
        for segment, first, last in overlaps(self._cuts, start, stop):
            yield from self.base.plan(int(self._base_starts[segment]) + first, int(self._base_starts[segment]) + last)


class _WindowShuffled(Derived):
    """An order whose elements are permuted within each window."""

    mixing: Mixing

    def __init__(self, base: Order, mixing: Mixing) -> None:
        super().__init__(base, base.length)
        self.mixing = mixing
        self._key = mixing.key

    @cached_property
    def _windows(self) -> Cuts:
        """Found late, because an order that is only divided further never needs them."""
        if self.follows_blocks:
            return np.asarray(self.base.segments()[_window_cuts(self.base, self.mixing.window_bytes)])
        return EvenCuts(self.length, window_length(self.base, self.mixing))

    def _within(self, window: int, positions: "Array | range") -> Array:
        return permute(positions, *self._size_and_key(window))

    def _size_and_key(self, window: int) -> tuple[int, int]:
        return int(self._windows[window + 1] - self._windows[window]), derive_key(self._key, "window", window)

    def locate(self, positions: Array) -> Array:
        mixed = np.empty(len(positions), INT64)
        for window, chosen in group_by_piece(self._windows, positions):
            start = self._windows[window]
            mixed[chosen] = start + self._within(window, positions[chosen] - start)
        return self.base.locate(mixed)

    def plan(self, start: int, stop: int) -> Iterator["SpanGroup | Array"]:
        for window, first, last in overlaps(self._windows, start, stop):
            low, high = int(self._windows[window]), int(self._windows[window + 1])
            picks = self._within(window, range(first, last))
            spans = joined_spans(self.base.plan(low, high)) if 4 * (last - first) >= high - low else None
            if spans is None:
                yield self.base.locate(low + picks)
            else:
                yield SpanGroup(spans.stretches, picks if spans.picks is None else spans.picks[picks])

    def unmixed(self, start: int, stop: int) -> Order:
        if start == stop:
            return super().unmixed(start, stop)
        return self._elements_of(self.base, start, stop)

    def origins(self, start: int, stop: int) -> PositionMap:
        if start == stop:
            return super().origins(start, stop)
        places = self._elements_of(Counted(self.length, 0), start, stop)

        def find(positions: Array) -> Array:
            found = np.array(places.locate(positions))
            for window, chosen in group_by_piece(self._windows, found):
                first = self._windows[window]
                found[chosen] = first + unpermute(found[chosen] - first, *self._size_and_key(window))
            return found

        return find

    def _elements_of(self, base: Order, start: int, stop: int) -> Order:
        """The elements of `base` that the mixing brings to [start, stop), in the order that they have in it."""
        if stop - start == self.length:
            return base
        # Only the windows at the two ends can be there in part.
        inner_start = min(stop, int(self._windows[self._windows.searchsorted(start, "left")]))
        inner_stop = max(inner_start, int(self._windows[self._windows.searchsorted(stop, "right") - 1]))
        inner = sliced(base, range(inner_start, inner_stop))
        return joined([*self._picked(base, start, inner_start), inner, *self._picked(base, inner_stop, stop)])

    def _picked(self, base: Order, start: int, stop: int) -> Iterator[Order]:
        for window, first, last in overlaps(self._windows, start, stop):
            yield Subset(base, self._windows[window] + np.sort(self._within(window, range(first, last))))


class Uniform(Derived):
    """A shuffle in which every permutation is about as likely, at the price of a random read for each element."""

    def __init__(self, base: Order, key: int) -> None:
        super().__init__(base, base.length)
        self._key = key

    def locate(self, positions: Array) -> Array:
        return self.base.locate(permute(positions, self.length, self._key))

    def unmixed(self, start: int, stop: int) -> Order:
        return self.base.unmixed(0, self.length) if stop - start == self.length else super().unmixed(start, stop)

    def origins(self, start: int, stop: int) -> PositionMap:
        if stop - start != self.length:
            return super().origins(start, stop)
        in_base = self.base.origins(0, self.length)
        return lambda positions: unpermute(in_base(positions), self.length, self._key)
