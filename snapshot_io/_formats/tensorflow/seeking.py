"""Random access to files that TensorFlow wrote, which have no index: one is built in memory by reading them through."""

import bisect
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from snapshot_io._formats.tensorflow.cursors import FileCursor, Piece
from snapshot_io._formats.tensorflow.decoding import Decoder
from snapshot_io._formats.tensorflow.streams import DataFile, SeekPoint, Stream, open_stream
from snapshot_io._limits import KIB, MIB
from snapshot_io._storage.base import Storage
from snapshot_io._types.dtypes import INT64, Array
from snapshot_io._types.schema import Schema

# Shuffles go by these blocks, so their size must stay the same in every release.
_BLOCK_BYTES = 256 * KIB
# A saved deflate state takes about 40 KiB.
_MAX_INFLATERS = 2048
_MIN_POINT_SPACING = 64 * KIB


class FileIndex(NamedTuple):
    """For each block, and then for the end: the number of its first element, and its offset after decompression."""

    first_elements: Array
    plain_offsets: Array
    schema: Schema | None  # The narrowest that fits the file's elements, where the snapshot stores none.


class Seeker:
    """Reads any range of the files' decompressed bytes, and remembers places from which it can start again."""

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

    def _remember(self, stream: Stream) -> SeekPoint | None:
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

    def read(self, file: DataFile, start: int, stop: int) -> tuple[bytes, Stream]:
        stream = open_stream(self._storage, file, self._compression, self._nearest(file, start), seekable=True)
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
        self, file: DataFile, decoder: Decoder, find_shapes: bool, watch: Callable[[Piece], object] | None
    ) -> FileIndex:
        stream = open_stream(self._storage, file, self._compression)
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
