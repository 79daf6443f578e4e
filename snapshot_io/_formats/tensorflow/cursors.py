"""Reading files from their start and cutting them into whole elements, one shard or several in turn."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from snapshot_io._errors import Malformed, SnapshotError, corrupt, incomplete
from snapshot_io._formats.tensorflow.decoding import Decoder
from snapshot_io._formats.tensorflow.records import Data, Framing
from snapshot_io._formats.tensorflow.streams import DataFile, Stream
from snapshot_io._limits import KIB, MIB
from snapshot_io._round_robin import phases, positions_in_phase
from snapshot_io._types.columns import Chunk, join_chunks
from snapshot_io._types.dtypes import INT64, Array

# All the shards that are read in turn share this much buffer.
_BUFFER_BYTES = 16 * MIB
_MIN_SHARE_BYTES = 2 * KIB
_PARK_BELOW_BYTES = 64 * KIB


class Piece(NamedTuple):
    """Whole elements, not yet checked. `data` starts at `plain_offset` in its stream."""

    data: Data
    bounds: Array
    plain_offset: int
    located: Callable[[Malformed, int], SnapshotError]

    def decode(self, decoder: Decoder, columns: Sequence[int]) -> Chunk:
        try:
            return decoder.decode(self.data, self.bounds, columns)
        except Malformed as error:
            raise self.located(error, self.plain_offset) from None


class FileCursor:
    def __init__(
        self,
        stream: Stream,
        framing: Framing,
        after_read: Callable[[Stream], object] | None = None,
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


def check_file_count(stream: Stream, found: int) -> None:
    size, expected = stream.file.size, stream.file.num_elements
    if expected is not None and found < expected:
        raise incomplete(stream.where, f"ends at offset {size} after {found} elements, but should hold {expected}")
    if expected is not None and found > expected:
        raise corrupt(stream.where, size, f"it holds {found} elements, but should hold {expected}")


class ShardCursor:
    """The files of one shard, one after another."""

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


def decode_rounds(pieces: list[Piece], rounds: int, decoder: Decoder, columns: Sequence[int]) -> Chunk:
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
