"""Other libraries' columns that no one array holds, as batches: those with gaps, lists or structs."""

import sys
from typing import Any

import numpy as np

from snapshot_io._errors import Misfit
from snapshot_io._types.batches import rows_of
from snapshot_io._types.coercion import to_array
from snapshot_io._types.column_batches import from_objects, in_lists, in_shape, with_gaps
from snapshot_io._types.columns import object_array
from snapshot_io._types.foreign_containers import as_ragged
from snapshot_io._types.from_arrow import from_column
from snapshot_io._types.libraries import is_from
from snapshot_io._types.marked_arrays import with_zone
from snapshot_io._types.scalars import is_zoned
from snapshot_io._types.tables import from_tabular, is_pandas_column


def foreign_batch(value: Any) -> Any:
    """The batch of a value's items, with None in its gaps and the others in their own dtype.

    It is None for anything but a masked array or a column of pandas, Arrow or polars.
    """
    if isinstance(value, np.ndarray):
        has_gaps = value.ndim and not value.dtype.names and np.any(getattr(value, "mask", False))
        return _from_masked(value) if has_gaps else None
    try:
        if is_from("pyarrow", value, "Array", "ChunkedArray"):
            return from_column(value)
        if is_pandas_column(value):
            return _from_pandas(value)
        if is_from("polars", value, "Series"):
            return _from_polars(value)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise Misfit(f"got {type(value).__name__}, which gives no array: {error}") from error
    return None


def items_of_column(value: Any) -> list[Any] | None:
    """The items of an array or of a column, one by one. None if it has no axis, or is a ragged value."""
    try:
        array = with_zone(to_array(value)[0], is_zoned(value))
    except Misfit:
        if as_ragged(value) is not None:
            return None
        if (batch := foreign_batch(value)) is None:
            raise
        return rows_of(batch, len(value))
    return list(array) if array.ndim else None


def _from_masked(array: Any) -> Any:
    valid = ~np.broadcast_to(array.mask, array.shape).reshape(-1)
    present = np.asarray(array).reshape(-1)[valid]
    items = from_objects(present) if present.dtype == object else to_array(present)[0]
    return in_shape(with_gaps(items, valid), array.shape)


def _from_pandas(column: Any) -> Any:
    if is_from("pandas", column, "MultiIndex"):
        return list(column)
    values = getattr(column, "array", column)
    if hasattr(values.dtype, "pyarrow_dtype"):
        return from_column(values.__arrow_array__())
    valid = ~np.asarray(values.isna())
    return with_gaps(_from_flat(values[valid]), valid)


def _from_polars(column: Any) -> Any:
    polars, dtype = sys.modules["polars"], column.dtype
    if dtype == polars.Null:
        return [None] * len(column)
    if column.null_count():
        return with_gaps(_from_polars(column.drop_nulls()), column.is_not_null().to_numpy())
    if isinstance(dtype, polars.Struct):
        return {field.name: _from_polars(column.struct.field(field.name)) for field in dtype.fields}
    if isinstance(dtype, polars.List | polars.Array):
        is_list = isinstance(dtype, polars.List)
        lengths = column.list.len().to_numpy() if is_list else np.full(len(column), dtype.size)
        # Some versions explode an empty list into a null.
        filled = column.filter(lengths > 0)
        items = _from_polars(filled.explode() if len(filled) else polars.Series([], dtype=dtype.inner))
        return in_lists(items, lengths) if is_list else in_shape(items, (len(column), dtype.size))
    if dtype.is_nested() or dtype == polars.Object:
        return from_objects(object_array(column.to_list()))
    return _from_flat(column)


def _from_flat(column: Any) -> Any:
    array = from_tabular(column)
    assert array is not None
    return from_objects(with_zone(array, is_zoned(column)))
