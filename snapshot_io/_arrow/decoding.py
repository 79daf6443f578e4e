"""The conversion of Arrow's tables to batches for the writer.

A column that `encoding` made has its field's type in its metadata, and `decode` restores that field. Other programs
keep the metadata when they change the values, so whatever the field can't hold exactly raises TypeMismatch. Such a
column is then read like any other, by `_columns/foreign.py`.
"""

import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import pyarrow as pa

from snapshot_io._arrow import annotations
from snapshot_io._arrow.origins import LEAST_ROW_BYTES, Origin, TableRows, TypedRows
from snapshot_io._base.errors import CorruptSnapshotError, SnapshotError, TypeMismatch
from snapshot_io._base.limits import KIB, MAX_RANK
from snapshot_io._columns import dtypes, libraries, nests
from snapshot_io._columns.coercion import to_array
from snapshot_io._columns.columns import Column, densified, empty_column, is_fixed, object_array, with_values
from snapshot_io._columns.containers import VarLen, offsets_of
from snapshot_io._columns.dtypes import INT64, STR, UINT8, Array, cast_exactly
from snapshot_io._columns.foreign import from_column, joined_strings, times_of_day
from snapshot_io._columns.libraries import refuse_repeated_names
from snapshot_io._schema.field_type import FieldType, Typed, type_from_json
from snapshot_io._schema.kinds import (
    IS_ABSENT,
    IS_NONE,
    IS_PRESENT,
    JsonType,
    ListType,
    NoneType,
    NullableType,
    RaggedType,
    RecordType,
    ShapedType,
    TensorType,
)
from snapshot_io._schema.kinds.list import check_hollow_items
from snapshot_io._schema.kinds.ragged import splits_of_each

_MOST_CATEGORY_BYTES = 256 * KIB
_UNUSABLE_TYPE = (TypeMismatch, SnapshotError, ValueError, TypeError, LookupError, AttributeError, RecursionError)


def _expect(condition: object) -> None:
    if not condition:
        raise TypeMismatch("the column has changed since its type was noted")


def _absences_among(fields: Sequence[pa.Field], arrays: Sequence[pa.Array]) -> dict[str, Array]:
    """For the members of a table or a struct that are marked so, where their keys are absent."""
    absences = {}
    for field, array in zip(fields, arrays, strict=True):
        if (key := annotations.mark(field, annotations.ABSENCES_OF)) is not None and pa.types.is_boolean(array.type):
            absences[key] = np.asarray(array.fill_null(False))
        elif annotations.mark(field, annotations.NULL_IS_ABSENT):
            absences[field.name] = np.ones(len(array), bool)
    return absences


def decode(field: FieldType, array: pa.Array, absent: "Array | None" = None) -> Typed:
    """The type that comes back has observed the values. `absent` says which of the nulls are absent keys."""
    if not len(array):
        return Typed(field, [empty_column(spec) for spec in field.columns])
    array = _plain(array)
    if isinstance(field, NoneType):
        _expect(array.null_count == len(array) and not field.is_blank)
        return Typed(field, [])
    if isinstance(field, NullableType):
        valid = np.asarray(array.is_valid())
        states = np.where(valid, IS_PRESENT, IS_NONE).astype(UINT8)
        if absent is not None and field.may_be_absent:
            states[absent & ~valid] = IS_ABSENT
        return field.wrapped(states, decode(field.inner, libraries.without_nulls(array) if array.null_count else array))
    if isinstance(field, JsonType):
        texts = object_array(["null" if text is None else text for text in array.to_pylist()])
        for text in to_array(texts, STR)[0]:
            json.loads(text)
        return Typed(field, [texts])
    if isinstance(field, TensorType):
        columns = [_tensors(field, array)]
        return Typed(field.observing(columns), columns)
    _expect(not array.null_count)
    if isinstance(field, ListType):
        lengths, items = _unlisted(array)
        inner = decode(field.inner, items)
        check_hollow_items(inner.field, int(lengths.max()))
        return field.wrapped(lengths, inner)
    if isinstance(field, RecordType):
        return _record(field, array)
    if isinstance(field, RaggedType) and annotations.is_list(array.type):
        columns = _ragged_columns(field, array)
    else:
        columns = _parts(field, array)
    return Typed(field.observing(columns), columns)


