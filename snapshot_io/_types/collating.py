"""Making a batch of elements that are in memory, like the one that writing and reading them would give."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from snapshot_io._errors import Misfit, SpecError, UnsupportedError
from snapshot_io._limits import MAX_DEPTH
from snapshot_io._types import nests
from snapshot_io._types.field_type import Collecting, FieldType
from snapshot_io._types.fitting import Fitter
from snapshot_io._types.kinds.none import UNKNOWN
from snapshot_io._types.kinds.record import RecordType
from snapshot_io._types.nests import ABSENT, Path
from snapshot_io._types.originals import Originals
from snapshot_io._types.seen_values import NeedsExamining
from snapshot_io._types.widening import Clash


def collate(
    elements: Sequence[Any],
    hints: Mapping[Path, FieldType],
    originals: Originals | None,
    name_of: Callable[[int], str],
) -> Any:
    """There is at least one element. Raises SpecError, in which `name_of(row)` says which one doesn't fit."""
    try:
        return _Collator(hints, originals).batch(elements, ())
    except (Misfit, UnsupportedError) as error:
        path = getattr(error, "path", ())
        where = name_of(getattr(error, "row", 0)) + (f", {nests.field_name(path)}" if path else "")
        advice = f" {Clash.advice(remedy, path)}" if path and (remedy := getattr(error, "remedy", "")) else ""
        raise SpecError(f"{where}: {str(error).rstrip('.')}.{advice}") from None


class _Collator:
    def __init__(self, hints: Mapping[Path, FieldType], originals: Originals | None) -> None:
        self._hints = hints
        self._originals = originals
        self._fitter = Fitter(Collecting(), hints, widen=True)

    def batch(self, values: Sequence[Any], path: Path) -> Any:
        """Plain dicts, tuples and arrays are taken apart here, because that is quicker than finding them a type."""
        stored = None if self._originals is None or path in self._hints else self._originals.type_of(path, values)
        if stored is not None:
            with suppress(Misfit, NeedsExamining):  # The values may have been changed in place.
                return self.fitted(values, stored, path)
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
        return self.fitted(values, self._hints.get(path, UNKNOWN), path)

    def _keys(self, dicts: Sequence[dict[Any, Any]], path: Path) -> list[Any]:
        keys = list(dict.fromkeys(key for each in dicts for key in each))
        if self._originals is not None:
            keys = self._originals.keys_of(path, keys)
        hinted = [hinted[-1] for hinted in self._hints if hinted[:-1] == path]
        return list(dict.fromkeys([*keys, *hinted]))

    def fitted(self, values: Sequence[Any], known: FieldType, path: Path) -> Any:
        try:
            if not getattr(known, "may_be_absent", False) and not any(value is ABSENT for value in values):
                field, columns = self._fitter.rows(values, known, path, len(path))
                return field.batch(columns)
        except (Misfit, UnsupportedError) as error:
            vars(error)["path"] = (*path, *getattr(error, "path", ()))
            raise
        return self._with_absences(values, known, path)

    def _with_absences(self, values: Sequence[Any], known: FieldType, path: Path) -> Any:
        """Only a dict can lack a key, so each value goes back into one."""
        parent, key = path[:-1], path[-1]
        dicts = [{} if value is ABSENT else {key: value} for value in values]
        hints = {hinted: field for hinted, field in self._hints.items() if hinted[: len(path)] == path}
        record = UNKNOWN if known is UNKNOWN or path in hints else RecordType({}, {key: known})
        return _Collator(hints, None).fitted(dicts, record, parent)[key]


def _stack_as_they_are(values: Sequence[Any]) -> bool:
    """Whether values of one class are numpy's numbers, or arrays of them, all with one shape and dtype."""
    first = values[0]
    if not (type(first) is np.ndarray or isinstance(first, np.generic)):
        return False
    dtype, shape = first.dtype, first.shape
    return dtype.kind in "biufc" and dtype.isnative and all(v.dtype == dtype and v.shape == shape for v in values)
