"""metadata.jsonl, as Hugging Face lays out images and sounds: rows that each name a file, and give it more fields."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Mapping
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
    for table_path, table in tables.items():
        if ending_of(table.base_name) != "jsonl":
            advice = "Save it as metadata.jsonl, or leave it out with a pattern such as 'folder/**/*.jpg'."
            raise table.unsupported("", "the files' metadata is only read from JSON Lines", advice)
        for piece in JsonFile(table).values():
            for number, row in enumerate(piece.elements):
                name = _file_name_in(row, table, piece.place(number))
                path = posixpath.normpath(posixpath.join(posixpath.dirname(table_path), name))
                if path in paths:
                    rows[path].append(row)
                elif table.beside(name) is None:
                    what = f"{table.at(piece.place(number))}: the file {name!r} is missing."
                    raise IncompleteSnapshotError(Problem(what, "Fetch it, or remove that line."))
    return rows


def _file_name_in(row: Any, table: SourceFile, place: str) -> str:
    if not isinstance(row, dict) or not isinstance(row.get(_FILE_NAME), str):
        advice = "Name each row's file under that key, or leave the table out with a pattern such as 'folder/**/*.jpg'."
        raise table.unsupported(place, f"the row has no text under {_FILE_NAME!r}", advice)
    for key in _OWN_FIELDS:
        if key in row:
            raise table.unsupported(place, f"the key {key!r} is that of the file's own field", "Rename it.")
    return posixpath.normpath(str(row.pop(_FILE_NAME)).replace("\\", "/"))
