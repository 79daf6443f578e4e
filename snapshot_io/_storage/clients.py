"""The stores' own clients, which ask an fsspec file system about files, free of its caches and its guesses."""

import asyncio
import calendar
import concurrent.futures
import contextlib
import ftplib
import mimetypes
import os
import re
import shutil
import tempfile
import time
import weakref
from collections.abc import Awaitable, Iterable
from html.parser import HTMLParser
from typing import Any, BinaryIO, NamedTuple, TypeVar, cast
from urllib.parse import quote, unquote, urljoin, urlsplit

import fsspec
from fsspec.asyn import sync

from snapshot_io._base.limits import KIB, MIB
from snapshot_io._base.threads import raise_if_cancelled
from snapshot_io._storage.base import Entry
from snapshot_io._storage.failures import FailureKind, Unusable, WholeFilesOnly, classify, http_status

T = TypeVar("T")
Span = tuple[int, int]  # Start and stop.
_FIRST_NAME = re.compile("/*[^/]+")
MARKUP = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|!--|\?xml|html|head|body|title|h1)", re.IGNORECASE)
_INDEX_TITLE = re.compile(rb"<title>\s*(index of|directory listing)", re.IGNORECASE)
_TEXT_TYPES = ("text/html", "text/plain", "text/xml", "application/xml", "application/json")
_JSON_ENDINGS = (".jsonl", ".ndjson")  # Servers give these any type of text.
_SAMPLE_BYTES = KIB
_MAX_INDEX_BYTES = 256 * MIB
_CONNECT_SECONDS = 30
_SILENCE_SECONDS = 300


def _modified(info: dict[str, Any]) -> float:
    stamp: Any = next(filter(None, map(info.get, ("LastModified", "mtime", "last_modified", "created"))), None)
    seconds = stamp.timestamp() if hasattr(stamp, "timestamp") else stamp
    return seconds if isinstance(seconds, int | float) else time.time()


class Client:
    """The client for any fsspec file system. Each method makes one attempt, and raises what the library does.

    None uses fsspec's `exists`, `isfile` or `isdir`, which answer False to any failure.
    """

    def __init__(self, filesystem: Any) -> None:
        self.filesystem = filesystem

    def size(self, path: str) -> int:
        """Of a file. For anything else this raises one of `failures.NO_FILE`."""
        return int(self._file_info(path)["size"])

    def check_is_file(self, path: str) -> None:
        self.size(path)

    def entry(self, path: str) -> Entry:
        return Entry(False, self.size(path), _modified(self._file_info(path)))

    def download(self, path: str, target: BinaryIO) -> None:
        raise NotImplementedError

    def _file_info(self, path: str) -> dict[str, Any]:
        # `info` may be answered from a listing of the parent.
        self.filesystem.invalidate_cache(path)
        self.filesystem.invalidate_cache(path.rpartition("/")[0])
        info: dict[str, Any] = self.filesystem.info(path)
        if info["type"] == "directory":
            raise IsADirectoryError(path)
        return info

    def read(self, path: str, spans: list[Span]) -> list[bytes | Exception]:
        """For each span what came back, of whatever length, or what went wrong."""
        if self.filesystem.async_impl:
            get = self.filesystem._cat_file  # noqa: SLF001
            return self._await_each(get(path, start=start, end=stop) for start, stop in spans)
        # The default `cat_file` opens a file, which would read megabytes ahead.
        opens_file = type(self.filesystem).cat_file is fsspec.AbstractFileSystem.cat_file
        options = {"cache_type": "none"} if opens_file and not hasattr(self.filesystem, "fs") else {}
        try:
            # By keyword, since s3fs takes a version second.
            return [self.filesystem.cat_file(path, start=start, end=stop, **options) for start, stop in spans]
        except KeyError as error:  # An older fsspec says so of a file that an archive lacks.
            raise FileNotFoundError(path) from error

    def _await_each(self, requests: Iterable[Awaitable[bytes]]) -> list[bytes | Exception]:
        """Unlike fsspec's wait, this ends the requests on Ctrl-C or when its task is cancelled."""
        future = asyncio.run_coroutine_threadsafe(_each(requests), self.filesystem.loop)
        try:
            while not concurrent.futures.wait([future], 0.05).done:
                raise_if_cancelled()
            return future.result()
        finally:
            future.cancel()

    def entries(self, path: str) -> dict[str, Entry]:
        self.filesystem.invalidate_cache(path)
        entries, has_nameless_folder = {}, False
        for info in self.filesystem.ls(path, detail=True):
            name = info["name"].strip("/")
            is_folder = info["type"] == "directory"
            if name != path.strip("/"):
                entries[name.rpartition("/")[2]] = Entry(is_folder, info["size"] or 0, _modified(info))
            elif is_folder and self.filesystem.async_impl:
                has_nameless_folder = True
        return entries | self._entries_from_keys(path.rstrip("/"), "/") if has_nameless_folder else entries

    def _entries_from_keys(self, path: str, start: str) -> dict[str, Entry]:
        """Those whose names begin with `start`. A key can have "//" in it, which `ls` can't look behind."""
        entries = {}
        for key, info in self._keys(path, start).items():
            if key.startswith(f"{path}/{start}") and (match := _FIRST_NAME.match(key, len(path) + 1)):
                entries[match[0]] = Entry(match.end() < len(key), info["size"] or 0, _modified(info))
        return entries

    def _keys(self, path: str, start: str) -> dict[str, Any]:
        return dict(self.filesystem.find(path, detail=True))

    def uploads(self, prefix: str) -> list[tuple[str, str, int, float]]:
        """The path, id, size and latest change of each unfinished upload whose path starts so."""
        return []

    def abort(self, path: str, upload_id: str) -> None:
        raise NotImplementedError

    def remove(self, path: str) -> None:
        self.filesystem.rm_file(path)


