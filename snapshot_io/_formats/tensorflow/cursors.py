"""Cursors, which cut TensorFlow's own files into whole elements, and the index that gives random access to them."""

import bisect
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from snapshot_io._base.errors import Malformed, SnapshotError, corrupt, incomplete
from snapshot_io._base.limits import KIB, MIB
from snapshot_io._base.round_robin import phases, positions_in_phase
from snapshot_io._base.threads import CLOSING_SECONDS, TaskQueue
from snapshot_io._columns.columns import Chunk, join_chunks
from snapshot_io._columns.dtypes import INT64, Array
from snapshot_io._formats.tensorflow.decoding import RecordDecoder
from snapshot_io._formats.tensorflow.records import Data, Framing
from snapshot_io._formats.tensorflow.streams import DataFile, FileStream, ReadAhead, SeekPoint, open_stream
from snapshot_io._schema.schema import Schema
from snapshot_io._storage.base import Storage

# All the shards that are read in turn share this much buffer.
_BUFFER_BYTES = 16 * MIB
_MAX_READS = 32
_MIN_SHARE_BYTES = 2 * KIB
_PARK_BELOW_BYTES = 64 * KIB
# Shuffles go by these blocks, so their size must stay the same in every release.
_BLOCK_BYTES = 256 * KIB
# A saved deflate state takes about 40 KiB.
_MAX_INFLATERS = 2048
_MIN_POINT_SPACING = 64 * KIB


class Piece(NamedTuple):
    """Whole elements, not yet checked. `data` starts at `plain_offset` in its stream."""

    data: Data
    bounds: Array
    plain_offset: int
    located: Callable[[Malformed, int], SnapshotError]

    def decode(self, decoder: RecordDecoder, columns: Sequence[int]) -> Chunk:
        try:
            return decoder.decode(self.data, self.bounds, columns)
        except Malformed as error:
            raise self.located(error, self.plain_offset) from None


