"""F_FULLFSYNC and holds without locks on bytes, with a stand-in for macOS."""

import errno
import os
import sys

import pytest

import snapshot_io as sio

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="has no fcntl")

F_FULLFSYNC = 51


def play_macos(monkeypatch, code=None):
    """The inodes that have had a full sync, and those that have had a plain one."""
    full, plain = [], []

    def fcntl(descriptor, command):
        assert command == F_FULLFSYNC
        if code is not None:
            raise OSError(code, os.strerror(code))
        full.append(os.fstat(descriptor).st_ino)

    monkeypatch.setattr("fcntl.F_FULLFSYNC", F_FULLFSYNC, raising=False)
    monkeypatch.setattr("fcntl.fcntl", fcntl)
    monkeypatch.setattr("snapshot_io._storage.system_posix._LOCKS_BYTES", False)
    monkeypatch.setattr(os, "fsync", lambda descriptor: plain.append(os.fstat(descriptor).st_ino))
    return full, plain


@pytest.mark.parametrize("code", [None, errno.ENOTSUP, errno.EINVAL, errno.ENOTTY])
def test_everything_has_a_full_sync_or_where_that_is_refused_a_plain_one(path, format, monkeypatch, code):
    full, plain = play_macos(monkeypatch, code)
    sio.write(path, [1], format=format)
    used, unused = (plain, full) if code else (full, plain)
    assert {each.stat().st_ino for each in [path.parent, path, *path.rglob("*")]} <= set(used)
    assert unused == []


def test_a_full_sync_that_fails_is_an_error(path, monkeypatch):
    sio.write(path, [1])
    play_macos(monkeypatch, errno.EIO)
    with pytest.raises(OSError) as caught:
        sio.write(path, [2], mode="overwrite")
    assert caught.value.errno == errno.EIO
    assert list(sio.open(path)) == [1]


def test_a_reader_holds_its_revision_by_the_whole_shard(path, monkeypatch):
    play_macos(monkeypatch)
    reader = sio.write(path, [1])
    sio.write(path, [2], mode="overwrite")
    assert (list(reader), len(sio.history(path))) == ([1], 2)
    del reader
    sio.prune(path, keep=1, delete=True)
    assert len(sio.history(path)) == 1