class S3Client(Client):
    """The client for s3fs, which also lists and aborts unfinished uploads."""

    def size(self, path: str) -> int:
        info = self._file_info(path)
        # s3fs takes the length of any reply with the status 200 for the object's.
        if not info.get("ETag") and str(info.get("ContentType")).startswith("text/"):
            raise ConnectionError("the server sent a page of text in place of the object")
        return int(info["size"])

    def entries(self, path: str) -> dict[str, Entry]:
        # s3fs would drop the slash that a key begins with.
        is_odd = path.partition("/")[2].startswith("/")
        return self._entries_from_keys(path.rstrip("/"), "") if is_odd else super().entries(path)

    def _keys(self, path: str, start: str) -> dict[str, Any]:
        bucket, key, _ = self.filesystem.split_path(path)
        return dict(self.filesystem.find(bucket, prefix=f"{key}/{start}" if key else start, detail=True))

    def uploads(self, prefix: str) -> list[tuple[str, str, int, float]]:
        bucket, key, _ = self.filesystem.split_path(prefix)
        found = []
        for upload in self._pages("list_multipart_uploads", "Uploads", Bucket=bucket, Prefix=key):
            parts = self._pages("list_parts", "Parts", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])
            modified = max([upload["Initiated"].timestamp(), *map(_modified, parts)])
            path = prefix + upload["Key"].removeprefix(key)
            found.append((path, upload["UploadId"], sum(part["Size"] for part in parts), modified))
        return found

    def _pages(self, method: str, field: str, **arguments: Any) -> list[dict[str, Any]]:
        page = self.filesystem.call_s3(method, **arguments)
        items = list(page.get(field, []))
        markers = {name.removeprefix("Next"): value for name, value in page.items() if name.startswith("Next")}
        return items + self._pages(method, field, **arguments | markers) if page.get("IsTruncated") else items

    def abort(self, path: str, upload_id: str) -> None:
        bucket, key, _ = self.filesystem.split_path(path)
        self.filesystem.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload_id)


class AzureClient(Client):
    """The client for adlfs."""

    def entries(self, path: str) -> dict[str, Entry]:
        # adlfs leaves the folder without a name out of its listings.
        path = path.rstrip("/")
        is_odd = "//" in path or sync(self.filesystem.loop, self._has_nameless_folder, path)
        return self._entries_from_keys(path, "") if is_odd else super().entries(path)

    async def _has_nameless_folder(self, path: str) -> bool:
        container, _, prefix = f"{path}/".partition("/")
        async with self.filesystem.service_client.get_container_client(container) as client:
            return f"{prefix}/" in [blob.name async for blob in client.walk_blobs(prefix)]


