"""Resuming a conversion gives what an unbroken one does, and never mixes two sources."""

import os
import re

import pytest

import snapshot_io as sio
from snapshot_io._columns.dtypes import INT64
from snapshot_io._interchange import importing, jsonl_importer, tfds_importer
from snapshot_io._interchange.tfrecord_importer import ElementLayout, Form
from snapshot_io._write.run import Run
from tests.interchange.lines import as_text, numbered, saved
from tests.support import tfrecords
from tests.support.elements import assert_same, ids
from tests.support.preemption import Preempted, stop_after
from tests.support.tfrecords import example, ints
from tests.support.untidy import HINTS, untidy, untidy_as_read

SMALL = {"block_bytes": 32, "shard_bytes": 1, "threads": 1}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(jsonl_importer, "_PIECE_BYTES", 64)


def interrupt(source, path, count, mode="resume"):
    """In any other mode, only a process that is killed leaves its files."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Preempted):
        patch.setattr(Run, "abandon", lambda run: run._commit.release())
        sio.convert(source, path, mode=mode, progress=stop_after(count), **SMALL)


def resumed(source, path):
    """And the first count that was reported."""
    reports = []
    return sio.convert(source, path, mode="resume", progress=reports.append, **SMALL), reports[0]


@pytest.mark.parametrize("mode", ["resume", "create", "overwrite", "append"])
@pytest.mark.slow
def test_the_same_files_are_skipped_unread(tmp_path, path, monkeypatch, mode):
    before = numbered(100, 103) if mode in ("append", "overwrite") else []
    if before:
        sio.write(path, before, metadata={"old": 1})
    saved(tmp_path / "in/1.jsonl", numbered(0, 10))
    (tmp_path / "in/2.json").write_text(as_text(numbered(10, 40)))
    monkeypatch.delattr(importing, "_compare")
    interrupt(tmp_path / "in", path, 7, mode)
    interrupt(tmp_path / "in", path, 25)
    snap, first_report = resumed(tmp_path / "in", path)
    assert ids(snap) == ids(before if mode == "append" else []) + list(range(40)) and first_report > 25
    assert snap.metadata == ({"old": 1} if mode == "append" else {})
    assert sio.verify(path).ok and sio.prune(path) == []


def test_a_mended_or_grown_file_is_compared_and_carried_on(tmp_path, path):
    file = saved(tmp_path / "in.jsonl", numbered(0, 30))
    file.write_text(file.read_text() + "oops\n")
    with pytest.raises(sio.CorruptSnapshotError, match="line 31"):
        resumed(file, path)
    snap, first_report = resumed(saved(file, numbered(0, 40)), path)
    assert ids(snap) == list(range(40)) and first_report > 20
    assert ids(sio.convert(file, path, mode="resume")) == list(range(40))
    assert ids(sio.convert(saved(file, numbered(0, 45)), path, mode="resume")) == list(range(45))


@pytest.mark.parametrize(
    "other", [[*numbered(0, 5), {"id": 9}, *numbered(6, 40)], numbered(0, 5), [{"id": "a"}] * 40, [{"key": 1}] * 40]
)
@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.slow
def test_another_source_is_refused(tmp_path, path, other, is_finished):
    file = saved(tmp_path / "in.jsonl", numbered(0, 40))
    resumed(file, path) if is_finished else interrupt(file, path, 20)
    os.utime(saved(file, other), (1, 1))
    with pytest.raises(sio.SnapshotExistsError, match="can't be resumed from this source"):
        resumed(file, path)
    assert ids(sio.convert(saved(file, numbered(0, 40)), path, mode="resume")) == list(range(40))


@pytest.mark.parametrize(("early", "late"), [(1, "a"), (True, 1), (2**53 + 1, 0.5)])
@pytest.mark.parametrize("mode", ["resume", "overwrite", "append"])
@pytest.mark.slow
def test_a_field_can_still_become_json_after_a_resume(tmp_path, path, early, late, mode):
    before = [] if mode == "resume" else [{"id": -1}]
    if before:
        sio.write(path, before)
    elements = [{"id": i, "x": early if i < 8 else None} for i in range(39)] + [{"id": 39, "x": late}]
    file = saved(tmp_path / "in.jsonl", elements)
    interrupt(file, path, 20, mode)
    assert as_text(resumed(file, path)[0]) == as_text((before if mode == "append" else []) + elements)
    assert sio.prune(path) == []


@pytest.mark.slow
def test_a_fresh_start_is_not_repeated_by_a_resume(tmp_path, path):
    elements = [*numbered(0, 10), {"id": "a"}, *numbered(11, 60)]
    file = saved(tmp_path / "in.jsonl", elements)
    interrupt(file, path, 30)
    snap, first_report = resumed(file, path)
    assert as_text(snap) == as_text(elements) and first_report > 30


def test_a_run_that_stored_nothing_passes_no_metadata_on_to_another_source(tmp_path, path):
    first, second = (sio.write(tmp_path / name, numbered(0, 9), metadata={name: 1}) for name in "ab")
    with pytest.raises(Preempted):
        sio.convert(first, path, mode="resume", progress=stop_after(1), block_bytes=8, threads=1)
    assert sio.convert(second, path, mode="resume").metadata == {"b": 1}


@pytest.mark.slow
def test_a_snapshot_as_the_source(tmp_path, path):
    source = sio.write(tmp_path / "a", untidy(), hints=HINTS, metadata={"k": 1}, block_bytes=2000)
    interrupt(source, path, 9)
    with pytest.raises(sio.SnapshotExistsError, match="can't be resumed"):
        resumed(source.shuffle(0), path)
    interrupt(tmp_path / "a", path, 30)
    # These are other views, with the same elements.
    snap, first_report = resumed([source[:5], source[5:]], path)
    assert_same(snap, untidy_as_read())
    assert first_report > 30 and (snap.metadata, snap.spec) == ({"k": 1}, source.spec)


@pytest.mark.parametrize("text", ["", "\n", "[]"])
def test_a_source_with_no_elements_replaces_no_snapshot(tmp_path, path, text):
    (file := tmp_path / "in.json").write_text(text)
    for _ in range(2):
        assert len(sio.convert(file, path, mode="overwrite")) == 0
    sio.write(path, numbered(0, 3), mode="overwrite")
    with pytest.raises(sio.SnapshotExistsError, match="no elements"):
        sio.convert(file, path, mode="overwrite")
    assert ids(sio.convert(file, path, mode="append")) == [0, 1, 2] and sio.prune(path) == []


def test_another_guess_about_what_is_committed_does_not_start_over_for_ever(tmp_path, path):
    def file_of(count):
        return tfrecords.saved(tmp_path / "in.tfrecord", [example(id=ints(i), x=ints(i)) for i in range(count)])

    sio.convert(file_of(2), path, mode="resume")
    interrupt(file := file_of(30), path, 10)
    run_folder = next(path.glob("*/pending.json")).parent
    marker = run_folder / "pending.json"
    marker.write_text(re.sub(r"( [0-9a-f]{64}) [0-9a-f]{64}", r"\1 another-guess", marker.read_text()))
    assert ids(resumed(file, path)[0]) == list(range(30))


def test_the_forms_that_a_marker_stores_keep_their_hashes():
    layout = ElementLayout(True, {"é": Form((10,), True)}, {"b": Form((), False)})
    assert layout.digest() == "9b275228ed98be0cfcf9c4d8bae54f2220ea74c2eb102b5f7d363d4356a86c22"
    tensor = "Tensor(shape=(2,), dtype=dtype('int64'), encoding='none', is_optional=False, has_labels=False)"
    node = tfds_importer.Sequence(tfds_importer.Tensor((2,), INT64))
    assert ascii(node) == f"Sequence(item={tensor}, length=None)"
