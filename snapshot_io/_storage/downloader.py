"""The downloader, which gets many byte ranges at once over HTTP, with little work for each.

A store's own client spends milliseconds on a request. So it only makes a `Link` for each file, which is a request that
is signed and lacks nothing but its range. One thread in each process sends these, on up to 256 sockets.

The downloader takes only the exact reply that it expects, and it has no error messages. It tries again after what looks
transient, and stops at anything else. The store's own client then gets that part, or says what is wrong. So no
exception that knows a link ever leaves this module.
"""

import asyncio
import contextlib
import math
import os
import random
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from yarl import URL

from snapshot_io._base.allocator import RECYCLER
from snapshot_io._base.limits import KIB, MIB
from snapshot_io._storage.base import FileRange
from snapshot_io._storage.failures import is_transient
from snapshot_io._storage.sockets import SCRATCH_BYTES, Route, Socket, request_head

SLOW_DOWN = (429, 503)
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
_IDLE_SECONDS = 60  # A router may forget an idle connection without telling either end.
_WATCH_SECONDS = 0.01
# Slow requests are sent twice for up to this share of all bytes, where a request itself counts as some bytes.
_HEDGED_SHARE = 0.05
_REQUEST_BYTES = 64 * KIB
_MAX_HEDGED_BYTES = 8 * MIB
_BYTE = np.dtype(np.uint8)


