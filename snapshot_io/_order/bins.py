"""Putting whole sequences into bins of one size. Nothing here may change between releases.

Sequences are taken in groups of neighbours, so that neighbouring bins read neighbouring bytes. Within a group, a bin
keeps taking the longest sequence that fits, unless two shorter ones fill it better.
"""

import bisect
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from snapshot_io._types.containers import offsets_of
from snapshot_io._types.dtypes import INT64, Array

# The last bin of a group may be nearly empty, and this makes that a small loss.
_BINS_IN_A_GROUP = 256


def fill_bins(lengths: Iterable[Array], size: int) -> tuple[Array, Array]:
    """The numbers of the sequences, bin after bin, and the cuts between the bins. Empty sequences are in none.

    `lengths` may come in any pieces, and none may be over `size`.
    """
    members: list[Array] = [np.empty(0, np.uint32)]
    counts, done = [np.empty(0, INT64)], 0
    for group in _groups(lengths, _BINS_IN_A_GROUP * size):
        bins = _bins_of(group, size)
        numbers = done + np.fromiter(chain.from_iterable(bins), INT64)
        done += len(group)
        members.append(numbers.astype(np.uint32) if done <= 2**32 else numbers)
        counts.append(np.fromiter(map(len, bins), INT64))
    return np.concatenate(members), offsets_of(np.concatenate(counts))


def _groups(pieces: Iterable[Array], items: int) -> Iterator[Array]:
    """A group has the sequences that begin within one stretch of so many items."""
    held: list[Array] = []
    total = group = 0
    for lengths in pieces:
        offsets = total + offsets_of(lengths)
        groups = offsets[:-1] // items
        *whole, rest = np.split(lengths, np.flatnonzero(np.diff(groups, prepend=group)))
        for part in whole:
            yield np.concatenate([*held, part])
            held = []
        held.append(rest)
        total, group = int(offsets[-1]), int(groups[-1])
    if held:
        yield np.concatenate(held)


def _bins_of(lengths: Array, size: int) -> list[list[int]]:
    """In the order of their first sequences, and each with its own in order."""
    # Of equally long sequences, the earliest comes last and is taken first.
    ascending = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)][::-1]
    numbers, left = ascending.tolist(), lengths[ascending].tolist()
    bins = []
    while left:
        own: list[int] = []
        room = size
        while (place := _next_to_take(left, room, is_first=not own)) >= 0:
            room -= left.pop(place)
            own.append(numbers.pop(place))
        bins.append(sorted(own))
    return sorted(bins)


def _next_to_take(lengths: list[int], room: int, is_first: bool) -> int:
    """A place in the ascending lengths, or -1 if none fits."""
    longest = bisect.bisect_right(lengths, room) - 1
    if longest < 1 or is_first or not 0 < room - lengths[longest] < lengths[0]:
        return longest
    # The longest would leave a gap that nothing fills.
    first = bisect.bisect_right(lengths, room - lengths[0]) - 1
    if first < 1:
        return longest
    second = bisect.bisect_right(lengths, room - lengths[first], hi=first) - 1
    return first if lengths[first] + lengths[second] > lengths[longest] else longest
