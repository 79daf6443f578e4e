"""The downloader, which gets many byte ranges at once over HTTP, with little work for each.

A store's own client spends milliseconds on a request. So it only makes a `Link` for each file, which is a request that
is signed and lacks nothing but its range. One thread in each process sends these on one aiohttp session.

The downloader takes only the exact reply that it expects, and it has no error messages. It tries again after what looks
transient, and stops at anything else. The store's own client then gets that part, or says what is wrong. So no
exception that knows a link ever leaves this module.
"""

import asyncio
import os
import random
import ssl
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import numpy as np
from yarl import URL

from snapshot_io._base.limits import KIB, MIB
from snapshot_io._storage.base import FileRange
from snapshot_io._storage.failures import is_transient

_MAX_REQUESTS = 256
_MIN_REQUESTS = 4  # What is left of them for a store that keeps saying to slow down.
_MAX_BYTES = 64 * MIB
# About what one connection carries in the time of a round trip.
_PART_BYTES = 2 * MIB
_SMALL_GAP = 4 * KIB
_LARGEST_GAP = MIB
_MAX_WASTE = 0.15
_MAX_REDIRECTS = 10
_MAX_PAUSE_SECONDS = 60
_SILENCE_SECONDS = 30
_WATCH_SECONDS = 0.01
_HEDGES_PER_REPLY = 0.05
_MAX_HEDGES = 32


@dataclass(eq=False, repr=False)
class Link:
    """A GET of one file that needs nothing but a range. Its URL and its headers are secrets."""

    url: URL
    headers: dict[str, str]
    tls: ssl.SSLContext | bool = True
    proxy_for: Callable[[URL], str | None] = lambda url: None
    # The time of day, since the monotonic clock stands still while a machine is suspended.
    made_at: float = field(default_factory=lambda: time.time())
    is_answered: bool = False
    redirects: int = 0

    def __post_init__(self) -> None:
        self.store = str(self.url.origin())
        self.proxy = self.proxy_for(self.url)

    def redirect(self, location: str) -> None:
        url = self.url.join(URL(location, encoded=True))
        if url.origin() != self.url.origin():
            self.headers, self.proxy = {}, self.proxy_for(url)
        self.url = url
        self.redirects += 1


