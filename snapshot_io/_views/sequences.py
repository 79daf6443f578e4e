"""The sequences that a pack is made of: one field of a view, read as items end to end."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from snapshot_io._errors import SpecError
from snapshot_io._order.base import GATHER_BYTES, INDEX_BYTES, Order
from snapshot_io._types import nests
from snapshot_io._types.batches import Nullable
from snapshot_io._types.columns import Chunk, as_varlen
from snapshot_io._types.dtypes import Array
from snapshot_io._types.kinds.tensor import TensorType
from snapshot_io._views.composed import Chunks, chunks_of, count_items, gather_from, read_ranges
from snapshot_io._views.fields import OneField

_MOST_AT_ONCE = 1 << 16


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
        self._has_gaps = len(self.view.projection.columns) > 1
        self.common_length: int | None = None if self._has_gaps else spec.shape[0]

    def items_in(self, chunk: Chunk) -> Items:
        batch = self.field.value_in(self.view.projection.batch(chunk))
        if isinstance(batch, Nullable):
            lengths = np.zeros(chunk.size, np.int64)
            arrays = as_varlen(batch[np.flatnonzero(batch.valid)].values)
            lengths[batch.valid] = arrays.shapes[:, 0]
        else:
            arrays = as_varlen(batch)
            lengths = arrays.shapes[:, 0]
        return Items(arrays.values.reshape(int(lengths.sum()), *self.item_shape), lengths)

    def read(self, starts: Array, stops: Array) -> Items:
        return self.items_in(read_ranges(self.view.table, self.view.order, starts, stops, self.view.projection.columns))

    def gather(self, positions: Array) -> Items:
        view = self.view
        return self.items_in(gather_from(view.table, view.order.locate(positions), view.projection.columns))

    def lengths(self, positions: Array) -> Array:
        if self._has_gaps:
            return self.gather(positions).lengths
        view = self.view
        counts = count_items(view.table, view.order.locate(positions), view.projection.columns[0])
        return counts // math.prod(self.item_shape)

    def chunks(self, order: Order, threads: int) -> Chunks:
        """`order` is one of the view's table."""
        return chunks_of(self.view.table, order, self.view.projection.columns, threads)

    def all_lengths(self) -> Iterator[Array]:
        order = self.view.order
        step = max(1, min(_MOST_AT_ONCE, int(GATHER_BYTES / (order.element_bytes + INDEX_BYTES))))
        for start in range(0, order.length, step):
            yield self.lengths(np.arange(start, min(start + step, order.length)))
