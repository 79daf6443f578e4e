"""The members of a plain or compressed tar, read from start to end. Their names are only ever text.

tarfile parses the headers. Left to itself, it takes a cut or a damaged header for the end of the archive.
"""

import posixpath
import tarfile
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from snapshot_io._errors import refuse_lfs_pointer
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._limits import KIB, MAX_IMPORTED_FILE_BYTES, MAX_TAR_HEADER_BYTES

_BLOCK = tarfile.BLOCKSIZE
_ZEROS = bytes(_BLOCK)
_CUT = "the tar ends before its end marker, so it has been cut short"
_WITHOUT_DATA = (tarfile.LNKTYPE, tarfile.SYMTYPE, tarfile.CHRTYPE, tarfile.BLKTYPE, tarfile.FIFOTYPE)
_PART_OF_A_FILE = b"M"  # In a tar of several volumes.


class Member(NamedTuple):
    """`data` is None for a link or a device. A link's `target` is a name in the tar, unless it leads out of that."""

    name: str
    data: bytes | None
    place: str
    target: str | None = None


class _Forward:
    """A stream that goes only forward, and in which a read gives all that was asked for or raises."""

    def __init__(self, stream: BinaryIO, file: SourceFile, is_compressed: bool) -> None:
        self._stream, self._file, self._is_compressed = stream, file, is_compressed
        self._position = 0
        self._held = b""  # A block that has been looked at.
        self.header_start: int | None = None

    def place(self, offset: int) -> str:
        return f"offset {offset} after decompression" if self._is_compressed else f"offset {offset}"

    def read(self, size: int) -> bytes:
        if self.header_start is not None and not 0 <= size <= self.header_start + MAX_TAR_HEADER_BYTES - self._position:
            reason = f"a member's headers are over the limit of {MAX_TAR_HEADER_BYTES:,} bytes"
            raise self._file.unsupported(self.place(self.header_start), reason)
        if not self._is_compressed and self._position + size > self._file.size:
            raise self._file.damaged(self.place(self._file.size), _CUT)
        data, self._held = self._held[:size], self._held[size:]
        data += self._stream.read(size - len(data))
        self._position += len(data)
        if len(data) < size:
            raise self._file.damaged(self.place(self._position), _CUT)
        return data

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int) -> None:
        if offset < self._position:
            raise self._file.damaged(self.place(self._position), "a member's sizes don't agree")
        while self._position < offset:
            self.read(min(offset - self._position, 64 * KIB))

    def find_header(self) -> bool:
        """Pass any end marker, and say whether a header follows. One does where tars have been joined end to end."""
        start = self._position
        while (block := self._stream.read(_BLOCK)) == _ZEROS:
            self._position += _BLOCK
        zeros = self._position - start
        if len(block) < _BLOCK:
            if not zeros or any(block):
                raise self._file.damaged(self.place(self._position + len(block)), _CUT)
            return False
        if zeros == _BLOCK:
            raise self._file.damaged(self.place(start), "a member's header is blank")
        self._held = block
        return True


def _is_header(block: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


class _Headers(tarfile.TarFile):
    """What `TarInfo.fromtarfile` needs around it. It reads nothing of its own accord, and keeps no list of members."""

    def next(self) -> None:
        return None


def members_of(file: SourceFile) -> Iterator[Member]:
    """All but the folders. A name that isn't UTF-8 has the escapes of `os.fsdecode`."""
    compression = None if _is_header(file.read(0, _BLOCK)) else file.compression()
    with file.open_through(compression) as plain:
        stream = _Forward(plain, file, compression is not None)
        tar = _Headers(fileobj=stream, encoding="utf-8", errors="surrogateescape")  # type: ignore[arg-type]
        while stream.find_header():
            stream.header_start = stream.tell()
            place = stream.place(stream.tell())
            try:
                info = tarfile.TarInfo.fromtarfile(tar)
            except (tarfile.TarError, ValueError, IndexError, RecursionError) as error:
                raise file.damaged(place, f"a member's header can't be read ({error})") from None
            stream.header_start = None
            if info.isreg():
                yield Member(info.name, _data_of(info, stream, file, place), place)
            elif info.type in _WITHOUT_DATA:
                folder = posixpath.dirname(info.name) if info.issym() else ""
                target = posixpath.join(folder, info.linkname) if info.issym() or info.islnk() else None
                yield Member(info.name, None, place, target)
            elif info.type == _PART_OF_A_FILE:
                raise file.unsupported(place, "the tar is one of several volumes", "Unpack them, and make one tar.")
            stream.seek(tar.offset)


def _data_of(info: tarfile.TarInfo, stream: _Forward, file: SourceFile, place: str) -> bytes:
    if info.size > MAX_IMPORTED_FILE_BYTES:
        raise file.unsupported(place, f"{info.name!r} has {info.size:,} bytes, over the limit of 2 GiB", "Split it.")
    stretches: Any = [(0, info.size)] if info.sparse is None else info.sparse
    if any(start < 0 or not 0 <= size <= info.size - start for start, size in stretches):
        raise file.damaged(place, f"the sizes of {info.name!r} don't agree")
    if info.sparse is None:
        whole = stream.read(info.size)
        if whole.startswith(b"version"):
            refuse_lfs_pointer(f"{info.name!r} in {file.name}", whole)
        return whole
    data = bytearray(info.size)
    for start, size in stretches:
        data[start : start + size] = stream.read(size)
    return bytes(data)
