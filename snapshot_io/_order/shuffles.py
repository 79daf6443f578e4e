"""Shuffled orders, and parts of them. Like the permutations under them, they must stay the same in every release."""

from collections.abc import Iterator

import numpy as np

from snapshot_io._lazy import cached_property
from snapshot_io._limits import MIB
from snapshot_io._order.base import (
    INDEX_BYTES,
    Counted,
    Derived,
    Mixing,
    Order,
    Origins,
    Picked,
    Spans,
    group_by_piece,
    joined,
    overlaps,
    sliced,
)
from snapshot_io._order.cuts import Cuts, EvenCuts
from snapshot_io._order.dealing import Dealt, segment_count, window_length
from snapshot_io._order.permutation import derive_key, golden_steps, permute, scramble, unpermute
from snapshot_io._order.spans import joined_spans
from snapshot_io._types.containers import offsets_of
from snapshot_io._types.dtypes import INT64, Array

DEFAULT_WINDOW_BYTES = 32 * MIB


def shuffled(order: Order, key: int, window_bytes: int, segment_bytes: int | None = None) -> Order:
    """Shuffle segments of neighbours, and then mix the elements within each window of segments."""
    if not order.length:
        return order
    mixing = Mixing(key, window_bytes, segment_bytes)
    deal = _SegmentsShuffled if order.follows_blocks else Dealt
    return _Mixed(deal(order.unmixed(0, order.length), mixing), mixing)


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
            return _Mixed(sliced(unmixed, range(start, stop)), mixing)
    return sliced(order, range(start, stop))


def _has_three_segments(order: Order, mixing: Mixing) -> bool:
    if not order.follows_blocks:
        return segment_count(order, mixing) > 2
    # The start usually settles it, and the rest may be the unfinished work of thousands of ranks.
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


def _window_cuts(order: Order, window_bytes: int) -> Array:
    """Cuts in the list of an order's segments that make windows of about equal size."""
    segments = len(order.segments()) - 1
    windows = min(segments, int(order.length * (order.element_bytes + INDEX_BYTES) // window_bytes) + 1)
    return np.arange(windows + 1) * segments // windows


class _SegmentsShuffled(Derived):
    """Each window gets one segment at random from every stretch of the base, so it holds every class of sorted data."""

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

    def plan(self, start: int, stop: int) -> Iterator["Spans | Array"]:
        for segment, first, last in overlaps(self._cuts, start, stop):
            yield from self.base.plan(int(self._base_starts[segment]) + first, int(self._base_starts[segment]) + last)


class _Mixed(Derived):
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

    def plan(self, start: int, stop: int) -> Iterator["Spans | Array"]:
        for window, first, last in overlaps(self._windows, start, stop):
            low, high = int(self._windows[window]), int(self._windows[window + 1])
            picks = self._within(window, range(first, last))
            spans = joined_spans(self.base.plan(low, high)) if 4 * (last - first) >= high - low else None
            if spans is None:
                yield self.base.locate(low + picks)
            else:
                yield Spans(spans.stretches, picks if spans.picks is None else spans.picks[picks])

    def unmixed(self, start: int, stop: int) -> Order:
        if start == stop:
            return super().unmixed(start, stop)
        return self._elements_of(self.base, start, stop)

    def origins(self, start: int, stop: int) -> Origins:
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
            yield Picked(base, self._windows[window] + np.sort(self._within(window, range(first, last))))


class Uniform(Derived):
    """Every permutation is about as likely, at the price of a random read for each element."""

    def __init__(self, base: Order, key: int) -> None:
        super().__init__(base, base.length)
        self._key = key

    def locate(self, positions: Array) -> Array:
        return self.base.locate(permute(positions, self.length, self._key))

    def unmixed(self, start: int, stop: int) -> Order:
        return self.base.unmixed(0, self.length) if stop - start == self.length else super().unmixed(start, stop)

    def origins(self, start: int, stop: int) -> Origins:
        if stop - start != self.length:
            return super().origins(start, stop)
        in_base = self.base.origins(0, self.length)
        return lambda positions: unpermute(in_base(positions), self.length, self._key)
