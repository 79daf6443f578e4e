"""HTTP, where fsspec reports any failure as a missing file, and shows neither the status nor the headers of a reply."""

import asyncio
import mimetypes
import re
import time
from collections.abc import Awaitable, Iterable
from html.parser import HTMLParser
from typing import Any, BinaryIO, NamedTuple, TypeVar
from urllib.parse import unquote, urljoin, urlsplit

from fsspec.asyn import sync

from snapshot_io._limits import KIB, MIB
from snapshot_io._storage.base import Entry
from snapshot_io._storage.client import Client, Span
from snapshot_io._storage.failures import Unusable, Verdict, WholeFilesOnly, http_status, judge

T = TypeVar("T")

_MARKUP = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|!--|\?xml|html|head|body|title|h1)", re.IGNORECASE)
_INDEX_TITLE = re.compile(rb"<title>\s*(index of|directory listing)", re.IGNORECASE)
_TEXT_TYPES = ("text/html", "text/plain", "text/xml", "application/xml", "application/json")
_JSON_ENDINGS = (".jsonl", ".ndjson")  # Servers give these any type of text.
_SAMPLE_BYTES = KIB
_MAX_INDEX_BYTES = 256 * MIB


class _Reply(NamedTuple):
    response: Any
    body: bytes


class _Links(HTMLParser):
    def __init__(self, page: bytes) -> None:
        super().__init__()
        self.targets: list[str] = []
        self.feed(page.decode(errors="replace"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [value for name, value in attrs if tag == "a" and name == "href" and value]


def _below(url: str, name: str) -> str:
    parts = urlsplit(url)
    return parts._replace(path=f"{parts.path.rstrip('/')}/{name}").geturl()


def _not_the_file() -> ConnectionError:
    return ConnectionError("the server sent a page of text, such as an error or a login form, in place of the data")


def _no_ranges() -> Unusable:
    return WholeFilesOnly(
        "the server ignores Range headers, so it can't send a part of a file. "
        "Use a server that supports them, or download the snapshot's folder."
    )


def _refuse_page(url: str, reply: _Reply, text_is_suspect: bool) -> None:
    response, path = reply.response, unquote(urlsplit(url).path)
    if response.url.path == path.rstrip("/") + "/" or (_MARKUP.match(reply.body) and _INDEX_TITLE.search(reply.body)):
        raise IsADirectoryError(url)
    is_json = path.lower().endswith(_JSON_ENDINGS) and response.content_type != "text/html"
    is_text = text_is_suspect and reply.body and response.content_type in _TEXT_TYPES and not is_json
    if (is_text or _MARKUP.match(reply.body)) and response.content_type != mimetypes.guess_type(path)[0]:
        raise _not_the_file()


async def _each(requests: Iterable[Awaitable[T]]) -> list[Any]:
    return await asyncio.gather(*requests, return_exceptions=True)


class HttpClient(Client):
    """Makes its own requests, with the session and the options of the file system."""

    def size(self, path: str) -> int:
        return int(sync(self.filesystem.loop, self._size, path))

    def read(self, path: str, spans: list[Span]) -> list[bytes | Exception]:
        return list(sync(self.filesystem.loop, _each, (self._read(path, *span) for span in spans)))

    def entries(self, path: str) -> dict[str, Entry]:
        return dict(sync(self.filesystem.loop, self._entries, _below(path, "")))

    def entry(self, path: str) -> Entry:
        return Entry(False, self.size(path), time.time())

    def download(self, path: str, target: BinaryIO) -> None:
        target.seek(0)
        target.truncate()
        reply = sync(self.filesystem.loop, self._request, "GET", path, _SAMPLE_BYTES, None, target)
        _refuse_page(path, reply, text_is_suspect=True)

    async def _request(
        self, method: str, url: str, limit: int, span: Span | None = None, target: BinaryIO | None = None
    ) -> _Reply:
        """The reply has the first `limit` bytes of the body, and `target` gets all of it."""
        options = {"allow_redirects": True} | self.filesystem.kwargs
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
        # Only a body shows whether the reply is an error page, so this is no HEAD.
        try:
            reply = await self._request("GET", url, _SAMPLE_BYTES + 1, (0, _SAMPLE_BYTES))
        except Exception as error:
            if http_status(error) != 416:
                raise
        else:
            response = reply.response
            _refuse_page(url, reply, text_is_suspect=response.status == 200)
            if (total := response.headers.get("Content-Range", "").rpartition("/")[2]).isdigit():
                return int(total)
            if response.status == 200 and response.content_length is not None:
                return int(response.content_length)
        response = (await self._request("HEAD", url, 0)).response
        if response.content_type == "text/html":
            raise _not_the_file()
        if response.content_length is None:
            raise _no_ranges()
        return int(response.content_length)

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
        folder, links = _below(str(response.url), ""), _Links(page).targets
        inside = re.compile(re.escape(folder.partition("?")[0]) + r"([^/?#]+/?)(?:\?.*)?")
        names = {match[1] for link in links if (match := inside.fullmatch(urljoin(folder, link)))}
        entries = {unquote(name[:-1]): Entry(True, 0, time.time()) for name in names if name.endswith("/")}
        files = [name for name in names if not name.endswith("/")]
        for name, size in zip(files, await _each(self._size(_below(url, name)) for name in files), strict=True):
            if isinstance(size, int):
                entries[unquote(name)] = Entry(False, size, time.time())
            elif isinstance(size, IsADirectoryError):
                entries[unquote(name)] = Entry(True, 0, time.time())
            elif judge(size) is not Verdict.ABSENT:
                raise size
        is_index = entries or _INDEX_TITLE.search(page) or {"..", "../"} & set(links)
        if page and response.content_type in _TEXT_TYPES and not is_index:
            raise _not_the_file()
        return entries
