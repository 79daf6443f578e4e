"""Which source each position of a mix draws from, in closed form. Nothing here may change between releases.

The sources are the leaves of a Huffman tree of their weights. A fork gives round(n * share) of its first n turns to
its lighter side, and the rest to the heavier. So each fork is off by at most half a turn, of which a source below it
gets its own share. Weights grow at least like the Fibonacci numbers on the way up a Huffman tree, so a source's count
is always within (1 + 1 + 1/2 + 1/3 + 1/5 + ...) / 2 = 1.68 of its weight, however many sources there are.
"""

import heapq
import math
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from snapshot_io._kernels import compiled
from snapshot_io._types.dtypes import INT64, Array

# Up to here a float64 tells every turn from the next, with room to spare.
MAX_LENGTH = 2**48


class _Fork(NamedTuple):
    """Each side is a source's number, or that of another fork plus the number of sources."""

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
        pending = [(self._root, np.arange(len(positions)), positions)]
        while pending:
            node, chosen, turns = pending.pop()
            if not len(chosen):
                continue
            if node < self.num_sources:
                yield node, chosen, turns
                continue
            fork = self.forks[node - self.num_sources]
            light_turns = fork.light_turns(turns)
            is_light = fork.light_turns(turns + 1) > light_turns
            light, heavy = np.flatnonzero(is_light), np.flatnonzero(~is_light)
            pending.append((fork.light, chosen[light], light_turns[light]))
            pending.append((fork.heavy, chosen[heavy], (turns - light_turns)[heavy]))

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
