"""The exporter to JSON Lines in UTF-8. Values that JSON has no type for are written without loss."""

import base64
import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from itertools import pairwise
from typing import Any, BinaryIO

import msgspec
import numpy as np

from snapshot_io._columns import dtypes
from snapshot_io._columns.columns import Column, flat_values, object_array, with_values
from snapshot_io._columns.containers import VarLen, offsets_of
from snapshot_io._columns.dtypes import BYTES, Array
from snapshot_io._columns.nests import ABSENT
from snapshot_io._interchange.exporting import Exporter
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.kinds import IS_NONE, IS_PRESENT, ListType, NullableType, RecordType, TensorType
from snapshot_io._views.snapshot import Snapshot, view_of

_ELEMENTS_AT_ONCE = 1024
_DIGITS_OF_A_SECOND = {"s": 0, "ms": 3, "us": 6, "ns": 9, "ps": 12, "fs": 15, "as": 18}


class JsonLinesExporter(Exporter):
    """The exporter that writes each element as a line of JSON."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        view_of(snapshot).projection.refuse_opaque_fields()

    def write(self, stream: BinaryIO) -> Iterator[int]:
        with closing(json_lines(self.snapshot)) as pieces:
            for count, lines in pieces:
                stream.write(lines)
                yield count


def json_lines(snapshot: Snapshot) -> Generator[tuple[int, bytes], None, None]:
    """The lines of some elements at a time, and how many they are."""
    view = view_of(snapshot)
    root = view.projection.outline.root
    is_typed = _has_only_tensors(root)
    with closing(view.chunks()) as chunks:
        for chunk in chunks:
            for start in range(0, chunk.size, _ELEMENTS_AT_ONCE):
                count, columns = chunk.cut(start, min(start + _ELEMENTS_AT_ONCE, chunk.size))
                yield count, _lines(_values(root, columns, count), is_typed and all(map(_is_finite, columns)))


def _lines(values: list[Any], suits_msgspec: bool) -> bytes:
    """msgspec is several times as quick as Python's encoder, but it would write NaN and the infinities as null."""
    if suits_msgspec:
        with suppress(UnicodeEncodeError):
            return _encode_quickly(values)
    # UTF-8 has no lone surrogates, and Python's escape for one is JSON's too.
    return "\n".join([*map(_encode, values), ""]).encode("utf-8", "backslashreplace")


def _has_only_tensors(root: FieldType) -> bool:
    """Whether `_values` makes all that a type holds from its columns, so that `_is_finite` sees every float."""
    return all(isinstance(field, TensorType) for field in root.walk() if field.columns and not field.fields)


def _is_finite(column: Column) -> bool:
    values = dtypes.in_numpy_dtype(flat_values(column))
    return values.dtype.kind not in "fc" or bool(np.isfinite(values).all())


def _values(field: FieldType, columns: Sequence[Column], count: int) -> list[Any]:
    """Made a column at a time, in the types that JSON has."""
    if not count:
        return []
    if isinstance(field, RecordType):
        members = [_values(member, own, count) for member, own in field.by_field(columns)]
        return list(map(field.build, *members)) if members else [field.build()] * count
    if isinstance(field, NullableType):
        states, inner_columns, present = field.unwrapped(columns)
        values = iter(_values(field.inner, inner_columns, present))
        return [next(values) if s == IS_PRESENT else None if s == IS_NONE else ABSENT for s in states.tolist()]
    if isinstance(field, ListType):
        lengths, inner_columns, total = field.unwrapped(columns)
        items = _values(field.inner, inner_columns, total)
        return [items[start:stop] for start, stop in pairwise(offsets_of(lengths).tolist())]
    if isinstance(field, TensorType):
        column = field.batch(columns)
        flat = flat_values(column)
        if field.spec.dtype == BYTES:
            flat = object_array(list(map(bytes_as_json, flat)))
        column = with_values(column, _in_json_types(flat, bool(field.seen.is_zoned)))
        return [_listed(row) for row in column] if isinstance(column, VarLen) else list(column.tolist())
    return [field.plain(value) for value in field.elements(columns, count)]


def _listed(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _in_json_types(values: Array, is_zoned: bool = False) -> Array:
    """Flat values as an array whose `tolist` JSON can hold, but for the objects that `_in_place_of` takes."""
    values = dtypes.in_numpy_dtype(values)
    if values.dtype.kind == "M":
        texts = np.datetime_as_string(values, timezone="UTC" if is_zoned else "naive").astype(object)
        texts[np.isnat(values)] = None
        return texts
    if values.dtype.kind == "m":
        unit, step = np.datetime_data(values.dtype)
        pairs = zip(values.astype(np.int64).tolist(), np.isnat(values).tolist(), strict=True)
        return object_array([None if is_missing else _duration(number * step, unit) for number, is_missing in pairs])
    return values


def _duration(number: int, unit: str) -> str:
    """As ISO 8601 has it, in the stored unit."""
    sign, number = "-" if number < 0 else "", abs(number)
    if unit in ("Y", "M", "W", "D"):
        return f"{sign}P{number}{unit}"
    if unit in ("h", "m"):
        return f"{sign}PT{number}{unit.upper()}"
    digits = _DIGITS_OF_A_SECOND.get(unit, 0)
    seconds, fraction = divmod(number, 10**digits)
    return f"{sign}PT{seconds}.{fraction:0{digits}d}S" if digits else f"{sign}PT{seconds}S"


def bytes_as_json(value: bytes) -> str | dict[str, str]:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(value).decode()}


def _in_place_of(value: Any) -> Any:
    if isinstance(value, bytes):
        return bytes_as_json(value)
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        return _in_json_types(array.reshape(-1)).reshape(array.shape).tolist()
    if isinstance(value, complex):
        return {"real": value.real, "imag": value.imag}
    return str(value)  # A Decimal or a UUID.


_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"), default=_in_place_of).encode
_encode_quickly = msgspec.json.Encoder(enc_hook=_in_place_of).encode_lines
