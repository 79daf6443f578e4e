"""The client for HTTP, where fsspec reports any failure as a missing file and hides a reply's status and headers."""

import asyncio
import contextlib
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

from fsspec.asyn import sync

from snapshot_io._base.limits import KIB, MIB
from snapshot_io._storage.base import Entry
from snapshot_io._storage.clients import Client, Span
from snapshot_io._storage.failures import FailureKind, Unusable, WholeFilesOnly, classify, http_status

T = TypeVar("T")

MARKUP = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|!--|\?xml|html|head|body|title|h1)", re.IGNORECASE)
_INDEX_TITLE = re.compile(rb"<title>\s*(index of|directory listing)", re.IGNORECASE)
_TEXT_TYPES = ("text/html", "text/plain", "text/xml", "application/xml", "application/json")
_JSON_ENDINGS = (".jsonl", ".ndjson")  # Servers give these any type of text.
_SAMPLE_BYTES = KIB
_MAX_INDEX_BYTES = 256 * MIB
_CONNECT_SECONDS = 30
_SILENCE_SECONDS = 300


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
    """A client that makes its own requests, with the session and the options of the file system."""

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
        return list(sync(self.filesystem.loop, _each, (self._read(path, *span) for span in spans)))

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
