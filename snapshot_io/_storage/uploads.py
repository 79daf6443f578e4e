"""New remote files, which are spooled to a local disk and then uploaded."""

import contextlib
import os
import tempfile
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from snapshot_io._base.errors import Problem
from snapshot_io._base.limits import MIB
from snapshot_io._base.profiling import timed
from snapshot_io._storage.base import OutputFile
from snapshot_io._storage.conditions import renamed_to

if TYPE_CHECKING:
    from snapshot_io._storage.remote import RemoteStorage

_UPLOAD_PART_BYTES = 16 * MIB
_MAX_UPLOAD_PARTS = 9000  # S3 takes 10,000.


class RemoteOutput(OutputFile):
    """A new remote file. It is spooled to a local temporary file, so that an upload that fails can be made again."""

    def __init__(self, storage: "RemoteStorage", name: str) -> None:
        self._storage = storage
        self._name = name
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115

    @timed("storage", lambda result, self, pieces: sum(map(len, pieces)))
    def write(self, pieces: Iterable[Any]) -> None:
        self._spool.writelines(pieces)

    @timed("storage")
    def finish(self) -> None:
        with self._spool:
            self._storage.request(self._name, self._upload)

    def _upload(self, filesystem: Any, path: str) -> None:
        size = self._spool.seek(0, os.SEEK_END)
        self._spool.seek(0)
        make_parent(filesystem, path)
        target = filesystem.open(path, "wb", block_size=max(_UPLOAD_PART_BYTES, size // _MAX_UPLOAD_PARTS))
        try:
            while part := self._spool.read(_UPLOAD_PART_BYTES):
                target.write(part)
            target.close()
        except BaseException:
            with contextlib.suppress(Exception):
                if filesystem.async_impl:
                    # Closing would make an object of the parts so far. Left alone, they are kept and charged for.
                    target.closed = True
                    target.discard()
                else:
                    target.close()
            raise

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._spool.close()


class WholeRemoteOutput(RemoteOutput):
    """A remote file that appears in one step with `finish`."""

    def __init__(self, storage: "RemoteStorage", overwrite: bool) -> None:
        super().__init__(storage, "")
        self._overwrite = overwrite

    def finish(self) -> None:
        if not self._overwrite and self._storage.is_file():
            raise FileExistsError(Problem(f"There is already a file at {self._storage.root}."))
        super().finish()

    def _upload(self, filesystem: Any, path: str) -> None:
        with contextlib.nullcontext(path) if filesystem.async_impl else renamed_to(filesystem, path) as target:
            super()._upload(filesystem, target)


def make_parent(filesystem: Any, path: str) -> None:
    # The asynchronous file systems are object stores: they have no folders, and this call would make a bucket.
    if not filesystem.async_impl:
        filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
