"""Arrow's columns as batches. Only call this with such a column, since it imports pyarrow."""

import json
from typing import Any

import numpy as np

from snapshot_io._errors import Misfit
from snapshot_io._types import arrow, nests
from snapshot_io._types.column_batches import from_objects, in_lists, in_shape, with_gaps
from snapshot_io._types.columns import object_array
from snapshot_io._types.joined_strings import JoinedStrings
from snapshot_io._types.marked_arrays import JsonValues, with_zone
from snapshot_io._types.scalars import TIME_OF_DAY, is_zoned
from snapshot_io._types.tables import refuse_repeated_names


def from_table(table: Any) -> dict[str, Any]:
    """The batch of a table's rows, as dicts."""
    return _members(list(table.schema), table.columns, in_table=False)


def from_column(column: Any, mark: str = "", in_table: bool = False) -> Any:
    """The batch of an array or a chunked array, with None for each null. `mark` is that of its field.

    `in_table` says that the column's Arrow type is stored too. Only then can a time of day be told from a span.
    """
    import pyarrow as pa

    column = arrow.decoded(column)
    if isinstance(column, pa.ChunkedArray):
        column = arrow.combined(column)
    if pa.types.is_null(column.type):
        return [None] * len(column)
    if mark == arrow.JSON and getattr(column.type, "extension_name", "") == "arrow.json":
        return _json_values(column.storage.to_pylist())
    if not column.null_count or (mark == arrow.NAT and pa.types.is_temporal(column.type)):
        return _without_nulls(column, mark, in_table)
    valid = np.asarray(column.is_valid())
    return with_gaps(_without_nulls(arrow.without_nulls(column), mark, in_table), valid)


def _without_nulls(column: Any, mark: str, in_table: bool) -> Any:
    import pyarrow as pa

    kind = column.type
    if isinstance(column, pa.ExtensionArray):
        return _from_extension(column, in_table)
    if pa.types.is_struct(kind):
        members = _members(list(kind), column.flatten(), in_table)
        if mark.startswith(arrow.TUPLE):
            name = mark.removeprefix(arrow.TUPLE).strip()
            return nests.namedtuple_of(name, tuple(members), members.values()) if name else tuple(members.values())
        return members
    if pa.types.is_map(kind):
        lengths, pairs = arrow.lengths_and_items(column)
        return in_lists(tuple(from_column(half, "", in_table) for half in pairs.flatten()), lengths)
    if hasattr(kind, "value_field"):
        items = from_column(column.flatten(), arrow.mark_of(kind.value_field), in_table)
        if pa.types.is_fixed_size_list(kind) and not isinstance(items, JsonValues):
            return in_shape(items, (len(column), kind.list_size))
        return in_lists(items, np.asarray(column.value_lengths()))
    if pa.types.is_time(kind):
        if in_table:
            return times_of_day(column)
        raise Misfit(f"got an Arrow array of {kind}. {TIME_OF_DAY}")
    if in_table and (strings := joined_strings(column)) is not None:
        return strings
    if pa.types.is_decimal(kind):
        return object_array(column.to_pylist())
    if pa.types.is_union(kind) or pa.types.is_interval(kind):
        raise Misfit(f"got an Arrow array of {kind}, which no field holds. Make it a struct")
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
    """As the spans since midnight."""
    import pyarrow as pa

    counts = column.view(pa.int32() if column.type.bit_width == 32 else pa.int64()).cast(pa.int64())
    return counts.view(pa.duration(column.type.unit)).to_numpy(zero_copy_only=False)


def _members(fields: list[Any], columns: list[Any], in_table: bool) -> dict[str, Any]:
    refuse_repeated_names([field.name for field in fields])
    members = {}
    for field, column in zip(fields, columns, strict=True):
        try:
            members[field.name] = from_column(column, arrow.mark_of(field), in_table)
        except Misfit as error:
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
            raise Misfit("got Arrow tensors whose axes are permuted. Make them from a C-contiguous array")
        return in_shape(from_column(column.storage.flatten()), (len(column), *kind.shape))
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
        raise Misfit(f"got a column of JSON with a text that is none ({error})") from None
