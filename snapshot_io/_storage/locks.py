"""Locks on local files, which the system drops when their process ends, and how writers take turns without them."""

import contextlib
import errno
import gc
import os
import time
import weakref
from collections.abc import Iterator

from snapshot_io._base.errors import escaped
from snapshot_io._storage.base import Entry, Storage
from snapshot_io._storage.system import system

_SWITCH = "SNAPSHOT_IO_LOCKS"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)
_exclusive: "weakref.WeakSet[FileLock]" = weakref.WeakSet()
# By a file's device and inode, and a number. All that hold the same share one descriptor.
_held: "weakref.WeakValueDictionary[tuple[int, int, int], FileLock]" = weakref.WeakValueDictionary()
_MARK_PREFIX = ".snapshot.unlocked-"
_TURN_NAME = ".snapshot.committing"
_POLL_SECONDS = 0.02
# A commit takes a moment, so a turn that lasts this long is a dead writer's.
_LONGEST_TURN_SECONDS = 60.0


class NoLocksError(OSError):
    """The error for a file system that has no locks."""


def locks_are_on() -> bool:
    setting = os.environ.get(_SWITCH) or "on"
    if setting.lower() not in ("on", "off"):
        raise ValueError(f"The environment variable {_SWITCH} must be 'on' or 'off', not {setting!r}.")
    return setting.lower() == "on"


class FileLock:
    """A lock on a file, held until `release` or garbage collection."""

    def __init__(self, path: str, descriptor: int) -> None:
        self._path = path
        self.release = weakref.finalize(self, system.close_locked, descriptor)

    def release_and_remove(self) -> None:
        """Let go of an exclusive lock, and remove its file if that can be done."""
        if not self.release.alive:
            return
        try:
            if not system.CAN_REPLACE_OPEN_FILES:
                # If another takes the lock in between, it has the file open, and the removal fails as it should.
                self.release()
            with contextlib.suppress(OSError):
                os.unlink(self._path)
        finally:
            self.release()

    def __enter__(self) -> "FileLock":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


def lock_file(path: str, *, shared: bool = False, wait: bool = False, create: bool = False) -> FileLock | None:
    """Lock a file, or return None if another holds it. With locks switched off, the result keeps nobody out."""
    flags = (os.O_RDONLY if shared else os.O_RDWR) | (os.O_CREAT if create else 0)
    while True:
        descriptor = system.patiently(os.open, path, flags, 0o666)
        lock = FileLock(path, descriptor)
        if not shared:
            _exclusive.add(lock)
        try:
            if locks_are_on() and not _take(path, descriptor, shared, wait):
                lock.release()
                return None
            # The last holder may have removed the file before it let go.
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    return lock
        except BaseException:
            lock.release()
            raise
        lock.release()


def _take(path: str, descriptor: int, shared: bool, wait: bool) -> bool:
    try:
        return system.take_lock(descriptor, shared, wait)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        raise NoLocksError(
            error.errno,
            f"The file system of {escaped(os.path.dirname(path))} has no file locks ({error.strerror}). Mount it with "
            f"locks (on Lustre, -o flock), use another folder, or set the environment variable {_SWITCH}=off. "
            "Without locks, a second writer is refused only when it commits.",
        ) from None


def hold(path: str, number: int) -> FileLock | None:
    """Show other processes that a file is in use under some number. It needs no write access, and keeps nobody out."""
    with contextlib.suppress(OSError):
        key = _held_as(path, number)
        if (lock := _held.get(key)) is None and len(_held) < system.most_held_files():
            lock = FileLock(path, descriptor := system.open_to_read(path, briefly=False))
            system.hold(descriptor, number)
            _held[key] = lock
        return lock
    return None


def is_held(path: str, number: int) -> bool:
    with contextlib.suppress(OSError):
        if _held_as(path, number) in _held:
            gc.collect()  # The holder may be garbage.
        with FileLock(path, descriptor := system.open_to_read(path, briefly=True)):
            return system.is_held(descriptor, number)
    return False


def _held_as(path: str, number: int) -> tuple[int, int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino, number


def _let_go_in_child() -> None:
    # Otherwise a forked worker that outlives its writer would keep the path locked.
    for lock in list(_exclusive):
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)


def new_mark_name() -> str:
    """A writer without a lock leaves an empty file, so that those who do have locks don't take it for dead."""
    return _MARK_PREFIX + os.urandom(8).hex()


def marks_in(storage: Storage) -> dict[str, Entry]:
    return {name: entry for name, entry in storage.list().items() if name.startswith(_MARK_PREFIX)}


def all_writers_lock(storage: Storage) -> bool:
    """Whether whoever gets this folder's lock can be sure that no other writer is alive."""
    return storage.can_lock and not marks_in(storage)


@contextlib.contextmanager
def turn_to_commit(folder: str) -> Iterator[None]:
    """Only one writer can create a file, even where there are no locks."""
    path = os.path.join(folder, _TURN_NAME)
    while True:
        try:
            os.close(system.patiently(os.open, path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
            break
        except FileExistsError:
            _wait_out(path)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            system.patiently(os.unlink, path)


def _wait_out(path: str) -> None:
    def identity() -> tuple[int, int]:
        status = os.lstat(path)
        return status.st_ino, status.st_mtime_ns

    # The file's own age would depend on another machine's clock.
    deadline = time.monotonic() + _LONGEST_TURN_SECONDS
    with contextlib.suppress(FileNotFoundError):
        first_seen = identity()
        while identity() == first_seen:
            if time.monotonic() >= deadline:
                system.patiently(os.unlink, path)
                return
            time.sleep(_POLL_SECONDS)
