"""A real S3 server on loopback, which counts requests and can be told to fail some."""

import contextlib
import logging
import os
import threading
import uuid
from unittest import mock

from tests.support.optional import need
from tests.support.relay import Reply
from tests.support.web import without_hedging


class Server:
    def __init__(self, application):
        self._application = application
        self.options = {}
        self.reset()

    def reset(self):
        self.requests, self.bytes_sent, self.faults = [], 0, []
        self.pages_for = None  # Paths that end in this get a web page, as from a proxy.
        # Given a request's environ, which it may change, returns an error's (status, code), or None to let it through.
        self.refuse = lambda environ: None
        self.url = f"s3://bucket/{uuid.uuid4().hex}"

    def __call__(self, environ, start_response):
        from werkzeug.wrappers import Response

        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        self.requests.append((method, path))
        if refusal := self.refuse(environ):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            return Response(f"<Error><Code>{refusal[1]}</Code></Error>", refusal[0])(environ, start_response)
        response = Response.from_app(self._application, environ, buffered=True)
        if method == "GET" and path.endswith(".snapshot"):
            fault = self.faults.pop(0) if self.faults else None
            if fault == "unavailable":
                response = Response("<Error><Code>ServiceUnavailable</Code></Error>", 503)
            elif fault == "short":
                response.set_data(response.get_data()[:-3])
            self.bytes_sent += len(response.get_data())
        if self.pages_for and path.endswith(self.pages_for):
            response = Response("<html>Please log in.</html>", content_type="text/html")
        return response(environ, start_response)

    def answer(self, request):
        """For a relay, with no second connection."""
        from werkzeug.test import Client

        client = Client(self, use_cookies=False)
        response = client.open(request.path, method=request.method, headers=request.headers, data=request.body)
        return Reply(response.status_code, tuple(response.headers), response.get_data())


@contextlib.contextmanager
def running_s3():
    s3fs, moto = need("s3fs"), need("moto.server")
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    # Not moto's dispatcher among its services, which lists their folders on the disk for every request.
    server = Server(moto.create_backend_app("s3"))
    http = make_server("127.0.0.1", 0, server, threaded=True)
    thread = threading.Thread(target=http.serve_forever, daemon=True)
    thread.start()
    endpoint = f"http://127.0.0.1:{http.server_port}"
    server.options = {"endpoint_url": endpoint, "config_kwargs": {"retries": {"total_max_attempts": 1}}}
    environment = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
        "NO_PROXY": "127.0.0.1",
    }
    try:
        with mock.patch.dict(os.environ, environment), without_hedging():
            s3fs.S3FileSystem(**server.options).mkdir("bucket")
            yield server
    finally:
        http.shutdown()
        thread.join()
