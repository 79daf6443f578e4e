"""Remote storage and its files, with the download of their ranges."""

import contextlib
import copy
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, BinaryIO, TypeVar

from snapshot_io._base.errors import Problem, missing
from snapshot_io._base.limits import MIB
from snapshot_io._base.profiling import timed
from snapshot_io._base.threads import Cancelled, raise_if_cancelled, run_ahead
from snapshot_io._storage import downloader
from snapshot_io._storage.base import (
    Entry,
    FileRange,
    InputFile,
    OutputFile,
    SizeMismatch,
    Storage,
    Upload,
    partial_name,
)
from snapshot_io._storage.clients import MARKUP, Client
from snapshot_io._storage.conditions import Swap, conditions_of, no_conditions
from snapshot_io._storage.connection import Connection, Secrets
from snapshot_io._storage.download_cache import CachedFiles, DownloadCache
from snapshot_io._storage.downloader import SLOW_DOWN, Link, Part, join_ranges
from snapshot_io._storage.failures import NO_FILE, FailureKind, Unusable, classify, explained, http_status
from snapshot_io._storage.links import sign
from snapshot_io._storage.locks import locks_are_on
from snapshot_io._storage.secrets import Credentials, ShownUrl, bare_path, shown_url, with_login_and_query
from snapshot_io._storage.uploads import RemoteOutput, WholeRemoteOutput, make_parent

T = TypeVar("T")

# A read that ends this near the end of the file goes on to it, past a trailer.
_NEAR_END_BYTES = 64
_RETRY_DELAYS = (0.1, 0.3, 0.9, 2.7)
_CREDENTIALS_ARE_LOST = (
    "This snapshot comes from a pickle that another program made, which gives no access to its secrets. Open it again "
    "with its URL and storage_options, or put the credentials where the store's client finds them by itself."
)


def _read_parts(parts: Sequence[Part], client: Client, path: str, extra_bytes: int = 1) -> bool:
    """One attempt at the parts of a file that are still lacking. False if the file has another size than they say.

    A read that reaches the end asks for one byte more, so the length of the reply confirms the size for free.
    """
    file_size, lacking = parts[0].file_size or 0, [part for part in parts if part.data is None]
    near_end, past_end = file_size - _NEAR_END_BYTES, file_size + extra_bytes
    spans = [(part.start, past_end if part.stop >= near_end else part.stop) for part in lacking]
    failure, mismatch, was_refused = None, None, False
    for part, (start, stop), reply in zip(lacking, spans, client.read(path, spans), strict=True):
        expected = min(stop, file_size) - start
        if isinstance(reply, BaseException) and http_status(reply) == 416:
            # Either the file is cut, or the server minds the extra byte.
            mismatch, was_refused = f"the server refused the range from {start} to {stop}", True
        elif isinstance(reply, BaseException):
            failure = reply
        elif len(reply) != expected:
            mismatch = f"asked for {expected} bytes and got {len(reply)}"
        else:
            part.fill(reply[: part.stop - start])
    if failure is not None:
        raise failure
    if mismatch is None or client.size(path) != file_size:
        return mismatch is None
    if was_refused and extra_bytes:
        return _read_parts(parts, client, path, 0)
    raise ConnectionError(mismatch)


def _read_start(limit: int, client: Client, path: str) -> bytes:
    """One attempt at a whole file, or at the first `limit` bytes of a longer one."""
    size = client.size(path)
    if not size or not limit:
        return b""
    part = Part("", size, 0, min(size, limit))
    if not _read_parts([part], client, path):
        raise ConnectionError("it was replaced while it was being read")
    return bytes(part.data)


def _with_retries(request: Callable[[], T], url: str, where: str, retry: bool = True, opening: bool = False) -> T:
    delays = list(_RETRY_DELAYS) if retry else []
    attempts = len(delays) + 1
    while True:
        try:
            return request()
        except Cancelled:
            raise
        except Exception as error:
            if not delays or classify(error) is not FailureKind.TRANSIENT:
                failure = explained(error, url, where, attempts, keep_misuse=opening)
                break
        raise_if_cancelled()
        time.sleep(delays.pop(0))
    # Out here, the library's exception doesn't become its context.
    raise failure


