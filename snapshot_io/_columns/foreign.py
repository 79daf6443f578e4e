"""The conversion of other libraries' values that no single array holds: columns with nulls, lists or structs, and
sparse and ragged tensors.

Columns of Arrow, pandas and polars, and numpy's masked arrays, become batches. The tensors of scipy, torch and
TensorFlow become a Sparse or a Ragged.
"""

import json
import sys
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from snapshot_io._base.errors import TypeMismatch
from snapshot_io._columns import libraries, nests
from snapshot_io._columns.batches import ListBatch, Nullable, rows_of, take_rows
from snapshot_io._columns.coercion import TIME_OF_DAY, is_zoned, to_array
from snapshot_io._columns.columns import JoinedStrings, object_array
from snapshot_io._columns.containers import Ragged, Sparse, VarLen, offsets_of
from snapshot_io._columns.dtypes import INT64, STRING_TYPES, Array, JsonValues, with_zone
from snapshot_io._columns.libraries import from_tabular, is_from, is_pandas_column, refuse_repeated_names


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


def _in_shape(items: Any, shape: tuple[int, ...]) -> Any:
    """The batch of `shape[0]` values that all have the shape `shape[1:]`."""
    for axis in range(len(shape) - 1, 0, -1):
        count = int(np.prod(shape[:axis]))
        if isinstance(items, np.ndarray | JoinedStrings):
            items = items.reshape(count, shape[axis], *items.shape[1:])
        else:
            items = in_lists(items, np.full(count, shape[axis]))
    return items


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
        raise TypeMismatch(f"got {type(value).__name__}, which gives no array: {error}") from error
    return None


def items_of_column(value: Any) -> list[Any] | None:
    """The items of an array or of a column, one by one. None if it has no axis, or is a ragged value."""
    try:
        array = with_zone(to_array(value)[0], is_zoned(value))
    except TypeMismatch:
        if as_ragged(value) is not None:
            return None
        if (batch := foreign_batch(value)) is None:
            raise
        return rows_of(batch, len(value))
    return list(array) if array.ndim else None


def from_column(column: Any, mark: str = "", in_table: bool = False) -> Any:
    """The batch of an array or a chunked array, with None for each null. `mark` is that of its field.

    `in_table` says that the column's Arrow type is stored too. Only then can a time of day be told from a span.
    """
    import pyarrow as pa

    column = libraries.decoded(column)
    if isinstance(column, pa.ChunkedArray):
        column = libraries.combined(column)
    if pa.types.is_null(column.type):
        return [None] * len(column)
    if mark == libraries.JSON and getattr(column.type, "extension_name", "") == "arrow.json":
        return _json_values(column.storage.to_pylist())
    if not column.null_count:
        return _without_nulls(column, in_table)
    valid = np.asarray(column.is_valid())
    return with_gaps(_without_nulls(libraries.without_nulls(column), in_table), valid)


def _without_nulls(column: Any, in_table: bool) -> Any:
    import pyarrow as pa

    kind = column.type
    if isinstance(column, pa.ExtensionArray):
        return _from_extension(column, in_table)
    if pa.types.is_struct(kind):
        return _members(list(kind), column.flatten(), in_table)
    if pa.types.is_map(kind):
        lengths, pairs = libraries.lengths_and_items(column)
        return in_lists(tuple(from_column(half, "", in_table) for half in pairs.flatten()), lengths)
    if hasattr(kind, "value_field"):
        items = from_column(column.flatten(), libraries.mark_of(kind.value_field), in_table)
        if pa.types.is_fixed_size_list(kind) and not isinstance(items, JsonValues):
            return _in_shape(items, (len(column), kind.list_size))
        return in_lists(items, np.asarray(column.value_lengths()))
    if pa.types.is_time(kind):
        if in_table:
            return times_of_day(column)
        raise TypeMismatch(f"got an Arrow array of {kind}. {TIME_OF_DAY}")
    if in_table and (strings := joined_strings(column)) is not None:
        return strings
    if pa.types.is_decimal(kind):
        return object_array(column.to_pylist())
    if pa.types.is_union(kind) or pa.types.is_interval(kind):
        raise TypeMismatch(f"got an Arrow array of {kind}, which no field holds. Make it a struct")
    return with_zone(column.to_numpy(zero_copy_only=False), is_zoned(column))


def joined_strings(column: Any) -> JoinedStrings | None:
    """A copy of some strings, none of which is null. None for an empty array, and for any other type."""
    import pyarrow as pa

    kind = column.type
    is_large = pa.types.is_large_string(kind) or pa.types.is_large_binary(kind)
    if not len(column) or not (is_large or pa.types.is_string(kind) or pa.types.is_binary(kind)):
        return None
    column.validate(full=True)
    _, offsets, data = column.buffers()
    width = 8 if is_large else 4
    bounds = np.frombuffer(offsets, f"i{width}", len(column) + 1, column.offset * width).astype(np.int64)
    joined = np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]].copy()
    return JoinedStrings(joined, bounds - bounds[0], pa.types.is_string(kind) or pa.types.is_large_string(kind))


def times_of_day(column: Any) -> Any:
    """Arrow's times of day as the spans since midnight."""
    import pyarrow as pa

    counts = column.view(pa.int32() if column.type.bit_width == 32 else pa.int64()).cast(pa.int64())
    return counts.view(pa.duration(column.type.unit)).to_numpy(zero_copy_only=False)


