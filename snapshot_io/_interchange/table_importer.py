"""The base of the importers of Parquet and Arrow, with what Hugging Face's datasets and pandas note in such files."""

import json
import re
import sys
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from snapshot_io._arrow import annotations
from snapshot_io._arrow.decoding import in_pieces, noted_spec
from snapshot_io._base.threads import in_background
from snapshot_io._catalog.labels import joined_metadata
from snapshot_io._ingest.hugging_face import features_in, label_names, with_json_marked
from snapshot_io._interchange.importer import Importer, Pieces, Section, SourceBatch
from snapshot_io._interchange.source_file import RangeReader, SourceFile
from snapshot_io._write.tables import PIECE_BYTES

_UNNAMED = re.compile(r"__index_level_([0-9]+)__")
# A batch of this size goes to the writer alone, since joining it to others would copy it.
_LEAST_BYTES = PIECE_BYTES // 4


def _with_json_marked(table: pa.Table) -> pa.Table:
    has_json = any(annotations.extension_name(kind) == "arrow.json" for kind in table.schema.types)
    return with_json_marked(table, features_in(table.schema)) if has_json else table


class _PandasIndex:
    """The pandas index of one file. A range is only in the metadata, and an unnamed level has a column of its own."""

    def __init__(self, schema: pa.Schema, count_rows: Callable[[], int]) -> None:
        self._range: tuple[str, range] | None = None
        self._names: dict[str, str | None] = {}  # None for a column that only numbers the rows.
        try:
            noted = json.loads(annotations.mark(schema, b"pandas") or "")
            levels = list(noted["index_columns"])
            named = {column["field_name"] for column in noted["columns"] if column["name"] is not None}
            ranges = [(str(x["name"]), range(x["start"], x["stop"], x["step"])) for x in levels if _is_named_range(x)]
        except (ValueError, TypeError, LookupError, RecursionError):
            return
        # A tool that has changed the rows may have kept the metadata. pandas then ignores it too.
        if ranges and ranges[0][0] not in schema.names and len(ranges[0][1]) == count_rows():
            self._range = ranges[0]
        for field in schema:
            if field.name in levels and field.name not in named and (level := _UNNAMED.fullmatch(field.name)):
                name = "index" if len(levels) == 1 and "index" not in schema.names else f"level_{level[1]}"
                if len(levels) == 1 and pa.types.is_integer(field.type) and len(schema) > 1:
                    self._names[field.name] = None
                elif name not in schema.names:
                    self._names[field.name] = name

    def applied(self, table: pa.Table, first_row: int) -> pa.Table:
        if self._range is not None:
            values = self._range[1][first_row : first_row + len(table)]
            table = table.append_column(self._range[0], [np.fromiter(values, np.int64, len(values))])
        for stored, name in self._names.items():
            at = table.column_names.index(stored)
            if name is None:
                table = table.remove_column(at)
            else:
                table = table.set_column(at, table.field(at).with_name(name), table.column(at))
        return table


def _is_named_range(level: object) -> bool:
    return isinstance(level, dict) and level.get("kind") == "range" and level.get("name") is not None


class OpenedFile:
    """A file as pyarrow reads it, and the place that the reading has come to."""

    def __init__(self, file: SourceFile, title: str) -> None:
        self.file = file
        self.place = ""
        self._title = title
        self._failure: BaseException | None = None
        path = file.local_path
        # Through a memory map, all that was read would count as this process's memory.
        self.stream = pa.OSFile(path) if path else pa.PythonFile(RangeReader(self._read, lambda: file.size), "r")

    def _read(self, offset: int, size: int) -> bytes:
        try:
            return self.file.read(offset, size)
        except BaseException as error:
            self._failure = error
            raise

    @contextmanager
    def reporting_damage(self) -> Iterator[None]:
        """pyarrow raises OSError for damage too, which must not be mixed up with a failing disk or network."""
        try:
            yield
        except pa.ArrowNotImplementedError as error:
            raise self.file.unsupported(self.place, f"pyarrow can't read it ({error})") from None
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if self._failure is not None:
                raise self._failure from None
            if getattr(error, "errno", None) is not None:
                raise
            reason = " ".join(str(error).split()).rstrip(".")
            raise self.file.damaged(self.place, f"it is damaged, or is no {self._title} file ({reason})") from None

    def close(self) -> None:
        self.stream.close()


