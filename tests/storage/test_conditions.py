"""A snapshot is changed only where a second writer would be refused, or where the user declares that there is none."""

import pytest

import snapshot_io as sio
from tests.support.elements import contents
from tests.support.optional import need

SWITCH = "SNAPSHOT_IO_LOCKS"
PRECONDITION_FAILED = (412, "PreconditionFailed")


def is_for_the_metadata(environ):
    return environ["PATH_INFO"].endswith("snapshot.metadata")


def not_implemented(environ):
    return (501, "NotImplemented") if {"HTTP_IF_MATCH", "HTTP_IF_NONE_MATCH"} & set(environ) else None


def ignores(environ):
    """To the server, this is also a botocore that doesn't know the condition."""
    environ.pop("HTTP_IF_MATCH", None)


def always_fails(environ):
    return PRECONDITION_FAILED if "HTTP_IF_MATCH" in environ else None


def ceph(environ):
    if etag := environ.get("HTTP_IF_MATCH"):
        environ["HTTP_IF_MATCH"] = f'"{etag}"'
    return PRECONDITION_FAILED if etag and etag.startswith('"') else None


def keys_in(s3):
    return need("s3fs").S3FileSystem(**s3.options, use_listings_cache=False).find(s3.url)


def never_read():
    pytest.fail("the elements were asked for")
    yield


@pytest.mark.parametrize("store", [not_implemented, ignores])
def test_a_store_without_conditions_takes_changes_only_from_a_single_writer(s3, store, monkeypatch):
    s3.refuse, options = store, {"storage_options": s3.options}
    sio.write(s3.url, [1], **options)
    before = keys_in(s3)
    for mode in ("append", "overwrite"):
        with pytest.raises(sio.UnsupportedError, match=f"{SWITCH}=off"):
            sio.write(s3.url, never_read(), mode=mode, **options)
        with pytest.raises(sio.UnsupportedError, match=f"{SWITCH}=off"):
            sio.begin(s3.url, mode=mode, **options)
    assert keys_in(s3) == before
    monkeypatch.setenv(SWITCH, "off")
    sio.write(s3.url, [2], mode="append", **options)
    assert list(sio.open(s3.url, **options)) == [1, 2]


@pytest.mark.parametrize("store", [not_implemented, always_fails])
def test_a_condition_that_fails_only_at_the_commit(s3, store):
    options = {"storage_options": s3.options}
    sio.write(s3.url, [1], **options)
    s3.refuse = lambda environ: is_for_the_metadata(environ) and store(environ)
    with pytest.raises(sio.UnsupportedError, match=f"{SWITCH}=off"):
        sio.write(s3.url, [2], mode="append", **options)
    assert list(sio.open(s3.url, **options)) == [1]


def test_a_store_that_checks_the_condition_only_if_there_is_a_file(s3):
    def lenient(environ):
        if environ["REQUEST_METHOD"] == "PUT" and environ["PATH_INFO"] not in seen:
            seen.add(environ["PATH_INFO"])
            ignores(environ)

    seen, s3.refuse = set(), lenient
    for value in (1, 2):
        snap = sio.write(s3.url, [value], mode="append", storage_options=s3.options)
    assert (list(snap), len(keys_in(s3))) == ([1, 2], 4)  # With the file of revision 1.


@pytest.mark.parametrize("locks", ["on", "off"])
def test_ceph_takes_an_append_and_refuses_the_loser_of_a_race(s3, locks, monkeypatch):
    def overtaken(environ):
        refusal = ceph(environ)
        if "HTTP_IF_MATCH" in environ and is_for_the_metadata(environ) and not refusal and rivals:
            rivals.pop().close()
        return refusal

    monkeypatch.setenv(SWITCH, locks)
    options = {"mode": "append", "storage_options": s3.options}
    sio.write(s3.url, [1], **options)
    s3.refuse, rivals = overtaken, [sio.Writer(s3.url, **options)]
    rivals[0].write(2)
    with pytest.raises(sio.SnapshotExistsError, match="Another writer"):
        sio.write(s3.url, [3], **options)
    assert list(sio.open(s3.url, storage_options=s3.options)) == [1, 2]


@pytest.mark.slow
def test_a_file_server_has_no_conditions(ftp, path):
    sio.write(f"{ftp.url}/{path.name}", [1])
    before = contents(path)
    with pytest.raises(sio.UnsupportedError, match=f"{SWITCH}=off"):
        sio.write(f"{ftp.url}/{path.name}", never_read(), mode="append")
    assert contents(path) == before


@pytest.mark.slow
def test_a_file_server_keeps_the_old_metadata_if_the_upload_breaks_off(ftp, path, monkeypatch, no_waiting):
    def break_off(filesystem, name, data, **options):
        if name.count("/") > 2:
            return pipe_file(filesystem, name, data, **options)
        pipe_file(filesystem, name, data[:9], **options)
        raise ConnectionError

    monkeypatch.setenv(SWITCH, "off")
    sio.write(path, [1])
    pipe_file = need("fsspec").AbstractFileSystem.pipe_file
    monkeypatch.setattr("fsspec.implementations.ftp.FTPFileSystem.pipe_file", break_off)
    with pytest.raises(OSError, match="ConnectionError"):
        sio.write(f"{ftp.url}/{path.name}", [2], mode="append")
    assert list(sio.open(path)) == [1]


def test_memory_refuses_a_writer_that_is_overtaken_after_its_last_look(tmp_path, monkeypatch):
    def overtaken(swap, version):
        monkeypatch.undo()
        sio.write(url, [2], mode="append")
        swap._put(version)

    need("fsspec")
    url = f"memory://{tmp_path.name}"
    sio.write(url, [1])
    monkeypatch.setattr("snapshot_io._storage.conditions.Swap._put", overtaken)
    with pytest.raises(sio.SnapshotExistsError, match="Another writer"):
        sio.write(url, [3], mode="append")
    assert list(sio.open(url)) == [1, 2]
