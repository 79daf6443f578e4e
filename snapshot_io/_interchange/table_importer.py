"""What the importers of Parquet and Arrow share: tables go to the writer a piece at a time."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import pyarrow as pa

from snapshot_io._interchange.hugging_face import features_in, label_names, with_json_marked
from snapshot_io._interchange.importer import Batch, Importer, Pieces
from snapshot_io._interchange.pandas_index import PandasIndex
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._interchange.streams import RangeReader
from snapshot_io._store.labels import joined_metadata
from snapshot_io._threads import in_background
from snapshot_io._types.tabular import marks
from snapshot_io._types.tabular.arrow_rows import in_pieces, noted_spec
from snapshot_io._writer.tables import PIECE_BYTES

# A batch of this size goes to the writer alone, since joining it to others would copy it.
_LEAST_BYTES = PIECE_BYTES // 4


class Opened:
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
    title: str

    @abstractmethod
    def outline(self, opened: Opened) -> tuple[pa.Schema, int | None]:
        """A file's schema, and the number of its rows if that takes no read of them."""

    @abstractmethod
    def batches(self, opened: Opened, skip: int) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Batches with the numbers of their first rows. Those that end before the row `skip` may be left out."""

    def prepare(self) -> None:
        self._counts: list[int | None] = []
        for file in self.files:
            with closing(Opened(file, self.title)) as opened, opened.reporting_damage():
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
            ours = json.loads(marks.mark(schema, marks.METADATA) or "{}")
            return label_names(features_in(schema)) | {**ours}
        except (ValueError, TypeError, RecursionError):
            raise file.damaged("", "the metadata that it was exported with is no JSON object") from None

    def pieces(self, skip: int) -> Pieces:
        with closing(self._pieces(skip)) as pieces, closing(in_background(pieces, self.request.threads)) as ahead:
            yield from ahead

    def _pieces(self, skip: int) -> Pieces:
        for file, count in zip(self.files, self._counts, strict=True):
            if count and count <= skip:
                skip -= count
                continue
            with closing(Opened(file, self.title)) as opened, opened.reporting_damage():
                schema, rest = self.outline(opened)[0], _Rest(self.batches(opened, skip), skip)
                row, index = skip, PandasIndex(schema, partial(self._count_rows, opened, count))
                for table in in_pieces(rest, _LEAST_BYTES, PIECE_BYTES, schema):
                    yield Batch(with_json_marked(index.applied(table, row)), file, partial(_place, row))
                    row += len(table)
            skip = max(0, skip - rest.end)

    def _count_rows(self, opened: Opened, known: int | None) -> int:
        return sum(len(batch) for _, batch in self.batches(opened, 0)) if known is None else known


class _Rest:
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
