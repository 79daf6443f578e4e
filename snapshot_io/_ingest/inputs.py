"""The inputs of a writer: batches, tables whose rows come piece by piece, and iterables of elements."""

import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from snapshot_io._arrow.origins import LEAST_ROW_BYTES, Origin, TableRows
from snapshot_io._base.errors import TypeMismatch
from snapshot_io._base.limits import MAX_DEPTH
from snapshot_io._columns import nests
from snapshot_io._columns.batches import ListBatch, Nullable
from snapshot_io._columns.coercion import is_zoned, to_array
from snapshot_io._columns.columns import JoinedStrings
from snapshot_io._columns.containers import Ragged, VarLen
from snapshot_io._columns.dtypes import JsonValues, describe, with_zone
from snapshot_io._columns.foreign import (
    ForeignColumn,
    as_ragged,
    as_sparse,
    as_written,
    foreign_batch,
    from_objects,
    sparse_rows,
)
from snapshot_io._columns.libraries import (
    is_frame,
    is_from,
    is_table,
    named_columns,
    need_pyarrow,
    refuse_repeated_names,
)
from snapshot_io._columns.nests import map_leaves
from snapshot_io._ingest.arrays import ArrayRows, as_fields, has_array_rows
from snapshot_io._ingest.hugging_face import tables_of
from snapshot_io._schema.field_type import CompositeBatch

# From a frame in a batch and its path, to what stands for it.
ReadFrame = Callable[[Any, nests.Path], Any]
# These have Arrow's stream too, but their items are the elements.
_COLUMNS = frozenset({"Series", "Index", "Array", "ChunkedArray"})
_SAMPLED_ROWS = 256
_WITH_GAPS = ("IntegerArray", "FloatingArray", "BooleanArray", "StringArray", "ArrowStringArray")


def checked_batch(batch: Any, read_frame: ReadFrame = lambda frame, path: frame) -> tuple[Any, int]:
    """The batch with each field as an array, a list or one of our containers, and the number of its elements."""
    checked, count = _checked(batch, None, (), 0, read_frame)
    if count is None:
        raise TypeMismatch("expected a batch with some array, which gives its length. Use write() for these")
    return checked, count


def _checked(batch: Any, count: int | None, path: nests.Path, depth: int, read: ReadFrame) -> tuple[Any, int | None]:
    """`count` is the length that the fields before this one have, if there are any."""
    if depth > MAX_DEPTH:
        raise nests.too_deep()
    if batch is None:
        return None, count
    if is_frame(batch):
        batch = read(batch, path)
    if (record := nests.as_record(as_fields(batch))) is not None:
        members = nests.checked_children(record)
        for key in members if isinstance(record, tuple) else sorted(members):
            try:
                members[key], count = _checked(members[key], count, (*path, key), depth + 1, read)
            except TypeMismatch as error:
                raise error.inside(key) from None
        return nests.rebuild(record, members), count
    rows = _as_rows(batch, path, depth, read)
    length = len(batch if isinstance(rows, dict | tuple) else rows)
    if count is not None and length != count:
        raise TypeMismatch(f"expected a batch of {count} like the fields before it, got {length}")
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
    except TypeMismatch:
        if (rows := _foreign_rows(value)) is None:
            raise
        return rows
    if not array.ndim:
        raise TypeMismatch(
            f"expected a batch, which has a leading axis, got {describe(value)}. For one element use write()"
        )
    return from_objects(array)


def _foreign_rows(value: Any) -> Any:
    if (sparse := as_sparse(value)) is not None:
        return sparse_rows(sparse)
    if (ragged := as_ragged(value)) is not None:
        return ragged
    rows = foreign_batch(value)
    return None if rows is None else as_written(rows, len(value))


