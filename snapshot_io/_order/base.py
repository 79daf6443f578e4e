"""Orders, which map the positions of a view to positions in storage, and the plans by which they are read.

The plain ones are here too: the order as stored, slices, subsets, joins, and a concat of several sources, whose storage
lies end to end in one table.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from snapshot_io._base.caches import cached_property
from snapshot_io._base.limits import MIB
from snapshot_io._columns.containers import equal_groups, offsets_of
from snapshot_io._columns.dtypes import INT64, Array

# What an element costs in index arrays while it is shuffled or gathered.
INDEX_BYTES = 32
GATHER_BYTES = 32 * MIB
_LEAST_GROUP = 32
PositionMap = Callable[[Array], Array]  # From positions in one order to those that the same elements have in another.


class EvenCuts:
    """A stand-in for the array of 0, step, 2 * step and so on, and then `length`, with nothing kept for each cut."""

    def __init__(self, length: int, step: int) -> None:
        self._length = length
        self._step = step

    def __getitem__(self, number: Any) -> Any:
        if isinstance(number, np.ndarray):
            return np.minimum(number * self._step, self._length)
        return min(int(number) * self._step, self._length)

    def searchsorted(self, positions: Any, side: Literal["left", "right"]) -> Any:
        """For positions from 0 to the length."""
        before = -(-positions // self._step)
        if side == "left":
            return before
        return before + np.logical_or(positions % self._step == 0, positions == self._length)


Cuts: TypeAlias = "Array | EvenCuts"


class SpanGroup(NamedTuple):
    """Stretches of storage, end to end, and then which of those elements to pick; None picks all as they are."""

    stretches: list[tuple[int, int]]
    picks: "Array | None" = None


class OrderExtent(NamedTuple):
    """The positions [start, stop) of an order."""

    order: "Order"
    start: int
    stop: int


class Mixing(NamedTuple):
    """The settings of a windowed shuffle."""

    key: int
    window_bytes: int
    segment_bytes: int | None = None  # None is the default. An order that follows blocks has no use for it.


class Order(ABC):
    """A map from the positions of a view to positions in storage."""

    length: int
    element_bytes: float  # The average over the whole snapshot, so that `select` never changes an order.
    mixing: Mixing | None = None  # Set if the elements come from a windowed shuffle.
    follows_blocks: bool  # Whether its shuffles deal out `segments()`. Otherwise nothing asks for those.
    digest = ""  # Tells apart the orders that may differ at only a few positions, such as lists of indices.
    overlap = 1  # About so many neighbours share some of their values, as sliding windows do.

    @abstractmethod
    def locate(self, positions: Array) -> Array:
        """The positions in storage."""

    def locate_one(self, position: int) -> int:
        return int(self.locate(np.array([position], INT64))[0])

    def extents(self, start: int, stop: int) -> Iterator[OrderExtent]:
        """The same elements, with slices and joins taken apart into the orders that they are made of."""
        if start < stop:
            yield OrderExtent(self, start, stop)

    def segments(self) -> Array:
        """Cuts, from 0 to the length, into segments: neighbours that are together about a block's worth to read."""
        return np.append(np.arange(0, self.length, self._elements_in(MIB)), self.length)

    def cuts_between(self, start: int, stop: int) -> Array:
        """Those of `segments()` that lie after `start` and before `stop`. It may be cheaper than finding them all."""
        cuts = self.segments()
        return cuts[cuts.searchsorted(start, "right") : cuts.searchsorted(stop, "left")]

    def plan(self, start: int, stop: int) -> Iterator["SpanGroup | Array"]:
        """The positions [start, stop) as groups that fit in memory: spans, or else positions in storage."""
        step = self._elements_in(GATHER_BYTES)
        for first in range(start, stop, step):
            yield self.locate(np.arange(first, min(first + step, stop)))

    def plan_stretches(self, starts: Array, stops: Array) -> Iterator["SpanGroup | Array"]:
        """The plans of several ranges, none of which is empty, one after another."""
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            yield from self.plan(start, stop)

    def unmixed(self, start: int, stop: int) -> "Order":
        """The elements at [start, stop), arranged so that neighbours in storage are neighbours again."""
        return sliced(self, range(start, stop))

    def origins(self, start: int, stop: int) -> PositionMap:
        """Where the elements of `unmixed(start, stop)` are in this order."""
        return lambda positions: start + positions

    def _elements_in(self, size: int) -> int:
        return max(1, int(size / (self.element_bytes + INDEX_BYTES)))


