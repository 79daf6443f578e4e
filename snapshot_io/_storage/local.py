"""Local storage and its files. Between reads, a reader has only the one handle that holds its revision."""

import contextlib
import errno
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from snapshot_io._base.errors import IncompleteSnapshotError, missing
from snapshot_io._base.limits import GIB, KIB, MIB
from snapshot_io._base.profiling import timed
from snapshot_io._base.threads import Task, TaskQueue
from snapshot_io._storage.base import Entry, FileChanged, InputFile, OutputFile, Storage, WriterBusyError, partial_name
from snapshot_io._storage.locks import (
    FileLock,
    NoLocksError,
    all_writers_lock,
    hold,
    is_held,
    lock_file,
    locks_are_on,
    new_mark_name,
    turn_to_commit,
)
from snapshot_io._storage.system import system

LOCK_NAME = ".snapshot.lock"
STAGED_SUFFIX = ".staged"
HISTORY_FOLDER = "revisions"
_METADATA_NAME = "snapshot.metadata"
_BINARY = getattr(os, "O_BINARY", 0)
_LOCK_ATTEMPTS = 100
_EARLY_SYNC_BYTES = 4 * MIB


def can_sync_early(descriptor: int) -> bool:
    """Only on a disk's own file system. On a mounted bucket, a sync uploads the whole file, and may end it."""
    return sys.platform == "linux" and os.major(os.fstat(descriptor).st_dev) != 0


