"""File calls on Windows. system_posix has the same names."""

import ctypes
import errno
import msvcrt
import os
import sys
import threading
import time
from collections.abc import Callable
from ctypes import wintypes
from typing import Any, TypeVar

assert sys.platform == "win32"

T = TypeVar("T")

CAN_REPLACE_OPEN_FILES = False
# Only some file systems flush a folder, and only for those who may write to it.
NO_FOLDER_SYNC = (errno.EINVAL, errno.EACCES, errno.EBADF)

_PATIENCE_SECONDS = 5.0
_POLL_SECONDS = 0.005

_GENERIC_READ = 0x80000000
_GENERIC_WRITE = 0x40000000
_FILE_SHARE_READ_WRITE = 3
_FILE_SHARE_DELETE = 4
_OPEN_EXISTING = 3
_FILE_FLAG_BACKUP_SEMANTICS = 0x02000000
_LOCKFILE_FAIL_IMMEDIATELY = 1
_LOCKFILE_EXCLUSIVE_LOCK = 2
_ERROR_INVALID_FUNCTION = 1
_ERROR_LOCK_VIOLATION = 33
_ERROR_NOT_SUPPORTED = 50
_ERROR_INVALID_NAME = 123


class _Overlapped(ctypes.Structure):
    """Windows's OVERLAPPED structure, which says where in a file a lock lies."""

    _fields_ = (
        ("Internal", wintypes.LPVOID),
        ("InternalHigh", wintypes.LPVOID),
        ("Offset", wintypes.DWORD),
        ("OffsetHigh", wintypes.DWORD),
        ("hEvent", wintypes.HANDLE),
    )


def _lock_position() -> _Overlapped:
    """Far past the end of the file, since nobody else can read a byte that is locked."""
    return _Overlapped(OffsetHigh=1 << 20)


_DWORD, _HANDLE = wintypes.DWORD, wintypes.HANDLE
_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateFileW.argtypes = (wintypes.LPCWSTR, _DWORD, _DWORD, wintypes.LPVOID, _DWORD, _DWORD, _HANDLE)
_kernel.CreateFileW.restype = _HANDLE
_kernel.CloseHandle.argtypes = (_HANDLE,)
_kernel.LockFileEx.argtypes = (_HANDLE, _DWORD, _DWORD, _DWORD, _DWORD, ctypes.POINTER(_Overlapped))
_kernel.UnlockFileEx.argtypes = (_HANDLE, _DWORD, _DWORD, _DWORD, ctypes.POINTER(_Overlapped))

_seek_locks = [threading.Lock() for _ in range(64)]


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    with _seek_locks[descriptor % len(_seek_locks)]:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.read(descriptor, size)


def patiently(call: Callable[..., T], *arguments: Any) -> T:
    """Access is denied for as long as a reader, a rename or a virus scanner has the file, so try for a while."""
    for _ in range(round(_PATIENCE_SECONDS / _POLL_SECONDS)):
        try:
            return call(*arguments)
        except PermissionError:
            time.sleep(_POLL_SECONDS)
    try:
        return call(*arguments)
    except PermissionError as error:
        error.strerror = f"{error.strerror}. Check the permissions, and close any program that has the file open"
        raise


def is_missing(error: OSError) -> bool:
    no_such_file = isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError)
    return no_such_file or error.winerror == _ERROR_INVALID_NAME


def _open(path: str, access: int, sharing: int, flags: int) -> int:
    if "\0" in path:
        raise ValueError("embedded null character in path")
    handle = _kernel.CreateFileW(path, access, sharing, None, _OPEN_EXISTING, flags, None)
    if handle == _HANDLE(-1).value:
        code = ctypes.get_last_error()
        raise OSError(None, ctypes.FormatError(code), path, code)
    try:
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
    except OSError:
        _kernel.CloseHandle(handle)
        raise


def open_to_read(path: str, briefly: bool) -> int:
    """A file that is removed while it is open may keep its name until it is closed.

    So a removal waits for those who read `briefly`, and the file is then gone. It doesn't wait for the others.
    """

    def attempt() -> int:
        try:
            return _open(path, _GENERIC_READ, _FILE_SHARE_READ_WRITE | (0 if briefly else _FILE_SHARE_DELETE), 0)
        except PermissionError:
            if os.path.isdir(path):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path) from None
            raise

    return patiently(attempt)


def open_folder(path: str) -> int:
    return _open(path, _GENERIC_WRITE, _FILE_SHARE_READ_WRITE | _FILE_SHARE_DELETE, _FILE_FLAG_BACKUP_SEMANTICS)


def sync_past_drive_cache(descriptor: int) -> bool:
    return False  # Here fsync does that.


def take_lock(descriptor: int, shared: bool, wait: bool) -> bool:
    flags = _LOCKFILE_FAIL_IMMEDIATELY | (0 if shared else _LOCKFILE_EXCLUSIVE_LOCK)
    while not _kernel.LockFileEx(msvcrt.get_osfhandle(descriptor), flags, 0, 1, 0, _lock_position()):
        code = ctypes.get_last_error()
        if code in (_ERROR_INVALID_FUNCTION, _ERROR_NOT_SUPPORTED):
            raise OSError(errno.ENOLCK, ctypes.FormatError(code))
        if code != _ERROR_LOCK_VIOLATION:
            raise ctypes.WinError(code)
        if not wait:
            return False
        # Ctrl-C couldn't end a wait inside LockFileEx.
        time.sleep(_POLL_SECONDS)
    return True


def most_held_files() -> int:
    return 0  # An open file would keep its folder from being renamed.


def hold(descriptor: int, number: int) -> None:
    raise OSError(errno.ENOLCK, "Files are not held on Windows")


def is_held(descriptor: int, number: int) -> bool:
    return False


def close_locked(descriptor: int) -> None:
    # Closing alone lets go only in the system's own time.
    _kernel.UnlockFileEx(msvcrt.get_osfhandle(descriptor), 0, 1, 0, _lock_position())
    os.close(descriptor)
