"""Batches as Arrow's columns, which `from_arrow` turns back into equal values. Importing this imports pyarrow."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from snapshot_io._base.errors import TypeMismatch
from snapshot_io._columns import dtypes, libraries, nests
from snapshot_io._columns.columns import as_varlen
from snapshot_io._columns.containers import Ragged, offsets_of
from snapshot_io._columns.dtypes import INT64, Array, cast_exactly
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.kinds.base import ShapedType, WrapperType
from snapshot_io._schema.kinds.empty import NoneType
from snapshot_io._schema.kinds.json import JsonType
from snapshot_io._schema.kinds.list import ListType
from snapshot_io._schema.kinds.nullable import NullableType
from snapshot_io._schema.kinds.ragged import RaggedType
from snapshot_io._schema.kinds.record import RecordType
from snapshot_io._schema.kinds.tensor import TensorType

TIME_UNITS = ("s", "ms", "us", "ns")


def check_has_arrow_type(field: FieldType) -> None:
    """Raise TypeMismatch for a field that `to_column` can't take, whatever its values are."""
    if isinstance(field, WrapperType):
        check_has_arrow_type(field.inner)
    elif isinstance(field, RecordType):
        for member in field.fields:
            check_has_arrow_type(member)
    elif isinstance(field, TensorType | RaggedType):
        if field.spec.shape is None:
            raise TypeMismatch(f"{field.spec}, whose rank varies")
        if field.spec.dtype.kind == "c":
            raise TypeMismatch(f"a {field.spec}")
    elif not isinstance(field, NoneType | JsonType):
        raise TypeMismatch(f"a {field.spec}")


def arrow_field(name: str, field: FieldType, column: pa.Array) -> pa.Field:
    """The Arrow field for what `to_column` has made, with a mark for what the Arrow type doesn't say."""
    inner = field.inner if isinstance(field, NullableType) else field
    mark = ""
    if isinstance(inner, JsonType):
        mark = libraries.JSON
    elif isinstance(inner, RecordType) and not inner.is_dict:
        mark = f"{libraries.TUPLE} {type(inner.spec).__name__}" if nests.is_namedtuple(inner.spec) else libraries.TUPLE
    elif isinstance(field, TensorType) and field.spec.shape == () and field.spec.dtype.kind in "mM":
        mark = libraries.NAT
    return _marked(name, column, mark)


def _marked(name: str, column: pa.Array, mark: str) -> pa.Field:
    return pa.field(name, column.type, metadata={libraries.MARK_KEY: mark} if mark else None)


def to_column(field: FieldType, batch: Any, count: int, gaps: "Array | None" = None) -> pa.Array:
    """A field's batch of `count` elements, with nulls in the `gaps`. What Arrow can't hold is a TypeMismatch."""
    if isinstance(field, NoneType):
        return pa.nulls(count)
    if isinstance(field, NullableType):
        return to_column(field.inner, batch.values, count, ~batch.valid if gaps is None else gaps | ~batch.valid)
    if isinstance(field, RecordType):
        return _structs(field, batch, count, gaps)
    if isinstance(field, ListType):
        items = to_column(field.inner, batch.values, int(batch.row_splits[-1]))
        return _lists(batch.row_splits, items, arrow_field("item", field.inner, items), gaps)
    if isinstance(field, JsonType):
        texts = [None if value is None else json.dumps(value, separators=(",", ":")) for value in batch]
        return pa.json_(pa.large_string()).wrap_array(pa.array(texts, pa.large_string(), mask=gaps))
    if isinstance(field, RaggedType):
        return _ragged(field, batch, gaps)
    assert isinstance(field, TensorType)
    return _tensors(field, batch, (None,) * len(field.spec.shape or ()) if _is_text(field) else field.spec.shape, gaps)


def _is_text(field: ShapedType) -> bool:
    return dtypes.is_string(field.spec.dtype)


def _mask(gaps: "Array | None") -> "pa.Array | None":
    return None if gaps is None else pa.array(gaps)


def _structs(field: RecordType, batch: Any, count: int, gaps: "Array | None") -> pa.Array:
    if not field.members:
        return pa.array([{}] * count, pa.struct([]), mask=gaps)
    members = nests.checked_children(batch)
    columns = {key: to_column(member, members[key], count) for key, member in field.members.items()}
    fields = [arrow_field(str(key), field.members[key], column) for key, column in columns.items()]
    return pa.StructArray.from_arrays(list(columns.values()), fields=fields, mask=_mask(gaps))


