"""A failure of transport is tried again and then raises OSError. It is never damage, and never a missing file."""

import gzip
import shutil

import pytest

import snapshot_io as sio
from snapshot_io._storage.locate import storage_at
from tests.support.elements import assert_same, noise
from tests.support.web import Reply, page

pytestmark = pytest.mark.usefixtures("no_waiting")

ELEMENTS = noise(30, 10_000)
FAULTS = {
    "unavailable": lambda reply: Reply(503),
    "too many requests": lambda reply: Reply(429),
    "hangs up": lambda reply: None,
    "no content": lambda reply: Reply(204),
    "web page": lambda reply: page(),
    "web page as a range": lambda reply: page(status=206),
    "JSON": lambda reply: page(b'{"error": "busy"}', content_type="application/json"),
    "broken off": lambda reply: Reply(reply.status, reply.body[:-3], [*reply.headers, ("Content-Length", 10**7)]),
    "short": lambda reply: reply._replace(body=reply.body[:-3]),
}


def faults(*quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in FAULTS]


def assert_gives_up(work):
    with pytest.raises(OSError, match="Gave up after 5 attempts") as caught:
        work()
    assert not isinstance(caught.value, sio.SnapshotError | FileNotFoundError)


@pytest.mark.parametrize("suffix", ["00000000.snapshot", "snapshot.metadata"])
@pytest.mark.parametrize("fault", faults("unavailable"))
def test_a_web_server_that_fails(web, path, tmp_path, format, fault, suffix):
    sio.write(path, ELEMENTS, format=format, shard_bytes=150_000, block_bytes=50_000)
    url = f"{web.url}/{path.name}"
    web.fail(suffix, FAULTS[fault], times=4)
    assert_same(sio.open(url), ELEMENTS)
    web.fail(suffix, FAULTS[fault], times=4)
    assert sio.recover(url, tmp_path / "copy") == sio.Report([], [], len(ELEMENTS), [])
    web.fail(suffix, FAULTS[fault])
    assert_gives_up(lambda: list(sio.open(url)))
    assert_gives_up(lambda: sio.verify(url))
    assert_gives_up(lambda: sio.recover(url, tmp_path / "other"))
    assert not (tmp_path / "other" / "snapshot.metadata").exists()


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["00000001.shard/", ".snapshot", "dataset_spec.pb"])
@pytest.mark.parametrize("fault", ["unavailable", "hangs up", "web page", "JSON", "broken off"])
def test_tensorflows_own_files_on_a_web_server_that_fails(web, corpus, path, fault, suffix):
    shutil.copytree(corpus / "tf2.21.0-save-five-shards" / "snapshot", path)
    web.fail(suffix, FAULTS[fault], times=4)
    assert_same(sio.open(f"{web.url}/{path.name}"), sio.open(path))
    web.fail(suffix, FAULTS[fault])
    assert_gives_up(lambda: sio.verify(f"{web.url}/{path.name}"))


def test_a_web_server_that_lists_no_folders(web, corpus, path, tmp_path):
    web.fail("/", lambda reply: Reply(404))
    sio.write(tmp_path / "ours", range(3))
    assert sio.verify(f"{web.url}/ours").ok
    shutil.copytree(corpus / "tf2.21.0-save-five-shards" / "snapshot", path)
    with pytest.raises(OSError, match="doesn't list them"):
        sio.verify(f"{web.url}/{path.name}")


