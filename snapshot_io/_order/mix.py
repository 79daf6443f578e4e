"""The order of a mix, whose sources take turns by a schedule and start again when they run out. It may never change.

The sources are the leaves of a Huffman tree of their weights. A fork gives round(n * share) of its first n turns to
its lighter side, and the rest to the heavier. So each fork is off by at most half a turn, of which a source below it
gets its own share. Weights grow at least like the Fibonacci numbers on the way up a Huffman tree, so a source's count
is always within (1 + 1 + 1/2 + 1/3 + 1/5 + ...) / 2 = 1.68 of its weight, however many sources there are.
"""

import heapq
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from snapshot_io._columns.containers import ranges_joined
from snapshot_io._columns.dtypes import INT64, Array
from snapshot_io._kernels import compiled
from snapshot_io._order.base import (
    GATHER_BYTES,
    Derived,
    EvenCuts,
    Order,
    OrderExtent,
    PositionMap,
    SourceOrder,
    SpanGroup,
    elements_read,
    group_by_piece,
    joined,
    joined_spans,
    overlaps,
    plan_by_piece,
    sliced,
)
from snapshot_io._order.permutation import derive_key, scramble
from snapshot_io._order.shuffle import DEFAULT_WINDOW_BYTES, shuffled

# Up to here a float64 tells every turn from the next, with room to spare.
MAX_LENGTH = 2**48
# Cycles this short may be millions, so many of them are shuffled and read at once.
_SHORT_CYCLE = 1024
_CYCLES_KEPT = 64


class _Fork(NamedTuple):
    """An inner node of the Huffman tree.

    Each side is a source's number, or that of another fork plus the number of sources.
    """

    share: float
    light: int
    heavy: int

    def light_turns(self, turns: Array) -> Array:
        """How many of the first `turns` go to the lighter side."""
        return (turns * self.share + 0.5).astype(INT64)

    def turn_of(self, own_turns: Array, side: int) -> Array:
        """The fork's turns that are these turns of one side."""

        def before(turns: Array) -> Array:
            return self.light_turns(turns) if side == self.light else turns - self.light_turns(turns)

        turns = ((own_turns + 0.5) / (self.share if side == self.light else 1 - self.share)).astype(INT64)
        turns += before(turns + 1) <= own_turns
        turns -= before(turns) > own_turns
        return turns


class Schedule:
    """The sequence in which the sources of a mix take their turns."""

    def __init__(self, weights: Sequence[float]) -> None:
        self.num_sources = len(weights)
        self.forks: list[_Fork] = []
        # Scaling by a power of two changes no share, and keeps the sums finite.
        exponent = math.frexp(max(weights))[1]
        heap = sorted((math.ldexp(weight, -exponent), number) for number, weight in enumerate(weights))
        while len(heap) > 1:
            (low, light), (high, heavy) = heapq.heappop(heap), heapq.heappop(heap)
            heapq.heappush(heap, (low + high, self.num_sources + len(self.forks)))
            self.forks.append(_Fork(low / (low + high) if low else 0.0, light, heavy))
        self._root = heap[0][1]
        self._packed_forks = b"".join(struct.pack("<dqq", *fork) for fork in self.forks)
        self._above = {side: self.num_sources + n for n, fork in enumerate(self.forks) for side in fork[1:]}

    def counts(self, lengths: Array) -> Array:
        """A row for each source, with the elements that it gives to prefixes of these lengths."""
        counts = np.empty((self._root + 1, len(lengths)), INT64)
        counts[self._root] = lengths
        for node in range(self._root, self.num_sources - 1, -1):
            fork = self.forks[node - self.num_sources]
            counts[fork.light] = fork.light_turns(counts[node])
            counts[fork.heavy] = counts[node] - counts[fork.light]
        return counts[: self.num_sources]

    def counts_at(self, length: int) -> list[int]:
        return list(self.counts(np.array([length]))[:, 0].tolist())

    def longest(self, available: Sequence[int]) -> int:
        """The length at which the next element would be one more than its source has."""
        low, high = 0, min(sum(available), MAX_LENGTH)
        while low < high:
            middle = (low + high + 1) // 2
            if all(count <= most for count, most in zip(self.counts_at(middle), available, strict=True)):
                low = middle
            else:
                high = middle - 1
        return low

    def deal(self, positions: Array) -> Iterator[tuple[int, Array, Array]]:
        """Each source that gives some of `positions`: its number, which of them, and its own count before each."""
        stack = [(self._root, np.arange(len(positions)), positions)]
        while stack:
            node, chosen, turns = stack.pop()
            if not len(chosen):
                continue
            if node < self.num_sources:
                yield node, chosen, turns
                continue
            fork = self.forks[node - self.num_sources]
            light_turns = fork.light_turns(turns)
            is_light = fork.light_turns(turns + 1) > light_turns
            light, heavy = np.flatnonzero(is_light), np.flatnonzero(~is_light)
            stack.append((fork.light, chosen[light], light_turns[light]))
            stack.append((fork.heavy, chosen[heavy], (turns - light_turns)[heavy]))

    def deal_range(self, start: int, stop: int) -> list[tuple[int, int, Array]]:
        """Each source that gives some of a range: its number, its own count before it, and its places within it."""
        if compiled is None:
            return [(source, int(turns[0]), chosen) for source, chosen, turns in self.deal(np.arange(start, stop))]
        places, nodes = compiled.deal_range(self._packed_forks, start, stop - start)
        sources = enumerate(nodes[:, : self.num_sources].T.tolist())
        return [(source, first, places[begin : begin + count]) for source, (first, begin, count) in sources if count]

    def deal_one(self, position: int) -> tuple[int, int]:
        node, turn = self._root, position
        while node >= self.num_sources:
            share, light, heavy = self.forks[node - self.num_sources]
            light_turns = int(turn * share + 0.5)
            if int((turn + 1) * share + 0.5) > light_turns:
                node, turn = light, light_turns
            else:
                node, turn = heavy, turn - light_turns
        return node, turn

    def positions_of(self, source: int, turns: Array) -> Array:
        """The inverse of `deal`."""
        node = source
        while node != self._root:
            side, node = node, self._above[node]
            turns = self.forks[node - self.num_sources].turn_of(turns, side)
        return turns


