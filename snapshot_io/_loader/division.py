"""The division of an epoch among a loader's workers and the ranks: contiguous, or for a uniform shuffle round-robin.

Saved states rely on this arithmetic, so its results must stay the same in every release. engine.py defines the words.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from snapshot_io._columns.dtypes import INT64, Array
from snapshot_io._order.base import GATHER_BYTES, INDEX_BYTES, Derived, Order, joined, joined_lazily, sliced
from snapshot_io._order.shuffle import part


class StepCount(NamedTuple):
    """The steps that were taken on one lane with one number of ranks and one batch size."""

    ranks: int
    batch_size: int
    steps_done: int


Lane = list[StepCount]  # What has been done of one worker's part of an epoch.
Stage = list[Lane]  # What has been done with one number of workers: a lane for each.


class StepSizes(NamedTuple):
    """The sizes of some steps or batches: `full` of the usual size, and then up to two others."""

    size: int
    full: int
    tail: tuple[int, ...]

    @property
    def length(self) -> int:
        return self.full + len(self.tail)

    def elements_in(self, steps: int) -> int:
        """The elements that the first `steps` steps take."""
        full_steps = min(steps, self.full)
        return full_steps * self.size + sum(self.tail[: steps - full_steps])

    def sizes(self, first_step: int) -> Iterator[int]:
        """The size of each step from one on."""
        return chain(repeat(self.size, self.full - first_step), self.tail[max(0, first_step - self.full) :])


class Share(NamedTuple):
    """One rank's elements of what is left of a lane, and the sizes of its batches."""

    order: Order
    steps: StepSizes

    def between(self, first_step: int, end_step: int) -> Order:
        return sliced(self.order, range(self.steps.elements_in(first_step), self.steps.elements_in(end_step)))

    def rest(self, steps_done: int) -> Order:
        return self.between(steps_done, self.steps.length)


def steps_for(length: int, ranks: int, batch_size: int, drop_remainder: bool) -> StepSizes:
    """The elements that each step takes over all ranks."""
    size = ranks * batch_size
    full, rest = divmod(length, size)
    if drop_remainder or not rest:
        return StepSizes(size, full, ())
    if rest < ranks and full and batch_size > 1:
        # The last step borrows from the one before it, so that no rank's batch is empty.
        return StepSizes(size, full - 1, (size + rest - ranks, ranks))
    return StepSizes(size, full, (rest,))


def dealt_to(number: int, total: int, items: int) -> int:
    """How many of `items` the member with this number gets when they are dealt in turn to `total` members."""
    return len(range(number, items, total))


def _piece(order: Order, sizes: Array, number: int) -> Order:
    """One of the consecutive pieces that have these sizes."""
    start = int(sizes[:number].sum())
    stop = start + int(sizes[number])
    size_in_memory = order.length * (order.element_bytes + INDEX_BYTES)
    # What fits in one window is cheap to read whole, and slices of it stay mixed over all its blocks.
    if order.mixing is None or size_in_memory <= order.mixing.window_bytes:
        return sliced(order, range(start, stop))
    return part(order, start, stop)


class _Division(ABC):
    """A rule for dividing an order among lanes, and a lane among ranks."""

    def __init__(self, drop_remainder: bool) -> None:
        self._drop_remainder = drop_remainder

    def share(self, order: Order, finished: Sequence[Stage], workers: int, lane: int, counts: Lane, rank: int) -> Share:
        """A rank's share of a lane under the last of its `counts`, including the steps that are done."""
        for stage in finished:
            order = self._after_stage(order, stage)
        rest = self._after_counts(self._lane(order, workers, lane, counts[0]), counts[:-1])
        return self._share(rest, counts[-1], rank)

    def steps(self, length: int, ranks: int, batch_size: int) -> StepSizes:
        """The elements that each step takes over all ranks."""
        return steps_for(length, ranks, batch_size, self._drop_remainder)

    @abstractmethod
    def batches(self, length: int, count: StepCount, rank: int) -> StepSizes:
        """The sizes of one rank's batches."""

    def _after_stage(self, order: Order, stage: Stage) -> Order:
        first_count = stage[0][0]  # All the lanes of a stage begin with the same ranks and batch size.
        lanes = (self._lane(order, len(stage), lane, first_count) for lane in range(len(stage)))
        return joined([self._after_counts(lane, counts) for lane, counts in zip(lanes, stage, strict=True)])

    def _after_counts(self, lane: Order, counts: Lane) -> Order:
        for count in counts:
            lane = self._after_count(lane, count)
        return lane

    @abstractmethod
    def _lane(self, order: Order, workers: int, lane: int, first_count: StepCount) -> Order: ...

    @abstractmethod
    def _share(self, lane: Order, count: StepCount, rank: int) -> Share: ...

    @abstractmethod
    def _after_count(self, lane: Order, count: StepCount) -> Order: ...


