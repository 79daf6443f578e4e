"""A folder behind an fsspec URL."""

import contextlib
import copy
import os
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import fsspec

from snapshot_io._errors import SnapshotExistsError, missing
from snapshot_io._limits import MIB
from snapshot_io._profiling.stages import timed
from snapshot_io._storage.base import Entry, InputFile, OutputFile, Storage
from snapshot_io._storage.download_cache import DownloadCache

T = TypeVar("T")

_RETRY_DELAYS = (0.1, 0.3, 0.9, 2.7)
_PERMANENT = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
_NO_FILE = (FileNotFoundError, IsADirectoryError, NotADirectoryError)
_UPLOAD_PART_BYTES = 16 * MIB


def _as_os_error(error: Exception, url: str, outcome: str) -> OSError:
    if isinstance(error, _PERMANENT):
        return type(error)(f"{url}: {error}")
    return OSError(f"{url}: {type(error).__name__}: {error}. {outcome}")


def _with_retries(request: Callable[[], T], url: str, retry: bool) -> T:
    delays = list(_RETRY_DELAYS) if retry else []
    attempts = len(delays) + 1
    while True:
        try:
            return request()
        except Exception as error:
            # Each client library has its own classes for a dropped connection.
            if isinstance(error, _PERMANENT) or not delays:
                raise _as_os_error(error, url, f"Gave up after {attempts} attempts; check the connection.") from error
            time.sleep(delays.pop(0))


class _Input(InputFile):
    def __init__(self, storage: "RemoteStorage", name: str) -> None:
        self._storage = storage
        self._name = name

    def size(self) -> int:
        return self._storage.size(self._name)

    def read(self, offset: int, size: int) -> Any:
        return self.read_many([(offset, size)])[0] if size else b""

    def read_many(self, ranges: list[tuple[int, int]]) -> list[Any]:
        return self._storage.read_ranges(self._name, ranges)


class _Output(OutputFile):
    """Spools to a local temporary file, so that an upload that fails can be made again."""

    def __init__(self, storage: "RemoteStorage", name: str) -> None:
        import tempfile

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
        self._spool.seek(0)
        _make_parent(filesystem, path)
        with filesystem.open(path, "wb", block_size=_UPLOAD_PART_BYTES) as target:
            while part := self._spool.read(_UPLOAD_PART_BYTES):
                target.write(part)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._spool.close()


def _make_parent(filesystem: Any, path: str) -> None:
    # The asynchronous file systems are object stores: they have no folders, and this call would make a bucket.
    if not filesystem.async_impl:
        filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)


def _listing(filesystem: Any, path: str) -> dict[str, Entry]:
    filesystem.invalidate_cache(path)
    entries = {}
    for info in filesystem.ls(path, detail=True):
        full_name = info["name"].rstrip("/")
        if full_name.strip("/") != path.strip("/"):
            stamp = next(
                (info[key] for key in ("LastModified", "mtime", "last_modified", "created") if info.get(key)), None
            )
            seconds = stamp.timestamp() if hasattr(stamp, "timestamp") else stamp  # type: ignore[union-attr]
            modified = seconds if isinstance(seconds, int | float) else time.time()
            entries[full_name.rpartition("/")[2]] = Entry(info["type"] == "directory", info["size"] or 0, modified)
    return entries


