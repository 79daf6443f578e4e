"""Zstandard, one frame for each page."""

import struct
import threading
from typing import Any

import zstandard

from snapshot_io._base.errors import Malformed
from snapshot_io._base.limits import MAX_PAGE_BYTES, MIB
from snapshot_io._base.profiling import timed

# One call for many pages gives up the GIL once, and getting it back costs as much as a small page does.
_HAS_BATCH_CALLS = "multi_decompress_to_buffer" in getattr(zstandard, "backend_features", ())
_BATCH_BYTES = 8 * MIB
# But such a call makes a new context.
_MIN_BATCH_PAGES = 4
_segments_in = struct.Struct("=QQ").iter_unpack

# The level at which zstd finds matches as at level 1, and leaves the other bytes as they are. It decodes much quicker.
MATCHES_ONLY = -1


class Codec:
    """A zstd compressor and decompressor, with one dictionary or with none. Threads can share it."""

    def __init__(self, dictionary: bytes | None = None) -> None:
        self._dictionary = None if dictionary is None else zstandard.ZstdCompressionDict(dictionary)
        # A zstd context is costly to make and can't be shared between threads.
        self._contexts = threading.local()

    def prepare_to_compress(self, level: int) -> "Codec":
        """Digest the dictionary once, for the only level that it will be used with."""
        assert self._dictionary is not None
        if level == MATCHES_ONLY:
            # Fewer and longer matches are quicker to decode.
            parameters = zstandard.ZstdCompressionParameters.from_level(level, window_log=16, hash_log=15, min_match=7)
            self._dictionary.precompute_compress(compression_params=parameters)
        else:
            self._dictionary.precompute_compress(level=level)
        return self

    def _compressor(self, level: int) -> zstandard.ZstdCompressor:
        own: dict[str, zstandard.ZstdCompressor] = vars(self._contexts)
        if str(level) not in own:
            own[str(level)] = zstandard.ZstdCompressor(level, self._dictionary, write_dict_id=False)
        return own[str(level)]

    @timed("codec", lambda result, self, pages, level: sum(map(len, pages)))
    def compress_pages(self, pages: list[Any], level: int) -> list[Any]:
        """A frame for each page, none of which may be empty."""
        if len(pages) > 1 and _HAS_BATCH_CALLS:
            return list(self._compressor(level).multi_compress_to_buffer(pages))  # type: ignore[call-overload,no-any-return]
        return list(map(self._compressor(level).compress, pages))

    def _new_decompressor(self) -> zstandard.ZstdDecompressor:
        decompressor = self._contexts.decompressor = zstandard.ZstdDecompressor(self._dictionary)
        return decompressor

    @timed("codec", lambda result, self, frames, sizes: sum(sizes))
    def decompress_pages(self, frames: list[Any], sizes: list[int]) -> list[Any]:
        """Memory is taken only as pages prove to have their stated sizes."""
        pages: list[Any] = []
        try:
            decompressor: Any = getattr(self._contexts, "decompressor", None) or self._new_decompressor()
            # The library allocates what a frame claims, and stops a frame that inflates past its claim.
            if list(map(zstandard.frame_content_size, frames)) != sizes:
                raise Malformed("a compressed page doesn't have its stated size")
            if len(frames) < _MIN_BATCH_PAGES or not _HAS_BATCH_CALLS:
                return list(map(decompressor.decompress, frames))
            step = max(1, _BATCH_BYTES // max(sizes))
            for first in range(0, len(frames), step):
                pages += decompressor.multi_decompress_to_buffer(frames[first : first + step])
        except (zstandard.ZstdError, ValueError) as error:
            raise Malformed(f"a compressed page can't be decoded ({error})") from None
        return pages

    def decompress_segments(self, data: bytes, segments: bytes, sizes: bytes) -> Any:
        """For a kernel, which checks the pages' sizes itself: a sequence of a few MiB of pages, or None.

        `segments` has a u64 offset and size for each frame in `data`, and `sizes` has a u64 for each page.
        """
        try:
            decompressor: Any = getattr(self._contexts, "decompressor", None) or self._new_decompressor()
            if len(sizes) >= 8 * _MIN_BATCH_PAGES and _HAS_BATCH_CALLS:
                frames = zstandard.BufferWithSegments(data, segments)
                return decompressor.multi_decompress_to_buffer(frames, sizes)
            pages = []
            for start, size in _segments_in(segments):
                frame = data[start : start + size]
                if not 0 < zstandard.frame_content_size(frame) <= MAX_PAGE_BYTES:
                    return None
                pages.append(decompressor.decompress(frame))
        except (zstandard.ZstdError, ValueError):
            return None
        return pages


PLAIN = Codec()


@timed("codec")
def train_dictionary(pages: list[Any], size: int, level: int) -> bytes | None:
    """None if the pages are too few or too dull to learn from."""
    try:
        # With these given, zstd trains once, and doesn't search for the best of them.
        return zstandard.train_dictionary(
            size, pages, k=512, d=8, f=16, accel=2, split_point=1.0, level=level
        ).as_bytes()
    except zstandard.ZstdError:
        return None


def stated_size(frame: bytes) -> int:
    try:
        return zstandard.frame_content_size(frame)
    except zstandard.ZstdError as error:
        raise Malformed(f"a compressed page can't be decoded ({error})") from None
