"""Columns whose values are only in a file's path: Hive's partitions, as in year=2020/part-0.jsonl, and its split."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np

from snapshot_io._errors import Problem, SpecError
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._types.batches import rows_of
from snapshot_io._types.libraries import is_from

_SPLIT = "split"
_NULLS = ("__HIVE_DEFAULT_PARTITION__", "NULL")  # The second is DuckDB's.
_NO_NUMBERS = ("", "null", "None", "nan")  # Among text, these are text.
# A number with leading zeros may be a code, which has to keep them.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


class FileColumns:
    """Those of some files. A column that a file stores itself wins over its partition."""

    def __init__(self, files: Sequence[SourceFile], with_split: bool) -> None:
        self._partitions = _partitions_of(files)
        self._with_split = with_split

    def __bool__(self) -> bool:
        return bool(self._partitions) or self._with_split

    def added_to_elements(self, elements: Sequence[Any], file: SourceFile) -> list[Any]:
        if not all(isinstance(element, dict) for element in elements):
            raise self._no_dicts(file)
        values = self._values(file, (element[_SPLIT] for element in elements if _SPLIT in element))
        return [element | {key: value for key, value in values.items() if key not in element} for element in elements]

    def added_to_batch(self, batch: Any, count: int, file: SourceFile) -> Any:
        if is_from("pyarrow", batch, "Table"):
            return self._added_to_table(batch, file)
        if not isinstance(batch, dict):
            raise self._no_dicts(file)
        values = self._values(file, rows_of(batch[_SPLIT], count) if self._with_split and _SPLIT in batch else ())
        for key, value in values.items():
            if key not in batch:
                batch = batch | {key: None if value is None else np.full(count, value)}
        return batch

    def _added_to_table(self, table: Any, file: SourceFile) -> Any:
        import pyarrow as pa

        own = table[_SPLIT].to_pylist() if self._with_split and _SPLIT in table.column_names else ()
        for key, value in self._values(file, own).items():
            if key not in table.column_names:
                table = table.append_column(key, pa.repeat(value, len(table)))
        return table

    def _values(self, file: SourceFile, own_splits: Iterable[Any]) -> dict[str, Any]:
        values = self._partitions.get(file, {})
        if not self._with_split or file.split is None:
            return values
        for own in own_splits:
            if not isinstance(own, str | bytes) or os.fsdecode(own) != file.split.name:
                what = f"{file.name} is in the split {file.split.name!r}, but has a field 'split' with {own!r:.50}."
                raise SpecError(Problem(what, "Convert each split on its own."))
        return values if _SPLIT in values else values | {_SPLIT: file.split.name}

    def _no_dicts(self, file: SourceFile) -> SpecError:
        names = ", ".join(map(repr, self._values(file, ())))
        what = f"{file.name} has elements that are no dicts, so they can't get the fields of its path: {names}."
        return SpecError(Problem(what, "Convert each split or partition on its own."))


def _partitions_of(files: Sequence[SourceFile]) -> dict[SourceFile, dict[str, Any]]:
    """The folders below the one that was given count, and those further up only if they tell the files apart."""
    if not any("=" in file.plain_name for file in files):
        return {}
    found = [_pairs_in(file.plain_name) | _pairs_in(file.path) for file in files]
    below = {key for file in files for key in _pairs_in(file.path)}
    columns = {}
    for key in dict.fromkeys(key for pairs in found for key in pairs):
        texts = {pairs.get(key, _NULLS[0]) for pairs in found}
        if key in below or len(texts) > 1:
            columns[key] = _values_of(texts - set(_NULLS))
    if not columns:
        return {}
    rows = ({key: values.get(pairs.get(key, _NULLS[0])) for key, values in columns.items()} for pairs in found)
    return dict(zip(files, rows, strict=True))


def _pairs_in(path: str) -> dict[str, str]:
    folders = (folder.partition("=") for folder in path.split("/")[:-1])
    return {unquote(key): unquote(value) for key, equals, value in folders if key and equals}


def _values_of(texts: set[str]) -> Mapping[str, Any]:
    """By their texts, apart from the nulls."""
    numbers = texts - set(_NO_NUMBERS)
    if numbers and all(map(_INTEGER.fullmatch, numbers)):
        return {text: int(text) for text in numbers}
    return {text: text for text in texts}
