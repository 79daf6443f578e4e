"""Streams: bytes cut into pages, so that any range can be checked and decoded without the rest."""

import struct
from collections.abc import Sequence
from itertools import accumulate, islice, pairwise
from typing import Any

from snapshot_io._codecs import zstd
from snapshot_io._codecs.checksum import checksum, running_checksums
from snapshot_io._errors import Malformed
from snapshot_io._limits import KIB, MAX_PAGE_BYTES
from snapshot_io._proto.snapshot_pb2 import Stream
from snapshot_io._storage.base import InputFile

_MIN_RAW_PAGE_BYTES = KIB
_MAX_RAW_PAGE_BYTES = 8 * KIB
_PAGE_BYTES = 128 * KIB
# One value needs a page of every plane, so theirs are smaller.
_PLANE_PAGE_BYTES = 32 * KIB
_MIN_COMPRESSED_BYTES = 32
# A smaller saving isn't worth decoding for.
WORTHWHILE = 0.97
# A plane is a fraction of its tensor, so it has to save more.
WORTHWHILE_IN_PLANE = 0.85


def raw_page_bytes_for(block_bytes: int) -> int:
    """A read of part of a block wastes about a page of each stream, so the pages of a small block are small too."""
    return min(max(block_bytes // 32 // KIB * KIB, _MIN_RAW_PAGE_BYTES), _MAX_RAW_PAGE_BYTES)


def _pages(data: memoryview, page_bytes: int) -> list[memoryview]:
    return [data[at : at + page_bytes] for at in range(0, len(data), page_bytes)]


def _compress_each(page_lists: dict[int, list[memoryview]], levels: Sequence[Any]) -> dict[int, list[bytes]]:
    """The pages of several streams, by stream number, in one call for each level."""
    compressed: dict[int, list[bytes]] = {}
    for level in {levels[number] for number in page_lists}:
        own = {number: pages for number, pages in page_lists.items() if levels[number] == level}
        frames = iter(zstd.compress_pages([page for pages in own.values() for page in pages], level))
        compressed |= {number: list(islice(frames, len(pages))) for number, pages in own.items()}
    return compressed


def encode_streams(
    streams: Sequence[memoryview],
    levels: Sequence[int | None],
    doubtful: Sequence[bool],
    are_planes: bool,
    raw_page_bytes: int,
) -> list[tuple[Stream, Any]]:
    """Each stream's description and stored bytes. It stays raw if its level is None or if it doesn't shrink.

    Of a doubtful stream a few pages are tried first, which spares compressing all of a column of JPEGs.
    """
    page_bytes, worthwhile = (_PLANE_PAGE_BYTES, WORTHWHILE_IN_PLANE) if are_planes else (_PAGE_BYTES, WORTHWHILE)
    paged = {
        number: _pages(data, page_bytes)
        for number, data in enumerate(streams)
        if levels[number] is not None and len(data) >= _MIN_COMPRESSED_BYTES
    }
    trials = {number: pages[::8] for number, pages in paged.items() if doubtful[number] and len(pages) > 2}
    for number, frames in _compress_each(trials, levels).items():
        if all(len(frame) >= worthwhile * len(page) for page, frame in zip(trials[number], frames, strict=True)):
            del paged[number]
    compressed = {
        number: frames
        for number, frames in _compress_each(paged, levels).items()
        if sum(map(len, frames)) < worthwhile * len(streams[number])
    }
    return [_describe(data, compressed.get(number), page_bytes, raw_page_bytes) for number, data in enumerate(streams)]


def _describe(data: memoryview, frames: list[bytes] | None, page_bytes: int, raw_page_bytes: int) -> tuple[Stream, Any]:
    pages: list[Any]
    stored: Any
    if frames is None:
        stream = Stream(codec=Stream.RAW, page_bytes=raw_page_bytes)
        pages, stored = _pages(data, raw_page_bytes), data
    else:
        stream = Stream(codec=Stream.ZSTD, page_bytes=page_bytes, stored_page_bytes=map(len, frames))
        pages, stored = frames, b"".join(frames)
    stream.running_crc32c = struct.pack(f"<{len(pages)}I", *running_checksums(pages))
    return stream, stored


class StoredStream:
    """A stream of `size` bytes whose stored form starts at `offset` in a file."""

    __slots__ = ("_bounds", "_checksums", "_size", "end", "is_raw", "page_bytes")

    def __init__(self, stream: Stream, size: int, offset: int) -> None:
        self._size = size
        self.page_bytes = page_bytes = stream.page_bytes
        self.is_raw = stream.codec == Stream.RAW
        if not 0 < page_bytes <= MAX_PAGE_BYTES or stream.codec not in (Stream.RAW, Stream.ZSTD):
            raise Malformed("a stream has an unknown codec or an impossible page size")
        pages, packed = -(-size // page_bytes), stream.running_crc32c
        if len(packed) != 4 * pages or not (self.is_raw or len(stream.stored_page_bytes) == pages):
            raise Malformed(f"a stream's pages don't make up its {size} bytes")
        self._checksums = memoryview(bytes(4) + packed).cast("I")
        if self.is_raw:
            self._bounds: Any = range(offset, offset + (pages + 1) * page_bytes, page_bytes)
            self.end = offset + size
        else:
            self._bounds = list(accumulate(stream.stored_page_bytes, initial=offset))
            self.end = self._bounds[-1]

    def stored_range(self, start: int, stop: int) -> tuple[int, int]:
        """The offset and size in the file of the pages that hold bytes [start, stop)."""
        offset = self._bounds[start // self.page_bytes]
        return offset, min(self._bounds[-(-stop // self.page_bytes)], self.end) - offset

    def fetch(self, file: InputFile, start: int, stop: int) -> Any:
        """The stored bytes of the pages that hold bytes [start, stop), of which there is at least one, checked."""
        first, last = start // self.page_bytes, -(-stop // self.page_bytes)
        offset, end = self._bounds[first], self._bounds[last]
        size = (end if end < self.end else self.end) - offset
        stored = file.read(offset, size)
        if len(stored) != size:
            raise Malformed("the file ends inside a block", offset + len(stored))
        if checksum(stored, self._checksums[first]) != self._checksums[last]:
            raise Malformed(f"the checksum of the {size} bytes there is wrong", offset)
        return stored

    def read(self, file: InputFile, start: int, stop: int) -> memoryview:
        """Bytes [start, stop), of which there is at least one."""
        if not self.is_raw:
            return read_streams(file, [(self, start, stop)])[0]
        skipped = start % self.page_bytes
        return memoryview(self.fetch(file, start, stop))[skipped : skipped + stop - start]

    def frames(self, file: InputFile, start: int, stop: int) -> tuple[list[memoryview], list[int]]:
        """The compressed pages that hold bytes [start, stop), and their sizes once decompressed."""
        first, last = start // self.page_bytes, -(-stop // self.page_bytes)
        stored, offset = memoryview(self.fetch(file, start, stop)), self._bounds[first]
        sizes = [self.page_bytes] * (last - first)
        sizes[-1] = min(self.page_bytes, self._size - (last - 1) * self.page_bytes)
        return [stored[a - offset : b - offset] for a, b in pairwise(self._bounds[first : last + 1])], sizes


Request = tuple[StoredStream, int, int]


def read_streams(file: InputFile, requests: Sequence[Request]) -> list[memoryview]:
    """A range of each of some streams, decompressed in one go. A view is writable only if nothing else shares it."""
    frames, sizes, counts = [], [], []
    for stream, start, stop in requests:
        own_frames, own_sizes = ([], []) if stream.is_raw else stream.frames(file, start, stop)
        frames += own_frames
        sizes += own_sizes
        counts.append(len(own_frames))
    pages = iter(zstd.decompress_pages(frames, sizes) if frames else ())
    results = []
    for (stream, start, stop), count in zip(requests, counts, strict=True):
        if stream.is_raw:
            results.append(stream.read(file, start, stop))
            continue
        own = list(islice(pages, count))
        if past := stop % stream.page_bytes:
            own[-1] = memoryview(own[-1])[:past]
        own[0] = memoryview(own[0])[start % stream.page_bytes :]
        results.append(memoryview(bytearray().join(own)))
    return results
