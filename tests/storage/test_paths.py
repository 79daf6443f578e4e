import os
import shutil
import string
import sys
from pathlib import Path, PurePosixPath, PureWindowsPath

import pytest

import snapshot_io as sio
from snapshot_io._storage.locate import path_of_file_url
from tests.support.elements import assert_same, contents, records, shard_files
from tests.support.links import symlink
from tests.support.native import edit_metadata, write_native
from tests.support.optional import need


@pytest.fixture(params=["columnar", "tensorflow", "native"])
def write(request):
    if request.param == "native":
        return lambda path: write_native(path, records(5))
    return lambda path: sio.write(path, records(5), format=request.param)


@pytest.mark.parametrize("linked", [False, True])
def test_ordinary_copies_read_as_the_original(tmp_path, write, monkeypatch, linked):
    write(tmp_path / "original")
    name = "données [1] #" + ("" if sys.platform == "win32" else " *?") + "/my data"
    copy = shutil.copytree(tmp_path / "original", tmp_path / name)
    for folder in [copy, *(child for child in copy.rglob("*") if child.is_dir())]:
        for litter in (".DS_Store", "Thumbs.db", "._snapshot.metadata"):
            (folder / litter).write_bytes(b"litter")
    paths = [copy, f"{copy}/", f"~/{name}", f"file://{copy}", copy.as_uri(), name]
    if linked:
        symlink(copy, tmp_path / "link")
        shutil.copytree(copy, tmp_path / "linked files", copy_function=symlink)
        paths = ["~/link", "linked files", "link"]
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for path in paths:
        assert_same(sio.open(path), records(5))
        report = sio.verify(path)
        assert (report.problems, report.notes) == ([], [])
    snap = sio.open(paths[-1])
    monkeypatch.chdir("/")
    assert_same(snap, records(5))


def test_reading_opens_nothing_for_writing(path, write, monkeypatch):
    """File modes don't bind root, so read-only media are played by refusing such calls."""
    write(path)
    before, real_open = contents(path), os.open

    def read_only(name, flags, *rest, **options):
        assert not flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
        return real_open(name, flags, *rest, **options)

    monkeypatch.setattr(os, "open", read_only)
    assert_same(sio.open(path).shuffle(0).shuffle(0, uniform=True)[:0], [])
    assert_same(sio.open(path)[::-1], records(5)[::-1])
    assert sio.verify(path).ok
    assert contents(path) == before


def test_a_path_near_the_snapshot_says_which_to_pass(path, write):
    write(path)
    file = shard_files(path)[0]
    for near in (path.parent, file, file.parent, file.parent.parent, path / "snapshot.metadata"):
        with pytest.raises(sio.SnapshotNotFoundError) as caught:
            sio.open(near)
        assert str(caught.value).endswith(str(path))
    with pytest.raises(sio.SnapshotNotFoundError, match="Unpack it"):
        sio.open(shutil.make_archive(str(path), "zip", path))


def test_a_folder_named_like_a_pipeline_is_not_opened_through_its_parent(tmp_path, write):
    write(tmp_path / "202612250505")
    with pytest.raises(sio.SnapshotNotFoundError, match="202612250505"):
        sio.open(tmp_path)


def test_a_pipeline_is_found_whatever_text_its_metadata_holds(tmp_path):
    """Found by the fuzzer."""
    edit_metadata(write_native(tmp_path / "0123456789abcdef", [1]), graph_hash="run-" + "0" * 24)
    assert sio.verify(tmp_path).ok


def test_no_snapshot(path):
    for call in (sio.open, sio.verify):
        with pytest.raises(FileNotFoundError, match="no snapshot at"):
            call(path)
    with pytest.raises(TypeError, match="path"):
        sio.open(None)


def test_an_overwrite_removes_nothing_behind_a_linked_folder(tmp_path):
    snap = sio.write(tmp_path / "original", records(5))
    (tmp_path / "alias").mkdir()
    for child in (tmp_path / "original").iterdir():
        symlink(child, tmp_path / "alias" / child.name)
    sio.write(tmp_path / "alias", [1], mode="overwrite")
    assert_same(sio.open(snap.info.path), records(5))


@pytest.mark.parametrize(
    "url",
    [
        "s3://bucket/secret",
        "s3://",
        "lakefs://repository/secret",
        "https://user:secret@host/data?token=secret",
        "file:///secret",
        "simplecache::s3://bucket/secret",
        "simplecache::lakefs://repository/secret",
        "zip://data::s3://bucket/secret.zip",
    ],
)
@pytest.mark.parametrize("kind", [PurePosixPath, PureWindowsPath, os.path.normpath])
def test_a_url_that_went_through_a_path_is_refused(tmp_path, monkeypatch, url, kind):
    monkeypatch.chdir(tmp_path)
    for call in (sio.open, lambda path: sio.write(path, [1]), lambda path: sio.cached(path, "key", list)):
        with pytest.raises(ValueError, match="Pass the URL as a str") as caught:
            call(kind(url))
        assert "secret" not in str(caught.value)
    assert list(tmp_path.iterdir()) == []


