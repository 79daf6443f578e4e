"""Remembering what elements held when they were read, so that fields which a user leaves alone keep their types.

A few values can't show that a field may be None, or that its lengths vary. Only the snapshot's type says so.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from snapshot_io._types.field_type import FieldType
from snapshot_io._types.kinds.tensor import TensorType
from snapshot_io._types.nests import ABSENT, Path
from snapshot_io._types.schema import Schema
from snapshot_io._types.specs import is_fixed


class Originals:
    def __init__(self, schema: Schema, elements: Sequence[Any]) -> None:
        self._root = schema.root
        self._fields = {
            path: (field, _values_at(path, elements))
            for path, field in zip(schema.paths, schema.types, strict=True)
            if not (isinstance(field, TensorType) and is_fixed(field.spec.shape))
        }

    def type_of(self, path: Path, values: Sequence[Any]) -> FieldType | None:
        """The snapshot's type for a field, if its values are still the very objects that were read."""
        field, read = self._fields.get(path, (None, ()))
        return field if len(read) == len(values) and all(map(operator.is_, read, values)) else None

    def keys_of(self, path: Path, present: Sequence[Any]) -> list[Any]:
        """The keys for a batch of dicts. One that all of these lacked when read stays, unless another was removed."""
        stored: Mapping[Any, FieldType] = getattr(self._root, "members", {})
        for key in path:
            stored = getattr(stored.get(key), "members", {})
        missing = [key for key in stored if key not in present]
        if all(self._was_always_absent((*path, key)) for key in missing):
            return list(dict.fromkeys([*stored, *present]))  # In the snapshot's order, whatever the first dict lacks.
        return list(present)

    def _was_always_absent(self, path: Path) -> bool:
        return path in self._fields and all(value is ABSENT for value in self._fields[path][1])


class ReadElements(list[Any]):
    """A list of elements that were read together, for a collate function."""

    originals: Originals


def with_originals(schema: Schema, elements: Sequence[Any]) -> list[Any]:
    read = ReadElements(elements)
    read.originals = Originals(schema, read)
    return read


def _values_at(path: Path, nests: Sequence[Any]) -> list[Any]:
    values = list(nests)
    for key in path:
        if values and isinstance(values[0], Mapping):
            values = [value.get(key, ABSENT) for value in values]
        else:
            values = [getattr(value, key) if isinstance(key, str) else value[key] for value in values]
    return values
