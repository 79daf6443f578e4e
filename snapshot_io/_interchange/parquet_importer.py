"""The importer of Parquet files, which reads a few pages at a time however large their row groups are."""

import bisect
import sys
from collections.abc import Iterator
from contextlib import closing
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from snapshot_io._arrow.decoding import row_bytes
from snapshot_io._base.limits import KIB, MIB
from snapshot_io._columns import libraries
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._interchange.table_importer import OpenedFile, TableImporter
from snapshot_io._write.tables import PIECE_BYTES

_FIRST_ROWS = 16
_BUFFER_BYTES = MIB  # For each column, of as many as usual.
_USUAL_COLUMNS = 16
_MOST_SECTIONS = 256  # Of one file. Each has to parse its footer.
_LAST_MILLISECOND = 2**63 // 10**6 - 1  # That a count of nanoseconds reaches.


class ParquetImporter(TableImporter):
    """The importer of Parquet files."""

    title = "Parquet"

    def prepare(self) -> None:
        self._int96_units: dict[SourceFile, str] = {}  # Finding one may take a pass over a column.
        super().prepare()

    def outline(self, opened: OpenedFile) -> tuple[pa.Schema, int]:
        opened.place = "the footer"
        parquet = pq.ParquetFile(opened.stream)
        metadata = parquet.metadata
        # Some writers leave the file's own count at zero.
        counts = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        count = sum(counts)
        if metadata.num_rows not in (0, count) or min(counts, default=0) < 0:
            raise opened.file.damaged(opened.place, f"it counts {metadata.num_rows} rows, and its row groups {count}")
        return parquet.schema_arrow, count

    def cuts(self, file: SourceFile, size: int) -> list[tuple[int, int, int]]:
        size = max(size, file.size // _MOST_SECTIONS)
        if file.size < 2 * size or not file.has_ranges:
            return super().cuts(file, size)
        with closing(OpenedFile(file, self.title)) as opened, opened.reporting_damage():
            groups = self._row_groups(opened, sys.maxsize)
        share = file.size / max(1, sum(groups.sizes))
        cuts = [(0, 0, 0)]
        for row, group_bytes in zip(groups.starts[1:], groups.sizes, strict=True):
            start, stop, stored_bytes = cuts[-1]
            if stored_bytes >= size:
                cuts.append((stop, row, round(group_bytes * share)))
            else:
                cuts[-1] = start, row, stored_bytes + round(group_bytes * share)
        return cuts

    def _row_groups(self, opened: OpenedFile, stop: int) -> "_RowGroups":
        metadata = pq.read_metadata(opened.stream)
        if opened.file not in self._int96_units:
            self._int96_units[opened.file] = _unit_for_int96(opened, metadata)
        reader = _reader(opened, metadata, self._int96_units[opened.file])
        return _RowGroups(reader, stop, use_threads=self.request.threads > 2)

    def batches(self, opened: OpenedFile, skip: int, stop: int) -> Iterator[tuple[int, pa.RecordBatch]]:
        groups = self._row_groups(opened, stop)
        group = bisect.bisect_right(groups.starts, skip) - 1
        while group < len(groups.sizes):
            together = groups.read_together(group)
            end, batches = together or (group + 1, groups.read_in_parts(group))
            row = groups.starts[group]
            opened.place = f"row group {group}, from row {row} on"
            for batch in batches:
                yield row, batch
                row += len(batch)
                opened.place = f"row group {group}, from row {row} on"
            if row != groups.starts[end]:
                raise opened.file.damaged(opened.place, f"its rows end there, and not at {groups.starts[end]}")
            group = end


class _RowGroups:
    """A reader of one file's row groups, in batches of a bounded size.

    A group's stated size is that of its encoded values, which a dictionary can make any number of times less. So the
    rows that were read last say how many to read next.
    """

    def __init__(self, parquet: pq.ParquetFile, stop: int, use_threads: bool) -> None:
        """It has the groups that start before the row `stop`."""
        groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
        self.starts = list(accumulate((group.num_rows for group in groups), initial=0))
        self.sizes = [group.total_byte_size for group in groups[: bisect.bisect_left(self.starts, stop)]]
        self._parquet = parquet
        self._use_threads = use_threads
        self._next_rows = _FIRST_ROWS
        self._may_join = True

    def read_together(self, first: int) -> tuple[int, list[pa.RecordBatch]] | None:
        """Where some small groups from `first` on end, and their rows."""
        stop, size = first, 0
        while stop < len(self.sizes) and self.starts[stop + 1] - self.starts[first] <= self._next_rows:
            if (size := size + self.sizes[stop]) > PIECE_BYTES:
                break
            stop += 1
        if stop < first + 2 or not self._may_join:
            return None
        try:
            table = self._parquet.read_row_groups(range(first, stop), use_threads=self._use_threads)
            return stop, list(map(self._checked, table.to_batches()))
        except (pa.ArrowException, OSError):
            # One at a time, the damaged group is found. Some nested types can only be read so.
            self._may_join = False
            return None

    def read_in_parts(self, group: int) -> Iterator[pa.RecordBatch]:
        if not (count := self.starts[group + 1] - self.starts[group]):
            return
        most = max(1, PIECE_BYTES * count // max(1, self.sizes[group]))
        for batch in self._parquet.iter_batches(min(self._next_rows, most), [group], use_threads=self._use_threads):
            yield self._checked(batch)
            self._parquet.reader.set_batch_size(min(self._next_rows, most))

    def _checked(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        batch.validate(full=True)
        self._next_rows = max(1, min(32 * self._next_rows, int(PIECE_BYTES / row_bytes(batch))))
        return batch


def _reader(opened: OpenedFile, metadata: Any, int96_unit: str) -> pq.ParquetFile:
    buffer_bytes = max(16 * KIB, _BUFFER_BYTES * _USUAL_COLUMNS // max(_USUAL_COLUMNS, metadata.num_columns))
    return pq.ParquetFile(
        opened.stream,
        metadata=metadata,
        buffer_size=buffer_bytes,
        pre_buffer=False,
        coerce_int96_timestamp_unit=int96_unit,
        page_checksum_verification=True,
    )


def _unit_for_int96(opened: OpenedFile, metadata: Any) -> str:
    """Spark's times, such as the year 9999, can lie beyond the reach of nanoseconds, and pyarrow would wrap them."""
    leaves = map(metadata.schema.column, range(metadata.num_columns))
    for path in [leaf.path for leaf in leaves if leaf.physical_type == "INT96"]:
        opened.place = f"the column {path!r}"
        parquet = _reader(opened, metadata, "ms")
        for group in range(metadata.num_row_groups):
            for batch in parquet.iter_batches(row_groups=[group], columns=[path], use_threads=False):
                if any(np.abs(times).max(initial=0) > _LAST_MILLISECOND for times in _times_in(batch.column(0))):
                    return "us"
    return "ns"


def _times_in(array: pa.Array) -> Iterator[Any]:
    array = libraries.without_nulls(array)
    if pa.types.is_struct(array.type):
        for member in array.flatten():
            yield from _times_in(member)
    elif pa.types.is_nested(array.type):
        yield from _times_in(libraries.lengths_and_items(array)[1])
    elif pa.types.is_timestamp(array.type) and array.type.unit == "ms":
        yield np.asarray(array.view(pa.int64()))
