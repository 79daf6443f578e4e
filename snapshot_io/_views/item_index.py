"""Finding an item among sequences that lie end to end, with nothing kept for each sequence."""

from typing import Any

import numpy as np

from snapshot_io._formats.bounded_cache import BoundedCache
from snapshot_io._lazy import cached_property
from snapshot_io._limits import MIB
from snapshot_io._types.containers import offsets_of, ranges_joined
from snapshot_io._types.dtypes import INT64, Array
from snapshot_io._views.sequences import Sequences

_LEAST_STRETCH = 256
_MAX_STRETCHES = 1 << 20
_CACHE_BYTES = 8 * MIB


class ItemIndex:
    """It knows where each stretch of sequences begins, and reads the lengths within one when it needs them."""

    def __init__(self, sequences: Sequences) -> None:
        self._sequences = sequences
        self._offsets: BoundedCache[Array] = BoundedCache(_CACHE_BYTES)

    def __getstate__(self) -> dict[str, Any]:
        # Otherwise each process that gets a copy would count the items again.
        return {"num_items": self.num_items, **vars(self)}

    @cached_property
    def num_items(self) -> int:
        common = self._sequences.common_length
        return int(self._items_before[-1]) if common is None else common * self._sequences.view.length()

    @cached_property
    def _stretch_length(self) -> int:
        return max(_LEAST_STRETCH, -(-self._sequences.view.length() // _MAX_STRETCHES))

    @cached_property
    def _items_before(self) -> Array:
        """For each stretch, and then for the end."""
        step = self._stretch_length
        before = np.empty(-(-self._sequences.view.length() // step) + 1, INT64)
        done = total = 0
        for lengths in self._sequences.all_lengths():
            offsets = total + offsets_of(lengths)
            own = offsets[-done % step : -1 : step]
            first = -(-done // step)
            before[first : first + len(own)] = own
            done, total = done + len(lengths), int(offsets[-1])
        before[-1] = total
        return before

    def find(self, items: Array) -> tuple[Array, Array, Array]:
        """The sequence that has each item, the item's place in it, and its length."""
        if (common := self._sequences.common_length) is not None:
            return items // common, items % common, np.full(len(items), common)
        stretches, repeats = np.unique(self._items_before.searchsorted(items, "right") - 1, return_inverse=True)
        own = self._offsets_in(stretches.tolist())
        offsets = np.concatenate(own)
        found = offsets.searchsorted(items, "right") - 1
        firsts = stretches * self._stretch_length - offsets_of(list(map(len, own)))[:-1]
        return found + firsts[repeats], items - offsets[found], offsets[found + 1] - offsets[found]

    def _offsets_in(self, stretches: list[int]) -> list[Array]:
        """Where each sequence of some stretches begins, and where the last one ends."""
        known = {number: offsets for number in stretches if (offsets := self._offsets.get(number)) is not None}
        if unknown := [number for number in stretches if number not in known]:
            starts = np.array(unknown) * self._stretch_length
            stops = np.minimum(starts + self._stretch_length, self._sequences.view.length())
            by_stretch = np.split(self._sequences.lengths(ranges_joined(starts, stops)), np.cumsum(stops - starts)[:-1])
            for number, lengths in zip(unknown, by_stretch, strict=True):
                offsets = self._items_before[number] + offsets_of(lengths)
                known[number] = self._offsets.put(number, offsets, offsets.nbytes)
        return [known[number] for number in stretches]
