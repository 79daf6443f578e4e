"""Streams: bytes cut into pages, so that any range can be checked and decoded without the rest."""

import struct
from itertools import accumulate, pairwise
from typing import Any

from snapshot_io._codecs import zstd
from snapshot_io._codecs.checksum import checksum, running_checksums
from snapshot_io._errors import Malformed
from snapshot_io._limits import KIB, MAX_PAGE_BYTES
from snapshot_io._proto.snapshot_pb2 import Stream
from snapshot_io._storage.base import InputFile

_RAW_PAGE_BYTES = 8 * KIB
_MIN_COMPRESSED_BYTES = 32
# A smaller saving isn't worth decoding for.
WORTHWHILE = 0.97


def _pages(data: memoryview, page_bytes: int) -> list[memoryview]:
    return [data[at : at + page_bytes] for at in range(0, len(data), page_bytes)]


def _compressed(pages: list[memoryview], level: int) -> list[bytes] | None:
    """The pages compressed, or None if they don't shrink, which for most such data a few of them show."""
    tried: dict[int, bytes] = {}
    for number in range(0, len(pages), 8):
        (tried[number],) = zstd.compress_pages([pages[number]], level)
        if len(tried[number]) < WORTHWHILE * len(pages[number]):
            break
    else:
        return None
    others = iter(zstd.compress_pages([page for number, page in enumerate(pages) if number not in tried], level))
    frames = [tried.get(number) or next(others) for number in range(len(pages))]
    return frames if sum(map(len, frames)) < WORTHWHILE * sum(map(len, pages)) else None


def encode_stream(data: memoryview, level: int | None, page_bytes: int) -> tuple[Stream, Any]:
    """A stream's description and its stored bytes. With a level of None nothing is compressed."""
    frames = None
    if level is not None and len(data) >= _MIN_COMPRESSED_BYTES:
        frames = _compressed(_pages(data, page_bytes), level)
    checksums = running_checksums(frames or _pages(data, _RAW_PAGE_BYTES))
    packed = struct.pack(f"<{len(checksums)}I", *checksums)
    if frames is None:
        return Stream(codec=Stream.RAW, page_bytes=_RAW_PAGE_BYTES, running_crc32c=packed), data
    stream = Stream(codec=Stream.ZSTD, page_bytes=page_bytes, stored_page_bytes=map(len, frames), running_crc32c=packed)
    return stream, b"".join(frames)


class StoredStream:
    """A stream of `size` bytes whose stored form starts at `offset` in a file."""

    __slots__ = ("_bounds", "_checksums", "_page_bytes", "_size", "end", "is_raw")

    def __init__(self, stream: Stream, size: int, offset: int) -> None:
        self._size = size
        self._page_bytes = page_bytes = stream.page_bytes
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
        offset = self._bounds[start // self._page_bytes]
        return offset, min(self._bounds[-(-stop // self._page_bytes)], self.end) - offset

    def read(self, file: InputFile, start: int, stop: int) -> memoryview:
        """Bytes [start, stop), of which there is at least one. The view is writable if nothing else shares it."""
        page_bytes, bounds = self._page_bytes, self._bounds
        first, last = start // page_bytes, -(-stop // page_bytes)
        offset, end = bounds[first], bounds[last]
        size = (end if end < self.end else self.end) - offset
        stored = file.read(offset, size)
        if len(stored) != size:
            raise Malformed("the file ends inside a block", offset + len(stored))
        if checksum(stored, self._checksums[first]) != self._checksums[last]:
            raise Malformed(f"the checksum of the {size} bytes there is wrong", offset)
        data = memoryview(stored)
        skipped = first * page_bytes
        if not self.is_raw:
            frames = [data[a - offset : b - offset] for a, b in pairwise(bounds[first : last + 1])]
            sizes = [page_bytes] * len(frames)
            sizes[-1] = min(page_bytes, self._size - (last - 1) * page_bytes)
            try:
                data = memoryview(zstd.decompress_pages(frames, sizes))
            except Malformed as error:
                raise Malformed(str(error), offset) from None
        return data[start - skipped : stop - skipped]
