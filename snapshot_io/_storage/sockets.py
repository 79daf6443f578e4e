"""HTTP/1.1 on a bare socket, for GETs whose reply states its length.

aiohttp spends more than twice as long on a request, and copies each body. This sends bytes that are ready, and receives
a body straight into its buffer. It knows no chunks, encodings or cookies, which are left to a general client.
"""

import asyncio
import base64
import re
import socket
import ssl
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from yarl import URL

from snapshot_io._base.limits import KIB

SCRATCH_BYTES = 128 * KIB
_STATUS = re.compile(rb"HTTP/1\.[01] (\d{3})\b")
_HEADER = re.compile(
    rb"\n(content-(?:length|range|encoding)|transfer-encoding|connection|location|retry-after):[ \t]*([^\r\n]*)",
    re.IGNORECASE,
)


class Route(NamedTuple):
    """The way to a server. Requests with the same route can share a socket."""

    host: str
    port: int
    tls: ssl.SSLContext | None
    proxy: URL | None


class Exchange(Protocol):
    """What a socket tells of one request."""

    heard_at: float

    def on_head(self, status: int, headers: dict[bytes, bytes], length: int | None) -> memoryview | None:
        """The buffer for a body of that length, or None to hang up. The names of the headers are in lower case."""

    def on_end(self, body: memoryview | None) -> None:
        """The body is None unless all of it came."""


def basic_login(url: URL) -> str:
    return "Basic " + base64.b64encode(f"{url.user or ''}:{url.password or ''}".encode("latin1")).decode()


def request_head(method: str, target: str, headers: dict[str, str]) -> bytes:
    """Without the empty line that ends it."""
    lines = [f"{method} {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    if any(set(line) & set("\r\n\0") for line in lines):
        raise ValueError("a header has a line break")
    return "".join(f"{line}\r\n" for line in lines).encode()


class Socket:
    """A connection that carries one request at a time. It connects with the first, and lives on a loop's thread.

    All sockets of a loop can share `scratch`, which holds the start of a reply only until it has been looked at.
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop, route: Route, scratch: bytearray, on_close: "Callable[[Socket], None]"
    ) -> None:
        self.route = route
        self.is_open = True
        self.is_untrusted = False
        self.used_at = 0.0
        self._loop, self._scratch, self._on_close = loop, scratch, on_close
        self._socket: socket.socket | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._exchange: Exchange | None = None
        self._unsent = self._head = b""
        self._body: memoryview | None = None
        self._filled = 0
        self._can_be_reused = False

    def send(self, request: bytes, exchange: Exchange) -> None:
        self._exchange = exchange
        if self._socket is None:
            self._unsent = request
            self._connecting = self._loop.create_task(self._connect())
            return
        try:
            # An idle socket has room for a whole request.
            self._socket.sendall(request)
        except OSError:
            self._loop.call_soon(self._fail)

    def close(self) -> None:
        """The exchange under way hears no more."""
        if not self.is_open:
            return
        self.is_open, self._exchange, self._body = False, None, None
        if self._connecting is not None:
            self._connecting.cancel()
        if self._socket is not None:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()
        self._on_close(self)

    def _fail(self) -> None:
        exchange = self._exchange
        self.close()
        if exchange is not None:
            exchange.on_end(None)

    async def _connect(self) -> None:
        host, port, tls, proxy = self.route
        try:
            plain = await (self._dial(host, port) if proxy is None else self._tunnel(proxy))
            self._socket = (
                plain if tls is None else tls.wrap_socket(plain, server_hostname=host, do_handshake_on_connect=False)
            )
            self._loop.add_reader(self._socket.fileno(), self._on_readable)
        except Exception:
            self._connecting = None
            self._fail()
        else:
            self._connecting = None
            self._on_readable()

    async def _dial(self, host: str, port: int) -> socket.socket:
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
        except socket.gaierror:
            found = await self._loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        # IPv4 first, because a network that drops IPv6 does so in silence.
        for family, kind, protocol, _, address in sorted(found, key=lambda entry: entry[0] != socket.AF_INET):
            plain = socket.socket(family, kind, protocol)
            try:
                plain.setblocking(False)
                plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await self._loop.sock_connect(plain, address)
                return plain
            except BaseException as error:
                plain.close()
                if not isinstance(error, OSError):
                    raise
        raise ConnectionError

    async def _tunnel(self, proxy: URL) -> socket.socket:
        host, port, _, _ = self.route
        target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        headers = {"Host": target} | ({"Proxy-Authorization": basic_login(proxy)} if proxy.user else {})
        plain, reply = await self._dial(proxy.raw_host or "", proxy.port or 80), b""
        try:
            await self._loop.sock_sendall(plain, request_head("CONNECT", target, headers) + b"\r\n")
            while b"\r\n\r\n" not in reply and (more := await self._loop.sock_recv(plain, SCRATCH_BYTES - len(reply))):
                reply += more
            if not (status := _STATUS.match(reply)) or status[1] != b"200":
                raise ConnectionError
            return plain
        except BaseException:
            plain.close()
            raise

    def _on_readable(self) -> None:
        connected = self._socket
        assert connected is not None
        try:
            if self._unsent:
                if isinstance(connected, ssl.SSLSocket):
                    connected.do_handshake()
                connected.sendall(self._unsent)
                self._unsent = b""
                return
            body = self._receive(connected)
        except (BlockingIOError, ssl.SSLWantReadError):
            return
        except Exception as error:
            self.is_untrusted = isinstance(error, ssl.SSLCertVerificationError)
            self._fail()
            return
        if body is not None and (exchange := self._exchange):
            self._exchange = self._body = None
            self.used_at = time.time()
            if not self._can_be_reused:
                self.close()
            exchange.on_end(body)

    def _receive(self, connected: socket.socket) -> memoryview | None:
        """The body, once it is whole."""
        if self._body is None:
            self._receive_head(connected)
        if (body := self._body) is None or self._exchange is None:
            return None
        self._exchange.heard_at = time.monotonic()
        while self._filled < len(body):
            if not (count := connected.recv_into(body[self._filled :])):
                raise ConnectionError
            self._filled += count
        return body

    def _receive_head(self, connected: socket.socket) -> None:
        scratch, known = self._scratch, len(self._head)
        view = memoryview(scratch)
        view[:known] = self._head
        count = known + connected.recv_into(view[known:])
        # An idle socket only ever hears that the server has hung up.
        if count == known or self._exchange is None:
            raise ConnectionError
        if (end := scratch.find(b"\r\n\r\n", 0, count)) < 0:
            self._head = bytes(view[:count])
            return
        self._head, head, start = b"", bytes(view[:end]), view[end + 4 : count]
        if not (status := _STATUS.match(head)):
            raise ConnectionError
        headers = {name.lower(): value.rstrip() for name, value in _HEADER.findall(head)}
        length = headers.get(b"content-length", b"")
        has_length = length.isdigit() and b"transfer-encoding" not in headers
        body = self._exchange.on_head(int(status[1]), headers, int(length) if has_length else None)
        if body is None or len(start) > len(body):
            raise ConnectionError
        body[: len(start)] = start
        self._body, self._filled = body, len(start)
        self._can_be_reused = head.startswith(b"HTTP/1.1") and b"close" not in headers.get(b"connection", b"").lower()
