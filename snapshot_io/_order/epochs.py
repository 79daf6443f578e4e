"""Dividing an epoch among a loader's workers and the ranks, and dividing what is left of it anew.

The epoch is first cut into lanes, one for each worker number, and each lane is then cut among the ranks. All ranks go
through a lane in step, so one worker's count of batches says what is left of its lane on every rank.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from snapshot_io._order.base import INDEX_BYTES, Order, joined, sliced
from snapshot_io._order.shuffles import part


class Leg(NamedTuple):
    """A stretch of work on one lane with one number of ranks and one batch size."""

    ranks: int
    batch_size: int
    steps_done: int


Lane = list[Leg]
Stage = list[Lane]  # A stretch of work with one number of workers.


class Steps(NamedTuple):
    """The sizes of some steps or batches: `full` of the usual size, and then up to two others."""

    size: int
    full: int
    tail: tuple[int, ...]

    @property
    def length(self) -> int:
        return self.full + len(self.tail)

    def total(self, steps: int) -> int:
        return min(steps, self.full) * self.size + sum(self.tail[: max(0, steps - self.full)])


def steps_for(length: int, ranks: int, batch_size: int, drop_remainder: bool) -> Steps:
    """The elements that each step takes over all ranks."""
    size = ranks * batch_size
    full, rest = divmod(length, size)
    if drop_remainder or not rest:
        return Steps(size, full, ())
    if rest < ranks and full and batch_size > 1:
        # The last step borrows from the one before it, so that no rank's batch is empty.
        return Steps(size, full - 1, (size + rest - ranks, ranks))
    return Steps(size, full, (rest,))


def _cut(order: Order, sizes: Sequence[int]) -> list[Order]:
    # What fits in one window is cheap to read whole, and slices of it stay mixed over all its blocks.
    small = order.mixing is None or order.length * (order.element_bytes + INDEX_BYTES) <= order.mixing.window_bytes
    return [
        sliced(order, range(a, b)) if small else part(order, a, b) for a, b in pairwise(accumulate(sizes, initial=0))
    ]


class Epoch:
    def __init__(self, order: Order, drop_remainder: bool, finished_stages: Sequence[Stage]) -> None:
        self._drop_remainder = drop_remainder
        for stage in finished_stages:
            lanes = self._lanes(order, len(stage), stage[0][0])
            order = joined([self._rest(lane, legs) for lane, legs in zip(lanes, stage, strict=True)])
        self._order = order

    def share(self, workers: int, lane: int, legs: Lane, rank: int) -> tuple[Order, Steps]:
        """A rank's elements and batches in the last of `legs`, with those that are done."""
        order = self._rest(self._lanes(self._order, workers, legs[0])[lane], legs[:-1])
        return self._shares(order, legs[-1])[rank]

    def _lanes(self, order: Order, workers: int, first: Leg) -> list[Order]:
        size, full, tail = steps_for(order.length, first.ranks, first.batch_size, self._drop_remainder)
        sizes = [len(range(lane, full, workers)) * size for lane in range(workers)]
        for step, elements in enumerate(tail, full):
            sizes[step % workers] += elements
        return _cut(order, sizes)

    def _shares(self, lane: Order, leg: Leg) -> list[tuple[Order, Steps]]:
        _, full, tail = steps_for(lane.length, leg.ranks, leg.batch_size, self._drop_remainder)
        batches = [
            Steps(leg.batch_size, full, tuple(len(range(rank, size, leg.ranks)) for size in tail))
            for rank in range(leg.ranks)
        ]
        return list(zip(_cut(lane, [steps.total(steps.length) for steps in batches]), batches, strict=True))

    def _rest(self, lane: Order, legs: Lane) -> Order:
        for leg in legs:
            shares = self._shares(lane, leg)
            lane = joined([sliced(own, range(steps.total(leg.steps_done), own.length)) for own, steps in shares])
        return lane
