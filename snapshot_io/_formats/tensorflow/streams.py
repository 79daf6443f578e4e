"""A data file's bytes after decompression, read piece by piece, and for a scan decompressed ahead on other threads."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from snapshot_io._base.errors import Malformed, SnapshotError, corrupt, incomplete
from snapshot_io._base.limits import KIB, MIB
from snapshot_io._base.profiling import timed
from snapshot_io._base.threads import TaskQueue, in_background, run_ahead
from snapshot_io._codecs import deflate, snappy
from snapshot_io._formats.tensorflow.records import Data
from snapshot_io._storage.base import Storage

COMPRESSIONS = ("none", "gzip", "zlib", "snappy")
# Left free before decompressed blocks, for the start of the element that the blocks before them cut in two.
_ROOM_BYTES = 256 * KIB
# The inflating thread sets the pace, so it has enough to go on with while the reader puts a large batch together.
_INFLATED_BYTES, _INFLATED_AHEAD = MIB, 6


def wrapper_for(compression: str) -> deflate.Wrapper | None:
    return deflate.Wrapper(compression) if compression in ("gzip", "zlib") else None


def compress(records: bytes, compression: str, level: int) -> bytes:
    if compression == "none":
        return records
    return snappy.compress_framed(records) if compression == "snappy" else deflate.compress_block(records, level)


def decompress(stored: bytes, compression: str, size: int) -> bytes | memoryview:
    if compression == "none":
        return bytes(stored)
    return snappy.decompress_framed(stored) if compression == "snappy" else deflate.decompress_block(stored, size)


class DataFile(NamedTuple):
    """A file of records, with its number of elements if that is known. Its repr is hashed into fingerprints."""

    name: str
    size: int
    num_elements: int | None = None


class SeekPoint(NamedTuple):
    """A point from which a stream can be read, with the inflater's state there if it needs one."""

    plain_offset: int
    stored_offset: int
    inflater: Any = None


def _read_stored(storage: Storage, name: str, offset: int, size: int) -> Any:
    with storage.open(name) as file:
        data = file.read(offset, size)
    if len(data) < size:
        raise incomplete(storage.describe(name), f"has been cut at offset {offset + len(data)} since it was opened")
    return data


class ReadAhead(NamedTuple):
    """The way that some streams fetch their files: each keeps `depth` pieces under way in the queue."""

    queue: TaskQueue
    piece_bytes: int
    depth: int


class _Prefetcher:
    """A reader of a file from `start` on, for reads that mostly follow each other."""

    def __init__(self, read: Callable[[int, int], Any], start: int, stop: int, ahead: ReadAhead) -> None:
        queue, step, depth = ahead
        self._read = read
        self._upcoming = (queue.submit(partial(read, at, min(step, stop - at))) for at in range(start, stop, step))
        self._queued = deque(islice(self._upcoming, depth))
        self._start, self._held = start, memoryview(b"")

    def read(self, offset: int, size: int) -> Any:
        if offset < self._start:
            return self._read(offset, size)
        passed = min(offset - self._start, len(self._held))
        self._start, self._held = self._start + passed, self._held[passed:]
        pieces, stop = [self._held] if self._held else [], self._start + len(self._held)
        while stop < offset + size:
            self._queued += islice(self._upcoming, 1)
            pieces.append(self._queued.popleft().result())
            stop += len(pieces[-1])
        self._held = memoryview(pieces[0] if len(pieces) == 1 else b"".join(pieces))
        return self._held[offset - self._start :][:size]