def repeated(base: Order, length: int, key: int) -> Order:
    """`length` elements: those of `base` as they are, and then again and again in new orders."""
    if length <= base.length:
        return sliced(base, range(length))
    return _ShortCycles(base, length, key) if base.length <= _SHORT_CYCLE else _Cycles(base, length, key)


class _ShortCycles(Derived):
    """A short order that is repeated. Each cycle after the first is a uniform shuffle."""

    def __init__(self, base: Order, length: int, key: int) -> None:
        super().__init__(base, length)
        self.follows_blocks = False
        self._key = key

    def locate(self, positions: Array) -> Array:
        size = self.base.length
        cycle_of_each, within = np.divmod(positions, size)
        cycles, rows = np.unique(cycle_of_each, return_inverse=True)
        shuffled_positions = np.empty(len(positions), INT64)
        for number, chosen in group_by_piece(EvenCuts(len(cycles), _SHORT_CYCLE), rows):
            own = cycles[number * _SHORT_CYCLE : (number + 1) * _SHORT_CYCLE]
            orders = scramble(own[:, None] * size + np.arange(size), self._key).argsort(axis=1)
            orders[own == 0] = np.arange(size)
            shuffled_positions[chosen] = orders[rows[chosen] % _SHORT_CYCLE, within[chosen]]
        return self.base.locate(shuffled_positions)


