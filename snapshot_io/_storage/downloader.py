"""The downloader, which gets many byte ranges at once over HTTP, with little work for each.

A store's own client spends milliseconds on a request. So it only makes a `Link` for each file, which is a request that
is signed and lacks nothing but its range. One thread in each process sends these with libcurl, which takes a third of
the time that aiohttp does, and does most of its work without the GIL.

The downloader takes only the exact reply that it expects, and it has no error messages. It tries again after what looks
transient, and stops at anything else. The store's own client then gets that part, or says what is wrong. So no
exception that knows a link ever leaves this module.
"""

import contextlib
import itertools
import math
import os
import queue
import random
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np

from snapshot_io._base.allocator import RECYCLER
from snapshot_io._base.limits import KIB, MIB
from snapshot_io._base.threads import raise_if_cancelled
from snapshot_io._storage.base import FileRange
from snapshot_io._storage.failures import is_transient

# It comes with the `remote` extra, but fsspec alone is enough to read.
with contextlib.suppress(ImportError):
    import pycurl

IS_AVAILABLE = "pycurl" in globals()
SLOW_DOWN = (429, 503)
_MAX_REQUESTS = 512
_MIN_REQUESTS = 4  # What is left of them for a store that keeps saying to slow down.
_BURST = 64  # libcurl sends this many before more are prepared, so that their round trips begin sooner.
_MAX_BYTES = 64 * MIB
# About what one connection carries in the time of a round trip.
_PART_BYTES = 2 * MIB
_SMALL_GAP = 4 * KIB
_LARGEST_GAP = MIB
_MAX_WASTE = 0.15
_MAX_REDIRECTS = 10
_MAX_MESSAGE_BYTES = 64 * KIB
_MAX_PAUSE_SECONDS = 60
_SILENCE_SECONDS = 30
_WATCH_SECONDS = 0.004
# Slow requests are sent twice for up to this share of all bytes, where a request itself counts as some bytes.
_HEDGED_SHARE = 0.05
_REQUEST_BYTES = 64 * KIB
_MAX_HEDGED_BYTES = 8 * MIB
_BYTE = np.dtype(np.uint8)
# Some stores keep the last from an upload, although they have undone it.
_NO_ENCODING = (b"", b"identity", b"aws-chunked")
_HEADER = re.compile(rb"\n(content-range|content-encoding|retry-after):[ \t]*([^\r\n]*)")


class Route(NamedTuple):
    """How to reach a server."""

    proxy: str
    trust: str | bool  # A file or a folder of certificates, True for libcurl's own, or False to trust anyone.


class Link:
    """A GET of one file that needs nothing but a range. Its URL and its headers are secrets."""

    def __init__(self, url: str, headers: dict[str, str], route_to: Callable[[str], Route]) -> None:
        fields = {"User-Agent": "snapshot_io"} | {name.title(): value for name, value in headers.items()}
        self.headers = [f"{name}: {value}".encode() for name, value in fields.items() if name != "Accept-Encoding"]
        if re.search(rb"[\r\n]", b"".join(self.headers)):
            raise ValueError("a header has a line break")
        self.url, self.store = url, _origin(url)
        self.route, self._route_to = route_to(self.store), route_to
        self.is_answered = False
        self.redirects = 0

    def redirect(self, url: str) -> None:
        if (origin := _origin(url)) != _origin(self.url):
            self.headers, self.route = [], self._route_to(origin)
        self.url = url
        self.redirects += 1


