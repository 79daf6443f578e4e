"""Zstandard, one frame for each page."""

import threading
from collections.abc import Sequence
from typing import Any

import zstandard

from snapshot_io._errors import Malformed
from snapshot_io._profiling.stages import timed


class _Contexts(threading.local):
    """A zstd context is costly to make and can't be shared between threads."""

    def __init__(self) -> None:
        self.compressors: dict[int, zstandard.ZstdCompressor] = {}
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


@timed("codec", lambda result, pages, level: sum(map(len, pages)))
def compress_pages(pages: Sequence[Any], level: int) -> list[bytes]:
    if level not in _contexts.compressors:
        _contexts.compressors[level] = zstandard.ZstdCompressor(level=level)
    return list(map(_contexts.compressors[level].compress, pages))


@timed("codec", lambda result, frames, sizes: len(result))
def decompress_pages(frames: Sequence[Any], sizes: list[int]) -> bytearray:
    """The pages end to end. Memory is taken only as pages prove to have their stated sizes."""
    try:
        # The library allocates what a frame claims, and stops a frame that inflates past its claim.
        if list(map(zstandard.frame_content_size, frames)) != sizes:
            raise Malformed("a compressed page doesn't have its stated size")
        return bytearray().join(map(_contexts.decompressor.decompress, frames))
    except zstandard.ZstdError as error:
        raise Malformed(f"a compressed page can't be decoded ({error})") from None
