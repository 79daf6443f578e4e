"""An import gets every file and every byte, however the store names and sends them."""

import gzip
import json
import time

import pytest

import snapshot_io as sio
from snapshot_io._storage.locate import storage_at
from tests.support.elements import ids
from tests.support.optional import need
from tests.support.web import Reply, page

NAMES = ["100%.jsonl", "New York/a.jsonl", "New%20York/a+b.jsonl", "São/#1.jsonl", "a&b;c/x%2Fy.jsonl"]
CHUNKED = ("Transfer-Encoding", "chunked")


def lines(numbers):
    return "".join(json.dumps({"id": number}) + "\n" for number in numbers).encode()


@pytest.fixture
def folder(tmp_path):
    for number, name in enumerate(NAMES):
        file = tmp_path / "top dir" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(lines([number]))


@pytest.mark.parametrize(
    ("source", "expected"),
    [("", [0, 1, 2, 3, 4]), ("/New%2520York", [2]), ("/S%C3%A3o/%231.jsonl", [3]), ("/*/%231.jsonl", [3])],
)
def test_names_that_need_escapes(web, folder, path, source, expected):
    assert sorted(ids(sio.convert(f"{web.url}/top%20dir{source}", path))) == expected


def test_an_index_page_with_whole_links_and_other_escapes(web, folder):
    links = ["/%74op%20dir/100%25.jsonl", f"{web.url}/top dir/S%c3%a3o/", "./", "%2E%2E/", "/elsewhere"]
    web.fail("dir/", lambda reply: page("".join(f'<a href="{link}">' for link in links).encode()))
    assert sorted(storage_at(f"{web.url}/top%20dir").list()) == ["100%.jsonl", "São"]


@pytest.mark.parametrize("suffix", ["York/", "/a.jsonl"])
def test_what_is_listed_but_not_sent_is_not_left_out(web, folder, path, suffix):
    web.fail(suffix, lambda reply: Reply(404))
    with pytest.raises(OSError, match="an index page lists"):
        sio.convert(f"{web.url}/top%20dir", path)


@pytest.mark.parametrize("store", ["s3", pytest.param("azure", marks=pytest.mark.slow)])
def test_keys_with_two_slashes(store, request, path):
    server = request.getfixturevalue(store)
    filesystem, top = need("fsspec").url_to_fs(server.url, **server.options)
    for number, key in enumerate(["a.jsonl", "/a.jsonl", "//b.jsonl", "/in/c.jsonl", "in//d.jsonl", "/.hidden.jsonl"]):
        filesystem.pipe_file(f"{top}/{key}", lines([number]))
    options = {"storage_options": server.options, "mode": "overwrite"}
    sources = {"": [0, 1, 2, 3, 4], "/*.jsonl": [0, 1, 2], "/in/*": [4], "//in/*": [3], "//a.jsonl": [1]}
    for source, expected in sources.items():
        assert sorted(ids(sio.convert(server.url + source, path, **options))) == expected, source


def test_keys_that_begin_with_a_slash(s3, path):
    filesystem, bucket = need("s3fs").S3FileSystem(**s3.options), s3.url.rpartition("/")[2]
    filesystem.mkdir(bucket)
    for number, key in enumerate(["/a.jsonl", "/in/b.jsonl", "in/c.jsonl"]):
        filesystem.call_s3("put_object", Bucket=bucket, Key=key, Body=lines([number]))
    assert sorted(ids(sio.convert(f"s3://{bucket}", path, storage_options=s3.options))) == [0, 1, 2]


def in_chunks(reply):
    return reply._replace(headers=[CHUNKED])


def compressed(reply):
    return Reply(reply.status, gzip.compress(reply.body), [("Content-Encoding", "gzip")])


@pytest.mark.parametrize("send", [in_chunks, compressed])
@pytest.mark.parametrize("source", ["in", "in/a.jsonl"])
@pytest.mark.parametrize("count", [1, 2000])
def test_a_reply_that_does_not_tell_the_size(web, tmp_path, path, send, source, count):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.jsonl").write_bytes(lines(range(count)))
    web.has_ranges = False
    web.fail(".jsonl", send)
    assert ids(sio.convert(f"{web.url}/{source}", path)) == list(range(count))


def test_chunks_that_break_off_are_not_the_end(web, tmp_path, path, no_waiting):
    (tmp_path / "a.jsonl").touch()
    web.fail(".jsonl", lambda reply: Reply(200, lines(range(2000)), [CHUNKED, ("Content-Length", 10**6)]))
    with pytest.raises(OSError, match="Gave up"):
        sio.convert(f"{web.url}/a.jsonl", path)


def test_a_download_that_is_longer_than_was_stated(web, path):
    web.tamper = lambda request, reply: (
        Reply(200, lines(range(2000 if "Range" in request.headers else 3000))) if request.path == "/a.jsonl" else reply
    )
    with pytest.raises(OSError, match="has changed"):
        sio.convert(f"{web.url}/a.jsonl", path)


def test_a_slow_reply_has_no_limit_but_the_users(web, tmp_path, path, monkeypatch, no_waiting):
    limit = need("aiohttp").ClientTimeout(total=0.001)
    monkeypatch.setattr("aiohttp.client.DEFAULT_TIMEOUT", limit)
    (tmp_path / "a.jsonl").write_bytes(lines([7]))
    web.fail(".jsonl", lambda reply: time.sleep(0.02) or reply)
    assert ids(sio.convert(f"{web.url}/a.jsonl", path, storage_options={"skip_instance_cache": True})) == [7]
    web.fail(".jsonl", lambda reply: time.sleep(60))
    for options in ({"timeout": limit}, {"client_kwargs": {"timeout": limit}}):
        with pytest.raises(OSError, match="Timeout"):
            storage_at(web.url, options).is_file("a.jsonl")
