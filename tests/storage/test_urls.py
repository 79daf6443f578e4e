"""A URL's secrets reach the server, and nothing that is shown."""

import base64
import pickle
import shutil

import pytest
from click.testing import CliRunner

import snapshot_io as sio
from snapshot_io._cli.commands import main
from snapshot_io._storage.locate import storage_at
from snapshot_io._storage.secrets import shown_url, without_secrets
from tests.support.elements import assert_same, shard_files
from tests.support.ftp import PASSWORD
from tests.support.web import Reply, page

QUERY = "v=1&sig=token%2Bvalue"
LOGIN = base64.b64encode(f"user:{PASSWORD}".encode()).decode()


def assert_no_secret(*texts):
    assert not [text for text in texts if any(secret in text for secret in (PASSWORD, "token", LOGIN))]


def assert_fails_without_secrets(kind, work):
    with pytest.raises(kind) as caught:
        work()
    links = [caught.value]
    for link in links:
        assert_no_secret(str(link), repr(link))
        links += filter(None, (link.__cause__, link.__context__))


@pytest.fixture
def guarded(web):
    """Gives the URL for a name, on a server that wants the login and the query with every request."""

    def check(request, reply):
        query = request.query.replace("+", "%2B")
        return reply if (query, request.headers.get("Authorization")) == (QUERY, f"Basic {LOGIN}") else Reply(403)

    web.tamper = check
    return lambda name: f"http://user:{PASSWORD}@{web.host}/{name}?{QUERY}"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://bucket/a/", "s3://bucket/a/name"),
        ("s3://bucket/what?/a@b", "s3://bucket/what?/a@b/name"),
        ("s3://key:pass/word@bucket/a", "s3://***@bucket/a/name"),
        ("https://host:8000/a@b/?sig=x/y", "https://host:8000/a@b/name"),
        ("https://secret@host/a#b", "https://***@host/a/name"),
        ("ftp://user:p@ss@host/a", "ftp://***@host/a/name"),
        ("abfs://box@account.dfs.core.windows.net/a?sig=x", "abfs://box@account.dfs.core.windows.net/a/name"),
        ("hf://datasets/user/set@main/a", "hf://datasets/user/set@main/a/name"),
        ("tar://a::https://user:pass@host/a.tar?sig=x", "tar://a/name::https://***@host/a.tar"),
        ("zip://::/folder/a.zip", "zip://name::/folder/a.zip"),
    ],
)
def test_how_a_url_is_shown(url, shown):
    assert str(shown_url(url).joined("name")) == shown
    assert shown_url(url).name_of(shown) == "name"


def test_secrets_in_a_librarys_message():
    text = "no login p%40ss or p@ss at 'https://other/a?sig=abc', status 1"
    assert (
        without_secrets(text, "ftp://u:p%40ss@host/a?v=1") == "no login *** or *** at 'https://other/a?***', status 1"
    )


def test_what_is_shown_of_a_snapshot(web, guarded, path, format):
    sio.write(path, range(9), format=format)
    url = guarded(path.name)
    snap = pickle.loads(pickle.dumps(sio.open(url)))
    assert list(snap) == list(range(9))
    assert snap.info.path == f"http://***@{web.host}/{path.name}"
    assert sio.verify(url).ok
    assert_fails_without_secrets(
        sio.SnapshotNotFoundError, lambda: sio.open(guarded(f"{path.name}/{snap.info.run_id}"))
    )
    shard_files(path)[0].unlink()
    assert_fails_without_secrets(sio.IncompleteSnapshotError, lambda: list(sio.open(url)))
    output = CliRunner().invoke(main, ["info", url]).output
    assert web.host in output
    assert_no_secret(repr(snap), repr(snap.info), str(sio.verify(url)), output)


def test_children_keep_the_secrets(guarded, corpus, path):
    shutil.copytree(corpus / "tf2.21.0-snapshot-default" / "snapshot", path)
    assert_same(sio.open(guarded(path.name)), sio.open(path))
    (path / "file").write_bytes(b"found")
    top = storage_at(guarded(""))
    assert top.at(top.describe(path.name)).read_small("file", 9) == b"found"


@pytest.mark.parametrize("chain", ["", "tar://a::", "simplecache::"])
@pytest.mark.parametrize("reply", [Reply(403), Reply(503), Reply(404), None, page(status=500)])
def test_errors_show_no_secret(web, guarded, no_waiting, chain, reply):
    web.fail("", lambda right: reply)
    assert_fails_without_secrets(OSError, lambda: sio.open(chain + guarded("a")))


def test_the_secrets_of_a_redirect_are_not_shown(web):
    redirect = Reply(302, headers=[("Location", f"{web.url}/signed?{QUERY}")])
    web.tamper = lambda request, reply: Reply(403) if request.query else redirect
    assert_fails_without_secrets(PermissionError, lambda: sio.open(f"{web.url}/a"))


@pytest.mark.parametrize("url", [f"nonesuch://user:{PASSWORD}@host/a?{QUERY}", f"ftp://user:{PASSWORD}/x@127.0.0.1/a"])
def test_a_url_that_cant_be_used_is_not_repeated(no_waiting, url):
    assert_fails_without_secrets(ValueError, lambda: sio.open(url))


@pytest.mark.slow
def test_writing_to_a_url_with_secrets(ftp, tmp_path):
    for values in ([7], [8]):
        snap = sio.cached(f"{ftp.url}/cache", "key", lambda values=values: values)
        assert list(snap) == [7]
    assert_no_secret(repr(snap))
    sio.write(f"{ftp.url}/a", [1])
    assert_fails_without_secrets(sio.SnapshotExistsError, lambda: sio.write(f"{ftp.url}/a", [1]))


def test_a_question_mark_can_be_part_of_a_name(no_waiting):
    for name in ("a?b=1", "a?b=2"):
        sio.write(f"memory://marks/{name}", [name], mode="overwrite")
    assert list(sio.open("memory://marks/a?b=1")) == ["a?b=1"]


def test_errors_escape_the_control_characters_of_a_name(web, tmp_path):
    web.fail("", lambda reply: Reply(403))
    (tmp_path / "a\x1b[2J").touch()
    file = storage_at("memory://a\x1b[2J").create_whole(overwrite=True)
    file.finish()
    for work in (
        lambda: sio.open(f"{web.url}/a\x1b[2J"),
        lambda: sio.open(f"zip://a::{tmp_path}/a\x1b[2J"),
        lambda: sio.write(tmp_path / "a\x1b[2J" / "b", [1]),
        storage_at("memory://a\x1b[2J").create_whole(overwrite=False).finish,
    ):
        with pytest.raises(OSError, match=r"a\\x1b\[2J") as caught:
            work()
        assert "\x1b" not in str(caught.value)