class Link:
    """A GET of one file that needs nothing but a range. Its URL and its headers are secrets.

    `route_to` gives the way to a URL, or raises if only the store's own client knows one.
    """

    def __init__(self, url: URL, headers: dict[str, str], route_to: Callable[[URL], Route]) -> None:
        self._route_to = route_to
        self._point_at(url, headers)
        self.store = self.route[:2]
        self.is_answered = False
        self.redirects = 0

    def _point_at(self, url: URL, headers: dict[str, str]) -> None:
        fields = {"Host": url.raw_authority.rpartition("@")[2], "User-Agent": "snapshot_io"}
        if url.is_default_port():
            fields["Host"] = fields["Host"].removesuffix(f":{url.port}")
        fields |= {name.title(): value for name, value in headers.items()} | {"Accept-Encoding": "identity"}
        self.head, self.route = request_head("GET", url.raw_path_qs, fields), self._route_to(url)
        self._url, self._headers = url, headers

    def redirect(self, location: bytes) -> None:
        url = self._url.join(URL(location.decode(), encoded=True))
        is_same_server = (url.scheme, url.host, url.port) == (self._url.scheme, self._url.host, self._url.port)
        self._point_at(url, self._headers if is_same_server else {})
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
    return RECYCLER.empty((size,), _BYTE).data  # A bytearray would be filled with zeros first.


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
        self._spare_bytes = 0.0  # For hedging.
        self._seconds: deque[float] = deque(maxlen=256)

    def note_reply(self, seconds: float, size: int) -> None:
        self._seconds.append(seconds / (1 + size / _PART_BYTES))
        if self._spare_bytes < _MAX_HEDGED_BYTES:
            self._spare_bytes += (size + _REQUEST_BYTES) * _HEDGED_SHARE
        if self.limit < _MAX_REQUESTS:
            self.limit = self.limit * 1.005 + 0.05

    def slow_down(self, retry_after: bytes) -> None:
        # The limit settles where one request in twenty is refused, so a stray refusal costs next to nothing.
        self.limit = max(_MIN_REQUESTS, self.limit * 0.9)
        self._spare_bytes *= 0.9
        if retry_after.isdigit():
            self.paused_until = time.monotonic() + min(int(retry_after), _MAX_PAUSE_SECONDS)

    def patience(self) -> float:
        """The seconds after which a small request counts as slow."""
        if not self._seconds:
            return math.inf
        return 1.5 * sorted(self._seconds)[len(self._seconds) * 3 // 4] + _WATCH_SECONDS

    def pay_for_hedge(self, size: int) -> bool:
        if self._spare_bytes < size + _REQUEST_BYTES or time.monotonic() < self.paused_until:
            return False
        self._spare_bytes -= size + _REQUEST_BYTES
        return True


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
    """One attempt at a part, which judges the reply."""

    def __init__(self, download: Download, part: Part, socket: Socket, on_settled: Callable[..., None]) -> None:
        self.download, self.part, self.socket, self.on_settled = download, part, socket, on_settled
        self.head = download.links[part.name].head
        self.size = 0 if part.file_size is None else part.stop - part.start
        self.started_at = self.heard_at = time.monotonic()
        self.status: int | None = None
        self.location: bytes | None = None
        self.is_final = False  # Whether another attempt would only get the same reply.

    def on_head(self, status: int, headers: dict[bytes, bytes], length: int | None) -> memoryview | None:
        # A server may answer a request for all of a file as if there were no range.
        if status == 200 and length and length == self.part.file_size:
            status, headers = 206, {b"content-range": b"bytes 0-%d/%d" % (length - 1, length)} | headers
        self.status = status
        if status == 206:
            return self._buffer(headers, length)
        if status in SLOW_DOWN:
            self.download.pace.slow_down(headers.get(b"retry-after", b""))
        elif status in (301, 302, 303, 307, 308):
            self.location = headers.get(b"location")
        self.is_final = not is_transient(status)
        # Reading a short message is cheaper than a new connection.
        return _empty(length) if length is not None and length < SCRATCH_BYTES else None

    def _buffer(self, headers: dict[bytes, bytes], length: int | None) -> memoryview | None:
        part, stated = self.part, headers.get(b"content-range", b"")
        file_size, stop = part.file_size, part.stop
        if file_size is None:
            total = stated.rpartition(b"/")[2]
            file_size = int(total) if total.isdigit() else 0
            stop = min(stop, file_size)
        self.is_final = (
            stated != b"bytes %d-%d/%d" % (part.start, stop - 1, file_size)
            or headers.get(b"content-encoding", b"identity") != b"identity"
            or length is None
        )
        if self.is_final or length != stop - part.start:
            return None
        return part.target or _empty(length)

    def is_slow(self, now: float, patience: float) -> bool:
        # Once a reply has begun, it is more often this machine that is slow.
        return now - self.started_at > patience * (1 + self.size / _PART_BYTES) * (1 if self.status is None else 3)

    def on_end(self, body: memoryview | None) -> None:
        self.on_settled(self, body if self.status == 206 else None)


def _request_limit() -> int:
    if sys.platform == "win32":
        return _MAX_REQUESTS
    import resource

    # Each takes a file descriptor, and a forked worker also holds those of its parent.
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MAX_REQUESTS if files == resource.RLIM_INFINITY else max(1, min(_MAX_REQUESTS, files // 4))


class _Downloader:
    """The thread, the sockets and the limits of one process. Only `run` is called from other threads."""

    def __init__(self) -> None:
        self._loop = asyncio.SelectorEventLoop()
        self._scratch = bytearray(SCRATCH_BYTES)
        self._idle: dict[Route, dict[Socket, None]] = {}
        self._paces: dict[object, _Pace] = {}
        self._downloads: list[Download] = []
        self._running: dict[_Request, None] = {}
        self._max_requests = _request_limit()
        self._bytes = 0
        self._is_watching = False
        threading.Thread(target=self._serve, name="snapshot-io-downloads", daemon=True).start()

    def _serve(self) -> None:
        # This frame never ends, so the loop and the sockets are never finalized. At exit that would warn, and in a
        # forked child it would disturb the selector that it shares with its parent.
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
        if not self._is_watching:
            self._is_watching = True
            self._loop.call_later(_WATCH_SECONDS, self._watch)
        self._send_more()

    def _end(self, download: Download, failed: _Request | None = None) -> None:
        if download not in self._downloads:
            return
        self._downloads.remove(download)
        if failed is not None:
            download.failed, download.status = failed.part, failed.status
        self._cancel([request for request in self._running if request.download is download])
        download.ended.set()

    def _cancel(self, requests: list[_Request]) -> None:
        for request in requests:
            request.socket.close()
            self._release(request)

    def _send_more(self) -> None:
        for download in self._downloads:
            pace = download.pace
            while download.queue and pace.running < pace.limit and pace.paused_until <= time.monotonic():
                if len(self._running) >= self._max_requests or self._bytes >= _MAX_BYTES:
                    return
                if part := download.next_part():
                    self._send(download, part)

    def _send(self, download: Download, part: Part) -> None:
        request = _Request(download, part, self._socket_for(download.links[part.name].route), self._settle)
        self._running[request] = None
        self._bytes += request.size
        download.pace.running += 1
        request.socket.send(b"%bRange: bytes=%d-%d\r\n\r\n" % (request.head, part.start, part.stop - 1), request)

    def _release(self, request: _Request) -> None:
        del self._running[request]
        self._bytes -= request.size
        request.download.pace.running -= 1
        if request.socket.is_open:
            self._idle.setdefault(request.socket.route, {})[request.socket] = None

    def _socket_for(self, route: Route) -> Socket:
        while idle := self._idle.get(route):
            socket = idle.popitem()[0]
            if abs(time.time() - socket.used_at) < _IDLE_SECONDS:
                return socket
            socket.close()
        others = [idle for idle in self._idle.values() if idle]
        if others and len(self._running) + sum(map(len, others)) >= self._max_requests:
            next(iter(others[0])).close()
        return Socket(self._loop, route, self._scratch, self._drop)

    def _drop(self, socket: Socket) -> None:
        self._idle.get(socket.route, {}).pop(socket, None)

    def _settle(self, request: _Request, body: memoryview | None) -> None:
        self._release(request)
        download, part = request.download, request.part
        twins = [other for other in self._running if other.part is part] if part.is_hedged else []
        if body is not None:
            part.data = body.toreadonly()
            self._cancel(twins)
            download.links[part.name].is_answered = True
            download.queue.extend(download.held.pop(part.name, ()))
            download.pace.note_reply(time.monotonic() - request.started_at, request.size)
            download.lacking -= 1
            if not download.lacking:
                self._end(download)
        elif not twins:
            part.is_hedged = False
            self._try_again(request)
        self._send_more()

    def _try_again(self, request: _Request) -> None:
        download, part = request.download, request.part
        link = download.links[part.name]
        if request.location and link.redirects < _MAX_REDIRECTS:
            # What can't be followed here is left to the store's own client.
            with contextlib.suppress(Exception):
                if link.head is request.head:
                    link.redirect(request.location)
                download.pace.redirects = True
                self._send(download, part)
                return
        if request.is_final or request.socket.is_untrusted or part.failures >= len(download.delays):
            self._end(download, request)
        else:
            delay = download.delays[part.failures] * random.SystemRandom().uniform(0.5, 1.5)
            part.failures += 1
            self._loop.call_later(delay, self._retry, download, part)

    def _retry(self, download: Download, part: Part) -> None:
        download.queue.appendleft(part)
        self._send_more()

    def _watch(self) -> None:
        """Send slow requests a second time, and give up on silent ones. That is cheaper than a timer for each."""
        self._is_watching = bool(self._downloads)
        if self._is_watching:
            self._loop.call_later(_WATCH_SECONDS, self._watch)
        now = time.monotonic()
        if silent := next((one for one in self._running if now - one.heard_at > _SILENCE_SECONDS), None):
            self._end(silent.download, silent)
        # While a download has parts left to start, a slow one holds nothing up.
        patience = {download: download.pace.patience() for download in self._downloads if not download.queue}
        for request in list(self._running) if patience else ():
            download, part = request.download, request.part
            is_slow = download in patience and request.is_slow(now, patience[download])
            if is_slow and not part.is_hedged and download.pace.pay_for_hedge(request.size):
                part.is_hedged = True
                self._send(download, part)
        self._send_more()


# By process, since a thread doesn't survive a fork.
_downloaders: dict[int, _Downloader] = {}


def download(parts: Sequence[Part], links: dict[str, Link], delays: Sequence[float]) -> Download:
    """Fill the parts, up to the first that fails for good. A part is tried again after each of the `delays`."""
    downloader = _downloaders.get(os.getpid()) or _downloaders.setdefault(os.getpid(), _Downloader())
    return downloader.run(parts, links, delays)
