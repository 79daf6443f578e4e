"""JSON Lines, and files that are one JSON array or object.

Which fields need a JsonSpec can show on any line. Most files show it early or never, so the import bets on the first
lines. If a later one proves that wrong, the rest is surveyed without being written, and the import starts over, once.
"""

from collections.abc import Generator, Sequence
from contextlib import closing

from snapshot_io._interchange.importer import Elements, Importer, Pieces, Request, StartOver
from snapshot_io._interchange.json_objects import Objects
from snapshot_io._interchange.json_parsing import JsonFile
from snapshot_io._interchange.json_survey import QuickSurvey
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._types.kinds.json import JsonSpec
from snapshot_io._types.nests import Path
from snapshot_io._types.selecting import branches
from snapshot_io._types.widening import without_gaps


class JsonLinesImporter(Importer):
    def __init__(self, files: Sequence[SourceFile], request: Request) -> None:
        super().__init__(files, request)
        self._survey = QuickSurvey(request.hinted)
        self._objects = Objects(files)
        self._json_paths: set[Path] = set()
        self._is_decided = request.has_spec or not request.widen
        # An append can't change the type of a field that has one. There the writer names the line that doesn't fit.
        self._settled: set[Path] = set()
        if request.appended_to is not None:
            root = request.appended_to.root
            fields = [((), root), *branches(root)]
            self._settled = {path for path, field in fields if without_gaps(field).columns}

    def prepare(self) -> None:
        if self._is_decided:
            return
        if self.request.stored is not None:
            self._survey.whole.recall(self.request.stored.root)
        if self.request.stored is self.request.appended_to:
            with closing(self._values(0)) as pieces:
                if (first := next(pieces, None)) is not None:
                    self._survey.add(first.elements)
        self._advise()

    def pieces(self, skip: int) -> Pieces:
        with closing(self._values(skip)) as pieces:
            for piece in pieces:
                if not self._is_decided and self._survey.add(piece.elements) and self._advise():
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
        return self._advise()

    def _advise(self) -> bool:
        """Turn what the survey has found into hints, and say whether they have changed."""
        paths = [path for path in self._survey.whole.json_paths() if path not in self._settled]
        has_changed, self._json_paths = set(paths) != self._json_paths, set(paths)
        self.spec = JsonSpec() if () in paths else None
        self.hints = {path: JsonSpec() for path in paths if path}
        return has_changed

    def _values(self, skip: int) -> Generator[Elements, None, None]:
        for file in self.files:
            reader = JsonFile(file, skip)
            yield from reader.values(self.request.field, self._objects.field_of)
            skip = reader.to_skip
