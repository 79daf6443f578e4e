"""Other libraries' values: recognising them without an import, and their columns and tables as arrays.

Their own `__array__` turns a null into NaN or into some category, and gives all of a table's columns one dtype.
"""

import functools
import sys
from collections import Counter
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from snapshot_io._base.errors import TypeMismatch
from snapshot_io._columns.dtypes import Array, check_joined

# A mark in a field's metadata says what its values were in a snapshot, where the Arrow type doesn't.
MARK_KEY = b"snapshot_io"
JSON = "json"  # The texts are those of JSON values.
_BY_COLUMN = "Pass a dict of its columns"


def is_from(module: str, value: Any, *classes: str) -> bool:
    """Whether `value` is of one of a module's classes. It can't be if nobody has imported the module."""
    if (loaded := sys.modules.get(module)) is None:
        return False
    kind: type = type(value)
    return _is_subclass(kind, loaded, classes)


def need_pyarrow(purpose: str) -> Any:
    try:
        import pyarrow
    except ImportError as error:
        raise ImportError(f"{purpose} needs pyarrow. Install snapshot_io with its `arrow` extra.") from error
    return pyarrow


@functools.lru_cache(1024)
def _is_subclass(kind: type, module: ModuleType, classes: tuple[str, ...]) -> bool:
    return any(issubclass(kind, getattr(module, name, ())) for name in classes)


def mark_of(field: Any) -> str:
    mark: bytes = (field.metadata or {}).get(MARK_KEY, b"")
    return mark.decode(errors="replace")


def combined(chunked: Any) -> Any:
    """A chunked array as one array."""
    import pyarrow as pa

    if chunked.num_chunks == 1:
        return chunked.chunk(0)
    if not chunked.num_chunks:
        return pa.nulls(0, chunked.type)  # Arrow's own way fails for a type with an extension inside.
    if (wide := _with_wide_indices(chunked.type)) != chunked.type:
        chunked = chunked.cast(wide)
    # The offsets of the others end at 2 GiB.
    large = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}
    is_small = not isinstance(chunked.type, pa.BaseExtensionType) and chunked.type in large
    return (chunked.cast(large[chunked.type]) if is_small else chunked).combine_chunks()


def _with_wide_indices(kind: Any) -> Any:
    """The dictionaries of several chunks may together have more values than the indices of each can count."""
    import pyarrow as pa

    if pa.types.is_dictionary(kind) and kind.index_type.bit_width < 32:
        return pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
    if isinstance(kind, pa.BaseExtensionType) or not kind.num_fields:
        return kind
    members = [kind.field(n).with_type(_with_wide_indices(kind.field(n).type)) for n in range(kind.num_fields)]
    if pa.types.is_struct(kind):
        return pa.struct(members)
    if pa.types.is_map(kind):
        return pa.map_(*members[0].type, keys_sorted=kind.keys_sorted)
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(members[0], getattr(kind, "list_size", -1))
    return pa.large_list(members[0]) if pa.types.is_large_list(kind) else kind


def without_nulls(array: Any) -> Any:
    import pyarrow as pa

    try:
        return array.drop_null()
    except pa.ArrowNotImplementedError:
        # Arrow can't filter views of strings or run-end encodings, at any depth.
        edges = np.flatnonzero(np.diff(np.asarray(array.is_valid()), prepend=False, append=False)).reshape(-1, 2)
        return pa.concat_arrays([array[start:stop] for start, stop in edges.tolist()] or [array[:0]])


def decoded(array: Any) -> Any:
    """An array or a chunked array without its dictionary or run-end encoding, behind which `null_count` can't see."""
    import pyarrow as pa

    if not (pa.types.is_dictionary(array.type) or pa.types.is_run_end_encoded(array.type)):
        return array
    if isinstance(array, pa.ChunkedArray):
        chunks = [decoded(chunk) for chunk in array.chunks]
        return pa.chunked_array(chunks, chunks[0].type if chunks else array.type.value_type)
    if pa.types.is_dictionary(array.type):
        values, indices = decoded(array.dictionary), array.indices
    else:
        # Arrow's own decoding has no kernel for many types of values.
        rows = np.arange(array.offset, array.offset + len(array))
        values, indices = decoded(array.values), np.searchsorted(np.asarray(array.run_ends), rows, "right")
    # Arrow can't take from views of strings, which polars' categories are.
    plain = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}.get(str(values.type))
    return (values if plain is None else values.cast(plain)).take(indices)


def lengths_and_items(array: Any) -> tuple[Any, Any]:
    """Of lists or maps, none of which is null."""
    import pyarrow as pa

    if pa.types.is_map(array.type):
        offsets = np.asarray(array.offsets) if len(array) else np.zeros(1, int)
        return np.diff(offsets).astype(np.int64), array.values[offsets[0] : offsets[-1]]
    if pa.types.is_fixed_size_list(array.type):
        return np.full(len(array), array.type.list_size, np.int64), array.flatten()
    return np.asarray(array.value_lengths()).astype(np.int64), array.flatten()


def has_nulls(array: Any) -> bool:
    """Whether any value is null, at any depth."""
    import pyarrow as pa

    array = decoded(array)
    if array.null_count:
        return True
    if isinstance(array, pa.ChunkedArray):
        return any(map(has_nulls, array.chunks))
    if isinstance(array, pa.ExtensionArray):
        return has_nulls(array.storage)
    if isinstance(array, pa.StructArray):
        return any(map(has_nulls, array.flatten()))
    if isinstance(array, pa.MapArray):
        return bool(len(array)) and has_nulls(array.values[array.offsets[0].as_py() : array.offsets[-1].as_py()])
    return hasattr(array, "flatten") and has_nulls(array.flatten())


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
            raise TypeMismatch("got an index and a column of this name that differ. Rename one of them", (name,))


def refuse_repeated_names(names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise TypeMismatch("got several columns of this name, and a dict keeps only one. Rename them", (name,))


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


def _nulls(what: str, name: Any = None) -> TypeMismatch:
    named = "" if name in (None, "") else f" named {name!r}"
    return TypeMismatch(f"got {what}{named} with missing values, which one array can't hold. Fill or drop them first")


def _nested(kind: Any) -> TypeMismatch:
    return TypeMismatch(f"got a column of {kind}, which one array can't hold")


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

    column = decoded(column)
    if not len(column) and not isinstance(column, pa.ExtensionArray):
        return np.asarray(column)
    kind = getattr(column.type, "storage_type", column.type)
    # An extension may know how to make one array of its lists, as Ray's tensors do.
    converts_itself = isinstance(column, pa.ExtensionArray) and type(column).to_numpy is not pa.ExtensionArray.to_numpy
    if pa.types.is_nested(kind) and not converts_itself:
        raise _nested(column.type)
    # NaT says just what a null does, whereas a column of floats can hold both nulls and NaNs.
    has_nat = pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_duration(kind)
    if not has_nat and has_nulls(column):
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
