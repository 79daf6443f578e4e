"""An upload in parts is completed or aborted, since a store keeps the parts and charges for them."""

import pytest

import snapshot_io as sio
from snapshot_io._storage.locate import storage_at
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
