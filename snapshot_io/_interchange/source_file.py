"""One file that an import reads, wherever it lies, and the streams over what it holds, compressed or not."""

import io
import json
import os
import posixpath
import re
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO
from urllib.parse import unquote

import zstandard
from isal import igzip_lib

from snapshot_io._base.errors import CorruptSnapshotError, Malformed, Problem, UnsupportedError, refuse_lfs_pointer
from snapshot_io._base.limits import KIB, MAX_METADATA_BYTES, MIB
from snapshot_io._catalog.discovery import COMPRESSION_ENDINGS
from snapshot_io._interchange.splits import SourceSplit
from snapshot_io._storage.base import Entry, FileRange, InputFile, NoRangesError, SizeMismatch, Storage, stays_inside
from snapshot_io._storage.local import LocalStorage

_PIECE_BYTES = MIB
# zstd can't be told how much to give, and gives up to 32,000 times what it gets.
_ZSTD_INPUT_BYTES = 2 * KIB
_ZSTD_WINDOW_BYTES = 1 << 31  # What `zstd --long=31` writes. Memory is touched only as a frame fills it.

_BUFFER_BYTES = 64 * KIB
_REQUEST_BYTES = 4 * MIB
_START_BYTES = 4 * KIB
_POINTER_BYTES = 64
_COMPRESSED_ENDINGS = (*COMPRESSION_ENDINGS, ".bz2", ".xz")


class RangeReader(io.RawIOBase):
    """A seekable stream over `read(offset, size)`, which is asked for at least `ahead` bytes at a time."""

    def __init__(
        self,
        read: Callable[[int, int], Any],
        size: Callable[[], int],
        ahead: int = 0,
        source: "SourceFile | None" = None,
    ) -> None:
        self._read, self._size, self._ahead, self._source = read, size, ahead, source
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
        if self._source is not None:
            self._source.streamed += len(data)
        return len(data)


class FileOfSize(io.FileIO):
    """A local source file, which raises an error if it ends anywhere but at its listed size."""

    def __init__(self, path: str, source: "SourceFile") -> None:
        super().__init__(path)
        self._size, self._source = source.size, source

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        if not count and len(buffer) and os.fstat(self.fileno()).st_size != self._size:
            raise self._source.changed()
        self._source.streamed += count
        return count


class Spool:
    """A temporary file with what has come through a pipe, so that it can be read again."""

    def __init__(self, pipe: BinaryIO) -> None:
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


