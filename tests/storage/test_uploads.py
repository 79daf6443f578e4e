"""Shards are uploaded in the background. An upload in parts is completed or aborted, since a store charges for them."""

import tempfile
import threading
from types import SimpleNamespace

import pytest

import snapshot_io as sio
from snapshot_io._storage import uploads
from snapshot_io._storage.locate import storage_at
from tests.support.elements import assert_same, noise
from tests.support.optional import need

MIB = 2**20


@pytest.fixture
def filesystem(s3, monkeypatch):
    monkeypatch.setattr("snapshot_io._storage.uploads._UPLOAD_PART_BYTES", 5 * MIB)
    return need("s3fs").S3FileSystem(**s3.options, use_listings_cache=False)


def open_uploads(s3, filesystem):
    reply = filesystem.call_s3("list_multipart_uploads", Bucket="bucket", Prefix=s3.url.removeprefix("s3://bucket/"))
    return [upload["Key"].rpartition("/")[2] for upload in reply.get("Uploads", [])]


def upload(s3, size):
    file = storage_at(s3.url, s3.options).create("shard")
    file.write([bytes(size)])
    file.finish()


@pytest.mark.parametrize(("method", "query"), [("PUT", "partNumber=2"), ("PUT", "partNumber=3"), ("POST", "uploadId")])
def test_an_upload_that_is_refused(s3, filesystem, method, query):
    s3.refuse = lambda environ: (
        environ["REQUEST_METHOD"] == method and query in environ["QUERY_STRING"] and (403, "AccessDenied")
    )
    with pytest.raises(PermissionError):
        upload(s3, 11 * MIB)
    assert (open_uploads(s3, filesystem), filesystem.find(s3.url)) == ([], [])


def test_an_upload_that_is_interrupted(s3, filesystem, monkeypatch):
    def write_and_stop(file, data):
        write(file, data)
        assert open_uploads(s3, filesystem) == ["shard"]
        raise KeyboardInterrupt

    write = need("s3fs").S3File.write
    monkeypatch.setattr("s3fs.S3File.write", write_and_stop)
    with pytest.raises(KeyboardInterrupt):
        upload(s3, 11 * MIB)
    assert (open_uploads(s3, filesystem), filesystem.find(s3.url)) == ([], [])


def test_the_parts_grow_with_the_shard(s3, filesystem, monkeypatch):
    monkeypatch.setattr("snapshot_io._storage.uploads._MAX_UPLOAD_PARTS", 2)
    upload(s3, 16 * MIB)
    assert [method for method, _ in s3.requests].count("PUT") == 2
    assert filesystem.size(f"{s3.url}/shard") == 16 * MIB


def test_prune_aborts_the_uploads_of_a_killed_writer(s3, filesystem):
    for name in ("run-1/00000000.shard/00000000.snapshot", "mine"):
        place = {"Bucket": "bucket", "Key": f"{s3.url.removeprefix('s3://bucket/')}/{name}"}
        upload_id = filesystem.call_s3("create_multipart_upload", **place)["UploadId"]
        filesystem.call_s3("upload_part", **place, UploadId=upload_id, PartNumber=1, Body=b"part")
    (spared,) = sio.prune(s3.url, delete=True, storage_options=s3.options)
    assert (spared.bytes, spared.removable, len(open_uploads(s3, filesystem))) == (4, False, 2)
    (removed,) = sio.prune(s3.url, delete=True, quiet_hours=0, storage_options=s3.options)
    assert removed.path == f"{s3.url}/run-1/00000000.shard/00000000.snapshot"
    assert open_uploads(s3, filesystem) == ["mine"]


def test_prune_needs_no_permission_to_list_uploads(s3):
    sio.write(s3.url, [1], storage_options=s3.options)
    s3.refuse = lambda environ: "uploads" in environ["QUERY_STRING"] and (403, "AccessDenied")
    assert sio.prune(s3.url, delete=True, storage_options=s3.options) == []


PATIENCE = 120
SHARDS = noise(5, MIB)  # One element fills a shard.


def write(s3, elements=SHARDS, **options):
    return sio.write(s3.url, elements, storage_options=s3.options, **{"shard_bytes": MIB, "threads": 2} | options)


def stored_shards(s3, filesystem):
    return [int(name[-17:-9]) for name in filesystem.find(s3.url) if name.endswith(".snapshot")]


def on_put(s3, action):
    """Call `action(number of the shard, query)` in the server. Its result may refuse the request."""

    def refuse(environ):
        if environ["REQUEST_METHOD"] == "PUT" and environ["PATH_INFO"].endswith(".snapshot"):
            return action(int(environ["PATH_INFO"][-17:-9]), environ["QUERY_STRING"])

    s3.refuse = refuse


