"""The division of a uniform shuffle, in which a step's elements don't depend on the ranks and workers.

Saved states rely on this arithmetic, so its results must stay the same in every release. stream.py defines the words.
"""

from collections.abc import Iterator

import numpy as np

from snapshot_io._order.base import GATHER_BYTES, Derived, Order, joined, sliced
from snapshot_io._stream.epochs import Division, Lane, Leg, Share, Stage, Steps, dealt_to
from snapshot_io._types.dtypes import Array


class _Turns(Derived):
    """One player's runs of `size` elements, when the first `runs` of the base are dealt out in turn."""

    def __init__(self, base: Order, size: int, runs: int, player: int, players: int) -> None:
        super().__init__(base, dealt_to(player, players, runs) * size)
        self._size = size
        self._player = player
        self._players = players

    def locate(self, positions: Array) -> Array:
        turns, within = np.divmod(positions, self._size)
        return self.base.locate((turns * self._players + self._player) * self._size + within)

    def plan(self, start: int, stop: int) -> Iterator[Array]:
        """The groups grow from one run, because a group's first element waits for the random reads of all of them."""
        count = self._size
        while start < stop:
            count = min(count, stop - start, self._elements_in(GATHER_BYTES))
            yield self.locate(np.arange(start, start + count))
            start, count = start + count, 2 * count


class InTurns(Division):
    """Each step is the next elements of the order. Lanes take the steps in turn, and ranks each a slice of a step."""

    def steps(self, length: int, ranks: int, batch_size: int) -> Steps:
        size = ranks * batch_size
        full, rest = divmod(length, size)
        if self._drop_remainder or not rest:
            return Steps(size, full, ())
        if full and rest < size // 2:
            # The last step borrows enough that no batch is empty, however many ranks with batches of two share it.
            return Steps(size, full - 1, (size + rest - size // 2, size // 2))
        return Steps(size, full, (rest,))

    def batches(self, length: int, leg: Leg, rank: int) -> Steps:
        steps = self.steps(length, leg.ranks, leg.batch_size)
        return Steps(leg.batch_size, steps.full, tuple(map(len, _tail_of_rank(steps, rank, leg.ranks))))

    def _lane(self, order: Order, workers: int, lane: int, first_leg: Leg) -> Order:
        steps = self.steps(order.length, first_leg.ranks, first_leg.batch_size)
        own_tail = [step for step in range(steps.full, steps.length) if step % workers == lane]
        tail = [Share(order, steps).between(step, step + 1) for step in own_tail]
        return joined([_Turns(order, steps.size, steps.full, lane, workers), *tail])

    def _share(self, lane: Order, leg: Leg, rank: int) -> Share:
        steps = self.steps(lane.length, leg.ranks, leg.batch_size)
        tail = [sliced(lane, positions) for positions in _tail_of_rank(steps, rank, leg.ranks)]
        full = _Turns(lane, leg.batch_size, steps.full * leg.ranks, rank, leg.ranks)
        return Share(joined([full, *tail]), self.batches(lane.length, leg, rank))

    def _after_leg(self, lane: Order, leg: Leg) -> Order:
        steps = self.steps(lane.length, leg.ranks, leg.batch_size)
        return Share(lane, steps).rest(leg.steps_done)

    def _after_stage(self, order: Order, stage: Stage) -> Order:
        steps_done = [_steps_done(legs) for legs in stage]
        total = sum(steps_done)
        went_in_turn = steps_done == [dealt_to(lane, len(stage), total) for lane in range(len(stage))]
        if went_in_turn and len({leg.ranks * leg.batch_size for legs in stage for leg in legs}) == 1:
            return self._after_leg(order, stage[0][0]._replace(steps_done=total))
        return super()._after_stage(order, stage)


def _steps_done(legs: Lane) -> int:
    return sum(leg.steps_done for leg in legs)


def _tail_of_rank(steps: Steps, rank: int, ranks: int) -> list[range]:
    """Its positions in each of the last steps. They are dealt in turn, so that shares differ by at most one."""
    own = []
    for step in range(steps.full, steps.length):
        start, stop = steps.elements_in(step), steps.elements_in(step + 1)
        own.append(range(start + (rank - start) % ranks, stop, ranks))
    return own
