"""A shard is synced on another thread while it is written."""

import errno
import os
import threading

import pytest

import snapshot_io as sio
from snapshot_io._storage import local

ELEMENTS = [bytes([n]) * 1000 for n in range(40)]
SMALL = {"block_bytes": 2000, "compression": "none"}


@pytest.fixture
def early_syncs(monkeypatch):
    """The files that were synced early."""
    files = []

    def can_sync_early(descriptor):
        files.append(os.fstat(descriptor).st_ino)
        return True

    monkeypatch.setattr(local, "_EARLY_SYNC_BYTES", 5000)
    monkeypatch.setattr(local, "can_sync_early", can_sync_early)
    return files


@pytest.mark.parametrize("threads", [1, 2])
def test_only_a_writer_with_threads_syncs_early(path, early_syncs, threads):
    assert list(sio.write(path, ELEMENTS, threads=threads, **SMALL)) == ELEMENTS
    assert len(set(early_syncs)) == threads - 1


def test_a_failure_that_only_the_early_sync_sees_ends_the_write(path, early_syncs, monkeypatch):
    sync, own_thread = os.fsync, threading.get_ident()

    def failing_elsewhere(descriptor):
        if threading.get_ident() != own_thread and os.fstat(descriptor).st_ino in early_syncs:
            raise OSError(errno.EIO, "Input/output error")
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", failing_elsewhere)
    with pytest.raises(OSError, match=r"Input/output error.*\.snapshot"):
        sio.write(path, ELEMENTS, threads=2, **SMALL)
    with pytest.raises(sio.SnapshotNotFoundError):
        sio.open(path)


def test_what_lies_on_no_disk_is_not_synced_early():
    reading, writing = os.pipe()
    with open(reading), open(writing, "w"):
        assert not local.can_sync_early(writing)
