"""An object store on loopback, with a real one's latency and bandwidth: python -m benchmarks.store_server FOLDER

FOLDER/bucket/key is s3://bucket/key. The server speaks as much of S3 as the contenders need and checks no signatures,
so that it costs little and the client is what gets measured. It prints its port once it listens.
"""

import argparse
import asyncio
import contextlib
import http.client
import json
import os
import random
import socket
import stat
import subprocess
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

LATENCY, BYTES_PER_SECOND = 0.03, 80e6  # Both are for each request.
# The shares of the requests, when there are faults. A dropped one loses its connection half way through its file.
_FAULTS = {"slow": 0.01, "refused": 0.01, "dropped": 0.002, "none": 0.978}
_SLOWDOWN = 10
_COUNTS = "/-/counts"
_MODIFIED = "Thu, 01 Jan 2026 00:00:00 GMT", "2026-01-01T00:00:00Z"


class Reply(NamedTuple):
    status: int
    body: bytes = b""
    headers: str = ""
    file: int | None = None  # In place of a body, `size` bytes of this open file from `start`.
    start: int = 0
    size: int = 0


def _xml(tag: str, *children: str, **values: object) -> str:
    inside = "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in values.items())
    return f"<{tag}>{inside}{''.join(children)}</{tag}>"


def _error(status: int, code: str) -> Reply:
    return Reply(status, _xml("Error", Code=code, Message=code).encode())


def _etag(status: os.stat_result) -> str:
    return f'"{status.st_mtime_ns:x}"'


def _listing(bucket: str, query: dict[str, str]) -> Reply:
    prefix, entries = query.get("prefix", ""), []
    for folder, inner, files in os.walk(os.path.join(bucket, os.path.dirname(prefix)), followlinks=True):
        start = f"{folder.rstrip('/')}/"[len(bucket) + 1 :]
        if query.get("delimiter"):
            keys = [f"{start}{name}/" for name in inner]
            entries += [(key, _xml("CommonPrefixes", Prefix=key)) for key in keys]
            inner.clear()
        for name in files:
            status, key = os.stat(os.path.join(folder, name)), start + name
            facts = {"Size": status.st_size, "ETag": _etag(status), "LastModified": _MODIFIED[1]}
            entries.append((key, _xml("Contents", Key=key, **facts)))
    found = [entry for key, entry in sorted(entries) if key.startswith(prefix)]
    return Reply(200, _xml("ListBucketResult", *found, IsTruncated="false", KeyCount=len(found)).encode())


def _object(path: str, wanted: str | None) -> Reply:
    try:
        status = os.fstat(file := os.open(path, os.O_RDONLY))
    except OSError:
        return _error(404, "NoSuchKey")
    if stat.S_ISDIR(status.st_mode):
        return _error(404, "NoSuchKey")._replace(file=file)
    size = status.st_size
    headers = f"Accept-Ranges: bytes\r\nETag: {_etag(status)}\r\nLast-Modified: {_MODIFIED[0]}\r\n"
    if wanted is None:
        return Reply(200, b"", headers, file, 0, size)
    first, last = wanted.removeprefix("bytes=").split("-")
    start, stop = (int(first), min(size, int(last or size) + 1)) if first else (max(0, size - int(last)), size)
    if start >= stop:
        return _error(416, "InvalidRange")._replace(file=file)
    return Reply(206, b"", f"{headers}Content-Range: bytes {start}-{stop - 1}/{size}\r\n", file, start, stop - start)


def _put(path: str, parts: list[bytearray], headers: dict[str, str]) -> Reply:
    present = _etag(os.stat(path)) if os.path.isfile(path) else None
    if headers.get("if-match", present) != present or (present and "if-none-match" in headers):
        return _error(412, "PreconditionFailed")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        file.writelines(parts)
    return Reply(200, headers=f"ETag: {_etag(os.stat(path))}\r\n")


class _Server:
    """The objects, the faults and the counts."""

    def __init__(self, folder: str, seed_of_faults: int | None) -> None:
        self._folder = folder
        self._random = None if seed_of_faults is None else random.Random(seed_of_faults)
        self._uploads: dict[str, dict[int, bytearray]] = {}
        self._requests = self._bytes = 0

    def _reply(self, method: str, target: str, headers: dict[str, str], body: bytearray) -> Reply:
        name, _, query_text = target.partition("?")
        name = unquote(name).rstrip("/")
        path, is_bucket = self._folder + name, name.count("/") == 1
        if "/.." in name:
            return _error(403, "AccessDenied")
        if method in ("GET", "HEAD") and not is_bucket:
            return _object(path, headers.get("range"))
        query = dict(parse_qsl(query_text, keep_blank_values=True))
        if is_bucket:
            return _listing(path, query) if "list-type" in query else _error(501, "NotImplemented")
        if "uploads" in query:
            self._uploads[upload := uuid.uuid4().hex] = {}
            return Reply(200, _xml("InitiateMultipartUploadResult", UploadId=upload).encode())
        if "partNumber" in query:
            self._uploads[query["uploadId"]][int(query["partNumber"])] = body
            return Reply(200, headers='ETag: "part"\r\n')
        if method == "PUT":
            return _put(path, [body], headers)
        parts = self._uploads.pop(query.get("uploadId", ""), None)
        if method == "POST":
            reply = _put(path, [parts[number] for number in sorted(parts)], headers)
            return reply._replace(body=reply.body or _xml("CompleteMultipartUploadResult", Key=name).encode())
        if parts is None and os.path.isfile(path):
            os.remove(path)
        return Reply(204)

    def answer(self, method: str, target: str, headers: dict[str, str], body: bytearray) -> tuple[Reply, float, int]:
        """The reply, the seconds that it takes, and how much of its file is sent."""
        if target == _COUNTS:
            counts, self._requests, self._bytes = [self._requests, self._bytes], 0, 0
            return Reply(200, json.dumps(counts).encode()), 0, 0
        fault = self._random and self._random.choices(*zip(*_FAULTS.items(), strict=True))[0]
        reply = _error(503, "SlowDown") if fault == "refused" else self._reply(method, target, headers, body)
        sent = 0 if method == "HEAD" else reply.size // 2 if fault == "dropped" else reply.size
        self._requests += 1
        self._bytes += sent
        return reply, (LATENCY + (sent + len(body)) / BYTES_PER_SECOND) * (_SLOWDOWN if fault == "slow" else 1), sent

    async def serve(self, port: int) -> None:
        with socket.create_server(("127.0.0.1", port), backlog=2048) as listener:
            listener.setblocking(False)
            print(listener.getsockname()[1], flush=True)
            while True:
                _Connection(self, (await asyncio.get_running_loop().sock_accept(listener))[0])


