"""The importer of JSON Lines, and of files that are one JSON array or one object around the records.

Which fields need a JsonSpec can show on any line. Most files show it early or never, so the import bets on the first
lines. If a later one proves that wrong, the rest is surveyed without being written, and the import starts over, once.
"""

import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

from snapshot_io._base.errors import Problem
from snapshot_io._columns.nests import Path
from snapshot_io._interchange.importer import Elements, Importer, ImportRequest, Pieces, StartOver
from snapshot_io._interchange.json_parsing import WHOLE, JsonFile, Outline
from snapshot_io._interchange.json_survey import QuickJsonSurvey
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._schema.kinds.json import JsonSpec
from snapshot_io._schema.selection import branches

_USUAL_KEYS = ("data", "records", "rows", "results", "examples")
_CHAT_KEYS = ("messages", "conversation", "conversations", "turns")  # In several files, each has one chat.
# The pages of one data set differ in these.
_PAGING = re.compile(
    r"(.*[-_])?(pages?|offset|count|total|next|prev|previous|cursor|more|part|shard|split|version)([-_].*)?|num[-_].*",
    re.IGNORECASE,
)


class _RecordKeyFinder:
    """The finder of the key that holds the records, in files that are one JSON object.

    One answer holds for all the files of a source. The first object decides it, with a few other files.
    """

    def __init__(self, files: Sequence[SourceFile]) -> None:
        self._files = files
        self._first: tuple[SourceFile, Outline, str] | None = None  # With its field.

    def field_of(self, file: SourceFile) -> str:
        """The key of its records, or WHOLE. Raises ValueError if that is unclear."""
        if self._first is not None and (self._first[0] is file or self._first[2] == WHOLE):
            return self._first[2]
        if (outline := JsonFile(file).outline()) is None:
            return WHOLE
        first, first_outline, field = self._first = self._first or (file, outline, self._decide(file, outline))
        if _around(outline, field) != _around(first_outline, field):
            raise _unclear(file, f"has other values around its {field!r} than {first.name}", field)
        return field

    def _decide(self, file: SourceFile, outline: Outline) -> str:
        others = [other for other in self._files if other is not file and other.size]
        peers = {other: JsonFile(other).outline() for other in others[:1] + others[1:][-1:]}
        outlines = [outline, *(each for each in peers.values() if each is not None)]
        keys = list(dict.fromkeys(key for each in outlines for key, value in each.items() if _is_records(value)))
        for peer in (peer for peer, each in peers.items() if each is None):
            known = _first_keys(peer)
            if 2 * len(outline.keys() & known) > len(outline):
                return WHOLE  # A part that happens to have one record.
            if not any(known & outline[key][0].keys() for key in keys if _is_records(outline.get(key))):
                what = f"{file.name} is one JSON object, unlike the records in {peer.name}."
                raise _refusal(what, "Leave it out with a pattern, or pass {whole} to make it an element.")
        if len(outlines) == 1:
            if len(keys) == 1:
                return keys[0]
            _refuse_other_records(file, outline)
        elif len(keys) == 1 and keys[0] not in _CHAT_KEYS and len({_around(each, keys[0]) for each in outlines}) == 1:
            return keys[0]
        elif usual := [key for key in keys if key in _USUAL_KEYS]:
            raise _unclear(file, f"has other values around its {usual[0]!r}, which may matter", usual[0])
        _refuse_table(file, outline, is_alone=len(outlines) == 1)
        return WHOLE


def _first_keys(file: SourceFile) -> set[str]:
    with closing(JsonFile(file).values()) as pieces:
        records = next((piece.elements for piece in pieces), [])
    return {key for record in records if isinstance(record, dict) for key in record}


def _is_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _around(outline: Outline, field: str) -> str:
    return repr(
        sorted((key, repr(value)) for key, value in outline.items() if key != field and not _PAGING.fullmatch(key))
    )


def _record_keys(members: dict[str, Any], depth: int = 0) -> Iterator[str]:
    for key, value in members.items():
        if _is_records(value) or (key in _USUAL_KEYS and isinstance(value, list)):
            yield key
        elif isinstance(value, dict) and depth < 3:
            yield from (f"{key}/{inner}" for inner in _record_keys(value, depth + 1))


