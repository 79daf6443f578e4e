"""hf:// against a mock of the Hub. test_requests.py runs these in a network namespace that has only loopback."""

import json
from urllib.parse import unquote

import pytest

import snapshot_io as sio
from snapshot_io._storage.locate import storage_at
from tests.support.elements import assert_same, ids, noise, shard_files
from tests.support.loopback import has_only_loopback
from tests.support.ranges import Files, watch_own_client
from tests.support.web import Reply, page, serving

URL = "hf://datasets/user/set/data"
_API = "/api/datasets/user/set"


class Hub:
    def __init__(self, web, top):
        self.files = top / "datasets/user/set/resolve/main"
        self.options = {"storage_options": {"endpoint": web.url, "token": False}}
        self.status = None
        web.tamper = self._answer

    def _answer(self, request, reply):
        path = unquote(request.path)
        if self.status:
            return Reply(self.status)
        if not path.startswith(_API):
            return reply
        if "/tree/main" not in path:
            return page(b'{"id": "user/set"}', content_type="application/json")
        folder = self.files / path.partition("/tree/main")[2].strip("/")
        if not folder.is_dir():
            return Reply(404, headers=[("X-Error-Code", "EntryNotFound")])
        return page(json.dumps(list(map(self._entry, folder.iterdir()))).encode(), content_type="application/json")

    def _entry(self, file):
        kind = "directory" if file.is_dir() else "file"
        return {"type": kind, "path": str(file.relative_to(self.files)), "size": file.stat().st_size, "oid": "0"}


@pytest.fixture
def hub(web, tmp_path):
    assert has_only_loopback()
    return Hub(web, tmp_path)


def test_only_the_bytes_that_are_wanted_are_fetched(hub, web):
    size = sio.write(hub.files / "data", noise(600, 10_000), block_bytes=500_000).info.stored_bytes
    assert ids(sio.open(URL, **hub.options).select("id")) == list(range(600))
    assert web.bytes_sent < size / 50


def test_each_file_is_resolved_once_and_only_the_hub_gets_the_token(hub, web, tmp_path, monkeypatch):
    def redirect(request, reply):
        if request.headers.get("Authorization", request.headers.get("authorization")) != "Bearer hf_sesame":
            return Reply(401)
        if "/resolve/" not in request.path:
            return answer(request, reply)
        return Reply(302, headers=[("Location", f"{network.url}{request.path}?signature=1")])

    files, left, answer = Files(hub.files / "data"), watch_own_client(monkeypatch), web.tamper
    with serving(tmp_path) as network:
        web.tamper, storage = redirect, storage_at(URL, {"endpoint": web.url, "token": "hf_sesame"})
        assert storage.read_small("a", 10) == files.data["a"][:10]
        files.check(storage), files.check(storage)
    assert sum("/resolve/" in request.path for request in web.requests) == 2
    assert ["hf_sesame" in str(request) for request in network.requests] == [False] * 17
    assert not left


def test_reading_and_damage(hub, format):
    elements = noise(40, 9000)
    sio.write(hub.files / "data", elements, format=format, block_bytes=30_000, shard_bytes=100_000)
    assert_same(sio.open(URL, **hub.options), elements)
    assert sio.verify(URL, **hub.options).ok
    file = shard_files(hub.files)[0]
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(sio.IncompleteSnapshotError, match="ends at offset"):
        list(sio.open(URL, **hub.options))
    with pytest.raises(sio.SnapshotNotFoundError):
        sio.open(f"{URL}-absent", **hub.options)


@pytest.mark.parametrize(("status", "message"), [(401, "HTTP 401.*credentials"), (503, "HTTP 503.*Gave up")])
def test_a_failure_is_no_missing_snapshot(hub, no_waiting, status, message):
    hub.status = status
    with pytest.raises(OSError, match=message):
        sio.open(URL, **hub.options)