def before_waiting(monkeypatch, action):
    """Call `action` whenever the writer has more uploads than it may go on with."""
    wait_until = uploads.Uploads._wait_until

    def act_and_wait(self, most):
        if len(self._tasks) > most:
            action()
        wait_until(self, most)

    monkeypatch.setattr(uploads.Uploads, "_wait_until", act_and_wait)


@pytest.mark.parametrize(("free_bytes", "most_spooled"), [(2**40, 3), (MIB, 1)])
def test_the_next_shards_are_written_during_an_upload_in_bounded_space(s3, monkeypatch, free_bytes, most_spooled):
    spools, counts, go_on = [], [], threading.Event()

    def new_spool():
        spools.append(tempfile.TemporaryFile())  # noqa: SIM115
        counts.append(sum(not spool.closed for spool in spools))
        return spools[-1]

    monkeypatch.setattr(uploads, "tempfile", SimpleNamespace(TemporaryFile=new_spool, gettempdir=tempfile.gettempdir))
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=free_bytes))
    # No upload ends until the writer can go no further.
    on_put(s3, lambda shard, query: go_on.wait(PATIENCE) and None)
    before_waiting(monkeypatch, go_on.set)
    assert_same(write(s3), SHARDS)
    assert (len(spools), max(counts)) == (len(SHARDS), most_spooled)


def test_a_shard_appears_only_after_those_before_it(s3, filesystem, monkeypatch):
    second_is_sent, wait, seen = threading.Event(), uploads._Turn.wait, []

    def hold_the_first(shard, query):
        if shard == 0 and "partNumber=1" in query:
            seen.append((second_is_sent.wait(PATIENCE), stored_shards(s3, filesystem)))
            return 403, "AccessDenied"

    monkeypatch.setattr(uploads._Turn, "wait", lambda turn: (second_is_sent.set(), wait(turn)))
    on_put(s3, hold_the_first)
    with pytest.raises(PermissionError, match=r"00000000\.snapshot"):
        write(s3, noise(2, 6 * MIB), mode="resume")
    assert seen == [(True, [])]
    assert (open_uploads(s3, filesystem), stored_shards(s3, filesystem)) == ([], [])


@pytest.mark.parametrize("failing", [2, 4])
def test_a_failed_upload_fails_the_write_and_a_resume_goes_on_from_it(s3, filesystem, borrowed_threads, failing):
    on_put(s3, lambda shard, query: shard == failing and (403, "AccessDenied"))
    with pytest.raises(PermissionError, match=rf"{failing:08d}\.snapshot"):
        write(s3, mode="resume")
    assert borrowed_threads.are_back
    assert stored_shards(s3, filesystem) == list(range(failing))
    sent = []
    on_put(s3, lambda shard, query: sent.append(shard))
    assert_same(write(s3, mode="resume"), SHARDS)
    assert sent == list(range(failing, len(SHARDS)))


def test_a_checkpoint_waits_for_the_uploads(s3, filesystem, monkeypatch):
    go_on = threading.Event()
    on_put(s3, lambda shard, query: go_on.wait(PATIENCE) and None)
    before_waiting(monkeypatch, go_on.set)
    with sio.Writer(s3.url, storage_options=s3.options, shard_bytes=MIB) as writer:
        writer.write(SHARDS[0])
        writer.checkpoint()
        assert stored_shards(s3, filesystem) == [0]


def test_ctrl_c_stops_the_uploads_and_leaves_nothing(s3, filesystem, monkeypatch, borrowed_threads):
    has_begun, is_cancelled, parts = threading.Event(), threading.Event(), []

    def hold(shard, query):
        parts.append(query)
        has_begun.set()
        is_cancelled.wait(PATIENCE)

    def interrupt():
        assert has_begun.wait(PATIENCE)
        raise KeyboardInterrupt

    class NotingQueue(uploads.TaskQueue):
        def finish(self, *seconds):
            is_cancelled.set()
            super().finish(*seconds)

    monkeypatch.setattr(uploads, "TaskQueue", NotingQueue)
    on_put(s3, hold)
    before_waiting(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        write(s3, noise(1, 11 * MIB))
    assert borrowed_threads.are_back
    assert (len(parts), open_uploads(s3, filesystem), filesystem.find(s3.url)) == (1, [], [])


def test_one_thread_means_no_other(s3, borrowed_threads):
    write(s3, SHARDS[:2], threads=1)
    assert borrowed_threads.count == 0


def test_a_store_whose_requests_take_turns(tmp_path):
    need("fsspec")
    assert_same(sio.write(f"memory://{tmp_path.name}", SHARDS, shard_bytes=MIB), SHARDS)


def test_the_shards_of_tensorflows_format_are_uploaded_side_by_side(s3):
    both = threading.Barrier(2, timeout=PATIENCE)
    on_put(s3, lambda shard, query: both.wait() is None)
    assert list(sio.write(s3.url, range(4), format="tensorflow", num_shards=2, storage_options=s3.options)) == [
        0,
        1,
        2,
        3,
    ]
    assert not both.broken
