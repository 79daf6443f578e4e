"""The option `hints`, which gives the specs of some fields."""

from collections.abc import Mapping
from typing import Any

from snapshot_io._types.field_type import FieldType
from snapshot_io._types.nests import Path
from snapshot_io._types.schema import Schema


def checked_hints(hints: Any) -> dict[Path, FieldType]:
    if hints is None:
        return {}
    if not isinstance(hints, Mapping):
        raise TypeError(f"hints must be a dict from fields to their specs, not {type(hints).__name__}")
    checked = {}
    for name, hint in hints.items():
        path = name if isinstance(name, tuple) else (name,)
        if not path or not all(isinstance(key, str) or (isinstance(key, int) and key >= 0) for key in path):
            raise TypeError(f"hints: a field is a key, a position in a tuple, or a tuple of those, not {name!r}")
        checked[path] = Schema.declare(hint, f"hints[{name!r}]").root
    for path in checked:
        if any(path[:depth] in checked for depth in range(1, len(path))):
            raise ValueError(f"hints: {path} lies inside another field that has a hint. Give only one of the two.")
    return checked
