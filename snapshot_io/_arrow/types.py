"""The Arrow type of a field: the one that it came with as far as that holds its values, and otherwise the nearest.

A stream has one schema, so it is chosen before the first batch. The spec decides nearly everything. Where only the
values can tell, as with the digits of Decimals, that one field is read through first.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from snapshot_io._arrow import annotations
from snapshot_io._arrow.encoding import encode
from snapshot_io._base.errors import TypeMismatch
from snapshot_io._columns import dtypes, libraries
from snapshot_io._columns.columns import Chunk, Column, TensorSpec, as_varlen, flat_values, is_fixed
from snapshot_io._columns.nests import Path
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.kinds import (
    IS_ABSENT,
    IS_NONE,
    JsonType,
    ListType,
    NoneType,
    NullableType,
    RaggedType,
    RecordType,
    TensorType,
    WrapperType,
)

TIME_UNITS = ("s", "ms", "us", "ns")
_MOST_DIGITS = 38  # Neither polars nor DuckDB reads wider decimals.
_MOST_WIDE_DIGITS = 76  # Those of decimal256.
_LONGEST_FIXED_LIST = 100_000  # DuckDB's limit.
_TEXTS = (pa.large_string(), pa.string(), pa.string_view())
_BINARIES = (pa.large_binary(), pa.binary(), pa.binary_view())

Original = Any  # The Arrow field or type that the values came with, or None.


class FieldPlace(NamedTuple):
    """The position of a field in the element."""

    path: Path = ()
    depth: int = 0  # The records, lists and nullables around it.
    column: int | None = None  # For a part of a ragged or sparse field.
    has_gaps: bool = False  # Whether a nullable is around it.
    is_exact: bool = False  # Whether its values are known to fit the original type.

    def inside(self, *keys: str | int) -> "FieldPlace":
        return self._replace(path=(*self.path, *keys), depth=self.depth + 1)


def values_at(field: FieldType, chunk: Chunk, place: FieldPlace) -> Chunk:
    """The values at a place inside a field, out of a chunk of that field or of just the way to that place."""
    count, keys = chunk.size, iter(place.path)
    columns: Sequence[Column] = chunk.columns
    for _ in range(place.depth):
        if isinstance(field, WrapperType):
            _, columns, count = field.unwrapped(columns)
            field = field.inner
        else:
            key = next(keys)  # A selection numbers a tuple's members anew.
            field, columns = field.by_key(columns)[key if len(field.keys) > 1 else field.keys[0]]
    return Chunk(count, list(columns) if place.column is None else [columns[place.column]])


class TypeChooser:
    """The rules that choose a field's Arrow type.

    `scan` gives all the values at a place. `for_parquet` asks for types that Parquet has, and that lose nothing.

    `for_ray` is for Ray's blocks, which each get a schema of their own. Values that their usual type can't hold then
    raise TypeMismatch, since one block of text or counts among decimals or times would pass unnoticed.
    """

    def __init__(self, scan: Callable[[FieldPlace], Iterator[Chunk]], for_parquet: bool, for_ray: bool = False) -> None:
        self.scan = scan
        self._for_parquet = for_parquet
        self._for_ray = for_ray

    def field(self, name: str, field: FieldType, original: Original, place: FieldPlace) -> pa.Field:
        kind = self._type(field, getattr(original, "type", None), place)
        if isinstance(field, TensorType):
            has_nulls = field.spec.shape == () and self._has_undeclared_nat(field, original, place)
        else:
            has_nulls = isinstance(field, NullableType | JsonType) or field.kind == "none"
        return self._field_like(name, kind, original, place, has_nulls)

    def _field_like(
        self, name: str, kind: pa.DataType, original: Original, place: FieldPlace, has_nulls: bool
    ) -> pa.Field:
        if original is None:
            # pyarrow gives numpy floats for integers that have any null, even one that is only inside a gap further up.
            gets_zeros = self._for_ray and place.has_gaps and (pa.types.is_integer(kind) or pa.types.is_boolean(kind))
            return pa.field(name, kind, has_nulls or not gets_zeros)
        # Metadata may name an extension, and so goes the same way.
        metadata = original.metadata if place.is_exact and kind == original.type else None
        return pa.field(original.name, kind, original.nullable or has_nulls or pa.types.is_null(kind), metadata)

    def with_absences(self, record: FieldType, members: Sequence[pa.Field], place: FieldPlace) -> list[pa.Field]:
        """Arrow has one sort of gap. A key that has both sorts gets a second member, which says where it is absent."""
        fields, flags = list(members), []
        for number, (key, field) in enumerate(record.members.items()):
            if not self._for_parquet or not field.may_be_absent:
                continue
            gaps = self._gaps_of(field, place.inside(key))
            if gaps == {IS_ABSENT}:
                fields[number] = annotations.with_marks(fields[number], {annotations.NULL_IS_ABSENT: "true"})
            elif IS_ABSENT in gaps:
                name = f"{key}_is_absent"
                while name in record.members:
                    name += "_"
                flags.append(pa.field(name, pa.bool_(), metadata={annotations.ABSENCES_OF: key}))
        return fields + flags

    def categories(self, given: pa.Array, kind: pa.DataType) -> "pa.Array | None":
        """The dictionary that a column came with, for its values as `kind`. None if they can't have it."""
        own_kind = _in_parquet(given.type) if self._for_parquet else given.type
        if kind != own_kind or not self._may_be_categories(kind):
            return None
        return libraries.without_nulls(given).cast(kind)

    def _may_be_categories(self, kind: pa.DataType) -> bool:
        if self._for_parquet:
            # pyarrow reads any others as plain values, and forgets their unit or zone.
            return kind in _TEXTS or kind in _BINARIES
        # Arrow's hashing takes -0.0 for 0.0.
        return not (pa.types.is_floating(kind) or pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType))

    def _gaps_of(self, field: Any, place: FieldPlace) -> set[int]:
        gaps: set[int] = set()
        for chunk in self.scan(place):
            states, inner, _ = field.unwrapped(chunk.columns)
            gaps |= {state for state in (IS_NONE, IS_ABSENT) if state in states}
            if isinstance(field.inner, JsonType) and (flat_values(inner[0]) == "null").any():
                gaps.add(IS_NONE)
        return gaps

    def _type(self, field: FieldType, original: Original, place: FieldPlace) -> pa.DataType:
        if isinstance(field, NoneType):
            return pa.null() if original is None else self._with_gaps(self._without_values(original))
        if isinstance(field, NullableType):
            return self._with_gaps(self._nullable(field, original, place.inside()._replace(has_gaps=True)))
        if isinstance(field, JsonType):
            return original if annotations.extension_name(original) == "arrow.json" else pa.json_(pa.large_string())
        if isinstance(field, TensorType) and (field.spec.shape == () or self._is_tensor_of(field, original, place)):
            return self._scalar(field, original, place) if field.spec.shape == () else original
        while original is not None and (pa.types.is_dictionary(original) or pa.types.is_run_end_encoded(original)):
            original = original.value_type
        if isinstance(original, pa.BaseExtensionType):
            return _extended(self._type(field, original.storage_type, place), original, place)
        if isinstance(field, TensorType):
            return self._tensor(field, original, place)
        if isinstance(field, ListType):
            return self._list(field, original, place)
        if isinstance(field, RecordType):
            return self._record(field, original, place)
        # Nested lists lose nothing only if the innermost items have one shape.
        inner = field.inner_shape if isinstance(field, RaggedType) else None
        if inner is not None and (self._for_ray or is_fixed(inner)):
            values = annotations.parts_of(field)["values"]
            kind = self._axes(values, inner, None, place._replace(column=len(field.columns) - 1))
            for _ in range(field.spec.ragged_rank + 1):
                kind = pa.large_list(kind)
            return kind
        parts = enumerate(annotations.parts_of(field).items())
        return pa.struct([self.field(name, part, None, place._replace(column=n)) for n, (name, part) in parts])

    def _with_gaps(self, kind: pa.DataType) -> pa.DataType:
        """The members of a null struct are null too, which pyarrow 19 writes only if they are declared so."""
        if not self._for_parquet or not pa.types.is_struct(kind):
            return kind
        return pa.struct([member.with_type(self._with_gaps(member.type)).with_nullable(True) for member in kind])

    def _without_values(self, original: pa.DataType) -> pa.DataType:
        """Where there is no value, any type will do that Parquet has."""
        if not self._for_parquet:
            return original
        members = [
            original.field(n).with_type(self._without_values(original.field(n).type))
            for n in range(original.num_fields)
        ]
        if isinstance(original, pa.BaseExtensionType):
            return original if self._without_values(original.storage_type) == original.storage_type else pa.null()
        if pa.types.is_dictionary(original) or pa.types.is_run_end_encoded(original):
            return self._without_values(original.value_type)
        if pa.types.is_map(original):
            return pa.map_(*members[0].type)
        if annotations.is_list(original):
            return (pa.large_list if pa.types.is_large_list(original) else pa.list_)(members[0])
        if pa.types.is_struct(original):
            return pa.struct(members) if members else pa.bool_()
        if pa.types.is_union(original) or pa.types.is_interval(original):
            return pa.null()
        return _in_parquet(original)

    def _nullable(self, field: NullableType, original: Original, place: FieldPlace) -> pa.DataType:
        inner: Any = field.inner
        is_scalar = isinstance(inner, TensorType) and inner.spec.shape == ()
        if self._for_parquet and is_scalar and self._has_nat(inner, place):
            return pa.int64()  # A null could not be both None and NaT.
        return self._type(inner, original, place)

    def _record(self, record: RecordType, original: Original, place: FieldPlace) -> pa.DataType:
        if not record.members and self._for_parquet:
            return pa.bool_()
        given = list(original) if original is not None and pa.types.is_struct(original) else []
        originals = {member.name: member for member in given}
        if not record.is_dict and len(given) == len(record.keys):
            originals = dict(zip(record.keys, given, strict=True))
        members = []
        for key, member in record.members.items():
            name = originals[key].name if key in originals else str(key)
            members.append(self.field(name, member, originals.get(key), place.inside(key)))
        return pa.struct(self.with_absences(record, members, place))

    def _list(self, field: ListType, original: Original, place: FieldPlace) -> pa.DataType:
        original = original if annotations.is_list(original) else None
        items = self.field("item", field.inner, annotations.items_in(original), place.inside())
        size = getattr(original, "list_size", None)
        if size is not None and not place.is_exact:
            size = size if all((flat_values(chunk.columns[0]) == size).all() for chunk in self.scan(place)) else None
        return self._list_like(items, size, original, place)

    def _list_like(self, items: pa.Field, size: int | None, original: Original, place: FieldPlace) -> pa.DataType:
        """`size` is the length of every list, if they have one."""
        if self._for_parquet and (place.has_gaps or not size):
            size = None  # Few readers of Parquet take such lists.
        if original is None:
            return pa.list_(items, size) if size and size <= _LONGEST_FIXED_LIST else pa.large_list(items)
        if pa.types.is_fixed_size_list(original):
            return pa.list_(items, size) if size == original.list_size else pa.large_list(items)
        if pa.types.is_map(original):
            is_pair = pa.types.is_struct(items.type) and items.type.num_fields == 2 and not items.nullable
            if is_pair and not items.type.field(0).nullable:
                return pa.map_(*items.type, keys_sorted=original.keys_sorted and place.is_exact)
        makers = (pa.list_, pa.large_list) if self._for_parquet else (pa.list_, pa.list_view, pa.large_list_view)
        return next((kind for make in makers if (kind := make(items)).id == original.id), pa.large_list(items))

    def _is_tensor_of(self, field: TensorType, original: Original, place: FieldPlace) -> bool:
        if annotations.extension_name(original) != annotations.FIXED_SHAPE_TENSOR or (
            self._for_parquet and place.has_gaps
        ):
            return False
        return (
            tuple(original.shape) == field.spec.shape
            and self._scalar(field, original.value_type, place) == original.value_type
        )

    def _tensor(self, field: TensorType, original: Original, place: FieldPlace) -> pa.DataType:
        """Nested lists. Where those would not tell an array's shape, a struct of the shape and the flat values."""
        shape = field.spec.shape
        if shape is not None or annotations.is_list(original):
            axes = (None,) * annotations.list_depth(original) if shape is None else shape
            kind = self._axes(field, axes, original, place)
            fits = shape is not None or _holds(kind, field, self.scan(place))
            if fits and not (self._for_parquet and self._lists_lose_a_shape(field, place)):
                return kind
        return pa.struct(
            {"shape": pa.large_list(pa.int64()), "values": pa.large_list(self._scalar(field, None, place))}
        )

    def _lists_lose_a_shape(self, field: TensorType, place: FieldPlace) -> bool:
        shape = field.spec.shape
        if shape is not None and None not in shape[1:]:
            return False
        tables = (as_varlen(field.batch(chunk.columns)).shapes for chunk in self.scan(place))
        return any((annotations.shapes_from_lists(shapes, shape) != shapes).any() for shapes in tables)

    def _axes(
        self, field: TensorType, sizes: Sequence[int | None], original: Original, place: FieldPlace
    ) -> pa.DataType:
        if not sizes:
            is_unused = field.is_blank and original is not None
            return self._without_values(original) if is_unused else self._scalar(field, original, place)
        original = original if annotations.is_list(original) else None
        original_item = annotations.items_in(original)
        kind = self._axes(field, sizes[1:], getattr(original_item, "type", None), place)
        has_nulls = len(sizes) == 1 and self._has_undeclared_nat(field, original_item, place)
        return self._list_like(
            self._field_like("item", kind, original_item, place, has_nulls), sizes[0], original, place
        )

    def _has_nat(self, field: TensorType, place: FieldPlace) -> bool:
        return field.spec.dtype.kind in "mM" and any(np.isnat(values).any() for values in self._values(field, place))

    def _has_undeclared_nat(self, field: TensorType, original: Original, place: FieldPlace) -> bool:
        return original is not None and not original.nullable and not place.is_exact and self._has_nat(field, place)

    def _values(self, field: TensorType, place: FieldPlace) -> Iterator[Any]:
        return (flat_values(field.batch(chunk.columns)) for chunk in self.scan(place) if chunk.size)

    def _holds_values(self, field: TensorType, kind: pa.DataType, place: FieldPlace) -> bool:
        values = (flat_values(chunk.columns[0]) for chunk in self.scan(place))
        return _holds(kind, TensorType(TensorSpec((), field.spec.dtype)), (Chunk(len(own), [own]) for own in values))

    def _fits(self, field: TensorType, original: pa.DataType, place: FieldPlace) -> bool:
        return place.is_exact or self._holds_values(field, original, place)

    def _scalar(self, field: TensorType, original: Original, place: FieldPlace) -> pa.DataType:
        dtype, name = field.spec.dtype, dtypes.name_of(field.spec.dtype)
        if name == "uuid":
            return pa.uuid()
        if isinstance(original, pa.BaseExtensionType):
            return _extended(self._scalar(field, original.storage_type, place), original, place)
        if original is None:
            original = pa.null()
        if self._for_parquet:
            original = _in_parquet(original)
        if pa.types.is_run_end_encoded(original):
            return self._scalar(field, original.value_type, place)
        if pa.types.is_dictionary(original):
            return self._dictionary(field, original, place)
        if name == "decimal":
            return (
                original
                if pa.types.is_decimal(original) and self._fits(field, original, place)
                else self._decimal(field, place)
            )
        if name == "bytes" and pa.types.is_fixed_size_binary(original) and self._fits(field, original, place):
            return original
        if dtypes.is_string(dtype):
            kinds = _TEXTS if name == "str" else _BINARIES
            return original if original in kinds else kinds[0]
        if dtype.kind in "mM":
            return self._time(field, original, place)
        if dtype.kind == "c":
            part = pa.from_numpy_dtype(np.empty(0, dtype).real.dtype)
            return pa.struct({"real": part, "imag": part})
        return pa.from_numpy_dtype(dtypes.in_numpy_dtype(np.empty(0, dtype)).dtype)

    def _dictionary(self, field: TensorType, original: pa.DataType, place: FieldPlace) -> pa.DataType:
        """Each batch gets a dictionary of its own values, in which their order means nothing."""
        kind = self._scalar(field, original.value_type, place)
        if not self._may_be_categories(kind):
            return kind
        if original.index_type.bit_width < 32:
            distinct: set[Any] = set()
            for values in self._values(field, place):
                distinct.update(values.tolist())
                if len(distinct) >= 2 ** (original.index_type.bit_width - 1):
                    return pa.dictionary(pa.int32(), kind)
        return pa.dictionary(original.index_type, kind)

    def _decimal(self, field: TensorType, place: FieldPlace) -> pa.DataType:
        """The narrowest decimal type that holds them all, or else text."""
        whole, scale = 1, 0
        for values in self._values(field, place):
            for value in values:
                if not value.is_finite():
                    return self._fallback(pa.large_string(), f"the Decimal {value}")
                whole, scale = max(whole, value.adjusted() + 1), max(scale, -value.as_tuple().exponent)
        digits = whole + scale
        if digits <= _MOST_DIGITS:
            return pa.decimal128(digits, scale)
        if self._for_ray and digits <= _MOST_WIDE_DIGITS:
            return pa.decimal256(digits, scale)
        return self._fallback(pa.large_string(), f"Decimals that need {digits} digits")

    def _fallback(self, kind: pa.DataType, values: str) -> pa.DataType:
        """`kind`, for `values` that their usual type can't hold."""
        if self._for_ray:
            raise TypeMismatch(values)
        return kind

    def _time(self, field: TensorType, original: pa.DataType, place: FieldPlace) -> pa.DataType:
        """Times that no type of Arrow's holds are the counts of their unit."""
        is_span, (unit, step) = field.spec.dtype.kind == "m", np.datetime_data(field.spec.dtype)
        if (pa.types.is_time if is_span else pa.types.is_date)(original) and self._fits(field, original, place):
            return original
        if is_span and unit in ("Y", "M", "generic"):
            return pa.int64()
        zone = getattr(original, "tz", None) if field.seen.is_zoned is not False else None
        zone = zone or ("UTC" if field.seen.is_zoned else None)
        own_unit = unit if unit in TIME_UNITS else "ns" if unit in ("ps", "fs", "as") else "s"
        if is_span:
            kind = pa.duration(own_unit)
        elif unit in ("Y", "M", "W", "D") and zone is None:
            kind, own_unit = pa.date32(), "" if self._for_parquet else "D"
        else:
            own_unit = "ms" if self._for_parquet and own_unit == "s" else own_unit  # Parquet has no seconds.
            kind = pa.timestamp(own_unit, zone)
        if (unit, step) == (own_unit, 1) or self._holds_values(field, kind, place):
            return kind
        return self._fallback(pa.int64(), f"these values of {field.spec.dtype}")


