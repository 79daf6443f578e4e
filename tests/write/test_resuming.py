"""A resume gives what one uninterrupted run would, or is refused."""

import json
import sys

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._write.run import Run
from tests.support.command_line import run
from tests.support.elements import assert_same, contents, records
from tests.support.optional import need
from tests.support.untidy import HINTS, untidy, untidy_as_read

OLD, NEW = list(range(30)), list(range(100, 200))
BLOCKS = pytest.mark.parametrize("block_bytes", [56, None])


@pytest.fixture
def killed(monkeypatch):
    """Leaves what a writer does that is killed after a checkpoint."""

    def leave(path, elements, mode="resume", **options):
        writer = sio.Writer(path, mode=mode, threads=1, **options)
        for element in elements:
            writer.write(element)
        writer.checkpoint()
        with monkeypatch.context() as patch:
            patch.setattr(Run, "abandon", lambda run: run._commit.release())
            writer.abort()

    return leave


def as_released(path):
    """The first release's marker says nothing of where a Writer's elements start."""
    (marker,) = path.glob("*/pending.json")
    marker.write_text(json.dumps(dict(list(json.loads(marker.read_text()).items())[:6])))


def with_write(path, values, **options):
    return list(sio.write(path, values, mode="resume", **options))


def lines_of(path, values):
    file = path.with_name("in.jsonl")
    file.write_text("".join(f"{json.dumps({'x': value})}\n" for value in values))
    return file


@BLOCKS
@pytest.mark.parametrize("stored", [0, 10, 40, 100])
@pytest.mark.parametrize("old_mode", ["create", "resume"])
@pytest.mark.parametrize("marker", [as_released, lambda path: None], ids=["released", "present"])
def test_an_append_is_resumed_with_its_own_elements(path, killed, marker, old_mode, stored, block_bytes):
    sio.write(path, OLD, mode=old_mode)
    killed(path, NEW[:stored], "append")
    marker(path)
    for _ in range(2):
        assert with_write(path, iter(NEW), block_bytes=block_bytes) == OLD + NEW
    assert sio.prune(path) == []


@BLOCKS
@pytest.mark.parametrize("stored", [0, 10])
@pytest.mark.parametrize("marker", [as_released, lambda path: None], ids=["released", "present"])
def test_a_finished_job_that_was_run_again_is_no_append(path, killed, marker, stored, block_bytes):
    sio.write(path, [0] * 30, mode="resume")
    killed(path, [0] * stored)
    marker(path)
    assert with_write(path, [0] * 50, block_bytes=block_bytes) == [0] * 50


@BLOCKS
def test_an_append_may_be_resumed_with_all_the_elements_or_repeat_them(path, killed, block_bytes):
    sio.write(path, OLD)
    killed(path, NEW[:10], "append")
    assert with_write(path, OLD + NEW, block_bytes=block_bytes) == OLD + NEW
    killed(path, OLD[:10], "append")
    assert with_write(path, OLD, block_bytes=block_bytes) == OLD + NEW + OLD


def test_it_is_unclear_whether_an_append_that_stored_nothing_repeats_the_snapshot(path, killed):
    sio.write(path, OLD, mode="resume")
    killed(path, [], "append")
    with pytest.raises(sio.SnapshotExistsError, match=r'twice.*mode="append"'):
        with_write(path, OLD)
    assert list(sio.open(path)) == OLD


@pytest.mark.parametrize("stored", [0, 10])
@pytest.mark.parametrize("source", ["file", "snapshot"])
def test_the_command_line_resumes_a_writers_append(path, killed, source, stored):
    old, new = ([{"x": value} for value in values] for values in (OLD, NEW))
    sio.write(path, old)
    killed(path, new[:stored], "append")
    file = lines_of(path, NEW) if source == "file" else sio.write(path.with_name("new"), new).info.path
    for _ in range(2):
        run("convert", file, path, "--resume")
        assert list(sio.open(path)) == old + new