class _Cycles(Derived):
    """An order that is repeated. Each cycle after the first is a windowed shuffle."""

    def __init__(self, base: Order, length: int, key: int, are_unmixed: bool = False) -> None:
        super().__init__(base, length)
        self.follows_blocks = False
        self._key = key
        self._are_unmixed = are_unmixed
        self._cuts = EvenCuts(length, base.length)
        self._made: dict[int, Order] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_made": {}}

    def _cycle(self, number: int) -> Order:
        if (cycle := self._made.get(number)) is not None:
            return cycle
        cycle = shuffled(self.base, derive_key(self._key, "lap", number), DEFAULT_WINDOW_BYTES) if number else self.base
        if self._are_unmixed:
            cycle = cycle.unmixed(0, cycle.length)
        if len(self._made) >= _CYCLES_KEPT:
            self._made.clear()
        self._made[number] = cycle
        return cycle

    def locate(self, positions: Array) -> Array:
        located = np.empty(len(positions), INT64)
        for number, chosen in group_by_piece(self._cuts, positions):
            located[chosen] = self._cycle(number).locate(positions[chosen] % self.base.length)
        return located

    def locate_one(self, position: int) -> int:
        number, within = divmod(position, self.base.length)
        return self._cycle(number).locate_one(within)

    def plan(self, start: int, stop: int) -> Iterator["SpanGroup | Array"]:
        for number, first, last in overlaps(self._cuts, start, stop):
            yield from self._cycle(number).plan(first, last)

    def plan_stretches(self, starts: Array, stops: Array) -> Iterator["SpanGroup | Array"]:
        return plan_by_piece(self._cuts, starts, stops, self._cycle)

    def extents(self, start: int, stop: int) -> Iterator[OrderExtent]:
        end_of_first = self.base.length
        if start < end_of_first:
            yield from self._cycle(0).extents(start, min(stop, end_of_first))
        if stop > end_of_first:
            yield OrderExtent(self, max(start, end_of_first), stop)

    def unmixed(self, start: int, stop: int) -> Order:
        """Every element stays in its cycle."""
        if self._are_unmixed or start == stop:
            return super().unmixed(start, stop)
        size = self.base.length
        inner_start = min(stop, -(-start // size) * size)
        inner_stop = max(inner_start, stop // size * size)
        inner = sliced(_Cycles(self.base, self.length, self._key, are_unmixed=True), range(inner_start, inner_stop))
        return joined([*self._part_of_cycle(start, inner_start), inner, *self._part_of_cycle(inner_stop, stop)])

    def _part_of_cycle(self, start: int, stop: int) -> Iterator[Order]:
        for number, first, last in overlaps(self._cuts, start, stop):
            yield self._cycle(number).unmixed(first, last)

    def origins(self, start: int, stop: int) -> PositionMap:
        if self._are_unmixed or start == stop:
            return super().origins(start, stop)
        size = self.base.length

        def find(positions: Array) -> Array:
            found = np.empty(len(positions), INT64)
            for number, chosen in group_by_piece(self._cuts, positions + start):
                begin = number * size
                first, last = max(start - begin, 0), min(stop - begin, size)
                in_cycle = self._cycle(number).origins(first, last)
                found[chosen] = begin + in_cycle(positions[chosen] + start - begin - first)
            return found

        return find


class Mixture(Order):
    """The order of a mix: the turns of the schedule from `first` on.

    Each of the `sources` has just the elements that it gives to the mix.
    """

    follows_blocks = False

    def __init__(
        self, schedule: Schedule, sources: Sequence[SourceOrder], element_bytes: float, digest: str, first: int = 0
    ) -> None:
        self.schedule = schedule
        self.sources = sources
        self.length = sum(order.length for order in sources)
        self.element_bytes = element_bytes
        self.digest = digest
        self.first = first
        spans = [order.overlap * self.length // order.length for order in sources if order.overlap > 1 and order.length]
        self.overlap = max(spans, default=1)
        self._skipped = schedule.counts_at(first)

    def ranges(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The part of each source that lies in [start, stop)."""
        return [(first, last) for first, last in self._counts(np.array([start, stop])).tolist()]

    def _counts(self, lengths: Array) -> Array:
        return np.asarray(self.schedule.counts(lengths + self.first) - np.array(self._skipped)[:, None])

    def _deal(self, positions: Array) -> Iterator[tuple[int, Array, Array]]:
        for source, chosen, turns in self.schedule.deal(positions + self.first):
            yield source, chosen, turns - self._skipped[source]

    def deal_range(self, start: int, stop: int) -> list[tuple[int, int, Array]]:
        """Each source that gives some of a range: its number, its own first position, and its places in the range."""
        dealt = self.schedule.deal_range(start + self.first, stop + self.first)
        return [(source, first - self._skipped[source], places) for source, first, places in dealt]

    def locate(self, positions: Array) -> Array:
        located = np.empty(len(positions), INT64)
        for source, chosen, own in self._deal(positions):
            located[chosen] = self.sources[source].locate(own)
        return located

    def locate_one(self, position: int) -> int:
        source, turn = self.schedule.deal_one(position + self.first)
        return self.sources[source].locate_one(turn - self._skipped[source])

    def plan(self, start: int, stop: int) -> Iterator["SpanGroup | Array"]:
        step = self._elements_in(GATHER_BYTES)
        for first in range(start, stop, step):
            yield from self.plan_stretches(np.array([first]), np.array([min(first + step, stop)]))

    def plan_stretches(self, starts: Array, stops: Array) -> Iterator["SpanGroup | Array"]:
        """One group, which reads source after source, and picks from them in turn."""
        positions = ranges_joined(starts, stops)
        firsts, lasts = self._counts(starts), self._counts(stops)
        stretches: list[tuple[int, int]] = []
        picks, before = np.empty(len(positions), INT64), 0
        for source, chosen, _ in self._deal(positions):
            used = lasts[source] > firsts[source]
            spans = joined_spans(self.sources[source].plan_stretches(firsts[source, used], lasts[source, used]))
            if spans is None:
                yield self.locate(positions)
                return
            stretches += spans.stretches
            picks[chosen] = before + (np.arange(len(chosen)) if spans.picks is None else spans.picks)
            before += elements_read(spans)
        yield SpanGroup(stretches, picks)

    def unmixed(self, start: int, stop: int) -> Order:
        # The sources still take turns, so every segment of a shuffle has their proportions.
        sources = [order.unmixed(*own) for order, own in zip(self.sources, self.ranges(start, stop), strict=True)]
        return Mixture(self.schedule, sources, self.element_bytes, self.digest, self.first + start)

    def origins(self, start: int, stop: int) -> PositionMap:
        ranges = self.ranges(start, stop)
        in_sources = [order.origins(*own) for order, own in zip(self.sources, ranges, strict=True)]

        def find(positions: Array) -> Array:
            found = np.empty(len(positions), INT64)
            for source, chosen, own in self._deal(positions + start):
                turns = in_sources[source](own - ranges[source][0]) + self._skipped[source]
                found[chosen] = self.schedule.positions_of(source, turns) - self.first
            return found

        return find
