"""The rows of Arrow's tables as batches for the writer."""

import functools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from snapshot_io._errors import Misfit, SnapshotError
from snapshot_io._limits import KIB
from snapshot_io._types import arrow, nests
from snapshot_io._types.field_type import FieldType, type_from_json
from snapshot_io._types.from_arrow import from_column
from snapshot_io._types.tables import refuse_repeated_names
from snapshot_io._types.tabular import marks
from snapshot_io._types.tabular.decoding import absences_among, decode
from snapshot_io._types.tabular.origins import Origin
from snapshot_io._types.tabular.rows import LEAST_ROW_BYTES, TableRows, TypedRows

_MOST_CATEGORY_BYTES = 256 * KIB
_UNUSABLE_TYPE = (Misfit, SnapshotError, ValueError, TypeError, LookupError, AttributeError, RecursionError)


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
    return pa.table({marks.VALUE: column}, metadata={marks.ELEMENT: "value"})


def rows_of_table(table: pa.Table) -> TableRows:
    """Raises Misfit for a column that no field holds."""
    fields, names = list(table.schema), set(table.column_names)
    refuse_repeated_names(table.column_names)
    flags = {field.name for field in fields if marks.mark(field, marks.ABSENCES_OF) in names}
    marked = [field for field in fields if field.name in flags or marks.mark(field, marks.NULL_IS_ABSENT)]
    absences = absences_among(marked, [table[field.name] for field in marked])
    members, origins = {}, {}
    for field, column in zip(fields, table.columns, strict=True):
        if field.name in flags:
            continue
        members[field.name] = own = rows_of_column(field, column, absences.get(field.name))
        if isinstance(own, TypedRows) and not marks.mark(field, marks.HAS_ORIGIN):
            origins[field.name] = Origin()
        elif not (len(table) and pa.types.is_null(field.type)):  # That gives way to the type of any other rows.
            origins[field.name] = origin_of(field, column)
    batch = _as_elements(members, marks.mark(table.schema, marks.ELEMENT))
    return TableRows(batch, len(table), origins if batch is members else {})


def rows_of_column(field: pa.Field, column: pa.ChunkedArray, absent: Any = None) -> Any:
    if (text := _type_noted_on(field)) is not None:
        try:
            return TypedRows(decode(_noted_type(text), arrow.combined(arrow.decoded(column)), absent), len(column))
        except _UNUSABLE_TYPE:
            pass  # Another program has changed the column, so it is read as any other is.
    try:
        return from_column(column, arrow.mark_of(field), in_table=True) if len(column) else []
    except Misfit as error:
        raise error.inside(field.name) from None
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise Misfit(f"got a column of {field.type} that can't be read ({error})", (field.name,)) from None


def noted_spec(schema: pa.Schema) -> Any:
    """The spec of the elements that a table was made from, or None."""
    try:
        specs = {field.name: _noted_type(_type_noted_on(field) or "").spec for field in schema}
    except _UNUSABLE_TYPE:
        return None
    return _as_elements(specs, marks.mark(schema, marks.ELEMENT)) if specs else None


def _type_noted_on(field: pa.Field) -> str | None:
    text = marks.mark(field, marks.TYPE)
    return text if text is not None and marks.mark(field, marks.SORTS) == marks.sorts_in(field.type) else None


@functools.lru_cache(1024)
def _noted_type(text: str) -> FieldType:
    return type_from_json(json.loads(text), False).declared(False).examined()


def origin_of(field: pa.Field, column: pa.ChunkedArray) -> Origin:
    categories = ""
    if pa.types.is_dictionary(field.type) and column.num_chunks:
        first, *others = (chunk.dictionary for chunk in column.chunks)
        if first.get_total_buffer_size() <= _MOST_CATEGORY_BYTES and all(map(first.equals, others)):
            categories = marks.array_text(first)
    return Origin(marks.field_text(marks.unmarked(field)), categories, is_exact=True)


def _as_elements(members: dict[str, Any], element: str | None) -> Any:
    """The batch of what a table's rows were before they had to have named columns."""
    kind, _, name = (element or "").partition(" ")
    if kind == "value" and list(members) == [marks.VALUE]:
        return members[marks.VALUE]
    if kind == "tuple" and list(members) == list(map(str, range(len(members)))):
        return tuple(members.values())
    if kind == "namedtuple" and all(map(str.isidentifier, members)):
        return nests.namedtuple_of(name, tuple(members), members.values())
    return members