class FileStream(ABC):
    """A data file's bytes after decompression. `plain_offset` counts those that `read` has given."""

    def __init__(self, storage: Storage, file: DataFile, point: SeekPoint) -> None:
        self._storage = storage
        self.file = file
        self.plain_offset, self._stored_offset = point.plain_offset, point.stored_offset
        self._input = memoryview(b"")  # Read from the file, up to `_stored_offset`, and not yet used.
        self._read_stored: Callable[[int, int], Any] = partial(_read_stored, storage, file.name)

    def fetching(self, ahead: ReadAhead | None) -> "FileStream":
        """The same stream, which from now on fetches in that way."""
        if ahead is not None:
            self._read_stored = _Prefetcher(self._read_stored, self._stored_offset, self.file.size, ahead).read
        return self

    def read(self, size: int) -> Any:
        """About `size` bytes: at least one, unless the file has ended."""
        try:
            data = self._read(size)
        except Malformed as error:
            raise corrupt(self.where, self._stored_offset - len(self._input), error) from None
        self.plain_offset += len(data)
        return data

    @abstractmethod
    def _read(self, size: int) -> Any: ...

    def join(self, pieces: list[Any]) -> Data:
        """Some bytes that `read` has given, in their order, as one."""
        return b"".join(pieces)

    def seek_point(self) -> SeekPoint | None:
        """A point from which another stream can go on, if this is one."""
        return SeekPoint(self.plain_offset, self._stored_offset - len(self._input))

    def step_back(self, size: int) -> bool:
        """Go back by `size` bytes, if reading them again is cheaper than joining them to what follows."""
        return False

    def skip_damage(self) -> bool:
        """After an error, move to where reading can go on, if there is such a place."""
        return False

    def park(self) -> None:  # noqa: B027
        """Give up what memory can be had again from the file."""

    @property
    def where(self) -> str:
        return self._storage.describe(self.file.name)

    def located(self, error: Malformed, plain_offset: int) -> SnapshotError:
        reason = error if isinstance(self, _Plain) else f"{error} (the offset counts bytes after decompression)"
        return corrupt(self.where, plain_offset + error.offset, reason)

    def cut_off(self, inside: str) -> SnapshotError:
        return incomplete(self.where, f"ends at offset {self.file.size}, in the middle of {inside}")

    def can_hold(self, plain_end: int) -> bool:
        return True

    def is_whole_multiple_of(self, stride: int) -> bool:
        """Whether the bytes after decompression are known to come to a multiple of `stride`."""
        return False

    def _fetch(self, size: int) -> Any:
        size = min(size, self.file.size - self._stored_offset)
        if size <= 0:
            return b""
        data = self._read_stored(self._stored_offset, size)
        self._stored_offset += size
        return data


class _Plain(FileStream):
    """The stream of an uncompressed file."""

    def _read(self, size: int) -> Any:
        return self._fetch(size)

    def step_back(self, size: int) -> bool:
        if self._storage.parallel_reads > 1 or size > 256 * KIB:
            return False
        self.plain_offset = self._stored_offset = self._stored_offset - size
        return True

    def can_hold(self, plain_end: int) -> bool:
        return plain_end <= self.file.size

    def is_whole_multiple_of(self, stride: int) -> bool:
        return self.file.size % stride == 0


