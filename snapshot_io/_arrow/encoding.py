"""The conversion of a field's columns to an Arrow array. A value that the Arrow type would change raises TypeMismatch.

Columns hold only the values that exist, whereas Arrow has a slot for each gap as well, down to the leaves. `filled`
says which slots get the values, and is None if all do.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from snapshot_io import _kernels
from snapshot_io._arrow import annotations
from snapshot_io._base.errors import TypeMismatch
from snapshot_io._columns import dtypes
from snapshot_io._columns.columns import Column, as_varlen, flat_values, is_fixed
from snapshot_io._columns.containers import Ragged, VarLen, in_slots, offsets_of
from snapshot_io._columns.dtypes import INT64, Array, UncutStrings, cast_exactly
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.kinds import (
    IS_ABSENT,
    IS_PRESENT,
    JsonType,
    ListType,
    NoneType,
    NullableType,
    RaggedType,
    RecordType,
    TensorType,
)

_INT32 = np.dtype(np.int32)
_DAY = np.timedelta64(1, "D")


def encode(
    field: FieldType, columns: Sequence[Column], count: int, target: pa.Field, filled: "Array | None" = None
) -> pa.Array:
    kind = target.type
    if not count or isinstance(field, NoneType):
        return pa.nulls(count if filled is None else len(filled), kind)
    if isinstance(field, NullableType):
        states, inner, present = field.unwrapped(columns)
        return encode(field.inner, inner, present, target, _narrowed(filled, states == IS_PRESENT))
    if isinstance(field, TensorType):
        return _tensors(field, field.batch(columns), target, filled)
    if isinstance(kind, pa.BaseExtensionType):
        return kind.wrap_array(encode(field, columns, count, target.with_type(kind.storage_type), filled))
    if isinstance(field, JsonType):
        texts = flat_values(columns[0])
        has_value = texts != "null"
        return _strings(texts[has_value], target, _narrowed(filled, has_value), is_text=True)
    if isinstance(field, ListType):
        lengths, inner, num_items = field.unwrapped(columns)
        items = encode(field.inner, inner, num_items, kind.field(0), _item_slots(kind, filled))
        return _lists(lengths, items, target, filled)
    if isinstance(field, RecordType):
        if pa.types.is_boolean(kind):
            return _numbers(np.ones(count, bool), target, filled)
        return _array(target, count, filled, [], encode_members(field, columns, count, list(kind), filled))
    if isinstance(field, RaggedType) and annotations.is_list(kind):
        if is_fixed(field.inner_shape):
            return _ragged(field, field.batch(columns), target, filled)
        # The innermost items differ in shape from one element to the next, so no one Ragged holds them all.
        rows = [_ragged(field, element, kind.field(0), None) for element in field.elements(columns, count)]
        return _lists(np.array(list(map(len, rows)), INT64), pa.concat_arrays(rows), target, filled)
    parts = zip(annotations.parts_of(field).values(), columns, kind, strict=True)
    return _array(target, count, filled, [], [_tensors(*part, filled) for part in parts])


def encode_members(
    record: FieldType, columns: Sequence[Column], count: int, targets: Sequence[pa.Field], filled: "Array | None"
) -> list[pa.Array]:
    members = record.by_key(columns)
    arrays = []
    for number, target in enumerate(targets):
        if (flagged := annotations.mark(target, annotations.ABSENCES_OF)) is not None:
            arrays.append(_numbers(flat_values(members[flagged][1][0]) == IS_ABSENT, target, filled))
            continue
        key = target.name if record.is_dict else record.keys[number]
        try:
            arrays.append(encode(*members[key], count, target, filled))
        except TypeMismatch as error:
            raise error.inside(key) from None
    return arrays


def in_categories(array: pa.Array, categories: pa.Array, kind: pa.DataType) -> pa.Array:
    from pyarrow.compute import index_in

    indices = index_in(_hashable(array), _hashable(categories), skip_nulls=True)
    if indices.null_count != array.null_count:
        raise TypeMismatch("a value that is none of its categories")
    return pa.DictionaryArray.from_arrays(indices.cast(kind.index_type), categories, ordered=kind.ordered)


def _hashable(array: pa.Array) -> pa.Array:
    if array.type == pa.string_view():
        return array.cast(pa.string())
    return array.cast(pa.binary()) if array.type == pa.binary_view() else array


def _narrowed(filled: "Array | None", kept: Array) -> "Array | None":
    """The slots of those values that are `kept`."""
    if kept.all():
        return filled
    return kept if filled is None else _spread(kept, filled)


def _spread(values: Array, filled: "Array | None") -> Array:
    return values if filled is None else in_slots(values, filled)


def _item_slots(kind: pa.DataType, filled: "Array | None") -> "Array | None":
    """A gap in lists of a fixed size has its items too."""
    return np.repeat(filled, kind.list_size) if filled is not None and pa.types.is_fixed_size_list(kind) else None


def _buffer(array: Array) -> pa.Buffer:
    return pa.py_buffer(np.packbits(array, bitorder="little") if array.dtype == bool else dtypes.as_bytes(array))


def _array(
    target: pa.Field, count: int, filled: "Array | None", buffers: Sequence[Array], children: Any = None
) -> pa.Array:
    """A field that can't be null has empty slots only inside a gap further up, and there they hold zeros."""
    validity = _buffer(filled) if filled is not None and target.nullable else None
    slots = count if filled is None else len(filled)
    return pa.Array.from_buffers(target.type, slots, [validity, *map(_buffer, buffers)], children=children)


