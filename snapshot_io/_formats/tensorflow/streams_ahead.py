"""Streams for reading one compressed file through, which other threads decompress ahead of the reader."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from snapshot_io._codecs import snappy
from snapshot_io._errors import Malformed, SnapshotError, corrupt
from snapshot_io._formats.tensorflow.records import Data
from snapshot_io._formats.tensorflow.streams import DataFile, SeekPoint, Stream, open_stream
from snapshot_io._limits import KIB
from snapshot_io._storage.base import Storage
from snapshot_io._threads import in_background, run_ahead

# Left free before decompressed blocks, for the start of the element that the blocks before them cut in two.
_ROOM_BYTES = 256 * KIB


class StreamAhead(Stream):
    """`read` gives pieces of the stream's own choice of size. Its threads run until `close`."""

    _pieces: Generator[Any, None, None]

    def _read(self, size: int) -> Any:
        return next(self._pieces, b"")

    def close(self) -> None:
        self._pieces.close()


class _DeflateAhead(StreamAhead):
    """Only one thread can inflate a stream, so that thread does nothing else."""

    def __init__(self, storage: Storage, file: DataFile, wrapping: str, threads: int) -> None:
        super().__init__(storage, file, SeekPoint(0, 0))
        self._pieces = in_background(self._inflated(open_stream(storage, file, wrapping)), threads)

    def _inflated(self, stream: Stream) -> Iterator[bytes]:
        while piece := stream.read(self._storage.task_bytes):
            yield piece


@dataclass(frozen=True)
class _Blocks:
    """A task that decompresses the raw blocks at `offset` of a file, and leaves room before them."""

    blocks: list[memoryview]
    size: int
    where: str
    offset: int

    def __call__(self) -> memoryview:
        buffer = np.empty(_ROOM_BYTES + self.size, np.uint8).data
        try:
            snappy.decompress_into(self.blocks, buffer[_ROOM_BYTES:])
        except Malformed as error:
            raise _damage(self.where, self.offset, len(self.blocks), error) from None
        return buffer


def _damage(where: str, offset: int, count: int, error: Malformed) -> SnapshotError:
    return corrupt(where, offset, f"in the {count} blocks from there, {error}")


class _SnappyAhead(StreamAhead):
    """Snappy blocks don't depend on each other, so several threads decompress them."""

    def __init__(self, storage: Storage, file: DataFile, threads: int) -> None:
        super().__init__(storage, file, SeekPoint(0, 0))
        # A thread of its own for reading pays only where a read is a round trip.
        tasks = in_background(self._tasks(), threads if storage.parallel_reads > 1 else 1)
        self._pieces = run_ahead(tasks, threads, lambda task: task.size)
        self._buffer = self._latest = memoryview(b"")

    def _tasks(self) -> Iterator[_Blocks]:
        while (start := self._stored_offset) < self.file.size:
            stored = self._fetch(self._storage.task_bytes)
            blocks, used = snappy.whole_blocks(stored)
            if not blocks:
                # TensorFlow gives a tensor that is larger than its buffer a block of its own.
                used = snappy.LENGTH_BYTES + int.from_bytes(stored[: snappy.LENGTH_BYTES], "big")
                if start + used > self.file.size:
                    raise self.cut_off(f"the snappy block at offset {start}")
                self._stored_offset = start
                blocks, _ = snappy.whole_blocks(self._fetch(used))
            self._stored_offset = start + used
            try:
                size = snappy.plain_size(blocks)
            except Malformed as error:
                raise _damage(self.where, start, len(blocks), error) from None
            yield _Blocks(blocks, size, self.where, start)

    def _read(self, size: int) -> Any:
        for buffer in self._pieces:
            self._buffer, self._latest = buffer, buffer[_ROOM_BYTES:]
            if self._latest:
                return self._latest
        return b""

    def join(self, pieces: list[Any]) -> Data:
        start = _ROOM_BYTES - sum(map(len, pieces[:-1]))
        if not pieces or pieces[-1] is not self._latest or start < 0:
            return super().join(pieces)
        self._buffer[start:_ROOM_BYTES] = b"".join(pieces[:-1])
        return self._buffer[start:]


def open_ahead(storage: Storage, file: DataFile, compression: str, threads: int) -> StreamAhead:
    if compression == "snappy":
        return _SnappyAhead(storage, file, threads)
    return _DeflateAhead(storage, file, compression, threads)