class Part:
    """A stretch of a file, and its bytes once they have come. Without a `file_size`, the file may end before `stop`."""

    __slots__ = ("data", "failures", "file_size", "is_hedged", "name", "start", "stop", "target")

    def __init__(self, name: str, file_size: int | None, start: int, stop: int) -> None:
        self.name, self.file_size, self.start, self.stop = name, file_size, start, stop
        self.data: Any = None
        self.target: memoryview | None = None  # Its place in the buffer of the part that it was cut from.
        self.failures = 0
        self.is_hedged = False

    def cut(self) -> "list[Part]":
        """Parts that can be fetched side by side, and that then have filled this one."""
        size = self.stop - self.start
        if size <= _PART_BYTES:
            return [self]
        buffer, count, parts = _empty(size), -(-size // _PART_BYTES), []
        self.data = buffer.toreadonly()
        for number in range(count):
            low, high = size * number // count, size * (number + 1) // count
            parts.append(Part(self.name, self.file_size, self.start + low, self.start + high))
            parts[-1].target = buffer[low:high]
        return parts

    def fill(self, data: bytes) -> None:
        if self.target is not None:
            self.target[:] = data
        self.data = data

    def view(self, offset: int, size: int) -> Any:
        if size == self.stop - self.start:
            return self.data
        return memoryview(self.data)[offset - self.start : offset - self.start + size]


def _empty(size: int) -> memoryview:
    return np.empty(size, np.uint8).data  # A bytearray would be filled with zeros first.


def join_ranges(ranges: Sequence[FileRange]) -> list[Part]:
    """For each range, the part that holds it. Ranges share one where the gap between them is worth a request."""
    order = sorted(range(len(ranges)), key=ranges.__getitem__)
    gaps, wanted, file, end = [], 0, None, 0
    for number in order:
        name, file_size, offset, size = ranges[number]
        if file != (name, file_size):
            file, end = (name, file_size), offset
        elif offset - end <= _LARGEST_GAP:
            gaps.append((max(0, offset - end), number))
        wanted += max(0, offset + size - max(end, offset))
        end = max(end, offset + size)
    joined, allowance = set(), wanted * _MAX_WASTE
    for gap, number in sorted(gaps):
        allowance -= gap
        if gap > _SMALL_GAP and allowance < 0:
            break
        joined.add(number)
    parts: list[Any] = [None] * len(ranges)
    for number in order:
        name, file_size, offset, size = ranges[number]
        if number not in joined:
            part = Part(name, file_size, offset, offset)
        part.stop = max(part.stop, offset + size)
        parts[number] = part
    return parts


class _Pace:
    """What a process has learnt of one store: how many requests it bears, and how long a reply should take."""

    def __init__(self) -> None:
        self.running = 0
        self.limit = float(_MAX_REQUESTS)
        self.paused_until = 0.0
        self.redirects = False
        self.hedges = 0.0  # How many the replies so far have paid for.
        self._seconds: deque[float] = deque(maxlen=256)

    def note_reply(self, seconds: float, size: int) -> None:
        self._seconds.append(seconds / (1 + size / _PART_BYTES))
        if self.hedges < _MAX_HEDGES:
            self.hedges += _HEDGES_PER_REPLY
        if self.limit < _MAX_REQUESTS:
            self.limit = self.limit * 1.005 + 0.05

    def slow_down(self, retry_after: str) -> None:
        # The limit settles where one request in twenty is refused, so a stray refusal costs next to nothing.
        self.limit = max(_MIN_REQUESTS, self.limit * 0.9)
        self.hedges = max(0, self.hedges - 1)
        if retry_after.isdecimal():
            self.paused_until = time.monotonic() + min(int(retry_after), _MAX_PAUSE_SECONDS)

    def patience(self) -> float:
        """The seconds after which a small request counts as slow."""
        return 1.5 * sorted(self._seconds)[len(self._seconds) * 3 // 4] + _WATCH_SECONDS


class Download:
    """The parts that one caller waits for. If it ends early, `failed` is the part that it stopped at."""

    def __init__(self, parts: Sequence[Part], links: dict[str, Link], delays: Sequence[float], pace: _Pace) -> None:
        self.links, self.delays, self.pace = links, delays, pace
        self.queue = deque(parts)
        self.lacking = len(parts)
        # By file, the parts that wait to learn where its first request is redirected to.
        self.held: dict[str, list[Part]] = {}
        self.ended = threading.Event()
        self.failed: Part | None = None
        self.status: int | None = None  # Of the last reply for the failed part.

    def next_part(self) -> Part | None:
        while self.queue:
            part = self.queue.popleft()
            if self.pace.redirects and not part.failures and not self.links[part.name].is_answered:
                if part.name in self.held:
                    self.held[part.name].append(part)
                    continue
                self.held[part.name] = []
            return part
        return None


class _Request:
    """One attempt at a part."""

    __slots__ = ("download", "heard_at", "part", "size", "started_at", "status")

    def __init__(self, download: Download, part: Part) -> None:
        self.download, self.part = download, part
        self.size = 0 if part.file_size is None else part.stop - part.start
        self.started_at = self.heard_at = time.monotonic()
        self.status: int | None = None


class _Unexpected(Exception):
    """The sign of a reply that another attempt would only repeat."""


def _request_limit() -> int:
    if sys.platform == "win32":
        return _MAX_REQUESTS
    import resource

    # Each takes a file descriptor, and a forked worker also holds those of its parent.
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MAX_REQUESTS if files == resource.RLIM_INFINITY else max(1, min(_MAX_REQUESTS, files // 4))


def _size_of_reply(response: aiohttp.ClientResponse, part: Part) -> int:
    stated = response.headers.get("Content-Range", "")
    file_size = part.file_size
    if file_size is None:
        total = stated.rpartition("/")[2]
        file_size = int(total) if total.isdecimal() else 0
    stop = min(part.stop, file_size)
    is_encoded = response.headers.get("Content-Encoding", "identity") != "identity"
    if is_encoded or stated != f"bytes {part.start}-{stop - 1}/{file_size}":
        raise _Unexpected
    return stop - part.start


class _Downloader:
    """The thread, the session and the limits of one process. Only `run` is called from other threads."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        # asyncio would log what goes wrong with a connection, and that may show a link.
        self._loop.set_exception_handler(lambda loop, context: None)
        self._session: aiohttp.ClientSession | None = None
        self._paces: dict[str, _Pace] = {}
        self._downloads: list[Download] = []
        self._running: dict[asyncio.Task[None], _Request] = {}
        self._max_requests = _request_limit()
        self._bytes = 0
        self._is_watching = False

    def start(self) -> None:
        threading.Thread(target=self._serve, name="snapshot-io-downloads", daemon=True).start()

    def _serve(self) -> None:
        # This frame never ends, so the session is never finalized. At exit that would warn, and in a forked child it
        # would take the parent's connections out of the selector that the two share.
        self._loop.run_forever()

    def run(self, parts: Sequence[Part], links: dict[str, Link], delays: Sequence[float]) -> Download:
        store = links[parts[0].name].store
        download = Download(parts, links, delays, self._paces.get(store) or self._paces.setdefault(store, _Pace()))
        try:
            self._loop.call_soon_threadsafe(self._begin, download)
            while not download.ended.wait(0.05):
                pass
        except BaseException:
            self._loop.call_soon_threadsafe(self._end, download)
            raise
        return download

    def _begin(self, download: Download) -> None:
        self._downloads.append(download)
        self._start_workers()
        if not self._is_watching:
            self._is_watching = True
            self._loop.call_later(_WATCH_SECONDS, self._watch)

    def _end(self, download: Download, failed: _Request | None = None) -> None:
        if download not in self._downloads:
            return
        self._downloads.remove(download)
        if failed is not None:
            download.failed, download.status = failed.part, failed.status
        self._cancel(lambda request: request.download is download)
        download.ended.set()

    def _cancel(self, is_needless: Callable[[_Request], bool]) -> None:
        for task in [task for task, request in self._running.items() if is_needless(request)]:
            self._release(task)
            task.cancel()
        self._loop.call_soon(self._start_workers)

    def _has_room(self, pace: _Pace) -> bool:
        return (
            len(self._running) < self._max_requests
            and self._bytes < _MAX_BYTES
            and pace.running < pace.limit
            and pace.paused_until <= time.monotonic()
        )

    def _next_request(self) -> _Request | None:
        for download in self._downloads:
            if download.queue and self._has_room(download.pace) and (part := download.next_part()):
                return _Request(download, part)
        return None

    def _claim(self, task: "asyncio.Task[None]", request: _Request) -> None:
        self._running[task] = request
        self._bytes += request.size
        request.download.pace.running += 1

    def _release(self, task: "asyncio.Task[None]") -> None:
        request = self._running.pop(task)
        self._bytes -= request.size
        request.download.pace.running -= 1

    def _start_workers(self) -> None:
        while request := self._next_request():
            self._claim(self._loop.create_task(self._work()), request)

    async def _work(self) -> None:
        """Make requests for as long as there is room for one. That is cheaper than a task for each."""
        task: Any = asyncio.current_task()
        while request := self._running.get(task):
            data, is_final = None, False
            try:
                data = await self._get(request)
            except (_Unexpected, aiohttp.ClientSSLError):
                is_final = True
            except Exception as error:
                is_final = not isinstance(error, aiohttp.ClientError | OSError)
            self._release(task)
            self._settle(request, data, is_final)
            if request := self._next_request():
                self._claim(task, request)
                self._start_workers()

    def _settle(self, request: _Request, data: Any, is_final: bool) -> None:
        download, part = request.download, request.part
        if data is not None:
            part.data = data
            download.pace.note_reply(time.monotonic() - request.started_at, request.size)
            download.lacking -= 1
            if not download.lacking:
                self._end(download)
            elif part.is_hedged:
                self._cancel(lambda other: other.part is part)
        elif part.is_hedged and any(other.part is part for other in self._running.values()):
            pass
        elif is_final or part.failures >= len(download.delays):
            self._end(download, request)
        else:
            delay = download.delays[part.failures] * random.SystemRandom().uniform(0.5, 1.5)
            part.failures += 1
            self._loop.call_later(delay, self._retry, download, part)

    def _retry(self, download: Download, part: Part) -> None:
        part.is_hedged = False
        download.queue.appendleft(part)
        self._start_workers()

    def _watch(self) -> None:
        """Send slow requests a second time, and give up on silent ones. That is cheaper than a timer for each."""
        self._is_watching = bool(self._downloads)
        if self._is_watching:
            self._loop.call_later(_WATCH_SECONDS, self._watch)
        now = time.monotonic()
        # While a download has parts left to start, a slow one holds nothing up.
        patience = {one: one.pace.patience() for one in self._downloads if one.pace.hedges >= 1 and not one.queue}
        for request in list(self._running.values()):
            download, part = request.download, request.part
            if now - request.heard_at > _SILENCE_SECONDS:
                self._end(download, request)
            elif (
                download in patience
                and now - request.started_at > patience[download] * (1 + request.size / _PART_BYTES)
                and download.pace.hedges >= 1
                and not part.is_hedged
                and not download.ended.is_set()
                and download.pace.paused_until <= now
            ):
                part.is_hedged = True
                download.pace.hedges -= 1
                self._claim(self._loop.create_task(self._work()), _Request(download, part))
        self._start_workers()

    def _open_session(self) -> aiohttp.ClientSession:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Accept-Encoding": "identity"},
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            read_bufsize=_PART_BYTES,
        )
        return self._session

    async def _get(self, request: _Request) -> Any:
        """The part's bytes, or None if another attempt may get them."""
        download, part = request.download, request.part
        link, session = download.links[part.name], self._session or self._open_session()
        while link.redirects <= _MAX_REDIRECTS:
            url, headers = link.url, {**link.headers, "Range": f"bytes={part.start}-{part.stop - 1}"}
            async with session.get(
                url, headers=headers, ssl=link.tls, proxy=link.proxy, allow_redirects=False
            ) as response:
                request.status = status = response.status
                if status == 206:
                    link.is_answered = True
                    if download.held:
                        download.queue.extend(download.held.pop(part.name, ()))
                        self._start_workers()
                    return await self._body(request, response.content, _size_of_reply(response, part))
                if status in (429, 503):
                    download.pace.slow_down(response.headers.get("Retry-After", ""))
                if is_transient(status):
                    return None
                if status not in (301, 302, 303, 307, 308):
                    break
                download.pace.redirects = True
                if link.url is url:
                    link.redirect(response.headers["Location"])
        raise _Unexpected

    @staticmethod
    async def _body(request: _Request, content: aiohttp.StreamReader, size: int) -> Any:
        buffer, filled = request.part.target, 0
        while filled < size:
            chunk = await content.readany()
            if not chunk or filled + len(chunk) > size:
                return None
            if buffer is None:
                if len(chunk) == size:
                    return chunk
                buffer = _empty(size)
            buffer[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
            request.heard_at = time.monotonic()
        return buffer and buffer.toreadonly()


# By process, since a thread doesn't survive a fork.
_downloaders: dict[int, _Downloader] = {}


def download(parts: Sequence[Part], links: dict[str, Link], delays: Sequence[float]) -> Download:
    """Fill the parts, up to the first that fails for good. A part is tried again after each of the `delays`."""
    if (downloader := _downloaders.get(os.getpid())) is None:
        downloader = _downloaders.setdefault(os.getpid(), new := _Downloader())
        if downloader is new:
            new.start()
    return downloader.run(parts, links, delays)