class _Deflate(FileStream):
    """The stream of a gzip, zlib or raw deflate file."""

    def __init__(self, storage: Storage, file: DataFile, point: SeekPoint, wrapping: str, seekable: bool) -> None:
        super().__init__(storage, file, point)
        self._wrapping = wrapping
        self._seekable = seekable
        self._inflater = point.inflater.copy() if point.inflater else deflate.inflater(wrapping, seekable)

    def _read(self, size: int) -> bytes:
        while True:
            if not self._input:
                # There is a seek point wherever a piece of input ends, so a stream that gives those takes small ones.
                self._input = memoryview(self._fetch(max(size // 4 if self._seekable else size, KIB)))
            if self._inflater.eof:
                if not self._input:
                    return b""
                if self._wrapping != "gzip":
                    raise Malformed("there are bytes after the end of the compressed stream")
                self._inflater = deflate.inflater(self._wrapping, self._seekable)
            exhausted = not self._input
            if data := self._inflate(size):
                return data
            if exhausted and not self._inflater.eof:
                # A writer that never got an element may leave a file with nothing in it.
                if not self.file.size or self._wrapping == "raw":
                    return b""
                raise self.cut_off("its compressed stream")

    @timed("codec", lambda result, *arguments: len(result))
    def _inflate(self, size: int) -> bytes:
        try:
            data: bytes = self._inflater.decompress(self._input, size)
        except deflate.ERRORS as error:
            raise Malformed(f"the compressed stream can't be decoded soon after there ({error})") from None
        self._input = memoryview(self._inflater.unused_data if self._inflater.eof else self._inflater.unconsumed_tail)
        return data

    def seek_point(self) -> SeekPoint | None:
        # A copy would keep the unused input alive.
        if not self._seekable or self._input or self._inflater.eof:
            return None
        return SeekPoint(self.plain_offset, self._stored_offset, self._inflater.copy())


class _Snappy(FileStream):
    """The stream of a file of snappy blocks."""

    def __init__(self, storage: Storage, file: DataFile, point: SeekPoint) -> None:
        super().__init__(storage, file, point)
        # The block at the head of the input, once decompressed, and how much of it has been given.
        self._block: memoryview | None = None
        self._given = 0

    def _block_end(self, read_ahead: int) -> int:
        self._top_up(snappy.LENGTH_BYTES, read_ahead)
        end = snappy.LENGTH_BYTES + int.from_bytes(self._input[: snappy.LENGTH_BYTES], "big")
        self._top_up(end, read_ahead)
        return end

    def _top_up(self, size: int, read_ahead: int) -> None:
        lacking = size - len(self._input)
        if lacking > self.file.size - self._stored_offset:
            raise self.cut_off(f"the snappy block at offset {self._stored_offset - len(self._input)}")
        if lacking > 0:
            self._input = memoryview(b"".join([self._input, self._fetch(max(lacking, read_ahead))]))

    def _read(self, size: int) -> Any:
        while self._input or self._stored_offset < self.file.size:
            end = self._block_end(size)
            if self._block is None:
                self._block = snappy.decompress_raw(self._input[snappy.LENGTH_BYTES : end])
            data = self._block[self._given : self._given + size]
            self._given += len(data)
            if self._given == len(self._block):
                self._input, self._block, self._given = self._input[end:], None, 0
            if data:
                return data
        return b""

    def seek_point(self) -> SeekPoint | None:
        return None if self._given else super().seek_point()

    def skip_damage(self) -> bool:
        try:
            end = self._block_end(0)
        except SnapshotError:
            return False
        self._input, self._block, self._given = self._input[end:], None, 0
        return end > snappy.LENGTH_BYTES

    def park(self) -> None:
        self._stored_offset -= len(self._input)
        self._input, self._block = memoryview(b""), None


def open_stream(
    storage: Storage, file: DataFile, compression: str, point: SeekPoint | None = None, seekable: bool = False
) -> FileStream:
    point = point or SeekPoint(0, 0)
    if compression in ("none", "snappy"):
        return (_Plain if compression == "none" else _Snappy)(storage, file, point)
    return _Deflate(storage, file, point, compression, seekable)


class StreamAhead(FileStream):
    """A stream that threads decompress ahead, until `close`. `read` gives pieces of its own choice of size."""

    _pieces: Generator[Any, None, None]
    has_ended = False

    def read(self, size: int) -> Any:
        data = super().read(size)
        self.has_ended = not len(data)
        return data

    def _read(self, size: int) -> Any:
        return next(self._pieces, b"")

    def close(self) -> None:
        self._pieces.close()


class _DeflateAhead(StreamAhead):
    """A deflate stream that is read ahead. Only one thread can inflate it, so that thread does nothing else."""

    def __init__(self, storage: Storage, file: DataFile, wrapping: str, ahead: ReadAhead) -> None:
        super().__init__(storage, file, SeekPoint(0, 0))
        stream = open_stream(storage, file, wrapping).fetching(ahead)
        self._pieces = in_background(_pieces_of(stream), threads=2, ahead=_INFLATED_AHEAD)


def _pieces_of(stream: FileStream) -> Generator[bytes, None, None]:
    while piece := stream.read(_INFLATED_BYTES):
        yield piece


@dataclass(frozen=True)
class _SnappyTask:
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
    """A snappy stream that is read ahead. Its blocks don't depend on each other, so several threads decompress them."""

    def __init__(self, storage: Storage, file: DataFile, threads: int, ahead: ReadAhead) -> None:
        super().__init__(storage, file, SeekPoint(0, 0))
        # A thread of its own for reading pays only where a read is a round trip.
        self.fetching(ahead if storage.parallel_reads > 1 else None)
        self._pieces = run_ahead(self._tasks(), threads, lambda task: task.size)
        self._buffer = self._latest = memoryview(b"")

    def _tasks(self) -> Generator[_SnappyTask, None, None]:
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
            yield _SnappyTask(blocks, size, self.where, start)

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


def open_ahead(storage: Storage, file: DataFile, compression: str, threads: int, ahead: ReadAhead) -> StreamAhead:
    if compression == "snappy":
        return _SnappyAhead(storage, file, threads, ahead)
    return _DeflateAhead(storage, file, compression, ahead)