def _plain(array: pa.Array) -> pa.Array:
    array = libraries.decoded(array)
    return _plain(array.storage) if isinstance(array, pa.ExtensionArray) else array


def _unlisted(array: pa.Array) -> tuple[Array, pa.Array]:
    array = _plain(array)
    _expect(annotations.is_list(array.type) and not array.null_count)
    return libraries.lengths_and_items(array)


def _members(array: pa.Array, names: Sequence[str]) -> list[pa.Array]:
    _expect(pa.types.is_struct(array.type) and not array.null_count)
    _expect([member.name for member in array.type] == list(names))
    return list(array.flatten())


def _record(record: RecordType, array: pa.Array) -> Typed:
    if not record.members and pa.types.is_boolean(array.type):
        return Typed(record, [])
    _expect(pa.types.is_struct(array.type))
    fields, arrays = list(array.type), array.flatten()
    absences = _absences_among(fields, arrays)
    pairs = zip(fields, arrays, strict=True)
    members = {field.name: own for field, own in pairs if annotations.mark(field, annotations.ABSENCES_OF) is None}
    _expect(sorted(members) == record.keys if record.is_dict else len(members) == len(record.keys))
    pairs = zip(record.keys if record.is_dict else members, record.fields, strict=True)
    typed = [decode(field, members[name], absences.get(name)) for name, field in pairs]
    return Typed(record.with_fields([own.field for own in typed]), [column for own in typed for column in own.columns])


def _parts(field: FieldType, array: pa.Array) -> list[Column]:
    parts = annotations.parts_of(field)
    columns = list(map(_tensors, parts.values(), _members(array, list(parts))))
    try:
        list(field.elements(columns, len(array)))
    except CorruptSnapshotError as error:
        raise TypeMismatch(str(error)) from None
    return columns


def _ragged_columns(field: RaggedType, array: pa.Array) -> list[Column]:
    inner: Any = field.inner_shape
    _expect(is_fixed(inner))
    lengths, array = _unlisted(array)
    bounds = offsets_of(lengths)  # Of each element's rows, at one level after another.
    columns: list[Column] = []
    for _ in range(field.spec.ragged_rank):
        lengths, array = _unlisted(array)
        offsets = offsets_of(lengths)
        splits = splits_of_each(offsets, bounds)
        columns.append(with_values(splits, cast_exactly(splits.values, field.spec.row_splits_dtype)))
        bounds = offsets[bounds]
    for size in inner:
        lengths, array = _unlisted(array)
        _expect((lengths == size).all())
    shapes = np.column_stack([np.diff(bounds), np.tile(np.array(inner, INT64), (len(bounds) - 1, 1))])
    return [*columns, VarLen(_scalars(field, array), shapes)]


def _tensors(field: TensorType, array: pa.Array) -> Column:
    shape: Any = field.spec.shape
    if shape == ():
        return _scalars(field, array)
    if pa.types.is_struct(array.type):
        (ranks, sizes), (counts, items) = map(_unlisted, _members(array, ["shape", "values"]))
        _expect(ranks.max() <= MAX_RANK and (shape is None or (ranks == len(shape)).all()) and not sizes.null_count)
        shapes = np.full((len(array), ranks.max()), -1, INT64)
        shapes[np.arange(ranks.max()) < ranks[:, None]] = dimensions = to_array(np.asarray(sizes), INT64)[0]
        _expect(dimensions.min(initial=0) >= 0 and (np.abs(shapes).prod(axis=1, dtype=np.float64) == counts).all())
        return densified(VarLen(_scalars(field, items), shapes))
    if shape is not None and len(shape) > annotations.list_depth(array.type) == 1:
        # Arrow's own tensors lie flat.
        counts, items = _unlisted(array)
        _expect(pa.types.is_fixed_size_list(array.type) and None not in shape and counts[0] == np.prod(shape))
        return _scalars(field, items).reshape(len(array), *shape)
    shapes = np.zeros((len(array), annotations.list_depth(array.type) if shape is None else len(shape)), INT64)
    _expect(0 < shapes.shape[1] <= MAX_RANK)
    counts = np.ones(len(array), INT64)  # Of each element's lists, at one level after another.
    for axis in range(shapes.shape[1]):
        lengths, array = _unlisted(array)
        shapes[counts > 0, axis] = lengths[offsets_of(counts)[:-1][counts > 0]]
        _expect(not axis or np.array_equal(np.repeat(shapes[:, axis], counts), lengths))
        counts = counts * shapes[:, axis]
    return densified(VarLen(_scalars(field, array), annotations.shapes_from_lists(shapes, shape)))


