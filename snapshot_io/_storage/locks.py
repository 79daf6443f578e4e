"""Locks on local files. The system drops them when their process dies, so none can go stale."""

import contextlib
import os
import sys
import weakref

if sys.platform == "win32":
    import msvcrt

    def _take(descriptor: int, shared: bool, wait: bool) -> None:
        # Windows has no shared lock here, but it refuses to remove a file that is open, which serves as one.
        if not shared:
            msvcrt.locking(descriptor, msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)

    _BUSY = PermissionError
else:
    import fcntl

    def _take(descriptor: int, shared: bool, wait: bool) -> None:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))

    _BUSY = BlockingIOError

_exclusive: "weakref.WeakSet[FileLock]" = weakref.WeakSet()


class FileLock:
    """Held until `release` or garbage collection."""

    def __init__(self, descriptor: int) -> None:
        self.release = weakref.finalize(self, os.close, descriptor)

    def __enter__(self) -> "FileLock":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


def lock_file(path: str, *, shared: bool = False, wait: bool = False, create: bool = False) -> FileLock | None:
    """Lock a file, or return None if another holds it. A holder may remove the file before it lets go."""
    while True:
        descriptor = os.open(path, (os.O_RDONLY if shared else os.O_RDWR) | (os.O_CREAT if create else 0), 0o666)
        lock = FileLock(descriptor)
        if not shared:
            _exclusive.add(lock)
        try:
            _take(descriptor, shared, wait)
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    return lock
        except BaseException as error:
            lock.release()
            if isinstance(error, _BUSY):
                return None
            raise
        lock.release()


def _let_go_in_child() -> None:
    # Otherwise a forked worker that outlives its writer would keep the path locked.
    for lock in list(_exclusive):
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)