class _RemoteInput(InputFile):
    """A remote file that is open for reading. Its size is asked for once, and again if a read contradicts it."""

    def __init__(self, storage: "RemoteStorage", name: str, sizes: dict[str, int]) -> None:
        self._storage = storage
        self._name = name
        self._sizes = sizes

    def size(self) -> int:
        if (size := self._sizes.get(self._name)) is None:
            size = self._sizes[self._name] = self._storage.size(self._name)
        return size

    def read(self, offset: int, size: int) -> Any:
        return self.read_many([(offset, size)])[0] if size else b""

    def _read_sized(self, ranges: list[tuple[int, int]]) -> list[Any]:
        return list(self._storage.read_ranges([FileRange(self._name, self.size(), *span) for span in ranges]))

    def read_many(self, ranges: list[tuple[int, int]]) -> list[Any]:
        for _ in range(2):
            try:
                return self._read_sized(ranges)
            except SizeMismatch:
                self._sizes.pop(self._name, None)
        where = self._storage.describe(self._name)
        raise OSError(Problem(f"{where} keeps changing its size.", "Read it once it is written."))


class _ListedInput(_RemoteInput):
    """A remote file whose size comes from the manifest. A mismatch is the caller's to explain."""

    def read_many(self, ranges: list[tuple[int, int]]) -> list[Any]:
        return self._read_sized(ranges)


class _MemberInput(_RemoteInput):
    """A file in an archive. It stays open, since each new start would decompress all that lies before the offset."""

    _stream: Any = None

    def read_many(self, ranges: list[tuple[int, int]]) -> list[Any]:
        return [self._storage.request(self._name, partial(self._read, *span)) for span in ranges]

    def _read(self, offset: int, size: int, filesystem: Any, path: str) -> bytes:
        # A stream that has failed is not used again.
        stream, self._stream = self._stream or filesystem.open(path, "rb"), None
        stream.seek(offset)
        data: bytes = stream.read(size)
        if len(data) < min(size, self.size() - offset):
            raise Unusable("its archive is cut short. Copy it again.")
        self._stream = stream
        return data


def _put(data: bytes, filesystem: Any, path: str) -> None:
    make_parent(filesystem, path)
    filesystem.pipe_file(path, data)


def _remove_folder(filesystem: Any, path: str) -> None:
    if not filesystem.async_impl:
        filesystem.rmdir(path)


