"""The checked records of a TFRecord file, a few MiB at a time."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple

from snapshot_io._base.errors import Malformed
from snapshot_io._base.limits import MAX_PROTOBUF_BYTES, MIB
from snapshot_io._columns import nests
from snapshot_io._columns.batches import rows_of
from snapshot_io._columns.dtypes import Array
from snapshot_io._columns.foreign import as_written
from snapshot_io._formats.tensorflow.records import (
    HEADER_BYTES,
    TRAILER_BYTES,
    Framing,
    check_records,
    header_is_intact,
)
from snapshot_io._interchange.importer import Elements, SourceBatch
from snapshot_io._interchange.source_file import SourceFile, place_of_offset

# Numpy needs many records in a piece to be quick, and the processor's cache not too many.
_FEWEST_BYTES, _MOST_BYTES, _RECORDS_IN_A_PIECE = MIB, 2 * MIB, 8192
_FRAMING = Framing(checksummed=True, records_per_element=1)


class Records(NamedTuple):
    """Some checked records of a file.

    Record i lies between `bounds` i and i + 1 of `data`, which starts at `offset` of what the file inflates to.
    """

    data: bytes
    bounds: Array
    file: SourceFile
    offset: int
    is_compressed: bool

    @property
    def size(self) -> int:
        return len(self.bounds) - 1

    @property
    def payloads(self) -> tuple[Array, Array]:
        """The start and the stop of each record's content."""
        return self.bounds[:-1] + HEADER_BYTES, self.bounds[1:] - TRAILER_BYTES

    def strings(self) -> list[bytes]:
        starts, stops = self.payloads
        return [self.data[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]

    def place(self, row: int) -> str:
        return place_of_offset(self.offset + int(self.bounds[row]), self.is_compressed)

    def cut(self, start: int, stop: int) -> "Records":
        return self._replace(bounds=self.bounds[start : stop + 1])

    def as_piece(self, batch: Any) -> SourceBatch | Elements:
        if all(field is None for field in nests.leaves(batch)):  # Such a batch has no length.
            return Elements(rows_of(batch, self.size), self.file, self.place)
        return SourceBatch(as_written(batch, self.size), self.file, self.place, self.size)

    def in_groups_of(self, most: int) -> Iterator["Records"]:
        return (self.cut(start, start + most) for start in range(0, self.size, most))


def records_in(file: SourceFile, skip: int = 0) -> Generator[Records, None, int]:
    """A file's records after the first `skip`, with their CRCs checked. The result is the number of all of them."""
    count = 0
    with closing(_pieces_of(file)) as pieces:
        for records in pieces:
            if count + records.size > skip:
                yield records.cut(max(skip - count, 0), records.size)
            count += records.size
    return count


def _pieces_of(file: SourceFile) -> Generator[Records, None, None]:
    compression = None if header_is_intact(file.read(0, HEADER_BYTES), 0) else file.compression()
    is_compressed = compression is not None
    can_step_back = not is_compressed and file.storage.parallel_reads == 1
    offset, rest, wanted = 0, b"", _FEWEST_BYTES
    with file.open_through(compression) as stream:
        while True:
            data = rest + stream.read(wanted - len(rest))
            if not data:
                return
            bounds = _FRAMING.find_records(data)
            try:
                if len(bounds) == 1:
                    has_ended = len(data) < wanted
                    wanted = _first_record_bytes(data, file, place_of_offset(offset, is_compressed))
                    if has_ended or (not is_compressed and offset + wanted > file.size):
                        raise Malformed("the file ends in the middle of a record, so it has been cut short")
                    rest = data
                    continue
                check_records(data, bounds)
            except Malformed as error:
                raise file.damaged(place_of_offset(offset + error.offset, is_compressed), error) from None
            yield Records(data, bounds, file, offset, is_compressed)
            used = int(bounds[-1])
            offset += used
            wanted = min(max(used // (len(bounds) - 1) * _RECORDS_IN_A_PIECE, _FEWEST_BYTES), _MOST_BYTES)
            if can_step_back:  # Reading the rest again is cheaper than joining it to what follows.
                stream.seek(offset)
                rest = b""
            else:
                rest = data[used:]
                wanted += len(rest)


def _first_record_bytes(data: bytes, file: SourceFile, place: str) -> int:
    length = int.from_bytes(data[:8], "little")
    if length > MAX_PROTOBUF_BYTES and header_is_intact(data, 0):
        raise file.unsupported(place, f"a record of {length:,} bytes is over the limit of 2 GiB", "Split it.")
    return _FRAMING.end_of_record(data, 0)
