"""Object storage, against an S3 server on loopback."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import snapshot_io as sio
from tests.support.elements import assert_same, flip, ids, noise, records
from tests.support.optional import need


@pytest.fixture
def options(s3):
    return {"storage_options": s3.options}


@pytest.fixture
def filesystem(s3):
    return need("s3fs").S3FileSystem(**s3.options, use_listings_cache=False)


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr("snapshot_io._storage.remote._RETRY_DELAYS", (0, 0, 0, 0))
    monkeypatch.setattr(need("s3fs").S3FileSystem, "retries", 1)


def test_the_whole_life_of_a_snapshot(s3, options, filesystem, format, path):
    with pytest.raises(sio.SnapshotNotFoundError):
        sio.open(s3.url, **options)
    sio.write(s3.url, records(9), format=format, **options)
    with pytest.raises(sio.SnapshotExistsError):
        sio.write(s3.url, [1], **options)
    filesystem.pipe_file(f"{s3.url}/notes.txt", b"mine")
    sio.write(s3.url, records(60), format=format, mode="overwrite", block_bytes=300, shard_bytes=3000, **options)
    snap = pickle.loads(pickle.dumps(sio.open(s3.url + "/", **options)))
    assert_same(snap, records(60))
    assert_same([snap[31], *snap[50::4]], [records(1, i)[0] for i in (31, 50, 54, 58)])
    assert sio.verify(s3.url, **options).ok
    assert_same(sio.convert(s3.url, path, **options), records(60))
    assert len(filesystem.find(s3.url)) == snap.info.num_shards + 2 + (format == "tensorflow")
    with pytest.raises(sio.SnapshotNotFoundError, match="Pass the snapshot's folder"):
        sio.open(f"{s3.url}/{snap.info.run_id}", **options)


@pytest.mark.parametrize(
    "case", ["tf2.21.0-save-five-shards", "tf2.21.0-snapshot-default", "tf2.21.0-distributed-snappy"]
)
def test_tensorflows_own_files(s3, options, filesystem, corpus, case):
    folder = corpus / case / "snapshot"
    filesystem.pipe(
        {
            f"{s3.url}/{file.relative_to(folder)}": file.read_bytes()
            for file in folder.rglob("*")
            if file.is_file() and "streams" not in file.parts
        }
    )
    assert_same(sio.open(s3.url, **options), sio.open(folder))
    assert_same(sio.open(s3.url, **options)[::-5], sio.open(folder)[::-5])


def test_append_resume_merge_cached_and_prune(s3, options):
    writer = sio.Writer(f"{s3.url}/a", mode="resume", **options)
    writer.write_batch([0, 1])
    writer.checkpoint()
    writer.abort()
    assert [
        item.removable for item in sio.prune(f"{s3.url}/a", delete=True, quiet_hours=24, storage_options=s3.options)
    ] == [False]
    sio.write(f"{s3.url}/a", range(4), mode="resume", **options)
    sio.write(f"{s3.url}/a", [4], mode="append", **options)
    assert list(sio.merge([f"{s3.url}/a"] * 2, f"{s3.url}/b", **options)) == [0, 1, 2, 3, 4] * 2
    for values in ([7], [8]):
        assert list(sio.cached(f"{s3.url}/cache", "key", lambda values=values: values, **options)) == [7]


def test_of_two_writers_the_second_to_commit_is_refused(s3, options, filesystem):
    for mode in ("create", "append"):
        first, second = (sio.Writer(s3.url, mode=mode, **options) for _ in range(2))
        first.write(1), second.write(2), first.close()
        with pytest.raises(sio.SnapshotExistsError):
            second.close()
    assert list(sio.open(s3.url, **options)) == [1, 1]
    assert sorted(name.rpartition(".")[2] for name in filesystem.find(s3.url)) == [
        "metadata",
        "revision",
        *["snapshot"] * 2,
    ]


def test_requests_are_few_and_select_fetches_only_its_columns(s3, options):
    url = s3.url
    sio.write(url, noise(400, 10_000), block_bytes=50_000, shard_bytes=200_000, **options)
    s3.reset()
    snap = sio.open(url, **options)
    assert (snap.info.num_shards, len(s3.requests)) == (20, 1)
    assert len(list(snap)) == 400
    assert len(s3.requests) < 80, "there are 80 blocks"
    s3.reset()
    assert ids(snap.select("id")) == list(range(400))
    assert s3.bytes_sent < snap.info.stored_bytes / 100


@pytest.mark.parametrize("fault", ["unavailable", "short"])
def test_transient_failures_are_retried_and_never_called_damage(s3, options, quick_retries, format, fault):
    elements = noise(9, 10_000)  # A reader would keep a smaller shard, and ask for nothing the second time.
    snap = sio.write(s3.url, elements, format=format, **options)
    s3.faults = [fault] * 3
    assert_same(snap, elements)
    for read in (lambda: list(snap), lambda: sio.verify(s3.url, **options)):
        s3.faults = [fault] * 1000
        with pytest.raises(OSError, match="Gave up after 5 attempts") as caught:
            read()
        assert not isinstance(caught.value, sio.SnapshotError)
        assert len(s3.faults) > 970


def test_a_missing_or_cut_object(s3, options, filesystem):
    sio.write(s3.url, records(9), **options)
    (name,) = filesystem.glob(f"{s3.url}/*/*/*.snapshot")
    filesystem.pipe_file(name, filesystem.cat_file(name)[:-9])
    with pytest.raises(sio.IncompleteSnapshotError, match="ends at offset"):
        list(sio.open(s3.url, **options))
    filesystem.rm_file(name)
    with pytest.raises(sio.IncompleteSnapshotError, match="missing"):
        list(sio.open(s3.url, **options))


def test_readers_share_a_download_through_the_cache(s3, options, tmp_path):
    elements = noise(60, 100_000)
    size = sio.write(s3.url, elements, **options).info.stored_bytes
    with ThreadPoolExecutor(3) as pool:
        for got in pool.map(lambda _: list(sio.open(s3.url, cache_dir=tmp_path, **options)), range(3)):
            assert_same(got, elements)
    assert s3.bytes_sent <= size
    flip(sorted(tmp_path.glob("*.download"))[0], 1000)
    assert_same(sio.open(s3.url, cache_dir=tmp_path, **options), elements)
    sio.write(s3.url, elements[::-1], mode="overwrite", **options)
    (tmp_path / "mine.txt").write_text("mine")
    assert_same(sio.open(s3.url, cache_dir=tmp_path, cache_bytes=2**21, **options), elements[::-1])
    assert 0 < sum(file.stat().st_blocks * 512 for file in tmp_path.glob("*.download")) <= 2**21
    assert (tmp_path / "mine.txt").exists()


def test_other_fsspec_file_systems(format, request):
    need("fsspec")
    url = f"memory://{request.node.name}/s"
    for start in (0, 5):
        assert_same(sio.write(url, records(9, start), format=format, mode="overwrite"), records(9, start))
    assert sio.verify(url).ok
