"""The order of a mix: its sources take turns by a schedule."""

from collections.abc import Iterator, Sequence

import numpy as np

from snapshot_io._order.base import GATHER_BYTES, Order, Origins, Spans
from snapshot_io._order.chaining import Placed
from snapshot_io._order.schedule import Schedule
from snapshot_io._order.spans import elements_read, joined_spans
from snapshot_io._types.containers import ranges_joined
from snapshot_io._types.dtypes import INT64, Array


class Mixture(Order):
    """The turns of the schedule from `first` on. Each of the `strands` has just the elements that its source gives."""

    follows_blocks = False

    def __init__(
        self, schedule: Schedule, strands: Sequence[Placed], element_bytes: float, digest: str, first: int = 0
    ) -> None:
        self.schedule = schedule
        self.strands = strands
        self.length = sum(strand.length for strand in strands)
        self.element_bytes = element_bytes
        self.digest = digest
        self.first = first
        self._skipped = schedule.counts_at(first)

    def ranges(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The part of each strand that lies in [start, stop)."""
        return [(first, last) for first, last in self._counts(np.array([start, stop])).tolist()]

    def _counts(self, lengths: Array) -> Array:
        return np.asarray(self.schedule.counts(lengths + self.first) - np.array(self._skipped)[:, None])

    def _deal(self, positions: Array) -> Iterator[tuple[int, Array, Array]]:
        for source, chosen, turns in self.schedule.deal(positions + self.first):
            yield source, chosen, turns - self._skipped[source]

    def deal_range(self, start: int, stop: int) -> list[tuple[int, int, Array]]:
        """Each strand that gives some of a range: its number, its own first position, and its places in the range."""
        dealt = self.schedule.deal_range(start + self.first, stop + self.first)
        return [(source, first - self._skipped[source], places) for source, first, places in dealt]

    def locate(self, positions: Array) -> Array:
        located = np.empty(len(positions), INT64)
        for source, chosen, own in self._deal(positions):
            located[chosen] = self.strands[source].locate(own)
        return located

    def locate_one(self, position: int) -> int:
        source, turn = self.schedule.deal_one(position + self.first)
        return self.strands[source].locate_one(turn - self._skipped[source])

    def plan(self, start: int, stop: int) -> Iterator["Spans | Array"]:
        step = self._elements_in(GATHER_BYTES)
        for first in range(start, stop, step):
            yield from self.plan_stretches(np.array([first]), np.array([min(first + step, stop)]))

    def plan_stretches(self, starts: Array, stops: Array) -> Iterator["Spans | Array"]:
        """One group, which reads source after source, and picks from them in turn."""
        positions = ranges_joined(starts, stops)
        firsts, lasts = self._counts(starts), self._counts(stops)
        stretches: list[tuple[int, int]] = []
        picks, before = np.empty(len(positions), INT64), 0
        for source, chosen, _ in self._deal(positions):
            used = lasts[source] > firsts[source]
            spans = joined_spans(self.strands[source].plan_stretches(firsts[source, used], lasts[source, used]))
            if spans is None:
                yield self.locate(positions)
                return
            stretches += spans.stretches
            picks[chosen] = before + (np.arange(len(chosen)) if spans.picks is None else spans.picks)
            before += elements_read(spans)
        yield Spans(stretches, picks)

    def unmixed(self, start: int, stop: int) -> Order:
        # The sources still take turns, so every segment of a shuffle has their proportions.
        strands = [strand.unmixed(*own) for strand, own in zip(self.strands, self.ranges(start, stop), strict=True)]
        return Mixture(self.schedule, strands, self.element_bytes, self.digest, self.first + start)

    def origins(self, start: int, stop: int) -> Origins:
        ranges = self.ranges(start, stop)
        in_strands = [strand.origins(*own) for strand, own in zip(self.strands, ranges, strict=True)]

        def find(positions: Array) -> Array:
            found = np.empty(len(positions), INT64)
            for source, chosen, own in self._deal(positions + start):
                turns = in_strands[source](own - ranges[source][0]) + self._skipped[source]
                found[chosen] = self.schedule.positions_of(source, turns) - self.first
            return found

        return find
