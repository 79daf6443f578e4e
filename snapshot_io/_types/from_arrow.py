"""Arrow's columns as batches. Only call this with such a column, since it imports pyarrow."""

import json
from collections import Counter
from typing import Any

import numpy as np

from snapshot_io._errors import Misfit
from snapshot_io._types import arrow, nests
from snapshot_io._types.column_batches import from_objects, in_lists, in_shape, with_gaps
from snapshot_io._types.columns import object_array
from snapshot_io._types.marked_arrays import JsonValues, with_zone
from snapshot_io._types.scalars import TIME_OF_DAY, is_zoned


def from_table(table: Any) -> dict[str, Any]:
    """The batch of a table's rows, as dicts."""
    return _members(list(table.schema), table.columns)


def from_column(column: Any, mark: str = "") -> Any:
    """The batch of an array or a chunked array, with None for each null. `mark` is that of its field."""
    import pyarrow as pa

    column = arrow.decoded(column)
    if isinstance(column, pa.ChunkedArray):
        column = arrow.combined(column)
    if pa.types.is_null(column.type):
        return [None] * len(column)
    if mark == arrow.JSON and getattr(column.type, "extension_name", "") == "arrow.json":
        return _json_values(column.storage.to_pylist())
    if not column.null_count or (mark == arrow.NAT and pa.types.is_temporal(column.type)):
        return _without_nulls(column, mark)
    valid = np.asarray(column.is_valid())
    return with_gaps(_without_nulls(arrow.without_nulls(column), mark), valid)


def _without_nulls(column: Any, mark: str) -> Any:
    import pyarrow as pa

    kind = column.type
    if isinstance(column, pa.ExtensionArray):
        return _from_extension(column)
    if pa.types.is_struct(kind):
        members = _members(list(kind), column.flatten())
        if mark.startswith(arrow.TUPLE):
            name = mark.removeprefix(arrow.TUPLE).strip()
            return nests.namedtuple_of(name, tuple(members), members.values()) if name else tuple(members.values())
        return members
    if pa.types.is_map(kind):
        offsets = np.asarray(column.offsets) if len(column) else np.zeros(1, int)
        pairs = column.values[offsets[0] : offsets[-1]]
        return in_lists(tuple(map(from_column, pairs.flatten())), np.diff(offsets))
    if hasattr(kind, "value_field"):
        items = from_column(column.flatten(), arrow.mark_of(kind.value_field))
        if pa.types.is_fixed_size_list(kind) and not isinstance(items, JsonValues):
            return in_shape(items, (len(column), kind.list_size))
        return in_lists(items, np.asarray(column.value_lengths()))
    if pa.types.is_time(kind):
        raise Misfit(f"got an Arrow array of {kind}. {TIME_OF_DAY}")
    if pa.types.is_union(kind) or pa.types.is_interval(kind):
        raise Misfit(f"got an Arrow array of {kind}, which no field holds. Make it a struct")
    return with_zone(column.to_numpy(zero_copy_only=False), is_zoned(column))


def _members(fields: list[Any], columns: list[Any]) -> dict[str, Any]:
    for name, count in Counter(field.name for field in fields).items():
        if count > 1:
            raise Misfit("got several columns of this name, and a dict keeps only one. Rename them", (name,))
    members = {}
    for field, column in zip(fields, columns, strict=True):
        try:
            members[field.name] = from_column(column, arrow.mark_of(field))
        except Misfit as error:
            raise error.inside(field.name) from None
    return members


def _from_extension(column: Any) -> Any:
    import pyarrow as pa

    kind = column.type
    if kind.extension_name == "arrow.uuid":
        return object_array(column.to_pylist())
    if kind.extension_name == "arrow.fixed_shape_tensor":
        if kind.permutation and kind.permutation != sorted(kind.permutation):
            # The conversions that pyarrow has for these don't agree on what the permutation means.
            raise Misfit("got Arrow tensors whose axes are permuted. Make them from a C-contiguous array")
        return in_shape(from_column(column.storage.flatten()), (len(column), *kind.shape))
    if type(column).to_numpy is pa.ExtensionArray.to_numpy:
        return from_column(column.storage)
    # It knows what its storage means, as Ray's tensors do.
    return from_objects(column.to_numpy(zero_copy_only=False)) if len(column) else []


def _json_values(texts: list[str | None]) -> Any:
    try:
        return object_array([None if text is None else json.loads(text) for text in texts]).view(JsonValues)
    except (ValueError, RecursionError) as error:
        raise Misfit(f"got a column of JSON with a text that is none ({error})") from None