def _offsets(lengths: Array, filled: "Array | None", is_large: bool) -> Array:
    offsets = offsets_of(_spread(lengths, filled))
    if not is_large and offsets[-1] >= 2**31:
        raise TypeMismatch("over 2 GiB in a type with 32-bit offsets")
    return offsets if is_large else offsets.astype(_INT32)


def _lists(lengths: Array, items: pa.Array, target: pa.Field, filled: "Array | None") -> pa.Array:
    kind = target.type
    if pa.types.is_fixed_size_list(kind):
        if (lengths != kind.list_size).any():
            raise TypeMismatch(f"a list whose length is not {kind.list_size}")
        return _array(target, len(lengths), filled, [], [items])
    offsets = _offsets(lengths, filled, pa.types.is_large_list(kind) or pa.types.is_large_list_view(kind))
    is_view = pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind)
    return _array(target, len(lengths), filled, [offsets[:-1], np.diff(offsets)] if is_view else [offsets], [items])


def _ragged(field: RaggedType, rows: Any, target: pa.Field, filled: "Array | None") -> pa.Array:
    if not isinstance(rows, Ragged):
        return _nested(field, rows, rows.ndim - 1, target, filled)
    return _lists(np.diff(rows.row_splits), _ragged(field, rows.values, target.type.field(0), None), target, filled)


def _tensors(field: TensorType, column: Column, target: pa.Field, filled: "Array | None") -> pa.Array:
    kind, shape = target.type, field.spec.shape
    if annotations.extension_name(kind) == annotations.FIXED_SHAPE_TENSOR:
        rows = flat_values(column).reshape(len(column), kind.storage_type.list_size)
        return kind.wrap_array(_nested(field, rows, 1, target.with_type(kind.storage_type), filled))
    if isinstance(kind, pa.BaseExtensionType) and shape != ():
        return kind.wrap_array(_tensors(field, column, target.with_type(kind.storage_type), filled))
    if shape == () or annotations.is_list(kind):
        return _nested(field, column, annotations.list_depth(kind) if shape is None else len(shape), target, filled)
    arrays = as_varlen(column)
    is_axis = arrays.shapes >= 0
    shape_field, values_field = kind
    sizes = _numbers(arrays.shapes[is_axis], shape_field.type.field(0), None)
    values = _scalars(field, arrays.values, values_field.type.field(0), None)
    members = [
        _lists(is_axis.sum(axis=1), sizes, shape_field, filled),
        _lists(np.diff(arrays.offsets), values, values_field, filled),
    ]
    return _array(target, len(arrays), filled, [], members)


def _nested(field: Any, column: Column, rank: int, target: pa.Field, filled: "Array | None") -> pa.Array:
    """A level of lists for each of `rank` axes."""
    kind = target.type
    if not rank:
        return _scalars(field, flat_values(column), target, filled)
    if not isinstance(column, VarLen) and column.ndim == rank + 1:
        count, size = column.shape[:2]
        items: Column = column.reshape(count * size, *column.shape[2:])
        inner = _nested(field, items, rank - 1, kind.field(0), _item_slots(kind, filled))
        if pa.types.is_fixed_size_list(kind) and kind.list_size == size:
            return _array(target, count, filled, [], [inner])
        return _lists(np.full(count, size), inner, target, filled)
    arrays = as_varlen(column)
    if not len(arrays):
        return pa.nulls(0 if filled is None else len(filled), kind)
    shapes = arrays.shapes
    if not shapes.shape[1] or shapes[:, 0].min() < 0 or shapes[:, rank:].max(initial=-1) >= 0:
        raise TypeMismatch("an array of another rank")
    lengths = shapes[:, 0]
    items = arrays.values if rank == 1 else VarLen(arrays.values, np.repeat(shapes[:, 1:], lengths, axis=0))
    return _lists(lengths, _nested(field, items, rank - 1, kind.field(0), _item_slots(kind, filled)), target, filled)