class TableImporter(Importer):
    """The base of the importers that read through pyarrow."""

    title: str

    @abstractmethod
    def outline(self, opened: OpenedFile) -> tuple[pa.Schema, int | None]:
        """A file's schema, and the number of its rows if that takes no read of them."""

    @abstractmethod
    def batches(self, opened: OpenedFile, skip: int, stop: int) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Batches with the numbers of their first rows. Those that end before the row `skip` may be left out.

        `stop` is that of one of the file's `cuts`, or past its end.
        """

    def prepare(self) -> None:
        self._counts: list[int | None] = []
        for file in self.files:
            with closing(OpenedFile(file, self.title)) as opened, opened.reporting_damage():
                schema, count = self.outline(opened)
            self._counts.append(count)
            sources = {"the files before it": self.metadata, file.name: self.metadata_of(file, schema)}
            self.metadata = joined_metadata(sources)
        if None not in self._counts:
            self.count = sum(filter(None, self._counts))
        if self.count == 0 and self.request.stored is None:
            self.spec = noted_spec(schema)  # No value is there to show it.

    def metadata_of(self, file: SourceFile, schema: pa.Schema) -> dict[str, Any]:
        try:
            ours = json.loads(annotations.mark(schema, annotations.METADATA) or "{}")
            return label_names(features_in(schema)) | {**ours}
        except (ValueError, TypeError, RecursionError):
            raise file.damaged("", "the metadata that it was exported with is no JSON object") from None

    def pieces(self, skip: int) -> Pieces:
        return in_background(self._pieces(skip), self.request.threads)

    def _pieces(self, skip: int) -> Pieces:
        for file, count in zip(self.files, self._counts, strict=True):
            if count and count <= skip:
                skip -= count
                continue
            skip = max(0, skip - (yield from self._rows(file, count, skip, sys.maxsize)))

    def sections(self, size: int) -> list[Section]:
        return [
            Section(stored_bytes, partial(self._section, file, count, start, stop))
            for file, count in zip(self.files, self._counts, strict=True)
            for start, stop, stored_bytes in self.cuts(file, size)
        ]

    def cuts(self, file: SourceFile, size: int) -> list[tuple[int, int, int]]:
        """The sections of a file, each with its first row, the row after its last, and its stored bytes."""
        return [(0, sys.maxsize, file.size)]

    def _section(self, file: SourceFile, count: int | None, start: int, stop: int) -> Pieces:
        yield from self._rows(file, count, start, stop)

    def _rows(self, file: SourceFile, count: int | None, start: int, stop: int) -> Generator[SourceBatch, None, int]:
        """The result is the row at which the reading has ended."""
        with closing(OpenedFile(file, self.title)) as opened, opened.reporting_damage():
            schema, rest = self.outline(opened)[0], _RowsAfter(self.batches(opened, start, stop), start)
            row, index = start, _PandasIndex(schema, partial(self._count_rows, opened, count))
            for table in in_pieces(rest, _LEAST_BYTES, PIECE_BYTES, schema):
                file.streamed = opened.stream.tell() if count is None else 0
                yield SourceBatch(_with_json_marked(index.applied(table, row)), file, partial(_place, row))
                row += len(table)
        return rest.end

    def _count_rows(self, opened: OpenedFile, known: int | None) -> int:
        return sum(len(batch) for _, batch in self.batches(opened, 0, sys.maxsize)) if known is None else known


class _RowsAfter:
    """The rows of a file after the first `skip`. Once they are all read, `end` is the number of the file's rows."""

    def __init__(self, batches: Iterable[tuple[int, pa.RecordBatch]], skip: int) -> None:
        self.end = 0
        self._batches, self._skip = batches, skip

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        for first, batch in self._batches:
            self.end = first + len(batch)
            if self.end > self._skip:
                yield batch.slice(max(0, self._skip - first))


def _place(first: int, row: int) -> str:
    return f"row {first + row}"