def _members(fields: list[Any], columns: list[Any], in_table: bool) -> dict[str, Any]:
    refuse_repeated_names([field.name for field in fields])
    members = {}
    for field, column in zip(fields, columns, strict=True):
        try:
            members[field.name] = from_column(column, libraries.mark_of(field), in_table)
        except TypeMismatch as error:
            raise error.inside(field.name) from None
    return members


def _from_extension(column: Any, in_table: bool) -> Any:
    import pyarrow as pa

    kind = column.type
    if kind.extension_name == "arrow.uuid":
        return object_array(column.to_pylist())
    if kind.extension_name == "arrow.fixed_shape_tensor":
        if kind.permutation and kind.permutation != sorted(kind.permutation):
            # The conversions that pyarrow has for these don't agree on what the permutation means.
            raise TypeMismatch("got Arrow tensors whose axes are permuted. Make them from a C-contiguous array")
        return _in_shape(from_column(column.storage.flatten()), (len(column), *kind.shape))
    # Hugging Face's arrays are nested lists, and must not read differently once its library is imported.
    is_lists = in_table and kind.extension_name.startswith("datasets.")
    if is_lists or type(column).to_numpy is pa.ExtensionArray.to_numpy:
        return from_column(column.storage, "", in_table)
    # It knows what its storage means, as Ray's tensors do.
    return from_objects(column.to_numpy(zero_copy_only=False)) if len(column) else []


def _json_values(texts: list[str | None]) -> Any:
    try:
        return object_array([None if text is None else json.loads(text) for text in texts]).view(JsonValues)
    except (ValueError, RecursionError) as error:
        raise TypeMismatch(f"got a column of JSON with a text that is none ({error})") from None


def _from_masked(array: Any) -> Any:
    valid = ~np.broadcast_to(array.mask, array.shape).reshape(-1)
    present = np.asarray(array).reshape(-1)[valid]
    items = from_objects(present) if present.dtype == object else to_array(present)[0]
    return _in_shape(with_gaps(items, valid), array.shape)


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
        return in_lists(items, lengths) if is_list else _in_shape(items, (len(column), dtype.size))
    if dtype.is_nested() or dtype == polars.Object:
        return from_objects(object_array(column.to_list()))
    return _from_flat(column)


def _from_flat(column: Any) -> Any:
    array = from_tabular(column)
    assert array is not None
    return from_objects(with_zone(array, is_zoned(column)))


def as_sparse(value: Any) -> Sparse | None:
    """Any library's sparse tensor as a Sparse, or None for any other value."""
    if isinstance(value, Sparse):
        return value
    try:
        if is_from("scipy.sparse", value, "sparray", "spmatrix"):
            entries = value.tocoo(copy=True)
            entries.sum_duplicates()  # That is what a repeated index means to scipy.
            coordinates = entries.coords if hasattr(entries, "coords") else (entries.row, entries.col)
            return Sparse(np.column_stack(coordinates), entries.data, entries.shape)
        if is_from("torch", value, "Tensor") and "sparse" in str(value.layout):
            return _from_sparse_torch(value.detach().to_sparse_coo().coalesce())
        if is_from("tensorflow", value, "SparseTensor"):
            return Sparse(value.indices, value.values, value.dense_shape)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeMismatch(f"got {type(value).__name__}, which makes no Sparse: {error}") from error
    return None


def _from_sparse_torch(tensor: Any) -> Sparse:
    indices, values = to_array(tensor.indices())[0].T, to_array(tensor.values())[0]
    if values.ndim > 1:
        # Each index of a hybrid tensor has a dense block of values.
        within = np.argwhere(np.ones(values.shape[1:], bool))
        indices = np.hstack([np.repeat(indices, len(within), axis=0), np.tile(within, (len(values), 1))])
    return Sparse(indices, values.reshape(-1), list(tensor.shape))


def sparse_rows(batch: Sparse) -> list[Sparse]:
    """The values along the first axis."""
    if len(batch.dense_shape) < 2:
        raise TypeMismatch("expected a batch, got a sparse value with under two axes. For one element use write()")
    order = np.argsort(batch.indices[:, 0], kind="stable")
    indices, values = batch.indices[order], batch.values[order]
    bounds = np.searchsorted(indices[:, 0], np.arange(batch.dense_shape[0] + 1)).tolist()
    return [
        Sparse(indices[start:stop, 1:], values[start:stop], batch.dense_shape[1:]) for start, stop in pairwise(bounds)
    ]


def as_ragged(value: Any) -> Ragged | None:
    """Any library's ragged tensor as a Ragged, or None for any other value."""
    if isinstance(value, Ragged):
        return value
    try:
        if is_from("torch", value, "Tensor") and value.is_nested:
            return _from_nested_torch(value.detach())
        if is_from("tensorflow", value, "RaggedTensor"):
            inner = as_ragged(value.values)
            return Ragged(value.values if inner is None else inner, to_array(value.row_splits)[0])
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeMismatch(f"got {type(value).__name__}, which makes no Ragged: {error}") from error
    return None


def _from_nested_torch(tensor: Any) -> Ragged:
    rows = [to_array(row)[0] for row in tensor.unbind()] if tensor.size(0) else []
    if not rows:
        return Ragged(to_array(tensor.values())[0][:0], [0])
    if not rows[0].ndim or len({row.shape[1:] for row in rows}) > 1:
        raise TypeMismatch(
            "got a nested tensor whose rows don't differ in just their first axis. Pass list(tensor.unbind())"
        )
    return Ragged(np.concatenate(rows), offsets_of(list(map(len, rows))))