def _scalars(field: Any, values: Array, target: pa.Field, filled: "Array | None") -> pa.Array:
    kind, name = target.type, dtypes.name_of(field.spec.dtype)
    if not len(values):
        return pa.nulls(0 if filled is None else len(filled), kind)
    if isinstance(kind, pa.BaseExtensionType):
        return kind.wrap_array(_scalars(field, values, target.with_type(kind.storage_type), filled))
    if pa.types.is_dictionary(kind):
        encoded = _hashable(_scalars(field, values, pa.field("values", kind.value_type), filled)).dictionary_encode()
        indices, categories = encoded.indices.cast(kind.index_type), encoded.dictionary.cast(kind.value_type)
        return pa.DictionaryArray.from_arrays(indices, categories)
    if name == "decimal" and pa.types.is_decimal(kind):
        return _decimals(values, target, filled)
    if name in ("decimal", "uuid"):
        stored = np.array(list(map(dtypes.BOXES[field.spec.dtype].to_bytes, values)), object)
        return _strings(stored, target, filled, is_text=False)
    if name in ("str", "bytes"):
        return _strings(values, target, filled, is_text=name == "str")
    if values.dtype.kind in "mM":
        return _times(values, target, filled)
    if values.dtype.kind == "c":
        parts = [_numbers(values.real, kind.field(0), filled), _numbers(values.imag, kind.field(1), filled)]
        return _array(target, len(values), filled, [], parts)
    return _numbers(dtypes.in_numpy_dtype(values), target, filled)


def _numbers(values: Array, target: pa.Field, filled: "Array | None") -> pa.Array:
    return _array(target, len(values), filled, [_spread(values, filled)])


def _strings(values: Array, target: pa.Field, filled: "Array | None", is_text: bool) -> pa.Array:
    kind = target.type
    lengths, data = _joined(values, is_text)
    if pa.types.is_fixed_size_binary(kind):
        if (lengths != kind.byte_width).any():
            raise TypeMismatch(f"bytes whose length is not {kind.byte_width}")
        return _array(target, len(values), filled, [_spread(data.reshape(len(values), kind.byte_width), filled)])
    is_view = kind in (pa.string_view(), pa.binary_view())
    plain = target.with_type(pa.string() if is_text else pa.binary()) if is_view else target
    is_large = pa.types.is_large_string(kind) or pa.types.is_large_binary(kind)
    array = _array(plain, len(values), filled, [_offsets(lengths, filled, is_large), data])
    if is_text:
        try:
            array.validate(full=True)
        except pa.ArrowInvalid:
            raise TypeMismatch("text with a lone surrogate, which is no UTF-8. Store it as bytes") from None
    return array.cast(kind) if is_view else array


def _joined(values: Array, is_text: bool) -> tuple[Array, Array]:
    if isinstance(values, UncutStrings):
        data, bounds = values.stored
        assert len(values) == len(bounds) - 1, "a column is always encoded whole"
        return np.diff(bounds), data[: bounds[-1]]
    strings = values.tolist()
    if _kernels.compiled is not None and (joined := _kernels.compiled.join_strings(strings)):
        return joined[0], joined[1]
    encoded = list(map(dtypes.encode_text, strings)) if is_text else strings
    return np.array(list(map(len, encoded)), INT64), np.frombuffer(b"".join(encoded), np.uint8)


def _decimals(values: Array, target: pa.Field, filled: "Array | None") -> pa.Array:
    slots = values.tolist()
    if filled is not None:
        take, gap = iter(slots).__next__, None if target.nullable else 0
        slots = [take() if is_filled else gap for is_filled in filled.tolist()]
    try:
        return pa.array(slots, target.type)
    except (pa.ArrowException, TypeError, ValueError):
        raise TypeMismatch(f"a Decimal that {target.type} can't hold") from None


def _times(values: Array, target: pa.Field, filled: "Array | None") -> pa.Array:
    kind = target.type
    if pa.types.is_integer(kind):
        return _numbers(values.view(INT64), target, filled)
    is_time = ~np.isnat(values)
    if not is_time.all():
        if not target.nullable:
            raise TypeMismatch("NaT in a field that can't be null")
        values, filled = values[is_time], _narrowed(filled, is_time)
    unit = "D" if pa.types.is_date32(kind) else getattr(kind, "unit", "ms")
    try:
        if pa.types.is_date64(kind):
            cast_exactly(values, np.dtype("M8[D]"))
        values = cast_exactly(values, np.dtype(f"{values.dtype.kind}8[{unit}]"))
        counts = values.view(INT64)
        if pa.types.is_time(kind) and ((counts < 0) | (values >= _DAY)).any():
            raise TypeMismatch("no time of day")
        return _numbers(cast_exactly(counts, _INT32) if kind.bit_width == 32 else counts, target, filled)
    except TypeMismatch:
        raise TypeMismatch(f"a time that {kind} can't hold") from None
