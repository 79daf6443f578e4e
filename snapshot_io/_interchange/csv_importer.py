"""The importer of CSV and TSV files.

Any row can change a column's type. Most files show their types early, so the import bets on the first block. If a later
one proves that wrong, the rest is surveyed without being written, and the import starts over, once.
"""

import copy
import hashlib
from bisect import bisect_left
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from snapshot_io._base.errors import Problem, SpecError
from snapshot_io._base.threads import run_ahead
from snapshot_io._columns.batches import take_rows
from snapshot_io._interchange.csv_columns import EMPTY, MISFIT, UNCLEAR, CsvColumn, Readings, column_for
from snapshot_io._interchange.csv_file import BareQuote, CsvFile
from snapshot_io._interchange.importer import Importer, ImportRequest, Pieces, Section, SourceBatch, StartOver
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._interchange.text_importer import TextBlock

_GROWTH = 4  # About how much more space than its text a block takes once it is read.


class _ReadBlock(NamedTuple):
    """A block, and the readings that it allows. `batch` is None unless it was asked for and the types so far hold."""

    csv: CsvFile
    text: TextBlock
    numbers: Sequence[int]
    possible: dict[str, Readings]
    batch: dict[str, Any] | None


class CsvImporter(Importer):
    """The importer of CSV and TSV files. Columns of one name have one type in all the files."""

    def __init__(self, files: Sequence[SourceFile], request: ImportRequest) -> None:
        super().__init__(files, request)
        self._columns: dict[str, CsvColumn] = {}
        self._possible: dict[str, Readings] = {}
        self._bare_quotes: dict[SourceFile, int] = {}
        self._last_opened: CsvFile | None = None

    def prepare(self) -> None:
        # A resume can't start over without losing what it has stored.
        self._survey(None if self.request.is_resumable else 1)

    def pieces(self, skip: int) -> Pieces:
        try:
            with closing(self._read_blocks(converts=True)) as blocks:
                for number, block in enumerate(blocks, 1):  # noqa: B007
                    self._note(block)
                    if block.batch is None:
                        break
                    if (size := len(block.numbers) - skip) > 0:
                        batch = take_rows(block.batch, slice(skip, None)) if skip else block.batch
                        yield SourceBatch(batch, block.csv.file, partial(_place, block, skip), size)
                    skip = max(0, -size)
                else:
                    return
        except BareQuote as found:
            self._drop_quoting(found)
            number = 0
        self._survey(None, number)
        raise StartOver

    def sections(self, size: int) -> list[Section] | None:
        """Only once every row has been surveyed, so that all agree on the types."""
        if not self.request.is_resumable:
            return None
        return [Section(file.size, partial(self._section, file)) for file in self.files]

    def _section(self, file: SourceFile) -> Pieces:
        alone = copy.copy(self)
        alone.files, alone.request = [file], self.request._replace(threads=1)
        try:
            yield from alone.pieces(0)
        except StartOver:
            raise file.changed() from None

    def _survey(self, stop: int | None, start: int = 0) -> None:
        """Narrow the types by some of the blocks, and by all if that leaves one unclear."""
        self._refuse(MISFIT)
        while True:
            try:
                with closing(self._read_blocks(False, start, stop)) as blocks:
                    for block in blocks:
                        self._note(block)
                        self._refuse(MISFIT)
            except BareQuote as found:
                self._drop_quoting(found)
                start = 0
                continue
            if stop is None or UNCLEAR not in self._readings().values():
                break
            start, stop = stop, None
        self._refuse(UNCLEAR)
        shape = sorted(self._readings().items()), sorted(file.name for file in self._bare_quotes)
        self.form = hashlib.sha256(ascii(shape).encode()).hexdigest()

    def _drop_quoting(self, found: BareQuote) -> None:
        self._bare_quotes[found.file] = found.line
        self._possible, self._last_opened = {}, None

    def _readings(self) -> dict[str, str]:
        return {name: self._columns[name].choose(possible) for name, possible in self._possible.items()}

    def _note(self, block: _ReadBlock) -> None:
        narrowed = {name: own & self._possible.get(name, own) for name, own in block.possible.items()}
        self._possible = self._possible | narrowed

    def _text_blocks(self) -> Generator[tuple[CsvFile, TextBlock], None, None]:
        widest = None
        for file in self.files:
            if (csv := self._last_opened) is None or csv.file is not file:
                csv = self._last_opened = CsvFile(file, self.request.text, self._bare_quotes.get(file, 0))
            widest = csv if widest is None else _wider(widest, csv)
            for name in csv.names:
                if name not in self._columns:
                    self._columns[name] = self._column(name)
            with closing(csv.blocks()) as blocks:
                yield from ((csv, block) for block in blocks)

    def _column(self, name: str) -> CsvColumn:
        given, stored = self.request.given, self.request.appended_to
        records = [given.get(()), None if stored is None else stored.root]
        fields = [given.get((name,)), *(one.without_gaps().members.get(name) for one in records if one is not None)]
        return column_for(next((field for field in fields if field is not None), None), self.request.text)

    def _read_blocks(
        self, converts: bool, start: int = 0, stop: int | None = None
    ) -> Generator[_ReadBlock, None, None]:
        with closing(self._text_blocks()) as texts:
            tasks = (partial(self._read, *text, self._possible, converts) for text in islice(texts, start, stop))
            threads = 1 if stop == 1 else self.request.threads
            yield from run_ahead(tasks, threads, lambda task: _GROWTH * len(task.args[1].data))

    def _read(self, csv: CsvFile, text: TextBlock, before: dict[str, Readings], converts: bool) -> _ReadBlock:
        rows, possible, batch = csv.parse(text), {}, {}
        readings = {name: self._columns[name].choose(before[name]) for name in csv.names if name in before}
        read: dict[str, tuple[Readings, Any]] = {}
        for kind in ("int64", "float64"):
            if names := [name for name, reading in readings.items() if reading == kind]:
                together = self._columns[names[0]].read_together([rows.columns[name] for name in names], kind)
                read |= zip(names, together or (), strict=False)
        for name, cells in rows.columns.items():
            column, examined = self._columns[name], None
            possible[name] = before.get(name, column.possible)
            if name in read:
                allowed, batch[name] = read[name]
                possible[name] &= allowed
                continue
            if possible[name]:
                allowed, examined = column.examine(cells)
                possible[name] &= allowed
            reading = column.choose(possible[name])
            converts = converts and reading == readings.get(name)
            if converts and not (reading == EMPTY and name in csv.unnamed):
                batch[name] = column.values(cells, examined, reading)
        return _ReadBlock(csv, text, rows.numbers, possible, batch if converts else None)

    def _refuse(self, reading: str) -> None:
        """If a column has that reading, find the cell with which it got it."""
        if (name := next((name for name, own in self._readings().items() if own == reading), None)) is None:
            return
        column = self._columns[name]
        possible = column.possible
        with closing(self._text_blocks()) as texts:
            for csv, text in texts:
                rows = csv.parse(text)
                if (cells := rows.columns.get(name)) is None:
                    continue
                before, possible = possible, possible & column.examine(cells)[0]
                if column.choose(possible) == reading:
                    row = _first_with(reading, column, before, cells)
                    where = f"{csv.file.at(f'line {csv.line_of(text, rows.numbers[row])}')}, column {name!r}"
                    raise SpecError(column.refusal(where, cells[row].as_py(), reading))
        raise self.files[0].changed()


def _first_with(reading: str, column: CsvColumn, possible: Readings, cells: Any) -> int:
    def has_it(row: int) -> bool:
        return column.choose(possible & column.examine(cells[: row + 1])[0]) == reading

    return bisect_left(range(len(cells)), True, key=has_it)


def _wider(first: CsvFile, second: CsvFile) -> CsvFile:
    """A test set may lack the labels. But if each file has columns of its own, they are different tables."""
    ours, theirs = (set(csv.names) - csv.unnamed for csv in (first, second))
    if ours - theirs and theirs - ours:
        what = (
            f"{second.file.name} has the column {min(theirs - ours)!r} and lacks {min(ours - theirs)!r}, unlike "
            f"{first.file.name}."
        )
        raise ValueError(Problem(what, "Pass the files of one table, by a pattern or as a list, or mend the header."))
    return second if theirs - ours else first


def _place(block: _ReadBlock, skipped: int, row: int) -> str:
    return f"line {block.csv.line_of(block.text, block.numbers[skipped + row])}"