class SourceFile:
    """A local or remote file to import. It holds no handle, so there can be a million of them.

    `path` leads to it, with "/", from the folder that was given or that a pattern starts in. For a file that was given
    itself, it is the last part of its name. `modified` is None if it isn't known. `split` is set when it is chosen.
    `streamed` counts the bytes that were read since the last `open`, from which the number of elements is estimated.
    """

    __slots__ = ("__weakref__", "_comes_whole", "_size", "key", "modified", "path", "split", "storage", "streamed")

    def __init__(self, storage: Storage, key: str, path: str, entry: Entry | None = None) -> None:
        self.storage, self.key, self.path = storage, key, path
        self.split: SourceSplit | None = None
        self.streamed = 0
        self._comes_whole = False
        self._size = None if entry is None else entry.size
        self.modified = None if entry is None else entry.modified

    @property
    def name(self) -> str:
        """Its whole path or URL, without secrets, for messages."""
        return self.storage.describe(self.key)

    @property
    def plain_name(self) -> str:
        """The name as `path` would spell it: with "/", and without the escapes of HTTP."""
        name = self.name
        return unquote(name) if name.startswith(("http://", "https://")) else name.replace(os.sep, "/")

    @property
    def base_name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def local_path(self) -> str | None:
        return self.storage.local_path(self.key)

    @property
    def shared_storage(self) -> Storage | None:
        """Its storage, if that gains from reading many files in one call."""
        return self.storage if self.storage.parallel_reads > 1 else None

    @property
    def has_ranges(self) -> bool:
        """Whether its reads so far have shown that a part of it can be fetched without the rest."""
        return not self._comes_whole

    @property
    def size(self) -> int:
        if self._size is None:
            with self.storage.open(self.key) as file:
                self._size = file.size()
        return self._size

    @property
    def known_size(self) -> int:
        """Its size, or 0 if that would take a wait."""
        return self.size

    def open(self) -> BinaryIO:
        """The bytes as they are stored, buffered and seekable."""
        self.streamed = 0
        if (path := self.local_path) is not None:
            return io.BufferedReader(FileOfSize(path, self), _BUFFER_BYTES)
        read = partial(self._read_from, self.storage.open_to_stream(self.key, self.size))
        return io.BufferedReader(RangeReader(read, lambda: self.size, _REQUEST_BYTES, self), _BUFFER_BYTES)

    def read(self, offset: int, size: int) -> bytes:
        """One range, with nothing read ahead. It is shorter only where the file ends."""
        if (path := self.local_path) is not None:
            with open(path, "rb") as stream:
                stream.seek(offset)
                return stream.read(size)
        return self._read_from(self.storage.open_listed(self.key, self.size), offset, size)

    def _read_from(self, file: InputFile, offset: int, size: int) -> bytes:
        try:
            if not self._comes_whole:
                return bytes(file.read(offset, size))
        except NoRangesError:
            self._comes_whole = True
        except SizeMismatch:
            raise self.changed() from None
        return _download_of(self).read(offset, size)

    def download(self, target: BinaryIO) -> None:
        self.storage.download(self.key, target)

    def compression(self) -> str | None:
        """Which one the first bytes look like, such as "gzip". A format with a check of its own goes first."""
        start = self.read(0, 6)
        if not start and posixpath.splitext(self.path)[1].lower() in _COMPRESSED_ENDINGS:
            raise self.damaged("", "it is empty, which no compressed file is, so it has been cut short")
        return compression_of(start)

    def open_through(self, compression: str | None) -> BinaryIO:
        """What the file decompresses to, buffered but not seekable. With None this is `open`.

        A read raises CorruptSnapshotError, with the file's name and the stored offset, if the data is damaged or cut.
        """
        if compression is None:
            return self.open()
        return io.BufferedReader(Decompressed(self.open(), compression, self._undecodable), _BUFFER_BYTES)

    def _undecodable(self, error: Malformed) -> Exception:
        return self.damaged(f"offset {error.offset}", error)

    def start(self, compression: str | None = None) -> bytes:
        """The first few KiB, after decompression."""
        if compression is None:
            return self.read(0, _START_BYTES)
        stored = io.BufferedReader(RangeReader(self.read, lambda: self.size), _BUFFER_BYTES)
        with io.BufferedReader(Decompressed(stored, compression, self._undecodable), _START_BYTES) as stream:
            return stream.read(_START_BYTES)

    def json(self) -> Any:
        """The value in a small JSON file that describes the data."""
        try:
            return json.loads(self.read(0, min(self.size, MAX_METADATA_BYTES)))
        except (ValueError, RecursionError) as error:
            raise self.damaged("", f"it is not valid JSON ({error})") from None

    def _folder(self) -> tuple[Storage, str] | None:
        if self.key:
            return self.storage, posixpath.dirname(self.key)
        above = self.storage.parent()
        return None if above is None else (above[0], "")

    def beside(self, name: str) -> "SourceFile | None":
        """The file of that name in the same folder, if there is one."""
        if (folder := self._folder()) is None or not stays_inside(name):
            return None
        storage, key = folder[0], posixpath.join(folder[1], name)
        path = posixpath.join(posixpath.dirname(self.path), name)
        return SourceFile(storage, key, path) if storage.is_file(key) else None

    def neighbours(self) -> "dict[str, SourceFile]":
        """All the files in its folder, by name. A web server may list none, and still serve them to `beside`."""
        if (folder := self._folder()) is None:
            return {}
        storage, key = folder
        above = posixpath.dirname(self.path)
        return {
            name: SourceFile(storage, key_in(key, name), posixpath.join(above, name.lstrip("/")), entry)
            for name, entry in storage.list(key).items()
            if not entry.is_folder
        }

    def at(self, where: str) -> str:
        return f"{self.name}, {where}" if where else self.name

    def changed(self) -> OSError:
        return OSError(f"{self.name} has changed while it was read. Convert it once it is written.")

    def damaged(self, where: str, reason: object, advice: str = "Repair it, or copy it again.") -> CorruptSnapshotError:
        """`where` is such as "line 7" or "offset 1024", or empty. A Git LFS pointer raises an error of its own."""
        refuse_lfs_pointer(self.name, self.read(0, _POINTER_BYTES))
        return CorruptSnapshotError(Problem(f"{self.at(where)}: {str(reason).rstrip('.')}.", advice))

    def unsupported(self, where: str, reason: object, advice: str = "") -> UnsupportedError:
        """For what is sound, but past a limit or of a kind that can't be read."""
        return UnsupportedError(Problem(f"{self.at(where)}: {str(reason).rstrip('.')}.", advice))