def has_rows(value: Any) -> bool:
    """Whether a value is a table that `pieces_of` takes."""
    if is_from("pandas", value, "DataFrame") or is_from("polars", value, "DataFrame"):
        return True
    if is_from("xarray", value, "DataArray"):
        return bool(value.ndim)
    if not hasattr(type(value), "__arrow_c_stream__"):
        return False
    if not _COLUMNS.isdisjoint(kind.__name__ for kind in type(value).__mro__):
        return False
    # What can be iterated again and again has items to fall back on, and a stream that it costs nothing to look at.
    is_collection = isinstance(value, Iterable) and not isinstance(value, Iterator)
    return not is_collection or is_from("pyarrow", value, "RecordBatchReader") or _streams_rows(value)


def _streams_rows(value: Any) -> bool:
    if not _has_pyarrow():
        return False
    import pyarrow as pa

    try:
        pa.RecordBatchReader.from_stream(value).close()
    except pa.ArrowInvalid:
        return False
    return True


def pieces_of(table: Any, piece_bytes: int) -> Iterator[Any]:
    """Frames of pandas or polars, Arrow tables or xarray's arrays, of about one size. There is at least one."""
    if is_from("pandas", table, "DataFrame"):
        sample = table.iloc[:: len(table) // _SAMPLED_ROWS + 1]
        step = _rows_in(piece_bytes, sample.memory_usage(deep=True, index=False).sum(), len(sample))
        for start in range(0, max(1, len(table)), step):
            yield table.iloc[start : start + step]
    elif is_from("polars", table, "DataFrame"):
        step = _rows_in(piece_bytes, table.estimated_size(), len(table))
        for start in range(0, max(1, len(table)), step):
            yield table.slice(start, step)
    elif is_from("xarray", table, "DataArray"):  # Its Arrow stream has a row for every number.
        yield from (batch for batch, _ in ArrayRows(table).batches()) if len(table) else [table]
    elif is_from("datasets", table, "Dataset"):
        yield from tables_of(table, piece_bytes)
    else:
        pa = need_pyarrow(f"Writing a {type(table).__name__}")
        from snapshot_io._arrow.decoding import in_pieces

        if isinstance(table, pa.Table) and _is_small(table, piece_bytes):
            yield table
            return
        # A reader of pyarrow's own keeps the class of an exception that its generator raises.
        reader = table.to_reader() if isinstance(table, pa.Table) else table
        if not isinstance(reader, pa.RecordBatchReader):
            reader = pa.RecordBatchReader.from_stream(table)
        yield from in_pieces(reader, piece_bytes, piece_bytes, reader.schema)


def _is_small(table: Any, piece_bytes: int) -> bool:
    """A quick test that spares an importer's pieces a second measuring. A dictionary's values may grow a lot."""
    size = max(table.get_total_buffer_size(), LEAST_ROW_BYTES * len(table))
    return size <= piece_bytes and not any(hasattr(kind, "index_type") for kind in table.schema.types)


def _rows_in(piece_bytes: int, size: float, count: int) -> int:
    return max(1, int(piece_bytes / max(LEAST_ROW_BYTES, size / max(1, count))))


def batch_of(piece: Any, expects_arrays: bool) -> Any:
    """A piece's TableRows or batch, or the piece itself where it is a matrix. Raises TypeMismatch."""
    if is_from("pandas", piece, "DataFrame"):
        columns = None if expects_arrays else named_columns(piece)
        return piece if columns is None else _pandas_rows(columns, len(piece))
    if is_from("xarray", piece, "DataArray"):
        return piece if expects_arrays else _xarray_columns(piece)
    if is_from("polars", piece, "DataFrame"):
        return piece if expects_arrays else _polars_rows(piece)
    from snapshot_io._arrow import annotations
    from snapshot_io._arrow.decoding import rows_of_table

    is_bare = annotations.mark(piece.schema, annotations.ELEMENT) == "value"
    return piece if expects_arrays and not is_bare else rows_of_table(piece)


def _has_pyarrow() -> bool:
    return sys.modules["pyarrow"] is not None if "pyarrow" in sys.modules else bool(importlib.util.find_spec("pyarrow"))


def _polars_rows(frame: Any) -> TableRows:
    polars = sys.modules["polars"]
    # In polars' stream, an object is its address and a long integer has a type that Arrow doesn't know.
    is_native = any(name in repr(dtype) for dtype in frame.dtypes for name in ("Object", "Int128"))
    if _has_pyarrow() and not is_native:
        from snapshot_io._arrow.decoding import rows_of_table

        return rows_of_table(need_pyarrow("Writing a frame").RecordBatchReader.from_stream(frame).read_all())
    members = {}
    for column in frame.get_columns():
        if column.dtype == polars.Time:
            column = column.cast(polars.Int64).cast(polars.Duration("ns"))
        try:
            members[column.name] = foreign_batch(column)
        except TypeMismatch as error:
            raise error.inside(column.name) from None
    return TableRows(members, len(frame), dict.fromkeys(members, Origin()))


def _xarray_columns(array: Any) -> dict[str, Any]:
    """The values and the coordinates along the first axis. One that lacks this axis is the same in every row."""
    axis = array.dims[0]
    # A coordinate that is taken from its array lists itself.
    named = [(name, own) for name, own in array.coords.items() if name != array.name or not own.equals(array)]
    named.insert(0, ("values" if array.name is None else array.name, array))
    refuse_repeated_names([str(name) for name, _ in named])
    return {
        str(name): own.transpose(axis, ...).to_numpy()
        if axis in own.dims
        else np.broadcast_to(own.to_numpy(), (len(array), *own.shape))
        for name, own in named
    }


def _pandas_rows(columns: dict[str, Any], count: int) -> TableRows:
    members, origins = {}, {}
    for name, column in columns.items():
        origins[name] = Origin()
        if _is_typed_in_arrow(column) and _has_pyarrow():
            from snapshot_io._arrow.decoding import origin_of, rows_of_column

            pa = need_pyarrow("Writing a frame")
            array = pa.array(column if hasattr(column.dtype, "pyarrow_dtype") else column.array[:0])
            chunked = array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
            origins[name] = origin_of(field := pa.field(name, array.type), chunked)
            if hasattr(column.dtype, "pyarrow_dtype"):
                members[name] = rows_of_column(field, chunked)
                continue
        checked = checked_batch({name: column})[0][name]
        # The table's own nulls and lists ask for fields that hold them.
        members[name] = map_leaves(lambda path, own: own.batch if isinstance(own, ForeignColumn) else own, checked)
    return TableRows(members, count, origins)


def _is_typed_in_arrow(column: Any) -> bool:
    """Whether a column's dtype says more than its values do, as any does where there are none."""
    dtype = column.dtype
    if not len(column) and (dtype.kind in "biufmM" or str(dtype) in ("object", "str", "string")):
        return not is_from("pandas", dtype, "SparseDtype")
    if is_from("pandas.arrays", column.array, *_WITH_GAPS) and column.isna().all():
        return True
    if hasattr(dtype, "categories"):
        return dtype.categories.inferred_type in ("string", "integer")
    return hasattr(dtype, "pyarrow_dtype") or getattr(dtype, "tz", None) is not None


def check_iterable(elements: Any) -> None:
    if has_rows(elements) or (has_array_rows(elements) and not is_table(elements)):
        return
    if is_table(elements):
        advice = (
            "Iterating over it gives its columns or their names. Pass its rows, or make it a frame of pandas or polars "
            "or a table with Arrow's stream, as collect() or compute() does"
        )
    elif isinstance(elements, str | bytes) or not (hasattr(elements, "__iter__") or hasattr(elements, "__getitem__")):
        advice = "Pass a list or a generator"
    else:
        return
    raise TypeError(f"elements must be an iterable of elements, not a {type(elements).__name__}. {advice}.")
