"""An HTTP relay on loopback between a client and a test's own server, with a hook around every request."""

import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Reply(NamedTuple):
    status: int
    headers: tuple = ()
    body: bytes = b""


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes

    def puts(self, name):
        return self.method == "PUT" and self.path.partition("?")[0].endswith(name)

    @property
    def is_conditional(self):
        return self.method == "PUT" and bool({"if-match", "if-none-match"} & {key.lower() for key in self.headers})


@contextlib.contextmanager
def serving(answer):
    """Yields the address of a server that replies with `answer(request)`."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = answer(Request(self.command, self.path, dict(self.headers), body))
            headers = {key.title(): value for key, value in reply.headers if key.lower() != "transfer-encoding"}
            self.send_response_only(reply.status)
            for key, value in ({"Content-Length": len(reply.body)} | headers).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(reply.body if self.command != "HEAD" else b"")

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    thread = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


def send(endpoint, request):
    headers = {key: value for key, value in request.headers.items() if key.lower() != "expect"}
    with contextlib.closing(http.client.HTTPConnection(endpoint.removeprefix("http://"), timeout=60)) as connection:
        connection.request(request.method, request.path, request.body or None, headers)
        response = connection.getresponse()
        return Reply(response.status, tuple(response.getheaders()), response.read())
