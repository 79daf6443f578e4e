"""New remote files, which are spooled to a local disk and then uploaded, perhaps in the background."""

import contextlib
import os
import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Iterable
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from snapshot_io._base.errors import Problem
from snapshot_io._base.limits import MIB
from snapshot_io._base.profiling import timed
from snapshot_io._base.threads import Task, TaskQueue
from snapshot_io._storage.base import OutputFile

if TYPE_CHECKING:
    from snapshot_io._storage.remote import RemoteStorage

_UPLOAD_PART_BYTES = 16 * MIB
_MAX_UPLOAD_PARTS = 9000  # S3 takes 10,000.
_MAX_UPLOADS = 2  # For one writer at a time.


class _Cancelled(BaseException):
    """The sign that an upload is no longer wanted. It is no Exception, so no request is tried again for it."""


class _Turn:
    """An upload's place in the background: whether it may go on, and when its file may appear."""

    def __init__(self, cancelled: list[bool], previous: "_Turn | None" = None) -> None:
        self._cancelled = cancelled  # It is shared, and empty until then.
        self._previous: SimpleQueue[bool] | None = None if previous is None else previous.has_arrived
        self.has_arrived: SimpleQueue[bool] = SimpleQueue()

    def check(self) -> None:
        if self._cancelled:
            raise _Cancelled

    def wait(self) -> None:
        """Return once the previous file is there."""
        if self._previous is not None and not self._previous.get():
            raise _Cancelled
        self._previous = None


class RemoteOutput(OutputFile):
    """A new remote file. It is spooled to a local temporary file, so that an upload that fails can be made again."""

    def __init__(self, storage: "RemoteStorage", name: str) -> None:
        self._storage = storage
        self._name = name
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._turn = _Turn([])

    @property
    def size(self) -> int:
        return self._spool.seek(0, os.SEEK_END)

    @property
    def uploads_side_by_side(self) -> bool:
        """Whether the store shows a file only once it is whole, and one upload can't keep another from its client."""
        return self._storage.files_at_once > 1 and self._storage.request("", lambda system, path: system.async_impl)

    @timed("storage", lambda result, self, pieces: sum(map(len, pieces)))
    def write(self, pieces: Iterable[Any]) -> None:
        self._spool.writelines(pieces)

    @timed("storage")
    def finish(self) -> None:
        with self._spool:
            self._storage.request(self._name, self._upload)

    def finish_in(self, turn: _Turn) -> None:
        self._turn, has_arrived = turn, False
        try:
            self.finish()
            has_arrived = True
        finally:
            turn.has_arrived.put(has_arrived)

    def _upload(self, filesystem: Any, path: str) -> None:
        size = self.size
        self._spool.seek(0)
        make_parent(filesystem, path)
        target = filesystem.open(path, "wb", block_size=max(_UPLOAD_PART_BYTES, size // _MAX_UPLOAD_PARTS))
        try:
            for offset in range(0, size, _UPLOAD_PART_BYTES):
                # A file of one part takes only a moment, and a resume can use it.
                if offset:
                    self._turn.check()
                target.write(self._spool.read(_UPLOAD_PART_BYTES))
            self._turn.wait()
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
        from snapshot_io._storage.conditions import renamed_to  # A local write has no use for what that imports.

        with contextlib.nullcontext(path) if filesystem.async_impl else renamed_to(filesystem, path) as target:
            super()._upload(filesystem, target)


class Uploads:
    """One writer's files on their way to being durable. Remote ones are uploaded while the next is written.

    With `in_order`, a file appears only after those before it, so that a killed writer leaves no gap.
    """

    def __init__(self, in_background: bool, in_order: bool) -> None:
        self._in_background = in_background
        self._in_order = in_order
        self._queue = TaskQueue(_MAX_UPLOADS)
        self._tasks: deque[Task[None]] = deque()
        self._cancelled: list[bool] = []  # Unlike an Event, it has no lock for a Ctrl-C to leave locked.
        self._last: _Turn | None = None

    def finish(self, file: OutputFile) -> None:
        """Start to finish a file, once there is a place for it. Only `wait` tells that it is finished."""
        if not self._in_background or not isinstance(file, RemoteOutput):
            file.finish()
            return
        self._wait_until(_MAX_UPLOADS - 1 if file.uploads_side_by_side else 0)
        has_room_for_more = shutil.disk_usage(tempfile.gettempdir()).free > 2 * file.size
        turn = self._last = _Turn(self._cancelled, self._last if self._in_order else None)
        self._tasks.append(self._queue.submit(lambda: file.finish_in(turn)))
        if not has_room_for_more:
            self.wait()

    def raise_if_failed(self) -> None:
        self._wait_until(_MAX_UPLOADS)

    def wait(self) -> None:
        self._wait_until(0)

    def _wait_until(self, most: int) -> None:
        while self._tasks and (len(self._tasks) > most or self._tasks[0].is_done):
            self._tasks.popleft().result()

    def cancel(self) -> None:
        """Return once each upload is complete or aborted, without raising."""
        self._cancelled.append(True)
        # The garbage collector may end a forgotten writer on the very thread that does the uploading.
        if threading.current_thread().name == "fsspecIO":
            self._queue.finish(0)
        else:
            self._queue.finish()


def make_parent(filesystem: Any, path: str) -> None:
    # The asynchronous file systems are object stores: they have no folders, and this call would make a bucket.
    if not filesystem.async_impl:
        filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