class Counted(Order):
    """The order in storage, of elements of which only the number and the size are known."""

    follows_blocks = False

    def __init__(self, length: int, raw_bytes: int, overlap: int = 1) -> None:
        self.length = length
        self.overlap = overlap
        self.element_bytes = raw_bytes / max(1, length)

    def locate(self, positions: Array) -> Array:
        return positions

    def locate_one(self, position: int) -> int:
        return position

    def plan(self, start: int, stop: int) -> Iterator[SpanGroup]:
        if start < stop:
            yield SpanGroup([(start, stop)])

    def plan_stretches(self, starts: Array, stops: Array) -> Iterator[SpanGroup]:
        yield SpanGroup(list(zip(starts.tolist(), stops.tolist(), strict=True)))


class Stored(Counted):
    """The order in storage where the blocks are known too, as in version 1001 and in TensorFlow's format."""

    follows_blocks = True

    def __init__(self, block_starts: Array, raw_bytes: int) -> None:
        super().__init__(int(block_starts[-1]), raw_bytes)
        self._block_starts = block_starts

    def segments(self) -> Array:
        # Large blocks are cut up, or a window would hold only a few places of the snapshot.
        starts = self._block_starts
        num_blocks = max(1, len(starts) - 1)
        pieces_per_block = 2 * int(self.length * self.element_bytes / (2 * MIB) / num_blocks)
        if not pieces_per_block:
            return starts
        block_sizes = np.diff(starts)[:, None]
        cuts_within_blocks = block_sizes * np.arange(pieces_per_block + 1) // pieces_per_block
        return np.unique(starts[:-1, None] + cuts_within_blocks)


class Derived(Order):
    """The base of the orders that rearrange one other order."""

    def __init__(self, base: Order, length: int) -> None:
        self.base = base
        self.length = length
        self.element_bytes = base.element_bytes
        self.follows_blocks = base.follows_blocks
        self.digest = base.digest
        self.overlap = base.overlap


def sliced(base: Order, positions: range) -> Order:
    if len(positions) <= 1:
        positions = range(positions[0], positions[0] + 1) if positions else range(0)
    if positions == range(base.length):
        return base
    if isinstance(base, _Sliced):
        outer = base.positions
        first = outer[positions[0]] if positions else 0
        step = outer.step * positions.step
        return sliced(base.base, range(first, first + step * len(positions), step))
    return _Sliced(base, positions)