def _origin(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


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
        self._seconds: deque[float] = deque(maxlen=32)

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

    def usual_seconds(self) -> float:
        """For a small request, of late."""
        return sorted(self._seconds)[len(self._seconds) // 2] if self._seconds else math.inf

    def pay_for_hedge(self, size: int) -> bool:
        if self._spare_bytes < size + _REQUEST_BYTES or time.monotonic() < self.paused_until:
            return False
        self._spare_bytes -= size + _REQUEST_BYTES
        return True


class Download:
    """The parts that one caller waits for. If it ends early, `failed` is the part that it stopped at."""

    def __init__(self, parts: Sequence[Part], links: dict[str, Link], delays: Sequence[float], pace: _Pace) -> None:
        self.links, self.delays, self.pace = links, delays, pace
        self.parts, self.queue = parts, deque(parts)
        self.delayed: list[tuple[float, Part]] = []  # Each with the time of its next attempt.
        self.lacking = len(parts)
        # By file, the part that goes first to learn where it is redirected to, and then those that wait for it.
        self.held: dict[str, list[Part]] = {}
        self.ended = threading.Event()
        self.failed: Part | None = None
        self.status: int | None = None  # Of the last reply for the failed part.

    def patience(self) -> float:
        """The seconds after which a small request counts as slow."""
        if self.queue:
            return math.inf  # It holds nothing up yet.
        # The last few are cheap to send again, and they are what the caller waits for.
        return _WATCH_SECONDS + self.pace.usual_seconds() * (1.2 if self.lacking < len(self.parts) / 25 else 2)

    def next_part(self) -> Part | None:
        while self.queue:
            part = self.queue.popleft()
            if not self.pace.redirects or self.links[part.name].is_answered:
                return part
            held = self.held.setdefault(part.name, [part])
            if held[0] is part:
                return part
            held.append(part)
        return None


class _Request:
    """A handle of libcurl, which makes one attempt at a part after another, and judges the replies."""

    download: Download
    part: Part

    def __init__(self, route: Route) -> None:
        self.route, self.url = route, ""
        self._head: list[bytes] = []
        self._body: Any = None
        self.curl = curl = pycurl.Curl()
        options = {
            pycurl.HEADERFUNCTION: self._head.append,
            pycurl.WRITEFUNCTION: self._write,
            pycurl.NOSIGNAL: True,
            pycurl.PROTOCOLS: pycurl.PROTO_HTTP | pycurl.PROTO_HTTPS,
            # HTTP/2 would put all requests on one connection, and a store limits the speed of each.
            pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,
            pycurl.PATH_AS_IS: True,
            pycurl.BUFFERSIZE: 128 * KIB,
            pycurl.CONNECTTIMEOUT: _SILENCE_SECONDS,
            pycurl.LOW_SPEED_TIME: _SILENCE_SECONDS,
            pycurl.LOW_SPEED_LIMIT: 1,
            # Both are set even if empty, or libcurl would look in the environment.
            pycurl.PROXY: route.proxy,
            pycurl.NOPROXY: "",
        }
        if isinstance(route.trust, str):
            options |= {pycurl.CAINFO: None, pycurl.CAPATH: None}
            options[pycurl.CAPATH if os.path.isdir(route.trust) else pycurl.CAINFO] = os.fsencode(route.trust)
        elif not route.trust:
            options |= {pycurl.SSL_VERIFYPEER: 0, pycurl.SSL_VERIFYHOST: 0}
        for option, value in options.items():
            curl.setopt(option, value)

    def prepare(self, download: Download, part: Part) -> None:
        link = download.links[part.name]
        self.download, self.part, self.url = download, part, link.url
        self.size = 0 if part.file_size is None else part.stop - part.start
        self.started_at = time.monotonic()
        self.status: int | None = None
        self.is_hedged = False
        self.is_final = False  # Whether another attempt would only get the same reply.
        self._length = self._received = 0  # The length stays 0 unless the reply is the right one.
        self._head.clear()
        self.curl.setopt(pycurl.URL, link.url.encode())
        self.curl.setopt(pycurl.HTTPHEADER, [*link.headers, b"Accept-Encoding: identity"])
        self.curl.setopt(pycurl.RANGE, b"%d-%d" % (part.start, part.stop - 1))

    def _judge_head(self) -> None:
        head, part = b"".join(self._head).lower(), self.part
        head = head[head.rfind(b"\nhttp/") + 1 :]  # A proxy's own reply may come before it.
        self.status = status = int(head[9:12]) if head[9:12].isdigit() else 0
        headers = dict(_HEADER.findall(head))
        stated, file_size = headers.get(b"content-range", b"").rstrip(), part.file_size
        if file_size is None:
            total = stated.rpartition(b"/")[2]
            file_size = int(total) if total.isdigit() else 0
        stop = min(part.stop, file_size)
        if status == 200:
            # A server may answer a request for all of a file as if there were no range.
            is_right = stop - part.start == file_size and b"\ncontent-length: %d\r" % file_size in head
        else:
            is_right = status == 206 and stated == b"bytes %d-%d/%d" % (part.start, stop - 1, file_size)
        if is_right and headers.get(b"content-encoding", b"") in _NO_ENCODING:
            self._length, self._body = stop - part.start, part.target
            return
        self.is_final = not is_transient(status)
        if status in SLOW_DOWN:
            self.download.pace.slow_down(headers.get(b"retry-after", b""))

    def _write(self, chunk: bytes) -> int | None:
        """libcurl hangs up if this returns 0."""
        if self.status is None:
            self._judge_head()
        start = self._received
        self._received = stop = start + len(chunk)
        if stop > self._length:
            # Reading a short message is cheaper than a new connection.
            return None if stop < _MAX_MESSAGE_BYTES else 0
        if self._body is None:
            if stop == self._length:
                self._body = chunk
                return None
            self._body = _empty(self._length)
        self._body[start:stop] = chunk
        return None

    def finish(self, error: int) -> Any:
        """The part's bytes, or None."""
        if self.status is None and self._head and not error:
            self._judge_head()
        self.is_final |= error in (pycurl.E_PEER_FAILED_VERIFICATION, pycurl.E_OPERATION_TIMEDOUT)
        if error or not self._length or self._received != self._length:
            return None
        return self._body if isinstance(self._body, bytes) else self._body.toreadonly()

    def release(self) -> None:
        """An idle handle must keep no data alive."""
        self._body = None
        del self.download, self.part

    def needs_hedge(self, now: float, patience: float) -> bool:
        if self.is_hedged:
            return False
        # Once a reply has begun, it is more often this machine that is slow.
        return now - self.started_at > patience * (1 + self.size / _PART_BYTES) * (3 if self._head else 1)


def _request_limit() -> int:
    if sys.platform == "win32":
        return _MAX_REQUESTS
    import resource

    # Each takes a file descriptor, and a forked worker also holds those of its parent.
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MAX_REQUESTS if files == resource.RLIM_INFINITY else max(1, min(_MAX_REQUESTS, files // 4))


class _Downloader:
    """The thread, the connections and the limits of one process. Only `run` is called from other threads."""

    def __init__(self) -> None:
        self._max_requests = _request_limit()
        self._multi = pycurl.CurlMulti()
        self._multi.setopt(pycurl.M_MAXCONNECTS, self._max_requests)
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._paces: dict[str, _Pace] = {}
        self._downloads: list[Download] = []
        self._running: dict[pycurl.Curl, _Request] = {}
        self._idle: dict[Route, list[_Request]] = {}
        self._bytes = 0
        self._watched_at = 0.0
        threading.Thread(target=self._serve, name="snapshot-io-downloads", daemon=True).start()

    def run(self, parts: Sequence[Part], links: dict[str, Link], delays: Sequence[float]) -> Download:
        store = links[parts[0].name].store
        download = Download(parts, links, delays, self._paces.get(store) or self._paces.setdefault(store, _Pace()))
        try:
            self._inbox.put(partial(self._downloads.append, download))
            while not download.ended.wait(0.05):
                raise_if_cancelled()
        except BaseException:
            self._inbox.put(partial(self._end, download))
            raise
        return download

    def _serve(self) -> None:
        # This frame never ends, so a forked child never closes the connections that it shares with its parent.
        while True:
            try:
                self._wait()
                self._step()
            except Exception:
                # Such as an option that this libcurl lacks. Nobody may be left waiting.
                for download in list(self._downloads):
                    download.failed = next((part for part in download.parts if part.data is None), None)
                    self._end(download)

    def _wait(self) -> None:
        """For a socket, or for word from another thread. libcurl's wait can't be woken, so it is short."""
        if not self._downloads:
            self._inbox.get()()
        elif self._inbox.empty() and self._multi.select(0.003) <= 0:
            # It returns at once while it has no socket to wait for.
            with contextlib.suppress(queue.Empty):
                self._inbox.get(timeout=0.001)()
        while not self._inbox.empty():
            self._inbox.get()()

    def _step(self) -> None:
        self._send_more()
        while True:
            self._multi.perform()
            _, succeeded, failed = self._multi.info_read()
            for curl, error, _ in [*((curl, 0, "") for curl in succeeded), *failed]:
                # The end of another may have cancelled it.
                if request := self._running.get(curl):
                    self._settle(request, request.finish(error))
            if time.monotonic() > self._watched_at + _WATCH_SECONDS:
                self._watch()
            if not self._send_more() or not self._inbox.empty():
                return

    def _end(self, download: Download) -> None:
        if download in self._downloads:
            self._downloads.remove(download)
            for request in [request for request in self._running.values() if request.download is download]:
                self._release(request)
            download.ended.set()

    def _send_more(self) -> bool:
        """Whether there was any to send."""
        before, now = len(self._running), time.monotonic()
        for download in self._downloads:
            pace = download.pace
            while download.queue and pace.running < pace.limit and pace.paused_until <= now:
                if len(self._running) >= min(self._max_requests, before + _BURST) or self._bytes >= _MAX_BYTES:
                    break
                if part := download.next_part():
                    self._send(download, part)
        return len(self._running) > before

    def _send(self, download: Download, part: Part) -> None:
        route = download.links[part.name].route
        request = idle.pop() if (idle := self._idle.get(route)) else _Request(route)
        request.prepare(download, part)
        self._multi.add_handle(request.curl)
        self._running[request.curl] = request
        self._bytes += request.size
        download.pace.running += 1

    def _release(self, request: _Request) -> None:
        del self._running[request.curl]
        self._bytes -= request.size
        request.download.pace.running -= 1
        self._multi.remove_handle(request.curl)
        request.release()
        self._idle.setdefault(request.route, []).append(request)

    def _settle(self, request: _Request, data: Any) -> None:
        download, part = request.download, request.part
        self._release(request)
        twins = [other for other in self._running.values() if other.part is part] if part.is_hedged else []
        if data is not None:
            part.data = data
            for twin in twins:
                self._release(twin)
            download.links[part.name].is_answered = True
            if held := download.held.pop(part.name, None):
                download.queue.extend(held[1:])
            download.pace.note_reply(time.monotonic() - request.started_at, request.size)
            download.lacking -= 1
            if not download.lacking:
                self._end(download)
        elif twins:
            twins[-1].is_hedged = False
        else:
            self._try_again(request, download, part)

    def _try_again(self, request: _Request, download: Download, part: Part) -> None:
        link = download.links[part.name]
        if link.redirects < _MAX_REDIRECTS and (location := request.curl.getinfo(pycurl.REDIRECT_URL)):
            if link.url is request.url:
                link.redirect(location)
            download.pace.redirects = True
            download.queue.appendleft(part)
        elif request.is_final or part.failures >= len(download.delays):
            download.failed, download.status = part, request.status
            self._end(download)
        else:
            if delay := download.delays[part.failures]:
                download.delayed.append((time.monotonic() + delay * random.SystemRandom().uniform(0.5, 1.5), part))
            else:
                download.queue.appendleft(part)
            part.failures += 1

    def _watch(self) -> None:
        """Queue the parts whose delay is over, and hedge: send slow requests a second time."""
        self._watched_at = now = time.monotonic()
        for download in self._downloads:
            download.queue.extendleft(part for due, part in download.delayed if due <= now)
            download.delayed = [(due, part) for due, part in download.delayed if due > now]
        patience = {download: download.patience() for download in self._downloads}
        latest = now - min(patience.values(), default=math.inf)
        for request in list(itertools.takewhile(lambda one: one.started_at < latest, self._running.values())):
            download, part = request.download, request.part
            if request.needs_hedge(now, patience[download]) and download.pace.pay_for_hedge(request.size):
                request.is_hedged = part.is_hedged = True
                self._send(download, part)


# By process, since a thread doesn't survive a fork.
_downloaders: dict[int, _Downloader] = {}


def download(parts: Sequence[Part], links: dict[str, Link], delays: Sequence[float]) -> Download:
    """Fill the parts, up to the first that fails for good. A part is tried again after each of the `delays`."""
    downloader = _downloaders.get(os.getpid()) or _downloaders.setdefault(os.getpid(), _Downloader())
    return downloader.run(parts, links, delays)
