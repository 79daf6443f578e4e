"""Zstandard, one frame for each page."""

import threading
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


class _Contexts(threading.local):
    """A zstd context is costly to make and can't be shared between threads."""

    def __init__(self) -> None:
        self.compressors: dict[int, zstandard.ZstdCompressor] = {}
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def _compressor(level: int) -> zstandard.ZstdCompressor:
    if level not in _contexts.compressors:
        if level == ENTROPY_ONLY:
            parameters = zstandard.ZstdCompressionParameters.from_level(
                1, source_size=32 * KIB, min_match=7, hash_log=6
            )
            _contexts.compressors[level] = zstandard.ZstdCompressor(compression_params=parameters)
        else:
            _contexts.compressors[level] = zstandard.ZstdCompressor(level=level)
    return _contexts.compressors[level]


def _segments(result: Any) -> list[Any]:
    return [result[number] for number in range(len(result))]


@timed("codec", lambda result, pages, level: sum(map(len, pages)))
def compress_pages(pages: list[Any], level: int) -> list[Any]:
    """A frame for each page, none of which may be empty."""
    if len(pages) > 1 and _HAS_BATCH_CALLS:
        return list(map(bytes, _segments(_compressor(level).multi_compress_to_buffer(pages))))
    return list(map(_compressor(level).compress, pages))


@timed("codec", lambda result, frames, sizes: sum(sizes))
def decompress_pages(frames: list[Any], sizes: list[int]) -> list[Any]:
    """Memory is taken only as pages prove to have their stated sizes."""
    decompressor, pages = _contexts.decompressor, []
    try:
        # The library allocates what a frame claims, and stops a frame that inflates past its claim.
        if list(map(zstandard.frame_content_size, frames)) != sizes:
            raise Malformed("a compressed page doesn't have its stated size")
        if len(frames) < 2 or not _HAS_BATCH_CALLS:
            return list(map(decompressor.decompress, frames))
        step = max(1, _BATCH_BYTES // max(sizes))
        for first in range(0, len(frames), step):
            pages += _segments(decompressor.multi_decompress_to_buffer(frames[first : first + step]))
    except (zstandard.ZstdError, ValueError) as error:
        raise Malformed(f"a compressed page can't be decoded ({error})") from None
    return pages