def test_a_url_that_was_joined_to_something_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in (tmp_path / "s3://bucket/data", "zip://data::s3:/bucket/data.zip"):
        with pytest.raises(ValueError, match="s3://"):
            sio.write(path, [1])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(sys.platform == "win32", reason="a name can't hold a colon")
def test_a_folder_whose_name_ends_in_a_colon_can_be_used(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("s3:", "trial:"):
        Path(name).mkdir()
    for path in (tmp_path / "s3:" / "a", "trial:/a", "runs/rate:/a", "at-12:30"):
        assert list(sio.write(path, [1])) == [1]
    with pytest.raises(ValueError, match="absolute path"):
        sio.open(Path("s3://a"))


def test_cache_dir_is_a_local_folder(tmp_path, monkeypatch):
    need("fsspec")
    monkeypatch.chdir(tmp_path)
    url = f"memory://{tmp_path.name}"
    sio.write(url, [1], mode="overwrite")
    for cache_dir in ("s3://bucket/secret", Path("s3://bucket/secret")):
        with pytest.raises(ValueError, match="s3://") as caught:
            sio.open(url, cache_dir=cache_dir)
        assert "secret" not in str(caught.value)
    assert list(sio.open(url, cache_dir=(tmp_path / "my cache").as_uri())) == [1]
    assert [child.name for child in tmp_path.iterdir()] == ["my cache"]


def test_the_advice_to_install_fsspec_repeats_no_secret(monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    for name in ("remote", "clients"):
        monkeypatch.delitem(sys.modules, f"snapshot_io._storage.{name}", raising=False)
    with pytest.raises(ImportError, match=r"memory://.*`remote` extra") as caught:
        sio.open("memory://user:secret@host/data?token=secret")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "posix", "windows"),
    [
        ("file:///absent/a%20b%C3%A9", "/absent/a bé", "/absent/a bé"),
        ("FILE://LocalHost/data", "/data", "/data"),
        ("file:///100%/#1?", "/100%/#1?", "/100%/#1?"),
        ("file://./data", "./data", "./data"),
        ("file://~/data", "~/data", "~/data"),
        ("file:///C:/data", "/C:/data", "C:/data"),
        ("file:///C:", "/C:", "C:/"),
        ("file:///c%3A/data", "/c:/data", "c:/data"),
        ("file://localhost/C|/data", "/C|/data", "C:/data"),
        ("file://C:\\data", "C:\\data", "C:\\data"),
        ("file://server/share", "server/share", "//server/share"),
        ("file://///server/share", "///server/share", "//server/share"),
    ],
)
def test_file_urls(url, posix, windows):
    assert (path_of_file_url(url, windows=False), path_of_file_url(url, windows=True)) == (posix, windows)


def test_a_file_url_with_a_percent_sign_in_a_name(tmp_path):
    (tmp_path / "a%20b").mkdir()
    sio.write(f"file://{tmp_path}/a%20b/data", [1])
    assert list(sio.open((tmp_path / "a%20b" / "data").as_uri())) == [1]
    (tmp_path / "a b").mkdir()
    with pytest.raises(ValueError, match="two folders"):
        sio.open(f"file://{tmp_path}/a%20b/data")


@pytest.mark.parametrize("url", ["file://", "file://user:secret@host/data"])
def test_a_file_url_that_names_no_folder(url):
    with pytest.raises(ValueError, match="file:// URL") as caught:
        sio.open(url)
    assert "secret" not in str(caught.value)


def test_a_missing_drive(tmp_path, monkeypatch):
    if sys.platform == "win32":
        path = next(f"{letter}:/a/b" for letter in string.ascii_uppercase[3:] if not os.path.exists(f"{letter}:/"))
    else:
        path = tmp_path / "a"
        monkeypatch.setattr(os.path, "isdir", lambda path: False)
    with pytest.raises(FileNotFoundError, match="no such drive"):
        sio.write(path, [1])
    with pytest.raises(sio.SnapshotNotFoundError):
        sio.open(path)


def test_a_lock_file_that_can_never_be_made_is_an_error(path):
    path.mkdir()
    symlink(path / "absent" / "lock", path / ".snapshot.lock")
    with pytest.raises(FileNotFoundError, match="lock"):
        sio.write(path, [1])
