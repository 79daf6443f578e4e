"""Collation of elements in memory into a batch like the one that a snapshot of them would give.

A few values can't show that a field may be None, or that its lengths vary. Only the snapshot's type says so.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from snapshot_io._base.errors import SpecError, TypeMismatch, UnsupportedError
from snapshot_io._base.limits import MAX_DEPTH
from snapshot_io._columns import nests
from snapshot_io._columns.columns import is_fixed
from snapshot_io._columns.nests import ABSENT, Path
from snapshot_io._ingest.inference import TypeInferrer
from snapshot_io._schema.field_type import Collecting, FieldType
from snapshot_io._schema.kinds import UNKNOWN, RecordType, TensorType
from snapshot_io._schema.schema import Schema
from snapshot_io._schema.statistics import NeedsValueScan
from snapshot_io._schema.widening import Clash


class Originals:
    """The values of some elements as they were read, with the types that the snapshot has for them."""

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
        stored = self._root.members
        for key in path:
            stored = stored.get(key, UNKNOWN).members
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


def collate(
    elements: Sequence[Any],
    hints: Mapping[Path, FieldType],
    originals: Originals | None,
    name_of: Callable[[int], str],
) -> Any:
    """There is at least one element. Raises SpecError, in which `name_of(row)` says which one doesn't fit."""
    try:
        return _Collator(hints, originals).batch(elements, ())
    except (TypeMismatch, UnsupportedError) as error:
        path = getattr(error, "path", ())
        where = name_of(getattr(error, "row", 0)) + (f", {nests.field_name(path)}" if path else "")
        advice = f" {Clash.advice(remedy, path)}" if path and (remedy := getattr(error, "remedy", "")) else ""
        raise SpecError(f"{where}: {str(error).rstrip('.')}.{advice}") from None


class _Collator:
    """The maker of one batch, which goes through the elements field by field."""

    def __init__(self, hints: Mapping[Path, FieldType], originals: Originals | None) -> None:
        self._hints = hints
        self._originals = originals
        self._inferrer = TypeInferrer(Collecting(), hints, widen=True)

    def batch(self, values: Sequence[Any], path: Path) -> Any:
        """Plain dicts, tuples and arrays are taken apart here, because that is quicker than finding them a type."""
        stored = None if self._originals is None or path in self._hints else self._originals.type_of(path, values)
        if stored is not None:
            with suppress(TypeMismatch, NeedsValueScan):  # The values may have been changed in place.
                return self.inferred(values, stored, path)
        first = values[0]
        if path not in self._hints and len(path) < MAX_DEPTH and all(type(value) is type(first) for value in values):
            if type(first) is dict:
                keys = self._keys(values, path)
                return {key: self.batch([each.get(key, ABSENT) for each in values], (*path, key)) for key in keys}
            if isinstance(first, tuple) and all(len(value) == len(first) for value in values):
                members = zip(nests.children(first) or (), zip(*values, strict=True), strict=True)
                return nests.rebuild(first, {key: self.batch(own, (*path, key)) for key, own in members})
            if _stack_as_they_are(values):
                return np.array(values, order="C")
        return self.inferred(values, self._hints.get(path, UNKNOWN), path)

    def _keys(self, dicts: Sequence[dict[Any, Any]], path: Path) -> list[Any]:
        keys = list(dict.fromkeys(key for each in dicts for key in each))
        if self._originals is not None:
            keys = self._originals.keys_of(path, keys)
        hinted = [hinted[-1] for hinted in self._hints if hinted[:-1] == path]
        return list(dict.fromkeys([*keys, *hinted]))

    def inferred(self, values: Sequence[Any], known: FieldType, path: Path) -> Any:
        try:
            if not known.may_be_absent and not any(value is ABSENT for value in values):
                field, columns = self._inferrer.rows(values, known, path, len(path))
                return field.batch(columns)
        except (TypeMismatch, UnsupportedError) as error:
            vars(error)["path"] = (*path, *getattr(error, "path", ()))
            raise
        return self._with_absences(values, known, path)

    def _with_absences(self, values: Sequence[Any], known: FieldType, path: Path) -> Any:
        """Only a dict can lack a key, so each value goes back into one."""
        parent, key = path[:-1], path[-1]
        dicts = [{} if value is ABSENT else {key: value} for value in values]
        hints = {hinted: field for hinted, field in self._hints.items() if hinted[: len(path)] == path}
        record = UNKNOWN if known is UNKNOWN or path in hints else RecordType({}, {key: known})
        return _Collator(hints, None).inferred(dicts, record, parent)[key]


def _stack_as_they_are(values: Sequence[Any]) -> bool:
    """Whether values of one class are numpy's numbers, or arrays of them, all with one shape and dtype."""
    first = values[0]
    if not (type(first) is np.ndarray or isinstance(first, np.generic)):
        return False
    dtype, shape = first.dtype, first.shape
    return dtype.kind in "biufc" and dtype.isnative and all(v.dtype == dtype and v.shape == shape for v in values)