class RemoteStorage(Storage):
    """A folder behind an fsspec URL."""

    parallel_reads = 8
    task_bytes = 8 * MIB
    requests_can_land_late = True

    def __init__(self, url: str, options: dict[str, Any], cache: DownloadCache | None = None) -> None:
        url = url if url.endswith("://") or "?" in url else url.rstrip("/")
        self._cache = cache
        self._version = ""
        self._cached: CachedFiles | None = None
        self._sizes: dict[str, int] = {}
        self._shown = shown_url(url)
        self.root = str(self._shown)
        self._connection = Connection(Credentials(url, options), RemoteStorage)
        # Only the connection holds secrets, and it keeps them out of pickles.
        self._folder = bare_path(_with_retries(self._connection.open, url, self.root, opening=True))

    @property
    def files_at_once(self) -> int:
        return self._connection.files_at_once

    def secrets(self) -> object:
        return Secrets(self._connection)

    def describe(self, name: str = "") -> str:
        return str(self._shown.joined(name))

    def _path(self, name: str) -> str:
        name = self._shown.spelt(name)
        if not name or not self._folder:
            return self._folder + name
        return f"{self._folder.rstrip('/')}/{name}"

    def _request_path(self, name: str) -> str:
        return with_login_and_query(self._path(name), self._connection.credentials.url)

    def request(self, name: str, call: Callable[[Any, str], T], retry: bool = True) -> T:
        """`call(filesystem, path)`. It fails with an OSError, of which `failures.http_status` tells the status.

        The error's `__cause__` is the library's own exception, unless that could show a secret.
        """
        return self._ask(name, lambda client, path: call(client.filesystem, path), retry)

    def _ask(self, name: str, call: Callable[[Client, str], T], retry: bool = True) -> T:
        connection = self._connection
        # A reporter of errors may show this frame's variables, so none of them holds the options.
        url, are_lost = connection.credentials.url, connection.credentials.are_lost
        path = self._request_path(name)
        try:
            return _with_retries(
                lambda: connection.use(lambda client: call(client, path)), url, self.describe(name), retry
            )
        except OSError as error:
            if are_lost:
                error.args = (Problem(str(error), _CREDENTIALS_ARE_LOST),)
            raise

    def _missing(self, name: str) -> Exception:
        # A server may hide what it doesn't give access to.
        if self._connection.credentials.are_lost:
            return PermissionError(Problem(f"{self.describe(name)} is hidden or missing.", _CREDENTIALS_ARE_LOST))
        return missing(self.describe(name))

    def at(self, root: str) -> Storage:
        # What `describe` gives lacks the URL's secrets, which a child keeps.
        name = "" if root == self.root else self._shown.name_of(root)
        options = self._connection.credentials.options
        return RemoteStorage(root, options, self._cache) if name is None else self.child(name.rstrip("/"))

    def child(self, name: str) -> Storage:
        return self._moved(self._shown.joined(name), self._path(name))

    def parent(self) -> tuple[Storage, str] | None:
        if (step := self._shown.parent()) is None:
            return None
        return self._moved(step[0], self._folder.rstrip("/").rpartition("/")[0]), step[1]

    def _moved(self, shown: ShownUrl, folder: str) -> Storage:
        return self._copy_with(_shown=shown, root=str(shown), _folder=folder, _version="", _cached=None)

    def _copy_with(self, **attributes: Any) -> Storage:
        """A storage on the same connection, which has yet to ask for any size."""
        storage = copy.copy(self)
        vars(storage).update(attributes, _sizes={})
        return storage

    def for_version(self, fingerprint: str, stored_bytes: int = 0) -> Storage:
        cached = self._cache and CachedFiles(self, self._cache, fingerprint, stored_bytes)
        return self._copy_with(_version=fingerprint, _cached=cached)

    def local_path(self, name: str) -> str | None:
        return self._cached.local_path(name) if self._cached else None

    def open(self, name: str) -> InputFile:
        # The files of one version don't change, so their sizes are asked for once.
        return _RemoteInput(self, name, self._sizes if self._version else {})

    def open_listed(self, name: str, size: int) -> InputFile:
        return _ListedInput(self, name, {name: size})

    def open_to_stream(self, name: str, size: int) -> InputFile:
        is_in_archive = self.root.startswith(("zip://", "tar://"))
        return _MemberInput(self, name, {name: size}) if is_in_archive else self.open_listed(name, size)

    def forget(self, *names: str) -> bool:
        for name in names:
            self._sizes.pop(name, None)
            self._connection.links.forget(self._request_path(name))
        if self._cached is not None:
            self._cached.forget(*names)
        return True

    def identity(self, name: str) -> str:
        """What tells a file from every other. It may hold a secret, so only its hash is stored."""
        return f"{self.describe(name)} {self._request_path(name)}"

    def size(self, name: str) -> int:
        try:
            return self._ask(name, lambda client, path: client.size(path))
        except NO_FILE:
            raise self._missing(name) from None

    @timed("storage", lambda result, *arguments: sum(map(len, result)))
    def read_ranges(self, ranges: Sequence[FileRange], in_a_pass: bool = False) -> Sequence[Any]:
        if any(offset + size > file_size for _, file_size, offset, size in ranges):
            ranges = [one._replace(size=max(0, min(one.size, one.file_size - one.offset))) for one in ranges]
        return self._cached.read_ranges(ranges, in_a_pass) if self._cached else self.download_ranges(ranges)

    def download_ranges(self, ranges: Sequence[FileRange]) -> Sequence[Any]:
        """`read_ranges` past the cache, for ranges that end within their files."""
        wanted = [one for one in ranges if one.size]
        holders = join_ranges(wanted)
        self._fill(list(dict.fromkeys(holders)))
        holder = iter(holders)
        return [next(holder).view(offset, size) if size else b"" for _, _, offset, size in ranges]

    def _fill(self, parts: Sequence[Part]) -> None:
        """With the downloader, as far as that gets. The store's own client does the rest."""
        known = self._connection.links
        paths = {name: self._request_path(name) for name in {part.name for part in parts}}
        while parts and (links := known.get(paths, self._sign)):
            parts = [piece for part in parts for piece in part.cut()]
            result = downloader.download(parts, links, [0, *(delay / 3 for delay in _RETRY_DELAYS)])
            if (failed := result.failed) is None:
                known.note_success()
                return
            try:
                if result.status == 206 and self.size(failed.name) != failed.file_size:
                    raise SizeMismatch(failed.name)
                self._fill_with_client([failed])
                if result.status not in SLOW_DOWN:
                    known.note_refusal(paths[failed.name])
            finally:
                known.forget(paths[failed.name])
            parts = [part for part in parts if part.data is None]
        files: dict[tuple[str, int | None], list[Part]] = {}
        for part in parts:
            files.setdefault((part.name, part.file_size), []).append(part)
        tasks = [partial(self._fill_with_client, of_file) for of_file in files.values()]
        for _ in run_ahead(tasks, max(1, min(len(tasks), self._connection.files_at_once))):
            pass

    def _sign(self, paths: list[str]) -> list[Link]:
        return self._ask("", lambda client, _: sign(client.filesystem, paths))

    def _fill_with_client(self, parts: Sequence[Part]) -> None:
        """The parts are of one file."""
        raise_if_cancelled()
        name = parts[0].name
        try:
            if not self._ask(name, partial(_read_parts, parts)):
                raise SizeMismatch(name)
        except NO_FILE:
            raise self._missing(name) from None

    @timed("storage", lambda result, *arguments: len(result or b""))
    def read_small(self, name: str, limit: int) -> bytes | None:
        known, path, is_refused = self._connection.links, self._request_path(name), False
        # The file may have been replaced since an earlier link was redirected.
        known.forget(path)
        if limit and (links := known.get({name: path}, self._sign)):
            part = Part(name, None, 0, limit)
            result = downloader.download([part], links, (0,))
            if part.data is not None and not MARKUP.match(part.data):
                return bytes(part.data)
            is_refused = result.failed is not None and result.status not in (416, *SLOW_DOWN)
        try:
            data = self._ask(name, partial(_read_start, limit))
        except NO_FILE:
            return None
        if is_refused:
            known.note_refusal(path)
        return data

    def list(self, name: str = "") -> dict[str, Entry]:
        try:
            return self._ask(name, lambda client, path: client.entries(path))
        except NO_FILE:
            return {}

    def is_file(self, name: str = "") -> bool:
        try:
            self._ask(name, lambda client, path: client.check_is_file(path))
        except NO_FILE:
            return False
        return True

    def file_entry(self, name: str) -> Entry | None:
        try:
            return self._ask(name, lambda client, path: client.entry(path))
        except NO_FILE:
            return None

    def download(self, name: str, target: BinaryIO) -> None:
        self._ask(name, lambda client, path: client.download(path, target))

    def create(self, name: str) -> OutputFile:
        self._sizes.pop(name, None)
        return RemoteOutput(self, name)

    def create_whole(self, overwrite: bool) -> OutputFile:
        return WholeRemoteOutput(self, overwrite)

    @timed("storage", lambda result, self, files: sum(map(len, files.values())))
    def publish(self, files: dict[str, bytes]) -> None:
        for name, data in files.items():
            self.request(name, partial(_put, data))

    @timed("storage", lambda result, self, name, expected, data, beside: len(data))
    def swap(self, name: str, expected: bytes | None, data: bytes, beside: dict[str, bytes]) -> None:
        self.request(name, make_parent)
        Swap(self, name, expected, data).run(_RETRY_DELAYS)

    def check_can_swap(self) -> None:
        def are_enforced(filesystem: Any, path: str) -> bool:
            return conditions_of(filesystem).are_enforced(filesystem, path)

        if locks_are_on() and not self.request(partial_name(), are_enforced):
            raise no_conditions(self.root)

    def unfinished_uploads(self, prefix: str) -> Sequence[Upload]:
        try:
            found = self._ask(prefix, lambda client, path: client.uploads(path))
        except OSError:
            # Listing them takes a permission of its own, and not every store can.
            return ()
        start = len(self._path(prefix)) - len(prefix)
        return [
            Upload(path[start:], size, modified, partial(self._abort, path[start:], upload_id))
            for path, upload_id, size, modified in found
        ]

    def _abort(self, name: str, upload_id: str) -> None:
        with contextlib.suppress(*NO_FILE):
            self._ask(name, lambda client, path: client.abort(path, upload_id))

    def remove(self, name: str) -> None:
        with contextlib.suppress(*NO_FILE):
            self._ask(name, lambda client, path: client.remove(path))

    def remove_if_empty(self, name: str) -> None:
        if name:
            with contextlib.suppress(OSError):
                self.request(name, _remove_folder, retry=False)