def read_whole(files: Sequence[SourceFile]) -> list[bytes]:
    """The contents of files with one `shared_storage`. A changed one may give another size than it lists."""
    if (storage := files[0].shared_storage) is not None:
        with suppress(SizeMismatch, NoRangesError):  # One at a time, the file that is meant is found.
            return list(map(bytes, storage.read_ranges([FileRange(f.key, f.size, 0, f.size) for f in files])))
    return [file.read(0, file.size + 1) for file in files]


def place_of_offset(offset: int, is_compressed: bool) -> str:
    return f"offset {offset} after decompression" if is_compressed else f"offset {offset}"


def key_in(folder: str, name: str) -> str:
    """A store may have keys such as data//a, which it lists as the name /a."""
    return f"{folder}/{name}" if folder else name


def from_common_folder(files: Sequence[SourceFile]) -> list[str]:
    """The paths. Those of several sources start in the folder that holds them all, so that they tell files apart."""
    roots: dict[str, str] = {}
    own_roots = []
    for file in files:
        name = file.plain_name
        root = name.removesuffix(file.path).rstrip("/") + "/" if name.endswith(file.path) else None
        own_roots.append(root and roots.setdefault(root, root))
    if len(roots) < 2:
        return [file.path for file in files]
    shared = os.path.commonprefix(list(roots)).rfind("/") + 1  # noqa: RUF071 - they may be URLs
    return [(root or "")[shared:] + file.path for root, file in zip(own_roots, files, strict=True)]


_last_download: "weakref.WeakKeyDictionary[SourceFile, Spool]" = weakref.WeakKeyDictionary()


def _download_of(file: SourceFile) -> Spool:
    """For a server that only sends whole files. One at a time is kept on disk, for as long as its import lasts."""
    if (spool := _last_download.get(file)) is None:
        _last_download.clear()
        spool = Spool.filled_by(file.download)
        if spool.size() != file.size:
            raise file.changed()
        _last_download[file] = spool
    return spool


class PipedFile(SourceFile):
    """Standard input or another pipe. Asking for its size waits for its end."""

    __slots__ = ("_name", "_spool")

    def __init__(self, pipe: BinaryIO, name: str, owns_pipe: bool = False) -> None:
        if owns_pipe:
            weakref.finalize(self, pipe.close)
        self._name = self.path = name
        self._spool = Spool(pipe)
        self.modified = self.split = None
        self.streamed, self._comes_whole = 0, True
        self.storage = LocalStorage(tempfile.gettempdir())  # For what reading costs.

    @property
    def name(self) -> str:
        return self._name

    @property
    def local_path(self) -> None:
        return None

    @property
    def known_size(self) -> int:
        return 0

    @property
    def size(self) -> int:
        return self._spool.size()

    def open(self) -> BinaryIO:
        return io.BufferedReader(RangeReader(self._spool.read, self._spool.size), _BUFFER_BYTES)

    def read(self, offset: int, size: int) -> bytes:
        with self.open() as stream:
            stream.seek(offset)
            return stream.read(size)

    def _folder(self) -> None:
        return None
