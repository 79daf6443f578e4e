"""A batch as a user passes it, made ready to be taken apart."""

from collections.abc import Callable
from typing import Any

import numpy as np

from snapshot_io._errors import Misfit
from snapshot_io._limits import MAX_DEPTH
from snapshot_io._types import nests
from snapshot_io._types.batches import ListBatch, Nullable
from snapshot_io._types.casting import describe
from snapshot_io._types.coercion import to_array
from snapshot_io._types.column_batches import ForeignColumn, as_written, from_objects
from snapshot_io._types.containers import Ragged, VarLen
from snapshot_io._types.field_type import CompositeBatch
from snapshot_io._types.foreign_columns import foreign_batch
from snapshot_io._types.foreign_containers import as_ragged, as_sparse, sparse_rows
from snapshot_io._types.joined_strings import JoinedStrings
from snapshot_io._types.marked_arrays import JsonValues, with_zone
from snapshot_io._types.scalars import is_zoned
from snapshot_io._types.tables import is_frame

# From a frame in a batch and its path, to what stands for it.
ReadFrame = Callable[[Any, nests.Path], Any]


def checked_batch(batch: Any, read_frame: ReadFrame = lambda frame, path: frame) -> tuple[Any, int]:
    """The batch with each field as an array, a list or one of our containers, and the number of its elements."""
    checked, count = _checked(batch, None, (), 0, read_frame)
    if count is None:
        raise Misfit("expected a batch with some array, which gives its length. Use write() for these")
    return checked, count


def _checked(batch: Any, count: int | None, path: nests.Path, depth: int, read: ReadFrame) -> tuple[Any, int | None]:
    """`count` is the length that the fields before this one have, if there are any."""
    if depth > MAX_DEPTH:
        raise nests.too_deep()
    if batch is None:
        return None, count
    if is_frame(batch):
        batch = read(batch, path)
    if (record := nests.as_record(batch)) is not None:
        members = nests.checked_children(record)
        for key in members if isinstance(record, tuple) else sorted(members):
            try:
                members[key], count = _checked(members[key], count, (*path, key), depth + 1, read)
            except Misfit as error:
                raise error.inside(key) from None
        return nests.rebuild(record, members), count
    rows = _as_rows(batch, path, depth, read)
    length = len(batch if isinstance(rows, dict | tuple) else rows)
    if count is not None and length != count:
        raise Misfit(f"expected a batch of {count} like the fields before it, got {length}")
    return rows, length


def _as_rows(value: Any, path: nests.Path, depth: int, read: ReadFrame) -> Any:
    if isinstance(value, Nullable):
        return Nullable(_checked(value.values, len(value), path, depth, read)[0], value.valid, value.absent)
    if isinstance(value, ListBatch):
        return ListBatch(_checked(value.values, int(value.row_splits[-1]), path, depth + 1, read)[0], value.row_splits)
    if isinstance(value, VarLen | Ragged | CompositeBatch | list | ForeignColumn | JsonValues | JoinedStrings):
        return value
    try:
        array = value if type(value) is np.ndarray else with_zone(to_array(value)[0], is_zoned(value))
    except Misfit:
        if (rows := _foreign_rows(value)) is None:
            raise
        return rows
    if not array.ndim:
        raise Misfit(f"expected a batch, which has a leading axis, got {describe(value)}. For one element use write()")
    return from_objects(array)


def _foreign_rows(value: Any) -> Any:
    if (sparse := as_sparse(value)) is not None:
        return sparse_rows(sparse)
    if (ragged := as_ragged(value)) is not None:
        return ragged
    rows = foreign_batch(value)
    return None if rows is None else as_written(rows, len(value))
