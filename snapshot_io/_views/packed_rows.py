"""The three arrays of some packed rows."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from snapshot_io._kernels import compiled
from snapshot_io._types.containers import offsets_of, ranges_joined
from snapshot_io._types.dtypes import Array


class PackedRows(NamedTuple):
    """Rows of `width` places, each of which holds a stretch of `values` and then padding."""

    values: Array
    cuts: Array  # Where each sequence begins among the values, and where the last one ends. No two are equal.
    begins: Array  # Where each row's stretch begins.
    filled: Array  # Its length, which is never 0.
    width: int

    def take(self, rows: "Array | slice") -> "PackedRows":
        return self._replace(begins=self.begins[rows], filled=self.filled[rows])

    def items(self, fill: Array) -> Array:
        values, _, begins, filled, width = self
        shape = (len(begins), width, *values.shape[1:])
        is_full = bool(filled.min() == width)
        if is_full and len(values) == len(begins) * width and (np.diff(begins) == width).all():
            return values.reshape(shape)
        last = len(values) - width  # The last place at which a whole row can begin.
        if last < 0:
            rows = np.empty(shape, values.dtype)
        else:
            stretches = as_strided(values, (last + 1, *shape[1:]), (values.strides[0], *values.strides))
            rows = stretches[np.minimum(begins, last)]
        for row in np.flatnonzero(begins > last).tolist():
            rows[row, : filled[row]] = values[begins[row] : begins[row] + filled[row]]
        if not is_full:
            short = np.flatnonzero(filled < width)
            padding = ranges_joined(short * width + filled[short], (short + 1) * width)
            rows = np.ascontiguousarray(rows)
            rows.reshape(-1, *shape[2:])[padding] = fill
        return rows

    def pieces(self) -> tuple[Array, Array]:
        """The segment id and the size of each row's sequences or parts of them, and then of its padding, if only 0."""
        firsts = self.cuts.searchsorted(self.begins, "right") - 1
        ends = self.cuts.searchsorted(self.begins + self.filled, "left")
        numbers = ranges_joined(firsts, ends + 1)
        rows = np.arange(len(firsts)).repeat(ends + 1 - firsts)
        places = np.maximum(np.minimum(self.cuts[numbers] - self.begins[rows], self.filled[rows]), 0)
        sizes = np.diff(np.append(rows * self.width + places, len(firsts) * self.width))
        return (numbers - firsts[rows] + 1) * (numbers < ends[rows]), sizes


def ramps(firsts: Array, steps: Array, sizes: Array) -> Array:
    """Runs of int32 end to end, each of which starts at its first value and rises by its step."""
    if compiled is not None:
        return np.asarray(compiled.ramps(firsts, steps, sizes))
    offsets = offsets_of(sizes)
    rises = np.arange(offsets[-1], dtype=np.int32) * steps.astype(np.int32).repeat(sizes)
    return np.asarray(rises + (firsts - steps * offsets[:-1]).astype(np.int32).repeat(sizes))
