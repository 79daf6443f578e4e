"""The columns and tables of pandas, Arrow and polars as arrays, and the names of a table's columns.

Their own `__array__` turns a null into NaN or into some category, and gives all of a table's columns one dtype.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from snapshot_io._errors import Misfit
from snapshot_io._types import arrow
from snapshot_io._types.casting import check_joined
from snapshot_io._types.dtypes import Array
from snapshot_io._types.libraries import is_from

_BY_COLUMN = "Pass a dict of its columns"


def is_table(value: Any) -> bool:
    """Dask, Modin, cuDF and others have a DataFrame too, which iterates as that of pandas does."""
    is_so_named = any(kind.__name__ in ("DataFrame", "LazyFrame") for kind in type(value).__mro__)
    return (is_so_named and hasattr(type(value), "columns")) or is_from("pyarrow", value, "Table", "RecordBatch")


def is_frame(value: Any) -> bool:
    """Whether a value is a table in memory, which can be a field's value."""
    if not hasattr(type(value), "columns"):
        return False
    is_arrows = is_from("pyarrow", value, "Table", "RecordBatch")
    return is_arrows or is_from("pandas", value, "DataFrame") or is_from("polars", value, "DataFrame")


def labels_of(frame: Any) -> list[Any]:
    return list(frame.column_names if is_from("pyarrow", frame, "Table", "RecordBatch") else frame.columns)


def named_columns(frame: Any) -> dict[str, Any] | None:
    """A frame's index and columns by name. None for a matrix, whose labels only count its rows and columns."""
    labels = labels_of(frame)
    if is_from("pandas", frame, "DataFrame"):
        index = list(_index_columns(frame))
        if labels and not index and frame.columns.dtype.kind in "iu" and labels == list(range(len(labels))):
            return None
        columns = [*index, *((str(label), column) for label, column in frame.items())]
    else:
        columns = list(zip(labels, frame if is_from("polars", frame, "DataFrame") else frame.columns, strict=True))
    refuse_repeated_names([name for name, _ in columns])
    return dict(columns)


def _index_columns(frame: Any) -> Iterator[tuple[str, Any]]:
    """Integers with no name are only the rows' numbers. Any other index is data, under the name of `reset_index`."""
    index = frame.index
    if index.nlevels == 1 and index.name is None and (index.dtype.kind in "iu" or not len(index)):
        return
    labels = labels_of(frame)
    for level, label in enumerate(index.names):
        unnamed = "index" if index.nlevels == 1 and "index" not in labels else f"level_{level}"
        name, values = unnamed if label is None else str(label), index.get_level_values(level)
        if name not in labels:
            yield name, values
        elif frame[name].ndim != 1 or not values.equals(sys.modules["pandas"].Index(frame[name])):
            raise Misfit("got an index and a column of this name that differ. Rename one of them", (name,))


def refuse_repeated_names(names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise Misfit("got several columns of this name, and a dict keeps only one. Rename them", (name,))


def is_pandas_column(value: Any) -> bool:
    return is_from("pandas", value, "Series", "Index") or is_from("pandas.api.extensions", value, "ExtensionArray")


def from_tabular(value: Any) -> "Array | None":
    """None if the value is none of these libraries'."""
    if is_pandas_column(value):
        return _from_pandas(value)
    if is_from("pandas", value, "DataFrame"):
        array = np.asarray(value)
        if array.dtype != object and all(
            dtype == array.dtype and isinstance(dtype, np.dtype) for dtype in value.dtypes
        ):
            return array
        return _checked_table(array, [_from_pandas(column) for _, column in value.items()])
    if is_from("pyarrow", value, "Array", "ChunkedArray"):
        return _from_arrow(value)
    if is_from("pyarrow", value, "Table", "RecordBatch"):
        columns = list(map(_from_arrow, value.columns))
        return _checked_table(np.stack(columns, axis=1) if columns else np.asarray(value), columns)
    if is_from("polars", value, "Series", "DataFrame"):
        try:
            return _from_polars(value)
        except sys.modules["polars"].exceptions.PolarsError as error:
            raise ValueError(error) from error
    return None


def _checked_table(array: Array, columns: list[Array]) -> Array:
    for column in columns:
        check_joined(column, array.dtype, "a table", _BY_COLUMN)
    return array


def _nulls(what: str, name: Any = None) -> Misfit:
    named = "" if name in (None, "") else f" named {name!r}"
    return Misfit(f"got {what}{named} with missing values, which one array can't hold. Fill or drop them first")


def _nested(kind: Any) -> Misfit:
    return Misfit(f"got a column of {kind}, which one array can't hold")


def _from_pandas(column: Any) -> Array:
    dtype = column.dtype
    # By name, since some releases of pandas warn of any look at the older one.
    if isinstance(dtype, np.dtype) or type(column).__name__ in ("NumpyExtensionArray", "PandasArray"):
        return np.asarray(column)
    if getattr(dtype, "tz", None) is not None:
        return np.asarray(column, dtype.base)  # These are the UTC instants.
    values = getattr(column, "array", column)
    if hasattr(dtype, "pyarrow_dtype"):
        return _from_arrow(values.__arrow_array__())
    array = np.asarray(column)
    if array.dtype.kind not in "mM" and values.isna().any():
        # A categorical or sparse column of numpy's floats has no missing value but NaN.
        inner = dtype.categories.dtype if hasattr(dtype, "categories") else getattr(dtype, "subtype", None)
        if not (isinstance(inner, np.dtype) and inner.kind in "fc"):
            raise _nulls(f"a pandas column of {dtype}", getattr(column, "name", None))
    return array


def _from_arrow(column: Any) -> Array:
    import pyarrow as pa

    column = arrow.decoded(column)
    if not len(column) and not isinstance(column, pa.ExtensionArray):
        return np.asarray(column)
    kind = getattr(column.type, "storage_type", column.type)
    # An extension may know how to make one array of its lists, as Ray's tensors do.
    converts_itself = isinstance(column, pa.ExtensionArray) and type(column).to_numpy is not pa.ExtensionArray.to_numpy
    if pa.types.is_nested(kind) and not converts_itself:
        raise _nested(column.type)
    # NaT says just what a null does, whereas a column of floats can hold both nulls and NaNs.
    has_nat = pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_duration(kind)
    if not has_nat and arrow.has_nulls(column):
        raise _nulls(f"an Arrow array of {column.type}")
    if getattr(column.type, "extension_name", "") == "arrow.uuid":
        return np.fromiter(column.to_pylist(), object, len(column))
    return np.asarray(column)


def _from_polars(value: Any) -> Array:
    polars = sys.modules["polars"]
    if isinstance(value, polars.DataFrame):
        columns = list(map(_from_polars, value.get_columns()))
        return _checked_table(np.asarray(value), columns)
    if len(value) and value.dtype.is_nested() and not isinstance(value.dtype, polars.Array):
        raise _nested(value.dtype)
    # Its __array__ gives text a fixed width, which drops NULs at the end.
    array: Array = value.to_numpy() if len(value) else np.asarray(value)
    if array.dtype.kind not in "mM" and value.null_count():
        raise _nulls(f"a polars Series of {value.dtype}", value.name)
    if isinstance(value.dtype, polars.Array) and array.size:
        return _checked_table(array, [_from_polars(value.reshape((-1,)))])
    return array
