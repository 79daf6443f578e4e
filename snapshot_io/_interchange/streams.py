"""Binary streams over a stored file, a pipe or what those hold compressed, and the text in them."""

import io
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO

import zstandard
from isal import igzip_lib

from snapshot_io._base.errors import Malformed
from snapshot_io._base.limits import KIB, MIB

_PIECE_BYTES = MIB
# zstd can't be told how much to give, and gives up to 32,000 times what it gets.
_ZSTD_INPUT_BYTES = 2 * KIB
_ZSTD_WINDOW_BYTES = 1 << 31  # What `zstd --long=31` writes. Memory is touched only as a frame fills it.


class RangeReader(io.RawIOBase):
    """A seekable stream over `read(offset, size)`, which is asked for at least `ahead` bytes at a time."""

    def __init__(self, read: Callable[[int, int], Any], size: Callable[[], int], ahead: int = 0) -> None:
        self._read, self._size, self._ahead = read, size, ahead
        self._position = self._held_at = 0
        self._held = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = self._size() if whence == io.SEEK_END else self._position if whence == io.SEEK_CUR else 0
        self._position = max(0, origin + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        if not 0 <= self._position - self._held_at < len(self._held):
            self._held = memoryview(self._read(self._position, max(len(buffer), self._ahead)))
            self._held_at = self._position
        start = self._position - self._held_at
        data = self._held[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class FileOfSize(io.FileIO):
    """A local file that raises `changed()` if it ends anywhere but at `size`."""

    def __init__(self, path: str, size: int, changed: Callable[[], Exception]) -> None:
        super().__init__(path)
        self._size, self._changed = size, changed

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        if not count and len(buffer) and os.fstat(self.fileno()).st_size != self._size:
            raise self._changed()
        return count


class Spool:
    """A temporary file with what has come through a pipe, so that it can be read again."""

    def __init__(self, pipe: BinaryIO) -> None:
        import tempfile

        self._read_pipe = getattr(pipe, "read1", pipe.read)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._size = 0
        self._has_ended = False
        self._lock = threading.Lock()  # pyarrow reads from several threads.

    @classmethod
    def filled_by(cls, write: Callable[[BinaryIO], None]) -> "Spool":
        spool = cls(io.BytesIO())
        write(spool._file)
        spool._size = spool._file.tell()
        return spool

    def _fill(self) -> None:
        data = self._read_pipe(_PIECE_BYTES)
        self._has_ended = not data
        self._file.seek(self._size)
        self._size += self._file.write(data)

    def size(self) -> int:
        while not self._has_ended:
            self._fill()
        return self._size

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            while self._size <= offset and not self._has_ended:
                self._fill()
            self._file.seek(offset)
            return self._file.read(size)


def compression_of(start: bytes) -> str | None:
    """What a file's first bytes look like. Other data starts like zlib's about once in a thousand times."""
    if start.startswith(b"\x1f\x8b\x08"):
        return "gzip"
    if re.match(rb"BZh[1-9]", start):
        return "bzip2"
    if start.startswith(b"\xfd7zXZ\0"):
        return "xz"
    is_skippable_frame = start[1:4] == b"\x2a\x4d\x18" and start[0] >> 4 == 5
    if start.startswith(b"\x28\xb5\x2f\xfd") or is_skippable_frame:
        return "zstd"
    if len(start) >= 2 and start[0] & 0x8F == 8 and not start[1] & 0x20 and (start[0] << 8 | start[1]) % 31 == 0:
        return "zlib"
    return None


class Decompressed(io.RawIOBase):
    """All the members or frames of a compressed stream. `damaged` makes the exception for a Malformed."""

    def __init__(self, stored: BinaryIO, compression: str, damaged: Callable[[Malformed], Exception]) -> None:
        self._stored, self._damaged = stored, damaged
        self._pieces = _zstd_pieces(stored) if compression == "zstd" else _pieces_of_members(stored, compression)
        self._held = memoryview(b"")
        self._position = 0
        self._failure: Malformed | None = None

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        while not self._held:
            if self._failure is not None:
                raise self._damaged(self._failure)
            try:
                self._held = memoryview(next(self._pieces))
            except StopIteration:
                return 0
            except Malformed as error:
                self._failure = Malformed(str(error), error.offset)
        data, self._held = self._held[: len(buffer)], self._held[len(buffer) :]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._stored.close()
        super().close()


def _decompressors(compression: str) -> tuple[Callable[[], Any], Any]:
    """What makes one for each member, and what that raises. They all work as bz2's does."""
    if compression == "bzip2":
        import bz2

        return bz2.BZ2Decompressor, OSError
    if compression == "xz":
        import lzma

        return lzma.LZMADecompressor, lzma.LZMAError
    wrapping = igzip_lib.DECOMP_GZIP if compression == "gzip" else igzip_lib.DECOMP_ZLIB
    return partial(igzip_lib.IgzipDecompressor, wrapping), igzip_lib.IsalError


def _pieces_of_members(stored: BinaryIO, compression: str) -> Iterator[bytes]:
    make, error_class = _decompressors(compression)
    data = stored.read(64 * KIB)
    while data:
        member, offset = make(), stored.tell() - len(data)
        while not member.eof:
            try:
                piece = member.decompress(data, _PIECE_BYTES)
            except error_class as error:
                raise Malformed(f"its {compression} data can't be decoded ({error})", offset) from None
            yield piece
            data = b""
            if not member.eof and member.needs_input:
                offset, data = stored.tell(), stored.read(256 * KIB)
                if not data and not piece:
                    raise Malformed(f"its {compression} data is cut short", offset)
        # Zeros may pad the end, as tar and tapes leave them.
        data = member.unused_data.lstrip(b"\0")
        while not data and (more := stored.read(64 * KIB)):
            data = more.lstrip(b"\0")


def _zstd_pieces(stored: BinaryIO) -> Iterator[bytes]:
    decompressor = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW_BYTES)
    frame, data = None, b""
    while data := data or stored.read(_ZSTD_INPUT_BYTES):
        frame = frame or decompressor.decompressobj()
        try:
            yield frame.decompress(data)
        except zstandard.ZstdError as error:
            raise Malformed(f"its zstd data can't be decoded ({error})", stored.tell() - len(data)) from None
        data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame is not None:
        raise Malformed("its zstd data is cut short", stored.tell())
