"""metadata.jsonl, as Hugging Face lays out images and sounds: rows that each name a file, and give it more fields."""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from snapshot_io._errors import IncompleteSnapshotError, Problem
from snapshot_io._interchange.json_parsing import JsonFile
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._store.foreign import ending_of

_NAMES = ("metadata.jsonl", "metadata.jsonl.gz", "metadata.csv")
_FILE_NAME = "file_name"
_OWN_FIELDS = ("path", "data")


def is_metadata(file: SourceFile) -> bool:
    """A CSV file counts only if its header has the column for that, and is then refused."""
    if (name := file.base_name.lower()) not in _NAMES:
        return False
    return ending_of(name) != "csv" or _FILE_NAME.encode() in file.start().partition(b"\n")[0]


def rows_by_path(tables: Mapping[str, SourceFile], paths: Collection[str]) -> dict[str, list[dict[str, Any]]]:
    """The rows for the files at `paths`, without their `file_name`. The tables are by paths from the same folder."""
    rows = defaultdict(list)
    by_folded = {_folded(path): path for path in paths} if tables else {}
    for table_path, table in tables.items():
        for row, place in _rows_in(table):
            name = _file_name_in(row, table, place)
            path = posixpath.normpath(posixpath.join(posixpath.dirname(table_path), name))
            if path in paths or _folded(path) in by_folded:
                rows[path if path in paths else by_folded[_folded(path)]].append(row)
            elif table.beside(name) is None:
                what = f"{table.at(place)}: the file {name!r} is missing."
                raise IncompleteSnapshotError(Problem(what, "Fetch it, or remove that line."))
    return rows


def _folded(path: str) -> str:
    """macOS finds a file under any case and any form of its accents, so a table from there may spell it otherwise."""
    return unicodedata.normalize("NFC", path).casefold()


def _rows_in(table: SourceFile) -> Iterator[tuple[Any, str]]:
    if ending_of(table.base_name) != "jsonl":
        advice = "Save it as metadata.jsonl, or leave it out with a pattern such as 'folder/**/*.jpg'."
        raise table.unsupported("", "the files' metadata is only read from JSON Lines", advice)
    if not table.size:
        raise table.damaged("", "it is empty", "Copy it again, or remove it.")
    for piece in JsonFile(table).values():
        yield from ((row, piece.place(number)) for number, row in enumerate(piece.elements))


def _file_name_in(row: Any, table: SourceFile, place: str) -> str:
    if not isinstance(row, dict) or not isinstance(row.get(_FILE_NAME), str):
        advice = "Name each row's file under that key, or leave the table out with a pattern such as 'folder/**/*.jpg'."
        raise table.unsupported(place, f"the row has no text under {_FILE_NAME!r}", advice)
    for key in _OWN_FIELDS:
        if key in row:
            raise table.unsupported(place, f"the key {key!r} is that of the file's own field", "Rename it.")
    return posixpath.normpath(str(row.pop(_FILE_NAME)).replace("\\", "/"))