@pytest.mark.slow
@pytest.mark.parametrize("archive", ["tar", "gztar", "zip"])
@pytest.mark.parametrize("fault", ["unavailable", "web page", "short"])
def test_each_request_for_an_archive_may_fail(web, path, tmp_path, archive, fault, monkeypatch):
    monkeypatch.setattr("snapshot_io._storage.connection._WHOLE_BYTES", 0)
    elements = noise(3, 700_000)
    sio.write(path, elements, shard_bytes=700_000, block_bytes=700_000)
    name = shutil.make_archive(tmp_path / "a", archive, tmp_path, path.name).removeprefix(str(tmp_path))
    url = f"{archive[-3:]}://{path.name}::{web.url}{name}"
    assert_same(sio.open(url, threads=1), elements)
    for sound in range(len(web.requests) // 2 + 1):
        web.requests.clear()
        web.tamper = lambda _, reply, sound=sound: FAULTS[fault](reply) if len(web.requests) > sound else reply
        assert_gives_up(lambda: list(sio.open(url, threads=1)))


@pytest.mark.slow
def test_a_cache_in_front_of_a_web_server_that_fails(web, path):
    sio.write(path, ELEMENTS)
    web.fail(".snapshot", FAULTS["unavailable"])
    assert_gives_up(lambda: sio.verify(f"simplecache::{web.url}/{path.name}"))
    web.fail(".snapshot", FAULTS["unavailable"], times=0)
    assert_same(sio.open(f"simplecache::{web.url}/{path.name}"), ELEMENTS)


def test_bytes_that_are_wrong_once_are_fetched_again(web, path, format):
    def blank_the_first(request, reply):
        if request.method == "GET" and request.path.endswith(".snapshot") and not blanked:
            blanked.append(request)
            return reply._replace(body=bytes(len(reply.body)))
        return reply

    sio.write(path, ELEMENTS, format=format)
    blanked, web.tamper = [], blank_the_first
    assert_same(sio.open(f"{web.url}/{path.name}"), ELEMENTS)
    assert blanked


def test_a_reply_for_another_range_is_not_taken(web, tmp_path):
    (tmp_path / "file").write_bytes(bytes(range(200)))
    web.fail("file", lambda reply: Reply(206, bytes(range(10)), [("Content-Range", "bytes 0-9/200")]))
    assert_gives_up(lambda: storage_at(web.url).open("file").read(10, 10))


def test_a_server_that_refuses_a_range_past_the_end(web, path, format):
    def strict(request, reply):
        if request.method == "HEAD":
            return reply
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        return reply if len(reply.body) == last + 1 - first else Reply(416)

    sio.write(path, ELEMENTS, format=format)
    web.tamper = strict
    assert_same(sio.open(f"{web.url}/{path.name}"), ELEMENTS)


def test_a_server_that_compresses_when_it_may(web, path):
    def compress(reply):
        return Reply(reply.status, gzip.compress(reply.body), [*reply.headers, ("Content-Encoding", "gzip")])

    sio.write(path, ELEMENTS)
    web.tamper = lambda request, reply: compress(reply) if "gzip" in request.headers["Accept-Encoding"] else reply
    assert_same(sio.open(f"{web.url}/{path.name}"), ELEMENTS)
    web.fail(".snapshot", compress)
    with pytest.raises(OSError, match="Content-Encoding: gzip"):
        sio.verify(f"{web.url}/{path.name}")


@pytest.mark.slow
@pytest.mark.parametrize("reply", ["421 Too many connections", "451 Local error", "550 Input/output error"])
@pytest.mark.parametrize("command", ["SIZE", "RETR", "MLSD", "CWD"])
def test_an_ftp_server_that_fails(ftp, corpus, path, command, reply):
    shutil.copytree(corpus / "tf2.21.0-save-five-shards" / "snapshot", path)
    url, refusals = f"{ftp.url}/{path.name}", [reply] * 4
    ftp.refuse = lambda given, name: refusals.pop() if given == command and refusals else None
    assert_same(sio.open(url), sio.open(path))
    assert not refusals
    ftp.refuse = lambda given, name: reply if given == command and "00000001.shard" in name else None
    assert_gives_up(lambda: sio.verify(url))


@pytest.mark.slow
def test_an_ftp_server_that_lists_only_names(ftp, corpus, path):
    shutil.copytree(corpus / "tf2.21.0-save-five-shards" / "snapshot", path)
    ftp.refuse = lambda command, name: "500 Unknown command" if command == "MLSD" else None
    assert_same(sio.open(f"{ftp.url}/{path.name}"), sio.open(path))


@pytest.mark.slow
def test_a_page_in_place_of_an_s3_object(s3, format):
    sio.write(s3.url, ELEMENTS, format=format, storage_options=s3.options)
    s3.pages_for = ".snapshot"
    assert_gives_up(lambda: list(sio.open(s3.url, storage_options=s3.options)))
    assert_gives_up(lambda: sio.verify(s3.url, storage_options=s3.options))
