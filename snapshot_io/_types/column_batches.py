"""Building batches from the parts that other libraries' columns are made of, with no loop over their rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from snapshot_io._types import nests
from snapshot_io._types.batches import ListBatch, Nullable, rows_of, take_rows
from snapshot_io._types.casting import STRING_TYPES
from snapshot_io._types.containers import VarLen, offsets_of
from snapshot_io._types.dtypes import INT64, Array
from snapshot_io._types.joined_strings import JoinedStrings


class ForeignColumn:
    """A batch that the user didn't build. Unlike their own Nullable, it doesn't ask for a nullable field."""

    def __init__(self, batch: Any, count: int) -> None:
        self.batch = batch
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> "ForeignColumn":
        rows = np.arange(self._count)[index]
        return ForeignColumn(take_rows(self.batch, rows), len(rows))

    def __iter__(self) -> Iterator[Any]:
        return iter(rows_of(self.batch, self._count))


def as_written(batch: Any, count: int) -> Any:
    """A converted column or table of `count` rows, as `write_batch` takes it."""
    if not nests.leaves(batch):
        return ForeignColumn(batch, count)  # Empty structs have no array that gives their number.

    def wrapped(path: nests.Path, field: Any) -> Any:
        return ForeignColumn(field, count) if isinstance(field, Nullable | ListBatch) else field

    return nests.map_leaves(wrapped, batch)


def from_objects(array: Array) -> Any:
    """An array as it is, unless it holds objects other than strings. Each of those is then a value of its own."""
    if array.dtype == object and not all(issubclass(kind, STRING_TYPES) for kind in set(map(type, array.flat))):
        # Numpy makes rows of one length into a second axis of Python numbers, so those become lists.
        return array.tolist()
    return array


def with_gaps(present: Any, valid: Array) -> Any:
    """The batch that has the elements of `present` where `valid` is True, and None elsewhere."""
    if valid.all():
        return present
    if isinstance(present, Nullable):
        return Nullable(_spread(present.values, valid), _spread(present.valid, valid))
    return Nullable(_spread(present, valid), valid)


def _spread(present: Any, valid: Array) -> Any:
    def spread(path: nests.Path, field: Any) -> Any:
        if isinstance(field, Nullable):
            return with_gaps(field, valid)
        if isinstance(field, ListBatch):
            return ListBatch(field.values, offsets_of(_spread(np.diff(field.row_splits), valid)))
        if isinstance(field, VarLen):
            return VarLen(field.values, _spread(field.shapes, valid))
        if isinstance(field, list):
            take = iter(field).__next__
            return [take() if is_valid else None for is_valid in valid.tolist()]
        if isinstance(field, JoinedStrings):
            lengths = _spread(field.lengths().reshape(field.shape), valid)
            return JoinedStrings.of_lengths(field.joined(), lengths.reshape(-1), field.is_text).reshape(lengths.shape)
        array = np.zeros_like(field, shape=(len(valid), *field.shape[1:]))
        array[valid] = field
        return array

    return nests.map_leaves(spread, present)


def in_lists(items: Any, lengths: Array) -> Any:
    """The batch of lists with these lengths. As with Python's lists, they are arrays if each makes one."""
    lengths = lengths.astype(INT64)
    offsets = offsets_of(lengths)
    if isinstance(items, list):
        return list(ListBatch(items, offsets))
    if type(items) in (np.ndarray, JoinedStrings) or getattr(items, "is_zoned", None) is not None:
        inner_shapes = np.broadcast_to(np.array(items.shape[1:], INT64), (len(lengths), items.ndim - 1))
        return VarLen(items.reshape(-1), np.column_stack([lengths, inner_shapes]))
    if isinstance(items, VarLen):
        # An empty list says nothing of further axes.
        inner_shapes = np.full((len(lengths), items.shapes.shape[1]), -1, INT64)
        inner_shapes[lengths > 0] = items.shapes[offsets[:-1][lengths > 0]]
        if np.array_equal(np.repeat(inner_shapes, lengths, axis=0), items.shapes):
            return VarLen(items.values, np.column_stack([lengths, inner_shapes]))
    return ListBatch(items, offsets)


def in_shape(items: Any, shape: tuple[int, ...]) -> Any:
    """The batch of `shape[0]` values that all have the shape `shape[1:]`."""
    for axis in range(len(shape) - 1, 0, -1):
        count = int(np.prod(shape[:axis]))
        if isinstance(items, np.ndarray | JoinedStrings):
            items = items.reshape(count, shape[axis], *items.shape[1:])
        else:
            items = in_lists(items, np.full(count, shape[axis]))
    return items