def _holds(kind: pa.DataType, field: FieldType, chunks: Iterator[Chunk]) -> bool:
    try:
        for chunk in chunks:
            encode(field, chunk.columns, chunk.size, pa.field("values", kind))
    except TypeMismatch:
        return False
    return True


def _in_parquet(kind: pa.DataType) -> pa.DataType:
    """pyarrow writes views of strings and short decimals only in late releases, and not everywhere."""
    if pa.types.is_decimal(kind) and not 0 <= kind.scale <= kind.precision:
        return pa.null()  # Parquet has no such scale, so the values have to decide.
    if kind == pa.binary(0):
        return pa.large_binary()
    if pa.types.is_decimal(kind) and kind.bit_width < 128:
        return pa.decimal128(kind.precision, kind.scale)
    if kind in (pa.string_view(), pa.binary_view()):
        return pa.large_string() if kind == pa.string_view() else pa.large_binary()
    return kind


def _extended(storage: pa.DataType, original: pa.DataType, place: FieldPlace) -> pa.DataType:
    """Only its own library knows what an extension allows, so it is kept only for values that came with it."""
    is_flattened = annotations.extension_name(original) == annotations.FIXED_SHAPE_TENSOR
    return original if place.is_exact and storage == original.storage_type and not is_flattened else storage
