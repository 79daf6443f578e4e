"""The three arrays of some packed rows."""

from itertools import pairwise

import numpy as np

from snapshot_io._kernels import compiled
from snapshot_io._types.containers import offsets_of
from snapshot_io._types.dtypes import Array


class PackedRows:
    """Rows of `width` places, which hold `filled` items each and then padding.

    `values` has the rows' items end to end, and `starts` says where among them each sequence begins.
    """

    def __init__(self, values: Array, starts: Array, filled: Array, width: int) -> None:
        self._values = values
        self._starts = starts
        self._filled = filled
        self._shape = (len(filled), width)
        self._pieces = self._find_pieces()

    def items(self, fill: Array) -> Array:
        shape = (*self._shape, *self._values.shape[1:])
        if len(self._values) == shape[0] * shape[1]:
            return self._values.reshape(shape)
        padded = np.full(shape, fill)
        for row, (start, stop) in zip(padded, pairwise(offsets_of(self._filled).tolist()), strict=True):
            row[: stop - start] = self._values[start:stop]
        return padded

    def segment_ids(self) -> Array:
        ids, sizes = self._pieces
        return ramps(ids, np.zeros_like(ids), sizes).reshape(self._shape)

    def positions(self) -> Array:
        ids, sizes = self._pieces
        return ramps(np.zeros_like(ids), np.minimum(ids, 1), sizes).reshape(self._shape)

    def _find_pieces(self) -> tuple[Array, Array]:
        """The segment id and the size of each sequence, part of one, or stretch of padding."""
        count, width = self._shape
        row_starts = offsets_of(self._filled)
        rows = row_starts.searchsorted(self._starts, "right") - 1
        short = np.flatnonzero(self._filled < width)
        padding = short * width + self._filled[short]
        cuts = np.concatenate([np.arange(count + 1) * width, self._starts - row_starts[rows] + rows * width, padding])
        cuts.sort(kind="stable")
        cuts = cuts[np.append(True, cuts[1:] > cuts[:-1])]
        row_of_each, places = np.divmod(cuts[:-1], width)
        ids = np.arange(len(places)) - np.flatnonzero(places == 0)[row_of_each] + 1
        ids[cuts.searchsorted(padding)] = 0
        return ids, np.diff(cuts)


def ramps(firsts: Array, steps: Array, sizes: Array) -> Array:
    """Runs of int32 end to end, each of which starts at its first value and rises by its step."""
    if compiled is not None:
        return np.asarray(compiled.ramps(firsts, steps, sizes))
    offsets = offsets_of(sizes)
    rises = np.arange(offsets[-1], dtype=np.int32) * steps.astype(np.int32).repeat(sizes)
    return np.asarray(rises + (firsts - steps * offsets[:-1]).astype(np.int32).repeat(sizes))