def _seconds(stamp: str | None) -> float:
    return calendar.timegm(time.strptime(stamp[:14], "%Y%m%d%H%M%S")) if stamp else time.time()


class FtpClient(Client):
    """The client for FTP, which sends its own commands on the file system's connection."""

    @property
    def _ftp(self) -> ftplib.FTP:
        connection: ftplib.FTP = self.filesystem.ftp
        return connection

    def size(self, path: str) -> int:
        try:
            return self._ask_size(path)
        except ftplib.error_perm:
            if self._listed(path).is_folder:
                raise IsADirectoryError(path) from None
            raise

    def entry(self, path: str) -> Entry:
        return Entry(False, self.size(path), time.time())

    def _ask_size(self, path: str) -> int:
        self._ftp.voidcmd("TYPE I")
        if (size := self._ftp.size(path)) is None:
            raise ConnectionError("the server didn't tell the file's size")
        return size

    def _listed(self, path: str) -> Entry:
        """A server has one code for a missing file and for other trouble with it, so only its folder can tell."""
        parent, _, name = path.rstrip("/").rpartition("/")
        entry = self.entries(parent or "/").get(name) if name else Entry(True, 0, 0)
        if entry is None:
            raise FileNotFoundError(path) from None
        return entry

    def read(self, path: str, spans: list[Span]) -> list[bytes | Exception]:
        size = self.size(path)
        return [self._transfer(path, start, stop) if start < size else b"" for start, stop in spans]

    def _transfer(self, path: str, start: int, stop: int) -> bytes:
        with self._ftp.transfercmd(f"RETR {path}", start or None) as channel, channel.makefile("rb") as stream:
            data = stream.read(stop - start)
        # The server complains if it had more to send. The caller checks the length.
        with contextlib.suppress(ftplib.error_temp):
            self._ftp.voidresp()
        return data

    def entries(self, path: str) -> dict[str, Entry]:
        try:
            self._ftp.cwd(path)
        except ftplib.error_perm:
            if not self._listed(path).is_folder:
                raise NotADirectoryError(path) from None
            raise
        try:
            found = list(self._ftp.mlsd())
        except ftplib.error_perm as error:
            if not str(error).startswith(("500", "502")):
                raise
            return {name: self._probe(name) for name in self._ftp.nlst() if name not in (".", "..")}
        return {
            name: Entry(facts["type"] == "dir", int(facts.get("size", 0)), _seconds(facts.get("modify")))
            for name, facts in found
            if facts["type"] not in ("cdir", "pdir") and name not in (".", "..")
        }

    def _probe(self, name: str) -> Entry:
        """For a server that lists only names."""
        try:
            return Entry(False, self._ask_size(name), time.time())
        except ftplib.error_perm:
            here = self._ftp.pwd()
            self._ftp.cwd(name)
            self._ftp.cwd(here)
            return Entry(True, 0, time.time())

    def remove(self, path: str) -> None:
        self.size(path)
        super().remove(path)


class _Reply(NamedTuple):
    """A response, and the start of its body."""

    response: Any
    body: bytes


