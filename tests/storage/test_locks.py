"""Locks, and readers and writers that have the same file open."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import snapshot_io as sio
from snapshot_io._storage.local import LocalStorage
from snapshot_io._storage.locks import lock_file
from snapshot_io._storage.system import system
from tests.support.elements import contents, shard_files
from tests.support.processes import kill, start


def test_shared_locks_keep_out_only_an_exclusive_one(tmp_path):
    file = str(tmp_path / "lock")
    with lock_file(file, create=True):
        assert (lock_file(file), lock_file(file, shared=True)) == (None, None)
    with lock_file(file, shared=True), lock_file(file, shared=True):
        assert lock_file(file) is None
    assert lock_file(file) is not None


@pytest.mark.slow
def test_a_wait_for_a_lock_has_no_time_limit(tmp_path):
    file = str(tmp_path / "lock")
    with ThreadPoolExecutor(1) as pool:
        with lock_file(file, create=True):
            waiting = pool.submit(lock_file, file, wait=True)
            time.sleep(11 if os.name == "nt" else 0.1)  # The C library of Windows gives up after 10 s.
            assert not waiting.done()
        assert waiting.result() is not None


def test_one_holder_at_a_time_although_each_removes_the_file(tmp_path):
    holders, seen = set(), []

    def hold(number):
        lock = lock_file(str(tmp_path / "lock"), wait=True, create=True)
        holders.add(number)
        time.sleep(0.001)
        seen.append(len(holders))
        holders.remove(number)
        lock.release_and_remove()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(hold, range(60)))
    assert seen == [1] * 60


def test_a_commit_removes_a_shard_that_a_reader_has_open(path):
    sio.write(path, [1])
    [shard] = shard_files(path)
    data = shard.read_bytes()
    with LocalStorage(str(path)).open(shard.relative_to(path).as_posix()) as file:
        assert list(sio.write(path, [2], mode="overwrite")) == [2]
        assert file.read(0, len(data)) == data
    assert not shard.exists()


def test_a_commit_outlasts_a_reader_of_the_metadata(path, monkeypatch):
    sio.write(path, [1])
    with open(path / "snapshot.metadata", "rb") as reader:
        monkeypatch.setattr(time, "sleep", lambda seconds: reader.close())
        assert list(sio.write(path, [2], mode="overwrite")) == [2]


@pytest.mark.slow
def test_commits_while_another_process_keeps_opening(path):
    sio.write(path, [0])
    reader, _ = start("print(flush=True)\nwhile True:\n    assert sio.open(path)[0] == 0", path)
    try:
        for number in range(1, 40):
            sio.write(path, [number], mode="append")
        assert reader.poll() is None
    finally:
        kill(reader)
    assert list(sio.open(path)) == list(range(40))


def test_threads_share_an_open_file(tmp_path):
    (tmp_path / "file").write_bytes(bytes(range(4)))
    together = threading.Barrier(4)
    with LocalStorage(str(tmp_path)).open("file") as file, ThreadPoolExecutor(4) as pool:

        def read(offset):
            together.wait()
            return {file.read(offset, 1) for _ in range(300)}

        assert list(pool.map(read, range(4))) == [{bytes([offset])} for offset in range(4)]


def test_metadata_that_another_program_never_closes(path, monkeypatch):
    sio.write(path, [1])
    before = contents(path)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    with open(path / "snapshot.metadata", "rb"):
        if system.CAN_REPLACE_OPEN_FILES:
            assert list(sio.write(path, [2], mode="overwrite")) == [2]
        else:
            with pytest.raises(PermissionError, match="close any program"):
                sio.write(path, [2], mode="overwrite")
            assert contents(path) == before
