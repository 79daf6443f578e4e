import os
import shutil

import pytest

import snapshot_io as sio
from tests.support.elements import assert_same, contents, records, shard_files
from tests.support.native import edit_metadata, write_native


@pytest.fixture(params=["columnar", "tensorflow", "native"])
def write(request):
    if request.param == "native":
        return lambda path: write_native(path, records(5))
    return lambda path: sio.write(path, records(5), format=request.param)


def test_ordinary_copies_read_as_the_original(tmp_path, write, monkeypatch):
    write(tmp_path / "original")
    copy = shutil.copytree(tmp_path / "original", tmp_path / "données [1] *" / "my data")
    for folder in [copy, *(child for child in copy.rglob("*") if child.is_dir())]:
        for name in (".DS_Store", "Thumbs.db", "._snapshot.metadata"):
            (folder / name).write_bytes(b"litter")
    (tmp_path / "link").symlink_to(copy)
    shutil.copytree(copy, tmp_path / "linked files", copy_function=os.symlink)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for path in (copy, f"{copy}/", "~/link", "link", "linked files", f"file://{copy}"):
        assert_same(sio.open(path), records(5))
        report = sio.verify(path)
        assert (report.problems, report.notes) == ([], [])
    snap = sio.open("link")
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
        (tmp_path / "alias" / child.name).symlink_to(child)
    sio.write(tmp_path / "alias", [1], mode="overwrite")
    assert_same(sio.open(snap.info.path), records(5))
