"""What a retry can't cure fails at once, and names its cause."""

import base64
import os
import pickle
import shutil

import pytest

import snapshot_io as sio
from snapshot_io._storage.failures import FailureKind, classify, http_status
from snapshot_io._storage.locate import storage_at
from tests.support.azure import connection_string
from tests.support.elements import noise
from tests.support.ftp import PASSWORD
from tests.support.optional import need
from tests.support.web import Reply


@pytest.fixture(autouse=True)
def no_retries(monkeypatch):
    class Forbidden:
        def sleep(self, seconds):
            pytest.fail("the request was tried again")

    need("fsspec")
    monkeypatch.setattr("snapshot_io._storage.remote.time", Forbidden())


@pytest.mark.parametrize(("status", "kind"), [(401, PermissionError), (403, PermissionError), (400, OSError)])
@pytest.mark.parametrize("suffix", [".metadata", ".snapshot"])
def test_a_web_server_that_refuses(web, path, status, kind, suffix):
    sio.write(path, range(3))
    web.fail(suffix, lambda reply: Reply(status))
    with pytest.raises(kind, match=f"{suffix}: HTTP {status}") as caught:
        list(sio.open(f"{web.url}/{path.name}"))
    assert http_status(caught.value) == caught.value.__cause__.status == status


def test_a_server_without_ranges(web, path, format):
    sio.write(path, noise(100), format=format, block_bytes=10_000)
    web.has_ranges = False
    with pytest.raises(OSError, match="ignores Range headers"):
        sio.open(f"{web.url}/{path.name}")[50]


def test_wrong_options(web):
    with pytest.raises(OSError, match=r"colour.*Check the URL and storage_options"):
        sio.open(web.url, storage_options={"colour": "red"})
    with pytest.raises(ValueError, match="Protocol not known"):
        sio.open("nonesuch://bucket/a")


@pytest.mark.parametrize("archive", ["tar", "zip"])
def test_an_archive_that_is_absent_or_none(web, tmp_path, archive):
    (tmp_path / "other").write_bytes(b"no archive")
    for folder in (tmp_path, web.url):
        with pytest.raises(FileNotFoundError, match="absent"):
            sio.open(f"{archive}://a::{folder}/absent")
        with pytest.raises(OSError, match=r"ReadError|BadZipFile"):
            sio.open(f"{archive}://a::{folder}/other")


def test_an_archive_that_is_removed_is_no_missing_shard(path, tmp_path):
    sio.write(path, range(3))
    archive = shutil.make_archive(tmp_path / "a", "tar", tmp_path, path.name)
    pickled = pickle.dumps(sio.open(f"tar://{path.name}::{archive}"))
    (tmp_path / "a.tar").unlink()
    with pytest.raises(OSError, match="can no longer be opened"):
        list(pickle.loads(pickled))


@pytest.mark.slow
def test_s3(s3, web, monkeypatch, tmp_path):
    with pytest.raises(OSError, match=r"colour.*Check the URL and storage_options"):
        sio.open(s3.url, storage_options=s3.options | {"colour": "red"})
    web.fail("", lambda reply: Reply(403))
    with pytest.raises(PermissionError, match="HTTP 403"):
        sio.open(s3.url, storage_options=s3.options | {"endpoint_url": web.url})

    # Nothing is left that the client could take credentials from, or ask for them.
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    options = s3.options | {"skip_instance_cache": True}
    with pytest.raises(PermissionError, match="Unable to locate credentials"):
        sio.open(s3.url, storage_options=options)
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/reader")
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.options["endpoint_url"])
    with pytest.raises(OSError, match=r"needs the local file .*token"):
        sio.open(s3.url, storage_options=options)


@pytest.mark.slow
def test_azure_with_a_wrong_key(azure):
    options = {"connection_string": connection_string(azure.endpoint, base64.b64encode(b"wrong").decode())}
    with pytest.raises(PermissionError, match="HTTP 403"):
        sio.open(azure.url, storage_options=options)


@pytest.mark.slow
def test_ftp_with_a_wrong_password(ftp):
    with pytest.raises(PermissionError, match="530"):
        sio.open(ftp.url.replace(PASSWORD, "wrong") + "/a")
    assert ftp.logins == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "verdict"),
    [
        (401, FailureKind.DENIED),
        (403, FailureKind.DENIED),
        (404, FailureKind.ABSENT),
        (502, FailureKind.TRANSIENT),
        (503, FailureKind.TRANSIENT),
    ],
)
def test_the_exceptions_of_gcsfs(status, verdict):
    retry = need("gcsfs.retry")
    with pytest.raises((OSError, retry.HttpError)) as caught:
        retry.validate_response(status, b'{"error": {"message": "no"}}', "bucket/a")
    assert classify(caught.value) is verdict


def test_a_request_can_be_made_once(web):
    web.fail("", lambda reply: Reply(503))
    with pytest.raises(OSError, match="after 1 attempt;") as caught:
        storage_at(web.url).request("a", lambda filesystem, path: filesystem.cat_file(path), retry=False)
    assert (len(web.requests), http_status(caught.value)) == (1, 503)


def test_the_error_that_a_caller_is_handling_has_no_say(web):
    web.fail("busy", lambda reply: Reply(403))
    try:
        storage_at(web.url).read_small("busy", 9)
    except PermissionError:
        assert storage_at("memory://nothing").read_small("absent", 9) is None
    else:
        pytest.fail("the server's refusal was swallowed")
