"""Stored streams: bytes cut into pages, so that any range can be checked and decoded without the rest."""

from collections.abc import Sequence
from itertools import accumulate, islice, pairwise
from typing import Any

from snapshot_io._base.errors import Malformed
from snapshot_io._base.limits import MAX_PAGE_BYTES
from snapshot_io._codecs import zstd
from snapshot_io._codecs.checksum import checksum
from snapshot_io._formats.columnar.dictionaries import FindDictionary
from snapshot_io._formats.table import Range
from snapshot_io._kernels.encoding import Array, Encoding
from snapshot_io._kernels.pages import decode_pages
from snapshot_io._proto.snapshot_pb2 import Stream
from snapshot_io._storage.base import InputFile


class StoredStream:
    """A stream of `size` bytes whose stored form starts at `offset` in a file."""

    __slots__ = (
        "_bounds",
        "_checksums",
        "_find",
        "_light",
        "_size",
        "dictionary",
        "end",
        "is_raw",
        "is_zstd",
        "page_bytes",
    )

    def __init__(self, stream: Stream, size: int, offset: int, find: FindDictionary) -> None:
        self._size = size
        self.page_bytes = page_bytes = stream.page_bytes
        self.is_raw = stream.codec == Stream.RAW
        self.is_zstd = stream.codec == Stream.ZSTD
        self.dictionary, self._find = stream.dictionary, find
        self._light = Encoding(stream.codec, page_bytes, stream.value_bytes, stream.parameter)
        if not 0 < page_bytes <= MAX_PAGE_BYTES or not (self.is_raw or self.is_zstd or self._light.is_sound(size)):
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

    def whole_range(self) -> tuple[int, int]:
        return self._bounds[0], self.end - self._bounds[0]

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
        """Bytes [start, stop), of which there is at least one. The view is writable unless the stream is raw."""
        if self.is_zstd:
            return read_streams(file, [(self, start, stop)])[0]
        data, skipped = self.fetch(file, start, stop), start % self.page_bytes
        if self.is_raw:
            return memoryview(data)[skipped : skipped + stop - start]
        first, last = start // self.page_bytes, -(-stop // self.page_bytes)
        size = min(self._size, last * self.page_bytes) - first * self.page_bytes
        data = self._decoded(data, self._bounds[first : last + 1], size)
        wanted = data[skipped : skipped + stop - start]
        # A few values must not keep their whole pages alive.
        own: memoryview = (wanted if 2 * len(wanted) > size else wanted.copy()).data
        return own

    def read_ranges(self, file: InputFile, ranges: Sequence[Range]) -> memoryview:
        """Some ranges of bytes end to end. They ascend, and none is empty. All their pages are decoded in one call."""
        spans: list[list[int]] = []  # The ranges of the pages that follow each other.
        places, skipped = [], 0
        for start, stop in ranges:
            first, end = start - start % self.page_bytes, min(self._size, stop + -stop % self.page_bytes)
            done = spans[-1][1] if spans else 0
            if spans and first <= done:
                spans[-1][1] = end
            else:
                spans.append([first, end])
                skipped += first - done
            places.append(slice(start - skipped, stop - skipped))
        pages = self._whole_pages(file, spans)
        return memoryview(bytearray().join([pages[place] for place in places]))

    def _whole_pages(self, file: InputFile, spans: list[list[int]]) -> memoryview:
        if self.is_raw or self.is_zstd:
            return memoryview(b"".join(read_streams(file, [(self, start, stop) for start, stop in spans])))
        stored = b"".join([self.fetch(file, start, stop) for start, stop in spans])
        pages = [page // self.page_bytes for start, stop in spans for page in range(start, stop, self.page_bytes)]
        sizes = [self._bounds[page + 1] - self._bounds[page] for page in pages]
        bounds = list(accumulate(sizes, initial=self._bounds[pages[0]]))
        decoded: memoryview = self._decoded(stored, bounds, sum(stop - start for start, stop in spans)).data
        return decoded

    def _decoded(self, stored: Any, bounds: Sequence[int], size: int) -> Array:
        dictionary = self._find(self.dictionary) if self._light.codec == Stream.PHRASES else None
        try:
            return decode_pages(stored, bounds, size, self._light, dictionary.spellings if dictionary else None)
        except Malformed as error:
            raise Malformed(str(error), bounds[0]) from None

    def codec(self) -> zstd.Codec:
        return self._find(self.dictionary).codec if self.dictionary else zstd.PLAIN

    def frames(self, file: InputFile, start: int, stop: int) -> tuple[list[memoryview], list[int]]:
        """The zstd pages that hold bytes [start, stop), and their sizes once decompressed."""
        first, last = start // self.page_bytes, -(-stop // self.page_bytes)
        stored, offset = memoryview(self.fetch(file, start, stop)), self._bounds[first]
        sizes = [self.page_bytes] * (last - first)
        sizes[-1] = min(self.page_bytes, self._size - (last - 1) * self.page_bytes)
        return [stored[a - offset : b - offset] for a, b in pairwise(self._bounds[first : last + 1])], sizes


Request = tuple[StoredStream, int, int]


def read_streams(file: InputFile, requests: Sequence[Request]) -> list[memoryview]:
    """A range of each of some streams, with one call of zstd for each dictionary."""
    results: dict[int, memoryview] = {}
    by_codec: dict[zstd.Codec, list[int]] = {}
    for number, (stream, start, stop) in enumerate(requests):
        if stream.is_zstd:
            by_codec.setdefault(stream.codec(), []).append(number)
        else:
            results[number] = stream.read(file, start, stop)
    for codec, numbers in by_codec.items():
        results.update(zip(numbers, _decompressed(file, codec, [requests[n] for n in numbers]), strict=True))
    return [results[number] for number in range(len(requests))]


def _decompressed(file: InputFile, codec: zstd.Codec, requests: Sequence[Request]) -> list[memoryview]:
    frames, sizes, counts = [], [], []
    for stream, start, stop in requests:
        own_frames, own_sizes = stream.frames(file, start, stop)
        frames += own_frames
        sizes += own_sizes
        counts.append(len(own_frames))
    pages = iter(codec.decompress_pages(frames, sizes))
    results = []
    for (stream, start, stop), count in zip(requests, counts, strict=True):
        own = list(islice(pages, count))
        if past := stop % stream.page_bytes:
            own[-1] = memoryview(own[-1])[:past]
        own[0] = memoryview(own[0])[start % stream.page_bytes :]
        results.append(memoryview(bytearray().join(own)))
    return results