def _sync_and_close(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _LocalInput(InputFile):
    """A local file that is open for reading."""

    __slots__ = ("_descriptor", "_path")

    def __init__(self, path: str, briefly: bool = False) -> None:
        self._path = path
        try:
            self._descriptor = system.open_to_read(path, briefly)
        except OSError as error:
            if system.is_missing(error):
                raise missing(path) from None
            raise

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    @timed("storage", lambda result, *arguments: len(result))
    def read(self, offset: int, size: int) -> bytes:
        if size > 16 * MIB:
            # The read allocates `size` bytes first, and the size may come from a damaged file.
            size = max(0, min(size, self.size() - offset))
        try:
            data: bytes = system.read_at(self._descriptor, size, offset)
            while len(data) < size and (
                more := system.read_at(self._descriptor, min(size - len(data), GIB), offset + len(data))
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


def _create_like(path: str, model: str, extra_mode: int) -> int:
    """Create a file that nobody may read who can't read `model`, if there is one, and return its descriptor."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY
    try:
        old = os.stat(model)
    except OSError:
        old = None
    if old is None or sys.platform == "win32":
        return os.open(path, flags, 0o666)
    descriptor = os.open(path, flags, 0o600)
    # Only root can give a file away, and some file systems have neither owners nor permissions.
    for owner in (-1, old.st_uid):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, old.st_gid)
    with contextlib.suppress(OSError):
        mode = old.st_mode & 0o777 | extra_mode
        if os.fstat(descriptor).st_gid != old.st_gid:
            mode &= ~0o070 | mode << 3  # Another group gets no more than everybody had.
        os.fchmod(descriptor, mode)
    return descriptor


class _LocalOutput(OutputFile):
    """A new local file. Only those who may read the file `like` may read it."""

    def __init__(self, path: str, like: str, extra_mode: int = 0) -> None:
        self._path = path
        _make_folders(os.path.dirname(path))
        self._descriptor = _create_like(path, like, extra_mode)
        self._unsynced_bytes = 0
        self._early_sync: Task[None] | None = None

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
        self._unsynced_bytes += len(rest)
        try:
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        except OSError as error:
            error.filename = self._path
            raise

    def sync_early(self) -> None:
        if self._unsynced_bytes < _EARLY_SYNC_BYTES or not (self._early_sync is None or self._early_sync.is_done):
            return
        self._await_early_sync()
        self._unpark()
        self._unsynced_bytes = 0
        if can_sync_early(self._descriptor):
            with contextlib.suppress(OSError):  # There may be no descriptor to spare.
                self._early_sync = TaskQueue(1).submit(partial(_sync_and_close, os.dup(self._descriptor)))

    def _await_early_sync(self) -> None:
        """The system reports a failure once, so a later sync may not show it."""
        sync, self._early_sync = self._early_sync, None
        try:
            if sync is not None:
                sync.result()
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._path) from None

    def park(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def _unpark(self) -> None:
        if self._descriptor < 0:
            self._descriptor = system.patiently(os.open, self._path, os.O_WRONLY | os.O_APPEND | _BINARY)

    @timed("storage")
    def finish(self) -> None:
        self._unpark()
        _sync(self._descriptor)
        self._await_early_sync()
        self.park()
        _sync_folder(os.path.dirname(self._path))

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.park()
        if self._early_sync is not None:
            self._early_sync.wait()


class _WholeLocalOutput(_LocalOutput):
    """A local file that is written under a hidden name, and gets its own name in `finish`."""

    def __init__(self, path: str, overwrite: bool) -> None:
        try:
            super().__init__(os.path.join(os.path.dirname(path), partial_name()), like=path)
        except OSError as error:
            error.filename = path
            raise
        self._final_path, self._overwrite = path, overwrite

    def finish(self) -> None:
        super().finish()
        if self._overwrite or not self._link():
            system.patiently(os.replace, self._path, self._final_path)
        self.discard()
        _sync_folder(os.path.dirname(self._path))

    def _link(self) -> bool:
        """Unlike a rename, this can't replace a file that has come meanwhile. Not every file system has links."""
        try:
            os.link(self._path, self._final_path)
        except OSError:
            if os.path.lexists(self._final_path):
                raise FileExistsError(errno.EEXIST, "There is already such a file", self._final_path) from None
            return False
        return True

    def discard(self) -> None:
        super().discard()
        with contextlib.suppress(OSError):
            os.unlink(self._path)


def _sync(descriptor: int) -> None:
    if not system.sync_past_drive_cache(descriptor):
        os.fsync(descriptor)


def _sync_folder(path: str) -> None:
    try:
        descriptor = system.open_folder(path)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in system.NO_FOLDER_SYNC:
            raise


def _make_folders(path: str) -> bool:
    """Make a folder and its parents durably, and say whether it is new."""
    if os.path.isdir(path):
        return False
    parent = os.path.dirname(path)
    if parent == path:
        raise FileNotFoundError(errno.ENOENT, "There is no such drive or share. Connect it, or write elsewhere", path)
    _make_folders(parent)
    try:
        system.patiently(os.mkdir, path)
    except FileExistsError:
        if not os.path.isdir(path) and os.path.lexists(path):
            raise NotADirectoryError(errno.ENOTDIR, "This has to be a folder", path) from None
        return False
    _sync_folder(parent)
    return True


class LocalStorage(Storage):
    """A folder on this machine."""

    def __init__(self, path: str) -> None:
        self.root = os.path.realpath(os.path.expanduser(path))
        self._prefix = os.path.join(self.root, "")
        self.can_lock = locks_are_on()

    def _path(self, name: str) -> str:
        return self._prefix + name.replace("/", os.sep)

    def describe(self, name: str = "") -> str:
        return self._path(name) if name else self.root

    def at(self, root: str) -> Storage:
        return LocalStorage(root)

    def open(self, name: str) -> InputFile:
        return _LocalInput(self._path(name))

    def local_path(self, name: str) -> str:
        return self._path(name)

    def read_small(self, name: str, limit: int) -> bytes | None:
        try:
            with _LocalInput(self._path(name), briefly=True) as file:
                return bytes(file.read(0, min(file.size(), limit)))
        except IncompleteSnapshotError:
            return None

    def list(self, name: str = "") -> dict[str, Entry]:
        entries = {}
        try:
            with os.scandir(self._path(name)) as found:
                for entry in found:
                    with contextlib.suppress(FileNotFoundError):
                        status = entry.stat()
                        entries[entry.name] = Entry(entry.is_dir(), status.st_size, status.st_mtime)
        except OSError as error:
            if not system.is_missing(error):
                raise
        return entries

    def is_file(self, name: str = "") -> bool:
        return os.path.isfile(self.describe(name))

    def create(self, name: str) -> OutputFile:
        # A snapshot that was made private stays so. A file that is parked has to be opened for writing again.
        return _LocalOutput(self._path(name), like=self._path(_METADATA_NAME), extra_mode=0o600)

    def create_whole(self, overwrite: bool) -> OutputFile:
        return _WholeLocalOutput(self.root, overwrite)

    def swap(self, name: str, expected: bytes | None, data: bytes, beside: dict[str, bytes]) -> None:
        _make_folders(self.root)
        with contextlib.nullcontext() if all_writers_lock(self) else turn_to_commit(self.root):
            if self.read_small(name, len(expected or b"") + 1) != expected:
                raise FileChanged
            # The old file may need the old ones beside it until it is replaced.
            self.publish(beside | {name: data} if expected is None else {name: data} | beside)

    def publish(self, files: dict[str, bytes]) -> None:
        staged = {name: name + (partial_name() if name.startswith(HISTORY_FOLDER) else STAGED_SUFFIX) for name in files}
        # Everything is written before anything is renamed, so that a full disk changes nothing.
        try:
            for name, data in files.items():
                self.remove(staged[name])
                file = self.create(staged[name])
                try:
                    file.write([data])
                    file.finish()
                finally:
                    file.discard()
            for name in files:
                system.patiently(os.replace, self._path(staged[name]), self._path(name))
                _sync_folder(os.path.dirname(self._path(name)))
        except BaseException:
            for name in files:
                with contextlib.suppress(OSError):
                    self.remove(staged[name])
            raise

    def _owns(self, name: str) -> bool:
        """False behind a linked folder, whose files may be another snapshot's."""
        folder = os.path.dirname(os.path.normpath(self._path(name)))
        return os.path.normcase(os.path.realpath(folder)) == os.path.normcase(folder)

    def remove(self, name: str) -> None:
        if self._owns(name):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                system.patiently(os.unlink, self._path(name))

    def remove_if_empty(self, name: str) -> None:
        if self._owns(name):
            with contextlib.suppress(OSError):
                os.rmdir(self._path(name))

    def lock(self) -> Callable[[], None]:
        attempts = _LOCK_ATTEMPTS
        while True:
            is_new = _make_folders(self.root)
            try:
                let_go = self._take_lock() if self.can_lock else self._leave_mark()
                break
            except FileNotFoundError:
                # A writer that gives up removes its empty folder, perhaps just now.
                if not (attempts := attempts - 1):
                    raise
            except NoLocksError:
                if is_new:
                    self.remove(LOCK_NAME)
                    self.remove_if_empty("")
                raise

        def release() -> None:
            with contextlib.suppress(OSError):
                let_go()
            if is_new:
                self.remove_if_empty("")

        return release

    def _take_lock(self) -> Callable[[], None]:
        lock = lock_file(self._path(LOCK_NAME), create=True)
        if lock is None:
            raise WriterBusyError(f"Another writer is at work in {self.root}. Wait for it, or write somewhere else.")
        return lock.release_and_remove

    def _leave_mark(self) -> Callable[[], None]:
        name = new_mark_name()
        self.create(name).discard()
        return lambda: self.remove(name)

    def is_locked(self) -> bool:
        try:
            return lock_file(self._path(LOCK_NAME), shared=True) is None
        except FileNotFoundError:
            return False

    def lease(self, name: str) -> object:
        try:
            return self._lock_for_readers(name, shared=True)
        except OSError:
            return None

    def hold(self, name: str, number: int) -> object:
        return hold(self._path(name), number) if self.can_lock else None

    def is_held(self, name: str, number: int) -> bool:
        return self.can_lock and is_held(self._path(name), number)

    @contextlib.contextmanager
    def without_readers(self, name: str) -> Iterator[bool]:
        """Say whether a file is free of leases. If it is, new ones wait until the block ends."""
        lock = self._lock_for_readers(name, shared=False)
        try:
            yield lock is not None
        finally:
            if lock is not None and system.CAN_REPLACE_OPEN_FILES:
                lock.release()
            elif lock is not None:
                lock.release_and_remove()

    def _lock_for_readers(self, name: str, shared: bool) -> FileLock | None:
        if system.CAN_REPLACE_OPEN_FILES:
            return lock_file(self._path(name), shared=shared, wait=shared)
        # A lock on the file itself would keep it open, and so block a commit.
        return lock_file(self._path(f".{name}.lease"), shared=shared, wait=shared, create=True)
