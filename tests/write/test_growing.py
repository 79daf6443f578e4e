"""Append, resume, and writing in parts."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.elements import assert_same, contents, flip, ids, records, shard_files


def interrupted(elements):
    yield from elements
    raise KeyboardInterrupt


def test_append_leaves_the_old_files_alone(path):
    sio.write(path, records(5), mode="append", metadata={"a": 1}, compression=None)
    reader, before = sio.open(path), {file: file.stat().st_mtime_ns for file in shard_files(path)}
    with sio.Writer(path, mode="append") as writer:
        writer.write(records(1, 5)[0])
        assert (writer.num_elements, len(sio.open(path))) == (6, 5)
    snap = sio.write(path, [], mode="append")
    assert_same(snap, records(6))
    assert (snap.metadata, snap.info.compression, ids(reader)) == ({"a": 1}, "none", list(range(5)))
    assert before == {file: file.stat().st_mtime_ns for file in before}
    del reader, writer, snap
    sio.write(path, [1], mode="overwrite")
    assert len(shard_files(path)) == 1


def test_append_checks_the_spec(tmp_path):
    inferred, declared = tmp_path / "inferred", tmp_path / "declared"
    sio.write(inferred, [np.zeros(2)])
    sio.write(declared, [np.zeros(2)], spec=sio.TensorSpec((2,), float))
    assert sio.write(inferred, [np.zeros(3)], mode="append").spec == sio.TensorSpec((None,), float)
    before = contents(declared)
    for elements, options in [([np.zeros(3)], {}), (["text"], {}), ([], {"spec": sio.TensorSpec((2,), int)})]:
        with pytest.raises(sio.SpecError):
            sio.write(declared, elements, mode="append", **options)
    assert contents(declared) == before


@pytest.mark.parametrize("mode", ["append", "resume"])
def test_a_tensorflow_snapshot_cannot_grow(path, mode):
    sio.write(path, [1], format="tensorflow")
    with pytest.raises(sio.UnsupportedError, match="convert"):
        sio.write(path, [2], mode=mode)


def test_resume_goes_on_from_finished_shards_and_can_be_run_again(path):
    options = {"mode": "resume", "block_bytes": 200, "shard_bytes": 2000, "threads": 1}
    with pytest.raises(KeyboardInterrupt):
        sio.write(path, interrupted(records(70)), metadata={"a": 1}, **options)
    with pytest.raises(sio.IncompleteSnapshotError, match="resume"):
        sio.open(path)
    first = shard_files(path)[0].read_bytes()
    with pytest.raises(ValueError, match="pass them all"):
        sio.write(path, records(3), **options)
    for _ in range(2):
        snap = sio.write(path, records(100), **options)
        assert_same(snap, records(100))
    assert (shard_files(path)[0].read_bytes(), snap.metadata) == (first, {"a": 1})
    assert sio.verify(path).notes == []


@pytest.mark.parametrize(("mode", "expected"), [("overwrite", [10, 11, 99]), ("append", [0, 1, 2, 10, 11, 99])])
def test_resume_carries_on_what_the_interrupted_write_was_doing(path, mode, expected):
    sio.write(path, range(3))
    with pytest.raises(KeyboardInterrupt), sio.Writer(path, mode=mode) as writer:
        writer.write_batch([10, 11])
        writer.checkpoint()
        writer.write(12)
        raise KeyboardInterrupt
    assert list(sio.open(path)) == [0, 1, 2]
    with sio.Writer(path, mode="resume") as writer:
        assert writer.num_elements == len(expected) - 1
        writer.write(99)
    assert list(sio.open(path)) == expected


def test_resume_ignores_a_run_from_before_the_last_commit_and_a_torn_last_shard(path):
    def leave(values):
        writer = sio.Writer(path, mode="overwrite", compression=None)
        for value in values:
            writer.write(value)
            writer.checkpoint()
        writer.abort()

    leave([b"stale"])
    sio.write(path, [b"committed"])
    with pytest.raises(sio.SnapshotExistsError, match="no interrupted write"):
        sio.Writer(path, mode="resume")
    leave([b"kept", b"torn"])
    last = shard_files(path)[-1]
    flip(last, last.read_bytes().index(b"torn"))
    assert list(sio.Writer(path, mode="resume").close()) == [b"kept"]


def write_range(transaction, start):
    return transaction.write_part(records(20, start))


@pytest.mark.slow
def test_parts_from_other_processes(path):
    with sio.begin(path) as transaction, ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        write_range(transaction, 500)  # An attempt whose result was lost.
        parts = list(pool.map(write_range, [transaction] * 3, [0, 20, 40]))
        with pytest.raises(sio.SnapshotExistsError):
            sio.write(path, [1])
        assert_same(transaction.commit([*parts, transaction.write_part([])]), records(60))
    assert len(shard_files(path)) == 3


def test_commits_that_are_refused(path):
    with sio.begin(path) as transaction, sio.begin(path.with_name("other")) as other:
        part = write_range(transaction, 0)
        with pytest.raises(ValueError, match="twice"):
            transaction.commit([part, part])
        with pytest.raises(ValueError, match="this transaction"):
            transaction.commit([write_range(other, 0)])
        with pytest.raises(ValueError, match="began"):
            pickle.loads(pickle.dumps(transaction)).commit([part])
        with pytest.raises(sio.SpecError, match="Part 1"):
            transaction.commit([part, transaction.write_part([1])])
        for file in shard_files(path):
            file.unlink()
        with pytest.raises(sio.IncompleteSnapshotError, match="shared"):
            transaction.commit([part])
    assert not path.exists()