class _Sliced(Derived):
    """The elements of `base` at a range of positions."""

    def __init__(self, base: Order, positions: range) -> None:
        super().__init__(base, len(positions))
        self.positions = positions
        self.mixing = base.mixing

    def locate(self, positions: Array) -> Array:
        return self.base.locate(self.positions.start + positions * self.positions.step)

    def locate_one(self, position: int) -> int:
        return self.base.locate_one(self.positions[position])

    def extents(self, start: int, stop: int) -> Iterator[OrderExtent]:
        if self.positions.step != 1:
            return super().extents(start, stop)
        return self.base.extents(self.positions.start + start, self.positions.start + stop)

    def segments(self) -> Array:
        if self.mixing is not None:
            return super().segments()
        if self.positions.step == 1:
            return np.unique(np.concatenate([[0], self.cuts_between(0, self.length), [self.length]]))
        # Each of the base's cuts becomes the number of our elements that come before it.
        step, distances = self.positions.step, self.positions.start - self.base.segments()
        if step > 0:
            cuts = -(distances // step)  # This rounds up.
        else:
            cuts = distances // -step + 1
        return np.unique(np.clip(cuts, 0, self.length))

    def cuts_between(self, start: int, stop: int) -> Array:
        if self.mixing is not None or self.positions.step != 1:
            return super().cuts_between(start, stop)
        shift = self.positions.start
        return self.base.cuts_between(shift + start, shift + stop) - shift

    def plan(self, start: int, stop: int) -> Iterator["SpanGroup | Array"]:
        if self.positions.step == 1:
            yield from self.base.plan(self.positions.start + start, self.positions.start + stop)
            return
        step = self._elements_in(GATHER_BYTES)
        if self.mixing is None:
            # A long stride makes a read for each element, and a group's first element waits for all of them.
            step = min(step, max(_LEAST_GROUP, step // abs(self.positions.step)))
        for first in range(start, stop, step):
            yield self.locate(np.arange(first, min(first + step, stop)))

    def plan_stretches(self, starts: Array, stops: Array) -> Iterator["SpanGroup | Array"]:
        if self.positions.step != 1:
            return super().plan_stretches(starts, stops)
        return self.base.plan_stretches(starts + self.positions.start, stops + self.positions.start)

    def unmixed(self, start: int, stop: int) -> Order:
        part = self.positions[start:stop]
        if abs(part.step) != 1 or not part:
            return super().unmixed(start, stop)
        return self.base.unmixed(min(part[0], part[-1]), max(part[0], part[-1]) + 1)

    def origins(self, start: int, stop: int) -> PositionMap:
        part = self.positions[start:stop]
        if abs(part.step) != 1 or not part:
            return super().origins(start, stop)
        in_base = self.base.origins(min(part[0], part[-1]), max(part[0], part[-1]) + 1)
        return lambda positions: (in_base(positions) - self.positions.start) * part.step


class Subset(Derived):
    """The elements of `base` at some ascending positions."""

    def __init__(self, base: Order, positions: Array) -> None:
        super().__init__(base, len(positions))
        self._positions = positions

    def locate(self, positions: Array) -> Array:
        return self.base.locate(self._positions[positions])

    def segments(self) -> Array:
        return np.unique(np.searchsorted(self._positions, self.base.segments()))


class Positions(Derived):
    """An order that is shuffled and divided exactly as its base is, but locates elements in that base, not in storage.

    A shuffle begins by undoing the view's own, so the positions have to be traced back through `unmixed`.
    """

    def __init__(self, base: Order, origins: PositionMap = np.asarray) -> None:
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


def joined(parts: Sequence[Order]) -> Order:
    filled = [part for part in parts if part.length] or parts[:1]
    return filled[0] if len(filled) == 1 else _Joined(filled, [part.length for part in filled])


def joined_lazily(lengths: Array, make: Callable[[int], Order]) -> Order:
    """`joined` for parts of known lengths, each of which is made from its number only once it is needed."""
    filled = np.flatnonzero(lengths)
    if len(filled) <= 1:
        return make(int(filled[0]) if len(filled) else 0)
    return _Joined(_LazyParts(filled, make), lengths[filled])


class _LazyParts:
    """A list of orders, each of which is made when it is first needed."""

    def __init__(self, numbers: Array, make: Callable[[int], Order]) -> None:
        self._numbers = numbers
        self._make = make
        self._made: dict[int, Order] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # Another thread may be making a part meanwhile.
        return _LazyParts, (self._numbers, self._make)

    def __getitem__(self, index: int) -> Order:
        if index not in self._made:
            self._made[index] = self._make(int(self._numbers[index]))
        return self._made[index]


class _Joined(Order):
    """Several orders of one table, end to end."""

    def __init__(self, parts: Sequence[Order] | _LazyParts, lengths: "Sequence[int] | Array") -> None:
        self._parts = parts
        self._starts = offsets_of(lengths)
        self.length = int(self._starts[-1])
        self.element_bytes = parts[0].element_bytes
        self.mixing = parts[0].mixing
        self.follows_blocks = parts[0].follows_blocks
        self.digest = parts[0].digest
        self.overlap = parts[0].overlap

    def locate_one(self, position: int) -> int:
        number = int(self._starts.searchsorted(position, "right")) - 1
        return self._parts[number].locate_one(position - int(self._starts[number]))

    def extents(self, start: int, stop: int) -> Iterator[OrderExtent]:
        for number, first, last in overlaps(self._starts, start, stop):
            yield from self._parts[number].extents(first, last)

    def plan_stretches(self, starts: Array, stops: Array) -> Iterator["SpanGroup | Array"]:
        return plan_by_piece(self._starts, starts, stops, self._parts.__getitem__)

    def locate(self, positions: Array) -> Array:
        located = np.empty(len(positions), INT64)
        for number, chosen in group_by_piece(self._starts, positions):
            located[chosen] = self._parts[number].locate(positions[chosen] - self._starts[number])
        return located

    @cached_property
    def _segments(self) -> Array:
        return np.concatenate([[0], self.cuts_between(0, self.length), [self.length]])

    def segments(self) -> Array:
        return self._segments

    def cuts_between(self, start: int, stop: int) -> Array:
        cuts = [self._starts[(start < self._starts) & (self._starts < stop)]]
        for number, first, last in overlaps(self._starts, start, stop):
            cuts.append(self._starts[number] + self._parts[number].cuts_between(first, last))
        return np.unique(np.concatenate(cuts))

    def plan(self, start: int, stop: int) -> Iterator["SpanGroup | Array"]:
        for number, first, last in overlaps(self._starts, start, stop):
            yield from self._parts[number].plan(first, last)

    def unmixed(self, start: int, stop: int) -> Order:
        if start == stop:
            return super().unmixed(start, stop)
        cuts = np.clip(self._starts, start, stop)
        return joined_lazily(np.diff(cuts), partial(self._part_unmixed, cuts))

    def _part_unmixed(self, cuts: Array, number: int) -> Order:
        first, last = (cuts[number : number + 2] - self._starts[number]).tolist()
        return self._parts[number].unmixed(first, last)

    def origins(self, start: int, stop: int) -> PositionMap:
        in_parts = {n: self._parts[n].origins(first, last) for n, first, last in overlaps(self._starts, start, stop)}

        def find(positions: Array) -> Array:
            found = np.empty(len(positions), INT64)
            for number, chosen in group_by_piece(self._starts, start + positions):
                part_start = int(self._starts[number])
                found[chosen] = part_start + in_parts[number](positions[chosen] - max(0, part_start - start))
            return found

        return find


def overlaps(cuts: Cuts, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Each piece between `cuts` that [start, stop) touches: its number, and the range within it."""
    if start < stop:
        for number in range(int(cuts.searchsorted(start, "right")) - 1, int(cuts.searchsorted(stop, "left"))):
            first, last = int(cuts[number]), int(cuts[number + 1])
            yield number, max(start, first) - first, min(stop, last) - first


def plan_by_piece(
    cuts: Cuts, starts: Array, stops: Array, piece: Callable[[int], Order]
) -> Iterator["SpanGroup | Array"]:
    """`plan_stretches` for orders that lie end to end. Ranges that follow each other in one are planned together."""
    firsts, lasts = cuts.searchsorted(starts, "right") - 1, cuts.searchsorted(stops - 1, "right") - 1
    is_apart = (firsts[1:] != lasts[:-1]) | (firsts != lasts)[1:] | (firsts != lasts)[:-1]
    for begin, end in pairwise([0, *(np.flatnonzero(is_apart) + 1).tolist(), len(starts)]):
        if firsts[begin] == lasts[begin]:
            origin = int(cuts[firsts[begin]])
            yield from piece(int(firsts[begin])).plan_stretches(starts[begin:end] - origin, stops[begin:end] - origin)
        else:
            for number, first, last in overlaps(cuts, int(starts[begin]), int(stops[begin])):
                yield from piece(number).plan(first, last)


def group_by_piece(cuts: Cuts, positions: Array) -> Iterator[tuple[int, Array]]:
    """Each piece between `cuts` that holds some of `positions`: its number, and which of them it holds."""
    return equal_groups(cuts.searchsorted(positions, "right") - 1)


def elements_read(spans: SpanGroup) -> int:
    return sum(stop - start for start, stop in spans.stretches)


def joined_spans(groups: Iterable["SpanGroup | Array"]) -> SpanGroup | None:
    """One group that gives the elements of all, or None if any has scattered positions."""
    all_spans = []
    for group in groups:
        if not isinstance(group, SpanGroup):
            return None
        all_spans.append(group)
    if len(all_spans) == 1:
        return all_spans[0]
    stretches = [stretch for spans in all_spans for stretch in spans.stretches]
    if all(spans.picks is None for spans in all_spans):
        return SpanGroup(stretches)
    picks, before = [], 0
    for spans in all_spans:
        count = elements_read(spans)
        picks.append(before + (np.arange(count) if spans.picks is None else spans.picks))
        before += count
    return SpanGroup(stretches, np.concatenate(picks))


class _Forwarding(Order):
    """The order `base`, with `offset` added to its positions in storage."""

    follows_blocks = False

    def __init__(self, base: Order, offset: int, element_bytes: float) -> None:
        self.base = base
        self.length = base.length
        self.element_bytes = element_bytes
        self.overlap = base.overlap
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

    def __init__(self, base: Order, element_bytes: float, overlap: int) -> None:
        super().__init__(base, 0, element_bytes)
        self.overlap = overlap

    def extents(self, start: int, stop: int) -> Iterator[OrderExtent]:
        return self.base.extents(start, stop)

    def unmixed(self, start: int, stop: int) -> Order:
        return _Chained(self.base.unmixed(start, stop), self.element_bytes, self.overlap)


def average_bytes(orders: Sequence[Order]) -> float:
    return sum(order.length * order.element_bytes for order in orders) / max(1, sum(order.length for order in orders))


def chained(sources: Sequence[SourceOrder]) -> Order:
    return _Chained(joined(sources), average_bytes(sources), max(source.overlap for source in sources))
