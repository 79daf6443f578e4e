"""A file that replaces another, or joins a snapshot, is readable by no more people than before."""

import os
import stat

import pytest

import snapshot_io as sio
from snapshot_io._storage.locate import storage_at

pytestmark = pytest.mark.skipif(os.name == "nt", reason="has no permission bits")


def modes_in(folder):
    return {stat.S_IMODE(file.stat().st_mode) for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o440])
def test_a_replaced_file_has_its_mode_from_the_start(tmp_path, mode):
    (tmp_path / "out").touch()
    (tmp_path / "out").chmod(mode)
    file = storage_at(tmp_path / "out").create_whole(overwrite=True)
    assert (len(os.listdir(tmp_path)), modes_in(tmp_path)) == (2, {mode})
    file.write([b"new"])
    file.finish()
    assert ((tmp_path / "out").read_bytes(), modes_in(tmp_path)) == (b"new", {mode})


def test_a_group_that_cannot_be_kept_gains_nothing(tmp_path, monkeypatch):
    def of_another_group(name, **options):
        status = real_stat(name, **options)
        return os.stat_result((*status[:5], status.st_gid + 1, *status[6:]))

    def refuse(*arguments):
        raise PermissionError

    (tmp_path / "out").touch()
    (tmp_path / "out").chmod(0o664)
    real_stat = os.stat
    monkeypatch.setattr(os, "stat", of_another_group)
    monkeypatch.setattr(os, "fchown", refuse)
    storage_at(tmp_path / "out").create_whole(overwrite=True).finish()
    assert modes_in(tmp_path) == {0o644}


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_a_private_snapshot_stays_private(path, mode):
    sio.write(path, [1])
    for file in filter(os.path.isfile, path.rglob("*")):
        file.chmod(0o600)
    sio.write(path, [2], mode=mode)
    assert modes_in(path) == {0o600}