class FileCursor:
    """A reader of one file that gives whole elements, some at a time."""

    def __init__(
        self,
        stream: FileStream,
        framing: Framing,
        after_read: Callable[[FileStream], object] | None = None,
        after_take: Callable[[Piece], object] | None = None,
    ) -> None:
        self._after_read = after_read
        self._after_take = after_take
        self.stream = stream
        self.taken = 0
        self._framing = framing
        self._data: Data = b""
        self._bounds = np.zeros(1, INT64)  # Of the whole records in `_data` that haven't been taken.
        self._ended = False

    @property
    def available(self) -> int:
        return (len(self._bounds) - 1) // self._framing.records_per_element

    def fill(self, size: int) -> None:
        """Hold about `size` bytes, unless half of that is there already."""
        if 2 * (len(self._data) - self._bounds[0]) < size:
            self._extend(size * 3 // 4, size)

    def _extend(self, least: int, size: int) -> None:
        pieces = [memoryview(self._data)[self._bounds[0] :]]
        if not self._ended and self.stream.step_back(len(pieces[0])):
            pieces = [memoryview(b"")]
        held = len(pieces[0])
        while held < least and not self._ended:
            pieces.append(self.stream.read(min(size - held, 64 * MIB)))
            held += len(pieces[-1])
            self._ended = not len(pieces[-1])
            if self._after_read is not None:
                self._after_read(self.stream)
        self._data = self.stream.join([piece for piece in pieces if len(piece)])
        self._bounds = self._framing.find_records(self._data)

    def take(self, most: int) -> Piece | None:
        """From one to `most` elements, or None at a proper end of the file."""
        while not self.available:
            if not self._read_on():
                return None
        count = min(most, self.available)
        cut = count * self._framing.records_per_element
        bounds, self._bounds = self._bounds[: cut + 1], self._bounds[cut:]
        self.taken += count
        piece = Piece(self._data, bounds, self.stream.plain_offset - len(self._data), self.stream.located)
        if self._after_take is not None:
            self._after_take(piece)
        return piece

    def park(self) -> None:
        start = self._bounds[0]
        self._data, self._bounds = self._data[start:], self._bounds - start
        self.stream.park()

    def _read_on(self) -> bool:
        stream, start = self.stream, int(self._bounds[0])
        origin, held = stream.plain_offset - len(self._data), len(self._data) - start
        try:
            end = self._framing.end_of_record(self._data, int(self._bounds[-1]))
        except Malformed as error:
            raise stream.located(error, origin) from None
        if held and (self._ended or not stream.can_hold(origin + end)):
            raise stream.cut_off(f"element {self.taken} of the file")
        if self._ended:
            check_file_count(stream, self.taken)
            return False
        self._extend(end - start, max(end - start, held + held // 4))
        return True


def check_file_count(stream: FileStream, found: int) -> None:
    size, expected = stream.file.size, stream.file.num_elements
    if expected is not None and found < expected:
        raise incomplete(stream.where, f"ends at offset {size} after {found} elements, but should hold {expected}")
    if expected is not None and found > expected:
        raise corrupt(stream.where, size, f"it holds {found} elements, but should hold {expected}")


class ShardCursor:
    """A cursor over the files of one shard, one after another."""

    def __init__(self, files: Sequence[DataFile], open_cursor: Callable[[DataFile], FileCursor]) -> None:
        self.taken = 0
        self._cursors = map(open_cursor, files)
        self.cursor = next(self._cursors, None)

    def take(self, most: int) -> Piece | None:
        while self.cursor is not None:
            before = self.cursor.taken
            if (piece := self.cursor.take(most)) is not None:
                self.taken += self.cursor.taken - before
                return piece
            self.cursor = next(self._cursors, None)
        return None


def share_of_buffer(num_shards: int, task_bytes: int) -> int:
    return max(_MIN_SHARE_BYTES, min(task_bytes, _BUFFER_BYTES // max(1, num_shards)))


@contextmanager
def reading_ahead(storage: Storage, num_streams: int) -> Iterator[ReadAhead]:
    """For streams that are read side by side, from start to end."""
    piece_bytes = share_of_buffer(num_streams, storage.task_bytes)
    depth = max(1, min(storage.parallel_reads, 2 * _BUFFER_BYTES // (piece_bytes * max(1, num_streams))))
    queue = TaskQueue(min(depth * num_streams, _MAX_READS), only_reads=True)
    try:
        yield ReadAhead(queue, piece_bytes, depth)
    finally:
        queue.close(CLOSING_SECONDS)


def deal_back(shards: Sequence[ShardCursor], task_bytes: int) -> Iterator[tuple[list[Piece], int]]:
    """Pieces and a number of rounds: each piece holds that many elements, and the pieces take turns."""
    share = share_of_buffer(len(shards), task_bytes)

    def ready(shard: ShardCursor) -> int:
        if shard.cursor is None:
            return 0
        shard.cursor.fill(share)
        if share < _PARK_BELOW_BYTES:
            shard.cursor.park()
        # Only taking an element shows whether a shard has ended.
        return max(1, shard.cursor.available)

    for active, rounds in phases(shards, ready):
        crowded = share < _PARK_BELOW_BYTES
        pieces, size = [], 0
        for shard in active:
            if (piece := shard.take(rounds)) is None:
                continue
            pieces.append(piece)
            size += piece.bounds[-1] - piece.bounds[0]
            if shard.cursor is not None and (crowded or len(piece.data) > 2 * share):
                shard.cursor.park()
            # One round of large elements from many shards may not fit in memory.
            if rounds == 1 and size >= task_bytes:
                yield pieces, 1
                pieces, size = [], 0
        if pieces:
            yield pieces, rounds
        share = share_of_buffer(len(active), task_bytes)


def decode_rounds(pieces: list[Piece], rounds: int, decoder: RecordDecoder, columns: Sequence[int]) -> Chunk:
    if len(pieces) == 1:
        return pieces[0].decode(decoder, columns)
    data = b"".join([memoryview(piece.data)[piece.bounds[0] : piece.bounds[-1]] for piece in pieces])
    sizes = np.diff(np.stack([piece.bounds for piece in pieces]), axis=1)
    try:
        chunk = decoder.decode(data, np.concatenate([[0], np.cumsum(sizes)]), columns)
    except Malformed:
        # One by one, so that the error names the file.
        chunk = join_chunks([piece.decode(decoder, columns) for piece in pieces])
    return interleave(chunk, len(pieces))


def interleave(chunk: Chunk, num_shards: int) -> Chunk:
    """From equal parts of several shards, one after another, to their elements in turn."""
    if num_shards in (1, chunk.size):
        return chunk
    starts = np.arange(0, chunk.size, chunk.size // num_shards)
    return chunk.take(positions_in_phase(np.arange(chunk.size), starts))


class FileIndex(NamedTuple):
    """A file's index: the first element and the decompressed offset of each block, and then of the file's end."""

    first_elements: Array
    plain_offsets: Array
    schema: Schema | None  # The narrowest that fits the file's elements, where the snapshot stores none.


class Seeker:
    """A reader of any range of the files' decompressed bytes, which remembers points to start again from."""

    def __init__(self, storage: Storage, files: Sequence[DataFile], compression: str) -> None:
        self._storage = storage
        self._files = files
        self._compression = compression
        self._points: dict[str, list[SeekPoint]] = {}
        self._recent: deque[tuple[str, SeekPoint]] = deque(maxlen=32)
        inflates = compression in ("gzip", "zlib")
        self._spacing = max(_MIN_POINT_SPACING, sum(file.size for file in files) // _MAX_INFLATERS if inflates else 0)

    def __reduce__(self) -> tuple[object, ...]:
        return Seeker, (self._storage, self._files, self._compression)

    def _remember(self, stream: FileStream) -> SeekPoint | None:
        point = None if self._compression == "none" else stream.seek_point()
        if point is not None:
            points = self._points.setdefault(stream.file.name, [SeekPoint(0, 0)])
            if point.stored_offset >= points[-1].stored_offset + self._spacing:
                bisect.insort(points, point, key=lambda known: known.plain_offset)
        return point

    def _nearest(self, file: DataFile, offset: int) -> SeekPoint:
        if self._compression == "none":
            return SeekPoint(offset, offset)
        points = self._points.get(file.name, [SeekPoint(0, 0)])
        known = [points[bisect.bisect_right(points, offset, key=lambda point: point.plain_offset) - 1]]
        known += [point for name, point in self._recent.copy() if name == file.name and point.plain_offset <= offset]
        return max(known, key=lambda point: point.plain_offset)

    def read(self, file: DataFile, start: int, stop: int) -> tuple[bytes, FileStream]:
        stream = open_stream(self._storage, file, self._compression, self._nearest(file, start), seekable=True)
        if self._compression != "none" and self._storage.parallel_reads > 1:
            # The stream asks for little at a time. What it needs is seldom more than what that decompresses to.
            stream.fetching(ReadAhead(TaskQueue(0), min(stop - stream.plain_offset + _BLOCK_BYTES, _BUFFER_BYTES), 0))
        pieces, last_point = [], None
        while (offset := stream.plain_offset) < stop:
            data = stream.read(stop - offset if self._compression == "none" else _BLOCK_BYTES)
            if not len(data):
                raise stream.cut_off("elements that it held when it was first read")
            if stream.plain_offset > start:
                pieces.append(data[max(0, start - offset) : stop - offset])
            if (point := self._remember(stream)) is not None and point.plain_offset <= stop:
                last_point = point
        if last_point is not None:
            self._recent.append((file.name, last_point))
        return b"".join(pieces), stream

    def index(
        self, stream: FileStream, decoder: RecordDecoder, find_shapes: bool, watch: Callable[[Piece], object] | None
    ) -> FileIndex:
        cursor, outline = FileCursor(stream, decoder.framing, self._remember, watch), decoder.outline
        firsts, offsets, schema, last_block = [], [], None, -1
        while True:
            cursor.fill(MIB)
            before = cursor.taken
            if (piece := cursor.take(2**62)) is None:
                break
            chunk = piece.decode(decoder, range(len(outline.columns) if find_shapes else 0))
            if find_shapes:
                observed = outline.observed(chunk.columns)
                schema = schema.widened(observed) if schema else observed
            starts = piece.bounds[: -1 : decoder.framing.records_per_element] + piece.plain_offset
            opens_block = np.flatnonzero(np.diff(starts // _BLOCK_BYTES, prepend=last_block))
            firsts += (opens_block + before).tolist()
            offsets += starts[opens_block].tolist()
            last_block = int(starts[-1]) // _BLOCK_BYTES
        return FileIndex(
            np.array([*firsts, cursor.taken], INT64), np.array([*offsets, stream.plain_offset], INT64), schema
        )
