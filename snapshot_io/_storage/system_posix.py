"""File calls on Linux, macOS and their like. system_windows has the same names."""

import errno
import fcntl
import os
import resource
import struct
import sys
from collections.abc import Callable
from typing import Any, TypeVar

assert sys.platform != "win32"

T = TypeVar("T")

CAN_REPLACE_OPEN_FILES = True
# What a file system answers that has no way to sync a folder, as some on a network do.
NO_FOLDER_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP)

_NO_FULL_SYNC = (*NO_FOLDER_SYNC, errno.ENOTTY, errno.ENOSYS)

# Linux's struct flock. Its locks on an open file, unlike those of a process, outlast the closing of other descriptors.
_BYTE_LOCK = struct.Struct("hhqqq")
_LOCKS_BYTES = sys.platform == "linux"

read_at = os.pread


def patiently(call: Callable[..., T], *arguments: Any) -> T:
    return call(*arguments)


def is_missing(error: OSError) -> bool:
    return isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError)


def open_to_read(path: str, briefly: bool) -> int:
    # Without O_NONBLOCK, opening a named pipe would hang.
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)


def open_folder(path: str) -> int:
    return os.open(path, os.O_RDONLY)


def sync_past_drive_cache(descriptor: int) -> bool:
    """On macOS, fsync leaves the data in the drive's cache. False if fsync is all that there is."""
    command = getattr(fcntl, "F_FULLFSYNC", None)
    if command is None:
        return False
    try:
        fcntl.fcntl(descriptor, command)
    except OSError as error:
        if error.errno not in _NO_FULL_SYNC:
            raise
        return False
    return True


def take_lock(descriptor: int, shared: bool, wait: bool) -> bool:
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


def most_held_files() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit // 4


def hold(descriptor: int, number: int) -> None:
    """Take a shared lock on one byte of a file, or where that can't be done on all of it."""
    if _LOCKS_BYTES:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _BYTE_LOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, number, 1, 0))
    else:
        take_lock(descriptor, shared=True, wait=True)


def is_held(descriptor: int, number: int) -> bool:
    if not _LOCKS_BYTES:
        return not take_lock(descriptor, shared=False, wait=False)
    found = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _BYTE_LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, number, 1, 0))
    return bool(_BYTE_LOCK.unpack(found)[0] != fcntl.F_UNLCK)


def close_locked(descriptor: int) -> None:
    # No LOCK_UN, which in a forked child would take the lock from the parent too.
    os.close(descriptor)
