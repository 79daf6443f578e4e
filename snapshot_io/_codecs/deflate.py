"""Gzip and zlib streams whose blocks are compressed apart, so that threads share the work and a reader can seek."""

import struct
import zlib
from typing import Any

from isal import igzip_lib, isal_zlib

from snapshot_io._base.errors import Malformed
from snapshot_io._base.profiling import timed

ERRORS: Any = (zlib.error, isal_zlib.error)

_WINDOW_BITS = {"gzip": 31, "zlib": 15, "raw": -15}
_ISAL_FLAGS = {"gzip": igzip_lib.DECOMP_GZIP, "zlib": igzip_lib.DECOMP_ZLIB, "raw": igzip_lib.DECOMP_DEFLATE}
_EMPTY_FINAL_BLOCK = b"\x03\x00"


class _QuickInflater:
    """An inflater like zlib's, but whose `unconsumed_tail` is all of the input until none of it is left.

    ISA-L's own imitation of zlib grows its output step by step, and waits for the GIL at each step.
    """

    def __init__(self, wrapping: str) -> None:
        self._inflater = igzip_lib.IgzipDecompressor(_ISAL_FLAGS[wrapping])
        self.eof = False
        self.unconsumed_tail = self.unused_data = b""

    def decompress(self, data: Any, size: int) -> bytes:
        inflater = self._inflater
        plain: bytes = inflater.decompress(data if inflater.needs_input else b"", size)
        self.unconsumed_tail = b"" if inflater.needs_input else data
        self.eof, self.unused_data = inflater.eof, inflater.unused_data
        return plain


def inflater(wrapping: str, copyable: bool = False) -> Any:
    """ISA-L is the faster, but only zlib can copy its state."""
    return zlib.decompressobj(_WINDOW_BITS[wrapping]) if copyable else _QuickInflater(wrapping)


@timed("codec", lambda result, data, level: len(data))
def compress_block(data: Any, level: int) -> bytes:
    library: Any = isal_zlib if level <= isal_zlib.ISAL_BEST_COMPRESSION else zlib
    deflater = library.compressobj(level, zlib.DEFLATED, _WINDOW_BITS["raw"])
    return bytes(deflater.compress(data) + deflater.flush(library.Z_FULL_FLUSH))


@timed("codec", lambda result, stored, size: size)
def decompress_block(stored: Any, size: int) -> bytes:
    try:
        return bytes(inflater("raw").decompress(stored, size + 1))
    except ERRORS as error:
        raise Malformed(f"a compressed block can't be decoded ({error})") from None


class Wrapper:
    """The header and the trailer that make such blocks one gzip or zlib stream."""

    def __init__(self, wrapping: str) -> None:
        self._gzip = wrapping == "gzip"
        self._checksum = 0 if self._gzip else 1
        self._size = 0
        self.header = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff" if self._gzip else b"\x78\x01"

    @timed("checksum", lambda result, self, data: len(data))
    def include(self, data: Any) -> None:
        self._checksum = (isal_zlib.crc32 if self._gzip else isal_zlib.adler32)(data, self._checksum)
        self._size += len(data)

    def trailer(self) -> bytes:
        if self._gzip:
            return _EMPTY_FINAL_BLOCK + struct.pack("<II", self._checksum, self._size % 2**32)
        return _EMPTY_FINAL_BLOCK + struct.pack(">I", self._checksum)