def _scalars(field: ShapedType, array: pa.Array) -> Array:
    """As they are stored, and in memory of their own."""
    dtype, array = field.spec.dtype, _plain(array)
    if not len(array):
        return np.empty(0, dtypes.in_memory(dtype))
    _expect(not field.is_blank)
    if dtype.kind in "mM":
        return _times(field, array)
    _expect(not array.null_count)
    if (box := dtypes.BOXES.get(dtype)) is not None:
        _expect(box.name == "decimal" or array.type == pa.binary(16))
        stored = [item if isinstance(item, bytes) else str(item).encode() for item in array.to_pylist()]
        return object_array([box.to_bytes(box.from_bytes(item or b"?")) for item in stored])
    if dtype.kind == "c":
        values = np.empty(len(array), dtype)
        real, imaginary = _members(array, ["real", "imag"])
        _expect(not real.null_count and not imaginary.null_count)
        values.real, values.imag = (to_array(np.asarray(part), values.real.dtype)[0] for part in (real, imaginary))
        return values
    if isinstance(field, TensorType) and (strings := joined_strings(array)) is not None:
        _expect(strings.spec_dtype == dtype)
        return cast(Array, strings)
    _expect(not pa.types.is_nested(array.type))
    return np.array(to_array(array.to_numpy(zero_copy_only=False), dtype)[0])


def _times(field: ShapedType, array: pa.Array) -> Array:
    dtype = field.spec.dtype
    if array.null_count == len(array):
        return np.full(len(array), "NaT", dtype)
    if array.type == pa.int64():
        _expect(not array.null_count)
        return np.array(np.asarray(array).view(dtype))
    _expect(pa.types.is_temporal(array.type))
    _expect(field.seen.is_zoned in (None, getattr(array.type, "tz", None) is not None))
    values = times_of_day(array) if pa.types.is_time(array.type) else array.to_numpy(zero_copy_only=False)
    return np.array(cast_exactly(values, dtype))


def in_pieces(batches: Iterable[Any], least: int, most: int, schema: "pa.Schema | None" = None) -> Iterator[pa.Table]:
    """Small record batches joined and large ones cut, to sizes in bytes. With a schema there is at least one table."""
    held: list[pa.RecordBatch] = []
    held_bytes, is_first = 0.0, True
    for batch in batches:
        size = row_bytes(batch)
        while len(batch):
            held.append(batch.slice(0, max(1, int((most - held_bytes) / size))))
            held_bytes += len(held[-1]) * size
            batch = batch.slice(len(held[-1]))
            if len(batch) or held_bytes >= least:
                yield pa.Table.from_batches(held)
                held, held_bytes, is_first = [], 0, False
    if held:
        yield pa.Table.from_batches(held)
    elif is_first and schema is not None:
        yield pa.Table.from_batches([], schema)


def row_bytes(batch: pa.RecordBatch) -> float:
    total = 0.0
    for column in batch.columns:
        if pa.types.is_dictionary(column.type):
            total += len(column) * column.dictionary.get_total_buffer_size() / max(1, len(column.dictionary))
            continue
        try:
            total += column.nbytes
        except pa.ArrowException:  # It can't tell for a slice of some types.
            total += column.get_total_buffer_size()
    return max(LEAST_ROW_BYTES, total / max(1, len(batch)))


