"""Zstandard, one frame for each page."""

import threading
from collections.abc import Sequence
from typing import Any

import zstandard

from snapshot_io._errors import Malformed
from snapshot_io._limits import KIB, MIB
from snapshot_io._profiling.stages import timed

# One call for many pages gives up the GIL once, and getting it back costs as much as a small page does.
_HAS_BATCH_CALLS = "multi_decompress_to_buffer" in getattr(zstandard, "backend_features", ())
_BATCH_BYTES = 8 * MIB

# A level of our own: next to no search for matches, only entropy coding.
ENTROPY_ONLY = -1000


class Codec:
    """zstd with one dictionary, or with none. Threads can share it."""

    def __init__(self, dictionary: bytes | None = None) -> None:
        self._dictionary = None if dictionary is None else zstandard.ZstdCompressionDict(dictionary)
        # A zstd context is costly to make and can't be shared between threads.
        self._contexts = threading.local()

    def prepare_to_compress(self, level: int) -> None:
        """Digest the dictionary once, for the only level that it will be used with."""
        assert self._dictionary is not None
        self._dictionary.precompute_compress(level=level)

    def _compressor(self, level: int) -> zstandard.ZstdCompressor:
        own: dict[str, zstandard.ZstdCompressor] = vars(self._contexts)
        if (compressor := own.get(str(level))) is not None:
            return compressor
        if level == ENTROPY_ONLY:
            parameters = zstandard.ZstdCompressionParameters.from_level(
                1, source_size=32 * KIB, min_match=7, hash_log=6
            )
            compressor = zstandard.ZstdCompressor(compression_params=parameters)
        else:
            compressor = zstandard.ZstdCompressor(level, self._dictionary, write_dict_id=False)
        return own.setdefault(str(level), compressor)

    def _decompressor(self) -> zstandard.ZstdDecompressor:
        if (decompressor := getattr(self._contexts, "decompressor", None)) is None:
            decompressor = self._contexts.decompressor = zstandard.ZstdDecompressor(self._dictionary)
        return decompressor

    @timed("codec", lambda result, self, pages, level: sum(map(len, pages)))
    def compress_pages(self, pages: list[Any], level: int) -> list[Any]:
        """A frame for each page, none of which may be empty."""
        if len(pages) > 1 and _HAS_BATCH_CALLS:
            return list(self._compressor(level).multi_compress_to_buffer(pages))  # type: ignore[call-overload,no-any-return]
        return list(map(self._compressor(level).compress, pages))

    @timed("codec", lambda result, self, frames, sizes: sum(sizes))
    def decompress_pages(self, frames: list[Any], sizes: list[int]) -> list[Any]:
        """Memory is taken only as pages prove to have their stated sizes."""
        pages: list[Any] = []
        try:
            decompressor = self._decompressor()
            # The library allocates what a frame claims, and stops a frame that inflates past its claim.
            if list(map(zstandard.frame_content_size, frames)) != sizes:
                raise Malformed("a compressed page doesn't have its stated size")
            if len(frames) < 2 or not _HAS_BATCH_CALLS:
                return list(map(decompressor.decompress, frames))
            step = max(1, _BATCH_BYTES // max(sizes))
            for first in range(0, len(frames), step):
                pages += decompressor.multi_decompress_to_buffer(frames[first : first + step])  # type: ignore[arg-type]
        except (zstandard.ZstdError, ValueError) as error:
            raise Malformed(f"a compressed page can't be decoded ({error})") from None
        return pages

    def decompress_segments(self, data: bytes, segments: bytes, sizes: bytes) -> Sequence[Any]:
        """The same for a few MiB, with no work in Python for each page.

        `segments` has a u64 offset and size for each frame in `data`, and `sizes` has a u64 for each page.
        """
        if len(sizes) <= 16 or not _HAS_BATCH_CALLS:
            numbers = memoryview(segments).cast("Q")
            frames = [data[at : at + size] for at, size in zip(numbers[::2], numbers[1::2], strict=True)]
            return self.decompress_pages(frames, memoryview(sizes).cast("Q").tolist())
        return self._decompress_together(data, segments, sizes)

    @timed("codec", lambda result, *arguments: sum(map(len, result)))
    def _decompress_together(self, data: bytes, segments: bytes, sizes: bytes) -> Sequence[Any]:
        frames: Any = zstandard.BufferWithSegments(data, segments)
        try:
            pages: Any = self._decompressor().multi_decompress_to_buffer(frames, sizes)
        except (zstandard.ZstdError, ValueError) as error:
            raise Malformed(f"a compressed page can't be decoded ({error})") from None
        return pages  # type: ignore[no-any-return]


PLAIN = Codec()


@timed("codec")
def train_dictionary(pages: list[bytes], size: int, level: int) -> bytes | None:
    """None if the pages are too few or too dull to learn from."""
    try:
        # With these given, zstd trains once, and doesn't search for the best of them.
        return zstandard.train_dictionary(size, pages, k=512, d=8, f=18, split_point=1.0, level=level).as_bytes()  # type: ignore[arg-type]
    except zstandard.ZstdError:
        return None


def stated_size(frame: bytes) -> int:
    try:
        return zstandard.frame_content_size(frame)
    except zstandard.ZstdError as error:
        raise Malformed(f"a compressed page can't be decoded ({error})") from None
