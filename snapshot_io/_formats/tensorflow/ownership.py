"""Telling a damaged copy of one of our shards from a file that belongs to another snapshot.

A record's checksums show that it is whole, not whose it is. Only the manifest's block checksums tie a file to its
snapshot, so the records of a block that fails its checksum need other evidence.
"""

from collections.abc import Sequence

from snapshot_io._codecs.checksum import checksum
from snapshot_io._errors import CorruptSnapshotError, IncompleteSnapshotError, Malformed
from snapshot_io._formats.tensorflow.cursors import FileCursor
from snapshot_io._formats.tensorflow.records import Framing, check_records, checksums_before_damage
from snapshot_io._formats.tensorflow.streams import DataFile, SeekPoint, Stream, open_stream
from snapshot_io._lazy import cached_property
from snapshot_io._limits import MIB
from snapshot_io._proto.snapshot_pb2 import Shard
from snapshot_io._storage.base import Storage


class FoundShard:
    """The file of `size` bytes that lies where the manifest lists `shard`. `offsets` are its blocks' listed bounds."""

    def __init__(self, storage: Storage, shard: Shard, offsets: Sequence[int], compression: str, size: int) -> None:
        self._storage = storage
        self._shard = shard
        self._offsets = offsets
        self._compression = compression
        self._size = size

    def shift_of(self, block: int) -> int | None:
        """How far from its listed place a block lies intact, or None if it is nowhere."""
        return self._shifts[block]

    def owns_records_of(self, block: int) -> bool:
        """Whether the whole records in a block that fails its checksum can be taken for the snapshot's."""
        if self._holds_other_data:
            return False
        # Another version of the data may start with the same blocks, so those before a cut show nothing about it.
        if block < self._last_intact_block:
            return True
        if self._size != self._shard.stored_bytes:
            return False
        if self._last_intact_block >= 0:
            return True
        # Uncompressed shards of unrelated data often have one size. Compressed ones have it only by chance.
        if self._compression != "none":
            return True
        return self._shard.block_crc32c[block] in checksums_before_damage(self._stored(block, 0))

    def stream_of(self, block: int, num_elements: int | None = None) -> Stream:
        start, stop = self._offsets[block : block + 2]
        file = DataFile(self._shard.name, min(stop, self._size), num_elements)
        compression = "raw" if self._compression in ("gzip", "zlib") else self._compression
        return open_stream(self._storage, file, compression, SeekPoint(0, start), seekable=True)

    def _stored(self, block: int, shift: int) -> bytes:
        start, stop = (offset + shift for offset in self._offsets[block : block + 2])
        if start < 0 or stop > self._size:
            return b""
        with self._storage.open(self._shard.name) as file:
            return bytes(file.read(start, stop - start))

    @cached_property
    def _shifts(self) -> list[int | None]:
        # Bytes that were lost or added in one place move all the later blocks by the same distance.
        candidates = dict.fromkeys([0, self._size - self._shard.stored_bytes])
        return [
            next((shift for shift in candidates if checksum(self._stored(block, shift)) == crc), None)
            for block, crc in enumerate(self._shard.block_crc32c)
        ]

    @cached_property
    def _last_intact_block(self) -> int:
        return max((block for block, shift in enumerate(self._shifts) if shift is not None), default=-1)

    @cached_property
    def _holds_other_data(self) -> bool:
        """Damage breaks records. If the file or a failing block has no broken one, it was written that way."""
        if _is_sound(open_stream(self._storage, DataFile(self._shard.name, self._size), self._compression)):
            return True
        failing = (block for block, shift in enumerate(self._shifts) if shift is None)
        return any(self._offsets[block + 1] <= self._size and _is_sound(self.stream_of(block)) for block in failing)


def _is_sound(stream: Stream) -> bool:
    """Whether a stream is nothing but whole records, of whatever elements."""
    cursor = FileCursor(stream, Framing(checksummed=True, records_per_element=1))
    try:
        while True:
            cursor.fill(MIB)
            if (piece := cursor.take(2**62)) is None:
                return True
            check_records(piece.data, piece.bounds)
    except (Malformed, CorruptSnapshotError, IncompleteSnapshotError):
        return False
