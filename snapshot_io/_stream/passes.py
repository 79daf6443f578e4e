"""The record of a pass, and the rule for which epoch comes after it. stream.py explains the rule."""

from enum import IntEnum
from typing import NamedTuple

from snapshot_io._stream.epochs import dealt_to

_PREFETCHED = 2  # The batches that a DataLoader asks each worker for in advance, by default.
_MOST_LOOKS = 3


class Place(NamedTuple):
    """Which one of how many: a rank among the ranks, or a worker among a loader's workers."""

    number: int
    total: int


ALONE = Place(0, 1)


class Reader(NamedTuple):
    """What a stream has to know about the loop that reads it."""

    rank: Place = ALONE
    look: int = 0  # The items that a look at one batch takes, or 0 if no other rank can be left behind.
    groups: bool = False  # Whether it may make each batch of several items, so that a look can take more.
    is_dispatcher: bool = False  # Whether it divides the batches among ranks, which works only if short ones come last.
    epoch: int | None = None  # Its own count, if it keeps one and doesn't call `set_epoch`.


class Extent(IntEnum):
    """How far a pass has got. The worker that has got furthest speaks for all."""

    UNUSED = 0
    LOOK = 1
    UNCLEAR = 2
    EPOCH = 3


# The extent of a pass once a worker has been asked for that many items. Asking again after the last one counts too.
Milestones = dict[int, Extent]


class Pass(NamedTuple):
    """Where a pass begins, and how far it has got. What `set_epoch` or a state has chosen is a pass that is unused."""

    epoch: int = 0
    is_set: bool = False  # Whether `set_epoch` chose this very pass.
    is_loaded: bool = False  # Whether it begins from the state in the mailbox.
    is_own_count: bool = False  # Whether a reader's count of epochs has been overruled for good.
    earliest: int = 0  # After a loaded state, the earliest epoch that `set_epoch` may choose.
    looks: int = 0  # The looks in a row that came before it.
    extent: int = Extent.UNUSED

    def following(self) -> "Pass":
        """The next pass, which is unclear if this one is."""
        if self.extent == Extent.EPOCH:
            return Pass(self.epoch + 1, is_own_count=self.is_own_count, earliest=self.earliest)
        if self.extent == Extent.LOOK:
            return self._replace(looks=self.looks + 1, extent=Extent.UNUSED)
        return self


def milestones(start: Pass, reader: Reader, worker: Place | None, items: int, in_doubt: Extent) -> Milestones:
    """Those of a worker that has so many items to give. `in_doubt` is for a pass that may or may not be a look."""
    if not reader.look:
        return {1: Extent.EPOCH}
    number, workers = worker or ALONE
    ahead = 0 if worker is None else _PREFETCHED
    beyond_look = dealt_to(number, workers, reader.look) + ahead + 1
    counts = max(items, beyond_look)
    if not reader.groups:
        # Timing lets ranks differ by up to `ahead`. With this gap, no pass is a look on one and an epoch on another.
        counts = min(counts, beyond_look + ahead)
    if number == 0:
        counts = min(counts, items + 1)  # An epoch can be shorter than what a look reads ahead.
    first = Extent.LOOK if start.looks + 1 < _MOST_LOOKS else in_doubt
    return {1: first, beyond_look: in_doubt, counts: Extent.EPOCH}


def milestones_if_discarded(items: int) -> Milestones:
    """Those of a pass that the loader may drop unused, after its workers have read ahead."""
    return {max(items, _PREFETCHED + 1): Extent.EPOCH}
