"""An FTP server for a folder, on loopback, which can be told to refuse commands."""

import contextlib
import logging
import threading

from tests.support.optional import need

PASSWORD = "open-sesame"


class Server:
    def __init__(self):
        self.url = None
        self.logins = 0
        # Given a command and its argument, returns the reply to give in place of the right one, or None.
        self.refuse = lambda command, argument: None


@contextlib.contextmanager
def serving_ftp(folder):
    need("pyftpdlib")
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.ioloop import IOLoop
    from pyftpdlib.servers import FTPServer

    logging.getLogger("pyftpdlib").addHandler(logging.NullHandler())
    server, done = Server(), threading.Event()

    class Handler(FTPHandler):
        authorizer = DummyAuthorizer()
        auth_failed_timeout = 0

        def process_command(self, command, *arguments, **options):
            server.logins += command == "PASS"
            if reply := server.refuse(command, arguments[0]):
                self.respond(reply)
            else:
                super().process_command(command, *arguments, **options)

    def serve():
        while not done.is_set():
            listener.ioloop.loop(timeout=0.005, blocking=False)
        listener.close_all()

    Handler.authorizer.add_user("user", PASSWORD, str(folder), perm="elradfmw")
    listener = FTPServer(("127.0.0.1", 0), Handler, ioloop=IOLoop())
    server.url = f"ftp://user:{PASSWORD}@127.0.0.1:{listener.address[1]}"
    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield server
    finally:
        done.set()
        thread.join()