class _Connection:
    """One client's requests in turn. It works by callbacks, which cost half as much as coroutines."""

    def __init__(self, server: _Server, client: socket.socket) -> None:
        self._server, self._client, self._loop = server, client, asyncio.get_running_loop()
        self._received, self._unfilled = b"", memoryview(b"")
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._loop.add_reader(client, self._guarded, self._receive_head)

    def _guarded(self, step: Callable[..., None], *arguments: Any) -> None:
        try:
            step(*arguments)
        except BlockingIOError:
            pass
        except OSError:
            if self._client.fileno() >= 0:
                self._loop.remove_reader(self._client)
                self._loop.remove_writer(self._client)
                self._client.close()

    def _receive_head(self) -> None:
        if not (more := self._client.recv(8192)):
            raise ConnectionError
        self._received += more
        head, is_whole, rest = self._received.partition(b"\r\n\r\n")
        if not is_whole:
            return
        first, *lines = head.decode().split("\r\n")
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        body = bytearray(int(headers.get("content-length", 0)))
        body[: len(rest)], self._received = rest, b""
        request = (*first.split()[:2], headers, body)
        if "expect" in headers:
            self._client.send(b"HTTP/1.1 100 Continue\r\n\r\n")
        if len(rest) == len(body):
            self._answer(*request)
        else:
            self._unfilled = memoryview(body)[len(rest) :]
            self._loop.add_reader(self._client, self._guarded, self._receive_body, request)

    def _receive_body(self, request: tuple[Any, ...]) -> None:
        if not (count := self._client.recv_into(self._unfilled)):
            raise ConnectionError
        self._unfilled = self._unfilled[count:]
        if not self._unfilled:
            self._loop.add_reader(self._client, self._guarded, self._receive_head)
            self._answer(*request)

    def _answer(self, method: str, *request: Any) -> None:
        reply, seconds, sent = self._server.answer(method, *request)
        head = f"HTTP/1.1 {reply.status} -\r\nContent-Length: {reply.size + len(reply.body)}\r\n{reply.headers}\r\n"
        sending = self._sending(head.encode() + (b"" if method == "HEAD" else reply.body), reply, sent)
        self._loop.call_later(seconds, self._guarded, self._send, sending, method != "HEAD" and sent < reply.size)

    def _sending(self, text: bytes, reply: Reply, size: int) -> Iterator[None]:
        """It yields whenever the socket is full."""
        start, stop = reply.start, reply.start + size
        try:
            while True:
                with contextlib.suppress(BlockingIOError):
                    if text:
                        text = text[self._client.send(text, socket.MSG_MORE if size else 0) :]
                    if not text and start < stop:
                        start += os.sendfile(self._client.fileno(), reply.file, start, stop - start)
                if not text and start == stop:
                    return
                yield
        finally:
            if reply.file is not None:
                os.close(reply.file)

    def _send(self, sending: Iterator[None], hangs_up: bool, has_waited: bool = False) -> None:
        for _ in sending:
            if not has_waited:
                self._loop.add_writer(self._client, self._guarded, self._send, sending, hangs_up, True)
            return
        if hangs_up:
            raise ConnectionError
        if has_waited:
            self._loop.remove_writer(self._client)


class Store(NamedTuple):
    """A running server, as its clients see it. Explicit credentials keep them from looking for any."""

    port: int

    @property
    def options(self) -> dict[str, Any]:
        place = {"endpoint_url": f"http://127.0.0.1:{self.port}", "client_kwargs": {"region_name": "us-east-1"}}
        return place | {"key": "benchmark", "secret": "benchmark"}

    @property
    def lance_options(self) -> dict[str, str]:
        place = {"aws_endpoint": self.options["endpoint_url"], "aws_region": "us-east-1", "allow_http": "true"}
        return place | {"aws_access_key_id": "benchmark", "aws_secret_access_key": "benchmark"}

    def counts(self) -> tuple[int, int]:
        """The requests, and the bytes of files that were sent, since this was last asked."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET", _COUNTS)
            return tuple(json.load(connection.getresponse()))


@contextlib.contextmanager
def serving(folder: Path, seed_of_faults: int | None = None) -> Iterator[Store]:
    faults = [] if seed_of_faults is None else ["--faults", str(seed_of_faults)]
    with subprocess.Popen([sys.executable, "-I", __file__, folder, *faults], stdout=subprocess.PIPE) as process:
        try:
            yield Store(int(process.stdout.readline()))
        finally:
            process.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=os.path.abspath)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--faults", type=int, metavar="SEED")
    arguments = parser.parse_args()
    asyncio.run(_Server(arguments.folder, arguments.faults).serve(arguments.port))
