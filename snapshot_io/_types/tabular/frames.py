"""The rows of whatever table a user passes, piece by piece. pandas and polars need no pyarrow for that."""

import importlib.util
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from snapshot_io._errors import Misfit
from snapshot_io._types.column_batches import ForeignColumn
from snapshot_io._types.foreign_columns import foreign_batch
from snapshot_io._types.libraries import is_from, need_pyarrow
from snapshot_io._types.nests import map_leaves
from snapshot_io._types.tables import named_columns, refuse_repeated_names
from snapshot_io._types.tabular.origins import Origin
from snapshot_io._types.tabular.rows import LEAST_ROW_BYTES, TableRows
from snapshot_io._types.written_batches import checked_batch

# These have Arrow's stream too, but their items are the elements.
_COLUMNS = frozenset({"Series", "Index", "Array", "ChunkedArray"})
_SAMPLED_ROWS = 256
_WITH_GAPS = ("IntegerArray", "FloatingArray", "BooleanArray", "StringArray", "ArrowStringArray")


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
        step = _rows_in(piece_bytes, table.nbytes, len(table))
        for start in range(0, max(1, len(table)), step):
            yield table[start : start + step]
    else:
        pa = need_pyarrow(f"Writing a {type(table).__name__}")
        from snapshot_io._types.tabular.arrow_rows import in_pieces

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
    """A piece's TableRows or batch, or the piece itself where it is a matrix. Raises Misfit."""
    if is_from("pandas", piece, "DataFrame"):
        columns = None if expects_arrays else named_columns(piece)
        return piece if columns is None else _pandas_rows(columns, len(piece))
    if is_from("xarray", piece, "DataArray"):
        return piece if expects_arrays else _xarray_columns(piece)
    if is_from("polars", piece, "DataFrame"):
        return piece if expects_arrays else _polars_rows(piece)
    from snapshot_io._types.tabular import marks
    from snapshot_io._types.tabular.arrow_rows import rows_of_table

    is_bare = marks.mark(piece.schema, marks.ELEMENT) == "value"
    return piece if expects_arrays and not is_bare else rows_of_table(piece)


def _has_pyarrow() -> bool:
    return sys.modules["pyarrow"] is not None if "pyarrow" in sys.modules else bool(importlib.util.find_spec("pyarrow"))


def _polars_rows(frame: Any) -> TableRows:
    polars = sys.modules["polars"]
    # In polars' stream, an object is its address and a long integer has a type that Arrow doesn't know.
    is_native = any(name in repr(dtype) for dtype in frame.dtypes for name in ("Object", "Int128"))
    if _has_pyarrow() and not is_native:
        from snapshot_io._types.tabular.arrow_rows import rows_of_table

        return rows_of_table(need_pyarrow("Writing a frame").RecordBatchReader.from_stream(frame).read_all())
    members = {}
    for column in frame.get_columns():
        if column.dtype == polars.Time:
            column = column.cast(polars.Int64).cast(polars.Duration("ns"))
        try:
            members[column.name] = foreign_batch(column)
        except Misfit as error:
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
            from snapshot_io._types.tabular.arrow_rows import origin_of, rows_of_column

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
