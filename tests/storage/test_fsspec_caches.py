"""A URL with one of fsspec's caches in it gives what the store holds, and still saves downloads."""

import shutil

import pytest

import snapshot_io as sio
from tests.support.elements import assert_same, noise, shard_files
from tests.support.optional import need

CHAINS = ["simplecache", "filecache", "blockcache", "cached", "simplecache://::filecache"]


@pytest.mark.parametrize("chain", CHAINS)
def test_reads_and_appends_see_the_latest_commit(chain, tmp_path):
    need("fsspec")
    plain = f"memory://{tmp_path.name}"
    url, options = f"{chain}::{plain}", {"storage_options": {"cache_storage": str(tmp_path)}}
    sio.write(plain, [1])
    assert list(sio.open(url, **options)) == [1]
    assert list(tmp_path.glob("*.download"))
    sio.write(plain, [2], mode="overwrite")
    assert list(sio.open(url, **options)) == [2]
    sio.write(url, [3], mode="append", **options)
    assert list(sio.open(plain)) == [2, 3]


def test_each_link_gets_its_options_and_the_commit_its_condition(s3, tmp_path):
    options = {"storage_options": {"s3": s3.options, "simplecache": {"cache_storage": ["old", str(tmp_path)]}}}
    sio.write(f"simplecache::{s3.url}", [1], **options)
    sio.write(f"simplecache::{s3.url}", [2], mode="append", **options)
    assert list(sio.open(f"simplecache::{s3.url}", **options)) == [1, 2]
    assert list(tmp_path.glob("*.download"))


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_shard_is_downloaded_once_but_verified_at_the_server(web, path, has_ranges):
    elements, web.has_ranges = noise(60, 10_000), has_ranges
    sio.write(path, elements)
    url = f"simplecache::{web.url}/{path.name}"
    assert_same(sio.open(url), elements)
    web.requests.clear()
    assert_same(sio.open(url), elements)
    assert not [request for request in web.requests if request.path.endswith(".snapshot")]
    shard_files(path)[0].unlink()
    assert not sio.verify(url).ok


@pytest.mark.parametrize("has_ranges", [True, False])
def test_an_archive_that_is_replaced(web, path, tmp_path, has_ranges, monkeypatch):
    monkeypatch.setattr("snapshot_io._storage.connection._WHOLE_BYTES", 0)
    web.has_ranges = has_ranges
    for count in (3, 4):
        sio.write(path, noise(count), mode="overwrite")
        shutil.make_archive(tmp_path / "a", "zip", tmp_path, path.name)
        assert_same(sio.open(f"zip://{path.name}::simplecache::{web.url}/a.zip"), noise(count))


def test_a_file_to_import_that_is_replaced(web, path, tmp_path):
    for place in (web.url, tmp_path):
        for value in (1, 2):
            (tmp_path / "a.jsonl").write_text(f'{{"a": {value}}}')
            assert list(sio.convert(f"simplecache::{place}/a.jsonl", path, mode="overwrite")) == [{"a": value}]


def test_a_cache_of_nothing():
    with pytest.raises(ValueError, match="simplecache::s3://bucket/name"):
        sio.open("simplecache://bucket/a", storage_options={"target_protocol": "s3"})
