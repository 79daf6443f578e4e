"""A web server for a folder, on loopback, which records requests and can be told to misbehave."""

import contextlib
import datetime
import functools
import http.server
import ipaddress
import os
import select
import socket
import ssl
import threading
from pathlib import Path
from typing import NamedTuple
from unittest import mock
from urllib.parse import quote

from tests.support.optional import need

PAGE = b"<!DOCTYPE html><html><title>Sorry</title><body>Please try again later.</body></html>"


class Reply(NamedTuple):
    status: int
    body: bytes = b""
    headers: tuple = ()


class Request(NamedTuple):
    method: str
    path: str
    query: str
    headers: dict


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, folder, tls=None):
        super().__init__(("127.0.0.1", 0), functools.partial(_Handler, directory=str(folder)))
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.host}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.requests, self.bytes_sent, self.has_ranges = [], 0, True
        # Given a request and the right reply, returns the reply to send, or None to hang up.
        self.tamper = lambda request, reply: reply

    def fail(self, suffix, fault, times=10**9):
        """Spoil the next replies for the paths that end in `suffix`."""
        remaining = iter(range(times))

        def tamper(request, reply):
            return fault(reply) if request.path.endswith(suffix) and next(remaining, None) is not None else reply

        self.tamper = tamper

    def handle_error(self, request, address):
        """A client may hang up before it has read all."""


class _Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        path, _, query = self.path.partition("?")
        request = Request(self.command, path, query, dict(self.headers))
        self.server.requests.append(request)
        reply = self.server.tamper(request, self._right_reply(Path(self.translate_path(path)), request))
        if reply is None:
            self.close_connection = True
            return
        headers = {"Content-Length": len(reply.body), "Content-Type": "application/octet-stream", **dict(reply.headers)}
        self.close_connection = headers["Content-Length"] != len(reply.body)
        body = reply.body
        if headers.get("Transfer-Encoding") == "chunked":
            # A length that is too large stands for a reply that breaks off.
            body = b"%x\r\n%s\r\n" % (len(body), body) + b"0\r\n\r\n" * (headers.pop("Content-Length") == len(body))
        self.send_response(reply.status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.server.bytes_sent += len(reply.body)
            self.wfile.write(body)

    do_HEAD = do_GET

    def do_CONNECT(self):
        """As a proxy, for another server on loopback."""
        self.server.requests.append(Request(self.command, self.path, "", dict(self.headers)))
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as server:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {server: self.connection, self.connection: server}
            while data := (ready := select.select(other, [], [])[0][0]).recv(2**16):
                other[ready].sendall(data)

    def _right_reply(self, file, request):
        if file.is_dir():
            if not request.path.endswith("/"):
                return Reply(301, headers=[("Location", f"{request.path}/?{request.query}")])
            names = [name + "/" * (file / name).is_dir() for name in os.listdir(file)]
            links = "".join(f'<a href="{link}">link</a>' for link in ["../", "?C=N", *map(quote, names)])
            return page(f"<html><title>Index of {request.path}</title>{links}</html>".encode())
        if not file.is_file() or request.path.endswith("/"):
            return Reply(404)
        data = file.read_bytes()
        if "Range" not in self.headers or not self.server.has_ranges:
            return Reply(200, data)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        if first >= len(data):
            return Reply(416, headers=[("Content-Range", f"bytes */{len(data)}")])
        part = data[first : last + 1]
        return Reply(206, part, [("Content-Range", f"bytes {first}-{first + len(part) - 1}/{len(data)}")])


def page(body=PAGE, status=200, content_type="text/html"):
    return Reply(status, body, [("Content-Type", content_type)])


def self_signed(file):
    """A server's TLS context for 127.0.0.1. Its certificate is put in the file."""
    x509, hashes = need("cryptography.x509"), need("cryptography.hazmat.primitives.hashes")
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    period = datetime.datetime(2020, 1, 1), datetime.datetime(2120, 1, 1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *period).add_extension(address, False)
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    file.write_bytes(certificate.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM) + private)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(file)
    return context


def without_hedging():
    """Otherwise the number of requests would depend on how the server's threads happen to be timed."""
    return mock.patch("snapshot_io._storage.downloader._HEDGED_SHARE", 0)


@contextlib.contextmanager
def serving(folder, tls=None):
    with Server(folder, tls) as server, without_hedging():
        thread = threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True)
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
