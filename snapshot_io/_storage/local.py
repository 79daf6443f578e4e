"""A folder on this machine. No file stays open between reads, so a reader is safe to fork and has no handle to leak."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterable
from typing import Any

from snapshot_io._errors import IncompleteSnapshotError, missing
from snapshot_io._limits import GIB, KIB, MIB
from snapshot_io._profiling.stages import timed
from snapshot_io._storage.base import Entry, InputFile, OutputFile, Storage, WriterBusyError
from snapshot_io._storage.locks import lock_file

LOCK_NAME = ".snapshot.lock"
STAGED_SUFFIX = ".staged"

_BINARY = getattr(os, "O_BINARY", 0)
# Without O_NONBLOCK, opening a named pipe would hang.
_READ_FLAGS = os.O_RDONLY | _BINARY | getattr(os, "O_NONBLOCK", 0)
_NO_FILE = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


def _seek_and_read(descriptor: int, size: int, offset: int) -> bytes:
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.read(descriptor, size)


_pread = getattr(os, "pread", _seek_and_read)


class _Input(InputFile):
    __slots__ = ("_descriptor", "_path")

    def __init__(self, path: str) -> None:
        self._path = path
        try:
            self._descriptor = os.open(path, _READ_FLAGS)
        except _NO_FILE:
            raise missing(path) from None

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    @timed("storage", lambda result, *arguments: len(result))
    def read(self, offset: int, size: int) -> bytes:
        if size > 16 * MIB:
            # The read allocates `size` bytes first, and the size may come from a damaged file.
            size = max(0, min(size, self.size() - offset))
        try:
            data: bytes = _pread(self._descriptor, size, offset)
            while len(data) < size and (
                more := _pread(self._descriptor, min(size - len(data), GIB), offset + len(data))
            ):
                data += more
        except IsADirectoryError:
            raise missing(self._path) from None
        except OSError as error:
            error.filename = self._path
            raise
        return data

    def close(self) -> None:
        os.close(self._descriptor)


class _Output(OutputFile):
    def __init__(self, path: str) -> None:
        self._path = path
        _make_folders(os.path.dirname(path))
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY, 0o666)

    @timed("storage", lambda result, self, pieces: sum(map(len, pieces)))
    def write(self, pieces: Iterable[Any]) -> None:
        self._unpark()
        small = bytearray()
        for piece in pieces:
            if len(piece) < 16 * KIB:
                small += piece
            else:
                self._write_all(small)
                self._write_all(piece)
                small = bytearray()
        self._write_all(small)

    def _write_all(self, data: Any) -> None:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        except OSError as error:
            error.filename = self._path
            raise

    def park(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def _unpark(self) -> None:
        if self._descriptor < 0:
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | _BINARY)

    @timed("storage")
    def finish(self) -> None:
        self._unpark()
        os.fsync(self._descriptor)
        self.park()
        _sync_folder(os.path.dirname(self._path))

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.park()


def _sync_folder(path: str) -> None:
    if os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems have no such call for folders.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def _make_folders(path: str) -> bool:
    """Make a folder and its parents durably, and say whether it is new."""
    if os.path.isdir(path):
        return False
    parent = os.path.dirname(path)
    _make_folders(parent)
    try:
        os.mkdir(path)
    except FileExistsError:
        if not os.path.isdir(path):
            raise NotADirectoryError(errno.ENOTDIR, "This has to be a folder", path) from None
        return False
    _sync_folder(parent)
    return True


class LocalStorage(Storage):
    can_lock = True

    def __init__(self, path: str) -> None:
        self.root = os.path.realpath(os.path.expanduser(path))
        self._prefix = os.path.join(self.root, "")

    def at(self, root: str) -> Storage:
        return LocalStorage(root)

    def open(self, name: str) -> InputFile:
        return _Input(self._prefix + name)

    def read_small(self, name: str, limit: int) -> bytes | None:
        try:
            with self.open(name) as file:
                return bytes(file.read(0, min(file.size(), limit)))
        except IncompleteSnapshotError:
            return None

    def list(self, name: str = "") -> dict[str, Entry]:
        entries = {}
        with contextlib.suppress(*_NO_FILE), os.scandir(self._prefix + name) as found:
            for entry in found:
                with contextlib.suppress(FileNotFoundError):
                    status = entry.stat()
                    entries[entry.name] = Entry(entry.is_dir(), status.st_size, status.st_mtime)
        return entries

    def is_file(self, name: str = "") -> bool:
        return os.path.isfile(self.describe(name))

    def create(self, name: str) -> OutputFile:
        return _Output(self._prefix + name)

    def publish(self, files: dict[str, bytes], exclusive: bool = False) -> None:
        # Everything is written before anything is renamed, so that a full disk changes nothing.
        try:
            for name, data in files.items():
                self.remove(name + STAGED_SUFFIX)
                file = self.create(name + STAGED_SUFFIX)
                try:
                    file.write([data])
                    file.finish()
                finally:
                    file.discard()
            for name in files:
                os.replace(self._prefix + name + STAGED_SUFFIX, self._prefix + name)
                _sync_folder(os.path.dirname(self._prefix + name))
        except BaseException:
            for name in files:
                with contextlib.suppress(OSError):
                    self.remove(name + STAGED_SUFFIX)
            raise

    def _owns(self, name: str) -> bool:
        """False behind a linked folder, whose files may be another snapshot's."""
        folder = os.path.dirname(os.path.normpath(self._prefix + name))
        return os.path.realpath(folder) == folder

    def remove(self, name: str) -> None:
        if self._owns(name):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                os.unlink(self._prefix + name)

    def remove_if_empty(self, name: str) -> None:
        if self._owns(name):
            with contextlib.suppress(OSError):
                os.rmdir(self._prefix + name)

    def lock(self) -> Callable[[], None]:
        while True:
            is_new = _make_folders(self.root)
            # A writer that gives up removes its empty folder, perhaps just now.
            with contextlib.suppress(FileNotFoundError):
                lock = lock_file(self._prefix + LOCK_NAME, create=True)
                break
        if lock is None:
            raise WriterBusyError(f"Another writer is at work in {self.root}. Wait for it, or write somewhere else.")

        def release() -> None:
            with lock, contextlib.suppress(OSError):
                self.remove(LOCK_NAME)
            if is_new:
                self.remove_if_empty("")

        return release

    def is_locked(self) -> bool:
        try:
            return lock_file(self._prefix + LOCK_NAME, shared=True) is None
        except FileNotFoundError:
            return False

    def lease(self, name: str) -> object:
        try:
            return lock_file(self._prefix + name, shared=True, wait=True)
        except OSError:
            return None
