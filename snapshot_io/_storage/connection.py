"""The connection to the file systems behind one URL, and the remote archives that some of them read."""

import io
import os
import re
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar

import fsspec

from snapshot_io._base.errors import IncompleteSnapshotError, Problem
from snapshot_io._base.limits import MIB
from snapshot_io._storage.base import NoRangesError, Storage
from snapshot_io._storage.clients import AzureClient, Client, FtpClient, HttpClient, S3Client
from snapshot_io._storage.failures import FailureKind, FinalError, Unusable, classify
from snapshot_io._storage.links import Links
from snapshot_io._storage.secrets import Credentials

T = TypeVar("T")

_WHOLE_BYTES = 5 * MIB  # An archive up to this size is fetched at once.
_S3_CONNECTIONS = 64  # botocore's own limit is 10.
_OBJECT_STORES = ("s3", "s3a", "az", "abfs", "abfss", "gs", "gcs")
_CLIENTS = {"s3": S3Client, "s3a": S3Client, "http": HttpClient, "https": HttpClient, "ftp": FtpClient}
_CLIENTS |= dict.fromkeys(("az", "abfs", "abfss"), AzureClient)
_REMOTE_ARCHIVE = re.compile(
    r"(?P<inside>(?:tar|zip)://[^:]*)::(?P<url>(?!file:|local:)(?P<protocol>\w+)://(?:(?!::).)*)"
)
# By process. fsspec may give two chains the same file system underneath, so they all take turns at one lock.
_turns: dict[int, threading.RLock] = {}


class Connection:
    """The pool of clients for one URL, lent out so that no two threads share one that can't be shared.

    An asynchronous file system serves all threads at once. Of a synchronous one, each request under way has its own.
    An archive is costly to open twice, or wrong, so there the requests take turns.
    """

    def __init__(self, credentials: Credentials, storage_at: Callable[[str, dict[str, Any]], Storage]) -> None:
        self.credentials = credentials
        self._storage_at = storage_at
        url, options, _ = credentials
        self._protocol = "" if "::" in url else url.partition("://")[0]
        self._takes_turns = self._protocol in ("", "memory") or bool({"fo", "fs", "target_protocol"} & set(options))
        # By process, since a client doesn't survive a fork.
        self._idle: dict[int, list[Client]] = {}
        self.links = Links()

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self.credentials, self._storage_at)

    def __deepcopy__(self, memo: object) -> "Connection":
        return self

    def open(self) -> str:
        """Connect, and return the file system's path for the URL."""
        if not self._takes_turns:
            return self._add_client()
        with self._turn():
            return self._add_client()

    def use(self, call: Callable[[Client], T]) -> T:
        if not self._takes_turns:
            return self._lend(call)
        with self._turn():
            return self._lend(call)

    @property
    def files_at_once(self) -> int:
        """How many files one caller may read side by side with these clients."""
        if self._takes_turns:
            return 1
        return 32 if fsspec.get_filesystem_class(self._protocol).async_impl else 4

    @staticmethod
    def _turn() -> threading.RLock:
        return _turns.setdefault(os.getpid(), threading.RLock())

    def _add_client(self) -> str:
        client, path = self._connect()
        self._idle.setdefault(os.getpid(), []).append(client)
        return path

    def _connect(self) -> tuple[Client, str]:
        url, given, _ = self.credentials
        # fsspec changes the options that it is given for a link of a chain.
        options = {key: dict(value) if type(value) is dict else value for key, value in given.items()}
        if archive := _REMOTE_ARCHIVE.fullmatch(url):
            file = _open_archive(self._storage_at(archive["url"], options.pop(archive["protocol"], {})))
            filesystem, path = fsspec.core.url_to_fs(archive["inside"], fo=file, **options)
            return Client(filesystem), path
        if self._protocol in (*_OBJECT_STORES, "ftp"):
            # These answer `info` from old listings, which know nothing of other writers.
            options["use_listings_cache"] = False
        if self._protocol in ("s3", "s3a"):
            options["config_kwargs"] = {"max_pool_connections": _S3_CONNECTIONS} | (options.get("config_kwargs") or {})
        if not self._takes_turns and not fsspec.get_filesystem_class(self._protocol).async_impl:
            options["skip_instance_cache"] = True
        filesystem, path = fsspec.core.url_to_fs(url, **options)
        return _CLIENTS.get(self._protocol, Client)(filesystem), path

    def _take(self, idle: list[Client]) -> Client:
        try:
            return idle[0] if idle[0].filesystem.async_impl else idle.pop()
        except IndexError:
            pass
        try:
            client = self._connect()[0]
        except FileNotFoundError as error:
            if classify(error) is not FailureKind.ABSENT:
                raise
            # It is not the file that the request is about.
            raise Unusable(f"its file system can no longer be opened, as this is missing: {error}") from error
        if client.filesystem.async_impl:
            idle.append(client)
        return client

    def _lend(self, call: Callable[[Client], T]) -> T:
        idle = self._idle.setdefault(os.getpid(), [])
        client = self._take(idle)
        is_sound = False
        try:
            result = call(client)
            is_sound = True
            return result
        except FileNotFoundError as error:
            if self._protocol in _OBJECT_STORES and os.path.isabs(error.filename or ""):
                raise Unusable(f"its client needs the local file {error.filename}, which is missing.") from error
            is_sound = classify(error) is FailureKind.ABSENT
            raise
        except (IsADirectoryError, NotADirectoryError):
            is_sound = True
            raise
        finally:
            if not client.filesystem.async_impl:
                self._take_back(client, idle, is_sound)

    @staticmethod
    def _take_back(client: Client, idle: list[Client], is_sound: bool) -> None:
        if is_sound:
            idle.append(client)
        else:
            # It may be halfway through a reply. If the server has dropped it, it has dropped the idle ones too.
            idle.clear()


class Secrets:
    """A connection's credentials in the clear. Unpickled together with the connection, they are given back to it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __reduce__(self) -> tuple[Any, ...]:
        return _give_back, (self._connection, *self._connection.credentials)


def _give_back(connection: Connection, url: str, options: dict[str, Any], are_lost: bool) -> None:
    connection.credentials = Credentials(url, options, are_lost)


def _part_of(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


class _ArchiveFile(io.RawIOBase):
    """A remote archive as a seekable file, for the zip and tar file systems to read."""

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
            raise FinalError(failure) from None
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
            raise FinalError(failure) from None
        raise FinalError(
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


def _open_archive(storage: Storage) -> io.BufferedReader:
    """The file that is the root of `storage`."""
    return io.BufferedReader(_ArchiveFile(storage), MIB)
