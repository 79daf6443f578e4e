"""A remote archive as a file for `tarfile` and `zipfile`, which would take a short or wrong reply for its end."""

import io
import tempfile
import weakref
from typing import Any, BinaryIO

from snapshot_io._errors import IncompleteSnapshotError, Problem
from snapshot_io._limits import MIB
from snapshot_io._storage.base import NoRangesError, Storage
from snapshot_io._storage.failures import Settled

_WHOLE_BYTES = 5 * MIB


def _part_of(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


class _RemoteFile(io.RawIOBase):
    def __init__(self, storage: Storage) -> None:
        self.name = storage.root  # Its suffix tells how a tar is compressed.
        self._storage = storage
        self._file = storage.open("")
        self._position = 0
        try:
            self._size = self._file.size()
        except IncompleteSnapshotError:
            raise FileNotFoundError(f"there is no file {self.name}") from None
        except OSError as failure:
            raise Settled(failure) from None
        self._whole: BinaryIO | None = io.BytesIO(self._fetch(0, self._size)) if self._size <= _WHOLE_BYTES else None

    def _fetch(self, offset: int, size: int) -> Any:
        try:
            try:
                data, present_size = self._file.read(offset, size), self._file.size()
            except NoRangesError:
                whole = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, whole.close)
                self._storage.download("", whole)
                data, present_size, self._whole = _part_of(whole, offset, size), whole.seek(0, io.SEEK_END), whole
            if present_size == self._size:
                return data
        except IncompleteSnapshotError:
            pass
        except OSError as failure:
            raise Settled(failure) from None
        raise Settled(
            OSError(Problem(f"{self.name} has been changed or removed since it was opened.", "Open it again."))
        )

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, size = self._position, len(buffer)
        data = self._fetch(start, size) if self._whole is None else _part_of(self._whole, start, size)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def open_archive(storage: Storage) -> io.BufferedReader:
    """The file that is the root of `storage`."""
    return io.BufferedReader(_RemoteFile(storage), MIB)
