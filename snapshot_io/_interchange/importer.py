"""The interface of an importer, and the columns that only a file's path gives."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from snapshot_io._base.caches import cached_property
from snapshot_io._base.errors import Problem, SpecError
from snapshot_io._columns.batches import rows_of
from snapshot_io._columns.libraries import is_from
from snapshot_io._columns.nests import Path
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._interchange.splits import ALL
from snapshot_io._interchange.text_options import TextOptions
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.schema import Schema

_SPLIT = "split"
_NULLS = ("__HIVE_DEFAULT_PARTITION__", "NULL")  # The second is DuckDB's.
_NO_NUMBERS = ("", "null", "None", "nan")  # Among text, these are text.
# A number with leading zeros may be a code, which has to keep them.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


class ImportRequest(NamedTuple):
    """The user's options for an import, and the types that its target has already."""

    format: str = ""
    split: str | None = None
    threads: int = 1
    has_spec: bool = False  # The user has given the whole spec, so the importer's spec and hints go unused.
    hinted: frozenset[tuple[str | int, ...]] = frozenset()  # The fields that the user has given hints for.
    widen: bool = True
    stored: Schema | None = None  # Of the elements that an append or a resume comes after.
    appended_to: Schema | None = None  # Of those that starting over can't undo. If that is all, it is `stored`.
    given: Mapping[Path, FieldType] = {}  # The user's hints, or their spec at the empty path.
    is_resumable: bool = False
    field: str | None = None  # The key of a JSON file's object that holds the records.
    others: Sequence[SourceFile] = ()  # For "files": those of the splits that are not imported.
    text: TextOptions = TextOptions()
    is_mapped: bool = False  # A function gets the elements, and the options and the target are about its results.


class SourceBatch(NamedTuple):
    """Some rows as `Writer.write_batch` takes them. `place` tells where a row lies in the file: "offset 120"."""

    columns: Any
    file: SourceFile
    place: Callable[[int], str]
    size: int = 0  # The number of rows, unless `columns` is a table.

    @property
    def length(self) -> int:
        return self.size if isinstance(self.columns, dict) else self.size or len(self.columns)


class Elements(NamedTuple):
    """Some elements as `Writer.write` takes them. `place` locates one, and names its file if `file` is None."""

    elements: Sequence[Any]
    file: SourceFile | None
    place: Callable[[int], str]


class StartOver(Exception):
    """An importer's signal, from `pieces`, that what it has yielded must have another form, which it will give."""


Pieces = Generator[SourceBatch | Elements, None, None]


class Section(NamedTuple):
    """Some consecutive elements of a source, which any process can read without those before them."""

    stored_bytes: int
    pieces: Callable[[], Pieces]  # It gives the same pieces every time, and starts no threads.


class Importer(ABC):
    """The reader of some files of one format. The constructor is quick, and leaves reading to `prepare` and `pieces`.

    The attributes are looked at after `prepare`. What the user has given wins over `metadata`, `spec` and `hints`.
    """

    def __init__(self, files: Sequence[SourceFile], request: ImportRequest) -> None:
        self.files = files  # An importer that finds its data files itself puts them here: a resume checks them.
        self.request = request
        self.metadata: dict[str, Any] = {}
        self.spec: Any = None
        self.hints: Mapping[Any, Any] = {}
        self.count: int | None = None  # Of all elements, for the progress bar.
        self.form = ""  # Names a guess or a description that shapes the elements. A resume discards those of another.

    def prepare(self) -> None:  # noqa: B027
        """Read what has to be known before the first element, with a first pass if need be."""

    @abstractmethod
    def pieces(self, skip: int) -> Pieces:
        """The elements after the first `skip`, a few MiB at a time. It may be called more than once.

        `skip` is never more than an earlier call on the same files has yielded.
        """

    def sections(self, size: int) -> Sequence[Section] | None:
        """All the elements as sections, or None if one process has to read them. It comes after `prepare`.

        A file is cut at about `size` stored bytes where that is cheap, and the cuts depend on nothing else. Sections
        are pickled with the importer. If one raises StartOver, `reconsider` is called, and all are read again.
        """
        return None

    def description(self) -> tuple[object, ...]:
        """What decides the elements besides the files, for a resume. Classes change when another split gains one."""
        request = self.request
        return (request.format, request.split, request.field, self.metadata, *filter(None, [request.text.given]))

    def doubts(self, schema: Schema) -> bool:
        """Take note of the schema of some sections. Say whether, with the others, it calls for `reconsider`."""
        return False

    def read(self, skip: int) -> Pieces:
        return self.with_file_columns(self.pieces(skip))

    def with_file_columns(self, pieces: Pieces) -> Pieces:
        """A piece that names no file must have those already."""
        with closing(pieces):
            for piece in pieces:
                if not self.file_columns or piece.file is None:
                    yield piece
                elif isinstance(piece, SourceBatch):
                    yield piece._replace(
                        columns=self.file_columns.added_to_batch(piece.columns, piece.size, piece.file)
                    )
                else:
                    yield piece._replace(elements=self.file_columns.added_to_elements(piece.elements, piece.file))

    @cached_property
    def file_columns(self) -> "FileColumns":
        return FileColumns(self.files, with_split=self.request.split == ALL)

    def reconsider(self) -> bool:
        """The writer has refused an element. Say whether `spec` or `hints` now differ, so that it should start over."""
        return False


class FileColumns:
    """The columns that files' paths give: partitions and the split. A stored column wins over its partition."""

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
