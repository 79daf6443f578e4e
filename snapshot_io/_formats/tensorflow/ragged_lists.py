"""Lists of arrays as ragged tensors, and back.

Each level of lists is an axis, and the arrays' own axes follow. The last axes are dense as far as they never vary.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from snapshot_io._types.columns import Column, as_varlen
from snapshot_io._types.containers import VarLen, offsets_of
from snapshot_io._types.dtypes import INT64, Array
from snapshot_io._types.field_type import FieldType, Typed
from snapshot_io._types.kinds.list import ListType
from snapshot_io._types.kinds.ragged import RaggedSpec
from snapshot_io._types.kinds.tensor import TensorType
from snapshot_io._types.specs import TensorSpec


def lists_and_item(field: FieldType) -> tuple[list[ListType], FieldType]:
    """The levels of lists, outermost first, and what the innermost holds."""
    lists = []
    while isinstance(field, ListType):
        lists.append(field)
        field = field.inner
    return lists, field


class RaggedLists:
    """For lists whose innermost items are arrays of one rank, or that have had no such item."""

    def __init__(self, field: ListType) -> None:
        self._lists, self._item = lists_and_item(field)
        item: Any = self._item.spec or TensorSpec((), np.float64)
        self._dense_axes: tuple[int, ...] = tuple(takewhile(lambda size: size is not None, reversed(item.shape)))[::-1]
        self._ragged_axes = item.shape[: len(item.shape) - len(self._dense_axes)]
        levels = len(self._lists) + len(self._ragged_axes)
        shape = (None,) * levels + self._dense_axes
        self.spec = RaggedSpec(shape, item.dtype, levels - 1) if levels > 1 else TensorSpec(shape, item.dtype)

    def stored(self, columns: Sequence[Column]) -> list[Column]:
        """The columns of `spec`, from those of the lists."""
        levels = []
        for level in self._lists:
            lengths, columns, _ = level.unwrapped(columns)
            levels.append(lengths)
        arrays = as_varlen(self._item.batch(columns) if columns else np.empty(0, self.spec.dtype))
        for axis in range(len(self._ragged_axes)):
            levels.append(np.repeat(arrays.shapes[:, axis], arrays.shapes[:, :axis].prod(axis=1)))
        stored: list[Column] = []
        bounds = offsets_of(levels[0])
        for lengths in levels[1:]:
            offsets = offsets_of(lengths)
            stored.append(_splits_of_each(offsets, bounds))
            bounds = offsets[bounds]
        return [*stored, VarLen(arrays.values, self._shapes([np.diff(bounds)], len(bounds) - 1))]

    def restored(self, columns: Sequence[Column]) -> list[Column]:
        """The columns of the lists, from those of `spec`. Any size that follows a 0 in a shape is the spec's, or 0."""
        *splits, values = map(as_varlen, columns)
        levels = [splits[0].shapes[:, 0] - 1 if splits else values.shapes[:, 0]]
        # The difference across two elements' splits is no row's length.
        levels += [np.delete(np.diff(level.values), level.offsets[1:-1] - 1) for level in splits]
        list_levels, array_levels = levels[: len(self._lists)], levels[len(self._lists) :]
        count = int(list_levels[-1].sum())
        sizes, bounds = [], np.arange(count + 1)
        for size, lengths in zip(self._ragged_axes, array_levels, strict=True):
            first_rows = np.append(lengths, 0)[bounds[:-1]]
            sizes.append(np.where(np.diff(bounds) > 0, first_rows, size or 0))
            bounds = offsets_of(lengths)[bounds]
        has_arrays = isinstance(self._item, TensorType)
        typed = Typed(self._item, [VarLen(values.values, self._shapes(sizes, count))] if has_arrays else [])
        for level, lengths in zip(reversed(self._lists), reversed(list_levels), strict=True):
            typed = level.wrapped(lengths, typed)
        return typed.columns

    def _shapes(self, first_sizes: list[Array], count: int) -> Array:
        shapes = np.empty((count, len(first_sizes) + len(self._dense_axes)), INT64)
        sizes: list[Array | int] = [*first_sizes, *self._dense_axes]
        for axis, size in enumerate(sizes):
            shapes[:, axis] = size
        return shapes


def _splits_of_each(offsets: Array, bounds: Array) -> VarLen:
    """For each element, `offsets` from one of its `bounds` up to and with the next, counted from 0."""
    counts = np.diff(bounds) + 1
    positions = np.arange(counts.sum()) - np.repeat(np.arange(len(counts)), counts)
    return VarLen(offsets[positions] - np.repeat(offsets[bounds[:-1]], counts), counts[:, None])
