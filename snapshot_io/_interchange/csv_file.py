"""One CSV or TSV file: its header, and its rows as columns of text.

pyarrow parses the rows, a block at a time. It takes a quote that is never closed, or is closed inside a cell, without a
word, and so loses rows and characters. So a block ends only where the quotes before it are found to be sound.
pyarrow also needs rows of one width, so Python's `csv` reads the first lines, among which a title may be.
"""

import csv
import re
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import reduce
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from snapshot_io._base.errors import CorruptSnapshotError
from snapshot_io._base.limits import KIB, MAX_FIELDS, MAX_ROW_BYTES, MIB
from snapshot_io._catalog.discovery import ending_of
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._interchange.text_importer import BLOCK_BYTES, TextBlock, TextReader, end_of_lines
from snapshot_io._interchange.text_options import TextOptions, advised

_DELIMITERS = ",;\t|"
_FIRST_ROWS, _START_BYTES = 50, 64 * KIB
# A block of very many columns grows, since each column has a fixed cost.
_COLUMN_BYTES, _MOST_BLOCK_BYTES = 8 * KIB, 8 * MIB
_SEP_LINE = re.compile(rb'"?sep=([^\w"\r\n\x80-\xff])"?[,;\t]*\r?\n', re.IGNORECASE)  # Excel's.
_OPEN_CELL = re.compile(rb'"[^"]*(?:""[^"]*)*')
_VALUE = re.compile(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?|\d{4}-\d\d-\d\d([T ][\d:.+Z-]+)?", re.IGNORECASE)
_WORD = re.compile(r"\s*(?!(n/?a|nan|null|none|inf)\s*$)[^\W\d]", re.IGNORECASE)
_YEAR = re.compile(r"(19|20)\d\d")


class BareQuote(Exception):
    """The signal that a TSV file's quotes enclose no cells, as a line shows."""

    def __init__(self, file: SourceFile, line: int) -> None:
        super().__init__(file, line)
        self.file, self.line = file, line


class _Row(NamedTuple):
    """One of a file's first rows, with the numbers of its first line and of the line after it."""

    cells: list[str]
    line: int
    end: int


class Rows(NamedTuple):
    """The cells of a block, by column. `numbers` has each row's number among the block's lines that aren't empty."""

    columns: dict[str, pa.Array]
    numbers: Sequence[int]


class CsvFile:
    """The layout of one file, and the reader of its rows. `bare_quote` is a line that shows its quotes to be text."""

    def __init__(self, file: SourceFile, options: TextOptions, bare_quote: int = 0) -> None:
        self.file, self._options, self._bare_quote = file, options, bare_quote
        self._has_quoting = options.quoting is not False and not bare_quote
        self.names: list[str] = []
        self.unnamed: set[str] = set()  # Those of the names that we have made up.
        with closing(TextReader(file, options)) as reader:
            start = reader.peek(_START_BYTES)
            self._has_crlf = reader.line_end.endswith("\r\n")
        stated = _SEP_LINE.match(start.data)
        if stated:
            start = TextBlock(start.data[stated.end() :], start.line + 1)
        self._delimiter, rows = self._first_rows(start, options.delimiter or (stated and stated[1].decode()))
        self._first_line = start.line
        self._header = rows[0].cells if rows else []
        self._may_lack_quoting = self._delimiter == "\t" and options.quoting is None
        edge = re.escape(self._delimiter).encode() + rb"\r\n"
        # A quote encloses a whole cell, or else is text inside a cell that doesn't start with one.
        quote = rb'(?:"(?<![^%b]")[^"]*(?:""[^"]*)*"(?=[%b])|"(?<=[^%b]"))' % (edge, edge, edge)
        self._whole_rows = re.compile(rb'[^"]*(?:%b[^"]*)*(?<=\n)' % quote)
        self._row = re.compile(rb'[^"\r\n]*(?:%b[^"\r\n]*)*' % quote if self._has_quoting else rb"[^\r\n]*")
        if options.column_names is not None:
            self.names = self._header = list(options.column_names)
        elif rows and "\0" not in "".join(self._header):
            lines = start.data.split(b"\n", rows[0].end - start.line)[rows[0].line - start.line : -1]
            header = TextBlock(b"\n".join([*lines, b""]), rows[0].line)
            self._end_of_rows(header, is_last=True)
            self._may_lack_quoting &= b'\t"' not in b"\t" + header.data
            self._name_columns(rows, is_quoted=header.data.startswith(b'"'))
            self._first_line = rows[0].end
        elif start.data.strip(b' "\r\n' + _DELIMITERS.encode()):
            raise file.damaged(f"line {start.line}", "it has no header that can be read", "Check that it is CSV.")
        self._is_spaced = bool(rows) and all(_is_spaced(row.cells) for row in rows)

    def _first_rows(self, start: TextBlock, delimiter: str | None) -> tuple[str, list[_Row]]:
        """With the delimiter that gives most of them one width."""
        lines = start.data.decode().split("\n", 10 * _FIRST_ROWS)[:-1]
        rows = {one: self._rows_in(lines, start.line, one) for one in delimiter or _DELIMITERS}
        in_header = [one for one in rows if rows[one] and len(rows[one][0].cells) > 1]
        if ending_of(self.file.base_name) == "tsv" and "\t" in rows and ("\t" in in_header or not in_header):
            return "\t", rows["\t"]
        widths = {one: _usual_width(rows[one]) for one in rows}
        dividing = [one for one in rows if widths[one][0] > 1]
        candidates = [one for one in in_header if one in dividing] or dividing or in_header or [next(iter(rows))]
        best, *others = sorted(candidates, key=lambda one: -widths[one][1])
        if others and others[0] in in_header and widths[others[0]][1] == widths[best][1]:
            reason = f"both {best!r} and {others[0]!r} divide the rows evenly"
            raise self._unclear(rows[best][0].line, reason, "Say which it is, as in {delimiter}.", delimiter=best)
        return best, rows[best]

    def _rows_in(self, lines: list[str], first: int, delimiter: str) -> list[_Row]:
        quoting: Any = csv.QUOTE_MINIMAL if self._has_quoting else csv.QUOTE_NONE
        reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, quoting=quoting)
        rows, line = list[_Row](), first
        with suppress(csv.Error):  # For a long cell. The rows before it have to do.
            for cells in reader:
                if "".join(cells).strip(" " + _DELIMITERS):
                    rows.append(_Row(cells, line, first + reader.line_num))
                line = first + reader.line_num
                if len(rows) == _FIRST_ROWS:
                    break
        return rows

    def _name_columns(self, rows: list[_Row], is_quoted: bool) -> None:
        header, *body = rows
        names, (width, _) = [cell.strip() for cell in header.cells], _usual_width(rows)
        if len(names) > MAX_FIELDS:
            reason = f"its {len(names):,} columns are over the limit of {MAX_FIELDS:,}"
            raise self.file.unsupported(f"line {header.line}", reason, "Pass the values to `write` as one array.")
        # Some programs end the header with a delimiter, and some the other rows.
        if len(widths := {len(row.cells) for row in body}) == 1:
            (width,) = widths
            if not any(cell for row in rows for cell in row.cells[min(len(names), width) :]):
                names = (names + [""] * width)[:width]
            elif is_quoted and width == len(names) + 1 > 2 and self._delimiter != ",":
                names = self._header = ["", *names]  # R's write.table has no cell above the names of its rows.
        if self._options.skip_lines is None:
            if full := [row for row in body if len(row.cells) == width]:
                self._refuse_title(names, header, full)
            self._refuse_data(names, header, full)
        for name, count in Counter(filter(None, names)).items():
            if count > 1:
                reason = f"{count} columns are named {name!r}, and a dict keeps only one"
                advice = "Rename them, or pass {skip_lines} and a name for each column, as in {column_names}."
                raise self._unclear(header.line, reason, advice, skip_lines=header.end - 1, column_names=["a", "b"])
        taken = set(names)
        for number, name in enumerate(names):
            if not name:
                # pandas and R leave the name of their index out.
                name = f"column_{number + 1}" if number else "index"
                while name in taken:
                    name += "_"
                self.unnamed.add(name)
            self.names.append(name)

    def _refuse_title(self, names: list[str], header: _Row, body: list[_Row]) -> None:
        """`body` has the next rows of the usual width."""
        used = [n for n in range(1, len(body[0].cells)) if any(row.cells[n].strip() for row in body)]
        unnamed = sum(not any(names[n : n + 1]) for n in used)
        # A spreadsheet pads a title with empty cells, and a sentence has a space after its comma.
        is_odd = unnamed or (_is_spaced(header.cells) and not _is_spaced(body[0].cells))
        if len(body[0].cells) > len(names) or 2 * unnamed > len(used) or (is_odd and _heads(body[0].cells, body[1:])):
            row = next((row for row in body if all(row.cells[n].strip() for n in used)), body[0])
            named, cells = _count(sum(map(bool, names)), "name"), _count(len(row.cells), "cell")
            reason = f"it looks like a title, since it has {named}, above line {row.line} with {cells}"
            advice = (
                f"If that line is the header, pass {{skip_lines}}. If line {header.line} is a header that lacks names, "
                "skip it too and name every column, as in {column_names}."
            )
            is_one = len(names) == 1
            advice += (
                " If the file has one column, name a delimiter that it lacks." if is_one else " Else mend the row."
            )
            raise self._unclear(header.line, reason, advice, skip_lines=row.line - 1, column_names=["a", "b"])

    def _refuse_data(self, names: list[str], header: _Row, body: list[_Row]) -> None:
        body = [row for row in body if row.cells[1:] != header.cells[1:]]
        values = list(filter(_VALUE.fullmatch, names))
        are_years = all(map(_YEAR.fullmatch, values)) and all(a < b for a, b in pairwise(values)) and names != values
        are_labels = len(values) > 1 and (are_years or names == ["", *map(str, range(len(values)))])
        repeated = (
            name for n, name in enumerate(names) if name and any(row.cells[n : n + 1] == [name] for row in body)
        )
        if not are_labels and not _heads(names, body) and (found := next(chain(values, repeated), None)):
            reason = f"it looks like data, not like a header, since it has {found!r:.60}"
            advice = "Name the columns, as in {column_names}. If it is the header, pass {skip_lines}."
            raise self._unclear(header.line, reason, advice, column_names=["a", "b"], skip_lines=header.line - 1)

    def blocks(self) -> Generator[TextBlock, None, None]:
        size = max(BLOCK_BYTES, min(_COLUMN_BYTES * len(self.names), _MOST_BLOCK_BYTES))
        with closing(TextReader(self.file, self._options._replace(skip_lines=self._first_line - 1))) as reader:
            yield from reader.blocks(size, self._end_of_rows) if self.names else ()

    def _end_of_rows(self, block: TextBlock, is_last: bool) -> int:
        data = block.data
        if not self._has_quoting or b'"' not in data:
            return end_of_lines(block, is_last)
        end, at = self._end_by_pairs(data) or self._end_by_pattern(data)
        if end or at < 0:
            return end
        cell = _OPEN_CELL.match(data, at)
        is_open = cell is None or cell.end() >= len(data) - 1
        if is_open and not is_last and len(data) <= MAX_ROW_BYTES:
            return 0
        if self._may_lack_quoting:
            raise BareQuote(self.file, block.line_at(at))
        if is_open and not is_last:
            return 0
        reason = "a quote is never closed" if is_open else "a cell starts with a quote, but doesn't end with one"
        advice = (
            "Mend it: a quote inside a quoted cell is written twice. If all quotes are just text, pass {quoting}. If "
            "the file has another delimiter, name it, as in {delimiter}."
        )
        raise self._damaged(block.line_at(at), reason, advice, quoting=False, delimiter=" ")

    def _end_by_pattern(self, data: bytes) -> tuple[int, int]:
        """Where the last sound row ends. If none does, 0 and where its faulty or open cell starts, or else -1."""
        if rows := self._whole_rows.match(data):
            return rows.end(), -1
        at = next(row.end() for row in self._row.finditer(data) if data[row.end() : row.end() + 1] != b"\r")
        return 0, at if at < len(data) else -1

    def _end_by_pairs(self, data: bytes) -> tuple[int, int] | None:
        """The same, several times as quickly. It is None unless each quote opens a cell, closes one or is doubled."""
        codes, is_edge = np.frombuffer(data, np.uint8), np.zeros(256, bool)
        is_edge[list(f'"\r\n{self._delimiter}'.encode())] = True
        quotes, end = np.flatnonzero(codes == ord('"')), len(data)
        before, after = codes.take(quotes[::2] - 1, mode="clip"), codes.take(quotes[1::2] + 1, mode="clip")
        if not is_edge.take(before).all() or not is_edge.take(after).all():
            return None
        while (end := data.rfind(b"\n", 0, end)) >= 0 and (count := np.searchsorted(quotes, end)) % 2:
            end = quotes[count - 1]
        if end >= 0 or not len(quotes) % 2:
            return end + 1, -1
        return 0, int(quotes[::2][before != ord('"')].max(initial=0))

    def parse(self, block: TextBlock) -> Rows:
        """The rows that aren't blank, with null for an empty cell."""
        blank, ragged = list[int](), list[Any]()

        def on_other_width(row: Any) -> str:
            if row.text.strip(" \t" + self._delimiter):
                ragged.append(row)
                return "error"
            blank.append(row.number - 1)
            return "skip"

        data = block.data.replace(b"\r\n", b"\n") if self._has_crlf and b'"' in block.data else block.data
        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(data),
                arrow_csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=self.names),
                arrow_csv.ParseOptions(
                    delimiter=self._delimiter,
                    quote_char='"' if self._has_quoting else False,
                    newlines_in_values=self._has_quoting,
                    invalid_row_handler=on_other_width,
                ),
                arrow_csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(self.names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid as error:
            self._refuse_swallowed_rows(block, ragged[0].number - 1 if ragged else -1)
            if ragged:
                raise self._ragged(self.line_of(block, ragged[0].number - 1), ragged[0].actual_columns) from None
            raise self.file.damaged(f"line {block.line} or later", f"it is no CSV ({error})") from None
        if self._may_lack_quoting and b'"' in data and len(table) < data.count(b"\n"):
            self._refuse_swallowed_rows(block)
        columns = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
        numbers: Any = np.delete(np.arange(len(table) + len(blank)), blank)
        if (is_kept := self._rows_with_data(columns)) is not None:
            columns, numbers = [column.filter(is_kept) for column in columns], numbers[np.asarray(is_kept)]
        if self._is_spaced:
            columns[1:] = [_without_leading_spaces(column) for column in columns[1:]]
        return Rows(dict(zip(self.names, columns, strict=True)), numbers)

    def _rows_with_data(self, columns: list[pa.Array]) -> "pa.Array | None":
        """None for all. A spreadsheet saves a blank row as delimiters, and files that were joined repeat the header."""
        if len(columns) == 1:
            return None
        masks = []
        if all(column.null_count for column in columns):
            masks.append(reduce(pc.and_, (column.is_null() for column in columns)))
        named = [(column, name) for column, name in zip(columns, self._header, strict=False) if name]
        if len(named) > 1 and pc.any(pc.equal(*named[-1])).as_py():
            matches = [pc.equal(pc.utf8_trim(column, '\ufeff"'), name) for column, name in named]
            masks.append(reduce(pc.and_, matches).fill_null(False))
        return pc.invert(reduce(pc.or_, masks)) if masks else None

    def _refuse_swallowed_rows(self, block: TextBlock, ragged: int = -1) -> None:
        """Two bare quotes look like a quoted cell, but each line that they span is a whole row without them."""
        for number, row in enumerate(self._rows_of(block) if self._may_lack_quoting and self._has_quoting else ()):
            if number == ragged or b"\n" in row[0]:
                lines = filter(None, row[0].splitlines())
                if all(line.count(b"\t") == len(self.names) - 1 for line in lines):
                    raise BareQuote(self.file, block.line_at(row.start()))

    def _rows_of(self, block: TextBlock) -> Iterator[re.Match[bytes]]:
        return (row for row in self._row.finditer(block.data) if row.end() > row.start())

    def line_of(self, block: TextBlock, number: int) -> int:
        """Where the row with one of the `Rows.numbers` starts."""
        return block.line_at(next(islice(self._rows_of(block), int(number), None)).start())

    def _ragged(self, line: int, width: int) -> Exception:
        reason = f"the row has {_count(width, 'cell')}, but the file has {_count(len(self.names), 'column')}"
        if self._bare_quote:
            reason += f". Its quotes are read as text, because of line {self._bare_quote}"
        advice = (
            "Mend or remove that line: a cell that holds the delimiter needs quotes. If the file has another "
            "delimiter or a title, pass an option such as {delimiter} or {skip_lines}."
        )
        other, skipped = ";" if self._delimiter == "," else ",", line - 1 if len(self.names) == 1 else 1
        return self._damaged(line, reason, advice, delimiter=other, skip_lines=skipped)

    def _damaged(self, line: int, reason: str, advice: str, **options: object) -> Exception:
        what = self.file.damaged(f"line {line}", reason).args[0].what
        return CorruptSnapshotError(advised(what, advice, **options))

    def _unclear(self, line: int, reason: str, advice: str, **options: object) -> Exception:
        return ValueError(advised(f"{self.file.at(f'line {line}')}: {reason}.", advice, **options))


def _usual_width(rows: list[_Row]) -> tuple[int, int]:
    """The width that most rows have, or of several such the earliest, and how many have it."""
    return (Counter(len(row.cells) for row in rows).most_common(1) or [(0, 0)])[0]


def _heads(cells: list[str], body: list[_Row]) -> bool:
    """Whether some cell is a word above numbers, as only a name is."""
    columns = zip(cells, *(row.cells for row in body), strict=False) if body else ()
    return any(
        _WORD.match(name) and any(below) and all(_VALUE.fullmatch(cell.strip()) for cell in below if cell)
        for name, *below in columns
    )


def _is_spaced(cells: list[str]) -> bool:
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _without_leading_spaces(column: pa.Array) -> pa.Array:
    column = pc.utf8_ltrim(column, " ")
    return pc.if_else(pc.equal(column, ""), None, column)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
