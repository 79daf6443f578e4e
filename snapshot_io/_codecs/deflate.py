"""Gzip and zlib streams whose blocks are compressed apart, so that threads share the work and a reader can seek."""

import struct
import zlib
from typing import Any

from isal import isal_zlib

from snapshot_io._errors import Malformed
from snapshot_io._profiling.stages import timed

ERRORS: Any = (zlib.error, isal_zlib.error)

_WINDOW_BITS = {"gzip": 31, "zlib": 15, "raw": -15}
_EMPTY_FINAL_BLOCK = b"\x03\x00"


def inflater(wrapping: str, copyable: bool = False) -> Any:
    """ISA-L is the faster, but only zlib can copy its state."""
    return (zlib if copyable else isal_zlib).decompressobj(_WINDOW_BITS[wrapping])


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