def table_of_values(column: "pa.Array | pa.ChunkedArray") -> pa.Table:
    return pa.table({annotations.VALUE: column}, metadata={annotations.ELEMENT: "value"})


def rows_of_table(table: pa.Table) -> TableRows:
    """Raises TypeMismatch for a column that no field holds."""
    fields, names = list(table.schema), set(table.column_names)
    refuse_repeated_names(table.column_names)
    flags = {field.name for field in fields if annotations.mark(field, annotations.ABSENCES_OF) in names}
    marked = [field for field in fields if field.name in flags or annotations.mark(field, annotations.NULL_IS_ABSENT)]
    absences = _absences_among(marked, [table[field.name] for field in marked])
    members, origins = {}, {}
    for field, column in zip(fields, table.columns, strict=True):
        if field.name in flags:
            continue
        members[field.name] = own = rows_of_column(field, column, absences.get(field.name))
        if isinstance(own, TypedRows) and not annotations.mark(field, annotations.HAS_ORIGIN):
            origins[field.name] = Origin()
        elif not (len(table) and pa.types.is_null(field.type)):  # That gives way to the type of any other rows.
            origins[field.name] = origin_of(field, column)
    batch = _as_elements(members, annotations.mark(table.schema, annotations.ELEMENT))
    return TableRows(batch, len(table), origins if batch is members else {})


def rows_of_column(field: pa.Field, column: pa.ChunkedArray, absent: Any = None, in_table: bool = True) -> Any:
    """One field of a TableRows' batch. `in_table` says that the column's origin is stored too."""
    if (text := _type_noted_on(field)) is not None:
        try:
            return TypedRows(
                decode(_noted_type(text), libraries.combined(libraries.decoded(column)), absent), len(column)
            )
        except _UNUSABLE_TYPE:
            pass  # Another program has changed the column, so it is read as any other is.
    try:
        return from_column(column, libraries.mark_of(field), in_table) if len(column) else []
    except TypeMismatch as error:
        raise error.inside(field.name) from None
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise TypeMismatch(f"got a column of {field.type} that can't be read ({error})", (field.name,)) from None


def noted_spec(schema: pa.Schema) -> Any:
    """The spec of the elements that a table was made from, or None."""
    try:
        specs = {field.name: _noted_type(_type_noted_on(field) or "").spec for field in schema}
    except _UNUSABLE_TYPE:
        return None
    return _as_elements(specs, annotations.mark(schema, annotations.ELEMENT)) if specs else None


def _type_noted_on(field: pa.Field) -> str | None:
    text, leaves = annotations.mark(field, annotations.TYPE), annotations.mark(field, annotations.LEAF_TYPES)
    return text if text is not None and leaves == annotations.leaf_types(field.type) else None


@functools.lru_cache(1024)
def _noted_type(text: str) -> FieldType:
    return type_from_json(json.loads(text), False).declared(False).all_observed()


def origin_of(field: pa.Field, column: pa.ChunkedArray) -> Origin:
    categories = ""
    if pa.types.is_dictionary(field.type) and column.num_chunks:
        first, *others = (chunk.dictionary for chunk in column.chunks)
        if first.get_total_buffer_size() <= _MOST_CATEGORY_BYTES and all(map(first.equals, others)):
            categories = annotations.array_text(first)
    return Origin(annotations.field_text(annotations.unmarked(field)), categories, is_exact=True)


def _as_elements(members: dict[str, Any], element: str | None) -> Any:
    """The batch of what a table's rows were before they had to have named columns."""
    kind, _, name = (element or "").partition(" ")
    if kind == "value" and list(members) == [annotations.VALUE]:
        return members[annotations.VALUE]
    if kind == "tuple" and list(members) == list(map(str, range(len(members)))):
        return tuple(members.values())
    if kind == "namedtuple" and all(map(str.isidentifier, members)):
        return nests.namedtuple_of(name, tuple(members), members.values())
    return members