def _refuse_other_records(file: SourceFile, outline: Outline) -> None:
    if keys := list(_record_keys(outline)):
        raise _unclear(file, f"has lists under {', '.join(map(repr, keys[:20]))}", keys[0])


def _refuse_table(file: SourceFile, outline: Outline, is_alone: bool) -> None:
    """Such as pandas' `to_json` writes, whose columns can't be told from records under their keys."""
    values = list(outline.values())
    is_numbered = all(isinstance(value, dict) and value and all(map(str.isdecimal, value)) for value in values)
    is_uniform = any(all(isinstance(value, kind) for value in values) for kind in (list, dict))
    has_usual_key = any(isinstance(outline.get(key), dict) for key in _USUAL_KEYS)
    if values and (is_numbered or (is_alone and (is_uniform or has_usual_key))):
        what = f"{file.name} is one JSON object, which looks like a table of columns, or of records under their keys."
        advice = (
            'Save it as a list of objects, as to_json(orient="records") does, or pass {whole} to make it one element.'
        )
        raise _refusal(what, advice)


def _unclear(file: SourceFile, finding: str, key: str) -> ValueError:
    advice = "Name the key that holds the records, as in {key}, or pass {whole} to make the whole object an element."
    return _refusal(f"{file.name} is one JSON object, and {finding}.", advice, key)


def _refusal(what: str, advice: str, key: str = "") -> ValueError:
    in_python = advice.format(key=f"field={key!r}", whole='field=""')
    return ValueError(Problem(what, in_python, advice.format(key=f"--field {key!r}", whole='--field ""')))


class JsonLinesImporter(Importer):
    """The importer of JSON Lines and JSON files."""

    def __init__(self, files: Sequence[SourceFile], request: ImportRequest) -> None:
        super().__init__(files, request)
        self._survey = QuickJsonSurvey(request.hinted)
        self._key_finder = _RecordKeyFinder(files)
        self._json_paths: set[Path] = set()
        self._is_decided = request.has_spec or not request.widen
        # An append can't change the type of a field that has one. There the writer names the line that doesn't fit.
        self._fixed_paths: set[Path] = set()
        if request.appended_to is not None:
            root = request.appended_to.root
            fields = [((), root), *branches(root)]
            self._fixed_paths = {path for path, field in fields if field.without_gaps().columns}

    def prepare(self) -> None:
        if self._is_decided:
            return
        if self.request.stored is not None:
            self._survey.whole.recall(self.request.stored.root)
        if self.request.stored is self.request.appended_to:
            with closing(self._values(0)) as pieces:
                if (first := next(pieces, None)) is not None:
                    self._survey.add(first.elements)
        self._update_hints()

    def pieces(self, skip: int) -> Pieces:
        with closing(self._values(skip)) as pieces:
            for piece in pieces:
                if not self._is_decided and self._survey.add(piece.elements) and self._update_hints():
                    self._decide(pieces)
                    raise StartOver
                yield piece

    def reconsider(self) -> bool:
        """After a resume, the survey knows the types of the lines that were skipped, but not their values."""
        if self._is_decided or self.request.stored is self.request.appended_to:
            return False
        with closing(self._values(0)) as pieces:
            return self._decide(pieces)

    def _decide(self, pieces: Generator[Elements, None, None]) -> bool:
        for piece in pieces:
            self._survey.add(piece.elements)
        self._is_decided = True
        return self._update_hints()

    def _update_hints(self) -> bool:
        """Turn what the survey has found into hints, and say whether they have changed."""
        paths = [path for path in self._survey.whole.json_paths() if path not in self._fixed_paths]
        has_changed, self._json_paths = set(paths) != self._json_paths, set(paths)
        self.spec = JsonSpec() if () in paths else None
        self.hints = {path: JsonSpec() for path in paths if path}
        return has_changed

    def _values(self, skip: int) -> Generator[Elements, None, None]:
        for file in self.files:
            reader = JsonFile(file, skip)
            yield from reader.values(self.request.field, self._key_finder.field_of)
            skip = reader.to_skip
