"""A field that holds any JSON value, as text. It is never inferred."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from snapshot_io._base.errors import CorruptSnapshotError, TypeMismatch
from snapshot_io._base.limits import MAX_DEPTH
from snapshot_io._columns import nests
from snapshot_io._columns.coercion import is_missing
from snapshot_io._columns.columns import Column, TensorSpec, object_array
from snapshot_io._columns.dtypes import STR, Array, describe
from snapshot_io._schema.collectors import array_collector
from snapshot_io._schema.field_type import Collecting, Collector, FieldType, Typed, register

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


@dataclass(frozen=True)
class JsonSpec:
    """The spec of a field that holds any JSON value. Use it for mixed types, or for dicts with open-ended keys.

    The value is stored as text, so it is slower to read than other fields, and `select` can't reach inside it.

    Example:
        >>> snap = sio.write("a.snap", [{"args": 7}, {"args": {"city": "Oslo"}}], hints={"args": sio.JsonSpec()})
        >>> [element["args"] for element in snap]
        [7, {'city': 'Oslo'}]
    """


@register
class JsonType(FieldType):
    """The type of a JSON field. Its one column has the texts."""

    kind = "json"
    spec_class = JsonSpec
    fits_json = True

    def __str__(self) -> str:
        return "JSON"

    def column_specs(self) -> list[TensorSpec]:
        return [TensorSpec((), STR)]

    def placeholder(self) -> list[Column]:
        return [object_array(["null"])]

    def collector(self, collecting: Collecting) -> Collector:
        return _Texts(self, collecting)

    def element(self, arrays: Sequence[Any]) -> Any:
        return _parsed(arrays[0])

    def elements(self, columns: Sequence[Column], count: int) -> Iterable[Any]:
        return map(_parsed, columns[0])

    def batch(self, columns: Sequence[Column]) -> Array:
        return object_array(list(map(_parsed, columns[0])))

    def plain(self, value: Any) -> Any:
        return value

    def preview(self, value: Any) -> str:
        return _encode(value)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CorruptSnapshotError(f"A stored JSON value can't be parsed: {error}. Write the snapshot again.") from None


def _checked(value: Any, depth: int = 0) -> Any:
    """The value in JSON's own types. The json module would turn tuples into lists, and keys into text, in silence."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufUO" and value.dtype != np.longdouble:
        value = value.tolist()
    if isinstance(value, str | int | float):
        return value
    if is_missing(value):
        return None
    if depth >= MAX_DEPTH:
        raise nests.too_deep()
    if isinstance(value, list):
        return [_checked(item, depth + 1) for item in value]
    if (mapping := nests.as_mapping(value)) is None:
        raise TypeMismatch(
            f"expected JSON's dicts, lists, text, numbers, bools and None, got {describe(value)}. Convert it"
        )
    return {key: _checked(item, depth + 1) for key, item in nests.checked_children(mapping).items()}


class _Texts(Collector):
    """A collector of JSON values, as text."""

    def __init__(self, field: JsonType, collecting: Collecting) -> None:
        self._field = field
        self._texts = array_collector(field.columns[0], collecting)

    def add(self, value: Any) -> int:
        try:
            return self._texts.add(_encode(_checked(value)))
        except ValueError as error:
            raise TypeMismatch(f"got a number that is too long for JSON ({error})") from None

    def truncate(self, count: int) -> None:
        self._texts.truncate(count)

    def drain(self) -> Typed:
        return Typed(self._field, [self._texts.drain()])
