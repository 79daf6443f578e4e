"""Dividing an epoch among a loader's workers and the ranks, and dividing what is left of it anew.

Saved states rely on this arithmetic, so its results must stay the same in every release. stream.py defines the words.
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


Lane = list[Leg]  # What has been done of one worker's part of an epoch.
Stage = list[Lane]  # A stretch of work with one number of workers.


class Steps(NamedTuple):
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


class Share(NamedTuple):
    """One rank's elements in one leg, and the sizes of its batches."""

    order: Order
    steps: Steps

    def between(self, first_step: int, end_step: int) -> Order:
        return sliced(self.order, range(self.steps.elements_in(first_step), self.steps.elements_in(end_step)))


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


def _dealt_to(player: int, players: int, cards: int) -> int:
    """How many of `cards` one player gets when they are dealt in turn."""
    return len(range(player, cards, players))


def _cut(order: Order, sizes: Sequence[int]) -> list[Order]:
    bounds = list(pairwise(accumulate(sizes, initial=0)))
    size_in_memory = order.length * (order.element_bytes + INDEX_BYTES)
    # What fits in one window is cheap to read whole, and slices of it stay mixed over all its blocks.
    if order.mixing is None or size_in_memory <= order.mixing.window_bytes:
        return [sliced(order, range(start, stop)) for start, stop in bounds]
    return [part(order, start, stop) for start, stop in bounds]


class Epoch:
    """What is left of an epoch's order after some finished stages."""

    def __init__(self, order: Order, drop_remainder: bool, finished_stages: Sequence[Stage]) -> None:
        self._drop_remainder = drop_remainder
        for stage in finished_stages:
            first_leg = stage[0][0]  # All the lanes of a stage begin with the same ranks and batch size.
            lanes = self._lanes(order, len(stage), first_leg)
            order = joined([self._rest(lane, legs) for lane, legs in zip(lanes, stage, strict=True)])
        self._order = order

    def share(self, workers: int, lane: int, legs: Lane, rank: int) -> Share:
        """A rank's share of the last of `legs`, including the steps that are done."""
        whole_lane = self._lanes(self._order, workers, legs[0])[lane]
        rest = self._rest(whole_lane, legs[:-1])
        return self._shares(rest, legs[-1])[rank]

    def _lanes(self, order: Order, workers: int, first_leg: Leg) -> list[Order]:
        steps = steps_for(order.length, first_leg.ranks, first_leg.batch_size, self._drop_remainder)
        sizes = [_dealt_to(lane, workers, steps.full) * steps.size for lane in range(workers)]
        for step, elements in enumerate(steps.tail, start=steps.full):
            sizes[step % workers] += elements
        return _cut(order, sizes)

    def _shares(self, lane: Order, leg: Leg) -> list[Share]:
        steps = steps_for(lane.length, leg.ranks, leg.batch_size, self._drop_remainder)
        batches = []
        for rank in range(leg.ranks):
            tail = tuple(_dealt_to(rank, leg.ranks, elements) for elements in steps.tail)
            batches.append(Steps(leg.batch_size, steps.full, tail))
        orders = _cut(lane, [own.elements_in(own.length) for own in batches])
        return [Share(order, own) for order, own in zip(orders, batches, strict=True)]

    def _rest(self, lane: Order, legs: Lane) -> Order:
        for leg in legs:
            lane = joined([share.between(leg.steps_done, share.steps.length) for share in self._shares(lane, leg)])
        return lane
