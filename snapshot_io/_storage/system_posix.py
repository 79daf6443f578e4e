"""File calls on Linux, macOS and their like. system_windows has the same names."""

import errno
import fcntl
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

assert sys.platform != "win32"

T = TypeVar("T")

CAN_REPLACE_OPEN_FILES = True
# What a file system answers that has no way to sync a folder, as some on a network do.
NO_FOLDER_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP)

_NO_FULL_SYNC = (*NO_FOLDER_SYNC, errno.ENOTTY, errno.ENOSYS)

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


def close_locked(descriptor: int) -> None:
    # No LOCK_UN, which in a forked child would take the lock from the parent too.
    os.close(descriptor)
