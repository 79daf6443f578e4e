"""The sequences that a pack is made of: one field of a view, read as items end to end."""

import math
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np

from snapshot_io._errors import SpecError
from snapshot_io._formats.table import MAX_SKIPPED_BYTES
from snapshot_io._limits import MIB
from snapshot_io._order.base import GATHER_BYTES, INDEX_BYTES, Order
from snapshot_io._threads import run_ahead
from snapshot_io._types import nests
from snapshot_io._types.columns import Chunk, as_varlen
from snapshot_io._types.containers import equal_groups, offsets_of, ranges_joined
from snapshot_io._types.dtypes import Array
from snapshot_io._types.kinds.tensor import TensorType
from snapshot_io._views.composed import Chunks, chunks_of, count_items, gather_from, read_ranges
from snapshot_io._views.fields import OneField

_MOST_AT_ONCE = 1 << 16
_BYTES_AT_ONCE = 8 * MIB


class Items(NamedTuple):
    """Some sequences."""

    values: Array  # Their items, end to end along the first axis.
    lengths: Array


class Sequences:
    """A sequence that is None or absent counts as empty."""

    def __init__(self, field: OneField) -> None:
        spec = field.inner.spec
        is_sequence = isinstance(field.inner, TensorType) and spec.shape and all(spec.shape[1:])
        if not is_sequence or spec.dtype.kind not in "biufcV" or spec.dtype.names:
            raise SpecError(
                f"pack() needs a field of number arrays in which only the first axis varies, such as token ids, but "
                f"{nests.field_name(field.path)} is {spec}"
            )
        self.field = field
        self.view = field.view
        self.dtype = spec.dtype
        self.item_shape: tuple[int, ...] = spec.shape[1:]
        self.item_bytes: int = spec.dtype.itemsize * math.prod(self.item_shape)
        self._has_gaps = len(self.view.projection.columns) > 1
        self.common_length: int | None = None if self._has_gaps else spec.shape[0]

    def items_in(self, chunk: Chunk) -> Items:
        batch, rows = self.field.values_in(chunk)
        arrays, lengths = as_varlen(batch), np.zeros(chunk.size, np.int64)
        lengths[rows] = arrays.shapes[:, 0]
        return Items(arrays.values.reshape(int(lengths.sum()), *self.item_shape), lengths)

    def read(self, starts: Array, stops: Array) -> Items:
        return self.items_in(read_ranges(self.view.table, self.view.order, starts, stops, self.view.projection.columns))

    def gather(self, positions: Array) -> Items:
        view = self.view
        return self.items_in(gather_from(view.table, view.order.locate(positions), view.projection.columns))

    def pieces(self, positions: Array, lengths: Array, starts: Array, stops: Array) -> Array:
        """The items [start, stop) of some sequences of these lengths, end to end. They may repeat.

        However long the sequences are, only a few are in memory at once, and none is read twice.
        """
        offsets = offsets_of(stops - starts)
        values = np.empty((offsets[-1], *self.item_shape), self.dtype)
        distinct, firsts, numbers = np.unique(positions, return_index=True, return_inverse=True)
        sizes = lengths[firsts] * self.item_bytes
        unwanted = sizes - np.bincount(numbers, stops - starts) * self.item_bytes
        is_read = (unwanted > np.bincount(numbers) * MAX_SKIPPED_BYTES)[numbers]
        apart = np.flatnonzero(is_read).tolist()
        tasks = (partial(self._piece, int(positions[n]), int(starts[n]), int(stops[n])) for n in apart)
        with closing(run_ahead(tasks, self.view.table.costs.parallel_reads)) as found:
            for number, piece in zip(apart, found, strict=True):
                if piece is None:
                    is_read[number] = False
                else:
                    values[offsets[number] : offsets[number + 1]] = piece.reshape(-1, *self.item_shape)
        left = np.flatnonzero(~is_read)
        group_of = (sizes.cumsum() - sizes) // _BYTES_AT_ONCE
        for _, chosen in equal_groups(group_of[numbers[left]]):
            own = left[chosen]
            wanted, rows = np.unique(numbers[own], return_inverse=True)
            whole = self.gather(distinct[wanted])
            begins = offsets_of(whole.lengths)[rows]
            picks = ranges_joined(begins + starts[own], begins + stops[own])
            values[ranges_joined(offsets[own], offsets[own + 1])] = whole.values[picks]
        return values

    def _piece(self, position: int, start: int, stop: int) -> "Array | None":
        view, width = self.view, math.prod(self.item_shape)
        stored = view.order.locate_one(position)
        return view.table.read_items(stored, view.projection.columns[-1], start * width, stop * width)

    def lengths(self, positions: Array) -> Array:
        # It may take reading the sequences.
        parts = np.split(positions, range(self._at_once, len(positions), self._at_once))
        return np.concatenate([self._lengths(part) for part in parts])

    def _lengths(self, positions: Array) -> Array:
        if self._has_gaps:
            return self.gather(positions).lengths
        view = self.view
        counts = count_items(view.table, view.order.locate(positions), view.projection.columns[0])
        return counts // math.prod(self.item_shape)

    def chunks(self, order: Order, threads: int) -> Chunks:
        """`order` is one of the view's table."""
        return chunks_of(self.view.table, order, self.view.projection.columns, threads)

    def all_lengths(self) -> Iterator[Array]:
        length = self.view.order.length
        for start in range(0, length, self._at_once):
            yield self._lengths(np.arange(start, min(start + self._at_once, length)))

    @property
    def _at_once(self) -> int:
        return max(1, min(_MOST_AT_ONCE, int(GATHER_BYTES / (self.view.order.element_bytes + INDEX_BYTES))))
