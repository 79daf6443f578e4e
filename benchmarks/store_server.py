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
import subprocess
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

LATENCY, BYTES_PER_SECOND = 0.03, 80e6  # Both are for each request.
# With faults, these shares of the requests are slow, are answered with 503, and lose their connection half way.
_SLOW, _UNAVAILABLE, _DROPPED = 0.01, 0.01, 0.002
_SLOWDOWN = 10
_COUNTS = "/-/counts"
_MODIFIED = "Thu, 01 Jan 2026 00:00:00 GMT", "2026-01-01T00:00:00Z"


class Reply(NamedTuple):
    status: int
    body: bytes = b""
    headers: str = ""
    file: str = ""  # In place of a body, `size` bytes of this file from `start`.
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
    if not os.path.isfile(path):
        return _error(404, "NoSuchKey")
    status = os.stat(path)
    size, headers = (
        status.st_size,
        f"Accept-Ranges: bytes\r\nETag: {_etag(status)}\r\nLast-Modified: {_MODIFIED[0]}\r\n",
    )
    if wanted is None:
        return Reply(200, b"", headers, path, 0, size)
    first, last = wanted.removeprefix("bytes=").split("-")
    start, stop = (int(first), min(size, int(last or size) + 1)) if first else (max(0, size - int(last)), size)
    if start >= stop:
        return _error(416, "InvalidRange")
    return Reply(206, b"", f"{headers}Content-Range: bytes {start}-{stop - 1}/{size}\r\n", path, start, stop - start)


def _put(path: str, parts: list[bytearray], headers: dict[str, str]) -> Reply:
    present = _etag(os.stat(path)) if os.path.isfile(path) else None
    if headers.get("if-match", present) != present or (present and "if-none-match" in headers):
        return _error(412, "PreconditionFailed")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        file.writelines(parts)
    return Reply(200, headers=f"ETag: {_etag(os.stat(path))}\r\n")


class _Server:
    def __init__(self, folder: str, seed_of_faults: int | None) -> None:
        self._folder = folder
        self._random = None if seed_of_faults is None else random.Random(seed_of_faults)
        self._uploads: dict[str, dict[int, bytearray]] = {}
        self._requests = self._bytes = 0

    async def _reply(self, method: str, target: str, headers: dict[str, str], body: bytearray) -> Reply:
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
            reply = await asyncio.to_thread(_put, path, [parts[number] for number in sorted(parts)], headers)
            return reply._replace(body=reply.body or _xml("CompleteMultipartUploadResult", Key=name).encode())
        if parts is None and os.path.isfile(path):
            os.remove(path)
        return Reply(204)

    async def _answer(self, client: socket.socket, request: bytes, start_of_body: bytes) -> None:
        loop = asyncio.get_running_loop()
        first, *lines = request.decode().split("\r\n")
        method, target, _ = first.split()
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        body = await _receive_body(client, headers, start_of_body)
        chance = self._random.random() if self._random else 1
        if target == _COUNTS:
            reply, chance = Reply(200, json.dumps([self._requests, self._bytes]).encode()), 1
            self._requests = self._bytes = 0
        else:
            self._requests += 1
            is_refused = _SLOW <= chance < _SLOW + _UNAVAILABLE
            reply = _error(503, "SlowDown") if is_refused else await self._reply(method, target, headers, body)
        size = 0 if method == "HEAD" else reply.size
        if is_dropped := _SLOW + _UNAVAILABLE <= chance < _SLOW + _UNAVAILABLE + _DROPPED:
            size //= 2
        self._bytes += size
        await asyncio.sleep((LATENCY + (size + len(body)) / BYTES_PER_SECOND) * (_SLOWDOWN if chance < _SLOW else 1))
        head = f"HTTP/1.1 {reply.status} -\r\nContent-Length: {reply.size + len(reply.body)}\r\n{reply.headers}\r\n"
        await loop.sock_sendall(client, head.encode() + (b"" if method == "HEAD" else reply.body))
        if size:
            with open(reply.file, "rb", buffering=0) as file:
                await loop.sock_sendfile(client, file, reply.start, size)
        if is_dropped:
            raise ConnectionError

    async def _converse(self, client: socket.socket) -> None:
        loop, received = asyncio.get_running_loop(), b""
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with client, contextlib.suppress(ConnectionError):
            while more := await loop.sock_recv(client, 8192):
                request, is_whole, rest = (received := received + more).partition(b"\r\n\r\n")
                if is_whole:
                    received = b""
                    await self._answer(client, request, rest)

    async def serve(self, port: int) -> None:
        loop, conversations = asyncio.get_running_loop(), set()
        with socket.create_server(("127.0.0.1", port), backlog=2048) as listener:
            listener.setblocking(False)
            print(listener.getsockname()[1], flush=True)
            while True:
                # The loop doesn't keep its tasks alive.
                conversations.add(task := loop.create_task(self._converse((await loop.sock_accept(listener))[0])))
                task.add_done_callback(conversations.discard)


async def _receive_body(client: socket.socket, headers: dict[str, str], start: bytes) -> bytearray:
    loop, body, done = asyncio.get_running_loop(), bytearray(int(headers.get("content-length", 0))), len(start)
    body[:done] = start
    if "expect" in headers:
        await loop.sock_sendall(client, b"HTTP/1.1 100 Continue\r\n\r\n")
    while done < len(body):
        if not (count := await loop.sock_recv_into(client, memoryview(body)[done:])):
            raise ConnectionError
        done += count
    return body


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
