"""Azurite, Microsoft's emulator of Azure Blob Storage, on loopback."""

import base64
import contextlib
import os
import re
import shutil
import subprocess
import tempfile
import uuid
from unittest import mock

import pytest

from tests.support.optional import need

ACCOUNT = "account"
KEY = base64.b64encode(b"dummy").decode()


def connection_string(endpoint, key=KEY):
    return f"DefaultEndpointsProtocol=http;AccountName={ACCOUNT};AccountKey={key};BlobEndpoint={endpoint}/{ACCOUNT};"


class Server:
    def __init__(self, endpoint):
        self.endpoint = endpoint
        self.options = {"connection_string": connection_string(endpoint)}
        self.reset()

    def reset(self):
        self.url = f"az://container/{uuid.uuid4().hex}"


def _find_program():
    if program := shutil.which("azurite-blob"):
        return program
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    give_up("azurite-blob is not on PATH; npm's package azurite has it")


def _await_endpoint(process):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if match := re.search(r"listens on (http://127\.0\.0\.1:\d+)", line):
            return match[1]
    raise RuntimeError(f"Azurite didn't start:\n{''.join(lines)}")


@contextlib.contextmanager
def running_azure():
    need("adlfs")
    blob = need("azure.storage.blob")
    command = [_find_program(), "--blobHost", "127.0.0.1", "--blobPort", "0", "--disableTelemetry"]
    command += ["--inMemoryPersistence", "--silent", "--skipApiVersionCheck"]
    environment = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as process,
        mock.patch.dict(os.environ, NO_PROXY="127.0.0.1"),
    ):
        try:
            server = Server(_await_endpoint(process))
            with blob.BlobServiceClient.from_connection_string(server.options["connection_string"]) as client:
                client.create_container("container")
            yield server
        finally:
            process.kill()