class _Links(HTMLParser):
    """The targets of the links on a page."""

    def __init__(self, page: bytes) -> None:
        super().__init__()
        self.targets: list[str] = []
        self.feed(page.decode(errors="replace"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [value for name, value in attrs if tag == "a" and name == "href" and value]


def _below(url: str, name: str) -> str:
    parts = urlsplit(url)
    return parts._replace(path=f"{parts.path.rstrip('/')}/{quote(name, errors='surrogateescape')}").geturl()


def _linked_names(folder: str, links: list[str]) -> set[str]:
    """What the links lead to directly inside the folder. The name of a folder ends in a slash."""

    def normalized(url: str) -> str:
        # Servers differ in what they escape.
        return unquote(urlsplit(url)._replace(query="", fragment="").geturl(), errors="surrogateescape")

    inside = re.compile(re.escape(normalized(folder)) + r"(?!\.\.?/?$)([^/]+/?)")
    return {match[1] for link in links if (match := inside.fullmatch(normalized(urljoin(folder, link))))}


def _dead_link(name: str) -> Unusable:
    return Unusable(f"an index page lists {name}, but the server doesn't send it. Repair that, or name the files.")


def _not_the_file() -> ConnectionError:
    return ConnectionError("the server sent a page of text, such as an error or a login form, in place of the data")


def _no_ranges() -> Unusable:
    return WholeFilesOnly(
        "the server ignores Range headers, so it can't send a part of a file. "
        "Use a server that supports them, or download the snapshot's folder."
    )


def _refuse_page(url: str, reply: _Reply, text_is_suspect: bool) -> None:
    response, path = reply.response, unquote(urlsplit(url).path)
    if response.url.path == path.rstrip("/") + "/" or (MARKUP.match(reply.body) and _INDEX_TITLE.search(reply.body)):
        raise IsADirectoryError(url)
    is_json = path.lower().endswith(_JSON_ENDINGS) and response.content_type != "text/html"
    is_text = text_is_suspect and reply.body and response.content_type in _TEXT_TYPES and not is_json
    if (is_text or MARKUP.match(reply.body)) and response.content_type != mimetypes.guess_type(path)[0]:
        raise _not_the_file()


async def _each(requests: Iterable[Awaitable[T]]) -> list[Any]:
    return await asyncio.gather(*requests, return_exceptions=True)


def _close_all(files: dict[str, BinaryIO]) -> None:
    with contextlib.suppress(KeyError):
        while True:
            files.popitem()[1].close()


class HttpClient(Client):
    """The client for the web, which makes its own requests with the session and the options of the file system.

    fsspec would report any failure as a missing file, and hide a reply's status and headers.
    """

    def __init__(self, filesystem: Any) -> None:
        super().__init__(filesystem)
        self._listed_folders: set[str] = set()
        # The last file that had to be downloaded to learn its size, until it is asked for.
        self._measured: dict[str, BinaryIO] = {}
        weakref.finalize(self, _close_all, self._measured)

    def size(self, path: str) -> int:
        if (size := sync(self.filesystem.loop, self._stated_size, path)) is not None:
            return int(size)
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(tempfile.TemporaryFile())
            _close_all(self._measured)
            self.download(path, file)
            size, self._measured[path] = file.tell(), file
            on_failure.pop_all()
        return size

    def check_is_file(self, path: str) -> None:
        sync(self.filesystem.loop, self._stated_size, path)

    def read(self, path: str, spans: list[Span]) -> list[bytes | Exception]:
        return self._await_each(self._read(path, *span) for span in spans)

    def entries(self, path: str) -> dict[str, Entry]:
        url = _below(path, "")
        try:
            return dict(sync(self.filesystem.loop, self._entries, url))
        except Exception as error:
            if classify(error) is FailureKind.ABSENT and unquote(url) in self._listed_folders:
                raise _dead_link("this folder") from error
            raise

    def entry(self, path: str) -> Entry:
        return Entry(False, self.size(path), time.time())

    def download(self, path: str, target: BinaryIO) -> None:
        target.seek(0)
        target.truncate()
        if (measured := self._measured.pop(path, None)) is None:
            sync(self.filesystem.loop, self._download, path, target)
            return
        with measured:
            measured.seek(0)
            shutil.copyfileobj(measured, target)

    async def _download(self, url: str, target: BinaryIO) -> int:
        reply = await self._request("GET", url, _SAMPLE_BYTES, None, target)
        _refuse_page(url, reply, text_is_suspect=True)
        return int(reply.response.content.total_bytes)

    async def _request(
        self, method: str, url: str, limit: int, span: Span | None = None, target: BinaryIO | None = None
    ) -> _Reply:
        """The reply has the first `limit` bytes of the body, and `target` gets all of it."""
        import aiohttp

        options = {"allow_redirects": True} | self.filesystem.kwargs
        if "timeout" not in self.filesystem.client_kwargs:
            # aiohttp's own limit is on the whole reply, which a large file passes however steadily it comes.
            limits = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENCE_SECONDS)
            options.setdefault("timeout", limits)
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
        if span is not None:
            headers["Range"] = f"bytes={span[0]}-{span[1] - 1}"
        session = await self.filesystem.set_session()
        async with session.request(method, self.filesystem.encode_url(url), headers=headers, **options) as response:
            response.raise_for_status()
            if response.status not in (200, 206):
                raise ConnectionError(f"the server answered with the status {response.status}")
            encoding = response.headers.get("Content-Encoding") or "identity"
            if span is not None and encoding != "identity" and response.content_type != "text/html":
                raise WholeFilesOnly(
                    f"the server sends it with Content-Encoding: {encoding}, which changes its offsets. "
                    "Have the server send the snapshot's files as they are."
                )
            try:
                start = await response.content.readexactly(limit)
            except asyncio.IncompleteReadError as end:
                start = end.partial
            if target is not None:
                target.write(start)
                async for piece in response.content.iter_chunked(MIB):
                    target.write(piece)
            return _Reply(response, start)

    async def _size(self, url: str) -> int:
        if (size := await self._stated_size(url)) is not None:
            return size
        with open(os.devnull, "wb") as nowhere:
            return await self._download(url, nowhere)

    async def _stated_size(self, url: str) -> int | None:
        """None if the server sends the file in chunks or compressed, so that only its end tells."""
        # Only a body shows whether the reply is an error page, so this is no HEAD.
        try:
            reply = await self._request("GET", url, _SAMPLE_BYTES + 1, (0, _SAMPLE_BYTES))
        except WholeFilesOnly:
            return None
        except Exception as error:
            if http_status(error) != 416:
                raise
        else:
            response = reply.response
            _refuse_page(url, reply, text_is_suspect=response.status == 200)
            if (total := response.headers.get("Content-Range", "").rpartition("/")[2]).isdigit():
                return int(total)
            if response.status == 200:
                return cast("int | None", response.content_length)
        response = (await self._request("HEAD", url, 0)).response
        if response.content_type == "text/html":
            raise _not_the_file()
        return cast("int | None", response.content_length)

    async def _read(self, url: str, start: int, stop: int) -> bytes:
        reply = await self._request("GET", url, max(stop - start + 1, _SAMPLE_BYTES), (start, stop))
        stated = re.match(r"bytes (\d+)-", reply.response.headers.get("Content-Range", ""))
        if stated and int(stated[1]) != start:
            raise ConnectionError(f"asked for the bytes from {start} and got those from {stated[1]}")
        is_part = reply.response.status == 206 or stated
        # A server may answer a request for all of a file as if there were no range.
        is_unwanted = not is_part and (start > 0 or len(reply.body) > stop)
        if is_unwanted or not start:
            _refuse_page(url, reply, text_is_suspect=is_unwanted)
        if is_unwanted:
            raise _no_ranges()
        return reply.body

    async def _entries(self, url: str) -> dict[str, Entry]:
        """The links of the folder's index page that lead into the folder."""
        response, page = await self._request("GET", url, _MAX_INDEX_BYTES)
        links = _Links(page).targets
        names = _linked_names(_below(str(response.url), ""), links)
        entries = {name[:-1]: Entry(True, 0, time.time()) for name in names if name.endswith("/")}
        files = [name for name in names if not name.endswith("/")]
        for name, size in zip(files, await _each(self._size(_below(url, name)) for name in files), strict=True):
            if isinstance(size, int):
                entries[name] = Entry(False, size, time.time())
            elif isinstance(size, IsADirectoryError):
                entries[name] = Entry(True, 0, time.time())
            elif classify(size) is not FailureKind.ABSENT:
                raise size
            elif _INDEX_TITLE.search(page) and not name.startswith("."):
                raise _dead_link(name)
        self._listed_folders |= {unquote(_below(url, f"{name}/")) for name, entry in entries.items() if entry.is_folder}
        is_index = entries or _INDEX_TITLE.search(page) or {"..", "../"} & set(links)
        if page and response.content_type in _TEXT_TYPES and not is_index:
            raise _not_the_file()
        return entries