def _lists(offsets: Array, items: pa.Array, item_field: pa.Field, gaps: "Array | None") -> pa.Array:
    kind = pa.large_list(item_field)
    return pa.LargeListArray.from_arrays(pa.array(offsets.astype(INT64)), items, kind, mask=_mask(gaps))


def _item_field(items: pa.Array) -> pa.Field:
    return _marked("item", items, libraries.NAT if pa.types.is_temporal(items.type) else "")


def _ragged(field: RaggedType, batch: Any, gaps: "Array | None") -> pa.Array:
    if isinstance(batch, np.ndarray):
        return _tensors(field, batch, (None,) * (batch.ndim - 1), gaps)
    if isinstance(batch, Ragged):
        offsets, items = batch.row_splits, _ragged(field, batch.values, None)
    else:
        # The innermost items differ in shape from one element to the next.
        elements = [_ragged(field, element, None) for element in batch]
        kind = _scalars(field, np.empty(0, dtypes.in_memory(field.spec.dtype)), None)
        for _ in (field.spec.shape or ())[1:]:
            kind = _lists(np.zeros(1), kind, _item_field(kind), None)
        offsets, items = offsets_of(list(map(len, elements))), pa.concat_arrays(elements or [kind])
    return _lists(offsets, items, _item_field(items), gaps)


def _tensors(field: ShapedType, batch: Any, shape: Any, gaps: "Array | None") -> pa.Array:
    """An axis is a list, of a fixed size if `shape` gives one."""
    if not shape:
        return _scalars(field, batch, gaps)
    arrays = as_varlen(batch)
    shapes = arrays.shapes.reshape(len(arrays), len(shape))
    column = _scalars(field, arrays.values, None)
    for axis in reversed(range(len(shape))):
        own_gaps = None if axis else gaps
        if shape[axis]:
            kind = pa.list_(_item_field(column), shape[axis])
            column = pa.FixedSizeListArray.from_arrays(column, type=kind, mask=_mask(own_gaps))
        else:
            lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
            column = _lists(offsets_of(lengths), column, _item_field(column), own_gaps)
    return column


def _scalars(field: ShapedType, values: Array, gaps: "Array | None") -> pa.Array:
    name = dtypes.name_of(field.spec.dtype)
    if name == "uuid":
        return pa.uuid().wrap_array(pa.array([value.bytes for value in values], pa.binary(16), mask=gaps))
    if name == "decimal":
        return pa.array(values, _decimal_type(values), mask=gaps)
    if _is_text(field):
        try:
            return pa.array(values, pa.large_string() if name == "str" else pa.large_binary(), mask=gaps)
        except UnicodeEncodeError:
            raise TypeMismatch("text with a lone surrogate") from None
    if values.dtype.kind in "mM":
        return _times(values, bool(field.seen.is_zoned), gaps)
    return pa.array(dtypes.in_numpy_dtype(values), mask=gaps)


def _decimal_type(values: Array) -> pa.DataType:
    """The narrowest that holds them all."""
    whole, scale = 1, 0
    for value in values:
        if not value.is_finite():
            raise TypeMismatch(f"the Decimal {value}")
        whole, scale = max(whole, value.adjusted() + 1), max(scale, -value.as_tuple().exponent)
    if whole + scale > 76:
        raise TypeMismatch(f"Decimals that need {whole + scale} digits")
    return (pa.decimal128 if whole + scale <= 38 else pa.decimal256)(whole + scale, scale)


def _times(values: Array, is_zoned: bool, gaps: "Array | None") -> pa.Array:
    unit = np.datetime_data(values.dtype)[0]
    is_date = values.dtype.kind == "M" and unit in ("Y", "M", "W", "D") and not is_zoned
    if unit not in TIME_UNITS:
        unit = "D" if is_date else "ns" if unit in ("ps", "fs", "as") else "s"
    try:
        counts = cast_exactly(values, np.dtype(f"{values.dtype.kind}8[{unit}]")).view(INT64)
        missing = np.isnat(values) if gaps is None else gaps | np.isnat(values)
        if is_date:
            return pa.array(cast_exactly(np.where(missing, 0, counts), np.dtype(np.int32)), pa.date32(), mask=missing)
    except TypeMismatch:
        raise TypeMismatch(f"these values of {values.dtype}") from None
    kind = pa.duration(unit) if values.dtype.kind == "m" else pa.timestamp(unit, "UTC" if is_zoned else None)
    return pa.array(counts, kind, mask=missing)