class ContiguousDivision(_Division):
    """The division in which each lane and share is one piece of the order, so that it reads little besides its own.

    Nothing is worked out for another rank but the size of its share, unless this rank inherits some of that share.
    """

    def batches(self, length: int, count: StepCount, rank: int) -> StepSizes:
        steps = self.steps(length, count.ranks, count.batch_size)
        return StepSizes(count.batch_size, steps.full, tuple(dealt_to(rank, count.ranks, size) for size in steps.tail))

    def _lane(self, order: Order, workers: int, lane: int, first_count: StepCount) -> Order:
        steps = self.steps(order.length, first_count.ranks, first_count.batch_size)
        sizes = [dealt_to(number, workers, steps.full) * steps.size for number in range(workers)]
        for step, elements in enumerate(steps.tail, start=steps.full):
            sizes[step % workers] += elements
        return _piece(order, np.array(sizes), lane)

    def _share(self, lane: Order, count: StepCount, rank: int) -> Share:
        return Share(_piece(lane, self._share_sizes(lane, count, 0), rank), self.batches(lane.length, count, rank))

    def _after_count(self, lane: Order, count: StepCount) -> Order:
        sizes = self._share_sizes(lane, count, count.steps_done)
        return joined_lazily(sizes, lambda rank: self._share(lane, count, rank).rest(count.steps_done))

    def _share_sizes(self, lane: Order, count: StepCount, first_step: int) -> Array:
        """The elements that each rank has from a step on."""
        steps = self.steps(lane.length, count.ranks, count.batch_size)
        sizes = np.full(count.ranks, max(0, steps.full - first_step) * count.batch_size, INT64)
        for elements in steps.tail[max(0, first_step - steps.full) :]:
            sizes += elements // count.ranks
            sizes[: elements % count.ranks] += 1
        return sizes


class _RoundRobin(Derived):
    """The order that member `number` of `total` gets when `slices` slices of `size` elements are dealt out in turn."""

    def __init__(self, base: Order, size: int, slices: int, number: int, total: int) -> None:
        super().__init__(base, dealt_to(number, total, slices) * size)
        self._size = size
        self._number = number
        self._total = total

    def locate(self, positions: Array) -> Array:
        turns, within = np.divmod(positions, self._size)
        return self.base.locate((turns * self._total + self._number) * self._size + within)

    def plan(self, start: int, stop: int) -> Iterator[Array]:
        """The groups grow from one slice, because a group's first element waits for the random reads of all of them."""
        count = self._size
        while start < stop:
            count = min(count, stop - start, self._elements_in(GATHER_BYTES))
            yield self.locate(np.arange(start, start + count))
            start, count = start + count, 2 * count


class RoundRobinDivision(_Division):
    """The division in which each step is the next elements of the order.

    Lanes take the steps in turn, and each rank takes a slice of a step.
    """

    def steps(self, length: int, ranks: int, batch_size: int) -> StepSizes:
        size = ranks * batch_size
        full, rest = divmod(length, size)
        if self._drop_remainder or not rest:
            return StepSizes(size, full, ())
        if full and rest < size // 2:
            # The last step borrows enough that no batch is empty, however many ranks with batches of two share it.
            return StepSizes(size, full - 1, (size + rest - size // 2, size // 2))
        return StepSizes(size, full, (rest,))

    def batches(self, length: int, count: StepCount, rank: int) -> StepSizes:
        steps = self.steps(length, count.ranks, count.batch_size)
        return StepSizes(count.batch_size, steps.full, tuple(map(len, _tail_of_rank(steps, rank, count.ranks))))

    def _lane(self, order: Order, workers: int, lane: int, first_count: StepCount) -> Order:
        steps = self.steps(order.length, first_count.ranks, first_count.batch_size)
        own_tail = [step for step in range(steps.full, steps.length) if step % workers == lane]
        tail = [Share(order, steps).between(step, step + 1) for step in own_tail]
        return joined([_RoundRobin(order, steps.size, steps.full, lane, workers), *tail])

    def _share(self, lane: Order, count: StepCount, rank: int) -> Share:
        steps = self.steps(lane.length, count.ranks, count.batch_size)
        tail = [sliced(lane, positions) for positions in _tail_of_rank(steps, rank, count.ranks)]
        full = _RoundRobin(lane, count.batch_size, steps.full * count.ranks, rank, count.ranks)
        return Share(joined([full, *tail]), self.batches(lane.length, count, rank))

    def _after_count(self, lane: Order, count: StepCount) -> Order:
        steps = self.steps(lane.length, count.ranks, count.batch_size)
        return Share(lane, steps).rest(count.steps_done)

    def _after_stage(self, order: Order, stage: Stage) -> Order:
        steps_done = [_steps_done(counts) for counts in stage]
        total = sum(steps_done)
        went_in_turn = steps_done == [dealt_to(lane, len(stage), total) for lane in range(len(stage))]
        if went_in_turn and len({count.ranks * count.batch_size for counts in stage for count in counts}) == 1:
            return self._after_count(order, stage[0][0]._replace(steps_done=total))
        return super()._after_stage(order, stage)


def _steps_done(counts: Lane) -> int:
    return sum(count.steps_done for count in counts)


def _tail_of_rank(steps: StepSizes, rank: int, ranks: int) -> list[range]:
    """Its positions in each of the last steps. They are dealt in turn, so that shares differ by at most one."""
    own = []
    for step in range(steps.full, steps.length):
        start, stop = steps.elements_in(step), steps.elements_in(step + 1)
        own.append(range(start + (rank - start) % ranks, stop, ranks))
    return own