class RemoteStorage(Storage):
    parallel_reads = 8
    task_bytes = 4 * MIB

    def __init__(self, url: str, options: dict[str, Any], cache: DownloadCache | None) -> None:
        self.root = url if url.endswith("://") else url.rstrip("/")
        self._options = options
        self._cache = cache
        self._version = ""
        self._sizes: dict[str, int] = {}
        self._connection: tuple[int, Any, str] | None = None
        self._connect()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_connection": None}

    def _connect(self) -> tuple[Any, str]:
        # A client doesn't survive a fork, so each process makes its own.
        if self._connection is None or self._connection[0] != os.getpid():
            filesystem, folder = fsspec.core.url_to_fs(self.root, **self._options)
            self._connection = os.getpid(), filesystem, folder
        return self._connection[1], self._connection[2]

    def request(self, name: str, call: Callable[[Any, str], T], retry: bool = True) -> T:
        """`call(filesystem, path)`. A failure is an OSError whose `__cause__` is the library's own exception."""
        filesystem, folder = self._connect()
        path = f"{folder.rstrip('/')}/{name}" if name else folder
        return _with_retries(lambda: call(filesystem, path), self.describe(name), retry)

    def at(self, root: str) -> Storage:
        return RemoteStorage(root, self._options, self._cache)

    def for_version(self, fingerprint: str) -> Storage:
        storage = copy.copy(self)
        storage._version, storage._sizes = fingerprint, {}
        return storage

    def open(self, name: str) -> InputFile:
        return _Input(self, name)

    def size(self, name: str) -> int:
        def ask(filesystem: Any, path: str) -> int:
            filesystem.invalidate_cache(path)
            return int(filesystem.size(path))

        if name not in self._sizes:
            try:
                self._sizes[name] = self.request(name, ask)
            except _NO_FILE:
                raise missing(self.describe(name)) from None
        return self._sizes[name]

    @timed("storage", lambda result, *arguments: sum(map(len, result)))
    def read_ranges(self, name: str, ranges: list[tuple[int, int]]) -> list[bytes]:
        end = self.size(name)
        ranges = [(offset, max(0, min(size, end - offset))) for offset, size in ranges]
        if self._cache is None or not self._version:
            return self._download(name, ranges)
        key = f"{self._version} {self.describe(name)}"
        return [self._cache.read(key, end, *span, lambda *part: self._download(name, [part])[0]) for span in ranges]

    def _download(self, name: str, ranges: list[tuple[int, int]]) -> list[bytes]:
        pieces = [b""] * len(ranges)

        def fetch(filesystem: Any, path: str) -> None:
            wanted = [i for i, (_, size) in enumerate(ranges) if len(pieces[i]) != size]
            starts, stops = [ranges[i][0] for i in wanted], [sum(ranges[i]) for i in wanted]
            failure: BaseException | None = None
            for i, piece in zip(wanted, filesystem.cat_ranges([path] * len(wanted), starts, stops), strict=True):
                if isinstance(piece, BaseException):
                    failure = piece
                elif len(piece) != ranges[i][1]:
                    # The file's size is known, so this is the network's fault and not damage.
                    failure = ConnectionError(f"asked for {ranges[i][1]} bytes and got {len(piece)}")
                else:
                    pieces[i] = piece
            if failure is not None:
                raise failure

        try:
            self.request(name, fetch)
        except _NO_FILE:
            raise missing(self.describe(name)) from None
        return pieces

    @timed("storage", lambda result, *arguments: len(result or b""))
    def read_small(self, name: str, limit: int) -> bytes | None:
        def fetch(filesystem: Any, path: str) -> bytes:
            filesystem.invalidate_cache(path)
            size = min(filesystem.size(path), limit)
            # With no range, a file that has just been replaced shows by its length.
            data = filesystem.cat_file(path) if size < limit else filesystem.cat_file(path, 0, size)
            if len(data) != size:
                raise ConnectionError(f"asked for {size} bytes and got {len(data)}")
            return bytes(data)

        try:
            return self.request(name, fetch)
        except _NO_FILE:
            return None

    def list(self, name: str = "") -> dict[str, Entry]:
        try:
            return self.request(name, _listing)
        except _NO_FILE:
            return {}

    def is_file(self, name: str = "") -> bool:
        try:
            return bool(self.request(name, lambda filesystem, path: filesystem.info(path)["type"] == "file"))
        except _NO_FILE:
            return False

    def create(self, name: str) -> OutputFile:
        self._sizes.pop(name, None)
        return _Output(self, name)

    def publish(self, files: dict[str, bytes], exclusive: bool = False) -> None:
        for number, (name, data) in enumerate(files.items(), 1):
            self._put(name, data, "create" if exclusive and number == len(files) else "overwrite")

    @timed("storage", lambda result, self, name, data, mode: len(data))
    def _put(self, name: str, data: bytes, mode: str) -> None:
        def put(filesystem: Any, path: str) -> None:
            _make_parent(filesystem, path)
            filesystem.pipe_file(path, data, mode=mode)

        try:
            self.request(name, put)
        except FileExistsError:
            # An attempt whose answer was lost may have gone through.
            if self.read_small(name, len(data) + 1) != data:
                raise SnapshotExistsError(f"Another writer finished {self.root} first. Open what it wrote.") from None

    def remove(self, name: str) -> None:
        with contextlib.suppress(*_NO_FILE):
            self.request(name, lambda filesystem, path: filesystem.rm_file(path))

    def remove_if_empty(self, name: str) -> None:
        filesystem, folder = self._connect()
        if name and not filesystem.async_impl:
            with contextlib.suppress(OSError):
                filesystem.rmdir(f"{folder.rstrip('/')}/{name}")