def test_what_a_writer_has_added_to_a_conversion_is_compared(path, killed):
    def stop(done):
        if done > 20:
            raise KeyboardInterrupt

    file = lines_of(path, NEW)
    with pytest.raises(KeyboardInterrupt):
        sio.convert(file, path, mode="resume", block_bytes=56, shard_bytes=1, threads=1, progress=stop)
    killed(path, [{"x": -1}])
    with pytest.raises(sio.SnapshotExistsError, match="can't be resumed"):
        sio.convert(file, path, mode="resume")


@BLOCKS
@pytest.mark.parametrize("position", [0, 17, 39])
@pytest.mark.parametrize("mode", ["resume", "append", "overwrite"])
def test_other_elements_are_refused_and_change_nothing(path, killed, mode, position, block_bytes):
    if mode != "resume":
        sio.write(path, OLD)
    killed(path, NEW[:40], mode)
    before, other = contents(path), [*NEW[:position], -1, *NEW[position + 1 :]]
    with pytest.raises(sio.SnapshotExistsError, match=f"Element {position} is the first that differs"):
        with_write(path, other, block_bytes=block_bytes)
    assert contents(path) == before
    assert with_write(path, NEW) == (OLD if mode == "append" else []) + NEW


@pytest.mark.parametrize(
    ("stored", "other"),
    [
        ("ab", "ac"),
        (0.0, -0.0),
        (None, 0),
        ({"a": None}, {}),
        (np.zeros((2, 3)), np.zeros((3, 2))),
        ([[1], [2, 3]], [[1, 2], [3]]),
        ([{"a": "x"}], [{"a": "x"}, {"a": "x"}]),
    ],
)
def test_any_difference_shows(path, killed, stored, other):
    killed(path, [{"x": stored}])
    with pytest.raises(sio.SnapshotExistsError, match="Element 0"):
        with_write(path, [{"x": other}, {"x": stored}])
    assert len(with_write(path, [{"x": stored}, {"x": other}])) == 2


@pytest.mark.parametrize("stored", [1, 9, 25, 40])
def test_elements_are_recognised_however_the_spec_widens(path, killed, stored):
    killed(path, untidy()[:stored], hints=HINTS, block_bytes=2000)
    assert_same(sio.write(path, untidy(), mode="resume", hints=HINTS, block_bytes=3000), untidy_as_read())


@pytest.mark.parametrize("form", ["frame", "frames", "snapshot"])
def test_tables_and_snapshots_are_compared_too(path, killed, form):
    def given(rows):
        if form == "snapshot":
            return sio.write(path.with_name("source"), rows, mode="overwrite")
        frames = [need("pandas").DataFrame(rows[start:][:count]) for start, count in ((0, 20), (0, 7), (7, 13))]
        return frames[0] if form == "frame" else iter(frames[1:])

    rows = [{"id": i, "text": f"é{i}", "score": i / 2} for i in range(20)]
    killed(path, rows[:10])
    with pytest.raises(sio.SnapshotExistsError, match="Element 0"):
        with_write(path, given(rows[::-1]))
    assert with_write(path, given(rows)) == rows


def test_a_resume_leaves_the_parts_of_a_transaction_alone(path, monkeypatch):
    with monkeypatch.context() as patch, sio.begin(path) as transaction:
        patch.setattr(Run, "abandon", lambda run: run._commit.release())
        transaction.write_part(records(5))
    ((kind, folder),) = [(leftover.kind, leftover.path) for leftover in sio.prune(path)]
    assert "recover" in kind and "resum" not in kind
    assert with_write(path, NEW) == NEW
    sio.recover(folder, path.with_name("saved"))
    assert_same(sio.open(path.with_name("saved")), records(5))


def lines_run_to_resume(path, shards):
    writer = sio.Writer(path, mode="resume", block_bytes=1, shard_bytes=1, threads=1, compression="none")
    writer.write_batch(list(range(shards)))
    writer.checkpoint()
    writer.abort()
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    sys.settrace(count)
    try:
        resumed = sio.Writer(path, mode="resume", threads=1)
    finally:
        sys.settrace(None)
    assert resumed.num_elements == shards
    resumed.abort()
    return lines


@pytest.mark.slow
def test_the_work_of_starting_a_resume_is_linear_in_the_shards(tmp_path):
    assert lines_run_to_resume(tmp_path / "a", 240) < 4.2 * lines_run_to_resume(tmp_path / "b", 60)
